"""Inference and handling of the autoreset mode of vector environments, such as Gymnasium's.

With `next_step`, a reset row follows each ending. That row stores the final observation and an ignored action. With
`same_step`, the next observation in an episode's last row is the first observation of the following episode.
"""

from dataclasses import dataclass, replace

import numpy as np

from rlds_builders.converters.arrays.episode_boundaries import MIN_MEAN_LENGTH, EpisodeBoundaries, FlatRows
from rlds_builders.converters.arrays.jump_detection import find_jumps, has_unusual_changes
from rlds_builders.converters.arrays.role_mapping import NEXT_STEP, NO_AUTORESET, SAME_STEP, create_ambiguity_error
from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import AmbiguousMappingError, DataError, format_count
from rlds_builders.option_syntax import format_options

_SAMPLED_ENDING_COUNT = 16
_SAMPLED_ROW_COUNT = 512
_MIN_ENDING_COUNT = 3  # Min endings to infer `NEXT_STEP` without a vector layout or next observations.
_SIGNIFICANCE_LEVEL = 0.01
_INTERPRETATIONS = [
    ({"autoreset": NEXT_STEP}, "the row after a flag stores only the final observation (Gymnasium's default)"),
    ({"autoreset": SAME_STEP}, "the row after a flag starts an episode, and no final observation was stored"),
    ({"autoreset": NO_AUTORESET}, "every row and every next observation is read as it is stored"),
]


class AmbiguousAutoresetError(AmbiguousMappingError):
    """The rows are consistent with more than one value of the option `autoreset`."""


def make_autoreset_error(problem: str) -> AmbiguousMappingError:
    return create_ambiguity_error(problem, _INTERPRETATIONS, AmbiguousAutoresetError)


@dataclass(frozen=True)
class _AutoresetEvidence:
    """Measurements on a sample of `ending_count` endings, from which the autoreset mode is inferred."""

    ending_count: int
    # Item k is true if the row k rows after an ending starts an episode.
    is_reset_at_offset: tuple[bool, ...] = (False, False, False)
    is_continuous: bool = False  # Whether the next observation at an ending equals the following row's observation.
    fits_next_step: bool = False  # Whether the rows after endings have zero reward and no flag.
    # Whether zero rewards are so rare in other rows that `fits_next_step` is unlikely to be true by chance.
    has_rare_zero_rewards: bool = False
    # Whether `has_unusual_changes` is true after the endings, even if `find_jumps` detects no jump.
    may_reset_immediately: bool = False


class _EnvironmentStreams:
    """The rows in episode order, grouped into streams. A stream is the consecutive rows of one environment."""

    def __init__(self, rows: FlatRows, boundaries: EpisodeBoundaries) -> None:
        self.rows, self.row_order = rows, boundaries.row_order
        self.is_flagged = rows.find_flagged_rows(self.row_order)
        self.is_last = self.mark_last_rows(boundaries.lengths)
        self.inner_endings = np.flatnonzero(self.is_flagged[:-1] & ~self.is_flagged[1:] & ~self.is_last[:-1])
        lengths = boundaries.stream_lengths
        # If rows were sorted by episode id, or an episode id spans an ending, the order of episodes in an environment
        # is unknown, so each episode is treated as a separate stream.
        if lengths is None:
            is_sequence = self.row_order is None and not len(self.inner_endings)
            lengths = np.array([len(self.is_last)]) if is_sequence else boundaries.lengths
        self.is_stream_end = self.mark_last_rows(lengths)
        self.is_ending = self.is_flagged if self.is_flagged.any() else self.is_last & ~self.is_stream_end
        self.next_keys = rows.get_next_keys()
        self.reward_keys = rows.get_numeric_keys("reward")

    def mark_last_rows(self, lengths: Array) -> Array:
        is_last = np.zeros(len(self.is_flagged), bool)
        is_last[np.cumsum(lengths) - 1] = True
        return is_last

    def get_stored_rows(self, indices: Array) -> Array:
        return indices if self.row_order is None else self.row_order[indices]

    def read_vectors(self, keys: list[str], indices: Array) -> Array:
        return self.rows.read_vectors(keys, self.get_stored_rows(indices))

    def find_zero_rewards(self, indices: Array) -> Array:
        return np.asarray(~self.read_vectors(self.reward_keys, indices).any(axis=1))

    def find_continuous_endings(self, endings: Array) -> Array:
        """Return the `endings` whose next observation is the following row's observation."""
        is_continuous = np.ones(len(endings), bool)
        for key, next_key in self.next_keys.items():
            following_observations = self.rows.read_rows(key, self.get_stored_rows(endings + 1))
            next_observations = self.rows.read_rows(next_key, self.get_stored_rows(endings))
            is_continuous[columns.find_differing_rows(following_observations, next_observations)] = False
        return endings[is_continuous]

    def sample_rows(self, center_indices: Array) -> tuple[Array, Array]:
        """Return the row indices around `center_indices`, and a mask of the indices that are not adjacent to a
        boundary.
        """
        row_count = min(_SAMPLED_ROW_COUNT, self.rows.get_sample_size(self.rows.get_observation_keys()))
        radius, last_index = max(3, row_count // (2 * len(center_indices))), len(self.is_last) - 1
        indices = np.unique(np.clip(center_indices[:, None] + np.arange(-radius, radius + 1), 0, last_index))
        neighbor_indices = np.clip(indices[:, None] + (-1, 0, 1), 0, last_index)
        is_near_boundary = (self.is_last[neighbor_indices] | self.is_ending[neighbor_indices]).any(axis=1)
        return indices, ~is_near_boundary & (indices > 0)

    def read_observations(self, indices: Array) -> tuple[Array, Array]:
        """Return the observations at `indices`, and whether adjacent `indices` are consecutive in one stream."""
        is_step = (np.diff(indices) == 1) & ~self.is_stream_end[indices[:-1]]
        return self.read_vectors(self.rows.get_observation_keys(), indices), is_step

    def collect_evidence(self, endings: Array, is_exhaustive: bool) -> _AutoresetEvidence:
        """Return measurements on the first `_SAMPLED_ENDING_COUNT` of `endings`.

        Unless `is_exhaustive`, return early once `next_step` and `same_step` are both ruled out.
        """
        endings, is_continuous = endings[:_SAMPLED_ENDING_COUNT], True
        if self.next_keys:
            continuous_endings = self.find_continuous_endings(endings[:4])
            continuous_endings = (
                self.find_continuous_endings(endings) if len(continuous_endings) else continuous_endings
            )
            is_continuous = 4 * len(continuous_endings) >= 3 * len(endings)
            if len(continuous_endings) < _MIN_ENDING_COUNT and not is_continuous and not is_exhaustive:
                return _AutoresetEvidence(len(endings))
            endings = continuous_endings if len(continuous_endings) else endings
        fits_next_step = is_continuous and not self.is_ending[endings + 1].any()
        fits_next_step = fits_next_step and all(
            self.find_zero_rewards(ending_slice + 1).all() for ending_slice in np.split(endings, [1])
        )
        if not (fits_next_step or self.next_keys or is_exhaustive):
            return _AutoresetEvidence(len(endings))
        indices, is_interior = self.sample_rows(endings)
        observations, is_step = self.read_observations(indices)
        is_reference = is_step & is_interior[:-1]
        jump_rows = indices[1:][find_jumps(observations, is_reference) & is_step]
        may_reset = has_unusual_changes(observations, is_reference, np.isin(indices[:-1], endings))
        is_reset_at_offset = [
            bool(2 * np.isin(endings + offset, jump_rows).sum() > len(endings)) for offset in range(3)
        ]
        if is_continuous and not any(is_reset_at_offset) and len(endings) >= _MIN_ENDING_COUNT:
            is_reset_at_offset = self._find_fixed_start(endings)
        zero_rate = (self.find_zero_rewards(indices[is_interior]).sum() + 1) / (is_interior.sum() + 1)
        stream_starts = np.append(0, np.flatnonzero(self.is_stream_end[:-1]) + 1)[:_SAMPLED_ENDING_COUNT]
        # If the first step of an episode never has a reward, zero rewards after `endings` do not indicate reset rows.
        # The rewards at `stream_starts`, the first row of each stream, detect that case.
        has_rare_zero_rewards = (
            zero_rate ** len(endings) < _SIGNIFICANCE_LEVEL and not self.find_zero_rewards(stream_starts).all()
        )
        return _AutoresetEvidence(
            len(endings),
            tuple(is_reset_at_offset),
            is_continuous,
            fits_next_step,
            bool(has_rare_zero_rewards),
            may_reset,
        )

    def _find_fixed_start(self, endings: Array) -> list[bool]:
        """Return, for offsets 0 to 2 from `endings`, whether the offset is the first at which all observations equal
        row 0.
        """
        keys, last_index = self.rows.get_observation_keys(), len(self.is_last) - 1
        initial_observation = self.read_vectors(keys, np.zeros(1, np.int64))
        is_match_at_offset = [
            bool((self.read_vectors(keys, np.minimum(endings + offset, last_index)) == initial_observation).all())
            for offset in range(3)
        ]
        return [
            False,
            is_match_at_offset[1] and not is_match_at_offset[0],
            is_match_at_offset[2] and not any(is_match_at_offset[:2]),
        ]


def infer_autoreset(rows: FlatRows, boundaries: EpisodeBoundaries) -> str:
    """Return the autoreset mode of `rows`.

    Raise `AmbiguousMappingError` if several modes fit and produce different episodes.
    """
    if _count_observation_rows(rows) > rows.row_count or "ending/final_observation" in rows.arrays.types:
        return NO_AUTORESET
    streams, is_vectorized = _EnvironmentStreams(rows, boundaries), boundaries.is_vectorized
    flag_names = " or ".join(rows.flag_meanings) or "each episode"
    if len(streams.inner_endings):
        _require_single_episodes(streams)
        return NO_AUTORESET
    endings = np.flatnonzero(streams.is_ending & streams.is_last & ~streams.is_stream_end)
    if not len(endings):
        if is_vectorized and streams.next_keys and rows.find_flagged_rows(flag_meanings=("truncated", "done")).any():
            raise make_autoreset_error(
                f"cannot infer the autoreset mode, because no row follows a row with {flag_names} in the same "
                "environment"
            )
        if (
            boundaries.row_order is not None
            and streams.is_flagged.any()
            and _has_leading_resets(streams, boundaries.lengths)
        ):
            raise make_autoreset_error("the first row of most episodes may be a reset row instead of a step")
        return NO_AUTORESET
    autoreset_evidence = streams.collect_evidence(endings, is_exhaustive=is_vectorized)
    if (
        autoreset_evidence.is_reset_at_offset == (True, False, False)
        and is_vectorized
        and rows.flag_meanings
        and not streams.next_keys
    ):
        key = next(iter(rows.flag_meanings))
        raise create_ambiguity_error(
            f"the observation resets before each row with the flag {key!r}; expected a reset after it",
            [
                ({"episode_starts": key}, "the flag marks an episode's first row, as in CleanRL's buffers"),
                ({"autoreset": SAME_STEP}, "the flag marks an episode's last row"),
            ],
        )
    if mode := _choose_mode(autoreset_evidence, is_vectorized, bool(streams.next_keys)):
        return mode
    raise make_autoreset_error(
        f"cannot infer the autoreset mode, because the rows after {flag_names} are consistent with several modes"
    )


def _choose_mode(
    autoreset_evidence: _AutoresetEvidence, is_vectorized: bool, has_next_observations: bool
) -> str | None:
    """Return the autoreset mode that `autoreset_evidence` indicates, or None if it is ambiguous."""
    _, resets_immediately, resets_later = autoreset_evidence.is_reset_at_offset
    may_be_same_step = has_next_observations and (resets_immediately or autoreset_evidence.may_reset_immediately)
    if not autoreset_evidence.fits_next_step or (resets_immediately and not resets_later):
        is_same_step = has_next_observations and (
            resets_immediately or (is_vectorized and autoreset_evidence.is_continuous)
        )
        return SAME_STEP if is_same_step else None if may_be_same_step else NO_AUTORESET
    if (resets_later and not resets_immediately) or autoreset_evidence.has_rare_zero_rewards:
        return (
            NEXT_STEP
            if is_vectorized or has_next_observations or autoreset_evidence.ending_count >= _MIN_ENDING_COUNT
            else None
        )
    return None if is_vectorized or may_be_same_step else NO_AUTORESET


def _require_single_episodes(streams: _EnvironmentStreams) -> None:
    """Raise `AmbiguousAutoresetError` if an episode of `streams` contains a reset, as with an environment id."""
    rows, endings = streams.rows, streams.inner_endings
    autoreset_evidence = streams.collect_evidence(endings, is_exhaustive=True)
    is_truncated = rows.find_flagged_rows(streams.row_order, ("truncated",))[endings].any()
    if (
        is_truncated
        or any(autoreset_evidence.is_reset_at_offset[1:])
        or (autoreset_evidence.fits_next_step and autoreset_evidence.has_rare_zero_rewards)
    ):
        raise make_autoreset_error(
            f"row {streams.get_stored_rows(endings)[0]:,} has the flag {' or '.join(rows.flag_meanings)} before the "
            "last row of its episode, so another episode may start after it"
        )


def _has_leading_resets(streams: _EnvironmentStreams, lengths: Array) -> bool:
    """Return whether the earliest episode in `streams` has no leading reset row, and most of the others have one."""
    starts = columns.compute_starts(lengths)
    starts = starts[np.argsort(streams.get_stored_rows(starts))]
    sampled_starts = starts[1:][-_SAMPLED_ENDING_COUNT:]
    has_reset_majority = 2 * len(_find_leading_resets(streams, sampled_starts)) > max(
        len(sampled_starts), _MIN_ENDING_COUNT
    )
    return has_reset_majority and not len(_find_leading_resets(streams, starts[:1]))


def _count_observation_rows(rows: FlatRows) -> int:
    """Return the length of the longest observation array in `rows`, or 0 if there is none."""
    shapes = (shape for key, (shape, _) in rows.arrays.types.items() if rows.roles(key) == "observation")
    return max((shape[0] for shape in shapes if shape), default=0)


def apply_autoreset(rows: FlatRows, boundaries: EpisodeBoundaries) -> EpisodeBoundaries:
    """Return `boundaries` without reset rows and without next observations that belong to another episode."""
    if boundaries.row_order is not None and len(boundaries.row_order) < rows.row_count and not rows.mapping.autoreset:
        # `row_order` omits rows, so a known layout such as Tianshou's has already selected the steps.
        return boundaries
    mode = rows.mapping.autoreset or infer_autoreset(rows, boundaries)
    if mode == NO_AUTORESET:
        return boundaries
    if (observation_count := _count_observation_rows(rows)) > rows.row_count:
        raise DataError(
            f"{format_options({'autoreset': mode})} requires one observation for each of the "
            f"{rows.row_count:,} rows; got {observation_count:,} observations. Remove the option `autoreset`."
        )
    streams = _EnvironmentStreams(rows, boundaries)
    is_discontinuity = np.zeros_like(streams.is_last)
    is_discontinuity[rows.find_discontinuities(streams.row_order)] = True
    is_discontinuity &= (is_discontinuity & ~streams.is_ending).sum() <= rows.row_count // MIN_MEAN_LENGTH
    is_last = streams.is_last | streams.is_ending | is_discontinuity
    if mode == NEXT_STEP:
        adjusted_boundaries = _remove_reset_rows(streams, is_last, is_discontinuity)
    else:
        adjusted_boundaries = _mark_reset_observations(streams, is_last, is_discontinuity)
    episode_ids = boundaries.episode_ids if len(adjusted_boundaries.lengths) <= len(boundaries.lengths) else None
    if episode_ids is not None and len(adjusted_boundaries.lengths) < len(episode_ids):
        assert adjusted_boundaries.row_order is not None
        is_kept = np.isin(streams.get_stored_rows(np.arange(len(is_last))), adjusted_boundaries.row_order)
        episode_ids = episode_ids[np.logical_or.reduceat(is_kept, columns.compute_starts(boundaries.lengths))]
    has_ids = episode_ids is not None and len(episode_ids) == len(adjusted_boundaries.lengths)
    return replace(
        adjusted_boundaries,
        description=f"{boundaries.description}. The autoreset mode is {mode}: {adjusted_boundaries.description}",
        options=boundaries.options | {"autoreset": mode},
        episode_ids=episode_ids if has_ids else None,
        id_key=boundaries.id_key if has_ids else None,
    )


def _remove_reset_rows(streams: _EnvironmentStreams, is_last: Array, is_discontinuity: Array) -> EpisodeBoundaries:
    """Return the boundaries of `streams` for `next_step`, in which a reset row supplies only the final observation."""
    is_followed = streams.is_ending & ~streams.is_stream_end & ~is_discontinuity
    is_reset = np.append(False, is_followed[:-1])
    if (flagged_resets := np.flatnonzero(is_reset & streams.is_flagged)).size:
        raise DataError(
            f"{format_options({'autoreset': NEXT_STEP})} requires a reset row without flags after each ending, "
            f"but row {streams.get_stored_rows(flagged_resets)[0]:,} has an ending flag. If the data has no reset "
            f"rows, pass {format_options({'autoreset': SAME_STEP})}."
        )
    starts = np.append(0, np.flatnonzero((streams.is_stream_end | is_discontinuity)[:-1]) + 1)
    is_reset[_find_leading_resets(streams, starts)] = True
    step_rows, last_rows = np.flatnonzero(~is_reset), np.flatnonzero(is_last & ~is_reset)
    final_rows = None
    if not streams.next_keys:
        final_rows = np.where(
            is_followed[last_rows], streams.get_stored_rows(np.minimum(last_rows + 1, len(is_last) - 1)), -1
        )
    lengths = np.diff(np.searchsorted(step_rows, last_rows), prepend=-1)
    description = f"excluded {format_count(int(is_reset.sum()), 'reset row')} from the steps"
    return EpisodeBoundaries(lengths, description, row_order=streams.get_stored_rows(step_rows), final_rows=final_rows)


def _find_leading_resets(streams: _EnvironmentStreams, starts: Array) -> Array:
    """Return the `starts` of streams that are reset rows, because the preceding rollout stopped at an ending."""
    starts = starts[streams.find_zero_rewards(starts) & ~streams.is_flagged[starts]]
    reset_starts = [starts[:0]]
    for offset in range(0, len(starts), _SAMPLED_ENDING_COUNT):
        start_group = starts[offset : offset + _SAMPLED_ENDING_COUNT]
        indices, is_interior = streams.sample_rows(start_group)
        is_always_rewarded = is_interior.any() and not streams.find_zero_rewards(indices[is_interior]).any()
        observations, is_step = streams.read_observations(indices)
        jump_rows = indices[1:][find_jumps(observations, is_step & is_interior[:-1]) & is_step]
        reset_starts.append(start_group[np.isin(start_group + 1, jump_rows) | is_always_rewarded])
    return np.concatenate(reset_starts)


def _mark_reset_observations(
    streams: _EnvironmentStreams, is_last: Array, is_discontinuity: Array
) -> EpisodeBoundaries:
    """Return the boundaries of `streams` for `same_step`, with `has_final` false if the last next observation is a
    reset.

    Some collectors store the final observation instead of the reset observation, for all endings or only for
    truncations.
    """
    last_rows = np.flatnonzero(is_last)
    has_final = ~streams.is_ending[last_rows]
    is_truncated = streams.rows.find_flagged_rows(streams.row_order, ("truncated",))[last_rows]
    for is_selected in (~has_final & is_truncated, ~has_final & ~is_truncated):
        inner_endings = last_rows[is_selected & ~streams.is_stream_end[last_rows]]
        has_final[is_selected] = len(inner_endings) > 0 and is_discontinuity[inner_endings].all()
    description = f"{format_count(int((~has_final).sum()), 'episode')} ended without a final observation"
    return EpisodeBoundaries(
        np.diff(last_rows, prepend=-1), description, row_order=streams.row_order, has_final=has_final
    )
