"""Arrays from Gymnasium's vector environments, compared with the same seeds run in one environment at a time."""

from functools import cache, partial

import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import rlds_builders as rb
from rlds_builders.errors import AmbiguousMappingError
from tests.support.cli_runner import run_cli
from tests.support.interpretations import open_each_interpretation

pytest.importorskip("gymnasium", minversion="1.1")  # Version 1.1 added the autoreset modes.

STEP_COUNT, ENVIRONMENT_COUNT = 70, 3
KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
D4RL_KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
TIME_LIMITS = {"CartPole-v1": 18, "Pendulum-v1": 15, "MountainCar-v0": 12, "FrozenLake-v1": 8}
MODES = ("next_step", "same_step")


@cache
def collect_vector_rollout(environment_name, mode, step_count=STEP_COUNT):
    environments = gymnasium.make_vec(
        environment_name,
        ENVIRONMENT_COUNT,
        vectorization_mode="sync",
        vector_kwargs={"autoreset_mode": gymnasium.vector.AutoresetMode[mode.upper()]},
        max_episode_steps=TIME_LIMITS[environment_name],
    )
    environments.action_space.seed(0)
    observation, rows = environments.reset(seed=0)[0], []
    for _ in range(step_count):
        action = environments.action_space.sample()
        next_observation, reward, terminated, truncated, _ = environments.step(action)
        rows.append((observation, action, reward, next_observation, terminated, truncated))
        observation = next_observation
    return {key: np.array(column) for key, column in zip(KEYS, zip(*rows, strict=True), strict=True)}


@cache
def replay_episodes(environment_name, mode):
    """Return each episode as a list of steps, from single environments that are reset explicitly."""
    episodes = []
    for index in range(ENVIRONMENT_COUNT):
        environment = gymnasium.make(environment_name, max_episode_steps=TIME_LIMITS[environment_name])
        observation, steps = environment.reset(seed=index)[0], []
        actions = iter(collect_vector_rollout(environment_name, mode)["action"][:, index])
        for action in actions:
            next_observation, reward, terminated, truncated, _ = environment.step(action)
            steps.append((observation, action, reward, next_observation, terminated, truncated))
            observation = next_observation
            if terminated or truncated:
                episodes.append(steps)
                observation, steps = environment.reset()[0], []
                if mode == "next_step":
                    next(actions, None)
        episodes += [steps] if steps else []
    return episodes


def assert_matches_replay(dataset, environment_name, mode, has_next):
    expected_episodes, final_count = replay_episodes(environment_name, mode), 0
    assert len(dataset) == len(expected_episodes)
    for episode, steps in zip(dataset, expected_episodes, strict=True):
        observations, actions, rewards, next_observations, terminated, truncated = map(
            np.array, zip(*steps, strict=True)
        )
        has_final = episode["ending/final_observation"] == "recorded"
        final_count += has_final
        expected_observations = np.concatenate([observations, next_observations[-1:]]) if has_final else observations
        np.testing.assert_array_equal(episode.steps["observation"], expected_observations)
        np.testing.assert_array_equal(episode.steps["action"][: len(steps)], actions)
        np.testing.assert_array_equal(episode.steps["reward"][: len(steps)], rewards)
        assert (episode["ending/terminated"], episode["ending/truncated"]) == (terminated[-1], truncated[-1])
    if mode == "next_step":
        assert final_count >= len(dataset) - (0 if has_next else ENVIRONMENT_COUNT)


def select_arrays(environment_name, mode, has_next=True):
    return {
        key: rows
        for key, rows in collect_vector_rollout(environment_name, mode).items()
        if has_next or key != "next_obs"
    }


def flatten_by_time(arrays):
    return {key: rows.reshape(-1, *rows.shape[2:]) for key, rows in arrays.items()}


def transpose_arrays(arrays):
    return {key: rows.swapaxes(0, 1) for key, rows in arrays.items()}


def write_arrays(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".parquet":
        columns = {key: list(rows) if rows.ndim > 1 else rows for key, rows in arrays.items()}
        pq.write_table(pa.table(columns), path)
    elif path.suffix == ".zarr":
        group = zarr.open_group(path, mode="w")
        for key, rows in arrays.items():
            group.create_array(key, data=rows)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("environment_name", TIME_LIMITS)
def test_from_arrays_infers_autoreset_of_vector_environment(environment_name, mode, has_next):
    arrays = select_arrays(environment_name, mode, has_next)
    for options in ({}, {"autoreset": mode}):
        assert_matches_replay(
            rb.from_arrays(arrays, episodes="environments", **options), environment_name, mode, has_next
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("suffix", [".h5", ".npz", ".zarr"])
def test_open_reads_vector_environment_from_each_container(suffix, mode, tmp_path):
    path = write_arrays(tmp_path / f"rollout{suffix}", select_arrays("CartPole-v1", mode))
    assert_matches_replay(rb.open(path, episodes="environments"), "CartPole-v1", mode, True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_interleaved", [True, False])
@pytest.mark.parametrize("file_name", ["rows.h5", "rows.parquet", "d4rl.hdf5", "d4rl.npz"])
def test_open_infers_autoreset_in_flattened_rows(file_name, is_interleaved, mode, tmp_path):
    arrays = select_arrays("Pendulum-v1", mode)
    arrays = flatten_by_time(arrays if is_interleaved else transpose_arrays(arrays))
    if file_name.startswith("d4rl"):
        arrays = dict(zip(D4RL_KEYS, arrays.values(), strict=True))
    assert_matches_replay(rb.open(write_arrays(tmp_path / file_name, arrays)), "Pendulum-v1", mode, True)


@pytest.mark.parametrize("mode", MODES)
def test_open_separates_table_rows_by_environment_id(mode, tmp_path):
    arrays = flatten_by_time(select_arrays("CartPole-v1", mode, has_next=False))
    environment_ids = np.tile(np.arange(ENVIRONMENT_COUNT), STEP_COUNT)
    path = write_arrays(tmp_path / "steps.parquet", arrays | {"env_id": environment_ids})
    assert_matches_replay(rb.open(path), "CartPole-v1", mode, False)
    datasets_by_option = open_each_interpretation(
        partial(rb.from_arrays, arrays | {"worker": environment_ids}, episode_id="worker")
    )
    assert_matches_replay(datasets_by_option[f"autoreset={mode}"], "CartPole-v1", mode, False)
    assert len(datasets_by_option["autoreset=none"]) == ENVIRONMENT_COUNT


@pytest.mark.parametrize("mode", MODES)
def test_open_splits_streams_on_first_axis_in_groups_and_in_files(mode, tmp_path):
    arrays = transpose_arrays(select_arrays("CartPole-v1", mode))
    assert_matches_replay(rb.from_arrays(arrays, episodes="first_axis"), "CartPole-v1", mode, True)
    streams = [{key: rows[index] for key, rows in arrays.items()} for index in range(ENVIRONMENT_COUNT)]
    assert_matches_replay(rb.from_episodes(streams, autoreset=mode), "CartPole-v1", mode, True)
    groups = {f"env_{index}/{key}": rows for index, stream in enumerate(streams) for key, rows in stream.items()}
    path = write_arrays(tmp_path / "groups.h5", groups)
    with pytest.raises(AmbiguousMappingError, match=f"autoreset='{mode}'"):
        rb.open(path)
    assert_matches_replay(rb.open(path, autoreset=mode), "CartPole-v1", mode, True)
    (tmp_path / "files").mkdir()
    for index, stream in enumerate(streams):
        write_arrays(tmp_path / f"files/{index}.npz", stream)
    assert_matches_replay(rb.open(tmp_path / "files", autoreset=mode), "CartPole-v1", mode, True)


def test_open_applies_inferred_autoreset_to_ambiguous_file(tmp_path):
    arrays = {key: rows[:, 0] for key, rows in select_arrays("Pendulum-v1", "same_step").items()}
    write_arrays(tmp_path / "0.npz", arrays)
    write_arrays(tmp_path / "1.npz", {key: rows[: TIME_LIMITS["Pendulum-v1"]] for key, rows in arrays.items()})
    assert rb.open(tmp_path, episodes="rows")[-1]["ending/final_observation"] == "absent"


@pytest.mark.parametrize("mode", MODES)
def test_from_arrays_reads_observations_with_one_extra_step(mode):
    arrays = select_arrays("CartPole-v1", mode)
    arrays["obs"] = np.concatenate([arrays["obs"], arrays.pop("next_obs")[-1:]])
    assert_matches_replay(rb.from_arrays(arrays, episodes="environments"), "CartPole-v1", mode, True)


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_convert_omits_transitions_across_resets(mode, has_next, tmp_path):
    path = write_arrays(tmp_path / "rollout.npz", select_arrays("CartPole-v1", mode, has_next))
    cli_result = run_cli("convert", path, tmp_path / "out", "-o", "episodes=environments", "-o", f"autoreset={mode}")
    assert cli_result.exit_code == 0, cli_result.output
    assert rb.verify(path, tmp_path / "out")
    expected_steps = {step[0].tobytes(): step for steps in replay_episodes("CartPole-v1", mode) for step in steps}
    actual_transitions = rb.open(tmp_path / "out").transitions().to_arrays()
    assert actual_transitions["terminal"].sum() == sum(step[4] for step in expected_steps.values())
    for observation, next_observation, terminal in zip(
        actual_transitions["observation"],
        actual_transitions["next_observation"],
        actual_transitions["terminal"],
        strict=True,
    ):
        step = expected_steps[observation.tobytes()]
        assert terminal == step[4] and (terminal or np.array_equal(next_observation, step[3]))


def test_from_arrays_removes_reset_row_at_start_of_rollout():
    arrays = select_arrays("Pendulum-v1", "next_step")
    later_rows = {key: rows[TIME_LIMITS["Pendulum-v1"] :] for key, rows in arrays.items()}
    dataset = rb.from_arrays(later_rows, episodes="environments")
    np.testing.assert_array_equal(
        dataset[0].steps["observation"][0], replay_episodes("Pendulum-v1", "next_step")[1][0][0]
    )


def test_from_arrays_keeps_final_observations_that_the_collector_stored():
    steps = [step for episode in replay_episodes("Pendulum-v1", "same_step") for step in episode]
    arrays = {key: np.array(column) for key, column in zip(KEYS, zip(*steps, strict=True), strict=True)}
    arrays = transpose_arrays(
        {key: rows.reshape(ENVIRONMENT_COUNT, -1, *rows.shape[1:]) for key, rows in arrays.items()}
    )
    for options in ({}, {"autoreset": "same_step"}):
        dataset = rb.from_arrays(arrays, episodes="environments", **options)
        assert_matches_replay(dataset, "Pendulum-v1", "same_step", True)
        assert {episode["ending/final_observation"] for episode in dataset} == {"recorded"}


def test_from_arrays_rejects_ambiguous_autoreset_mode():
    observations = np.random.default_rng(0).random((8, 2, 3))
    truncated = np.repeat(np.arange(8)[:, None] == 3, 2, axis=1)
    arrays = {"obs": observations, "action": np.ones((8, 2)), "reward": np.zeros((8, 2)), "truncated": truncated}
    datasets_by_option = open_each_interpretation(partial(rb.from_arrays, arrays, episodes="environments"))
    lengths = {
        option: [len(episode.steps["action"]) for episode in dataset] for option, dataset in datasets_by_option.items()
    }
    assert lengths == {"autoreset=next_step": [5, 3] * 2, "autoreset=same_step": [4] * 4, "autoreset=none": [4] * 4}


def test_from_arrays_rejects_interleaved_episodes_that_start_with_reset_rows():
    arrays = select_arrays("CartPole-v1", "next_step", has_next=False)
    is_done = arrays["terminated"] | arrays["truncated"]
    episode_ids = (is_done.cumsum(axis=0) - is_done) * ENVIRONMENT_COUNT + np.arange(ENVIRONMENT_COUNT)
    datasets_by_option = open_each_interpretation(
        partial(rb.from_arrays, flatten_by_time(arrays | {"episode_id": episode_ids}))
    )
    actual_rewards = [episode.steps["reward"].tolist() for episode in datasets_by_option["autoreset=next_step"]]
    assert sorted(actual_rewards) == sorted(
        [step[2] for step in steps] for steps in replay_episodes("CartPole-v1", "next_step")
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("environment_name", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0"])
def test_open_rejects_interleaved_rows_without_ids_or_next_observations(environment_name, mode, tmp_path):
    arrays = dict(zip(D4RL_KEYS, flatten_by_time(select_arrays(environment_name, mode)).values(), strict=True))
    del arrays["next_observations"]
    path = write_arrays(tmp_path / "data.npz", arrays)
    for open_dataset in (partial(rb.open, path), partial(rb.from_arrays, arrays)):
        with pytest.raises(AmbiguousMappingError, match="  environment_count=3 "):
            open_dataset()
        assert_matches_replay(open_dataset(environment_count=3), environment_name, mode, False)
    assert rb.open(path, environment_count=1).inspect().lengths.sum() >= STEP_COUNT * ENVIRONMENT_COUNT


def test_from_arrays_distinguishes_periodic_gait_from_interleaved_environments():
    generator, step_indices = np.random.default_rng(0), np.arange(600) % 200
    phases = 2 * np.pi * step_indices[:, None] / 6 + generator.random(8) * 6
    observations = np.sin(phases) * np.minimum(step_indices[:, None] / 20, 1) + generator.normal(0, 0.02, (600, 8))
    arrays = {"obs": observations, "action": observations, "reward": np.ones(600), "truncated": step_indices == 199}
    assert rb.from_arrays(arrays).inspect().lengths.tolist() == [200] * 3


def test_from_arrays_rejects_flags_that_mark_first_rows():
    arrays = select_arrays("CartPole-v1", "same_step", has_next=False)
    dones = np.roll(arrays.pop("terminated") | arrays.pop("truncated"), 1, axis=0)
    dones[0] = False
    with pytest.raises(AmbiguousMappingError, match="episode_starts='dones'"):
        rb.from_arrays(arrays | {"dones": dones}, episodes="environments")
    expected_lengths = [len(steps) for steps in replay_episodes("CartPole-v1", "same_step")]
    for key, options in (("dones", {"episode_starts": "dones"}), ("episode_starts", {})):
        dataset = rb.from_arrays(arrays | {key: dones}, episodes="environments", **options)
        assert [len(episode.steps["action"]) for episode in dataset] == expected_lengths


def test_open_d4rl_takes_autoreset_from_config(tmp_path):
    arrays = {
        key: rows[:, 0] for key, rows in zip(D4RL_KEYS, select_arrays("CartPole-v1", "next_step").values(), strict=True)
    }
    path = write_arrays(tmp_path / "data.hdf5", arrays)
    for mode, has_reset_rows in (("next_step", False), ("none", True)):
        dataset = rb.configured(path, {"format": "d4rl", "options": {"autoreset": mode}})
        assert (dataset.transitions().to_arrays()["reward"] == 0).any() == has_reset_rows
    (tmp_path / "config.yaml").write_text(run_cli("init", path, "-").stdout)
    assert rb.configured(path, tmp_path / "config.yaml").transitions().to_arrays()["reward"].all()
    with pytest.raises(rb.UsageError, match="autoreset must be one of next_step, same_step, none"):
        rb.open(path, autoreset="later")
