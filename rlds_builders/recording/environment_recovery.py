"""Recreates the Gymnasium environment in which a dataset was recorded."""

import dataclasses
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from rlds_builders.errors import DataError, UsageError, import_extra
from rlds_builders.formats.metadata_merge import EXACT_SPEC_KEY, OMITTED_SPEC_KEY, to_plain_json


def recover_environment(metadata: Mapping[str, Any], *, eval_env: bool = False, **options: Any) -> Any:
    """Create the environment from the `env_spec` in `metadata`, or else from the `environment` name.

    `options` are passed to `gymnasium.make`. `eval_env` selects `eval_env_spec`, if `metadata` has that key. The
    function imports and runs code that `metadata` names, so it is only called at the user's request.
    """
    spec_key = "eval_env_spec" if eval_env and metadata.get("eval_env_spec") else "env_spec"
    spec_json, name = metadata.get(spec_key), metadata.get("environment")
    if not spec_json and not isinstance(name, str):
        raise UsageError(
            "The dataset does not specify its environment: its metadata has neither env_spec nor environment. "
            "Create the environment with gymnasium.make instead."
        )
    gymnasium = import_extra("gymnasium", "gym")
    spec_metadata = metadata if spec_key == "env_spec" else {}
    spec = _parse_env_spec(spec_json, spec_key, gymnasium.envs.registration.EnvSpec) if spec_json else None
    try:
        return _create_environment(gymnasium, spec, spec_metadata, options) if spec else gymnasium.make(name, **options)
    except (ImportError, AttributeError, gymnasium.error.Error) as error:
        requirements = metadata.get("requirements")
        packages = (
            ", ".join(map(str, requirements))
            if isinstance(requirements, list) and requirements
            else "the package that provides the environment"
        )
        raise UsageError(f"Cannot make {spec.id if spec else name}: {error}\nInstall and import {packages}.") from error


def describe_omitted_items(omitted_keys: Iterable[str], wrapper_names: Iterable[str]) -> str:
    """Return a phrase for messages that lists the options among `omitted_keys`, and `wrapper_names`."""
    options = [f"the {key}" for key in omitted_keys if key.startswith("option ")]
    return ", ".join([*options, *(f"the wrapper {name}" for name in wrapper_names)])


def _create_environment(gymnasium: Any, spec: Any, metadata: Mapping[str, Any], options: dict[str, Any]) -> Any:
    """Create the environment of `spec` with `options`, and apply its wrappers.

    The wrappers are applied separately, because `gymnasium.make` fails on a wrapper whose arguments were not stored.
    """
    wrappers, spec.additional_wrappers = list(spec.additional_wrappers), ()
    if (exact_spec := metadata.get(EXACT_SPEC_KEY)) and json.loads(to_plain_json(exact_spec)) == json.loads(
        metadata["env_spec"]
    ):
        spec.kwargs = exact_spec["kwargs"]
        for wrapper, wrapper_tree in zip(wrappers, exact_spec["additional_wrappers"], strict=True):
            wrapper.kwargs = wrapper_tree["kwargs"]
    spec.entry_point = spec.entry_point or gymnasium.spec(spec.id).entry_point
    env = gymnasium.make(spec, **options)
    for applied_wrapper in env.spec.additional_wrappers:  # The entry point may already have applied some wrappers.
        if wrappers and wrappers[0].name == applied_wrapper.name:
            del wrappers[0]
    for wrapper in wrappers:
        if wrapper.kwargs is not None:
            env = gymnasium.envs.registration.load_env_creator(wrapper.entry_point)(env=env, **wrapper.kwargs)
    omitted_keys = [key for key in metadata.get(OMITTED_SPEC_KEY, ()) if key.removeprefix("option ") not in options]
    if omitted_description := describe_omitted_items(
        omitted_keys, [wrapper.name for wrapper in wrappers if wrapper.kwargs is None]
    ):
        warnings.warn(
            f"{spec.id} lacks {omitted_description}, which the dataset could not store. Pass omitted options "
            "to recover_environment(), and apply omitted wrappers to its result.",
            stacklevel=4,
        )
    return env


def _parse_env_spec(spec_json: Any, spec_key: str, spec_class: Any) -> Any:
    # Each Gymnasium release stores its own set of `EnvSpec` fields, and rejects the fields of other releases.
    supported_keys = {field.name for field in dataclasses.fields(spec_class) if field.init}
    try:
        return spec_class.from_json(
            json.dumps({key: value for key, value in json.loads(spec_json).items() if key in supported_keys})
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(
            f"metadata {spec_key}: expected Gymnasium's EnvSpec as JSON, found {spec_json!r:.80} ({error}). "
            "Create the environment with gymnasium.make instead."
        ) from None
