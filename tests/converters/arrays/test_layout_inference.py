"""Inference of ambiguous layouts and of the layouts of well-known tools."""

import io
import json
import shlex
import shutil

import h5py
import imagecodecs.numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

import rlds_builders as rb
from rlds_builders.errors import AmbiguousInputWarning, AmbiguousMappingError
from rlds_builders.rlds import dataset_paths as rlds_folder
from tests.support.cli_runner import run_cli

ROWS = np.arange(12)
STEPS = {"observations": np.float32(ROWS[:, None] * [1, 2]), "actions": np.float32(ROWS[:, None] + [1, 2])}


def write_hdf5(path, arrays, **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def write_npz(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return path


def list_lengths(dataset):
    return rb.inspect(dataset).lengths.tolist()


def test_open_requires_file_name_or_option_for_ogbench_layout(tmp_path):
    dataset = rb.open(write_npz(tmp_path / "a.npz", STEPS | {"terminals": np.isin(ROWS, (4, 11))}))
    assert list_lengths(dataset) == [5, 7] and dataset[0]["ending/terminated"]
    equal_length_arrays = STEPS | {"terminals": ROWS % 6 == 5}
    with pytest.raises(AmbiguousMappingError, match="boundaries='ogbench'"):
        rb.open(write_npz(tmp_path / "b.npz", equal_length_arrays))
    assert list_lengths(rb.open(tmp_path / "b.npz", boundaries="flags")) == [6, 6]
    assert list_lengths(rb.open(write_npz(tmp_path / "cube-play-v0.npz", equal_length_arrays))) == [5, 5]


def test_open_does_not_infer_antmaze_layout_from_shapes_alone(tmp_path):
    arrays = {"observations": np.zeros((10, 29)), "actions": np.ones((10, 8)), "rewards": np.arange(10) % 2.0}
    arrays |= {"terminals": np.arange(10) % 2 == 1, "timeouts": np.zeros(10, bool)}
    assert len(rb.open(write_hdf5(tmp_path / "ant.hdf5", arrays))) == 5


def test_open_uses_other_boundary_keys_alongside_d4rl_keys(tmp_path):
    arrays = STEPS | {"rewards": ROWS * 1.0, "terminals": ROWS == 11, "truncations": ROWS == 3}
    assert list_lengths(rb.open(write_hdf5(tmp_path / "a.hdf5", arrays))) == [4, 8]
    del arrays["truncations"]
    assert list_lengths(rb.open(write_hdf5(tmp_path / "b.hdf5", arrays | {"run": ROWS // 6}), episode_id="run")) == [
        6,
        6,
    ]


def test_open_infers_bgr_for_padded_frames_only_from_known_recorder(tmp_path):
    Image.new("RGB", (16, 16), "red").save(stream := io.BytesIO(), "JPEG")
    arrays = {"action": np.ones((3, 2)), "observations/top": np.array([stream.getvalue()] * 3, "S900")}
    with pytest.raises(AmbiguousMappingError, match="channel_order='rgb'"):
        rb.open(write_hdf5(tmp_path / "a.hdf5", arrays))
    assert rb.open(tmp_path / "a.hdf5", channel_order="rgb")[0].steps["observation"]["top"][0][0, 0, 0] > 250
    assert (
        rb.open(write_hdf5(tmp_path / "b.hdf5", arrays, compress=True))[0].steps["observation"]["top"][0][0, 0, 2] > 250
    )


def test_rlds_source_keeps_last_discrete_action_of_zero(tmp_path):
    episodes = [{"obs": np.ones((3, 2)), "action": np.array([2, 1, 0])}] * 3
    output_directory = rb.convert(rb.from_episodes(episodes), tmp_path / "out").path
    features = json.loads((output_directory / rlds_folder.FEATURES_FILE).read_text())
    del features["featuresDict"]["features"]["ending"]  # As in a third-party dataset.
    (output_directory / rlds_folder.FEATURES_FILE).write_text(json.dumps(features))
    (output_directory / rlds_folder.MANIFEST_FILE).unlink()
    shutil.rmtree(output_directory / "index")
    assert "Last steps are real" in " ".join(rb.open(output_directory).notes)


def test_from_episodes_rejects_state_with_one_missing_row():
    episodes = [{"action": np.ones((5, 2)), "observations": {"qpos": np.ones((4, 3)), "qvel": np.ones((5, 3))}}] * 2
    with pytest.raises(AmbiguousMappingError, match="per_step='observations/qpos'"):
        rb.from_episodes(episodes)
    steps = rb.from_episodes(episodes, per_step="observations/qpos")[0].steps
    assert steps["present"]["observation"]["qpos"].tolist() == [True] * 4 + [False]
    assert "qpos" not in rb.from_episodes(episodes, constants="observations/qpos")[0].steps["observation"]


def test_from_arrays_rejects_flag_set_in_consecutive_rows():
    arrays = STEPS | {"dones": np.isin(ROWS, (3, 4, 5, 9, 10, 11))}
    with pytest.raises(AmbiguousMappingError, match="episodes='rows'"):
        rb.from_arrays(arrays)
    assert (len(rb.from_arrays(arrays, episodes="rows")), len(rb.from_arrays(arrays, episodes="/"))) == (6, 1)


def test_from_arrays_reads_vector_environment_buffer():
    step_indices = ROWS.reshape(2, 6).T
    arrays = {
        "obs": step_indices[..., None] * [1.0, 2],
        "actions": step_indices,
        "dones": np.isin(step_indices, (1, 9)),
    }
    with pytest.raises(AmbiguousMappingError, match="episodes='environments'"):
        rb.from_arrays(arrays)
    actions = [
        episode.steps["action"].tolist()
        for episode in rb.from_arrays(arrays, episodes="environments", autoreset="same_step")
    ]
    assert actions == [[0, 1], [2, 3, 4, 5], [6, 7, 8, 9], [10, 11]]


def test_from_arrays_rejects_two_keys_for_one_role():
    with pytest.raises(AmbiguousMappingError, match="action='act'"):
        rb.from_arrays(STEPS | {"act": ROWS})
    assert rb.from_arrays(STEPS | {"act": ROWS}, action="act")[0].steps["actions"].shape == (12, 2)


def test_from_arrays_splits_reused_id_at_counter_reset_unless_id_is_explicit():
    arrays = STEPS | {"episode": ROWS // 3 % 2, "step": ROWS % 3}
    assert list_lengths(rb.from_arrays(arrays)) == [3] * 4
    with pytest.raises(rb.DataError, match="twice where episode is 0"):
        rb.from_arrays(arrays, episode_id="episode")


def test_from_arrays_splits_unmarked_rows_at_next_observation_mismatch():
    rows = np.arange(120.0)
    columns = {"state_1": rows, "state_2": -rows, "state_10": rows, "action": rows}
    assert rb.from_arrays(columns)[0].steps["observation"][1].tolist() == [1, -1, 1]
    next_observations = np.where(rows % 50 == 49, 0, rows + 1)
    assert list_lengths(rb.from_arrays({"obs": rows, "next_obs": next_observations, "action": rows})) == [50, 50, 20]


def test_open_reads_one_step_per_file(tmp_path):
    for run_index, step_index in np.ndindex(2, 3):
        write_npz(
            tmp_path / f"run_{run_index}/{step_index}.npz",
            {"obs": np.full(4, step_index), "action": np.full(4, run_index), "reward": 1.0},
        )
    with pytest.raises(AmbiguousMappingError, match="episodes='step_files'"):
        rb.open(tmp_path)
    steps = rb.open(tmp_path, episodes="step_files")[1].steps
    assert (steps["observation"][:, 0].tolist(), steps["action"][:, 0].tolist()) == ([0, 1, 2], [1, 1, 1])


def test_calvin_config_reads_episodes_and_splits(tmp_path):
    for directory, step_number in [
        *(("training", step_number) for step_number in range(10, 17)),
        ("validation", 3),
        ("validation", 4),
    ]:
        arrays = {
            "actions": np.full(7, step_number * 1.0),
            "rel_actions": np.ones(7),
            "robot_obs": np.full(15, step_number * 1.0),
        }
        cameras = {f"rgb_{name}": np.full((32, 32, 3), step_number, np.uint8) for name in ("static", "gripper")}
        write_npz(tmp_path / f"in/{directory}/episode_{step_number:07}.npz", arrays | cameras)
    np.save(tmp_path / "in/training/ep_start_end_ids.npy", [[14, 16], [10, 13]])
    np.save(tmp_path / "in/validation/ep_start_end_ids.npy", [[3, 4]])
    converted_dataset = rb.open(rb.convert(tmp_path / "in", tmp_path / "out", config="calvin"))
    assert converted_dataset.splits == {"train": 2, "validation": 1} and list_lengths(converted_dataset) == [4, 3, 2]
    assert np.asarray(converted_dataset[1].steps["observation"]["image"])[:, 0, 0, 0].tolist() == [14, 15, 16]
    assert converted_dataset[1].steps["action"].min() == 1 == converted_dataset[1].steps["action"].max()


def test_convert_prints_runnable_command_for_unknown_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_hdf5(tmp_path / "my data.h5", {"x": np.ones((5, 4)), "u": np.ones((5, 2))})
    stderr = run_cli("convert", path, "out").stderr
    assert "x: float64 (5, 4)" in stderr and "not HDF5" not in stderr
    assert run_cli(*shlex.split(stderr.splitlines()[-1])[1:]).exit_code == 0
    assert rb.open("out/data")[0].steps["action"].shape == (5, 2)
    config = run_cli("init", path, "-").stdout.replace("# observation: KEY", "observation: [x, u]")
    (tmp_path / "c.yaml").write_text(config)
    assert rb.configured(path, tmp_path / "c.yaml")[0].steps["observation"].shape == (5, 6)


def test_init_writes_inferred_mapping(tmp_path):
    path = write_npz(tmp_path / "a.npz", {"obs": STEPS["observations"], "act": STEPS["actions"], "ep_id": ROWS // 5})
    (tmp_path / "c.yaml").write_text(config := run_cli("init", path, "-").stdout)
    assert '{"observation": "obs", "action": "act", "episode_id": "ep_id"}' in config
    assert rb.verify(path, rb.convert(path, tmp_path / "out", config=tmp_path / "c.yaml"))


def test_from_arrays_keeps_next_observations_that_are_not_a_shifted_copy(tmp_path):
    arrays = STEPS | {"next_obs": STEPS["observations"] + [1, 2], "done": np.isin(ROWS, (4, 11))}
    arrays["next_obs"] = np.float32(arrays["next_obs"])
    assert "next_observation" not in rb.from_arrays(arrays).schema.steps
    arrays["next_obs"][8] = -1
    converted_dataset = rb.open(rb.convert(rb.from_arrays(arrays), tmp_path / "out"))
    assert converted_dataset[1].steps["next_observation"][3].tolist() == [-1, -1]


def test_open_treats_row_with_nan_action_as_final_observation(samples):
    dataset = rb.open(samples / "demos/robohive-trace")
    assert list_lengths(dataset) == [50] * 10 and np.isfinite(dataset.stats()["action"].mean).all()
    with h5py.File(next((samples / "demos/robohive-trace").iterdir())) as file:
        assert np.array_equal(dataset[3].steps["observation"], file["Trial3/observations"])
        assert np.array_equal(dataset[3]["episode_metadata/final_reward"], file["Trial3/rewards"][-1], equal_nan=True)


def test_convert_stores_maniskill_sidecar_as_metadata(samples, tmp_path):
    converted_dataset = rb.open(rb.convert(samples / "demos/maniskill3-so101/trajectory.h5", tmp_path / "out"))
    sidecar = json.loads((samples / "demos/maniskill3-so101/trajectory.json").read_text())
    assert (
        list_lengths(converted_dataset) == [100]
        and converted_dataset.metadata["sidecars"]["trajectory.json"] == sidecar
    )
    assert converted_dataset[0]["episode_metadata/control_mode"] == sidecar["episodes"][0]["control_mode"]


def test_open_reads_final_observations_of_imitation_npz(samples):
    with pytest.warns(AmbiguousInputWarning, match="Omitted infos"):
        dataset = rb.open(path := samples / "npz/imitation-cartpole-npz/final.npz")
    arrays = np.load(path)
    observations = np.split(arrays["obs"], arrays["indices"] + np.arange(56) + 1)
    assert sum(list_lengths(dataset)) == 26964 and dataset[5]["ending/terminated"] == arrays["terminal"][5]
    assert all(
        np.array_equal(episode.steps["observation"], expected)
        for episode, expected in zip(dataset, observations, strict=True)
    )


def test_open_reads_sidecars_as_episode_metadata_and_lists_unread_files(tmp_path):
    for index, metadata in enumerate([{"instruction": "push", "seed": 3}, {"instruction": "pull", "seed": [4]}]):
        write_npz(
            tmp_path / f"ep{index}/data.npz", {"obs_rgb": np.zeros((4, 32, 32, 3), "u1"), "actions": np.ones((3, 2))}
        )
        (tmp_path / f"ep{index}/meta.json").write_text(json.dumps(metadata))
    (tmp_path / "ep1/token.json").write_text('{"key": "secret"}')
    dataset = rb.open(tmp_path)
    assert [episode["episode_metadata/language_instruction"] for episode in dataset] == ["push", "pull"]
    assert [episode["episode_metadata/seed"] for episode in dataset] == ["3", "[4]"]
    assert "Did not read ep1/token.json." in dataset.notes and "observation/rgb" in dataset.schema.steps


def test_open_reads_robotwin_instruction_from_sidecar(tmp_path):
    write_hdf5(tmp_path / "data/episode0.hdf5", STEPS)
    (tmp_path / "instructions").mkdir()
    (tmp_path / "instructions/episode0.json").write_text('{"seen": ["lift it", "raise it"], "unseen": []}')
    for path in (tmp_path, tmp_path / "data"):
        assert rb.open(path)[0]["episode_metadata/language_instruction"] == "lift it"


def test_convert_preserves_int64_and_uint64_values(tmp_path):
    for name, seed in (("a", np.int64(2**62 + 1)), ("b", np.uint64(2**63 + 1))):
        write_hdf5(tmp_path / f"in/{name}.h5", STEPS | {"seed": np.full(12, seed)})
    converted_dataset = rb.open(rb.convert(tmp_path / "in", tmp_path / "out"))
    assert [int(episode.steps["seed"][0]) for episode in converted_dataset] == [2**62 + 1, 2**63 + 1]


@pytest.mark.parametrize("ring_count", [1, 2])
def test_open_reads_tianshou_ring_buffers_oldest_first(ring_count, tmp_path):
    step_numbers = np.array([6, 7, 2, 3, 4, 5] + [20, 21, 22, 0, 0, 0] * (ring_count - 1))
    arrays = {f"_meta/{key}": step_numbers * 1.0 for key in ("obs", "act", "rew")} | {
        "_indices": np.arange(len(step_numbers))
    }
    arrays |= {
        "_meta/obs_next": step_numbers + 1.0,
        "_meta/done": step_numbers == 4,
        "_meta/terminated": step_numbers == 4,
    }
    arrays |= {"_offset": [0, 6], "_lengths": [6, 3], "last_index": [1, 8]} if ring_count > 1 else {}
    with h5py.File(
        path := write_hdf5(tmp_path / "buffer.h5", arrays, maxsize=len(step_numbers), _size=6, _index=2), "a"
    ) as file:
        for key in arrays:
            file[key].attrs["__data_type__"] = "ndarray"
        file.create_dataset("_random_state", data=np.ones(6, "i1")).attrs["__data_type__"] = "RandomState"
    with pytest.warns(AmbiguousInputWarning, match="Omitted _random_state"):
        dataset = rb.open(path)
    observations = [episode.steps["observation"].tolist() for episode in dataset]
    assert observations == [[2, 3, 4, 5], [5, 6, 7, 8], [20, 21, 22, 23]][: ring_count + 1]
    assert [bool(episode["ending/terminated"]) for episode in dataset][:2] == [True, False]


def test_convert_decodes_umi_zarr_with_jpeg_xl(tmp_path):
    imagecodecs.numcodecs.register_codecs(verbose=False)
    frames = np.random.default_rng(0).integers(0, 255, (5, 32, 32, 3), np.uint8)
    group = zarr.open_group(tmp_path / "umi.zarr", mode="w", zarr_format=2)
    codec = imagecodecs.numcodecs.Jpegxl(lossless=True)
    group.create_array("data/camera0_rgb", data=frames, chunks=(1, 32, 32, 3), compressors=codec)
    group.create_array("data/robot0_eef_pos", data=np.ones((5, 3)))
    group.create_array("meta/episode_ends", data=np.array([2, 5]))
    array_metadata = json.loads((file := tmp_path / "umi.zarr/data/camera0_rgb/.zarray").read_text())
    null_parameters = dict.fromkeys(
        ["effort", "distance", "decodingspeed", "photometric", "planar", "usecontainer", "index", "keeporientation"]
    )
    array_metadata["compressor"] = {
        "id": "imagecodecs_jpegxl",
        "level": 99,
        "lossless": False,
        "numthreads": 1,
    } | null_parameters
    file.write_text(json.dumps(array_metadata))
    converted_dataset = rb.open(rb.convert(tmp_path / "umi.zarr", tmp_path / "out", workers=2))
    assert np.array_equal(converted_dataset[1].steps["observation"]["camera0_rgb"], frames[2:])


def test_open_rejects_zarr_array_with_pickle_codec_unless_ignored(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    for key, rows in (STEPS | {"infos": ROWS}).items():
        group.create_array(key, data=rows)
    file = tmp_path / "a.zarr/infos/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(AmbiguousMappingError, match="infos: expected plain values, found pickled objects"):
        rb.open(tmp_path / "a.zarr")
    assert "infos" not in rb.open(tmp_path / "a.zarr", ignore="infos")[0].steps


CLEAN_CSV = "episode,obs,action,reward,note\n1.1,0.5,1,1.5,a\n1.1,1.5,0,2,\n1.10,2.5,1,3,b\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        "My robot's runs,,,,\n,,,,\n" + CLEAN_CSV + ",,,,\n\n",
        CLEAN_CSV.replace(",", ", "),
        "Runs of May\n\n" + CLEAN_CSV.replace(",", "\t"),
        "Episode; Obs; Action; Reward; note;\n1.1;0,5;1;1,5;a;\n;;;;;\n1.1;1,5;0;2;;\n1.10;2,5;1;3;b;\n",
    ],
)
def test_csv_reader_accepts_spreadsheet_dialects(text, tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN_CSV)
    (tmp_path / "saved.csv").write_bytes(text.encode())
    assert [episode["episode_id"] for episode in rb.open(tmp_path / "clean.csv")] == ["1.1", "1.10"]
    assert rb.verify(tmp_path / "clean.csv", tmp_path / "saved.csv")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN_CSV.encode("utf-16"), "Save it as CSV UTF-8"),
        (CLEAN_CSV.replace("note", "obs").encode(), "'obs' twice"),
        ((CLEAN_CSV + "2,1,1,1,a,b\n").encode(), "rows with the same cell count"),
        ((CLEAN_CSV + ",Total,2,6.5,\n").encode(), "'Total'"),
    ],
)
def test_csv_reader_reports_cause_of_error(content, cause, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(rb.DataError, match=cause):
        rb.open(tmp_path / "a.csv")


def test_table_reader_preserves_timestamps_structs_and_lists(tmp_path):
    timestamps = pa.array(ROWS[::-1] * 10**6, pa.timestamp("us"))
    table = pa.table(
        {"episode": ROWS // 6, "timestamp": timestamps, "obs": [{"arm": [row, 1.5]} for row in ROWS.tolist()]}
    )
    pq.write_table(table.append_column("action", pa.array(ROWS)), tmp_path / "a.parquet")
    steps = rb.open(tmp_path / "a.parquet")[0].steps
    assert steps["observation"]["arm"][:, 0].tolist() == [5, 4, 3, 2, 1, 0] and "00:00:06" in steps["timestamp"][0]
    (tmp_path / "b.csv").write_text('obs,action\n"[1.5, 2]",0.5\n[3.  4.],\n')
    episode = rb.open(tmp_path / "b.csv")[0]
    assert (
        episode.steps["observation"].tolist() == [[1.5, 2], [3, 4]]
        and episode["ending/final_observation"] == "recorded"
    )


def test_open_joins_table_files_only_if_counter_continues(tmp_path):
    for name, step_counters in (("continued", ROWS % 8), ("restarted", ROWS % 6)):
        (tmp_path / name).mkdir()
        for file_index, rows in enumerate(np.split(ROWS, 2)):
            episode_ids = rows // 8 if name == "continued" else 0 * rows
            pq.write_table(
                pa.table({"episode": episode_ids, "step": step_counters[rows], "obs": rows, "action": rows}),
                tmp_path / name / f"{file_index}.parquet",
            )
    assert (list_lengths(rb.open(tmp_path / "continued")), list_lengths(rb.open(tmp_path / "restarted"))) == (
        [8, 4],
        [6, 6],
    )


def test_from_episodes_copies_arrays_that_a_generator_reuses():
    def generate_episodes():
        observations = np.zeros((3, 2))
        for index in range(2):
            observations[:] = index
            yield {"obs": observations, "action": [1, 2]}
        yield [{"obs": [5.0, 5], "action": 1}, {"obs": [6.0, 6]}]

    assert [episode.steps["observation"][:, 0].tolist() for episode in rb.from_episodes(generate_episodes())] == [
        [0] * 3,
        [1] * 3,
        [5, 6],
    ]


def test_from_arrays_reads_table_with_one_row_per_episode():
    table = pa.table({"obs": [[[1, 2], [3, 4], [5, 6]], [[1, 2], [3, 4]]], "action": [[1, 0], [1]], "name": ["a", "b"]})
    with pytest.raises(AmbiguousMappingError, match="each row is an episode"):
        rb.from_arrays(table)
    episode = rb.from_arrays(table, episodes="first_axis")[1]
    assert (episode.steps["observation"].tolist(), episode["episode_metadata/name"]) == ([[1, 2], [3, 4]], "b")


def test_from_arrays_rejects_key_with_two_roles():
    with pytest.raises(rb.UsageError, match="'x' cannot be the action, because it is already the observation"):
        rb.from_arrays({"x": ROWS, "y": ROWS}, observation=["x", "y"], action="x")
