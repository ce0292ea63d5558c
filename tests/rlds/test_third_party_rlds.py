"""Datasets that stock TFDS wrote, with each of its feature classes."""

import io
import json
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import rlds_builders as rb
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.testing import assert_same_bits

features = tfds.features
PIXELS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)


def encode_bmp(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def create_tensor_feature(shape, dtype=np.float32, **options):
    return features.Tensor(shape=shape, dtype=dtype, **options)


# Maps each field name to its TFDS feature and a function that returns the field's value at step index `t`.
STEP_FEATURES = {
    "is_first": (features.Scalar(np.bool_), lambda t: t == 0),
    "reward": (
        create_tensor_feature((), np.float64, doc=features.Documentation("Points", "0 to 9")),
        lambda t: t + 0.5,
    ),
    "zlib": (create_tensor_feature((2,), np.float64, encoding="zlib"), lambda t: np.full(2, t + 0.1)),
    "text": (features.Text(doc="What to do"), lambda t: "größe" * t),
    "action": (features.ClassLabel(names=["left", "right", "up"], doc="Where to go"), lambda t: t),
    "unnamed": (features.ClassLabel(num_classes=5), lambda t: t),
    "image": (features.Image(shape=(4, 4, 3)), lambda t: PIXELS + t),
    "bitmap": (features.Image(shape=(4, 4, 3)), lambda t: encode_bmp(PIXELS + t)),
    "segments": (features.LabeledImage(labels=["sky", "road"], shape=(4, 4, 1)), lambda t: PIXELS[..., :1] % 2),
    "video": (features.Video((None, 4, 4, 3)), lambda t: [PIXELS + t] * (t + 1)),
    "audio": (features.Audio(shape=(3,), sample_rate=8000), lambda t: np.arange(3) - t),
    "box": (features.BBoxFeature(), lambda t: features.BBox(0.0, 0.25, 0.5, 0.5 + t / 8)),
    "translation": (features.Translation(["de", "en"]), lambda t: {"de": "links" * t, "en": "left"}),
    "translations": (features.TranslationVariableLanguages(["de", "en"]), lambda t: {"en": ["a"] * (t + 1)}),
    "objects": (
        features.Sequence({"kind": features.ClassLabel(names=["cup", "box"])}),
        lambda t: [{"kind": 1}] * (t + 1),
    ),
    "lists": (
        features.Sequence(features.Sequence(np.int32)),
        lambda t: [[t] * list_length for list_length in range(t + 2)],
    ),
    "clouds": (
        features.Sequence(create_tensor_feature((None,), encoding="bytes")),
        lambda t: [np.ones(t + 1, np.float32)] * 2,
    ),
    "inner": (features.Dataset({"x": np.int64}), lambda t: [{"x": t}] * (t + 1)),
    "group": (features.FeaturesDict({"a/b": np.uint8}, doc="A group"), lambda t: {"a/b": t}),
}
EPISODE_FEATURES = {
    "score": (features.Scalar(np.int32, optional=True), lambda episode_index: episode_index or None),
    "goal": (
        create_tensor_feature((2,), optional=True),
        lambda episode_index: None if episode_index else np.ones(2, np.float32),
    ),
    "plans": (features.Sequence(features.Sequence(np.int64)), lambda episode_index: [[episode_index], [1, 2]]),
}


def build_with_stock_tfds(directory, steps, episode, **options):
    class StockBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            dataset_features = {name: feature for name, (feature, _) in episode.items()}
            dataset_features["steps"] = features.Dataset({name: feature for name, (feature, _) in steps.items()})
            return tfds.core.DatasetInfo(builder=self, features=features.FeaturesDict(dataset_features))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for episode_index in range(2):
                rows = [
                    {name: get_value(t) for name, (_, get_value) in steps.items()} for t in range(2 + episode_index)
                ]
                yield (
                    episode_index,
                    {"steps": rows} | {name: get_value(episode_index) for name, (_, get_value) in episode.items()},
                )

    builder = StockBuilder(data_dir=directory, **options)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return rb.open(builder.data_dir).source.path


@pytest.fixture(scope="module")
def stock_path(tmp_path_factory):
    return build_with_stock_tfds(tmp_path_factory.mktemp("stock"), STEP_FEATURES, EPISODE_FEATURES)


def to_nested_lists(value):
    if isinstance(value, dict):
        return {name: to_nested_lists(member) for name, member in value.items()}
    if hasattr(value, "numpy"):
        return value.to_list() if hasattr(value, "to_list") else np.asarray(value).tolist()
    return list(map(to_nested_lists, value))


def load_as_lists(path, **options):
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return to_nested_lists(tfds.builder_from_directory(path).as_dataset("train", read_config=config, **options))


@pytest.fixture(scope="module")
def expected_episodes(stock_path):
    return load_as_lists(stock_path)


def read_features_json(path):
    return json.loads((path / "features.json").read_text())


@pytest.mark.slow
def test_open_reads_same_values_as_stock_tfds(stock_path, expected_episodes):
    for episode, expected_episode in zip(rb.open(stock_path), expected_episodes, strict=True):
        steps, rows = flatten_tree(episode.steps), list(map(flatten_tree, expected_episode["steps"]))
        for path in rows[0].keys() - {"lists", "inner", "clouds"}:
            actual_rows = [np.asarray(row) for row in steps[path]]
            actual_rows = [
                (np.char.encode(row.astype(str)) if row.dtype.kind in "UO" else row).tolist() for row in actual_rows
            ]
            assert actual_rows == [row[path] for row in rows], path
        assert [row.tolist() for row in steps["inner/x"]] == [[item["x"] for item in row["inner"]] for row in rows]
        clouds = [[np.frombuffer(item, np.float32).tolist() for item in row] for row in steps["clouds"]]
        assert clouds == [row["clouds"] for row in rows]
        value_length_pairs = zip(steps["lists/ragged_flat_values"], steps["lists/ragged_row_lengths_1"], strict=True)
        nested_lists = [
            [segment.tolist() for segment in np.split(flat_values, np.cumsum(lengths))[:-1]]
            for flat_values, lengths in value_length_pairs
        ]
        assert nested_lists == [row["lists"] for row in rows]
    episode_columns = next(rb.open(stock_path).source.read()).episode
    assert [episode_columns[name].tolist() for name in ("score", "goal")] == [
        [tfds_episode[key] for tfds_episode in expected_episodes] for key in ("score", "goal")
    ]


@pytest.mark.slow
def test_decoders_preserve_all_values(stock_path, expected_episodes):
    assert load_as_lists(stock_path, decoders=rb.decoders()) == expected_episodes


@pytest.mark.slow
def test_convert_rlds_to_rlds_preserves_values_features_and_labels(stock_path, expected_episodes, tmp_path):
    intermediate_conversion = rb.convert(stock_path, tmp_path / "between", file_format="array_record")
    rb.convert(intermediate_conversion, tmp_path / "copy")
    # Overwriting must treat the label files as part of the dataset.
    copy_path = rb.convert(intermediate_conversion, tmp_path / "copy", overwrite=True).path
    assert load_as_lists(copy_path) == expected_episodes
    assert read_features_json(copy_path) == read_features_json(stock_path)
    label_files = {file.name: file.read_bytes() for file in stock_path.glob("*.labels.txt")}
    assert len(label_files) == 3
    assert {file.name: file.read_bytes() for file in copy_path.glob("*.labels.txt")} == label_files
    assert rb.verify(stock_path, copy_path)


@pytest.mark.slow
def test_convert_ignore_removes_only_matching_fields(stock_path, expected_episodes, tmp_path):
    copy_path = rb.convert(stock_path, tmp_path / "copy", ignore=["text", "steps/translation*"]).path
    ignored_names = ("text", "translation", "translations")
    filtered_episodes = [
        episode
        | {
            "steps": [
                {name: value for name, value in step.items() if name not in ignored_names} for step in episode["steps"]
            ]
        }
        for episode in expected_episodes
    ]
    assert load_as_lists(copy_path) == filtered_episodes
    assert not any("größe".encode() in file.read_bytes() for file in copy_path.glob("*.tfrecord-*"))
    assert rb.verify(stock_path, copy_path)
    with pytest.raises(rb.UsageError, match="Did you mean text"):
        rb.open(stock_path, ignore="txet")


def test_convert_ignore_also_removes_mask(tmp_path):
    with rb.EpisodeWriter(tmp_path / "data") as writer:
        writer.add_episode({"observation": np.zeros(3), "infos": {"a": np.ones(1), "b": np.ones(3)}})
    converted_dataset = rb.convert(writer.path, tmp_path / "copy", ignore="infos/a")
    assert set(rb.open(writer.path).schema.steps) - set(rb.open(converted_dataset).schema.steps) == {
        "infos/a",
        "present/infos/a",
    }


def test_convert_preserves_labels_and_descriptions_and_verify_compares_labels(stock_path, tmp_path):
    copy_path = rb.convert(stock_path, tmp_path / "copy", float32=True).path
    step_features = tfds.builder_from_directory(copy_path).info.features["steps"]
    assert (step_features["action"].names, step_features["segments"].names) == (
        ["left", "right", "up"],
        ["sky", "road"],
    )
    assert step_features["objects"]["kind"].names == ["cup", "box"]
    assert [step_features[name].doc.desc for name in ("action", "reward")] == ["Where to go", "Points"]
    relabeled_path = shutil.copytree(stock_path, tmp_path / "other/1.0.0")
    (relabeled_path / "steps-action.labels.txt").write_text("right\nleft\nup\n")
    assert "field steps/action, labels" in str(rb.verify(stock_path, relabeled_path))
    with pytest.raises(rb.DataError, match="expected the classes left, right, up, found right, left, up"):
        rb.merge(stock_path, relabeled_path)


@pytest.mark.parametrize("encode_content", [dict, json.dumps])
def test_open_reads_tfds_4_5_features(stock_path, tmp_path, encode_content):
    legacy_path = shutil.copytree(stock_path, tmp_path / "old/1.0.0")
    tree = tfds.builder_from_directory(stock_path).info.features.to_json()
    assert tree["proto_cls"]
    (legacy_path / "features.json").write_text(json.dumps(tree | {"content": encode_content(tree["content"])}))
    assert rb.verify(stock_path, legacy_path)


def test_open_rejects_custom_feature_unless_ignored(stock_path, tmp_path):
    custom_path = shutil.copytree(stock_path, tmp_path / "own/1.0.0")
    tree = read_features_json(custom_path)
    tree["featuresDict"]["features"]["score"] = {"pythonClassName": "lab.Score", "jsonFeature": {"json": "{}"}}
    (custom_path / "features.json").write_text(json.dumps(tree))
    with pytest.raises(rb.DataError, match=r"field score: .* found Score\. .* ignore='NAME'"):
        rb.open(custom_path)
    assert len(rb.open(rb.convert(custom_path, tmp_path / "copy", ignore="score"))) == 2


@pytest.mark.parametrize("missing_names", [["features.json"], ["features.json", "dataset_info.json"]])
def test_open_reports_missing_json_file(stock_path, tmp_path, missing_names):
    directory = shutil.copytree(stock_path, tmp_path / "data/1.0.0", ignore=shutil.ignore_patterns(*missing_names))
    for path in (directory, directory.parent):
        with pytest.raises(rb.DataError, match=" or ".join(reversed(missing_names))):
            rb.open(path)


def test_commands_accept_array_record_written_by_stock_tfds(tmp_path):
    step_features = {name: STEP_FEATURES[name] for name in ("is_first", "reward", "zlib", "action")}
    step_features |= {"is_last": (np.bool_, lambda t: False), "observation": (np.float32, float)}
    path = build_with_stock_tfds(tmp_path / "array", step_features, {}, file_format="array_record")
    tfrecord_path = build_with_stock_tfds(tmp_path / "twin", step_features, {})
    assert rb.verify(tfrecord_path, rb.convert(path, tmp_path / "copy"))
    assert str(rb.check(path)).replace("array", "twin") == str(rb.check(tfrecord_path)).replace("array", "twin")
    for actual_batch, expected_batch in zip(
        rb.open(path).steps(2, seed=0), rb.open(tfrecord_path).steps(2, seed=0), strict=True
    ):
        assert_same_bits(actual_batch["zlib"], expected_batch["zlib"])
    rb.append(tfrecord_path, path)
    episodes = tfds.builder_from_directory(path).as_data_source("train")
    rewards = [[step["reward"] for step in episode["steps"]] for episode in episodes]
    assert rewards == [episode.steps["reward"].tolist() for episode in rb.open(tfrecord_path)] * 2


def test_builder_preserves_labels_and_rejects_custom_feature_class(stock_path, tmp_path):
    builder = rb.RldsBuilder.from_source(stock_path, "copy", data_dir=tmp_path)
    builder.download_and_prepare()
    assert tfds.builder_from_directory(builder.data_dir).info.features["steps"]["action"].names[0] == "left"
    custom_path = shutil.copytree(stock_path, tmp_path / "own/1.0.0")
    tree = read_features_json(custom_path)
    tree["featuresDict"]["features"]["score"]["pythonClassName"] = "lab.Score"
    (custom_path / "features.json").write_text(json.dumps(tree))
    assert rb.verify(stock_path, custom_path)
    with pytest.raises(rb.DataError, match="Score, which TFDS would import"):
        rb.RldsBuilder.from_source(custom_path, "other", data_dir=tmp_path).download_and_prepare()


def test_map_preserves_labels_and_descriptions(stock_path):
    field = rb.open(stock_path).map(lambda episode: episode).schema.steps["action"]
    assert (field.labels, field.description) == (("left", "right", "up"), "Where to go")
