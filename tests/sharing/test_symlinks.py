"""Symbolic links in a directory that is pushed or pulled."""

import hashlib

import pytest

import rlds_builders as rb
from rlds_builders.formats import registry
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_counter_source
from tests.support.formats import WRITABLE_FORMATS, write_dataset
from tests.support.hub import read_files
from tests.support.lerobot import write_lerobot

CACHE_LAYOUTS = {
    "hugging face": lambda digest: f"hub/datasets--team--repo/blobs/{digest}",
    "git-annex": lambda digest: f"data/.git/annex/objects/Xk/9q/MD5-s1--{digest}/MD5-s1--{digest}",
    "dvc": lambda digest: f".dvc/cache/files/md5/{digest[:2]}/{digest[2:]}",
}


@pytest.fixture
def secret_file(tmp_path):
    (tmp_path / "private").mkdir()
    (file := tmp_path / "private/key.txt").write_text("not part of the dataset")
    return file


def read_copy(transfer):
    return {name: content for name, content in read_files(transfer.path).items() if not name.startswith(".rlds-b")}


def replace_with_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)
    file.symlink_to(target)


@pytest.mark.parametrize("format", [name for name in WRITABLE_FORMATS if registry.get_directory_format(name)])
def test_push_and_pull_omit_links_out_of_dataset(tmp_path, secret_file, format):
    directory = write_dataset(make_counter_source(), tmp_path, format, workers=1)
    expected_files = read_files(directory)
    (directory / ".env").write_text("TOKEN=secret")
    for name, target in {
        "notes.txt": secret_file,
        "extra": secret_file.parent,
        "settings.txt": directory / ".env",
    }.items():
        (directory / name).symlink_to(target)
    for transfer_function in (rb.push, rb.pull):
        transfer = transfer_function(directory, tmp_path / transfer_function.__name__ / "data")
        assert read_copy(transfer) == expected_files
        assert [name.split("/")[0] for name in transfer.omitted_links] == ["extra", "notes.txt", "settings.txt"]
        assert str(transfer).endswith("notes.txt, settings.txt.")


@pytest.mark.parametrize("command", ["push", "pull"])
def test_commands_require_follow_links_choice_if_dataset_lists_no_files(
    local_directory, tmp_path, secret_file, command
):
    (local_directory / "parts/notes.txt").symlink_to(secret_file)
    assert "--no-follow-links" in run_cli(command, local_directory / "parts", tmp_path / "rejected").stderr
    assert not (tmp_path / "rejected").exists()
    for flag, is_copied in {"--follow-links": True, "--no-follow-links": False}.items():
        assert run_cli(command, local_directory / "parts", tmp_path / str(is_copied), flag).exit_code == 0
        assert (tmp_path / str(is_copied) / "notes.txt").exists() == is_copied


def test_push_rejects_link_with_optional_file_name(tmp_path, secret_file):
    directory = write_dataset(make_counter_source(), tmp_path, "lerobot")
    (directory / "README.md").unlink()
    (directory / "README.md").symlink_to(secret_file)
    with pytest.raises(rb.UsageError, match=r"README\.md is a link to .*key\.txt"):
        rb.push(directory, tmp_path / "shared")


@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
def test_push_follows_links_into_content_cache(tmp_path, layout):
    write_lerobot(directory := tmp_path / "data", "v3.0")
    (directory / "README.md").write_text("# Card")
    expected_files = read_files(directory)
    for name, content in expected_files.items():
        replace_with_link(directory / name, tmp_path / CACHE_LAYOUTS[layout](hashlib.md5(content).hexdigest()))
    assert read_copy(rb.push(directory, tmp_path / "shared")) == expected_files
    (directory / "README.md").resolve().unlink()
    with pytest.raises(rb.DataError, match="not in the cache"):
        rb.push(directory, tmp_path / "other")


def test_push_copies_only_dataset_files_from_linked_directory(tmp_path):
    directory = write_dataset(make_counter_source(), tmp_path, "lerobot")
    expected_files = read_files(directory)
    for name in ("data", "meta"):
        replace_with_link(directory / name, tmp_path / "disk" / name)
        (tmp_path / "disk" / name / "unrelated.txt").write_text("not part of the dataset")
    assert read_copy(rb.push(directory, tmp_path / "shared")) == expected_files
