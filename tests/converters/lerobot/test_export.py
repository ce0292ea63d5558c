"""Writing LeRobot datasets. tests/test_conformance.py has the tests that apply to every format."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from rlds_builders.converters.lerobot import statistics
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.storage.directory_listing import list_files_recursively
from rlds_builders.testing import assert_same_batches
from tests.support import demos
from tests.support.cli_runner import run_cli
from tests.support.datasets import ALL_ENDINGS, FLAT_FIELDS, BatchBackedSource, make_random_source, read_all_episodes
from tests.support.formats import write_dataset
from tests.support.lerobot import write_lerobot

DEMO_ENDINGS = [(ABSENT, False, False)] * 4
CAMERA_FIELDS = {"observation/front": Field("uint8", (32, 32, 3), image=True), "action": FLAT_FIELDS["action"]}


def read_meta_json(path, name="info"):
    return json.loads((path / f"meta/{name}.json").read_text())


def read_data_columns(path):
    return pq.read_table(path / "data").to_pydict()


def read_file_contents(directory):
    return {file.relative_to(directory): file.read_bytes() for file in list_files_recursively(directory)}


def test_export_requires_fps_unless_source_stores_it(tmp_path):
    source = write_dataset(make_random_source(), tmp_path, "rlds")
    for invalid_arguments in ([], ["--fps", 0], ["--fps", "nan"]):
        cli_result = run_cli("convert", source, tmp_path / "a", "--to", "lerobot", *invalid_arguments)
        assert (cli_result.exit_code, "--fps" in cli_result.stderr, (tmp_path / "a").exists()) == (2, True, False)
    assert run_cli("convert", source, tmp_path / "a", "--to", "lerobot", "--fps", 12.5).exit_code == 0
    assert run_cli("filter", tmp_path / "a", tmp_path / "b", "--min-length", 2, "--to", "lerobot").exit_code == 0
    assert read_meta_json(tmp_path / "b")["fps"] == 12.5
    assert read_data_columns(tmp_path / "b")["timestamp"][:2] == pytest.approx([0, 0.08])


def test_append_rejects_different_frame_rate(tmp_path):
    low_fps_export, high_fps_export = (
        write_dataset(make_random_source(), tmp_path / str(fps), "lerobot", fps=fps) for fps in (10, 30)
    )
    with pytest.raises(rb.DataError, match="expected one frame rate, found 10 and 30 steps per second"):
        rb.append(high_fps_export, low_fps_export)
    rb.append(rb.Dataset(make_random_source()), high_fps_export)
    assert (read_meta_json(high_fps_export)["fps"], read_meta_json(high_fps_export)["total_episodes"]) == (30, 16)


def test_export_maps_aloha_fields_to_standard_keys(tmp_path):
    path = write_dataset(demos.write_aloha(tmp_path / "aloha"), tmp_path, "lerobot")
    features = read_meta_json(path)["features"]
    assert features["observation.images.cam_high"]["shape"] == [12, 16, 3]
    assert features["observation.state"]["shape"] == features["action"]["shape"] == [14]
    assert rb.verify(tmp_path / "aloha", path)


def test_export_round_trips_jpeg_bytes_unchanged(tmp_path):
    original_path = rb.convert(make_random_source(CAMERA_FIELDS), tmp_path / "jpeg", images="jpeg").path
    path = write_dataset(original_path, tmp_path, "lerobot")
    stored_batch = EpisodeBatch.join(rb.open(original_path).source.read())
    assert {cell["bytes"] for cell in read_data_columns(path)["observation.images.front"]} <= {
        *stored_batch.steps["observation/front"]
    }
    assert_same_batches(EpisodeBatch.join(rb.open(rb.convert(path, tmp_path / "back")).source.read()), stored_batch)


def test_export_writes_splits_as_datasets_and_instructions_as_tasks(tmp_path):
    episode_fields = {"episode_metadata/language_instruction": Field("text"), "episode_metadata/success": Field("bool")}
    fields, splits = FLAT_FIELDS | {"language_instruction": Field("text")}, {"train": [0, 2, 3], "val": [1]}
    source = make_random_source(fields, DEMO_ENDINGS, [1, 1, 2, 1], episode_fields, splits=splits)
    source.batch.steps["language_instruction"] = columns.to_object_array(["a", "b", "c", "", "a\udc80"])
    source.batch.episode["episode_metadata/language_instruction"][:] = "d"
    path = write_dataset(source, tmp_path, "lerobot")
    tasks = pq.read_table(path / "meta/tasks.parquet")["task"].to_pylist()
    datasets = (path, path / "splits/val")
    assert [tasks[index] for dataset in datasets for index in read_data_columns(dataset)["task_index"]] == [
        "a",
        "c",
        "d",
        "a?",
        "b",
    ]
    assert [read_meta_json(dataset)["splits"] for dataset in datasets] == [{"train": "0:3"}, {"val": "0:1"}]
    episode_entries = [row for dataset in datasets for row in pq.read_table(dataset / "meta/episodes").to_pylist()]
    assert [row["tasks"] for row in episode_entries] == [["a"], ["c", "d"], ["a?"], ["b"]]
    assert [row["success"] for row in episode_entries] == source.batch.episode["episode_metadata/success"][
        [0, 2, 3, 1]
    ].tolist()
    assert rb.verify(source, path)


def test_export_statistics_cover_all_rows_and_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_MAX_VALUES_IN_MEMORY", 10)
    source = make_random_source(CAMERA_FIELDS, DEMO_ENDINGS)
    steps = source.batch.steps
    steps["action"][:] = np.random.default_rng(0).exponential(size=steps["action"].shape)
    stats = read_meta_json(write_dataset(source, tmp_path, "lerobot"), "stats")
    pixels = steps["observation/front"].reshape(-1, 3) / 255
    for key, values, tolerance in (
        ("action", np.float64(steps["action"]), 0),
        ("observation.images.front", pixels, 0.004),
    ):
        for name in ("mean", "std", "min", "max"):
            assert np.ravel(stats[key][name]) == pytest.approx(getattr(values, name)(axis=0))
        for percent in (1, 10, 50, 90, 99):
            expected = np.percentile(values, percent, axis=0)
            assert np.ravel(stats[key][f"q{percent:02}"]) == pytest.approx(expected, abs=tolerance + 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "field",
    [
        Field("uint16", (8, 8, 1), image=True),
        Field("float32", (8, 8, 1), image=True),
        Field("uint16", (8, 8)),
        Field("uint8", (2, 8, 8, 3), image=True),
        Field("uint8", (8, 8, 4), image=True),
        Field("text", (2,)),
        Field("float32", (0,)),
    ],
    ids=str,
)
def test_export_round_trips_depth_and_unusual_fields_exactly(tmp_path, field):
    source = make_random_source({"observation/depth": field, "action": FLAT_FIELDS["action"], "index": Field("int8")})
    path = write_dataset(source, tmp_path, "lerobot")
    assert_same_batches(read_all_episodes(rb.open(path).source), read_all_episodes(source))
    if field.dtype == "uint16":
        assert read_meta_json(path)["features"]["observation.images.depth"]["info"] == {
            "is_depth_map": True,
            "depth_unit": "mm",
        }


def test_export_skips_episode_without_action_in_episode_index(tmp_path):
    source = make_random_source(endings=[(RECORDED, False, True)] * 3, action_counts=[2, 0, 1])
    path = write_dataset(source, tmp_path, "lerobot")
    assert read_data_columns(path)["episode_index"] == [0, 0, 1]
    assert rb.verify(source, path)


def test_export_keeps_video_keys_fps_and_pixels(tmp_path):
    original_path = write_lerobot(tmp_path / "video", "v3.0")
    conversion = rb.convert(original_path, tmp_path / "copy", "lerobot")
    assert read_meta_json(conversion.path)["fps"] == read_meta_json(original_path)["fps"]
    assert read_meta_json(conversion.path)["features"].keys() >= read_meta_json(original_path)["features"].keys()
    assert rb.verify(original_path, conversion)
    subset_export = rb.convert(rb.open(original_path, split="train[1:]"), tmp_path / "later", "lerobot").path
    assert read_data_columns(subset_export)["index"] == list(range(read_meta_json(subset_export)["total_frames"]))
    assert rb.verify(rb.open(original_path, split="train[1:]"), subset_export)


def test_merge_keeps_lerobot_features(tmp_path):
    first_path, second_path = write_lerobot(tmp_path / "a", "v3.0"), write_lerobot(tmp_path / "b", "v2.1")
    assert run_cli("merge", first_path, second_path, tmp_path / "both", "--to", "lerobot").exit_code == 0
    single_export = rb.convert(first_path, tmp_path / "alone", "lerobot").path
    assert read_meta_json(tmp_path / "both")["features"] == read_meta_json(single_export)["features"]


def test_append_and_overwrite_reject_third_party_dataset(tmp_path):
    original_contents = read_file_contents(original_path := write_lerobot(tmp_path / "video", "v3.0"))
    with pytest.raises(rb.UsageError):
        rb.append(original_path, original_path)
    with pytest.raises(rb.UsageError):
        rb.convert(make_random_source(), original_path, "lerobot", fps=10, overwrite=True)
    assert read_file_contents(original_path) == original_contents


@pytest.mark.slow
def test_export_resumes_to_identical_files(tmp_path):
    source = write_dataset(make_random_source(CAMERA_FIELDS, ALL_ENDINGS * 2), tmp_path, "rlds")

    def run_until_interrupt(task, items, on_wait):
        yield from enumerate(map(task, items[:8]))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_dataset(source, tmp_path / "a", "lerobot", executor=run_until_interrupt)
    next(tmp_path.rglob("data/chunk-000/file-003.parquet")).write_bytes(b"corrupt")
    resumed_conversion = rb.convert(source, tmp_path / "a/data", "lerobot", fps=10)
    assert resumed_conversion.reused_parts == 7
    assert read_file_contents(resumed_conversion.path) == read_file_contents(
        write_dataset(source, tmp_path / "b", "lerobot", workers=2)
    )


def test_open_reads_edited_export_as_plain_lerobot_data(tmp_path):
    path = write_dataset(make_random_source(), tmp_path, "lerobot")
    assert "observation/state" in rb.open(path, restore=False).schema.steps
    file = path / "data/chunk-000/file-000.parquet"
    original_table = pq.read_table(file)
    pq.write_table(original_table.slice(1), file)
    with pytest.raises(rb.DataError, match="restore=False"):
        list(rb.open(path))
    pq.write_table(original_table, file)
    (path / "meta/info.json").write_text(json.dumps(read_meta_json(path) | {"fps": 5}))
    edited_source = rb.open(path).source
    assert edited_source.info.metadata["fps"] == 5
    assert "was edited" in edited_source.info.diagnostics.notes[0]


def test_export_escapes_attribution_in_card_code_block(tmp_path):
    source = make_random_source().with_info(attribution={"description": "```\n<script>"})
    path = write_dataset(source, tmp_path, "lerobot")
    assert "````text\n```\n<script>\n````" in (path / "README.md").read_text()
    assert rb.open(path).source.info.attribution == source.info.attribution


def test_export_infers_undeclared_camera_size_from_frames(tmp_path):
    source = rb.open(write_dataset(make_random_source(CAMERA_FIELDS), tmp_path, "rlds")).source
    unsized_schema = source.schema.map_fields(
        lambda field: field.replace(shape=(None, None, 3)) if field.image else field
    )
    source = BatchBackedSource(EpisodeBatch.join(source.read()), unsized_schema)
    path = write_dataset(source, tmp_path / "out", "lerobot")
    assert read_meta_json(path)["features"]["observation.images.front"]["shape"] == [32, 32, 3]
    assert rb.verify(source, path)
