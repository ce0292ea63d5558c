"""`Game`: a common interface to a recorded Gymnasium or dm_env environment that a person plays."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlds_builders.building.interrupts import defer_signals
from rlds_builders.configuration.import_paths import allow_imports_from
from rlds_builders.configuration.named_function import NamedFunction
from rlds_builders.episodes.schema import Array, flatten_tree
from rlds_builders.errors import Error, UsageError, import_extra
from rlds_builders.recording.wrappers import record
from rlds_builders.recording.writer import EpisodeWriter
from rlds_builders.storage.paths import PathLike

EnvironmentFactory = Callable[..., Any]


class ActionRange(NamedTuple):
    """The minimum and maximum action, in the environment's dtype and shape."""

    low: Array
    high: Array

    @property
    def is_discrete(self) -> bool:
        return self.low.shape == () and self.low.dtype.kind in "iu"


class _DeferredEndingWriter:
    """Wraps a recorder's writer, and defers `end_episode` until the player keeps or discards the episode."""

    def __init__(self, writer: EpisodeWriter) -> None:
        self.writer = writer
        self.ending: dict[str, bool] | None = None
        self.tags: list[str] = []

    def end_episode(self, *, terminated: bool = False, truncated: bool = False) -> None:
        self.ending = {"terminated": bool(terminated), "truncated": bool(truncated)}

    def store_episode(self) -> None:
        """Store the episode with its tags, if it has ended."""
        with defer_signals():
            ending, tags, self.ending, self.tags = self.ending, self.tags, None, []
            if ending:
                metadata = {"tags": dict.fromkeys(tags, True)} if tags else {}
                self.writer.end_episode(
                    terminated=ending["terminated"], truncated=ending["truncated"], metadata=metadata
                )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.writer, name)


class Game(ABC):
    """A recorded environment. Use it from one thread only: an OpenGL context belongs to the thread that created it."""

    action_range: ActionRange
    name: str | None = None  # The Gymnasium environment name, without the version.
    fps: float | None = None

    def __init__(self, env: Any, dst: PathLike) -> None:
        self._unrecorded_env, self._dst = env, dst
        self._discarded_writer: _DeferredEndingWriter | None = None
        self._earlier_writers_episode_count = 0
        self._observation: Any = None
        self._open_recorder()

    def _open_recorder(self) -> None:
        self._env = record(self._unrecorded_env, self._dst)
        self._env.writer = self._deferred_writer = _DeferredEndingWriter(self._env.writer)

    @property
    def writer(self) -> EpisodeWriter:
        return self._deferred_writer.writer

    @property
    def ending(self) -> dict[str, bool] | None:
        """The ending of an episode that has ended but is not yet kept or discarded, or None."""
        return self._deferred_writer.ending

    @property
    def stored_count(self) -> int:
        return self._earlier_writers_episode_count + self.writer.episodes

    @property
    def can_undo(self) -> bool:
        return self._discarded_writer is not None

    def set_tags(self, tags: list[str]) -> None:
        self._deferred_writer.tags = tags

    def truncate_episode(self) -> None:
        self._deferred_writer.end_episode(truncated=True)

    def keep_episode(self) -> None:
        self._deferred_writer.store_episode()

    def discard_episode(self) -> None:
        """Discard the ended episode, and continue recording with a new writer.

        The previous writer retains the episode for `undo_discard` until the next discard.
        """
        with defer_signals():
            self._close_discarded_writer()
            previous_writer = self._deferred_writer
            self._open_recorder()
            self._discarded_writer = previous_writer
            self._earlier_writers_episode_count += previous_writer.writer.episodes

    def undo_discard(self) -> None:
        """Store the most recently discarded episode."""
        if discarded_writer := self._discarded_writer:
            previous_episode_count = discarded_writer.writer.episodes
            with defer_signals():
                try:
                    discarded_writer.store_episode()
                finally:
                    self._close_discarded_writer()
                    self._earlier_writers_episode_count += discarded_writer.writer.episodes - previous_episode_count

    def _close_discarded_writer(self) -> None:
        discarded_writer, self._discarded_writer = self._discarded_writer, None
        if discarded_writer:
            discarded_writer.writer.discard_episode()
            discarded_writer.writer.close()

    def close(self) -> None:
        """Close the environment. An ended episode is kept, and an unfinished one is stored as `invalid`."""
        with defer_signals(), ExitStack() as stack:
            stack.callback(self._env.close)
            stack.callback(self._close_discarded_writer)
            self.keep_episode()

    def render_frame(self) -> Array:
        """Return the rendered frame, or the first image in the observation if the environment renders none."""
        for pixels in (self._render_environment(), *flatten_tree(self._observation, tuples=set()).values()):
            if np.ndim(pixels) == 3 and np.shape(pixels)[2] in (1, 3, 4):
                return np.asarray(pixels)
        raise UsageError(
            "Expected an environment that renders pixels or has an image observation, found neither. Create "
            "it with render_mode='rgb_array', or add a render() method to a dm_env environment."
        )

    @abstractmethod
    def reset(self, seed: int) -> None: ...

    @abstractmethod
    def step(self, action: Any) -> float:
        """Apply `action`, and return the reward."""

    @abstractmethod
    def _render_environment(self) -> Any: ...


class GymnasiumGame(Game):
    def __init__(self, env: Any, dst: PathLike) -> None:
        spaces, space = import_extra("gymnasium", "gym").spaces, env.action_space
        if isinstance(space, spaces.Box):
            low, high = space.low, space.high
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            low, high = space.start, space.start + (space.nvec if space.shape else space.n) - 1
        elif isinstance(space, spaces.MultiBinary):
            low, high = np.zeros(space.shape), np.ones(space.shape)
        else:
            raise _create_action_space_error(space)
        self.action_range = ActionRange(np.asarray(low, space.dtype), np.asarray(high, space.dtype))
        self.name, self.fps = env.spec and env.spec.name, env.metadata.get("render_fps")
        super().__init__(env, dst)

    def reset(self, seed: int) -> None:
        self._observation, _ = self._env.reset(seed=seed)

    def step(self, action: Any) -> float:
        self._observation, reward, *_ = self._env.step(action)
        return float(np.sum(reward))

    def _render_environment(self) -> Any:
        return self._env.render() if self._env.render_mode == "rgb_array" else None


class DmEnvGame(Game):
    """A `Game` for a dm_env environment, whose `reset` takes no seed.

    If `seeded_factory` is set, it creates a new environment with each episode's seed.
    """

    def __init__(self, env: Any, dst: PathLike, seeded_factory: EnvironmentFactory | None) -> None:
        spec = env.action_spec()
        if not hasattr(spec, "minimum"):
            raise _create_action_space_error(spec)
        self.action_range = ActionRange(
            *(np.full(spec.shape, bound, spec.dtype) for bound in (spec.minimum, spec.maximum))
        )
        self.fps = 1 / env.control_timestep() if hasattr(env, "control_timestep") else None
        self._seeded_factory = seeded_factory
        super().__init__(env, dst)

    def reset(self, seed: int) -> None:
        if self._seeded_factory:
            self._env.environment.close()
            self._env.environment = self._unrecorded_env = self._seeded_factory(seed=seed)
        self._observation = self._env.reset().observation
        self.writer.update_metadata({"seed": np.uint64(seed)} if self._seeded_factory else {})

    def step(self, action: Any) -> float:
        timestep = self._env.step(action)
        self._observation = timestep.observation
        return (
            0.0 if timestep.first() else float(sum(map(np.sum, flatten_tree(timestep.reward, tuples=set()).values())))
        )

    def _render_environment(self) -> Any:
        renderer = getattr(self._env, "physics", self._env)  # dm_control renders through `physics`.
        return renderer.render() if hasattr(renderer, "render") else None


def _create_action_space_error(space: Any) -> UsageError:
    return UsageError(
        f"Expected an action space that is one bounded number or array, found {space}. Pass a factory that "
        "wraps the environment to provide such a space."
    )


def is_factory_name(env: str) -> bool:
    return bool(re.fullmatch(r".+:\w+", env))


@contextmanager
def translate_environment_errors(verb: str, env: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Turn any exception from the environment's code into a `UsageError` that names `env` and `options`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        arguments_text = ", ".join(f"{name}={value!r}" for name, value in options.items())
        env_description = f"{env} with {arguments_text}" if options else env
        remedy = " Check the arguments passed with -o NAME=VALUE." if options or isinstance(error, TypeError) else ""
        # Gymnasium appends all of the environment's arguments to a TypeError.
        cause = str(error).partition(" was raised from the environment creator")[0].rstrip(".")
        raise UsageError(f"Cannot {verb} {env_description}: {type(error).__name__}: {cause}.{remedy}") from None


def make_game(env: str, dst: PathLike, options: Mapping[str, Any]) -> Game:
    """Create a `Game` that records to `dst`.

    `env` is a Gymnasium ID, or a factory as `module:name` or `file.py:name`. `options` are its keyword arguments.
    """
    if not is_factory_name(env):
        gymnasium = import_extra("gymnasium", "gym")
        with translate_environment_errors("make", env, options), ExitStack() as stack:
            if ":" in env:  # Gymnasium imports the module in `module:Name-v0`.
                stack.enter_context(allow_imports_from(Path()))
            environment = gymnasium.make(env, **{"render_mode": "rgb_array", **options})
        return GymnasiumGame(environment, dst)
    factory_function = NamedFunction(env, Path()).function
    parameters = inspect.signature(factory_function).parameters
    default_arguments = {
        name: value for name, value in (("render_mode", "rgb_array"), ("seed", 0)) if name in parameters
    }
    factory = partial(factory_function, **default_arguments | dict(options))
    with translate_environment_errors("make", env, options):
        environment = factory()
    if hasattr(environment, "action_spec"):
        if "seed" in parameters and "seed" in options:
            raise UsageError(f"{env} gets a new seed for each episode. Replace -o seed with --seed {options['seed']}.")
        return DmEnvGame(environment, dst, factory if "seed" in parameters else None)
    if hasattr(environment, "action_space"):
        return GymnasiumGame(environment, dst)
    raise UsageError(
        f"{env}: expected a Gymnasium or dm_env environment, found a {type(environment).__name__}. Pass a factory "
        "that returns an environment."
    )
