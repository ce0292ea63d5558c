"""The buttons and the tags of `play`."""

import pytest

from tests.support.play import (
    join_game,
    press_keys,
    read_actions,
    read_episodes,
    serve_counter_env,
    wait_for_counter,
    wait_for_ending,
    wait_for_path,
)


def get_control_boxes(page):
    return page.locator("button, input").evaluate_all(
        "(nodes) => nodes.map((node) => node.getBoundingClientRect().toJSON())"
    )


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def get_tags(episode):
    return {name for name, is_set in episode["episode_metadata"].get("tags", {}).items() if is_set}


def test_play_keeps_episode_after_double_click_on_restart(new_page, tmp_path):
    with serve_counter_env(tmp_path) as url:
        page = join_game(new_page(url))
        page.keyboard.press("ArrowRight")
        button_center = get_center(page.get_by_role("button", name="Restart"))
        page.mouse.click(*button_center)
        wait_for_ending(page)
        page.mouse.click(*button_center)
        page.keyboard.press("Enter")
        wait_for_counter(page, "kept", 1)
    (episode,) = read_episodes(tmp_path)
    assert (episode.steps["action"][0], episode["ending/truncated"], episode["invalid"]) == (1, True, False)


@pytest.mark.parametrize(("width", "height"), [(320, 640), (390, 844), (1280, 800)])
def test_play_controls_do_not_move_when_tap_ends_episode(browser, tmp_path, width, height):
    viewport = {"width": width, "height": height}
    with (
        serve_counter_env(tmp_path, length=2) as url,
        browser.new_context(viewport=viewport, has_touch=True) as context,
    ):
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.goto(url)
        join_game(page)
        move_button = page.get_by_role("button", name="action 1")
        move_button.scroll_into_view_if_needed()
        expected_boxes, button_center = get_control_boxes(page), get_center(move_button)
        page.keyboard.press("Escape")
        assert get_control_boxes(page) == expected_boxes
        page.keyboard.press("Escape")
        for step in (1, 2):
            page.touchscreen.tap(*button_center)
            wait_for_counter(page, "steps", step)
            assert get_control_boxes(page) == expected_boxes
        page.touchscreen.tap(*button_center)
        page.get_by_label("Tags").fill("pick/place")
        page.get_by_text("no slash").wait_for()
        assert get_control_boxes(page) == expected_boxes
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert read_actions(tmp_path) == [[1, 1]]


def test_play_undo_stores_last_discarded_episode(new_page, tmp_path):
    with serve_counter_env(tmp_path, length=2) as url:
        page = join_game(new_page(url))
        for key, tag in (("0", "first"), ("1", "second")):
            press_keys(page, key, key)
            page.get_by_label("Tags").fill(tag)
            page.get_by_role("button", name="Discard", exact=True).dblclick()
            wait_for_counter(page, "steps", 0)
        page.keyboard.press("2")
        page.get_by_role("button", name="Undo discard").dblclick()
        wait_for_counter(page, "kept", 1)
        page.keyboard.press("3")
        wait_for_ending(page)
        page.keyboard.press("Delete")
        wait_for_counter(page, "steps", 0)
        page.keyboard.press("Control+z")
        wait_for_counter(page, "kept", 2)
        press_keys(page, "0", "1")
        wait_for_ending(page)
        page.keyboard.press("Delete")
        wait_for_counter(page, "steps", 0)
    assert read_actions(tmp_path) == [[1, 1], [2, 3]]
    episodes = read_episodes(tmp_path)
    assert [get_tags(episode) for episode in episodes] == [{"second"}, set()]
    assert [int(episode["episode_metadata/seed"]) for episode in episodes] == [1, 2]
    for episode in episodes:
        assert (episode["episode_metadata/player"], episode["ending/terminated"]) == ("Ada", True)
        assert not episode["invalid"]


def test_play_stores_typed_tags_after_reload(new_page, tmp_path):
    with serve_counter_env(tmp_path, length=1) as url:
        page = join_game(new_page(url))
        page.keyboard.press("1")
        page.get_by_label("Tags").click()
        page.keyboard.type("smooth, quick")
        page.reload()
        wait_for_path(page, tmp_path / "played/1.0.0")
    (episode,) = read_episodes(tmp_path)
    assert (get_tags(episode), episode["invalid"]) == ({"smooth", "quick"}, False)


def test_play_keeps_text_and_valid_tags_if_one_is_invalid(new_page, tmp_path):
    with serve_counter_env(tmp_path, length=1) as url:
        page = join_game(new_page(url))
        page.keyboard.press("1")
        page.get_by_label("Tags").fill("good, pick/place")
        page.keyboard.press("Enter")
        page.get_by_text("found 'pick/place'").wait_for()
        assert page.get_by_label("Tags").input_value() == "good, pick/place"
        page.reload()
    assert [get_tags(episode) for episode in read_episodes(tmp_path)] == [{"good"}]
