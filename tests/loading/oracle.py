"""A naive reference implementation of each sample type, which builds one sample at a time."""

from collections import Counter

import numpy as np

from rlds_builders.episodes.schema import flatten_tree


class OracleEpisode:
    """An episode, read only through the public API."""

    def __init__(self, episode):
        self.steps = {path: np.asarray(column) for path, column in flatten_tree(episode.steps).items()}
        self.length = len(episode)
        self.final_observation = episode["ending/final_observation"]
        self.terminated = episode["ending/terminated"]
        self.action_count = self.length - (self.final_observation != "absent")
        self.observation_count = self.length - (self.final_observation == "filler")

    def get_value(self, path, t, frame_stack=None, is_valid=True):
        column = self.steps[path]
        if frame_stack and path.split("/")[0] == "observation":
            return np.stack(
                [
                    self.get_value(path, max(0, stacked_step), None, is_valid)
                    for stacked_step in range(t - frame_stack + 1, t + 1)
                ]
            )
        return column[t] if is_valid else np.zeros_like(column[0])


def iter_steps(dataset, include_padding=False, frame_stack=None):
    for episode in map(OracleEpisode, dataset):
        for t in range(episode.length if include_padding else episode.action_count):
            yield {path: episode.get_value(path, t, frame_stack) for path in episode.steps}


def compute_return_to_go(episode, first_step, gamma):
    discounted_return = 0.0
    for t in reversed(range(first_step, episode.action_count)):
        discounted_return = (
            float(episode.steps["reward"][t]) + gamma * float(episode.steps["discount"][t]) * discounted_return
        )
    return np.float32(discounted_return)


def iter_transitions(dataset, n_step=1, gamma=0.99, frame_stack=None, include_extras=False, goal=None):
    """Yield the expected transitions of `dataset`.

    `include_extras` adds next_action, returns_to_go and timestep. `goal` is "current", "final" or None.
    """
    for episode in map(OracleEpisode, dataset):
        has_stored_next = "next_observation" in episode.steps
        transition_count = episode.action_count - (
            episode.final_observation == "absent" and not episode.terminated and not has_stored_next
        )
        for t in range(transition_count):
            reward, discount = 0.0, 1.0
            for last_step in range(t, min(t + n_step, transition_count)):
                step_discount = (
                    0
                    if episode.terminated and last_step == transition_count - 1
                    else float(episode.steps["discount"][last_step])
                )
                reward += discount * float(episode.steps["reward"][last_step])
                discount *= gamma * step_discount
                if not step_discount:
                    break
            if has_stored_next:
                next_observation = episode.steps["next_observation"][last_step]
                if frame_stack:
                    next_observation = np.stack(
                        [*episode.get_value("observation", last_step, frame_stack)[1:], next_observation]
                    )
            else:
                next_observation = episode.get_value(
                    "observation", last_step + 1, frame_stack, last_step + 1 < episode.length
                )
            sample = {
                "observation": episode.get_value("observation", t, frame_stack),
                "action": episode.get_value("action", t),
                "reward": np.float32(reward),
                "discount": np.float32(discount),
                "terminal": np.bool_(not step_discount),
                "next_observation": next_observation,
            }
            if include_extras:
                sample["next_action"] = episode.get_value(
                    "action", last_step + 1, None, last_step + 1 < episode.action_count
                )
                sample["next_action_mask"] = np.bool_(last_step + 1 < episode.action_count)
                sample |= {"returns_to_go": compute_return_to_go(episode, t, gamma), "timestep": np.int64(t)}
            if goal:
                goal_step = t if goal == "current" else episode.observation_count - 1
                sample |= {
                    "goal": episode.get_value("observation", goal_step, frame_stack),
                    "steps_to_goal": np.int64(goal_step - t),
                }
            yield sample


def iter_windows(
    dataset, size, stride=1, pad="left", action_chunk=None, include_padding=False, frame_stack=None, fill="zeros"
):
    def apply_fill(timesteps, step_count):
        return [(min(max(t, 0), step_count - 1), True) for t, _ in timesteps] if fill == "edge" else timesteps

    for episode in map(OracleEpisode, dataset):
        step_count = episode.length if include_padding else episode.action_count
        first_steps_by_pad = {
            "left": reversed(range(step_count - size, -size, -stride)),
            "right": range(0, step_count, stride),
            None: range(0, step_count - size - (action_chunk or 1) + 2, stride),
        }
        for first_step in first_steps_by_pad[pad]:
            timesteps = [(t, 0 <= t < step_count) for t in range(first_step, first_step + size)]
            mask, timesteps = np.array([is_valid for _, is_valid in timesteps]), apply_fill(timesteps, step_count)
            window = {
                path: np.stack([episode.get_value(path, t, frame_stack, is_valid) for t, is_valid in timesteps])
                for path in episode.steps
            }
            rewards = episode.steps["reward"][: episode.action_count].astype(np.float64)
            window["returns_to_go"] = np.array([rewards[t:].sum() * is_valid for t, is_valid in timesteps], np.float32)
            window["timestep"] = np.array([t * is_valid for t, is_valid in timesteps])
            window["mask"] = mask
            if action_chunk:
                chunk_timesteps = [
                    (t, t < episode.action_count)
                    for t in range(first_step + size - 1, first_step + size - 1 + action_chunk)
                ]
                window["action"] = np.stack(
                    [
                        episode.get_value("action", t, None, is_valid)
                        for t, is_valid in apply_fill(chunk_timesteps, episode.action_count)
                    ]
                )
                window["action_mask"] = np.array([is_valid for _, is_valid in chunk_timesteps])
            yield window


def format_samples(samples, dtype, image_paths=()):
    """Yield `samples` with floats cast to `dtype`, and with the images at `image_paths` in channels-first order."""
    for sample in samples:
        sample = sample | {path: np.moveaxis(sample[path], -1, -3) for path in image_paths}
        yield {path: value.astype(dtype) if value.dtype.kind == "f" else value for path, value in sample.items()}


def zero_extend_samples(samples_by_name):
    """Yield the samples of the datasets in `samples_by_name`, with every entry zero-extended to its max width."""
    first_samples = [samples[0] for samples in samples_by_name.values()]
    for name, samples in samples_by_name.items():
        for sample in samples:
            extended_sample = {"dataset_name": name}
            for path in {path for first_sample in first_samples for path in first_sample}:
                first_values = [first_sample[path] for first_sample in first_samples if path in first_sample]
                extended_sample[path] = np.zeros(
                    max(value.shape for value in first_values), np.result_type(*first_values)
                )
                width = sample[path].shape[-1:] if path in sample else (0,)
                if path in sample:
                    extended_sample[path][..., *map(slice, width)] = sample[path]
                if len({value.shape for value in first_values}) > 1:
                    extended_sample[f"pad_mask/{path}"] = np.arange(extended_sample[path].shape[-1]) < width[0]
                elif len(first_values) < len(first_samples):
                    extended_sample[f"pad_mask/{path}"] = np.bool_(path in sample)
            yield extended_sample


def iter_samples(batches):
    for batch in map(flatten_tree, batches):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def assert_same_samples(actual, expected, tolerance=0):
    actual, expected = list(actual), list(expected)
    assert len(actual) == len(expected)
    for actual_sample, expected_sample in zip(actual, expected, strict=True):
        assert sorted(actual_sample) == sorted(expected_sample)
        for path, value in expected_sample.items():
            if np.asarray(value).dtype.kind == "f" and tolerance:
                assert (actual_sample[path].dtype, actual_sample[path].shape) == (value.dtype, value.shape), path
                np.testing.assert_allclose(actual_sample[path], value, tolerance, tolerance, err_msg=path)
            else:
                np.testing.assert_array_equal(actual_sample[path], value, err_msg=path, strict=True)


def assert_same_batches(actual, expected):
    assert_same_samples(map(flatten_tree, actual), map(flatten_tree, expected))


def count_samples(batches):
    """Return a `Counter` of the samples in `batches`, for comparisons that ignore order."""
    return Counter(
        b"".join(np.asarray(sample[path]).tobytes() for path in sorted(sample)) for sample in iter_samples(batches)
    )
