"""The marks file, with concurrent servers and manual edits."""

import json
import multiprocessing
import os
import stat

import pytest

import rlds_builders as rb
from rlds_builders.viewer.marks_store import MarksEdit, MarksStore
from tests.support.datasets import make_counter_source
from tests.support.view_server import make_source, read_stored_marks

REJECT = MarksEdit(verdict="reject")


def add_tags(marks_path, prefix, barrier):
    os.environ["XDG_CACHE_HOME"] = str(marks_path.with_name(prefix))  # Simulate two users with separate caches.
    marks_store = MarksStore(make_counter_source(), marks_path)
    barrier.wait()
    for index in range(25):
        marks_store.apply_edit(0, MarksEdit(add_tags=[f"{prefix}{index}"]))


@pytest.mark.integration
def test_marks_store_keeps_all_tags_from_two_processes(tmp_path):
    (tmp_path / "link").symlink_to("marks")
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    processes = [
        context.Process(target=add_tags, args=(tmp_path / name, name[0], barrier)) for name in ("marks", "link")
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert set(read_stored_marks(tmp_path)[0]["tags"]) == {f"{prefix}{index}" for prefix in "ml" for index in range(25)}


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_marks_store_preserves_mode_and_symlink(tmp_path, mode):
    (marks_path := tmp_path / "marks").write_text('{"episodes": {}}')
    marks_path.chmod(mode)
    (link_path := tmp_path / "link").symlink_to("marks")
    MarksStore(make_counter_source(), link_path).apply_edit(1, REJECT)
    assert (link_path.is_symlink(), stat.S_IMODE(marks_path.stat().st_mode)) == (True, mode)
    assert read_stored_marks(tmp_path) == {1: {"verdict": "reject"}}


def test_marks_store_rejects_entry_of_another_dataset(tmp_path):
    first_store, second_store = (
        MarksStore(make_counter_source(), tmp_path / "marks"),
        MarksStore(make_source(), tmp_path / "marks"),
    )
    first_store.apply_edit(1, REJECT)
    with pytest.raises(rb.UsageError, match="episode 1 is not the one that was marked"):
        second_store.apply_edit(1, MarksEdit(verdict="keep"))
    assert json.loads((tmp_path / "marks").read_text())["episodes"]["1"]["verdict"] == "reject"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ('"1": {"verdict": "reject"}, "1": {"tags": ["blurry"]}', "'episodes.1' appears twice"),
        ('"1": {"verdict": "reject"}, "01": {"tags": ["blurry"]}', "episode 1 appears twice, as '1' and '01'"),
        ('"2": {"step_tags": {"grasp": [1], "grasp": [2]}}', "'episodes.2.step_tags.grasp' appears twice"),
    ],
)
def test_marks_store_rejects_duplicate_key_and_leaves_file_unchanged(tmp_path, entries, message):
    marks_store = MarksStore(make_counter_source(), path := tmp_path / "marks")
    path.write_text(text := '{"episodes": {' + entries + "}}")
    with pytest.raises(rb.UsageError, match=message):
        rb.convert(make_counter_source(), tmp_path / "out", marks=path)
    with pytest.raises(rb.UsageError, match=message):
        marks_store.apply_edit(0, REJECT)
    assert path.read_text() == text
