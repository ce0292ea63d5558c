"""Generates a small example file in D4RL format: `python -m rlds_builders.demo demo.hdf5`."""

import sys
from pathlib import Path

import h5py
import numpy as np

from rlds_builders.storage.paths import PathLike

_TIME_LIMIT = 100
_GOAL_RADIUS = 0.05


def write_demo(path: PathLike, episodes: int = 40, seed: int = 0) -> Path:
    """Write a D4RL file to `path`, with `episodes` episodes of a noisy controller that steers a point to the origin."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(episodes):
        position, velocity, gain = rng.uniform(-1, 1, 2), np.zeros(2), rng.uniform(0.1, 2)
        for step in range(_TIME_LIMIT):
            observation = np.concatenate([position, velocity])
            action = np.clip(-gain * (position + velocity) + rng.normal(0, 0.3, 2), -1, 1)
            velocity = 0.9 * velocity + 0.1 * action
            position = position + 0.1 * velocity
            distance = np.linalg.norm(position)
            is_terminal, is_timeout = distance < _GOAL_RADIUS, step == _TIME_LIMIT - 1
            next_observation = np.concatenate([position, velocity])
            rows.append((observation, action, -distance, next_observation, is_terminal, is_timeout, distance))
            if is_terminal:
                break
    dtypes = dict.fromkeys(["observations", "actions", "rewards", "next_observations"], "float32")
    dtypes |= {"terminals": "bool", "timeouts": "bool", "infos/distance": "float64"}
    with h5py.File(path, "w-") as file:
        for (key, dtype), column in zip(dtypes.items(), zip(*rows, strict=True), strict=True):
            file.create_dataset(key, data=np.array(column, dtype), compression="gzip")
        file["metadata/algorithm"] = "noisy controller"
    return Path(path)


if __name__ == "__main__":
    output_path = Path(sys.argv[1] if len(sys.argv) > 1 else "demo.hdf5")
    if output_path.exists():
        sys.exit(f"{output_path} exists already. Pass another path.")
    print(f"Wrote {write_demo(output_path)}")
