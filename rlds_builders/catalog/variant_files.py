"""Locating, downloading and opening the files of a catalog variant."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlds_builders.building.execution import Execution
from rlds_builders.catalog.dataset_family import DatasetVariant, is_url, resolve_location
from rlds_builders.errors import DataError
from rlds_builders.formats.shard_names import format_shard_name
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flags, get_command_flags
from rlds_builders.storage.directory_listing import get_relative_path, list_files_recursively
from rlds_builders.storage.file_versions import compute_file_key
from rlds_builders.storage.paths import as_path, is_local, resolve_symlinks
from rlds_builders.transforms.common_options import as_source

MAX_CONCURRENT_DOWNLOADS = 8

# Matches a reader option in a message, as a keyword, an `-o` argument or a flag.
_FORMAT_OPTION_PATTERN = re.compile(r"(?<!\S)('?\w+=|--(horizon|boundaries|last-step|mask|skip-bad|split-episodes)\b)")
_OPTION_ADVICE = "That is a reader option. In a catalog YAML file, set it under `options`, as NAME: VALUE."


def _format_local_copy_advice() -> str:
    if get_command_flags() is None:
        return "To build from a copy, pass mirror=DIRECTORY_OR_URL or source=PATH (in `builder_kwargs` of `tfds.load`)."
    return "To build from a copy, pass --mirror DIRECTORY_OR_URL or --source PATH."


def list_file_names(variant: DatasetVariant, shard_numbers: Sequence[int] | None) -> list[str]:
    """Return the file names of `variant`. If it is sharded, `shard_numbers` selects shards, and None selects all."""
    if not variant.shard_count:
        return [variant.file]
    return [
        format_shard_name(variant.file, shard_number, variant.shard_count)
        for shard_number in shard_numbers or range(variant.shard_count)
    ]


def locate_in_mirror(mirror: str, variant: DatasetVariant, names: list[str]) -> list[str]:
    """Return the location of each of `names` in `mirror`, which has the same directory structure as `base_url`.

    An unsharded file may also be at the top level of `mirror`, as in D4RL's cache. Shards may not, because different
    variants use the same shard file names.
    """
    top_level_locations = [resolve_location(mirror, name.rpartition("/")[2]) for name in names]
    if is_url(variant.file) or Path(variant.file).is_absolute():
        return top_level_locations
    nested_locations = [resolve_location(mirror, name) for name in names]
    return (
        top_level_locations
        if not variant.shard_count
        and not can_read_directly(nested_locations)
        and can_read_directly(top_level_locations)
        else nested_locations
    )


def locate_in_manual_directory(dl_manager: Any, variant: DatasetVariant, names: list[str]) -> list[str] | None:
    """Return the paths of `names` in TFDS's manual download directory, or None unless all of them exist."""
    with suppress(AssertionError):  # TFDS raises it if `manual_dir` is missing or empty.
        if can_read_directly(locations := locate_in_mirror(str(dl_manager.manual_dir), variant, names)):
            return locations
    return None


def open_locations(locations: list[str], variant: DatasetVariant, dl_manager: Any, execution: Execution) -> Source:
    """Open `locations` as one source. HTTP URLs are downloaded first, and other locations are read directly."""
    if not _is_http_url(locations[0]):
        paths = [as_path(location) for location in locations]
        for path in paths:
            if not path.exists():
                shard_advice = (
                    f" To build a subset of the shards, pass {format_flags(shards='0-4,7')}, for example."
                    if variant.shard_count
                    else ""
                )
                raise DataError(f"{path}: the file is missing.{shard_advice} {_format_local_copy_advice()}")
        return _open_files(paths, variant, execution)
    paths = _download_files(locations, dl_manager)
    try:
        return _open_files(paths, variant, execution)
    except DataError as error:
        for url, path in zip(locations, paths, strict=True):
            if str(path) in str(error):
                _delete_cached_download(path)
                cause = str(error).splitlines()[0].replace(str(path), url)
                raise DataError(f"{cause}\nThe next run downloads it again. {_format_local_copy_advice()}") from None
        raise


def open_path(path: Any, variant: DatasetVariant, execution: Execution, **options: Any) -> Source:
    """Open `path` with `variant.format` and `variant.options`. Each of `options` that is not None takes precedence."""
    reader_options: dict[str, Any] = {"format": variant.format} | variant.options
    reader_options |= {name: value for name, value in options.items() if value is not None}
    try:
        return as_source(path, execution, **reader_options)
    except DataError as error:
        raise DataError(add_option_advice(str(error))) from None


def add_option_advice(message: str) -> str:
    """Return `message`, with `_OPTION_ADVICE` appended if `message` suggests a reader option.

    Only the YAML file can set reader options, because the dataset's name must determine its contents.
    """
    return f"{message}\n{_OPTION_ADVICE}" if _FORMAT_OPTION_PATTERN.search(message) else message


def _open_files(paths: list[Path], variant: DatasetVariant, execution: Execution) -> Source:
    if not variant.shard_count:
        return open_path(paths[0], variant, execution)
    return open_path(paths[0].parent, variant, execution, files=[path.name for path in paths])


def _is_http_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def can_read_directly(locations: list[str]) -> bool:
    """Return whether all `locations` exist and need no download."""
    return all(not _is_http_url(location) and as_path(location).exists() for location in locations)


def list_file_versions(locations: list[str], data_dir: Path) -> list[Any]:
    """Return a version token for each file in `locations`, and for each data file below a directory in `locations`."""
    files = []
    for path in (resolve_symlinks(as_path(location)) for location in locations):
        files += (
            [file for file in list_files_recursively(path) if _is_data_file(file, path, data_dir)]
            if path.is_dir()
            else [path]
        )
    return list(map(compute_file_key, files))


def _is_data_file(file: Path, directory: Path, data_dir: Path) -> bool:
    """Return whether `file` is input data: not hidden, and not build output in a `data_dir` inside `directory`."""
    if any(name.startswith(".") for name in get_relative_path(file, directory).parts):
        return False
    if not (is_local(file) and is_local(data_dir)):
        return True
    output_directory = data_dir.resolve()
    return file.exists() and (
        directory.resolve().is_relative_to(output_directory) or not file.resolve().is_relative_to(output_directory)
    )


def _download_files(urls: list[str], dl_manager: Any) -> list[Path]:
    """Download `urls` in small groups, because TFDS finishes all queued downloads even after one has failed."""
    from tensorflow_datasets.core.download import DownloadError

    error_types = (DownloadError, OSError)  # The exceptions of `requests` derive from OSError.
    paths = []
    for start in range(0, len(urls), MAX_CONCURRENT_DOWNLOADS):
        url_group = urls[start : start + MAX_CONCURRENT_DOWNLOADS]
        with suppress(*error_types):
            paths += dl_manager.download(url_group)
            continue
        for url in url_group:  # TFDS caches each result, so this loop only identifies the URL that failed.
            try:
                paths.append(dl_manager.download(url))
            except error_types as error:
                raise DataError(f"{url}: {_describe_download_error(error)} {_format_local_copy_advice()}") from None
    return [as_path(path) for path in paths]


def _delete_cached_download(path: Path) -> None:
    """Delete `path` from TFDS's cache, which keeps a truncated download if the server sent no Content-Length."""
    path.unlink()
    path.with_name(f"{path.name}.INFO").unlink(missing_ok=True)


def _describe_download_error(error: Exception) -> str:
    from requests.exceptions import ChunkedEncodingError

    if isinstance(error, ChunkedEncodingError):
        return "the download is truncated. Retry the build."
    return f"the download failed ({str(error).rstrip('.')})."
