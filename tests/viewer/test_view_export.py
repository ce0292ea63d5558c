"""The Export button of `view`."""

import json
import os
import subprocess
import time

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.building.execution import SERIAL_EXECUTION, progress_callback
from rlds_builders.configuration.marks_file import EpisodeMarks
from rlds_builders.storage.paths import as_path
from rlds_builders.viewer.export_job import ExportJob
from rlds_builders.viewer.view_app import ViewApp
from tests.support.browser import serve_app
from tests.support.datasets import BatchBackedSource, make_counter_source
from tests.support.stock_tfds import read_with_tfds
from tests.support.view_server import make_camera_source, make_source, serve_view, wait_for_step

LEROBOT_PYTHON = os.environ.get("RLDS_BUILDERS_LEROBOT")
READ_WITH_LEROBOT = """
import json, sys
from lerobot.datasets.lerobot_dataset import LeRobotDataset

frames = list(LeRobotDataset("local/export", root=sys.argv[1]))
print(json.dumps({key: [frame[key].tolist() for frame in frames] for key in sys.argv[2:]}))
"""


class GatedSource(BatchBackedSource):
    """Outside the process that created it, reading the last episode's steps blocks while `gate_path` exists."""

    def __init__(self, source, gate_path):
        self.gate_path, self.server_pid = gate_path, os.getpid()
        super().__init__(source.batch, source.schema)

    def read_batch(self, indices, schema, threads):
        while os.getpid() != self.server_pid and schema.steps and len(self) - 1 in indices and self.gate_path.exists():
            time.sleep(0.01)
        return super().read_batch(indices, schema, threads)


def read_episode_ids(path):
    return [episode["episode_id"] for episode in rb.open(path)]


def export_and_wait(page, expected_text):
    page.get_by_role("button", name="Export", exact=True).click()
    page.locator(".export", has_text=expected_text).wait_for(timeout=180_000)


def test_export_after_reload_shows_progress_and_writes_the_newest_marks(new_page, tmp_path):
    (gate_path := tmp_path / "gate").touch()
    with serve_view(GatedSource(make_source(), gate_path), tmp_path, workers=1) as url:
        wait_for_step(page := new_page(url))
        page.keyboard.press("x")
        export_and_wait(page, "Writing: 3 of 4 parts")

        page.reload()
        page.get_by_text("Writing: 3 of 4 parts").wait_for()
        assert page.get_by_label("Export progress").evaluate("(bar) => bar.value") == 0.75
        wait_for_step(page)
        page.keyboard.type("nx")
        (warning := page.get_by_text("The marks have changed")).wait_for()
        with page.expect_response(lambda response: response.request.method == "POST"):
            page.get_by_role("button", name="Export", exact=True).click()
        gate_path.unlink()

        page.get_by_text("Wrote").wait_for(timeout=180_000)
        assert "Wrote 3 episodes" in page.locator(".export pre").text_content()
        assert not warning.is_visible()
        assert read_episode_ids(tmp_path / "out") == ["episode-2", "episode-3", "episode-4"]
        assert not list(tmp_path.rglob("*.partial"))
        page.reload()
        page.get_by_text("Wrote 3 episodes").wait_for()
        wait_for_step(page)
        page.keyboard.type("pk")
        warning.wait_for()


def test_export_after_restart_replaces_the_previous_export_and_opens_in_tfds(new_page, tmp_path):
    source_path = rb.convert(make_counter_source(), tmp_path / "count").path
    for keys, expected_text in (("x", "Wrote 2 episodes"), ("nxnsgrasp\ntgood\n", "Wrote 1 episode")):
        with serve_view(rb.open(source_path).source, tmp_path) as url:
            wait_for_step(page := new_page(url))
            page.keyboard.type(keys)
            export_and_wait(page, expected_text)
    (episode,) = read_with_tfds(tmp_path / "out/1.0.0")
    assert episode["steps"]["observation"][:, 0].tolist() == list(range(2000, 2006))
    assert episode["steps"]["tags"]["grasp"].tolist() == [True] + [False] * 5
    assert episode["episode_metadata"]["tags"]["good"]


def test_export_shows_error_for_another_dataset_at_output_path(new_page, tmp_path):
    rb.convert(make_counter_source(), tmp_path / "out")
    with serve_view(make_source(), tmp_path) as url:
        wait_for_step(page := new_page(url))
        export_and_wait(page, "--overwrite")
    assert read_episode_ids(tmp_path / "out") == ["counter-0", "counter-1", "counter-2"]


@pytest.fixture
def run_export(tmp_path):
    """Run an export in this process, as a newly started server does."""

    def run_export_job(source, rejected_episode, output_name="out", **options):
        job = ExportJob(source, tmp_path / "marks", tmp_path / output_name, options)
        return job.run_conversion({rejected_episode: EpisodeMarks(verdict="reject")}, tmp_path)

    yield run_export_job
    progress_callback.set(None)


@pytest.mark.parametrize(("to", "output_name"), [("rlds", "out"), ("hdf5", "out"), ("d4rl", "out.hdf5")])
def test_export_job_replaces_its_unchanged_output(run_export, tmp_path, to, output_name):
    run_export(make_counter_source(), 0, output_name, to=to)
    assert [len(episode) for episode in rb.open(tmp_path / output_name)] == [2, 6]
    run_export(make_counter_source(), 1, output_name, to=to)
    assert [len(episode) for episode in rb.open(tmp_path / output_name)] == [4, 6]


@pytest.mark.parametrize("modification", ["append", "overwrite", "other source"])
def test_export_job_rejects_modified_or_unrelated_output(run_export, tmp_path, modification):
    source, output_path = make_counter_source(), tmp_path / "out"
    run_export(source, 0)
    if modification == "append":
        rb.append(rb.Dataset(make_counter_source())[:1], output_path)
    elif modification == "overwrite":
        rb.convert(make_counter_source(), output_path, overwrite=True)
    else:
        source = rb.open(rb.convert(make_counter_source(), tmp_path / "other")).source
    expected_ids = read_episode_ids(output_path)
    with pytest.raises(rb.UsageError, match="overwrite=True"):
        run_export(source, 1)
    assert read_episode_ids(output_path) == expected_ids
    run_export(source, 1, overwrite=True)
    assert read_episode_ids(output_path) == ["counter-0", "counter-2"]


@pytest.mark.parametrize("output_storage", ["default", "s3"])
def test_view_marks_and_exports_a_dataset_on_s3(new_page, s3, tmp_path, monkeypatch, output_storage):
    monkeypatch.chdir(tmp_path)
    rb.convert(make_camera_source(1, curve_count=0), f"{s3}/demos")
    default_paths = tmp_path / "demos.marks", tmp_path / "demos_cleaned"
    marks_path, output_path = default_paths if output_storage == "default" else (f"{s3}/demos.marks", f"{s3}/cleaned")
    arguments = () if output_storage == "default" else (marks_path, output_path)
    for keys, expected_id in (("x", "episode-1"), ("knx", "episode-0")):
        with (
            ViewApp(rb.open(f"{s3}/demos").source, SERIAL_EXECUTION, *arguments, is_check_enabled=False) as app,
            serve_app("view", app.routes) as url,
        ):
            wait_for_step(page := new_page(url))
            assert page.locator(".cameras img").evaluate("(image) => image.naturalWidth") == 64
            page.keyboard.type(keys)
            export_and_wait(page, "Wrote 1 episode")
        assert read_episode_ids(output_path) == [expected_id]
    stored_marks = json.loads(as_path(marks_path).read_text())["episodes"]
    assert {episode_number: marks["verdict"] for episode_number, marks in stored_marks.items()} == {
        "0": "keep",
        "1": "reject",
    }


@pytest.mark.skipif(not LEROBOT_PYTHON, reason="RLDS_BUILDERS_LEROBOT names no Python that has LeRobot")
def test_export_opens_in_lerobot(new_page, tmp_path):
    source = make_camera_source(1, curve_count=1)
    source = source.with_info(schema=source.schema.with_fps(10))
    with serve_view(source, tmp_path, to="lerobot") as url:
        wait_for_step(page := new_page(url))
        page.keyboard.type("xn")
        page.keyboard.press("ArrowRight")
        wait_for_step(page, 1)
        page.keyboard.type("sgrasp\ntgood\n")
        export_and_wait(page, "Wrote 1 episode")

    environment_variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment_variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    keys = ["action", "tags.grasp", "observation.images.camera_0"]
    command = [LEROBOT_PYTHON, "-c", READ_WITH_LEROBOT, tmp_path / "out", *keys]
    process = subprocess.run(command, env=environment_variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    actions, tags, frames = (np.array(values) for values in json.loads(process.stdout.splitlines()[-1]).values())
    expected_steps = rb.Dataset(source)[1].steps
    np.testing.assert_array_equal(actions, expected_steps["action"][:5])
    assert np.flatnonzero(tags).tolist() == [1]
    np.testing.assert_allclose(np.moveaxis(frames, 1, -1) * 255, expected_steps["observation"]["camera_0"][:5], atol=4)
