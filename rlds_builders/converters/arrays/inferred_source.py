"""The source for demos whose fields are inferred from their keys and shapes."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np

from rlds_builders.converters.arrays import time_axis
from rlds_builders.converters.arrays.demo_frame_reader import DemoFrameReader
from rlds_builders.converters.arrays.demo_inference import DemoInference
from rlds_builders.converters.arrays.demo_scan import DemoScan, ValueLocation
from rlds_builders.converters.arrays.demo_source import DemoSource, estimate_demo_sizes
from rlds_builders.converters.arrays.demo_trees import TreeFileOpener
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.index import list_episodes
from rlds_builders.episodes.rollout import Rollout, assemble_batch
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import DataError, SchemaMismatchError
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.source_info import SourceCapabilities, SourceInfo
from rlds_builders.storage.paths import is_local


class InferredDemoSource(DemoSource):
    """A `DemoSource` with the schema of `inference`. `attributes` are passed to `SourceInfo`.

    Until the source is scanned, the schema assumes that the next observations are a shifted copy of the observations.
    """

    def __init__(self, inference: DemoInference, opener: TreeFileOpener, **attributes: Any) -> None:
        self._inference = inference
        scans, listing = inference.scans, inference.listing
        episodes = list_episodes(
            estimate_demo_sizes(scans, inference.decoder),
            columns.to_object_array(scan.location.id for scan in scans),
            listing.find_skipped_numbers(scans),
        )
        info = SourceInfo(
            listing.path,
            inference.infer_schema(inference.key_map),
            episodes.with_headers(inference.headers),
            is_schema_guessed=True,
            diagnostics=Diagnostics.create(skip_reasons=listing.skip_reasons),
            capabilities=SourceCapabilities(contains_demos=True),
            **attributes,
        )
        super().__init__(info, scans, inference.key_map, opener, inference.decoder, inference.mapping.ignore)
        checked_source = self.merge_scan_results([self.scan_partition(np.arange(1))])
        self.key_map = checked_source.key_map
        is_schema_provisional = len(self) > 1 and any(map(self.key_map.is_next_redundant, self.key_map.finals))
        self.info = checked_source.info.replace(is_schema_guessed=is_schema_provisional).add_notes(
            checked_source._describe_fields()
        )

    def _assemble_batch(self, rollouts: list[Rollout], indices: Array, schema: Schema) -> EpisodeBatch:
        for rollout, index in zip(rollouts, indices.tolist(), strict=True):
            rollout.episode |= self._inference.get_implied_fields(self.scans[index])
        return assemble_batch(rollouts, indices, self.schema, schema)

    def scan_partition(self, indices: Array) -> set[str]:
        """Return the observation paths whose next observations are not a shifted copy in the episodes `indices`."""
        paths = list(filter(self.key_map.is_next_redundant, self.key_map.finals))
        schema, differing_paths = self.schema.select_fields(paths), set()
        for index, file in self._open_files(indices if paths else indices[:0]):
            try:
                contents = self._read_contents(file, index, schema)
                for path in paths:
                    try:
                        for _ in self._read_segments(file, index, path, contents):
                            pass
                    except SchemaMismatchError:
                        differing_paths.add(path)
            except DataError:
                continue  # The error is raised again when the episode is read, where `skip_bad` applies.
        return differing_paths

    def merge_scan_results(self, results: list[set[str]]) -> Self:
        key_map, notes = self.key_map.with_next_observations(set().union(*results))
        schema = self._inference.infer_schema(key_map).with_fps(self.schema.fps) if notes else self.schema
        source = self.with_info(*notes, schema=schema, is_schema_guessed=False)
        source.key_map = key_map
        return source

    def list_addressable_cameras(self) -> Collection[str]:
        if not is_local(self.path):
            return ()
        frame_readers = []
        for path, key in self.key_map.steps.items():
            first_index = next((index for index, scan in enumerate(self.scans) if key in scan.array_types), None)
            if first_index is not None and self.schema.steps[path].image:
                frame_readers.append(DemoFrameReader(self, first_index, path))
        return [frame_reader.path for frame_reader in frame_readers if frame_reader.has_fast_random_access()]

    def _describe_fields(self) -> list[str]:
        """Return summary notes on the key map, on the keys that became metadata, and on variable shapes."""
        notes = self.key_map.describe_mapping(self._inference.headers)
        if constant_keys := [key for key, name in self.key_map.episode.values() if name is None]:
            notes.append(
                "Treating these keys as episode metadata, since they do not have one row per step: "
                f"{', '.join(constant_keys)}."
            )
        if variable_shapes := [
            f"{path} is {field}" for path, field in self.schema.steps.items() if None in field.shape
        ]:
            notes.append(f"Shapes differ between episodes or steps: {', '.join(variable_shapes)}.")
        return notes

    def _describe_demos(self) -> dict[str, Any]:
        """Return the layout entries for the splits, and for the storage details of each demo that the schema omits."""
        path_key_pairs = (*self.key_map.steps.items(), *self.key_map.finals.items())
        fields: dict[ValueLocation, Field] = {(key, None): self.schema.steps[path] for path, key in path_key_pairs}
        fields |= {location: self.schema.episode[path] for path, location in self.key_map.episode.items()}
        return {
            "splits": {name: indices.tolist() for name, indices in self.info.splits.items()},
            "demos": [self._describe_demo(scan, fields) for scan in self.scans],
        }

    def _describe_demo(self, scan: DemoScan, fields: dict[ValueLocation, Field]) -> dict[str, Any]:
        """Return the layout entry for `scan`: its name, and the stored dtypes, groups and sizes that `fields` omits."""
        dtypes = [
            [*location, array_type.file_dtype or array_type.row_field.dtype]
            for location, array_type in scan.types.items()
            if array_type.file_dtype or array_type.row_field.dtype != fields[location].dtype
        ]
        action_count = time_axis.count_actions(scan, self._inference.roles)
        keys_with_final_row = [
            key for key, array_type in scan.array_types.items() if array_type.row_count == action_count + 1
        ]
        padded_widths = {
            key: array_type.row_field.shape[0]
            for key, array_type in scan.array_types.items()
            if array_type.image_field and array_type.row_field.shape
        }
        entries = {
            "dtypes": dtypes,
            "groups": scan.empty_groups,
            "longer": keys_with_final_row,
            "widths": padded_widths,
        }
        return {"name": scan.location.id} | {name: value for name, value in entries.items() if value}
