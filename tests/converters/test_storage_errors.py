"""Fault injection: no format treats a storage error as a missing or corrupt file."""

import builtins
import errno
import io
import os
import threading
import uuid
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import rlds_builders as rb
from rlds_builders.errors import StorageError
from rlds_builders.sharing.listing import list_datasets
from rlds_builders.storage.block_cache import get_version_tag
from rlds_builders.storage.paths import as_path
from rlds_builders.testing import assert_same_batches
from tests.converters.test_remote_formats import DIRECTORY_WRITERS
from tests.support.datasets import make_counter_source, read_all_episodes
from tests.support.formats import WRITABLE_FORMATS, write_dataset
from tests.support.hub import fail_requests, read_files
from tests.support.lerobot import CAMERA, write_lerobot

MAX_FAULT_COUNT = 8  # Per dataset, evenly spaced over its requests.


class FaultInjector:
    """A fault injector that fails one call for a path below `prefix`.

    The failure occurs only once, so the result shows whether the caller suppresses the error.
    """

    def __init__(self, prefix):
        self.prefix, self.call_count, self.failing_index = str(prefix), 0, None

    def wrap_function(self, function, path_index=0):
        def call_with_fault(*arguments, **options):
            if self.prefix in str(arguments[path_index : path_index + 1]):
                self.call_count += 1
                if self.call_count - 1 == self.failing_index:
                    error_number = errno.EACCES if self.failing_index % 2 else errno.EIO
                    raise OSError(error_number, "injected failure")
            return function(*arguments, **options)

        return call_with_fault

    def collect_results(self, operation, error_type):
        """Return the fault-free result of `operation`, and its result for each fault from which it recovered."""
        operation()  # Warm the caches, so that later runs make the same calls.
        self.call_count = 0
        expected_result, recovered_results, error_messages = operation(), [], []
        for self.failing_index in range(0, self.call_count, self.call_count // MAX_FAULT_COUNT | 1):  # noqa: B020
            self.call_count = 0
            try:
                recovered_results.append(operation())
            except error_type as error:
                error_messages.append(str(error))
        self.failing_index = None
        assert error_messages
        assert all("injected failure" in error or "listing it failed" in error for error in error_messages), (
            error_messages
        )
        return expected_result, recovered_results


@pytest.fixture(params=[*WRITABLE_FORMATS, *DIRECTORY_WRITERS])
def dataset_path(request, tmp_path):
    (directory := tmp_path / "original").mkdir()
    if request.param not in DIRECTORY_WRITERS:
        return write_dataset(make_counter_source(), directory, request.param, workers=1)
    DIRECTORY_WRITERS[request.param](directory)
    return directory


@pytest.fixture
def remote_injector(monkeypatch):
    """A `FaultInjector` for `memory://`, with existence checks replaced by fsspec's defaults, which suppress errors."""
    injector = FaultInjector(uuid.uuid4().hex)
    for name in ("exists", "isfile", "isdir", "find"):
        monkeypatch.setattr(MemoryFileSystem, name, getattr(fsspec.AbstractFileSystem, name))
    for name in ("info", "ls", "_open", "cat_file"):
        monkeypatch.setattr(MemoryFileSystem, name, injector.wrap_function(getattr(MemoryFileSystem, name), 1))
    yield injector
    MemoryFileSystem.store.clear()


def read_dataset(path):
    dataset = rb.open(path, skip_bad=True)
    return (
        read_all_episodes(dataset.source),
        dataset.source.info.diagnostics.skipped,
        sorted(dataset.source.info.metadata),
    )


def assert_faults_change_nothing(injector, path, error_type):
    (expected_batch, *expected_details), recovered_results = injector.collect_results(
        partial(read_dataset, path), error_type
    )
    for batch, *details in recovered_results:
        assert details == expected_details
        assert_same_batches(batch, expected_batch)


@pytest.mark.slow
def test_open_reports_remote_errors(dataset_path, tmp_path, remote_injector):
    url = as_path(f"memory://{remote_injector.prefix}")
    for name, content in read_files(tmp_path / "original").items():
        (url / "original" / name).write_bytes(content)
    assert_faults_change_nothing(remote_injector, f"{url}/{dataset_path.relative_to(tmp_path)}", StorageError)


def test_open_reports_local_errors(dataset_path, monkeypatch):
    injector = FaultInjector(dataset_path)
    for module, name in [(io, "open"), (builtins, "open"), (os, "scandir"), (os, "listdir")]:
        monkeypatch.setattr(module, name, injector.wrap_function(getattr(module, name)))
    assert_faults_change_nothing(injector, dataset_path, OSError)


def test_pull_and_list_report_remote_errors(tmp_path, remote_injector):
    write_lerobot(tmp_path / "original", "v3.0")
    rb.push(tmp_path / "original", url := f"memory://{remote_injector.prefix}/data")

    def pull_dataset():
        transfer = rb.pull(url, tmp_path / uuid.uuid4().hex)
        return transfer.checksummed, read_files(transfer.path)

    for operation in (pull_dataset, partial(list_datasets, url)):
        expected_result, recovered_results = remote_injector.collect_results(operation, StorageError)
        assert all(recovered_result == expected_result for recovered_result in recovered_results)


def test_push_reports_unreadable_directory(tmp_path, monkeypatch):
    write_lerobot(tmp_path / "original", "v3.0")
    (tmp_path / "original/masks").mkdir()
    (injector := FaultInjector(tmp_path / "original/masks")).failing_index = 0
    monkeypatch.setattr(os, "scandir", injector.wrap_function(os.scandir))
    with pytest.raises(OSError, match="injected failure"):
        rb.push(tmp_path / "original", tmp_path / "shared")


@pytest.mark.parametrize("status", [401, 403, 503])
def test_convert_reports_hub_error_for_camera(hub, tmp_path, monkeypatch, status):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    write_lerobot(tmp_path / "original", "v3.0")
    hub.files |= read_files(tmp_path / "original")
    fail_requests(hub, CAMERA, status)
    with pytest.raises(StorageError, match=str(status)):
        rb.convert(hub.url, tmp_path / "output", skip_bad=True, workers=1)


def test_exists_reports_rejected_hub_token(hub):
    fail_requests(hub, "/api/", 401)
    with pytest.raises(StorageError, match="401"):
        as_path(f"{hub.url}/meta").exists()


@pytest.mark.integration
def test_exists_distinguishes_http_statuses():
    class StatusHandler(SimpleHTTPRequestHandler):
        def send_head(self):
            self.send_error(int(self.path[1:]))

    with ThreadingHTTPServer(("127.0.0.1", 0), StatusHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = as_path(f"http://127.0.0.1:{server.server_port}")
        try:
            assert not (url / "404").exists()
            for check_function in ((url / "403").exists, (url / "403").is_file):
                with pytest.raises(StorageError, match="403"):
                    check_function()
        finally:
            server.shutdown()


def test_get_version_tag_ignores_empty_etag_and_time_zone():
    modified_at = datetime(2025, 1, 1, tzinfo=UTC)
    listing_details = {"ETag": '""', "LastModified": modified_at.astimezone(timezone(timedelta(hours=2)))}
    assert (
        get_version_tag(listing_details)
        == get_version_tag({"ETag": "", "LastModified": modified_at})
        == str(modified_at)
    )
