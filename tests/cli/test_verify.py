import numpy as np
import pytest

import rlds_builders as rb
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_counter_source
from tests.support.flat_files import make_flat_arrays, save_arrays


def make_arrays():
    terminals = [0, 0, 1, 0, 0, 0, 1]
    return make_flat_arrays(
        terminals, next_observations=True, infos__qpos=np.full(7, np.nan), metadata__weight=np.ones(20)
    )


@pytest.fixture
def rlds_path(tmp_path):
    return rb.convert(save_arrays(tmp_path / "a.hdf5", make_arrays()), tmp_path / "data", shuffle=3).path


def test_verify_accepts_identical_data(tmp_path, rlds_path):
    cli_result = run_cli("verify", tmp_path / "a.hdf5", rlds_path)
    assert (cli_result.exit_code, cli_result.stdout) == (0, "The same: 2 episodes, 9 steps and the metadata.\n")


@pytest.mark.parametrize(
    ("key", "row", "expected_location"),
    [
        ("observations", 5, "episode 1, step 2, field observation[0]"),
        ("next_observations", 4, "episode 1, step 1, field next_observation[0]"),
        ("next_observations", 2, "episode 0, step 3, field observation[0]"),
        ("actions", 0, "episode 0, step 0, field action[0]"),
        ("rewards", 6, "episode 1, step 3, field reward"),
        ("infos/qpos", 3, "episode 1, step 0, field infos/qpos: A has nan (0x7ff8000000000001)"),
        ("terminals", 4, "episode 1, step 2, field is_last"),
        ("metadata/weight", 19, "metadata weight"),
    ],
)
def test_verify_locates_single_bit_difference(tmp_path, rlds_path, key, row, expected_location):
    modified_arrays = make_arrays()
    modified_arrays[key][row : row + 1].view(np.uint8).flat[0] ^= 1
    cli_result = run_cli("verify", save_arrays(tmp_path / "b.hdf5", modified_arrays), rlds_path)
    assert cli_result.exit_code == 1
    assert expected_location in cli_result.stdout


def test_verify_reports_dtype_difference(tmp_path, rlds_path):
    modified_arrays = make_arrays() | {"rewards": make_arrays()["rewards"].astype(np.float64)}
    verification = rb.verify(save_arrays(tmp_path / "b.hdf5", modified_arrays), rlds_path)
    assert verification.differences == ["field steps/reward: A has float64, B has float32"]


def test_verify_reports_original_episode_numbers_for_slices():
    modified_source = make_counter_source()
    modified_source.batch.steps["reward"][6] = 0
    original_dataset, modified_dataset = rb.Dataset(make_counter_source()), rb.Dataset(modified_source)
    assert (
        rb.verify(original_dataset[1:], modified_dataset[1:])
        .differences[0]
        .startswith("episode 2, step 0, field reward")
    )
    assert (
        rb.verify(original_dataset[1:2], original_dataset[2:])
        .differences[0]
        .startswith("B's episode 2 and A's episode 1, step 1")
    )
