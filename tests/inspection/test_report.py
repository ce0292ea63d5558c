import base64
import io
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.inspection.report.histograms import compute_histogram
from tests.inspection.reacher_data import make_reacher_source
from tests.support.browser import INJECTED_MARKUP
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_counter_source, make_random_source

TERMINAL = (RECORDED, True, False)


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens the report of a dataset. Any console message or network request fails the test."""
    page, errors, file = browser.new_page(offline=True), [], tmp_path / "report.html"
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.startswith(file.as_uri()) or errors.append(request.url))

    def open_page(dataset):
        rb.inspect(dataset, html=file)
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []


def test_report_plays_frames_in_sync_with_curves(open_report, tmp_path):
    dataset = rb.open(rb.convert(make_reacher_source(3, image_size=32), tmp_path / "reach"))
    page = open_report(dataset)
    assert page.title() == "reach 1.0.0"
    assert page.locator(".dimensions .bars").count() == 10
    worst_index = int(np.argmin([episode.steps["reward"].sum() for episode in dataset]))
    page.locator(".choices button").last.click()
    steps = dataset[worst_index].steps

    page.get_by_label("Step", exact=True).fill("7")
    page.get_by_text("step 7 of").wait_for()
    image_bytes = base64.b64decode(page.get_by_alt_text("observation/top").get_attribute("src").partition(",")[2])
    assert np.array_equal(Image.open(io.BytesIO(image_bytes)), steps["observation"]["top"][7])
    assert float(page.locator(".curve output").first.text_content()) == pytest.approx(steps["reward"][7], rel=0.01)

    last_step = len(steps["reward"]) - 1
    page.get_by_label("Step", exact=True).fill(str(last_step - 3))
    page.get_by_role("button", name="Play").click()
    page.get_by_text(f"step {last_step} of {last_step}").wait_for()
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth === 32)")
    assert page.locator(".curve output").first.text_content() == "padding"
    assert page.locator(".instruction").text_content() == steps["language_instruction"][0]
    assert not page.get_by_role("group", name="discount", exact=True).is_visible()

    page.wait_for_url(f"**#episode={worst_index}&step={last_step}")
    page.reload()
    page.get_by_text(f"step {last_step} of {last_step}").wait_for()
    assert page.locator("h3").text_content() == f"Episode {worst_index}"


def test_report_lists_slice_with_original_episode_numbers(open_report):
    dataset = rb.Dataset(make_reacher_source(14, image_size=8))[3:]
    page = open_report(dataset)
    assert "a selection" in page.locator("header").text_content()
    page.get_by_role("button", name="length").click()
    lengths = [len(episode) for episode in dataset]
    sorted_numbers = 3 + np.argsort(lengths, kind="stable")
    assert page.locator(".rows td:first-child").all_text_contents() == list(map(str, sorted_numbers))
    instruction_counts = Counter(episode.steps["language_instruction"][0] for episode in dataset)
    instruction, episode_count = instruction_counts.most_common(1)[0]
    page.get_by_label("Instruction").select_option(label=f"{episode_count} \N{MULTIPLICATION SIGN} {instruction}")
    assert page.locator(".rows tbody tr").count() == episode_count


def test_report_shows_extremes_names_and_narrow_ranges_on_phone(open_report, monkeypatch):
    monkeypatch.setattr("rlds_builders.inspection.report.histograms._MAX_SAMPLE_STEPS", 1)
    joint_names = tuple(f"joint_{index}" for index in range(12))
    source = make_random_source(
        FLAT_FIELDS | {"observation": Field("float32", (12,), names=joint_names)}, [TERMINAL] * 3, [3000] * 3
    )
    steps = source.batch.steps
    steps["reward"][:], steps["observation"][:], steps["action"][:] = 0, 100, 0
    steps["reward"][[1501, 2501, 3005, 6005]] = 5, 4, np.nan, -7
    steps["observation"][:, 11] = np.resize([3.141, 3.142], len(steps["reward"]))
    steps["action"][[10, 3010], 0] = -50, 60  # The sample is one episode, so it misses one of these extremes.
    page = open_report(source)
    page.set_viewport_size({"width": 320, "height": 640})

    page.get_by_text("Excluded from the histogram: NaN in episode 1.").wait_for()
    assert page.locator(".choices button").all_text_contents() == ["0", "2", "1"]
    reward_chart = page.get_by_role("group", name="reward", exact=True)
    assert reward_chart.locator(".scale span").all_text_contents() == ["5", "0"]
    # The y coordinate of 4, where 0 maps to 92 and 5 maps to 8.
    assert "24.8" in re.split("[ VL]", reward_chart.locator("path").get_attribute("d"))
    observation_chart = page.get_by_role("group", name="observation", exact=True)
    assert len({path.get_attribute("stroke") for path in observation_chart.locator("path").all()}) == 12
    observation_chart.get_by_role("button", name="joint_11").click()
    assert observation_chart.locator(".scale span").all_text_contents() == ["3.142", "3.141"]

    histogram_chart = page.get_by_role("group", name="Histogram [0]")
    assert histogram_chart.locator(".axis span").all_text_contents() == ["-50", "60"]
    histogram_chart.press("ArrowLeft")
    assert histogram_chart.locator("output").inner_text() == "-50 to -47: 1"
    assert page.get_by_label("Step", exact=True).bounding_box()["width"] > 250
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_report_escapes_markup_in_data(open_report):
    fields = FLAT_FIELDS | {
        INJECTED_MARKUP: Field("float32"),
        "utterance": Field("text"),
        f"{INJECTED_MARKUP}!": Field("uint8", (4, 4), image=True),
    }
    source = make_random_source(
        fields,
        episode={"by": Field("text")},
        metadata={INJECTED_MARKUP: INJECTED_MARKUP},
        splits={INJECTED_MARKUP: [0], "b": range(1, 8)},
    )
    source.batch.steps["utterance"][:] = source.batch.episode["by"][:] = INJECTED_MARKUP
    source = source.with_info(INJECTED_MARKUP, path=source.path.with_name(name := INJECTED_MARKUP.replace("/", "")))
    page = open_report(source)
    page.get_by_text("step 0 of").wait_for()
    assert page.locator("h1").text_content() == name
    assert [page.locator(selector).count() for selector in ("#planted", "script", "img")] == [0, 2, 1]
    page.get_by_role("button", name="Episode 0").click()
    page.get_by_role("heading", name="Episode 0").wait_for()
    page.locator("img").wait_for()
    # The markup appears in the note, a split name (3 times), a curve, a camera, 2 text fields, a distribution, 2 schema
    # rows, and a metadata key and value.
    assert page.locator("main").text_content().count(INJECTED_MARKUP) == 13


def test_report_renders_unusual_fields_and_values(open_report):
    camera_fields = {
        "depth": Field("uint16", (300, 40, 1), image=True, codec="png"),
        "clip": Field("uint8", (None, 8, 8, 3), image=True, codec="jpeg"),
        "any_size": Field("uint8", (None, None, 3), image=True, codec="png"),
        "rgba": Field("uint8", (8, 8, 4), image=True, codec="png"),
        "floats": Field("float32", (4, 4, 2), image=True),
    }
    other_fields = {"none": Field("float32", (0,)), "wide": Field("float16", (40, 30)), "big": Field("uint64")}
    other_fields |= {"ragged": Field("int8", (None,)), "blob": Field("bytes"), "words": Field("text", (2,))}
    source = make_random_source(
        FLAT_FIELDS | camera_fields | other_fields | {"huge": Field("float64")}, episode={"grid": Field("bool", (5, 5))}
    )
    source.batch.steps["reward"][:] = np.nan
    source.batch.steps["huge"][:3] = 1.7e308, -1.7e308, np.inf
    page = open_report(source)
    for button in page.locator(".choices button").all():
        button.click()
    page.locator("img").nth(len(camera_fields) - 1).wait_for()
    page.locator("summary", has_text="first 1,024 of 1,200 dimensions").click()
    page.get_by_text("[34, 3]").wait_for()
    for dataset in (make_random_source({"action": Field("text")}), rb.Dataset(make_counter_source())[:0]):
        assert open_report(dataset).get_by_text("Schema").is_visible()


def test_report_subsamples_long_episodes(tmp_path):
    source = make_random_source(
        FLAT_FIELDS | {"observation": Field("float32", (50,))}, [(RECORDED, True, False)] * 2, [50_000] * 2
    )
    rb.inspect(source, html=tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 1e6


def test_report_omits_directory_path_and_rejects_data_file_as_target(tmp_path):
    path = rb.convert(make_counter_source(), tmp_path / "count.hdf5", to="d4rl").path
    assert run_cli("inspect", path, "--html", path).exit_code == 2
    assert run_cli("inspect", path, "--html", tmp_path / "new/report.html").exit_code == 0
    assert str(tmp_path) not in (tmp_path / "new/report.html").read_text()


@given(st.lists(st.floats() | st.integers(-50, 50).map(float), min_size=1))
def test_compute_histogram_counts_each_finite_value_once(values):
    histogram = compute_histogram(np.array(values))
    assert sum(histogram["counts"] if histogram else []) == np.isfinite(values).sum()
    assert not histogram or (len(histogram["counts"]) <= 32 and histogram["counts"][0] > 0)
