"""A directory in an object store cannot be opened while it contains only part of a dataset."""

import uuid

import pytest

import rlds_builders as rb
from rlds_builders.building import commit
from rlds_builders.errors import StorageError
from rlds_builders.storage.paths import as_path
from tests.support.datasets import make_counter_source, make_random_source


@pytest.mark.parametrize("command", ["push", "convert"])
def test_open_rejects_partly_written_directory(local_directory, monkeypatch, command):
    url, upload_file = f"memory://{uuid.uuid4().hex}/data", commit.upload_file

    def write_dataset():
        if command == "push":
            return rb.push(local_directory / "parts", url)
        return rb.convert(local_directory / "parts", url, "hdf5", overwrite=True, workers=1)

    def fail_after_one_file(content, target, *arguments):
        if target.suffix == ".hdf5" and any(file.suffix == ".hdf5" for file in as_path(url).iterdir()):
            raise ConnectionError
        upload_file(content, target, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(commit, "upload_file", fail_after_one_file)
        with pytest.raises(StorageError):
            write_dataset()
    with pytest.raises(rb.DataError, match="has not finished"):
        rb.open(url)
    write_dataset()
    assert rb.verify(local_directory / "parts", url)


def test_mark_directory_incomplete_detects_overlapping_writer():
    directory = rb.convert(make_random_source(), f"memory://{uuid.uuid4().hex}/data", "hdf5", workers=1).path
    with pytest.raises(rb.Error, match="at the same time"), commit.mark_directory_incomplete(directory, []):
        rb.convert(make_random_source(seed=1), directory, "hdf5", overwrite=True, workers=1)
    with pytest.raises(rb.DataError, match="has not finished"):
        rb.open(directory)
    assert rb.verify(
        make_counter_source(), rb.convert(make_counter_source(), directory, "hdf5", overwrite=True, workers=1)
    )
