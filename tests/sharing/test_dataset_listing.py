"""`list_datasets` on local and remote storage."""

import pytest

import rlds_builders as rb
from rlds_builders.sharing.listing import list_datasets
from rlds_builders.storage.paths import as_path
from tests.support.datasets import make_counter_source


def test_list_datasets_includes_unpushed_datasets(tmp_path):
    rb.convert(make_counter_source(), tmp_path / "team" / "count")
    rb.convert(make_counter_source(), tmp_path / "flat" / "count.hdf5", to="d4rl")
    (tmp_path / "notes.txt").write_text("not a dataset")
    actual_entries = [(entry.url, entry.format, entry.episodes) for entry in list_datasets(tmp_path)]
    assert actual_entries == [(f"{tmp_path}/flat", "d4rl", None), (f"{tmp_path}/team/count/1.0.0", "rlds", 3)]


def test_list_datasets_rejects_missing_directory(tmp_path):
    with pytest.raises(rb.UsageError, match="no such file or directory"):
        list_datasets(tmp_path / "absent")


def test_list_datasets_reads_s3(s3):
    as_path(f"{s3}/a/1.0.0/dataset_info.json").write_text('{"splits": [{"shardLengths": ["2", "3"]}]}')
    assert list(map(str, list_datasets(s3))) == [f"{s3}/a/1.0.0  (rlds, 5 episodes, 42 bytes, no checksums)"]


def test_list_datasets_includes_pushed_single_file(local_directory, remote_url):
    rb.push(local_directory / "count.hdf5", f"{remote_url}/flat/count.hdf5")
    for url in (remote_url, f"{remote_url}/flat/count.hdf5"):
        assert [(entry.url, entry.episodes) for entry in list_datasets(url)] == [(f"{remote_url}/flat/count.hdf5", 3)]


def test_list_datasets_escapes_control_characters(local_directory, tmp_path):
    rb.push(local_directory / "count.hdf5", tmp_path / "shared" / "a\x1b[2J\n.hdf5")
    (entry,) = list_datasets(tmp_path / "shared")
    assert "a\\x1b[2J\\n.hdf5" in str(entry)
