"""Building the single action vector of the `openx` profile."""

import json

from rlds_builders.episodes.schema import select_by_prefix
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats import key_aliases
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flags
from rlds_builders.storage.directory_listing import to_natural_sort_key
from rlds_builders.transforms.field_rules import FieldInput, JoinRule

ACTION_PATH = "action"

_TRANSLATION, _ROTATION, _GRIPPER = range(3)
_COMPONENTS_BY_NAME = {
    **dict.fromkeys(key_aliases.TRANSLATION_KEYS, (_TRANSLATION,)),
    **dict.fromkeys(key_aliases.ROTATION_KEYS, (_ROTATION,)),
    **dict.fromkeys(key_aliases.POSE_KEYS, (_TRANSLATION, _ROTATION)),
    **dict.fromkeys(key_aliases.GRIPPER_KEYS, (_GRIPPER,)),
}
_DROID_SIGNATURE_FIELDS = {
    "action/cartesian_velocity",
    "action/gripper_position",
    "observation/robot_state/joint_positions",
}


def create_action_rule(source: Source, step_inputs: dict[str, FieldInput]) -> JoinRule:
    """Return the rule that concatenates the action fields of `step_inputs` into one float32 vector.

    Raise `UsageError` if the field names do not determine the order.
    """
    action_inputs = list(select_by_prefix(step_inputs, ACTION_PATH).values())
    if not action_inputs or not all(action_input.field.is_dense for action_input in action_inputs):
        action_description = (
            ", ".join(f"{action_input.path} as {action_input.field}" for action_input in action_inputs) or "none"
        )
        raise DataError(
            f"{source.path}: expected a numeric action, found {action_description}. Define one under `steps` "
            "in a config."
        )
    action_inputs.sort(key=lambda action_input: to_natural_sort_key(action_input.path))
    # The fields of a tuple are named 0, 1, ...
    is_numbered = all(name.isdecimal() for action_input in action_inputs for name in action_input.path.split("/")[1:])
    if len(action_inputs) == 1 or is_numbered:
        return JoinRule(action_inputs, "float32")
    motion_inputs = sorted(
        (
            action_input
            for action_input in action_inputs
            if _get_action_field_name(action_input) not in key_aliases.STOP_KEYS
        ),
        key=_get_components,
    )
    components = [component for action_input in motion_inputs for component in _get_components(action_input)]
    if len(motion_inputs) == 1 or (
        motion_inputs and all(map(_get_components, motion_inputs)) and len(components) == len(set(components))
    ):
        return JoinRule(motion_inputs, "float32")
    raise UsageError(_format_ambiguity_message(source, action_inputs))


def _get_action_field_name(action_input: FieldInput) -> str:
    return action_input.path.removeprefix(f"{ACTION_PATH}/").lower()


def _get_components(action_input: FieldInput) -> tuple[int, ...]:
    """Return the components (translation, rotation, gripper) that the name of `action_input` denotes, or ()."""
    return _COMPONENTS_BY_NAME.get(_get_action_field_name(action_input), ())


def _format_ambiguity_message(source: Source, action_inputs: list[FieldInput]) -> str:
    """Return the error message, with editable config lines, for `action_inputs` of `source` whose order is unknown."""
    is_droid = source.schema.steps.keys() >= _DROID_SIGNATURE_FIELDS
    lines = [
        f"{source.path}: expected one action field, or one each for translation, rotation and gripper, found "
        f"{len(action_inputs)} fields whose names do not determine which form the action, or in what order. "
        + f"For raw DROID, pass {format_flags(config='droid')}. " * is_droid
        + "To choose, save these lines as action.yaml, delete and reorder the fields, and pass "
        + f"{format_flags(config='action.yaml')}:",
        "steps:",
        f"  {ACTION_PATH}:",
        *(f"    - {json.dumps(action_input.path)}  # {action_input.field}" for action_input in action_inputs),
        f'drop: ["{ACTION_PATH}/*"]',
    ]
    return "\n".join(lines)
