import numpy as np
import pytest
from dm_env import specs
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes.schema import NUMERIC_DTYPES
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support import random_columns
from tests.support.cli_runner import run_python
from tests.support.datasets import make_counter_source
from tests.support.stock_tfds import read_with_tfds


def write_one_step_episode(writer, observation=1.0, metadata=None, **extra_fields):
    writer.add_step(observation=observation, action=0, **extra_fields)
    writer.end_episode(observation, truncated=True, metadata=metadata)


@pytest.mark.parametrize("use_add_episode", [False, True])
def test_writer_output_matches_convert(use_add_episode, tmp_path):
    with rb.EpisodeWriter(tmp_path / "counter") as writer:
        for episode in rb.Dataset(make_counter_source()):
            observation, action, reward = (episode.steps[name] for name in ("observation", "action", "reward"))
            ending = {name: episode["ending"][name] for name in ("terminated", "truncated")}
            if use_add_episode:
                writer.add_episode({"observation": observation, "action": action[:-1], "reward": reward[:-1]}, **ending)
                continue
            reused_buffer = np.zeros(2)
            for t in range(len(episode) - 1):
                reused_buffer[:] = observation[t]
                writer.add_step({"observation": reused_buffer}, action=action[t])
                writer.update_step(reward=reward[t])
            writer.end_episode(observation[-1], **ending)
    assert rb.verify(make_counter_source(), writer.path).differences == []
    assert sorted(path.name for path in writer.path.glob("*.tfrecord*")) == [
        f"counter-train.tfrecord-0000{shard_index}" for shard_index in range(3)
    ]


@pytest.mark.slow
@given(
    dtype=st.sampled_from([*NUMERIC_DTYPES, "text", "bytes"]),
    shape=st.sampled_from([(), (1,), (2, 3)]),
    presence_masks=st.lists(st.lists(st.booleans(), min_size=1, max_size=3), min_size=1, max_size=3),
)
def test_writer_round_trips_any_field_bit_exactly(dtype, shape, presence_masks, tmp_path_factory):
    field, mask = rb.Field(dtype, shape), np.concatenate(presence_masks)
    column = random_columns.generate_column(field, len(mask), np.random.default_rng(0))
    rows = iter(column)
    with rb.EpisodeWriter(tmp_path_factory.mktemp("any") / "any") as writer:
        for episode_mask in presence_masks:
            for has_value in episode_mask:
                writer.add_step(observation=(row := next(rows)), action=0, infos={"x": row if has_value else None})
            writer.end_episode()
    dataset = rb.open(writer.path)
    episode_columns = [episode.batch.steps for episode in dataset]
    assert_same_bits(np.concatenate([steps["observation"] for steps in episode_columns]), column)
    if mask.any():
        assert_same_bits(np.concatenate([steps["infos/x"] for steps in episode_columns])[mask], column[mask])
    if mask.any() and not mask.all():
        assert np.concatenate([steps["present/infos/x"] for steps in episode_columns]).tolist() == mask.tolist()
    assert_source_contract(dataset.source)


def test_add_episode_adds_no_padding_step_or_synthesized_reward(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (3, 40, 40, 3), np.uint8)
    steps = {"observation": {"camera": frames, "stack": frames[..., 0, :]}, "action": [[1.0], [2.0], [3.0]]}
    with rb.EpisodeWriter(tmp_path / "demo", split="val") as writer:
        writer.add_episode(steps, metadata={"language_instruction": "größer"})
    (episode,) = read_with_tfds(writer.path, "val")
    assert episode["ending"]["final_observation"] == b"absent"
    assert episode["episode_metadata"]["language_instruction"].decode() == "größer"
    assert "reward" not in episode["steps"]
    assert np.array_equal(episode["steps"]["observation"]["camera"], frames)
    assert [field.codec for field in rb.open(writer.path).schema.select_fields(["observation"]).steps.values()] == [
        "png",
        None,
    ]


def test_writer_promotes_schema_for_later_episodes(tmp_path):
    with rb.EpisodeWriter(tmp_path / "wide") as writer:
        write_one_step_episode(writer, reward=1, metadata={"seed": 3}, infos={"hits": [1, 2], "a/b": 1})
        (writer.path / "notes").mkdir()
        (writer.path / "notes/README.md").write_text("mine")
        write_one_step_episode(
            writer, reward=0.5, metadata={"seed": 2**64 - 1, "note": "x"}, infos={"hits": [3], "what": float}
        )
        write_one_step_episode(writer, reward=True, infos={"hits": [], "what": int})
    assert (writer.path / "notes/README.md").read_text() == "mine"
    episodes = read_with_tfds(writer.path)
    assert [episode["steps"]["reward"][0] for episode in episodes] == [1, 0.5, 1]
    assert [episode["episode_metadata"]["seed"] for episode in episodes] == [3, 2**64 - 1, 0]
    assert [episode["present"]["episode_metadata"]["note"] for episode in episodes] == [False, True, False]
    assert [episode["steps"]["infos"]["hits"][0].tolist() for episode in episodes[:2]] == [[1, 2], [3]]
    assert episodes[0]["steps"]["infos"]["a/b"].tolist() == [1, 0]
    assert_source_contract(rb.open(writer.path).source)


def test_add_step_copies_python_values_exactly(tmp_path):
    hashes, reused_buffer = [1, 2**63 + 5, 3], [0.0, 0.0]
    with rb.EpisodeWriter(tmp_path / "plain") as writer:
        for t, hash_value in enumerate(hashes):
            reused_buffer[0] = t + 0.1
            writer.add_step(observation=(reused_buffer, "text"), action=0, infos={"hash": hash_value})
        writer.end_episode()
    steps = rb.open(writer.path)[0].steps
    assert steps["infos"]["hash"].tolist() == hashes
    assert steps["observation"]["0"][:, 0].tolist() == [0.1, 1.1, 2.1]


def test_writer_applies_declared_schema(tmp_path):
    schema = {
        "observation": {"points": rb.Field("float32", (None, 3)), "depth": rb.Field("uint16", (4, 4, 1), image=True)},
        "action": specs.DiscreteArray(3),
        "reward": specs.Array((), np.float32),
    }
    depth = np.full((4, 4, 1), 60000, np.uint16)
    with rb.EpisodeWriter(tmp_path / "declared", schema) as writer:
        for point_count in (1, 2):
            writer.add_step(observation={"points": np.ones((point_count, 3)), "depth": depth}, action=2, reward=0.1)
        with pytest.raises(rb.DataError, match="step 2, field action: expected int32 as declared, found float64"):
            writer.add_step(action=0.5)
        writer.end_episode()
    (episode,) = rb.open(writer.path)
    assert_same_bits(episode.steps["action"], np.int32([2, 2]))
    assert_same_bits(episode.steps["reward"], np.float32([0.1, 0.1]))
    assert_same_bits(episode.steps["observation"]["points"][1], np.ones((2, 3), np.float32))
    assert_same_bits(episode.steps["observation"]["depth"][0], depth)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            {"observation": np.zeros(3)},
            r"step 1, field observation: expected float64 \(2,\) as in earlier steps, found",
        ),
        ({"observation": {"x": 1}}, "expected a value as in earlier steps, found a group"),
        (
            {"observation": np.zeros(2), "action": "left"},
            "field action: expected int64 as in earlier steps, found text",
        ),
        ({"observation": np.zeros(2), "action": object()}, "found object"),
        ({"observation": np.zeros(2), "reward": 1}, "field reward: earlier steps do not have this field"),
        ({"infos": {"a/b": 1, "a": {"b": 2}}}, "two with different nesting"),
        ({"is_last": True}, "is_last is reserved, because the writer generates it"),
    ],
)
def test_add_step_rejects_invalid_step_and_keeps_episode(step, message, tmp_path):
    with rb.EpisodeWriter(tmp_path / "bad") as writer:
        writer.add_step(observation=np.ones(2), action=1)
        with pytest.raises(rb.Error, match=message):
            writer.add_step(step)
        writer.end_episode(np.full(2, 2.0))
    assert rb.open(writer.path)[0].steps["observation"].tolist() == [[1, 1], [2, 2]]


def test_update_step_supplies_missing_value_after_error(tmp_path):
    with rb.EpisodeWriter(tmp_path / "late") as writer:
        writer.add_step(observation=0, action=1, reward=1.0)
        writer.add_step(observation=1, action=2)
        with pytest.raises(rb.DataError, match="step 1, field reward: expected a value"):
            writer.end_episode(2)
        writer.update_step(reward=2.0)
        writer.end_episode(2)
    assert rb.open(writer.path)[0].steps["reward"].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"observation": [1, 2, 3, 4], "action": [1, 2]}, "field action: expected 4 values for 4 steps, found 2"),
        ({"observation": [1], "action": [1, 2]}, "field action: expected at most 1"),
        ({"observation": [1], "task": "pick"}, "per-episode values in metadata"),
        ({}, "at least one step"),
    ],
)
def test_add_episode_rejects_invalid_arrays(steps, message, tmp_path):
    with rb.EpisodeWriter(tmp_path / "bad") as writer, pytest.raises(rb.DataError, match=message):
        writer.add_episode(steps)
    assert not writer.path.exists()


def test_writer_appends_with_unique_indices_and_merged_metadata(tmp_path):
    source = rb.Dataset(make_counter_source().with_info(metadata={"author": "a", "note": "first"}))
    rb.convert(source[1:], tmp_path / "grown")
    steps = {"observation": np.zeros((2, 2)), "action": np.float32([[1]]), "reward": [1.0]}
    for _ in range(2):
        with rb.EpisodeWriter(tmp_path / "grown", metadata={"note": "second", "robot": 1}) as writer:
            writer.add_episode(steps)
            with pytest.raises(rb.DataError, match=r"steps/observation: expected float64 \(2,\), found float64 \(3,\)"):
                writer.add_episode(steps | {"observation": np.zeros((2, 3))})
    dataset = rb.open(tmp_path / "grown")
    assert [episode["episode_index"] for episode in dataset] == [1, 2, 3, 4]
    assert dataset.metadata == {"author": "a", "note": "first", "robot": 1, "appended": [{"note": "second"}]}
    assert_source_contract(dataset.source)


def test_writer_requires_explicit_jpeg_to_append_to_jpeg_dataset(tmp_path):
    frame = np.zeros((32, 32, 3), np.uint8)
    with rb.EpisodeWriter(tmp_path / "lossy", images="jpeg") as writer:
        write_one_step_episode(writer, frame)
    with rb.EpisodeWriter(tmp_path / "lossy") as writer, pytest.raises(rb.DataError, match="images='jpeg'"):
        write_one_step_episode(writer, frame)


def test_writer_keeps_labels_and_depth_lossless_with_jpeg(tmp_path):
    labels = np.random.default_rng(0).integers(0, 9, (32, 32, 1), np.uint8)
    observation = {"camera": labels, "segmentation_mask": labels, "range": labels.astype(np.uint16) << 8}
    schema = {"observation": {"range": rb.Field("uint16", labels.shape, image=True)}}
    with rb.EpisodeWriter(tmp_path / "seen", schema, images="jpeg") as writer:
        write_one_step_episode(writer, observation)
        writer.add_episode(
            {"observation": {name: np.stack([image, image]) for name, image in observation.items()}, "action": [0]}
        )
    for episode in read_with_tfds(writer.path):
        is_exact = {
            name: (episode["steps"]["observation"][name] == expected).all() for name, expected in observation.items()
        }
        assert is_exact == {"camera": False, "segmentation_mask": True, "range": True}


def test_writer_appends_lossless_labels_to_jpeg_field(tmp_path):
    labels = np.random.default_rng(0).integers(0, 9, (32, 32, 1), np.uint8)
    for schema in ({"observation": {"mask": rb.Field("uint8", labels.shape, image=True, codec="jpeg")}}, None):
        with rb.EpisodeWriter(tmp_path / "seen", schema, images="jpeg") as writer:
            write_one_step_episode(writer, {"mask": labels})
    assert [(episode.steps["observation"]["mask"] == labels).all() for episode in rb.open(writer.path)] == [False, True]


def test_writer_rejects_invalid_arguments_and_use_after_close(tmp_path):
    (tmp_path / "taken/1.0.0").mkdir(parents=True)
    (tmp_path / "taken/1.0.0/notes.txt").write_text("mine")
    for target, options, message in [
        (tmp_path / "taken", {}, "not a dataset that rlds-builders built"),
        (tmp_path / "My Data", {}, "my_data"),
        (tmp_path / "a", {"split": "all"}, "is not a valid split name"),
        (tmp_path / "a", {"images": "gif"}, "images must be"),
        ("memory://bucket/a", {}, "requires a local directory"),
    ]:
        with pytest.raises(rb.UsageError, match=message):
            rb.EpisodeWriter(target, **options)
    writer = rb.EpisodeWriter(tmp_path / "a")
    writer.close()
    with pytest.raises(rb.UsageError, match="is closed"):
        write_one_step_episode(writer)


def test_writer_closes_at_exit_without_importing_tfds(tmp_path):
    code = """
import sys, rlds_builders as rb
writer = rb.EpisodeWriter(sys.argv[1])
for t in range(8):
    writer.add_step(observation=t, action=t)
    if t % 3 == 2:
        writer.end_episode()
print("tensorflow_datasets" in sys.modules)
"""
    assert run_python(code, tmp_path / "open").strip() == "False"
    assert [(len(episode), episode["invalid"]) for episode in rb.open(tmp_path / "open")] == [
        (3, False),
        (3, False),
        (2, True),
    ]
    assert len(list(tmp_path.rglob("*.tfrecord*"))) == 3


@pytest.mark.parametrize(("max_batches", "channel_count"), [(1, 3), (64, 1)])
def test_writer_preserves_order_of_images_encoded_in_background(max_batches, channel_count, tmp_path, monkeypatch):
    monkeypatch.setattr("rlds_builders.recording.image_encoder._MAX_PENDING_BATCHES", max_batches)
    frames = np.random.default_rng(0).integers(0, 256, (60, 96, 120, channel_count), np.uint8)
    reused_buffer = np.zeros_like(frames[0])
    with rb.EpisodeWriter(tmp_path / "film") as writer:
        for end_episode in (writer.discard_episode, writer.end_episode):
            for frame in frames:
                reused_buffer[:] = frame
                writer.add_step(observation=reused_buffer, action=0)
            end_episode()
    (episode,) = read_with_tfds(writer.path)
    assert np.array_equal(episode["steps"]["observation"], frames)
