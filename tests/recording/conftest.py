import pytest


@pytest.fixture
def no_min_shard_count(monkeypatch):
    """Append to an open shard from the first episode on. By default, each early episode gets a separate shard."""
    monkeypatch.setattr("rlds_builders.recording.store.MIN_TASK_COUNT", 0)
