"""If a recorder's dataset is replaced between two episodes, the recorder validates the new one as it did at startup."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.testing import assert_source_contract

pytestmark = pytest.mark.usefixtures("no_min_shard_count")


def record_episode(writer, value):
    writer.add_step(observation=np.full(2, value, np.float32), action=np.zeros(1, np.float32))
    writer.end_episode(np.full(2, value, np.float32), truncated=True)


def replace_dataset(path, width=2):
    episode = {"observation": np.full((3, width), 9, np.float32), "action": np.zeros((2, 1), np.float32)}
    rb.convert(rb.from_episodes([episode] * 2), path, overwrite=True)


def read_values(path):
    return [int(episode.steps["observation"][0, 0]) for episode in rb.open(path)]


def test_writer_adds_to_compatible_replacement(tmp_path):
    with rb.EpisodeWriter(tmp_path / "live", metadata={"operator": "ada"}) as writer:
        record_episode(writer, 1)
        record_episode(writer, 2)
        replace_dataset(writer.path)
        record_episode(writer, 3)
        record_episode(writer, 4)
    dataset = rb.open(writer.path)
    assert read_values(writer.path) == [9, 9, 3, 4]
    assert [episode["episode_index"] for episode in dataset] == [0, 1, 2, 3]
    assert dataset.metadata["operator"] == "ada"
    assert not dataset.source.info.provenance.intact
    assert_source_contract(dataset.source)


def test_writer_rescues_episode_and_leaves_incompatible_replacement_unchanged(tmp_path):
    with rb.EpisodeWriter(tmp_path / "live", metadata={"operator": "ada"}) as writer:
        record_episode(writer, 1)
        replace_dataset(writer.path, width=5)
        expected = {file: file.read_bytes() for file in writer.path.rglob("*") if file.is_file()}
        with pytest.raises(rb.DataError, match="The episode is in"):
            record_episode(writer, 2)
    assert {file: file.read_bytes() for file in writer.path.rglob("*") if file.is_file()} == expected
    assert read_values(next(tmp_path.glob("rescued_*"))) == [2]


def test_writer_closes_after_replacement_by_another_environment(tmp_path):
    with rb.EpisodeWriter(tmp_path / "other", metadata={"environment_specs": {"action_spec": 2}}) as other_writer:
        record_episode(other_writer, 9)
    with rb.EpisodeWriter(tmp_path / "live", metadata={"environment_specs": {"action_spec": 1}}) as writer:
        record_episode(writer, 1)
        rb.convert(other_writer.path, writer.path, overwrite=True)
        with pytest.raises(rb.DataError, match="The episode is in"):
            record_episode(writer, 2)
    assert read_values(writer.path) == [9]
