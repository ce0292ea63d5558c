"""Detection and handling of the flat layouts of Diffusion Policy, imitation, Tianshou and CALVIN."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.arrays.containers import ArrayContainer
from rlds_builders.converters.arrays.episode_boundaries import EpisodeBoundaries, FlatRows
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.episodes import columns
from rlds_builders.errors import DataError, add_error_context, translate_parse_errors

CALVIN_EPISODES_FILE = "ep_start_end_ids.npy"
_IMITATION_KEYS = {"obs", "acts", "indices", "terminal"}
_TIANSHOU_TYPE_ATTRIBUTE = "__data_type__"


def apply_layout_defaults(arrays: ArrayContainer, mapping: ArrayMapping) -> tuple[ArrayMapping, list[str]]:
    """Return `mapping` with the defaults of a known layout of `arrays`, and the keys that store pickles as bytes."""
    if "meta/episode_ends" in arrays.types:  # Diffusion Policy and UMI
        return replace(mapping, default_observation="all"), []
    if not _is_tianshou(arrays):
        return mapping, []
    type_names = {
        key: attributes.get(_TIANSHOU_TYPE_ATTRIBUTE)
        for key, attributes in arrays.read_attributes().items()
        if key in arrays.types
    }
    pickled_keys = [key for key, type_name in type_names.items() if type_name not in ("ndarray", "Tensor")]
    return replace(mapping, constants=[*mapping.constants, "_indices"]), pickled_keys


def find_known_boundaries(rows: FlatRows) -> EpisodeBoundaries | None:
    """Return the boundaries of `rows` if it has the layout of imitation or Tianshou, and otherwise None."""
    types = rows.arrays.types
    if types.keys() >= _IMITATION_KEYS:
        lengths = np.diff([0, *rows.read_column("indices").tolist(), rows.row_count]).astype(np.int64)
        if types["obs"][0][:1] == (rows.row_count + len(lengths),) and (lengths > 0).all():
            return EpisodeBoundaries(lengths, "the key indices, as in the imitation library")
    return _find_tianshou_boundaries(rows) if _is_tianshou(rows.arrays) else None


def has_expected_pickles(arrays: ArrayContainer) -> bool:
    """Return whether `arrays` is from imitation or Tianshou, which store pickled auxiliary objects in every file."""
    return arrays.types.keys() >= _IMITATION_KEYS or _is_tianshou(arrays)


def _is_tianshou(arrays: ArrayContainer) -> bool:
    return "_meta/done" in arrays.types and "maxsize" in arrays.read_attributes().get("/", {})


def _find_tianshou_boundaries(rows: FlatRows) -> EpisodeBoundaries:
    """Return the boundaries in `rows`, which is one Tianshou ring buffer, or one ring buffer per environment.

    In each ring buffer, the oldest row follows the newest, and unused rows are zeros.
    """
    attributes = rows.arrays.read_attributes()["/"]
    with translate_parse_errors():
        ring_bounds: list[Any] = [
            [0],
            [attributes.get("_size")],
            [attributes.get("_insertion_idx", attributes.get("_index"))],
        ]
        if "_offset" in rows.arrays.types:
            ring_starts = rows.read_column("_offset")
            ring_bounds = [ring_starts, rows.read_column("_lengths"), rows.read_column("last_index") - ring_starts + 1]
        ring_row_indices = [
            ring_start + np.roll(np.arange(ring_size), -oldest_offset)
            for ring_start, ring_size, oldest_offset in zip(*ring_bounds, strict=True)
        ]
        row_order = np.concatenate(ring_row_indices)
        ends = np.union1d(
            np.flatnonzero(rows.read_flag("_meta/done")[row_order]) + 1, np.cumsum([0, *map(len, ring_row_indices)])
        )
    return EpisodeBoundaries(
        np.diff(ends), "the flag done in Tianshou's ring buffer, oldest row first", row_order=row_order
    )


def read_calvin_boundaries(directory: Path, files: list[Path]) -> EpisodeBoundaries:
    """Return the boundaries of the step `files`, from CALVIN's list of each episode's first and last step number."""
    with (
        add_error_context(index_file := directory / CALVIN_EPISODES_FILE),
        translate_parse_errors(),
        index_file.open("rb") as file,
    ):
        first_steps, last_steps = np.sort(np.load(file, allow_pickle=False), axis=0).T
        rows_by_step = {int(step_file.stem.rpartition("_")[2]): row_index for row_index, step_file in enumerate(files)}
    step_numbers = columns.concatenate_ranges(first_steps, last_steps - first_steps + 1).tolist()
    if missing_steps := [step_number for step_number in step_numbers if step_number not in rows_by_step]:
        raise DataError(
            f"{index_file}: step {missing_steps[0]} is listed but has no file in the directory. "
            "Copy or download the dataset again."
        )
    row_order = np.array([rows_by_step[step_number] for step_number in step_numbers])
    return EpisodeBoundaries(
        last_steps - first_steps + 1,
        f"{CALVIN_EPISODES_FILE}, with one file per step as in CALVIN",
        row_order=row_order,
    )
