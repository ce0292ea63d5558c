import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support.demos import make_random_frames
from tests.support.lerobot import (
    CAMERA,
    EPISODE_BOUNDS,
    LENGTHS,
    build_episode_table,
    write_lerobot,
    write_parquet,
    write_video,
)
from tests.support.stock_tfds import read_with_tfds


def decode_frame_numbers(steps):
    return np.round(np.asarray(steps["observation"]["images"]["top"]).mean((1, 2, 3)) / 4).astype(int).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("version", "codec"), [("v2.1", "libx264"), ("v3.0", "libx264"), ("v3.0", "libsvtav1")])
@pytest.mark.usefixtures("scan_mode")
def test_convert_lerobot_rows_videos_and_images_match_in_tfds(tmp_path, version, codec):
    directory = write_lerobot(tmp_path / "robot", version, codec=codec)
    assert_source_contract(rb.open(directory).source)
    conversion = rb.convert(directory, tmp_path / "out", workers=2)
    assert rb.verify(directory, conversion)
    for episode_number, episode in enumerate(read_with_tfds(conversion, "train") + read_with_tfds(conversion, "test")):
        steps, row_indices = episode["steps"], np.arange(*EPISODE_BOUNDS[episode_number : episode_number + 2])
        assert decode_frame_numbers(steps) == steps["action"][:, 0].tolist() == row_indices.tolist()
        assert_same_bits(steps["observation"]["images"]["wrist"], make_random_frames(len(row_indices), episode_number))
        assert_same_bits(steps["reward"], row_indices + 0.25)
        assert_same_bits(steps["action.gripper"], row_indices * 0.5)
        assert steps["language_instruction"].tolist() == [
            [b"reach", b"grasp"][row_index % 2] for row_index in row_indices
        ]
        assert episode["ending"]["terminated"]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (lambda rows: rows // 2 * 2, lambda rows: rows // 2 * 2),
        (lambda rows: rows[::-1] * (rows > 0), lambda rows: rows[::-1] * (rows > 0)),
        (lambda rows: rows + 1, lambda rows: rows),
    ],
    ids=["repeats", "backwards", "offset clock"],
)
def test_open_matches_frames_by_timestamp(tmp_path, version, times, expected):
    episode = rb.open(write_lerobot(tmp_path, version, times))[2]
    assert decode_frame_numbers(episode.steps) == (EPISODE_BOUNDS[2] + expected(np.arange(LENGTHS[2]))).tolist()


@pytest.mark.parametrize("time_offset", [0.3, 50])
def test_open_selects_nearest_frame_if_frames_outnumber_rows(tmp_path, time_offset):
    (file,) = write_lerobot(tmp_path, "v2.1", lambda rows: 2 * rows + time_offset).rglob("episode_000001.mp4")
    write_video(file, range(6), "libx264")
    assert decode_frame_numbers(rb.open(tmp_path)[1].steps) == [0, 2, 4]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_open_rejects_row_without_frame(tmp_path, version):
    write_lerobot(tmp_path, version)
    if version == "v2.1":
        write_video(next(tmp_path.rglob("episode_000000.mp4")), range(29), "libx264")
    else:  # The next episode's first frame must not be used for the last row.
        episodes_file = tmp_path / "meta/episodes/chunk-000/file-000.parquet"
        rows = pq.read_table(episodes_file).to_pylist()
        rows[0][f"videos/{CAMERA}/to_timestamp"] = rows[1][f"videos/{CAMERA}/from_timestamp"] = 2.9
        write_parquet(episodes_file, pa.Table.from_pylist(rows))
    with pytest.raises(rb.DataError, match=r"episode 0, field observation/images/top: .*\.mp4: .*29 frames for 30"):
        rb.open(tmp_path)[0]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["mp4", "parquet"])
@pytest.mark.parametrize(
    ("corruption", "cause"), [("truncated", "truncated"), ("deleted", "missing"), ("pointer", "Git LFS")]
)
@pytest.mark.usefixtures("scan_mode")
def test_convert_reports_corrupt_file_and_skips_its_episode(tmp_path, suffix, corruption, cause):
    directory = write_lerobot(tmp_path / "robot", "v2.1")
    (file,) = directory.rglob(f"episode_000000.{suffix}")
    file.write_bytes(
        file.read_bytes()[:500] if corruption == "truncated" else b"version https://git-lfs.github.com/spec/v1"
    )
    if corruption == "deleted":
        file.unlink()
    with pytest.raises(rb.DataError, match=f"{file.name}: .*{cause}"):
        rb.convert(directory, tmp_path / "out")
    assert "3 found, 2 written, 1 skipped" in str(rb.convert(directory, tmp_path / "out", skip_bad=True))


def test_open_rejects_incomplete_episode_list(tmp_path):
    meta_directory = write_lerobot(tmp_path, "v2.1") / "meta"
    (meta_directory / "episodes.jsonl").write_text((meta_directory / "episodes.jsonl").read_text().splitlines()[0])
    with pytest.raises(rb.DataError, match="expected 3 episodes, found 1 listed"):
        rb.open(tmp_path)


def test_open_rejects_path_template_outside_dataset(tmp_path):
    info_file = write_lerobot(tmp_path, "v2.1") / "meta/info.json"
    info_file.write_text(info_file.read_text().replace('"data/', '"../data/'))
    with pytest.raises(rb.DataError, match="inside the dataset's directory"):
        rb.open(tmp_path)


def assert_rows_match(steps, table):
    for key in table.column_names:
        node = steps
        for name in ["reward"] if key == "next.reward" else key.split("."):
            node = node[name]
        assert node.tolist() == table[key].to_pylist(), key


def test_convert_reads_public_version_3_sample(samples, tmp_path):
    directory = samples / "lerobot" / "rebot-v3"
    (episode,) = read_with_tfds(rb.convert(directory, tmp_path / "out"))
    assert_rows_match(episode["steps"], pq.read_table(directory / "data/chunk-000/file-000.parquet"))
    assert set(episode["steps"]["language_instruction"]) == {b"pick and place"}


@pytest.mark.slow
def test_convert_reads_public_version_2_sample(samples, tmp_path):
    directory = samples / "lerobot" / "gr00t-picknplace-v2"
    dataset = rb.open(directory)
    assert (len(dataset), "Omitted observation.images.egoview" in dataset.notes[0]) == (5, True)
    (episode,) = read_with_tfds(rb.convert(dataset[4:], tmp_path / "out"))
    assert_rows_match(episode["steps"], pq.read_table(directory / "data/chunk-000/episode_000004.parquet"))
    with av.open(directory / "videos/chunk-000/observation.images.ego_view/episode_000004.mp4") as video:
        decoded_frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    assert np.array_equal(episode["steps"]["observation"]["images"]["ego_view"], decoded_frames)


def test_convert_keeps_or_ignores_custom_fields(tmp_path):
    directory = write_lerobot(tmp_path / "robot", "v2.1")
    for file in directory.rglob("*.parquet"):
        table = pq.read_table(file)
        events = pa.array([[{"said": "stop"}], *[[]] * (len(table) - 1)])
        pq.write_table(table.append_column("events", events).append_column("gaps", pa.nulls(len(table))), file)
    episodes_file = directory / "meta/episodes.jsonl"
    rows = [json.loads(line) for line in episodes_file.read_text().splitlines()]
    rows[1] |= {"success": True, "phases": [{"end": 2}]}
    episodes_file.write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(rb.DataError, match="ignore='gaps'"):
        rb.open(directory)
    conversion = rb.convert(directory, tmp_path / "out", ignore=["gaps", CAMERA])
    assert rb.verify(directory, conversion)
    (batch,) = rb.open(conversion).source.read([1])
    assert batch.steps["events"].tolist() == ['[{"said": "stop"}]', "[]", "[]"]
    assert "observation/images/top" not in batch.steps
    assert [batch.episode[f"episode_metadata/{key}"][0] for key in ("success", "phases")] == [True, '[{"end": 2}]']


def test_open_accepts_non_utf8_video_tags(tmp_path):
    (file,) = write_lerobot(tmp_path, "v2.1").rglob("episode_000000.mp4")
    expected = np.asarray(rb.open(tmp_path)[0].steps["observation"]["images"]["top"])
    file.write_bytes(file.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert_same_bits(np.asarray(rb.open(tmp_path)[0].steps["observation"]["images"]["top"]), expected)


def test_open_rejects_nan_done_and_misspelled_ignore(tmp_path):
    directory = write_lerobot(tmp_path / "robot", "v2.1")
    table = (
        build_episode_table(1, lambda rows: rows).drop_columns("next.done").append_column("next.done", [[0, np.nan, 1]])
    )
    write_parquet(directory / "data/chunk-000/episode_000001.parquet", table)
    with pytest.raises(rb.DataError, match="episode 1: done: expected 0 or 1 in row 1, found NaN"):
        list(rb.open(directory))
    assert len(list(rb.open(directory, ignore="next.done"))) == 3
    with pytest.raises(rb.UsageError, match=r"ignore=next\.don matches no key\. Did you mean next\.done"):
        rb.open(directory, ignore="next.don")
