"""Integers that a YAML or JSON writer serialized with a decimal point."""

import json

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.configuration.config_model import get_config_model
from rlds_builders.configuration.yaml_files import load_yaml


def test_load_yaml_reads_integral_floats_as_integers(tmp_path):
    (path := tmp_path / "config.yaml").write_text("{exclude: [1.0], invert_gripper: -1.0, images: {resize: 8.0}}")
    config = load_yaml(path, get_config_model())
    assert repr((config.exclude, config.invert_gripper, config.images.resize)) == "([1], [-1], (8, 8))"


@pytest.mark.parametrize("text", ["exclude: [1.5]", "images: {resize: 8.5}"])
def test_load_yaml_rejects_fractions(text, tmp_path):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(rb.UsageError, match=r"found \d\.5"):
        load_yaml(path, get_config_model())


def test_minari_reports_missing_episode_when_total_is_float(tmp_path):
    dataset = rb.from_episodes([{"observation": np.ones((3, 2)), "action": np.ones((2, 1)), "reward": np.ones(2)}])
    rb.convert(dataset, tmp_path / "walk-v0", to="minari")
    path = tmp_path / "walk-v0/data/metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_episodes": 2.0}))
    with pytest.raises(rb.DataError, match=r"episode.1"):
        list(rb.open(tmp_path / "walk-v0"))
