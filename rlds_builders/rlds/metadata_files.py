"""The JSON files that make a directory of shards a TFDS dataset, written without importing TFDS."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlds_builders.episodes.schema import Schema
from rlds_builders.formats.provenance import Provenance
from rlds_builders.rlds import dataset_paths
from rlds_builders.rlds.chunk_table import ChunkTable, format_table
from rlds_builders.rlds.containers import TFRECORD
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.shards import Shard
from rlds_builders.storage import typed_json
from rlds_builders.storage.text_encoding import encode_text

BUILDER_MODULE = "rlds_builders.rlds.builder"

_ATTRIBUTION_KEYS = ("description", "citation", "location", "redistributionInfo")


def extract_attribution(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: info[key] for key in _ATTRIBUTION_KEYS if info.get(key)}


def create_dataset_info(
    destination: Path, attribution: Mapping[str, Any], file_format: str = TFRECORD
) -> dict[str, Any]:
    """Return the content of a `dataset_info.json` for `destination` that lists no shards."""
    identity = {"name": destination.absolute().parent.name, "version": destination.name}
    return {"fileFormat": file_format, "moduleName": BUILDER_MODULE, **identity, **attribution}


def ensure_split_entry(info: dict[str, Any], split: str) -> dict[str, Any]:
    """Return the entry of `info["splits"]` for `split`, after adding the entry if it is missing."""
    split_entries = info.setdefault("splits", [])
    if not any(entry["name"] == split for entry in split_entries):
        split_entries.append({"filepathTemplate": dataset_paths.SHARD_TEMPLATE, "name": split})
    entry = next(entry for entry in split_entries if entry["name"] == split)
    entry.setdefault("numBytes", "0")
    entry.setdefault("shardLengths", [])
    return entry


def add_shard_lengths(info: dict[str, Any], shards: Mapping[str, Sequence[Shard]]) -> None:
    """Append `shards` to the entries of their splits in `info`."""
    for split, split_shards in shards.items():
        entry = ensure_split_entry(info, split)
        entry["shardLengths"] += [str(shard.record_count) for shard in split_shards]
        entry["numBytes"] = str(int(entry["numBytes"]) + sum(shard.record_bytes for shard in split_shards))


def build_manifest(schema: Schema, provenance: Provenance) -> Any:
    return typed_json.to_json(provenance.to_tree() | {"schema": schema.to_tree()})


def write_labels(directory: Path, layout: ExampleLayout) -> None:
    for slot in layout.slots:
        if slot.labels_file and slot.field.labels:
            labels_text = "".join(f"{label}\n" for label in slot.field.labels)
            (directory / slot.labels_file).write_bytes(encode_text(labels_text))


def write_chunks(directory: Path, chunks: ChunkTable) -> None:
    if chunks:
        (directory / dataset_paths.CHUNKS_FILE).write_text(json.dumps(format_table(chunks)))


def write_metadata_files(
    directory: Path,
    info: dict[str, Any],
    layout: ExampleLayout,
    schema: Schema,
    metadata: dict[str, Any],
    provenance: Provenance,
    chunks: ChunkTable,
) -> None:
    """Write all files of a dataset to `directory` except the shards. TFDS's files are formatted as TFDS does."""
    write_labels(directory, layout)
    write_chunks(directory, chunks)
    (directory / dataset_paths.METADATA_FILE).write_text(typed_json.dumps(metadata))
    (directory / dataset_paths.MANIFEST_FILE).write_text(json.dumps(build_manifest(schema, provenance), indent=1))
    (directory / dataset_paths.FEATURES_FILE).write_text(json.dumps(layout.features, indent=4, sort_keys=True))
    (directory / dataset_paths.INFO_FILE).write_text(json.dumps(info, indent=2, sort_keys=True))
