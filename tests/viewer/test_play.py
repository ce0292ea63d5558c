import json
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from websockets.sync.client import connect

import rlds_builders as rb
from rlds_builders.viewer.input_bindings import Controls
from rlds_builders.viewer.play_app import PlayApp
from rlds_builders.viewer.playable_environments import GymnasiumGame, make_game
from tests.support.browser import INJECTED_MARKUP, serve_app, serve_app_in_subprocess
from tests.support.cli_runner import run_cli

WALK_ENV_SOURCE = """
import dm_env, numpy as np

class Walk(dm_env.Environment):
    def __init__(self, seed, goal):
        self.start, self.goal = seed, goal
    def reset(self):
        self.position = self.start
        return dm_env.restart(self.get_observation())
    def step(self, action):
        if action == 2:
            raise ValueError("fell over")
        self.position += int(action)
        is_terminal = self.position == self.start + self.goal
        return (dm_env.termination if is_terminal else dm_env.transition)(1.0, self.get_observation())
    def get_observation(self):
        return np.full((32, 32, 3), self.position, np.uint8)
    def observation_spec(self):
        return dm_env.specs.Array((32, 32, 3), np.uint8)
    def action_spec(self):
        return dm_env.specs.DiscreteArray(3)

def make_walk(seed, goal):
    return Walk(seed, goal)
"""


def open_and_join_game(new_page, url, name):
    page = new_page(url)
    page.get_by_label("Your name").fill(name)
    page.keyboard.press("Enter")
    page.get_by_text("Press a key to begin.").wait_for()
    return page


def wait_for_count(page, unit, min_count):
    counters_expression = "[...document.querySelectorAll('.fact')]"
    page.wait_for_function(
        f"() => {counters_expression}.some("
        f"(node) => node.textContent.endsWith('{unit}') && parseInt(node.textContent) >= {min_count})"
    )


def assert_episodes_replay(env_id, directory):
    """Assert that each episode in `directory`, read with stock TFDS, is reproduced by its seed and actions."""
    import tensorflow_datasets as tfds

    episodes = list(
        tfds.as_numpy(tfds.load(directory.name, data_dir=str(directory.parent), split="train", download=False))
    )
    assert len(episodes) == len(rb.open(directory))
    for episode in episodes:
        env, steps = gymnasium.make(env_id), list(episode["steps"])
        observations = [env.reset(seed=int(episode["episode_metadata"]["seed"]))[0]]
        observations += [env.step(step["action"])[0] for step in steps[:-1]]
        assert np.array_equal(observations, [step["observation"] for step in steps])


def test_play_records_two_cartpole_players(new_page, tmp_path):
    with serve_app_in_subprocess("play", "CartPole-v1", tmp_path / "poles", "--seed", 5) as url:
        ada_page, bob_page = (
            open_and_join_game(new_page, url, "Ada"),
            open_and_join_game(new_page, url, INJECTED_MARKUP),
        )
        for key in ("ArrowRight", "Escape", "ArrowRight", "Escape", "m", *["ArrowLeft"] * 20):
            ada_page.keyboard.press(key)
        ada_page.get_by_text("The episode is terminated.").wait_for()
        ada_page.get_by_label("Tags").fill("fell, quick")
        ada_page.keyboard.press("Enter")
        wait_for_count(ada_page, "kept", 1)

        for key in ("ArrowLeft", "Backspace"):
            bob_page.keyboard.press(key)
        bob_page.get_by_role("button", name="Discard", exact=True).click()
        bob_page.get_by_text("Press a key to begin.").wait_for()
        for key in ("1", "0", "1"):
            bob_page.keyboard.press(key)
        wait_for_count(bob_page, "steps", 3)
        bob_page.close()
        ada_page.keyboard.press("ArrowLeft")  # This episode is unfinished when the server stops.
        wait_for_count(ada_page, "steps", 1)

    episodes_by_seed = {int(episode["episode_metadata/seed"]): episode for episode in rb.open(tmp_path / "poles")}
    assert sorted(episodes_by_seed) == [5, 7, 8]
    kept_episode, stopped_episode, closed_episode = (episodes_by_seed[seed] for seed in (5, 7, 8))
    assert kept_episode.steps["action"].tolist() == [1] + [0] * (len(kept_episode) - 1)
    assert (kept_episode["episode_metadata/player"], kept_episode["ending/terminated"], kept_episode["invalid"]) == (
        "Ada",
        True,
        False,
    )
    assert kept_episode["episode_metadata/tags/fell"] and not closed_episode["episode_metadata/tags/fell"]
    assert (closed_episode["episode_metadata/player"], closed_episode.steps["action"][:-1].tolist()) == (
        INJECTED_MARKUP,
        [1, 0, 1],
    )
    assert closed_episode["invalid"] and stopped_episode["invalid"]
    assert_episodes_replay("CartPole-v1", tmp_path / "poles")


def test_play_records_pendulum_actions_from_key_and_gamepad(new_page, tmp_path):
    with serve_app("play", PlayApp("Pendulum-v1", tmp_path / "swings", {}, seed=0).routes) as url:
        page = open_and_join_game(new_page, url, "Ada")
        page.keyboard.down("ArrowRight")
        wait_for_count(page, "steps", 5)
        page.keyboard.up("ArrowRight")
        wait_for_count(page, "steps", int(page.locator(".fact b").first.text_content()) + 3)
        page.evaluate("navigator.getGamepads = () => [null, {buttons: [], axes: [-0.575, 0.1]}]")
        wait_for_count(page, "steps", int(page.locator(".fact b").first.text_content()) + 20)
        page.keyboard.press("Backspace")
        page.get_by_role("button", name="Keep").click()
        wait_for_count(page, "kept", 1)

    (episode,) = rb.open(tmp_path / "swings")
    torques = episode.steps["action"][:-1, 0]
    assert torques[:5].tolist() == [2] * 5
    assert list(dict.fromkeys(torques.tolist())) == [2, 0, -1]
    assert (episode["ending/truncated"], episode["invalid"]) == (True, False)
    assert_episodes_replay("Pendulum-v1", tmp_path / "swings")


@pytest.mark.slow
def test_play_seeds_dm_env_factory_and_stores_episodes_on_error(tmp_path, capsys):
    (tmp_path / "envs.py").write_text(WALK_ENV_SOURCE)
    app = PlayApp(f"{tmp_path}/envs.py:make_walk", tmp_path / "walks", {"goal": 2}, seed=40)
    right_message, down_message = ({"do": "step", "held": {key: 1}} for key in ("right", "down"))
    message_lists = [[right_message, right_message, {"do": "keep", "tags": ["a/b"]}], [right_message, down_message]]
    with serve_app("play", app.routes) as url:
        for messages, expected_error in zip(message_lists, ["no slash", "ValueError: fell over"], strict=True):
            with connect(url.replace("http", "ws", 1) + "game", proxy=None) as socket:
                socket.recv()
                for message in [{"do": "join", "player": "Ada"}, *messages]:
                    socket.send(json.dumps(message))
                    reply = json.loads(socket.recv())
                assert expected_error in (reply.get("fault") or reply["tag_error"])
    actual_episodes = {
        int(episode["episode_metadata/seed"]): (episode.steps["observation"][:, 0, 0, 0].tolist(), episode["invalid"])
        for episode in rb.open(tmp_path / "walks")
    }
    assert actual_episodes == {40: ([40, 41, 42], False), 41: ([41, 42], True)}
    assert "fell over" in capsys.readouterr().err


def test_dm_env_game_undoes_discard_after_reseeding(tmp_path):
    (tmp_path / "envs.py").write_text(WALK_ENV_SOURCE)
    with closing(make_game(f"{tmp_path}/envs.py:make_walk", tmp_path / "walks", {"goal": 1})) as game:
        for seed in (10, 20):
            game.reset(seed)
            game.step(np.int32(1))
            if seed == 10:
                game.discard_episode()
        game.undo_discard()
    assert game.stored_count == 2
    observations = [episode.steps["observation"][:, 0, 0, 0].tolist() for episode in rb.open(tmp_path / "walks")]
    assert observations == [[10, 11], [20, 21]]


def test_make_game_rejects_seed_option_for_dm_env(tmp_path):
    (tmp_path / "envs.py").write_text(WALK_ENV_SOURCE)
    with pytest.raises(rb.UsageError, match="Replace -o seed with --seed 3"):
        make_game(f"{tmp_path}/envs.py:make_walk", tmp_path / "walks", {"goal": 1, "seed": 3})


def create_controls(space, directory, text=None):
    env = gymnasium.make("CartPole-v1")
    env.action_space = space
    if text is not None:
        (directory / "keys.yaml").write_text(text)
    with closing(GymnasiumGame(env, directory / "unused")) as game:
        return Controls.from_game(game, None if text is None else directory / "keys.yaml")


@pytest.mark.parametrize(
    ("space", "text", "input_strengths", "expected_action"),
    [
        (spaces.Discrete(3, start=-1), None, {"left": 1}, -1),
        (spaces.Discrete(18), None, {"h": 1}, 17),
        (spaces.Discrete(2), None, {"stick_right": 0.2}, None),
        (spaces.Discrete(4), "idle: 3\nkeys: {Up: 1, up+space: 2, 7: 0}", {"up": 1, "space": 1}, 2),
        (spaces.Discrete(4), "idle: 3", {}, 3),
        (spaces.Box(-0.4, 0.4, (2,)), "keys: {a: [0.4, 0], b: [0.4, -0.4]}", {"a": 1, "b": 0.5}, [0.4, -0.2]),
        (spaces.Box(-np.inf, np.inf, (2,)), None, {"left": 1, "stick_up": 0.25}, [-1, 0.25]),
        (spaces.Box(-1, 1, ()), "keys: {up: 1, shift+up: 0.25}", {"up": 1, "shift": 1}, 0.25),
        (spaces.Box(1, 3, ()), None, {"left": 1, "right": 1}, 3),
        (spaces.MultiBinary(2), None, {"up": 1}, [0, 1]),
        (spaces.MultiDiscrete([3, 5]), None, {"right": 1, "stick_up": 0.5}, [2, 2]),
    ],
)
def test_controls_map_inputs_to_action_in_space(tmp_path, space, text, input_strengths, expected_action):
    actual_action = create_controls(space, tmp_path, text).select_action(input_strengths)
    assert actual_action is expected_action or (
        space.contains(actual_action) and np.allclose(actual_action, expected_action)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("keys: {lefft: 0}", "Did you mean left"),
        ("keys: {left: 2}", "from 0 to 1"),
        ("keys: {left: 0.5}", "integers"),
        ("idle: [0, 1]", "found 2"),
        ("rat: 3", "line 1: rat: unknown key"),
    ],
)
def test_controls_report_invalid_file(tmp_path, text, message):
    with pytest.raises(rb.UsageError, match=message):
        create_controls(spaces.Discrete(2), tmp_path, text)


@pytest.mark.parametrize(
    ("env", "message"), [("CartPol-v1", "Cannot make"), ("os:getcwd", "found a str"), ("nowhere:make", "be loaded")]
)
def test_play_rejects_invalid_environment_at_startup(tmp_path, env, message):
    cli_result = run_cli("play", env, tmp_path / "none")
    assert (cli_result.exit_code, message in cli_result.output) == (2, True)
