"""Text files that may be compressed, as pandas writes them for a name such as `rollouts.csv.gz`."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path

from rlds_builders.errors import create_read_error

_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
COMPRESSION_SUFFIXES = tuple(_DECOMPRESSORS)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _DECOMPRESSORS


def get_content_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a compression suffix: `.csv` for `a.csv.gz`."""
    return Path(path.stem if is_compressed(path) else path.name).suffix.lower()


def read_decompressed_bytes(path: Path) -> bytes:
    content = path.read_bytes()
    if not is_compressed(path):
        return content
    try:
        return _DECOMPRESSORS[path.suffix.lower()](content)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise create_read_error(
            path,
            f"expected {path.suffix} data, found a corrupt or truncated file ({error}). Copy or download it again.",
        ) from None
