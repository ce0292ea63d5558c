"""Goal sampling for goal-conditioned learning: selects the row of a goal observation for each sample."""

from collections.abc import Mapping

import numpy as np

from rlds_builders.episodes.headers import FILLER
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError
from rlds_builders.loading.episode_pool import EpisodePool
from rlds_builders.loading.stateless_random import draw_uniform
from rlds_builders.loading.weighted_sampling import require_weights

GOAL_KINDS = ("current", "future", "final", "random")
FINAL_GOAL_KIND = GOAL_KINDS.index("final")


class GoalSampler:
    def __init__(self, weights: Mapping[str, float]) -> None:
        if not isinstance(weights, Mapping) or not weights or weights.keys() - set(GOAL_KINDS):
            raise UsageError(
                f"goals must be a nonempty dict of weights with keys among {', '.join(GOAL_KINDS)}, such as "
                f'{{"future": 0.8, "random": 0.2}}; got {weights!r}.'
            )
        cumulative_weights = np.cumsum(
            require_weights([weights.get(kind, 0) for kind in GOAL_KINDS], len(GOAL_KINDS), "kind of goal")
        )
        self._cumulative_probabilities = cumulative_weights / cumulative_weights[-1]
        self.crosses_episodes, self.has_final = bool(weights.get("random")), bool(weights.get("final"))

    def draw_rows(self, pool: EpisodePool, rows: Array, random_keys: Array) -> tuple[Array, Array]:
        """Return the row in `pool` of a goal for each of `rows`, and the index of its kind in `GOAL_KINDS`.

        `random_keys` has the random key of each sample.
        """
        goal_kinds = np.searchsorted(self._cumulative_probabilities, draw_uniform(random_keys, 0), side="right")
        fractions = draw_uniform(random_keys, 1)
        observation_counts = count_observations(pool.headers)
        final_rows = (pool.start_rows + observation_counts - 1)[pool.row_episodes[rows]]
        future_rows = np.minimum(rows + 1 + (fractions * (final_rows - rows)).astype(np.int64), final_rows)
        cumulative_counts = np.cumsum(observation_counts)
        observation_indices = (fractions * cumulative_counts[-1]).astype(np.int64)
        row_offsets = pool.start_rows + observation_counts - cumulative_counts
        goal_episodes = np.searchsorted(cumulative_counts, observation_indices, side="right")
        random_rows = observation_indices + row_offsets[goal_episodes]
        return np.choose(goal_kinds, [rows, future_rows, final_rows, random_rows]), goal_kinds


def count_observations(headers: Array) -> Array:
    return headers["length"] - (headers["final"] == FILLER)
