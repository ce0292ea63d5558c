import io
import json

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rlds_builders as rb
from rlds_builders.episodes.frame_readers import ArrayFrameReader
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.viewer.frame_cache import FrameCache
from tests.support.browser import INJECTED_MARKUP, serve_app_in_subprocess
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_counter_source, make_random_source
from tests.support.view_server import serve_view

GRAY_IMAGE_FIELD = Field("uint8", (32, 32, 3), image=True)


def read_directory_contents(directory):
    return {file: file.read_bytes() for file in directory.rglob("*")}


def write_demos(directory, lengths):
    rng = np.random.default_rng(0)
    directory.mkdir()
    for index, length in enumerate(lengths):
        with h5py.File(directory / f"episode_{index}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = rng.random((2, length, 14), "f4")
    return directory


def test_view_persists_marks_across_restart_and_exports_them(new_page, tmp_path):
    lengths = np.random.default_rng(0).integers(20, 40, 100)
    lengths[61] = 12
    demos_path = write_demos(tmp_path / "demos", lengths)
    with h5py.File(demos_path / "episode_7.hdf5", "r+") as file:
        file["action"][5, 0] = np.nan
    expected_contents = read_directory_contents(demos_path)

    with serve_app_in_subprocess("view", demos_path, "--no-check") as url:
        page = new_page(url)
        page.get_by_role("button", name="length").click()
        page.locator(".rows tbody tr").first.click()
        page.get_by_role("heading", name="Episode 61").wait_for()
        page.keyboard.press("x")
        page.keyboard.press("/")
        page.keyboard.type("episode_23")
        page.get_by_role("button", name="Episode 23").click()
        page.get_by_role("heading", name="Episode 23").wait_for()
        for key in ("Shift+ArrowRight", "ArrowLeft"):
            page.keyboard.press(key)
        page.get_by_text("step 9 of").wait_for()
        page.get_by_label("Note").fill("wobbly")
        page.get_by_label("Note").press("Escape")
        page.keyboard.type("tgood, slow\nsgrasp\n")
        page.get_by_label("Remove slow").click()
        page.get_by_role("cell", name="good, grasp, wobbly").wait_for()

    with serve_app_in_subprocess("view", demos_path) as url:
        page = new_page(url + "#episode=23")
        page.get_by_role("button", name="grasp step 9", exact=True).click()
        page.get_by_text("step 9 of").wait_for()
        assert page.get_by_label("Note").input_value() == "wobbly"
        assert page.locator("tr", has_text="rejected").locator("button").text_content() == "61"
        page.get_by_role("button", name="Export").click()
        page.get_by_text("Wrote 99 episodes").wait_for()
        page.locator("tr", has_text="NaN").get_by_role("button", name="Episode 7", exact=True).click()
        page.locator(".panel .error").get_by_role("button", name="step 5").click()
        page.get_by_text("step 5 of").wait_for()
        assert page.get_by_role("group", name="action").locator("output").first.text_content() == "NaN"

    export_path = tmp_path / "demos_cleaned"
    assert read_directory_contents(demos_path) == expected_contents
    assert run_cli("verify", demos_path, export_path, "--marks", tmp_path / "demos.marks").exit_code == 0
    assert run_cli("verify", demos_path, export_path).exit_code == 1
    assert [len(episode) for episode in rb.open(export_path)] == np.delete(lengths, 61).tolist()
    episode = rb.open(export_path)[23]
    assert np.flatnonzero(episode.steps["tags"]["grasp"]).tolist() == [9]
    assert (episode["episode_metadata/tags/good"], episode["episode_metadata/note"]) == (True, "wobbly")


def test_view_shows_frame_of_current_step_and_plays_at_fps(new_page, tmp_path):
    source = make_random_source(FLAT_FIELDS | {"observation": GRAY_IMAGE_FIELD}, [(RECORDED, True, False)], [199])
    source.batch.steps["observation"][:] = np.arange(200)[:, None, None, None]
    source = source.with_info(schema=source.schema.with_fps(200))
    with serve_view(source, tmp_path) as url:
        page = new_page(url)
        page.get_by_text("step 0 of 199").wait_for()
        page.evaluate("""() => {
            window.samples = [];
            const counter = document.querySelector(".controls output"), canvas = new OffscreenCanvas(1, 1);
            const context = canvas.getContext("2d", {willReadFrequently: true});
            new MutationObserver(() => {
                context.drawImage(document.images[0], 0, 0);
                const grayLevel = context.getImageData(0, 0, 1, 1).data[0];
                samples.push([+counter.textContent.split(" ")[1], grayLevel, performance.now()]);
            }).observe(counter, {childList: true});
            window.startTime = performance.now();
        }""")
        page.keyboard.press("Space")
        page.get_by_text("step 199 of 199").wait_for()
        # The playback clock advances once per animation frame, hence the tolerance of 50 ms.
        assert page.evaluate("samples.at(-1)[2] - startTime") >= 199 / 200 * 1000 - 50
        for step in (150, 3, 77, 78, 20):
            page.get_by_label("Step", exact=True).fill(str(step))
        page.get_by_text("step 20 of 199").wait_for()
        step_indices, gray_levels, _ = zip(*page.evaluate("samples"), strict=True)
    assert step_indices == gray_levels


def test_view_escapes_markup_in_data_and_user_input(new_page, tmp_path):
    source = make_random_source(
        FLAT_FIELDS | {"language_instruction": Field("text")}, episode={INJECTED_MARKUP: Field("text")}
    )
    source.batch.steps["language_instruction"][:] = source.batch.episode[INJECTED_MARKUP][:] = INJECTED_MARKUP
    tag = "<img src=x id=planted>"
    with serve_view(source, tmp_path) as url:
        page = new_page(url)
        page.get_by_text("step 0 of").wait_for()
        page.get_by_label("Note").fill(INJECTED_MARKUP)
        for text, expected_text in (("a/b", "Not saved"), (tag, tag), ("__proto__", "__proto__")):
            page.get_by_label("Tag this step").fill(text)
            page.keyboard.press("Enter")
            page.locator(".panel :is(.error-message, .chip)", has_text=expected_text).wait_for()
        page.reload()
        page.locator(".chip", has_text=tag).wait_for()
        page.get_by_text("step 0 of").wait_for()
        assert page.locator(".instruction").text_content() == page.get_by_label("Note").input_value() == INJECTED_MARKUP
        assert [page.locator(selector).count() for selector in ("#planted", "img", ".chip")] == [0, 0, 2]


def test_view_reports_corrupt_episode_and_allows_rejecting_it(new_page, tmp_path):
    source = make_random_source()
    with serve_view(source, tmp_path) as url:
        page = new_page(url)
        page.get_by_text("step 0 of").wait_for()
        read_batch = source.read_batch

        def raise_on_step_read(indices, schema, threads):
            if schema.steps:
                raise rb.DataError("the file is corrupt.")
            return read_batch(indices, schema, threads)

        source.read_batch = raise_on_step_read
        page.keyboard.press("n")
        page.get_by_text("episode 1: the file is corrupt.").wait_for()
        page.keyboard.press("x")
        page.get_by_role("cell", name="rejected").wait_for()
    assert json.loads((tmp_path / "marks").read_text())["episodes"]["1"]["verdict"] == "reject"


@pytest.mark.parametrize("option", ["--marks", "--out"])
def test_view_rejects_output_path_inside_dataset(tmp_path, option):
    rb.convert(make_counter_source(), tmp_path / "count")
    cli_result = run_cli("view", tmp_path / "count", option, tmp_path / "count/1.0.0/mine")
    assert (cli_result.exit_code, "never changes" in cli_result.output) == (2, True)


@given(st.lists(st.integers(0, 149), max_size=40))
def test_frame_cache_returns_correct_frame_in_any_order(steps):
    pixels = np.broadcast_to(np.arange(150, dtype=np.uint8)[:, None, None, None], (150, 2, 2, 3))
    frame_cache = FrameCache(
        ArrayFrameReader(pixels).create_references(150), Field("uint8", (2, 2, 3), image=True).as_lazy()
    )
    assert [Image.open(io.BytesIO(frame_cache.get_frame(step))).getpixel((0, 0))[0] for step in steps] == steps
