"""Opening of HDF5 files for writing, so that a full disk raises a single `OSError`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
from h5py import h5f, h5p


@contextmanager
def open_writable_file(
    path: Path, *, create: bool = False, track_order: bool = False, many_groups: bool = False
) -> Iterator[h5py.File]:
    """Open the HDF5 file at `path` for writing. If `create` is true, it is created or truncated.

    `track_order` preserves the order of the root's members. `many_groups` selects a file format in which adding a group
    stays fast as their count grows.
    """
    access_properties, creation_properties = h5p.create(h5p.FILE_ACCESS), h5p.create(h5p.FILE_CREATE)
    # Disable buffering: h5py cannot raise when it flushes a collected dataset, and libhdf5 then crashes at exit.
    access_properties.set_sieve_buf_size(0)
    access_properties.set_libver_bounds(h5f.LIBVER_V18 if many_groups else h5f.LIBVER_EARLIEST, h5f.LIBVER_LATEST)
    if many_groups:
        access_properties.set_meta_block_size(64 << 10)  # Adjacent object headers need fewer writes.
    creation_properties.set_obj_track_times(False)
    if track_order:
        creation_properties.set_link_creation_order(h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED)
        creation_properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED)
    name = os.fsencode(path)
    try:
        file = h5py.File(
            h5f.create(name, h5f.ACC_TRUNC, creation_properties, access_properties)
            if create
            else h5f.open(name, h5f.ACC_RDWR, access_properties)
        )
        try:
            yield file
        except BaseException:
            with suppress(OSError, RuntimeError):
                file.close()
            raise
        file.close()
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        if not (errno_match := re.search(r"errno = (\d+)", str(error))):
            raise
        raise OSError(int(errno_match[1]), os.strerror(int(errno_match[1]))) from None
