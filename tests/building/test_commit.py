"""Replacement of a directory that contains a dataset."""

import os
import sys

import pytest

from rlds_builders.building import commit, staging_directories


@pytest.mark.parametrize("can_swap", [True, False] if sys.platform == "linux" else [False])
def test_commit_output_is_atomic_if_swap_is_supported(tmp_path, monkeypatch, can_swap):
    destination, existence_checks, original_rename = tmp_path / "data", [], os.rename
    destination.mkdir()
    (destination / "old").touch()
    monkeypatch.setattr(
        os, "rename", lambda *paths: (original_rename(*paths), existence_checks.append(destination.exists()))
    )
    if not can_swap:
        monkeypatch.setattr(commit, "_swap_directories", lambda *_: False)
    with staging_directories.open_staging_root(destination) as staging_root:
        (staging_directory := staging_root / "stage").mkdir()
        (staging_directory / "new").touch()
        commit.commit_output(staging_directory, destination, staging_root, ["old"])
        assert not staging_directory.exists()
    assert all(existence_checks) == can_swap
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["data", "new"]
