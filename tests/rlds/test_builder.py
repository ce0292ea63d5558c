"""`rb.RldsBuilder`, compared with a stock TFDS builder that has the same code."""

import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2
from tensorflow_datasets.rlds import rlds_base

import rlds_builders as rb
from rlds_builders.formats.provenance import FORMAT_VERSION
from rlds_builders.rlds import tfrecord
from tests.support.cli_runner import run_python
from tests.support.datasets import make_random_source
from tests.support.round_trip_cases import METADATA, NESTED_FIELDS
from tests.support.stock_tfds import read_with_tfds

features = tfds.features


def read_examples(builder):
    examples = []
    for shard in sorted(builder.data_path.glob("*-train.tfrecord*")):
        with open(shard, "rb") as file:
            examples += [tf_example_pb2.Example.FromString(record) for record in tfrecord.read_records(file)]
    return sorted(examples, key=lambda example: example.features.feature["episode_index"].int64_list.value[0])


def build_dataset(base_class, data_directory, step_features, generate_episodes, **options):
    def create_info(builder):
        dataset_features = features.FeaturesDict({"steps": features.Dataset(step_features), "episode_index": np.int64})
        return tfds.core.DatasetInfo(
            builder=builder, features=dataset_features, metadata=tfds.core.MetadataDict(robot="arm")
        )

    class GeneratedBuilder(base_class, skip_registration=True):
        VERSION = tfds.core.Version("2.0.0")
        _info = create_info

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples() for split in ("train", "val")}

        def _generate_examples(self):
            for index, steps in enumerate(generate_episodes()):
                yield options.get("key", index), {"steps": steps, "episode_index": index}

    builder = GeneratedBuilder(data_dir=data_directory)
    builder.download_and_prepare(download_config=options.get("config"))
    return builder


STEP_FEATURES = {
    "observation": {"state": features.Tensor(shape=(2,), dtype=np.float32, encoding="zlib"), "note": features.Text()},
    "action": features.Tensor(shape=(2,), dtype=np.int32),
    "reward": features.Scalar(np.float32),
    "objects": features.Sequence(features.Text()),
    "is_first": np.bool_,
}


def make_step(step_index):
    observation = {"state": np.full(2, step_index, np.float32), "note": ["größe", b"\xff\0"][step_index % 2]}
    return {
        "observation": observation,
        "action": [step_index, -step_index],
        "reward": 0.1 * step_index,
        "objects": ["a"] * step_index,
        "is_first": step_index == 0,
    }


def generate_episodes_in_three_forms():
    yield [make_step(step_index) for step_index in range(3)]
    yield (make_step(step_index) for step_index in range(2))
    observation = {"state": np.ones((2, 2), np.float32), "note": ["a", "b"]}
    columns = {"action": np.ones((2, 2), np.int32), "reward": np.array([0.1, 2]), "is_first": [True, False]}
    yield {"observation": observation, "objects": [["a"], ["b"]], **columns}


def test_builder_subclass_writes_same_examples_as_stock_builder(tmp_path):
    rlds_builder = build_dataset(rb.RldsBuilder, tmp_path / "rlds", STEP_FEATURES, generate_episodes_in_three_forms)
    stock_builder = build_dataset(
        tfds.core.GeneratorBasedBuilder, tmp_path / "stock", STEP_FEATURES, generate_episodes_in_three_forms
    )
    assert read_examples(rlds_builder) == read_examples(stock_builder)
    assert rlds_builder.info.splits["val"].shard_lengths == [1, 1, 1]
    assert [int(episode["episode_index"]) for episode in rlds_builder.as_dataset(split="val")] == [0, 1, 2]
    dataset = rb.open(rlds_builder.data_dir)
    assert (dataset.splits, dataset.metadata) == ({"train": 3, "val": 3}, {"robot": "arm"})
    assert dataset.source.info.episodes.original_order.tolist() == list(range(6))


def test_builder_preserves_float64_and_pixels_and_copies_reused_arrays(tmp_path):
    def generate_episodes():
        state = np.zeros(1)

        def generate_steps():
            for t in range(3):
                state[0] = 0.1 + t
                yield {"state": state, "image": np.full((4, 4, 3), t, np.uint8)}

        yield generate_steps()

    step_features = {"state": features.Tensor(shape=(1,), dtype=np.float64), "image": features.Image(shape=(4, 4, 3))}
    (episode,) = read_with_tfds(build_dataset(rb.RldsBuilder, tmp_path, step_features, generate_episodes).data_dir)
    assert episode["steps"]["state"][:, 0].tolist() == [0.1, 1.1, 2.1]
    assert episode["steps"]["image"][:, 0, 0, 0].tolist() == [0, 1, 2]


def test_builder_falls_back_to_tfds_for_unsupported_features(tmp_path):
    step_features = {"action": features.ClassLabel(names=["left", "right"])}
    builder = build_dataset(rb.RldsBuilder, tmp_path, step_features, lambda: [[{"action": "right"}]])
    assert rb.open(builder.data_dir)[0].steps["action"].tolist() == [1]


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([make_step(0) | {"action": [1, 2, 3]}], {}, r"example 0: field steps/action: expected int32 \(2,\), found"),
        ([make_step(0) | {"action": [1.5, 2]}], {}, "cannot represent exactly"),
        ([make_step(0) | {"extra": 1}], {}, r"\['extra'\] undeclared"),
        ([make_step(0)], {"key": "same"}, "already yielded"),
    ],
)
def test_builder_error_identifies_invalid_example(tmp_path, steps, options, message):
    with pytest.raises(rb.DataError, match=message):
        build_dataset(rb.RldsBuilder, tmp_path, STEP_FEATURES, lambda: [steps, steps], **options)


def test_builder_applies_max_examples_per_split(tmp_path):
    config = tfds.download.DownloadConfig(max_examples_per_split=2)
    builder = build_dataset(rb.RldsBuilder, tmp_path, STEP_FEATURES, generate_episodes_in_three_forms, config=config)
    assert builder.info.splits["train"].num_examples == 2


DATASET_CONFIG_SCRIPT = """
import sys
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.rlds.rlds_base import DatasetConfig
import rlds_builders as rb

class Configured(rb.RldsBuilder):
    BUILDER_CONFIGS = [DatasetConfig(name="easy", observation_info=np.float32, reward_info=np.int32, homepage="home")]

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        flags = dict.fromkeys(["is_first", "is_last", "is_terminal"], True)
        yield 0, {"steps": [{"observation": 0.5, "reward": 2, **flags}]}

Configured(data_dir=sys.argv[1]).download_and_prepare()
assert "tensorflow" not in sys.modules
"""


def test_builder_uses_dataset_config_as_schema_without_tensorflow(tmp_path):
    run_python(DATASET_CONFIG_SCRIPT, tmp_path)
    builder = tfds.builder("configured/easy", data_dir=tmp_path)
    observation_options = {"observation_info": features.Tensor(shape=(), dtype=np.float32)}
    config = rlds_base.DatasetConfig(
        name="easy", reward_info=features.Tensor(shape=(), dtype=np.int32), **observation_options
    )
    assert builder.info.features.to_proto() == rlds_base.build_info(config, builder).features.to_proto()
    assert builder.info.homepage == "home"
    assert rb.open(tmp_path / "configured")[0].steps["reward"].tolist() == [2]


def test_builder_from_source_matches_tfds_writer_and_convert(tmp_path, monkeypatch):
    source = make_random_source(NESTED_FIELDS, metadata=METADATA)
    fast_builder = rb.RldsBuilder.from_source(source, "data", data_dir=tmp_path / "fast")
    assert isinstance(fast_builder, tfds.core.GeneratorBasedBuilder)
    fast_builder.download_and_prepare()
    converted_path = rb.convert(source, tmp_path / "converted/data").path
    for file in filter(lambda path: path.is_file(), converted_path.iterdir()):
        normalize_content = json.loads if file.suffix == ".json" else bytes
        assert normalize_content(file.read_bytes()) == normalize_content(
            (fast_builder.data_path / file.name).read_bytes()
        ), file.name
    monkeypatch.setattr(rb.RldsBuilder, "_generate_splits", rb.RldsBuilder._generate_splits_with_tfds)
    fallback_builder = rb.RldsBuilder.from_source(source, "data", data_dir=tmp_path / "plain")
    fallback_builder.download_and_prepare()
    assert read_examples(fallback_builder) == read_examples(fast_builder)
    assert len(read_examples(fallback_builder)) == len(source)


def test_builder_from_source_writes_array_record(tmp_path):
    source = make_random_source()
    builder = rb.RldsBuilder.from_source(source, "data", data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare()
    episode_ids = [episode["episode_id"] for episode in builder.as_data_source("train")]
    assert sorted(episode_ids) == sorted(episode_id.encode() for episode_id in source.batch.episode["episode_id"])


def test_open_rejects_newer_format_version(tmp_path):
    manifest_path = rb.convert(make_random_source(), tmp_path / "data").path / "rlds_builders.json"
    assert json.loads(manifest_path.read_text())["format_version"] == FORMAT_VERSION
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(rb.DataError, match="Upgrade rlds-builders"):
        rb.open(tmp_path / "data")
