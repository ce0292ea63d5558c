"""The TFDS builder. This is the only module that uses private names of TFDS."""

import inspect
import itertools
import json
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import json_format

from rlds_builders.building.beam import BeamExecutor
from rlds_builders.building.dataset_lock import lock_dataset_for_replacement
from rlds_builders.building.execution import Execution, track_progress
from rlds_builders.building.source_factory import DatasetLike, resolve_source
from rlds_builders.building.source_scan import run_with_schema_retry, scan_source
from rlds_builders.building.staging_directories import remove_staging_directory
from rlds_builders.building.task_runner import write_parts
from rlds_builders.episodes.headers import CORE_GROUPS, FLAG_FIELDS
from rlds_builders.episodes.schema import BYTES, Array, Schema, nest_by_path
from rlds_builders.errors import DataError
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.source import Source
from rlds_builders.rlds import dataset_paths, metadata_files, stream_writer
from rlds_builders.rlds.column_decoders import decoders as column_decoders
from rlds_builders.rlds.containers import FILE_FORMATS
from rlds_builders.rlds.feature_parser import iter_feature_classes, parse_features
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.shards import Shard
from rlds_builders.rlds.sink import RldsSink
from rlds_builders.storage import typed_json
from rlds_builders.storage.paths import as_path
from rlds_builders.transforms.sink_input import prepare_for_sink

_FEATURES_PACKAGE = "tensorflow_datasets.core.features."
_SUPPORTED_FEATURE_CLASSES = {"FeaturesDict", "Dataset", "Sequence", "Tensor", "Scalar", "Image", "Text"}


class RldsBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A TFDS builder that encodes entire columns at once, preserves episode order and does not need TensorFlow.

    A subclass implements either `_source`, or `_split_generators` and `_generate_examples` as for any TFDS builder. In
    the second case, the schema comes from `_info`, or from a `tfds.rlds.rlds_base.DatasetConfig` that is the class's
    `DATASET_CONFIG` or its builder config.
    """

    VERSION = tfds.core.Version(dataset_paths.DEFAULT_VERSION)
    DATASET_CONFIG: ClassVar[Any] = None
    workers: int | None = None  # The number of processes that write a `_source`. None means one per core.

    @classmethod
    def from_source(cls, source: DatasetLike, name: str, **builder_options: Any) -> Self:
        """Return a builder for `source`, a dataset in any format.

        The builder is not registered with TFDS, so `name` need not be unique.
        """
        resolved_source = resolve_source(source)
        members = {"name": name, "__module__": __name__, "_source": lambda self, dl_manager: resolved_source}
        if version := builder_options.get("version"):
            members["VERSION"] = tfds.core.Version(version)
        subclass = types.new_class(
            "SourceBuilder", (cls,), {"skip_registration": True}, lambda namespace: namespace.update(members)
        )
        return subclass(**builder_options)

    def remember_options(self, **options: Any) -> dict[str, Any]:
        """Add `options` to the constructor arguments that unpickling uses, and return all of those arguments."""
        self._original_state |= options
        return dict(self._original_state)

    def _source(self, dl_manager: Any) -> DatasetLike | None:
        """Return the data to build from, with worker processes: a path in any format, or an opened dataset."""
        return None

    def _info(self) -> Any:
        config = self.DATASET_CONFIG or self.builder_config
        if not hasattr(config, "observation_info"):
            return tfds.core.DatasetInfo(builder=self)  # The features are set from the source during the build.
        # TFDS's `build_info` is equivalent, but imports TensorFlow.
        step_features = dict.fromkeys(FLAG_FIELDS, np.bool_) | (config.step_metadata_info or {})
        for name in CORE_GROUPS:
            if (feature := getattr(config, f"{name}_info")) is not None:
                step_features[name] = feature
        features = {"steps": tfds.features.Dataset(step_features), **(config.episode_metadata_info or {})}
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            description=config.overall_description,
            homepage=config.homepage,
            citation=config.citation,
            supervised_keys=config.supervised_keys,
        )

    @cached_property
    def info(self) -> Any:
        info = super().info
        if (self.data_path / dataset_paths.FEATURES_FILE).exists():
            info._features = None  # This makes TFDS load the stored features, which always match the data.
        elif info.features is not None:
            info._features = _with_exact_floats(info.features)
        return info

    def download_and_prepare(self, *, download_config: Any = None, **options: Any) -> None:
        """Build the dataset as any TFDS builder does, but under the dataset's lock.

        Concurrent calls wait, so the dataset is built once.
        """
        mode = download_config.download_mode if download_config else tfds.download.GenerateMode.REUSE_DATASET_IF_EXISTS
        is_read_only = mode == tfds.download.GenerateMode.REUSE_DATASET_IF_EXISTS and self.data_path.exists()
        with nullcontext() if is_read_only else lock_dataset_for_replacement(as_path(self.data_dir), timeout=-1):
            super().download_and_prepare(download_config=download_config, **options)
            if not self.info.splits and (self.data_path / dataset_paths.INFO_FILE).exists():
                # Another builder wrote `data_dir` after `self` was constructed.
                self.info.read_from_directory(self.data_dir)

    def as_dataset(self, split: Any = None, *, decoders: Any = None, **options: Any) -> Any:
        """Return `split` as any TFDS builder does.

        Steps are decoded by `rb.decoders`, unless `decoders["steps"]` is one TFDS decoder for all step fields.
        """
        features, user_decoders = self.info.features, decoders or {}
        has_steps = isinstance(features, tfds.features.FeaturesDict) and "steps" in features
        if has_steps and isinstance(features["steps"], tfds.features.Dataset) and isinstance(user_decoders, dict):
            step_decoders = user_decoders.get("steps") or {}
            is_supported = isinstance(step_decoders, dict | tfds.decode.SkipDecoding)
            if is_supported and isinstance(features["steps"].feature, tfds.features.FeaturesDict):
                decoders = user_decoders | column_decoders(steps=step_decoders)
        return super().as_dataset(split, decoders=decoders, **options)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        if (input_dataset := self._source(dl_manager)) is None:
            raise NotImplementedError(f"{type(self).__name__} must implement _source or _split_generators.")
        source = self._open_scanned_source(input_dataset)
        return {
            split: self._generate_examples(source=source, indices=indices)
            for split, indices in source.info.splits.items()
        }

    def _generate_examples(self, source: Source, indices: Array) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the episodes at `indices` as examples for TFDS's slower encoder, which writes the same records."""
        schema = source.schema.as_encoded()
        for batch in source.read(indices, schema):
            for episode in batch.split():
                episode_values = {path: column[0] for path, column in episode.episode.items()}
                rows = (
                    {path: step_column[step_index] for path, step_column in episode.steps.items()}
                    for step_index in range(episode.lengths[0])
                )
                steps = [nest_by_path(row, schema.steps) for row in rows]
                yield int(episode.indices[0]), nest_by_path(episode_values, schema.episode) | {"steps": steps}

    def _generate_splits(self, dl_manager: Any, download_config: Any) -> Sequence[Any]:
        directory, max_episode_count = as_path(self.data_dir).absolute(), download_config.max_examples_per_split
        if self.info.file_format.value not in FILE_FORMATS:
            return self._generate_splits_with_tfds(dl_manager, download_config)
        if (input_dataset := self._source(dl_manager)) is not None:
            beam_settings = download_config.beam_options, download_config.beam_runner
            execution = Execution(self.workers, BeamExecutor(*beam_settings) if any(beam_settings) else None)
            source = prepare_for_sink(RldsSink, resolve_source(input_dataset, execution), execution)
            return run_with_schema_retry(
                partial(self._write_source, directory, max_episode_count, execution), source, execution=execution
            )
        layout = self._parse_declared_layout()
        accepts_pipeline = "pipeline" in inspect.signature(self._split_generators).parameters
        generators = None if accepts_pipeline or not layout else self._split_generators(dl_manager)
        if (
            not layout
            or not isinstance(generators, dict)
            or not all(isinstance(split_examples, Iterable) for split_examples in generators.values())
        ):
            return self._generate_splits_with_tfds(dl_manager, download_config)
        shards_by_split: dict[str, list[Shard]] = {}
        info = {"name": self.name, "fileFormat": self.info.file_format.value}
        for split, examples in generators.items():
            dataset_paths.require_split_name(split)
            examples = itertools.islice(
                _deduplicate_examples(examples, download_config.ignore_duplicates), max_episode_count
            )
            first_index = sum(shard.record_count for split_shards in shards_by_split.values() for shard in split_shards)
            batches = stream_writer.iter_example_batches(
                track_progress(examples, f"Writing {split}"), layout.schema, first_index
            )
            shards_by_split[str(split)] = stream_writer.write_split(batches, layout, directory, info, str(split))
        return self._write_manifest_and_splits(shards_by_split, layout.schema, Provenance(), directory)

    def _generate_splits_with_tfds(self, dl_manager: Any, download_config: Any) -> Sequence[Any]:
        """Generate the splits with TFDS's writer, which supports other file formats, Beam and all feature classes."""
        if (input_dataset := self._source(dl_manager)) is not None:
            self._set_features(ExampleLayout.from_schema(self._open_scanned_source(input_dataset).schema.as_encoded()))
        return super()._generate_splits(dl_manager, download_config)

    def _open_scanned_source(self, input_dataset: DatasetLike) -> Source:
        execution = Execution(self.workers)
        return scan_source(resolve_source(input_dataset, execution), execution)

    def _parse_declared_layout(self) -> ExampleLayout | None:
        """Return the layout of `info.features`.

        Return None if only TFDS can encode those features, as for audio or for class labels by name.
        """
        features = json_format.MessageToDict(self.info.features.to_proto())
        class_names = {name.rpartition(".")[2] for name in iter_feature_classes(features)}
        if not class_names <= _SUPPORTED_FEATURE_CLASSES or '"optional": true' in json.dumps(features):
            return None
        try:
            layout = parse_features(features)
        except DataError:
            return None
        has_raw_sequences = any(slot.depth or (slot.is_sequence and slot.field.dtype == BYTES) for slot in layout.slots)
        return None if has_raw_sequences else layout

    def _set_features(self, layout: ExampleLayout) -> None:
        if third_party_classes := [
            name for name in iter_feature_classes(layout.features) if not name.startswith(_FEATURES_PACKAGE)
        ]:
            raise DataError(
                f"expected only TFDS's built-in feature classes, found {third_party_classes[0]}, which TFDS "
                "would import. Use `convert` instead of `RldsBuilder`."
            )
        metadata_files.write_labels(as_path(self.data_dir), layout)
        self.info._features = tfds.features.FeatureConnector.from_json(layout.features)
        self.info.features.load_metadata(self.data_dir, None)

    def _create_sink(self, source: Source, max_episode_count: int | None = None) -> RldsSink:
        if max_episode_count:
            truncated_splits = {split: indices[:max_episode_count] for split, indices in source.info.splits.items()}
            source = source.with_info(splits=truncated_splits, provenance=source.info.provenance.replace(intact=False))
        return RldsSink(Path(self.name, str(self.version)), source, file_format=self.info.file_format.value)

    def _write_source(
        self, directory: Path, max_episode_count: int | None, execution: Execution, source: Source
    ) -> Sequence[Any]:
        sink = self._create_sink(source, max_episode_count)
        try:
            task_results, _ = write_parts(sink, directory, execution)
        except DataError:
            # TFDS created `directory` for this build, and the parts in it may have too narrow a schema.
            remove_staging_directory(directory)
            raise
        shards = sink.unify_shard_layouts(task_results)
        self._set_features(sink.layout)
        metadata_files.write_chunks(directory, sink.list_chunks())
        self.info._metadata = tfds.core.MetadataDict(typed_json.to_json(source.info.metadata))
        return self._write_manifest_and_splits(shards, sink.schema, sink.source.info.provenance, directory)

    def _write_manifest_and_splits(
        self, shards: dict[str, list[Shard]], schema: Schema, provenance: Provenance, directory: Path
    ) -> Any:
        (directory / dataset_paths.MANIFEST_FILE).write_text(
            json.dumps(metadata_files.build_manifest(schema, provenance), indent=1)
        )
        splits = [
            tfds.core.SplitInfo(
                name=split,
                shard_lengths=[shard.record_count for shard in split_shards],
                num_bytes=sum(shard.record_bytes for shard in split_shards),
                filename_template=self._get_filename_template(split).replace(template=dataset_paths.SHARD_TEMPLATE),
            )
            for split, split_shards in shards.items()
        ]
        self.info.set_splits(tfds.core.SplitDict(splits))
        return splits


def _with_exact_floats(feature: Any) -> Any:
    """Return `feature` with its float64 tensors encoded as bytes, since TFDS would silently round them to float32."""
    features = tfds.features
    if type(feature) is features.FeaturesDict:
        return features.FeaturesDict(
            {name: _with_exact_floats(member) for name, member in feature.items()}, doc=feature.doc
        )
    if type(feature) in (features.Dataset, features.Sequence):
        return type(feature)(_with_exact_floats(feature.feature), length=feature._length, doc=feature.doc)
    is_value_list = type(feature) in (features.Tensor, features.Scalar) and not feature._encoded_to_bytes
    if is_value_list and feature.np_dtype == np.float64 and not feature._optional:
        return features.Tensor(shape=feature.shape, dtype=np.float64, encoding="bytes", doc=feature.doc)
    return feature


def _deduplicate_examples(examples: Iterable[tuple[Any, Mapping[str, Any]]], ignore_duplicates: bool) -> Iterator[Any]:
    """Yield `examples`. Skip a duplicate key if `ignore_duplicates`, and otherwise raise `DataError`."""
    seen_keys = set()
    for key, example in examples:
        if key not in seen_keys:
            seen_keys.add(key)
            yield key, example
        elif not ignore_duplicates:
            raise DataError(f"example {key!r}: the key was already yielded. Each example must have a unique key.")
