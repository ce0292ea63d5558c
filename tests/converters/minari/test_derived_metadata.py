"""Tests of the spaces, totals and reward statistics that the Minari library reads after each operation."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces
from minari.serialization import serialize_space

import rlds_builders as rb
from tests.support.real_minari import (
    FORMAT_BY_CONTAINER,
    create_minari_dataset,
    load_minari_dataset,
    make_episode_buffer,
)

ACTION_SPACE = spaces.Box(0, 200, (1,), np.float32)
UNBOUNDED_SPACE = spaces.Box(-np.inf, np.inf, (1,), np.float32)


def create_dataset(directory, buffers=None, container="hdf5"):
    buffers = buffers or [make_episode_buffer(action_count, 10.0 * action_count) for action_count in (4, 5, 6, 7)]
    path = create_minari_dataset(directory, buffers, container, action_space=ACTION_SPACE)
    episode_metadata = [
        {"rewards_sum": episode_buffer.rewards.sum(), "rewards_max": episode_buffer.rewards.max()}
        for episode_buffer in buffers
    ]
    load_minari_dataset(path).storage.update_episode_metadata(episode_metadata)
    return path


@pytest.fixture(scope="module")
def minari_path(tmp_path_factory):
    return create_dataset(tmp_path_factory.mktemp("minari"))


def map_field(dataset, name, function, **options):
    return dataset.map(lambda episode: episode.steps | {name: function(episode.steps[name])}, **options)


def assert_metadata_matches_episodes(path):
    dataset = load_minari_dataset(path)
    episodes, metadata = list(dataset), dataset.storage.metadata
    assert (metadata["total_episodes"], metadata["total_steps"]) == (len(episodes), sum(map(len, episodes)))
    for episode, entry in zip(episodes, dataset.storage.get_episode_metadata(range(len(episodes))), strict=True):
        assert (entry["id"], entry["total_steps"]) == (episode.id, len(episode.rewards))
        assert (entry["rewards_sum"], entry["rewards_max"]) == (episode.rewards.sum(), episode.rewards.max())
        assert all(action in dataset.action_space for action in episode.actions)
    return dataset


OPERATIONS = {
    "slice": lambda path: rb.open(path)[1:],
    "map_rewards": lambda path: map_field(rb.open(path), "reward", lambda reward: reward * 2),
    "map_without_final_observation": lambda path: rb.open(path).map(lambda episode: episode[:3]),
    "every": lambda path: rb.open(path).every(2, delta_dims=[]),
    "split_episodes": lambda path: rb.open(path, split_episodes=3),
    "merge": lambda path: rb.merge(rb.open(path, split_episodes=3), rb.open(path).scale_rewards(2)),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_minari_sink_regenerates_totals_and_reward_statistics(minari_path, tmp_path, operation):
    dataset = OPERATIONS[operation](minari_path)
    conversion = rb.convert(dataset, tmp_path / "data-v0", "minari", workers=1)
    assert assert_metadata_matches_episodes(conversion).action_space == ACTION_SPACE
    assert rb.verify(dataset, conversion)


@pytest.mark.parametrize("container", FORMAT_BY_CONTAINER)
def test_minari_append_regenerates_totals_and_reward_statistics(tmp_path, container):
    path = create_dataset(tmp_path / "original", container=container)
    target = rb.convert(path, tmp_path / "data-v0", FORMAT_BY_CONTAINER[container], workers=1).path
    rb.append(rb.open(path, split_episodes=3)[:2], target, workers=1)
    assert [len(episode) for episode in assert_metadata_matches_episodes(target)] == [4, 5, 6, 7, 3, 1]


def test_minari_export_restores_statistics_that_include_dropped_action(minari_path, tmp_path):
    dataset = OPERATIONS["map_without_final_observation"](minari_path)
    conversion = rb.convert(dataset, tmp_path / "data-v0", "minari", workers=1)
    assert rb.open(conversion)[0]["episode_metadata"]["rewards_sum"] == 240 + 241 + 242
    assert rb.open(conversion, restore=False)[0]["episode_metadata"]["rewards_sum"] == 240 + 241


@pytest.mark.parametrize(
    ("transform", "is_kept"),
    [
        (lambda dataset: map_field(dataset, "action", lambda action: action / 2), True),
        (lambda dataset: map_field(dataset, "action", lambda action: action * 2), False),
        (lambda dataset: map_field(dataset, "action", lambda action: action.astype(np.float64)), False),
        (lambda dataset: map_field(dataset, "action", lambda action: action[:, 0]), False),
        (lambda dataset: map_field(dataset, "action", lambda action: {"arm": action}), False),
        (lambda dataset: rb.configured(dataset, {"steps": {"action": {"dtype": "float64"}}}), False),
        (lambda dataset: dataset.to_deltas(0), False),
        (lambda dataset: dataset.scale_rewards(2), True),
    ],
)
def test_remove_stale_spaces_removes_only_invalid_space(minari_path, transform, is_kept):
    metadata = transform(rb.open(minari_path)).metadata
    assert ("observation_space" in metadata, "action_space" in metadata) == (True, is_kept)


def test_remove_stale_spaces_detects_bounds_exceeded_in_late_episode(minari_path, tmp_path):
    dataset = map_field(rb.open(minari_path), "action", lambda action: action + 30)
    conversion = rb.convert(dataset, tmp_path / "data-v0", "minari", workers=1)
    assert assert_metadata_matches_episodes(conversion).action_space == UNBOUNDED_SPACE
    plain_path = create_minari_dataset(
        tmp_path / "plain", [make_episode_buffer(start=start) for start in (0, 0, 0, 90)], action_space=ACTION_SPACE
    )
    conversion = rb.convert(
        map_field(rb.open(plain_path), "action", lambda action: action + 30), tmp_path / "rlds", workers=1
    )
    assert "action_space" not in rb.open(conversion).metadata


def test_remove_stale_spaces_keeps_user_supplied_space(minari_path):
    metadata = {"action_space": serialize_space(spaces.Box(0, 400, (1,), np.float32))}
    assert map_field(rb.open(minari_path), "action", lambda action: action * 2, metadata=metadata).metadata == metadata


def test_remove_stale_spaces_accepts_data_that_minari_stored_in_another_dtype(tmp_path):
    dataset = rb.open(create_dataset(tmp_path, [make_episode_buffer(actions=np.ones((3, 1), np.float64))]))
    assert "action_space" in dataset.scale_rewards(2).metadata
    assert "action_space" in dataset.map(lambda episode: episode).metadata
    assert "action_space" not in dataset.to_deltas(0).metadata


@pytest.mark.parametrize("restore", [True, False])
def test_minari_skip_bad_preserves_episode_numbers(minari_path, tmp_path, restore):
    path = rb.convert(minari_path, tmp_path / "data-v0", "minari-arrow", workers=1).path
    (path / "data/0/part-0.arrow").write_bytes(b"ARROW1")
    shutil.rmtree(path / "data/2")
    options = {"config": {"exclude": [3]}, "skip_bad": True, "restore": restore, "workers": 1}
    conversion = rb.convert(path, tmp_path / "rest-v0", "minari", **options)
    assert [len(episode) for episode in assert_metadata_matches_episodes(conversion)] == [5]
