"""robomimic's `total`, `num_samples` and masks describe the episodes after every operation."""

import json

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.transforms.subset import with_splits


def write_demos(path, lengths=(6, 8, 10), good_indices=(0, 2), env_name="Lift"):
    """Write demos without rewards or next observations, as Isaac Lab does.

    The mask "good" lists the demos at `good_indices`.
    """
    with h5py.File(path, "w") as file:
        data_group = file.create_group("data")
        env_args = {"env_name": env_name, "type": 1, "env_kwargs": {"control_freq": 20}}
        data_group.attrs.update(total=sum(lengths), env_args=json.dumps(env_args))
        for index, length in enumerate(lengths):
            demo = data_group.create_group(f"demo_{index}")
            demo.attrs["num_samples"] = length
            demo["actions"] = demo["obs/state"] = np.arange(2 * length, dtype=np.float32).reshape(-1, 2) + 1 + index
        file["mask/good"] = np.array([f"demo_{index}" for index in good_indices], "S")
    return path


OPERATIONS = {
    "slice": (lambda path: rb.open(path)[1:], [8, 10], ["demo_2"]),
    "mask": (lambda path: rb.open(path, mask="good"), [6, 10], ["demo_0", "demo_2"]),
    "map": (lambda path: rb.open(path).map(lambda episode: episode[:3]), [3, 3, 3], ["demo_0", "demo_2"]),
    "every": (lambda path: rb.configured(rb.open(path), every=2, combine="keep"), [3, 4, 5], ["demo_0", "demo_2"]),
    "split_episodes": (lambda path: rb.open(path, split_episodes=8), [6, 8, 8, 2], ["demo_0", "demo_2/0", "demo_2/1"]),
}


def assert_metadata(dataset, lengths, good_ids):
    metadata = dataset.metadata
    assert metadata["total"] == sum(lengths)
    assert [name.decode() for name in metadata["masks"]["good"]] == good_ids
    assert not {"merged", "appended"} & metadata.keys()


def assert_robomimic_counts(path, lengths, good_count):
    with h5py.File(path) as file:
        demos = [file[f"data/demo_{index}"] for index in range(len(file["data"]))]
        assert [len(demo["actions"]) for demo in demos] == [demo.attrs["num_samples"] for demo in demos] == lengths
        assert file["data"].attrs["total"] == sum(lengths)
        assert len(file["mask/good"]) == good_count


@pytest.mark.parametrize("operation", OPERATIONS)
def test_convert_regenerates_counts_and_masks(tmp_path, operation):
    transform, lengths, good_ids = OPERATIONS[operation]
    dataset = transform(write_demos(tmp_path / "source.hdf5"))
    assert_metadata(dataset, lengths, good_ids)
    conversion = rb.convert(dataset, tmp_path / "output.hdf5", "robomimic", workers=1)
    assert_robomimic_counts(conversion.path, lengths, len(good_ids))
    assert_metadata(restored_dataset := rb.open(conversion.path), lengths, good_ids)
    assert [episode.metadata["episode_metadata"]["num_samples"] for episode in restored_dataset] == lengths


@pytest.mark.parametrize("to", ["rlds", "robomimic"])
@pytest.mark.parametrize("second_lengths", [(6, 8, 10), (5, 7)])
def test_merge_and_append_regenerate_counts_and_masks(tmp_path, to, second_lengths):
    first_path, second_path = (
        write_demos(tmp_path / "a.hdf5"),
        write_demos(tmp_path / "b.hdf5", second_lengths, good_indices=[1]),
    )
    merged_path = rb.convert(rb.merge(first_path, second_path), tmp_path / "merged", to, workers=1).path
    appended_path = rb.convert(first_path, tmp_path / "appended", to, workers=1).path
    rb.append(second_path, appended_path, workers=1)
    for path in (merged_path, appended_path):
        assert_metadata(rb.open(path), [6, 8, 10, *second_lengths], ["demo_0", "demo_2", "demo_1#2"])
        if to == "robomimic":
            assert_robomimic_counts(path, [6, 8, 10, *second_lengths], 3)


def test_dataset_slice_filters_export_masks_by_original_ids(tmp_path):
    source_path = write_demos(tmp_path / "source.hdf5", (5, 6, 7, 8), good_indices=(0, 2, 3))
    export_conversion = rb.convert(source_path, tmp_path / "export.hdf5", "robomimic", exclude=[1], workers=1)
    assert_metadata(rb.open(export_conversion.path)[:2], [5, 7], ["demo_0", "demo_2"])


def test_dataset_slice_filters_masks_of_each_file_in_directory(tmp_path):
    write_demos(tmp_path / "a.hdf5", env_name="Lift")
    write_demos(tmp_path / "b.hdf5", (5, 7), good_indices=[0, 1], env_name="Can")
    dataset = rb.open(tmp_path)
    metadata = dataset[1:4].metadata
    assert metadata["total"] == 8 + 10 + 5 and dataset.schema.fps == 20
    assert {name: (list(entry["masks"]["good"]), "total" in entry) for name, entry in metadata["files"].items()} == {
        "a": ([b"demo_2"], False),
        "b": ([b"demo_0"], False),
    }


def test_open_omits_skipped_demos_from_total_and_masks(tmp_path):
    with h5py.File(path := write_demos(tmp_path / "source.hdf5"), "a") as file:
        del file["data/demo_0/obs/state"]
        file["data/demo_0/obs/state"] = np.zeros((3, 2), np.float32)
    assert_metadata(rb.open(path, skip_bad=True), [8, 10], ["demo_2"])


def test_robomimic_sink_recomputes_incorrect_num_samples(tmp_path):
    with h5py.File(path := write_demos(tmp_path / "source.hdf5"), "a") as file:
        file["data/demo_2"].attrs["num_samples"] = 99
    conversion = rb.convert(rb.open(path)[1:], tmp_path / "output.hdf5", "robomimic", workers=1)
    assert_robomimic_counts(conversion.path, [8, 10], 1)


def write_split_demos(path):
    with h5py.File(write_demos(path, [4] * 6), "a") as file:
        masks = {"train": [0, 1, 2, 3], "valid": [4, 5], "better_train": [1], "better_valid": [4], "old_test": [0, 5]}
        for name, indices in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{index}" for index in indices], "S")
    return path


def read_masks(path):
    with h5py.File(path) as file:
        return {name: [int(demo_name[5:]) for demo_name in mask] for name, mask in file["mask"].items()}


@pytest.mark.parametrize("demo_count", [6, 5])
@pytest.mark.parametrize("second_split", ["val", "test", None])
def test_robomimic_sink_repartitions_masks_after_a_new_split(tmp_path, demo_count, second_split):
    second_indices = [0, 1] if second_split else []
    train_indices = list(range(len(second_indices), demo_count))
    splits = {"train": np.array(train_indices)} | ({second_split: np.array(second_indices)} if second_indices else {})
    source = with_splits(rb.open(write_split_demos(tmp_path / "source.hdf5")).source, splits)
    conversion = rb.convert(source, tmp_path / "output.hdf5", "robomimic", workers=1)
    assert read_masks(conversion.path) == {
        "train": train_indices,
        "valid": second_indices if second_split == "val" else [],
        "better_train": [4] if second_indices else [1, 4],
        "better_valid": [1] if second_split == "val" else [],
        "old_test": second_indices[:1],
        "good": [0, 2],
    } | ({"test": second_indices} if second_split == "test" else {})
    assert any("masks were updated" in note for note in conversion.notes)
    assert rb.verify(source, conversion.path, workers=1)


def test_robomimic_sink_writes_the_union_of_val_and_valid(tmp_path):
    source_path = write_split_demos(tmp_path / "source.hdf5")
    conversion = rb.convert(source_path, tmp_path / "output.hdf5", "robomimic", val_fraction=0.25, workers=1)
    masks_before_append = read_masks(conversion.path)
    rb.append(source_path, conversion.path, workers=1)
    masks_after_append = read_masks(conversion.path)
    assert (masks_after_append["train"], masks_after_append["valid"]) == (
        [*masks_before_append["train"], 6, 7, 8, 9],
        [*masks_before_append["valid"], 10, 11],
    )
    assert rb.open(conversion.path).splits == {"train": 8, "val": 2, "valid": 2}


@pytest.mark.parametrize(
    ("options", "expected"), [({"every": 2, "combine": "keep"}, 10), ({"fps": 12.5, "correct_fps": True}, 12.5)]
)
def test_robomimic_sink_writes_the_rate_as_control_freq(tmp_path, options, expected):
    with h5py.File(source_path := write_demos(tmp_path / "source.hdf5"), "a") as file:
        file["data"].attrs["env_info"] = json.dumps({"control_freq": 20})
        for demo in file["data"].values():
            demo.attrs["fps"] = 20
    conversion = rb.convert(source_path, tmp_path / "output.hdf5", "robomimic", workers=1, **options)
    with h5py.File(conversion.path) as file:
        env_args, env_info = (json.loads(file["data"].attrs[key]) for key in ("env_args", "env_info"))
        assert env_args == {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": expected}}
        assert env_info["control_freq"] == file["data/demo_0"].attrs["fps"] == expected
    assert rb.verify(source_path, conversion.path, workers=1, **options if "every" in options else {})
