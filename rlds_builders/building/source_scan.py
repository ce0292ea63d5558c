"""Passes over a source: the scan that replaces an inferred schema, and reads of one value per episode."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from rlds_builders.building import execution as limits
from rlds_builders.building.execution import Execution
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import compute_action_mask, has_ending_fields
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import DataError, SchemaMismatchError
from rlds_builders.formats.sink import plan_write_tasks
from rlds_builders.formats.source import ScannedSource, Source, require_unchanged_files
from rlds_builders.formats.transform import SourceTransform, as_scanned

T = TypeVar("T")
SourceT = TypeVar("SourceT", bound=Source)


def scan_source(source: Source, execution: Execution) -> ScannedSource:
    """Return `source` with its episode headers and exact schema. The scan takes at most one pass, and is cached."""
    return as_scanned(complete_info(source, execution))


def complete_info(source: SourceT, execution: Execution) -> SourceT:
    """Like `scan_source`, but the result has the class of `source`."""
    if source.info.is_complete:
        return source
    if source.scan_cache is None:
        if _has_unscanned_parent(source):
            scanned_source = _scan_parents(source, execution)
        else:
            scanned_source = source.merge_scan_results(
                map_partitions(source, np.arange(len(source)), source.scan_partition, execution)
            )
        source.scan_cache = scanned_source.with_info(schema=scanned_source.schema.with_fps(source.schema.fps))
    return source.scan_cache


def _has_unscanned_parent(source: Source) -> bool:
    return isinstance(source, SourceTransform) and not all(parent.info.is_complete for parent in source.parents)


def _scan_parents(source: SourceT, execution: Execution) -> SourceT:
    """Return the transform `source` over its scanned parents.

    Only the attributes that a scan can change are recomputed, so that earlier `with_info` changes are preserved.
    """
    assert isinstance(source, SourceTransform)
    scanned_source = source.with_parents(complete_info(parent, execution) for parent in source.parents)
    old_info, new_info = source.info, scanned_source.transform_info()
    return scanned_source.with_info(
        schema=new_info.schema,
        is_schema_guessed=False,
        episodes=new_info.episodes,
        diagnostics=old_info.diagnostics.merge_notes(new_info.diagnostics.entries),
        provenance=old_info.provenance.replace(layouts=new_info.provenance.layouts),
    )


def can_skip_scan(source: Source) -> bool:
    """Return whether `source` can be read without a scan: its schema is inferred, and has the ending fields from which
    each batch's episode headers are computed.
    """
    return source.info.is_schema_guessed and has_ending_fields(source.schema)


def run_with_schema_retry(job: Callable[..., T], *sources: Source, execution: Execution) -> T:
    """Run `job(*sources)` with the inferred schemas. On `SchemaMismatchError`, scan `sources` and run `job` again."""
    try:
        return job(*(source if source.scan_cache is None else as_scanned(source.scan_cache) for source in sources))
    except SchemaMismatchError:
        return job(*(scan_source(source, execution) for source in sources))


def scan_readable_source(source: Source, execution: Execution) -> ScannedSource:
    """Scan `source`, and raise the error of any unreadable episode, which the scan reports with length 0."""
    source = scan_source(source, execution)
    list(source.read(np.flatnonzero(source.index.lengths == 0)))
    return source


def map_partitions(source: Source, indices: Array, function: Callable[[Array], T], execution: Execution) -> list[T]:
    """Return the result of `function` for each partition of `indices`, in order.

    The partitions do not depend on the worker count.
    """
    sizes = source.info.episodes.sizes
    with require_unchanged_files(source, indices):
        if (total_bytes := sizes[indices].sum()) <= limits.MIN_PARALLEL_BYTES:
            return [function(indices)]
        return list(
            execution.map(
                function, [write_task.indices for write_task in plan_write_tasks(indices, sizes)], total_bytes
            )
        )


def bisect_failures(job: Callable[[Array], T], indices: Array) -> Iterator[tuple[Array, T | DataError]]:
    """Run `job` on `indices`. On `DataError`, bisect until each error is isolated to one episode."""
    try:
        job_result = job(indices)
    except DataError as error:
        if len(indices) == 1:
            yield indices, error
        else:
            yield from (
                outcome for half_indices in np.array_split(indices, 2) for outcome in bisect_failures(job, half_indices)
            )
    else:
        yield indices, job_result


def read_episode_ids(source: Source, execution: Execution) -> Array:
    if (ids := source.info.episodes.ids) is not None:
        return ids
    schema = source.schema.select_fields(episode=["episode_id"])
    return _compute_episode_values(
        source, np.arange(len(source)), schema, lambda batch: batch.episode["episode_id"], execution
    )


def compute_returns(source: ScannedSource, indices: Array, execution: Execution) -> Array | None:
    """Return the reward sum of each episode of `source` at `indices`, excluding the padding step.

    Return None unless the `reward` field is a scalar.
    """
    if not (reward_fields := select_scalar_reward(source.schema)):
        return None
    return _compute_episode_values(
        source, indices, Schema(reward_fields), lambda batch: sum_rewards(batch, source), execution
    )


def select_scalar_reward(schema: Schema) -> dict[str, Field]:
    """Return `{"reward": field}` if `schema` has one reward value per step, and otherwise `{}`."""
    reward_field = schema.steps.get("reward")
    return {"reward": reward_field} if reward_field and reward_field.is_scalar_like else {}


def sum_rewards(batch: EpisodeBatch, source: ScannedSource) -> Array:
    has_action = compute_action_mask(source.index.headers[batch.indices])
    episode_indices = np.repeat(np.arange(len(batch)), batch.lengths)
    return np.bincount(episode_indices[has_action], batch.steps["reward"].ravel()[has_action], len(batch))


def _compute_episode_values(
    source: Source,
    indices: Array,
    schema: Schema,
    compute_values: Callable[[EpisodeBatch], Array],
    execution: Execution,
) -> Array:
    """Return the concatenated results of `compute_values` for the batches of `indices`, read with `schema`."""
    results_by_partition = map_partitions(
        source, indices, lambda partition: list(map(compute_values, source.read(partition, schema))), execution
    )
    return np.concatenate(
        [values for partition_results in results_by_partition for values in partition_results] or [np.zeros(0)]
    )
