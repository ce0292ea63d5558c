"""The layout of `view`: frames and curves, instructions, errors and the overview."""

import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import Field
from tests.support.datasets import FLAT_FIELDS
from tests.support.view_server import make_camera_source, make_source, serve_view, wait_for_step

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 750}

# Whether both corners of each element are inside the window, with nothing on top of them.
ARE_UNOBSCURED = """(nodes) => nodes.map((node) => {
    const {left, top, right, bottom} = node.getBoundingClientRect();
    const corners = [[left + 6, top + 6], [right - 6, bottom - 6]];
    return corners.every(([x, y]) => node.contains(document.elementFromPoint(x, y)));
})"""
IS_CLIPPED = "(node) => node.scrollWidth > node.clientWidth || node.scrollHeight > node.clientHeight + 2"


@pytest.mark.parametrize(("viewport", "camera_count"), [(LAPTOP, 4), (LAPTOP, 7), (PHONE, 4)])
def test_view_shows_frames_and_selected_curve_together(new_page, tmp_path, viewport, camera_count):
    with serve_view(make_camera_source(camera_count), tmp_path) as url:
        page = new_page(url)
        page.set_viewport_size(viewport)
        wait_for_step(page)
        frames = page.locator(".cameras img")
        if viewport is LAPTOP:
            assert page.locator(".plot").first.evaluate_all(ARE_UNOBSCURED) == [True]
        for path in ("observation/sensor_7", "action", "observation/sensor_5"):
            curve = page.get_by_role("group", name=path)
            curve.get_by_role("button", name="[6]").click()
            assert curve.locator(".plot").evaluate_all(ARE_UNOBSCURED) == [True], path
            assert frames.evaluate_all(ARE_UNOBSCURED) == [True] * camera_count, path

        page.keyboard.press("n")
        page.locator("img[src^='episodes/1/']").first.wait_for()
        assert curve.locator("path").count() == 1
        assert curve.locator(".plot").evaluate_all(ARE_UNOBSCURED) == [True]
        assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]


@pytest.mark.parametrize("page_kind", ["view", "report"])
def test_view_and_report_show_long_instruction_untruncated(browser, tmp_path, page_kind):
    instruction = "pick up the red block, " * 50 + "and stop"
    source = make_source(2, FLAT_FIELDS | {"language_instruction": Field("text")})
    source.batch.steps["language_instruction"][:] = instruction
    rb.inspect(source, html=tmp_path / "report.html")
    with serve_view(source, tmp_path) as url, browser.new_page(viewport=LAPTOP) as page:
        page.goto(url if page_kind == "view" else (tmp_path / "report.html").as_uri())
        wait_for_step(page)
        cell = page.locator("td[data-column=instruction]").first
        for node in (cell, page.locator(".instruction")):
            assert (node.text_content(), node.evaluate(IS_CLIPPED)) == (instruction, False)
        cell_box, list_box = cell.bounding_box(), page.locator(".rows").bounding_box()
        assert cell_box["x"] + cell_box["width"] <= list_box["x"] + list_box["width"]


def test_view_reports_stopped_server(new_page, tmp_path):
    with serve_view(make_camera_source(1, curve_count=0), tmp_path) as url:
        wait_for_step(page := new_page(url))
    expected_message = "The server is not responding"
    page.keyboard.press("ArrowRight")
    wait_for_step(page, 1)
    assert expected_message in page.locator(".screen").text_content()
    page.keyboard.type("xnx")
    page.get_by_text(f"Not saved for episode 0, 1. {expected_message}").wait_for()
    page.locator(".episode > .error-message", has_text=expected_message).wait_for()
    page.get_by_role("button", name="Export").click()
    page.locator(".export", has_text=expected_message).wait_for()


def test_view_shows_frame_error_from_server(new_page, tmp_path, monkeypatch):
    def raise_data_error(frame_cache, step):
        raise rb.DataError("top.mp4 is truncated.")

    monkeypatch.setattr("rlds_builders.viewer.frame_cache.FrameCache.get_frame", raise_data_error)
    with serve_view(make_camera_source(1, curve_count=0), tmp_path) as url:
        wait_for_step(page := new_page(url))
        assert page.locator(".screen").text_content() == "top.mp4 is truncated."


def test_view_overview_matches_report_cards(browser, new_page, tmp_path):
    def read_cards(page):
        titles = ("Schema", "Metadata", "Return", "Length in actions", "Endings", "Distributions")
        cards = {title: page.locator(".card", has=page.get_by_role("heading", name=title)) for title in titles}
        return {title: card.inner_html() for title, card in cards.items()}

    source = make_source(metadata={"robot": {"name": "aloha"}})
    rb.inspect(source, html=tmp_path / "report.html")
    with browser.new_page() as report_page:
        report_page.goto((tmp_path / "report.html").as_uri())
        expected_cards = read_cards(report_page)
    with serve_view(source, tmp_path) as url:
        wait_for_step(page := new_page(url))
        page.get_by_role("button", name="Overview").click()
        assert page.get_by_role("row", name="robot/name aloha").is_visible()
        assert page.get_by_role("row", name="steps/action float32").is_visible()
        assert read_cards(page) == expected_cards
        assert page.locator(".dimensions .bars").count() == 7  # observation, action, reward and discount

        page.keyboard.type("xn")  # These keys have no effect while the overview is shown.
        page.get_by_role("button", name="Episodes").click()
        page.keyboard.press("k")
        page.get_by_role("row", name="Episode 0").get_by_role("cell", name="kept").wait_for()
        assert page.locator(".fact", has_text="rejected").text_content() == "0rejected"
