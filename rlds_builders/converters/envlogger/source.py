"""The source that reads a log, or a tree of logs from several actors."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.converters.envlogger import specs
from rlds_builders.converters.envlogger.log_tree import LogSource, LogTree
from rlds_builders.converters.envlogger.protobuf_spans import group_by_label
from rlds_builders.converters.envlogger.schema_scan import LogScan
from rlds_builders.episodes.batch import BATCH_BYTES, EpisodeBatch, split_into_batches
from rlds_builders.episodes.headers import HEADER_DTYPE, concatenate_headers
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema
from rlds_builders.errors import SchemaMismatchError, add_error_context, format_name_list
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.source_info import SourceInfo

ACTOR = "actor"

_SAMPLE_SHARD_COUNT = 8


class EnvloggerSource(LogSource):
    """The episodes of the logs at `path`, ordered by log path and then by shard.

    With `scan`, episodes are found from the step types. Using only the index is faster, but misses an episode that the
    environment started without a call to `reset`.
    """

    def __init__(
        self, path: Path, *, scan: bool = True, skip_bad: bool = False, execution: Execution = DEFAULT_EXECUTION
    ) -> None:
        self._logs = logs = LogTree(path, scan, skip_bad, execution)
        self._specs = specs.flatten_specs(logs.metadata)
        self._id_columns = _build_id_columns(logs)
        episodes = logs.listing.replace(ids=self._id_columns["episode_id"])
        if is_schema_guessed := bool(episodes.sizes.sum() > BATCH_BYTES):
            self._scan_result = self._scan_sample()
        else:
            self._scan_result, headers = self.scan_partition(np.arange(len(episodes)))
            episodes = episodes.with_headers(concatenate_headers([headers]))
        info = SourceInfo(
            path,
            self._create_schema(self._scan_result),
            episodes,
            is_schema_guessed=is_schema_guessed,
            metadata=logs.metadata,
            provenance=Provenance(_describe_layouts(self._scan_result), intact=not logs.skip_reasons),
            diagnostics=Diagnostics.create(logs.notes, logs.skip_reasons),
            snapshot=logs.snapshot,
        )
        super().__init__(logs, info)

    def _create_schema(self, scan_result: LogScan) -> Schema:
        with add_error_context(self._logs.path):
            schema = scan_result.infer_schema(self._specs)
        actor_fields = {ACTOR: Field(TEXT)} if self._logs.has_actors else {}
        return Schema(schema.steps, schema.episode | actor_fields, schema.tuples)

    def _scan_sample(self) -> LogScan:
        """Scan the first steps and the last step of a sample of episodes that are likely to have different fields.

        The sample has the first three episodes, one with and one without metadata, and the last episode of each of the
        last `_SAMPLE_SHARD_COUNT` shards.
        """
        last_episode_indices = np.flatnonzero(np.diff(self._logs.shard_indices, append=-1))[-_SAMPLE_SHARD_COUNT:]
        has_metadata = self._logs.episodes["metadata"] >= 0
        first_indices = range(min(len(has_metadata), 3))
        indices = np.unique([*first_indices, has_metadata.argmin(), has_metadata.argmax(), *last_episode_indices])
        return self._scan_batches(indices[:, None], sample_only=True)[0]

    def scan_partition(self, indices: Array) -> tuple[LogScan, Array]:
        return self._scan_batches(split_into_batches(indices, self._logs.listing.sizes))

    def merge_scan_results(self, results: list[tuple[LogScan, Array]]) -> Self:
        with add_error_context(self.path):
            merged_result = sum((scan_result for scan_result, _ in results), LogScan.create_empty())
        return self.with_info(
            schema=self._create_schema(merged_result),
            episodes=self.info.episodes.with_headers(concatenate_headers(headers for _, headers in results)),
            is_schema_guessed=False,
            provenance=self.info.provenance.replace(layouts=_describe_layouts(merged_result)),
        )

    def _scan_batches(self, batches: Iterable[Array], sample_only: bool = False) -> tuple[LogScan, Array]:
        scan_result, header_arrays = LogScan.create_empty(), [np.zeros(0, HEADER_DTYPE)]
        for indices in batches:
            episodes = self._logs.load_episodes(indices, sample_only)
            with add_error_context(self._logs.describe_location(indices)):
                scan_result += LogScan.from_episodes(episodes)
            header_arrays.append(episodes.headers)
        return scan_result, np.concatenate(header_arrays)

    def _read_sorted_episodes(self, indices: Array, schema: Schema) -> EpisodeBatch:
        episodes = self._logs.load_episodes(indices)
        with add_error_context(self._logs.describe_location(indices)):
            if self.info.is_schema_guessed:
                required_schema = self._create_schema(self._scan_result + LogScan.from_episodes(episodes))
                if required_schema.with_fps(self.schema.fps) != self.schema:
                    paths = (
                        format_name_list(_list_differing_paths(required_schema, self.schema)) or "its tuples or bounds"
                    )
                    raise SchemaMismatchError(f"the schema differs from that of earlier episodes in {paths}.")
            batch = episodes.to_batch(schema.as_decoded(), None)
        batch.episode |= {path: column[indices] for path, column in self._id_columns.items()}
        return batch


def _list_differing_paths(actual: Schema, expected: Schema) -> list[str]:
    levels = [(actual.steps, expected.steps), (actual.episode, expected.episode)]
    return [
        path
        for actual_fields, expected_fields in levels
        for path in actual_fields | expected_fields
        if actual_fields.get(path) != expected_fields.get(path)
    ]


def _describe_layouts(scan_result: LogScan) -> dict[str, Any]:
    return {"envlogger": dataclasses.asdict(scan_result.python_types)}


def _build_id_columns(logs: LogTree) -> dict[str, Array]:
    """Return the `episode_id` and `actor` columns of `logs`. An ID includes the shard's timestamp, to be unique."""
    actors, ids = np.empty((2, len(logs.episodes)), object)
    for shard_index, selection in group_by_label(logs.shard_indices):
        directory = logs.shards[shard_index].directory
        actors[selection] = actor = logs.get_actor(directory.parent) if logs.has_actors else None
        id_prefix = f"{actor}/{directory.name}" if actor else directory.resolve().name
        ids[selection] = [f"{id_prefix}/{index}" for index in logs.episodes["number"][selection].tolist()]
    return {"episode_id": ids, ACTOR: actors} if logs.has_actors else {"episode_id": ids}
