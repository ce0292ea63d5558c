"""Writers for a camera's frames, as pixels or as rows of encoded images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import h5py
import numpy as np

from rlds_builders.converters.arrays.demo_scan import BLOB
from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_reading import read_frames
from rlds_builders.formats.transform import find_readers
from rlds_builders.storage.hdf5_groups import to_vlen_bytes


def write_pixels(
    file: h5py.File, frames: Iterable[Array], row_ranges: Mapping[str, slice], field: Field, dtype: str
) -> None:
    """Write `frames` to `file` one at a time. The array at each key of `row_ranges` gets that range of frames."""
    arrays = {
        key: file.create_dataset(key, (row_range.stop - row_range.start, *field.shape), dtype, track_times=False)
        for key, row_range in row_ranges.items()
    }
    for row_index, pixels in enumerate(frames):
        for key, row_range in row_ranges.items():
            if row_range.start <= row_index < row_range.stop:
                arrays[key][row_index - row_range.start] = pixels


@runtime_checkable
class EncodedFrameReader(Protocol):
    """A source whose files have rows of encoded images, which its fields may expose only as pixels."""

    def describe_encodings(self) -> Mapping[str, Mapping[str, Any]]:
        """Return the storage type and the channel order of each step field with encoded rows, by path."""

    def read_encoded_frames(self, index: int, path: str) -> Iterator[bytes]: ...


def has_original_bytes(source: Source, path: str, encoding: Mapping[str, Any]) -> bool:
    """Return whether the files of every episode of `source` have the camera at `path`, unchanged, in `encoding`."""
    reader_selections = find_readers(source, np.arange(len(source)), EncodedFrameReader, path)
    readers = {reader for reader, _ in reader_selections or ()}
    return reader_selections is not None and all(
        reader.describe_encodings().get(path) == encoding for reader in readers
    )


def read_original_bytes(source: Source, index: int, path: str) -> Iterator[bytes]:
    """Yield the stored frames of the camera at `path` in episode `index` of `source`. Requires `has_original_bytes`."""
    reader_selections = find_readers(source, np.array([index]), EncodedFrameReader, path)
    assert reader_selections
    ((reader, (reader_index,)),) = reader_selections
    return reader.read_encoded_frames(int(reader_index), path)


def encode_frames(source: Source, index: int, path: str, is_bgr: bool, threads: int) -> Array:
    """Return the encoded frames of the camera at `path` in episode `index` of `source`.

    If `is_bgr` is true or the field has no codec, encode as PNG, because JPEG re-encoding is lossy.
    """
    field = source.schema.steps[path]
    if field.codec and not is_bgr:
        return EpisodeBatch.join(source.read([index], Schema({path: field}))).steps[path]
    frames = (pixels[..., ::-1] if is_bgr else pixels for pixels in read_frames(source, index, path))
    return images.encode_stream(frames, field.replace(codec="png"), threads)


def to_encoded_rows(frames: Sequence[bytes], storage_type: str, width: int) -> Array:
    """Return `frames` as an array: variable-length if `storage_type` is `BLOB`, or else zero-padded to `width`."""
    if storage_type == BLOB:
        return to_vlen_bytes(frames)
    rows = np.array(frames, f"S{width}")
    return rows if storage_type == "S" else rows.view(np.uint8).reshape(len(rows), width)
