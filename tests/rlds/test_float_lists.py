"""Storage of float64 and float16 fields as float32 lists when that is lossless."""

import json

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.rlds.sink import RldsSink
from rlds_builders.testing import assert_same_bits
from tests.support.cli_runner import evaluate_printed_line
from tests.support.datasets import make_source_from_rollouts
from tests.support.stock_tfds import read_with_tfds


def make_source_with_rewards(*rewards, name="episode"):
    """Return a source with one episode for each of `rewards`. Its observations are exact in float32."""
    steps = [{"observation": np.arange(3.0), "reward": np.full(2, reward)} for reward in rewards]
    return make_source_from_rollouts(
        [
            Rollout(f"{name}{index}", 3, RECORDED, episode_steps, {}, True, False)
            for index, episode_steps in enumerate(steps)
        ]
    )


def read_float_list_fields(path):
    features = json.loads((path / "features.json").read_text())["featuresDict"]["features"]
    steps = features["steps"]["sequence"]["feature"]["featuresDict"]["features"]
    tensors = {name: feature["tensor"] for name, feature in steps.items()}
    return {
        name
        for name, tensor in tensors.items()
        if tensor["encoding"] == "none" and tensor["dtype"] in ("float16", "float64")
    }


def read_rewards_with_tfds(path):
    return [episode["steps"]["reward"][0] for episode in read_with_tfds(path)]


def test_convert_writes_float_lists_that_are_bit_exact_in_stock_tfds(tmp_path):
    all_float16_values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    rows_by_name = {
        "special": np.array([0.5, -0.0, np.inf, -np.inf, np.nan, 2.0**127, 2.0**-126]),
        "halves": np.append(all_float16_values[~np.isnan(all_float16_values)], np.float16("nan")),
        "inexact": np.array([0.1]),
        "huge": np.array([2.0**128]),
        "subnormal": np.array([2.0**-130]),
        "odd_nan": np.array([0x7FF8000000000001], np.uint64).view(np.float64),
        "odd_half_nan": np.array([0x7E01], np.uint16).view(np.float16),
    }
    steps = {name: np.stack([row, row]) for name, row in rows_by_name.items()}
    path = rb.convert(
        make_source_from_rollouts([Rollout("a", 2, RECORDED, steps, {}, True, False)]), tmp_path / "data"
    ).path
    assert read_float_list_fields(path) == {"special", "halves"}
    for actual_steps in (read_with_tfds(path)[0]["steps"], rb.open(path)[0].steps):
        for name, column in steps.items():
            assert_same_bits(actual_steps[name], column, name)


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_convert_applies_late_inexact_value_to_all_shards(tmp_path, monkeypatch, file_format):
    # The inexact value must not be in its task's first batch.
    monkeypatch.setattr("rlds_builders.episodes.batch.BATCH_BYTES", 1)
    source = make_source_with_rewards(*[1.0] * 39, 0.1)
    path = rb.convert(source, tmp_path / "data", file_format=file_format).path
    assert read_float_list_fields(path) == {"observation"}
    assert rb.verify(source, path)


def test_convert_resume_detects_layout_of_finished_shards(tmp_path, monkeypatch):
    source_path = rb.convert(make_source_with_rewards(1.0, 0.1, 2.0), tmp_path / "data.hdf5", "rlds-hdf5").path
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RldsSink, "commit", lambda *_: 1 / 0)
        rb.convert(source_path, tmp_path / "data")
    conversion = rb.convert(source_path, tmp_path / "data")
    assert conversion.reused_parts == 3
    assert read_rewards_with_tfds(conversion) == [1, 0.1, 2]


def test_append_widens_only_inexact_fields(tmp_path):
    path = rb.convert(make_source_with_rewards(1.0), tmp_path / "data").path
    rb.append(make_source_with_rewards(2.0, name="second"), path)
    assert read_float_list_fields(path) == {"observation", "reward"}
    rb.append(make_source_with_rewards(0.1, name="third"), path)
    assert read_float_list_fields(path) == {"observation"}
    assert read_rewards_with_tfds(path) == [1, 2, 0.1]


def test_episode_writer_widens_only_inexact_fields(tmp_path):
    fields_per_episode = []
    with rb.EpisodeWriter(tmp_path / "data") as writer:
        for reward in (np.float32(1), 2.0**200, 3.0):
            writer.add_episode({"observation": np.arange(3.0), "reward": np.full(2, reward)}, terminated=True)
            fields_per_episode.append(read_float_list_fields(writer.path))
    assert fields_per_episode == [{"observation"}] * 3
    assert read_rewards_with_tfds(writer.path) == [1, 2.0**200, 3]
    with rb.EpisodeWriter(tmp_path / "other") as writer:
        for reward, expected_fields in ((1.0, {"observation", "reward"}), (0.1, {"observation"})):
            writer.add_episode({"observation": np.arange(3.0), "reward": np.full(2, reward)}, terminated=True)
            assert read_float_list_fields(writer.path) == expected_fields
    assert read_rewards_with_tfds(writer.path) == [1, 0.1]


def test_rlds_sink_usage_includes_decoders_line_only_for_packed_fields(tmp_path):
    assert "decoders" not in str(rb.convert(make_source_with_rewards(1.0), tmp_path / "plain"))
    stock_line, decoders_line = rb.convert(make_source_with_rewards(0.1), tmp_path / "packed").usage
    assert "rlds_builders" not in stock_line.split(";")[0] and "decoders=rb.decoders()" in decoders_line
    for line in (stock_line, decoders_line):
        (episode,) = evaluate_printed_line(line)["train"]
        assert next(iter(episode["steps"]))["reward"] == 0.1
