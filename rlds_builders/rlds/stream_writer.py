"""Writing of a split of unknown size from the examples of a TFDS generator."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.episodes import columns, images, value_conversion
from rlds_builders.episodes.batch import BATCH_BYTES, EpisodeBatch, split_into_batches
from rlds_builders.episodes.headers import concatenate_headers, extract_headers
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema, flatten_tree
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.sink import MIN_TASK_COUNT, TASK_BYTES, plan_write_tasks
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.shards import Shard, ShardWriter, locate_shard
from rlds_builders.storage.text_encoding import decode_text


def iter_example_batches(
    examples: Iterable[tuple[Any, Mapping[str, Any]]], schema: Schema, first_index: int
) -> Iterator[EpisodeBatch]:
    """Yield `examples` as batches, with episode indices that start at `first_index`.

    An example's `steps` may be a dict of columns, or a list or an iterator of steps.
    """
    pending_batches: list[EpisodeBatch] = []
    pending_bytes, step_bytes = 0, schema.step_bytes
    for index, (key, example) in enumerate(examples, first_index):
        with add_error_context(f"example {key!r}"):
            pending_batches.append(_convert_example(example, schema))
        pending_batches[-1].indices = np.array([index])
        pending_bytes += int(pending_batches[-1].lengths[0]) * step_bytes + 256
        if pending_bytes >= BATCH_BYTES:
            yield EpisodeBatch.join(pending_batches)
            pending_batches, pending_bytes = [], 0
        else:  # The generator may overwrite its arrays before this batch is written.
            for columns_by_path in (pending_batches[-1].steps, pending_batches[-1].episode):
                columns_by_path.update(
                    {path: value_conversion.copy_value(column) for path, column in columns_by_path.items()}
                )
    if pending_batches:
        yield EpisodeBatch.join(pending_batches)


def _convert_example(example: Mapping[str, Any], schema: Schema) -> EpisodeBatch:
    if "steps" not in example:
        raise DataError(
            f"expected the key steps, found {', '.join(example)}. Yield each episode as a dict with a 'steps' key."
        )
    steps = example["steps"]
    columns_by_path = (
        _flatten_and_validate_values(steps, schema.steps)
        if isinstance(steps, Mapping)
        else _transpose_steps(steps, schema.steps)
    )
    episode_values = _flatten_and_validate_values(
        {name: value for name, value in example.items() if name != "steps"}, schema.episode
    )
    batch = EpisodeBatch(
        np.array([len(next(iter(columns_by_path.values())))]),
        {path: _build_column(f"steps/{path}", rows, schema.steps[path]) for path, rows in columns_by_path.items()},
        {path: _build_column(path, [value], schema.episode[path]) for path, value in episode_values.items()},
    )
    batch.validate_columns(schema)
    return batch


def _transpose_steps(steps: Iterable[Mapping[str, Any]], fields: dict[str, Field]) -> dict[str, list[Any]]:
    """Return the values of `steps` as one list per field."""
    columns_by_path: dict[str, list[Any]] = {path: [] for path in fields}
    camera_paths = [path for path, field in fields.items() if field.codec and not field.row_shape]
    for step in steps:
        step_values = _flatten_and_validate_values(step, fields)
        for path in camera_paths:  # Encode immediately, so that an episode's raw pixels never accumulate.
            with add_error_context(f"field steps/{path}"):
                step_values[path] = _to_encoded_image(step_values[path], fields[path])
        for path, value in step_values.items():
            columns_by_path[path].append(_copy_step_value(path, value, fields[path]))
    return columns_by_path


def _copy_step_value(path: str, value: Any, field: Field) -> Any:
    """Return a copy of `value`, which an iterator of steps may overwrite for the next step."""
    if isinstance(value, value_conversion.IMMUTABLE_TYPES):
        return value
    if type(value) is np.ndarray and field.is_dense:
        return value.copy()
    # Convert first: image files cannot be copied, and tensors must be cast in the same way as lists.
    if field.codec or hasattr(value, "__array__"):
        value = _build_column(f"steps/{path}", [value], field)[0]
    return value_conversion.copy_value(value)


def _flatten_and_validate_values(nested_values: Mapping[str, Any], fields: dict[str, Field]) -> dict[str, Any]:
    """Return the values of `nested_values` by path. Raise `DataError` unless the paths are those of `fields`."""
    if nested_values.keys() == fields.keys():
        return dict(nested_values)
    values_by_path = flatten_tree(nested_values)
    if values_by_path.keys() != fields.keys():
        missing_paths = sorted(fields.keys() - values_by_path.keys())
        undeclared_paths = sorted(values_by_path.keys() - fields.keys())
        raise DataError(
            f"expected the declared features, found {missing_paths} missing and {undeclared_paths} undeclared. "
            "Yield a value for each declared feature, and declare each yielded key."
        )
    return values_by_path


def _build_column(key: str, rows: Any, field: Field) -> Array:
    with add_error_context(f"field {key}"):
        if not len(rows):
            return columns.create_zeros(field, 0)
        if field.codec and field.row_shape:
            item_field = field.replace(shape=field.image_shape)
            items = columns.to_object_array(
                columns.to_object_array(_to_encoded_image(image, item_field) for image in row) for row in rows
            )
            return items if field.is_ragged else np.stack(list(items))
        if field.is_ragged:
            return columns.to_object_array(_cast_rows([row], field)[0] for row in rows)
        if field.codec:
            return columns.to_object_array(_to_encoded_image(row, field) for row in rows)
        return _cast_rows(rows, field)


def _cast_rows(rows: Any, field: Field) -> Array:
    column = value_conversion.as_column(rows)
    if field.dtype == TEXT and column.dtype == object:
        texts = (decode_text(value) if isinstance(value, bytes) else value for value in column.flat)
        return columns.to_object_array(texts).reshape(column.shape)
    # As in TFDS, Python floats and NumPy scalars are cast to the declared dtype. Arrays must convert losslessly.
    if field.is_float and column.dtype.kind == "f" and not isinstance(rows[0], np.ndarray):
        return column.astype(field.dtype, copy=False)
    return value_conversion.cast_column(column, Field(field.dtype))


def _to_encoded_image(image: Any, field: Field) -> bytes:
    """Return `image` as encoded bytes. It may be pixels, encoded bytes, a path, an open file or a Pillow image."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str) or hasattr(image, "__fspath__"):
        return Path(image).read_bytes()
    if hasattr(image, "read"):
        return image.read()
    pixels = np.asarray(image)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    pixel_field = field.replace(codec=None)
    columns.validate_column(
        columns.to_object_array([pixels]) if pixel_field.is_ragged else pixels[None], pixel_field, 1
    )
    return images.encode_image(pixels, field)


def write_split(
    batches: Iterable[EpisodeBatch], layout: ExampleLayout, directory: Path, info: Mapping[str, Any], split: str
) -> list[Shard]:
    """Write `batches` to consecutive shards of `split`.

    If that produces fewer than `MIN_TASK_COUNT` shards, repartition the records so that they can be read in parallel.
    """

    shards, shard_indices, schema = [], count(), layout.schema
    with ExitStack() as exit_stack:
        writer = None
        for batch in batches:
            writer = writer or exit_stack.enter_context(
                ShardWriter(locate_shard(directory, info, split, next(shard_indices)))
            )
            writer.write_batch(batch, extract_headers(batch, schema), layout)
            if writer.byte_count >= TASK_BYTES:
                shards.append(writer.finish_shard())
                writer = None
        if writer:
            shards.append(writer.finish_shard())
    if not shards:
        raise DataError(
            f"split {split}: the generator yielded no episodes; expected at least one. "
            "Yield an episode, or remove the split."
        )
    if len(shards) >= MIN_TASK_COUNT:
        return shards
    sizes = np.concatenate([shard.framed_sizes for shard in shards])
    headers = concatenate_headers(shard.headers for shard in shards if shard.headers is not None)
    spooled_shards = [replace(shard, path=shard.path.rename(f"{shard.path}.spool")) for shard in shards]
    records = ([record] for shard in spooled_shards for record in shard.iter_records())
    repartitioned_shards, episode_ids = [], columns.concatenate_optional_arrays([shard.ids for shard in shards])
    for task in plan_write_tasks(np.arange(len(sizes)), sizes):
        with ShardWriter(locate_shard(directory, info, split, task.number)) as writer:
            for indices in split_into_batches(task.indices, sizes):
                writer.copy_records(
                    [next(records) for _ in indices],
                    headers[indices],
                    layout,
                    () if episode_ids is None else episode_ids[indices],
                )
            repartitioned_shards.append(writer.finish_shard())
    for shard in spooled_shards:
        shard.path.unlink()
    return repartitioned_shards
