"""The commented config templates that `init` writes. An unedited template changes nothing."""

import json
import re
from typing import Any

from rlds_builders.configuration.field_plan import STRUCTURAL_PATHS
from rlds_builders.episodes.images import is_camera
from rlds_builders.episodes.schema import Field, is_in_group
from rlds_builders.formats.source import Source

_STARTER_TEMPLATE = """\
# A config for {name}: {episodes} episodes. Unedited, it changes nothing. Keys take effect from top to bottom.
{notes}
format: {format}
options: {options}

# A Python function that takes an episode and returns the changed episode, for changes that no key below covers.
# function: changes.py:change

# To change a field, uncomment and edit its line. Another name before the colon renames it, and `from: [a, b]` joins
# several fields into one vector. Any field accepts `dtype`, and an image accepts the keys shown under `images`.
steps:
{steps}
  # language_instruction: {{text: pick up the cube}}

episode:
{episode}

# Fields, groups or patterns. With `keep`, all other fields are omitted.
# keep: [observation, action]
# drop: [{droppable}]

# Settings for every camera. Without a codec, images are stored losslessly.
images:
  # channel_order: bgr   # the order in the source; the output is RGB
  # flip: vertical       # or horizontal
  # rotate: 180          # 90, 180 or 270 degrees, counterclockwise
  # resize: [224, 224]   # height, width
  # codec: jpeg
  # quality: 95

# If a row's observation was recorded after its action: the fields to shift one row earlier with the action.
# shift: [action]

# Clean-ups. `convert --help` lists them all.
# exclude: [0]
# trim_idle: true

# For Octo and OpenVLA. The instruction is used for steps that have none.
# instruction: pick up the cube
# profile: openx

# The source's splits are {splits}. Define others, or hold out a random fraction as `val`.
# splits: {{train: "{split}[:80%]", test: "{split}[80%:]"}}
# val_fraction: 0.05
"""

_MAPPING_TEMPLATE = """\
{error_message}
format: {format}

# Uncomment each line that you need, and replace KEY. A list of keys is joined into one vector.
options:
{options}  # observation: KEY
  # action: KEY
  # reward: KEY
  # terminated: KEY
  # truncated: KEY

  # Episode boundaries: set one of these options.
  # episode_id: KEY
  # episode_starts: KEY
  # episode_ends: KEY
  # episodes: first_axis
"""


def format_starter_config(source: Source, format: str, options: dict[str, Any]) -> str:
    """Return a config that lists the fields of `source`, which was opened with `format` and `options`."""
    step_fields, episode_fields = (
        {path: field for path, field in fields.items() if not is_in_group(path, *STRUCTURAL_PATHS)}
        for fields in (source.schema.steps, source.schema.episode)
    )
    return _STARTER_TEMPLATE.format(
        name=_format_yaml_scalar(source.path.name),
        episodes=f"{len(source):,}",
        notes="".join(f"# {_sanitize_comment(note)}\n" for note in source.info.diagnostics.notes),
        format=format,
        options=json.dumps(source.info.diagnostics.inferred_options | options, default=str),
        steps="\n".join(map(_format_rule_comment, step_fields, step_fields.values())),
        episode="\n".join(map(_format_rule_comment, episode_fields, episode_fields.values())),
        droppable=_format_yaml_scalar(next((path for path in reversed(step_fields) if path != "discount"), "infos")),
        splits=_sanitize_comment(
            ", ".join(f"{name} ({len(indices):,})" for name, indices in source.info.splits.items())
        ),
        split=_sanitize_comment(next(iter(source.info.splits), "train")),
    )


def _format_rule_comment(path: str, field: Field) -> str:
    image_suffix = ", an image" if is_camera(field) else ""
    return f"  # {_format_yaml_scalar(path)}: {{from: {_format_yaml_scalar(path)}}}  # {field}{image_suffix}"


def _format_yaml_scalar(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z_][\w./-]*", text) else json.dumps(text)


def _sanitize_comment(text: str) -> str:
    """Replace unprintable characters in `text`, so that no newline can end a YAML comment and inject a config key."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_mapping_config(format: str, options: dict[str, Any], error_message: str) -> str:
    """Return a config for `format` and `options` in which the user maps keys to fields, headed by `error_message`."""
    return _MAPPING_TEMPLATE.format(
        error_message="".join(f"# {_sanitize_comment(line)}\n" for line in error_message.splitlines()),
        format=format,
        options="".join(f"  {name}: {json.dumps(value, default=str)}\n" for name, value in options.items()),
    )
