"""An operation is defined by one class, and a conversion without operations imports none of them."""

import inspect

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders import operations
from rlds_builders.configuration.config_model import ConfigFile, get_config_model
from rlds_builders.configuration.options import add_change_parameters, list_change_options
from rlds_builders.demo import write_demo
from rlds_builders.formats import registry
from rlds_builders.operations.registry import list_operation_classes, list_operation_fields
from tests.support.cli_runner import run_cli, run_python

CLIP_REWARDS_MODULE = """
from typing import Annotated

import numpy as np
import pydantic

from rlds_builders.operations.base import Operation
from rlds_builders.operations.options import Option
from rlds_builders.operations.value_transform import ValueChangeRule, apply_rules


class ClipRewards(Operation):
    order = 65

    max_reward: Annotated[
        float | None, pydantic.Field(gt=0), Option("Lower each reward to at most this.", "LIMIT", float)
    ] = None

    def apply(self, source, context):
        field = source.schema.steps["reward"]
        rule = ValueChangeRule(source, "reward", field, lambda rows, batch: np.minimum(rows, self.max_reward))
        return apply_rules(source, {"reward": rule}, f"reward: at most {self.max_reward:g}.")
"""

CONVERT_WITHOUT_CHANGES = """
import sys
import rlds_builders as rb
from rlds_builders.cli.main import main

rb.convert("demo.hdf5", "python.hdf5", "d4rl", horizon=5, compress=True, fps=10.0, trim_idle=None)
assert "pydantic" not in sys.modules
sys.argv = ["rlds-builders", "convert", "demo.hdf5", "command.hdf5", "--to", "d4rl", "--horizon=5", "--skip-bad"]
try:
    main()
except SystemExit as error:
    # Recent releases of Typer import pydantic themselves.
    print(error.code, "rlds_builders.operations.base" in sys.modules)
"""


@pytest.fixture
def clip_rewards_module(tmp_path, monkeypatch):
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "clip_rewards.py").write_text(CLIP_REWARDS_MODULE)
    monkeypatch.setattr(operations, "__path__", [*operations.__path__, str(tmp_path / "modules")])
    cached_functions = (list_operation_classes, get_config_model)
    for function in cached_functions:
        function.cache_clear()
    yield
    for function in cached_functions:
        function.cache_clear()


def read_rewards(dataset):
    return dataset[0].steps["reward"].tolist()


def test_operation_subclass_adds_config_key_keyword_and_flag(clip_rewards_module, tmp_path):
    episode = {"observation": np.zeros(3), "action": np.ones(3), "reward": np.float32([1, 2, 3])}
    source_path = rb.convert(rb.from_episodes([episode]), tmp_path / "source").path
    (tmp_path / "clip.yaml").write_text("max_reward: 4\nreward_scale: 2\n")
    assert read_rewards(rb.configured(source_path, tmp_path / "clip.yaml")) == [
        2,
        4,
        4,
    ]  # After reward_scale, by `order`.
    conversion = rb.convert(source_path, tmp_path / "keyword", max_reward=2)
    assert read_rewards(rb.open(conversion)) == [1, 2, 2]
    assert rb.open(conversion).source.info.provenance.changes == [{"config": {"max_reward": 2}}]
    assert rb.verify(source_path, conversion, max_reward=2) and not rb.verify(source_path, conversion)
    assert "reward: at most 2." in run_cli("convert", source_path, tmp_path / "flag", "--max-reward", 2).stdout
    assert run_cli("verify", source_path, tmp_path / "flag", "--max-reward", 2).exit_code == 0
    help_text = run_cli("convert", "--help").stdout.partition("Clean-ups:")[2]
    assert "--max-reward LIMIT Lower each reward to at most this." in " ".join(help_text.split())
    with pytest.raises(rb.UsageError, match="max_reward: expected greater than 0"):
        rb.configured(source_path, max_reward=-1)


def test_list_operation_fields_shares_no_key_with_a_format_or_the_config():
    names = set(ConfigFile.model_fields)
    for format in registry.iter_formats():
        names |= registry.get_option_parameters(format.load_source_class()).keys()
        names |= registry.get_option_parameters(format.load_sink_class()).keys() if format.sink else set()
    assert not names & list_operation_fields().keys()


def test_add_change_parameters_completes_signature():
    signature = inspect.signature(add_change_parameters(lambda source, **options: None))
    assert list(signature.parameters) == ["source", *list_change_options(), "options"]
    assert "every: int | None = None" in str(signature)
    assert signature.replace(return_annotation=int).bind("path", every=2).arguments == {"source": "path", "every": 2}


def test_convert_without_changes_does_not_import_operations(tmp_path):
    write_demo(tmp_path / "demo.hdf5", episodes=2)
    assert run_python(CONVERT_WITHOUT_CHANGES, cwd=tmp_path).splitlines()[-1] == "0 False"
