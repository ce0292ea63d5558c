"""Maps pressed keys and gamepad inputs to actions."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from rlds_builders.configuration.yaml_files import StrictModel, load_yaml
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError, suggest_close_match
from rlds_builders.viewer.playable_environments import ActionRange, Game

_DIRECTIONS = ("left", "right", "down", "up")
_PAD_BUTTONS = ("a", "b", "x", "y", "lb", "rb", "lt", "rt")
# The input names that inputs.js sends.
INPUT_NAMES = (
    *(*_DIRECTIONS, "space", "shift", *string.digits, *string.ascii_lowercase),
    *(f"{device}_{direction}" for device in ("pad", "stick", "stick2") for direction in _DIRECTIONS),
    *(f"pad_{name}" for name in _PAD_BUTTONS),
)
_DEFAULT_RATE = 30.0
_PRESS_THRESHOLD = 0.5  # The stick or trigger deflection that counts as a press for a discrete action.

# For each action dimension, the inputs that move it toward its minimum and toward its maximum.
_AXIS_INPUTS = [
    (("left", "stick_left"), ("right", "stick_right")),
    (("down", "stick_down"), ("up", "stick_up")),
    (("a", "stick2_left"), ("d", "stick2_right")),
    (("s", "stick2_down"), ("w", "stick2_up")),
    (("q", "pad_lt"), ("e", "pad_rt")),
    (("f", "pad_lb"), ("r", "pad_rb")),
    (("z", "pad_a"), ("x", "pad_b")),
]
# The key for each action value, in order. Space selects the no-op action.
_KEYS_BY_ENV_NAME = {
    "Acrobot": ("left", "space", "right"),
    "MountainCar": ("left", "space", "right"),
    "FrozenLake": ("left", "down", "right", "up"),
    "FrozenLake8x8": ("left", "down", "right", "up"),
    "CliffWalking": ("up", "right", "down", "left"),
    "Taxi": ("down", "up", "right", "left"),
    "LunarLander": ("space", "left", "up", "right"),
}

ActionValue = pydantic.FiniteFloat | list[pydantic.FiniteFloat]


class ControlsFile(StrictModel):
    """The schema of the YAML file of `--controls`."""

    rate: Annotated[pydantic.FiniteFloat, pydantic.Field(ge=0)] | None = None
    idle: ActionValue | None = None
    keys: dict[str, ActionValue] | None = None


@dataclass(frozen=True, eq=False)
class Controls:
    """The key bindings and the step rate of a `Game`."""

    action_range: ActionRange
    bindings: dict[tuple[str, ...], Array]  # Keyed by chord: the inputs that must all be pressed.
    # The action if no chord is pressed. If None, the environment does not step until a key is pressed.
    idle_action: Array | None
    rate: float  # Steps per second, or 0 for one step per key press.

    @classmethod
    def from_game(cls, game: Game, file: Path | None = None, rate: float | None = None) -> Self:
        """Return the default controls of `game`, overridden by `file` and then by `rate`."""
        config, action_range = load_yaml(file, ControlsFile) if file else ControlsFile(), game.action_range
        bindings, idle_action = (
            _create_discrete_bindings(action_range, game.name)
            if action_range.is_discrete
            else _create_axis_bindings(action_range)
        )
        if config.keys:
            bindings = {
                _parse_chord(keys, f"{file}: keys"): _parse_action(action, action_range, f"{file}: keys.{keys}")
                for keys, action in config.keys.items()
            }
        if config.idle is not None:
            idle_action = _parse_action(config.idle, action_range, f"{file}: idle")
        default_rate = 0 if action_range.is_discrete else game.fps or _DEFAULT_RATE
        return cls(
            action_range,
            bindings,
            idle_action,
            next(value for value in (rate, config.rate, default_rate) if value is not None),
        )

    def select_action(
        self, input_strengths: Mapping[str, float], press_order: Sequence[str] = (), trigger: str | None = None
    ) -> Any:
        """Return the action for the pressed inputs, or None if they select no action.

        Args:
            input_strengths: how far each input is pressed, from 0 to 1.
            press_order: the pressed inputs, from the earliest press to the latest.
            trigger: the input whose press caused the step, or None if the timer did.
        """
        chord_strengths = {chord: min(input_strengths.get(name, 0) for name in chord) for chord in self.bindings}
        pressed_sets = [set(chord) for chord, strength in chord_strengths.items() if strength >= _PRESS_THRESHOLD]
        chord_strengths = {
            chord: strength
            for chord, strength in chord_strengths.items()
            if not any(set(chord) < pressed_set for pressed_set in pressed_sets)
        }
        pressed_chords = [chord for chord, strength in chord_strengths.items() if strength >= _PRESS_THRESHOLD]
        candidate_chords = [chord for chord in pressed_chords if trigger is None or trigger in chord]
        if trigger and not candidate_chords:
            return None
        press_ranks = {name: rank for rank, name in enumerate(press_order)}
        priorities = {
            chord: (chord_strengths[chord], max(press_ranks.get(name, -1) for name in chord))
            for chord in candidate_chords
        }
        selected_action = self.bindings[max(priorities, key=priorities.__getitem__)] if priorities else self.idle_action
        low, high = self.action_range
        if self.action_range.is_discrete:
            return None if selected_action is None else selected_action.astype(low.dtype)[()]
        assert self.idle_action is not None and selected_action is not None
        if trigger:  # A still-pressed key for the opposite direction must not cancel `trigger`.
            chord_strengths = {
                chord: strength
                for chord, strength in chord_strengths.items()
                if np.vdot(self.bindings[chord] - self.idle_action, selected_action - self.idle_action) >= 0
            }
        combined_action = self.idle_action + sum(
            strength * (self.bindings[chord] - self.idle_action) for chord, strength in chord_strengths.items()
        )
        return np.asarray(
            np.clip(combined_action if low.dtype.kind == "f" else np.round(combined_action), low, high), low.dtype
        )

    def to_json(self) -> dict[str, Any]:
        def format_action(action: Array) -> str:
            return ", ".join(f"{value:.3g}" for value in action.flat)

        bindings = [{"inputs": chord, "action": format_action(action)} for chord, action in self.bindings.items()]
        return {"rate": self.rate, "bindings": bindings}


def _create_discrete_bindings(
    action_range: ActionRange, env_name: str | None
) -> tuple[dict[tuple[str, ...], Array], Array | None]:
    """Return the default bindings and idle action for the discrete `action_range` of the environment `env_name`."""
    keys = _KEYS_BY_ENV_NAME.get(env_name or "", _DIRECTIONS)
    action_values = [
        np.array(action_value, float)
        for action_value in range(action_range.low, action_range.high + 1)[: len(INPUT_NAMES)]
    ]
    bindings: dict[tuple[str, ...], Array] = {}
    for key, action_value in zip(keys, action_values, strict=False):
        gamepad_inputs = ["pad_a"] if key == "space" else [f"pad_{key}", f"stick_{key}"]
        bindings |= {(input_name,): action_value for input_name in (key, *gamepad_inputs)}
    bindings |= {
        (key,): action_value
        for key, action_value in zip(string.digits + string.ascii_lowercase, action_values, strict=False)
    }
    return bindings, bindings.get(("space",))


def _create_axis_bindings(action_range: ActionRange) -> tuple[dict[tuple[str, ...], Array], Array]:
    """Return the default bindings and idle action for a continuous `action_range`: two directions per dimension."""
    low, high = (bound.astype(float) for bound in action_range)
    idle_action = np.asarray(np.clip(0.0, low, high))
    bounds = np.where(np.isfinite(low), low, idle_action - 1), np.where(np.isfinite(high), high, idle_action + 1)
    bindings: dict[tuple[str, ...], Array] = {}
    for dimension, axis_inputs in enumerate(_AXIS_INPUTS[: idle_action.size]):
        for input_names, bound in zip(axis_inputs, bounds, strict=True):
            action = idle_action.copy()
            action.flat[dimension] = bound.flat[dimension]
            bindings |= {(name,): action for name in input_names if (action != idle_action).any()}
    return bindings | {("space",): idle_action}, idle_action


def _parse_chord(text: str, location: str) -> tuple[str, ...]:
    """Parse a chord such as "shift+up". Raise `UsageError`, prefixed with `location`, for an unknown input."""
    input_names = tuple(name.strip().lower() for name in text.split("+"))
    for name in (name for name in input_names if name not in INPUT_NAMES):
        hint = suggest_close_match(name, INPUT_NAMES) or f"The keys are: {', '.join(INPUT_NAMES)}."
        raise UsageError(f"{location}: there is no key {name!r}. {hint}")
    return input_names


def _parse_action(value: float | list[float], action_range: ActionRange, location: str) -> Array:
    """Return `value` as an array. Raise `UsageError`, prefixed with `location`, if it is outside `action_range`."""
    (low, high), values = action_range, np.array(value, float)
    if values.size != low.size:
        raise UsageError(
            f"{location}: expected an action of {low.size} numbers, found {values.size}. List one number per "
            "action dimension."
        )
    values = values.reshape(low.shape)
    is_float = low.dtype.kind == "f"
    # Compare in the dtype of `low` and `high`, because 0.4 differs from float32(0.4).
    cast_values = values.astype(low.dtype) if is_float else values
    if ((cast_values < low) | (cast_values > high)).any() or not (is_float or (values == np.round(values)).all()):
        expected_kind = "an action" if is_float else "integers"
        raise UsageError(f"{location}: expected {expected_kind} from {low} to {high}, found {value}.")
    return values
