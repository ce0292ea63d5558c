"""`push` and `pull` on local, in-memory and S3 storage."""

import itertools
import json
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.sharing import local_transfer, uploader
from rlds_builders.sharing.listing import list_datasets
from rlds_builders.storage.paths import as_path
from tests.support.cli_runner import run_cli
from tests.support.corruption import flip_random_bit
from tests.support.datasets import make_counter_source
from tests.support.formats import WRITABLE_FORMATS, get_dataset_name, write_dataset
from tests.support.stock_tfds import read_with_tfds

SHARD_NAME = "count-train.tfrecord-00001"


def read_contents(path):
    path = Path(path)
    if path.is_file():
        return path.read_bytes()
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def corrupt_file(path):
    path.write_bytes(bytes(flip_random_bit(bytearray(path.read_bytes()), np.random.default_rng(0))))


def inject_interrupt(patch, owner, name, allowed_calls):
    """Make `owner.name` raise `KeyboardInterrupt` after `allowed_calls` calls."""
    original_function, call_counter = getattr(owner, name), itertools.count()

    def call_or_raise_interrupt(*arguments, **options):
        if next(call_counter) >= allowed_calls:
            raise KeyboardInterrupt
        return original_function(*arguments, **options)

    patch.setattr(owner, name, call_or_raise_interrupt)


def test_push_and_pull_output_opens_in_stock_tfds(local_directory, remote_url, tmp_path):
    assert run_cli("push", local_directory / "count", f"{remote_url}/team/count").exit_code == 0
    (entry,) = list_datasets(remote_url)
    assert (entry.url, entry.format, entry.episodes) == (f"{remote_url}/team/count/1.0.0", "rlds", 3)
    cli_result = run_cli("pull", f"{remote_url}/team/count", tmp_path / "got" / "count")
    assert cli_result.exit_code == 0
    assert str(tmp_path / "got/count/1.0.0") in cli_result.stdout
    assert read_contents(tmp_path / "got/count") == read_contents(local_directory / "count")
    episodes = read_with_tfds(tmp_path / "got/count/1.0.0")
    assert [episode["steps"]["action"][0, 0] for episode in episodes] == [100, 1100, 2100]


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_push_and_pull_round_trip_each_format(format, remote_url, tmp_path):
    name, source_path = get_dataset_name(format), write_dataset(make_counter_source(), tmp_path / "made", format)
    rb.push(source_path, f"{remote_url}/{name}")
    assert [(entry.episodes, entry.checksummed) for entry in list_datasets(remote_url)] == [(3, True)]
    transfer = rb.pull(f"{remote_url}/{name}", tmp_path / "got" / name)
    assert read_contents(transfer) == read_contents(source_path)
    assert os.listdir(tmp_path / "got") == [name]


def test_pull_into_minari_root_loads_in_minari(remote_url, tmp_path, monkeypatch):
    import minari

    rb.convert(make_counter_source(), tmp_path / "made/count-v0", to="minari")
    rb.push(tmp_path / "made", f"{remote_url}/count-v0")
    rb.pull(f"{remote_url}/count-v0", tmp_path / "root/count-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    assert [episode.actions[0, 0] for episode in minari.load_dataset("count-v0")] == [100, 1100, 2100]


def test_push_and_pull_copy_only_appended_files(local_directory, remote_url, tmp_path):
    rb.push(local_directory / "count", remote_url)
    rb.pull(remote_url, tmp_path / "got")
    initial_files = read_contents(local_directory / "count")
    rb.append(local_directory / "count.hdf5", local_directory / "count")
    changed_bytes = sum(
        len(content)
        for name, content in read_contents(local_directory / "count").items()
        if content != initial_files.get(name)
    )
    assert rb.push(local_directory / "count", remote_url, overwrite=True).copied == changed_bytes
    assert rb.pull(remote_url, tmp_path / "got", overwrite=True).copied == changed_bytes
    assert len(rb.open(tmp_path / "got")) == 6


def test_push_and_pull_preserve_version_number(local_directory, remote_url, tmp_path):
    (local_directory / "count/1.0.0").rename(local_directory / "count/2.1.0")
    rb.push(local_directory / "other/count", f"{remote_url}/count")
    rb.push(local_directory / "count/2.1.0", f"{remote_url}/count")
    assert rb.pull(f"{remote_url}/count", tmp_path / "got").path == tmp_path / "got/2.1.0"
    assert len(rb.open(rb.pull(f"{remote_url}/count/1.0.0", tmp_path / "got"))) == 8


def test_push_and_pull_copy_single_file_into_directory(local_directory, remote_url, tmp_path):
    rb.push(local_directory / "count.hdf5", f"{remote_url}/")
    assert read_contents(rb.pull(f"{remote_url}/count.hdf5", tmp_path).path) == read_contents(
        local_directory / "count.hdf5"
    )
    assert (tmp_path / "count.hdf5").is_file()


def test_push_omits_hidden_files_and_follows_links(local_directory, remote_url, tmp_path):
    expected_files = read_contents(local_directory / "parts")
    (local_directory / "parts/part [0].hdf5").rename(tmp_path / "blob")
    (local_directory / "parts/part [0].hdf5").symlink_to(tmp_path / "blob")
    (local_directory / "parts/circle").symlink_to(local_directory / "parts")
    (local_directory / "parts/.env").write_text("TOKEN=secret")
    rb.push(local_directory / "parts", f"{remote_url}/parts")
    assert not as_path(f"{remote_url}/parts/.env").exists()
    assert read_contents(rb.pull(f"{remote_url}/parts", tmp_path / "got")) == expected_files


def test_push_rejects_ancestor_directory_of_dataset(tmp_path):
    log_directory = rb.convert(make_counter_source(), tmp_path / "project/runs/log", to="envlogger").path
    (tmp_path / "project/passwords.txt").write_text("secret")
    with pytest.raises(rb.UsageError, match=f"Push only the dataset: {log_directory}"):
        rb.push(tmp_path / "project", tmp_path / "shared")
    assert [(entry.url, entry.format) for entry in list_datasets(tmp_path)] == [(str(log_directory), "envlogger")]


def test_push_and_pull_copy_nothing_when_up_to_date(local_directory, remote_url, tmp_path):
    for transfer_function, paths in (
        (rb.push, (local_directory / "count", remote_url)),
        (rb.pull, (remote_url, tmp_path / "got")),
    ):
        first_transfer, second_transfer = transfer_function(*paths), transfer_function(*paths)
        assert (first_transfer.copied, second_transfer.copied) == (first_transfer.size, 0)
        assert "up to date" in str(second_transfer)


def test_push_and_pull_require_overwrite_and_copy_only_changes(local_directory, remote_url, tmp_path):
    rb.push(local_directory / "parts", f"{remote_url}/parts")
    rb.pull(f"{remote_url}/parts", tmp_path / "got")
    (local_directory / "parts/part [0].hdf5").unlink()
    shutil.copy(local_directory / "parts/part [1].hdf5", local_directory / "parts/part [3].hdf5")
    for transfer_function, paths in (
        (rb.push, (local_directory / "parts", f"{remote_url}/parts")),
        (rb.pull, (f"{remote_url}/parts", tmp_path / "got")),
    ):
        with pytest.raises(rb.UsageError, match="overwrite=True"):
            transfer_function(*paths)
        assert (
            transfer_function(*paths, overwrite=True).copied == (local_directory / "parts/part [3].hdf5").stat().st_size
        )
    assert read_contents(tmp_path / "got") == read_contents(local_directory / "parts")
    assert not as_path(f"{remote_url}/parts/part [0].hdf5").exists()


@pytest.mark.parametrize("unrelated_name", ["thesis.tex", ".git/HEAD"])
def test_push_and_pull_overwrite_rejects_directory_with_unrelated_files(
    unrelated_name, local_directory, remote_url, tmp_path
):
    rb.push(local_directory / "parts", f"{remote_url}/parts")
    user_directory = shutil.copytree(local_directory / "parts", tmp_path / "mine")
    (user_directory / "part [0].hdf5").unlink()
    (user_directory / unrelated_name).parent.mkdir(exist_ok=True)
    (user_directory / unrelated_name).write_text("years of work")
    initial_files = read_contents(user_directory)
    for transfer_function, source_path in ((rb.pull, f"{remote_url}/parts"), (rb.push, local_directory / "parts")):
        with pytest.raises(rb.UsageError, match="not part of a dataset"):
            transfer_function(source_path, user_directory, overwrite=True)
    with pytest.raises(rb.UsageError, match="not part of a dataset"):
        rb.push(local_directory / "parts", remote_url, overwrite=True)
    assert read_contents(user_directory) == initial_files


@pytest.mark.parametrize(
    ("corrupt_shard", "cause"),
    [
        (corrupt_file, "fails its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.unlink(), "missing"),
    ],
)
def test_pull_rejects_corrupt_copy_and_push_repairs_it(corrupt_shard, cause, local_directory, remote_url, tmp_path):
    rb.push(local_directory / "count", remote_url)
    corrupt_shard(as_path(f"{remote_url}/1.0.0/{SHARD_NAME}"))
    cli_result = run_cli("pull", remote_url, tmp_path / "got" / "count")
    assert cli_result.exit_code == 1
    assert SHARD_NAME in cli_result.stderr and cause in cli_result.stderr
    assert not (tmp_path / "got").exists()
    rb.push(local_directory / "count", remote_url, overwrite=True)
    assert read_contents(rb.pull(remote_url, tmp_path / "got")) == read_contents(local_directory / "count/1.0.0")


def test_push_rejects_truncated_shard(local_directory, tmp_path):
    os.truncate(local_directory / "count/1.0.0" / SHARD_NAME, 100)
    with pytest.raises(rb.DataError, match="truncated"):
        rb.push(local_directory / "count", tmp_path / "shared")
    assert not (tmp_path / "shared").exists()


@pytest.mark.parametrize("name", ["count", "parts", "count.hdf5"])
def test_push_exposes_no_dataset_when_interrupted_and_resumes(name, local_directory, remote_url, tmp_path, monkeypatch):
    url = f"{remote_url}/{name}"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_interrupt(patch, uploader.DatasetUploader, "_commit_upload", allowed_calls=0)
        inject_interrupt(patch, local_transfer, "commit_output", allowed_calls=0)
        rb.push(local_directory / name, url)
    assert list_datasets(remote_url) == []
    with pytest.raises(rb.Error, match=r"has not finished|no such file"):
        rb.pull(url, tmp_path / "got")
    with pytest.raises(rb.Error):
        rb.open(url)
    assert rb.push(local_directory / name, url).copied == 0
    assert read_contents(rb.pull(url, tmp_path / "got" / name)) == read_contents(
        rb.open(local_directory / name).source.path
    )


@pytest.mark.slow
def test_push_overwrite_interrupted_at_any_point_never_mixes_datasets(local_directory, tmp_path, monkeypatch):
    memory_fs = fsspec.filesystem("memory")
    old_files = read_contents(local_directory / "count/1.0.0")
    new_files = read_contents(local_directory / "other/count/1.0.0")
    for method in ("put_file", "pipe_file", "rm_file", "cp_file"):
        for allowed_calls in itertools.count(0, 1 if method == "pipe_file" else 5):
            memory_fs.store.clear()
            rb.push(local_directory / "count", "memory://count")
            with monkeypatch.context() as patch:
                inject_interrupt(patch, type(memory_fs), method, allowed_calls)
                try:
                    rb.push(local_directory / "other/count", "memory://count", overwrite=True)
                    break
                except KeyboardInterrupt:
                    pass
            if list_datasets("memory://count") or method == "put_file":
                assert read_contents(rb.pull("memory://count", tmp_path / "got", overwrite=True)) in (
                    old_files,
                    new_files,
                )
            else:
                with pytest.raises(rb.DataError):
                    rb.pull("memory://count", tmp_path / "got", overwrite=True)
            rb.push(local_directory / "other/count", "memory://count", overwrite=True)
            assert read_contents(rb.pull("memory://count", tmp_path / "got", overwrite=True)) == new_files
            assert len(memory_fs.store) == len(new_files) + 1
        assert allowed_calls > 0
    memory_fs.store.clear()


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_pull_resumes_inside_partial_file(is_corrupt, local_directory, remote_url, tmp_path, monkeypatch):
    rb.push(local_directory / "count.hdf5", f"{remote_url}/count.hdf5")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_interrupt(patch, local_transfer, "commit_output", allowed_calls=0)
        rb.pull(f"{remote_url}/count.hdf5", tmp_path / "got/count.hdf5")
    assert not (tmp_path / "got/count.hdf5").exists()
    (partial_file,) = (tmp_path / "got").rglob("count.hdf5")
    os.truncate(partial_file, 1000)
    if is_corrupt:
        corrupt_file(partial_file)
    transfer = rb.pull(f"{remote_url}/count.hdf5", tmp_path / "got/count.hdf5")
    assert transfer.copied == transfer.size - (0 if is_corrupt else 1000)
    assert read_contents(transfer) == read_contents(local_directory / "count.hdf5")


@pytest.mark.parametrize(
    "name",
    [
        "../escaped",
        "a/../../escaped",
        "{tmp}/escaped",
        "..\\escaped",
        "C:escaped",
        ".git/config",
        "a//b",
        "",
        "a\0",
        f"{SHARD_NAME}/x",
    ],
)
def test_pull_rejects_unsafe_manifest_names(name, local_directory, tmp_path):
    pushed_path = rb.push(local_directory / "count", tmp_path / "shared/count").path
    manifest = json.loads((pushed_path / CHECKSUM_MANIFEST_FILE).read_text())
    manifest["files"][name.format(tmp=tmp_path)] = manifest["files"][SHARD_NAME]
    (pushed_path / CHECKSUM_MANIFEST_FILE).write_text(json.dumps(manifest))
    shutil.copy(pushed_path / SHARD_NAME, pushed_path.parent / "escaped")
    initial_files = read_contents(tmp_path)
    cli_result = run_cli("pull", pushed_path, tmp_path / "got/count")
    assert (cli_result.exit_code, CHECKSUM_MANIFEST_FILE in cli_result.stderr) == (1, True)
    assert read_contents(tmp_path) == initial_files


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "files": {"a": 1}}', "[" * 100_000])
def test_pull_and_list_report_corrupt_manifest(text, local_directory, tmp_path):
    pushed_path = rb.push(local_directory / "count", tmp_path / "shared").path
    (pushed_path / CHECKSUM_MANIFEST_FILE).write_text(text)
    with pytest.raises(rb.DataError, match="checksum manifest is corrupt"):
        rb.pull(pushed_path, tmp_path / "got")
    assert [entry.format for entry in list_datasets(pushed_path)] == ["corrupt"]


def test_pull_accepts_unpushed_dataset_only_if_it_opens(local_directory, remote_url, tmp_path):
    for name, content in read_contents(local_directory / "count").items():
        as_path(f"{remote_url}/{name}").parent.mkdir(parents=True, exist_ok=True)
        as_path(f"{remote_url}/{name}").write_bytes(content)
    transfer = rb.pull(remote_url, tmp_path / "got")
    assert read_contents(tmp_path / "got") == read_contents(local_directory / "count")
    assert "no checksums" in str(transfer)
    as_path(f"{remote_url}/1.0.0/{SHARD_NAME}").unlink()
    with pytest.raises(rb.DataError, match="shard is missing"):
        rb.pull(remote_url, tmp_path / "again")
    assert not (tmp_path / "again").exists()


@pytest.mark.integration
def test_pull_reads_from_http_server(local_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rb.push(local_directory / "count", tmp_path / "site/count")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert [entry.url for entry in list_datasets(url)] == [f"{url}/count/1.0.0"]
        rb.pull(f"{url}/count", tmp_path / "got")
        server.shutdown()
    assert read_contents(tmp_path / "got") == read_contents(local_directory / "count")


def test_push_and_pull_reject_invalid_arguments(local_directory, tmp_path):
    rb.push(local_directory / "parts", tmp_path / "team/parts")
    arguments_by_message = {
        "Specify one, such as": ("pull", tmp_path / "team", tmp_path / "got"),
        "overlaps": ("push", local_directory / "parts", local_directory / "parts/copy"),
        "no such file": ("pull", tmp_path / "absent", tmp_path / "got"),
        "use push": ("pull", local_directory / "count", "memory://elsewhere"),
        "is a file": ("push", local_directory / "parts", local_directory / "count.hdf5"),
        "extras s3, gcs and hub": ("push", local_directory / "count", "nonesuch://bucket/count"),
    }
    for message, arguments in arguments_by_message.items():
        cli_result = run_cli(*arguments)
        assert (cli_result.exit_code, message in cli_result.stderr) == (2, True), cli_result.stderr
    with pytest.raises(rb.UsageError, match="Save or pull"):
        rb.push(rb.open(local_directory / "count")[:1], tmp_path / "shared")


def test_push_reports_invalid_credentials(s3, local_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(fsspec.config.conf["s3"], "key", "testing")
        patch.setitem(fsspec.config.conf["s3"], "secret", "mistyped")
        cli_result = run_cli("push", local_directory / "count", s3)
    assert cli_result.exit_code == 1
    assert s3 in cli_result.stderr and "credentials" in cli_result.stderr
