"""The options that all loaders share, and their validation."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.data_selection import FieldNames

# `DEFAULT_MEMORY` is not a fraction of RAM, because the sample order depends on `memory` and must be the same on every
# machine.
DEFAULT_MEMORY = 1 << 30
MAX_SEED = 2**64 - 1

SampleTransform = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]
NormalizeOption = bool | FieldNames | Mapping[str, str | Mapping[str, Any]]
Weights = Sequence[float] | Array


@dataclass(frozen=True)
class LoaderOptions:
    batch_size: int
    fields: FieldNames | None = None
    shuffle: bool = True
    seed: int | None = None
    epochs: int | None = 1
    drop_remainder: bool = False
    actor: tuple[int, int] | None = None
    equal_batches: bool = False
    memory: float | str = DEFAULT_MEMORY
    normalize: NormalizeOption = False
    stats: Mapping[str, Any] | None = None
    frame_stack: int | None = None
    image_size: tuple[int, int] | Mapping[str, tuple[int, int]] | None = None
    channels_first: bool = False
    dtype: Any = None
    transform: SampleTransform | None = None
    weights: Weights | None = None
    # The episodes to compute statistics from if `stats` is None. None means the loaded episodes.
    stats_source: ScannedSource | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Create `LoaderOptions` from a method's `arguments`, ignoring keys that are not fields of this class."""
        names = (field.name for field in dataclasses.fields(cls) if field.name != "stats_source")
        return cls(**{name: arguments[name] for name in names})

    def __post_init__(self) -> None:
        require_integer("batch_size", self.batch_size)
        for name in ("epochs", "frame_stack"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        if self.seed is not None:
            require_integer("seed", self.seed, 0, MAX_SEED)
        if self.actor is not None:
            actor_index, actor_count = require_pair("actor", self.actor, "(index, count)")
            require_integer("The count in actor", actor_count)
            require_integer("The index in actor", actor_index, 0, actor_count - 1)
            if self.seed is None:
                raise UsageError(
                    f"actor={self.actor!r} requires a seed that is the same for every actor, because the "
                    "actors partition one sample order; got seed=None. Pass an integer such as seed=0."
                )
        if self.transform is not None and not callable(self.transform):
            raise UsageError(f"transform must be a function of (sample, rng); got {self.transform!r}.")

    @property
    def float_dtype(self) -> str | None:
        """The name of `dtype`, or None if it is not set."""
        if self.dtype is None:
            return None
        with suppress(TypeError):
            if (name := np.dtype(self.dtype).name) in ("float16", "float32", "float64"):
                return name
        raise UsageError(f"dtype must be 'float16', 'float32' or 'float64'; got {self.dtype!r}.")

    @property
    def memory_bytes(self) -> float:
        """`memory` in bytes."""
        return parse_byte_size("memory", self.memory)


def parse_byte_size(name: str, value: Any) -> float:
    """Return `value`, a number or a size such as "2GB", in bytes. Raise `UsageError` for option `name` if invalid."""
    byte_count = value
    if isinstance(byte_count, str):
        import pydantic

        with suppress(pydantic.ValidationError):
            byte_count = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(byte_count))
    if not isinstance(byte_count, Real) or not float(byte_count) >= 1:
        raise UsageError(f"{name} must be a number of bytes or a size such as '2GB'; got {value!r}.")
    return float(byte_count)


def require_integer(name: str, value: Any, min_value: int = 1, max_value: int | None = None) -> int:
    """Return `value` as an int. Raise `UsageError` for option `name` unless `min_value <= value <= max_value`."""
    if not isinstance(value, Integral) or int(value) < min_value or (max_value is not None and int(value) > max_value):
        range_text = f"of at least {min_value}" if max_value is None else f"from {min_value} to {max_value}"
        raise UsageError(f"{name} must be an integer {range_text}; got {value!r}.")
    return int(value)


def require_pair(name: str, value: Any, description: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise UsageError(f"{name} must be a pair {description}; got {value!r}.")
    return value[0], value[1]
