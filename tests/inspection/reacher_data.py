"""Synthetic episodes of a two-link arm that reaches for a ball, with two cameras.

docs/report.png and docs/view.png show this data.
"""

import numpy as np
from PIL import Image, ImageDraw

from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Field, Schema
from tests.support.datasets import make_source_from_rollouts

BALL_COLORS = {"red": "#e5484d", "green": "#30a46c", "yellow": "#f5b70a"}
TIME_LIMIT = 70


def make_reacher_source(episode_count, image_size=64, seed=0):
    rng = np.random.default_rng(seed)
    camera_field = Field("uint8", (image_size, image_size, 3), image=True)
    declared_schema = Schema({"observation/top": camera_field, "observation/wrist": camera_field})
    return make_source_from_rollouts(
        [_simulate_rollout(f"reach-{index}", image_size, rng) for index in range(episode_count)], declared_schema
    )


def _simulate_rollout(name, image_size, rng):
    color = str(rng.choice(list(BALL_COLORS)))
    goal_angles, joint_angles = rng.uniform([0.2, 0.5], [1.6, 1.9]), rng.normal([0, 0.4], 0.25)
    ball_position, velocity, gain = _compute_joint_positions(goal_angles)[-1], np.zeros(2), rng.uniform(0.7, 2.2)
    poses, velocities, actions, rewards = [joint_angles], [velocity], [], []
    while len(actions) < TIME_LIMIT and (not rewards or rewards[-1] < 1):
        actions.append(np.clip(gain * (goal_angles - joint_angles) - velocity + rng.normal(0, 0.12, 2), -1, 1))
        velocity = 0.85 * velocity + 0.15 * actions[-1]
        joint_angles = joint_angles + 0.07 * velocity
        distance = np.linalg.norm(_compute_joint_positions(joint_angles)[-1] - ball_position)
        rewards.append(1.0 if distance < 0.04 else -0.1 * distance)
        poses.append(joint_angles)
        velocities.append(velocity)
    steps = {
        "observation/joints": np.float32(poses),
        "observation/velocity": np.float32(velocities),
        "observation/hand": np.float32([_compute_joint_positions(pose)[-1] for pose in poses]),
        "observation/top": np.stack(
            [_render_image(pose, ball_position, color, (0.05, 0.35), 2, image_size) for pose in poses]
        ),
        "observation/wrist": np.stack(
            [
                _render_image(pose, ball_position, color, _compute_joint_positions(pose)[-1], 1, image_size)
                for pose in poses
            ]
        ),
        "action": np.float32(actions),
        "reward": np.float32(rewards),
        "language_instruction": columns.to_object_array([f"touch the {color} ball"] * len(poses)),
    }
    return Rollout(name, len(poses), RECORDED, steps, {}, terminated=rewards[-1] == 1, truncated=rewards[-1] < 1)


def _compute_joint_positions(joints):
    angles = np.cumsum(joints)
    return np.cumsum([[0, 0], *(0.48 * np.stack([np.cos(angles), np.sin(angles)], axis=1))], axis=0)


def _render_image(joints, ball, color, center, span, image_size):
    image = Image.new("RGB", (2 * image_size, 2 * image_size), "#ece7dd")
    draw, scale = ImageDraw.Draw(image), 2 * image_size / span

    def to_pixel(point):
        return tuple(image_size + (np.array(point) - center) * [scale, -scale])

    for offset in np.arange(-2, 2, 0.2):
        draw.line([to_pixel((offset, -2)), to_pixel((offset, 2))], "#dcd5c7", 2)
        draw.line([to_pixel((-2, offset)), to_pixel((2, offset))], "#dcd5c7", 2)
    draw.circle(to_pixel(ball), 0.075 * scale, BALL_COLORS[color])
    draw.line(list(map(to_pixel, _compute_joint_positions(joints))), "#55627a", round(0.085 * scale))
    for point, radius in zip(_compute_joint_positions(joints), (0.11, 0.07, 0.055), strict=True):
        draw.circle(to_pixel(point), radius * scale, "#2b3445")
        draw.circle(to_pixel(point), 0.02 * scale, "#c9d1e0")
    return np.asarray(image.reduce(2))
