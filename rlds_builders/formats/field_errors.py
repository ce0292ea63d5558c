"""The reader errors that a config can resolve by defining or shifting the field itself."""

from typing import Any, ClassVar

from rlds_builders.errors import AmbiguousMappingError


class AmbiguousFieldError(AmbiguousMappingError):
    """The reader needs a value for `option`. With `neutral_value`, it reads the fields as they are stored."""

    option: ClassVar[str]
    neutral_value: ClassVar[Any]


class MissingObservationError(AmbiguousFieldError):
    option, neutral_value = "observation", []


class MissingActionError(AmbiguousFieldError):
    option, neutral_value = "action", []


class AmbiguousAlignmentError(AmbiguousFieldError):
    option, neutral_value = "shift", False
