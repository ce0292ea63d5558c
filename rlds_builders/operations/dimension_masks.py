"""Converting user-specified action dimensions to a mask over the output of `extract_action_vectors`."""

import math
from collections.abc import Iterable

import numpy as np

from rlds_builders.episodes.idle_detection import select_action_fields
from rlds_builders.episodes.schema import Array, Schema, select_by_prefix
from rlds_builders.errors import UsageError, truncate_text


class ActionDimensions:
    """The dimensions of the floating-point action fields of `schema`, flattened and concatenated."""

    def __init__(self, schema: Schema) -> None:
        self.fields = select_action_fields(schema).steps
        self._action_description = ", ".join(
            f"{path} as {field}" for path, field in select_by_prefix(schema.steps, "action").items()
        )
        widths = [math.prod(field.resolve_shape(0)) for field in self.fields.values()]
        self._field_paths = np.repeat(np.array(list(self.fields), object), widths)
        self._names = [
            name
            for (path, field), width in zip(self.fields.items(), widths, strict=True)
            for name in field.names or (f"{path}[{index}]" for index in range(width))
        ]

    def require_floats(self, key: str) -> None:
        """Raise `UsageError`, prefixed with the config `key`, if the action has no floating-point field."""
        if not self.fields:
            raise UsageError(
                f"{key}: expected floating-point actions, found "
                f"{self._action_description or 'no action field'}. Define a float32 action under `steps` in a "
                f"config, or remove {key}."
            )

    def to_mask(self, items: Iterable[int | str], key: str) -> Array:
        """Return the mask of the dimensions in `items`. `key` prefixes error messages.

        An item is an index, a dimension name or a field path. Indices require an action with one field, because the
        fields of a group are unordered.
        """
        self.require_floats(key)
        mask, is_vector = np.zeros(len(self._names), bool), len(self.fields) == 1
        for item in items:
            if isinstance(item, int) and is_vector and -len(mask) <= item < len(mask):
                mask[item] = True
            elif item in (*self._names, *self.fields):
                mask |= (np.array(self._names, object) == item) | (self._field_paths == item)
            else:
                valid_items = f"0 to {len(mask) - 1}, or " * is_vector + truncate_text(", ".join(self._names), 400)
                raise UsageError(f"{key}: the action has no dimension {item}. Its dimensions are: {valid_items}.")
        return mask

    def split_mask_by_field(self, mask: Array) -> dict[str, Array]:
        """Return the slice of `mask` for each action field that has a selected dimension, keyed by path."""
        return {path: field_mask for path in self.fields if (field_mask := mask[self._field_paths == path]).any()}

    def to_names(self, mask: Array) -> list[int | str]:
        """Return the indices or names of the dimensions in `mask`, as the inverse of `to_mask`."""
        return [index if len(self.fields) == 1 else self._names[index] for index in np.flatnonzero(mask).tolist()]

    def format_mask(self, mask: Array) -> str:
        return ",".join(map(str, self.to_names(mask)))
