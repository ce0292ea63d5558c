"""The location of each field in a d3rlpy export, and the conversion of its arrays back to steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import RECORDED, count_actions, create_standard_batch
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import DataError
from rlds_builders.formats.patch import NativeFields


def format_extra_group_name(episode_index: int) -> str:
    """Return the name of the group for the rows of episode `episode_index` that d3rlpy's arrays do not store.

    d3rlpy ignores this group.
    """
    return f"others_{episode_index}"


def compute_terminal_flags(headers: Array) -> Array:
    return headers["terminated"] & (count_actions(headers) > 0)


def count_dump_rows(headers: Array) -> Array:
    """Return the number of rows that a dump stores for each episode in `headers`.

    A non-terminated episode gets an extra row for a recorded final observation, because d3rlpy uses only the
    observation of such an episode's last row.
    """
    row_counts = np.where(
        (headers["final"] == RECORDED) & ~compute_terminal_flags(headers), headers["length"], count_actions(headers)
    )
    return np.maximum(row_counts, headers["length"] > 0)


def _is_channel_first(field: Field) -> bool:
    return field.image and len(field.shape) == 3


def to_d3rlpy_array(column: Array, field: Field) -> Array:
    """Convert `column` to d3rlpy's conventions: a scalar has shape `(1,)`, and images are channel-first."""
    return np.moveaxis(column, -1, 1) if _is_channel_first(field) else column if field.shape else column[:, None]


def _to_field_column(array: Array, field: Field) -> Array:
    """Invert `to_d3rlpy_array`: return `array` as a column of `field`."""
    channel_last_array = np.moveaxis(array, 1, -1) if _is_channel_first(field) and array.ndim == 4 else array
    return channel_last_array[:, 0] if not field.shape and channel_last_array.shape[1:] == (1,) else channel_last_array


@dataclass(frozen=True)
class D3rlpyLayout:
    """The location of each step field in an export. The attribute names are keys of the export manifest."""

    keys: dict[str, str]  # The key of the d3rlpy array, by field path.
    others: list[str]  # The paths of the fields that are stored only in the extra groups.

    def get_native_fields(self) -> NativeFields:
        return NativeFields.from_paths([*self.keys, *self.others], ())

    def rebuild_batch(
        self, headers: Array, episodes: Sequence[tuple[Mapping[str, Array], ...]], schema: Schema
    ) -> EpisodeBatch:
        """Return a batch with `headers` and the step fields of `schema`, rebuilt from `episodes`.

        Each of `episodes` is a pair: the d3rlpy arrays by key, and the extra rows by path.
        """
        batch = create_standard_batch(headers)
        for path in schema.steps.keys() & {*self.keys, *self.others}:
            field, segments = schema.steps[path], []
            for (arrays, extra_arrays), length, row_count in zip(
                episodes, batch.lengths, count_dump_rows(headers), strict=True
            ):
                row_count *= path in self.keys
                native_rows = (
                    _to_field_column(arrays[self.keys[path]], field)
                    if path in self.keys
                    else columns.create_zeros(field, 0)
                )
                if row_count < length and path not in extra_arrays and path not in self.keys:
                    raise DataError(
                        f"the array {path} is missing from the episode's extra group; expected {length} rows, as "
                        "exported."
                    )
                extra_rows = (
                    _to_field_column(extra_arrays[path], field)
                    if path in extra_arrays
                    else columns.create_zeros(field, length - row_count)
                )
                columns.validate_column(native_rows, field, row_count)
                columns.validate_column(extra_rows, field, length - row_count)
                segments += [native_rows, extra_rows]
            batch.steps[path] = np.concatenate(segments)
        return batch
