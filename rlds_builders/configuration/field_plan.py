"""Resolving a config's `steps`, `episode`, `keep`, `drop` and `images` keys against a source's schema."""

from rlds_builders.configuration.config_model import ConfigFile, FieldConfig, ImageSettings
from rlds_builders.configuration.image_edits import ImageEdit, ImageEditRule
from rlds_builders.episodes.field_patterns import is_pattern_match, match_field_paths
from rlds_builders.episodes.headers import EPISODE_FIELDS, FLAG_FIELDS
from rlds_builders.episodes.images import is_2d_image, is_camera
from rlds_builders.episodes.schema import is_in_group, select_by_prefix
from rlds_builders.errors import UsageError, format_name_list
from rlds_builders.formats.source import Source
from rlds_builders.transforms.field_rules import CastRule, ConstantTextRule, CopyRule, FieldInput, FieldRule, JoinRule
from rlds_builders.transforms.projected_source import FieldMapping

# The fields that RLDS requires. No config rule can change them.
STRUCTURAL_PATHS = (*FLAG_FIELDS, *EPISODE_FIELDS, "ending", "present")


def plan_fields(config: ConfigFile, source: Source) -> FieldMapping:
    """Return the mapping from the fields of `source` to the fields that `config` specifies."""
    identity_mapping = FieldMapping.create_identity(source.schema)
    step_inputs = {path: rule.inputs[0] for path, rule in identity_mapping.steps.items()}
    episode_inputs = {path: rule.inputs[0] for path, rule in identity_mapping.episode.items()}
    step_rules = _create_configured_rules("steps", config.steps, episode_inputs | step_inputs, config.images)
    episode_rules = _create_configured_rules("episode", config.episode, episode_inputs, ImageSettings())
    kept_paths = _select_kept_paths(config, [*step_inputs, *episode_inputs], [*step_rules, *episode_rules])

    def create_level_rules(
        inputs: dict[str, FieldInput], configured_rules: dict[str, FieldRule]
    ) -> dict[str, FieldRule]:
        """Return `configured_rules`, plus a rule for each of `inputs` in `kept_paths`.

        An input that `configured_rules` consume gets no rule, unless its path is in `config.keep` or under
        `STRUCTURAL_PATHS`.
        """
        consumed_paths = {
            field_input.path for field_rule in configured_rules.values() for field_input in field_rule.inputs
        }
        replaced_paths = {
            path
            for path in consumed_paths
            if path not in (config.keep or ()) and not is_in_group(path, *STRUCTURAL_PATHS)
        }
        remaining_inputs = {
            path: field_input
            for path, field_input in inputs.items()
            if path in kept_paths and path not in replaced_paths
        }
        return {
            path: _create_single_input_rule(path, field_input, FieldConfig(), config.images)
            for path, field_input in remaining_inputs.items()
        } | configured_rules

    field_mapping = FieldMapping(
        source.schema,
        create_level_rules(step_inputs, step_rules),
        create_level_rules(episode_inputs, episode_rules),
        [],
    )
    _match_next_observations(field_mapping.steps, config, step_inputs, kept_paths)
    rule_items = [*field_mapping.steps.items(), *field_mapping.episode.items()]
    field_mapping.notes += filter(None, (_describe_rule(path, field_rule) for path, field_rule in rule_items))
    used_paths = {field_input.path for _, field_rule in rule_items for field_input in field_rule.inputs}
    if omitted_paths := [path for path in (*step_inputs, *episode_inputs) if path not in used_paths]:
        field_mapping.notes.append(f"Omitted {format_name_list(omitted_paths)}.")
    return field_mapping


def _match_next_observations(
    rules: dict[str, FieldRule], config: ConfigFile, step_inputs: dict[str, FieldInput], kept_paths: set[str]
) -> None:
    """Update `rules` so that each `next_observation` field in `step_inputs` gets the rule of its observation field.

    A `next_observation` field is omitted if its observation field is omitted, or if an input of the observation's rule
    has no stored next value. A field that `config.steps` names explicitly is not updated.
    """
    rule_names = [name for path, rule in config.steps.items() for name in (path, *(rule.sources or ()))]
    explicit_names = [name for name in rule_names if name.startswith("next_observation")]

    def is_explicit(path: str) -> bool:
        return any(is_pattern_match(name, f"next_{path}") for name in explicit_names)

    paired_paths = {
        path
        for path, field_input in select_by_prefix(step_inputs, "observation").items()
        if f"next_{path}" in step_inputs
        and f"next_{path}" in kept_paths
        and _has_same_type(field_input, step_inputs[f"next_{path}"])
    }
    next_rules = {
        path: rule.with_input_paths(
            lambda field_input: f"next_{field_input.path}" if field_input.is_step_field else field_input.path
        )
        for path, rule in select_by_prefix(rules, "observation").items()
        if (paths := {field_input.path for field_input in rule.inputs if field_input.is_step_field})
        and paths <= paired_paths
    }
    for path in paired_paths - next_rules.keys():
        is_kept_alone = config.keep is not None and path not in kept_paths and path not in rules
        if not (is_kept_alone or is_explicit(path)):
            rules.pop(f"next_{path}", None)
    # `_describe_rule` returns None for an unchanged observation field, whose `next_observation` field keeps its
    # existing rule.
    rules |= {
        f"next_{path}": rule
        for path, rule in next_rules.items()
        if not is_explicit(path) and _describe_rule(path, rules[path])
    }


def _has_same_type(first_input: FieldInput, second_input: FieldInput) -> bool:
    return (first_input.field.dtype, first_input.field.shape) == (second_input.field.dtype, second_input.field.shape)


def _select_kept_paths(config: ConfigFile, source_paths: list[str], rule_paths: list[str]) -> set[str]:
    """Return the paths among `source_paths` and `rule_paths` that pass the `keep` and `drop` keys of `config`."""
    paths = list(dict.fromkeys([*source_paths, *rule_paths]))
    if conflicting_paths := [name for name in config.drop if name in rule_paths]:
        raise UsageError(
            f"drop: field {conflicting_paths[0]} is also defined by a rule. Remove the rule or the drop entry."
        )
    dropped_paths = {path for name in config.drop for path in match_field_paths(name, paths, "drop", is_required=True)}
    if structural_names := [name for name in config.drop if is_in_group(name, *STRUCTURAL_PATHS)]:
        raise UsageError(
            f"drop: field {structural_names[0]} is part of RLDS's structure and cannot be dropped. Remove it from "
            "`drop`."
        )
    listed_paths = {path for name in config.keep or () for path in match_field_paths(name, paths, "keep")}
    kept_paths = set(paths) if config.keep is None else listed_paths | {"discount"}
    return (kept_paths - dropped_paths) | {path for path in paths if is_in_group(path, *STRUCTURAL_PATHS)}


def _create_configured_rules(
    key: str, rules: dict[str, FieldConfig], available_inputs: dict[str, FieldInput], default_settings: ImageSettings
) -> dict[str, FieldRule]:
    """Return a `FieldRule` for each field that `rules`, the value of the config's `key`, define."""
    field_rules: dict[str, FieldRule] = {}
    for path, rule in rules.items():
        config_key, names = f"{key}.{path}", rule.sources or [path]
        if is_in_group(path, *STRUCTURAL_PATHS):
            raise UsageError(
                f"{config_key}: this field is part of RLDS's structure, so a config cannot set it. Remove the "
                "rule, or choose another field name."
            )
        if rule.text is not None:
            field_rules[path] = ConstantTextRule(rule.text)
            continue
        inputs = [
            available_inputs[input_path]
            for name in names
            for input_path in match_field_paths(name, available_inputs, config_key)
        ]
        if "*" in path:
            if rule.sources:
                raise UsageError(
                    f"{config_key}: a pattern rule changes the matching fields in place, so it cannot have "
                    f"`from`; got from: {rule.sources}. Remove `from`, or use a field name without `*`."
                )
            field_rules |= {
                field_input.path: _create_single_input_rule(field_input.path, field_input, rule, default_settings)
                for field_input in inputs
            }
        elif len(names) == 1 and "*" not in names[0]:
            inputs_by_path = {path + field_input.path.removeprefix(names[0]): field_input for field_input in inputs}
            field_rules |= {
                new_path: _create_single_input_rule(new_path, field_input, rule, default_settings)
                for new_path, field_input in inputs_by_path.items()
            }
        elif not inputs:
            raise UsageError(
                f"{config_key}: no field matches {', '.join(names)}; expected at least 1. Correct `from`, or list "
                "the fields with `rlds-builders inspect`."
            )
        elif len(inputs) == 1:
            field_rules[path] = _create_single_input_rule(path, inputs[0], rule, default_settings)
        elif rule.specified_values:
            raise UsageError(
                f"{config_key}: the image settings {', '.join(rule.specified_values)} require 1 input field, "
                f"but the rule joins {len(inputs)} fields. Remove the settings, or list one field in `from`."
            )
        else:
            field_rules[path] = JoinRule(inputs, rule.dtype)
    return field_rules


def _create_single_input_rule(
    path: str, field_input: FieldInput, rule: FieldConfig, default_settings: ImageSettings
) -> FieldRule:
    """Return the `FieldRule` that casts, edits or copies `field_input` to `path`, as `rule` specifies."""
    field = field_input.field
    if rule.dtype and rule.dtype != field.dtype:
        if rule.specified_values:
            raise UsageError(
                f"{path}: dtype {rule.dtype} turns an image into a plain array, so the rule cannot also have "
                f"{', '.join(rule.specified_values)}. Remove either `dtype` or the image settings."
            )
        return CastRule(field_input, rule.dtype)
    if field_input.is_step_field and (
        is_camera(field) or (is_2d_image(field) and rule.specified_values) or rule.pixel_range
    ):
        return _create_image_rule(path, field_input, rule, default_settings)
    if rule.specified_values:
        raise UsageError(
            f"{path}: {', '.join(rule.specified_values)} applies only to image fields of steps, but "
            f"{field_input.path} is {field}. Remove the image settings from the rule."
        )
    return CopyRule(field_input)


def _create_image_rule(
    path: str, field_input: FieldInput, camera_settings: ImageSettings, default_settings: ImageSettings
) -> FieldRule:
    """Return the rule for the camera `field_input` at `path`. `camera_settings` override `default_settings`."""
    field = field_input.field
    image_edit = ImageEdit.from_settings(field_input.path, field, camera_settings, default_settings)
    if not image_edit.settings.specified_values:
        return CopyRule(field_input)
    is_requantized = field.codec == "jpeg" and image_edit.settings.quality
    if image_edit.descriptions or is_requantized or not field.image:
        if len(field.shape) > 3:
            raise UsageError(
                f"{path} has shape {field.shape}, which is several images per step; image settings require 1 "
                "image per step. Change the field with the config key `function`."
            )
        return ImageEditRule(field_input, image_edit)
    return CopyRule(field_input, image_edit.derive_field(field))


def _describe_rule(path: str, rule: FieldRule) -> str | None:
    """Return the summary note for the field at `path`, or None if `rule` copies it unchanged."""
    if isinstance(rule, ConstantTextRule):
        return f"{path}: the text {rule.text!r}."
    input_paths, field = [field_input.path for field_input in rule.inputs], rule.field
    input_field = rule.inputs[0].field
    descriptions = [f"from {' + '.join(input_paths)}"] if input_paths != [path] else []
    descriptions += rule.image_edit.descriptions if isinstance(rule, ImageEditRule) else []
    if any(field_input.field.dtype != field.dtype for field_input in rule.inputs):
        descriptions.append(f"cast to {field.dtype}")
    if field.codec == "jpeg" and (input_field.codec != "jpeg" or isinstance(rule, ImageEditRule)):
        descriptions.append(f"JPEG at quality {field.quality}, which is lossy")
    elif field.codec != input_field.codec:
        descriptions.append("PNG")
    return f"{path}: {', '.join(descriptions)}." if descriptions else None
