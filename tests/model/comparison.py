"""Assertions that a dataset, as a reader returns it, agrees with the model."""

from dataclasses import replace

import numpy as np

from tests.model.initial_datasets import PIXEL_STEP

STEP_KEYS = ("state", "frame", "action", "reward", "instruction")


def describe_episode(episode):
    """Return the model of `episode` as a dict with a list for each step key.

    A reader returns a subset of these keys.
    """
    is_recorded = not isinstance(episode.final, str)
    final_observation = episode.final if is_recorded else {"state": (0, 0, 0), "frame": 0}
    return {key: [step[key] for step in episode.steps] for key in STEP_KEYS} | {
        "step_tags": [step["tags"] for step in episode.steps],
        "final": "recorded" if is_recorded else episode.final,
        "final_state": [final_observation["state"]] * (episode.final != "absent"),
        "final_frame": [final_observation["frame"]] * (episode.final != "absent"),
        "return": episode.total_reward,
        "length": len(episode.steps),
        **{key: getattr(episode, key) for key in ("terminated", "truncated", "split", "number", "tags")},
    }


def normalize_value(key, value, camera):
    if key in ("state", "final_state", "action"):
        return [tuple(row) for row in np.asarray(value).tolist()]
    if key in ("frame", "final_frame"):
        return [read_pixel_value(np.asarray(frame), camera) for frame in value]
    if key == "reward":
        return np.ravel(value).tolist()
    if key == "instruction":
        return [text.decode() if isinstance(text, bytes) else text for text in value]
    return value


def read_pixel_value(frame, camera):
    if camera == "video":
        return round(frame.mean() / PIXEL_STEP) * PIXEL_STEP
    assert frame.min() == frame.max(), f"expected a frame with one value, got {frame.min()} to {frame.max()}"
    return int(frame.min())


def assert_same_episodes(actual_episodes, expected, reader):
    """Assert that each dict in `actual_episodes` matches its episode in the model `expected`, for the keys it has."""
    expected_count = len(expected.episodes)
    assert len(actual_episodes) == expected_count, (
        f"{reader}: got {len(actual_episodes)} episodes, expected {expected_count}"
    )
    for index, (actual, episode) in enumerate(zip(actual_episodes, expected.episodes, strict=True)):
        assert ("frame" in actual) == bool(expected.camera), f"{reader}: expected the camera {expected.camera}"
        description = describe_episode(episode) | {"fps": expected.fps}
        for key, raw_value in actual.items():
            value = normalize_value(key, raw_value, expected.camera)
            assert value == description[key], (
                f"{reader}: {key} of episode {index}: {value}, expected {description[key]}"
            )


def matches_statistics(statistics, actions):
    return all(
        np.allclose(statistics[name], getattr(np.array(actions, np.float64), name)(axis=0), atol=1e-4)
        for name in ("min", "max", "mean", "std")
    )


def assert_parents_in_one_split(splits):
    """Assert that no parent episode occurs in two of `splits`, each of which is a list of episodes."""
    parents = [parent for split_episodes in splits for parent in {episode.parent for episode in split_episodes}]
    assert len(parents) == len(set(parents)), (
        f"a parent episode is in two of {[[episode.id for episode in episodes] for episodes in splits]}"
    )


def flatten_fields(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {
        path: value for key, node in tree.items() for path, value in flatten_fields(node, f"{prefix}{key}/").items()
    }


def describe_rlds_episode(steps, fields, tag_names=frozenset()):
    """Return the description of an episode from its RLDS `steps` columns and episode `fields`, both keyed by path."""
    (final_observation_kind,) = normalize_value("instruction", [fields["ending/final_observation"]], None)
    length = len(steps["action"]) - (final_observation_kind != "absent")
    assert not np.any(steps["action"][length:]), "the padding step has an action"
    assert not np.any(steps["reward"][length:]), "the padding step has a reward"
    indices = range(len(steps["action"]))
    assert list(steps["is_first"]) == [index == 0 for index in indices]
    assert list(steps["is_last"]) == [index == indices[-1] for index in indices]
    assert list(steps["is_terminal"]) == [index == length and fields["ending/terminated"] for index in indices]
    description = {
        "action": steps["action"][:length],
        "reward": steps["reward"][:length],
        "final": final_observation_kind,
        "terminated": fields["ending/terminated"],
        "truncated": fields["ending/truncated"],
    }
    observations = {path: column for path, column in steps.items() if path.startswith("observation")}
    state = observations.get(
        "observation/state", next(column for column in observations.values() if np.ndim(column[0]) == 1)
    )
    description |= {"state": state[:length], "final_state": state[length:]}
    for column in observations.values():
        if np.ndim(column[0]) == 3:
            frames = np.asarray(column)
            description |= {"frame": frames[:length], "final_frame": frames[length:]}
    if "language_instruction" in steps:
        description["instruction"] = steps["language_instruction"][:length]
    if tag_names:
        flags = {name: steps[f"tags/{name}"] for name in tag_names if f"tags/{name}" in steps}
        description["step_tags"] = [{name for name in flags if flags[name][index]} for index in range(length)]
        description["tags"] = {name for name in tag_names if fields.get(f"episode_metadata/tags/{name}")}
    return description


def list_episode_ids(dataset):
    return dataset.table()["episode_id"].to_pylist()


def assert_episodes_match_model(dataset, expected, has_instructions=True):
    """Assert that the episodes of `dataset` match the model `expected`. Return each one's step columns and fields."""
    assert len(dataset) == len(expected.episodes), f"got {len(dataset)} episodes, expected {len(expected.episodes)}"
    assert dataset.schema.fps == (expected.fps if expected.declares_fps else None), f"the rate is {dataset.schema.fps}"
    split_sizes = {name: episode_count for name, episode_count in dataset.splits.items() if episode_count}
    assert split_sizes == {name: len(split_episodes) for name, split_episodes in expected.splits.items()}, (
        f"the splits are {split_sizes}"
    )
    rows = dataset.table().to_pylist()
    episodes = [(flatten_fields(episode.steps), flatten_fields(episode.metadata)) for episode in dataset]
    descriptions = [
        describe_rlds_episode(steps, fields, expected.tag_names)
        | {"number": row["episode"], "split": row["split"], "return": row["return"], "length": row["length"]}
        for (steps, fields), row in zip(episodes, rows, strict=True)
    ]
    assert_same_episodes(descriptions, expected, "rb")
    ids = [fields["episode_id"] for _, fields in episodes]
    assert ids == [row["episode_id"] for row in rows]
    assert len(set(ids)) == len(ids), f"ids are repeated: {ids}"
    for row, description, episode in zip(rows, descriptions, expected.episodes, strict=True):
        assert episode.id in (None, row["episode_id"]), f"the id {episode.id} became {row['episode_id']}"
        if has_instructions:
            assert "instruction" in description, "the instructions are lost"
            assert row["instruction"] == episode.steps[0]["instruction"], f"the table shows {row['instruction']!r}"
    return episodes


def assert_dataset_matches_model(dataset, expected, is_stored=False):
    """Assert that `dataset` matches the model `expected`. Return the model with the IDs that the product assigned."""
    episodes = assert_episodes_match_model(dataset, expected)
    episode_ids = [fields["episode_id"] for _, fields in episodes]
    assert_derived_metadata(dataset.metadata, episodes, expected)
    if is_stored:  # Per-episode totals are recomputed when a dataset is written, but not in a view.
        assert_episode_totals(episodes, expected)
    return expected.with_episodes(
        replace(episode, id=episode_id) for episode, episode_id in zip(expected.episodes, episode_ids, strict=True)
    )


def assert_derived_metadata(metadata, episodes, expected):
    """Assert that the counts, totals, statistics and task tables in `metadata` describe the current `episodes`."""
    instructions = {step["instruction"] for step in expected.steps}
    if tasks := metadata.get("tasks"):  # A chunk's final observation may have an instruction that no action has.
        instructions |= {steps["language_instruction"][-1] for steps, _ in episodes} & {*tasks.values()}
    totals = {
        "total": len(expected.steps),
        "total_frames": len(expected.steps),
        "total_episodes": len(expected.episodes),
        "total_tasks": len(instructions),
        "fps": expected.fps,
    }
    for entries in (metadata, metadata.get("info", {})):
        for key in totals.keys() & entries.keys():
            assert entries[key] == totals[key], f"metadata: {key} is {entries[key]}, expected {totals[key]}"
    if "action" in metadata.get("stats", {}):
        # LeRobot data with several splits has the statistics of the split at its root.
        candidates = [
            expected,
            expected.with_episodes(expected.splits.get("train", next(iter(expected.splits.values())))),
        ]
        statistics = metadata["stats"]["action"]
        assert any(
            matches_statistics(statistics, [step["action"] for step in candidate.steps]) for candidate in candidates
        ), f"metadata: the statistics {statistics} are not those of the actions"
    if tasks:
        assert sorted(tasks.values()) == sorted(instructions), f"metadata: the tasks are {tasks}"
    for (steps, _), episode in zip(episodes, expected.episodes, strict=True):
        if tasks and "task_index" in steps:
            texts = [tasks[str(index)] for index in steps["task_index"][: len(episode.steps)]]
            assert texts == [step["instruction"] for step in episode.steps], f"task_index resolves to {texts}"


def assert_episode_totals(episodes, expected):
    for (_, fields), episode in zip(episodes, expected.episodes, strict=True):
        for key, value in {"num_samples": len(episode.steps), "rewards_sum": episode.total_reward}.items():
            actual = fields.get(f"episode_metadata/{key}", value)
            assert actual == value, f"episode_metadata/{key} is {actual}, expected {value}"
