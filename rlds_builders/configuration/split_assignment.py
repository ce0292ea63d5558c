"""Reassigning episodes to splits, for the config keys `splits` and `val_fraction`."""

from collections.abc import Mapping

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.transforms.split_expressions import select_split
from rlds_builders.transforms.subset import with_splits

SplitIndices = dict[str, Array]

VAL_SPLIT = "val"
_VALIDATION_SPLIT_NAMES = (VAL_SPLIT, "valid", "validation")
_DEFAULT_VAL_FRACTION = 0.05  # The fraction that Octo and OpenVLA hold out if a dataset has no `val` split.


def evaluate_split_expressions(source: ScannedSource, expressions: Mapping[str, str]) -> SplitIndices:
    """Return the episode indices of each split in `expressions`. Raise `UsageError` if splits overlap or are empty."""
    splits = {name: select_split(source.info, expression) for name, expression in expressions.items()}
    use_counts = np.bincount(np.concatenate(list(splits.values())), minlength=len(source))
    if (use_counts > 1).any():
        index = int(np.argmax(use_counts > 1))
        split_names = [name for name, indices in splits.items() for _ in range(np.count_nonzero(indices == index))]
        episode_number = source.index.numbers[index]
        raise UsageError(
            f"splits: episode {episode_number} is in {' and '.join(split_names)}; expected each episode in at most "
            "one split. Use slices that do not overlap, such as train[:90%] and train[90%:]."
        )
    if empty_names := [name for name, indices in splits.items() if not len(indices)]:
        raise UsageError(
            f"splits: the expression {expressions[empty_names[0]]} for {empty_names[0]} selects 0 of the "
            f"{len(source)} episodes; expected at least 1. Widen the slice, or remove the split."
        )
    return {name: np.sort(indices) for name, indices in splits.items()}


def with_val_split(source: ScannedSource, splits: SplitIndices, fraction: float | None) -> SplitIndices:
    """Return `splits` with `fraction` of the training and validation episodes as `val`, and the rest as `train`.

    Other splits are unchanged. If `fraction` is None, an existing validation split is kept.
    """
    validation_splits = [splits[name] for name in _VALIDATION_SPLIT_NAMES if len(splits.get(name, ()))]
    other_splits = {
        name: indices for name, indices in splits.items() if name not in ("train", *_VALIDATION_SPLIT_NAMES)
    }
    train_indices = splits.get("train", np.zeros(0, np.int64))
    if validation_splits and len(train_indices) and fraction is None:
        return {"train": train_indices, VAL_SPLIT: np.sort(np.concatenate(validation_splits))} | other_splits
    candidate_indices = np.sort(np.concatenate([train_indices, *validation_splits]))
    if not len(candidate_indices):
        raise UsageError(
            f"Cannot hold out {VAL_SPLIT}: there is no train split, only {', '.join(splits)}. Define a train "
            "split under `splits`."
        )
    fraction = _DEFAULT_VAL_FRACTION if fraction is None else fraction
    # The chunks of an episode stay in one split, so that training data does not leak into validation.
    group_ranks = source.index.compute_group_ranks()
    unique_ranks = np.unique(group_ranks[candidate_indices])
    val_count = min(max(round(fraction * len(unique_ranks)), fraction > 0), len(unique_ranks) - 1)
    # `RandomState` guarantees a stable random sequence, so the selection is the same in every NumPy version.
    is_val = np.isin(
        group_ranks[candidate_indices],
        unique_ranks[np.random.RandomState(0).permutation(len(unique_ranks))[:val_count]],
    )
    return (
        {"train": candidate_indices[~is_val]}
        | ({VAL_SPLIT: candidate_indices[is_val]} if val_count else {})
        | other_splits
    )


def apply_splits(source: ScannedSource, splits: SplitIndices) -> ScannedSource:
    """Return `source` with its splits replaced by `splits`, and with a note on the episode count of each split."""
    subset = with_splits(source, splits)
    size_descriptions = [f"{name} {len(indices):,}" for name, indices in splits.items()]
    size_descriptions += [f"excluded {len(source) - len(subset):,}"] if len(subset) < len(source) else []
    return subset.with_info(f"Episodes in each split: {', '.join(size_descriptions)}.")
