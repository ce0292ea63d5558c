"""The model of the clean-ups and maps that change steps. An action is (x, y, gripper)."""

import itertools
from dataclasses import replace

import numpy as np

from tests.model.model import ExpectedRejectionError, UnspecifiedError, get_observation, require_all_chunks

# Actions are integers, and the idle threshold is 5% of the typical motion. If every motion is below `MAX_MOTION`, only
# a motion of 0 is idle.
MAX_MOTION = 20
MAX_PIXEL = 248


def edit_parents(dataset, function):
    """Apply `function` to each parent episode of `dataset`.

    A chunk keeps its remaining steps, or is removed if empty.
    """
    require_all_chunks(dataset)
    edited_chunks = {}
    for chunks in dataset.parents.values():
        if any(chunk.final != get_observation(next_chunk.steps[0]) for chunk, next_chunk in itertools.pairwise(chunks)):
            raise UnspecifiedError("a map has removed steps between the chunks")
        steps = [step | {"chunk_id": chunk.id} for chunk in chunks for step in chunk.steps]
        parent, start = function(replace(chunks[-1], steps=steps)), 0
        for chunk in chunks:
            if not (steps := [step for step in parent.steps if step["chunk_id"] == chunk.id]):
                continue
            stop = start + len(steps)
            edited_chunk = replace(chunk, steps=steps, span=(start, stop), step_offset=None if chunk.is_chunk else 0)
            if stop < len(parent.steps):
                edited_chunks[chunk.id] = replace(edited_chunk, final=get_observation(parent.steps[stop]))
            else:
                ending = {key: getattr(parent, key) for key in ("final", "terminated", "truncated")}
                edited_chunks[chunk.id] = replace(edited_chunk, span=(start, None), **ending)
            start = stop
    return dataset.with_episodes(
        edited_chunks[episode.id] for episode in dataset.episodes if episode.id in edited_chunks
    )


def set_instructions(dataset, instructions):
    def relabel_episode(episode):
        if episode.number not in instructions:
            return episode
        return replace(episode, steps=[step | {"instruction": instructions[episode.number]} for step in episode.steps])

    if max(instructions) >= dataset.number_count:  # One instructions file applies to every subset of a dataset.
        raise ExpectedRejectionError("unknown episode number")
    if set(instructions).isdisjoint(dataset.numbers):
        raise ExpectedRejectionError("no instruction is for one of these episodes")
    return dataset.map_episodes(relabel_episode)


def scale_rewards(dataset, scale, shift):
    return dataset.map_steps(lambda step: {"reward": step["reward"] * scale + shift})


def map_gripper(dataset, function):
    values = [step["action"][2] for step in dataset.steps]
    low, high = min(values), max(values)
    if low == high:
        raise UnspecifiedError("the gripper is constant")
    return dataset.map_steps(lambda step: {"action": (*step["action"][:2], function(step["action"][2], low, high))})


def invert_gripper(dataset):
    return map_gripper(dataset, lambda value, low, high: low + high - value)


def binarize_gripper(dataset):
    def get_nearest_bound(value, low, high):
        if value - low == high - value:
            raise UnspecifiedError("the gripper is halfway")
        return low if value - low < high - value else high

    return map_gripper(dataset, get_nearest_bound)


def convert_to_deltas(dataset, dims, relative_to):
    def convert_episode(episode):
        steps = []
        for step, previous_step in zip(episode.steps, episode.steps[:1] + episode.steps, strict=False):
            (x, y, gripper), reference_position = (
                step["action"],
                step["state"] if relative_to else previous_step["action"],
            )
            steps.append(step | {"action": (x - reference_position[0], y - reference_position[1], gripper)})
        return replace(episode, steps=steps)

    assert dims == "0-1"
    return dataset.map_episodes(convert_episode) if relative_to else edit_parents(dataset, convert_episode)


def keep_steps(episode, indices, combine=None):
    """Return `episode` with only the steps at `indices`.

    A dropped step's reward is added to the preceding kept step, or to the first kept step if none precedes it.
    """
    steps = []
    for index, stop in zip(indices, [*indices[1:], len(episode.steps)], strict=True):
        covered_steps = episode.steps[index if steps else 0 : stop]
        step = episode.steps[index] | {"reward": sum(step["reward"] for step in covered_steps)}
        if combine == "sum":
            x, y = (sum(step["action"][dimension] for step in covered_steps) for dimension in (0, 1))
            step["action"] = (x, y, covered_steps[-1]["action"][2])
        steps.append(step)
    return replace(episode, steps=steps)


def find_moving_steps(episode, delta_dims):
    """Return the indices of the steps of `episode` that command motion, or of all steps if none does."""
    indices = []
    for index, step in enumerate(episode.steps):
        if delta_dims == "none":  # The first position has no predecessor, so it is compared with the second.
            idle_action = episode.steps[index - 1 if index else min(1, len(episode.steps) - 1)]["action"]
        else:
            idle_action = (0, 0, episode.steps[max(index - 1, 0)]["action"][2])
        motion = max(abs(value - idle_value) for value, idle_value in zip(step["action"], idle_action, strict=True))
        if motion >= MAX_MOTION:
            raise UnspecifiedError("a small motion may count as idle")
        if motion:
            indices.append(index)
    return indices or list(range(len(episode.steps)))


def trim_idle(dataset, delta_dims):
    def trim_episode(episode):
        indices = find_moving_steps(episode, delta_dims)
        return keep_steps(episode, range(indices[0], indices[-1] + 1))

    return edit_parents(dataset, trim_episode)


def drop_noops(dataset, delta_dims, combine):
    return edit_parents(dataset, lambda episode: keep_steps(episode, find_moving_steps(episode, delta_dims), combine))


def keep_every_nth_step(dataset, n, delta_dims, combine):
    subsampled_dataset = edit_parents(
        dataset, lambda episode: keep_steps(episode, range(0, len(episode.steps), n), combine)
    )
    return replace(subsampled_dataset, fps=dataset.fps / n)


# Each function for `Dataset.map` is followed by its model.


def negate_rewards(episode):
    episode.steps["reward"] = -episode.steps["reward"]
    return episode


def predict_negated_rewards(dataset):
    return scale_rewards(dataset, -1, 0)


def modify_observations(episode):
    observation = episode.steps["observation"]
    observation["state"] = observation["state"] + np.float32(1)
    cameras = observation.get("images", observation)
    if "image" in cameras:
        cameras["image"] = MAX_PIXEL - np.array(cameras["image"])
    return episode


def predict_modified_observations(dataset):
    def change_observation(step):
        frame = None if step["frame"] is None else MAX_PIXEL - step["frame"]
        return {"state": tuple(value + 1 for value in step["state"]), "frame": frame}

    modified_dataset = dataset.map_steps(change_observation)
    return modified_dataset.map_episodes(
        lambda episode: (
            episode if isinstance(episode.final, str) else replace(episode, final=change_observation(episode.final))
        )
    )


def drop_first_step(episode):
    return episode[1:] if len(episode) > 2 else episode


def predict_drop_first_step(dataset):
    def drop_step(episode):
        if len(episode.steps) + (episode.final != "absent") <= 2:
            return episode
        return replace(episode, steps=episode.steps[1:], step_offset=None if episode.is_chunk else 0)

    return dataset.map_episodes(drop_step)


def drop_last_step(episode):
    return episode[:-1] if len(episode) > 1 else episode


def predict_drop_last_step(dataset):
    def drop_step(episode):
        if episode.final != "absent":
            return replace(episode, final="absent", truncated=episode.truncated or not episode.terminated)
        if len(episode.steps) == 1:
            return episode
        return replace(episode, steps=episode.steps[:-1], terminated=False, truncated=True)

    return dataset.map_episodes(drop_step)


MAPS = {
    negate_rewards: predict_negated_rewards,
    modify_observations: predict_modified_observations,
    drop_first_step: predict_drop_first_step,
    drop_last_step: predict_drop_last_step,
}
