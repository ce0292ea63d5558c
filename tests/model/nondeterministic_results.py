"""Checks for operations in which the product chooses the episodes or their order.

Each `validate_*` function asserts that the choice is valid, and returns the model with that choice.
"""

from dataclasses import replace

from tests.model import model
from tests.model.comparison import assert_parents_in_one_split, list_episode_ids

VALIDATION_SPLITS = ("val", "valid")


def find_episodes(dataset, expected):
    """Return the episode of the model `expected` that has the ID of each episode of `dataset`."""
    episodes_by_id = {episode.id: episode for episode in expected.episodes}
    episode_ids = list_episode_ids(dataset) if len(dataset) else []
    assert set(episode_ids) <= episodes_by_id.keys(), (
        f"got the ids {episode_ids}, expected some of {list(episodes_by_id)}"
    )
    return [episodes_by_id[episode_id] for episode_id in episode_ids]


def assert_subset_fraction(subset, dataset, fraction):
    """Assert that `subset` has `fraction` of the parent episodes of `dataset`, to within one episode."""
    parent_count, total_count = len({episode.parent for episode in subset}), len(dataset.parents)
    assert dataset.has_duplicate_episodes or abs(parent_count - fraction * total_count) < 1, (
        f"got {parent_count} of {total_count}, expected {fraction:.0%}"
    )


def validate_partition(datasets, expected, fractions, is_random):
    """Return the model of each of the disjoint `datasets`, which have about `fractions` of the episodes."""
    subsets = [find_episodes(dataset, expected) for dataset in datasets]
    ids, all_ids = (
        [episode.id for subset in subsets for episode in subset],
        [episode.id for episode in expected.episodes],
    )
    assert len(ids) == len(set(ids)), f"the parts overlap: {ids}"
    assert sum(fractions) < 1 or len(ids) == len(all_ids), f"got {ids}, expected all of {all_ids}"
    assert_parents_in_one_split(subsets)
    for subset, fraction in zip(subsets, fractions, strict=True):
        assert subset == [episode for episode in expected.episodes if episode in subset], "a part is reordered"
        assert_subset_fraction(subset, expected, fraction)
    parents = list(dict.fromkeys(episode.parent for subset in subsets for episode in subset))
    is_in_order = parents == list(expected.parents)[: len(parents)]
    assert is_random or expected.has_duplicate_episodes or is_in_order, f"got {ids}, expected the order of {all_ids}"
    return [expected.with_episodes(subset) for subset in subsets]


def read_split_names(dataset):
    return {row["episode_id"]: row["split"] for row in dataset.table().to_pylist()}


def validate_holdout_split(dataset, expected, fraction):
    """Return `expected` with the splits of `dataset`, in which `val` has `fraction` of the candidate episodes.

    The candidates are the training and validation episodes. Other splits are unchanged.
    """
    splits_by_id = read_split_names(dataset)
    assert splits_by_id.keys() == {episode.id for episode in expected.episodes}, f"got the ids {list(splits_by_id)}"
    candidate_dataset = expected.select_episodes(lambda episode: episode.split in ("train", *VALIDATION_SPLITS))
    train_episodes, validation_episodes = (
        [episode for episode in candidate_dataset.episodes if splits_by_id[episode.id] == name]
        for name in ("train", "val")
    )
    assert train_episodes, "no episode is left for training"
    assert len(train_episodes) + len(validation_episodes) == len(candidate_dataset.episodes)
    assert_parents_in_one_split([train_episodes, validation_episodes])
    assert validation_episodes or len({episode.recording for episode in candidate_dataset.episodes}) == 1, (
        "no episode is held out"
    )
    assert_subset_fraction(validation_episodes, candidate_dataset, fraction)
    return expected.map_episodes(
        lambda episode: (
            replace(episode, split=splits_by_id[episode.id]) if episode in candidate_dataset.episodes else episode
        )
    )


def validate_episode_order(dataset, expected, is_shuffled=False):
    """Return `expected` in the order of `dataset`. Within a split, the order may differ only if `is_shuffled`."""
    actual = expected.with_episodes(find_episodes(dataset, expected))
    for name, split_episodes in expected.splits.items():
        actual_ids, expected_ids = (
            [episode.id for episode in episodes] for episodes in (actual.splits.get(name, []), split_episodes)
        )
        is_same = sorted(actual_ids) == sorted(expected_ids) if is_shuffled else actual_ids == expected_ids
        assert is_same, f"the split {name} has {actual_ids}, expected {expected_ids}"
    return actual


def validate_appended_ids(dataset, stored_model, appended_model):
    """Return the model of `stored_model` followed by `appended_model`. A duplicate ID gets a suffix."""
    merged_model = model.merge_datasets(stored_model, appended_model)
    known_ids = {episode.id for episode in merged_model.episodes}
    new_ids = [
        (episode_id, split) for episode_id, split in read_split_names(dataset).items() if episode_id not in known_ids
    ]
    ranks = [episode.rank for episode in stored_model.episodes]
    ranks += [max(ranks) + 1 + index for index in range(len(appended_model.episodes))]
    episodes = []
    for episode, rank in zip(merged_model.episodes, ranks, strict=True):
        entry = next((entry for entry in new_ids if entry[1] == episode.split and not episode.id), None)
        if entry:
            new_ids.remove(entry)
        episodes.append(replace(episode, id=entry[0] if entry else episode.id, rank=rank))
    return merged_model.with_episodes(episodes)


def validate_unrestored_dataset(dataset, expected, stores_ranks):
    """Return `expected` as `dataset` has it without the export manifest.

    The product then assigns new IDs, and the format may not store the fps, or the ranks (`stores_ranks`).
    """
    episode_iterators = {name: iter(split_episodes) for name, split_episodes in expected.splits.items()}
    names = dataset.table()["split"].to_pylist()
    expected_names = [episode.split for episode in expected.episodes]
    assert sorted(names) == sorted(expected_names), f"got the splits {names}, expected {expected_names}"
    expected = model.renumber_episodes(expected.with_episodes(next(episode_iterators[name]) for name in names))
    expected = expected if stores_ranks else model.reset_ranks(expected)
    return replace(expected, declares_fps=expected.declares_fps and dataset.schema.fps is not None)
