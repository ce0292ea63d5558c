"""The modules that the file of a config's `function` can import."""

import sys

import pytest

import rlds_builders as rb
from tests.support.flat_files import make_flat_arrays, save_arrays

TOP_LEVEL_IMPORT = """
import reward_constants
def set_reward(episode):
    episode.steps["reward"][:] = reward_constants.REWARD
    return episode
"""
DEFERRED_IMPORT = """
def set_reward(episode):
    import reward_constants
    episode.steps["reward"][:] = reward_constants.REWARD
    return episode
"""


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("reward_constants", "reward_package", "reward_package.changes"):
        sys.modules.pop(name, None)


def convert_with_function(directory, file_name, function_name, code, reward):
    """Return the first reward after a conversion whose function imports `reward` from a module in `directory`."""
    (directory / file_name).parent.mkdir(parents=True, exist_ok=True)
    (directory / file_name).write_text(code)
    (directory / "reward_constants.py").write_text(f"REWARD = {reward}")
    (directory / "config.yaml").write_text(f"function: {function_name}")
    rb.convert(
        save_arrays(directory / "a.hdf5", make_flat_arrays([0, 1])), directory / "out", config=directory / "config.yaml"
    )
    return rb.open(directory / "out")[0].steps["reward"][0]


@pytest.mark.parametrize("code", [TOP_LEVEL_IMPORT, DEFERRED_IMPORT], ids=["top_level", "deferred"])
def test_config_function_imports_module_from_its_directory(tmp_path, code):
    for reward in (3, 7):
        assert (
            convert_with_function(tmp_path / str(reward), "changes.py", "changes.py:set_reward", code, reward) == reward
        )


def test_config_function_loads_from_package_beside_config(tmp_path):
    function_name = "reward_package.changes:set_reward"
    assert convert_with_function(tmp_path, "reward_package/changes.py", function_name, TOP_LEVEL_IMPORT, 5) == 5


def test_config_function_directory_does_not_shadow_installed_packages(tmp_path):
    previous_path = list(sys.path)
    convert_with_function(tmp_path, "changes.py", "changes.py:set_reward", TOP_LEVEL_IMPORT, 5)
    assert sys.path[0] == previous_path[0]
    assert sys.path.count(str(tmp_path)) == 1
