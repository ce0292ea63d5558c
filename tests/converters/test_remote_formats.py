"""Reading of every format from object storage."""

import numpy as np
import pytest
import zarr

import rlds_builders as rb
from rlds_builders.errors import StorageError
from rlds_builders.formats import registry
from rlds_builders.storage.directory_listing import list_files_recursively
from rlds_builders.storage.paths import as_path
from rlds_builders.testing import assert_same_batches
from tests.support import rl_unplugged
from tests.support.datasets import make_counter_source, read_all_episodes
from tests.support.demos import make_libero_tree, write_aloha, write_tree
from tests.support.flat_files import make_flat_arrays, save_arrays
from tests.support.formats import WRITABLE_FORMATS, write_dataset
from tests.support.lerobot import write_lerobot


def write_flat_files(directory):
    save_arrays(directory / "0.hdf5", make_flat_arrays([0, 1], note="text"))
    save_arrays(directory / "1.npz", make_flat_arrays([0, 0, 1]))


def write_suite(directory):
    for task in ("push", "pull"):
        write_tree(directory / f"{task}.hdf5", make_libero_tree(task))


def write_splits(directory):
    for split in ("train", "val"):
        write_aloha(directory / split, lengths=(3,))


def write_actors(directory):
    for actor in ("a", "b"):
        rb.convert(make_counter_source(), directory / actor, "envlogger")


def write_shards(directory):
    for shard_index in range(2):
        rl_unplugged.write_shard(
            directory / f"train-0000{shard_index}-of-00002", [rl_unplugged.make_control_record(shard_index)]
        )


def write_zarr(directory):
    group = zarr.open_group(directory / "steps.zarr", mode="w")
    for key, rows in {"data/action": np.ones((5, 2)), "meta/episode_ends": np.array([2, 5])}.items():
        group.create_array(key, data=rows)


DIRECTORY_WRITERS = {
    "zarr": write_zarr,
    "flat files": write_flat_files,
    "suite": write_suite,
    "hdf5": write_splits,
    "actors": write_actors,
    "rl-unplugged": write_shards,
    "lerobot with video": lambda directory: write_lerobot(directory, "v3.0"),
}


@pytest.fixture(params=[*WRITABLE_FORMATS, *DIRECTORY_WRITERS])
def dataset_locations(request, tmp_path, s3):
    """The local path of a dataset, and the S3 URL of a copy."""
    directory = tmp_path / "run[1]*"
    directory.mkdir()
    if request.param in DIRECTORY_WRITERS:
        DIRECTORY_WRITERS[request.param](path := directory)
    else:
        path = write_dataset(make_counter_source(), directory, request.param)
    for file in list_files_recursively(directory):
        as_path(f"{s3}/{file.relative_to(tmp_path)}").write_bytes(file.read_bytes())
    return path, f"{s3}/{path.relative_to(tmp_path)}"


def test_writable_formats_and_directory_writers_cover_registry():
    assert {format.name for format in registry.iter_formats()} <= {*WRITABLE_FORMATS, *DIRECTORY_WRITERS}


@pytest.mark.sweep
def test_open_url_matches_local_path_and_ignores_glob_characters(dataset_locations):
    local_dataset, remote_dataset = map(rb.open, dataset_locations)
    assert_same_batches(read_all_episodes(remote_dataset.source), read_all_episodes(local_dataset.source))
    assert list(remote_dataset.source.info.splits) == list(local_dataset.source.info.splits)


@pytest.mark.sweep
def test_open_url_raises_storage_error_despite_skip_bad(dataset_locations, monkeypatch, request):
    import botocore.exceptions
    import s3fs

    original_call, request_count, successful_request_count = s3fs.S3FileSystem._call_s3, 0, float("inf")

    async def call_with_failures(*arguments, **options):
        nonlocal request_count
        request_count += 1
        if request_count > successful_request_count:
            connection_error = botocore.exceptions.EndpointConnectionError(endpoint_url="server")
            raise connection_error if request_count % 2 else OSError(5, "Service Unavailable")
        return await original_call(*arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call_with_failures)
    # Restore `_call_s3` before the teardown of the `s3` fixture.
    request.addfinalizer(lambda: monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", original_call))
    list(rb.open(dataset_locations[1], skip_bad=True))  # Warm the caches, so that later runs make the same requests.
    request_count = 0
    list(rb.open(dataset_locations[1], skip_bad=True))
    for successful_request_count in range(0, request_count, max(1, request_count // 6)):  # noqa: B007
        request_count = 0
        with pytest.raises(StorageError, match="the storage request failed"):
            list(rb.open(dataset_locations[1], skip_bad=True))
