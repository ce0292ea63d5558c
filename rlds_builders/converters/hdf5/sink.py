"""The sink that writes one HDF5 file per episode."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlds_builders.building.dataset_files import require_safe_name
from rlds_builders.converters.arrays.demo_export_source import list_native_fields
from rlds_builders.converters.arrays.demo_scan import scan_demos
from rlds_builders.converters.arrays.demo_trees import open_hdf5
from rlds_builders.converters.arrays.hdf5_serialization import (
    build_group_contents,
    create_key_map,
    decode_contents,
    get_row_ranges,
    get_stored_dtypes,
    remove_rate_fields,
    write_declared_rate,
)
from rlds_builders.converters.arrays.key_map import KeyMap
from rlds_builders.converters.arrays.original_demos import (
    can_omit_manifest,
    get_original_splits,
    has_all_original_demos,
)
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.arrays.source_factory import open_arrays
from rlds_builders.converters.arrays.time_axis import ALOHA_LENGTHS_KEY
from rlds_builders.converters.arrays.tree_source import FILES_LAYOUT, KEYS_LAYOUT
from rlds_builders.converters.hdf5 import act_layout, frame_writers
from rlds_builders.converters.hdf5.export_index import EpisodeFileIndex, compute_structure_digest, list_locations
from rlds_builders.episodes import columns, images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import OUTCOME_GROUPS, count_actions
from rlds_builders.episodes.schema import Schema, is_in_group
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.key_aliases import ENDING_KEYS, EPISODE_INSTRUCTION_PATH
from rlds_builders.formats.patch import Patch, RowPatches
from rlds_builders.formats.sink import Sink, WriteTask
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.source_reading import read_frames
from rlds_builders.storage.hdf5_groups import GroupContents, write_group
from rlds_builders.storage.hdf5_writing import open_writable_file

_STAGING_NAME = "episodes"
_LENGTHS_FIELD = f"episode_metadata/{ALOHA_LENGTHS_KEY}"
_ENCODING_FIELDS = ("episode_metadata/compress", _LENGTHS_FIELD)  # Valid only for ALOHA's encoded frames.
_MAX_LEGACY_ATTRIBUTE_BYTES = 60_000  # HDF5's oldest object header format cannot store a larger attribute.


class EpisodeFilesSink(Sink):
    """Writes one HDF5 file per episode.

    A dataset that was read from such files keeps their keys, and if it is unchanged, their file names. Any other
    dataset is written in the layout that ACT's loader reads.
    """

    def __init__(self, target: Path, source: ScannedSource) -> None:
        super().__init__(target, source)
        self._layout = source.info.provenance.layouts.get(KEYS_LAYOUT, {})
        self._files_layout = source.info.provenance.layouts.get(FILES_LAYOUT, {})
        self._is_original = has_all_original_demos(source, self._files_layout.get("demos", []))
        is_original_rate = self._is_original and self._files_layout.get("fps") == source.schema.fps
        self._declared_fps = None if is_original_rate else source.schema.fps
        self._key_map = self._make_key_map()
        self._keys_with_final_row = [
            key
            for path, key in self._key_map.steps.items()
            if path not in self._key_map.finals and not is_in_group(path, *OUTCOME_GROUPS, "next_observation")
        ]
        self._file_names = self._choose_file_names()
        self._choose_cameras()
        self._joined_keys = {} if self._layout else act_layout.find_joined_keys(self._key_map, self.schema)
        self._added_flags = self._find_missing_flags()
        if not self._layout:
            self.notes += act_layout.describe_layout(
                self._key_map, self._joined_keys, len(set(source.index.headers["length"])) == 1
            )

    def _make_key_map(self) -> KeyMap:
        schema = self.source.schema.as_decoded()
        implied_paths = [EPISODE_INSTRUCTION_PATH] if self._layout else _ENCODING_FIELDS
        key_map = create_key_map(schema, self._layout, act_layout.assign_keys(schema.steps).__getitem__, implied_paths)
        key_map.finals = {path: key for path, key in self._layout.get("finals", {}).items() if path in key_map.steps}
        # `_layout` may have been stored before a scan detected that the keys in `key_map.finals` are not a shifted copy
        # of the observations.
        key_map.steps |= {
            f"next_{path}": key for path, key in key_map.finals.items() if f"next_{path}" in key_map.steps
        }
        return key_map

    def _choose_file_names(self) -> list[str]:
        """Return each episode's file name.

        Each split has a directory, so that held-out episodes stay out of training.
        """
        source = self.source
        if self._is_original and get_original_splits(source) == self._files_layout["splits"]:
            file_names: list[str] = [self._files_layout["files"][index] for index in source.index.headers["index"]]
            with add_error_context(source.path):
                for name in file_names:
                    require_safe_name(name)
            return file_names
        file_names, used_directories = [""] * len(source), set[str]()
        for split_index, (split, indices) in enumerate(source.info.splits.items()):
            is_safe_name = (
                re.fullmatch(r"[a-z\d][\w-]*", split, re.ASCII | re.I) and split.lower() not in used_directories
            )
            used_directories.add(split.lower())
            directory = (
                "" if list(source.info.splits) == ["train"] else f"{split}/" if is_safe_name else f"_{split_index}/"
            )
            for episode_index, index in enumerate(np.sort(indices)):
                file_names[index] = f"{directory}episode_{episode_index}.hdf5"
        return file_names

    def _choose_cameras(self) -> None:
        """Set `_camera_paths`, the fields that are written frame by frame, and their encodings.

        A camera that the original files stored as encoded images is written as encoded images again.
        """
        fields, encodings_by_key = self.source.schema.steps, self._layout.get("encoded", {})
        self._encodings = {
            path: encodings_by_key[key] for path, key in self._key_map.steps.items() if key in encodings_by_key
        }
        self._copied_paths = {
            path
            for path, encoding in self._encodings.items()
            if frame_writers.has_original_bytes(self.source, path, encoding)
        }
        encoded_fields = {
            path: fields[path]
            for path, encoding in self._encodings.items()
            if fields[path].codec and not encoding["bgr"]
        }
        self._reencoded_paths = [
            path for path in self._encodings if path not in self._copied_paths and path not in encoded_fields
        ]
        decoded_schema = self.source.schema.as_decoded()
        self.schema = Schema(decoded_schema.steps | encoded_fields, decoded_schema.episode, decoded_schema.tuples)
        image_paths = (path for path in self._key_map.steps if images.is_single_image(fields[path]))
        self._camera_paths = [
            path for path in image_paths if path in self._encodings or self.schema.steps[path].is_dense
        ]
        non_camera_fields = {path: field for path, field in self.schema.steps.items() if path not in self._camera_paths}
        self._non_camera_schema = Schema(non_camera_fields, self.schema.episode, self.schema.tuples)
        if self._reencoded_paths:
            self.notes.append(
                f"The source has only the decoded pixels of {', '.join(self._reencoded_paths)}, "
                "so the frames are encoded as PNG."
            )

    def _find_missing_flags(self) -> list[str]:
        """Return the flags ("terminated", "truncated") that are set in some episode and stored in no step field."""
        if self._layout or any(is_in_group(key, *ENDING_KEYS) for key in self._key_map.steps.values()):
            return []
        return [name for name in ("terminated", "truncated") if self.source.index.headers[name].any()]

    def write_part(self, part: WriteTask, stage: Path) -> Patch:
        batches = self.source.read(part.indices, self._non_camera_schema, self.threads)
        return Patch.concatenate_patches(
            [self._write_episode(episode, stage / _STAGING_NAME) for batch in batches for episode in batch.split()]
        )

    def _write_episode(self, episode: EpisodeBatch, directory: Path) -> Patch:
        """Write `episode` to its file in `directory`, and return a patch with the values that the file lacks."""
        headers = self.source.index.headers[episode.indices]
        (header,), (location,) = headers, list_locations(directory, [self._file_names[episode.indices[0]]])
        demo_layout = (self._files_layout["demos"][header["index"]] if self._is_original else {}) | {
            "longer": self._keys_with_final_row
        }
        contents = self._build_contents(episode, header, demo_layout)
        row_ranges = {
            path: get_row_ranges(path, episode, header, self._key_map, demo_layout) for path in self._camera_paths
        }
        location.file.parent.mkdir(parents=True, exist_ok=True)
        has_large_attribute = any(
            value.nbytes > _MAX_LEGACY_ATTRIBUTE_BYTES
            for values in contents.attributes.values()
            for value in values.values()
        )
        with open_writable_file(location.file, create=True, many_groups=has_large_attribute) as file:
            frame_patches = self._write_cameras(file, int(episode.indices[0]), row_ranges, demo_layout, contents)
            write_group(file, "/", contents)
        stored_contents = decode_contents(contents)
        stored_contents.arrays |= {
            key: np.empty(row_range.stop - row_range.start)
            for ranges_by_key in row_ranges.values()
            for key, row_range in ranges_by_key.items()
        }
        key_map = self._get_stored_key_map()
        rollout = key_map.build_rollout(stored_contents, location.id, header, self._non_camera_schema, {})
        patch = Patch.from_difference(
            episode,
            headers,
            key_map.assemble_stored_batch([rollout], episode.indices, self._non_camera_schema),
            self._non_camera_schema,
        )
        list_native_fields(key_map, self.schema, self._keys_with_final_row).validate_patch(episode, patch)
        patch.steps |= frame_patches
        return patch

    def _get_stored_key_map(self) -> KeyMap:
        """Return `_key_map` without the fields whose stored values are replaced. The export manifest stores the
        originals.

        The replaced fields are `_LENGTHS_FIELD` if frames are re-encoded, and the rate if `_declared_fps` is set.
        """
        episode_locations = {
            path: location
            for path, location in self._key_map.episode.items()
            if not (self._reencoded_paths and path == _LENGTHS_FIELD)
        }
        key_map = KeyMap(self._key_map.steps, self._key_map.finals, episode_locations)
        return remove_rate_fields(key_map) if self._declared_fps else key_map

    def _build_contents(self, episode: EpisodeBatch, header: Any, demo_layout: dict[str, Any]) -> GroupContents:
        """Return the non-camera arrays and attributes of `episode`, including those that ACT's loader requires."""
        contents = build_group_contents(episode, header, self._key_map, demo_layout)
        write_declared_rate(contents, self._declared_fps)
        if not self._layout:
            act_layout.add_required_arrays(contents, self._joined_keys)
        action_count = int(count_actions(header))
        contents.arrays |= {
            name: (np.arange(action_count) == action_count - 1) & header[name] for name in self._added_flags
        }
        return contents

    def _write_cameras(
        self,
        file: h5py.File,
        index: int,
        row_ranges: dict[str, dict[str, slice]],
        demo_layout: dict[str, Any],
        contents: GroupContents,
    ) -> RowPatches:
        """Write the cameras of episode `index` to `file`.

        Return patches for the non-zero frames that are outside `row_ranges`.
        """
        dtypes, frame_patches, encoded_frames = get_stored_dtypes(demo_layout), {}, {}
        for path, ranges_by_key in row_ranges.items():
            field, row_count = (
                self.schema.steps[path],
                max((row_range.stop for row_range in ranges_by_key.values()), default=0),
            )
            frame_iterator = self._iter_frames(index, path)
            if path in self._encodings:
                encoded_frames[path] = list(islice(frame_iterator, row_count))
            else:
                dtype = dtypes.get((self._key_map.steps[path], None), field.dtype)
                frame_writers.write_pixels(file, islice(frame_iterator, row_count), ranges_by_key, field, dtype)
            if path in self._reencoded_paths:
                frame_iterator = islice(read_frames(self.source, index, path), row_count, None)
            if extra_frames := list(
                islice(frame_iterator, int(self.source.index.headers["length"][index]) - row_count)
            ):
                column = (
                    columns.to_object_array(extra_frames)
                    if field.codec
                    else images.stack_images(extra_frames, len(extra_frames), field)
                )
                if (nonzero_rows := columns.find_differing_rows(column, columns.create_zeros(field, len(column)))).size:
                    frame_patches[path] = row_count + nonzero_rows, column[nonzero_rows]
        # ALOHA zero-pads the frames of all cameras to `max_frame_bytes`.
        max_frame_bytes = max(
            (len(frame) for camera_frames in encoded_frames.values() for frame in camera_frames), default=1
        )
        for path, camera_frames in encoded_frames.items():
            for key, row_range in row_ranges[path].items():
                stored_dtype = dtypes.get((key, None), "")
                width = (
                    int(stored_dtype[2:])
                    if stored_dtype.startswith("|S")
                    else demo_layout.get("widths", {}).get(key, max_frame_bytes)
                )
                width = max([width, *map(len, camera_frames)]) if path not in self._reencoded_paths else max_frame_bytes
                array = frame_writers.to_encoded_rows(camera_frames[row_range], self._encodings[path]["type"], width)
                file.create_dataset(key, data=array, track_times=False)
        # `max_frame_bytes` is a valid length for every frame, since decoders ignore trailing zeros.
        if self._reencoded_paths and ALOHA_LENGTHS_KEY in contents.arrays:
            contents.arrays[ALOHA_LENGTHS_KEY] = np.full_like(contents.arrays[ALOHA_LENGTHS_KEY], max_frame_bytes)
        return frame_patches

    def _iter_frames(self, index: int, path: str) -> Iterator[Any]:
        if path in self._copied_paths:
            return frame_writers.read_original_bytes(self.source, index, path)
        if path in self._encodings:
            return iter(
                frame_writers.encode_frames(self.source, index, path, self._encodings[path]["bgr"], self.threads)
            )
        return read_frames(self.source, index, path)

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        directory, patch = stage / _STAGING_NAME, Patch.concatenate_patches([patch for _, patch in written])
        EpisodeFileIndex(self._file_names, None).write_file(directory)
        open_without_manifest = partial(open_arrays, directory, execution=self.execution)
        if not (
            self._is_original
            and can_omit_manifest(
                self.source, patch, [KEYS_LAYOUT, FILES_LAYOUT], [EPISODE_INSTRUCTION_PATH], open_without_manifest
            )
        ):
            EpisodeFileIndex(
                self._file_names,
                self.build_export_manifest(patch, {}, self._describe_field_locations(directory)).dumps(),
            ).write_file(directory)
        return directory

    def _describe_field_locations(self, directory: Path) -> dict[str, Any]:
        """Return the manifest's field locations, with a digest of the files that were written to `directory`."""
        scan_results = scan_demos(
            list_locations(directory, self._file_names), open_hdf5, ArrayMapping(), self.execution, detect_images=False
        )
        if failure := next((scan_result for scan_result in scan_results if isinstance(scan_result, DataError)), None):
            raise DataError(
                f"The exported HDF5 files cannot be read back. Choose another output format. Cause: {failure}"
            )
        encodings_by_key = {self._key_map.steps[path]: encoding for path, encoding in self._encodings.items()}
        return {
            "plan": vars(self._get_stored_key_map()),
            "longer": self._keys_with_final_row,
            "encoded": encodings_by_key,
            "digest": compute_structure_digest(scan_results),
        }

    def usage(self) -> list[str]:
        return [f"import h5py; h5py.File({str(self.destination / self._file_names[0])!r})"]
