"""Incremental reading of the arrays in an .npz file, without unpickling."""

import math
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from rlds_builders.errors import add_error_context, create_read_error, reraise_storage_error, translate_parse_errors
from rlds_builders.storage.metadata_limit import compute_array_bytes
from rlds_builders.storage.paths import is_local

# A corrupt .npy header raises `TokenError` or `SyntaxError`.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError)
_END_RECORD_BYTES = 22


class NpzArrays:
    """The arrays of an .npz file. A zip member is fast to read only sequentially, so each one's stream stays open."""

    def __init__(self, path: Path, is_requested: Callable[[str], bool] = lambda key: True) -> None:
        self.types: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self._streams: dict[str, tuple[Any, int]] = {}
        # Fortran-order arrays, which are read whole on first access.
        self._column_major_arrays: dict[str, np.ndarray | None] = {}
        self.ignored_keys: list[str] = []
        self.pickled_keys: list[str] = []  # Skipped, because unpickling would execute code.
        self._lock = threading.Lock()
        self._archive = _open_zip(path)
        with add_error_context(path), translate_parse_errors(*_ZIP_ERRORS):
            for name in filter(lambda name: name.endswith(".npy"), self._archive.namelist()):
                if is_requested(key := name.removesuffix(".npy")):
                    self._open_member(key)
                else:
                    self.ignored_keys.append(key)

    def _open_member(self, key: str) -> None:
        stream = self._archive.open(f"{key}.npy")
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_column_major, dtype = read_header(stream)
        if dtype.hasobject:
            self.pickled_keys.append(key)
            return
        if stream.tell() + compute_array_bytes(shape, dtype) != self._archive.getinfo(f"{key}.npy").file_size:
            raise zipfile.BadZipFile(
                f"{key} has {self._archive.getinfo(f'{key}.npy').file_size - stream.tell():,} bytes of data; "
                f"expected {compute_array_bytes(shape, dtype):,} for {dtype} {shape}"
            )
        self.types[key] = shape, dtype
        self._streams[key] = stream, stream.tell()
        if is_column_major:
            self._column_major_arrays[key] = None

    def read_rows(self, key: str, start: int, stop: int) -> np.ndarray:
        if key in self._column_major_arrays:
            if (full_array := self._column_major_arrays[key]) is None:
                full_array = self._column_major_arrays[key] = self.read_value(key)
            return np.ascontiguousarray(full_array[start:stop])
        (shape, dtype), (stream, header_bytes) = self.types[key], self._streams[key]
        row_bytes, row_count = math.prod(shape[1:]) * dtype.itemsize, min(stop, shape[0]) - start
        with self._lock, add_error_context(key), translate_parse_errors(*_ZIP_ERRORS):
            stream.seek(header_bytes + start * row_bytes)
            return np.frombuffer(bytearray(stream.read(row_count * row_bytes)), dtype).reshape(row_count, *shape[1:])

    def read_value(self, key: str) -> Any:
        with add_error_context(key), translate_parse_errors(*_ZIP_ERRORS), self._archive.open(f"{key}.npy") as stream:
            array = npy.read_array(stream, allow_pickle=False)
        return array[()] if array.ndim == 0 and np.asarray(array[()]).dtype == array.dtype else array

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return {}


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path if is_local(path) else path.open("rb"))
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        reraise_storage_error(error)
        raise create_read_error(path, "the .npz file is truncated or corrupt. Copy or download it again.") from None
    with add_error_context(path), translate_parse_errors(*_ZIP_ERRORS):
        _check_central_directory(archive, path)
    return archive


def _check_central_directory(archive: zipfile.ZipFile, path: Path) -> None:
    """Validate the central directory of `archive`. It has no checksum, so corruption would silently hide an array."""
    members = archive.infolist()
    for member in members:
        if not member.filename.endswith(".npy"):
            archive.open(member).close()  # Opening `member` compares its name with the name in its local header.
    with path.open("rb") as file:
        file.seek(-_END_RECORD_BYTES - len(archive.comment), 2)
        end_record = file.read(_END_RECORD_BYTES)
    entry_count = int.from_bytes(end_record[10:12], "little")
    if end_record.startswith(b"PK\x05\x06") and entry_count not in (len(members), 0xFFFF):
        raise zipfile.BadZipFile(
            f"its directory lists {len(members)} arrays; expected {entry_count}, as its end record declares"
        )


def list_array_keys(path: Path) -> set[str]:
    with _open_zip(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}
