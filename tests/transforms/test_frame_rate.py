"""`fps` on a source that has a declared or measurable frame rate."""

import json

import numpy as np
import pytest

import rlds_builders as rb
from tests.support.cli_runner import run_cli


def create_dataset(**fields):
    values = np.linspace([0, 0], [1, 1], 12, dtype=np.float32)
    return rb.from_episodes([{"observation": values, "action": values, **fields}])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return rb.convert(create_dataset(), tmp_path_factory.mktemp("rate") / "source", "lerobot", fps=30).path


def test_fps_option_rejects_conflicting_rate_with_both_remedies(path, tmp_path):
    with pytest.raises(rb.UsageError, match=r"(?s)fps is 10, but the dataset has 30.*every=3.*correct_fps=True"):
        rb.open(path, fps=10)
    output = run_cli("convert", path, tmp_path / "output", "--fps", "10").output
    assert "--every 3" in output
    assert "--correct-fps" in output
    assert not (tmp_path / "output").exists()
    assert rb.open(rb.convert(path, tmp_path / "resampled", every=3)).schema.fps == 10


def test_correct_fps_replaces_declared_rate(path, tmp_path):
    output = rb.convert(rb.open(path, restore=False), tmp_path / "output", "lerobot", fps=20, correct_fps=True).path
    assert json.loads((output / "meta/info.json").read_text())["fps"] == 20
    assert np.allclose(np.diff(rb.open(output, restore=False)[0].steps["timestamp"].ravel()), 1 / 20, atol=1e-6)
    rb.convert(path, robomimic_path := tmp_path / "plain", "robomimic", fps=20, correct_fps=True)
    assert rb.open(robomimic_path).schema.fps == 20


@pytest.mark.parametrize("timestamps", [np.arange(12) / 30, np.arange(12) * 33_333_333 + 1_700_000_000 * 10**9])
def test_fps_is_checked_against_timestamps(timestamps, tmp_path):
    stored_path = rb.convert(create_dataset(timestamp=timestamps), tmp_path / "stored").path
    assert rb.open(stored_path, fps=30).schema.fps == 30
    with pytest.raises(rb.UsageError, match=r"fps is 20, but .* 30 steps per second"):
        rb.open(stored_path, fps=20)
