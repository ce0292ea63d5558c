"""The `tf.data.Dataset` adapter for a loader."""

import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rlds_builders.episodes.schema import Array, nest_by_path
from rlds_builders.errors import UsageError
from rlds_builders.loading.collation import allocate_padded_column
from rlds_builders.loading.cursor import StreamPosition
from rlds_builders.loading.loader import Loader
from rlds_builders.loading.tf_shutdown import ShutdownSafeCaller
from rlds_builders.storage.text_encoding import encode_text

_BATCH_GROUP_BYTES = 16 << 20  # One call from TensorFlow into Python costs as much as about 12 batches.


@tf.autograph.experimental.do_not_convert
def as_tf_dataset(loader: Loader) -> tf.data.Dataset:
    fields, callbacks, caller = loader.fields, _TfPassCallbacks(loader), ShutdownSafeCaller()

    def create_pass_dataset(_: tf.Tensor) -> tf.data.Dataset:
        (start_position,) = caller.call_function(callbacks.begin_pass, [], [tf.zeros(0, tf.uint64)])
        batch_groups = tf.data.Dataset.counter().map(lambda group_index: read_batch_group(start_position, group_index))
        return batch_groups.take_while(lambda values: tf.shape(tf.nest.flatten(values)[0])[0] > 0)

    def read_batch_group(start_position: tf.Tensor, group_index: tf.Tensor) -> dict[str, tf.Tensor]:
        empty_tensors = [
            tf.zeros((0, *field.resolve_shape(0)), tf.string if field.is_string else field.dtype)
            for field in fields.values()
        ]
        columns = zip(
            fields,
            caller.call_function(callbacks.read_batch_group, [start_position, group_index], empty_tensors),
            strict=True,
        )
        return nest_by_path(
            {path: tf.ensure_shape(values, (None, *fields[path].shape)) for path, values in columns}, fields
        )

    has_only_full_batches = loader.drop_remainder or loader.stream.length is None
    batches = (
        tf.data.Dataset.range(1)
        .flat_map(create_pass_dataset)
        .prefetch(1)
        .rebatch(loader.batch_size, has_only_full_batches)
    )
    options = tf.data.Options()
    options.experimental_warm_start = False  # An unused iterator must not start a pass.
    # An injected prefetch passes each batch between threads, which costs more time than it saves.
    options.experimental_optimization.inject_prefetch = False
    options.autotune.enabled = False  # The autotuning thread can miss its stop signal, and delay the exit by a minute.
    dataset = _with_cardinality(batches, loader).with_options(options)
    dataset.loader = loader  # Keeps `loader` alive as long as `dataset`, its derived datasets and their iterators.
    weakref.finalize(dataset, loader.tf_passes.clear)
    return dataset


def _with_cardinality(batches: tf.data.Dataset, loader: Loader) -> tf.data.Dataset:
    """Return `batches` with the cardinality of `loader`, which may be infinite."""
    if loader.stream.length is None:
        return batches.repeat()
    # `assert_cardinality` would reject a resumed pass, which is shorter than `len(loader)`. Instead, append
    # `empty_dataset`, which TensorFlow considers infinite, so that `take` determines the cardinality.
    empty_dataset = batches.take(0).filter(lambda _: False).repeat()
    return batches.concatenate(empty_dataset).take(len(loader))


class _TfPassCallbacks:
    """Callbacks for TensorFlow, which never releases a callback. They therefore hold a weak reference to `loader`."""

    def __init__(self, loader: Loader) -> None:
        # A dataset that is created during `tf.function` tracing has no Python object to keep `loader` alive.
        self._loader_reference: Callable[[], Loader | None] = (
            weakref.ref(loader) if tf.executing_eagerly() else lambda: loader
        )

    @property
    def _loader(self) -> Loader:
        if (loader := self._loader_reference()) is None:
            raise UsageError(
                "The loader of this tf.data.Dataset was garbage-collected. Keep a reference to the loader "
                "while the dataset is read."
            )
        return loader

    def begin_pass(self) -> Array:
        """Begin a pass, and return its start position as an array of the seeds, the epoch and the sample offset."""
        # Abandoned passes cannot be detected, so clear `tf_passes`. `read_batch_group` reopens an active pass on
        # demand.
        self._loader.tf_passes.clear()
        start_position = self._loader.cursor.begin_pass()
        return np.array([*start_position.seeds, start_position.epoch, start_position.sample_offset], np.uint64)

    def read_batch_group(self, start_position: Array, group_index: Array) -> list[Array]:
        """Return batch group `group_index` of the pass at `start_position`, or empty columns after the last group."""
        *seeds, epoch, sample_offset = start_position.tolist()
        loader, stream_position = self._loader, StreamPosition(tuple(seeds), epoch, sample_offset)
        batch_groups = loader.tf_passes.pop((stream_position, int(group_index)), None) or loader.iter_batch_groups(
            stream_position, _BATCH_GROUP_BYTES, skip_count=int(group_index)
        )
        if (batch_group := next(batch_groups, None)) is None:
            return [allocate_padded_column([], field, 0) for field in loader.fields.values()]
        loader.tf_passes[stream_position, int(group_index) + 1] = batch_groups
        return [_encode_text_values(batch_group[path]) for path in loader.fields]


def _encode_text_values(values: Array) -> Array:
    if values.dtype != object or not values.size or not isinstance(values.flat[0], str):
        return values
    return np.asarray(np.frompyfunc(encode_text, 1, 1)(values), object)
