"""The datasets that sequences start from. Each is generated as a model and written without the product."""

import io
import json
import random
from dataclasses import dataclass, replace

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.model import model

FPS = 36
INSTRUCTIONS = ("pick", "place", "push", "öffnen")
FRAME_SIDES = {"images": 32, "video": 64}
# All pixels of a frame have the same value, a multiple of `PIXEL_STEP`, so that the value survives lossy video.
PIXEL_STEP = 8
ENDINGS = {"terminated": (True, False), "truncated": (False, True), "neither": (False, False)}


@dataclass(frozen=True)
class OriginSpec:
    format: str
    camera: str | None
    has_final_observations: bool  # Applies only if the format stores final observations optionally.
    has_validation_split: bool  # Applies only if the format stores splits.


def create_dataset(origin, seed, path):
    """Write the dataset of `origin` at `path`. Return its model, and the episode files if there is one per episode."""
    rng = random.Random(seed)
    episodes = [generate_episode(rng, seed * 10 + index, origin, path) for index in range(rng.randint(3, 4))]
    episodes, episode_files = WRITERS[origin.format](path, episodes, origin, rng)
    dataset = model.DatasetModel(episodes, FPS, origin.format in ("lerobot", "robomimic"), origin.camera)
    return model.reset_ranks(model.renumber_episodes(dataset)), episode_files


def generate_episode(rng, recording, origin, path):
    def generate_observation(index):
        frame = PIXEL_STEP * rng.randint(2, 29) if origin.camera else None
        return {"state": (rng.randint(0, 3), rng.randint(0, 3), recording * 8 + index), "frame": frame}

    steps, action, instruction = [], (1, 2, 6), rng.choice(INSTRUCTIONS)
    for index in range(rng.randint(2, 6)):
        # Repeated actions are idle as positions, and zeros are idle as deltas.
        moving_action = (rng.randint(1, 4), rng.randint(-3, 3), rng.choice((2, 3, 6)))
        action = rng.choice((action, (0, 0, action[2]), moving_action, moving_action))
        instruction = rng.choice(INSTRUCTIONS) if rng.random() < 0.1 else instruction
        values = {"action": action, "reward": rng.randint(1, 64) / 16, "instruction": instruction, "tags": frozenset()}
        steps.append(generate_observation(index) | values)
    return model.EpisodeModel(steps, generate_observation(len(steps)), False, False, recording, (path, recording))


def assign_endings(episodes, rng, endings, has_final_observations):
    for episode in episodes:
        terminated, truncated = ENDINGS[rng.choice(endings)]
        final_observation = episode.final if has_final_observations else "absent"
        yield replace(episode, terminated=terminated, truncated=truncated, final=final_observation)


def assign_splits(episodes, origin, name):
    *training_episodes, last_episode = episodes
    return [*training_episodes, replace(last_episode, split=name if origin.has_validation_split else "train")]


def build_frames(steps, camera):
    side = FRAME_SIDES[camera]
    return np.stack([np.full((side, side, 3), step["frame"], np.uint8) for step in steps])


def build_column(steps, key):
    return np.array([step[key] for step in steps], h5py.string_dtype() if key == "instruction" else np.float32)


def build_flags(episode, value):
    return (np.arange(len(episode.steps)) == len(episode.steps) - 1) & value


def list_observations(episode):
    return episode.steps if isinstance(episode.final, str) else [*episode.steps, episode.steps[-1] | episode.final]


def write_observations(group, name, steps, origin):
    group[f"{name}/state"] = build_column(steps, "state")
    if origin.camera:
        group[f"{name}/image"] = build_frames(steps, origin.camera)


def write_hdf5(path, episodes, origin, rng):
    episodes = assign_splits(assign_endings(episodes, rng, list(ENDINGS), origin.has_final_observations), origin, "val")
    files = [path / episode.split / f"episode_{index}.hdf5" for index, episode in enumerate(episodes)]
    for episode, file_path in zip(episodes, files, strict=True):
        file_path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(file_path, "w") as file:
            write_observations(file, "observations", list_observations(episode), origin)
            file["language_instruction"] = build_column(list_observations(episode), "instruction")
            file["action"], file["reward"] = (build_column(episode.steps, key) for key in ("action", "reward"))
            file["terminated"] = build_flags(episode, episode.terminated)
            file["truncated"] = build_flags(episode, episode.truncated)
    return episodes, files


def write_d4rl(path, episodes, origin, rng):
    episodes = list(assign_endings(episodes, rng, ["terminated", "truncated"], origin.has_final_observations))
    steps = [step for episode in episodes for step in episode.steps]
    with h5py.File(path, "w") as file:
        write_observations(file, "observations", steps, origin)
        if origin.has_final_observations:
            next_observations = [step for episode in episodes for step in list_observations(episode)[1:]]
            write_observations(file, "next_observations", next_observations, origin)
        file["actions"], file["rewards"] = (build_column(steps, key) for key in ("action", "reward"))
        file["language_instruction"] = build_column(steps, "instruction")
        file["terminals"] = np.concatenate([build_flags(episode, episode.terminated) for episode in episodes])
        file["timeouts"] = np.concatenate([build_flags(episode, episode.truncated) for episode in episodes])
    return [
        replace(episode, final="filler") if episode.terminated and episode.final == "absent" else episode
        for episode in episodes
    ], []


def write_robomimic(path, episodes, origin, rng):
    episodes = assign_endings(episodes, rng, ["terminated", "neither"], origin.has_final_observations)
    episodes = assign_splits(episodes, origin, "valid")
    with h5py.File(path, "w") as file:
        for index, episode in enumerate(episodes):
            demo = file.create_group(f"data/demo_{index}")
            demo.attrs["num_samples"] = len(episode.steps)
            write_observations(demo, "obs", episode.steps, origin)
            if origin.has_final_observations:
                write_observations(demo, "next_obs", list_observations(episode)[1:], origin)
            demo["actions"], demo["rewards"] = (build_column(episode.steps, key) for key in ("action", "reward"))
            demo["language_instruction"] = build_column(episode.steps, "instruction")
            demo["dones"] = build_flags(episode, episode.terminated).astype(np.int64)
        file["data"].attrs["total"] = sum(len(episode.steps) for episode in episodes)
        file["data"].attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": FPS}}
        )
        for split in ("train", "valid") if origin.has_validation_split else ():
            file[f"mask/{split}"] = np.array(
                [f"demo_{index}" for index, episode in enumerate(episodes) if episode.split == split], "S"
            )
    return episodes, []


def write_minari(path, episodes, origin, rng):
    episodes = list(assign_endings(episodes, rng, ["terminated", "truncated"], True))
    (path / "data").mkdir(parents=True)
    with h5py.File(path / "data/main_data.hdf5", "w") as file:
        for index, episode in enumerate(episodes):
            group = file.create_group(f"episode_{index}")
            group.attrs.update(id=index, total_steps=len(episode.steps), rewards_sum=episode.total_reward)
            write_observations(group, "observations", list_observations(episode), origin)
            group["actions"], group["rewards"] = (build_column(episode.steps, key) for key in ("action", "reward"))
            group["language_instruction"] = build_column(list_observations(episode), "instruction")
            group["terminations"] = build_flags(episode, episode.terminated)
            group["truncations"] = build_flags(episode, episode.truncated)
    metadata = {
        "total_episodes": len(episodes),
        "total_steps": sum(len(episode.steps) for episode in episodes),
        "data_format": "hdf5",
        "dataset_id": "origin-v0",
        "minari_version": "0.5.3",
    }
    (path / "data/metadata.json").write_text(json.dumps(metadata))
    return episodes, []


def write_lerobot(path, episodes, origin, rng):
    """Write `episodes` to `path` in LeRobot format version 2.1."""
    episodes = list(assign_endings(episodes, rng, ["terminated", "neither"], False))
    steps = [step for episode in episodes for step in episode.steps]
    tasks = list(dict.fromkeys(step["instruction"] for step in steps))
    for name in ("meta", "data/chunk-000"):
        (path / name).mkdir(parents=True)
    camera_key, files, entries, first_index = "observation.images.image", [], [], 0
    for index, episode in enumerate(episodes):
        frame_indices = np.arange(len(episode.steps))
        columns = {
            "observation.state": build_column(episode.steps, "state"),
            "action": build_column(episode.steps, "action"),
            "next.reward": build_column(episode.steps, "reward"),
            "next.done": build_flags(episode, episode.terminated),
            "timestamp": (frame_indices / FPS).astype(np.float32),
            "frame_index": frame_indices,
            "episode_index": np.full_like(frame_indices, index),
            "index": first_index + frame_indices,
            "task_index": np.array([tasks.index(step["instruction"]) for step in episode.steps]),
        }
        table = pa.table({key: list(column) if column.ndim > 1 else column for key, column in columns.items()})
        if origin.camera == "images":
            table = table.append_column(camera_key, [list(map(encode_png, build_frames(episode.steps, "images")))])
        elif origin.camera == "video":
            video_path = path / f"videos/chunk-000/{camera_key}/episode_{index:06d}.mp4"
            write_video(video_path, build_frames(episode.steps, "video"))
        files.append(path / f"data/chunk-000/episode_{index:06d}.parquet")
        pq.write_table(table, files[-1])
        episode_tasks = list(dict.fromkeys(step["instruction"] for step in episode.steps))
        entries.append({"episode_index": index, "tasks": episode_tasks, "length": len(episode.steps)})
        first_index += len(episode.steps)
    features = {
        key: {"dtype": str(column.dtype), "shape": column.shape[1:] or [1], "names": None}
        for key, column in columns.items()
    }
    if origin.camera:
        side, dtype = FRAME_SIDES[origin.camera], "video" if origin.camera == "video" else "image"
        features[camera_key] = {"dtype": dtype, "shape": [side, side, 3], "names": ["height", "width", "channels"]}
    info = {
        "codebase_version": "v2.1",
        "fps": FPS,
        "total_episodes": len(episodes),
        "total_frames": len(steps),
        "total_tasks": len(tasks),
        "chunks_size": 1000,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "features": features,
    }
    actions = build_column(steps, "action")
    statistics = {"action": {name: getattr(actions, name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}}
    for name, lines in {
        "info.json": [info],
        "stats.json": [statistics],
        "episodes.jsonl": entries,
        "tasks.jsonl": [{"task_index": index, "task": task} for index, task in enumerate(tasks)],
    }.items():
        (path / "meta" / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return episodes, files


def encode_png(frame):
    Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": "frame.png"}


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"g": "2", "crf": "10", "threads": "1"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames.shape[1:3], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


WRITERS = {
    "lerobot": write_lerobot,
    "hdf5": write_hdf5,
    "robomimic": write_robomimic,
    "minari": write_minari,
    "d4rl": write_d4rl,
}
