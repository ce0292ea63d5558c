"""Conversion between columns and the Arrow arrays of LeRobot's data files."""

import io
import json
from collections.abc import Mapping
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa
from PIL import Image

from rlds_builders.converters import arrow_cells
from rlds_builders.episodes import arrow, columns
from rlds_builders.episodes.schema import Array, Field

_MAX_RANK = 5  # The limit of the Hugging Face `ArrayND` feature types.
_IMAGE_CELL = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def is_embedded_image(path: str, field: Field) -> bool:
    """Return whether `field` is stored as one image per row: an encoded image, or a depth map, which becomes TIFF."""
    if field.codec:
        return len(field.shape) <= 3 and field.dtype != "float32"
    is_single_channel = (
        len(field.shape) >= 2 and field.shape[2:] in ((), (1,)) and field.is_dense and 0 not in field.shape
    )
    return is_single_channel and field.dtype in ("uint16", "float32") and (field.image or "depth" in path.lower())


def is_tensor(field: Field) -> bool:
    return field.is_dense and len(field.shape) <= _MAX_RANK and 0 not in field.shape


def encode_arrow_column(path: str, field: Field, column: Array) -> Any:
    if is_embedded_image(path, field):
        encoded_images = column if field.codec else map(_encode_tiff, column)
        return pa.array([{"bytes": image, "path": None} for image in encoded_images], _IMAGE_CELL)
    if is_tensor(field):
        return to_tensor_cells(column)
    return arrow_cells.to_strings(field, column)


def to_tensor_cells(column: Array) -> Any:
    """Convert `column` to LeRobot's types: a scalar for shape (1,), and variable-length lists above rank 1."""
    is_scalar = column.shape[1:] == (1,)
    return arrow.from_numpy(column[:, 0] if is_scalar else column, is_fixed_size=column.ndim == 2)


def decode_arrow_column(path: str, field: Field, cells: Any) -> Array:
    shape = (len(cells), *field.resolve_shape(0))
    if is_embedded_image(path, field):
        encoded_images = columns.to_object_array(cells.field("bytes").to_pylist())
        return (
            encoded_images
            if field.codec
            else np.stack(list(map(imagecodecs.tiff_decode, encoded_images))).reshape(shape)
        )
    if is_tensor(field):
        return arrow.to_flat_numpy(cells).reshape(shape)
    return arrow_cells.from_strings(field, cells)


def build_table(cells: Mapping[str, Any], features: Mapping[str, Any], arrow_fields: Mapping[str, Any]) -> Any:
    """Return a table of `cells`, with the Hugging Face metadata for images and matrices, which LeRobot's tools require.

    A column that is in `arrow_fields` uses that Arrow field and its metadata instead.
    """

    def build_extension_metadata(key: str) -> dict[str, str] | None:
        if key not in features or not pa.types.is_list(cells[key].type):
            return None
        shape, dtype = features[key]["shape"], features[key]["dtype"]
        name = f"datasets.features.features.Array{len(shape)}DExtensionType"
        return {"ARROW:extension:name": name, "ARROW:extension:metadata": json.dumps([shape, dtype])}

    image_features = {key: {"_type": "Image"} for key, array in cells.items() if array.type == _IMAGE_CELL}
    fields = [
        arrow_fields.get(key) or pa.field(key, array.type, metadata=build_extension_metadata(key))
        for key, array in cells.items()
    ]
    return pa.table(dict(cells), pa.schema(fields, {"huggingface": json.dumps({"info": {"features": image_features}})}))


def _encode_tiff(depth: Array) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(depth.reshape(depth.shape[:2])).save(stream, "TIFF", compression="tiff_adobe_deflate")
    return stream.getvalue()
