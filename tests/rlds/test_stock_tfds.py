"""This package's output, read by clients that do not depend on the package."""

import os
import pickle
import shutil

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import NUMERIC_DTYPES, Field, flatten_tree
from rlds_builders.testing import assert_same_bits
from rlds_builders.transforms.split_expressions import select_split
from tests.support import datasets
from tests.support.cli_runner import run_python
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.round_trip_cases import ROUND_TRIP_CASES
from tests.support.stock_tfds import read_with_tfds

STOCK_LOAD_SCRIPT = """
import pickle, sys
sys.modules["rlds_builders"] = None
import tensorflow_datasets as tfds

def read_rewards(dataset):
    return [[step["reward"] for step in episode["steps"]] for episode in tfds.as_numpy(dataset)]

root = sys.argv[1]
results = [
    read_rewards(tfds.load("counter:1.0.0", data_dir=root, split="train")),
    read_rewards(tfds.load("counter", data_dir=root)["train"]),
    read_rewards(tfds.builder_from_directory(f"{root}/counter/1.0.0").as_dataset(split="train")),
    tfds.builder("locomotion:1.0.0", data_dir=root).info.splits["train"].num_examples,
]
print(pickle.dumps(results).hex())
"""


@pytest.mark.slow
def test_stock_tfds_loads_moved_directory_without_package(tmp_path):
    for name in ("counter", "locomotion"):  # "locomotion" is also a name in TFDS's catalog.
        rb.convert(datasets.make_counter_source(), tmp_path / "built" / name)
    shutil.move(tmp_path / "built", tmp_path / "moved")
    output = run_python(STOCK_LOAD_SCRIPT, tmp_path / "moved", cwd=tmp_path, env=os.environ)
    expected_rewards = [
        [1000 * episode_index + step_index + 200 + 2**-40 for step_index in range(action_count)] + [0]
        for episode_index, action_count in enumerate([3, 1, 5])
    ]
    assert pickle.loads(bytes.fromhex(output)) == [expected_rewards, expected_rewards, expected_rewards, 3]


UNUSUAL_FIELDS = {
    "observation/empty": Field("float32", (0,)),
    "observation/contacts": Field("float32", (None, 3)),
    "observation/grid": Field("int16", (None, None)),
    "observation/stack": Field("uint8", (2, 8, 8, 3), image=True),
    "observation/depth": Field("uint16", (8, 8, 1), image=True),
    "observation/words": Field("text", (None,)),
    "action": Field("float32", (1,)),
}
STOCK_CASES = {name: ROUND_TRIP_CASES[name] for name in ("awkward numbers", "nested", "strings", "partly present")} | {
    "unusual shapes": lambda: make_random_source(
        UNUSUAL_FIELDS, episode={"episode_metadata/path": Field("float64", (None, 2))}
    ),
    "large arrays": lambda: make_random_source(
        FLAT_FIELDS | {f"infos/{dtype}": Field(dtype, (300,)) for dtype in NUMERIC_DTYPES}
    ),
}


def to_tfds_value(value):
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.fromiter(map(to_tfds_value, value), object)
    return value


@pytest.mark.slow
@pytest.mark.parametrize("case", STOCK_CASES)
def test_stock_tfds_reads_identical_bits(tmp_path, case):
    source = STOCK_CASES[case]()
    actual_episodes = read_with_tfds(rb.convert(source, tmp_path / "data"))
    for episode, expected_episode in zip(actual_episodes, datasets.read_all_episodes(source).split(), strict=True):
        steps, episode_values = flatten_tree(episode.pop("steps")), flatten_tree(episode)
        assert (steps.keys(), episode_values.keys()) == (expected_episode.steps.keys(), expected_episode.episode.keys())
        for path, column in expected_episode.steps.items():
            for row, expected_row in zip(steps[path], to_tfds_value(column), strict=True):
                assert_same_bits(row, expected_row, path)
        for path, column in expected_episode.episode.items():
            assert_same_bits(episode_values[path], to_tfds_value(column[0]), path)


def test_stock_tfds_preserves_float32_signaling_nans(tmp_path):
    source = make_random_source(endings=[(RECORDED, False, True)], action_counts=[1])
    source.batch.steps["observation"].view(np.uint32)[0] = [0x7F800001, 0xFFC00002, 0x80000000]
    (episode,) = read_with_tfds(rb.convert(source, tmp_path / "data"))
    assert_same_bits(episode["steps"]["observation"], source.batch.steps["observation"])


@pytest.fixture(scope="module")
def source_and_builder(tmp_path_factory):
    import tensorflow_datasets as tfds

    fields = FLAT_FIELDS | {"infos/qpos": Field("float64", (2,))}
    source = make_random_source(fields, [(RECORDED, True, False), (RECORDED, False, True)] * 20, action_counts=[4] * 40)
    return source, tfds.builder_from_directory(rb.convert(source, tmp_path_factory.mktemp("out") / "data").path)


def read_episode_indices(dataset):
    return [int(index) for index in dataset.map(lambda episode: episode["episode_index"]).as_numpy_iterator()]


@pytest.mark.parametrize("split", ["train[:90%]", "train[5:7]+train[-3:]", "train[33%:67%]", "train[-11%:]", "all"])
def test_select_split_matches_tfds_slices(source_and_builder, split):
    source, builder = source_and_builder
    assert sorted(read_episode_indices(builder.as_dataset(split=split))) == select_split(source.info, split).tolist()


@pytest.mark.slow
def test_stock_tfds_parallel_readers_cover_each_episode_once(source_and_builder):
    import tensorflow as tf
    import tensorflow_datasets as tfds

    _, builder = source_and_builder
    even_split_readers = [builder.as_dataset(split=split) for split in tfds.even_splits("train", 3)]
    read_configs = [
        tfds.ReadConfig(input_context=tf.distribute.InputContext(4, reader_index)) for reader_index in range(4)
    ]
    shard_readers = [builder.as_dataset(split="train", read_config=config) for config in read_configs]
    for readers in (even_split_readers, shard_readers):
        assert sorted(index for reader in readers for index in read_episode_indices(reader)) == list(range(40))


def test_stock_tfds_shuffles_files_and_interleaves_steps(source_and_builder):
    import tensorflow_datasets as tfds

    source, builder = source_and_builder
    dataset = builder.as_dataset(split="train", shuffle_files=True, read_config=tfds.ReadConfig(shuffle_seed=1))
    assert read_episode_indices(dataset) != sorted(read_episode_indices(dataset)) == list(range(40))
    steps = dataset.interleave(lambda episode: episode["steps"], cycle_length=4).batch(1000).get_single_element()
    assert sorted(steps["infos"]["qpos"].numpy()[:, 0]) == sorted(source.batch.steps["infos/qpos"][:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("with_decoders", [False, True])
def test_rlds_library_transformations_accept_output(source_and_builder, with_decoders):
    rlds = pytest.importorskip("rlds")
    transformations = rlds.transformations
    source, builder = source_and_builder
    dataset = builder.as_dataset(split="train", decoders=rb.decoders() if with_decoders else None)
    episode = next(iter(dataset))
    steps, rewards = episode["steps"], source.batch.steps["reward"]

    def read_rewards(step_dataset):
        return [step["reward"].tolist() for step in step_dataset.as_numpy_iterator()]

    def scale_reward(step):
        return step | {"reward": 2 * step["reward"]}

    episode_rewards = rewards[:5].tolist()
    assert rlds.rlds_types.is_valid_rlds_dataset(dataset)
    assert transformations.episode_length(steps) == 5
    assert transformations.final_step(steps)["is_terminal"]
    assert read_rewards(transformations.batch(steps, 2, shift=1, drop_remainder=True))[1] == episode_rewards[1:3]
    assert read_rewards(transformations.shift_keys(steps, ["reward"], -1)) == episode_rewards[:-1]
    assert read_rewards(transformations.map_steps(steps, scale_reward)) == [2 * reward for reward in episode_rewards]
    assert (
        read_rewards(next(iter(transformations.map_nested_steps(dataset, scale_reward)))["steps"])[0]
        == 2 * episode_rewards[0]
    )
    assert (
        read_rewards(
            next(iter(transformations.apply_nested_steps(dataset, lambda episode_steps: episode_steps.take(2))))[
                "steps"
            ]
        )
        == episode_rewards[:2]
    )
    assert (
        read_rewards(transformations.truncate_after_condition(steps, lambda step: step["is_first"]))
        == episode_rewards[:1]
    )
    assert read_rewards(transformations.concatenate(steps, transformations.zero_dataset_like(steps))) == [
        *episode_rewards,
        0,
    ]
    assert len(read_rewards(transformations.concat_if_terminal(steps, lambda _: steps.take(1)))) == 6
    assert "alignment" in transformations.add_alignment_to_step(next(iter(steps)), transformations.AlignmentType.SAR)
    assert float(transformations.sum_dataset(steps, lambda step: step["reward"])) == pytest.approx(
        sum(episode_rewards), abs=1e-5
    )
    reward_sum = transformations.sum_nested_steps(dataset, lambda step: step["reward"])
    assert float(reward_sum) == pytest.approx(rewards.sum(), abs=1e-4)
    mean, _ = transformations.mean_and_std(dataset, transformations.sar_fields_mask)
    assert float(mean["reward"]) == pytest.approx(rewards.sum() / 160, abs=1e-5)
