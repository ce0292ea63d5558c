"""Detection of idle steps."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.idle_detection import IdleDetector, count_idle_ends
from tests.support.dataset_scan import scan_dataset
from tests.support.idle_episodes import generate_actions


def detect_idle_steps(actions, states=None):
    states = states or [np.zeros(len(episode_actions)) for episode_actions in actions]
    source = scan_dataset(
        rb.from_episodes(
            {"observation": episode_states, "action": episode_actions}
            for episode_actions, episode_states in zip(actions, states, strict=True)
        )
    )
    detector = IdleDetector.from_sample(source.schema, source.info.headers, source.read)
    return detector.is_delta.tolist(), detector.compute_idle_mask(
        np.concatenate(actions), source.info.headers["length"]
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scale", [0.01, 1, 500])
@pytest.mark.parametrize("is_delta", [True, False])
def test_idle_detector_finds_pauses_at_any_scale_with_noise(is_delta, scale, seed):
    rng, actions, expected_idle_masks = np.random.default_rng(seed), [], []
    for _ in range(6):
        action, is_idle = generate_actions(rng)
        arm_actions = np.column_stack([action[:, :2], np.zeros(len(action))])  # The third joint is never used.
        arm_actions = arm_actions if is_delta else rng.uniform(-1, 1, 3) + arm_actions.cumsum(axis=0)
        actions.append(np.column_stack([scale * (arm_actions + rng.normal(0, 2e-5, arm_actions.shape)), action[:, 2]]))
        expected_idle_masks.append(is_idle)
    delta_flags, is_idle = detect_idle_steps(actions)
    assert delta_flags == [is_delta] * 3 + [False]
    assert is_idle.tolist() == np.concatenate(expected_idle_masks).tolist()


def test_idle_detector_treats_constant_velocity_as_motion():
    action = np.repeat([[0, 0], [0.01, 0], [0, -0.01], [-0.01, 0.01]], 10, axis=0)
    assert detect_idle_steps([action])[1].tolist() == [True] * 10 + [False] * 30


def test_idle_detector_uses_state_to_distinguish_deltas_from_positions():
    sine_actions = np.sin(np.arange(200)[:, None] / [15, 23])
    assert detect_idle_steps([sine_actions], [sine_actions.cumsum(axis=0) - sine_actions])[0] == [True, True]
    assert detect_idle_steps([sine_actions], [np.roll(sine_actions, 1, axis=0)])[0] == [False, False]


def test_idle_detector_treats_gripper_change_and_nan_as_motion():
    action = np.float32([[0, 0], [0, 0], [0, 1], [0, 1], [np.nan, 1], [0.3, 1], [-0.2, 1], [0.1, 1]])
    assert detect_idle_steps([action])[1].tolist() == [True, True, False, True, False, False, False, False]


def test_count_idle_ends_counts_leading_and_trailing_steps():
    idle_counts = count_idle_ends(np.array([1, 0, 1, 1, 1, 1, 0], bool), np.array([4, 0, 2, 1]))
    assert np.array(idle_counts).tolist() == [[1, 0, 2, 0], [2, 0, 2, 0]]
