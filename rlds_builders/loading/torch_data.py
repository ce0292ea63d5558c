"""The PyTorch `IterableDataset` adapter for a loader."""

import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from rlds_builders.errors import UsageError
from rlds_builders.loading.loader import Batch, Loader


class TorchBatchDataset(IterableDataset):
    """Assigns whole batches to workers round-robin, so that a `DataLoader` has the same order for any worker count."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        # The cursor state is in shared memory, so that `set_epoch` and `load_state_dict` affect persistent workers, and
        # new workers start at the current epoch.
        self._shared_state = torch.from_numpy(loader.cursor.state_array.view(np.int64)).clone().share_memory_()
        self._attach_shared_state()

    def _attach_shared_state(self) -> None:
        self.loader.cursor.state_array = self._shared_state.numpy().view(np.uint64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._attach_shared_state()

    def __iter__(self) -> Iterator[Batch]:
        has_text = any(field.is_string for field in self.loader.fields.values())
        if (self.loader.stream.is_sharded or has_text) and _is_dispatched_by_accelerate():
            raise UsageError(
                "accelerator.prepare reads batches in one process and broadcasts their tensors, which drops "
                "text and the samples of other actors. Prepare DataLoader(loader.samples(), batch_size, "
                "shuffle=True) instead, or pass actor= to the loader and do not prepare its DataLoader."
            )
        if (worker_info := get_worker_info()) is None:
            return map(_as_tensors, self.loader)
        start_position = self.loader.cursor.begin_pass(
            worker_info.id, worker_info.num_workers, worker_group_id=(worker_info.seed - worker_info.id) % 2**62 + 1
        )
        return map(_as_tensors, self.loader.iter_batches(start_position, worker_info.id, worker_info.num_workers))

    def __len__(self) -> int:
        return len(self.loader)


def _is_dispatched_by_accelerate() -> bool:
    """Return whether `accelerate.data_loader` is on the call stack in a multi-process run. No API exposes this."""
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return False
    return any(frame.f_globals.get("__name__") == "accelerate.data_loader" for frame, _ in traceback.walk_stack(None))


def _as_tensors(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: _as_tensors(member) for name, member in node.items()}
    return node.tolist() if node.dtype == object else torch.from_numpy(node)
