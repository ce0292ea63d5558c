"""Tests of reading datasets that the Minari library wrote."""

import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes import images
from rlds_builders.episodes.schema import Field
from rlds_builders.formats import registry
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support import real_minari
from tests.support.cli_runner import run_cli
from tests.support.real_minari import FORMAT_BY_CONTAINER, create_minari_dataset, make_episode_buffer
from tests.support.stock_tfds import read_with_tfds

parametrize_containers = pytest.mark.parametrize("container", FORMAT_BY_CONTAINER)


def open_hdf5_for_edit(path):
    return h5py.File(path / "data" / "main_data.hdf5", "r+")


def assert_round_trip(path, directory, container):
    """Convert `path` to RLDS and back, assert that Minari reads the same data, and return the RLDS path."""
    assert_source_contract(rb.open(path).source)
    rlds_path = rb.convert(path, directory / "rlds").path
    export_path = rb.convert(rlds_path, directory / "back-v0", FORMAT_BY_CONTAINER[container]).path
    assert rb.verify(path, export_path)
    real_minari.assert_same_minari_dataset(export_path, path)
    return rlds_path


@parametrize_containers
def test_minari_source_reads_every_space_type(tmp_path, container):
    space = spaces.Dict(
        {
            "multi": spaces.MultiDiscrete([[3, 4], [5, 6]]),
            "binary": spaces.MultiBinary([2, 3]),
            "scalar": spaces.Box(0, 1, ()),
            "deep": spaces.Tuple([spaces.Tuple([spaces.Discrete(3, start=-1)]), spaces.Dict({"0": spaces.Text(4)})]),
        },
        seed=0,
    )
    rows = [space.sample() for _ in range(4)]
    observations = {key: np.stack([row[key] for row in rows]) for key in ("multi", "binary", "scalar")}
    texts = [row["deep"][1]["0"] for row in rows]
    observations["deep"] = ((np.array([row["deep"][0][0] for row in rows]),), {"0": texts})
    episode = make_episode_buffer(observations=observations, actions=["", "größer", "go"])
    path = create_minari_dataset(tmp_path, [episode], container, observation_space=space, action_space=spaces.Text(9))
    assert registry.detect_format(path).name == FORMAT_BY_CONTAINER[container]
    steps = rb.open(assert_round_trip(path, tmp_path, container))[0].steps
    for key in ("multi", "binary", "scalar"):
        assert_same_bits(steps["observation"][key], observations[key], key)
    assert steps["observation"]["deep"]["1"]["0"].tolist() == texts
    assert steps["action"].tolist() == ["", "größer", "go", ""]


@pytest.mark.parametrize("container", ["hdf5", "arrow"])
def test_minari_source_names_episode_without_final_observation(tmp_path, container):
    path = create_minari_dataset(
        tmp_path,
        [make_episode_buffer(), make_episode_buffer(5, observations=np.zeros((5, 2))), make_episode_buffer()],
        container,
    )
    cli_result = run_cli("convert", path, tmp_path / "out")
    assert cli_result.exit_code == 1
    assert "1: observations: expected 6 rows for 5 rewards, found 5." in cli_result.stderr
    assert not (tmp_path / "out").exists()
    for format_name in ("rlds", "minari"):
        cli_result = run_cli(
            "convert",
            path,
            tmp_path / ("copy-v0" if format_name == "minari" else "out"),
            "--to",
            format_name,
            "--skip-bad",
        )
        assert "3 found, 2 written, 1 skipped" in cli_result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("episode_count", [3, 9])
@pytest.mark.usefixtures("scan_mode")
def test_minari_source_keeps_infos_of_any_length_unshifted(tmp_path, episode_count):
    infos = {"short": np.arange(1, 4), "full": np.arange(1, 5), "nested": {"pair": (np.ones(4), list("abcd"))}}
    rare_infos = infos | {"rare": np.full((4, 2), 7), "goal": 3, "map": np.ones((9, 9))}
    path = create_minari_dataset(
        tmp_path, [make_episode_buffer(infos=infos)] * (episode_count - 1) + [make_episode_buffer(infos=rare_infos)]
    )
    first_episode, *_, last_episode = read_with_tfds(assert_round_trip(path, tmp_path, "hdf5"))
    assert first_episode["steps"]["infos"]["short"].tolist() == [1, 2, 3, 0]
    assert first_episode["steps"]["infos"]["full"].tolist() == [1, 2, 3, 4]
    assert first_episode["steps"]["infos"]["nested"]["pair"]["1"].tolist() == [b"a", b"b", b"c", b"d"]
    presence_masks = [episode["steps"]["present"]["infos"] for episode in (first_episode, last_episode)]
    assert presence_masks[0].keys() == {"short", "rare"}
    assert presence_masks[0]["short"].tolist() == [True, True, True, False]
    assert [masks["rare"].tolist() for masks in presence_masks] == [[False] * 4, [True] * 4]
    assert last_episode["episode_metadata"]["infos"]["goal"] == 3
    arrow_export = rb.convert(path, tmp_path / "arrow-v0", "minari-arrow")
    assert rb.verify(path, arrow_export)
    assert ["rare" in episode.infos for episode in real_minari.load_minari_dataset(arrow_export)] == [False] * (
        episode_count - 1
    ) + [True]


def test_minari_arrow_source_reads_null_ragged_and_1d_infos(tmp_path):
    infos = {"gaps": [1, None, 3, None], "ragged": [[1], [], [2, 3], [4]], "flat": np.arange(4.0), "none": [None] * 4}
    path = create_minari_dataset(tmp_path, [make_episode_buffer(infos=infos)], "arrow")
    assert rb.verify(path, rb.convert(rb.convert(path, tmp_path / "rlds"), tmp_path / "back-v0", "minari"))
    steps = rb.open(path)[0].steps
    assert (steps["infos"]["gaps"].tolist(), steps["infos"]["flat"].tolist()) == ([1, 0, 3, 0], [0, 1, 2, 3])
    assert steps["present"]["infos"]["gaps"].tolist() == [True, False, True, False]
    assert [row.tolist() for row in steps["infos"]["ragged"]] == infos["ragged"]


@pytest.mark.slow
@parametrize_containers
@pytest.mark.parametrize("leading_count", [0, 6])
@pytest.mark.usefixtures("scan_mode")
def test_minari_source_preserves_absent_zero_and_max_seeds(tmp_path, container, leading_count):
    seeds = [5] * leading_count + [None, 0, 2**64 - 1]
    path = create_minari_dataset(tmp_path, [make_episode_buffer(seed=seed) for seed in seeds], container)
    episodes = read_with_tfds(assert_round_trip(path, tmp_path, container))
    actual_seeds = [
        int(episode["episode_metadata"]["seed"]) if episode["present"]["episode_metadata"]["seed"] else None
        for episode in episodes
    ]
    assert actual_seeds == seeds


_SCALARS = (
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text("aé", max_size=2)
)
_OPTIONS = st.recursive(
    _SCALARS,
    lambda item_strategy: st.lists(item_strategy, max_size=2) | st.dictionaries(st.sampled_from("ab"), item_strategy),
)


@pytest.mark.slow
@given(st.lists(st.dictionaries(st.sampled_from("ab"), _OPTIONS, min_size=1), min_size=6, max_size=6))
def test_minari_round_trip_preserves_arbitrary_reset_options(tmp_path_factory, options):
    directory = tmp_path_factory.mktemp("options")
    path = create_minari_dataset(directory, [make_episode_buffer(1, options=entry) for entry in options], "arrow")
    conversion = rb.convert(rb.convert(path, directory / "rlds"), directory / "back-v0", "minari-arrow")
    assert [
        entry["options"] for entry in real_minari.load_minari_dataset(conversion).storage.get_episode_metadata(range(6))
    ] == options
    assert rb.verify(path, rb.convert(conversion, directory / "hdf5-v0", "minari"))


@pytest.mark.slow
@parametrize_containers
def test_minari_source_does_not_treat_frame_stack_as_image(tmp_path, container):
    shapes = {"stack": (2, 64, 64), "rgb": (64, 64, 3), "grey": (40, 40), "grid": (7, 7, 3)}
    frames = {
        key: np.random.default_rng(0).integers(256, size=(4, *shape), dtype=np.uint8) for key, shape in shapes.items()
    }
    space = spaces.Dict({key: spaces.Box(0, 255, shape, np.uint8) for key, shape in shapes.items()})
    path = create_minari_dataset(
        tmp_path, [make_episode_buffer(observations=frames)], container, observation_space=space, jpeg_encoding=False
    )
    rlds_path = assert_round_trip(path, tmp_path, container)
    codecs = {key: rb.open(rlds_path).schema.steps[f"observation/{key}"].codec for key in shapes}
    assert codecs == {"stack": None, "rgb": "png", "grey": None, "grid": None}
    observation = read_with_tfds(rlds_path)[0]["steps"]["observation"]
    for key in shapes:
        assert_same_bits(observation[key], frames[key], key)
    assert real_minari.load_minari_dataset(tmp_path / "back-v0").storage.metadata["jpeg_encoding"] is False


def test_minari_source_detects_equal_length_jpegs_and_jpeg_encoded_vectors(tmp_path):
    space = spaces.Dict({"rgb": spaces.Box(0, 255, (32, 32, 3), np.uint8), "ram": spaces.Box(0, 255, (8,), np.uint8)})
    observations = {"rgb": np.zeros((4, 32, 32, 3), np.uint8), "ram": np.full((4, 8), 128, np.uint8)}
    path = create_minari_dataset(tmp_path, [make_episode_buffer(observations=observations)], observation_space=space)
    with open_hdf5_for_edit(path) as file:
        assert file["episode_0/observations/rgb"].ndim == 2
        jpeg_bytes = images.encode_image(np.full((8, 1), 128, np.uint8), Field("uint8", (8, 1), True, "jpeg"))
        del file["episode_0/observations/ram"]
        file["episode_0/observations/ram"] = np.tile(np.frombuffer(jpeg_bytes, np.uint8), (4, 1))
    actual_observations = rb.open(path)[0].steps["observation"]
    assert actual_observations["rgb"].field.codec == "jpeg"
    for key, expected_values in observations.items():
        assert_same_bits(actual_observations[key], expected_values, key)


@pytest.mark.slow
@pytest.mark.usefixtures("scan_mode")
def test_minari_round_trip_preserves_extra_groups_float_flags_and_2d_rewards(tmp_path):
    flags = {"terminations": np.array([0.0, 1, 0]), "truncations": np.array([0.0, 0, 0]), "rewards": np.ones((3, 1))}
    standard_flags = flags | {"terminations": np.array([0.0, 0, 1])}
    path = create_minari_dataset(
        tmp_path, [make_episode_buffer(**standard_flags)] * 11 + [make_episode_buffer(start=11, **flags)]
    )
    with open_hdf5_for_edit(path) as file:
        for group in file.values():
            group["environment_states/qpos"], group["discount"] = np.ones((4, 2)), np.full(3, 0.5)
    last_episode = rb.open(assert_round_trip(path, tmp_path, "hdf5"))[11]
    assert last_episode.steps["observation"][0, 0] == 11  # Episodes are sorted numerically, not lexically.
    assert (last_episode.steps["reward"].tolist(), last_episode.steps["discount"].tolist()) == (
        [1, 1, 1, 0],
        [1, 0, 1, 0],
    )
    assert not last_episode["ending/terminated"] and not last_episode.steps["is_terminal"].any()
    with open_hdf5_for_edit(path) as original_file, open_hdf5_for_edit(tmp_path / "back-v0") as exported_file:
        assert set(exported_file["episode_11"]) == set(original_file["episode_11"])
        for key in ("environment_states/qpos", "discount"):
            assert_same_bits(exported_file["episode_11"][key], original_file["episode_11"][key])


@pytest.mark.parametrize("container", ["arrow", "parquet"])
def test_minari_arrow_source_opens_only_requested_episode_files(tmp_path, monkeypatch, container):
    path = create_minari_dataset(tmp_path, [make_episode_buffer(start=index) for index in range(8)], container)
    for dataset in (rb.open(path), rb.open(rb.convert(path, tmp_path / "copy-v0", FORMAT_BY_CONTAINER[container]))):
        opened_paths = []
        with monkeypatch.context() as patch:
            patch.setattr(
                pa, "OSFile", lambda name, open_file=pa.OSFile, log=opened_paths: log.append(name) or open_file(name)
            )
            assert dataset[6].steps["observation"][0, 0] == 6
        assert [name.split("/")[-2] for name in opened_paths] == ["6"]


def test_minari_arrow_source_joins_record_batches_of_one_episode(tmp_path):
    path = create_minari_dataset(tmp_path, [make_episode_buffer(40_000), make_episode_buffer()], "arrow")
    assert [episode.steps["reward"][-2] for episode in rb.open(path)] == [40_199, 202]


@pytest.mark.parametrize(
    ("container", "name", "content", "message"),
    [
        ("hdf5", "main_data.hdf5", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("hdf5", "main_data.hdf5", 3000, "truncated"),
        ("hdf5", "main_data.hdf5", None, "missing"),
        ("hdf5", "metadata.json", 30, "expected JSON"),
        ("hdf5", "metadata.json", None, "missing"),
        ("arrow", "metadata.json", 30, "expected JSON"),
        ("arrow", "metadata.json", None, "missing"),
        ("arrow", "metadata.json", b'{"observation_space": "{}"}', "observation_space: expected a space"),
        ("arrow", "1/part-0.arrow", 300, "truncated"),
        ("arrow", "0/part-0.arrow", None, "missing"),
        ("arrow", "1/metadata.json", b"[]", "expected a JSON object"),
        ("arrow", "2", None, "missing"),
        ("parquet", "0/part-0.parquet", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_minari_source_names_corrupt_file_and_cause(tmp_path, container, name, content, message):
    file = create_minari_dataset(tmp_path, [make_episode_buffer()] * 3, container) / "data" / name
    if content is None:
        shutil.rmtree(file) if file.is_dir() else file.unlink()
    else:
        file.write_bytes(content if isinstance(content, bytes) else file.read_bytes()[:content])
    cli_result = run_cli("convert", tmp_path / "made-v0", tmp_path / "out")
    assert cli_result.exit_code == 1
    assert message in cli_result.stderr and file.name in cli_result.stderr


@pytest.mark.parametrize(
    "use_dataset",
    [lambda dataset: list(dataset.steps(2)), lambda dataset: dataset.filter(min_length=1), rb.Dataset.inspect],
)
def test_minari_source_raises_for_unreadable_episode(tmp_path, use_dataset):
    path = create_minari_dataset(tmp_path, [make_episode_buffer()] * 40, "arrow")
    (path / "data/37/part-0.arrow").write_bytes(b"ARROW1")
    with pytest.raises(rb.DataError, match="37"):
        use_dataset(rb.open(path))


def test_minari_source_rejects_missing_episode_below_total(tmp_path):
    path = create_minari_dataset(tmp_path, [make_episode_buffer()] * 3)
    with open_hdf5_for_edit(path) as file:
        del file["episode_1"]
    with pytest.raises(rb.DataError, match="episode_1: expected a group, found none"):
        rb.convert(path, tmp_path / "out")


def test_minari_source_opens_any_path_that_identifies_one_dataset(tmp_path):
    path = create_minari_dataset(tmp_path, [make_episode_buffer()], dataset_id="lab/arm/made-v0")
    (tmp_path / "lab" / "namespace_metadata.json").write_text(json.dumps({"description": "ours"}))
    for candidate_path in (tmp_path, tmp_path / "lab", path, path / "data", path / "data" / "main_data.hdf5"):
        assert rb.open(candidate_path).metadata["dataset_id"] == "lab/arm/made-v0"
    copy_path = shutil.copytree(path, tmp_path / ".elsewhere" / "made-v0")
    assert rb.verify(path, copy_path)
    create_minari_dataset(tmp_path, [make_episode_buffer()], dataset_id="lab/other-v0")
    with pytest.raises(rb.UsageError, match=r"(?s)contains 2 Minari datasets.*other-v0"):
        rb.open(tmp_path / "lab")
