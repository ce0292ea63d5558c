"""Arrays from several environments, split into streams. A stream is the rows of one environment's episodes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rlds_builders.converters.arrays.containers import ArrayContainer, ContainerFactory, MemoryArrays, get_container
from rlds_builders.converters.arrays.episode_boundaries import EpisodeBoundaries, FlatRows
from rlds_builders.converters.arrays.jump_detection import find_smooth_lag
from rlds_builders.converters.arrays.role_mapping import create_ambiguity_error, format_types
from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, format_count
from rlds_builders.formats import key_aliases
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import row_groups

_MAX_ENVIRONMENT_COUNT = 4096
_STRIDE_SAMPLE_ROWS = 32
_LAG_SAMPLE_ROWS = 512


class FlattenedArrays:
    """Arrays of shape (streams, steps, ...) as a container of (streams * steps, ...), read on demand."""

    pickled_keys: Sequence[str] = ()

    def __init__(
        self, reopen: ContainerFactory, step_count: int, key_origins: dict[str, tuple[str, int | None]]
    ) -> None:
        """Create the container. `key_origins` has the stored key and first step of each flattened key.

        If the first step is None, the stream's single value is repeated for each step.
        """
        self._reopen, self._step_count, self._key_origins = reopen, step_count, key_origins
        self.types, self.ignored_keys = dict(reopen().types), reopen().ignored_keys
        for key, (stored_key, first_step) in key_origins.items():
            shape, dtype = reopen().types[stored_key]
            self.types[key] = (shape[0] * step_count, *shape[1 if first_step is None else 2 :]), dtype

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        if key not in self._key_origins:
            return self._reopen().read_rows(key, start, stop)
        (stored_key, first_step), (shape, dtype) = self._key_origins[key], self.types[key]
        stop, segments = min(stop, shape[0]), []
        for stream_index in range(start // self._step_count, -(-stop // self._step_count)):
            stream_rows, offset = (
                self._reopen().read_rows(stored_key, stream_index, stream_index + 1),
                stream_index * self._step_count,
            )
            step_start, step_stop = max(start - offset, 0), min(stop - offset, self._step_count)
            if first_step is None:
                segments.append(np.repeat(stream_rows, step_stop - step_start, axis=0))
            else:
                segments.append(np.ascontiguousarray(stream_rows[0, first_step + step_start : first_step + step_stop]))
        return row_groups.concatenate_slices(segments) if segments else np.zeros((0, *shape[1:]), dtype)

    def read_value(self, key: str) -> Any:
        return (
            self.read_rows(key, 0, self.types[key][0][0])
            if key in self._key_origins
            else self._reopen().read_value(key)
        )

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return self._reopen().read_attributes()


def split_second_axis(rows: FlatRows) -> tuple[FlatRows, EpisodeBoundaries]:
    """Flatten `rows` of shape (steps, environments, ...) into consecutive streams.

    Return the flat rows and boundaries.
    """
    arrays, step_count = rows.arrays, rows.row_count
    environment_count = _get_second_dimension(rows, "environments")
    shapes = [(step_count, environment_count), (step_count + 1, environment_count)]
    keys = [key for key, (shape, _) in arrays.types.items() if shape[:2] in shapes]
    key_origins = _map_key_origins(rows, {key: arrays.types[key][0][0] for key in keys}, step_count)
    transposed_arrays = MemoryArrays(
        {
            key: arrays.read_value(key).swapaxes(0, 1) if key in key_origins else arrays.read_value(key)
            for key in arrays.types
        }
    )
    rows = _flatten_rows(rows, partial(get_container, transposed_arrays), step_count, key_origins)
    return rows, split_streams(rows, np.full(environment_count, step_count))


def split_first_axis(rows: FlatRows, reopen: ContainerFactory) -> tuple[FlatRows, EpisodeBoundaries]:
    """Flatten `rows` of shape (streams, steps, ...), in which an episode may end before its stream does."""
    stream_count, step_count = rows.row_count, _get_second_dimension(rows, "steps")
    shapes = {key: shape for key, (shape, _) in rows.arrays.types.items() if shape[:1] == (stream_count,)}
    key_origins = _map_key_origins(rows, {key: shape[1] for key, shape in shapes.items() if shape[1:]}, step_count)
    key_origins |= {
        key: (key, None) for key, shape in shapes.items() if not shape[1:] and key not in rows.flag_meanings
    }
    rows = _flatten_rows(rows, reopen, step_count, key_origins)
    return rows, _remove_padding(rows, stream_count, step_count) or split_streams(
        rows, np.full(stream_count, step_count)
    )


def has_early_endings(rows: FlatRows) -> bool:
    """Return whether an episode ends before the last step in `rows` of shape (episodes, steps, ...).

    A flag that stays set during real steps, such as a success flag, does not count as an ending.
    """
    types = rows.arrays.types
    step_counts = {shape[1:2] for key, (shape, _) in types.items() if rows.roles(key) == "action"}
    keys = [
        key for key in rows.flag_meanings if types[key][0][1:2] in step_counts - {()} and types[key][1].kind in "biuf"
    ]
    if len(step_counts) != 1 or not keys:
        return False
    is_flagged = np.any([_find_nonzero(rows.arrays.read_value(key), 2) for key in keys], axis=0)
    if not is_flagged[:, :-1].any():
        return False
    return bool((is_flagged[:, :-1] & ~is_flagged[:, 1:]).any()) or _is_padded(rows, is_flagged, 2)


def find_interleaved_streams(rows: FlatRows) -> EpisodeBoundaries | None:
    """Return the boundaries of environments that are interleaved in `rows`, or None if there are none.

    The environments are identified by `environment_count`, by a key such as `env_id`, or by the next observations.
    """
    if environment_count := rows.mapping.environment_count:
        return _split_by_ids(rows, np.arange(rows.row_count) % environment_count) if environment_count > 1 else None
    if rows.mapping.boundary or not rows.select_row_keys(iter(rows.flag_meanings)):
        return None
    has_boundary_keys = any(
        rows.select_row_keys(rows.iter_named_keys(names)) for names in key_aliases.BOUNDARY_KEYS.values()
    )
    environment_ids = None
    if keys := rows.select_row_keys(rows.iter_named_keys(key_aliases.ENVIRONMENT_KEYS)):
        environment_ids = np.unique(rows.read_column(keys[0]), return_inverse=True)[1]
        period = int(environment_ids.max()) + 1
        is_periodic = period > 1 and np.array_equal(environment_ids[period:], environment_ids[:-period])
        change_rows = np.flatnonzero(np.diff(environment_ids)) + 1
        if period == 1 or (has_boundary_keys and not is_periodic):
            return None
        if 2 * len(change_rows) < rows.row_count:
            return replace(split_streams(rows, np.diff([0, *change_rows, rows.row_count])), is_vectorized=False)
    elif stride := _find_stride(rows):
        environment_ids = np.arange(rows.row_count) % stride
    elif not has_boundary_keys and not rows.get_next_keys():
        _require_consecutive_steps(rows)
    return None if environment_ids is None else _split_by_ids(rows, environment_ids)


def count_interleaved_streams(rows: FlatRows) -> int:
    """Return the number of environments that are interleaved in `rows`, which is 1 for consecutive steps."""
    stream_boundaries = find_interleaved_streams(rows)
    if stream_boundaries is None or stream_boundaries.row_order is None or stream_boundaries.stream_lengths is None:
        return 1
    return len(stream_boundaries.stream_lengths)


def _split_by_ids(rows: FlatRows, environment_ids: Array) -> EpisodeBoundaries:
    return split_streams(rows, np.bincount(environment_ids), np.argsort(environment_ids, kind="stable"))


def _require_consecutive_steps(rows: FlatRows) -> None:
    """Raise an ambiguity error if each observation in `rows` is close to the observation N > 1 rows earlier."""
    keys = rows.get_observation_keys()
    is_flagged, row_count = rows.find_flagged_rows(), min(_LAG_SAMPLE_ROWS, rows.get_sample_size(keys))
    start = max(0, int(is_flagged.argmax()) - row_count // 2)
    indices = np.arange(start, min(rows.row_count, start + row_count))
    if not is_flagged[:-1].any() or not (lag := find_smooth_lag(rows.read_vectors(keys, indices), is_flagged[indices])):
        return
    raise create_ambiguity_error(
        f"each observation is closer to the one {lag:,} rows later than to the next, so the rows may be interleaved",
        [
            ({"environment_count": lag}, f"the rows of {lag:,} environments are interleaved"),
            ({"environment_count": 1}, "each row is the step after the preceding row"),
        ],
    )


def split_streams(rows: FlatRows, stream_lengths: Array, order: Array | None = None) -> EpisodeBoundaries:
    """Split the streams of `stream_lengths` after each ending flag, and at each marker such as `episode_starts`."""
    is_last = rows.find_flagged_rows(order)
    is_last[np.cumsum(stream_lengths) - 1] = True
    boundary_keys = [
        (option, key) for option, names in key_aliases.BOUNDARY_KEYS.items() for key in rows.iter_named_keys(names)
    ]
    for option, key in [rows.mapping.boundary] if rows.mapping.boundary else boundary_keys:
        if option == "episode_lengths" or not rows.select_row_keys(iter([key])):
            if rows.mapping.boundary:
                raise DataError(
                    f"{format_options({option: key})} cannot split the rows of several environments; expected "
                    "episode_id, episode_starts or episode_ends with one id or flag for each of the "
                    f"{rows.row_count:,} steps."
                )
            continue
        column = rows.read_column(key) if order is None else rows.read_column(key)[order]
        if option == "episode_ends":
            is_last |= column != 0
        else:
            is_last[:-1] |= column[1:] != (column[:-1] if option == "episode_id" else 0)
    lengths = np.diff(np.flatnonzero(is_last), prepend=-1)
    description = f"the ending flags of {format_count(len(stream_lengths), 'environment')}"
    return EpisodeBoundaries(lengths, description, row_order=order, stream_lengths=stream_lengths, is_vectorized=True)


def _find_stride(rows: FlatRows) -> int | None:
    """Return N > 1 if the next observation of row i in `rows` is the observation of row i + N, or else None.

    `reshape(-1, ...)` of arrays with N environments on axis 1 produces this order.
    """
    key_pairs = sorted(rows.get_next_keys().items(), key=lambda pair: rows.get_row_bytes(pair[0]))
    if (
        not key_pairs
        or rows.row_count < 2 * _STRIDE_SAMPLE_ROWS
        or rows.arrays.types[key_pairs[0][0]][1].kind not in "biuf"
    ):
        return None
    key, next_key = key_pairs[0]
    next_observations = rows.arrays.read_rows(next_key, 0, _STRIDE_SAMPLE_ROWS)

    def compute_match_rate(stride: int) -> float:
        observations = rows.arrays.read_rows(key, stride, stride + _STRIDE_SAMPLE_ROWS)
        return 1 - len(columns.find_differing_rows(observations, next_observations)) / _STRIDE_SAMPLE_ROWS

    if compute_match_rate(1) > 0.5:
        return None
    row_count = min(_MAX_ENVIRONMENT_COUNT + 1, rows.row_count - _STRIDE_SAMPLE_ROWS, rows.get_sample_size([key]))
    is_match = columns.flatten_rows(rows.arrays.read_rows(key, 0, row_count) == next_observations[0])
    candidate_strides = np.flatnonzero(is_match[2:].all(axis=1))[:_STRIDE_SAMPLE_ROWS] + 2
    return next((stride for stride in candidate_strides.tolist() if compute_match_rate(stride) >= 0.8), None)


def _get_second_dimension(rows: FlatRows, axis_name: str) -> int:
    """Return the size of axis 1 of the action and reward in `rows`, or else of the observation.

    `axis_name` names axis 1 in the error message.
    """
    types = rows.arrays.types
    roles = {"action", "reward"} & set(map(rows.roles, types)) or {"observation"}
    sizes = {shape[1:2] for key, (shape, _) in types.items() if rows.roles(key) in roles}
    if len(sizes) != 1 or not (size := sizes.pop()):
        raise DataError(
            f"expected the same number of {axis_name} on axis 1 of the {' and '.join(sorted(roles))}; "
            f"got:{format_types(types)}"
        )
    return size[0]


def _map_key_origins(rows: FlatRows, step_counts: dict[str, int], step_count: int) -> dict[str, tuple[str, int | None]]:
    """Return the stored key and first step of each flattened key. `step_counts` has the step count of each stored key.

    An observation with `step_count + 1` steps also supplies the next observation.
    """
    key_origins: dict[str, tuple[str, int | None]] = {}
    for key, key_step_count in step_counts.items():
        is_state = key in key_aliases.STATE_KEYS and "observation" not in map(rows.roles, step_counts)
        if key_step_count == step_count:
            key_origins[key] = key, 0
        elif key_step_count == step_count + 1 and (rows.roles(key) == "observation" or is_state):
            key_origins |= {key: (key, 0), f"next_{key}": (key, 1)}
    return key_origins


def _flatten_rows(
    rows: FlatRows, reopen: ContainerFactory, step_count: int, key_origins: dict[str, tuple[str, int | None]]
) -> FlatRows:
    """Return `rows` with axes 0 and 1 merged, and with roles for the next observations that `key_origins` derives."""
    paths = rows.roles.paths
    next_paths = {
        key: f"next_{paths[stored_key]}"
        for key, (stored_key, first_step) in key_origins.items()
        if first_step and stored_key in paths
    }
    arrays: ArrayContainer = FlattenedArrays(reopen, step_count, key_origins)
    return FlatRows(arrays, rows.mapping, replace(rows.roles, paths=paths | next_paths))


def _find_nonzero(array: Array, axis_count: int) -> Array:
    """For each index on the first `axis_count` axes of `array`, return whether any value is neither zero nor NaN."""
    return np.asarray((np.nan_to_num(array) != 0).reshape(*array.shape[:axis_count], -1).any(axis=-1))


def _is_padded(rows: FlatRows, is_flagged: Array, axis_count: int) -> bool:
    """Return whether every action and reward in `rows` after each stream's first `is_flagged` row is zero or NaN."""
    is_padding = np.cumsum(is_flagged, axis=1) > is_flagged
    keys = [key for key in rows.arrays.types if rows.roles(key) in ("action", "reward")]
    keys = [key for key in keys if rows.arrays.types[key][1].kind in "biuf"]
    nonzero_masks = (_find_nonzero(rows.arrays.read_value(key), axis_count).ravel() for key in keys)
    return bool(keys and is_padding.any()) and not any((mask & is_padding.ravel()).any() for mask in nonzero_masks)


def _remove_padding(rows: FlatRows, stream_count: int, step_count: int) -> EpisodeBoundaries | None:
    """Return one episode for each stream of `rows`, up to its first flag, or None unless all later rows are zero
    padding.
    """
    is_flagged = rows.find_flagged_rows().reshape(stream_count, step_count)
    if rows.mapping.autoreset or not _is_padded(rows, is_flagged, 1):
        return None
    lengths = np.where(is_flagged.any(axis=1), is_flagged.argmax(axis=1) + 1, step_count)
    starts = np.arange(stream_count) * step_count
    final_rows = None
    if not rows.get_next_keys() and (keys := rows.get_observation_keys()):
        # The first row after the ending is the final observation, unless it is zero or repeats the last observation.
        candidate_rows = (starts + lengths)[lengths < step_count]
        following_observations, last_observations = (
            rows.read_vectors(keys, candidate_rows),
            rows.read_vectors(keys, candidate_rows - 1),
        )
        is_final = _find_nonzero(following_observations, 1) & (following_observations != last_observations).any(axis=1)
        final_rows = np.where(np.isin(starts + lengths, candidate_rows[is_final]), starts + lengths, -1)
    description = "the first ending flag at each index on axis 0, omitting the zero rows after it"
    return EpisodeBoundaries(
        lengths, description, row_order=columns.concatenate_ranges(starts, lengths), final_rows=final_rows
    )
