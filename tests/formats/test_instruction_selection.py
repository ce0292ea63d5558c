"""Every command and format chooses the same instruction."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from rlds_builders.building.execution import SERIAL_EXECUTION
from rlds_builders.building.source_scan import scan_source
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Field, Schema
from rlds_builders.formats.instructions import choose_episode_instructions
from rlds_builders.inspection.report.episode_data import EpisodeDisplayData

EXPECTED = ["pick", "pick", "pour"]
CASES = {
    "blank": {"language_instruction": [" "] * 3, "instruction": EXPECTED},
    "partly_blank": {"language_instruction": ["", "\t", "pour"], "instruction": ["pick"] * 3},
    "nul_padded": {"language_instruction": [b"\0\0"] * 3, "instruction": [text.encode() + b"\0" for text in EXPECTED]},
    "capitalized": {"Language Instruction": EXPECTED},
    "task_last": {"task": ["lift-v0"] * 3, "language_instruction": ["", "", "pour"]},
}


@pytest.fixture(params=CASES)
def dataset(request):
    steps = {"observation": np.zeros((3, 2), np.float32), "action": np.ones((3, 2), np.float32)}
    steps |= {name: np.array(texts, object) for name, texts in CASES[request.param].items()}
    return rb.from_episodes([steps | ({"prompt": "pick"} if request.param == "task_last" else {})] * 2)


def test_table_shows_first_step_instruction(dataset):
    assert dataset.table()["instruction"].to_pylist() == ["pick", "pick"]


def test_openx_profile_writes_step_instructions(dataset):
    assert rb.configured(dataset, profile="openx")[0].steps["language_instruction"].tolist() == EXPECTED


def test_instruction_option_fills_only_steps_without_one(dataset):
    assert rb.configured(dataset, instruction="other")[0].steps["language_instruction"].tolist() == EXPECTED


def test_lerobot_export_writes_step_instructions(dataset, tmp_path):
    conversion = rb.convert(dataset, tmp_path / "stored", fps=10)
    export = rb.convert(conversion, tmp_path / "export", to="lerobot")
    task_table = pq.read_table(tmp_path / "export/meta/tasks.parquet").to_pandas()
    task_by_index = dict(zip(task_table["task_index"], task_table.index, strict=True))
    task_indices = pq.read_table(tmp_path / "export/data")["task_index"].to_pylist()
    assert [task_by_index[index] for index in task_indices] == EXPECTED * 2
    assert rb.verify(conversion, export)


def test_viewer_shows_step_instructions(dataset):
    display_data = EpisodeDisplayData(scan_source(dataset.source, SERIAL_EXECUTION), 0)
    assert display_data.to_json()["instruction"] == [(0, "pick"), (2, "pour")]


def test_choose_episode_instructions_handles_empty_and_unlabeled_episodes():
    schema = Schema({"instruction": Field("text")}, {"task": Field("text")})
    step_instructions, episode_tasks = (
        columns.to_object_array([" ", "", "pour"]),
        columns.to_object_array(["lift", "", ""]),
    )
    batch = EpisodeBatch(np.array([0, 1, 2]), {"instruction": step_instructions}, {"task": episode_tasks})
    assert choose_episode_instructions(batch, schema).tolist() == ["lift", None, "pour"]
