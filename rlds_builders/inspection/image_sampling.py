"""Decodes every image once, and keeps only a sample of its pixel values for the checks."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.frame_readers import FrameReference
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import DataError
from rlds_builders.inspection import validity_checks
from rlds_builders.inspection.findings import Finding

_SAMPLES_PER_FRAME = 2048


def decode_and_sample_images(
    batch: EpisodeBatch, schema: Schema, headers: Array
) -> tuple[dict[str, Array], list[Finding]]:
    """Decode the image fields of `batch`. Return each camera's pixel samples, and the findings for invalid images."""
    pixel_samples = {}
    findings: list[Finding] = []
    for path, field in schema.steps.items():
        if not field.codec:
            continue
        errors_by_row: dict[int, str] = {}
        decoded_frames = _iter_decoded_frames(batch.steps[path], field, errors_by_row)
        if field.is_float and not field.row_shape:
            min_max_values = np.array([(pixels.min(), pixels.max()) for pixels in decoded_frames]).reshape(-1, 2)
            min_max_batch = EpisodeBatch(batch.lengths, batch.steps | {path: min_max_values}, {}, batch.indices)
            findings += validity_checks.check_numeric_values(
                min_max_batch, Schema({path: Field(field.dtype, (2,))}), headers
            )
        else:
            pixel_samples[path] = np.empty((len(batch.steps[path]), _SAMPLES_PER_FRAME), field.dtype)
            for row, pixels in zip(pixel_samples[path], decoded_frames, strict=True):
                pixels.take(_compute_sample_indices(pixels.size), out=row, mode="clip")
        for cause in dict.fromkeys(errors_by_row.values()):
            rows = np.array([row for row, message in errors_by_row.items() if message == cause])
            findings += Finding.from_step_rows("error", "values", f"field {path}: {cause}", batch, rows)
    return pixel_samples, findings


def _iter_decoded_frames(column: Array, field: Field, errors_by_row: dict[int, str]) -> Iterator[Array]:
    """Yield the pixels of each row of `column`.

    For an encoded image that fails to decode, store the message in `errors_by_row` and yield a black pixel.
    """
    row = 0
    while row < len(column):
        try:
            for pixels in (
                _validate_image_stacks(column[row:], field)
                if field.row_shape
                else images.iter_pixels(column[row:], field)
            ):
                yield pixels
                row += 1
        except DataError as error:
            # For a `FrameReference`, the corrupt data is in the frame reader's file, which `error` already names.
            if isinstance(column[row], FrameReference):
                raise
            errors_by_row[row] = str(error)
            yield np.zeros(1, field.dtype)
            row += 1


def _validate_image_stacks(column: Array, field: Field) -> Iterator[Array]:
    """Decode each row of a `column` with several images per step, and yield a one-pixel placeholder per row.

    No check uses the pixels of such a column.
    """
    for row in range(len(column)):
        images.decode_column(column[row : row + 1], field)
        yield np.zeros(1, field.dtype)


@lru_cache(16)
def _compute_sample_indices(size: int) -> Array:
    """Return low-discrepancy indices below `size`. A fixed stride could sample only some columns or one channel."""
    golden_ratio = (5**0.5 - 1) / 2
    return np.sort((np.arange(_SAMPLES_PER_FRAME) * golden_ratio % 1 * size).astype(np.intp))
