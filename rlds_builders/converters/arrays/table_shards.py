"""Grouping of table files into shards of one table, in which an episode can continue in the next file."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.arrays.environment_streams import count_interleaved_streams
from rlds_builders.converters.arrays.episode_boundaries import FlatRows
from rlds_builders.converters.arrays.file_discovery import can_be_shard
from rlds_builders.converters.arrays.role_mapping import create_ambiguity_error
from rlds_builders.converters.arrays.table_files import list_hugging_face_shards
from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import AmbiguousMappingError, DataError
from rlds_builders.formats import key_aliases

_MAX_COMPARED_IDS = 8  # The max number of episode ids that are compared per file.
_MAX_CLOCK_GAP = 1.5  # The max timestamp gap between two shards of one episode, in median step intervals.


def is_declared_one_table(paths: Sequence[Path], join_files: bool | None) -> bool:
    """Return whether `join_files`, or else Hugging Face's `state.json`, declares `paths` to be shards of one table."""
    if join_files is not None or paths[0].suffix != ".arrow":
        return bool(join_files) and len(paths) > 1
    directories = {path.parent for path in paths}
    is_split_dict = (paths[0].parent.parent / "dataset_dict.json").is_file()
    return (
        len(paths) > 1
        and (is_split_dict or len(directories) < len(paths))
        and all(map(list_hugging_face_shards, directories))
    )


def group_shards(
    paths: Sequence[Path], splits: Sequence[str], open_rows: Callable[[Path], FlatRows], join_files: bool | None
) -> list[list[Path]]:
    """Partition `paths` into the groups to read as one table each.

    `splits` has each file's split, or is empty. No group spans two splits. An unreadable file forms a separate group.
    """
    if join_files is False:
        return [[path] for path in paths]
    is_declared, groups = is_declared_one_table(paths, join_files), list[list[Path]]()
    pending_shards: list[_TableShard] = []
    for index, path in enumerate(paths):
        try:
            shard = _TableShard(path, open_rows)
        except AmbiguousMappingError:
            raise
        except DataError:  # The error is raised again when the file is read, where `skip_bad` applies.
            shard = None
        is_new_table = index and (
            (splits and splits[index] != splits[index - 1])
            or (is_declared and not join_files and path.parent != paths[index - 1].parent)
        )
        if is_new_table or not shard:
            groups += _group_consecutive_shards(pending_shards, is_declared)
            pending_shards = []
        if shard:
            pending_shards.append(shard)
        else:
            groups.append([path])
    return groups + _group_consecutive_shards(pending_shards, is_declared)


class _TableShard:
    """The episode ids and ending flags of the file at `path`.

    The file is not kept open, since the files together may exceed the available memory.
    """

    def __init__(self, path: Path, open_rows: Callable[[Path], FlatRows]) -> None:
        self.path, self.open_rows, rows = path, partial(open_rows, path), open_rows(path)
        option, explicit_key = rows.mapping.boundary or ("episode_id", None)
        id_key = explicit_key or _find_key(rows, key_aliases.BOUNDARY_KEYS["episode_id"])
        self.id_key = id_key if option == "episode_id" else None
        self.counter_key = _find_key(rows, key_aliases.COUNTER_KEYS)
        self.has_boundary_keys = bool(explicit_key) or any(
            any(rows.iter_named_keys(names)) for names in key_aliases.BOUNDARY_KEYS.values()
        )
        self.start_key = _find_key(rows, key_aliases.BOUNDARY_KEYS["episode_starts"])
        if option == "episode_starts" and explicit_key:
            self.start_key = next(iter(rows.select_row_keys(iter([explicit_key]))), None)
        ids = rows.read_column(self.id_key) if self.id_key else np.full(rows.row_count, None)
        self._run_starts = np.flatnonzero(np.append(rows.row_count > 0, ids[1:] != ids[:-1]))
        self.run_stops = np.append(self._run_starts, rows.row_count)[1:]
        self.ids: list[Any] = ids[self._run_starts].tolist()  # The id of each run of consecutive rows with equal ids.
        flags = (
            [rows.read_flag(key) for key in rows.select_row_keys(iter(rows.flag_meanings))] if rows.row_count else []
        )
        self.is_flagged: Array | None = np.any(flags, axis=0) if flags else None

    @cached_property
    def stream_count(self) -> int:
        return count_interleaved_streams(self.open_rows())

    def find_rows(self, episode_id: Any) -> Array:
        run_indices = np.flatnonzero([run_id == episode_id for run_id in self.ids])
        return columns.concatenate_ranges(
            self._run_starts[run_indices], (self.run_stops - self._run_starts)[run_indices]
        )


def _find_key(rows: FlatRows, names: Sequence[str]) -> str | None:
    return next(iter(rows.select_row_keys(rows.iter_named_keys(names))), None)


def _group_consecutive_shards(shards: list[_TableShard], is_declared: bool) -> list[list[Path]]:
    """Group `shards`, starting a new group wherever a file reuses an id for another episode.

    Files are joined only if an episode spans two of the files, or if `is_declared`.
    """
    if is_declared and shards:
        return [[shard.path for shard in shards]]
    groups: list[list[Path]] = []
    last_shards: dict[Any, _TableShard] = {}  # The last shard with each id in `shards[group_start:]`.
    group_start, is_joined = 0, False
    is_split_by_row_count = _is_split_by_row_count(shards)

    def close_group(stop: int) -> None:
        paths = [shard.path for shard in shards[group_start:stop]]
        groups.extend([paths] if is_joined else [[path] for path in paths])

    for index, shard in enumerate(shards):
        if shared_ids := [episode_id for episode_id in dict.fromkeys(shard.ids) if episode_id in last_shards]:
            earlier_shards = {episode_id: last_shards[episode_id] for episode_id in shared_ids[:_MAX_COMPARED_IDS]}
            if _is_continuation(earlier_shards, shard, is_split_by_row_count):
                is_joined = True
            else:
                close_group(index)
                group_start, is_joined, last_shards = index, False, {}
        last_shards |= dict.fromkeys(shard.ids, shard)
    close_group(len(shards))
    return groups


def _is_split_by_row_count(shards: list[_TableShard]) -> bool:
    """Return whether each id is contiguous across `shards`, and the files were split independently of the ids."""
    ids = [episode_id for shard in shards for episode_id in shard.ids]
    run_ids = [episode_id for index, episode_id in enumerate(ids) if not index or episode_id != ids[index - 1]]
    is_first_id_only = all(shard.ids[:1] == ids[:1] for shard in shards)  # Each file may restart its numbering.
    if len(run_ids) != len(set(run_ids)) or len(run_ids) < 2:
        return False
    if any(len(shard.ids) > 1 for shard in shards) and not is_first_id_only:
        return True
    if any(shard.is_flagged is None for shard in shards):
        return False
    # The files are one table if `endings` is set exactly where `ids` changes.
    endings = np.concatenate([np.asarray(shard.is_flagged)[shard.run_stops - 1] for shard in shards])
    return bool(endings[:-1].tolist() == [current_id != next_id for current_id, next_id in pairwise(ids)])


def _is_continuation(earlier_shards: dict[Any, _TableShard], shard: _TableShard, is_split_by_row_count: bool) -> bool:
    """Return whether the episodes of `earlier_shards`, which has the last file of each id, continue in `shard`."""
    if None in earlier_shards:
        return _is_stream_continuation(earlier_shards[None], shard)
    continuation_results = {
        next(
            _iter_continuation_evidence(
                earlier_shard, earlier_shard.find_rows(episode_id), shard, shard.find_rows(episode_id)
            ),
            None,
        )
        for episode_id, earlier_shard in earlier_shards.items()
    } - {None}
    if len(continuation_results) == 1:
        return bool(continuation_results.pop())
    if not continuation_results:
        if is_split_by_row_count:
            return True
        has_contiguous_episodes = all(
            len(set(table_shard.ids)) == len(table_shard.ids) for table_shard in (shard, *earlier_shards.values())
        )
        if has_contiguous_episodes and any(
            earlier_shard.ids[-1] != episode_id for episode_id, earlier_shard in earlier_shards.items()
        ):
            return False  # Each file restarts its episode numbering.
    episode_id, earlier_shard = next(iter(earlier_shards.items()))
    raise create_ambiguity_error(
        f"{shard.path}: {shard.id_key} {episode_id} is also in {earlier_shard.path.name}; cannot infer whether the "
        "episode continues",
        [
            ({"join_files": True}, "the files are one table, with one episode per id"),
            ({"join_files": False}, "each file has separate episodes"),
        ],
    )


def _is_stream_continuation(earlier_shard: _TableShard, later_shard: _TableShard) -> bool:
    """Return whether `later_shard` continues `earlier_shard`, for files without episode ids.

    Each environment is compared separately.
    """
    stride, earlier_row_count, later_row_count = (
        earlier_shard.stream_count,
        earlier_shard.run_stops[-1],
        later_shard.run_stops[-1],
    )
    if earlier_row_count < stride:
        return False
    offsets = np.arange(min(stride, later_row_count))
    is_ended = np.zeros(len(offsets), bool)
    if earlier_shard.is_flagged is not None:
        is_ended = earlier_shard.is_flagged[earlier_row_count - stride + offsets]
    continuation_results = {
        next(
            _iter_continuation_evidence(
                earlier_shard,
                np.arange((earlier_row_count + offset) % stride, earlier_row_count, stride),
                later_shard,
                np.arange(offset, later_row_count, stride),
            ),
            None,
        )
        for offset in (offsets if is_ended.all() else offsets[~is_ended])[:_MAX_COMPARED_IDS]
    } - {None}
    if (
        continuation_results
        or earlier_shard.is_flagged is None
        or earlier_shard.has_boundary_keys
        or not can_be_shard(earlier_shard.path)
    ):
        return continuation_results == {True}
    raise create_ambiguity_error(
        f"{earlier_shard.path}: the last row has no ending flag; cannot infer whether the episode continues in "
        f"{later_shard.path.name}",
        [
            ({"join_files": True}, "the files are one table, so the episode continues"),
            ({"join_files": False}, "each file has separate episodes"),
        ],
    )


def is_continued_in(earlier_rows: FlatRows, later_rows: FlatRows) -> bool:
    """Return whether the last episode of `earlier_rows` continues in `later_rows`.

    The last row must have no flag, and a next observation that differs from its own observation and equals the first
    observation of `later_rows`.
    """
    last_row = earlier_rows.row_count - 1
    return bool(
        earlier_rows.row_count
        and later_rows.row_count
        and any(earlier_rows.arrays.types[key][1].kind == "f" for key in earlier_rows.get_next_keys())
        and _is_next_observation(earlier_rows, last_row, later_rows, 0)
        and not _is_next_observation(earlier_rows, last_row, earlier_rows, last_row)
        and not earlier_rows.find_flagged_rows()[last_row]
    )


def _iter_continuation_evidence(
    earlier_shard: _TableShard, earlier_rows: Array, later_shard: _TableShard, later_rows: Array
) -> Iterator[bool]:
    """Yield whether `later_rows` continue `earlier_rows`, according to each conclusive test, most reliable first."""

    def read_from_both_shards(key: str | None, dtype_kinds: str) -> list[Array]:
        """Return the values of `key` in `earlier_shard` and `later_shard`, or [] unless both dtypes are in
        `dtype_kinds`.
        """
        tables = (earlier_shard.open_rows(), later_shard.open_rows()) if key else ()
        if not key or not all(
            key in file.arrays.types and file.arrays.types[key][1].kind in dtype_kinds for file in tables
        ):
            return []
        return [file.read_column(key)[rows] for file, rows in zip(tables, (earlier_rows, later_rows), strict=True)]

    if counters := read_from_both_shards(later_shard.counter_key, "iu"):
        yield bool(
            counters[1][0] == counters[0][-1] + 1
            or (later_shard.id_key and not np.isin(counters[0], counters[1]).any())
        )
    if earlier_shard.is_flagged is not None and earlier_shard.is_flagged[earlier_rows[-1]]:
        yield False
    if (
        not later_shard.id_key
        and (start_flags := read_from_both_shards(later_shard.start_key, "biuf"))
        and start_flags[0].any()
    ):
        yield not start_flags[1][0]
    earlier_table, later_table = earlier_shard.open_rows(), later_shard.open_rows()
    if _is_next_observation(earlier_table, earlier_rows[-1], later_table, later_rows[0]):
        yield True
    for file, rows in ((earlier_table, earlier_rows[-2:]), (later_table, later_rows[:2])):
        if len(rows) == 2 and _is_next_observation(file, rows[0], file, rows[1]):
            # Next observations match within a file, so the mismatch between the files is an episode boundary.
            yield False
    if later_shard.id_key and (
        timestamps := read_from_both_shards(
            later_table.mapping.order or _find_key(later_table, key_aliases.CLOCK_KEYS), "iuf"
        )
    ):
        intervals = np.concatenate([np.diff(column.astype(np.float64)) for column in timestamps])
        timestamp_gap = timestamps[1][0].item() - timestamps[0][-1].item()
        if (
            len(intervals)
            and (intervals >= 0).all()
            and timestamp_gap
            and timestamp_gap <= _MAX_CLOCK_GAP * np.median(intervals)
        ):
            yield timestamp_gap > 0


def _is_next_observation(file: FlatRows, row: int, next_file: FlatRows, next_row: int) -> bool:
    """Return whether the next observation in `row` of `file` equals the observation in `next_row` of `next_file`."""
    keys_by_path = {path: key for key, path in file.roles.paths.items()}
    key_pairs = [
        (key, keys_by_path[f"next_{path}"]) for path, key in keys_by_path.items() if f"next_{path}" in keys_by_path
    ]
    key_pairs = key_pairs or list(file.get_next_keys().items())  # Such as `state` and `next_state`, which have no role.
    return bool(key_pairs) and all(
        key in next_file.arrays.types
        and _has_equal_values(
            file.arrays.read_rows(next_key, row, row + 1), next_file.arrays.read_rows(key, next_row, next_row + 1)
        )
        for key, next_key in key_pairs
    )


def _has_equal_values(left_array: Array, right_array: Array) -> bool:
    """Return whether `left_array` and `right_array` have equal values.

    Numeric dtypes are ignored, since a column may be int64 in one CSV file and float64 in another.
    """
    if left_array.dtype.kind in "biuf" and right_array.dtype.kind in "biuf":
        return np.array_equal(left_array, right_array, equal_nan=True)
    return (left_array.shape, left_array.dtype) == (
        right_array.shape,
        right_array.dtype,
    ) and not columns.find_differing_rows(left_array, right_array).size
