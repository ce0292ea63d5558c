"""Readers that do not use the product. Each returns a dict for each episode, with keys of `describe_episode`.

They also check the totals that a format stores against its own rows.
"""

import io
import json
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.model.comparison import describe_rlds_episode, flatten_fields
from tests.support.stock_tfds import read_with_tfds


def read_arrays(group):
    """Return every array below an HDF5 group, by path."""
    arrays = {}
    group.visititems(lambda path, node: arrays.update({path: node[()]}) if isinstance(node, h5py.Dataset) else None)
    return arrays


def sort_numerically(names):
    return sorted(names, key=lambda name: [int(digits) for digits in re.findall(r"\d+", str(name))])


def decode_image(image_bytes):
    return np.asarray(Image.open(io.BytesIO(image_bytes)))


def describe_columns(columns, observation, action, reward):
    """Return an episode's description from its columns, given the keys of its observation, action and reward.

    An observation after the last action is the final observation.
    """
    length = len(columns[action])
    description = {"action": columns[action], "reward": columns[reward][:length]}
    for key, names in {"state": ["state"], "frame": ["image", "images/image"]}.items():
        for path in {f"{observation}/{name}" for name in names} & columns.keys():
            description[key] = columns[path][:length]
            if len(columns[path]) > length:
                description[f"final_{key}"] = columns[path][length:]
    assert "state" in description, f"expected {observation}/state among {list(columns)}"
    return description | {"instruction": columns["language_instruction"][:length]}


def read_rlds(path):
    episodes = []
    for split in json.loads((path / "dataset_info.json").read_text())["splits"]:
        for fields in read_with_tfds(path, split["name"]) if split.get("shardLengths") else ():
            steps = flatten_fields(fields.pop("steps"))
            episodes.append(describe_rlds_episode(steps, flatten_fields(fields)) | {"split": split["name"]})
    return episodes


def read_rlds_hdf5(path):
    with h5py.File(path) as file:
        arrays = read_arrays(file)
    offsets, episodes = arrays.pop("episode_offsets"), []
    splits = {index: key[7:] for key in arrays if key.startswith("splits/") for index in arrays[key]}
    for index in range(len(offsets) - 1):
        steps = {key: column[offsets[index] : offsets[index + 1]] for key, column in arrays.items()}
        fields = {key[9:]: column[index] for key, column in arrays.items() if key.startswith("episodes/")}
        episodes.append(describe_rlds_episode(steps, fields) | {"split": splits.get(index, "train")})
    return episodes


def read_table(path):
    """Read the table at `path`, whose first three columns are the label columns.

    They are found by index, because they are renamed if the dataset has fields with the same names.
    """
    rows, episodes = pq.read_table(path).to_pylist(), []
    episode_key, step_key, split_key = list(rows[0])[:3]
    for episode_number in range(rows[-1][episode_key] + 1):
        episode_rows = [row for row in rows if row[episode_key] == episode_number]
        assert [row[step_key] for row in episode_rows] == list(range(len(episode_rows)))
        steps = {key: [row[key] for row in episode_rows] for key in rows[0]}
        steps |= {key: list(map(decode_image, column)) for key, column in steps.items() if isinstance(column[0], bytes)}
        episodes.append(describe_rlds_episode(steps, episode_rows[0]) | {"split": episode_rows[0][split_key]})
    return episodes


def read_d4rl(path):
    with h5py.File(path) as file:
        arrays = read_arrays(file)
    stops, episodes = np.flatnonzero(arrays["terminals"] | arrays["timeouts"]) + 1, []
    for start, stop in zip([0, *stops], stops, strict=False):
        columns = {key: column[start:stop] for key, column in arrays.items() if np.ndim(column)}
        episode = describe_columns(columns, "observations", "actions", "rewards")
        if "next_observations/state" in columns and not columns["terminals"][-1]:
            episode["final_state"] = columns["next_observations/state"][-1:]
        episodes.append(episode | {"terminated": columns["terminals"][-1], "truncated": columns["timeouts"][-1]})
    return episodes


def read_d3rlpy(path):
    with h5py.File(path) as file:
        arrays = read_arrays(file)
    episodes = []
    for index in range(arrays["num_episodes"]):
        episode = {"action": arrays[f"actions_{index}"], "reward": arrays[f"rewards_{index}"]}
        for key in sort_numerically(key for key in arrays if re.fullmatch(rf"observations_{index}(_\d+)?", key)):
            episode.setdefault("frame" if arrays[key].ndim == 4 else "state", arrays[key])
        episodes.append(episode | {"terminated": arrays[f"terminated_{index}"]})
    return episodes


def read_robomimic(path):
    with h5py.File(path) as file:
        splits = {name.decode(): split for split, names in file.get("mask", {}).items() for name in names[()]}
        episodes = []
        for name in sort_numerically(file["data"]):
            columns = read_arrays(file["data"][name])
            episode = describe_columns(columns, "obs", "actions", "rewards")
            episode |= {"length": file["data"][name].attrs["num_samples"], "split": splits.get(name, "train")}
            episodes.append(episode | {"terminated": bool(columns["dones"][-1])})
        assert splits.keys() <= file["data"].keys(), f"the masks name {list(splits)}"
        assert file["data"].attrs["total"] == sum(episode["length"] for episode in episodes)
    return episodes


def read_hdf5(path):
    episodes = []
    for file_path in sort_numerically(file.relative_to(path) for file in path.rglob("*.hdf5")):
        with h5py.File(path / file_path) as file:
            columns = read_arrays(file)
        episode = describe_columns(columns, "observations", "action", "reward")
        episodes.append(episode | {"split": file_path.parent.name or "train"})
    return episodes


def read_minari(path):
    metadata, episodes = json.loads((path / "data/metadata.json").read_text()), []
    for columns, attributes in (read_minari_hdf5 if metadata["data_format"] == "hdf5" else read_minari_arrow)(path):
        episode = describe_columns(columns, "observations", "actions", "rewards")
        episode |= {"terminated": columns["terminations"][-1], "truncated": columns["truncations"][-1]}
        episode |= {"length": attributes["total_steps"]}
        episodes.append(episode | ({"return": attributes["rewards_sum"]} if "rewards_sum" in attributes else {}))
    assert metadata["total_episodes"] == len(episodes)
    assert metadata["total_steps"] == sum(episode["length"] for episode in episodes)
    return episodes


def read_minari_hdf5(path):
    with h5py.File(path / "data/main_data.hdf5") as file:
        return [(read_arrays(file[name]), dict(file[name].attrs)) for name in sort_numerically(file)]


def read_minari_arrow(path):
    for file in sort_numerically((path / "data").glob("*/part-0.*")):
        table = pq.read_table(file) if file.suffix == ".parquet" else pa.ipc.open_file(file).read_all()
        rows = [flatten_fields(row) for row in table.to_pylist()]
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        for key in ("actions", "rewards", "terminations", "truncations"):
            del columns[key][-1]  # Minari pads the column `key` to the number of observations.
        yield columns, json.loads(file.with_name("metadata.json").read_text())


def read_envlogger(path):
    from envlogger import reader

    episodes = []
    with reader.Reader(str(path)) as log:
        for records in map(list, log.episodes):
            rows = [
                flatten_fields({"observation": record.timestep.observation, **record.custom_data})
                for record in records[:-1]
            ]
            columns = {key: [row[key] for row in rows] for key in rows[0]}
            columns["action"] = [record.action for record in records[1:]]
            columns["reward"] = [record.timestep.reward for record in records[1:]]
            episode = describe_columns(columns, "observation", "action", "reward")
            last_timestep = records[-1].timestep
            episode |= {
                "final_state": [last_timestep.observation["state"]],
                "terminated": last_timestep.last() and last_timestep.discount == 0,
            }
            episodes.append(episode)
    return episodes
