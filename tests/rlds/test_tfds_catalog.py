"""Third-party RLDS datasets have the same values in this package as in TFDS."""

import json
import shutil

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import Field, flatten_tree, nest_by_path
from tests.support.datasets import make_random_source
from tests.support.stock_tfds import read_with_tfds

_PARTITION_COUNT = 4  # The catalog is partitioned so that test processes can run in parallel.


def generate_feature_value(feature, rng, step_count):
    """Return a random value for the TFDS `feature`, with `step_count` items in any `Dataset`."""
    import tensorflow_datasets as tfds

    if isinstance(feature, tfds.features.Sequence):
        item_count = (
            step_count if isinstance(feature, tfds.features.Dataset) else feature._length or int(rng.integers(1, 3))
        )
        return [generate_feature_value(feature.feature, rng, step_count) for _ in range(item_count)]
    if isinstance(feature, tfds.features.FeaturesDict):
        return {name: generate_feature_value(member, rng, step_count) for name, member in feature.items()}
    shape, dtype = [int(rng.integers(2, 5)) if size is None else size for size in feature.shape], feature.np_dtype
    if dtype in (np.object_, np.str_):
        return np.array(["", "pick it up", "größer"], object)[rng.integers(3, size=shape)]
    values = np.zeros(shape, dtype)
    random_prefix = values.reshape(-1)[:2000]  # The remaining zeros make large images fast to compress.
    if values.dtype.kind == "f":
        random_prefix[:] = rng.standard_normal(random_prefix.shape)
    else:
        value_range = (0, 1) if values.dtype == bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        random_prefix[:] = rng.integers(*value_range, random_prefix.shape, values.dtype, endpoint=True)
    return values[()]


def write_with_tfds(directory, features, episodes):
    import tensorflow_datasets as tfds

    directory = directory / "third_party" / "1.0.0"
    directory.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("third_party", tfds.core.Version("1.0.0"), str(directory), "third_party")
    writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=features), 100)
    writer.initialize_splits(["train"])
    writer.add_examples({"train": episodes})
    writer.close_all()
    return directory


def assert_same_value(actual, expected, path):
    if isinstance(expected, bytes):
        assert (actual.encode() if isinstance(actual, str) else actual) == expected, path
    elif np.asarray(expected).dtype == object:
        assert len(actual) == len(expected), path
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_value(actual_item, expected_item, path)
    else:
        actual = np.stack(list(actual)) if np.asarray(actual).dtype == object else actual
        np.testing.assert_array_equal(actual, expected, err_msg=path, strict=True)


def assert_dataset_matches_tfds(directory, split="train"):
    """Assert that `rb.open` and TFDS read the same values from `directory`.

    JPEG images are compared encoded, because TFDS decodes them less accurately than libjpeg can.
    """
    import tensorflow_datasets as tfds

    dataset = rb.open(directory, split=split)
    camera_paths = [path for path, field in dataset.schema.steps.items() if field.codec == "jpeg"]
    decoders = (
        {"steps": nest_by_path(dict.fromkeys(camera_paths, tfds.decode.SkipDecoding()))} if camera_paths else None
    )
    expected_episodes = read_with_tfds(directory, split, decoders=decoders)
    assert len(dataset) == len(expected_episodes) > 0
    for episode, expected_episode in zip(dataset, map(flatten_tree, expected_episodes), strict=True):
        actual_values = flatten_tree({"steps": episode.steps, **episode.metadata})
        actual_values |= {f"steps/{path}": actual_values[f"steps/{path}"].encoded for path in camera_paths}
        assert sorted(actual_values) == sorted(expected_episode)
        for path, value in expected_episode.items():
            assert_same_value(actual_values[path], value, path)
    return dataset


def list_episodic_schemas(catalog_directory):
    """Return one directory per distinct schema, since many configs of a dataset differ only in their descriptions."""
    directories_by_schema = {}
    for file in sorted(catalog_directory.rglob("features.json")):
        features = json.loads(file.read_text(), object_hook=lambda node: node | {"description": ""})
        if '"steps"' in (text := json.dumps(features, sort_keys=True)):
            directories_by_schema.setdefault(text, file.parent)
    return list(directories_by_schema.values())


@pytest.mark.slow
@pytest.mark.parametrize("partition_index", range(_PARTITION_COUNT))
@pytest.mark.sweep
def test_open_matches_tfds_for_each_catalog_schema(samples, tmp_path, partition_index):
    import tensorflow_datasets as tfds

    schema_directories = list_episodic_schemas(samples / "rlds/catalog-metadata-only")
    assert len(schema_directories) > 80
    for schema_index, schema_directory in enumerate(schema_directories[partition_index::_PARTITION_COUNT]):
        print(schema_directory)  # Identifies the schema if the test fails.
        features, rng = (
            tfds.features.FeatureConnector.from_config(schema_directory),
            np.random.default_rng(schema_index),
        )
        directory = write_with_tfds(
            tmp_path / str(schema_index),
            features,
            [generate_feature_value(features, rng, step_count) for step_count in (2, 1)],
        )
        dataset = assert_dataset_matches_tfds(directory)
        for loader in (dataset.steps(), dataset.transitions(n_step=2), dataset.windows(2)):
            shapes = {path: values.shape for path, values in flatten_tree(next(iter(loader))).items()}
            assert {path: len(shape) - 1 for path, shape in shapes.items()} == {
                path: len(field.shape) for path, field in loader.fields.items()
            }
        shutil.rmtree(directory)


@pytest.mark.parametrize("split", ["train[:90%]", "val[3:7]"])
def test_open_matches_tfds_for_octo_bridge_sample(samples, split):
    dataset = assert_dataset_matches_tfds(samples / "rlds/octo-bridge/bridge_dataset/1.0.0", split)
    (batch,) = dataset.windows(2, shuffle=False, fields=["action", "observation/image_0"], image_size=(32, 32))
    np.testing.assert_array_equal(
        batch["action"][:, -1], np.concatenate([episode.steps["action"] for episode in dataset])
    )
    assert batch["observation"]["image_0"].shape == (10 * len(dataset), 2, 32, 32, 3)


def write_third_party_dataset(directory, steps, episode=None):
    """Write two episodes of three steps with the columns `steps`. Episode 1's observations are 10 higher."""
    import tensorflow_datasets as tfds

    def create_feature(value):
        if isinstance(value, dict):
            return {name: create_feature(member) for name, member in value.items()}
        return tfds.features.Tensor(shape=np.shape(value), dtype=np.asarray(value).dtype.type)

    columns = {"is_first": [True, False, False], "is_last": [False, False, True], **steps}
    rows = [
        [
            {"observation": np.float32(first_value + step_index)}
            | {name: column[step_index] for name, column in columns.items()}
            for step_index in range(3)
        ]
        for first_value in (1, 11)
    ]
    features = tfds.features.FeaturesDict(
        {"steps": tfds.features.Dataset(create_feature(rows[0][0]))} | create_feature(episode or {})
    )
    return write_with_tfds(directory, features, [{"steps": episode_steps, **(episode or {})} for episode_steps in rows])


def make_float32_array(*values):
    return np.array(values, np.float32)


def export_and_open_dataset(directory, target, format):
    return rb.open(rb.convert(directory, target, to=format))


def test_open_treats_each_record_as_episode_without_is_last(tmp_path):
    directory = write_third_party_dataset(
        tmp_path, {"is_last": [False] * 3, "action": make_float32_array(1, 2, 3), "reward": make_float32_array(0, 0, 0)}
    )
    for dataset in (rb.open(directory), export_and_open_dataset(directory, tmp_path / "flat.hdf5", "d4rl")):
        (window_batch,), (transition_batch,) = (
            dataset.windows(2, pad=None, shuffle=False),
            dataset.transitions(shuffle=False),
        )
        assert window_batch["observation"].tolist() == [[1, 2], [2, 3], [11, 12], [12, 13]]
        assert transition_batch["next_observation"].tolist() == [2, 3, 12, 13]


@pytest.mark.parametrize("ending", [{"is_terminal": [False, False, True]}, {"discount": make_float32_array(1, 1, 0)}])
def test_loaders_keep_real_last_action_and_reward(tmp_path, ending):
    directory = write_third_party_dataset(
        tmp_path, {"action": make_float32_array(5, 6, 7), "reward": make_float32_array(0, 0, 1), **ending}
    )
    for dataset in (rb.open(directory), export_and_open_dataset(directory, tmp_path / "flat.hdf5", "d4rl")):
        (step_batch,), (transition_batch,) = dataset.steps(shuffle=False), dataset.transitions(shuffle=False, gamma=0.5)
        for batch in (step_batch, transition_batch):
            assert (batch["action"].tolist(), batch["reward"].tolist()) == ([5, 6, 7] * 2, [0, 0, 1] * 2)
        assert transition_batch["discount"].tolist() == [0.5, 0.5, 0] * 2
        assert next(iter(dataset.windows(3, returns_to_go=True, pad=None)))["returns_to_go"].tolist() == [[1] * 3] * 2
        assert (dataset.stats()["reward"].max, dataset.stats()["action"].mean) == (1, 6)
    assert rb.open(directory, last_step="padding").stats()["reward"].max == 0


def test_transitions_treat_all_zero_last_step_as_padding(tmp_path):
    steps = {
        "action": make_float32_array(5, 6, 0),
        "reward": make_float32_array([0], [1], [0]),
        "is_terminal": [False, False, True],
    }
    (batch,) = rb.open(write_third_party_dataset(tmp_path, steps)).transitions(shuffle=False)
    assert (batch["reward"].tolist(), batch["terminal"].tolist()) == ([0, 1] * 2, [False, True] * 2)
    assert batch["next_observation"].tolist() == [2, 3, 12, 13]


@pytest.mark.parametrize("episode", [{"task": np.int64(4)}, {"episode_metadata": {"task": np.int64(4)}}])
def test_open_preserves_unit_axes_and_episode_field_nesting(tmp_path, episode):
    dataset = assert_dataset_matches_tfds(
        write_third_party_dataset(tmp_path, {"action": make_float32_array([5], [6], [7])}, episode)
    )
    (batch,) = dataset.steps(fields=["action", *episode])
    assert batch.pop("action").shape == (6, 1)
    assert {path: values.tolist() for path, values in flatten_tree(batch).items()} == dict.fromkeys(
        flatten_tree(episode), [4] * 6
    )


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, None])
def test_convert_writes_image_sequences_that_tfds_reads(tmp_path, length):
    source = make_random_source({"clip": Field("uint8", (length, 4, 6, 3), image=True, codec="png")})
    assert_dataset_matches_tfds(rb.convert(source, tmp_path / "clips").path)


def test_loader_writes_nothing_to_third_party_directory(tmp_path):
    directory = write_third_party_dataset(
        tmp_path, {"action": make_float32_array(5, 6, 7), "discount": make_float32_array(1, 1, 1)}
    )
    initial_mtimes = {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}
    directory.chmod(0o555)
    assert len(next(iter(rb.open(directory).transitions(normalize=True)))["action"]) == 4
    directory.chmod(0o755)
    assert {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]} == initial_mtimes
