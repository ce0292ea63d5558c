"""The warning for a memory budget that leaves far fewer distinct episodes per batch than a full shuffle."""

import math
import warnings

import numpy as np

from rlds_builders.errors import format_count
from rlds_builders.formats.source import Source
from rlds_builders.loading.sample_order import SampleOrder

# `_WARNING_THRESHOLD` and `_TARGET_RATIO` are fractions of the number of distinct episodes per batch under a full
# shuffle.
_WARNING_THRESHOLD = 0.5
_TARGET_RATIO = 0.8


class ShuffleQualityWarning(UserWarning):
    """Each batch is drawn from only the few episodes that fit in the `memory` budget."""


def check_shuffle_quality(source: Source, order: SampleOrder, batch_size: int) -> None:
    """Warn if a batch of `batch_size` samples in `order` has too few distinct episodes, and suggest a `memory`."""
    if order.fits_in_memory:
        return
    episode_count = max(1, len(order.episode_indices) // order.actor_count)
    mean_episode_bytes = order.episode_bytes[order.episode_indices].mean()
    pool_sizes = np.arange(1, episode_count + 1)
    # The expected number of distinct episodes per batch, for each of `pool_sizes`.
    distinct_counts = pool_sizes * (1 - (1 - 1 / pool_sizes) ** batch_size)
    cached_episode_count = int(
        np.clip(order.group_budget_bytes // mean_episode_bytes * order.buffered_group_count, 1, episode_count)
    )
    if distinct_counts[cached_episode_count - 1] >= _WARNING_THRESHOLD * distinct_counts[-1]:
        return
    required_bytes = pool_sizes[np.argmax(distinct_counts >= _TARGET_RATIO * distinct_counts[-1])] * mean_episode_bytes
    # Double `required_bytes`, because equal-sized groups may fill only half of `memory`.
    suggested_megabytes = math.ceil(min(2 * required_bytes, order.episode_bytes.sum()) / 1e6)
    has_cameras = any(field.image for field in source.schema.steps.values())
    frame_hint = " Frames of an RLDS dataset on a local disk do not count toward memory." * has_cameras
    warnings.warn(
        f"{source.path}: the memory budget fits about {format_count(cached_episode_count, 'episode')} at a time "
        f"({order.budget_bytes:,.0f} bytes), so a batch "
        f"has {format_count(round(distinct_counts[cached_episode_count - 1]), 'distinct episode')}, compared with "
        f'{distinct_counts[-1]:.0f} under a full shuffle. Pass memory="{suggested_megabytes}MB", or load fewer '
        f"fields.{frame_hint}",
        ShuffleQualityWarning,
        stacklevel=5,
    )
