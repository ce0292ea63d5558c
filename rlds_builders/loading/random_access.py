"""Random access to a loader's samples, for frameworks that do their own shuffling, sharding and batching."""

import operator
import secrets
from collections.abc import Sequence
from multiprocessing import context, reduction, sharedctypes
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import nest_by_path
from rlds_builders.loading.options import require_integer
from rlds_builders.loading.sampler import SampleStream
from rlds_builders.loading.stateless_random import compute_sample_keys

_NO_EPOCH = -1


class IndexedSamples:
    """A map-style dataset for PyTorch and a source for Grain, with every sample once in stored order.

    Transforms, goals and weights use new random numbers on each access, unless `set_epoch` was called.
    """

    def __init__(self, stream: SampleStream, seed: int, epoch: int = _NO_EPOCH) -> None:
        self._stream, self._seed = stream, seed
        # `_epoch` is in shared memory, because persistent `DataLoader` workers outlive a pass.
        self._epoch = sharedctypes.RawArray("q", [epoch])

    def set_epoch(self, epoch: int) -> None:
        """Make each sample's random numbers a function of the loader's seed, `epoch` and the sample's index."""
        self._epoch[0] = require_integer("epoch", epoch, 0, 2**31)

    def __len__(self) -> int:
        return self._stream.epoch_size

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return the samples at `indices` using a single gather. A `DataLoader` calls this for each batch."""
        sample_indices = np.array([operator.index(index) for index in indices], np.int64)
        if len(invalid_indices := sample_indices[(sample_indices < -len(self)) | (sample_indices >= len(self))]):
            raise IndexError(f"Sample index {invalid_indices[0]} is out of range for {len(self)} samples.")
        if not len(sample_indices):
            return []
        sample_indices %= len(self)
        epoch = secrets.randbits(62) if self._epoch[0] == _NO_EPOCH else int(self._epoch[0])
        keys = compute_sample_keys(self._seed, epoch, sample_indices)
        columns, fields = self._stream.fetch_samples(sample_indices, keys)(), self._stream.fields
        # Text is returned as `str` or lists of `str`, because no framework collates object arrays.
        entry_values = (columns[path].tolist() if field.is_string else columns[path] for path, field in fields.items())
        return [
            nest_by_path(dict(zip(fields, sample, strict=True)), fields) for sample in zip(*entry_values, strict=True)
        ]

    def __repr__(self) -> str:
        """Return a string that is the same in every run, because Grain validates checkpoints against the `repr`."""
        return f"IndexedSamples({len(self)} samples of {', '.join(self._stream.fields)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedSamples, (self._stream, self._seed, int(self._epoch[0]))

    def _reduce_for_worker(self) -> tuple[Any, ...]:
        """Pickle `_epoch` as shared memory if a process is being spawned. Shared memory is not picklable otherwise."""
        return *self.__reduce__(), {"_epoch": self._epoch} if context.get_spawning_popen() else None


reduction.register(IndexedSamples, IndexedSamples._reduce_for_worker)
