"""Finds the training episodes for a held-out dataset, whose loaders normalize by the training statistics."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import scan_readable_source
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.transforms.split_expressions import select_split
from rlds_builders.transforms.subset import select_episodes

_VALIDATION_SPLITS = {"val", "valid", "validation", "eval", "test"}
_STATS_REMEDY = "Pass stats=training_loader.stats, or stats=dataset.stats() for the statistics of these episodes."


class TrainingSet:
    """The training episodes of a held-out dataset: `transform(*parents)`, created lazily when a loader needs it.

    `source` is None if the training episodes cannot be determined.
    """

    def __init__(self, transform: Callable[..., Source] | None, *parents: "TrainingSet | Source") -> None:
        self._transform, self._parents = transform, parents

    @cached_property
    def source(self) -> Source | None:
        sources = [parent.source if isinstance(parent, TrainingSet) else parent for parent in self._parents]
        if self._transform is None or not all(sources):  # A source without episodes is also falsy.
            return None
        return self._transform(*sources)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle `_transform` with cloudpickle, because it may contain a lambda.

        If pickling fails, the copy's `_transform` and `source` are None.
        """
        import cloudpickle

        try:
            transform = cloudpickle.dumps(self._transform)
        except Exception:  # The error's type depends on the objects that the user's function refers to.
            transform = cloudpickle.dumps(None)
        return {"_transform": transform, "_parents": self._parents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        import cloudpickle

        vars(self).update(state, _transform=cloudpickle.loads(state["_transform"]))


UNDETERMINED = TrainingSet(None)


def find_subset_training_set(parent: Source, subset: Source) -> TrainingSet | None:
    """Return the `train` split of `parent` as the training set, if `subset` has no episode from that split."""
    if "train" not in parent.info.splits or "train" in subset.info.splits:
        return None
    return TrainingSet(partial(select_episodes, indices=parent.info.splits["train"]), parent)


def find_split_training_set(parent: Source, expression: str) -> TrainingSet | None:
    """Return the training set for the split `expression` of `parent`, or None if `expression` is training data.

    A suffix of `train` with at most half of the split's episodes, such as `train[80%:]`, is held out from the
    remainder. Any other slice with less than half gives `UNDETERMINED`, because it may be a validation fold or a small
    training set.
    """
    splits, selected_indices = parent.info.splits, select_split(parent.info, expression)
    selected_splits = [
        split_indices for split_indices in splits.values() if np.isin(split_indices, selected_indices).any()
    ]
    if not selected_splits:
        return None
    candidate_indices = splits["train"] if "train" in splits else np.concatenate(selected_splits)
    remaining_indices = candidate_indices[~np.isin(candidate_indices, selected_indices)]
    terms = expression.replace(" ", "").split("+")
    is_suffix = all("[" not in term or term.endswith((":]", ":100%]")) for term in terms)
    if len(remaining_indices) == len(candidate_indices) or (
        is_suffix and 2 * len(remaining_indices) >= len(candidate_indices)
    ):
        return TrainingSet(partial(select_episodes, indices=remaining_indices), parent)
    return UNDETERMINED if 2 * len(remaining_indices) > len(candidate_indices) else None


def find_partition_training_sets(
    partitions: dict[Any, Source], parent_training_set: TrainingSet | None
) -> list[TrainingSet | None]:
    """Return the training set for each of the `partitions` from `Dataset.split`, given `parent_training_set`."""
    if "train" in partitions:
        training_set = TrainingSet(_get_source, partitions["train"])
        is_training = not _has_only_validation_splits(partitions["train"])
        return [None if name == "train" and is_training else training_set for name in partitions]
    max_count = max(map(len, partitions.values()))
    return [
        parent_training_set or (UNDETERMINED if len(partition) < max_count else None)
        for partition in partitions.values()
    ]


def merge_training_sets(
    merge_function: Callable[..., Source], training_sets: Sequence[TrainingSet | None]
) -> TrainingSet | None:
    """Return a `TrainingSet` that applies `merge_function` to `training_sets`, or None if any element is None."""
    return TrainingSet(merge_function, *filter(None, training_sets)) if all(training_sets) else None


def open_stats_source(source: Source, training_set: TrainingSet | None, execution: Execution) -> ScannedSource | None:
    """Return the episodes whose statistics normalize `source`, or None to use `source` itself.

    Warn if `source` may be held out but `training_set` cannot be determined.
    """
    if training_set is None and not _has_only_validation_splits(source):
        return None
    try:
        if training_set and (training_source := training_set.source):
            return scan_readable_source(training_source, execution)
    except Exception as error:
        error.add_note(f"Raised while reading the training episodes for the statistics of normalize. {_STATS_REMEDY}")
        raise
    if len(source):
        warnings.warn(
            f"{source.path}: these episodes may be held out, and their training episodes cannot be determined, so "
            f"normalize uses their own statistics. {_STATS_REMEDY}",
            stacklevel=4,
        )
    return None


def _has_only_validation_splits(source: Source) -> bool:
    return source.info.splits.keys() <= _VALIDATION_SPLITS


def _get_source(source: Source) -> Source:
    return source
