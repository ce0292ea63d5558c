"""The size and duration estimates that a build prints after its first parts."""

import shutil
from types import SimpleNamespace

import pytest

import rlds_builders as rb
from rlds_builders.building import build_estimates
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.schema import Field
from rlds_builders.errors import StorageError
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.lerobot import CAMERA, write_camera_demos, write_lerobot
from tests.support.lerobot_files import read_json

NOISE_FIELDS = {"observation": Field("uint8", (128, 128, 3), image=True), "action": FLAT_FIELDS["action"]}


def make_source_with_1mb_episodes(episode_count):
    return make_random_source(
        NOISE_FIELDS, [(ABSENT, False, False)] * episode_count, action_counts=[20] * episode_count
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", ["rlds", "d4rl"])
def test_convert_prints_size_estimate_for_long_build(format, tmp_path, monkeypatch, capsys):
    source = make_source_with_1mb_episodes(16)
    rb.convert(source, tmp_path / "quick", format, workers=1, allow_loss=True)
    assert not capsys.readouterr().err
    monkeypatch.setattr(build_estimates, "MIN_REPORTED_SECONDS", 0)
    rb.convert(source, tmp_path / "long", format, workers=1, allow_loss=True)
    assert 15 <= int(capsys.readouterr().err.split("Estimated size: ")[1].split(" MB")[0]) <= 18


def test_convert_stops_early_on_insufficient_disk_space(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=3e6))
    with pytest.raises(StorageError, match=r"about 16 MB, but its disk has 4 MB.*images='jpeg'"):
        rb.convert(make_source_with_1mb_episodes(16), tmp_path / "out", workers=1)
    assert not list(tmp_path.rglob("*.tfrecord*"))
    assert rb.convert(make_source_with_1mb_episodes(3), tmp_path / "small", workers=1).episodes == 3


@pytest.mark.slow
def test_convert_prints_size_advice_when_video_output_grows(tmp_path, monkeypatch, capsys):
    video_conversion = rb.convert(
        write_camera_demos(tmp_path / "demos", [60] * 3), tmp_path / "video", "lerobot", fps=30, images="video"
    )
    monkeypatch.setattr(build_estimates, "MIN_REPORTED_BYTES", 0)
    assert "To reduce the size" not in str(rb.convert(video_conversion, tmp_path / "copy", "lerobot"))
    conversion = rb.convert(video_conversion, tmp_path / "pixels", "hdf5")
    assert capsys.readouterr().err.startswith("To reduce the size: to='lerobot'")
    assert "To reduce the size" in str(conversion)


def test_list_growth_notes_lists_options_for_lerobot_export(tmp_path, monkeypatch):
    monkeypatch.setattr(build_estimates, "MIN_REPORTED_BYTES", 0)
    monkeypatch.setattr(build_estimates, "MIN_REPORTED_GROWTH_FACTOR", 1e-3)
    source_path = write_lerobot(tmp_path / "source", "v2.1")
    chunk_dataset = rb.open(source_path, split_episodes=5)[1:2]
    copy_conversion = rb.convert(chunk_dataset, tmp_path / "copied", "lerobot", workers=1)
    assert "To reduce the size: codec='av1'. With the current options" in str(copy_conversion)
    av1_conversion = rb.convert(chunk_dataset, tmp_path / "encoded", "lerobot", codec="av1", workers=1)
    assert "To reduce the size" not in str(av1_conversion)
    assert read_json(av1_conversion.path / "meta/info.json")["features"][CAMERA]["info"]["video.codec"] == "av1"
    resample_conversion = rb.convert(rb.open(source_path)[1:2], tmp_path / "resampled", "lerobot", every=2, workers=1)
    assert "To reduce the size: images='video'; images='jpeg'; resize=256." in str(resample_conversion)
