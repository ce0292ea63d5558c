import json

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT, FILLER
from rlds_builders.episodes.schema import Field
from tests.support.datasets import FLAT_FIELDS, make_random_source


def test_normalize_standardizes_observations_and_exposes_statistics():
    dataset = rb.Dataset(make_random_source(FLAT_FIELDS | {"next_observation": FLAT_FIELDS["observation"]}))
    loader = dataset.transitions(seed=0, normalize=True)
    ((batch,), (raw_batch,)) = loader, dataset.transitions(seed=0)
    stats = dataset.stats()["observation"]
    assert loader.stats.to_json() == {"observation": stats.to_json()}
    for name in ("observation", "next_observation"):
        assert batch[name].dtype == np.float32
        np.testing.assert_allclose(batch[name], (raw_batch[name] - stats.mean) / stats.std, atol=1e-6)
        np.testing.assert_array_equal(loader.normalization["observation"].apply(raw_batch[name]), batch[name])
        np.testing.assert_allclose(loader.normalization["observation"].invert(batch[name]), raw_batch[name], atol=1e-6)
    np.testing.assert_array_equal(batch["action"], raw_batch["action"])


def test_normalize_range_and_percentile_map_to_unit_interval():
    dataset = rb.Dataset(make_random_source(action_counts=[100] * 8))
    (range_batch,) = dataset.steps(800, normalize={"action": "range"})
    np.testing.assert_allclose(
        [range_batch["action"].min(axis=0), range_batch["action"].max(axis=0)], [[-1, -1], [1, 1]]
    )
    (percentile_batch,) = dataset.steps(800, normalize={"action": "percentile"})
    assert (np.abs(percentile_batch["action"]) == 1).sum(axis=0).tolist() == [16, 16]


@pytest.mark.parametrize("skip", [[-1], 1, [False, True]])
@pytest.mark.parametrize("method", ["standard", "range", "percentile"])
def test_normalize_skip_leaves_dimension_unchanged(method, skip):
    source = make_random_source()
    source.batch.steps["action"][:, 1] *= 50
    dataset = rb.Dataset(source)
    loader = dataset.steps(normalize={"action": {"method": method, "skip": skip}})
    raw_actions, scaled_actions = (
        dataset.steps(normalize=normalize).to_arrays()["action"] for normalize in (False, {"action": method})
    )
    actual = loader.to_arrays()["action"]
    np.testing.assert_array_equal(actual, np.stack([scaled_actions[:, 0], raw_actions[:, 1]], axis=1))
    np.testing.assert_array_equal(loader.normalization["action"].invert(actual)[:, 1], raw_actions[:, 1])


def test_normalize_preserves_zero_fill_constants_and_integer_categories():
    fields = {"observation/x": Field("float32", (2,)), "observation/room": Field("int32"), "action": Field("int8")}
    source = make_random_source(fields, [(FILLER, True, False), (ABSENT, False, True)], [4, 4])
    source.batch.steps["observation/x"][:, 0] = 0.1
    source.batch.steps["observation/x"][:, 1] += 50
    (batch,) = rb.Dataset(source).windows(3, normalize=["observation", "action"], include_padding=True)
    normalized_x, is_filler = batch["observation"]["x"], batch["is_terminal"]
    assert np.abs(normalized_x[..., 0]).max() < 1e-7
    assert not normalized_x[~batch["mask"] | is_filler].any()
    assert (batch["observation"]["room"].dtype, batch["action"].dtype) == (np.int32, np.float32)


def test_normalize_accepts_stats_saved_as_json():
    dataset = rb.Dataset(make_random_source())
    training_loader = dataset[:6].steps(normalize=True)
    saved_stats = json.loads(json.dumps(training_loader.stats.to_json()))
    ((batch,), (raw_batch,)) = dataset[6:].steps(seed=0, normalize=True, stats=saved_stats), dataset[6:].steps(seed=0)
    np.testing.assert_array_equal(
        batch["observation"], training_loader.normalization["observation"].apply(raw_batch["observation"])
    )
    with pytest.raises(rb.UsageError, match=r"no entry of shape .* for action"):
        dataset.steps(normalize="action", stats=saved_stats)


def test_normalize_rejects_unknown_field_unknown_method_and_nan():
    source = make_random_source()
    with pytest.raises(rb.UsageError, match="matches no float field at 'actions'"):
        rb.Dataset(source).steps(normalize="actions")
    with pytest.raises(rb.UsageError, match="standard, range, percentile"):
        rb.Dataset(source).steps(normalize={"action": "minmax"})
    source.batch.steps["observation"][0, 0] = np.nan
    with pytest.raises(rb.DataError, match="field observation: expected finite values"):
        rb.Dataset(source).steps(normalize=True)
