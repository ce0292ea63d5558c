"""A script for LeRobot's environment. It saves what LeRobot loads from a dataset, also after a delete and a merge."""

import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.feature_utils import dataset_to_policy_features


def save_loaded_values(dataset, file):
    items = [dataset[row] for row in range(len(dataset))]
    arrays = {key: np.stack([np.asarray(item[key]) for item in items]) for key in items[0]}
    stats = aggregate_stats([dataset.meta.stats])
    arrays |= {
        f"{key}:{name}": value for key, key_statistics in stats.items() for name, value in key_statistics.items()
    }
    np.savez(file, policy_features=list(dataset_to_policy_features(dataset.meta.features)), **arrays)


root = Path(sys.argv[1])
full_dataset = LeRobotDataset("local/full", root=root)
save_loaded_values(full_dataset, root.with_name("full.npz"))
subset = delete_episodes(full_dataset, [0], root.with_name("subset"), "local/subset")
save_loaded_values(subset, root.with_name("subset.npz"))
# LeRobot cannot concatenate two files that contain matrices, even files that it wrote.
features = full_dataset.meta.features.values()
can_concatenate = all(len(feature["shape"]) == 1 or feature["dtype"] in ("image", "video") for feature in features)
merged_root = root.with_name("merged")
merged = merge_datasets([full_dataset, subset], "local/merged", merged_root, concatenate_data=can_concatenate)
save_loaded_values(merged, root.with_name("merged.npz"))
