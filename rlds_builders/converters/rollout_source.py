"""The base class for formats that store each episode separately and declare no schema."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, HEADER_DTYPE
from rlds_builders.episodes.index import EpisodeListing, list_episodes
from rlds_builders.episodes.rollout import Rollout, assemble_batch
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.episodes.schema_inference import SchemaScan
from rlds_builders.episodes.value_conversion import copy_value
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.storage.file_versions import FileSnapshot

_SCHEMA_SAMPLE_SIZE = 4


class RolloutSource(Source):
    """A source for a format that stores each episode separately.

    The schema is inferred from the first episodes. All episodes are scanned only if one does not match that schema. A
    subclass implements `__len__`, `load` and `sizes`, and calls `guess_schema` at the end of its `__init__`.
    """

    sizes: Array  # The approximate size of each episode in memory, in bytes.

    def __init__(self, path: Path) -> None:
        super().__init__(
            SourceInfo(path, Schema({}), list_episodes(np.zeros(0, np.int64)), snapshot=FileSnapshot([path]))
        )

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, position: int, schema: Schema | None) -> Rollout:
        """Return the episode at index `position`. The result may omit known fields that `schema` neither contains nor
        masks.

        If `schema` is None, only the types and lengths of the columns are used. Declared fields then need not be read:
        any value of the correct length is accepted for such a field.
        """

    def guess_schema(self, declared: Schema, episodes: EpisodeListing | None = None, **attributes: Any) -> None:
        """Infer the schema from the first episodes, and complete `info`.

        Args:
            declared: what cannot be inferred from values: images, codecs, bounds and tuples.
            episodes: replaces the listing that is derived from `sizes`.
            **attributes: attributes of `SourceInfo`.
        """
        self._declared_schema = declared
        attributes.setdefault("snapshot", self.info.snapshot)
        episodes = list_episodes(self.sizes) if episodes is None else episodes
        self.info = SourceInfo(self.path, declared, episodes, **attributes)
        schema_scan, headers = sample_result = self.scan_partition(np.arange(len(self)), _SCHEMA_SAMPLE_SIZE)
        self.info = self.info.replace(schema=schema_scan.build_schema().with_fps(declared.fps), is_schema_guessed=True)
        if len(headers) == len(self):
            self.info = self.merge_scan_results([sample_result]).info

    def scan_partition(self, indices: Array, max_episode_count: int | None = None) -> tuple[SchemaScan, list[Any]]:
        """Return the fields and headers of the episodes at `indices`, stopping after `max_episode_count` valid ones.

        An unreadable episode gets a header of length 0. Its error is raised when it is read.
        """
        schema_scan, headers, errors = SchemaScan(self._declared_schema), [], []
        for index in indices.tolist():
            try:
                rollout = self.load(index, None)
            except DataError as error:
                errors.append(error)
                headers.append((0, index, ABSENT, False, False, False))
                continue
            schema_scan.add_rollout(rollout)
            headers.append(rollout.to_header(index))
            if len(headers) - len(errors) == max_episode_count:
                break
        if errors and len(errors) == len(self):
            raise errors[0]
        return schema_scan, headers

    def merge_scan_results(self, results: list[tuple[SchemaScan, list[Any]]]) -> Self:
        schema_scan = SchemaScan(self._declared_schema)
        for partition_scan, _ in results:
            schema_scan.merge_scan(partition_scan)
        headers = np.array([header for _, headers in results for header in headers], HEADER_DTYPE)
        schema, episodes = (
            schema_scan.build_schema().with_fps(self.schema.fps),
            self.info.episodes.with_headers(headers),
        )
        return self.with_info(schema=schema, episodes=episodes, is_schema_guessed=False)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        rollouts = [_copy_rollout(self.load(index, schema), schema) for index in indices.tolist()]
        return self.assemble_batch(rollouts, indices, schema)

    def assemble_batch(self, rollouts: list[Rollout], indices: Array, schema: Schema) -> EpisodeBatch:
        with add_error_context(f"{self.path}: episodes {rollouts[0].id} to {rollouts[-1].id}"):
            return assemble_batch(rollouts, indices, self.schema, schema)


def _copy_rollout(rollout: Rollout, schema: Schema) -> Rollout:
    """Return `rollout` with copies of the fields in `schema`, because the next `load` may reuse the same arrays."""
    steps = {path: copy_value(rows) if path in schema.steps else rows for path, rows in rollout.steps.items()}
    episode = {path: copy_value(value) if path in schema.episode else value for path, value in rollout.episode.items()}
    return replace(rollout, steps=steps, episode=episode)
