"""The column names and row labels of a table export."""

from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats.patch import NativeFields
from rlds_builders.storage.text_encoding import encode_text_lossy


@dataclass(frozen=True)
class TableLayout:
    """The column names of an export. Each is the field's path, with underscores appended if that name is in use."""

    labels: list[str]  # The names of the episode number, step number and split columns.
    steps: dict[str, str]
    episode: dict[str, str]

    @staticmethod
    def from_schema(schema: Schema) -> "TableLayout":
        used_names: set[str] = set()

        def reserve_name(path: str) -> str:
            name = encode_text_lossy(path).decode()
            while name in used_names:
                name += "_"
            used_names.add(name)
            return name

        step_column_names, episode_column_names = (
            {path: reserve_name(path) for path in fields} for fields in (schema.steps, schema.episode)
        )
        return TableLayout(
            [reserve_name("episode"), reserve_name("step"), reserve_name("split")],
            step_column_names,
            episode_column_names,
        )

    @property
    def column_names(self) -> list[str]:
        return [*self.labels, *self.steps.values(), *self.episode.values()]

    def get_native_fields(self) -> NativeFields:
        return NativeFields.from_paths(self.steps, self.episode)


class RowLabels:
    """Maps row indices of the table to the episode, step and split."""

    def __init__(self, headers: Array, splits: dict[str, Array]) -> None:
        # The row offset of each episode, followed by the row count.
        self.bounds = columns.compute_bounds(headers["length"])
        self.split_names = list(splits)
        self._split_numbers = np.zeros(len(headers), np.int32)
        for split_number, indices in enumerate(splits.values()):
            self._split_numbers[indices] = split_number

    def compute_labels(self, rows: Array) -> tuple[Array, Array, Array]:
        """Return the episode numbers, step numbers and split numbers for the row indices `rows`."""
        episode_numbers = np.searchsorted(self.bounds, rows, side="right") - 1
        return episode_numbers, rows - self.bounds[episode_numbers], self._split_numbers[episode_numbers]
