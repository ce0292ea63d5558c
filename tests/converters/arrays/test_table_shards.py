"""Episodes that continue in the next table file."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb

ROWS = np.arange(12)


def write_shards(directory, rows_per_shard, **columns):
    directory.mkdir(exist_ok=True)
    table = pa.table({"obs": ROWS, "action": ROWS} | columns)
    for index, start in enumerate(range(0, len(table), rows_per_shard)):
        pq.write_table(table.slice(start, rows_per_shard), directory / f"{index}.parquet")
    return directory


def read_actions(path, **options):
    dataset = rb.open(path, **options)
    lengths = dataset.table()["length"].to_pylist()
    return [episode.steps["action"][:length].tolist() for episode, length in zip(dataset, lengths, strict=True)]


def split_rows(*lengths):
    return [rows.tolist() for rows in np.split(ROWS, np.cumsum(lengths))[:-1]]


@pytest.mark.parametrize(
    ("rows_per_shard", "continuation_indicator"),
    [
        (5, {}),
        (3, {"next_obs": ROWS + 1}),
        (3, {"terminated": ROWS % 6 == 5}),
        (3, {"timestamp": ROWS / 10}),
        (3, {"step": ROWS % 6}),
    ],
)
def test_open_joins_episodes_that_continue(rows_per_shard, continuation_indicator, tmp_path):
    write_shards(tmp_path, rows_per_shard, eps_id=np.repeat([907, 113], 6), **continuation_indicator)
    assert read_actions(tmp_path) == split_rows(6, 6)
    assert [episode["episode_id"] for episode in rb.open(tmp_path)] == ["907", "113"]


@pytest.mark.parametrize(
    ("columns", "lengths"),
    [
        ({"episode": ROWS // 3 % 2}, (3, 3, 3, 3)),
        ({"episode": 0 * ROWS, "done": ROWS == 5}, (6, 6)),
        ({"episode": 0 * ROWS, "timestamp": ROWS % 6 / 10}, (6, 6)),
        ({"episode": 0 * ROWS, "next_obs": np.where(ROWS == 5, -1, ROWS + 1)}, (6, 6)),
        ({"episode": ROWS // 6}, (6, 6)),
    ],
)
def test_open_separates_episodes_that_reuse_ids(columns, lengths, tmp_path):
    assert read_actions(write_shards(tmp_path, 6, **columns)) == split_rows(*lengths)


@pytest.mark.parametrize(
    ("ids", "expected_joined", "expected_separate"),
    [
        (0 * ROWS, split_rows(12), split_rows(6, 6)),
        (ROWS % 2, [ROWS[::2].tolist(), ROWS[1::2].tolist()], [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]),
    ],
)
def test_open_rejects_shared_ids_without_evidence_of_continuation(ids, expected_joined, expected_separate, tmp_path):
    write_shards(tmp_path, 6, episode=ids)
    with pytest.raises(rb.DataError, match=r"(?s)episode 0 is also in 0.parquet.*join_files=True.*join_files=False"):
        rb.open(tmp_path)
    assert [read_actions(tmp_path, join_files=value) for value in (True, False)] == [expected_joined, expected_separate]


def test_open_joins_within_each_split(tmp_path):
    for split in ("train", "val"):
        write_shards(tmp_path / split, 5, episode=ROWS // 6)
    assert [read_actions(tmp_path, split=split) for split in ("train", "val")] == [split_rows(6, 6)] * 2


def test_open_joins_shards_of_each_worker(tmp_path):
    write_shards(tmp_path, 2, episode=np.repeat([0, 0, 1], 4), terminated=ROWS % 4 == 3, next_obs=ROWS + 1)
    assert read_actions(tmp_path) == split_rows(4, 4, 4)


def test_open_does_not_join_across_skipped_shard(tmp_path):
    write_shards(tmp_path, 3, episode=0 * ROWS, step=ROWS)
    (tmp_path / "2.parquet").write_bytes(b"PAR1")
    assert read_actions(tmp_path, skip_bad=True) == [[0, 1, 2, 3, 4, 5], [9, 10, 11]]


def test_open_with_join_files_splits_at_flags_without_ids(tmp_path):
    write_shards(tmp_path, 5, terminated=ROWS % 6 == 5)
    assert read_actions(tmp_path, join_files=True) == split_rows(6, 6)


def write_array_shards(directory, suffix, rows_per_shard, get_constants=lambda index: {}, **columns):
    columns = {"obs": ROWS, "action": ROWS} | columns
    for index, start in enumerate(range(0, len(ROWS), rows_per_shard)):
        arrays = {key: column[start : start + rows_per_shard] for key, column in columns.items()} | get_constants(index)
        if suffix == "npz":
            np.savez(directory / f"chunk_{index}.npz", **arrays)
        else:
            with h5py.File(directory / f"chunk_{index}.hdf5", "w") as file:
                file.update(arrays)
    return directory


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
@pytest.mark.parametrize(
    ("columns", "options", "lengths"),
    [
        ({"episode_id": ROWS // 4}, {}, (4, 4, 4)),
        ({"episode_id": ROWS // 4}, {"join_files": False}, (4, 1, 3, 2, 2)),
        ({"episode_id": ROWS % 5 // 3}, {}, (3, 2, 3, 2, 2)),
        ({"terminated": np.isin(ROWS, [2, 6, 11])}, {"join_files": True}, (3, 4, 5)),
    ],
)
def test_open_joins_array_files(suffix, columns, options, lengths, tmp_path):
    write_array_shards(tmp_path, suffix, 5, lambda index: {"gravity": np.float32([0, 0, -9.8])}, **columns)
    assert read_actions(tmp_path, **options) == split_rows(*lengths)


def test_open_rejects_joining_array_files_whose_constants_differ(tmp_path):
    write_array_shards(tmp_path, "npz", 5, lambda index: {"seed": index}, episode_id=ROWS // 4)
    with pytest.raises(rb.DataError, match=r"'seed' .* expected the same value or one row per step.*join_files=False"):
        rb.open(tmp_path)
    assert read_actions(tmp_path, ignore="seed") == split_rows(4, 4, 4)
