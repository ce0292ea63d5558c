"""Inference of the observation and the action in every container, and the errors for ambiguous keys."""

from functools import partial

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from tests.support.cli_runner import run_cli
from tests.support.interpretations import list_printed_options, open_each_interpretation

STATES = np.arange(12, dtype=np.float32).reshape(4, 3)


def make_opener(container, arrays, directory):
    path = directory / f"data.{container}"
    if container == "dict":
        return partial(rb.from_arrays, arrays)
    if container == "npz":
        np.savez(path, **arrays)
    elif container == "parquet":
        pq.write_table(pa.table({key: rows.tolist() for key, rows in arrays.items()}), path)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return partial(rb.open, path)


@pytest.mark.parametrize("container", ["dict", "npz", "h5", "parquet"])
def test_open_finds_roles_of_dotted_keys(container, tmp_path):
    arrays = {"observation.state": STATES, "observation.arm.force": -STATES, "action.joints": STATES + 1}
    arrays |= {"next.reward": np.arange(1.0, 5), "next.done": np.arange(4) == 3}
    open_dataset = make_opener(container, arrays, tmp_path)
    episode = open_dataset()[0]
    np.testing.assert_array_equal(episode.steps["observation"]["arm"]["force"], -STATES)
    np.testing.assert_array_equal(episode.steps["action"]["joints"], STATES + 1)
    assert episode.steps["reward"].tolist() == [1, 2, 3, 4] and episode["ending/terminated"]
    for name in ("observation.state", "observation/state"):
        np.testing.assert_array_equal(open_dataset(observation=name)[0].steps["observation"], STATES)


@pytest.mark.parametrize("container", ["dict", "npz", "h5", "parquet"])
def test_open_rejects_missing_observation(container, tmp_path):
    open_dataset = make_opener(container, {"state_array": STATES, "action_array": np.arange(4) % 2}, tmp_path)
    datasets_by_option = open_each_interpretation(open_dataset)
    assert list(datasets_by_option) == ["observation=state_array", "observation=[]"]
    np.testing.assert_array_equal(datasets_by_option["observation=state_array"][0].steps["observation"], STATES)
    assert "observation" not in datasets_by_option["observation=[]"][0].steps


def test_convert_prints_valid_options_for_columns_with_special_names(tmp_path):
    (path := tmp_path / "trades.csv").write_text("Close [USD],on,Action\n1.5,2.5,1\n3.5,4.5,0\n")
    observations = []
    for index, option in enumerate(list_printed_options(run_cli("convert", path, tmp_path / "out").stderr)):
        assert run_cli("convert", path, tmp_path / f"out_{index}", "-o", option).exit_code == 0
        assert rb.verify(path, tmp_path / f"out_{index}")
        observations.append(np.asarray(rb.open(tmp_path / f"out_{index}")[0].steps.get("observation", [])).tolist())
    assert observations == [[1.5, 3.5], [2.5, 4.5], [[1.5, 2.5], [3.5, 4.5]], []]


def test_from_episodes_rejects_missing_action():
    datasets_by_option = open_each_interpretation(partial(rb.from_episodes, [{"obs": STATES, "u": STATES[:, :2]}]))
    np.testing.assert_array_equal(datasets_by_option["action=u"][0].steps["action"], STATES[:, :2])
    assert "action" not in datasets_by_option["action=[]"][0].steps


def test_from_arrays_needs_no_option_if_no_key_can_have_the_role():
    columns = {"timestamp": np.arange(4.0), "success": np.zeros(4, bool), "reward": np.ones(4)}
    assert "action" not in rb.from_arrays(columns | {"obs": STATES})[0].steps
    assert "observation" not in rb.from_arrays(columns | {"action": STATES})[0].steps


def test_configured_accepts_roles_from_config_without_options(tmp_path):
    for index in range(2):
        np.savez(tmp_path / f"episode_{index}.npz", x=STATES, u=-STATES)
    steps = rb.configured(tmp_path, {"steps": {"observation/state": "x", "action": "u"}})[0].steps
    np.testing.assert_array_equal([steps["observation"]["state"], steps["action"]], [STATES, -STATES])
