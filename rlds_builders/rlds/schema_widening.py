"""Rewriting of a dataset whose features cannot store the episodes that an append or a recorder is about to add."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlds_builders.building.commit import commit_output
from rlds_builders.building.staging_directories import create_empty_staging_directory, open_staging_root
from rlds_builders.episodes import schema_inference
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Schema
from rlds_builders.formats.source_reading import get_batch_headers
from rlds_builders.rlds import dataset_paths, float_lists, metadata_files, revision_history, shard_list
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.shards import ShardWriter, locate_shard
from rlds_builders.rlds.source import RldsSource


def plan_widening(
    source: RldsSource, schema: Schema, read_added: Callable[[float_lists.ExampleKeys], Iterable[EpisodeBatch]]
) -> float_lists.ExampleKeys | None:
    """Return the `exact_keys` argument of `rewrite_dataset`, or None if `source` can already store the new episodes.

    `schema` covers both the stored and the new episodes. `read_added(keys)` yields the new episodes with `schema`,
    including at least the fields in `keys`.
    """
    is_wider = schema.steps != source.schema.steps or schema.episode != source.schema.episode
    candidate_keys = (
        float_lists.list_candidate_keys(schema) if is_wider and source.has_manifest else source.layout.float_list_keys
    )
    exact_keys = float_lists.find_exact_keys(read_added(candidate_keys), candidate_keys)
    return exact_keys if is_wider or exact_keys != candidate_keys else None


def rewrite_dataset(source: RldsSource, schema: Schema, exact_keys: frozenset[str]) -> None:
    """Rewrite `source` with the wider `schema`, because every record must have every field.

    `exact_keys` are the fields whose values in the new episodes are lossless as float32 lists.
    """
    keys = exact_keys & float_lists.list_candidate_keys(schema)
    unchecked_schema = float_lists.select_fields(source.schema, keys - source.layout.float_list_keys)
    if unchecked_schema.get_fields_by_key():
        requested_schema = schema.select_fields(unchecked_schema.steps, unchecked_schema.episode)
        keys = float_lists.find_exact_keys(
            (
                schema_inference.cast_batch(narrow_batch, unchecked_schema, requested_schema)
                for narrow_batch in source.read(schema=unchecked_schema)
            ),
            keys,
        )
    layout = ExampleLayout.from_schema(schema, keys)
    info: dict[str, Any] = source.dataset_info | {"splits": []}
    with open_staging_root(source.path) as staging_root:
        staging_directory = create_empty_staging_directory(staging_root)
        for entry in source.dataset_info.get("splits", []):
            split, new_shards = entry["name"], []
            shards = source.shards[split]
            metadata_files.ensure_split_entry(info, split)["filepathTemplate"] = _choose_template(
                entry, source.layout, layout
            )
            shard_ends = np.cumsum([shard.record_count for shard in shards if shard.record_count])
            for shard_index, indices in enumerate(np.split(source.info.splits[split], shard_ends)[:-1]):
                with ShardWriter(locate_shard(staging_directory, info, split, shard_index)) as writer:
                    for batch in source.read(indices):
                        wide_batch = schema_inference.cast_batch(batch, source.schema, schema)
                        writer.write_batch(wide_batch, get_batch_headers(source, batch), layout)
                    new_shards.append(writer.finish_shard())
            metadata_files.add_shard_lengths(info, {split: new_shards})
        metadata, provenance = source.info.metadata, source.info.provenance
        metadata_files.write_metadata_files(
            staging_directory, info, layout, schema, metadata, provenance, source.list_chunks()
        )
        revision_history.write_lineage(staging_directory, source.path)
        replaceable_names = dataset_paths.list_dataset_files(source.path) - {"LICENSE"}
        commit_output(
            staging_directory,
            source.path,
            staging_root,
            replaceable_names,
            f"{source.path} was widened but has no new episodes. Run the same command again to add them.",
        )


def _choose_template(entry: dict[str, Any], old_layout: ExampleLayout, new_layout: ExampleLayout) -> str:
    """Return the shard name template for the rewritten split `entry`.

    The names are preserved only if a TFDS builder with `old_layout` reads the same values from files in `new_layout`.
    Otherwise the names change, so that the builder fails to find a file rather than decoding new bytes as the old
    dtype.
    """
    if set(old_layout.slots) <= set(new_layout.slots) and all(shard_list.parse_lengths(entry).record_counts):
        return shard_list.get_extensible_template(entry)
    return shard_list.get_next_generation_template(entry)
