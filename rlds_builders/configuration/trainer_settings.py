"""The settings with which Octo, OpenVLA and OpenVLA-OFT load a dataset in the `openx` profile."""

import shlex

from rlds_builders.configuration import libero
from rlds_builders.configuration.openx import (
    IMAGE_PATH,
    INSTRUCTION_PATH,
    STATE_PATH,
    WRIST_IMAGE_PATH,
    list_camera_paths,
)
from rlds_builders.configuration.openx_action import ACTION_PATH
from rlds_builders.episodes.name_tokens import has_word
from rlds_builders.formats.key_aliases import WRIST_WORDS
from rlds_builders.formats.source import Source

_OCTO_TEMPLATE = """\
For Octo, as dataset_kwargs in the fine-tuning config:
{{
    "name": {name!r},
    "data_dir": {data_dir!r},
    "image_obs_keys": {{"primary": {cameras[primary]!r}, "wrist": {cameras[wrist]!r}}},
    "proprio_obs_key": {state!r},
    "language_key": {language!r},
    "action_normalization_mask": [True] * {width},
}}
"""
_OPENVLA_TEMPLATE = """\
For OpenVLA and OpenVLA-OFT, at the end of prismatic/vla/datasets/rlds/oxe/configs.py:
OXE_DATASET_CONFIGS[{name!r}] = {{
    "image_obs_keys": {cameras!r},
    "depth_obs_keys": {{"primary": None, "secondary": None, "wrist": None}},
    "state_obs_keys": [{state!r}],
    "state_encoding": StateEncoding.POS_EULER,  # not used
    "action_encoding": ActionEncoding.EEF_POS,  # only selects the masks, which the next line overrides
    "aux_kwargs": {{"absolute_action_mask": [True] * {width}, "action_normalization_mask": {normalization_mask}}},
}}
At the end of transforms.py in the same directory:
OXE_STANDARDIZATION_TRANSFORMS[{name!r}] = {transform}
Run it with --data_root_dir {quoted_dir} --dataset_name {name}
For OpenVLA-OFT, set ACTION_DIM to {width} and PROPRIO_DIM to {state_width} in prismatic/vla/constants.py.
If the actions are joint positions, also set its ACTION_PROPRIO_NORMALIZATION_TYPE to BOUNDS, which does not clip.
{action_note}
"""
_DEFAULT_INSTRUCTION_TEMPLATE = """lambda steps: {{  # OpenVLA skips episodes that have no instruction
    **steps, {key!r}: tf.where(steps[{key!r}] == "", {text!r}, steps[{key!r}])
}}"""
_NO_CAMERA_MESSAGE = "OpenVLA requires a camera, but these episodes have none.\n"
_LIBERO_ACTION_WIDTH = 7


def format_trainer_settings(source: Source, name: str, data_dir: str) -> list[str]:
    """Return the lines of settings for training on `source`, which is stored as `name` in `data_dir`.

    Every action dimension is normalized, because OpenVLA clips unnormalized values to [-1, 1].
    """
    step_fields, camera_keys = source.schema.steps, _assign_camera_keys(source)
    (action_width,) = step_fields[ACTION_PATH].resolve_shape(0)
    configs = [
        provenance_change.get("config", {})
        for provenance_change in source.info.provenance.changes
        if isinstance(provenance_change, dict)
    ]
    normalization_mask, action_note = (
        f"[True] * {action_width}",
        "The policy's actions will have the same units and signs as your demos.",
    )
    has_libero_benchmark = any(config.get("benchmark") == "libero" for config in configs)
    is_libero = action_width == _LIBERO_ACTION_WIDTH and (
        has_libero_benchmark or True in libero.collect_signature_flags(source.info.metadata)
    )
    gripper_values = _sample_gripper_values(source) if is_libero else set()
    # If no gripper value is negative, the user has already remapped the gripper.
    if is_libero and (has_libero_benchmark or min(gripper_values) < 0):
        transform_code = "libero_dataset_transform"
        action_note = (
            "That transform maps the gripper to 1 for open and 0 for closed, which LIBERO's evaluation reverses."
        )
        if len(gripper_values) > 1:  # OpenVLA zeroes a constant dimension, and only denormalization restores it.
            normalization_mask = f"[True] * {action_width - 1} + [False]"
    elif configs[-1].get("instruction"):
        transform_code = "lambda steps: steps"
    else:
        transform_code = _DEFAULT_INSTRUCTION_TEMPLATE.format(key=INSTRUCTION_PATH, text=name.replace("_", " "))
    text = (_OCTO_TEMPLATE + (_OPENVLA_TEMPLATE if camera_keys["primary"] else _NO_CAMERA_MESSAGE)).format(
        name=name,
        data_dir=data_dir,
        quoted_dir=shlex.quote(data_dir),
        cameras=camera_keys,
        state=_get_observation_key(STATE_PATH) if STATE_PATH in step_fields else None,
        state_width=step_fields[STATE_PATH].resolve_shape(0)[0] if STATE_PATH in step_fields else 1,
        language=INSTRUCTION_PATH,
        width=action_width,
        normalization_mask=normalization_mask,
        transform=transform_code,
        action_note=action_note,
    )
    return text.splitlines()


def _get_observation_key(path: str) -> str:
    return path.removeprefix("observation/")


def _assign_camera_keys(source: Source) -> dict[str, str | None]:
    """Map each view name (`primary`, `secondary`, `wrist`, `left_wrist`, `right_wrist`) to a camera key or None.

    The keys are those of the cameras of `source` under `observation`. Remaining cameras get the names `other_N`.
    """
    paths = sorted(list_camera_paths(source.schema.steps), key=lambda path: path not in (IMAGE_PATH, WRIST_IMAGE_PATH))
    original_paths = {_get_observation_key(path): source.schema.steps[path].original_path or path for path in paths}
    wrist_keys = [_get_observation_key(path) for path in paths if path != IMAGE_PATH and has_word(path, WRIST_WORDS)]
    view_keys = [key for key in original_paths if key not in wrist_keys]
    keys_by_side = {
        side: [key for key in wrist_keys if has_word(f"{key}/{original_paths[key]}", [side])]
        for side in ("left", "right")
    }
    unsided_keys = [key for key in wrist_keys if key not in keys_by_side["left"] + keys_by_side["right"]]
    candidates_by_view = {"primary": view_keys or wrist_keys, "secondary": view_keys[1:], "wrist": wrist_keys}
    for side, candidate_keys in keys_by_side.items():
        candidates_by_view[f"{side}_wrist"] = candidate_keys or unsided_keys[:1]
        unsided_keys = unsided_keys if candidate_keys else unsided_keys[1:]
    keys_by_view = {
        view: candidate_keys[0] if candidate_keys else None for view, candidate_keys in candidates_by_view.items()
    }
    remaining_keys = [key for key in original_paths if key not in keys_by_view.values()]
    return keys_by_view | {f"other_{camera_number}": key for camera_number, key in enumerate(remaining_keys, 1)}


def _sample_gripper_values(source: Source) -> set[float]:
    """Return distinct values of the last action dimension of `source`. Stop reading after 2 distinct values."""
    gripper_values: set[float] = set()
    for batch in source.read(schema=source.schema.select_fields([ACTION_PATH], [])):
        gripper_values.update(batch.steps[ACTION_PATH][:, -1].tolist())
        if len(gripper_values) > 1:
            break
    return gripper_values
