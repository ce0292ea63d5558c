"""Checks that a dataset is unchanged since it was read, so that an export can restore the original demo files."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import is_in_group
from rlds_builders.formats.patch import Patch
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.storage import typed_json


def has_all_original_demos(source: ScannedSource, original_demos: Sequence[Any]) -> bool:
    """Return whether `source` consists of exactly the `original_demos`, unchanged."""
    return source.info.provenance.intact and sorted(source.index.headers["index"]) == list(range(len(original_demos)))


def get_original_splits(source: ScannedSource) -> dict[str, list[int]]:
    """Return the episodes of each split in `source`, as their indices in the original dataset."""
    return {
        name: sorted(source.index.headers["index"][indices].tolist()) for name, indices in source.info.splits.items()
    }


def can_omit_manifest(
    source: ScannedSource,
    patch: Patch,
    layout_names: Collection[str],
    implied_paths: Collection[str],
    open_without_manifest: Callable[[], Source],
) -> bool:
    """Return whether the exported files reproduce `source` without an export manifest.

    The files store the layouts `layout_names`, and a reader derives the episode fields under `implied_paths`. `patch`
    has the values that the files lack, and `open_without_manifest` opens the files.
    """
    provenance = source.info.provenance
    unstored_data = [
        provenance.changes,
        provenance.origin.get("options"),
        provenance.layouts.keys() - layout_names,
        patch.steps,
    ]
    if any(unstored_data) or not all(
        is_in_group(path.removeprefix("present/"), *implied_paths) for path in patch.episode
    ):
        return False
    plain_source = open_without_manifest()
    return (
        plain_source.schema.episode == source.schema.as_decoded().episode
        and plain_source.schema.fps == source.schema.fps
        and (headers := plain_source.info.headers) is not None
        and np.array_equal(headers, source.index.headers)
        and typed_json.is_equal(plain_source.info.metadata, source.info.metadata)
        and typed_json.is_equal(
            plain_source.info.splits, {name: np.sort(indices) for name, indices in source.info.splits.items()}
        )
    )
