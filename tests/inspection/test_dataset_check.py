import json
import os

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.demo import write_demo
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.rlds.shards import Shard
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, BatchBackedSource, make_counter_source, make_random_source
from tests.support.formats import WRITABLE_FORMATS, write_dataset


def get_locations(findings):
    return [(finding.episodes, finding.episode, finding.step) for finding in findings]


def write_d4rl_file(path, terminals, observations=None, timeouts=None):
    row_count = len(terminals)
    with h5py.File(path, "w") as file:
        file["observations"] = np.zeros((row_count, 2), np.float32) if observations is None else observations
        file["actions"], file["rewards"] = np.ones((row_count, 1), np.float32), np.ones(row_count, np.float32)
        file["terminals"], file["timeouts"] = np.array(terminals, bool), np.array(timeouts or [0] * row_count, bool)
    return path


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_check_passes_valid_data_in_every_format(format, tmp_path):
    cli_result = run_cli("check", "--strict", write_dataset(make_counter_source(), tmp_path, format))
    assert cli_result.exit_code == 0
    assert cli_result.stdout.endswith("Checked 3 episodes (12 steps): no errors or warnings.\n")


def test_check_reports_unset_is_last(third_party_source, tmp_path):
    third_party_source.batch.steps["is_last"][:] = False
    cli_result = run_cli("check", rb.convert(third_party_source, tmp_path / "third_party").path)
    assert cli_result.exit_code == 1
    assert "error: 3 episodes, first in episode 0, step 3: is_last is not set on the last step" in cli_result.stdout


def test_check_reports_unset_is_last_in_bridge_sample(samples):
    (error,) = rb.check(samples / "rlds/octo-bridge/bridge_dataset").errors
    assert ("is_last" in error.message, error.episodes) == (True, 50)


@given(flag=st.sampled_from(["is_first", "is_last", "is_terminal"]), row=st.integers(0, 11))
def test_check_locates_any_flipped_flag(flag, row):
    source = make_random_source(endings=[(RECORDED, False, True)] * 3, action_counts=[3] * 3)
    source.batch.steps[flag][row] ^= True
    errors = rb.check(source).errors
    is_allowed = flag == "is_terminal" and row % 4 == 3
    assert get_locations(errors) == ([] if is_allowed else [(1, row // 4, row % 4)])
    assert all(error.message.startswith(flag) for error in errors)


def test_check_reports_missing_flag_field(third_party_source):
    del third_party_source.schema.steps["is_first"]
    (error,) = rb.check(third_party_source).errors
    assert "expected the step field is_first" in error.message


def test_check_reports_non_finite_values_as_errors_only_in_training_fields():
    fields = FLAT_FIELDS | {"infos/gap": Field("float16"), "observation/points": Field("float64", (None,))}
    fields["observation/state"] = fields.pop("observation")
    source = make_random_source(
        fields, [(RECORDED, True, False)] * 2, action_counts=[3, 3], episode={"score": Field("float64")}
    )
    steps = source.batch.steps
    steps["observation/state"][[3, 5], 1] = steps["infos/gap"][0] = steps["action"][7] = np.nan
    steps["reward"][6] = steps["observation/points"][4][0] = source.batch.episode["score"][1] = -np.inf
    actual_findings = {
        finding.message: (finding.severity, finding.episodes, finding.episode, finding.step)
        for finding in rb.check(source).findings
    }
    assert actual_findings == {
        "field observation/state contains NaN.": ("error", 2, 0, 3),
        "field reward contains infinity.": ("error", 1, 1, 2),
        "field observation/points contains infinity.": ("error", 1, 1, 0),
        "field infos/gap contains NaN.": ("warning", 1, 0, 0),
        "field action contains NaN in a padding step, which the loaders skip.": ("warning", 1, 1, 3),
        "field score contains infinity.": ("warning", 1, 1, None),
    }


def test_check_reports_undecodable_image():
    source = make_random_source(
        FLAT_FIELDS | {"camera": Field("uint8", (8, 8, 3), image=True, codec="png")}, action_counts=[2] * 8
    )
    source.batch.steps["camera"][4] = source.batch.steps["camera"][4][:40]
    (error,) = rb.check(source).errors
    assert (error.episode, error.step, "field camera" in error.message) == (1, 1, True)


@pytest.mark.parametrize("workers", [1, 2])
def test_check_reports_every_corrupt_shard_and_continues(workers, tmp_path):
    directory = rb.convert(make_random_source(endings=[(RECORDED, True, False)] * 6), tmp_path / "six").path
    missing_shard, truncated_shard, lfs_shard, corrupt_shard, *_ = sorted(directory.glob("*.tfrecord-*"))
    missing_shard.unlink()
    os.truncate(truncated_shard, 50)
    lfs_shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    shard_bytes = corrupt_shard.read_bytes()
    corrupt_shard.write_bytes(shard_bytes[:99] + bytes([shard_bytes[99] ^ 1]) + shard_bytes[100:])
    cli_result = run_cli("check", directory, "--json", "--workers", workers)
    report = json.loads(cli_result.stdout)
    assert (cli_result.exit_code, report["ok"], report["episodes"]) == (1, False, 2)
    causes_by_shard = {
        missing_shard: "missing",
        truncated_shard: "is truncated",
        lfs_shard: "Git LFS",
        corrupt_shard: "checksum",
    }
    for finding, (shard, cause) in zip(report["findings"], causes_by_shard.items(), strict=True):
        assert shard.name in finding["message"] and cause in finding["message"]


def test_check_reports_missing_file_that_source_can_recover_from(tmp_path):
    log_path = rb.convert(make_counter_source(), tmp_path / "log", to="envlogger").path
    next(log_path.rglob("episode_index.riegeli")).unlink()
    assert any("episode_index.riegeli" in error.message for error in rb.check(log_path).errors)


def test_check_reports_index_with_wrong_lengths(tmp_path):
    directory = rb.convert(make_counter_source(), tmp_path / "count").path
    index = np.load(path := directory / "index/train-00001.npy")
    index["outline"]["length"] += 1
    Shard(directory, len(index), path, framed_sizes=index["bytes"], headers=index["outline"]).save_index()
    (error,) = rb.check(directory).errors
    assert "episode 1" in error.message and "index" in error.message


def test_check_reports_index_with_wrong_ids(tmp_path):
    directory = rb.convert(make_counter_source(), tmp_path / "count").path
    rb.open(directory).source.shards["train"][1].with_ids(["another"]).save_index()
    (error,) = rb.check(directory).errors
    assert error.numbers == (1,) and "index" in error.message


def test_check_reports_truncated_file_and_exits_2_for_missing_path(tmp_path):
    os.truncate(write_demo(tmp_path / "demo.hdf5", 2), 900)
    (error,) = rb.check(tmp_path / "demo.hdf5").errors
    assert "demo.hdf5" in error.message and "is truncated" in error.message
    assert run_cli("check", tmp_path / "absent").exit_code == 2


def test_check_verifies_checksums_of_pushed_copy(tmp_path):
    pushed_path = rb.push(write_d4rl_file(tmp_path / "flat.hdf5", [0, 1]), tmp_path / "shared/flat.hdf5").path
    assert rb.check(pushed_path)
    with h5py.File(pushed_path, "r+") as file:
        file["rewards"][0] = 2
    (error,) = rb.check(pushed_path).errors
    assert "fails its checksum" in error.message


@pytest.mark.parametrize(
    ("terminals", "expected_message", "expected_location"),
    [
        ([0, 0, 0, 0], "the only episode has no ending", (1, 0, None)),
        ([0, 0, 1, 0, 0], "neither terminated nor truncated", (1, 1, None)),
        ([0, 0, 0, 1, 1, 1], "right after another terminal", (2, 1, None)),
    ],
)
def test_check_warns_on_suspect_endings(terminals, expected_message, expected_location, tmp_path):
    path = write_d4rl_file(tmp_path / "flat.hdf5", terminals)
    (warning,) = rb.check(path).findings
    assert expected_message in warning.message and get_locations([warning]) == [expected_location]
    assert [run_cli("check", path, *flags).exit_code for flags in ((), ("--strict",))] == [0, 1]


def test_check_warns_on_reset_inside_episode_unless_horizon_is_set(tmp_path):
    random_walks = np.cumsum(np.random.default_rng(0).uniform(0.5, 1, (4, 50, 3)), axis=1)
    path = write_d4rl_file(tmp_path / "flat.hdf5", [0] * 199 + [1], random_walks.reshape(200, 3))
    (warning,) = rb.check(path).findings
    assert "jumps" in warning.message and get_locations([warning]) == [(1, 0, 50)]
    assert run_cli("check", path, "--strict", "--horizon", 50).exit_code == 0


def test_check_warns_on_discounts_invalid_flag_time_limit_and_duplicate_ids(tmp_path):
    source = make_random_source(endings=[(RECORDED, True, False)] * 3, action_counts=[3, 5, 3])
    source.info.metadata["env_spec"] = json.dumps({"max_episode_steps": 4})
    source.batch.episode["episode_id"][2] = "episode-0"
    source.batch.episode["invalid"][0] = True
    source.batch.steps["discount"][[0, 5]] = 1.5, 0
    check_result = rb.Dataset(BatchBackedSource(source.batch, source.schema, metadata=source.info.metadata)).check()
    expected_episodes = {
        "outside the range 0 to 1": 0,
        "episode continues": 1,
        "marked invalid": 0,
        "limit of 4": 1,
        "same episode_id": 2,
    }
    assert check_result and len(check_result.warnings) == len(expected_episodes)
    for warning, (expected_message, episode_number) in zip(
        check_result.warnings, expected_episodes.items(), strict=True
    ):
        assert expected_message in warning.message and warning.episode == episode_number


def test_check_has_no_findings_for_noisy_valid_episodes(tmp_path):
    assert rb.check(write_demo(tmp_path / "demo.hdf5", 200)).findings == []


def test_check_reports_original_episode_numbers_for_slice():
    source = make_random_source(endings=[(RECORDED, True, False)] * 5, action_counts=[3] * 5)
    source.batch.episode["invalid"][3] = True
    source.batch.steps["reward"][[9, 17]] = np.nan
    check_result = rb.Dataset(BatchBackedSource(source.batch, source.schema))[:1:-1].check()
    assert [(finding.numbers, finding.steps) for finding in check_result.findings] == [((4, 2), (1, 1)), ((3,), ())]
