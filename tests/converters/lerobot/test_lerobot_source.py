"""Reading LeRobot datasets from third-party writers, and manually edited ones."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rlds_builders as rb
from rlds_builders.testing import assert_same_bits
from tests.support.lerobot import (
    CAMERA,
    EPISODE_BOUNDS,
    FPS,
    LENGTHS,
    build_episode_table,
    write_lerobot,
    write_parquet,
)
from tests.support.stock_tfds import read_with_tfds

EPISODES_FILE = "meta/episodes/chunk-000/file-000.parquet"
TOP_PATH, WRIST_KEY = "observation/images/top", "observation.images.wrist"
ALL_FRAME_NUMBERS = list(range(EPISODE_BOUNDS[-1]))
BOTH_VERSIONS = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def read_column(source, path):
    return np.concatenate([episode[f"steps/{path}"] for episode in rb.open(source)])


def read_frame_numbers(directory):
    return np.round(read_column(directory, TOP_PATH).mean((1, 2, 3)) / 4).astype(int).tolist()


def update_info(directory, **changes):
    file = directory / "meta/info.json"
    info = json.loads(file.read_text())
    file.write_text(json.dumps(info | changes | {"features": info["features"] | changes.get("features", {})}))
    return directory


def rewrite_tables(directory, edit_columns, pattern="data/*/*.parquet"):
    """Rewrite each table that matches `pattern`. `edit_columns` maps its columns by name to the new columns."""
    for file in directory.glob(pattern):
        table = pq.read_table(file)
        pq.write_table(pa.table(edit_columns(dict(zip(table.column_names, table.columns, strict=True)))), file)
    return directory


def drop_columns(columns, *names):
    return {key: values for key, values in columns.items() if key not in names}


def write_dataset_with_planes(directory, pixel_format, planes, feature=None, **tags):
    """Write a version 3 dataset in which every video frame has exactly the pixel `planes`."""
    (file,) = write_lerobot(directory, "v3.0").rglob("*.mp4")
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", FPS, width=64, height=64, pix_fmt=pixel_format)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for _ in ALL_FRAME_NUMBERS:
            frame = av.VideoFrame(64, 64, pixel_format)
            for plane, values in zip(frame.planes, planes, strict=True):
                rows = np.zeros((plane.height, plane.line_size // values.itemsize), values.dtype)
                rows[:, : plane.width] = values
                plane.update(rows)
            for name, value in tags.items():
                setattr(frame, name, value)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return update_info(directory, features={CAMERA: {"dtype": "video", **(feature or {})}})


@BOTH_VERSIONS
@pytest.mark.parametrize(
    "times",
    [
        lambda frame_number: frame_number * 1.08,
        lambda frame_number: frame_number * 0.92,
        lambda frame_number: frame_number * 0.5 + 2,
        lambda frame_number: frame_number + 1.7e10,
        lambda frame_number: frame_number * np.nan,
    ],
    ids=["slow", "fast", "fast and late", "too large for float32", "unknown"],
)
def test_open_ignores_timestamps_if_frame_and_row_counts_match(tmp_path, version, times):
    assert read_frame_numbers(write_lerobot(tmp_path, version, times)) == ALL_FRAME_NUMBERS


@pytest.mark.parametrize("times", [lambda frame_number: frame_number, lambda frame_number: frame_number * 1.08])
@pytest.mark.parametrize("missing_frame_count", [1, 2])
def test_open_accepts_early_to_timestamp(tmp_path, times, missing_frame_count):
    end_key = f"videos/{CAMERA}/to_timestamp"
    write_lerobot(tmp_path, "v3.0", times)
    rewrite_tables(
        tmp_path,
        lambda episode_columns: (
            episode_columns | {end_key: episode_columns[end_key].to_numpy() - missing_frame_count / FPS}
        ),
        EPISODES_FILE,
    )
    assert read_frame_numbers(tmp_path) == ALL_FRAME_NUMBERS


def test_open_ignores_frames_of_unlisted_episode(tmp_path):
    write_lerobot(tmp_path, "v3.0", lambda frame_number: frame_number * 1.08)
    rewrite_tables(
        tmp_path,
        lambda episode_columns: {key: values.take([0, 2]) for key, values in episode_columns.items()},
        EPISODES_FILE,
    )
    assert read_frame_numbers(tmp_path) == ALL_FRAME_NUMBERS[:30] + ALL_FRAME_NUMBERS[33:]


def test_open_reads_episode_that_starts_in_open_gop(tmp_path):
    (file,) = write_lerobot(tmp_path, "v3.0").rglob("*.mp4")
    options = {"g": "32", "crf": "5", "x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", FPS, options, width=64, height=64, pix_fmt="yuv420p")
        for frame_number in ALL_FRAME_NUMBERS:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 4 * frame_number, np.uint8))))
        container.mux(stream.encode())
    assert read_frame_numbers(tmp_path) == ALL_FRAME_NUMBERS


def test_open_accepts_version_3_chunk_placeholder_in_version_2(tmp_path):
    info_file = write_lerobot(tmp_path, "v2.1") / "meta/info.json"
    info_file.write_text(info_file.read_text().replace("episode_chunk", "chunk_index"))
    assert read_frame_numbers(tmp_path) == ALL_FRAME_NUMBERS


@pytest.mark.parametrize("corruption_kind", ["stale", "renumbered", "episode spans files"])
def test_open_finds_rows_despite_wrong_file_index(tmp_path, corruption_kind):
    chunk_directory = write_lerobot(tmp_path, "v3.0") / "data/chunk-000"
    if corruption_kind == "stale":
        rewrite_tables(
            tmp_path, lambda episode_columns: episode_columns | {"data/file_index": [0, 0, 0]}, EPISODES_FILE
        )
    elif corruption_kind == "renumbered":
        (chunk_directory / "file-001.parquet").rename(chunk_directory / "file-007.parquet")
    else:
        table = pq.read_table(chunk_directory / "file-001.parquet")
        write_parquet(chunk_directory / "file-001.parquet", table[:10])
        write_parquet(chunk_directory / "file-002.parquet", table[10:])
    assert read_column(tmp_path, "index").tolist() == read_frame_numbers(tmp_path) == ALL_FRAME_NUMBERS


def test_open_rejects_data_file_of_another_episode(tmp_path):
    write_parquet(
        write_lerobot(tmp_path, "v2.1") / "data/chunk-000/episode_000000.parquet",
        build_episode_table(2, lambda frame_number: frame_number),
    )
    message = r"episode 0: expected 30 rows, found 0\. The file's episode_index column contains 2"
    with pytest.raises(rb.DataError, match=message):
        rb.open(tmp_path)


def test_open_uses_episode_tasks_without_task_index_column(tmp_path):
    rewrite_tables(write_lerobot(tmp_path, "v3.0"), lambda rows: drop_columns(rows, "task_index"))
    rewrite_tables(
        tmp_path,
        lambda episode_columns: episode_columns | {"tasks": [["pour"], ["open", "shut"], ["wipe"]]},
        EPISODES_FILE,
    )
    (tmp_path / "meta/tasks.parquet").unlink()
    assert (
        read_column(tmp_path, "language_instruction").tolist()
        == np.repeat(["pour", "open; shut", "wipe"], LENGTHS).tolist()
    )


def test_open_reads_subtasks(tmp_path):
    rewrite_tables(
        write_lerobot(tmp_path, "v3.0"), lambda rows: rows | {"subtask_index": rows["index"].to_numpy() % 3 - 1}
    )
    write_parquet(tmp_path / "meta/subtasks.parquet", pa.table({"subtask_index": [1, 0], "subtask": ["lift", "aim"]}))
    assert read_column(tmp_path, "subtask").tolist() == [
        ["", "aim", "lift"][frame_number % 3] for frame_number in ALL_FRAME_NUMBERS
    ]
    assert rb.open(tmp_path).metadata["subtasks"] == {"0": "aim", "1": "lift"}


def test_open_reads_ending_from_is_terminal_column(tmp_path):
    rewrite_tables(write_lerobot(tmp_path, "v3.0"), lambda rows: rows | {"is_terminal": rows["index"].to_numpy() == 32})
    assert [episode["ending/terminated"] for episode in rb.open(tmp_path)] == [False, True, False]


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        (("state", "actions", "wrist_image"), ("observation/state", "action", "observation/wrist_image")),
        (("state.arm", "actions.arm", "images.a"), ("observation/state/arm", "action/arm", "observation/images/a")),
        (("obs.arm", "actions/arm", "obs.a"), ("observation/arm", "action/arm", "observation/a")),
        (("actions", "action", "observation.a"), ("actions", "action", "observation/a")),
    ],
)
def test_open_maps_nonstandard_keys_to_standard_paths(tmp_path, names, paths):
    new_key_by_key = dict(zip(("observation.state", "action", WRIST_KEY), names, strict=True))
    write_lerobot(tmp_path, "v3.0")
    rewrite_tables(
        tmp_path,
        lambda rows: {
            new_key_by_key.get(key, key): column for key, column in drop_columns(rows, "action.gripper").items()
        },
    )
    update_info(tmp_path, features={CAMERA: {"dtype": "absent"}, names[2]: {"dtype": "image"}})
    assert [read_column(tmp_path, path).shape[1:] for path in paths] == [(2,), (2,), (12, 16, 3)]


def test_open_rejects_two_columns_for_one_field(tmp_path):
    rewrite_tables(write_lerobot(tmp_path, "v3.0"), lambda rows: rows | {"observation/state": rows["index"]})
    with pytest.raises(rb.DataError, match=r"found observation\.state and observation/state"):
        rb.open(tmp_path)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ({}, [10, 1000, 10_000]),
        ({"video.depth_min": 0.5, "video.depth_max": 4.595, "video.use_log": False}, [500, 1255, 4595]),
        ({"video.depth_min": 0, "video.depth_max": 81.9, "video.use_log": False}, [0, 15_100, 81_900]),
    ],
    ids=["logarithmic", "linear", "beyond uint16"],
)
def test_open_converts_depth_video_to_millimeters(tmp_path, scale, expected):
    levels = np.resize(np.uint16([0, 755, 4095]), 64)
    directory = write_dataset_with_planes(
        tmp_path / "in", "gray12le", [levels], {"info": {"is_depth_map": True, **scale}}
    )
    assert read_column(rb.convert(directory, tmp_path / "out").path, TOP_PATH)[-1, -1, :3, 0].tolist() == expected


def test_open_rejects_invalid_depth_scale(tmp_path):
    write_dataset_with_planes(tmp_path, "gray12le", [np.uint16(5)], {"info": {"is_depth_map": True, "video.shift": -1}})
    with pytest.raises(rb.DataError, match=r"depth_min \+ shift > 0"):
        rb.open(tmp_path)


def test_open_keeps_all_levels_of_yuv_depth(tmp_path):
    levels = (np.arange(64 * 64, dtype=np.uint16) % 1024).reshape(64, 64)
    planes = [levels, np.uint16(512), np.uint16(512)]
    write_dataset_with_planes(tmp_path, "yuv420p10le", planes, {"video_info": {"video.is_depth_map": True}})
    assert_same_bits(read_column(tmp_path, TOP_PATH)[-1, ..., 0], levels)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_convert_keeps_tiff_depth_exact(tmp_path, dtype):
    depth_map = (np.random.default_rng(0).random((12, 16)) * 65535).astype(dtype)
    Image.fromarray(depth_map).save(tiff_buffer := io.BytesIO(), "TIFF")
    cell, directory = {"bytes": tiff_buffer.getvalue(), "path": None}, write_lerobot(tmp_path / "in", "v3.0")
    rewrite_tables(directory, lambda rows: rows | {WRIST_KEY: [cell] * len(rows["index"])})
    conversion = rb.convert(directory, tmp_path / "out")
    assert rb.verify(directory, conversion)
    assert_same_bits(
        read_with_tfds(conversion, "test")[0]["steps"]["observation"]["images"]["wrist"][-1, ..., 0], depth_map
    )


@pytest.mark.parametrize(("colorspace", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize(("color_range", "black", "luma", "chroma"), [(1, 16, 219, 224), (2, 0, 255, 255)])
def test_open_applies_color_tags(tmp_path, colorspace, red, blue, color_range, black, luma, chroma):
    rgb = np.array([218, 98, 49])
    normalized_luma = rgb / 255 @ [red, 1 - red - blue, blue]
    blue_difference, red_difference = (
        (rgb[2] / 255 - normalized_luma) / (2 - 2 * blue),
        (rgb[0] / 255 - normalized_luma) / (2 - 2 * red),
    )
    planes = np.rint(
        [black + luma * normalized_luma, 128 + chroma * blue_difference, 128 + chroma * red_difference]
    ).astype(np.uint8)
    write_dataset_with_planes(tmp_path, "yuv420p", planes, colorspace=colorspace, color_range=color_range)
    assert np.abs(read_column(tmp_path, TOP_PATH)[-1] - rgb).max() <= 2


@pytest.mark.parametrize(
    ("info_changes", "message"),
    [
        ({"robot_type": "koch"}, "robot_type so100 as in .*, found koch"),
        ({"fps": 11}, "frame rate 10.0 as in .*, found 11.0"),
        ({"features": {"action": {"dtype": "float32", "names": ["grip", "pan"]}}}, r"action\[0\] to be pan .* grip"),
        ({"features": {"action": {"dtype": "float32", "names": {"motors": ["pan", "grip"]}}}, "robot_type": None}, ""),
    ],
)
def test_merge_requires_force_for_different_robot_fps_or_joint_order(tmp_path, info_changes, message):
    base_info = {"robot_type": "so100", "features": {"action": {"dtype": "float32", "names": ["pan", "grip"]}}}
    first_path, second_path = (update_info(write_lerobot(tmp_path / name, "v3.0"), **base_info) for name in "ab")
    update_info(second_path, **info_changes)
    if message:
        conversion = rb.convert(first_path, tmp_path / "out")
        for combine in (lambda: rb.merge(first_path, second_path), lambda: rb.append(second_path, conversion.path)):
            with pytest.raises(rb.DataError, match=f"{message}.*force=True"):
                combine()
    assert len(rb.merge(first_path, second_path, force=bool(message))) == 6
