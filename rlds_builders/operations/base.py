"""The base class of operations, and their shared state."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import pydantic

from rlds_builders.building.execution import Execution
from rlds_builders.episodes.idle_detection import IdleDetector
from rlds_builders.formats.source import ScannedSource


@dataclass
class OperationContext:
    """The state that the operations of one config share.

    Attributes:
        execution: the settings for running passes over the data.
        delta_dimensions: the action dimensions that are deltas, or None if they must be inferred from the data.
        idle_detector: the thresholds for idle steps, measured once, before any step is dropped.
    """

    execution: Execution
    delta_dimensions: list[int | str] | None = None
    idle_detector: IdleDetector | None = None


class Operation(pydantic.BaseModel):
    """One clean-up. Each field is a config key, a keyword of `convert`, `verify` and `configured`, and a flag.

    Each field has a no-op default, and an `Option` in its `Annotated` type. The operation runs if a field that its
    class declares has a non-default value. Operations share a field by inheriting it.

    Attributes:
        order: operations run in ascending `order`. A class without `order` is only a base class.
        selects_episodes: whether the operation only removes episodes. Such an operation runs before the field rules,
            and any other runs after the field rules.
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)

    order: ClassVar[int]
    selects_episodes: ClassVar[bool] = False

    @abstractmethod
    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        """Return the changed `source`, with a note.

        If `source` has chunks, the result must match the result for their parent episodes.
        """

    @classmethod
    def list_declared_keys(cls) -> list[str]:
        """Return the names of the fields that `cls` declares itself, without the inherited fields."""
        return [key for key in inspect.get_annotations(cls) if key in cls.model_fields]

    @classmethod
    def create_if_requested(cls, values: Mapping[str, Any]) -> Self | None:
        """Return the operation for the validated config `values`, or None if each key that `cls` declares has its
        default.
        """
        fields = cls.model_fields
        if all(values[key] == fields[key].get_default(call_default_factory=True) for key in cls.list_declared_keys()):
            return None
        return cls.model_construct(**{key: values[key] for key in fields})
