"""A description of a dataset's chunks that does not depend on episode order or on `EpisodeListing.parents` values."""

from tests.support.dataset_scan import scan_dataset


def list_chunk_groups(dataset):
    """Return, for each parent episode in original order, the (first reward, step offset, next offset) of its chunks."""
    source = scan_dataset(dataset)
    episodes, group_ranks = source.index, source.index.compute_group_ranks()
    batches = source.read(schema=source.schema.select_fields(["reward"]))
    first_rewards = [reward.item() for batch in batches for reward in batch.steps["reward"][batch.starts]]
    groups = [[] for _ in range(group_ranks.max() + 1)]
    for index in episodes.original_order:
        offsets = int(episodes.step_offsets[index]), int(episodes.next_offsets[index])
        groups[group_ranks[index]].append((first_rewards[index], *offsets))
    return groups
