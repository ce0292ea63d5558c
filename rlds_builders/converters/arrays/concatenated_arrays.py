"""Several HDF5, `.npz` or Zarr files as one container, so that an episode can continue in the next file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import typed_json

if TYPE_CHECKING:
    from rlds_builders.converters.arrays.containers import ContainerFactory


class ConcatenatedArrays:
    """A container that concatenates the per-step arrays of `files`. Every other array must be equal in all files."""

    def __init__(self, files: Sequence[Path], openers: Sequence["ContainerFactory"]) -> None:
        self._files, self._openers = files, openers
        first_container = openers[0]()
        self.ignored_keys, self.pickled_keys, self._attributes = (
            first_container.ignored_keys,
            first_container.pickled_keys,
            first_container.read_attributes(),
        )
        file_types = [reopen().types for reopen in openers]
        for file, array_types in zip(files, file_types, strict=True):
            if key := min(array_types.keys() ^ first_container.types.keys(), default=None):
                raise DataError(
                    f"{file}: the key {key!r} is in only one of this file and {files[0].name}; expected the same "
                    f"keys in both. {_format_remedy(key)}"
                )
        row_counts = [_count_rows(array_types) for array_types in file_types]
        self._row_offsets = np.cumsum([0, *row_counts])
        self._constants: dict[str, Any] = {}
        self.types = dict(first_container.types)
        for key, (shape, _) in first_container.types.items():
            if [array_types[key][0] for array_types in file_types] == [
                (row_count, *shape[1:]) for row_count in row_counts
            ]:
                dtype = np.result_type(*(array_types[key][1] for array_types in file_types))
                self.types[key] = (int(self._row_offsets[-1]), *shape[1:]), dtype
            else:
                self._constants[key] = first_container.read_value(key)
        for file, reopen in zip(files[1:], openers[1:], strict=True):
            self._require_same_constants(file, reopen)

    def _require_same_constants(self, file: Path, reopen: "ContainerFactory") -> None:
        for key, expected_value in self._constants.items():
            if not typed_json.is_equal(reopen().read_value(key), expected_value):
                raise DataError(
                    f"{file}: array {key!r} with shape {reopen().types[key][0]} differs from that in "
                    f"{self._files[0].name}; expected the same value or one row per step. {_format_remedy(key)}"
                )
        if not typed_json.is_equal(attributes := reopen().read_attributes(), self._attributes):
            self._attributes = self._attributes | {f"{file.name}:{key}": value for key, value in attributes.items()}

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        if key in self._constants:
            return self._openers[0]().read_rows(key, start, stop)
        offsets, segments = self._row_offsets.tolist(), list[Array]()
        first_index = min(int(np.searchsorted(offsets, start, "right")) - 1, len(self._files) - 1)
        for index in range(first_index, len(self._files)):
            if segments and offsets[index] >= stop:
                break
            file_start, file_stop = max(start - offsets[index], 0), min(stop, offsets[index + 1]) - offsets[index]
            with add_error_context(self._files[index]):
                segments.append(self._openers[index]().read_rows(key, file_start, file_stop))
        rows = np.concatenate(segments)
        return rows.astype(self.types[key][1], copy=False) if rows.dtype.kind in "biuf" else rows

    def read_value(self, key: str) -> Any:
        return self._constants[key] if key in self._constants else self.read_rows(key, 0, int(self._row_offsets[-1]))

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return self._attributes


def _format_remedy(key: str) -> str:
    return (
        f"Pass {format_options({'ignore': key})} to omit it, or {format_options({'join_files': False})} to read each "
        "file's episodes separately."
    )


def _count_rows(array_types: Any) -> int:
    """Return the most common length among the arrays in `array_types`."""
    lengths = [shape[0] for shape, _ in array_types.values() if shape]
    return int(max(lengths, key=lengths.count, default=0))
