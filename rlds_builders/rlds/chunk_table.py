"""The table of records that are chunks of a longer episode. It is a separate file, so the features are unaffected.

A row identifies its record by its index in the split, which no append or widening changes. A writer replaces the table
before it commits the records, so a reader ignores rows beyond the end of a split, and the next writer removes them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.episodes.chunk_assignment import CHUNK_DTYPE, ListingT, find_group_minima, mark_chunks
from rlds_builders.episodes.index import NO_NEXT_CHUNK, EpisodeListing
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import create_read_error
from rlds_builders.rlds.dataset_paths import CHUNKS_FILE
from rlds_builders.storage import typed_json

ChunkTable = dict[str, Array]  # The `CHUNK_DTYPE` rows of each split that has any, in the order of its records.


def create_table(episodes: EpisodeListing, splits: Mapping[str, Array]) -> ChunkTable:
    """Return the table for a dataset whose splits have the episodes at the indices in `splits`, in that order."""
    table, is_chunk = {}, episodes.is_chunk
    for split, indices in splits.items():
        if len(record_indices := np.flatnonzero(is_chunk[indices])):
            table[split] = np.empty(len(record_indices), CHUNK_DTYPE)
            table[split]["records"] = record_indices
            for name, column in episodes.describe_chunks().items():
                table[split][name] = column[indices[record_indices]]
    return table


def truncate_table(table: ChunkTable, record_counts: Mapping[str, int]) -> ChunkTable:
    """Return the rows of `table` for committed records. `record_counts` has the committed count of each split."""
    committed_rows = {split: rows[rows["records"] < record_counts.get(split, 0)] for split, rows in table.items()}
    return {split: rows for split, rows in committed_rows.items() if len(rows)}


def extend_table(table: ChunkTable, record_counts: Mapping[str, int], appended_table: ChunkTable) -> ChunkTable:
    """Return `table` with the rows of `appended_table`, for splits that had `record_counts` records before the append.

    The appended chunks get new `parents` values.
    """
    table = truncate_table(table, record_counts)
    first_parent = max((int(rows["parents"].max()) + 1 for rows in table.values()), default=0)
    for split, rows in appended_table.items():
        shifted_rows = rows.copy()
        shifted_rows["records"] += record_counts.get(split, 0)
        shifted_rows["parents"] += first_parent
        table[split] = np.concatenate([table.get(split, rows[:0]), shifted_rows])
    return table


def apply_table(episodes: EpisodeListing, table: ChunkTable, record_counts: Mapping[str, int]) -> EpisodeListing:
    """Return `episodes` with the chunks of `table`. `record_counts` includes the records of skipped shards."""
    if not (table := truncate_table(table, record_counts)):
        return episodes
    first_numbers_by_split = dict(zip(record_counts, np.cumsum([0, *record_counts.values()]), strict=False))
    episode_numbers = np.concatenate([rows["records"] + first_numbers_by_split[split] for split, rows in table.items()])
    is_readable = np.isin(episode_numbers, episodes.numbers)
    rows = np.concatenate(list(table.values()))[is_readable]
    rows["records"] = np.searchsorted(episodes.numbers, episode_numbers[is_readable])
    return mark_chunks(episodes, rows)


def renumber_parents(episodes: ListingT) -> ListingT:
    """Return `episodes` with parents that are derived from `ranks`, and so do not depend on the record order.

    Records with the same rank and ID are copies of one episode.
    """
    keys = np.unique(episodes.ranks, return_inverse=True)[1]
    if keys.max(initial=-1) + 1 < len(keys):
        id_keys = np.arange(len(keys)) if episodes.ids is None else np.unique(episodes.ids, return_inverse=True)[1]
        keys = np.unique(keys * len(keys) + id_keys, return_inverse=True)[1]
    return episodes.replace(parents=find_group_minima(keys, episodes.parents) if episodes.is_chunk.any() else keys)


def format_table(table: ChunkTable) -> dict[str, Any]:
    """Return `table` as the JSON-serializable dict that is stored in `CHUNKS_FILE`."""
    return {split: {name: rows[name].tolist() for name in CHUNK_DTYPE.fields or ()} for split, rows in table.items()}


def read_table(directory: Path) -> ChunkTable:
    """Read the chunk table in `directory`. Return {} if there is no `CHUNKS_FILE`."""
    if not (path := directory / CHUNKS_FILE).exists():
        return {}
    content = typed_json.read_json(path)
    try:
        return {split: _parse_rows(columns) for split, columns in content.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise create_read_error(
            path,
            f"the chunk table is corrupt ({type(error).__name__}: {error}); expected each split to have the "
            f"integer lists {', '.join(CHUNK_DTYPE.fields or ())}. Copy or download the file again.",
        ) from None


def _parse_rows(columns: Mapping[str, Any]) -> Array:
    rows = np.empty(len(columns["records"]), CHUNK_DTYPE)
    for name in CHUNK_DTYPE.fields or ():
        column, minimum = np.array(columns[name]), NO_NEXT_CHUNK if name == "next_offsets" else 0
        if column.shape != rows.shape or column.dtype.kind != "i" or (column < minimum).any():
            raise ValueError(
                f"column {name!r} must have {len(rows)} integers of at least {minimum}; found {column.size} "
                f"{column.dtype} values that start with {column.ravel()[:5].tolist()}"
            )
        rows[name] = column
    if (np.diff(rows["records"]) <= 0).any():
        raise ValueError(
            f"column 'records' must be increasing; found the values {rows['records'][:5].tolist()} (first 5 of "
            f"{len(rows)})"
        )
    return rows
