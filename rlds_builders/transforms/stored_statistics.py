"""The episode fields that are computed from the steps, such as the sum of the rewards."""

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.transform import as_scanned
from rlds_builders.transforms.field_rules import FieldInput, FieldRule
from rlds_builders.transforms.projected_source import FieldMapping, ProjectedSource

REWARD_STATISTICS = {f"rewards_{name}": getattr(np, name) for name in ("sum", "mean", "std", "min", "max")}
# Episode fields, as Minari and robomimic name them, mapped to the function that computes each from the rewards.
_REWARD_STATISTICS_BY_PATH = {f"episode_metadata/{name}": function for name, function in REWARD_STATISTICS.items()}
_ACTION_COUNT_PATH = "episode_metadata/num_samples"


def has_episode_statistics(schema: Schema) -> bool:
    return any(path in schema.episode for path in (*_REWARD_STATISTICS_BY_PATH, _ACTION_COUNT_PATH))


def with_episode_statistics(source: ScannedSource) -> ScannedSource:
    """Return `source` with its stored action count and reward statistics recomputed from the steps."""
    field_mapping, reward_field = FieldMapping.create_identity(source.schema), source.schema.steps.get("reward")
    scalar_paths = [path for path, field in source.schema.episode.items() if field.is_dense and not field.shape]
    rules: dict[str, FieldRule] = (
        {_ACTION_COUNT_PATH: _ActionCountRule(source)} if _ACTION_COUNT_PATH in scalar_paths else {}
    )
    if reward_field and reward_field.is_dense:
        rules |= {
            path: _RewardStatisticRule(source, path) for path in scalar_paths if path in _REWARD_STATISTICS_BY_PATH
        }
    field_mapping.episode |= rules
    return as_scanned(ProjectedSource(source, field_mapping)) if rules else source


class _ActionCountRule(FieldRule):
    def __init__(self, source: ScannedSource) -> None:
        self.field, self._action_counts = source.schema.episode[_ACTION_COUNT_PATH], count_actions(source.index.headers)
        self.inputs = [FieldInput(_ACTION_COUNT_PATH, self.field, is_step_field=False)]

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        return self._action_counts[batch.indices].astype(self.field.dtype)


class _RewardStatisticRule(FieldRule):
    def __init__(self, source: ScannedSource, path: str) -> None:
        self._compute_statistic, self._action_counts = (
            _REWARD_STATISTICS_BY_PATH[path],
            count_actions(source.index.headers),
        )
        self._reward_input, stored_field = (
            FieldInput("reward", source.schema.steps["reward"]),
            source.schema.episode[path],
        )
        self.inputs = [FieldInput(path, stored_field, is_step_field=False)]
        self.field = stored_field if stored_field.is_float else stored_field.replace(dtype="float64")

    def list_required_inputs(self, requested_field: Field) -> list[FieldInput]:
        return [self._reward_input]

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        rewards, action_counts = batch.steps["reward"].astype(np.float64), self._action_counts[batch.indices]
        rewards_by_episode = (
            rewards[start_row : start_row + action_count]
            for start_row, action_count in zip(batch.starts, action_counts, strict=True)
        )
        return np.array(
            [
                self._compute_statistic(episode_rewards) if len(episode_rewards) else 0
                for episode_rewards in rewards_by_episode
            ],
            self.field.dtype,
        )
