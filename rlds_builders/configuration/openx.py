"""The `openx` profile: the layout that Open X-Embodiment trainers expect.

These trainers read steps with `SkipDecoding`, which returns any field that is stored as bytes as a string. They also
repeat every episode field once per step.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rlds_builders.configuration.config_model import ConfigFile, ImageSettings
from rlds_builders.configuration.field_plan import STRUCTURAL_PATHS
from rlds_builders.configuration.image_edits import ImageEdit, ImageEditRule
from rlds_builders.configuration.libero import LiberoInstructionRule
from rlds_builders.configuration.openx_action import ACTION_PATH, create_action_rule
from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.field_patterns import match_field_paths
from rlds_builders.episodes.images import move_channels_last
from rlds_builders.episodes.name_tokens import has_word
from rlds_builders.episodes.schema import Field, Schema, is_in_group, select_by_prefix
from rlds_builders.errors import format_name_list
from rlds_builders.formats import key_aliases
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.formats.instructions import STEP_INSTRUCTION_PATH
from rlds_builders.formats.robot_fields import find_robot_state_paths, is_timestamp_field, select_instruction_fields
from rlds_builders.formats.source import Source
from rlds_builders.storage.directory_listing import to_natural_sort_key
from rlds_builders.transforms.field_rules import (
    CastRule,
    CopyRule,
    FieldInput,
    FieldRule,
    InstructionRule,
    JoinRule,
    cast_column,
)
from rlds_builders.transforms.projected_source import FieldMapping

STATE_PATH, INSTRUCTION_PATH = "observation/state", STEP_INSTRUCTION_PATH
IMAGE_PATH, WRIST_IMAGE_PATH = "observation/image", "observation/wrist_image"

_SAMPLE_EPISODE_COUNT = 8
_MAX_TEXT_BYTES = 256
_NO_INSTRUCTION_NOTE = Diagnostic(
    f"{INSTRUCTION_PATH} is empty, because the source has no instructions. Octo can train with goal images instead, "
    "and the OpenVLA settings substitute the dataset's name. To set an instruction, pass {remedy}.",
    {"instruction": "TEXT"},
)


def plan_instruction(text: str | None, source: Source, uses_file_name: bool) -> FieldMapping:
    """Return a mapping that sets `language_instruction` in each step to the instruction in `source`.

    Steps without an instruction get `text`, or else, if `uses_file_name` is set, the task in the LIBERO file name.
    """
    field_mapping = FieldMapping.create_identity(source.schema)
    # The field `task` is often only an identifier, so `text` takes precedence over that field.
    schema = select_instruction_fields(source.schema, key_aliases.INSTRUCTION_KEYS) if text else source.schema
    field_mapping.steps[INSTRUCTION_PATH] = rule = InstructionRule(schema, text or "")
    input_names = [field_input.path for field_input in rule.inputs] + ([repr(text)] if text else [])
    if uses_file_name and not text:
        field_mapping.steps[INSTRUCTION_PATH] = LiberoInstructionRule(source, schema)
        input_names.append("the file's name")
    if not input_names:
        field_mapping.notes.append(_NO_INSTRUCTION_NOTE)
    elif input_names != [INSTRUCTION_PATH]:
        field_mapping.notes.append(f"{INSTRUCTION_PATH}: {', or where that is empty, '.join(input_names)}.")
    return field_mapping


def plan_layout(source: Source, config: ConfigFile) -> FieldMapping:
    """Return the mapping from the fields of `source` to the Open X layout, with the codecs that `config` sets."""
    field_mapping = FieldMapping.create_identity(source.schema)
    step_inputs = {path: rule.inputs[0] for path, rule in field_mapping.steps.items()}
    jpeg_paths = _select_jpeg_paths(source, config)
    camera_rules = {
        path: _create_camera_rule(field_input, field_input.path in jpeg_paths)
        for path, field_input in _assign_camera_paths(step_inputs).items()
    }
    standard_rules = (
        {ACTION_PATH: create_action_rule(source, step_inputs)} | camera_rules | _create_state_rules(step_inputs)
    )
    field_mapping.notes += [
        f"{path}: from {format_name_list(field_input.path for field_input in rule.inputs)}."
        for path, rule in standard_rules.items()
        if [field_input.path for field_input in rule.inputs] != [path]
    ]
    if field_mapping.notes:
        field_mapping.notes.append("To override a choice, add a rule for that field under `steps` in a config.")
    field_mapping.notes += [
        f"The source has no field to use as {path}." for path in (STATE_PATH, IMAGE_PATH) if path not in standard_rules
    ]
    if encoded_paths := [path for path, rule in camera_rules.items() if rule.inputs[0].path in jpeg_paths]:
        message = (
            f"{format_name_list(encoded_paths)}: JPEG at quality {camera_rules[encoded_paths[0]].field.quality}, "
            "which is lossy. For lossless images, pass {remedy}."
        )
        field_mapping.notes.append(Diagnostic(message, {"images": "png"}))
    camera_input_paths = {rule.inputs[0].path for rule in camera_rules.values()}
    other_step_rules = {
        field_path: _create_compatible_rule(field_input)
        for field_path, field_input in step_inputs.items()
        if not is_in_group(field_path, *standard_rules, *camera_input_paths, "next_observation")
    }
    other_step_rules.pop("observation", None)  # `observation` becomes a group, so it cannot also be a leaf field.
    field_mapping.steps = standard_rules | {path: rule for path, rule in other_step_rules.items() if rule}
    sample = _read_sample(source)
    episode_rules = {
        field_path: _create_compatible_rule(episode_rule.inputs[0])
        for field_path, episode_rule in field_mapping.episode.items()
        if _is_small_scalar(episode_rule.inputs[0], sample)
    }
    field_mapping.episode = {path: rule for path, rule in episode_rules.items() if rule}
    rules = [*field_mapping.steps.values(), *field_mapping.episode.values()]
    used_paths = {field_input.path for rule in rules for field_input in rule.inputs}
    if omitted_paths := [
        field_path
        for field_path in (*step_inputs, *source.schema.episode)
        if field_path not in used_paths and not is_in_group(field_path, "present")
    ]:
        field_mapping.notes.append(
            "Omitted, because trainers cannot read them or would repeat them for each step: "
            f"{format_name_list(omitted_paths)}."
        )
    field_mapping.notes += _describe_rounding(rules, sample)
    return field_mapping


def list_camera_paths(step_fields: Mapping[str, Field]) -> list[str]:
    """Return the paths of the color and grayscale cameras in `step_fields`."""
    return [
        path
        for path, stored_field in step_fields.items()
        if images.is_image(field := move_channels_last(stored_field), has_cameras=True)
        and images.is_jpeg_compatible(path, field)
        and not is_in_group(path, "next_observation")
    ]


def _select_jpeg_paths(source: Source, config: ConfigFile) -> set[str]:
    """Return the paths of the color cameras of `source` for which `config` sets no codec.

    Single-channel images and small grids are excluded, because they may contain labels.
    """
    step_fields = source.schema.steps
    explicit_codec_paths = {
        path
        for name, rule in config.steps.items()
        if rule.codec
        for path in match_field_paths(name, step_fields, "steps")
    }
    return {
        path
        for path in list_camera_paths(step_fields)
        if not (config.images.codec or path in explicit_codec_paths or step_fields[path].codec == "jpeg")
        and (field := move_channels_last(step_fields[path])).shape[2] == 3
        and (images.is_image(field) or (field.image and None in field.shape))
        and images.is_jpeg_compatible(field.original_path or path, field)
    }


def _assign_camera_paths(step_inputs: dict[str, FieldInput]) -> dict[str, FieldInput]:
    """Return the cameras in `step_inputs`, keyed by their paths in the Open X layout."""

    def rank_main_view(path: str) -> tuple[bool, list[bool]]:
        is_grayscale = move_channels_last(step_inputs[path].field).shape[2] == 1
        return is_grayscale, [not has_word(path, [view]) for view in key_aliases.MAIN_VIEW_WORDS]

    camera_paths = list_camera_paths({path: field_input.field for path, field_input in step_inputs.items()})
    assignments = {path: path for path in (IMAGE_PATH, WRIST_IMAGE_PATH) if path in camera_paths}
    unassigned_paths = sorted((path for path in camera_paths if path not in assignments), key=to_natural_sort_key)
    wrist_paths = [path for path in unassigned_paths if has_word(path, key_aliases.WRIST_WORDS)]
    wrist_paths.sort(key=lambda path: not has_word(path, ["right"]))
    view_paths = sorted((path for path in unassigned_paths if path not in wrist_paths), key=rank_main_view)
    assignments = {
        path: candidates[0]
        for path, candidates in ((IMAGE_PATH, view_paths), (WRIST_IMAGE_PATH, wrist_paths))
        if candidates
    } | assignments
    for input_path in (path for path in unassigned_paths if path not in assignments.values()):
        # Trainers find a camera only directly under observation.
        path = "observation/" + input_path.removeprefix("observation/").removeprefix("images/").replace("/", "_")
        while path in (*assignments, IMAGE_PATH, WRIST_IMAGE_PATH, STATE_PATH) or (
            path != input_path and select_by_prefix(step_inputs, path)
        ):
            path += "_image"
        assignments[path] = input_path
    return {path: step_inputs[input_path] for path, input_path in assignments.items()}


def _create_camera_rule(field_input: FieldInput, as_jpeg: bool = False) -> FieldRule:
    image_edit = ImageEdit.from_settings(
        field_input.path, field_input.field, ImageSettings(codec="jpeg" if as_jpeg else None)
    )
    return (
        CopyRule(field_input, image_edit.derive_field(field_input.field))
        if field_input.field.image
        else ImageEditRule(field_input, image_edit)
    )


def _create_state_rules(step_inputs: dict[str, FieldInput]) -> dict[str, FieldRule]:
    """Return the rule for `observation/state` by its path, or {} if `step_inputs` contains no state."""
    # `step_inputs` is sorted by path, because the stored field order is arbitrary.
    sorted_fields = {path: step_inputs[path].field for path in sorted(step_inputs, key=to_natural_sort_key)}
    vector_fields = {path: field for path, field in sorted_fields.items() if field.is_dense and len(field.shape) <= 1}
    observation_fields = select_by_prefix(vector_fields, "observation") or select_by_prefix(vector_fields, "states")
    # Exclude timestamps and embeddings, which would dominate the state vector. Also, float32 cannot distinguish
    # consecutive timestamps.
    sensor_paths = [
        path
        for path in observation_fields
        if not (is_timestamp_field(path) or has_word(path, key_aliases.EMBEDDING_WORDS))
    ]
    paths = find_robot_state_paths(vector_fields) or find_robot_state_paths(vector_fields, "") or sensor_paths
    return {STATE_PATH: JoinRule([step_inputs[path] for path in paths], "float32")} if paths else {}


def _create_compatible_rule(field_input: FieldInput) -> FieldRule | None:
    """Return a rule that stores `field_input` in a form that trainers can read, or None if there is no such form."""
    field = field_input.field
    if field.is_ragged or 0 in field.shape or (field.image and field.shape[3:]):
        return None
    if field.dtype == "uint16" and not field_input.is_step_field:
        return CastRule(field_input, "int32")  # TensorFlow 2.15 has no uint16 kernel for `tf.repeat`.
    if field.image or not field.is_dense or not field.is_packed:
        return CopyRule(field_input)
    if field_input.is_step_field and (images.is_image(field, has_cameras=True) or images.is_2d_image(field)):
        return _create_camera_rule(field_input)
    return CastRule(field_input, "float32" if field.is_float else "int32")


def _read_sample(source: Source) -> EpisodeBatch:
    """Read the episode fields and the float64 step fields of the first episodes of `source`."""
    float64_fields = {
        path: field for path, field in source.schema.steps.items() if field.is_dense and field.dtype == "float64"
    }
    return EpisodeBatch.join(
        source.read(
            source.info.episodes.original_order[:_SAMPLE_EPISODE_COUNT], Schema(float64_fields, source.schema.episode)
        )
    )


def _is_small_scalar(field_input: FieldInput, sample: EpisodeBatch) -> bool:
    """Return whether the episode field `field_input` is a scalar number, or a short string in `sample`."""
    if field_input.field.shape or not field_input.field.is_string or is_in_group(field_input.path, *STRUCTURAL_PATHS):
        return not field_input.field.shape
    return max(map(len, sample.episode[field_input.path])) <= _MAX_TEXT_BYTES


def _describe_rounding(rules: Iterable[FieldRule], sample: EpisodeBatch) -> Sequence[str]:
    """Return a note on the float64 inputs of `rules` and their largest rounding error in `sample`, or [] if `rules`
    have no such input.
    """
    float64_inputs = {
        field_input.path: field_input
        for rule in rules
        for field_input in rule.inputs
        if field_input.field.dtype == "float64"
    }
    if not float64_inputs:
        return []
    max_errors = {}
    for path, field_input in float64_inputs.items():
        exact_values = field_input.get_column(sample, per_step=False)
        exact_values = exact_values[np.abs(exact_values) <= np.finfo(np.float32).max]
        max_errors[path] = float(np.abs(cast_column(exact_values, "float32") - exact_values).max(initial=0))
    max_error_path = max(max_errors, key=lambda path: max_errors[path])
    return [
        f"Rounded from float64 to float32: {format_name_list(float64_inputs)}. In the first {len(sample)} episodes, "
        f"the maximum rounding error is {max_errors[max_error_path]:.2g} ({max_error_path})."
    ]
