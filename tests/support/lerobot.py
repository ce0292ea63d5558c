"""Small LeRobot datasets of three episodes."""

import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rlds_builders as rb
from rlds_builders.episodes import images
from tests.support.demos import make_random_frames

FPS, LENGTHS, CAMERA = 10, (30, 3, 25), "observation.images.top"
EPISODE_BOUNDS = np.cumsum([0, *LENGTHS])
PNG_FIELD = rb.Field("uint8", (12, 16, 3), image=True, codec="png")


def write_video(path, frame_indices, codec):
    """Write a video with one gray frame for each of `frame_indices`, whose pixel value is 4 times the index."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, FPS, {"g": "7", "crf": "5"}, width=64, height=64, pix_fmt="yuv420p")
        for frame_index in frame_indices:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 4 * frame_index, np.uint8))))
        container.mux(stream.encode())


def write_parquet(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def build_episode_table(episode_index, times):
    row_count, frame_indices = LENGTHS[episode_index], np.arange(*EPISODE_BOUNDS[episode_index : episode_index + 2])
    vectors = pa.array(np.stack([frame_indices, -frame_indices], 1).tolist(), pa.list_(pa.float32(), 2))
    image_cells = [
        {"bytes": images.encode_image(pixels, PNG_FIELD), "path": None}
        for pixels in make_random_frames(row_count, episode_index)
    ]
    columns = {
        "observation.state": vectors,
        "action": vectors,
        "action.gripper": frame_indices * 0.5,
        "index": frame_indices,
    }
    columns |= {
        "timestamp": np.float32(times(np.arange(row_count)) / FPS),
        "episode_index": [episode_index] * row_count,
    }
    columns |= {
        "task_index": frame_indices % 2,
        "next.reward": frame_indices + 0.25,
        "next.done": np.arange(row_count) == row_count - 1,
    }
    return pa.table(columns | {"observation.images.wrist": image_cells})


def write_lerobot(directory, version, times=lambda rows: rows, codec="libx264"):
    (directory / "meta").mkdir(parents=True)
    features = {CAMERA: {"dtype": "video", "shape": [3, 64, 64]}, "observation.images.wrist": {"dtype": "image"}}
    info = {"codebase_version": version, "fps": FPS, "features": features, "splits": {"train": "0:2", "test": "2:3"}}
    episodes, tasks = (
        [
            {"episode_index": episode_number, "length": episode_length}
            for episode_number, episode_length in enumerate(LENGTHS)
        ],
        ["reach", "grasp"],
    )
    info["total_episodes"] = 3
    if version == "v2.1":
        info["chunks_size"] = 2
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for episode in range(3):
            names = {"episode_chunk": episode // 2, "episode_index": episode, "video_key": CAMERA}
            write_parquet(directory / info["data_path"].format(**names), build_episode_table(episode, times))
            write_video(
                directory / info["video_path"].format(**names), range(*EPISODE_BOUNDS[episode : episode + 2]), codec
            )
        for name, rows in {
            "episodes": episodes,
            "tasks": [{"task_index": episode_length, "task": t} for episode_length, t in enumerate(tasks)],
        }.items():
            (directory / "meta" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        write_video(directory / f"videos/{CAMERA}/chunk-000/file-000.mp4", range(EPISODE_BOUNDS[-1]), codec)
        for file, members in enumerate([(0,), (1, 2)]):
            table = pa.concat_tables(build_episode_table(episode, times) for episode in members)
            write_parquet(directory / f"data/chunk-000/file-{file:03}.parquet", table)
        for episode, row in enumerate(episodes):
            video_location = {
                "chunk_index": 0,
                "file_index": 0,
                "from_timestamp": EPISODE_BOUNDS[episode] / FPS,
                "to_timestamp": EPISODE_BOUNDS[episode + 1] / FPS,
            }
            row |= {"data/chunk_index": 0, "data/file_index": min(episode, 1)}
            row |= {f"videos/{CAMERA}/{name}": value for name, value in video_location.items()}
        write_parquet(directory / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
        write_parquet(directory / "meta/tasks.parquet", pa.table({"task_index": [0, 1], "__index_level_0__": tasks}))
    (directory / "meta/info.json").write_text(json.dumps(info))
    return directory


def write_camera_demos(directory, lengths=(14, 9, 12)):
    """Write HDF5 demos with two cameras, each of which pans slowly over a different pattern."""
    directory.mkdir()
    y, x = np.mgrid[:64, :96]
    for episode_index, length in enumerate(lengths):
        with h5py.File(directory / f"episode_{episode_index}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = np.random.default_rng(episode_index).random(
                (2, length, 3), "f4"
            )
            for camera_index, camera_name in enumerate(("top", "wrist")):
                phases = (
                    (x + np.arange(length)[:, None, None] + 20 * episode_index) / (9 + 5 * camera_index)
                    + y / 13
                    + 2 * camera_index
                )
                file[f"observations/images/{camera_name}"] = np.uint8(
                    128 + 60 * np.sin(phases[..., None] + [0, 0.3, 0.6])
                )
    return directory
