"""Serializes a Gymnasium environment's spec as metadata, from which `recover_environment` recreates it."""

import dataclasses
import enum
import functools
import inspect
import json
import warnings
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import WrapperSpec

from rlds_builders.errors import DataError
from rlds_builders.formats.metadata_merge import EXACT_SPEC_KEY, OMITTED_SPEC_KEY, PASSIVE_WRAPPERS, to_plain_json
from rlds_builders.recording.environment_recovery import describe_omitted_items
from rlds_builders.storage import typed_json

_CHECKER_WRAPPERS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)  # `EnvSpec` has a boolean option for each.
# Display wrappers are not stored, because a recovered environment should not open windows or write videos.
_DISPLAY_WRAPPERS = (wrappers.HumanRendering, wrappers.RecordVideo)
_PRIMITIVE_TYPES = (bool, int, float, str)


def iter_wrappers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of `env`, outermost first."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def build_environment_metadata(env: Any) -> dict[str, Any]:
    """Return the metadata that describes `env`, and warn about options and wrappers that cannot be stored.

    A checksum of each omitted value is stored instead, so that different environments can be distinguished.
    """
    step_limit, wrapper_specs = _collect_step_limit_and_wrappers(env)
    if env.unwrapped.spec is None:
        wrapper_names = [wrapper.name for wrapper in wrapper_specs if wrapper.name not in PASSIVE_WRAPPERS]
        return {
            OMITTED_SPEC_KEY: {
                "class": type(env.unwrapped).__name__,
                "step limit": step_limit,
                "wrappers": wrapper_names,
            }
        }
    spec = env.spec or env.unwrapped.spec
    spec_tree = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec) if field.init}
    # Omit callable entry points, because Gymnasium's registry provides them on recovery.
    spec_tree = {key: None if callable(value) else value for key, value in spec_tree.items()}
    omitted_checksums = {
        f"option {name}": _compute_checksum(value) for name, value in spec.kwargs.items() if not _is_serializable(value)
    }
    spec_tree["kwargs"] = {name: value for name, value in spec.kwargs.items() if _is_serializable(value)}
    spec_tree["max_episode_steps"] = step_limit
    spec_tree["additional_wrappers"] = []
    for wrapper in wrapper_specs:
        kwargs = wrapper.kwargs
        if not _is_serializable(kwargs):
            key = f"wrapper {wrapper.name}"
            # Chain the checksums, because several wrappers may have the same name.
            omitted_checksums[key], kwargs = _compute_checksum([omitted_checksums.get(key), kwargs]), None
        spec_tree["additional_wrappers"].append(
            {"name": wrapper.name, "entry_point": wrapper.entry_point, "kwargs": kwargs}
        )
    spec_json = to_plain_json(spec_tree)
    if omitted_description := describe_omitted_items(
        omitted_checksums,
        [wrapper_tree["name"] for wrapper_tree in spec_tree["additional_wrappers"] if wrapper_tree["kwargs"] is None],
    ):
        warnings.warn(
            f"{spec.id}: cannot store {omitted_description}, because the arguments are unavailable or not "
            "JSON-serializable. The episodes are unaffected. Pass omitted options to recover_environment(), "
            "and apply omitted wrappers to its result.",
            stacklevel=4,
        )
    metadata = {
        "env_spec": spec_json,
        OMITTED_SPEC_KEY: omitted_checksums,
        EXACT_SPEC_KEY: None if typed_json.is_equal(json.loads(spec_json), spec_tree) else spec_tree,
    }
    return {key: value for key, value in metadata.items() if value}


def _collect_step_limit_and_wrappers(env: Any) -> tuple[int | None, list[WrapperSpec]]:
    """Return the step limit to pass to `gymnasium.make` for `env`, and the specs of the other wrappers of `env`.

    `env.spec` has only the outermost `TimeLimit`, and not its index among the wrappers. The index matters, because some
    wrappers skip steps.
    """
    step_limits, wrapper_specs = [], []
    is_innermost = True  # `gymnasium.make` applies its `TimeLimit` before any other wrapper.
    for layer in reversed(list(iter_wrappers(env))):
        if type(layer) is wrappers.TimeLimit:
            step_limit = int(layer.get_wrapper_attr("_max_episode_steps"))
            if is_innermost or layer.spec is None:
                step_limits.append(step_limit)
            else:
                wrapper_specs.append(layer.wrapper_spec(max_episode_steps=step_limit))
        elif isinstance(layer, _CHECKER_WRAPPERS):
            is_innermost = is_innermost or not step_limits
        elif not isinstance(layer, _DISPLAY_WRAPPERS):
            inner_specs, layer_specs = (
                getattr(wrapped_env.spec, "additional_wrappers", []) for wrapped_env in (layer.env, layer)
            )
            if len(layer_specs) > len(inner_specs):
                wrapper_specs.append(layer_specs[-1])
            elif layer.spec is None:
                wrapper_specs.append(dataclasses.replace(layer.wrapper_spec(), kwargs=None))
            step_preserving_types = gymnasium.ObservationWrapper | gymnasium.ActionWrapper | gymnasium.RewardWrapper
            is_innermost = is_innermost and isinstance(layer, step_preserving_types)
    return min(step_limits, default=None), wrapper_specs


def _is_serializable(value: Any) -> bool:
    try:
        to_plain_json(value)
        return typed_json.is_equal(value, typed_json.loads(typed_json.dumps(value))) and not isinstance(
            value, enum.Enum
        )
    except (DataError, TypeError, ValueError):
        return False


def _compute_checksum(value: Any) -> str:
    return f"{zlib.crc32(repr(_get_stable_representation(value)).encode()):08x}"


def _get_stable_representation(value: Any) -> Any:
    """Return a representation of `value` that is equal in every run. A default `repr` contains a memory address."""
    if isinstance(value, gymnasium.Space | enum.Enum | PurePath | type):
        return repr(value)
    if isinstance(value, functools.partial):
        return _get_stable_representation([value.func, value.args, value.keywords])
    if inspect.isfunction(value):
        code, closure_values = value.__code__, inspect.getclosurevars(value).nonlocals.values()
        constants = [
            constant
            for constant in (*code.co_consts, *closure_values, *(value.__defaults__ or ()))
            if type(constant) in _PRIMITIVE_TYPES
        ]
        return code.co_code, code.co_names, constants
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return sorted((str(name), _get_stable_representation(member)) for name, member in value.items())
    if isinstance(value, list | tuple):
        return list(map(_get_stable_representation, value))
    return to_plain_json(value) if _is_serializable(value) else getattr(value, "__name__", type(value).__name__)
