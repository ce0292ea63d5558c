"""TFDS's split expressions, such as `train[:90%]+val`, for any format."""

import re

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.transforms.subset import select_episodes

_TERM_PATTERN = re.compile(r"(?P<name>[\w-]+)(\[(?P<start>-?[\d_]+(\.\d+)?%?)?:(?P<stop>-?[\d_]+(\.\d+)?%?)?\])?")


def apply_split_expression(source: Source, expression: str) -> Source:
    return select_episodes(source, select_split(source.info, expression)).with_info(has_selected_splits=True)


def select_split(info: SourceInfo, expression: str) -> Array:
    """Return the episode indices that `expression` selects. A slice treats the chunks of an episode as one item."""
    splits = {**info.splits, "all": np.concatenate(list(info.splits.values()))}
    term_indices = []
    for term in expression.replace(" ", "").split("+"):
        match = _TERM_PATTERN.fullmatch(term)
        if not match or match["name"] not in splits:
            raise UsageError(
                f"There is no split {term!r}. The splits are: {', '.join(info.splits)}. The syntax for a slice "
                "is train[:100] or train[10%:90%]."
            )
        indices = splits[match["name"]]
        episode_groups = info.episodes.group_chunks(indices)
        group_count = int(episode_groups.max(initial=-1)) + 1
        group_range = range(group_count)[
            _parse_slice_bound(match["start"], group_count) : _parse_slice_bound(match["stop"], group_count)
        ]
        term_indices.append(indices[(episode_groups >= group_range.start) & (episode_groups < group_range.stop)])
    return np.concatenate(term_indices)


def _parse_slice_bound(text: str | None, episode_count: int) -> int | None:
    if text is None:
        return None
    if not text.endswith("%"):
        return int(float(text))
    percent = float(text[:-1])
    if abs(percent) > 100:
        raise UsageError(f"A slice bound of a split must be between -100% and 100%; got {text}.")
    return round(percent * episode_count / 100)
