"""The real Hugging Face client, against a mock Hub server."""

import pytest

import rlds_builders as rb
from rlds_builders.sharing.listing import list_datasets
from rlds_builders.storage.hub import HubWriter, is_hub_repository
from rlds_builders.storage.paths import as_path
from tests.support.cli_runner import run_cli, run_python
from tests.support.datasets import make_counter_source, make_random_source
from tests.support.formats import WRITABLE_FORMATS, get_dataset_name, get_required_options, write_dataset

BINARY_CONTENT = bytes(range(256))
CARD_CONTENT = b"# Our robot's data\n"


def read_directory_files(directory):
    return {
        file.relative_to(directory).as_posix(): file.read_bytes() for file in directory.rglob("*") if file.is_file()
    }


def test_is_hub_repository_accepts_only_repository_urls(hub, tmp_path):
    assert is_hub_repository(as_path(hub.url))
    assert not any(is_hub_repository(as_path(path)) for path in (tmp_path, "memory://data", "hf://buckets/team/data"))


@pytest.mark.parametrize("prefix", ["", "run[1]/a b#%41/"])
def test_hub_writer_adds_and_removes_exact_names(hub, tmp_path, prefix):
    directory = as_path(f"{hub.url}/{prefix}")
    hub.files |= {f"{prefix}{name}": b"old" for name in ("a[1]", "a1", "*", "both")}
    assert not (directory / "deep/large").exists()
    (tmp_path / "large").write_bytes(BINARY_CONTENT)
    HubWriter(directory).commit_files(
        {"deep/large": tmp_path / "large", "both": b"new", "empty": b""}, ["a[1]", "*", "both"]
    )
    assert len(hub.commits) == 1
    assert list(hub.uploads.values()) == [BINARY_CONTENT]
    assert hub.files.pop(".gitattributes")
    expected_files = {"a1": b"old", "both": b"new", "deep/large": BINARY_CONTENT, "empty": b""}
    assert hub.files == {f"{prefix}{name}": content for name, content in expected_files.items()}
    with (directory / "deep/large").open("rb") as file:
        file.seek(250)
        assert file.read(3) == BINARY_CONTENT[250:253]


def test_hub_writer_commits_to_revision_in_url(hub):
    hub.branches["new/data"] = {}
    HubWriter(as_path(f"{hub.url}@new%2Fdata/count")).commit_files({"large": BINARY_CONTENT}, [])
    assert hub.branches["new/data"] == {"count/large": BINARY_CONTENT}
    assert list(hub.files) == [".gitattributes"]


def test_hub_writer_ignores_repository_gitignore(hub):
    hub.files[".gitignore"] = b"*.npy\n"
    HubWriter(as_path(hub.url)).commit_files({"index.npy": BINARY_CONTENT}, [])
    assert hub.files["index.npy"] == BINARY_CONTENT


def test_push_uploads_36_files_in_one_commit(hub, tmp_path):
    for index in range(36):
        rb.convert(make_random_source(seed=index), tmp_path / "parts" / f"part [{index}].hdf5", to="d4rl")
    assert rb.push(tmp_path / "parts", f"{hub.url}/parts").files == 36
    assert len(hub.commits) == 1
    assert read_directory_files(rb.pull(f"{hub.url}/parts", tmp_path / "got").path) == read_directory_files(
        tmp_path / "parts"
    )
    assert rb.push(tmp_path / "parts", f"{hub.url}/parts").copied == 0
    assert len(hub.commits) == 1


@pytest.mark.parametrize("name", ["count", "parts"])
def test_push_to_repository_root_preserves_repository_files(hub, local_directory, tmp_path, name):
    hub.files["README.md"] = CARD_CONTENT
    repository_files = dict(hub.files)
    assert run_cli("push", local_directory / name, hub.url).exit_code == 0
    assert len(hub.commits) == 1
    assert [(entry.episodes, entry.checksummed) for entry in list_datasets(hub.url)] == [
        (len(rb.open(local_directory / name)), True)
    ]
    assert rb.verify(local_directory / name, hub.url)
    rb.pull(hub.url, tmp_path / "got")
    assert read_directory_files(tmp_path / "got") == read_directory_files(local_directory / name)

    (local_directory / "parts/part [0].hdf5").unlink()
    newer_path = local_directory / ("other/count" if name == "count" else name)
    assert run_cli("push", newer_path, hub.url, "--overwrite").exit_code == 0
    assert len(hub.commits) == 2
    assert rb.verify(newer_path, hub.url)
    assert hub.files.items() >= repository_files.items()


def test_push_overwrite_replaces_dataset_in_one_commit(hub, local_directory, tmp_path):
    rb.push(local_directory / "other/count", f"{hub.url}/count")
    with pytest.raises(rb.UsageError, match="overwrite=True"):
        rb.push(local_directory / "count", f"{hub.url}/count")
    rb.push(local_directory / "count", f"{hub.url}/count", overwrite=True)
    assert len(hub.commits) == 2
    visible_files = {
        name.removeprefix("count/"): content for name, content in hub.files.items() if "/." not in f"/{name}"
    }
    assert visible_files == read_directory_files(local_directory / "count")


def test_verify_reads_hub_data_pushed_by_another_process(hub, local_directory):
    assert list_datasets(hub.url) == []
    run_python(
        "import sys, rlds_builders as rb; rb.push(*sys.argv[1:])",
        local_directory / "count.hdf5",
        f"{hub.url}/count.hdf5",
    )
    assert len(hub.commits) == 1
    assert rb.verify(local_directory / "count.hdf5", f"{hub.url}/count.hdf5")


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_convert_to_hub_makes_one_commit(hub, tmp_path, format):
    url = f"{hub.url}/{get_dataset_name(format)}"
    rb.convert(make_random_source(), url, format, workers=2, **get_required_options(format))
    assert len(hub.commits) == 1
    assert rb.verify(make_random_source(), url)
    rb.convert(make_counter_source(), url, format, overwrite=True, **get_required_options(format))
    assert len(hub.commits) == 2
    assert rb.verify(make_counter_source(), url)
    write_dataset(make_counter_source(), tmp_path, format)
    assert {name for name in hub.files if "/." not in f"/{name}"} == read_directory_files(tmp_path).keys()


@pytest.mark.parametrize("command", ["push", "convert"])
def test_commands_report_hub_permission_error_with_url(hub, local_directory, command):
    hub.read_only = True
    for url in (f"{hub.url}/count", "hf://datasets/team/misspelt/count"):
        cli_result = run_cli(command, local_directory / "count", url)
        assert cli_result.exit_code != 0
        assert url in cli_result.stderr
    assert not hub.commits
