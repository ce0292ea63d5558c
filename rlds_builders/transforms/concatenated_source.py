"""Concatenating the episodes of several sources."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import can_skip_scan, read_episode_ids, run_with_schema_retry, scan_source
from rlds_builders.episodes import columns, schema_inference, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch, group_by_partition
from rlds_builders.episodes.chunk_assignment import join_partial_parents
from rlds_builders.episodes.headers import EPISODE_FIELDS, concatenate_headers, has_episode_ids
from rlds_builders.episodes.index import EpisodeListing
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group, select_by_prefix
from rlds_builders.errors import SchemaMismatchError
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.metadata_merge import intersect_metadata, merge_metadata
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceCapabilities, SourceInfo
from rlds_builders.formats.transform import SourceTransform


class ConcatenatedSource(SourceTransform):
    """The episodes of `parents` in sequence. `episode_index` starts at `first_index`, and `ids` replace `episode_id`.

    `parents` must have the same fields, except for float precision and masks. A missing mask is treated as all true.
    """

    def __init__(self, parents: Sequence[Source], ids: Array | None = None, first_index: int = 0) -> None:
        self._ids, self._first_index = ids, first_index
        self._offsets = np.cumsum([0, *map(len, parents)])
        super().__init__(*parents)

    def transform_info(self) -> SourceInfo:
        infos = [parent.info for parent in self.parents]
        splits: dict[str, list[Array]] = {}
        for info, offset in zip(infos, self._offsets, strict=False):
            for name, indices in info.splits.items():
                splits.setdefault(name, []).append(indices + offset)
        diagnostics = Diagnostics.create(skip_reasons=(reason for info in infos for reason in info.diagnostics.skipped))
        return SourceInfo(
            infos[0].path,
            _merge_schemas(self.parents),
            self._concatenate_listings(infos),
            is_schema_guessed=any(info.is_schema_guessed for info in infos),
            splits={name: np.concatenate(runs) for name, runs in splits.items()},
            has_selected_splits=all(info.has_selected_splits or info.splits.keys() <= {"train"} for info in infos),
            metadata=merge_metadata([info.metadata for info in infos]),
            has_stale_metadata=True,
            has_changed_steps=any(info.has_changed_steps for info in infos),
            provenance=Provenance(
                intersect_metadata([info.provenance.layouts for info in infos]),
                intact=False,
                origin=intersect_metadata([info.provenance.origin for info in infos]),
            ),
            attribution=intersect_metadata([info.attribution for info in infos]),
            diagnostics=diagnostics.merge_notes(note for info in infos for note in info.diagnostics.entries),
            capabilities=SourceCapabilities(
                is_prefetchable=all(info.capabilities.is_prefetchable for info in infos),
                has_video=any(info.capabilities.has_video for info in infos),
                calls_user_function=any(info.capabilities.calls_user_function for info in infos),
            ),
            files=tuple(file for info in infos for file in info.files),
        )

    def _concatenate_listings(self, infos: Sequence[SourceInfo]) -> EpisodeListing:
        listings = [info.episodes for info in infos]
        episode_numbers, number_count = _renumber_episodes(listings)
        namespaces = [info.episodes.parent_namespace or str(info.path) for info in infos]
        first_parents = np.cumsum([0, *(listing.parents.max(initial=-1) + 1 for listing in listings)])
        listing = EpisodeListing(
            sizes=np.concatenate([listing.sizes for listing in listings]),
            numbers=episode_numbers,
            parents=np.concatenate(
                [listing.parents + first_parent for listing, first_parent in zip(listings, first_parents, strict=False)]
            ),
            step_offsets=np.concatenate([listing.step_offsets for listing in listings]),
            next_offsets=np.concatenate([listing.next_offsets for listing in listings]),
            cut_offsets=np.concatenate([listing.cut_offsets for listing in listings]),
            ranks=np.arange(len(episode_numbers)),
            ids=columns.concatenate_optional_arrays([listing.ids for listing in listings])
            if self._ids is None
            else self._ids,
            number_count=number_count,
            skipped_numbers=tuple(np.setdiff1d(np.arange(number_count), episode_numbers).tolist()),
            parent_namespace=hashlib.sha256(repr([namespaces, self._offsets]).encode()).hexdigest(),
        )
        if listing.is_chunk.any():
            keys = [
                (name, parent)
                for name, parent_listing in zip(namespaces, listings, strict=True)
                for parent in parent_listing.parents
            ]
            listing = join_partial_parents(listing, keys)
        if any(info.headers is None for info in infos):
            return listing
        headers = concatenate_headers(info.headers for info in infos if info.headers is not None)
        headers["index"] = listing.ranks + self._first_index
        return listing.with_headers(headers)

    def map_indices(self, indices: Array) -> Iterator[tuple[Source, Array]]:
        return (
            (self.parents[parent_index], run_indices)
            for parent_index, run_indices in group_by_partition(indices, self._offsets)
        )

    def copies_field(self, path: str | None) -> bool:
        if path is not None:
            return all(parent.schema.steps.get(path) == self.schema.steps[path] for parent in self.parents)
        return all(parent.schema == self.schema for parent in self.parents)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        runs = self.map_indices(indices)
        batch = EpisodeBatch.join(
            parent_batch
            for parent, run_indices in runs
            for parent_batch in _read_conformed(parent, run_indices, schema, threads)
        )
        if self._ids is not None:
            batch.episode["episode_id"] = self._ids[indices]
        if self.schema.episode.get("episode_index") == EPISODE_FIELDS["episode_index"]:
            batch.episode["episode_index"] = indices + self._first_index
        return batch

    def compute_cache_key(self) -> Any:
        parent_key = super().compute_cache_key()
        return parent_key and [parent_key, self._first_index]


def concatenate_sources(sources: Sequence[Source], execution: Execution, first_index: int = 0) -> Source:
    """Return the concatenation of `sources`, with unique episode IDs. Matching guessed schemas are not scanned."""

    def concatenate_parents(*parents: Source) -> Source:
        all_have_ids = all(has_episode_ids(parent.schema) for parent in parents)
        ids = [name for parent in parents for name in read_episode_ids(parent, execution)] if all_have_ids else []
        # The listing needs `ids` if a concatenation changed an ID, or if IDs link separately stored chunks.
        listings = [parent.info.episodes for parent in parents]
        lists_ids = len(set(ids)) < len(ids) or (
            all_have_ids and any(listing.ids is not None or listing.is_chunk.any() for listing in listings)
        )
        return ConcatenatedSource(parents, deduplicate_ids(ids) if lists_ids else None, first_index)

    parents = (source if can_skip_scan(source) else scan_source(source, execution) for source in sources)
    return run_with_schema_retry(concatenate_parents, *parents, execution=execution)


def apply_explicit_order(source: Source) -> Source:
    """Renumber `episode_index` if the user reordered `source`, because readers restore the order from that field."""
    if not source.info.episodes.is_reordered:
        return source
    return ConcatenatedSource([source]).with_info(metadata=source.info.metadata, provenance=source.info.provenance)


def _renumber_episodes(listings: Sequence[EpisodeListing]) -> tuple[Array, int]:
    """Return consecutive episode numbers for `listings`, and the count of assigned numbers.

    The chunks of an episode still share a number, and skipped episodes leave gaps.
    """
    number_arrays, number_count = [], 0
    for listing in listings:
        is_new = np.ones(len(listing), bool)
        is_new[1:] = (np.diff(listing.numbers) != 0) | (np.diff(listing.cut_offsets) <= 0)
        skipped_numbers = () if (np.diff(listing.numbers) < 0).any() else listing.skipped_numbers
        number_arrays.append(number_count + np.cumsum(is_new) - 1 + np.searchsorted(skipped_numbers, listing.numbers))
        number_count += int(is_new.sum()) + len(skipped_numbers)
    return np.concatenate(number_arrays), number_count


def _merge_schemas(sources: Sequence[Source]) -> Schema:
    first_source, step_fields, episode_fields = sources[0], dict[str, Field](), dict[str, Field]()
    for source in sources:
        _require_same_fields(first_source, source)
        step_fields |= select_by_prefix(source.schema.steps, "present")
        episode_fields |= select_by_prefix(source.schema.episode, "present")
    step_fields = {
        path: _drop_conflicting_bounds(path, field, sources) for path, field in first_source.schema.steps.items()
    } | step_fields
    step_fields = _promote_float_fields(step_fields, [source.schema.steps for source in sources])
    episode_fields = _promote_float_fields(
        first_source.schema.episode | episode_fields, [source.schema.episode for source in sources]
    )
    frame_rates = {source.schema.fps for source in sources} - {None}
    return Schema(
        step_fields, episode_fields, first_source.schema.tuples, frame_rates.pop() if len(frame_rates) == 1 else None
    )


def deduplicate_ids(ids: Sequence[str]) -> Array:
    """Return `ids` with `#2`, `#3`, ... appended to each repetition of an ID."""
    original_ids, use_counts, unique_ids = set(ids), Counter[str](), []
    if len(original_ids) == len(ids):
        return columns.to_object_array(ids)
    for episode_id in ids:
        use_counts[episode_id] += 1
        while use_counts[episode_id] > 1 and f"{episode_id}#{use_counts[episode_id]}" in original_ids:
            use_counts[episode_id] += 1
        unique_ids.append(episode_id if use_counts[episode_id] == 1 else f"{episode_id}#{use_counts[episode_id]}")
    return columns.to_object_array(unique_ids)


def _drop_conflicting_bounds(path: str, field: Field, sources: Sequence[Source]) -> Field:
    """Return `field` without its bounds if one of `sources` declares different bounds for `path`."""
    declared_bounds = (
        other_field.bounds
        for source in sources
        if (other_field := source.schema.steps.get(path)) and other_field.bounds
    )
    if field.bounds and not all(all(map(np.array_equal, field.bounds, bounds)) for bounds in declared_bounds):
        return field.replace(bounds=None)
    return field


def _promote_float_fields(fields: dict[str, Field], fields_by_source: list[dict[str, Field]]) -> dict[str, Field]:
    return {
        path: reduce(value_conversion.promote_field, (source_fields[path] for source_fields in fields_by_source), field)
        if _is_plain_float(field)
        else field
        for path, field in fields.items()
    }


def _is_plain_float(field: Field) -> bool:
    return field.is_float and not field.image


def _read_conformed(source: Source, indices: Array, schema: Schema, threads: int) -> Iterator[EpisodeBatch]:
    """Read the episodes at `indices` in `schema`, adding the masks and float precision that `source` lacks."""

    def select_readable_fields(requested_fields: dict[str, Field], stored_fields: dict[str, Field]) -> dict[str, Field]:
        return {
            path: stored_fields[path] if _is_plain_float(field) else field
            for path, field in requested_fields.items()
            if path in stored_fields
        }

    step_fields, episode_fields = (
        select_readable_fields(schema.steps, source.schema.steps),
        select_readable_fields(schema.episode, source.schema.episode),
    )
    stored_schema = Schema(source.schema.steps | step_fields, source.schema.episode | episode_fields)
    return (
        schema_inference.cast_batch(batch, stored_schema, schema)
        for batch in source.read(indices, Schema(step_fields, episode_fields), threads)
    )


def _require_same_fields(first_source: Source, other_source: Source) -> None:
    """Raise `SchemaMismatchError` if `other_source` has a field that cannot be merged with that of `first_source`."""
    levels = [
        ("steps/", first_source.schema.steps, other_source.schema.steps),
        ("", first_source.schema.episode, other_source.schema.episode),
    ]
    for prefix, expected, actual in levels:
        for path in expected | actual:
            if _get_compatibility_key(expected.get(path)) != _get_compatibility_key(
                actual.get(path)
            ) and not is_in_group(path, "present"):
                raise SchemaMismatchError(
                    f"{other_source.path}: field {prefix}{path}: expected {expected.get(path, 'no such field')} as in "
                    f"{first_source.path}, found {actual.get(path, 'no such field')}. Merging requires the same "
                    "fields: change those of one dataset with a config or with Dataset.map."
                )


def _get_compatibility_key(field: Field | None) -> Any:
    """Return a key for `field` that is equal for mergeable fields.

    Raw pixels and PNG have one key because they convert losslessly, and floats because they are promoted.
    """
    return field and ("float" if _is_plain_float(field) else field.dtype, field.shape, field.codec == "jpeg")
