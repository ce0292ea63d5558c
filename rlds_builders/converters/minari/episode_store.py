"""The container-independent representation of a stored Minari episode, and the interface of an episode store."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from rlds_builders.episodes.flags import as_flags
from rlds_builders.episodes.schema import Array, is_in_group
from rlds_builders.errors import DataError

FIELD_BY_KEY = {"observations": "observation", "actions": "action", "rewards": "reward"}
FLAG_KEYS = ("terminations", "truncations")
PER_ACTION_KEYS = ("actions", "rewards", *FLAG_KEYS)
CORE_KEYS = ("observations", *PER_ACTION_KEYS)
FILLER_MARKER_ATTRIBUTE = "final_observation"  # This attribute is "filler" if the final observation is synthesized.


@dataclass
class StoredMinariEpisode:
    """The arrays and attributes of one episode, by keys such as `observations/arm/0`, without Arrow's unused row."""

    arrays: dict[str, Array]
    attributes: dict[str, Any]  # By paths such as `options/goal`.
    tuples: set[str] = dataclasses.field(default_factory=set)  # The groups that the container marks as tuples.
    # The presence masks, by key, of the arrays that contain nulls. Nulls are read as zeros.
    presence_masks: dict[str, Array] = dataclasses.field(default_factory=dict)
    has_infos: bool = True  # False if Minari returns None for the infos, and not a dict.
    ignored_keys: list[str] = dataclasses.field(default_factory=list)  # The keys that `ignore` matched.

    def count_actions(self) -> int:
        """Return the action count. Raise `DataError` if a required array is missing or has the wrong row count."""
        rewards = self.arrays.get("rewards")
        action_count = len(rewards) if rewards is not None and rewards.ndim else 0
        missing_keys = set(CORE_KEYS)
        for key, array in self.arrays.items():
            group = key.partition("/")[0]
            if group in CORE_KEYS:
                missing_keys.discard(key if group in ("rewards", *FLAG_KEYS) else group)
                expected = action_count + (group == "observations")
                if rewards is not None and array.shape[:1] != (expected,):
                    actual = len(array) if array.ndim else "a scalar"
                    raise DataError(
                        f"{key}: expected {expected} rows for {action_count} rewards, found {actual}. Minari "
                        "stores one row per action, and one more observation."
                    )
        if missing_keys:
            raise DataError(
                f"expected the key {min(missing_keys)}, found only: {', '.join(self.arrays) or 'none'}. Minari "
                f"requires {', '.join(CORE_KEYS)} in every episode."
            )
        return action_count

    def get_flags(self, key: str) -> Array:
        flags = self.arrays[key]
        if flags.dtype == bool and flags.ndim == 1:
            return flags
        if flags.size != len(flags) or flags.dtype.kind not in "biuf":
            raise DataError(
                f"{key}: expected one flag per action, found {flags.dtype} {flags.shape}. Store the flags as a 1-D "
                "boolean array."
            )
        return as_flags(key, flags.ravel())


class MinariEpisodeStore(Protocol):
    """A picklable reader of a dataset's episodes by episode number."""

    def list_episode_numbers(self) -> Iterable[int]:
        """Return the numbers of the episodes that exist in the container."""

    def describe_location(self, episode_number: int) -> str:
        """Return the location of episode `episode_number`, for error messages."""

    def read_episode(self, episode_number: int, is_requested: Callable[[str], bool]) -> StoredMinariEpisode:
        """Read episode `episode_number`.

        If `is_requested(key)` is false, the array `key` has the correct dtype and shape, but arbitrary values.
        """


# A context manager that yields `write_episode(episode_number, episode)`, which returns the new files' size in bytes.
EpisodeWriterContext = AbstractContextManager[Callable[[int, StoredMinariEpisode], int]]


def is_per_action(key: str) -> bool:
    return is_in_group(key, *PER_ACTION_KEYS)
