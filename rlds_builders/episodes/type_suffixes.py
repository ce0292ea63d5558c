"""Field name suffixes for values whose types cannot share a field, such as an info that is a scalar, then an array."""

from rlds_builders.episodes.schema import Field

TYPE_SEPARATOR = "#"


def get_type_class(field: Field) -> str:
    """Return a name such as `number_1d` for `field`. Fields with the same name can be promoted to a common field."""
    # The values of `element_type` are stored in field names, so they must not change.
    element_type = "picture" if field.codec else "text" if field.is_string else "number"
    return f"{element_type}_{len(field.shape)}d" if field.shape else element_type


def add_type_suffix(name: object, type_class: str) -> str:
    return f"{name}{TYPE_SEPARATOR}{type_class}"
