"""The tag by which LeRobot finds a dataset on the Hub."""

import os
import subprocess

import pytest

import rlds_builders as rb
from tests.support.datasets import make_counter_source, make_random_source
from tests.support.hub import REPOSITORY, fail_requests

LEROBOT_PYTHON = os.environ.get("RLDS_BUILDERS_LEROBOT")
LOAD_SCRIPT = f"""
from lerobot.datasets.lerobot_dataset import LeRobotDataset
dataset = LeRobotDataset({REPOSITORY!r})
print(dataset.num_episodes, dataset[0]["action"].tolist())
"""


@pytest.fixture(params=["push", "convert"])
def publisher(request, tmp_path_factory):
    def publish_dataset(source, url, version="3.0"):
        target = url if request.param == "convert" else tmp_path_factory.mktemp("export") / "data"
        rb.convert(source, target, "lerobot", fps=10, version=version, overwrite=True, workers=1)
        if request.param == "push":
            rb.push(target, url, overwrite=True)

    return publish_dataset


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_publish_to_hub_moves_tag_to_each_commit(hub, publisher, version):
    for source in (make_random_source(), make_counter_source()):
        publisher(source, hub.url, version)
        assert hub.tags == {f"v{version}": hub.get_head()}
    assert len(hub.commits) == 2
    assert rb.verify(make_counter_source(), f"{hub.url}@v{version}")


def test_publish_to_hub_deletes_tag_of_replaced_newer_version(hub, publisher):
    publisher(make_random_source(), hub.url, "3.0")
    publisher(make_counter_source(), hub.url, "2.1")
    assert hub.tags == {"v2.1": hub.get_head()}


def test_publish_to_hub_sets_no_tag_for_other_branches_and_formats(hub, publisher):
    hub.branches["draft"] = {}
    publisher(make_counter_source(), f"{hub.url}@draft")
    rb.convert(make_counter_source(), f"{hub.url}/count", workers=1)
    assert not hub.tags


def test_publish_to_hub_rejects_tag_with_name_of_branch(hub, publisher):
    hub.branches["v3.0"] = {}
    with pytest.raises(rb.UsageError, match=r"has a branch 'v3\.0'"):
        publisher(make_counter_source(), hub.url)
    assert not hub.commits


def test_push_sets_tag_after_interruption(hub, tmp_path):
    export = rb.convert(make_counter_source(), tmp_path / "data", "lerobot", fps=10)
    fail_requests(hub, "/tag/", failure_count=1)
    with pytest.raises(rb.Error, match="503"):
        rb.push(export, hub.url)
    assert rb.push(export, hub.url).copied == 0
    assert hub.tags == {"v3.0": hub.get_head()}


@pytest.mark.skipif(not LEROBOT_PYTHON, reason="RLDS_BUILDERS_LEROBOT names no Python that has LeRobot")
def test_lerobot_loads_second_push_by_repository_id(hub, tmp_path):
    for action in (1.0, 2.0):
        episodes = [{"observation": [[0.0, 0.0]] * 3, "action": [[action, action]] * 3}] * int(action)
        export = rb.convert(rb.from_episodes(episodes), tmp_path / "data", "lerobot", fps=10, overwrite=True)
        rb.push(export, hub.url, overwrite=True)
        hub.tags.setdefault("v3.0", hub.get_head())  # Without a tag, LeRobot 0.7 would fall back to `main`.
    environment_variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert environment_variables["HF_ENDPOINT"].startswith("http://127.0.0.1:")
    completed_process = subprocess.run(
        [LEROBOT_PYTHON, "-c", LOAD_SCRIPT], env=environment_variables, capture_output=True, text=True
    )
    assert completed_process.stdout.splitlines()[-1:] == ["2 [2.0, 2.0]"], completed_process.stderr[-3000:]
