"""A source whose fields are computed by rules from the fields of another source."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self, overload

from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field, Schema, get_mask_path, is_in_group, select_by_prefix
from rlds_builders.errors import UsageError, add_error_context
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import SourceTransform, as_scanned, derive_info, list_addressable_cameras
from rlds_builders.transforms.field_rules import CombinedMaskRule, CopyRule, FieldInput, FieldRule


@dataclass
class FieldMapping:
    """The rule for each field of a projection.

    A mask has no rule: it is derived from the masks of its field's inputs.
    """

    source_schema: Schema
    steps: dict[str, FieldRule]
    episode: dict[str, FieldRule]
    notes: list[Diagnostic | str]  # One summary line per change.

    @classmethod
    def create_identity(cls, schema: Schema) -> Self:
        """Return the mapping that copies every field of `schema`."""

        def create_copy_rules(fields: dict[str, Field], is_step_field: bool) -> dict[str, FieldRule]:
            mask_paths = {get_mask_path(path) for path in fields}
            return {
                field_path: CopyRule(FieldInput(field_path, field, is_step_field))
                for field_path, field in fields.items()
                if field_path not in mask_paths
            }

        return cls(schema, create_copy_rules(schema.steps, True), create_copy_rules(schema.episode, False), [])

    def list_input_masks(self, rule: FieldRule) -> list[FieldInput]:
        masks = []
        for field_input in rule.inputs:
            fields, path = field_input.select_level(self.source_schema), get_mask_path(field_input.path)
            if path in fields:
                masks.append(FieldInput(path, fields[path], field_input.is_step_field))
        return masks


class ProjectedSource(SourceTransform):
    """The episodes of `source` with the fields that `fields` defines. `project_fields` also preserves a scan."""

    def __init__(self, source: Source, fields: FieldMapping) -> None:
        self._steps, self._episode = _with_masks(fields, fields.steps), _with_masks(fields, fields.episode)
        self._notes = tuple(fields.notes)
        super().__init__(source)

    def transform_info(self) -> SourceInfo:
        step_fields, parent_step_fields = _collect_output_fields(self._steps), self.parent.schema.steps
        tuple_paths = [
            group
            for group in self.parent.schema.tuples
            if select_by_prefix(step_fields, group).keys() == select_by_prefix(parent_step_fields, group).keys()
        ]
        info = derive_info(
            self.parent.info,
            Schema(step_fields, _collect_output_fields(self._episode), frozenset(tuple_paths)),
            self._notes,
        )
        return info if _is_copy(self._episode, "episode_id") else info.replace(episodes=info.episodes.replace(ids=None))

    def copies_field(self, path: str | None) -> bool:
        return path is not None and _is_copy(self._steps, path) and self._steps[path].inputs[0].is_step_field

    def list_addressable_cameras(self) -> Collection[str]:
        parent_cameras, step_rules = list_addressable_cameras(self.parent), self._steps
        copied_inputs = {path: rule.inputs[0] for path, rule in step_rules.items() if isinstance(rule, CopyRule)}
        return [
            path
            for path, field_input in copied_inputs.items()
            if field_input.path in parent_cameras and field_input.field == step_rules[path].field
        ]

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        outputs = [(True, path, self._steps[path], field) for path, field in schema.steps.items()]
        outputs += [(False, path, self._episode[path], field) for path, field in schema.episode.items()]
        inputs = [field_input for _, _, rule, field in outputs for field_input in rule.list_required_inputs(field)]
        parent_schema, batches, episode_numbers = _create_request_schema(inputs), [], self.info.episodes.numbers
        for batch in self.parent.read(indices, parent_schema, threads):
            output_batch = EpisodeBatch(batch.lengths, {}, {}, batch.indices)
            first_number, last_number = episode_numbers[batch.indices[[0, -1]]]
            for per_step, path, rule, field in outputs:
                with add_error_context(f"{self.path}: episodes {first_number} to {last_number}, field {path}"):
                    input_batch = _convert_input_codecs(batch, parent_schema, rule.list_required_inputs(field))
                    column = rule.compute_column(input_batch, field, per_step, threads)
                (output_batch.steps if per_step else output_batch.episode)[path] = column
            batches.append(output_batch)
        return EpisodeBatch.join(batches)


@overload
def project_fields(source: ScannedSource, fields: FieldMapping) -> ScannedSource: ...
@overload
def project_fields(source: Source, fields: FieldMapping) -> Source: ...
def project_fields(source: Source, fields: FieldMapping) -> Source:
    """Return the `ProjectedSource` of `source` with `fields`, as a `ScannedSource` if `source` is scanned."""
    projected_source = ProjectedSource(source, fields)
    return as_scanned(projected_source) if isinstance(source, ScannedSource) else projected_source


def _is_copy(rules: dict[str, FieldRule], path: str) -> bool:
    """Return whether `rules` copy the field at `path` from the parent's field of that path, in the same codec."""
    rule = rules.get(path)
    return isinstance(rule, CopyRule) and (rule.inputs[0].path, rule.inputs[0].field) == (path, rule.field)


def _create_request_schema(inputs: Iterable[FieldInput]) -> Schema:
    """Return the schema to read for `inputs`. An image that is needed in two codecs is read with the lazy codec."""
    request_schema = Schema({}, {})
    for field_input in inputs:
        fields = field_input.select_level(request_schema)
        if fields.setdefault(field_input.path, field_input.field).codec != field_input.field.codec:
            fields[field_input.path] = field_input.field.replace(codec=LAZY_CODEC)
    return request_schema


def _convert_input_codecs(batch: EpisodeBatch, request_schema: Schema, inputs: Sequence[FieldInput]) -> EpisodeBatch:
    """Return the columns of `inputs` from `batch`, transcoded from `request_schema` to the codecs of `inputs`."""
    input_batch = EpisodeBatch(batch.lengths, {}, {}, batch.indices)
    for field_input in inputs:
        column, field = (
            field_input.select_level(batch)[field_input.path],
            field_input.select_level(request_schema)[field_input.path],
        )
        has_same_codec = field.codec == field_input.field.codec
        field_input.select_level(input_batch)[field_input.path] = (
            column if has_same_codec else images.transcode_column(column, field, field_input.field)
        )
    return input_batch


def _with_masks(fields: FieldMapping, rules: dict[str, FieldRule]) -> dict[str, FieldRule]:
    masks = {get_mask_path(path): fields.list_input_masks(rule) for path, rule in rules.items() if rule.is_masked}
    return rules | {path: CombinedMaskRule(inputs) for path, inputs in masks.items() if inputs}


def _collect_output_fields(rules: dict[str, FieldRule]) -> dict[str, Field]:
    """Return the output field of each of `rules`. Raise `UsageError` if one path is a prefix of another."""
    for path in rules:
        if nested_path := next(
            (other_path for other_path in rules if other_path != path and is_in_group(other_path, path)), None
        ):
            raise UsageError(
                f"{path} would be both a value and the group that contains {nested_path}. Rename or drop one "
                "of the two fields."
            )
    fields = {path: rule.field for path, rule in rules.items()}
    for path, rule in rules.items():
        if rule.inputs and (field_input := rule.inputs[0]).path != path:
            fields[path] = rule.field.replace(original_path=field_input.field.original_path or field_input.path)
    return {
        field_path: field if not field.keys or "/".join(field.keys) == field_path else field.replace(keys=None)
        for field_path, field in fields.items()
    }
