"""Running the operations of a config in sequence."""

from collections.abc import Iterable
from typing import Any

from rlds_builders.formats.source import ScannedSource
from rlds_builders.operations.base import Operation, OperationContext

_DELTAS_KEY = "deltas"  # Key in a provenance change: the action dimensions that were deltas after that change.


def apply_operations(
    operations: Iterable[Operation], source: ScannedSource, context: OperationContext
) -> ScannedSource:
    for operation in operations:
        source = operation.apply(source, context)
    return source


def describe_context(context: OperationContext) -> dict[str, Any]:
    """Return the `delta_dimensions` of `context` as a provenance entry, because the changed data may not allow
    inferring them.
    """
    return {_DELTAS_KEY: context.delta_dimensions} if context.delta_dimensions else {}


def get_stored_delta_dimensions(source: ScannedSource) -> list[int | str] | None:
    """Return the delta dimensions that the last change in the provenance of `source` lists, or None."""
    last_change = (source.info.provenance.changes or [None])[-1]
    return last_change.get(_DELTAS_KEY) if isinstance(last_change, dict) else None
