"""JSON lines, with one object in each line, and JSON arrays of such objects."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from rlds_builders.errors import DataError, create_read_error, truncate_text
from rlds_builders.storage.compressed_text import is_compressed, read_decompressed_bytes
from rlds_builders.storage.text_encoding import decode_text_lossy, encode_text_lossy

# Files with these suffixes are JSON lines only if their content shows it.
OTHER_SUFFIXES = (".json", ".jl", ".jsonlines", ".ldjson", ".txt", ".log")
_MAX_LINE_BYTES = 64 << 20
_STRIPPED_BYTES = b"\xef\xbb\xbf \t\r\n"  # A byte-order mark and white space.
_ARRAY_START, _SEPARATOR = re.compile(r"\s*\[\s*(?=\{)"), re.compile(r"\s*,?\s*")


def has_object_lines(path: Path, line_count: int) -> bool:
    """Return whether the first `line_count` lines that are not blank each have the braces of a JSON object."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if not file.read(64).lstrip(_STRIPPED_BYTES).startswith(b"{"):
            return False
        file.seek(0)
        lines = filter(None, (line.strip(_STRIPPED_BYTES) for line in iter(lambda: _read_line(file), b"")))
        return sum(line[:1] + line[-1:] == b"{}" for line in islice(lines, line_count)) == line_count


def has_object_array(path: Path) -> bool:
    """Return whether `path` is a `.json` file whose first bytes match `_ARRAY_START`, the start of an object array."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_ARRAY_START.match(decode_text_lossy(file.read(256), "utf-8-sig")))


def _read_line(file: Any) -> bytes:
    """Read one line of at most about `_MAX_LINE_BYTES` from `file`. A remote file's `readline` accepts no limit."""
    start_offset, line = file.tell(), bytearray()
    while len(line) < _MAX_LINE_BYTES and (chunk := file.read(1 << 16)):
        line_segment, newline, _ = chunk.partition(b"\n")
        line += line_segment + newline
        if newline:
            break
    file.seek(start_offset + len(line))
    return bytes(line)


def read_json_lines(path: Path) -> Any:
    """Return the file at `path` as an Arrow table. A key whose values have several types becomes text."""
    import pyarrow as pa
    import pyarrow.json

    from rlds_builders.storage.paths import is_local

    is_mappable = is_local(path) and not is_compressed(path)
    stream = pa.memory_map(str(path)) if is_mappable else pa.BufferReader(read_decompressed_bytes(path))
    # Arrow rejects mixed types, and builds an invalid array if a key's first list starts with null.
    with suppress(pa.ArrowException, UnicodeDecodeError):
        table = pa.json.read_json(stream, pa.json.ReadOptions(use_threads=False, block_size=_MAX_LINE_BYTES))
        table.validate(full=True)
        return table
    if not (objects := [_parse_line(path, *line) for line in _enumerate_lines(path)]):
        raise create_read_error(path, "expected JSON lines, found no line. Write one JSON object per line.")
    return pa.Table.from_struct_array(_build_array(objects))


def find_line_number(path: Path, row_index: int) -> int:
    return next(islice(_enumerate_lines(path), row_index, None), (row_index + 1, ""))[0]


def _enumerate_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, or the elements of an array, with their line numbers from 1."""
    try:
        text = read_decompressed_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: expected UTF-8 text, found another encoding ({error}). Save it as UTF-8.") from None
    if has_object_array(path):
        return _enumerate_elements(path, text)
    return ((line_number, line) for line_number, line in enumerate(text.split("\n"), 1) if line.strip())


def _enumerate_elements(path: Path, text: str) -> Iterator[tuple[int, str]]:
    decoder, previous_start_offset, line_number = json.JSONDecoder(), 0, 1
    start_offset, array_end = text.index("{"), len(text.rstrip().removesuffix("]"))
    while start_offset != array_end or not text.startswith("]", start_offset):
        line_number += text.count("\n", previous_start_offset, start_offset)
        try:
            _, stop_offset = decoder.raw_decode(text, start_offset)
        except (ValueError, RecursionError) as error:
            raise create_read_error(
                path,
                f"expected a JSON array of objects, found invalid JSON ({error}). Correct the syntax at that position.",
            ) from None
        yield line_number, text[start_offset:stop_offset]
        separator = _SEPARATOR.match(text, stop_offset)
        previous_start_offset, start_offset = start_offset, separator.end() if separator else stop_offset


def _parse_line(path: Path, line_number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(line), dict):
            return value
        cause = "it is not an object"
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", str(error))
    raise create_read_error(
        path,
        f"line {line_number}: expected one JSON object, found {truncate_text(line.strip())!r} ({cause}). "
        "Correct or delete the line.",
    )


def _build_array(values: list[Any]) -> Any:
    import pyarrow as pa

    value_types, null_mask = (
        set(map(type, values)) - {type(None)},
        pa.array([value is None for value in values], pa.bool_()),
    )
    if value_types == {dict}:
        if not (names := list(dict.fromkeys(name for value in values for name in value or ()))):
            return pa.array(values, pa.struct([]))
        child_arrays = [_build_array([value.get(name) if value else None for value in values]) for name in names]
        return pa.StructArray.from_arrays(child_arrays, names, mask=null_mask)
    if value_types == {list}:
        offsets = pa.array(accumulate((len(value or ()) for value in values), initial=0), pa.int32())
        return pa.ListArray.from_arrays(
            offsets, _build_array([element for value in values for element in value or ()]), mask=null_mask
        )
    if len(value_types) > 1 and value_types <= {bool, int, float}:
        values = [None if value is None else (float if float in value_types else int)(value) for value in values]
    if len(value_types) < 2 or value_types <= {bool, int, float}:
        with suppress(OverflowError, UnicodeEncodeError):
            return pa.array(values)
    texts = (value if value is None or isinstance(value, str) else json.dumps(value) for value in values)
    return pa.array((text and encode_text_lossy(text) for text in texts), pa.string())
