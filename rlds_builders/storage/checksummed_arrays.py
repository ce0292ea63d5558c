"""Array files with a checksum, for indexes in which one flipped bit would change a length or an offset."""

import io
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rlds_builders.storage.paths import write_atomically


def save_checksummed_arrays(path: Path, arrays: Iterable[np.ndarray]) -> None:
    """Write `arrays` to `path` as concatenated `.npy` files, followed by a checksum that NumPy ignores."""
    content = io.BytesIO()
    for array in arrays:
        np.lib.format.write_array(content, array, allow_pickle=False)
    with write_atomically(path) as file:
        file.write(content.getvalue() + _compute_checksum(content.getvalue()))


def load_checksummed_arrays(path: Path) -> list[np.ndarray]:
    """Return the arrays at `path`. Raise `ValueError` if the checksum does not match."""
    file_bytes = path.read_bytes()
    if file_bytes[-4:] != _compute_checksum(file_bytes[:-4]):
        raise ValueError(f"{path} fails its checksum: the file is corrupt. Delete or replace it.")
    content, arrays = io.BytesIO(file_bytes), []
    while content.tell() < len(file_bytes) - 4:
        arrays.append(np.lib.format.read_array(content, allow_pickle=False))
    return arrays


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
