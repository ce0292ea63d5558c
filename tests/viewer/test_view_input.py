"""Keys, focus and tags in `view`."""

import re

import pytest

from tests.support.view_server import defer_requests, make_source, read_stored_marks, serve_view, wait_for_step

EPISODE_URL = re.compile(r"/episodes/\d+$")
MARKS_URL = re.compile(r"/episodes/\d+/marks$")
REJECTED = {"verdict": "reject"}


@pytest.fixture
def page(new_page, tmp_path):
    source = make_source()
    source = source.with_info(schema=source.schema.with_fps(200))
    with serve_view(source, tmp_path) as url:
        wait_for_step(page := new_page(url))
        yield page


def get_focused_label(page):
    return page.evaluate("document.activeElement.ariaLabel")


def wait_for_rejected_count(page, rejected_count):
    page.locator(".fact", has_text=f"{rejected_count}rejected").wait_for()


@pytest.mark.parametrize("input_device", ["mouse", "keyboard"])
def test_view_space_plays_while_reject_button_has_focus(page, tmp_path, input_device):
    reject_button = page.get_by_role("button", name="Reject")
    reject_button.click() if input_device == "mouse" else reject_button.press("Enter")
    with defer_requests(page, EPISODE_URL):
        page.keyboard.press("n")
        page.keyboard.press("Space")
    wait_for_step(page, 20)
    assert page.locator("h3").text_content() == "Episode 1"
    page.keyboard.type("nk")  # Saved after any mark that Space might have set.
    page.get_by_role("cell", name="kept").wait_for()
    assert read_stored_marks(tmp_path) == {0: REJECTED, 2: {"verdict": "keep"}}


def test_view_verdict_keys_apply_to_highlighted_episode_before_it_loads(page, tmp_path):
    with defer_requests(page, EPISODE_URL), defer_requests(page, MARKS_URL):
        page.keyboard.type("xnxnxnxn")
        assert page.locator("tr[aria-current=true] button").text_content() == "4"
        assert page.locator("h3").text_content() == "Episode 4"
    wait_for_rejected_count(page, 4)
    assert read_stored_marks(tmp_path) == dict.fromkeys(range(4), REJECTED)


def test_view_tags_and_notes_apply_to_highlighted_episode_before_it_loads(page, tmp_path):
    page.keyboard.press("Shift+ArrowRight")
    wait_for_step(page, 10)
    with defer_requests(page, EPISODE_URL):
        page.get_by_role("button", name="Episode 3").click()
        page.keyboard.type("sstart\ntgood\n")
        page.keyboard.press("ArrowRight")
        page.get_by_label("Note").click()
        page.keyboard.type("we")
    wait_for_step(page, 1)
    page.keyboard.type("ak")  # If loading the episode moved the focus, K would set a verdict.
    page.get_by_role("cell", name="good, start, weak").wait_for()
    assert read_stored_marks(tmp_path) == {3: {"tags": ["good"], "note": "weak", "step_tags": {"start": [0]}}}


def test_view_merges_step_tags_from_two_tabs(page, new_page, tmp_path):
    wait_for_step(other_page := new_page(page.url))
    for tab in (page, other_page):
        tab.route("**/marks", lambda route: route.abort() if route.request.method == "GET" else route.continue_())
    page.keyboard.type("sgrasp\ntgood\n")
    page.get_by_label("Remove good").wait_for()
    other_page.keyboard.press("ArrowRight")
    wait_for_step(other_page, 1)
    other_page.keyboard.type("sgrasp, lift\ntslow\n")
    other_page.get_by_label("Remove slow").wait_for()
    page.get_by_label("Remove good").click()
    page.get_by_label("Remove slow").wait_for()
    assert read_stored_marks(tmp_path) == {0: {"tags": ["slow"], "step_tags": {"grasp": [0, 1], "lift": [1]}}}


def test_view_merges_notes_from_two_tabs(page, new_page, tmp_path):
    wait_for_step(other_page := new_page(page.url))
    other_page.route("**/marks", lambda route: route.abort() if route.request.method == "GET" else route.continue_())
    page.get_by_label("Note").fill("blurry")
    page.get_by_role("cell", name="blurry").wait_for()
    with defer_requests(other_page, MARKS_URL):
        other_page.get_by_label("Note").press_sequentially("too slow")
    other_page.get_by_role("cell", name="blurry too slow").wait_for()
    assert other_page.get_by_label("Note").input_value() == "blurry\ntoo slow"
    assert read_stored_marks(tmp_path) == {0: {"note": "blurry\ntoo slow"}}


def test_view_reloads_marks_when_tab_regains_focus(page, tmp_path):
    (tmp_path / "marks").write_text('{"episodes": {"0": {"verdict": "reject"}}}')
    page.evaluate("dispatchEvent(new Event('focus'))")
    wait_for_rejected_count(page, 1)
    assert page.get_by_role("button", name="Reject").get_attribute("aria-pressed") == "true"


def test_view_escape_clears_search_filter(page):
    page.keyboard.type("/3")
    assert page.locator(".rows tbody tr").count() == 1
    page.keyboard.press("Escape")
    assert (page.get_by_label("Search").input_value(), page.locator(".rows tbody tr").count()) == ("", 5)
    page.keyboard.press("n")
    assert page.locator("h3").text_content() == "Episode 1"


def test_view_keeps_focus_on_next_episode_button(page):
    page.get_by_label("Next episode").focus()
    for episode_number in (1, 2):
        page.keyboard.press("Enter")
        wait_for_step(page)
        assert page.locator("h3").text_content() == f"Episode {episode_number}"
        assert get_focused_label(page) == "Next episode"


def test_view_keeps_focus_in_pager_list_and_chips(new_page, tmp_path):
    with serve_view(make_source(201, action_count=1), tmp_path) as url:
        wait_for_step(page := new_page(url))
        page.get_by_label("Next page").press("Enter")
        assert get_focused_label(page) == "Next page"
        page.keyboard.press("Enter")
        assert get_focused_label(page) == "Previous page"
        page.get_by_label("Episode 200").focus()
        page.keyboard.press("x")
        wait_for_rejected_count(page, 1)
        assert get_focused_label(page) == "Episode 200"
        page.keyboard.type("ta, b\n")
        page.get_by_label("Remove a").press("Enter")
        page.get_by_label("Remove a").wait_for(state="detached")
        assert get_focused_label(page) == "Remove b"


@pytest.mark.parametrize(
    ("key", "label", "expected"),
    [
        ("t", "Tag the episode", {"tags": ["good", "pick"]}),
        ("s", "Tag this step", {"step_tags": {"good": [0], "pick": [0]}}),
    ],
)
def test_view_keeps_invalid_tags_in_field_and_shows_error(page, tmp_path, key, label, expected):
    tag_input, error_message = (
        page.get_by_label(label),
        page.get_by_text(re.compile("episode 0.*no slash.*'pick/place'")),
    )
    page.keyboard.type(f"{key}good, pick/place\n")
    error_message.wait_for()
    assert (tag_input.input_value(), tag_input.get_attribute("aria-invalid")) == ("good, pick/place", "true")

    page.keyboard.type("nx")
    wait_for_rejected_count(page, 1)
    assert (tag_input.input_value(), error_message.is_visible()) == ("", True)
    page.keyboard.press("p")
    assert tag_input.input_value() == "good, pick/place"

    tag_input.fill("good, pick")
    tag_input.press("Enter")
    page.get_by_role("cell", name="good, pick").wait_for()
    assert not error_message.is_visible()
    assert read_stored_marks(tmp_path) == {0: expected, 1: REJECTED}
