"""The `float32` option, in conversion and in recording."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.errors import LossError
from rlds_builders.testing import assert_same_bits
from tests.support.datasets import FLAT_FIELDS, make_random_source, make_source_from_rollouts

TIMESTAMPS = np.arange(50) / 30
NOISE = np.random.default_rng(0).standard_normal(50)


def make_source_with_info(values, **episode_fields):
    return make_source_from_rollouts(
        [Rollout("a", 50, RECORDED, {"observation": NOISE, "infos/x": values}, episode_fields, False, True)]
    )


def test_float32_rounds_only_float64_and_is_stored_in_provenance(tmp_path):
    float64_fields = {"infos/qpos": rb.Field("float64", (2,)), "infos/contacts": rb.Field("float64", (None, 3))}
    source = make_random_source(FLAT_FIELDS | float64_fields, episode={"episode_metadata/mass": rb.Field("float64")})
    output = rb.convert(source, tmp_path / "data", float32=True)
    assert "Rounded to float32: steps/infos/qpos, steps/infos/contacts, episode_metadata/mass." in output.notes
    output_source = rb.open(output).source
    assert output_source.info.headers.tolist() == source.info.headers.tolist()
    (batch,) = output_source.read()
    assert_same_bits(batch.steps["infos/qpos"], source.batch.steps["infos/qpos"].astype(np.float32))
    assert_same_bits(batch.steps["reward"], source.batch.steps["reward"])
    assert rb.verify(source, output, float32=True)
    assert '"float32": true' in str(rb.verify(source, output))


@pytest.mark.parametrize(
    "values", [1.7e9 + TIMESTAMPS, 1.7e18 + 1e9 * TIMESTAMPS, 5e5 + TIMESTAMPS, np.full(50, 1.7e9 + 1), 1e300 * NOISE]
)
def test_float32_rejects_unrepresentable_field_by_name(tmp_path, values):
    with pytest.raises(LossError, match="field steps/infos/x: float32 has too little precision or range"):
        rb.convert(make_source_with_info(values), tmp_path / "data", float32=True, skip_bad=True)
    config = {"steps": {"infos/x": {"dtype": "float64"}}}
    steps = rb.open(rb.convert(make_source_with_info(values), tmp_path / "data", float32=True, config=config))[0].steps
    assert_same_bits(steps["infos"]["x"], values)
    assert steps["observation"].dtype == np.float32


@pytest.mark.parametrize(
    "values", [TIMESTAMPS, 1e9 * NOISE, 1 + 1e-12 * NOISE, np.full(50, np.inf), np.full(50, 50000.123)]
)
def test_float32_rounds_ordinary_values(values):
    assert_same_bits(
        rb.configured(make_source_with_info(values), float32=True)[0].steps["infos"]["x"], values.astype(np.float32)
    )


def test_float32_rejects_episode_start_time(tmp_path):
    with pytest.raises(LossError, match="started: float32 has too little precision or range"):
        rb.convert(make_source_with_info(TIMESTAMPS, started=np.float64(1.7e9 + 1)), tmp_path / "data", float32=True)


def test_float32_recording_rescues_unrepresentable_episode_exactly(tmp_path):
    with rb.EpisodeWriter(tmp_path / "data", float32=True) as writer:
        for start_time in (0, 1.7e9):
            for timestamp in TIMESTAMPS:
                writer.add_step(observation=0.1, time=start_time + timestamp)
            if start_time:
                with pytest.raises(LossError, match=r"field steps/time: .* The episode is in"):
                    writer.end_episode()
            else:
                writer.end_episode()
    dataset, (rescued_path,) = rb.open(writer.path), tmp_path.glob("rescued_*")
    assert_same_bits(dataset[0].steps["time"], TIMESTAMPS.astype(np.float32))
    assert dataset.source.info.provenance.changes == [{"config": {"float32": True}}]
    assert_same_bits(rb.open(rescued_path)[0].steps["time"], 1.7e9 + TIMESTAMPS)
