"""Rules that determine the field of a recorded value from the schema that the user or environment declared."""

from dataclasses import dataclass

from rlds_builders.episodes import images, schema_inference, value_conversion
from rlds_builders.episodes.headers import FLAG_FIELDS
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group
from rlds_builders.errors import DataError, UsageError


@dataclass(frozen=True)
class TypingRules:
    declared_schema: Schema
    strict: bool  # If true, a value that does not fit its declared field is an error. Otherwise its field is inferred.
    image_codec: str | None  # The codec for arrays that are detected as images.

    def __post_init__(self) -> None:
        if self.image_codec not in ("png", "jpeg", None):
            raise UsageError(f"images must be 'png', 'jpeg' or None; got {self.image_codec!r}.")

    def get_declared_field(self, path: str) -> Field | None:
        return self.declared_schema.steps.get(path) or self.declared_schema.episode.get(path)

    def resolve_column_type(self, path: str, column: Array, allow_rounding: bool) -> tuple[Array, Field]:
        """Return `column`, cast to the type declared for `path` if the cast is lossless, and the column's `Field`.

        An image's field includes its storage codec. `allow_rounding` is for Python floats, which have no explicit width
        and are rounded to the declared dtype if `strict` is true.
        """
        field, declared_field = value_conversion.infer_field(column), self.get_declared_field(path)
        if declared_field and declared_field.codec and field == Field("bytes", declared_field.row_shape):
            return column, declared_field  # The images are already encoded.
        if declared_field:
            decoded_field = declared_field.replace(codec=None) if declared_field.codec else declared_field
            if allow_rounding and self.strict and field.dtype == "float64" and declared_field.is_float:
                column, field = column.astype(declared_field.dtype), field.replace(dtype=declared_field.dtype)
            if schema_inference.can_store_exactly(decoded_field, column, field):
                column, field = value_conversion.cast_column(column, decoded_field), declared_field
            elif self.strict:
                range_note = (
                    " with values that the declared dtype cannot represent"
                    * schema_inference.is_shape_compatible(decoded_field, field)
                )
                raise DataError(
                    f"expected {decoded_field} as declared, found {field}{range_note}. Convert the value, correct "
                    "schema, or pass strict=False."
                )
        if field.image or (self.image_codec and images.is_image(field)):
            is_lossy = self.image_codec == "jpeg" and images.is_jpeg_compatible(path, field)
            field = field.replace(image=True, codec=field.codec or ("jpeg" if is_lossy else "png"))
        return column, field


def reject_reserved_path(path: str) -> None:
    if is_in_group(path, *FLAG_FIELDS, "present"):
        raise UsageError(
            f"The field name {path} is reserved, because the writer generates it. Omit the field, and pass "
            "terminated or truncated when the episode ends."
        )
