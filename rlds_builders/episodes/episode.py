"""`Episode`, the user-facing view of one episode, and its lazily decoded image arrays."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field, Schema, nest_by_path, select_by_prefix
from rlds_builders.errors import format_count, truncate_text


class FrameArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An image column that behaves like an array of pixels and decodes only the frames that are indexed.

    If `lazy` is true, indexing several steps returns another `FrameArray` and decodes nothing.
    """

    def __init__(self, encoded_images: Array, field: Field, lazy: bool = False) -> None:
        self.encoded = encoded_images
        self.field = field
        self.shape = (len(encoded_images), *field.shape)
        self.ndim = len(self.shape)
        self.dtype = np.dtype(field.dtype)
        self.modified_pixels: Array | None = None  # All frames, decoded on the first assignment.
        self._is_lazy = lazy

    def __len__(self) -> int:
        return len(self.encoded)

    def __iter__(self) -> Iterator[Array]:
        if self.field.codec == LAZY_CODEC and self.modified_pixels is None:
            return map(_as_read_only, images.iter_pixels(self.encoded, self.field))
        return (self[step_index] for step_index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if self.modified_pixels is not None:
            return self.modified_pixels[index]
        step_index, *pixel_index = index if isinstance(index, tuple) else (index,)
        if isinstance(step_index, int | np.integer):
            pixels = images.decode_column(self.encoded[[int(step_index)]], self.field)[0]
            return (_as_read_only(pixels) if self.field.codec == LAZY_CODEC else pixels)[*pixel_index]
        if not (isinstance(step_index, slice) or (np.ndim(step_index) == 1 and not pixel_index)):
            return np.asarray(self)[index]
        if self._is_lazy and not pixel_index:
            return FrameArray(self.encoded[step_index], self.field, lazy=True)
        return images.decode_column(self.encoded[step_index], self.field)[:, *pixel_index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._materialize_pixels()[index] = value

    def _materialize_pixels(self) -> Array:
        self.modified_pixels = np.asarray(self)
        return self.modified_pixels

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.modified_pixels is not None:
            return self.modified_pixels.astype(dtype or self.modified_pixels.dtype, copy=bool(copy))
        pixels = images.decode_column(self.encoded, self.field)
        if pixels.dtype == object and len({frame.shape for frame in pixels}) == 1:
            pixels = np.stack(list(pixels))
        return np.asarray(pixels, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(
                operand._materialize_pixels() if isinstance(operand, FrameArray) else operand
                for operand in options["out"]
            )
        return getattr(ufunc, method)(
            *(np.asarray(operand) if isinstance(operand, FrameArray) else operand for operand in inputs), **options
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} of {self.field})"


def _as_read_only(pixels: Array) -> Array:
    """Return a read-only view of `pixels`, because a write to a temporarily decoded frame would be lost."""
    pixels = pixels.view()
    pixels.flags.writeable = False
    return pixels


class Episode:
    """One episode. `episode.steps["reward"]` is an array over time; `episode["episode_id"]` is an episode field."""

    def __init__(self, batch: EpisodeBatch, schema: Schema, lazy: bool = False) -> None:
        self.batch = batch  # `batch` contains only this episode.
        self.schema = schema
        self._is_lazy = lazy

    @cached_property
    def steps(self) -> dict[str, Any]:
        """The step fields, nested as stored, each with a time axis."""
        return nest_by_path(_wrap_image_columns(self.batch.steps, self.schema.steps, self._is_lazy), self.schema.steps)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The episode fields, nested as stored."""
        episode_columns = _wrap_image_columns(self.batch.episode, self.schema.episode)
        return nest_by_path({path: column[0] for path, column in episode_columns.items()}, self.schema.episode)

    def __getitem__(self, key: str | slice) -> Any:
        """Return the field at the path `key`, or an episode with only those steps if `key` is a slice."""
        if isinstance(key, slice):
            return self._slice_steps(key)
        if not isinstance(key, str):
            raise TypeError(
                f"An episode index must be a field name or a slice, not {key!r}. For a step, use "
                'episode.steps["action"][t].'
            )
        node: Any = {**self.metadata, "steps": self.steps}
        path = key
        while path not in node:
            group, slash, path = path.partition("/")
            if not slash or not isinstance(node := node.get(group), dict):
                raise KeyError(self._describe_missing_field(key))
        return node[path]

    def _describe_missing_field(self, path: str) -> str:
        if select_by_prefix(self.schema.steps, path):
            keys = "".join(f'["{name}"]' for name in path.split("/"))
            return f"{path} is a step field: use episode.steps{keys}"
        field_keys = truncate_text(", ".join(self.schema.get_fields_by_key()), 600)
        return f"There is no field {path}. The fields are: {field_keys}"

    def _slice_steps(self, rows: slice) -> "Episode":
        def slice_node(node: Any) -> Any:
            """Slice a node of `steps` and not the batch, so that the user's assignments are preserved."""
            if isinstance(node, dict):
                return {name: slice_node(member) for name, member in node.items()}
            is_encoded = isinstance(node, FrameArray) and node.modified_pixels is None
            return FrameArray(node.encoded[rows], node.field, self._is_lazy) if is_encoded else node[rows]

        steps = {path: column[rows] for path, column in self.batch.steps.items()}
        batch = dataclasses.replace(self.batch, lengths=np.array([len(range(len(self))[rows])]), steps=steps)
        sliced_episode = Episode(batch, self.schema, self._is_lazy)
        sliced_episode.steps, sliced_episode.metadata = slice_node(self.steps), dict(self.metadata)
        return sliced_episode

    def __len__(self) -> int:
        return int(self.batch.lengths[0])

    def __repr__(self) -> str:
        return f"Episode({format_count(len(self), 'step')} of {truncate_text(', '.join(self.steps), 160)})"


def _wrap_image_columns(
    columns_by_path: dict[str, Array], fields: dict[str, Field], lazy: bool = False
) -> dict[str, Any]:
    return {
        path: FrameArray(column, fields[path], lazy) if fields[path].codec else column
        for path, column in columns_by_path.items()
    }
