"""The behavior of `skip_bad` on opening: which errors are skipped, and how the remaining episodes are numbered."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from rlds_builders.episodes.index import EpisodeListing, list_episodes
from rlds_builders.errors import AmbiguousMappingError, DataError
from rlds_builders.option_syntax import format_flags

T = TypeVar("T")


def separate_failures(
    open_results: Iterable[T | DataError], skip_bad: bool, plural_noun: str
) -> tuple[list[T], list[str]]:
    """Return the values among `open_results`, and the message of each `DataError` among them.

    Without `skip_bad`, raise the first error. `plural_noun` names the inputs in that error's message.
    """
    values, skip_reasons = [], []
    for open_result in open_results:
        if not isinstance(open_result, DataError):
            values.append(open_result)
        elif isinstance(open_result, AmbiguousMappingError):
            # The input is not corrupt, so skipping the input would lose valid episodes.
            raise open_result
        elif skip_bad:
            skip_reasons.append(str(open_result))
        else:
            raise DataError(
                f"{open_result}\nTo skip {plural_noun} that cannot be read, pass {format_flags(skip_bad=True)}."
            )
    return values, skip_reasons


def assign_numbers_with_gaps(
    listing: EpisodeListing, files: Sequence[Path], episode_counts: Iterable[tuple[Path, int]]
) -> EpisodeListing:
    """Return `listing` renumbered so that each of `files` that is not in `episode_counts` skips one episode number.

    The episode count of a skipped file is unknown. A file may occur in `episode_counts` more than once.
    """
    counts_by_file = Counter[Path]()
    for file, episode_count in episode_counts:
        counts_by_file[file] += episode_count
    cumulative_counts = accumulate(counts_by_file.get(file, 1) for file in files)
    skipped_numbers = tuple(
        cumulative_count - 1
        for file, cumulative_count in zip(files, cumulative_counts, strict=True)
        if file not in counts_by_file
    )
    renumbered_listing = list_episodes(listing.sizes, skipped_numbers=skipped_numbers)
    return listing.replace(
        numbers=renumbered_listing.numbers,
        number_count=renumbered_listing.number_count,
        skipped_numbers=skipped_numbers,
    )
