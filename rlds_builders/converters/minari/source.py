"""The source that reads a plain Minari dataset."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.converters.minari import directory_layout
from rlds_builders.converters.minari.dataset_files import MinariFiles, MinariFilesSource
from rlds_builders.converters.minari.episode_attributes import MinariAttributeScan, remove_redundant_attributes
from rlds_builders.converters.minari.episode_store import FILLER_MARKER_ATTRIBUTE, FLAG_KEYS, StoredMinariEpisode
from rlds_builders.converters.minari.jpeg_detection import JpegArrayEncoding
from rlds_builders.converters.minari.layout import LAYOUT_KEY, NAMESPACES_KEY, MinariLayout, to_field_path
from rlds_builders.episodes import columns, images, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import EPISODE_FIELDS, FILLER, HEADER_DTYPE, RECORDED
from rlds_builders.episodes.index import estimate_sizes, list_episodes
from rlds_builders.episodes.rollout import Rollout, assemble_batch
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path
from rlds_builders.episodes.schema_inference import SchemaScan
from rlds_builders.errors import DataError, SchemaMismatchError, add_error_context
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.key_options import KeyOption, to_pattern_list
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.storage.metadata_limit import require_within_metadata_limit

_SCHEMA_SAMPLE_SIZE = 4


@dataclass
class _ParsedMinariEpisode:
    episode_number: int
    rollout: Rollout
    attributes: dict[str, Any]
    inner_flags: dict[str, Array]  # The flag arrays that are set before the last action, which a header cannot express.
    stored_episode: StoredMinariEpisode
    static_keys: list[str]


@dataclass
class _MinariScan:
    """The result of one worker's scan of consecutive episodes."""

    fields: SchemaScan
    attributes: MinariAttributeScan = dataclasses.field(default_factory=MinariAttributeScan)
    headers: list[Any] = dataclasses.field(default_factory=list)  # The headers of the readable episodes.
    tuples: set[str] = dataclasses.field(default_factory=set)
    static_keys: set[str] = dataclasses.field(default_factory=set)
    inner_flags: set[str] = dataclasses.field(default_factory=set)

    def merge_scan(self, other_scan: "_MinariScan") -> None:
        self.fields.merge_scan(other_scan.fields)
        self.attributes.merge_scan(other_scan.attributes)
        self.headers += other_scan.headers
        self.tuples |= other_scan.tuples
        self.static_keys |= other_scan.static_keys
        self.inner_flags |= other_scan.inner_flags


class MinariSource(MinariFilesSource):
    def __init__(self, path: Path, *, ignore: KeyOption = None) -> None:
        self._files = files = MinariFiles(path, to_pattern_list(ignore))
        dataset_id, directory = files.metadata.get("dataset_id"), files.data_directory.absolute().parent
        self._name = str(dataset_id or directory.name)
        namespaces = directory_layout.read_namespaces(directory, dataset_id)
        if not files.episode_numbers:
            raise DataError(
                f"{files.data_directory}: the dataset has no episodes; expected at least 1. Add episodes to it, or "
                "copy or download it again."
            )
        self._jpeg_encodings: dict[str, JpegArrayEncoding] = {}
        self._stored_types: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._has_infos = True
        # Detect the encodings from the first readable episode. If there is none, raise the first episode's error.
        is_flag_key = FLAG_KEYS.__contains__
        parse_flags = partial(self._parse_episode, is_flag_key)  # Validates the lengths before large arrays are read.
        valid_numbers = (
            episode.episode_number
            for episode in files.iter_readable_episodes(files.episode_numbers, is_flag_key, parse_flags)
        )
        first_number = next(files.iter_readable_episodes(valid_numbers, lambda key: True, self._detect_encodings), None)
        if first_number is None:
            files.read_episode(files.episode_numbers[0], is_flag_key, parse_flags)
            first_number = files.read_episode(files.episode_numbers[0], lambda key: True, self._detect_encodings)
        scan_result = self.scan_partition(
            np.arange(files.episode_numbers.index(first_number), len(files.episode_numbers))[:_SCHEMA_SAMPLE_SIZE]
        )
        schema, layout = self._infer_schema_and_layout(scan_result)
        self._attribute_scan, self._static_keys = scan_result.attributes, layout.statics
        # `sizes` uses one `estimated_length` for all episodes, because reading an episode's length costs about as much
        # as reading its data.
        mean_length = min(files.get_total_count("total_steps") // len(files.episode_numbers), 1 << 31)
        estimated_length = max(mean_length, min(header[0] for header in scan_result.headers))
        sizes = estimate_sizes(np.full(len(files.episode_numbers), estimated_length), schema.step_bytes)
        episodes = list_episodes(sizes, columns.to_object_array(map(self._format_episode_id, files.episode_numbers)))
        layouts = ({NAMESPACES_KEY: namespaces} if namespaces else {}) | {LAYOUT_KEY: layout.to_tree()}
        diagnostics = Diagnostics.create(
            f"Minari 0.3 flattened each {name} into one vector, and did not store the space that is required "
            "to unflatten it."
            for name in ("observation", "action")
            if np.any(files.metadata.get(f"flatten_{name}"))
        )
        info = SourceInfo(path, schema, episodes, **files.get_info_attributes())
        super().__init__(info.replace(provenance=Provenance(layouts), diagnostics=diagnostics))

    def _detect_encodings(self, episode_number: int, stored_episode: StoredMinariEpisode) -> int:
        """Detect the JPEG arrays and nonstandard dtypes from `stored_episode`, and return `episode_number`."""
        encodes_infos = str(self._files.metadata.get("minari_version")) == "0.5.3"
        for key, array in stored_episode.arrays.items():
            leaf = self._files.space.leaves.get(key)
            with add_error_context(key):
                if (leaf or encodes_infos) and (
                    encoding := JpegArrayEncoding.from_array(array, leaf.field if leaf else None)
                ):
                    self._jpeg_encodings[key] = encoding
        for key in ("rewards", *FLAG_KEYS):
            array = stored_episode.arrays[key]
            if array.shape[1:] == (1,) or (key in FLAG_KEYS and array.dtype != bool):
                self._stored_types[key] = array.dtype.name, array.shape[1:]
        self._has_infos = stored_episode.has_infos
        return episode_number

    def _format_episode_id(self, episode_number: int) -> str:
        return f"{self._name}/{episode_number}"

    def _parse_episode(
        self, is_requested: Callable[[str], bool], episode_number: int, stored_episode: StoredMinariEpisode
    ) -> _ParsedMinariEpisode:
        action_count = stored_episode.count_actions()
        is_filler = (
            isinstance(marker := stored_episode.attributes.get(FILLER_MARKER_ATTRIBUTE), str) and marker == "filler"
        )
        rollout = Rollout(
            self._format_episode_id(episode_number), action_count + 1, FILLER if is_filler else RECORDED, {}
        )
        episode = _ParsedMinariEpisode(
            episode_number,
            rollout,
            remove_redundant_attributes(stored_episode.attributes, episode_number),
            {},
            stored_episode,
            [],
        )
        for key, array in stored_episode.arrays.items():
            if key in FLAG_KEYS:
                continue
            if not array.ndim or len(array) > rollout.length:  # The array has no time axis.
                episode.attributes[key] = array[()]
                episode.static_keys.append(key)
                continue
            if key in self._jpeg_encodings and is_requested(key):
                with add_error_context(key):
                    array = self._jpeg_encodings[key].to_column(array)
            elif key == "rewards" and array.shape[1:] == (1,):
                array = array[:, 0]
            rollout.steps[to_field_path(key)] = value_conversion.as_column(array)
        if episode.static_keys:
            require_within_metadata_limit({key: stored_episode.arrays[key].nbytes for key in episode.static_keys})
        for key, presence_mask in stored_episode.presence_masks.items():
            rollout.steps[get_mask_path(to_field_path(key))] = presence_mask
        ending_flags = []
        for key in FLAG_KEYS:
            flags = stored_episode.get_flags(key)
            ending_flags.append(bool(action_count and flags[-1]))
            if np.count_nonzero(flags) > ending_flags[-1]:
                episode.inner_flags[key] = flags
        rollout.terminated, rollout.truncated = ending_flags
        if "terminations" in episode.inner_flags:
            rollout.steps["discount"] = (~episode.inner_flags["terminations"]).astype(np.float32)
        return episode

    def scan_partition(self, indices: Array) -> _MinariScan:
        """Scan the types, lengths and flags at `indices`. An invalid episode is skipped, and raises when it is read."""
        scan_result = _MinariScan(
            SchemaScan(Schema({to_field_path(key): encoding.field for key, encoding in self._jpeg_encodings.items()}))
        )
        index_by_number = {self._files.episode_numbers[index]: index for index in indices.tolist()}
        is_requested = FLAG_KEYS.__contains__
        with add_error_context(self._files.path):
            for episode in self._files.iter_readable_episodes(
                index_by_number, is_requested, partial(self._parse_episode, is_requested)
            ):
                scan_result.fields.add_rollout(episode.rollout)
                scan_result.attributes.add_attributes(episode.attributes)
                scan_result.headers.append(episode.rollout.to_header(index_by_number[episode.episode_number]))
                scan_result.tuples.update(episode.stored_episode.tuples)
                scan_result.static_keys.update(episode.static_keys)
                scan_result.inner_flags.update(episode.inner_flags)
        return scan_result

    def merge_scan_results(self, results: list[_MinariScan]) -> Self:
        scan_result = results[0]
        with add_error_context(self.path):
            for partition_scan in results[1:]:
                scan_result.merge_scan(partition_scan)
        schema, layout = self._infer_schema_and_layout(scan_result)
        headers, scanned_headers = np.zeros(len(self), HEADER_DTYPE), np.array(scan_result.headers, HEADER_DTYPE)
        headers["index"] = np.arange(len(self))
        headers[scanned_headers["index"]] = scanned_headers
        provenance = self.info.provenance
        source = self.with_info(
            schema=schema,
            is_schema_guessed=False,
            episodes=self.info.episodes.with_headers(headers),
            provenance=provenance.replace(layouts=provenance.layouts | {LAYOUT_KEY: layout.to_tree()}),
        )
        source._attribute_scan, source._static_keys = scan_result.attributes, layout.statics
        return source

    def _infer_schema_and_layout(self, scan_result: _MinariScan) -> tuple[Schema, MinariLayout]:
        step_fields = self._annotate_fields(scan_result.fields.build_schema().steps)
        step_fields |= {key: Field("bool") for key in sorted(scan_result.inner_flags)}
        tuple_paths = frozenset(map(to_field_path, scan_result.tuples.union(self._files.space.tuples)))
        attribute_scan = scan_result.attributes
        layout = MinariLayout(
            self._stored_types, attribute_scan.get_json_attributes(), sorted(scan_result.static_keys), self._has_infos
        )
        return Schema(step_fields, EPISODE_FIELDS | attribute_scan.infer_fields(), tuple_paths), layout

    def _annotate_fields(self, fields: dict[str, Field]) -> dict[str, Field]:
        """Return `fields` with the properties that values do not determine: `image`, and `bounds` from the spaces."""
        declared_fields = {to_field_path(key): leaf.field for key, leaf in self._files.space.leaves.items()}
        annotated_fields = dict(fields)
        for path, field in fields.items():
            if images.is_image(field):
                annotated_fields[path] = field.replace(image=True)
            elif declared_fields.get(path) == field:
                annotated_fields[path] = declared_fields[path]
            elif field.is_float and path in declared_fields and declared_fields[path].shape == field.shape:
                # Minari does not cast values to the space's dtype.
                annotated_fields[path] = field.replace(bounds=declared_fields[path].bounds)
        return annotated_fields

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        required_keys = {*FLAG_KEYS, *self._static_keys}
        is_requested = lru_cache(lambda key: key in required_keys or to_field_path(key) in schema.steps)
        episode_numbers = [self._files.episode_numbers[index] for index in indices.tolist()]
        rollouts, attributes = [], []
        flag_field_keys = self.schema.steps.keys() & FLAG_KEYS
        for episode_number in episode_numbers:
            episode = self._files.read_episode(episode_number, is_requested, partial(self._parse_episode, is_requested))
            for key in episode.inner_flags.keys() - flag_field_keys:
                raise SchemaMismatchError(
                    f"{self._files.store.describe_location(episode_number)}: {key} is set before the last action, "
                    "unlike in earlier episodes."
                )
            for key in flag_field_keys:
                episode.rollout.steps[key] = np.append(episode.stored_episode.get_flags(key), False)
            rollouts.append(episode.rollout)
            attributes.append(episode.attributes)
        with add_error_context(f"{self.path}: episodes {episode_numbers[0]} to {episode_numbers[-1]}"):
            batch = assemble_batch(rollouts, indices, self.schema, Schema(schema.steps))
            batch.episode |= self._attribute_scan.build_columns(attributes)
        # Arrow's columns are read-only views of the file, and users may modify a batch.
        batch.steps = {
            path: column if column.flags.writeable else column.copy() for path, column in batch.steps.items()
        }
        return batch
