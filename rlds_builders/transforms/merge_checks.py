"""Merging sources after checking that they are compatible."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import combinations
from typing import Any

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import scan_source
from rlds_builders.episodes.headers import ABSENT, has_ending_fields
from rlds_builders.errors import DataError, add_error_context, truncate_text
from rlds_builders.formats.metadata_merge import (
    MERGED_KEY,
    append_metadata,
    compute_environment_key,
    require_same_environment,
)
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.option_syntax import format_flags, format_options
from rlds_builders.transforms.concatenated_source import concatenate_sources
from rlds_builders.transforms.derived_metadata import find_derived_metadata
from rlds_builders.transforms.environment_merge import unify_environments


def _format_force_remedy() -> str:
    return f"To combine them anyway, pass {format_flags(force=True)}."


def merge_sources(sources: Sequence[Source], force: bool, execution: Execution, first_index: int = 0) -> Source:
    """Return the concatenation of `sources`. `force` skips the checks of environments, frame rates and class labels."""
    sources = unify_environments(sources, force)
    if not force:
        sources_by_environment = {compute_environment_key(source.info.metadata): source for source in sources}
        for first_source, second_source in combinations(sources_by_environment.values(), 2):
            with add_error_context(second_source.path):
                require_same_environment(
                    first_source.info.metadata, second_source.info.metadata, first_source.path, _format_force_remedy()
                )
        if len(frame_rates := sorted({source.schema.fps or 0 for source in sources} - {0})) > 1:
            rates_text = " and ".join(f"{rate:g}" for rate in frame_rates)
            raise DataError(f"expected one frame rate, found {rates_text} steps per second. {_format_force_remedy()}")
        _require_same_labels(sources)
    merge_function: Callable[[Sequence[Source]], Source] = partial(
        concatenate_sources, execution=execution, first_index=first_index
    )
    for entry in find_derived_metadata(*sources):
        if entry.merge:
            merge_function = partial(_call_merge_function, pkgutil.resolve_name(entry.merge), merge_function, execution)
    merged_source = merge_function(sources)
    if not has_ending_fields(merged_source.schema):
        _require_same_padding([scan_source(source, execution) for source in sources])
    return merged_source


def _call_merge_function(
    merge_function: Callable[..., Source], concatenate_function: Any, execution: Execution, sources: Any
) -> Source:
    return merge_function(sources, concatenate_function, execution)


def build_appended_metadata(merged_source: Source) -> dict[str, Any]:
    """Return the metadata of the first source in `merged_source`, with that of the other sources appended."""
    shared_metadata = {key: value for key, value in merged_source.info.metadata.items() if key != MERGED_KEY}
    return reduce(
        append_metadata,
        (source_metadata | shared_metadata for source_metadata in merged_source.info.metadata.get(MERGED_KEY, [{}])),
    )


def _require_same_labels(sources: Sequence[Source]) -> None:
    labels_by_key: dict[str, tuple[str, ...]] = {}
    for source in sources:
        for key, field in source.schema.get_fields_by_key().items():
            if field.labels and labels_by_key.setdefault(key, field.labels) != field.labels:
                expected, actual = (truncate_text(", ".join(labels)) for labels in (labels_by_key[key], field.labels))
                raise DataError(
                    f"{source.path}: field {key}: expected the classes {expected}, found {actual}. "
                    f"{_format_force_remedy()}"
                )


def _require_same_padding(sources: Sequence[ScannedSource]) -> None:
    """Raise `DataError` if only some `sources` end in padding steps. Inferred endings need one rule per dataset."""
    padded_sources = [source for source in sources if len(source) and (source.index.headers["final"] != ABSENT).all()]
    unpadded_sources = [source for source in sources if len(source) and source not in padded_sources]
    if padded_sources and unpadded_sources:
        raise DataError(
            f"{unpadded_sources[0].path}: expected last steps that are padding as in {padded_sources[0].path}, found "
            f"real steps. If one dataset is misinterpreted, open it with {format_options({'last_step': 'real'})} or "
            f"{format_options({'last_step': 'padding'})}."
        )
