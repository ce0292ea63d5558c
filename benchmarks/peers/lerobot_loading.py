"""Print `LeRobotDataset`'s samples per second for each worker count. Run it in LeRobot's environment."""

import itertools
import json
import os
import sys
import time

import torchcodec.decoders  # noqa: F401 (or each worker would import it on the clock)
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import Resize


def measure_rate(dataset: LeRobotDataset, worker_count: int, max_batch_count: int) -> float:
    """Return the samples per second of `dataset` with `worker_count` workers.

    The time includes startup, because starting the timer later would omit the time spent on prefetched batches.
    """
    start_time = time.perf_counter()
    batch_count = sum(
        1 for _ in itertools.islice(DataLoader(dataset, 32, shuffle=True, num_workers=worker_count), max_batch_count)
    )
    return 32 * batch_count / (time.perf_counter() - start_time)


if __name__ == "__main__":
    # `lerobot-train` also passes return_uint8, which skips the conversion of every frame to float32.
    dataset = LeRobotDataset("local/peer", root=sys.argv[1], image_transforms=Resize((224, 224)), return_uint8=True)
    cores = len(os.sched_getaffinity(0))
    # Measure 0 workers last, because forked workers would inherit the decoders that this process opens.
    print(json.dumps({workers: measure_rate(dataset, workers, int(sys.argv[2])) for workers in (cores, 2 * cores, 0)}))
