"""In-memory datasets with random values or with predictable counter values."""

from pathlib import Path

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, FILLER, RECORDED
from rlds_builders.episodes.index import estimate_sizes, list_episodes
from rlds_builders.episodes.rollout import Rollout, assemble_batch
from rlds_builders.episodes.schema import Field, Schema, is_in_group
from rlds_builders.episodes.schema_inference import SchemaScan
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.source_info import SourceInfo
from tests.support import random_columns
from tests.support.dataset_scan import scan_dataset

# (final observation, terminated, truncated)
ALL_ENDINGS = [
    (RECORDED, True, False),
    (RECORDED, False, True),
    (RECORDED, True, True),
    (RECORDED, False, False),
    (FILLER, True, False),
    (ABSENT, False, True),
    (ABSENT, False, False),
    (ABSENT, True, False),
]
FLAT_FIELDS = {"observation": Field("float32", (3,)), "action": Field("float32", (2,)), "reward": Field("float32")}


class BatchBackedSource(ScannedSource):
    def __init__(self, batch, schema, metadata=None, splits=None):
        batch.validate_columns(schema)
        self.batch = batch
        splits = {name: np.array(indices) for name, indices in splits.items()} if splits else None
        episodes = list_episodes(estimate_sizes(batch.lengths, schema.step_bytes))
        super().__init__(SourceInfo(Path("memory"), schema, episodes, metadata=metadata or {}, splits=splits))
        self.info = self.merge_scan_results([self.scan_partition(np.arange(len(batch)))]).info

    def read_batch(self, indices, schema, threads):
        return self.batch.take(indices)


def make_source_from_rollouts(rollouts, declared_schema=None, **options):
    schema = SchemaScan(declared_schema or Schema({}), rollouts).build_schema()
    return BatchBackedSource(assemble_batch(rollouts, np.arange(len(rollouts)), schema, schema), schema, **options)


def make_random_source(
    fields=FLAT_FIELDS, endings=ALL_ENDINGS, action_counts=None, episode=None, tuples=(), seed=0, **options
):
    """Return a source with random values and one episode for each of `endings`, with `action_counts` actions."""
    rng = np.random.default_rng(seed)
    action_counts = action_counts or rng.integers(1, 7, len(endings)).tolist()
    rollouts = []
    for index, ((final_kind, terminated, truncated), action_count) in enumerate(
        zip(endings, action_counts, strict=True)
    ):
        length = action_count + (final_kind != ABSENT)
        steps = {}
        for path, field in fields.items():
            is_outcome = is_in_group(path, "action", "reward", "discount")
            steps[path] = random_columns.generate_column(field, action_count if is_outcome else length, rng)
            if final_kind == FILLER and not is_outcome:
                steps[path][-1:] = columns.create_zeros(field, 1)
        episode_values = {
            path: random_columns.generate_column(field, 1, rng)[0] for path, field in (episode or {}).items()
        }
        rollouts.append(Rollout(f"episode-{index}", length, final_kind, steps, episode_values, terminated, truncated))
    return make_source_from_rollouts(rollouts, Schema(fields, episode or {}, frozenset(tuples)), **options)


def make_counter_source():
    """Return three episodes with predictable values.

    At step t of episode e, with v = 1000 e + t, the observation is v, the action is v + 100, and the reward is v + 200
    + 2**-40.
    """
    rollouts = []
    for index, (action_count, terminated, truncated) in enumerate(
        [(3, True, False), (1, False, True), (5, True, True)]
    ):
        counter_values = 1000.0 * index + np.arange(action_count + 1)
        steps = {
            "observation": np.stack([counter_values, counter_values + 0.1], axis=1),
            "action": (counter_values[:-1, None] + 100).astype(np.float32),
            "reward": counter_values[:-1] + 200 + 2**-40,
        }
        rollouts.append(Rollout(f"counter-{index}", action_count + 1, RECORDED, steps, {}, terminated, truncated))
    return make_source_from_rollouts(rollouts)


def read_all_episodes(source):
    """Return all episodes of `source` as one batch, with images as pixels."""
    source = scan_dataset(source)
    return EpisodeBatch.join(source.read(schema=source.schema.as_decoded()))
