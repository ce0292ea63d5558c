"""Applying a marks file in `convert` and `verify`."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.building.execution import SERIAL_EXECUTION
from rlds_builders.configuration.marks import with_marks
from rlds_builders.episodes.schema import Field
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_counter_source, make_random_source, read_all_episodes

TAG_STRATEGY = st.sampled_from(["good", "zu früh"])
MARKS_STRATEGY = st.fixed_dictionaries(
    {},
    optional={
        "verdict": st.sampled_from(["keep", "reject"]),
        "tags": st.lists(TAG_STRATEGY),
        "note": st.text(max_size=3),
        "step_tags": st.dictionaries(TAG_STRATEGY, st.lists(st.integers(0, 2))),
    },
)


def write_marks_file(directory, marks, name="marks"):
    (directory / name).write_text(json.dumps({"episodes": marks}))
    return directory / name


@pytest.mark.slow
@given(marks=st.dictionaries(st.integers(0, 6), MARKS_STRATEGY))
def test_with_marks_applies_marks_to_their_episode_and_step_in_any_order(tmp_path, marks):
    subset = rb.Dataset(make_random_source(action_counts=[3] * 8))[:0:-1]
    batch = read_all_episodes(with_marks(subset.source, write_marks_file(tmp_path, marks), SERIAL_EXECUTION))
    kept_numbers = [
        episode_number for episode_number in range(7, 0, -1) if marks.get(episode_number, {}).get("verdict") != "reject"
    ]
    assert batch.episode["episode_id"].tolist() == [f"episode-{episode_number}" for episode_number in kept_numbers]
    for episode_number, episode in zip(kept_numbers, batch.split(), strict=True):
        episode_marks = marks.get(episode_number, {})
        assert episode.episode.get("episode_metadata/note", [""])[0] == episode_marks.get("note", "")
        for tag in ("good", "zu früh"):
            assert episode.episode.get(f"episode_metadata/tags/{tag}", [False])[0] == (
                tag in episode_marks.get("tags", [])
            )
            assert set(np.flatnonzero(episode.steps.get(f"tags/{tag}", []))) == set(
                episode_marks.get("step_tags", {}).get(tag, [])
            )


@pytest.mark.parametrize(("output_format", "name"), [("rlds", "out"), ("hdf5", "out"), ("d4rl", "out.hdf5")])
def test_verify_accepts_only_the_applied_marks(tmp_path, output_format, name):
    source, output_path = rb.convert(make_counter_source(), tmp_path / "count").path, tmp_path / name
    marks = {1: {"verdict": "reject"}, 2: {"tags": ["good"], "step_tags": {"grasp": [4]}}}
    file = write_marks_file(tmp_path, marks)
    assert (
        "excluded 1 rejected episode"
        in run_cli("convert", source, output_path, "--to", output_format, "--marks", file).output
    )
    assert rb.verify(source, output_path, marks=file)
    assert rb.verify(output_path, source, marks=file)
    other_file = write_marks_file(tmp_path, marks | {2: {"tags": ["good"], "step_tags": {"grasp": [3]}}}, "other")
    assert "field tags/grasp" in str(rb.verify(source, output_path, marks=other_file))


def test_operations_run_after_marks_with_same_episode_numbers(tmp_path):
    file = write_marks_file(tmp_path, {0: {"verdict": "reject"}, 2: {"step_tags": {"grasp": [4]}}})
    changes = {"marks": file, "exclude": [0, 1], "every": 2, "combine": "keep"}
    conversion = rb.convert(make_counter_source(), tmp_path / "out", **changes)
    (episode,) = rb.open(conversion)
    assert episode.steps["observation"][episode.steps["tags"]["grasp"], 0].tolist() == [2004]
    assert rb.verify(make_counter_source(), conversion, **changes)


def test_convert_adds_marks_to_stored_tags(tmp_path):
    with rb.EpisodeWriter(tmp_path / "played") as writer:
        for metadata in ({"tags": {"good": True}}, None, None):
            writer.add_episode({"observation": [0, 1], "action": [1]}, truncated=True, metadata=metadata)
    conversion = rb.convert(
        tmp_path / "played", tmp_path / "out", marks=write_marks_file(tmp_path, {2: {"tags": ["good"]}})
    )
    episode_columns = read_all_episodes(rb.open(conversion).source).episode
    assert episode_columns["episode_metadata/tags/good"].tolist() == [True, False, True]
    assert episode_columns["present/episode_metadata/tags/good"].tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({8: {"verdict": "reject"}}, "expected episodes 0 to 7, found episode 8"),
        ({1: {"id": "episode-2", "verdict": "reject"}}, "not the one that was marked"),
        ({1: {"steps": 99, "verdict": "reject"}}, "expected steps 99"),
        ({1: {"step_tags": {"a": [99]}}}, "found step 99"),
        ({1: {"tags": ["a/b"]}}, "no slash"),
        ({1: {"verdikt": "reject"}}, "Did you mean verdict"),
        ({1: {"step_tags": {"a": [0]}}}, "the dataset has steps/tags as text"),
        ({episode_number: {"verdict": "reject"} for episode_number in range(8)}, "rejects every episode"),
    ],
)
def test_convert_rejects_invalid_marks(tmp_path, marks, message):
    with pytest.raises(rb.UsageError, match=message):
        rb.convert(
            make_random_source(FLAT_FIELDS | {"tags": Field("text")}),
            tmp_path / "out",
            marks=write_marks_file(tmp_path, marks),
        )
    assert not (tmp_path / "out").exists()
