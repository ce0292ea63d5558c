"""Conversion of a complete, uncompressed HDF5 file to gzip-compressed HDF5 or to .npz."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib import format as npy

from rlds_builders.episodes.schema import Array
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.storage import hdf5
from rlds_builders.storage.hdf5_writing import open_writable_file
from rlds_builders.threads import map_in_threads

_CHUNK_BYTES = 1 << 20


def has_compressed_arrays(path: Path) -> bool:
    """Return whether any array in the HDF5 or .npz file at `path` is compressed."""
    with path.open("rb") as stream:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(stream) as archive:
                return any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist())
        with h5py.File(stream, "r") as file:
            return bool(file.visititems(lambda _, item: getattr(item, "compression", None)))


def to_gzip(plain_path: Path, target: Path, threads: int) -> Path:
    """Copy the file at `plain_path` to `target` with gzip-compressed arrays.

    Delete `plain_path`, and return `target`.
    """
    with (
        h5py.File(plain_path, "r") as source_file,
        open_writable_file(target, create=True, track_order=True) as target_file,
    ):
        hdf5.write_attributes(target_file, hdf5.read_attributes(source_file))
        for key, member in hdf5.walk_group(source_file):
            if isinstance(member, h5py.Group):
                target_file.create_group(key, track_order=True)
            elif member.shape and member.size and not member.dtype.hasobject:
                _copy_array_with_gzip(member, target_file, key, threads)
            else:
                source_file.copy(member, target_file, key, without_attrs=True)
            hdf5.write_attributes(target_file[key], hdf5.read_attributes(member))
    plain_path.unlink()
    return target


def _copy_array_with_gzip(dataset: h5py.Dataset, file: h5py.File, key: str, threads: int) -> None:
    """Copy `dataset` to `file[key]`, compressing in `threads` threads. HDF5's own gzip filter is single-threaded."""
    import imagecodecs

    chunk_row_count = _count_chunk_rows(dataset)
    chunk_shape = (chunk_row_count, *dataset.shape[1:])
    compressed_dataset = file.create_dataset(key, dataset.shape, dataset.dtype, chunks=chunk_shape, compression="gzip")

    def compress_chunk(rows: Array) -> Any:
        return imagecodecs.deflate_encode(rows.tobytes().ljust(math.prod(chunk_shape) * rows.itemsize, b"\0"), level=1)

    for chunk_index, compressed_chunk in enumerate(map_in_threads(compress_chunk, _iter_chunks(dataset), threads)):
        compressed_dataset.id.write_direct_chunk(
            (chunk_index * chunk_row_count, *[0] * (len(chunk_shape) - 1)), compressed_chunk
        )


def can_store_in_npz(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject


def to_npz(plain_path: Path, target: Path, compress: bool, manifest: str | None) -> Path:
    """Copy the fixed-size arrays at `plain_path`, and `manifest`, to the .npz `target`. Delete `plain_path`."""
    compression_method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with (
        h5py.File(plain_path, "r") as source_file,
        zipfile.ZipFile(target, "w", compression_method, compresslevel=1) as archive,
    ):
        members = {key: member for key, member in hdf5.walk_group(source_file) if isinstance(member, h5py.Dataset)}
        if manifest:
            members[MANIFEST_KEY] = np.frombuffer(manifest.encode(), np.uint8)
        for key, member in members.items():
            if member.shape is not None and not member.dtype.hasobject:
                dtype_descriptor = npy.dtype_to_descr(npy.drop_metadata(member.dtype))
                with archive.open(f"{key}.npy", "w", force_zip64=True) as stream:
                    npy.write_array_header_1_0(
                        stream, {"descr": dtype_descriptor, "fortran_order": False, "shape": member.shape}
                    )
                    stream.writelines(chunk.tobytes() for chunk in _iter_chunks(member))
    plain_path.unlink()
    return target


def _count_chunk_rows(dataset: Any) -> int:
    row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    return max(1, min(len(dataset), _CHUNK_BYTES // max(1, row_bytes)))


def _iter_chunks(dataset: Any) -> Iterator[Array]:
    if not dataset.shape:
        yield dataset[...]
        return
    chunk_row_count = _count_chunk_rows(dataset)
    for start_row in range(0, len(dataset), chunk_row_count):
        yield dataset[start_row : start_row + chunk_row_count]
