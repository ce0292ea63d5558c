"""Multithreaded decoding and resizing of the images in gathered samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlds_builders.episodes import columns, images
from rlds_builders.episodes.frame_readers import FrameReader, FrameReference
from rlds_builders.episodes.schema import Array, Field, Schema, select_by_prefix
from rlds_builders.errors import UsageError, add_error_context
from rlds_builders.loading.options import LoaderOptions, require_integer, require_pair
from rlds_builders.threads import run_in_background

ImageSize = tuple[int, int]

_TASK_BYTES = 1 << 20  # Decoded bytes per task, which amortizes the cost of dispatching a task to a thread.
_FRAMES_PER_JOB = 32  # Adjacent frames share a job, so that their video GOP is decoded only once.


def resolve_image_sizes(stored_schema: Schema, options: LoaderOptions) -> dict[str, ImageSize]:
    """Return the (height, width) that `options.image_size` requests for each matching field of `stored_schema`."""
    requested_size, fields = options.image_size, stored_schema.episode | stored_schema.steps
    if requested_size is None:
        return {}
    sizes: dict[str, ImageSize] = {}
    for name, size in sorted(requested_size.items()) if isinstance(requested_size, Mapping) else [("", requested_size)]:
        height, width = (
            require_integer("image_size", dimension)
            for dimension in require_pair("image_size", size, "(height, width)")
        )
        paths = [
            path
            for path, field in (select_by_prefix(fields, name) if name else fields).items()
            if field.image or (path == name and field.is_dense and len(field.shape) > 1)
        ]
        if not paths:
            raise UsageError(
                f"image_size matches no image field in {name or 'the loaded fields'}. The loaded fields are: "
                f"{', '.join(fields)}. Select an image field with fields=, or remove the unmatched size from "
                "image_size."
            )
        sizes |= dict.fromkeys(paths, (height, width))
    return sizes


def to_image_objects(column: Array, field: Field) -> Array:
    """Return the pixels in `column` of `field` as one object per image, so that gathering rows copies no pixels."""
    leading_axis_count = column.ndim - len(field.image_shape)
    if not field.is_ragged:
        flat_images = column.reshape(-1, *column.shape[leading_axis_count:])
        return columns.to_object_array(image.copy() for image in flat_images).reshape(column.shape[:leading_axis_count])
    return columns.to_object_array(map(columns.to_object_array, column)) if len(field.shape) > 3 else column


@dataclass
class _DecodeJob:
    """A job that decodes `image_source`: an encoded image, a pixel array, or several frames of a `FrameReader`."""

    image_source: Any
    path: str
    field: Field
    size: ImageSize | None
    destinations: dict[int, list[tuple[Array, int]]]  # The output arrays and rows of each frame, by frame index.

    def run(self) -> None:
        indices, raw_images = sorted(self.destinations), [self.image_source]
        if isinstance(self.image_source, FrameReader):
            raw_images = self.image_source.read_encoded_images(np.array(indices)) or list(
                self.image_source.fetch_frames(np.array(indices), self.size)
            )
        for index, pixels in zip(indices, map(self._decode_and_resize, raw_images), strict=True):
            for array, row in self.destinations[index]:
                array[row] = pixels

    def _decode_and_resize(self, image: Any) -> Array:
        if self.size is None:
            return images.decode_image(image, self.field) if isinstance(image, bytes) else image
        from rlds_builders.episodes import image_resize

        if isinstance(image, bytes):
            return image_resize.decode_resized_image(image, self.field, self.size)
        return image_resize.resize_image(image, self.size)


class BatchImageDecoder:
    """Decodes the images of one group of samples. An image in several windows, stacks or fields is decoded once."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[int, int, ImageSize | None, Any], _DecodeJob] = {}
        self._pixel_bytes = 0

    def add_images(self, flat_images: Array, path: str, field: Field, size: ImageSize | None) -> Array:
        """Schedule `flat_images` of `field` for decoding at `size`, and return the array that will receive the pixels.

        If the decoded shape varies, the returned array has one object per image.
        """
        shape: Any = get_resized_field(field, size).image_shape
        pixels = (
            np.empty(len(flat_images), object) if None in shape else np.empty((len(flat_images), *shape), field.dtype)
        )
        self._pixel_bytes += len(flat_images) * field.replace(codec=None).row_bytes
        for row, image in enumerate(flat_images):
            image_source, frame_index = (
                (image.frame_reader, image.index) if isinstance(image, FrameReference) else (image, 0)
            )
            if (key := (id(image_source), frame_index // _FRAMES_PER_JOB, size, field.shape)) not in self._jobs:
                self._jobs[key] = _DecodeJob(image_source, path, field, size, {})
            self._jobs[key].destinations.setdefault(frame_index, []).append((pixels, row))
        return pixels

    def start_decode_tasks(self, source_path: object) -> list[Callable[[], None]]:
        """Run the jobs on background threads, and return one wait function per task. `source_path` prefixes errors."""
        jobs = list(self._jobs.values())
        task_count = min(len(jobs), 1 + self._pixel_bytes // _TASK_BYTES)
        return [
            run_in_background(partial(_run_decode_jobs, jobs[task_index::task_count], source_path))
            for task_index in range(task_count)
        ]


def get_resized_field(field: Field, size: ImageSize | None) -> Field:
    return field.replace(shape=(*field.shape[:-3], *size, *field.image_shape[2:])) if size else field


def _run_decode_jobs(jobs: list[_DecodeJob], source_path: object) -> None:
    for job in jobs:
        with add_error_context(f"{source_path}: field {job.path}"):
            job.run()
