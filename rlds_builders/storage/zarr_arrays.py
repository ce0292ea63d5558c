"""Reading of the arrays in a Zarr store, version 2 or 3, in a directory or a zip file."""

import json
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.errors import DataError, add_error_context, import_extra, translate_parse_errors
from rlds_builders.storage.npz import is_zip
from rlds_builders.storage.paths import is_local
from rlds_builders.storage.row_groups import RowGroupCache, concatenate_slices

GROUP_MARKER_FILES = (".zgroup", "zarr.json")
_MIN_ROW_GROUP_BYTES = 4 << 20  # The overhead of one call into zarr is about the time to decode this many bytes.
_MAX_DEPTH = 32


def is_zarr(path: Path) -> bool:
    return _find_root_group(path) is not None


def _find_root_group(path: Path) -> Any:
    """Return the directory of the root group in `path`, or None. In a zip file, it may be a top-level directory."""
    candidates: list[Any] = [path] if path.is_dir() else []
    if path.is_file() and path.suffix.lower() == ".zip" and is_zip(path):
        with add_error_context(path), translate_parse_errors(zipfile.BadZipFile):
            archive = zipfile.Path(path if is_local(path) else path.open("rb"))
        candidates = [archive, *(entry for entry in archive.iterdir() if entry.is_dir())]
    return next(
        (candidate for candidate in candidates if any((candidate / marker).exists() for marker in GROUP_MARKER_FILES)),
        None,
    )


class _ZarrFileMapping(dict[str, Any]):
    """A mapping that reads a store's files through its path, so URLs and remote zip files need no special store."""

    def __init__(self, root: Any, as_buffer: Callable[[bytes], Any]) -> None:
        self._root, self._as_buffer = root, as_buffer

    def __missing__(self, key: str) -> Any:
        try:
            return self._as_buffer((self._root / key).read_bytes())
        except FileNotFoundError:
            raise KeyError(key) from None


class ZarrArrays:
    def __init__(self, path: Path, is_requested: Callable[[str], bool]) -> None:
        zarr, root = import_extra("zarr", "zarr"), _find_root_group(path)
        if root is None:
            raise DataError(
                f"{path}: expected a Zarr group, found no {' or '.join(GROUP_MARKER_FILES)}. Pass the root "
                "directory of the store."
            )
        self.ignored_keys: list[str] = []
        self.pickled_keys: list[str] = []
        self._nodes: dict[str, Any] = {}
        with add_error_context(path), translate_parse_errors(zipfile.BadZipFile):
            store = zarr.storage.MemoryStore(
                _ZarrFileMapping(root, import_extra("zarr.buffer.cpu", "zarr").Buffer.from_bytes), read_only=True
            )
            root_group = zarr.open_group(store, mode="r", use_consolidated=False)
            self._nodes["/"] = root_group
            for key, codecs in self._walk_nodes(root, "", is_requested):
                if "pickle" in codecs:  # Opening the array would load that codec, and reading it would execute code.
                    self.pickled_keys.append(key)
                    continue
                if "imagecodecs_" in codecs:
                    _register_image_codecs()
                with add_error_context(key), translate_parse_errors():
                    self._nodes[key] = root_group[key]
        arrays = {key: node for key, node in self._nodes.items() if isinstance(node, zarr.Array)}
        self.types = {key: (array.shape, _to_numpy_dtype(array.dtype)) for key, array in arrays.items()}
        self._row_groups: dict[str, RowGroupCache] = {}

    def _walk_nodes(
        self, directory: Any, prefix: str, is_requested: Callable[[str], bool]
    ) -> Iterator[tuple[str, str]]:
        """Yield the key of each group and array below `directory`, and the `repr` of its codec configuration."""
        for member in sorted((entry for entry in directory.iterdir() if entry.is_dir()), key=lambda entry: entry.name):
            key, metadata_files = prefix + member.name, (member / name for name in (".zarray", *GROUP_MARKER_FILES))
            if (metadata_file := next((entry for entry in metadata_files if entry.exists()), None)) is None:
                continue
            if not is_requested(key):
                self.ignored_keys.append(key)
                continue
            metadata = json.loads(metadata_file.read_bytes())
            yield key, repr([metadata.get(name) for name in ("compressor", "filters", "codecs")])
            if "shape" not in metadata:
                if key.count("/") >= _MAX_DEPTH:
                    raise DataError(
                        f"{key}: nested over {_MAX_DEPTH} levels deep, which is the limit for Zarr groups. Reduce "
                        "the nesting, or remove any cyclic link."
                    )
                yield from self._walk_nodes(member, f"{key}/", is_requested)

    def read_rows(self, key: str, start: int, stop: int) -> np.ndarray:
        array, (shape, dtype) = self._nodes[key], self.types[key]
        chunk_bytes = array.chunks[0] * math.prod(shape[1:]) * dtype.itemsize
        group_size = array.chunks[0] * max(1, _MIN_ROW_GROUP_BYTES // max(1, chunk_bytes))
        row_groups = self._row_groups.setdefault(key, RowGroupCache(range(0, shape[0], group_size)))
        slices = row_groups.read_slices(
            start, stop, lambda index: self._read_array(key, slice(index * group_size, (index + 1) * group_size))
        )
        return concatenate_slices(slices) if slices else np.zeros((0, *shape[1:]), dtype)

    def read_value(self, key: str) -> Any:
        return self._read_array(key, ...)[()]

    def _read_array(self, key: str, rows: Any) -> np.ndarray:
        with add_error_context(key), translate_parse_errors(zipfile.BadZipFile):
            return np.asarray(self._nodes[key][rows], self.types[key][1])

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return {key: dict(node.attrs) for key, node in self._nodes.items() if node.attrs}


def _to_numpy_dtype(stored_dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(object) if stored_dtype.kind == "T" else stored_dtype


def _register_image_codecs() -> None:
    """Register imagecodecs' codecs with numcodecs, such as JPEG XL, in which UMI stores its frames."""
    from imagecodecs import numcodecs

    numcodecs.register_codecs(verbose=False)
