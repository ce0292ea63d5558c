"""robosuite's `control_freq`: a rollout simulates `1 / control_freq` seconds for each action of the policy."""

import json
from typing import Any

from rlds_builders.converters.arrays.demo_scan import to_text
from rlds_builders.formats.metadata_merge import Metadata, get_control_frequency


def update_control_frequency(metadata: Metadata, fps: float | None) -> Metadata:
    """Return the entries of `metadata` whose `control_freq` differs from `fps`, with `control_freq` set to `fps`.

    robomimic stores the arguments of `robosuite.make` under `env_kwargs` in `env_args`, and robosuite in `env_info`.
    """
    updated_entries = {}
    for key in ("env_args", "env_info"):
        arguments = _parse_json_object(metadata.get(key))
        env_kwargs = arguments.get("env_kwargs", {}) if key == "env_args" else arguments
        if fps and get_control_frequency({"env_kwargs": env_kwargs}) not in (None, fps):
            env_kwargs["control_freq"] = int(fps) if fps == int(fps) else float(fps)
            updated_entries[key] = json.dumps(arguments)
    return updated_entries


def _parse_json_object(value: Any) -> dict[str, Any]:
    try:
        document = json.loads(to_text(value) or "")
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
