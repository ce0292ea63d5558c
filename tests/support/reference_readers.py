"""Readers that get the transitions of an export with each format's own libraries, without this package."""

from itertools import pairwise

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.stock_tfds import read_with_tfds


def _read_rlds(path):
    for episode in read_with_tfds(path):
        steps = episode["steps"]
        yield steps["observation"], steps["action"][:-1], steps["reward"][:-1], steps["is_terminal"][-1]


def _read_d4rl(path):
    with h5py.File(path) as file:
        stop_rows = np.flatnonzero(file["terminals"][:] | file["timeouts"][:]) + 1
        for start_row, stop_row in zip([0, *stop_rows], stop_rows, strict=False):
            observations = np.concatenate(
                [file["observations"][start_row:stop_row], file["next_observations"][[stop_row - 1]]]
            )
            yield (
                observations,
                file["actions"][start_row:stop_row],
                file["rewards"][start_row:stop_row],
                file["terminals"][stop_row - 1],
            )


def _read_d3rlpy(path):
    dataset_module = pytest.importorskip("d3rlpy").dataset
    with path.open("rb") as stream, h5py.File(path) as file:
        for index, episode in enumerate(
            dataset_module.ReplayBuffer.load(stream, dataset_module.InfiniteBuffer()).episodes
        ):
            observations, transition_count = episode.observations, episode.transition_count
            if episode.terminated:  # d3rlpy does not store the observation after a termination.
                observations = np.concatenate([observations, file[f"others_{index}/observation"]])
            yield (
                observations,
                episode.actions[:transition_count],
                episode.rewards[:transition_count, 0],
                episode.terminated,
            )


def _read_table(path):
    for _, rows in pytest.importorskip("pandas").read_parquet(path).groupby("episode"):
        observations, actions, rewards = (np.stack(list(rows[name])) for name in ("observation", "action", "reward"))
        yield observations, actions[:-1], rewards[:-1], rows["is_terminal"].iloc[-1]


def _read_envlogger(path):
    with pytest.importorskip("envlogger").Reader(str(path)) as reader:
        for steps in map(list, reader.episodes):
            observations = [step.timestep.observation for step in steps]
            actions, rewards = zip(*((step.action, step.timestep.reward) for step in steps[1:]), strict=True)
            yield observations, actions, rewards, steps[-1].timestep.last() and steps[-1].timestep.discount == 0


def _read_hdf5(path):
    for index in range(len(list(path.glob("*.hdf5")))):
        with h5py.File(path / f"episode_{index}.hdf5") as file:
            yield file["observations/qpos"][:], file["action"][:], file["reward"][:], file["terminated"][-1]


def _read_lerobot(path):
    columns_by_key, final_steps = (
        pq.read_table(path / name).to_pydict() for name in ("data", "meta/rlds_builders/final_steps")
    )
    columns_by_key = {key: np.array(column) for key, column in columns_by_key.items()}
    for index, final_state in enumerate(final_steps["observation.state"]):
        episode_columns = {
            key: column[columns_by_key["episode_index"] == index] for key, column in columns_by_key.items()
        }
        observations = np.float32([*episode_columns["observation.state"], final_state])
        yield (
            observations,
            np.float32(episode_columns["action"]),
            episode_columns["next.reward"],
            episode_columns["next.done"][-1],
        )


def _read_minari(path):
    import minari

    for episode in minari.MinariDataset(path / "data").iterate_episodes():
        yield episode.observations, episode.actions, episode.rewards, episode.terminations[-1]


def _read_rlds_hdf5(path):
    with h5py.File(path) as file:
        offsets = file["episode_offsets"][:]
        for start_row, stop_row in pairwise(offsets):
            actions, rewards = (file[key][start_row : stop_row - 1] for key in ("action", "reward"))
            yield file["observation"][start_row:stop_row], actions, rewards, file["is_terminal"][stop_row - 1]


def _read_robomimic(path):
    with h5py.File(path) as file:
        for demo in (file[f"data/demo_{index}"] for index in range(len(file["data"]))):
            observations = np.concatenate([demo["obs/flat"], demo["next_obs/flat"][-1:]])
            yield observations, demo["actions"][:], demo["rewards"][:], demo["dones"][-1]


# By format, a reader that yields each episode's T + 1 observations, T actions, T rewards and terminated flag.
REFERENCE_READERS = {
    "rlds": _read_rlds,
    "d3rlpy": _read_d3rlpy,
    "d4rl": _read_d4rl,
    "envlogger": _read_envlogger,
    "hdf5": _read_hdf5,
    "lerobot": _read_lerobot,
    "minari": _read_minari,
    "minari-arrow": _read_minari,
    "minari-parquet": _read_minari,
    "rlds-hdf5": _read_rlds_hdf5,
    "robomimic": _read_robomimic,
    "table": _read_table,
}
