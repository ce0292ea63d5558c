import pytest

from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.schema import Schema, select_by_prefix
from tests.support.datasets import BatchBackedSource, make_random_source


@pytest.fixture
def third_party_source():
    """A source like third-party RLDS: three episodes of 4 real steps, with step flags and no declared endings."""
    source = make_random_source(endings=[(ABSENT, False, True)] * 3, action_counts=[4] * 3)
    source.batch.episode = select_by_prefix(source.batch.episode, "episode_id")
    return BatchBackedSource(
        source.batch, Schema(source.schema.steps, select_by_prefix(source.schema.episode, "episode_id"))
    )
