"""Unifying the environment specs of datasets that are merged."""

from collections.abc import Sequence

from rlds_builders.formats.metadata_merge import (
    apply_largest_step_limit,
    is_same_environment,
    list_step_limits,
    share_environment_spec,
)
from rlds_builders.formats.source import Source
from rlds_builders.storage import typed_json


def unify_environments(sources: Sequence[Source], force: bool) -> Sequence[Source]:
    """Return `sources` with one `env_spec` that has the largest step limit, if all `sources` have the same environment.

    If the environments differ and `force` is set, `sources` are unchanged. Without `force`, `sources` still get the
    largest step limit, so that the caller's check reports a difference other than that limit.
    """
    original_metadata = [source.info.metadata for source in sources]
    unified_metadata = apply_largest_step_limit(original_metadata)
    if is_same_environment(unified_metadata):
        unified_metadata = share_environment_spec(unified_metadata)
    elif force:
        return sources
    notes = []
    if len(step_limits := list_step_limits(original_metadata)) > 1:
        limit_texts = ["none" if limit is None else str(limit) for limit in step_limits]
        notes.append(
            f"The environments have the step limits {', '.join(limit_texts)}. The result has {limit_texts[-1]}."
        )
    return [
        source if typed_json.is_equal(metadata, source.info.metadata) else source.with_info(*notes, metadata=metadata)
        for source, metadata in zip(sources, unified_metadata, strict=True)
    ]
