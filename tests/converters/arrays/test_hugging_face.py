"""Directories written by Hugging Face's `save_to_disk`, including datasets of the imitation library."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb

ACTION_COUNTS = [2, 4, 3]
TRAJECTORIES = {
    "obs": [[[action_count, step] for step in range(action_count + 1)] for action_count in ACTION_COUNTS],
    "acts": [list(range(1, action_count + 1)) for action_count in ACTION_COUNTS],
    "infos": [['{"py/object": "os.system"}'] * action_count for action_count in ACTION_COUNTS],
    "terminal": [True, False, True],
    "rews": [[0.5] * action_count for action_count in ACTION_COUNTS],
}


def save_to_disk(directory, columns, rows_per_shard):
    """Write `columns` to `directory` as Hugging Face does, plus a cache file like that of `Dataset.map`."""
    directory.mkdir(exist_ok=True)
    table = pa.table(columns)
    shards = {
        f"data-{start:05}.arrow": table.slice(start, rows_per_shard) for start in range(0, len(table), rows_per_shard)
    }
    for name, shard in (shards | {"cache-1f.arrow": table}).items():
        with pa.OSFile(str(directory / name), "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(shard)
    (directory / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in shards]}))
    (directory / "dataset_info.json").write_text('{"citation": "", "description": "", "features": {}}')
    return directory


def assert_trajectories(dataset):
    assert [episode.steps["observation"].tolist() for episode in dataset] == TRAJECTORIES["obs"]
    assert [episode.steps["action"][:-1].tolist() for episode in dataset] == TRAJECTORIES["acts"]
    assert [episode.steps["is_terminal"][-1] for episode in dataset] == TRAJECTORIES["terminal"]
    assert [episode.steps["infos"][:-1].tolist() for episode in dataset] == TRAJECTORIES["infos"]


@pytest.mark.parametrize("rows_per_shard", [1, 2, 3])
def test_open_reads_imitation_directory(rows_per_shard, tmp_path):
    dataset = rb.open(save_to_disk(tmp_path, TRAJECTORIES, rows_per_shard))
    assert_trajectories(dataset)
    assert dataset.table()["return"].to_pylist() == [1, 2, 1.5]


def test_open_reads_imitation_parquet_without_rewards(tmp_path):
    pq.write_table(pa.table(TRAJECTORIES).drop_columns("rews"), tmp_path / "train.parquet")
    assert_trajectories(rb.open(tmp_path / "train.parquet"))


def test_open_reports_imitation_trajectory_of_wrong_length(tmp_path):
    save_to_disk(tmp_path, TRAJECTORIES | {"rews": [[1.0] * 2] * 3}, 3)
    with pytest.raises(rb.DataError, match="column 'rews' has 2 values in trajectory 1; expected 4"):
        rb.open(tmp_path)


@pytest.mark.parametrize("rows_per_shard", [5, 12])
def test_open_reads_each_split_as_one_table(rows_per_shard, tmp_path):
    rows = np.arange(12)
    for split in ("train", "test"):
        save_to_disk(tmp_path / split, {"obs": rows, "action": rows, "terminated": rows % 6 == 5}, rows_per_shard)
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    for split in ("train", "test"):
        actions = [episode.steps["action"].tolist() for episode in rb.open(tmp_path, split=split)]
        assert actions == rows.reshape(2, 6).tolist()


def test_open_reports_missing_shard(tmp_path):
    (save_to_disk(tmp_path, TRAJECTORIES, 1) / "data-00001.arrow").unlink()
    with pytest.raises(rb.DataError, match=r"shard 'data-00001\.arrow' does not exist"):
        rb.open(tmp_path)
