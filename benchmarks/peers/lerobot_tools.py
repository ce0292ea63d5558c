"""LeRobot's writer and `delete_episodes`, with their fastest documented settings. Run it in LeRobot's environment."""

import json
import os
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERAS = ("top", "wrist")


def write_dataset(camera_dtype: str, demos: Path, target: Path) -> None:
    vector_feature = {"dtype": "float32", "shape": (14,), "names": None}
    camera_feature = {"dtype": camera_dtype, "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    features = {"action": vector_feature, "observation.state": vector_feature} | {
        f"observation.images.{name}": camera_feature for name in CAMERAS
    }
    # The queue must fit an entire episode, because the streaming encoder drops frames when it is full.
    streaming_options = {"streaming_encoding": True, "encoder_queue_maxsize": 1000}
    options = (
        streaming_options
        if camera_dtype == "video"
        else {"use_videos": False, "image_writer_threads": 2 * os.cpu_count()}
    )
    dataset = LeRobotDataset.create("local/peer", 30, features, root=target, **options)
    for index, locations in enumerate(json.loads(demos.with_suffix(".json").read_text())):
        file = demos / f"episode_{index}.hdf5"
        arrays = {key: np.asarray(np.memmap(file, mode="r", **location)) for key, location in locations.items()}
        for step_index, (action, state) in enumerate(zip(arrays["action"], arrays["observations/qpos"], strict=True)):
            frame = {
                f"observation.images.{name}": arrays[f"observations/images/{name}"][step_index] for name in CAMERAS
            }
            dataset.add_frame(frame | {"action": action, "observation.state": state, "task": ""})
        dataset.save_episode()
    dataset.finalize()


def delete_first_tenth(source: Path, target: Path) -> None:
    from lerobot.datasets.dataset_tools import delete_episodes

    dataset = LeRobotDataset("local/peer", root=source)
    delete_episodes(dataset, list(range(dataset.num_episodes // 10)), output_dir=target)


if __name__ == "__main__":
    job, *paths = sys.argv[1:]
    delete_first_tenth(*map(Path, paths)) if job == "delete" else write_dataset(job, *map(Path, paths))
