"""Opening a dataset with the options that every format accepts."""

import math
from typing import Any

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.building.source_factory import DatasetLike, OpenedDataset, resolve_source
from rlds_builders.building.source_scan import scan_source
from rlds_builders.errors import UsageError
from rlds_builders.formats import registry
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.transforms.chunked_source import ChunkedEpisodeSource
from rlds_builders.transforms.frame_rate import require_same_rate
from rlds_builders.transforms.split_expressions import apply_split_expression


def as_source(
    dataset_input: DatasetLike,
    execution: Execution = DEFAULT_EXECUTION,
    *,
    split: str | None = None,
    split_episodes: int | None = None,
    fps: float | None = None,
    correct_fps: bool | None = None,
    **options: Any,
) -> Source:
    """Return the source for `dataset_input`, a path or an opened dataset.

    Only `fps` and `correct_fps` also apply to an opened dataset.
    """
    if isinstance(dataset_input, OpenedDataset | Source):
        source = resolve_source(dataset_input, split=split, split_episodes=split_episodes, **options)
        return _apply_fps(source, fps, correct_fps)
    source = _apply_fps(resolve_source(dataset_input, execution, **options), fps, correct_fps)
    if split_episodes is not None:
        action_count = registry.coerce_option("split_episodes", split_episodes, int)
        source = scan_source(source, execution)
        source = ChunkedEpisodeSource(
            source.with_info(provenance=_add_origin_option(source, split_episodes=action_count)), action_count
        )
    return source if split is None else apply_split_expression(source, split)


def _apply_fps(source: Source, fps: Any, correct_fps: Any) -> Source:
    correct_fps = registry.coerce_option("correct_fps", correct_fps, bool)
    if fps is None and correct_fps:
        raise UsageError(
            f"{format_flag_name('correct_fps')} requires the true rate as {format_flag_name('fps')}, which is not "
            "set. Pass both options."
        )
    if fps is None or (fps := registry.coerce_option("fps", fps, float)) == source.schema.fps:
        return source
    if not 0 < fps < math.inf:
        raise UsageError(f"{format_flag_name('fps')} must be a finite number above 0; got {fps!r}.")
    if not correct_fps:
        require_same_rate(source, fps)
    is_stale = source.info.has_stale_metadata or source.schema.fps is not None
    provenance = _add_origin_option(source, fps=fps)
    return source.with_info(schema=source.schema.with_fps(fps), provenance=provenance, has_stale_metadata=is_stale)


def _add_origin_option(source: Source, **option: Any) -> Provenance:
    """Return the provenance of `source` with `option` added, so that `verify` opens the original the same way."""
    provenance = source.info.provenance
    if not source.info.is_origin:
        return provenance
    return provenance.replace(origin=provenance.origin | {"options": provenance.origin["options"] | option})
