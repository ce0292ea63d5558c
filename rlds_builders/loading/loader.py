"""The `Loader` class, which batches a stream of samples for NumPy, TensorFlow and PyTorch."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import Array, Field, nest_by_path
from rlds_builders.errors import UsageError, import_extra, truncate_text
from rlds_builders.loading.collation import PendingColumns, SampleColumns
from rlds_builders.loading.cursor import LoaderCursor, StreamPosition
from rlds_builders.loading.options import MAX_SEED, require_integer
from rlds_builders.loading.pooled_normalization import collect_stats
from rlds_builders.loading.random_access import IndexedSamples
from rlds_builders.loading.sampler import SampleStream
from rlds_builders.loading.stateless_random import compute_sample_keys

Batch = dict[str, Any]

# Bytes gathered per call: large enough to amortize Python's overhead, and small enough for the CPU cache.
_BATCH_GROUP_BYTES = 2 << 20
_MIN_BATCH_BYTES = 16 << 10  # Below this batch size in bytes, Python's overhead per batch dominates.
# Epochs reserved for a pass with `epochs=None`, because each actor may stop its pass at a different position.
_EPOCHS_PER_INFINITE_PASS = 1_000_000


class Loader:
    """An iterable of batches. Each pass uses the next epoch's order, unless `set_epoch` or `load_state_dict` is called.

    `fields` describes one sample, by path. `normalization` has the `Scaling` of each normalized field.
    """

    def __init__(
        self, stream: SampleStream, batch_size: int, drop_remainder: bool, normalization: Mapping[Any, Any]
    ) -> None:
        self.stream, self.batch_size, self.drop_remainder = stream, int(batch_size), drop_remainder
        self.fields: dict[str, Field] = stream.fields
        self.normalization = dict(normalization)
        self.cursor = LoaderCursor(stream.seeds, max(epochs or _EPOCHS_PER_INFINITE_PASS for epochs in stream.epochs))
        self._was_peeked = False
        self._torch_dataset: Any = None
        # The iterators of active TensorFlow passes, by start position and index of the next batch group.
        self.tf_passes: dict[tuple[StreamPosition, int], Iterator[SampleColumns]] = {}

    @property
    def stats(self) -> Mapping[Any, Any]:
        """The statistics used for normalization."""
        return collect_stats(self.normalization)

    def __iter__(self) -> Iterator[Batch]:
        while True:
            stream = self.stream
            yield from self._iter_pass()
            # With `epochs=None`, iteration continues on the new `self.stream` after `refresh`.
            if self.stream is stream or stream.length is not None:
                return

    def _iter_pass(self) -> Iterator[Batch]:
        """Yield the batches of one pass. The cursor advances to the next pass only when a second batch is requested."""
        stream, start_position = self.stream, self.cursor.begin_pass()
        # A peek, `next(iter(loader))`, must not desynchronize this actor from other actors or consume a restored
        # position. A second consecutive peek does advance `cursor`, or a loop of peeks would always return the same
        # batch. If a restored pass has only one batch left, reading it ends the pass and is not treated as a peek.
        min_batch_count = 2 if start_position.sample_offset else 1
        may_be_peek = not self._was_peeked and self._count_batches_from(start_position.sample_offset) >= min_batch_count
        if may_be_peek:
            self.cursor.seek_to(start_position)
        self._was_peeked = True
        self.cursor.set_consumed_offset(start_position.sample_offset)
        batches = self._iter_tracked_batches(start_position)
        yield from itertools.islice(batches, 1)
        self._was_peeked = False
        if may_be_peek and self.stream is stream and self.cursor.get_next_position() == start_position:
            self.cursor.begin_pass()
            self.cursor.set_consumed_offset(self._advance_offset(start_position.sample_offset, 1))
        yield from batches

    def _iter_tracked_batches(self, start_position: StreamPosition) -> Iterator[Batch]:
        """Yield the batches from `start_position`, and store the consumed offset in `cursor` before each yield."""
        stream, sample_offset = self.stream, start_position.sample_offset
        end_offset = self._advance_offset(sample_offset, self._count_batches_from(sample_offset))
        for batch in self.iter_batches(start_position):
            sample_offset += self.batch_size
            if self.stream is stream:
                self.cursor.set_consumed_offset(sample_offset if sample_offset < end_offset else end_offset)
            elif stream.length is None:
                return
            yield batch

    def __len__(self) -> int:
        """Return the number of batches in a full pass."""
        if self.stream.length is None:
            raise TypeError("A loader with epochs=None has no length. Pass an integer as epochs to use len().")
        return self._count_batches_from(0)

    def __repr__(self) -> str:
        batch_count_text = "endless" if self.stream.length is None else f"{len(self):,}"
        return (
            f"Loader({batch_count_text} batches of {self.batch_size:,}: {truncate_text(', '.join(self.fields), 160)})"
        )

    def __bool__(self) -> bool:
        return True

    def to_tf(self) -> Any:
        """Return this loader's batches as a `tf.data.Dataset`."""
        import_extra("tensorflow", "tf")
        from rlds_builders.loading.tf_data import as_tf_dataset

        # Load the episodes outside TensorFlow's threads, so that errors keep their type and freed memory is reused.
        self.stream.preload_episodes()
        return as_tf_dataset(self)

    def to_torch(self) -> Any:
        """Return this loader's batches as an `IterableDataset`. Pass `batch_size=None` to the `DataLoader`."""
        import_extra("torch", "torch")
        from rlds_builders.loading.torch_data import TorchBatchDataset

        self.stream.preload_episodes()
        if self._torch_dataset is None:
            self._torch_dataset = TorchBatchDataset(self)
        return self._torch_dataset

    def samples(self) -> IndexedSamples:
        """Return individual samples with `len()` and indexing, for PyTorch's samplers, Accelerate and Grain.

        The returned sequence covers one epoch of all actors, in stored order. The framework shuffles and shards it.
        """
        self.stream.preload_episodes()
        return IndexedSamples(self.stream, self.cursor.get_next_position().seeds[0])

    def to_arrays(self) -> Batch:
        """Return all of `samples()` as one batch."""
        next_position, sample_indices = self.cursor.get_next_position(), np.arange(self.stream.epoch_size)
        columns = self.stream.fetch_samples(
            sample_indices, compute_sample_keys(next_position.seeds[0], next_position.epoch, sample_indices)
        )()
        return nest_by_path({path: columns[path] for path in self.fields}, self.fields)

    def refresh(self) -> int:
        """Add the episodes that were recorded or appended since the last `refresh`, and return their count.

        Normalization statistics do not change. The new episodes are used from the next pass on. A loop over a loader
        with `epochs=None` starts the next pass immediately.
        """
        if not self.stream.can_refresh:
            raise UsageError(
                "refresh() supports only whole splits as returned by rb.open. After a slice (also in split=), "
                "filter, map or merge, or with weights=, open the dataset again and create a new loader."
            )
        previous_stream, self.stream = self.stream, self.stream.refresh_stream()
        if self.stream is not previous_stream:
            next_position = self.cursor.get_next_position()
            self.cursor.seek_to(StreamPosition(next_position.seeds, next_position.epoch, 0))
            self._was_peeked = False
        return self.stream.episode_count - previous_stream.episode_count

    def set_epoch(self, epoch: int) -> None:
        """Make every pass begin with the sample order of `epoch`, until the next `set_epoch` call."""
        self.cursor.pin_epoch(require_integer("epoch", epoch, 0, 2**31))

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """Return the position after the last consumed batch, as a JSON-serializable dict.

        `batches` is the number of batches consumed in this pass. It is required with `to_tf()` and `DataLoader`
        workers, which read ahead.
        """
        consumed_position = (
            self.cursor.consumed_position
            if batches is None
            else self._get_position_after(require_integer("batches", batches, 0))
        )
        if consumed_position is None:
            raise UsageError(
                "DataLoader workers or a tf.data pipeline read ahead of the training loop, so the loader "
                "cannot determine how many batches were consumed. Pass the number of batches consumed in this "
                "pass: state_dict(batches=n)."
            )
        epoch, sample_offset = consumed_position.epoch, consumed_position.sample_offset
        # A finished pass with `epochs=1` resumes at the next epoch. A finished multi-epoch pass stays finished.
        if (
            sample_offset
            and not self._count_batches_from(sample_offset)
            and 1 in self.stream.epochs
            and not self.cursor.is_pinned
        ):
            epoch, sample_offset = epoch + self.cursor.epochs_per_pass, 0
        return {
            "seeds": list(consumed_position.seeds),
            "epoch": epoch,
            "samples": sample_offset,
            "order": self.stream.digest[:16],
        }

    def _get_position_after(self, batch_count: int) -> StreamPosition:
        """Return the position after `batch_count` batches of the latest pass."""
        # Only `DataLoader` workers begin a pass before its first batch is requested.
        if not batch_count and not self.cursor.has_workers:
            return self.cursor.get_next_position()
        start_position = self.cursor.start_position
        if batch_count > (max_batch_count := self._count_batches_from(start_position.sample_offset)):
            raise UsageError(
                f"batches must be at most {max_batch_count}, the number of batches in this pass; got "
                f"{batch_count}. To count across epochs, create the loader with epochs=None instead of calling "
                "repeat()."
            )
        return StreamPosition(
            start_position.seeds, start_position.epoch, self._advance_offset(start_position.sample_offset, batch_count)
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume from `state`, a result of `state_dict`, with the saved seeds."""
        if not isinstance(state, Mapping) or not state.keys() >= {"seeds", "epoch", "samples", "order"}:
            raise UsageError(
                "state must be the result of a loader's state_dict(), a dict with the keys seeds, epoch, samples "
                f"and order; got {state!r:.200}."
            )
        if state["order"] != self.stream.digest[:16]:
            raise UsageError(
                f"state is from a loader with a different sample order: its digest is {state['order']!r:.40}; "
                f"expected {self.stream.digest[:16]!r}. Resume with the same data, sample type, actor, "
                "shuffle, weights, fields and memory."
            )
        seeds = tuple(require_integer("Each element of state['seeds']", seed, 0, MAX_SEED) for seed in state["seeds"])
        epoch, sample_offset = (
            require_integer(f"state[{key!r}]", state[key], 0, 2**62) for key in ("epoch", "samples")
        )
        self.cursor.seek_to(StreamPosition(seeds, epoch, sample_offset))
        self._was_peeked = False

    def _advance_offset(self, start_offset: int, batch_count: int) -> int:
        sample_offset = start_offset + batch_count * self.batch_size
        return (
            sample_offset if self.stream.length is None else min(sample_offset, max(start_offset, self.stream.length))
        )

    def _divide_into_batches(self, start_offset: int) -> tuple[int, int]:
        """Return the number of full batches from `start_offset` to the end of the pass, and the remainder's size."""
        if self.stream.length is None:
            return 2**62 // self.batch_size, 0
        full_batch_count, remainder_size = divmod(max(self.stream.length - start_offset, 0), self.batch_size)
        return full_batch_count, 0 if self.drop_remainder else remainder_size

    def _count_batches_from(self, start_offset: int) -> int:
        full_batch_count, remainder_size = self._divide_into_batches(start_offset)
        return full_batch_count + bool(remainder_size)

    def iter_batches(
        self, start_position: StreamPosition, worker_index: int = 0, worker_count: int = 1
    ) -> Iterator[Batch]:
        """Yield every `worker_count`-th batch of the pass at `start_position`, beginning with batch `worker_index`."""
        for batch_group in self.iter_batch_groups(start_position, _BATCH_GROUP_BYTES, worker_index, worker_count):
            yield from _split_batch_group(
                nest_by_path({path: batch_group[path] for path in self.fields}, self.fields), self.batch_size
            )

    def iter_batch_groups(
        self,
        start_position: StreamPosition,
        group_bytes: int,
        worker_index: int = 0,
        worker_count: int = 1,
        skip_count: int = 0,
    ) -> Iterator[SampleColumns]:
        """Yield groups of concatenated batches of about `group_bytes` each, omitting the first `skip_count` groups.

        A last batch with fewer than `batch_size` samples is a separate group.
        """
        read_samples = self.stream.open_reader(start_position.seeds, start_position.epoch)
        group_indices = itertools.islice(
            self._iter_group_indices(start_position.sample_offset, group_bytes, worker_index, worker_count),
            skip_count,
            None,
        )
        pending_groups: Iterator[PendingColumns] = map(read_samples, group_indices)
        if self.stream.has_background_work:  # Decode the next group's images while the current group is consumed.
            pending_groups = _prefetch_one(pending_groups)
        for wait_for_group in pending_groups:
            yield wait_for_group()

    def _iter_group_indices(
        self, start_offset: int, group_bytes: int, worker_index: int, worker_count: int
    ) -> Iterator[Array]:
        """Yield the stream indices of the samples in each batch group of `worker_index`, from `start_offset` on."""
        batch_size = self.batch_size
        batch_bytes = batch_size * sum(field.row_bytes for field in self.fields.values())
        batches_per_group = max(group_bytes // max(_MIN_BATCH_BYTES, batch_bytes), 1)
        if any(field.is_ragged for field in self.fields.values()):
            # Ragged values are padded to the largest shape in the group, and a batch's shape must not depend on other
            # batches.
            batches_per_group = 1
        full_batch_count, remainder_size = self._divide_into_batches(start_offset)
        for first_batch_index in range(worker_index, full_batch_count, batches_per_group * worker_count):
            batch_indices = np.arange(
                first_batch_index,
                min(first_batch_index + batches_per_group * worker_count, full_batch_count),
                worker_count,
            )
            yield (start_offset + batch_indices[:, None] * batch_size + np.arange(batch_size)).ravel()
        if remainder_size and full_batch_count % worker_count == worker_index:
            yield start_offset + full_batch_count * batch_size + np.arange(remainder_size)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_torch_dataset": None, "tf_passes": {}}


def _prefetch_one(pending_groups: Iterator[PendingColumns]) -> Iterator[PendingColumns]:
    """Yield `pending_groups`, advancing the iterator one item ahead of the consumer."""
    prefetched_groups = list(itertools.islice(pending_groups, 1))
    while prefetched_groups:
        prefetched_groups += itertools.islice(pending_groups, 1)
        yield prefetched_groups.pop(0)


def _split_batch_group(batch_group: Any, batch_size: int) -> Iterable[Any]:
    """Split `batch_group`, an array or a nested dict of arrays, into batches of `batch_size` rows."""
    if not isinstance(batch_group, dict):
        return batch_group.reshape(
            max(1, len(batch_group) // batch_size), min(batch_size, len(batch_group)), *batch_group.shape[1:]
        )
    members = [_split_batch_group(member, batch_size) for member in batch_group.values()]
    return (dict(zip(batch_group, values, strict=True)) for values in zip(*members, strict=True))
