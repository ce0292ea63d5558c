"""A reader of LeRobot 2.1 and 3.0 on PyArrow and PyAV, which checks the metadata against the rows."""

import json

import av
import numpy as np
import pyarrow.parquet as pq

from tests.model.comparison import matches_statistics
from tests.model.readers import decode_image

CAMERA_KEY = "observation.images.image"


def read_lerobot(path):
    """Read every split at `path`.

    The root stores `train`, or else the first split; `splits/*` stores the other splits.
    """
    episodes, tables = [], []
    for root in [path, *path.glob("splits/*")]:
        info = json.loads((root / "meta/info.json").read_text())
        assert len(info["splits"]) == 1, f"LeRobot would train on all of {info['splits']}"
        split = next(iter(info["splits"])) if root == path else root.name
        assert root == path or split != "train", "the training split is not at the root"
        tables.append(read_tasks(root, info))
        episodes += [episode | {"split": split} for episode in read_dataset(root, info, tables[-1])]
    instructions = sorted({text for episode in episodes for text in episode["instruction"]})
    for tasks in tables:
        assert tasks == tables[0], f"the splits have the tasks {tables}"
        assert sorted(tasks.values()) == instructions, f"the tasks are {tasks}, expected {instructions}"
    return episodes


def read_rows(directory):
    return [row for file in sorted(directory.rglob("*.parquet")) for row in pq.read_table(file).to_pylist()]


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_tasks(root, info):
    is_version_3, metadata_directory = info["codebase_version"] == "v3.0", root / "meta"
    rows = (
        pq.read_table(metadata_directory / "tasks.parquet").to_pylist()
        if is_version_3
        else read_json_lines(metadata_directory / "tasks.jsonl")
    )
    return {row["task_index"]: row["task"] for row in rows}


def read_dataset(root, info, tasks):
    is_version_3, metadata_directory = info["codebase_version"] == "v3.0", root / "meta"
    entries = (
        read_rows(metadata_directory / "episodes")
        if is_version_3
        else read_json_lines(metadata_directory / "episodes.jsonl")
    )
    rows = read_rows(root / "data")
    assert (info["total_episodes"], info["total_frames"], info["total_tasks"]) == (len(entries), len(rows), len(tasks))
    assert [row["index"] for row in rows] == list(range(len(rows)))
    assert [entry["episode_index"] for entry in entries] == list(range(len(entries)))
    statistics = json.loads((root / "meta/stats.json").read_text())
    assert matches_statistics(statistics["action"], [row["action"] for row in rows]), "stats.json is stale"
    for entry in entries:
        episode_rows = [row for row in rows if row["episode_index"] == entry["episode_index"]]
        columns = {key: [row[key] for row in episode_rows] for key in rows[0]}
        assert columns["frame_index"] == list(range(len(episode_rows))), f"frame_index is {columns['frame_index']}"
        np.testing.assert_allclose(np.diff(columns["timestamp"]), 1 / info["fps"], atol=1e-4, err_msg="timestamp")
        episode = {
            "state": columns["observation.state"],
            "action": columns["action"],
            "reward": columns["next.reward"],
            "instruction": [tasks[index] for index in columns["task_index"]],
            "terminated": columns["next.done"][-1],
            "length": entry["length"],
            "fps": info["fps"],
        }
        assert set(entry["tasks"]) == set(episode["instruction"]), f"the episode's entry has {entry['tasks']}"
        if CAMERA_KEY in columns:
            episode["frame"] = [decode_image(cell["bytes"]) for cell in columns[CAMERA_KEY]]
        elif "observation.image" in columns:  # The D4RL source returns pixels as a plain tensor, not as an image field.
            episode["frame"] = columns["observation.image"]
        elif CAMERA_KEY in info["features"]:
            episode["frame"] = read_video_frames(root, info, entry, columns["timestamp"])
        yield episode


def read_video_frames(root, info, entry, timestamps):
    location = {key: entry.get(f"videos/{CAMERA_KEY}/{key}", 0) for key in ("chunk_index", "file_index")}
    name = info["video_path"].format(video_key=CAMERA_KEY, episode_chunk=0, **location, **entry)
    with av.open(str(root / name)) as container:
        frames = {frame.time: frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)}
    start = entry.get(f"videos/{CAMERA_KEY}/from_timestamp", 0)
    matches = [[pixels for time, pixels in frames.items() if abs(time - start - t) < 1e-4] for t in timestamps]
    assert all(matches), f"{name} has frames at {list(frames)}, expected {timestamps} after {start}"
    return [match[0] for match in matches]
