"""Datasets that need several commits on the Hub."""

from types import SimpleNamespace

import pytest

import rlds_builders as rb
from rlds_builders.building import hub_commit
from rlds_builders.building.incomplete_marker import INCOMPLETE_MARKER_FILE, PUSH_STATE_DIRECTORY
from rlds_builders.errors import StorageError
from rlds_builders.sharing.listing import list_datasets
from rlds_builders.storage import hub as hub_storage
from tests.support.datasets import make_counter_source, make_random_source
from tests.support.hub import fail_requests, read_files


@pytest.fixture
def small_commits(monkeypatch):
    monkeypatch.setattr(hub_commit, "_FILES_PER_COMMIT", 2)


def export_lerobot(source, target, **options):
    return rb.convert(source, target, "lerobot", fps=10, version="2.1", workers=1, **options).path


def get_visible_files(hub):
    return {name: content for name, content in hub.files.items() if not name.startswith(".")}


@pytest.mark.parametrize(("file_count", "expected_count"), [(1000, 1), (25_001, 26), (300_000, 100)])
def test_split_into_batches_respects_file_and_commit_limits(file_count, expected_count):
    writer = SimpleNamespace(get_inline_size=lambda name: 0)
    batches = list(hub_commit._split_into_batches(writer, (), range(file_count)))
    assert (len(batches), sum(map(len, batches))) == (expected_count, file_count)
    assert max(map(len, batches)) <= 25_000


def test_split_into_batches_respects_payload_limit():
    writer = SimpleNamespace(get_inline_size=lambda name: 9 << 20)
    assert [len(batch) for batch in hub_commit._split_into_batches(writer, (), range(25))] == [11, 11, 3]


@pytest.mark.usefixtures("small_commits")
def test_push_writes_entry_files_only_in_last_commit(hub, tmp_path):
    # The first two sources produce the same `meta/info.json`.
    for index, source in enumerate([make_random_source(), make_random_source(seed=1), make_counter_source()]):
        first_commit_index = len(hub.commits)
        rb.push(export_path := export_lerobot(source, tmp_path / str(index)), hub.url, overwrite=True)
        *earlier_commits, last_commit = hub.commits[first_commit_index:]
        assert len(earlier_commits) > 1
        assert all(len(commit.added) + len(commit.removed) <= 2 for commit in earlier_commits[1:])
        assert all(
            INCOMPLETE_MARKER_FILE in commit.files and "meta/info.json" not in commit.files
            for commit in earlier_commits
        )
        assert not any(name.startswith(PUSH_STATE_DIRECTORY) for name in last_commit.files)
        assert get_visible_files(hub) == read_files(export_path)
        assert hub.tags == {"v2.1": hub.get_head()}


@pytest.mark.usefixtures("small_commits")
def test_push_resumes_after_interruption_between_commits(hub, local_directory, tmp_path):
    fail_requests(hub, "/commit/", success_count=2, failure_count=1)
    with pytest.raises(StorageError, match="503"):
        rb.push(local_directory / "parts", hub.url)
    # Without `INCOMPLETE_MARKER_FILE`, these files would open as a smaller dataset.
    assert len(get_visible_files(hub)) == 2
    assert list_datasets(hub.url) == []
    for read_dataset in (rb.open, lambda url: rb.pull(url, tmp_path / "pulled")):
        with pytest.raises(rb.DataError, match="has not finished"):
            read_dataset(hub.url)
    rb.push(local_directory / "parts", hub.url)
    assert rb.verify(local_directory / "parts", hub.url)
    assert sum("part [0].hdf5" in commit.added for commit in hub.commits) == 1


@pytest.mark.usefixtures("small_commits")
def test_convert_replaces_interrupted_replacement(hub, tmp_path):
    export_lerobot(make_random_source(), hub.url)
    fail_requests(hub, "/commit/", success_count=2, failure_count=1)
    with pytest.raises(StorageError, match="503"):
        export_lerobot(make_random_source(seed=1), hub.url, overwrite=True)
    assert rb.verify(make_random_source(), f"{hub.url}@v2.1")
    export_lerobot(make_counter_source(), hub.url, overwrite=True)
    assert get_visible_files(hub).keys() == read_files(export_lerobot(make_counter_source(), tmp_path / "data")).keys()
    assert rb.verify(make_counter_source(), hub.url)


def test_push_waits_for_rate_limit(hub, local_directory, monkeypatch):
    delays = []
    monkeypatch.setattr(hub_storage, "time", SimpleNamespace(sleep=delays.append))
    fail_requests(hub, "/commit/", status=429, failure_count=3)
    with pytest.warns(UserWarning, match="rate limit"):
        rb.push(local_directory / "parts", hub.url)
    assert len(delays) == 3
    assert get_visible_files(hub) == read_files(local_directory / "parts")


def test_push_stops_if_another_writer_committed_during_upload(hub, local_directory):
    def write_competing_file(path):
        if "/preupload/" in path:
            hub.files["part [0].hdf5"] = b"from another writer"

    hub.check_request = write_competing_file
    with pytest.raises(rb.Error, match="another command wrote to it"):
        rb.push(local_directory / "parts", hub.url)
    assert not hub.commits
