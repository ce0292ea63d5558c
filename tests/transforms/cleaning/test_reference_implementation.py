"""Each operation, and each pair of operations, compared with a reference implementation that loops over steps."""

import itertools
import math

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.testing import assert_source_contract
from tests.support.idle_episodes import make_idle_source


class ReferenceDataset:
    """The operations of `Dataset`, under the same method names, implemented on lists of step dicts.

    `episodes` maps an episode number to its steps with actions, a list of at most one padding step, and its fields.
    """

    def __init__(self, dataset, action_kind):
        self.episodes, self.is_delta, self.fps = {}, action_kind == "delta", dataset.schema.fps
        for episode_number, episode, final_observation_kind in zip(
            dataset.source.info.episodes.numbers, dataset, dataset.source.info.headers["final"], strict=True
        ):
            columns = {path: column.copy() for path, column in flatten_tree(episode.steps).items()}
            steps = [
                {path: column[step_index] for path, column in columns.items()} for step_index in range(len(episode))
            ]
            action_count = len(steps) - (final_observation_kind != ABSENT)
            self.episodes[episode_number] = steps[:action_count], steps[action_count:], flatten_tree(episode.metadata)

    def list_steps(self):
        return [step for steps, _, _ in self.episodes.values() for step in steps]

    def summarize_episodes(self):
        return [
            (episode_number, len(steps), len(padding_steps), episode_fields)
            for episode_number, (steps, padding_steps, episode_fields) in self.episodes.items()
        ]

    def get_column(self, path):
        return [step[path] for steps, padding_steps, _ in self.episodes.values() for step in (*steps, *padding_steps)]

    def exclude(self, episode_numbers):
        self.episodes = {
            episode_number: episode
            for episode_number, episode in self.episodes.items()
            if episode_number not in episode_numbers
        }

    def top_return(self, fraction):
        ranked_numbers = sorted(
            self.episodes, key=lambda episode_number: -sum(step["reward"] for step in self.episodes[episode_number][0])
        )
        self.exclude(ranked_numbers[math.ceil(fraction * len(ranked_numbers)) :])

    def with_instructions(self, texts):
        for episode_number in texts.keys() & self.episodes.keys():
            for step in (*self.episodes[episode_number][0], *self.episodes[episode_number][1]):
                step["language_instruction"] = texts[episode_number]

    def invert_gripper(self):
        for step in self.list_steps():
            step["action"][-1] = 1 - step["action"][-1]

    def binarize_gripper(self):
        for step in self.list_steps():
            step["action"][-1] = step["action"][-1] > 0.5

    def scale_rewards(self, scale, shift):
        for step in self.list_steps():
            step["reward"] = step["reward"] * scale + shift

    def to_deltas(self, dims):
        self.is_delta = True
        for steps, _, _ in self.episodes.values():
            for step_index in reversed(range(len(steps))):
                steps[step_index]["action"][dims] -= steps[max(step_index - 1, 0)]["action"][dims]

    def compute_motion_flags(self, steps):
        actions = [step["action"] for step in steps]
        previous_actions = [actions[0 if self.is_delta else 1], *actions[:-1]]
        return [
            action[2] != previous_action[2]
            or np.abs(action[:2] - (0 if self.is_delta else previous_action[:2])).max() > 1e-9
            for action, previous_action in zip(actions, previous_actions, strict=True)
        ]

    def trim_idle(self):
        self.filter_steps(
            lambda steps: [
                any(motion_flags[: step_index + 1]) and any(motion_flags[step_index:])
                for motion_flags in [self.compute_motion_flags(steps)]
                for step_index in range(len(motion_flags))
            ]
        )

    def drop_noops(self):
        self.filter_steps(self.compute_motion_flags)

    def every(self, stride, combine):
        self.filter_steps(
            lambda steps: [step_index % stride == 0 for step_index in range(len(steps))],
            combine == "sum",
            removes_time_gaps=False,
        )
        self.fps /= stride

    def filter_steps(self, compute_keep_mask, sums_deltas=False, removes_time_gaps=True):
        for steps, padding_steps, _ in self.episodes.values():
            kept_steps, leading_reward, dropped_time = [], 0, 0
            times = [step["timestamp"] for step in (*steps, *padding_steps, steps[-1])]
            for step_index, (step, is_kept) in enumerate(zip(steps, compute_keep_mask(steps), strict=True)):
                step["timestamp"] -= dropped_time
                if removes_time_gaps and not is_kept:
                    dropped_time += times[step_index + 1] - times[step_index]
                if is_kept:
                    kept_steps.append(
                        step
                        | {"is_first": not kept_steps, "reward": step["reward"] + (0 if kept_steps else leading_reward)}
                    )
                elif not kept_steps:
                    leading_reward += step["reward"]
                else:
                    last_kept_step = kept_steps[-1]
                    last_kept_step["reward"] += step["reward"]
                    last_kept_step["discount"] *= step["discount"]
                    last_kept_step["is_last"] |= step["is_last"]
                    last_kept_step["next_observation/step"] = step["next_observation/step"]
                    if sums_deltas:
                        last_kept_step["action"] = np.append(
                            last_kept_step["action"][:2] + step["action"][:2], step["action"][2]
                        )
            for step in padding_steps:
                step["timestamp"] -= dropped_time
            for step_index, step in enumerate([*kept_steps, *padding_steps]):
                step["frame_index"] = step_index
            steps[:] = kept_steps


def create_arguments(name, reference):
    return {
        "exclude": {"numbers": list(reference.episodes)[1:3]},
        "top_return": {"share": 0.7},
        "with_instructions": {
            "instructions": {episode_number: f"lift {episode_number}" for episode_number in range(1, 8)}
        },
        "scale_rewards": {"scale": 2, "shift": -1},
        "to_deltas": {"dims": [0, 1]},
        "every": {"n": 3, "combine": "sum" if reference.is_delta else None},
    }.get(name, {})


OPERATION_NAMES = (
    *("exclude", "top_return", "with_instructions", "invert_gripper", "binarize_gripper", "scale_rewards"),
    *("to_deltas", "trim_idle", "drop_noops", "every"),
)
OPERATION_SEQUENCES = [*itertools.product(OPERATION_NAMES), *itertools.product(OPERATION_NAMES, repeat=2)]


@pytest.mark.parametrize("action_kind", ["absolute", "delta"])
@pytest.mark.parametrize("names", OPERATION_SEQUENCES, ids="-".join)
def test_operations_match_reference_implementation(names, action_kind):
    dataset = rb.Dataset(make_idle_source(action_kind, seed=OPERATION_SEQUENCES.index(names)))
    reference = ReferenceDataset(dataset, action_kind)
    for name in names:
        keywords = create_arguments(name, reference)
        extra_keywords = {"combine": "keep"} if name == "drop_noops" else {}
        dataset = getattr(dataset, name)(**keywords, **extra_keywords)
        getattr(reference, name)(*keywords.values())
    assert dataset.schema.fps == reference.fps
    actual_dataset = ReferenceDataset(dataset, action_kind)
    assert actual_dataset.summarize_episodes() == reference.summarize_episodes()
    for path in reference.list_steps()[0]:
        actual, expected = actual_dataset.get_column(path), reference.get_column(path)
        assert actual == expected if path == "language_instruction" else np.allclose(actual, expected, 0, 1e-9), path
    if len(names) == 1:
        assert_source_contract(dataset.source)
