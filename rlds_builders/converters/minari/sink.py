"""The sinks that write a dataset for Minari 0.5 and later."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any, ClassVar, Self

from rlds_builders.converters.minari import directory_layout, metadata, spaces
from rlds_builders.converters.minari.batch_encoder import MinariBatchEncoder
from rlds_builders.converters.minari.episode_store import EpisodeWriterContext, StoredMinariEpisode
from rlds_builders.converters.minari.export_layout import assign_episode_numbers, count_transitions
from rlds_builders.converters.minari.export_plan import MinariExportPlan
from rlds_builders.converters.minari.layout import NAMESPACES_KEY
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import select_by_prefix
from rlds_builders.errors import DataError
from rlds_builders.formats.metadata_merge import APPENDED_KEY
from rlds_builders.formats.patch import Patch
from rlds_builders.formats.serial_sink import SerialSink
from rlds_builders.formats.sink import Sink, WriteTask
from rlds_builders.formats.source import ScannedSource
from rlds_builders.storage import typed_json

_STAGING_NAME = "dataset"


@dataclass
class _MinariTaskResult:
    patch: Patch
    value_ranges: dict[str, spaces.ValueRange]  # By key, for the spaces that are inferred.
    byte_count: int  # The size of the files that only this task wrote.


class _MinariSink(Sink):
    container: ClassVar[str]

    @classmethod
    def create_append_sink(cls, target: Path, source: ScannedSource) -> Self:
        sink = cls(target, source)
        if (file := target / directory_layout.DATA_DIRECTORY / directory_layout.METADATA_FILE).is_file():
            sink._existing_metadata = metadata.remove_storage_keys(typed_json.read_json(file))
        return sink

    def __init__(self, target: Path, source: ScannedSource) -> None:
        self._existing_metadata: dict[str, Any] = {}  # The entries of metadata.json that `append` keeps.
        self._dataset_id = directory_layout.derive_dataset_id(target, source.info.metadata.get("dataset_id"))
        super().__init__(target, source)
        self._plan = MinariExportPlan(source, self.container)
        self.schema = self._plan.schema
        self._episode_numbers = assign_episode_numbers(source.index.headers)
        self.notes = [*self._plan.notes, *self._describe_endings()]

    def _describe_endings(self) -> list[str]:
        headers, is_exported = self.source.index.headers, self._episode_numbers >= 0
        has_no_final_observation, terminated = is_exported & (headers["final"] != RECORDED), headers["terminated"]
        mask_description_pairs = [
            (
                has_no_final_observation & terminated,
                "are terminated with no final observation, so zeros are written for it and marked as filler",
            ),
            (
                has_no_final_observation & ~terminated,
                "have no final observation, so they are written as truncated one action earlier",
            ),
            (~is_exported, "have no action followed by an observation, so they are omitted from Minari's episodes"),
        ]
        return [
            f"{mask.sum():,} of {len(headers):,} episodes {description}."
            for mask, description in mask_description_pairs
            if mask.any()
        ]

    @abstractmethod
    def _open_writer(self, data_directory: Path) -> EpisodeWriterContext: ...

    def begin(self, stage: Path) -> None:
        (stage / _STAGING_NAME / directory_layout.DATA_DIRECTORY).mkdir(parents=True, exist_ok=True)

    def read(self, part: WriteTask) -> Iterator[EpisodeBatch]:
        return self.source.read(part.indices, self._plan.cameras.schema, self.threads)

    def write_blocks(self, blocks: Iterable[EpisodeBatch], stage: Path) -> _MinariTaskResult:
        plan = self._plan
        inferred_fields = select_by_prefix(plan.fields, *metadata.SPACE_BY_KEY.keys() - plan.spaces.keys())
        value_range_keys = [
            key for key, field in inferred_fields.items() if spaces.ValueRange.is_required_for_field(field)
        ]
        patches, byte_count = [], 0
        value_ranges: list[dict[str, spaces.ValueRange]] = []
        with self._open_writer(stage / _STAGING_NAME / directory_layout.DATA_DIRECTORY) as write_episode:

            def decode_and_write_episode(episode_number: int, episode: StoredMinariEpisode) -> int:
                """Decode the lazy frames of `episode`, write the episode, and return the byte count.

                This is a separate function so that `pixels` is freed before the next episode is decoded.
                """
                lazy_keys = plan.lazy_keys.keys() & episode.arrays.keys()
                pixels = {key: plan.cameras.read_pixels(plan.lazy_keys[key], episode.arrays[key]) for key in lazy_keys}
                episode = replace(episode, arrays=episode.arrays | pixels) if pixels else episode
                value_ranges.append(
                    {key: spaces.ValueRange.from_column(episode.arrays[key]) for key in value_range_keys}
                )
                return write_episode(episode_number, episode)

            for batch in blocks:
                encoder = MinariBatchEncoder(plan, batch, self.source.index.headers[batch.indices])
                patches.append(encoder.compute_patch())
                for episode_number, episode in encoder.iter_episodes(self._episode_numbers[batch.indices]):
                    byte_count += decode_and_write_episode(episode_number, episode)
                value_ranges = [_merge_value_ranges(value_ranges)]
        return _MinariTaskResult(Patch.concatenate_patches(patches), _merge_value_ranges(value_ranges), byte_count)

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        data_directory = stage / _STAGING_NAME / directory_layout.DATA_DIRECTORY
        task_results: list[_MinariTaskResult] = [task_result for _, task_result in written]
        dataset_metadata = self._build_metadata(
            _merge_value_ranges([task_result.value_ranges for task_result in task_results])
        )
        patch = Patch.concatenate_patches([task_result.patch for task_result in task_results])
        manifest = self.build_export_manifest(
            patch, json.loads(json.dumps(dataset_metadata)), self._plan.export_layout.to_tree()
        )
        (data_directory / directory_layout.MANIFEST_FILE).write_text(manifest.dumps())
        byte_count = sum(task_result.byte_count for task_result in task_results) + sum(
            file.stat().st_size for file in data_directory.glob("[!0-9]*")
        )
        dataset_metadata |= {
            "total_episodes": int((self._episode_numbers >= 0).sum()),
            "total_steps": int(count_transitions(self.source.index.headers).sum()),
            "data_format": self.container,
            "jpeg_encoding": self._plan.jpeg_encoding,
            "dataset_size": round(byte_count / 1e6, 1),
        }
        (data_directory / directory_layout.METADATA_FILE).write_text(json.dumps(dataset_metadata))
        return data_directory.parent

    def _build_metadata(self, value_ranges: dict[str, spaces.ValueRange]) -> dict[str, Any]:
        plan = self._plan
        dataset_metadata = metadata.remove_storage_keys(metadata.to_loadable_metadata(self.source.info.metadata))
        dataset_metadata |= {key: value for key, value in self._existing_metadata.items() if key != APPENDED_KEY}
        dataset_metadata["dataset_id"] = self._dataset_id
        for key, metadata_key in metadata.SPACE_BY_KEY.items():
            space_json = self._find_existing_space(key) or plan.spaces.get(key)
            dataset_metadata[metadata_key] = space_json or json.dumps(
                spaces.infer_space(key, plan.fields, plan.tuples, value_ranges)
            )
        return dataset_metadata

    def _find_existing_space(self, key: str) -> str | None:
        """Return the space for `key` in `_existing_metadata`, or None if the new values could exceed that space.

        The existing space is preferred because the user may have edited it.
        """
        space_json, fields = (
            self._existing_metadata.get(metadata.SPACE_BY_KEY[key]),
            select_by_prefix(self._plan.fields, key),
        )
        if key in self._plan.spaces or not any(map(spaces.ValueRange.is_required_for_field, fields.values())):
            with suppress(DataError):
                return (
                    space_json
                    if spaces.is_space_compatible(spaces.parse_space(space_json, key), fields, strict=False)
                    else None
                )
        return None

    def update_external_files(self) -> None:
        directory_layout.write_namespaces(
            self.destination, self._dataset_id, self.source.info.provenance.layouts.get(NAMESPACES_KEY, {})
        )

    def usage(self) -> list[str]:
        root = str(directory_layout.get_datasets_root(self.destination, self._dataset_id))
        return [
            f"import os, minari; os.environ['MINARI_DATASETS_PATH'] = {root!r}; "
            f"minari.load_dataset({self._dataset_id!r})"
        ]


def _merge_value_ranges(value_ranges: list[dict[str, spaces.ValueRange]]) -> dict[str, spaces.ValueRange]:
    return {
        key: reduce(or_, (ranges_by_key[key] for ranges_by_key in value_ranges if key in ranges_by_key))
        for key in set().union(*value_ranges)
    }


class MinariHdf5Sink(_MinariSink, SerialSink):
    container = "hdf5"

    def begin(self, stage: Path) -> None:
        super().begin(stage)
        (stage / _STAGING_NAME / directory_layout.DATA_DIRECTORY / directory_layout.HDF5_FILE).unlink(missing_ok=True)

    def _open_writer(self, data_directory: Path) -> EpisodeWriterContext:
        from rlds_builders.converters.minari import hdf5_store

        return hdf5_store.open_episode_writer(data_directory)


class MinariArrowSink(_MinariSink):
    container = "arrow"

    def write_part(self, part: WriteTask, stage: Path) -> _MinariTaskResult:
        return self.write_blocks(self.read(part), stage)

    def _open_writer(self, data_directory: Path) -> EpisodeWriterContext:
        from rlds_builders.converters.minari import arrow_store

        return nullcontext(partial(arrow_store.write_episode, data_directory, self.container, self._plan.names))


class MinariParquetSink(MinariArrowSink):
    container = "parquet"
