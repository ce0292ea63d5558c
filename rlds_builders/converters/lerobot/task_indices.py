"""Keeping LeRobot's task tables consistent with the fields that index them, through merges, filters and relabeling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import map_partitions, read_episode_ids, scan_source
from rlds_builders.converters.lerobot.task_tables import (
    EXTRAS,
    TASK_INDEX,
    TASKS,
    TaskTable,
    add_texts,
    cast_indices,
    find_lerobot_info,
    find_task_tables,
    remap_indices,
    serialize_texts,
)
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import compute_action_mask, count_actions, has_episode_ids
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats.instructions import decode_text
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.transform import ScannedTransform

_INSTRUCTION = "language_instruction"


class RenumberedTaskSource(ScannedTransform):
    """`source` with the values of each field in `mappings` replaced through its mapping."""

    def __init__(self, source: ScannedSource, mappings: Mapping[str, Mapping[int, int]]) -> None:
        self._mappings = mappings
        super().__init__(source)

    def copies_field(self, path: str | None) -> bool:
        return path is not None and path not in self._mappings

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        batch = EpisodeBatch.join(self.parent.read(indices, schema, threads))
        for path in self._mappings.keys() & batch.steps.keys():
            batch.steps[path] = remap_indices(batch.steps[path], self._mappings[path])
        return batch


class RelabeledTaskSource(ScannedTransform):
    """`source` with `task_index`, and each annotation that equals it, pointing at the step's new instruction."""

    def __init__(self, source: ScannedSource, table: TaskTable, new_indices: Mapping[str, int]) -> None:
        self._table, self._new_indices = table, new_indices
        super().__init__(source)

    def copies_field(self, path: str | None) -> bool:
        return path is not None and path not in self._table.paths

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        if not (paths := [path for path in self._table.paths if path in schema.steps]):
            return EpisodeBatch.join(self.parent.read(indices, schema, threads))
        required_fields = self.schema.select_fields([TASK_INDEX, _INSTRUCTION]).steps
        batch = EpisodeBatch.join(
            self.parent.read(indices, Schema(required_fields | schema.steps, schema.episode), threads)
        )
        old_indices = batch.steps[TASK_INDEX].ravel()
        new_indices = old_indices.astype(np.int64)
        for start, stop, text in _find_relabeled_runs(batch, self._table):
            new_indices[start:stop] = self._new_indices[text]
        for path in paths:
            column = batch.steps[path].reshape(len(old_indices), -1)
            updated_column = np.where(
                column == old_indices[:, None], cast_indices(new_indices, column)[:, None], column
            )
            batch.steps[path] = updated_column.reshape(batch.steps[path].shape)
        return batch


def _find_relabeled_runs(batch: EpisodeBatch, table: TaskTable) -> list[tuple[int, int, str]]:
    """Return (start, stop, instruction) for each run of steps in `batch` whose instruction differs from `table`."""
    indices, texts = batch.steps[TASK_INDEX].ravel(), batch.steps[_INSTRUCTION].ravel()
    is_start = np.ones(len(indices), bool)
    is_start[1:] = (indices[1:] != indices[:-1]) | (texts[1:] != texts[:-1])
    bounds = [*np.flatnonzero(is_start).tolist(), len(indices)]
    runs = ((start, stop, decode_text(texts[start])) for start, stop in pairwise(bounds))
    return [(start, stop, text) for start, stop, text in runs if text and text != table.texts.get(indices[start])]


def merge_task_tables(sources: Sequence[Source], execution: Execution) -> list[Source]:
    """Return `sources` with one shared table of tasks, and of subtasks. The first source keeps its indices."""
    tables_by_source = [find_task_tables(source.info.metadata, source.schema) for source in sources]
    merged_tables: dict[str, dict[str, str]] = {}
    mappings: list[dict[str, dict[int, int]]] = [{} for _ in sources]
    for name in [
        name for name in tables_by_source[0] if all(name in source_tables for source_tables in tables_by_source)
    ]:
        texts = dict(tables_by_source[0][name].texts)
        for source_mappings, table in zip(
            mappings, (source_tables[name] for source_tables in tables_by_source), strict=True
        ):
            index_by_text = add_texts(texts, table.texts.values())
            if mapping := {
                old_index: index_by_text[text]
                for old_index, text in table.texts.items()
                if texts.get(old_index) != text
            }:
                source_mappings |= dict.fromkeys(table.paths, mapping)
        merged_tables[name] = serialize_texts(texts)
    if not merged_tables:
        return list(sources)
    renumbered_sources = (
        RenumberedTaskSource(scan_source(source, execution), mapping) if mapping else source
        for source, mapping in zip(sources, mappings, strict=True)
    )
    return [source.with_info(metadata=source.info.metadata | merged_tables) for source in renumbered_sources]


@dataclass
class _TaskTableUsage:
    indices: dict[str, set[int]] = field(default_factory=dict)  # By table name.
    new_texts: list[str] = field(default_factory=list)  # The instructions that differ from their step's task.
    relabeled_episodes: set[int] = field(default_factory=set)
    # The task indices that each requested episode uses.
    episode_indices: dict[int, set[int]] = field(default_factory=dict)


def prune_task_tables(source: ScannedSource, execution: Execution) -> ScannedSource:
    """Return `source` with task tables that contain only the texts that its episodes refer to.

    A step whose instruction was replaced refers to the new text. The remaining texts keep their indices.
    """
    if not (tables := find_task_tables(source.info.metadata, source.schema)):
        return source
    extras, row_counts = dict(source.info.metadata.get(EXTRAS, {})), count_actions(source.index.headers).tolist()
    episode_ids = (
        read_episode_ids(source, execution) if extras.get("episodes") and has_episode_ids(source.schema) else ()
    )
    entries = {index: extras["episodes"][key] for index, key in enumerate(episode_ids) if key in extras["episodes"]}
    shortened_episodes = {
        index for index, entry in entries.items() if entry.get("length") not in (None, row_counts[index])
    }
    usage = _scan_usage(source, tables, shortened_episodes, execution)
    if usage.new_texts:
        texts = dict(tables[TASKS].texts)
        new_indices = add_texts(texts, usage.new_texts)
        source = RelabeledTaskSource(source, tables[TASKS], new_indices)
        tables[TASKS] = TaskTable(texts, tables[TASKS].paths)
        usage.indices[TASKS] |= {new_indices[text] for text in usage.new_texts}
    for index in usage.relabeled_episodes & entries.keys():
        entries[index] = {key: value for key, value in entries[index].items() if key not in (TASKS, "length")}
    for index in usage.episode_indices.keys() - usage.relabeled_episodes:
        table_texts = tables[TASKS].texts
        unused_texts = set(table_texts.values()) - set(map(table_texts.get, usage.episode_indices[index]))
        remaining_tasks = [text for text in entries[index][TASKS] if text not in unused_texts]
        entries[index] = entries[index] | {TASKS: remaining_tasks, "length": row_counts[index]}
    if "episodes" in extras:
        extras["episodes"] = {episode_ids[index]: entry for index, entry in entries.items()}
    listed_texts = {text for entry in extras.get("episodes", {}).values() for text in entry.get(TASKS, ())}
    metadata = dict(source.info.metadata)
    for name, table in tables.items():
        texts = {
            task_index: text
            for task_index, text in table.texts.items()
            if task_index in usage.indices[name] or text in listed_texts
        }
        metadata[name] = serialize_texts(texts)
    if "task_fields" in extras:
        remaining_texts = set(metadata.get(TASKS, {}).values())
        extras["task_fields"] = {text: row for text, row in extras["task_fields"].items() if text in remaining_texts}
    if "total_tasks" in metadata.get("info", ()) and TASKS in tables:
        metadata["info"] = metadata["info"] | {"total_tasks": len(metadata[TASKS])}
    return source.with_info(metadata=metadata | ({EXTRAS: extras} if extras else {}))


def _scan_usage(
    source: ScannedSource, tables: Mapping[str, TaskTable], shortened_episodes: set[int], execution: Execution
) -> _TaskTableUsage:
    """Return the table indices that `source` uses. For `shortened_episodes`, also collect them per episode."""
    task_paths = tables[TASKS].paths if shortened_episodes and TASKS in tables else []
    has_instruction = _is_instruction_authoritative(source, tables)
    paths = [path for table in tables.values() for path in table.paths]
    schema = source.schema.select_fields([*paths, *[_INSTRUCTION] * has_instruction])

    def scan_partition(episode_indices: Array) -> _TaskTableUsage:
        usage = _TaskTableUsage({name: set() for name in tables})
        for batch in source.read(episode_indices, schema):
            has_action = compute_action_mask(source.index.headers[batch.indices])
            is_relabeled = np.zeros(batch.lengths.sum(), bool)
            for start, stop, text in _find_relabeled_runs(batch, tables[TASKS]) if has_instruction else ():
                is_relabeled[start:stop] = True
                usage.new_texts.append(text)
            usage.relabeled_episodes.update(np.repeat(batch.indices, batch.lengths)[is_relabeled].tolist())
            for episode in batch.split() if task_paths else ():
                if (index := int(episode.indices[0])) in shortened_episodes:
                    usage.episode_indices[index] = {
                        task_index for path in task_paths for task_index in np.unique(episode.steps[path]).tolist()
                    }
            for name, table in tables.items():
                for path in table.paths:
                    column = batch.steps[path].reshape(len(is_relabeled), -1)
                    is_used = has_action[:, None] | (column != 0)  # A zero in a padding step refers to no text.
                    if has_instruction and name == TASKS:
                        is_used &= ~is_relabeled[:, None] | (column != batch.steps[TASK_INDEX].reshape(-1, 1))
                    usage.indices[name].update(np.unique(column[is_used]).tolist())
        return usage

    total_usage = _TaskTableUsage({name: set() for name in tables})
    for usage in map_partitions(source, np.arange(len(source)), scan_partition, execution):
        total_usage.new_texts += usage.new_texts
        total_usage.relabeled_episodes |= usage.relabeled_episodes
        total_usage.episode_indices |= usage.episode_indices
        for name, indices in usage.indices.items():
            total_usage.indices[name] |= indices
    return total_usage


def _is_instruction_authoritative(source: Source, tables: Mapping[str, TaskTable]) -> bool:
    """Return whether `language_instruction` overrides the task table in `source`.

    If `language_instruction` is a column of the LeRobot dataset, it is independent of the task, unless the
    `instructions` option set it.
    """
    instruction = source.schema.steps.get(_INSTRUCTION)
    if not (instruction and instruction.is_string and instruction.shape in ((), (1,))):
        return False
    if TASKS not in tables or TASK_INDEX not in tables[TASKS].paths:
        return False
    changes = (change for change in source.info.provenance.changes if isinstance(change, dict))
    was_set = any("instructions" in change.get("config", ()) for change in changes)
    return was_set or _INSTRUCTION not in find_lerobot_info(source.info.metadata)["features"]
