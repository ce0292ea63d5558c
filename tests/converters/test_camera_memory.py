"""Sinks that store pixels keep only a few decoded frames in memory."""

import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from rlds_builders.episodes import images
from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Field, Schema
from tests.support.cli_runner import run_python
from tests.support.datasets import ALL_ENDINGS, FLAT_FIELDS, make_random_source, make_source_from_rollouts
from tests.support.formats import write_dataset
from tests.support.reference_readers import REFERENCE_READERS

CAMERA = Field("uint8", (240, 320, 3), image=True, codec="png")
FRAME_BYTES = 240 * 320 * 3


def make_camera_source(step_count, episode_count=2):
    """Return terminated episodes without a final observation, so that sinks add a frame. Frame t has the value t."""
    encoded_images = images.encode_stream(
        (np.full(CAMERA.shape, step_index % 256, np.uint8) for step_index in range(step_count)), CAMERA, 1
    )
    columns = {"observation": encoded_images, "action": np.ones((step_count, 2)), "reward": np.ones(step_count)}
    rollouts = [Rollout(str(index), step_count, ABSENT, columns, terminated=True) for index in range(episode_count)]
    return make_source_from_rollouts(rollouts, Schema({"observation": CAMERA}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "step_count", "max_frame_count"),
    [("envlogger", 500, 150), ("minari", 100, 130), ("minari-arrow", 100, 130)],
)
def test_convert_limits_decoded_frames_in_memory(tmp_path, format, step_count, max_frame_count):
    write_dataset(make_camera_source(2), tmp_path / "imports", format)
    source = rb.convert(make_camera_source(step_count), tmp_path / "encoded").path
    tracemalloc.start()
    try:
        write_dataset(source, tmp_path, format, workers=1)
        assert tracemalloc.get_traced_memory()[1] < max_frame_count * FRAME_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_minari_parquet_sink_writes_one_row_group_without_buffering_episode(tmp_path):
    source = rb.convert(make_camera_source(100, episode_count=1), tmp_path / "encoded").path
    code = """
import sys, pyarrow, rlds_builders as rb
rb.convert(*sys.argv[1:], "minari-parquet", workers=1)
print(pyarrow.default_memory_pool().max_memory())
"""
    assert int(run_python(code, source, tmp_path / "data-v0")) < 100 * FRAME_BYTES
    (parquet_path,) = tmp_path.rglob("*.parquet")
    assert pq.read_metadata(parquet_path).num_row_groups == 1
    ((observations, *_),) = REFERENCE_READERS["minari-parquet"](tmp_path / "data-v0")
    assert observations[:, -1, -1, -1].tolist() == [*range(100), 0]


@pytest.mark.parametrize("format", ["envlogger", "minari", "minari-parquet"])
@pytest.mark.parametrize("codec", [None, "png"])
def test_convert_round_trips_sliced_and_masked_frames(tmp_path, monkeypatch, format, codec):
    camera = Field("uint8", (32, 32, 3), image=True, codec=codec)
    monkeypatch.setattr("rlds_builders.converters.envlogger.encoder.BATCH_BYTES", 6 * 32 * 32 * 3)
    fields = FLAT_FIELDS | {"observation": camera, "infos/view": camera, "present/infos/view": Field("bool")}
    endings = [*ALL_ENDINGS, (RECORDED, False, True)]
    source = make_random_source(fields, endings, action_counts=[3, 4, 5, 6, 2, 1, 7, 3, 0])
    assert rb.verify(source, write_dataset(source, tmp_path, format))


def test_envlogger_sink_writes_all_frames_and_black_final_frame(tmp_path):
    ((observations, *_),) = REFERENCE_READERS["envlogger"](
        write_dataset(make_camera_source(40, episode_count=1), tmp_path, "envlogger")
    )
    assert np.stack(observations)[:, -1, -1, -1].tolist() == [*range(40), 0]
