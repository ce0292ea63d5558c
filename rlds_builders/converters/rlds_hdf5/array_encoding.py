"""The encoding of a field as an HDF5 array, as specified in docs/rlds-hdf5.md."""

from typing import Any

import h5py
import numpy as np

from rlds_builders.converters.flat_arrays import copy_column_if_view
from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field, is_in_group
from rlds_builders.errors import DataError, truncate_text
from rlds_builders.storage import hdf5
from rlds_builders.storage.hdf5_groups import from_vlen_bytes, is_valid_hdf5_path, to_vlen_bytes

VERSION = 1
OFFSETS = "episode_offsets"
EPISODES = "episodes"
SPLITS = "splits"
SHAPES = "shapes"
_ESCAPE_GROUP = "steps"
_BLOB_DTYPE = h5py.vlen_dtype(np.uint8)


def to_step_key(path: str) -> str:
    return f"{_ESCAPE_GROUP}/{path}" if is_in_group(path, OFFSETS, EPISODES, SPLITS, SHAPES, _ESCAPE_GROUP) else path


def to_step_path(key: str) -> str | None:
    """Return the path of the step field that the array `key` stores, or None if `key` is not a step field."""
    return None if is_in_group(key, OFFSETS, EPISODES, SPLITS, SHAPES) else key.removeprefix(f"{_ESCAPE_GROUP}/")


def can_store_field(path: str, field: Field) -> bool:
    return is_valid_hdf5_path(path) and not (field.is_ragged and (field.is_string or field.codec))


def create_array(file: h5py.File, key: str, field: Field, row_count: int) -> None:
    attributes: dict[str, Any] = {"image": True} if field.image else {}
    if field.codec or field.is_ragged:
        attributes |= {"dtype": field.dtype, "shape": [-1 if size is None else size for size in field.shape]}
    if field.codec:
        attributes["codec"] = field.codec
    if field.is_ragged:
        file.create_dataset(f"{SHAPES}/{key}", (row_count, len(field.shape)), np.int64)
    dtype = field.dtype if field.is_dense else h5py.string_dtype() if field.dtype == TEXT else _BLOB_DTYPE
    shape = () if field.is_ragged else field.row_shape
    file.create_dataset(key, (row_count, *shape), dtype).attrs.update(attributes)


def write_column(file: h5py.File, key: str, field: Field, first_row: int, column: Array) -> None:
    row_slice = np.s_[first_row : first_row + len(column)]
    encoded_column: Any = column
    if not column.size:
        return
    if field.is_ragged:
        file[f"{SHAPES}/{key}"][row_slice] = [row.shape for row in column]
        encoded_column = to_vlen_bytes(row.tobytes() for row in column)
    elif field.dtype == TEXT:
        encoded_column = hdf5.to_hdf5_value(column)
    elif not field.is_dense:
        encoded_column = to_vlen_bytes(column.flat).reshape(column.shape)
    file[key].write_direct(np.ascontiguousarray(encoded_column), dest_sel=row_slice)


def infer_field(dataset: h5py.Dataset) -> Field:
    attributes, shape = hdf5.read_attributes(dataset), dataset.shape[1:]
    is_image = bool(np.any(attributes.get("image", False)))
    if string_info := h5py.check_string_dtype(dataset.dtype):
        return Field(TEXT if string_info.length is None and string_info.encoding == "utf-8" else BYTES, shape)
    if dataset.dtype != object:
        return Field(dataset.dtype.name, shape, is_image)
    if h5py.check_vlen_dtype(dataset.dtype) != np.uint8:
        raise DataError(
            "expected numbers, text or rows of uint8, found variable-length data of type "
            f"{h5py.check_vlen_dtype(dataset.dtype)}. Store the rows as uint8, or skip the array with the "
            "option ignore."
        )
    if "shape" not in attributes:
        return Field(BYTES, shape)
    try:
        sizes = tuple(None if size < 0 else int(size) for size in attributes["shape"])
        return Field(attributes["dtype"], sizes, is_image, attributes.get("codec"))
    except (KeyError, TypeError, ValueError):
        attributes_text = truncate_text(repr({name: attributes.get(name) for name in ("dtype", "shape")}))
        raise DataError(
            f"expected the attributes dtype (a name) and shape (a list of integers), found {attributes_text}. Correct "
            "the array's attributes."
        ) from None


def decode_column(rows: Array, field: Field, shapes: Array | None) -> Array:
    """Convert the stored `rows` to a column of `field`. For a ragged field, `shapes` has the shape of each row."""
    if shapes is not None:
        try:
            pairs = zip(rows, shapes, strict=True)
            return columns.to_object_array(row.view(field.dtype).reshape(shape) for row, shape in pairs)
        except (ValueError, TypeError) as error:
            raise DataError(
                f"the row sizes do not match the shapes in the group {SHAPES} for dtype {field.dtype} ({error}). "
                "Correct the shapes, or export the dataset again."
            ) from None
    column = value_conversion.as_column(rows)
    if field.is_dense:
        return copy_column_if_view(column)
    return column if field.dtype == TEXT else from_vlen_bytes(column)
