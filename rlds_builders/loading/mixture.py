"""Weighted mixtures of several loaders."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field
from rlds_builders.errors import UsageError
from rlds_builders.formats.instructions import decode_text
from rlds_builders.loading.collation import PendingColumns, SampleColumns, allocate_padded_column
from rlds_builders.loading.loader import Loader
from rlds_builders.loading.mixture_fields import build_pad_masks, unify_loader_fields
from rlds_builders.loading.normalization import Scaling
from rlds_builders.loading.options import Weights
from rlds_builders.loading.pooled_normalization import compute_pooled_scalings, replace_scalings
from rlds_builders.loading.sampler import DatasetSampler, SampleReader, SampleStream
from rlds_builders.loading.stateless_random import derive_keys, draw_uniform
from rlds_builders.loading.weighted_sampling import SystematicSampler, require_weights

# Weights are quantized to integers, so that rounding errors do not accumulate over a long run.
_WEIGHT_RESOLUTION = 1 << 20


def mix(
    loaders: Sequence[Loader] | Mapping[str, Loader],
    weights: Weights | Mapping[str, float] | None = None,
    *,
    pad: bool = False,
) -> "MixedLoader":
    """Return a loader that interleaves the samples of `loaders`. It ends when any input loader is exhausted.

    Args:
        loaders: a list, whose loaders are normalized by their pooled statistics; or a dict by name, which adds a
            `dataset_name` to each sample and keeps each loader's own statistics.
        weights: each loader's relative proportion of the samples, in order or by name. The default is equal weights.
        pad: fill with zeros where a dataset lacks a field or has a shorter last axis, and mark the real values under
            `pad_mask`.
    """
    loaders_by_name: dict[Any, Loader] = {}
    if not isinstance(loaders, Loader):
        loaders_by_name = dict(loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders))
    if not loaders_by_name or not all(isinstance(loader, Loader) for loader in loaders_by_name.values()):
        raise UsageError(
            "loaders must be a nonempty list of loaders, such as [a.steps(), b.steps()], or a dict of them by name; "
            f"got {loaders!r:.200}."
        )
    integer_weights = _quantize_weights(weights, list(loaders_by_name))
    first_name, first_loader = next(iter(loaders_by_name.items()))
    for name, loader in loaders_by_name.items():
        if loader.batch_size != first_loader.batch_size:
            raise UsageError(
                f"Loader {name} has batch_size {loader.batch_size}; expected {first_loader.batch_size}, as in "
                f"loader {first_name}. Pass the same batch_size to every loader."
            )
        if integer_weights[name] and loader.stream.length == 0:
            raise UsageError(
                f"Loader {name} has no samples for this actor, because its actor count exceeds its sample "
                f"count of {loader.stream.epoch_size:,}. Reduce the count in actor=, or give the loader a "
                "weight of 0."
            )
    fields_by_loader = {name: loader.fields for name, loader in loaders_by_name.items()}
    fields = unify_loader_fields(fields_by_loader, pad)
    added_fields, constants = build_pad_masks(fields, fields_by_loader)
    if isinstance(loaders, Mapping):
        added_fields["dataset_name"] = Field(TEXT)
        constants = [
            loader_constants | {"dataset_name": str(name)}
            for name, loader_constants in zip(loaders_by_name, constants, strict=True)
        ]
    if conflicting_paths := added_fields.keys() & fields.keys():
        raise UsageError(
            f"mix adds {min(conflicting_paths)}, but a loader already has a field with that path. Exclude the "
            "loader's field with fields=."
        )
    active_names = [name for name in loaders_by_name if integer_weights[name]]
    replacements = {}
    if not isinstance(loaders, Mapping):
        replacements = compute_pooled_scalings(
            [sampler for loader in loaders_by_name.values() for sampler in loader.stream.list_unnamed_samplers()]
        )
    mixture = MixtureStream(
        [loaders_by_name[name].stream.replace_scalings(replacements) for name in active_names],
        [integer_weights[name] for name in active_names],
        [seed for name in active_names for seed in loaders_by_name[name].cursor.get_next_position().seeds],
        fields | added_fields,
        [
            loader_constants
            for name, loader_constants in zip(loaders_by_name, constants, strict=True)
            if integer_weights[name]
        ],
    )
    normalization = replace_scalings(
        {name: loader.normalization for name, loader in loaders_by_name.items()}, replacements
    )
    return MixedLoader(
        mixture,
        first_loader.batch_size,
        any(loaders_by_name[name].drop_remainder for name in active_names),
        normalization,
    )


def _quantize_weights(weights: Any, names: list[Any]) -> dict[Any, int]:
    """Validate `weights`, and return an integer weight for each of `names`. The sum is about `_WEIGHT_RESOLUTION`."""
    if isinstance(weights, Mapping):
        if weights.keys() != set(names):
            raise UsageError(f"weights must have the loader names {names} as keys; got {list(weights)}.")
        weights = [weights[name] for name in names]
    weight_array = require_weights(np.ones(len(names)) if weights is None else weights, len(names), "loader")
    integer_weights = np.ceil(weight_array / weight_array.sum() * _WEIGHT_RESOLUTION).astype(np.int64)
    return dict(zip(names, integer_weights.tolist(), strict=True))


class MixedLoader(Loader):
    """A loader whose `stats` and `normalization` have an entry for each dataset, by name or by list index."""


class MixtureStream:
    """A deterministic weighted interleaving of `streams`. A mixture index determines the offset in every stream."""

    def __init__(
        self,
        streams: list[SampleStream],
        weights: list[int],
        seeds: list[int],
        fields: dict[str, Field],
        constants: list[dict[str, Any]],
    ) -> None:
        """Interleave `streams` by integer `weights`. `constants` has the entries added to each stream's samples."""
        self._streams, self._weights, self._constants = streams, weights, constants
        self.seeds, self.fields = seeds, fields
        self._text_conversion_paths = [
            [path for path, field in stream.fields.items() if (field.dtype, fields[path].dtype) == (BYTES, TEXT)]
            for stream in streams
        ]
        self.epochs = [epochs for stream in streams for epochs in stream.epochs]
        self.has_background_work = any(stream.has_background_work for stream in streams)
        self.epoch_size = sum(stream.epoch_size for stream in streams)
        self.episode_count = sum(stream.episode_count for stream in streams)
        self.is_sharded = any(stream.is_sharded for stream in streams)
        self.can_refresh = any(stream.can_refresh for stream in streams)
        self.digest = hashlib.sha256(repr((weights, [stream.digest for stream in streams])).encode()).hexdigest()
        self.length = None
        if any(stream.length is not None for stream in streams):
            self.length = bisect.bisect(range(1 << 62), False, key=self._is_exhausted_by) - 1

    def _is_exhausted_by(self, sample_count: int) -> bool:
        """Return whether `sample_count` mixed samples require more samples from any stream than its `length`."""
        for stream_index, stream in enumerate(self._streams):
            stream_sample_count = sample_count * self._weights[stream_index] // sum(self._weights[stream_index:])
            if stream.length is not None and stream_sample_count > stream.length:
                return True
            sample_count -= stream_sample_count
        return False

    def _partition_indices(self, mixture_indices: Array) -> Iterator[tuple[Array, Array]]:
        """For each stream, yield the rows of `mixture_indices` that it supplies, and their indices in that stream."""
        output_rows = np.arange(len(mixture_indices))
        for stream_index, weight in enumerate(self._weights):
            remaining_weight = sum(self._weights[stream_index:])
            source_indices, remainders = np.divmod(mixture_indices * weight, remaining_weight)
            is_selected = remainders + weight >= remaining_weight
            yield output_rows[is_selected], source_indices[is_selected]
            output_rows, mixture_indices = output_rows[~is_selected], (mixture_indices - source_indices)[~is_selected]

    def open_reader(self, seeds: Sequence[int], first_epoch: int) -> SampleReader:
        seed_iterator = iter(seeds)
        readers = [
            stream.open_reader(list(itertools.islice(seed_iterator, len(stream.seeds))), first_epoch)
            for stream in self._streams
        ]

        def read_samples(mixture_indices: Array) -> PendingColumns:
            partitions = enumerate(self._partition_indices(mixture_indices))
            pending_by_stream = {
                stream_index: (output_rows, readers[stream_index](source_indices))
                for stream_index, (output_rows, source_indices) in partitions
                if len(output_rows)
            }
            return lambda: self._interleave_columns(pending_by_stream, len(mixture_indices))

        return read_samples

    def fetch_samples(self, indices: Array, keys: Array) -> PendingColumns:
        sampler = SystematicSampler(np.array([stream.epoch_size for stream in self._streams]), np.array(self._weights))
        stream_indices, source_indices = sampler.locate_draws(indices, draw_uniform(keys, 0))
        keys = derive_keys(keys, 1)
        pending_by_stream = {}
        for stream_index in np.unique(stream_indices).tolist():
            output_rows = np.flatnonzero(stream_indices == stream_index)
            pending_by_stream[stream_index] = (
                output_rows,
                self._streams[stream_index].fetch_samples(source_indices[output_rows], keys[output_rows]),
            )
        return lambda: self._interleave_columns(pending_by_stream, len(indices))

    def preload_episodes(self) -> None:
        for stream in self._streams:
            stream.preload_episodes()

    def refresh_stream(self) -> "MixtureStream":
        streams = [stream.refresh_stream() for stream in self._streams]
        if streams == self._streams:
            return self
        return MixtureStream(streams, self._weights, self.seeds, self.fields, self._constants)

    def list_unnamed_samplers(self) -> list[DatasetSampler]:
        stream_constant_pairs = zip(self._streams, self._constants, strict=True)
        unnamed_streams = (stream for stream, constants in stream_constant_pairs if "dataset_name" not in constants)
        return [sampler for stream in unnamed_streams for sampler in stream.list_unnamed_samplers()]

    def replace_scalings(self, replacements: Mapping[Scaling, Scaling]) -> "MixtureStream":
        streams = [stream.replace_scalings(replacements) for stream in self._streams]
        return MixtureStream(streams, self._weights, self.seeds, self.fields, self._constants)

    def _interleave_columns(
        self, pending_by_stream: dict[int, tuple[Array, PendingColumns]], row_count: int
    ) -> SampleColumns:
        """Merge the streams' samples into columns of `row_count` rows.

        `pending_by_stream` maps a stream's index to its output rows and its pending columns.
        """
        stream_outputs = [
            (output_rows, wait_for_columns(), self._constants[stream_index])
            for stream_index, (output_rows, wait_for_columns) in pending_by_stream.items()
        ]
        for stream_index, (_, stream_columns, _) in zip(pending_by_stream, stream_outputs, strict=True):
            for path in self._text_conversion_paths[stream_index]:
                stream_columns[path] = columns.to_object_array(map(decode_text, stream_columns[path].flat)).reshape(
                    stream_columns[path].shape
                )
        mixed_columns = {}
        for path, field in self.fields.items():
            mixed_columns[path] = allocate_padded_column(
                [stream_columns[path].shape[1:] for _, stream_columns, _ in stream_outputs if path in stream_columns],
                field,
                row_count,
            )
            for output_rows, stream_columns, constants in stream_outputs:
                if path in constants:
                    mixed_columns[path][output_rows] = constants[path]
                elif path in stream_columns:
                    value_slices: list[Any] = [slice(size) for size in stream_columns[path].shape[1:]]
                    mixed_columns[path][output_rows, *value_slices] = stream_columns[path]
        return mixed_columns
