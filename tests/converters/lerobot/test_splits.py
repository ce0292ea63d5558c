"""Each split of an export is a separate LeRobot dataset, and all splits are opened as one dataset."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from tests.support.datasets import make_random_source
from tests.support.lerobot import write_lerobot
from tests.support.lerobot_files import list_datasets, read_data_table, read_json, write_annotated_dataset

SPLITS = {"val": [1, 3], "train": [0, 2, 4]}


def make_dataset(splits=SPLITS, first_label=0):
    """Return a source with `splits`. Each episode's actions equal its label, which counts from `first_label`."""
    labels = range(first_label, first_label + sum(map(len, splits.values())))
    episodes = [{key: np.full((3, 2), label, np.float32) for key in ("observation", "action")} for label in labels]
    return rb.from_episodes(episodes).source.with_info(splits={name: np.array(splits[name]) for name in splits})


def export_lerobot(source, output, **options):
    return rb.convert(source, output, "lerobot", workers=1, **{"fps": 10} | options).path


def read_stored_labels(directory):
    return [action[0] for action in read_data_table(directory)["action"].to_pylist()[::3]]


def read_split_labels(path, **options):
    dataset = rb.open(path, **options)
    splits = dataset.source.info.splits
    return {name: [dataset[int(index)].steps["action"][0, 0] for index in splits[name]] for name in splits}


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_export_stores_each_split_as_a_dataset(tmp_path, version):
    source = make_dataset()
    output = export_lerobot(source, tmp_path / "output", version=version)
    for directory, name in zip(list_datasets(output), ("train", "val"), strict=True):
        labels, table, info = SPLITS[name], read_data_table(directory), read_json(directory / "meta/info.json")
        assert read_stored_labels(directory) == labels
        assert table["index"].to_pylist() == list(range(3 * len(labels)))
        assert table["episode_index"].to_pylist()[::3] == list(range(len(labels)))
        assert (info["total_episodes"], info["splits"]) == (len(labels), {name: f"0:{len(labels)}"})
        assert read_json(directory / "meta/stats.json")["action"]["max"] == [max(labels)] * 2
    assert read_split_labels(output) == read_split_labels(output, restore=False) == SPLITS
    assert rb.verify(source, output, workers=1)


def test_export_restores_final_observations_of_each_split(tmp_path):
    source = make_random_source(splits={"train": [0, 3, 5, 6], "test": [1, 7], "val": [2, 4]})
    assert rb.verify(source, export_lerobot(source, tmp_path / "output"), workers=1)


def test_export_keeps_chunks_with_their_parent(tmp_path):
    rlds_conversion = rb.convert(make_dataset(), tmp_path / "rlds", workers=1)
    exported_dataset = rb.open(
        export_lerobot(export_lerobot(rlds_conversion, tmp_path / "chunks", split_episodes=2), tmp_path / "output")
    )
    episode_listing, labels = (
        exported_dataset.source.info.episodes,
        [episode.steps["action"][0, 0] for episode in exported_dataset],
    )
    assert episode_listing.step_offsets.tolist() == [0, 2] * 5
    assert (
        len(set(zip(episode_listing.parents.tolist(), labels, strict=True)))
        == len(set(episode_listing.parents.tolist()))
        == 5
    )


def test_export_does_not_copy_statistics_of_all_splits(tmp_path):
    source = write_annotated_dataset(tmp_path / "source")
    info = read_json(source / "meta/info.json")
    (source / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": "0:2", "val": "2:3"}}))
    output = export_lerobot(source, tmp_path / "output")
    assert read_json(output / "meta/stats.json")["action"]["max"] == [1, 3]
    assert not list(output.rglob("relative_stats.json"))
    discarded_indices = [
        read_json(path / "meta/info.json")["discarded_episode_indices"] for path in list_datasets(output)
    ]
    assert discarded_indices == [[], [0]]
    assert rb.verify(source, output, workers=1)


def test_export_copies_the_video_of_each_split(tmp_path):
    source = write_lerobot(tmp_path / "source", "v3.0")
    first_export = export_lerobot(source, tmp_path / "first")
    (first_export / "meta/relative_stats.json").write_text("{}")
    second_export = export_lerobot(first_export, tmp_path / "second")
    assert [len(list(directory.glob("videos/*/*/*.mp4"))) for directory in list_datasets(second_export)] == [2, 1]
    assert (second_export / "meta/relative_stats.json").exists()
    assert rb.verify(first_export, second_export, workers=1)


def test_export_sanitizes_split_names(tmp_path):
    splits = {"b": [0], "../Val": [1], "../val": [2]}
    output = export_lerobot(make_dataset(splits), tmp_path / "output")
    assert [path.name for path in list_datasets(output)] == ["output", "___Val", "___val_"]
    assert read_split_labels(output) == read_split_labels(output, restore=False) == splits


def test_append_adds_to_each_split(tmp_path):
    target = export_lerobot(make_dataset(), tmp_path / "target")
    (target / "splits/val/LICENSE").write_text("MIT")
    (target / "meta/info.json").write_text(json.dumps(read_json(target / "meta/info.json") | {"robot_type": "koch"}))
    rb.append(make_dataset({"train": [0], "val": [1], "test": [2]}, 5), target, workers=1)
    assert [read_stored_labels(path) for path in list_datasets(target)] == [[0, 2, 4, 5], [7], [1, 3, 6]]
    assert {read_json(path / "meta/info.json")["robot_type"] for path in list_datasets(target)} == {"koch"}
    assert (target / "splits/val/LICENSE").read_text() == "MIT"


def test_export_with_overwrite_removes_old_splits(tmp_path):
    target = export_lerobot(make_dataset(), tmp_path / "target")
    export_lerobot(make_dataset({"train": [0]}), target, overwrite=True)
    assert not (target / "splits").exists()


def test_open_reads_an_edited_row_of_another_split(tmp_path):
    output = export_lerobot(make_dataset(), tmp_path / "output")
    table = pq.read_table(path := output / "splits/val/data/chunk-000/file-001.parquet")
    flags = pa.array([False, False, True])
    pq.write_table(table.set_column(table.column_names.index("next.done"), "next.done", flags), path)
    assert rb.open(output).source.info.headers["terminated"].tolist() == [False, True, False, False, False]


def test_open_reads_plain_splits_with_distinct_ids_and_totals(tmp_path):
    output = export_lerobot(make_dataset(), tmp_path / "output")
    shutil.rmtree(output / "meta/rlds_builders")
    dataset = rb.open(output)
    assert [episode.metadata["episode_id"] for episode in dataset[2:4]] == ["episode_000002", "val/episode_000000"]
    assert dataset.metadata["info"]["total_episodes"] == 5
    assert dataset.metadata["info"]["splits"] == {"train": "0:3", "val": "3:5"}


def test_open_rejects_plain_splits_with_different_fields(tmp_path):
    output = export_lerobot(make_dataset(), tmp_path / "output")
    for path in output.glob("data/*/*.parquet"):
        pq.write_table(pq.read_table(path).append_column("extra", [[1, 2, 3]]), path)
    with pytest.raises(rb.DataError, match=r"same fields in each split.*extra"):
        rb.open(output, restore=False)
    assert read_split_labels(output, ignore="extra") == SPLITS


def test_append_rejects_split_directory_and_reports_export_and_split(tmp_path):
    output = export_lerobot(make_dataset({"train": [0], "held out": [1]}), tmp_path / "output")
    added_dataset = rb.open(export_lerobot(make_dataset({"train": [0]}, first_label=7), tmp_path / "added"))
    with pytest.raises(rb.UsageError, match=r"Append to \S+output with into='held out'\.$"):
        rb.append(added_dataset, output / "splits/held_out", workers=1)
    rb.append(added_dataset, output, into="held out", workers=1)
    assert [read_stored_labels(directory) for directory in (output, output / "splits/held_out")] == [[0], [1, 7]]
