"""Episode boundaries in flat arrays, in which all episodes share one row axis."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlds_builders.converters.arrays import jump_detection
from rlds_builders.converters.arrays.containers import ArrayContainer
from rlds_builders.converters.arrays.role_mapping import JUMPS, ArrayMapping, RoleAssignment, create_ambiguity_error
from rlds_builders.converters.flat_arrays import split_episodes_at_horizon
from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.batch import BATCH_BYTES, find_consecutive_ranges
from rlds_builders.episodes.flags import as_flags
from rlds_builders.episodes.schema import NUMERIC_DTYPES, TEXT, Array, Field, is_in_group, select_by_prefix
from rlds_builders.errors import DataError, add_error_context, format_count
from rlds_builders.formats import key_aliases
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import row_groups
from rlds_builders.storage.directory_listing import to_natural_sort_key
from rlds_builders.storage.metadata_limit import compute_array_bytes

MIN_MEAN_LENGTH = 5
_SAMPLE_BYTES = 16 << 20
# Max bytes per row of an observation array that is used for reset detection. If every array exceeds this limit, the
# array with the smallest rows is used.
_MAX_VECTOR_BYTES = 4 << 10
_MAX_SCAN_BYTES = 64 << 20
_ROWS_PER_READ = 1 << 18
_ORDER_KEYS = (*key_aliases.COUNTER_KEYS, *key_aliases.CLOCK_KEYS)


@dataclass(frozen=True)
class EpisodeBoundaries:
    """The partition of flat rows into episodes."""

    lengths: Array  # The row count of each episode.
    description: str  # What delimits the episodes, for the summary.
    # The options that would request these boundaries explicitly.
    options: dict[str, str] = dataclasses.field(default_factory=dict)
    row_order: Array | None = None  # The stored row indices in episode order, or None if the rows are stored in order.
    episode_ids: Array | None = None
    id_key: str | None = None
    stream_lengths: Array | None = None  # The number of consecutive rows of each environment, if known.
    is_vectorized: bool = False  # Whether the layout indicates a vector environment.
    final_rows: Array | None = None  # For each episode, the stored row of its final observation, or -1.
    has_final: Array | None = None  # For each episode, whether its last next observation is final.


class FlatRows:
    """A container in which axis 0 has one row for each step of all episodes."""

    def __init__(self, arrays: ArrayContainer, mapping: ArrayMapping, roles: RoleAssignment) -> None:
        self.arrays, self.mapping, self.roles = arrays, mapping, roles
        lengths = {key: shape[0] for key, (shape, _) in arrays.types.items() if shape}
        length_counts = Counter(
            [length for key, length in lengths.items() if roles(key) == "action"] or lengths.values()
        )
        self.row_count = max(length_counts, key=lambda length: (length_counts[length], length), default=0)
        self.flag_meanings = {
            key: flag_meaning for key in lengths if (flag_meaning := mapping.get_flag_meaning(key, roles.root))
        }
        self._flag_cache: dict[str, Array] = {}

    def read_column(self, key: str) -> Array:
        """Return the array `key` as a 1-D array. Raise `DataError` unless the array has one value per row."""
        shape, dtype = self.arrays.types[key]
        if not shape or np.prod(shape[1:]) != 1:
            raise DataError(
                f"array {key!r} has shape {shape}; expected one value per row. Specify a key whose rows are scalars."
            )
        column = np.empty(shape[0], value_conversion.as_column(np.zeros(0, dtype)).dtype)
        for start in range(0, len(column), _ROWS_PER_READ):
            segment = self.arrays.read_rows(key, start, start + _ROWS_PER_READ)
            column[start : start + _ROWS_PER_READ] = value_conversion.as_column(segment).ravel()
        return column

    def iter_named_keys(self, names: Sequence[str]) -> Iterator[str]:
        """Yield the keys without a role that have one of `names` and one value per row, at most one group deep."""
        scalar_keys = [key for key, (shape, _) in self.arrays.types.items() if shape and np.prod(shape[1:]) == 1]
        candidate_keys = [key for key in scalar_keys if key.count("/") <= 1 and not self.roles(key)]
        return (
            key
            for name in names
            for key in candidate_keys
            if key_aliases.normalize_name(key.rpartition("/")[2]) == name
        )

    def select_row_keys(self, keys: Iterator[str]) -> list[str]:
        """Return the `keys` whose arrays have exactly one row per step."""
        return [key for key in keys if self.arrays.types[key][0][0] == self.row_count]

    def read_flag(self, key: str) -> Array:
        """Return, for each row of the flag `key`, whether any of its values is set."""
        if key in self._flag_cache:
            return self._flag_cache[key]
        flags = value_conversion.as_column(self.arrays.read_value(key))
        if flags.dtype == object:
            raise DataError(
                f"the flag {key!r} contains text such as {flags.flat[0]!r}; expected booleans, or 0 and 1. Convert "
                f"the values, or pass {format_options({'ignore': key})}."
            )
        self._flag_cache[key] = np.asarray(as_flags(key, flags).reshape(len(flags), -1).any(axis=1))
        return self._flag_cache[key]

    def find_flagged_rows(self, order: Array | None = None, flag_meanings: Sequence[str] | None = None) -> Array:
        """Return, for each row in `order`, whether a flag with one of `flag_meanings` (default: any flag) is set."""
        is_flagged = np.zeros(self.row_count, bool)
        for key in self.select_row_keys(iter(self.flag_meanings)):
            if (flag_meanings is None or self.flag_meanings[key] in flag_meanings) and not is_in_group(key, "ending"):
                is_flagged |= self.read_flag(key)
        return is_flagged if order is None else is_flagged[order]

    def list_step_groups(self) -> set[str]:
        """Return the top-level names of the step fields that the keys map to."""
        return {path.partition("/")[0] for path in self._step_keys}

    @cached_property
    def _step_keys(self) -> dict[str, str]:
        types = self.arrays.types
        fields = {
            key: Field(dtype.name if dtype.name in NUMERIC_DTYPES else TEXT, shape[1:])
            for key, (shape, dtype) in types.items()
        }
        return self.roles.map_step_paths(fields, self.mapping.default_observation)

    def get_row_bytes(self, key: str) -> int:
        return compute_array_bytes(*self.arrays.types[key]) // max(1, self.row_count)

    def get_sample_size(self, keys: Sequence[str]) -> int:
        """Return the maximum number of rows of `keys` that fit in `_SAMPLE_BYTES`."""
        return max(1, _SAMPLE_BYTES // max(1, sum(map(self.get_row_bytes, keys))))

    def get_numeric_keys(self, role: str) -> list[str]:
        """Return the numeric keys with `role` that have one row per step."""
        types = {key: self.arrays.types[key] for key in select_by_prefix(self._step_keys, role).values()}
        return [key for key, (shape, dtype) in types.items() if shape[:1] == (self.row_count,) and dtype.kind in "biuf"]

    def get_observation_keys(self) -> list[str]:
        """Return the observation keys whose rows fit in `_MAX_VECTOR_BYTES`, or else the key with the smallest rows."""
        keys = sorted(self.get_numeric_keys("observation"), key=self.get_row_bytes)
        return [key for key in keys if self.get_row_bytes(key) <= _MAX_VECTOR_BYTES] or keys[:1]

    def get_next_keys(self) -> dict[str, str]:
        """Map each observation key to the key of its next observation, if both arrays have the same shape and dtype."""
        keys, types = self._step_keys, self.arrays.types
        next_key_by_key = {
            keys[path]: keys[f"next_{path}"] for path in select_by_prefix(keys, "observation") if f"next_{path}" in keys
        }
        return {
            key: next_key
            for key, next_key in next_key_by_key.items()
            if types[key] == types[next_key] and types[key][0][:1] == (self.row_count,)
        }

    def read_rows(self, key: str, indices: Array) -> Array:
        segments = [
            self.arrays.read_rows(key, start, stop) for start, stop in find_consecutive_ranges(indices) or [(0, 1)]
        ]
        return row_groups.concatenate_slices(segments)[: len(indices)]

    def read_vectors(self, keys: Sequence[str], indices: Array) -> Array:
        """Return the rows `indices` of the numeric arrays `keys`, concatenated into one vector per row."""
        return np.hstack(
            [np.zeros((len(indices), 0)), *(columns.flatten_rows(self.read_rows(key, indices)) for key in keys)]
        )

    def find_discontinuities(self, order: Array | None = None) -> Array:
        """Return the indices, in `order`, of the rows whose next observation is not the following row's observation."""
        row_indices = [np.zeros(0, np.int64)]
        for key, next_key in self.get_next_keys().items():
            if order is not None:
                observations, next_observations = (
                    self.arrays.read_rows(name, 0, self.row_count) for name in (key, next_key)
                )
                row_indices.append(columns.find_differing_rows(observations[order[1:]], next_observations[order[:-1]]))
                continue
            rows_per_read = max(1, BATCH_BYTES // max(1, self.get_row_bytes(key)))
            for start in range(0, self.row_count - 1, rows_per_read):
                observations = self.arrays.read_rows(key, start + 1, start + 1 + rows_per_read)
                next_observations = self.arrays.read_rows(next_key, start, start + len(observations))
                row_indices.append(start + columns.find_differing_rows(observations, next_observations))
        return np.unique(np.concatenate(row_indices))

    def find_unmarked_resets(self) -> Array | None:
        """Return the rows that follow a jump of the observation, or None if a reset would not be visible."""
        keys = self.get_observation_keys()
        value_count = sum(np.prod(self.arrays.types[key][0], dtype=np.int64) for key in keys)
        if not keys or 8 * value_count > _MAX_SCAN_BYTES:
            return None
        return jump_detection.find_unmarked_resets(self.read_vectors(keys, np.arange(self.row_count)))

    def to_single_episode(self) -> EpisodeBoundaries:
        return EpisodeBoundaries(np.array([self.row_count]), "the end of the data, since no key marks boundaries")

    def find_boundaries(self, use_flags: bool = True) -> EpisodeBoundaries | None:
        """Return the boundaries that `self.mapping` specifies or a key marks, or None if nothing marks several
        episodes.

        If `use_flags`, ending flags and mismatched next observations also count as markers.
        """
        if self.mapping.boundary:
            return self._split_by_key(*self.mapping.boundary)
        if self.mapping.episodes == JUMPS:
            if (resets := self.find_unmarked_resets()) is None:
                raise DataError(
                    f"{format_options({'episodes': JUMPS})} requires a numeric observation of at most "
                    f"{_MAX_SCAN_BYTES // 8:,} values in total that changes gradually; got the keys "
                    f"{self.get_observation_keys()}. Use another option to specify the episode boundaries."
                )
            return EpisodeBoundaries(np.diff([0, *resets, self.row_count]), "jumps of the observation")
        for option, names in key_aliases.BOUNDARY_KEYS.items():
            keys = self.iter_named_keys(names)
            for key in self.select_row_keys(keys) if option == "episode_id" else keys:
                if len((boundaries := self._split_by_key(option, key)).lengths) > 1 or boundaries.row_order is not None:
                    return boundaries
        return self._split_by_counter() or (
            (self._split_by_flags() or self._split_by_discontinuities()) if use_flags else None
        )

    def _split_by_key(self, option: str, key: str) -> EpisodeBoundaries:
        """Return the boundaries in the array `key`, which is the value of the boundary option `option`."""
        markers, row_count = self.read_column(key), self.row_count
        if option == "episode_id":
            return self._split_by_id(key, markers)
        if markers.dtype == object:
            raise DataError(
                f"the {option} key {key!r} contains text; expected numbers or flags. Specify a numeric key, or "
                f"pass {format_options({'ignore': key})}."
            )
        if option == "episode_lengths":
            ends = np.cumsum(markers)
        elif len(markers) == row_count and np.isin(markers, (0, 1)).all():
            ends = np.union1d(np.flatnonzero(markers) + (option == "episode_ends"), [0, row_count])[1:]
        elif option == "episode_starts":
            ends = np.append(markers[markers > 0], row_count)
        else:
            # `markers` are inclusive ends if the last marker is `row_count - 1`, and otherwise exclusive.
            ends = markers + (len(markers) and markers[-1] == row_count - 1)
        lengths = np.diff(ends, prepend=0).astype(np.int64)
        if not len(ends) or ends[-1] != row_count or (lengths <= 0).any() or (ends % 1).any():
            marker_text = np.array2string(markers, threshold=6, separator=", ")
            raise DataError(
                f"the {option} key {key!r} has the values {marker_text}; expected values that partition the "
                f"{row_count:,} rows. If it does not mark episodes, pass {format_options({'ignore': key})}."
            )
        return EpisodeBoundaries(lengths, f"the key {key}", {option: key})

    def _split_by_id(self, key: str, ids: Array) -> EpisodeBoundaries:
        """Return one episode for each distinct value in `ids`, which is the array `key`."""
        if len(ids) != self.row_count:
            raise DataError(
                f"the episode_id key {key!r} has {len(ids):,} rows; expected {self.row_count:,}. Specify a key "
                "with one id per step."
            )
        if (missing_rows := np.flatnonzero((ids != ids) if ids.dtype != object else ids == "")).size:
            raise DataError(
                f"the episode_id key {key!r} has no value in row {missing_rows[0]}; expected an id in every "
                "row. Add the id, or delete the row."
            )
        run_starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
        unique_ids, run_id_indices = np.unique(ids[run_starts], return_inverse=True)
        run_lengths = np.diff(run_starts, append=len(ids))
        order_key = self.mapping.order or next(iter(self.select_row_keys(self.iter_named_keys(_ORDER_KEYS))), None)
        order_values = self.read_column(order_key) if order_key else None
        if order_values is not None and len(order_values) != len(ids):
            raise DataError(
                f"the order key {order_key!r} has {len(order_values):,} rows; expected {len(ids):,}. Specify a key "
                "with one value per step."
            )
        options = {"episode_id": key} | ({"order": order_key} if order_key else {})
        description = f"the key {key}" + (f", with rows ordered by {order_key}" if order_key else "")
        if len(unique_ids) == len(run_starts) and (
            order_values is None or np.isin(_find_decreases(order_values), run_starts).all()
        ):
            return EpisodeBoundaries(run_lengths, description, options, None, ids[run_starts], key)
        if (
            order_values is not None
            and not self.mapping.boundary
            and order_key in [*self.iter_named_keys(key_aliases.COUNTER_KEYS)]
        ):
            starts = np.union1d(run_starts, _find_decreases(order_values))
            # If every reset restarts the counter `order_key`, each of `ids` identifies a run or a player that has
            # several episodes.
            if (order_values[starts] == order_values.min()).all():
                return EpisodeBoundaries(np.diff(starts, append=len(ids)), f"resets of the counter {order_key}")
        id_ranks = np.argsort(sorted(range(len(unique_ids)), key=lambda index: _get_id_sort_key(unique_ids[index])))
        episode_indices = np.repeat(id_ranks[run_id_indices], run_lengths)
        row_order = np.lexsort(
            [episode_indices]
            if order_values is None
            else [np.unique(order_values, return_inverse=True)[1], episode_indices]
        )
        lengths = np.bincount(episode_indices)
        if order_values is not None:
            with add_error_context(order_key):
                _require_distinct_steps(
                    order_values[row_order],
                    ids[row_order],
                    key,
                    order_key in [*self.iter_named_keys(key_aliases.CLOCK_KEYS)],
                )
        return EpisodeBoundaries(lengths, description, options, row_order, unique_ids[np.argsort(id_ranks)], key)

    def _split_by_counter(self) -> EpisodeBoundaries | None:
        """Return the boundaries at which a key in `COUNTER_KEYS` resets, if that counter increases by 1 in all other
        rows.
        """
        for key in self.select_row_keys(self.iter_named_keys(key_aliases.COUNTER_KEYS)):
            if (counter := self.read_column(key)).dtype != object:
                starts = np.flatnonzero(counter == counter[0])
                lengths = np.diff(starts, append=len(counter))
                if len(starts) > 1 and np.array_equal(counter - counter[0], columns.compute_step_indices(lengths)):
                    return EpisodeBoundaries(lengths, f"resets of the counter {key}")
        return None

    def _split_by_flags(self) -> EpisodeBoundaries | None:
        """Return a boundary after each row with an ending flag, or None if no unflagged row follows a flagged one."""
        if not (keys := self.select_row_keys(iter(self.flag_meanings))):
            return None
        is_flagged = np.any([self.read_flag(key) for key in keys], axis=0)
        if not (is_flagged[:-1] & ~is_flagged[1:]).any():
            return None
        lengths = np.diff(np.union1d(np.flatnonzero(is_flagged) + 1, [0, self.row_count]))
        is_explicit = (
            self.mapping.episodes
            or self.mapping.autoreset
            or any(key in role_keys for role_keys in self.mapping.roles.values() for key in keys)
        )
        # A success flag stays set in consecutive rows, which would become one-step episodes.
        if not is_explicit and 2 * (lengths == 1).sum() >= max(3, len(lengths)):
            raise create_ambiguity_error(
                f"the flag {keys[0]!r} is set in many consecutive rows, so it may mark success instead of endings",
                [
                    ({"episodes": "rows"}, f"{format_count(len(lengths), 'episode')}, most with one step"),
                    ({"episodes": "/"}, "one episode"),
                ],
            )
        return EpisodeBoundaries(lengths, f"rows with the flag {' or '.join(keys)}")

    def _split_by_discontinuities(self) -> EpisodeBoundaries | None:
        """Return a boundary wherever the next observation differs from the following row's observation.

        Return None if there is no such row, or more than one per `MIN_MEAN_LENGTH` rows.
        """
        ends = self.find_discontinuities() + 1
        if not 0 < len(ends) <= self.row_count // MIN_MEAN_LENGTH:
            return None
        return EpisodeBoundaries(
            np.diff([0, *ends, self.row_count]),
            f"rows in which {next(iter(self.get_next_keys().values()))} differs from the following observation",
        )


def apply_horizon(boundaries: EpisodeBoundaries, horizon: int | None) -> EpisodeBoundaries:
    """Return `boundaries` with each episode that is longer than `horizon` split after every `horizon` rows."""
    if not horizon or boundaries.lengths.max() <= horizon:
        return boundaries
    lengths = split_episodes_at_horizon(boundaries.lengths, horizon)
    description = f"{boundaries.description}, and by a horizon of {horizon:,} rows"
    if boundaries.final_rows is not None or boundaries.has_final is not None:
        raise DataError(
            f"the longest episode has {boundaries.lengths.max():,} rows; expected at most {horizon:,} with "
            f"{format_options({'horizon': horizon})}. Increase `horizon` or remove it."
        )
    return dataclasses.replace(boundaries, lengths=lengths, description=description, episode_ids=None, id_key=None)


def _find_decreases(order_values: Array) -> Array:
    """Return the indices at which `order_values` is less than in the preceding row."""
    return np.flatnonzero(order_values[1:] < order_values[:-1]) + 1


def _require_distinct_steps(order_values: Array, ids: Array, id_key: str, is_clock: bool) -> None:
    """Raise `DataError` if `order_values` repeats within one of `ids`, which means that two episodes share an id.

    Repeats are allowed if `is_clock`, because a clock may have a low resolution. `order_values` that are text of
    varying length are rejected, because their lexicographic order may not be the step order.
    """
    if order_values.dtype == object and len(set(map(len, order_values))) > 1:
        raise DataError(
            f"the order key contains text such as {order_values[0]!r}; expected numbers or timestamps. Pass "
            f"{format_options({'order': 'KEY'})} with a numeric key."
        )
    if (
        not is_clock
        and (duplicate_rows := np.flatnonzero((order_values[1:] == order_values[:-1]) & (ids[1:] == ids[:-1]))).size
    ):
        raise DataError(
            f"the value {order_values[duplicate_rows[0]]} occurs twice where {id_key} is {ids[duplicate_rows[0]]}; "
            f"expected each step once per episode. Pass {format_options({'episode_id': 'KEY'})} with a key that is "
            "unique to each episode."
        )


def _get_id_sort_key(episode_id: Any) -> Any:
    return to_natural_sort_key(episode_id) if isinstance(episode_id, str) else episode_id
