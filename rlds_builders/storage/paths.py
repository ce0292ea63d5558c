"""Local paths and fsspec URLs, both with the interface of `pathlib.Path`."""

import hashlib
import os
import pkgutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

from rlds_builders.errors import UsageError
from rlds_builders.storage.block_cache import DISK_CACHE_OPTION
from rlds_builders.storage.hub_paths import get_hub_name, require_repository
from rlds_builders.storage.permissions import copy_permissions
from rlds_builders.storage.remote_errors import create_url_methods, translate_storage_errors
from rlds_builders.threads import CONCURRENT_REQUESTS

PathLike = str | os.PathLike[str]

GCS_GRPC_MODULE = "gcsfs.extended_gcsfs"

_WRITE_BUFFER_BYTES = 1 << 20

_shared_clients: dict[tuple[int, str, str], Any] = {}


def as_path(path: Any) -> Path:
    """Return `path` as a `Path`. A URL becomes a `UPath`, which has the same methods but fails with `open` and `os`."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    if "://" not in text:
        return Path(text).expanduser()
    from upath import UPath

    try:
        url = path if isinstance(path, UPath) else UPath(text)
        if url.protocol in ("file", "local"):
            return Path(url.path)
        require_repository(url)
        fork_safe_url = _create_url(str(url), dict(url.storage_options))
        # Another process may have changed a cached listing.
        _get_client(fork_safe_url, refresh=True).invalidate_cache()
        return fork_safe_url
    except (ImportError, ValueError) as error:
        raise UsageError(
            f"{text}: {error}. Check the URL's protocol. The extras s3, gcs and hub add those kinds of storage."
        ) from None


def _create_url(text: str, storage_options: dict[str, Any]) -> Any:
    from upath import UPath

    url_class: Any = type(UPath(text, **storage_options))
    return _create_fork_safe_class(url_class)(text, **storage_options)


@cache
def _create_fork_safe_class(url_class: Any) -> Any:
    """Return a subclass of `url_class` that looks up its client per process. A `UPath`'s client hangs after a fork."""
    members = {
        "__slots__": (),
        "__new__": lambda cls, *_, **__: object.__new__(cls),  # `UPath.__new__` accepts only registered classes.
        "fs": property(_get_client),
        "__reduce__": lambda url: (_create_url, (str(url), dict(url.storage_options))),
    }
    if url_class.__name__ == "HfPath":
        members["name"] = property(lambda url: get_hub_name(url) or url_class.name.fget(url))
    return type(url_class)(url_class.__name__, (url_class,), members | create_url_methods(url_class))


def _get_client(url: Any, refresh: bool = False) -> Any:
    """Return this process's client for `url`, requesting it from fsspec again if `refresh` is true.

    fsspec may cache one client per thread, each with a listing cache that would never be invalidated.
    """
    import fsspec

    options = {name: value for name, value in url.storage_options.items() if name != DISK_CACHE_OPTION}
    if url.protocol in ("s3", "s3a"):  # The default S3 client allows only 10 concurrent requests.
        user_config = (fsspec.config.conf.get("s3", {}) | options).get("config_kwargs") or {}
        options["config_kwargs"] = {"max_pool_connections": CONCURRENT_REQUESTS} | user_config
    key = os.getpid(), url.protocol, repr(options)
    if key in _shared_clients and not refresh:
        return _shared_clients[key]
    client = _create_client(url.protocol, options)
    if _is_thread_safe(client, url.protocol):
        _shared_clients[key] = client
    return client


def _create_client(protocol: str, options: dict[str, Any]) -> Any:
    """Return fsspec's client for `protocol`, but gcsfs's HTTP client unless the user has enabled its gRPC client.

    The gRPC client opens a channel for every bucket, after which a forked `DataLoader` worker may hang.
    """
    import fsspec

    uses_grpc = fsspec.get_filesystem_class(protocol).__module__ == GCS_GRPC_MODULE
    if uses_grpc and "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ:
        return pkgutil.resolve_name("gcsfs.core:GCSFileSystem")(**options)
    return fsspec.filesystem(protocol, **options)


def _is_thread_safe(client: Any, protocol: str) -> bool:
    return client.async_impl or protocol in ("hf", "memory")


def supports_concurrent_requests(path: Path) -> bool:
    """Return whether `path` is in an object store, and not local or on a single-connection protocol such as FTP."""
    url: Any = path
    return not is_local(path) and _is_thread_safe(url.fs, url.protocol)


def is_local(path: Path) -> bool:
    return isinstance(path, Path)


def resolve_symlinks(path: Path) -> Path:
    """Return `path` with symbolic links resolved, so that replacing the result preserves a link to it."""
    return path.resolve() if is_local(path) else path


def is_inside_directory(path: Path, directory: Path) -> bool:
    """Return whether `path` is `directory` or is inside it, after symbolic links are resolved."""
    return f"{resolve_symlinks(path)}{os.sep}".startswith(f"{str(resolve_symlinks(directory)).rstrip(os.sep)}{os.sep}")


def sync_file(path: Path) -> None:
    """Flush the file at `path` to disk with `fsync`."""
    with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:  # Windows requires write access for fsync.
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that appears at `path` only when it is complete, even if two processes write it concurrently.

    If `path` exists, it keeps its mode and group. If it is a symbolic link, the link's target is replaced.
    """
    if not is_local(path):
        url: Any = path
        translate_errors = translate_storage_errors(url)
        upload = translate_errors(url.fs.open)(url.path, "wb", autocommit=False)
        upload.flush = translate_errors(upload.flush)  # `flush` sends the data.
        try:
            with upload:
                yield upload
        except BaseException:
            upload.discard()
            raise
        translate_errors(upload.commit)()
        return
    path = resolve_symlinks(path) if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        with temporary_path.open("wb", buffering=_WRITE_BUFFER_BYTES) as file:
            if path.exists():
                copy_permissions(path, temporary_path)
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files of `write_atomically` that killed processes left below `directory`."""
    for file in directory.rglob(".*.unfinished") if is_local(directory) else ():
        file.unlink(missing_ok=True)


def get_cache_path(namespace: str, key: str, suffix: str) -> Path:
    """Return the path for `key` in the `namespace` subdirectory of the user's cache."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache_directory / "rlds-builders" / namespace / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)
