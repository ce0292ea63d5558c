"""A script for LeRobot's environment. It writes a dataset with each camera type, and saves what LeRobot loads."""

import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root = Path(sys.argv[1])
y, x = np.mgrid[:64, :64]
features = {"action": {"dtype": "float32", "shape": (2,), "names": ["lift", "grip"]}}
for kind in ("video", "image"):
    camera = {"dtype": kind, "names": ["height", "width", "channels"]}
    features[f"observation.images.{kind}"] = camera | {"shape": (64, 64, 3)}
    features[f"observation.images.depth_{kind}"] = camera | {"shape": (64, 64, 1), "info": {"is_depth_map": True}}
dataset = LeRobotDataset.create("local/reference", 10, features, root=root)
for episode, length in enumerate((7, 4, 6)):
    for step in range(length):
        color = np.uint8(128 + 90 * np.sin((x + 3 * step)[..., None] / 9 + episode + np.arange(3)))
        depth = np.uint16(500 + 20 * y + 100 * step + episode)[..., None]
        cameras = {key: depth if "depth" in key else color for key in features if key != "action"}
        dataset.add_frame(cameras | {"action": np.float32([episode, step]), "task": f"task {episode % 2}"})
    dataset.save_episode()
dataset.finalize()
items = list(LeRobotDataset("local/reference", root=root))
arrays = {key: np.stack([np.asarray(item[key]) for item in items]) for key in items[0]}
np.savez(root.with_name("reference.npz"), **arrays)
