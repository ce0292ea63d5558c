"""Training from object storage. Tests that do not depend on the S3 client use fsspec's in-memory file system."""

import itertools
import os
import pickle
import re
import shutil
import threading
import uuid
import warnings

import h5py
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes.schema import Field
from rlds_builders.errors import StorageError
from rlds_builders.loading import episode_fetcher, shuffle_buffer
from rlds_builders.loading.shuffle_quality import ShuffleQualityWarning
from rlds_builders.storage import block_cache
from rlds_builders.storage.disk_cache import with_disk_cache
from rlds_builders.storage.lru_cache import LruCache
from rlds_builders.storage.paths import as_path
from tests.loading import oracle
from tests.loading.datasets import add_noise_entry, collect_step_ids, list_all_step_ids, make_step_id_dataset
from tests.loading.oracle import assert_same_batches, assert_same_samples, count_samples, iter_samples
from tests.support.datasets import ALL_ENDINGS, FLAT_FIELDS, make_random_source

pytestmark = pytest.mark.filterwarnings("ignore::rlds_builders.loading.shuffle_quality.ShuffleQualityWarning")

ACTION_COUNTS = [5, 30, 1, 12] * 15
CAMERA = Field("uint8", (96, 96, 3), image=True, codec="png")


def upload_dataset(directory, url):
    target = as_path(f"{url}/data/1.0.0")
    target.fs.put(f"{directory}/", target.path, recursive=True)
    return str(target)


@pytest.fixture(scope="module")
def local_paths(tmp_path_factory):
    sources = {
        "numbered": make_step_id_dataset(ACTION_COUNTS),
        "endings": make_random_source(FLAT_FIELDS, ALL_ENDINGS * 4),
        "camera": make_random_source(FLAT_FIELDS | {"observation": CAMERA}, action_counts=[8] * 8),
    }
    return {name: rb.convert(source, tmp_path_factory.mktemp(name) / "data").path for name, source in sources.items()}


@pytest.fixture(scope="module")
def remote_datasets(local_paths):
    url = f"memory://{uuid.uuid4().hex}"
    yield {name: rb.open(upload_dataset(directory, f"{url}/{name}")) for name, directory in local_paths.items()}
    MemoryFileSystem().rm(url, recursive=True)


@pytest.fixture
def request_log(s3, monkeypatch):
    """The method and response size of each S3 request. Requests fail while `is_down` is true."""
    import s3fs

    class RequestLog(list):
        is_down = False

        def count_downloaded_bytes(self):
            return sum(size for _, size in self)

    call_s3, requests = s3fs.S3FileSystem._call_s3, RequestLog()

    async def log_call(client, method, *arguments, **options):
        if requests.is_down:
            raise ConnectionError("no response")
        response = await call_s3(client, method, *arguments, **options)
        requests.append((method, response["ContentLength"] if method == "get_object" else 0))
        return response

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", log_call)
    yield requests
    requests.is_down = False


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(3000, 30_000), st.integers(1, 40), st.integers(1, 3), st.integers(0, 99), st.booleans())
def test_remote_loader_partitions_epochs_among_actors_and_resumes(
    remote_datasets, memory, batch_size, actor_count, seed, shuffle
):
    def make_loader(index):
        options = {"memory": memory, "seed": seed, "shuffle": shuffle, "transform": add_noise_entry, "epochs": 2}
        return remote_datasets["numbered"].steps(batch_size + 20, actor=(index, actor_count), **options)

    actor_batches = [list(make_loader(index)) for index in range(actor_count)]
    assert sorted(step_id for batches in actor_batches for step_id in collect_step_ids(batches)) == sorted(
        list_all_step_ids(ACTION_COUNTS) * 2
    )
    first_loader, resumed_loader = make_loader(0), pickle.loads(pickle.dumps(make_loader(0)))
    assert first_loader.stream.order.uses_shuffle_buffer
    initial_batches = list(itertools.islice(first_loader, seed % len(first_loader)))
    resumed_loader.load_state_dict(first_loader.state_dict())
    assert_same_batches(initial_batches + list(resumed_loader), actor_batches[0])


def test_remote_loader_matches_oracle(remote_datasets):
    dataset = remote_datasets["endings"]
    unshuffled_loader = dataset.transitions(5, n_step=2, shuffle=False, memory=3000)
    assert unshuffled_loader.stream.order.uses_shuffle_buffer
    assert_same_samples(iter_samples(unshuffled_loader), oracle.iter_transitions(dataset, n_step=2), 1e-6)
    for make_loader in (dataset.transitions, lambda **options: dataset.windows(3, **options)):
        assert count_samples(make_loader(memory=3000)) == count_samples(make_loader())
    assert count_samples(remote_datasets["camera"].steps(5, memory=1e6)) == count_samples(
        remote_datasets["camera"].steps()
    )
    weights = np.arange(len(ACTION_COUNTS)) % 2
    assert {
        step_id // 1000 % 2
        for step_id in collect_step_ids(remote_datasets["numbered"].steps(weights=weights, memory=9000))
    } == {1}


def test_shuffle_buffer_stays_within_budget_and_prefetches(remote_datasets, monkeypatch):
    loader, start_prefetch, prefetched_index_groups = (
        remote_datasets["numbered"].steps(40, seed=0, memory=24_000),
        shuffle_buffer._start_prefetch,
        [],
    )
    monkeypatch.setattr(
        shuffle_buffer,
        "_start_prefetch",
        lambda load_pool, episode_indices: (
            prefetched_index_groups.append(episode_indices) or start_prefetch(load_pool, episode_indices)
        ),
    )
    monkeypatch.setattr("rlds_builders.loading.loader._BATCH_GROUP_BYTES", 1)
    order = loader.stream.order
    next(iter(loader))
    assert (
        len(prefetched_index_groups)
        == order.buffered_group_count + order.prefetched_group_count
        > order.buffered_group_count
        > 1
    )
    prefetched_index_groups.clear()
    batch_episodes = [set(batch["action"] // 1000) for batch in loader]
    assert sorted(np.concatenate(prefetched_index_groups)) == list(range(len(ACTION_COUNTS)))
    group_bytes = [order.episode_bytes[episode_indices].sum() for episode_indices in prefetched_index_groups]
    assert (
        np.convolve(group_bytes, np.ones(order.buffered_group_count + order.prefetched_group_count)).max()
        <= 24_000
        < sum(group_bytes)
    )
    # Consecutive batches share episodes.
    assert all(
        current_episodes & next_episodes for current_episodes, next_episodes in itertools.pairwise(batch_episodes)
    )


def test_load_state_dict_rejects_local_state_if_remote_order_differs(remote_datasets, local_paths):
    local_dataset, remote_dataset = rb.open(local_paths["numbered"]), remote_datasets["numbered"]
    assert_same_batches(remote_dataset.steps(seed=0), local_dataset.steps(seed=0))
    with pytest.raises(rb.UsageError, match="different sample order"):
        remote_dataset.steps(memory=9000).load_state_dict(local_dataset.steps(memory=9000).state_dict())


def test_shuffle_quality_warning_suggests_sufficient_memory(remote_datasets, local_paths):
    for dataset in (remote_datasets["numbered"], rb.open(local_paths["numbered"]), remote_datasets["camera"]):
        with pytest.warns(ShuffleQualityWarning, match="under a full shuffle") as caught_warnings:
            dataset.steps(32, memory=4000)
        assert caught_warnings[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            dataset.steps(32, memory=re.search(r'memory="(\w+)"', str(caught_warnings[0].message))[1])
            dataset.steps(32, memory=4000, shuffle=False)


@pytest.mark.parametrize("format", ["rlds", "d4rl"])
def test_remote_loader_retries_storage_errors_without_losing_samples(s3, request_log, monkeypatch, format):
    monkeypatch.setattr(episode_fetcher, "_RETRY_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr("rlds_builders.storage.file_versions._RECHECK_INTERVAL_SECONDS", 0)
    path = rb.convert(
        make_step_id_dataset(ACTION_COUNTS[:12]), f"{s3}/data" + ".hdf5" * (format == "d4rl"), to=format
    ).path
    loader = rb.open(path).steps(10, seed=0, memory=4000, epochs=2)
    expected = list(pickle.loads(pickle.dumps(loader)))
    monkeypatch.setattr("rlds_builders.loading.loader._BATCH_GROUP_BYTES", 1)
    batches = iter(loader)
    initial_batches, request_log.is_down = [next(batches)], True
    threading.Timer(0.5, setattr, [request_log, "is_down", False]).start()
    with pytest.warns(episode_fetcher.StorageUnavailableWarning, match="no response"):
        assert_same_batches(initial_batches + list(batches), expected)
    monkeypatch.setattr(episode_fetcher, "_RETRY_TIMEOUT_SECONDS", 0.2)
    request_log.is_down = True
    with pytest.warns(episode_fetcher.StorageUnavailableWarning), pytest.raises(StorageError):
        list(loader)


def test_remote_loader_does_not_download_unselected_camera(s3, request_log, local_paths):
    dataset = rb.open(upload_dataset(local_paths["camera"], s3))
    assert_same_batches(
        *(source_dataset.steps(fields="action", seed=0) for source_dataset in (dataset, rb.open(local_paths["camera"])))
    )
    assert request_log.count_downloaded_bytes() < 0.05 * dataset.source.info.episodes.sizes.sum()


def test_remote_open_and_scan_make_bounded_request_count(s3, request_log, tmp_path):
    directory = rb.convert(make_step_id_dataset([3] * 400), tmp_path / "data").path
    url = upload_dataset(directory, f"{s3}/ours")
    request_log.clear()
    rb.open(url)
    assert len(request_log) <= 16 + 14
    shutil.rmtree(directory / "index")
    url = upload_dataset(directory, f"{s3}/bare")
    request_log.clear()
    assert len(collect_step_ids(rb.open(url).steps())) == 1200
    assert len(request_log) <= 16 * 6


def test_convert_downloads_remote_compressed_hdf5_about_once(s3, request_log, tmp_path):
    rng, step_count = np.random.default_rng(0), 100_000
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        arrays = {
            "observations": rng.random((step_count, 11)),
            "actions": rng.random((step_count, 2)),
            "rewards": np.ones(step_count),
        }
        arrays |= {"terminals": np.zeros(step_count, bool), "timeouts": np.arange(step_count) % 1000 == 999}
        for key, array in arrays.items():
            file.create_dataset(key, data=array, compression="gzip", compression_opts=1)
    as_path(f"{s3}/a.hdf5").write_bytes((tmp_path / "a.hdf5").read_bytes())
    assert rb.verify(tmp_path / "a.hdf5", rb.convert(f"{s3}/a.hdf5", tmp_path / "data", workers=1).path)
    assert request_log.count_downloaded_bytes() < 1.1 * (tmp_path / "a.hdf5").stat().st_size


def test_disk_cache_returns_correct_bytes_for_any_range_and_after_replacement(s3, monkeypatch):
    monkeypatch.setattr(block_cache, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(block_cache, "_block_cache", LruCache(6))
    rng = np.random.default_rng(0)
    for content in (rng.bytes(2050), rng.bytes(2050)):
        as_path(f"{s3}/file").write_bytes(content)
        with with_disk_cache(as_path(f"{s3}/file"), 3000).open("rb") as file:
            for byte_offset, byte_count in rng.integers(0, [2200, 900], (30, 2)).tolist():
                assert (
                    file.seek(byte_offset) == byte_offset
                    and file.read(byte_count) == content[byte_offset : byte_offset + byte_count]
                )
            assert file.seek(-5, os.SEEK_END) == 2045 and file.read() == content[-5:] and file.tell() == 2050


def test_disk_cache_avoids_second_download_and_respects_limit(s3, request_log, local_paths, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(block_cache, "_block_cache", LruCache(1))  # Simulate a new process.
    url, expected = upload_dataset(local_paths["camera"], s3), list(rb.open(local_paths["camera"]).steps(seed=0))

    def measure_download_bytes(url, cache):
        dataset = pickle.loads(pickle.dumps(rb.open(url, cache=cache)))
        request_log.clear()
        assert_same_batches(dataset.steps(seed=0), expected)
        return request_log.count_downloaded_bytes()

    def list_cached_blocks():
        return list(tmp_path.glob("rlds-builders/blocks/*"))

    download_bytes = measure_download_bytes(url, "1GB")
    assert download_bytes > 1e6 and measure_download_bytes(url, "1GB") == 0
    list_cached_blocks()[0].write_bytes(list_cached_blocks()[0].read_bytes()[:-9] + b"overwrite")
    assert 0 < measure_download_bytes(url, "1GB") < download_bytes / 4
    measure_download_bytes(upload_dataset(local_paths["camera"], f"{s3}/other"), "1MB")
    assert 0 < sum(file.stat().st_size for file in list_cached_blocks()) <= 1e6
    with pytest.raises(rb.UsageError, match="cache must be a number of bytes"):
        rb.open(url, cache="plenty")


def test_shuffle_buffer_works_in_forked_workers_after_peek(s3, local_paths):
    torch = pytest.importorskip("torch")
    loader = rb.open(upload_dataset(local_paths["numbered"], s3)).steps(50, seed=0, memory=20_000)
    next(iter(loader))
    batches = torch.utils.data.DataLoader(loader.to_torch(), batch_size=None, num_workers=2, timeout=60)
    assert sorted(collect_step_ids(batches)) == list_all_step_ids(ACTION_COUNTS)
