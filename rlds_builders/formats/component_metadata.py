"""The metadata of the datasets that were merged into another or appended to it."""

from collections.abc import Callable, Mapping
from typing import Any

from rlds_builders.formats.metadata_merge import APPENDED_KEY, MERGED_KEY, Metadata


def list_component_metadata(metadata: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return `metadata`, followed by that of each dataset that was merged into it or appended to it."""
    components = [
        component
        for key in (MERGED_KEY, APPENDED_KEY)
        if isinstance(metadata.get(key), list)
        for component in metadata[key]
    ]
    return [
        metadata,
        *(
            nested_metadata
            for component in components
            if isinstance(component, dict)
            for nested_metadata in list_component_metadata(component)
        ),
    ]


def map_component_metadata(metadata: Metadata, function: Callable[[Metadata], Metadata]) -> Metadata:
    """Return `metadata` with `function` applied to it and to the metadata of each merged or appended dataset.

    A list under `MERGED_KEY` or `APPENDED_KEY` is removed if all of its items become empty.
    """
    mapped_metadata = dict(function(metadata))
    for key in (MERGED_KEY, APPENDED_KEY):
        if isinstance(components := mapped_metadata.get(key), list):
            mapped_metadata[key] = [
                map_component_metadata(component, function) if isinstance(component, dict) else component
                for component in components
            ]
            if all(isinstance(component, dict) and not component for component in mapped_metadata[key]):
                del mapped_metadata[key]
    return mapped_metadata
