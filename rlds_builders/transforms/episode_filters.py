"""Computing the episode indices that an index expression, filter, sample or split selects."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from rlds_builders.building import source_scan
from rlds_builders.building.execution import Execution
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource, Source

ENDING_PREDICATES: dict[str, Callable[[Array], Array]] = {
    "terminated": lambda headers: headers["terminated"],
    "truncated": lambda headers: headers["truncated"],
    "neither": lambda headers: ~headers["terminated"] & ~headers["truncated"],
    "invalid": lambda headers: headers["invalid"],
    "valid": lambda headers: ~headers["invalid"],
}

_FRACTION_TOLERANCE = 1e-9  # In floating point, 0.7 + 0.2 + 0.1 is slightly less than 1.


def resolve_indices(episode_count: int, index: Any) -> Array:
    """Return the indices that `index`, a slice, index list or boolean mask, selects from `episode_count` episodes."""
    if isinstance(index, slice):
        return np.arange(episode_count)[index]
    selector = np.asarray(index)
    if selector.ndim != 1 or (selector.size and selector.dtype.kind not in "biu"):
        raise TypeError(
            f"An episode index must be a 1-D list of integers or a boolean mask; got dtype {selector.dtype} and shape "
            f"{selector.shape}."
        )
    if selector.dtype == bool and len(selector) != episode_count:
        raise IndexError(
            f"The boolean mask has {len(selector):,} values; expected one for each of the {episode_count:,} episodes."
        )
    if (
        selector.dtype != bool
        and (invalid_indices := selector[(selector < -episode_count) | (selector >= episode_count)]).size
    ):
        raise IndexError(
            f"There is no episode {invalid_indices[0]}: the dataset has {episode_count} episodes. An index must be at "
            f"least {-episode_count} and less than {episode_count}."
        )
    return np.arange(episode_count)[selector if selector.size else slice(0)]


def is_within_limits(values: Array, low: float | None, high: float | None, quantity_name: str) -> Array:
    """Return whether each of `values` is within the inclusive limits `low` and `high`. None means no limit."""
    if low is not None and high is not None and low > high:
        raise UsageError(
            f"The minimum {quantity_name}, {low}, is greater than the maximum, {high}. Swap or correct the limits."
        )
    return (values >= (-np.inf if low is None else low)) & (values <= (np.inf if high is None else high))


def has_ending(headers: Array, endings: str | Sequence[str]) -> Array:
    """Return whether each episode in `headers` has one of `endings`."""
    is_match = np.zeros(len(headers), bool)
    for ending in [endings] if isinstance(endings, str) else endings:
        if ending not in ENDING_PREDICATES:
            raise UsageError(f"There is no ending {ending!r}. The endings are: {', '.join(ENDING_PREDICATES)}.")
        is_match |= ENDING_PREDICATES[ending](headers)
    return is_match


def require_returns(source: ScannedSource, indices: Array, execution: Execution) -> Array:
    """Return the returns of the episodes at `indices`. Raise `UsageError` if `source` has no scalar reward."""
    if (episode_returns := source_scan.compute_returns(source, indices, execution)) is None:
        raise UsageError(
            f"{source.path}: a return requires one number per step in the field reward, but the field is "
            f"{source.schema.steps.get('reward', 'missing')}. Filter by a function instead."
        )
    return episode_returns


def find_matches(
    source: ScannedSource,
    return_limits: tuple[float | None, float | None],
    length_limits: tuple[int | None, int | None],
    endings: str | Sequence[str] | None,
    execution: Execution,
) -> Array:
    """Return the indices of the episodes of `source` within `return_limits` and `length_limits`, with one of `endings`.

    Rewards are read only for the episodes that meet the other conditions.
    """
    headers = source.index.headers
    indices = np.flatnonzero(is_within_limits(count_actions(headers), *length_limits, "length"))
    if endings is not None:
        indices = indices[has_ending(headers[indices], endings)]
    if return_limits != (None, None):
        indices = indices[is_within_limits(require_returns(source, indices, execution), *return_limits, "return")]
    return indices


def select_top_fraction(values: Array, fraction: float) -> Array:
    """Return the indices of the highest `fraction` of `values`, rounded up. Ties go to the lower index; NaN is last."""
    return np.sort(
        np.argsort(-values, kind="stable")[: max(1, math.ceil(fraction * len(values) - _FRACTION_TOLERANCE))]
    )


def require_episode_numbers(episode_numbers: Iterable[int], source: Source, key: str) -> None:
    """Raise `UsageError`, prefixed with the config `key`, if `source` has no episode with one of `episode_numbers`."""
    known_numbers = source.info.episodes.numbers
    if unknown_numbers := sorted(set(episode_numbers) - set(known_numbers.tolist())):
        raise UsageError(
            f"{key}: there is no episode {unknown_numbers[0]} among these {len(known_numbers):,} episodes, "
            f"whose numbers range from {known_numbers.min()} to {known_numbers.max()}. List them with "
            "`rlds-builders inspect --episodes` or `Dataset.table()`."
        )


def partition_episodes(source: Source, sizes: Sequence[float], seed: int | None) -> list[Array]:
    """Return disjoint index arrays of `source` with the given `sizes`: consecutive, or random if `seed` is set.

    The chunks of an episode count as one episode, and stay in the same partition.
    """
    episodes = source.info.episodes
    # Ranks make a seeded partition independent of the format and of the stored order.
    episode_groups = episodes.group_chunks(np.arange(len(source))) if seed is None else episodes.compute_group_ranks()
    group_count = int(episode_groups.max(initial=-1)) + 1
    partition_sizes = _compute_partition_sizes(sizes, group_count)
    if seed is not None and seed < 0:
        raise UsageError(f"seed must be 0 or greater; got {seed}.")
    order = np.arange(group_count) if seed is None else np.random.default_rng(seed).permutation(group_count)
    return [
        np.flatnonzero(np.isin(episode_groups, group_indices))
        for group_indices in np.split(order, np.cumsum(partition_sizes))[:-1]
    ]


def parse_size(text: str) -> float:
    """Parse `text` as an episode count (`100`) or a fraction (`0.1` or `10%`)."""
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise UsageError(
            f"A size must be an episode count or a fraction, such as 100, 0.1 or 10%; got {text!r}."
        ) from None


def _compute_partition_sizes(sizes: Sequence[float], episode_count: int) -> Array:
    """Convert `sizes`, which are all counts or all fractions of `episode_count`, to counts."""
    if not len(sizes) or not all(isinstance(size, Real) and float(size) >= 0 for size in sizes):
        raise UsageError(f"Sizes must be non-negative episode counts or fractions of the dataset; got {list(sizes)}.")
    if all(isinstance(size, Integral) for size in sizes):
        if sum(sizes) > episode_count:
            raise UsageError(
                f"{sum(sizes):,} episodes were requested, but the dataset has {episode_count:,}. Request at most "
                f"{episode_count:,} episodes."
            )
        return np.array(sizes, np.int64)
    if sum(sizes) > 1 + _FRACTION_TOLERANCE:
        raise UsageError(f"Sizes must all be episode counts, or fractions that sum to at most 1; got {list(sizes)}.")
    exact_counts = np.array(sizes, float) * episode_count
    partition_sizes = np.floor(exact_counts + _FRACTION_TOLERANCE).astype(np.int64)
    remainder_count = min(episode_count, int(exact_counts.sum() + 0.5)) - partition_sizes.sum()
    partition_sizes[np.argsort(partition_sizes - exact_counts, kind="stable")[:remainder_count]] += (
        1  # Largest remainder method.
    )
    return partition_sizes


def to_predicate_result(return_value: Any) -> bool:
    """Return the `return_value` of a filter function as a bool. Raise `UsageError` unless it is a single value."""
    if return_value is None or np.size(return_value) != 1:
        actual = "None" if return_value is None else f"{np.size(return_value)} values"
        raise UsageError(f"A filter function must return one boolean per episode; got {actual}.")
    return bool(return_value)
