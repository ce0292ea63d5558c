"""Postprocessing of decoded samples: axis order and dtype first, then the user's `transform`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from rlds_builders.episodes import value_conversion
from rlds_builders.episodes.schema import Array, Field, flatten_tree, nest_by_path
from rlds_builders.errors import UsageError, add_error_context
from rlds_builders.loading.collation import (
    PendingColumns,
    SampleColumns,
    SampleEntry,
    get_collated_fields,
    stack_with_padding,
)
from rlds_builders.loading.options import LoaderOptions, SampleTransform
from rlds_builders.threads import run_in_background

_MAX_TRANSFORM_TASKS = 16  # The max number of thread tasks among which one group of batches is divided.


class SampleFormatter:
    """Applies the loader options `dtype` and `channels_first` to decoded samples."""

    def __init__(
        self,
        outputs: Mapping[str, SampleEntry],
        options: LoaderOptions,
        float_flag_paths: tuple[str, ...],
        previous_fields: Mapping[str, Field],
    ) -> None:
        """Determine the output fields for `outputs` under `options`.

        `float_flag_paths` are boolean entries that loss formulas multiply by, so they are also cast to `dtype`. A float
        entry keeps its dtype in `previous_fields`, the fields of the batches before a refresh.
        """
        fields = get_collated_fields(outputs)
        image_paths = [path for path, output in outputs.items() if output.field.image and len(output.field.shape) > 2]
        self._transposed_paths = image_paths if options.channels_first else []
        self._cast_dtypes = {
            path: options.float_dtype
            for path, field in fields.items()
            if options.float_dtype not in (None, field.dtype) and (field.is_float or path in float_flag_paths)
        }
        previous_dtypes = {path: field.dtype for path, field in previous_fields.items() if field.is_float}
        self.rounded_paths = {
            path
            for path, field in fields.items()
            if field.is_float and not options.float_dtype and previous_dtypes.get(path, field.dtype) != field.dtype
        }
        self._cast_dtypes |= {path: previous_dtypes[path] for path in self.rounded_paths}
        self.fields = {path: self._format_field(path, field) for path, field in fields.items()}

    def _format_field(self, path: str, field: Field) -> Field:
        shape = (
            tuple(field.shape[axis] for axis in _get_channels_first_axes(len(field.shape)))
            if path in self._transposed_paths
            else None
        )
        return field.replace(dtype=self._cast_dtypes.get(path, field.dtype), shape=shape or field.shape)

    def start_formatting(self, wait_for_columns: PendingColumns) -> PendingColumns:
        if self._transposed_paths:  # Transposing copies every pixel, so run `_format_columns` on a background thread.
            return run_in_background(partial(self._format_columns, wait_for_columns))
        return partial(self._format_columns, wait_for_columns) if self._cast_dtypes else wait_for_columns

    def _format_columns(self, wait_for_columns: PendingColumns) -> SampleColumns:
        columns = wait_for_columns()
        for path in self._transposed_paths:
            columns[path] = np.ascontiguousarray(columns[path].transpose(_get_channels_first_axes(columns[path].ndim)))
            if (shapes := columns.get(f"shapes/{path}")) is not None:
                columns[f"shapes/{path}"] = shapes.take(_get_channels_first_axes(shapes.shape[-1]), axis=-1)
        return columns | {path: columns[path].astype(dtype) for path, dtype in self._cast_dtypes.items()}


def _get_channels_first_axes(axis_count: int) -> list[int]:
    return [*range(axis_count - 3), axis_count - 1, axis_count - 3, axis_count - 2]


class UserTransformRunner:
    """Applies the user's `transform` to each sample. The output for the `example` sample determines `fields`."""

    def __init__(
        self,
        transform_function: SampleTransform,
        input_fields: dict[str, Field],
        example: SampleColumns,
        dtype: str | None,
    ) -> None:
        self._function, self._input_fields = transform_function, input_fields
        self.fields = {}
        for path, value in self._transform_sample(example, 0, 0).items():
            with add_error_context(f"transform: entry {path}"):
                field = value_conversion.infer_field(value_conversion.as_column([value]))
            input_field = input_fields.get(path, field)
            is_ragged = input_field.is_ragged and len(input_field.shape) == len(field.shape)
            output_dtype = dtype if dtype and field.is_float else field.dtype
            self.fields[path] = Field(
                output_dtype, input_field.shape if is_ragged else field.shape, keys=input_field.keys
            )

    def start_transform(self, formatted_columns: PendingColumns, random_keys: Array) -> PendingColumns:
        """Start transforming `formatted_columns` on background threads, with one seed per sample in `random_keys`."""
        # The thread pool runs tasks in FIFO order, so a task that calls `wait_for_columns` cannot deadlock.
        wait_for_columns = run_in_background(formatted_columns)

        def transform_samples(indices: Array) -> list[dict[str, Any]]:
            return [
                self._validate_sample(self._transform_sample(wait_for_columns(), index, random_keys[index]))
                for index in indices
            ]

        index_groups = np.array_split(np.arange(len(random_keys)), min(len(random_keys), _MAX_TRANSFORM_TASKS))
        wait_functions = [run_in_background(partial(transform_samples, indices)) for indices in index_groups]
        return lambda: self._stack_samples([sample for wait_for_task in wait_functions for sample in wait_for_task()])

    def _transform_sample(self, columns: SampleColumns, row_index: int, random_key: int) -> dict[str, Any]:
        """Return the flattened output of `transform` for row `row_index` of `columns`, seeded by `random_key`."""
        sample = {path: columns[path][row_index] for path in self._input_fields}
        for path, field in self._input_fields.items():
            if field.is_ragged:  # Strip the padding that was added for larger samples of the same batch.
                shapes = sample[f"shapes/{path}"]
                sample[path] = sample[path][..., *map(slice, shapes.reshape(-1, shapes.shape[-1]).max(axis=0))]
        transformed_sample = self._function(nest_by_path(sample, self._input_fields), np.random.default_rng(random_key))
        if not isinstance(transformed_sample, Mapping) or not transformed_sample:
            raise UsageError(
                f"transform(sample, rng) must return the sample as a nonempty dict; got {transformed_sample!r:.80}."
            )
        return flatten_tree(transformed_sample)

    def _validate_sample(self, sample: dict[str, Any]) -> SampleColumns:
        """Return `sample` as arrays. Raise `UsageError` if its keys, shapes or dtypes differ from `self.fields`."""
        if sample.keys() != self.fields.keys():
            raise UsageError(
                f"transform returned the entries {', '.join(sample)}; expected the entries "
                f"{', '.join(self.fields)}, as for the first sample. Return the same keys for every sample."
            )
        arrays = {}
        for path, field in self.fields.items():
            # Copy `value`, because `transform` may reuse its buffer for the next sample.
            value = arrays[path] = np.asarray(sample[path], object if field.is_string else None).copy()
            has_valid_shape = value.shape == field.shape or (field.is_ragged and value.ndim == len(field.shape))
            if not has_valid_shape or not np.can_cast(value.dtype, field.row_dtype, "same_kind"):
                raise UsageError(
                    f"transform: entry {path} is {value.dtype} {value.shape}; expected {field}, as for the "
                    "first sample. Return the same dtype and shape for every sample."
                )
        return arrays

    def _stack_samples(self, samples: list[SampleColumns]) -> SampleColumns:
        def stack_column(path: str, field: Field) -> Array:
            sample_values = [sample[path] for sample in samples]
            return (
                stack_with_padding(sample_values, field)
                if field.is_ragged
                else np.stack(sample_values, dtype=field.row_dtype)
            )

        return {path: stack_column(path, field) for path, field in self.fields.items()}
