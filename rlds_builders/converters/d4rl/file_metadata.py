"""Conversion between dataset metadata and a flat file's attributes and static arrays, which have no step axis."""

from collections.abc import Iterable, Mapping
from typing import Any

from rlds_builders.converters.flat_arrays import ArrayFile
from rlds_builders.episodes.schema import is_in_group, nest_by_keys
from rlds_builders.storage import hdf5
from rlds_builders.storage.metadata_limit import compute_array_bytes, require_within_metadata_limit

FILE_ATTRIBUTES = "attributes"
KEY_ATTRIBUTES = "attributes_by_key"

MetadataPaths = dict[str, tuple[str, ...]]


def assign_metadata_paths(keys: Iterable[str]) -> MetadataPaths:
    """Return the metadata path of each of `keys`.

    `metadata/policy/bias` maps to `("policy", "bias")`, unless `policy` is also a top-level key.
    """
    keys = list(keys)
    reserved_names = {key.split("/")[0] for key in keys if not is_in_group(key, "metadata")} | {
        FILE_ATTRIBUTES,
        KEY_ATTRIBUTES,
    }
    metadata_paths = {}
    for key in keys:
        names = tuple(key.split("/"))
        if names[0] in (FILE_ATTRIBUTES, KEY_ATTRIBUTES):
            names = ("arrays", *names)
        metadata_paths[key] = (
            names[1:] if names[0] == "metadata" and names[1:] and names[1] not in reserved_names else names
        )
    return metadata_paths


def read_metadata(arrays: ArrayFile, metadata_paths: MetadataPaths) -> dict[str, Any]:
    # A file with `arrays.manifest` is an export. Its static arrays were written from dataset metadata, so
    # `require_within_metadata_limit` is skipped.
    if arrays.manifest is None:
        require_within_metadata_limit({key: compute_array_bytes(*arrays.types[key]) for key in metadata_paths})
    return build_metadata(
        {key: arrays.read_value(key) for key in metadata_paths}, metadata_paths, arrays.read_attributes()
    )


def build_metadata(
    values: Mapping[str, Any], metadata_paths: MetadataPaths, attributes: Mapping[str, Any]
) -> dict[str, Any]:
    metadata = nest_by_keys((metadata_path, values[key]) for key, metadata_path in metadata_paths.items())
    if "/" in attributes:
        metadata[FILE_ATTRIBUTES] = attributes["/"]
    if member_attributes := {key: attribute_values for key, attribute_values in attributes.items() if key != "/"}:
        metadata[KEY_ATTRIBUTES] = member_attributes
    return metadata


def extract_static_arrays(metadata: Mapping[str, Any], original_paths: MetadataPaths) -> dict[str, Any]:
    """Return the values in `metadata` that HDF5 can store, by array key.

    A value's key comes from `original_paths`, or else is the value's path under `metadata/`.
    """
    key_by_path = {metadata_path: key for key, metadata_path in original_paths.items()}
    static_arrays = {}

    def collect_arrays(node: Any, metadata_path: tuple[str, ...]) -> None:
        if hdf5.to_hdf5_value(node) is not None:
            static_arrays[key_by_path.get(metadata_path, "/".join(("metadata", *metadata_path)))] = node
        elif isinstance(node, Mapping):
            for name, member in node.items():
                if isinstance(name, str) and name.isprintable() and name.strip(".") and "/" not in name:
                    collect_arrays(member, (*metadata_path, name))

    collect_arrays({key: value for key, value in metadata.items() if key not in (FILE_ATTRIBUTES, KEY_ATTRIBUTES)}, ())
    return static_arrays


def extract_attributes(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the HDF5 attributes in `metadata` by member key. The root group's key is "/"."""
    member_attributes = metadata.get(KEY_ATTRIBUTES)
    attributes_by_key = {
        "/": metadata.get(FILE_ATTRIBUTES),
        **(member_attributes if isinstance(member_attributes, dict) else {}),
    }
    return {key: attributes for key, attributes in attributes_by_key.items() if isinstance(attributes, dict)}
