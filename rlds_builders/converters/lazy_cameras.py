"""Lazy camera fields for sinks that store pixels, so that frames are decoded only when they are written."""

import dataclasses

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.frame_readers import ArrayFrameReader, FrameReference
from rlds_builders.episodes.headers import OUTCOME_GROUPS
from rlds_builders.episodes.schema import Array, Schema, is_in_group
from rlds_builders.formats.patch import Patch


class LazyCameras:
    """The step fields of `output_schema` that are one fixed-size image per step, stored as pixels."""

    def __init__(self, source_schema: Schema, output_schema: Schema) -> None:
        self.fields = {
            path: source_schema.steps[path].as_lazy()
            for path, field in output_schema.steps.items()
            if images.is_single_image(field) and field.is_dense and not is_in_group(path, *OUTCOME_GROUPS)
        }
        # The schema to request from the source.
        self.schema = dataclasses.replace(output_schema, steps=output_schema.steps | self.fields)

    def read_pixels(self, path: str, column: Array) -> Array:
        """Return the pixels of the lazy `column` at `path`. Consecutive frames of an in-memory array are not copied."""
        frame_reader = column[0].frame_reader if len(column) and isinstance(column[0], FrameReference) else None
        if isinstance(frame_reader, ArrayFrameReader) and isinstance(frame_reader.pixels, np.ndarray):
            row_range = range(column[0].index, column[0].index + len(column))
            if all(
                frame == FrameReference(frame_reader, row_index)
                for frame, row_index in zip(column, row_range, strict=True)
            ):
                return frame_reader.pixels[row_range.start : row_range.stop]
        return images.decode_column(column, self.fields[path])

    def decode_patch(self, patch: Patch) -> Patch:
        """Return `patch` with decoded frames. Black frames are dropped, because a missing frame is read as black."""
        steps = dict(patch.steps)
        for path in self.fields.keys() & steps.keys():
            row_indices, column = steps[path]
            is_nonzero = np.array(
                [pixels.tobytes().strip(b"\0") != b"" for pixels in images.iter_pixels(column, self.fields[path])]
            )
            steps[path] = row_indices[is_nonzero], self.read_pixels(path, column[is_nonzero])
        return Patch(
            patch.headers, {path: row_patch for path, row_patch in steps.items() if len(row_patch[0])}, patch.episode
        )
