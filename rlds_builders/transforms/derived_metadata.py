"""Regenerating the metadata that is computed from the episodes, such as counts, statistics and task tables."""

import pkgutil
from collections.abc import Iterator

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import scan_source
from rlds_builders.errors import format_count
from rlds_builders.formats import registry
from rlds_builders.formats.registry import DerivedMetadata
from rlds_builders.formats.source import Source
from rlds_builders.transforms.stored_statistics import has_episode_statistics, with_episode_statistics


def regenerate_metadata(source: Source, execution: Execution, is_append: bool = False) -> Source:
    """Return `source` with metadata that matches its episodes. No episode is read unless the metadata is stale."""
    if not source.info.has_stale_metadata:
        entries = () if source.info.provenance.intact else find_derived_metadata(source)
        if not any(entry.is_stored_stale(source.info) for entry in entries):
            return source
        is_append = True  # The episodes are unchanged since they were stored, as in an append.
    source = _remove_provenance_instructions(source)
    if has_episode_statistics(source.schema) and source.info.has_changed_steps:
        source = with_episode_statistics(scan_source(source, execution))
    for entry in find_derived_metadata(source):
        function_name = (entry.regenerate_appended if is_append else None) or entry.regenerate
        source = pkgutil.resolve_name(function_name)(source, execution)
    match source.info.metadata:  # `open_source` uses the `fps` entry as the frame rate in every format.
        case {"fps": int(fps) | float(fps)} if source.schema.fps not in (None, fps):
            source = source.with_info(metadata=source.info.metadata | {"fps": source.schema.fps})
    return source.with_info(has_stale_metadata=False, has_changed_steps=False)


def find_derived_metadata(*sources: Source) -> Iterator[DerivedMetadata]:
    """Yield the registry's entries for the kinds of derived metadata that any of `sources` has."""
    entries = dict.fromkeys(format.derived_metadata for format in registry.iter_formats())
    return (entry for entry in entries if entry and any(entry.is_present(source.info) for source in sources))


def _remove_provenance_instructions(source: Source) -> Source:
    """Replace each dict of instructions in the provenance of `source` by its size.

    The texts may belong to episodes that were excluded or relabeled.
    """
    changes = list(source.info.provenance.changes)
    for index, provenance_change in enumerate(changes):
        match provenance_change:
            case {"config": {"instructions": dict() as texts} as config}:
                changes[index] = provenance_change | {
                    "config": config | {"instructions": format_count(len(texts), "instruction")}
                }
    return source.with_info(provenance=source.info.provenance.replace(changes=changes))
