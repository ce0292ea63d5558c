"""Tests of the step alignment and endings of each kind of RL Unplugged record."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes import images
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.testing import assert_source_contract
from tests.support import rl_unplugged as rlu
from tests.support.cli_runner import run_python
from tests.support.datasets import read_all_episodes
from tests.support.stock_tfds import read_with_tfds

EPISODE_FACTORIES = [
    rlu.make_control_record,
    rlu.make_locomotion_record,
    rlu.make_rwrl_record,
    rlu.make_atari_record,
    rlu.make_dmlab_record,
]


def convert_records(tmp_path, records, **options):
    """Convert `records` to RLDS, and return the episodes as TFDS reads them."""
    shard = rlu.write_shard(tmp_path / "in" / "train-00000-of-00001", records)
    assert_source_contract(rb.open(shard, **options).source)
    conversion = rb.convert(shard.parent, tmp_path / "out", **options)
    assert rb.verify(rb.open(shard, **options), conversion)
    return read_with_tfds(conversion)


@pytest.mark.slow
@pytest.mark.parametrize("make_record", EPISODE_FACTORIES)
def test_rl_unplugged_source_aligns_each_kind_and_terminates_only_on_zero_discount(tmp_path, make_record):
    terminated_episode, truncated_episode = convert_records(
        tmp_path, [make_record(0, 3, discount=0), make_record(1, 2, discount=1)]
    )
    assert terminated_episode["steps"]["action"].ravel().tolist() == [100, 101, 102, 0]
    assert terminated_episode["steps"]["reward"].tolist() == [200, 201, 202, 0]
    assert terminated_episode["steps"]["discount"].tolist() == [1, 1, 0, 0]
    assert terminated_episode["steps"]["is_terminal"].tolist() == [False, False, False, True]
    padding = [] if make_record is rlu.make_atari_record else [0]
    assert truncated_episode["steps"]["reward"].tolist() == [1200, 1201, *padding]
    assert truncated_episode["steps"]["discount"].tolist() == [1, 1, *padding]
    assert not truncated_episode["steps"]["is_terminal"].any()
    final_observations = (b"filler", b"absent") if make_record is rlu.make_atari_record else (b"recorded", b"recorded")
    assert terminated_episode["ending"] == {
        "final_observation": final_observations[0],
        "terminated": True,
        "truncated": False,
    }
    assert truncated_episode["ending"] == {
        "final_observation": final_observations[1],
        "terminated": False,
        "truncated": True,
    }
    assert not (terminated_episode["fragment"] or terminated_episode["invalid"] or truncated_episode["invalid"])

    expected_observations = {
        "observation/position": [[1000, -1000], [1001, -1001], [1002, -1002]],
        "observation/walker/egocentric_camera": [
            rlu.make_frame(counter_value, (64, 64, 3)) for counter_value in (1000, 1001, 1002)
        ],
        "observation/pixels": [rlu.make_frame(counter_value, (72, 96, 3)) for counter_value in (1000, 1001, 1002)],
        "observation": [rlu.make_frame(counter_value)[..., None] for counter_value in (1000, 1001)],
    }
    actual_steps = flatten_tree(truncated_episode["steps"])
    assert expected_observations.keys() & actual_steps.keys()
    for path in expected_observations.keys() & actual_steps.keys():
        np.testing.assert_array_equal(actual_steps[path], expected_observations[path])


@pytest.mark.parametrize("make_record", EPISODE_FACTORIES)
def test_rl_unplugged_source_makes_duplicate_ids_unique(tmp_path, make_record):
    for shard_number in range(2):
        rlu.write_shard(tmp_path / f"train-0000{shard_number}-of-00002", [make_record(7), make_record(7)])
    assert len(set(read_all_episodes(rb.open(tmp_path).source).episode["episode_id"])) == 4


def test_rl_unplugged_conversion_does_not_reencode_atari_images(tmp_path):
    record = rlu.make_atari_record(0, discount=0)
    source = rb.open(rb.convert(rlu.write_shard(tmp_path / "run_1", [record]), tmp_path / "out")).source
    (batch,) = source.read()
    assert batch.steps["observation"].tolist() == [
        *record["observations"],
        images.create_black_image(source.schema.steps["observation"]),
    ]


def test_rl_unplugged_source_keeps_unknown_keys(tmp_path):
    extra_keys = {
        "noise": np.arange(8.0),
        "notes": [b"a", b"b", b"c\0", b""],
        "seeds": [1, -2, 2**62],
        "is_last": [1] * 4,
    }
    (episode,) = convert_records(
        tmp_path, [rlu.make_control_record(0) | extra_keys | {"action": [100.0, 101, 102, 55]}]
    )
    assert episode["steps"]["noise"].tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert episode["steps"]["notes"].tolist() == extra_keys["notes"]
    assert episode["steps"]["source"]["is_last"].tolist() == extra_keys["is_last"]
    assert episode["steps"]["observation"]["touch"].shape == (4, 1)
    assert episode["episode_metadata"]["seeds"].tolist() == extra_keys["seeds"]
    assert episode["episode_metadata"]["final_action"].tolist() == [55]


def test_rl_unplugged_source_marks_episode_without_last_step_invalid(tmp_path):
    (episode,) = convert_records(tmp_path, [rlu.make_control_record(0) | {"step_type": [0.0, 1, 1, 1]}])
    assert episode["invalid"]
    assert not (episode["ending"]["terminated"] or episode["ending"]["truncated"])


def test_rl_unplugged_source_reads_atari_transitions_as_fragments(tmp_path):
    counter_values = [2, 0, 3, 1]
    fragments = convert_records(
        tmp_path,
        [rlu.make_atari_transition(counter_value, discount=counter_value != 3) for counter_value in counter_values],
    )
    for counter_value, fragment in zip(counter_values, fragments, strict=True):
        steps = fragment["steps"]
        assert fragment["fragment"]
        frame_stacks = [
            [rlu.make_frame(counter_value + step_index + offset)[..., None] for offset in range(4)]
            for step_index in range(2)
        ]
        np.testing.assert_array_equal(steps["observation"], frame_stacks)
        assert (steps["action"].tolist(), steps["reward"].tolist()) == (
            [counter_value + 100, 0],
            [counter_value + 200, 0],
        )
        assert (steps["discount"].tolist(), steps["is_terminal"].tolist()) == (
            [counter_value != 3, 0],
            [False, counter_value == 3],
        )
        assert fragment["ending"] == {
            "final_observation": b"recorded",
            "terminated": counter_value == 3,
            "truncated": False,
        }
        assert fragment["episode_metadata"] == {
            "episode_id": 5,
            "episode_return": 9,
            "final_action": counter_value + 101,
        }


SEQUENCES = [
    rlu.make_sequence_record(
        10, [1, 1], [1, 0]
    ),  # The zero discount belongs to the next transition, so this one is not terminal.
    rlu.make_sequence_record(0, [0, 1, 1, 1], [1, 1, 1, 1]),
    rlu.make_sequence_record(11, [1, 2], [0, 0]),
    rlu.make_sequence_record(20, [1, 2], [1, 0]),
    rlu.make_sequence_record(21, [2], [0]),
    rlu.make_sequence_record(30, [1], [0]),
]


def test_rl_unplugged_source_reads_sequences_as_fragments(tmp_path):
    fragments = convert_records(tmp_path, SEQUENCES)
    assert all(fragment["fragment"] and not fragment["invalid"] for fragment in fragments)
    expected_rewards = [[210, 0], [200, 201, 202, 0], [211, 0], [220, 0], [0], [230, 0]]
    assert [fragment["steps"]["reward"].tolist() for fragment in fragments] == expected_rewards
    endings = [fragment["ending"] for fragment in fragments]
    assert [ending["terminated"] for ending in endings] == [False, False, True, False, False, True]
    assert [ending["truncated"] for ending in endings] == [False, False, False, True, False, False]
    assert [ending["final_observation"] for ending in endings] == [b"recorded"] * 5 + [b"filler"]
    assert [fragment["episode_metadata"]["final_reward"] for fragment in fragments] == [211, 203, 212, 221, 221, 0]


def test_transitions_loader_reads_rl_unplugged_fragments(tmp_path):
    (batch,) = rb.open(rlu.write_shard(tmp_path / "train", SEQUENCES)).transitions(batch_size=99, gamma=1, seed=0)
    columns = [batch["observation"]["position"][:, 0], batch["action"][:, 0], batch["reward"], batch["discount"]]
    actual_rows = sorted(np.c_[*columns, batch["next_observation"]["position"][:, 0]].tolist())
    expected_rows = [
        [counter_value, counter_value + 100, counter_value + 200, counter_value != 11, counter_value + 1]
        for counter_value in (0, 1, 2, 10, 11, 20)
    ]
    assert actual_rows == [*expected_rows, [30, 130, 230, 0, 0]]


def test_rl_unplugged_kind_detects_sequences_with_ids_and_can_be_overridden(tmp_path):
    shard = rlu.write_shard(tmp_path / "train", [record | {"episode_id": 1} for record in SEQUENCES])
    assert read_all_episodes(rb.open(shard).source).episode["fragment"].all()
    assert rb.open(shard, kind="control")[1].steps["reward"].tolist() == [201, 202, 203, 0]
    with pytest.raises(rb.UsageError, match="kind must be one of atari"):
        rb.open(shard, kind="episodes")


def test_rl_unplugged_conversion_does_not_import_tensorflow(tmp_path):
    shard = rlu.write_shard(tmp_path / "train", [rlu.make_dmlab_record(0)])
    code = "import sys, rlds_builders as rb; rb.convert(*sys.argv[1:]); print('tensorflow' in sys.modules)"
    assert run_python(code, shard, tmp_path / "out") == "False\n"
