"""Planning the task and subtask tables of an export, and assigning task indices to its rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import map_partitions
from rlds_builders.converters.lerobot.task_tables import (
    SUBTASKS,
    TASK_INDEX,
    TASKS,
    TaskTable,
    add_texts,
    find_lerobot_info,
    find_task_tables,
    list_annotation_paths,
    remap_indices,
)
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import compute_action_mask
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError
from rlds_builders.formats.component_metadata import list_component_metadata
from rlds_builders.formats.instructions import choose_step_instructions
from rlds_builders.formats.robot_fields import select_instruction_fields
from rlds_builders.formats.source import ScannedSource
from rlds_builders.option_syntax import format_flag_name


@dataclass(frozen=True)
class TaskChooser:
    """Decides each row's task: its instruction, or the text of its `task_index` if the data came from LeRobot."""

    source_table: TaskTable | None  # None unless the source has `task_index` and its table.
    prefers_table: bool  # True if the instruction field is a separate column of the LeRobot dataset.

    def choose_tasks(self, batch: EpisodeBatch, headers: Array, schema: Schema) -> tuple[Array, Array]:
        """Return the task of each step of `batch` that has an action, and a mask of the tasks from `source_table`."""
        has_action = compute_action_mask(headers)
        tasks = choose_step_instructions(batch, schema)[has_action]
        if not self.source_table:
            return tasks, np.zeros(len(tasks), bool)
        indices, inverse = np.unique(batch.steps[TASK_INDEX].ravel()[has_action], return_inverse=True)
        table_texts = columns.to_object_array(map(self.source_table.texts.get, indices.tolist()))[inverse]
        is_listed = np.array([index in self.source_table.texts for index in indices.tolist()], bool)[inverse]
        is_from_table = is_listed & (self.prefers_table | (tasks == "") | (tasks == table_texts))
        return np.where(is_from_table, table_texts, tasks), is_from_table


@dataclass(frozen=True)
class TaskPlan:
    chooser: TaskChooser
    tasks: dict[int, str]  # The task texts that are written, by index.
    subtasks: dict[int, str]
    indices: dict[str, int]  # The written index of each task.
    mappings: dict[str, dict[int, int]]  # For each index field, the written value by the source's value.

    def index_tasks(self, batch: EpisodeBatch, headers: Array, schema: Schema) -> tuple[Array, Array]:
        """Return the task and the written `task_index` of each step of `batch` that has an action."""
        tasks, is_from_table = self.chooser.choose_tasks(batch, headers, schema)
        indices = np.zeros(len(tasks), np.int64)
        indices[~is_from_table] = np.fromiter(map(self.indices.__getitem__, tasks[~is_from_table]), np.int64)
        if is_from_table.any():  # Map by index, because a table can list one text twice.
            source_indices = batch.steps[TASK_INDEX].ravel()[compute_action_mask(headers)][is_from_table]
            indices[is_from_table] = remap_indices(source_indices, self.mappings[TASK_INDEX])
        return tasks, indices


def plan_tasks(source: ScannedSource, order: Array, keeps_gaps: bool, execution: Execution) -> TaskPlan:
    """Return the task tables for the episodes of `source` in `order`. Existing tasks keep their order.

    Indices are made contiguous unless `keeps_gaps`, because LeRobot 3 looks up tasks by row number.
    """
    tables = find_task_tables(source.info.metadata, source.schema)
    _require_one_table(source)
    schema = select_instruction_fields(source.schema)
    has_task_index = TASKS in tables and TASK_INDEX in tables[TASKS].paths
    chooser = TaskChooser(
        tables[TASKS] if has_task_index else None,
        "language_instruction" in find_lerobot_info(source.info.metadata).get("features", ()),
    )
    schema.steps.update(source.schema.select_fields([TASK_INDEX] * has_task_index).steps)

    def list_new_tasks(episode_indices: Array) -> list[str]:
        batches = source.read(episode_indices, schema)
        choices = (chooser.choose_tasks(batch, source.index.headers[batch.indices], schema) for batch in batches)
        return list(dict.fromkeys(task for tasks, is_from_table in choices for task in tasks[~is_from_table]))

    partitions = map_partitions(source, order, list_new_tasks, execution) if schema.get_fields_by_key() else [[""]]
    written_tables: dict[str, dict[int, str]] = {TASKS: {}, SUBTASKS: {}}
    mappings: dict[str, dict[int, int]] = {}
    for name, table in tables.items():
        mapping = {index: index if keeps_gaps else rank for rank, index in enumerate(sorted(table.texts))}
        written_tables[name] = {written_index: table.texts[index] for index, written_index in mapping.items()}
        mappings |= dict.fromkeys(table.paths, mapping)
    tasks = written_tables[TASKS]
    index_by_task = add_texts(tasks, (task for partition in partitions for task in partition))
    return TaskPlan(chooser, tasks, written_tables[SUBTASKS], index_by_task, mappings)


def _require_one_table(source: ScannedSource) -> None:
    paths = list_annotation_paths(source.info.metadata, source.schema)
    if paths and any(TASKS in nested_metadata for nested_metadata in list_component_metadata(source.info.metadata)[1:]):
        raise DataError(
            f"{source.path}: {', '.join(paths)} index the task tables of several merged datasets; expected one "
            "table. Merge the original LeRobot datasets again, or exclude these fields with "
            f"{format_flag_name('drop')}."
        )


def invert_mapping(mapping: Mapping[int, int]) -> dict[int, int]:
    return {written_index: index for index, written_index in mapping.items()}
