"""Which action `play` stores for a sequence of key events."""

import pytest

from tests.support.play import (
    ReplyGate,
    join_game,
    press_keys,
    read_actions,
    serve_counter_env,
    wait_for_counter,
    wait_for_ending,
)

LEFT, RIGHT, DOWN, UP = range(4)
CHORD_CONTROLS = "idle: 0\nkeys: {up: 1, shift+up: 2, left: 3}"
PERIOD_MS = 1000  # at rate=1


def pause_clock(page):
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    return page


def run_timer_step(page, expected_step):
    wait_for_counter(page, "steps", expected_step - 1)
    page.clock.run_for(PERIOD_MS)
    wait_for_counter(page, "steps", expected_step)


@pytest.mark.parametrize(
    ("is_continuous", "expected"),
    [(False, [LEFT, RIGHT, LEFT, UP]), (True, [[-1, 0], [1, 0], [-1, 0], [-1, 1]])],
    ids=["discrete", "continuous"],
)
def test_play_stores_key_that_caused_step(new_page, tmp_path, is_continuous, expected):
    with serve_counter_env(tmp_path, rate=0, continuous=is_continuous) as url:
        page = join_game(new_page(url))
        page.keyboard.down("ArrowLeft")
        page.keyboard.down("ArrowRight")
        page.keyboard.up("ArrowLeft")
        page.keyboard.down("ArrowLeft")
        page.keyboard.up("ArrowRight")
        page.keyboard.down("ArrowUp")
        wait_for_counter(page, "steps", 4)
    assert read_actions(tmp_path) == [expected]


def test_play_stores_latest_key_at_fixed_rate(new_page, tmp_path):
    with serve_counter_env(tmp_path, rate=1) as url:
        page = join_game(pause_clock(new_page(url)))
        page.keyboard.down("ArrowLeft")
        page.keyboard.press("ArrowRight")
        run_timer_step(page, 2)
        run_timer_step(page, 3)
        page.keyboard.down("3")
        run_timer_step(page, 4)
    assert read_actions(tmp_path) == [[LEFT, RIGHT, LEFT, UP]]


def test_play_stores_gamepad_button_that_caused_step(new_page, tmp_path):
    with serve_counter_env(tmp_path) as url:
        page = join_game(new_page(url))
        for step, button_indices in enumerate([[14], [14, 15]], 1):
            page.evaluate(
                """(indices) => {
                    const buttons = Array.from({ length: 16 }, (_, index) => ({ value: +indices.includes(index) }));
                    navigator.getGamepads = () => [{ buttons, axes: [] }];
                }""",
                button_indices,
            )
            wait_for_counter(page, "steps", step)
    assert read_actions(tmp_path) == [[LEFT, RIGHT]]


def test_play_ignores_shift_alone(new_page, tmp_path):
    with serve_counter_env(tmp_path, CHORD_CONTROLS) as url:
        page = join_game(new_page(url))
        press_keys(page, "Shift", "ArrowUp", "Shift+ArrowUp")
        page.keyboard.down("ArrowLeft")
        press_keys(page, "Shift", "Backspace")
        wait_for_ending(page)
    assert read_actions(tmp_path) == [[1, 2, 3]]


def test_play_does_not_start_timer_on_shift_alone(new_page, tmp_path):
    with serve_counter_env(tmp_path, CHORD_CONTROLS, rate=1) as url:
        page = join_game(pause_clock(new_page(url)))
        page.keyboard.down("Shift")
        page.clock.run_for(3 * PERIOD_MS)
        page.keyboard.press("ArrowUp")
        run_timer_step(page, 2)
    assert read_actions(tmp_path) == [[2, 0]]


def test_play_drops_tap_just_before_ending(new_page, tmp_path):
    with serve_counter_env(tmp_path, rate=1, continuous=True, length=1) as url:
        page = pause_clock(new_page(url))
        reply_gate = ReplyGate(page)
        join_game(page)
        reply_gate.close()
        press_keys(page, "ArrowLeft", "ArrowUp")  # The first key ends the episode, which the page does not know yet.
        reply_gate.open()
        wait_for_ending(page)
        page.keyboard.press("Enter")
        wait_for_counter(page, "kept", 1)
        page.keyboard.press("ArrowRight")
        wait_for_ending(page)
    assert read_actions(tmp_path) == [[[-1, 0]], [[1, 0]]]


def test_play_ignores_auto_repeat_from_previous_episode(new_page, tmp_path):
    with serve_counter_env(tmp_path, length=2) as url:
        page = join_game(new_page(url))
        page.keyboard.down("ArrowLeft")
        wait_for_counter(page, "steps", 1)
        page.keyboard.down("ArrowLeft")  # A second `down` is an auto-repeat.
        page.get_by_role("button", name="Keep").click()
        wait_for_counter(page, "kept", 1)
        page.keyboard.down("ArrowLeft")
        press_keys(page, "ArrowRight", "ArrowUp")
        wait_for_ending(page)
    assert read_actions(tmp_path) == [[LEFT, LEFT], [RIGHT, UP]]
