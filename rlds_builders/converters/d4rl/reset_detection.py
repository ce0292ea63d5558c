"""Detection of environment resets that a flat file's flags do not describe, from a sample of its rows."""

import numpy as np

from rlds_builders.converters.arrays.ambiguity_checks import MAX_UNMARKED_ROWS
from rlds_builders.converters.arrays.autoreset import infer_autoreset
from rlds_builders.converters.arrays.environment_streams import find_interleaved_streams
from rlds_builders.converters.arrays.episode_boundaries import EpisodeBoundaries, FlatRows
from rlds_builders.converters.arrays.jump_detection import find_unmarked_resets
from rlds_builders.converters.arrays.role_mapping import (
    NO_AUTORESET,
    ArrayMapping,
    Interpretation,
    RoleAssignment,
    create_ambiguity_error,
)
from rlds_builders.converters.d4rl.boundaries import FLAG_KEYS
from rlds_builders.converters.d4rl.layout import FIELD_BY_KEY
from rlds_builders.converters.flat_arrays import ArrayFile
from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array, is_in_group

_MAX_SAMPLED_ROWS = 20_000


def _create_flat_rows(arrays: ArrayFile, environment_count: int | None = None) -> FlatRows:
    """Return `arrays` as `FlatRows` in which only D4RL's standard keys have a role or are flags."""
    mapping = ArrayMapping(environment_count=environment_count)
    rows = FlatRows(
        arrays,
        mapping,
        RoleAssignment.from_keys([key for key in arrays.types if is_in_group(key, *FIELD_BY_KEY)], mapping),
    )
    rows.flag_meanings = {key: flag_meaning for key, flag_meaning in rows.flag_meanings.items() if key in FLAG_KEYS}
    return rows


def needs_array_reader(arrays: ArrayFile, row_counts: Array, environment_count: int | None) -> bool:
    """Return whether `arrays` come from auto-resetting or interleaved environments, which D4RL cannot describe."""
    rows = _create_flat_rows(arrays, environment_count)
    streams = find_interleaved_streams(rows)
    if streams and (streams.is_vectorized or len(streams.lengths) > len(row_counts)):
        return True
    return infer_autoreset(rows, EpisodeBoundaries(row_counts, "at flags")) != NO_AUTORESET


def require_marked_time_limit(arrays: ArrayFile, row_counts: Array) -> None:
    """Raise `AmbiguousMappingError` if `arrays` has no `timeouts` and the observation jumps at a fixed period.

    Only the longest episode in `row_counts` is checked. A file with `next_observations` is accepted, because none of
    its transitions crosses a reset.
    """
    if "timeouts" in arrays.types or row_counts.max() <= MAX_UNMARKED_ROWS:
        return
    rows = _create_flat_rows(arrays)
    if rows.get_next_keys() or not (observation_keys := rows.get_observation_keys()):
        return
    row_count = min(row_counts.max(), _MAX_SAMPLED_ROWS, rows.get_sample_size(observation_keys))
    row_indices = columns.compute_starts(row_counts)[row_counts.argmax()] + np.arange(row_count)
    reset_rows = find_unmarked_resets(rows.read_vectors(observation_keys, row_indices))
    if reset_rows is None or len(reset_rows) < 2:
        return
    period = int(np.gcd.reduce(reset_rows))
    if period > 1 and 2 * len(reset_rows) >= (row_count - 1) // period:
        interpretations: list[Interpretation] = [
            ({"horizon": period}, f"a time limit of {period:,} steps also ends episodes"),
            ({"boundaries": "flags"}, "only terminals end episodes"),
        ]
        raise create_ambiguity_error(
            f"the key timeouts is missing, but the observation jumps every {period:,} rows", interpretations
        )
