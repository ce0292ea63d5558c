"""Applying the verdicts, tags and notes of a marks file to a source."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import scan_source
from rlds_builders.configuration.marks_file import EpisodeMarks, read_marks
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.index import NO_NEXT_CHUNK, NOT_CUT
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema, get_mask_path, is_in_group
from rlds_builders.errors import UsageError, format_count
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.storage.paths import PathLike, as_path
from rlds_builders.transforms.field_rules import FieldInput, FieldRule
from rlds_builders.transforms.projected_source import FieldMapping, ProjectedSource
from rlds_builders.transforms.subset import select_episodes

STEP_TAGS_GROUP = "tags"
EPISODE_TAGS_GROUP = "episode_metadata/tags"
NOTE_PATH = "episode_metadata/note"


def read_identities(source: ScannedSource, indices: Array) -> list[dict[str, Any]]:
    """Return a dict with the `id` and the step count, `steps`, of each episode of `source` at `indices`."""
    ids: list[str | None] = [None] * len(indices)
    if "episode_id" in source.schema.episode:
        batches = source.read(indices, source.schema.select_fields(episode=["episode_id"]))
        ids = [ascii(episode_id).strip("'") for batch in batches for episode_id in batch.episode["episode_id"].tolist()]
    return [
        {"id": episode_id, "steps": step_count}
        for episode_id, step_count in zip(ids, source.index.lengths[indices].tolist(), strict=True)
    ]


def assign_marks(marks: Mapping[int, EpisodeMarks], source: ScannedSource, path: Path) -> dict[int, EpisodeMarks]:
    """Return `marks` keyed by episode index in `source`. Raise `UsageError` if `marks` are for another dataset.

    If `source` is a subset, marks on the other episodes are ignored. Each chunk gets the marks of its episode. `path`
    is the marks file, for error messages.
    """
    remedy = (
        "Open the dataset that was marked, with the same options, or specify another file with "
        f"{format_flag_name('marks')}."
    )
    episodes = source.index
    if marks_by_index := _assign_chunk_marks(marks, source):
        return marks_by_index
    if marks and max(marks) >= episodes.number_count:
        raise UsageError(
            f"{path}: expected episodes 0 to {episodes.number_count - 1}, found episode {max(marks)}. {remedy}"
        )
    indices = np.flatnonzero(np.isin(episodes.numbers, list(marks)))
    for index, identity in zip(indices.tolist(), read_identities(source, indices), strict=True):
        episode_number, offset, length = (
            int(episodes.numbers[index]),
            int(episodes.cut_offsets[index]),
            identity["steps"],
        )
        episode_marks = marks[episode_number]
        if offset != NOT_CUT:
            if identity["id"] != episode_marks.id and identity["id"]:
                identity["id"] = identity["id"].rpartition("/")[0]
            is_last_chunk = episodes.next_offsets[index] == NO_NEXT_CHUNK
            identity["steps"] = (
                offset + length if is_last_chunk else max(offset + length, episode_marks.steps or math.inf)
            )
        for key, value in identity.items():
            if getattr(episode_marks, key) not in (None, value):
                raise UsageError(
                    f"{path}: episode {episode_number} is not the one that was marked: expected {key} "
                    f"{getattr(episode_marks, key)!r}, found {value!r}. {remedy}"
                )
        if (max_step := max(map(max, filter(None, episode_marks.step_tags.values())), default=-1)) >= identity["steps"]:
            raise UsageError(
                f"{path}: episode {episode_number}: expected steps 0 to {identity['steps'] - 1}, found step "
                f"{max_step} in step_tags. {remedy}"
            )
        marks_by_index[index] = episode_marks if offset == NOT_CUT else _slice_step_tags(episode_marks, offset, length)
    return marks_by_index


def _assign_chunk_marks(marks: Mapping[int, EpisodeMarks], source: ScannedSource) -> dict[int, EpisodeMarks]:
    """Return `marks` by index in `source` if `marks` refer to single chunks, as in release 0.2.0, and otherwise {}."""
    is_cut = source.index.cut_offsets != NOT_CUT
    if not is_cut.any():
        return {}
    indices_by_identity = {
        (identity["id"], identity["steps"]): index
        for index, identity in enumerate(read_identities(source, np.arange(len(source))))
        if identity["id"]
    }
    marks_by_identity = {(episode_marks.id, episode_marks.steps): episode_marks for episode_marks in marks.values()}
    marks_by_index = {
        indices_by_identity[key]: marks_by_identity[key]
        for key in marks_by_identity.keys() & indices_by_identity.keys()
    }
    is_for_chunks = len(marks_by_index) == len(marks) and any(
        is_cut[index] or marks.get(int(source.index.numbers[index])) is not episode_marks
        for index, episode_marks in marks_by_index.items()
    )
    return marks_by_index if is_for_chunks else {}


def _slice_step_tags(marks: EpisodeMarks, offset: int, length: int) -> EpisodeMarks:
    """Return `marks` with the step tags of `length` steps from `offset`, renumbered from 0."""
    step_tags = {
        tag: [step_index - offset for step_index in step_indices if 0 <= step_index - offset < length]
        for tag, step_indices in marks.step_tags.items()
    }
    return marks.model_copy(update={"step_tags": step_tags})


def with_marks(source: Source, file: PathLike, execution: Execution) -> Source:
    """Return `source` without the episodes that the marks `file` rejects, and with its tags and notes as new fields."""
    path = as_path(file)
    return apply_marks(source, read_marks(path), path, execution)


def apply_marks(source: Source, marks: Mapping[int, EpisodeMarks], path: Path, execution: Execution) -> Source:
    """Apply `marks`, which were already read from `path`, to `source` as `with_marks` does."""
    source = scan_source(source, execution)
    marks_by_index = assign_marks(marks, source, path)
    is_rejected = np.zeros(len(source), bool)
    is_rejected[[index for index, episode_marks in marks_by_index.items() if episode_marks.verdict == "reject"]] = True
    if len(source) and is_rejected.all():
        raise UsageError(
            f"{path} rejects every episode; expected at least 1 of the {len(source):,} episodes to remain. Remove "
            "a reject verdict with `rlds-builders view`."
        )
    rejected_numbers = list(dict.fromkeys(source.index.numbers[is_rejected].tolist()))
    indices = np.flatnonzero(~is_rejected)
    marked_source: Source = select_episodes(source, indices)
    marks_by_index = {
        new_index: marks_by_index[old_index]
        for new_index, old_index in enumerate(indices.tolist())
        if old_index in marks_by_index
    }
    if paths := list((added_schema := _list_added_fields(marks_by_index.values(), source.schema)).get_fields_by_key()):
        marked_source = _MarkedSource(marked_source, added_schema, marks_by_index)
    changes = [*source.info.provenance.changes, {"marks": {"rejected": rejected_numbers, "fields": paths}}]
    provenance = marked_source.info.provenance.replace(
        changes=changes, **({"layouts": {}, "intact": False} if paths else {})
    )
    note = f"Marks: excluded {format_count(len(rejected_numbers), 'rejected episode')}"
    return marked_source.with_info(note + (f", and set {', '.join(paths)}." if paths else "."), provenance=provenance)


class _MarkedSource(ProjectedSource):
    """A projection of `parent` with the tag and note fields of `added_schema`."""

    def __init__(self, parent: Source, added_schema: Schema, marks_by_index: Mapping[int, EpisodeMarks]) -> None:
        self._marks_by_index = marks_by_index
        super().__init__(parent, _plan_fields(parent.schema, added_schema, marks_by_index))

    def compute_cache_key(self) -> Any:
        parent_key = super().compute_cache_key()
        return parent_key and [
            parent_key,
            [[index, marks.annotations] for index, marks in sorted(self._marks_by_index.items())],
        ]


def _list_added_fields(marks: Collection[EpisodeMarks], stored_schema: Schema) -> Schema:
    """Return the schema of the tag and note fields that `marks` set.

    Raise `UsageError` if one of these fields conflicts with `stored_schema`.
    """
    step_tags = sorted(
        {tag for episode_marks in marks for tag, step_indices in episode_marks.step_tags.items() if step_indices}
    )
    tags = sorted({tag for episode_marks in marks for tag in episode_marks.tags})
    added_schema = Schema(
        {f"{STEP_TAGS_GROUP}/{tag}": Field("bool") for tag in step_tags},
        {f"{EPISODE_TAGS_GROUP}/{tag}": Field("bool") for tag in tags}
        | ({NOTE_PATH: Field(TEXT)} if any(episode_marks.note for episode_marks in marks) else {}),
    )
    _require_no_field_conflicts(added_schema, stored_schema)
    return added_schema


def _plan_fields(
    stored_schema: Schema, added_schema: Schema, marks_by_index: Mapping[int, EpisodeMarks]
) -> FieldMapping:
    """Return a mapping that copies `stored_schema` and computes `added_schema` from `marks_by_index`.

    If `stored_schema` already has an added field, the marks are merged into that field and its mask.
    """
    field_mapping = FieldMapping.create_identity(stored_schema)
    for is_step_field, rules, stored_fields in (
        (True, field_mapping.steps, stored_schema.steps),
        (False, field_mapping.episode, stored_schema.episode),
    ):
        for path, field in (added_schema.steps if is_step_field else added_schema.episode).items():
            marked_values = {
                index: _get_marked_rows(marks, path, is_step_field) for index, marks in marks_by_index.items()
            }
            rules[path] = _MarkedFieldRule(
                field, marked_values, [FieldInput(path, field, is_step_field)] * (path in stored_fields)
            )
            if (mask_path := get_mask_path(path)) in stored_fields:
                mask_values = {index: (rows, True) for index, (rows, _) in marked_values.items()}
                rules[mask_path] = _MarkedFieldRule(
                    Field("bool"), mask_values, [FieldInput(mask_path, stored_fields[mask_path], is_step_field)]
                )
    return field_mapping


def _get_marked_rows(marks: EpisodeMarks, path: str, is_step_field: bool) -> tuple[list[int], Any]:
    """Return the row indices at which the `marks` of an episode set the field at `path`, and the value to set."""
    name = path.rpartition("/")[2]
    if is_step_field:
        return marks.step_tags.get(name, []), True
    return ([0] * bool(marks.note), marks.note) if path == NOTE_PATH else ([0] * (name in marks.tags), True)


class _MarkedFieldRule(FieldRule):
    """A rule that writes marks over the stored column in `inputs`, or over zeros if there is none.

    `values` maps an episode index to the marked rows and their value.
    """

    is_masked = False

    def __init__(self, field: Field, values: Mapping[int, tuple[list[int], Any]], inputs: Sequence[FieldInput]) -> None:
        self.field, self._values, self.inputs = field, values, inputs

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        row_count, start_rows = (
            (int(batch.lengths.sum()), batch.starts) if per_step else (len(batch), range(len(batch)))
        )
        column = (
            self.inputs[0].get_column(batch, per_step).copy()
            if self.inputs
            else columns.create_zeros(self.field, row_count)
        )
        for index, start_row in zip(batch.indices.tolist(), start_rows, strict=True):
            rows, value = self._values.get(index, ([], None))
            if rows:
                column[[start_row + row for row in rows]] = value
        return column


def _require_no_field_conflicts(added_schema: Schema, stored_schema: Schema) -> None:
    for key, field in added_schema.get_fields_by_key().items():
        for stored_key, stored_field in stored_schema.get_fields_by_key().items():
            if (is_in_group(key, stored_key) or is_in_group(stored_key, key)) and (stored_key, stored_field) != (
                key,
                field,
            ):
                raise UsageError(
                    f"The marks require the field {key} as {field}, but the dataset has {stored_key} as "
                    f"{stored_field}. Convert the dataset with a config that renames {stored_key}, and apply the "
                    "marks to the result."
                )
