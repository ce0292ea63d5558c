"""The masks in which an export stores its splits, and the masks that depend on the splits."""

from collections.abc import Mapping

import numpy as np

from rlds_builders.episodes.schema import Array

VALIDATION_SPLITS = ("valid", "val", "validation")
_TEST_SUFFIXES = ("test", "eval")


def compute_split_masks(splits: Mapping[str, Array], masks: Mapping[str, Array], demo_count: int) -> dict[str, Array]:
    """Return the masks to add to or replace in `masks`, so that `masks` agrees with `splits`.

    `splits` has demo indices, and each mask has `demo_count` booleans. All `VALIDATION_SPLITS` share the mask `valid`.
    """
    empty_mask = np.zeros(demo_count, bool)
    split_masks: dict[str, Array] = {}
    for split, indices in splits.items():
        name = "valid" if split in VALIDATION_SPLITS else split
        split_masks[name] = split_masks.get(name, empty_mask) | np.isin(np.arange(demo_count), indices)
    train_mask, validation_mask = split_masks.get("train", empty_mask), split_masks.get("valid", empty_mask)
    old_validation_mask = masks.get("valid", empty_mask)
    if np.array_equal(validation_mask, old_validation_mask) and np.array_equal(
        train_mask, masks.get("train", ~old_validation_mask)
    ):
        return {} if list(splits) == ["train"] else split_masks
    return _repartition_masks(masks, train_mask, validation_mask) | split_masks


def _repartition_masks(masks: Mapping[str, Array], train_mask: Array, validation_mask: Array) -> dict[str, Array]:
    """Return the `masks` that depend on the splits, updated for the new `train_mask` and `validation_mask`.

    A pair such as `better_train` and `better_valid` keeps its union, which is partitioned again.
    """
    updated_masks = {}
    for name, mask in masks.items():
        prefix, separator, suffix = name.rpartition("_")
        if suffix in _TEST_SUFFIXES:
            updated_masks[name] = mask & ~train_mask
        elif suffix == "train" or suffix in VALIDATION_SPLITS:
            pair_names = [prefix + separator + split for split in ("train", *VALIDATION_SPLITS)]
            union_mask = np.any([masks[pair_name] for pair_name in pair_names if pair_name in masks], axis=0)
            updated_masks[name] = (train_mask if suffix == "train" else validation_mask) & (
                union_mask if separator else True
            )
    return updated_masks
