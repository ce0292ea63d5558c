"""The fields of a mixture's samples, and the masks that distinguish data from zero-extension."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import TEXT, Field, is_in_group
from rlds_builders.errors import UsageError

FieldsByPath = Mapping[str, Field]

_MISMATCH_REMEDY = "make the fields match with fields= and image_size=, or with Dataset.map"


def unify_loader_fields(fields_by_loader: Mapping[Any, FieldsByPath], pad: bool) -> dict[str, Field]:
    """Return fields that can represent the samples of every loader in `fields_by_loader`.

    Floats are promoted to the widest dtype, and bytes become text if another loader has text. If `pad` is true, the
    loaders may also differ in their paths and in the length of a field's last axis.
    """
    unified_fields = {}
    for path in {path: None for fields in fields_by_loader.values() for path in fields}:
        field_by_loader = {
            name: fields.get(path) for name, fields in fields_by_loader.items() if path in fields or not pad
        }
        first_name, expected_field = next(iter(field_by_loader.items()))
        for name, field in field_by_loader.items():
            if not (expected_field and field and _can_unify_fields(expected_field, field, pad)):
                is_fixed_by_pad = not (expected_field and field) or _can_unify_fields(expected_field, field, True)
                raise UsageError(
                    f"Loader {name}: field {path}: expected {expected_field or 'no such field'} as in loader "
                    f"{first_name}, found {field or 'no such field'}. All samples of a batch need the same "
                    f"fields, so {'pass pad=True, or ' * is_fixed_by_pad}{_MISMATCH_REMEDY}."
                )
        unified_fields[path] = _promote_fields([field for field in field_by_loader.values() if field])
    for path in unified_fields:
        if nested_paths := [other_path for other_path in unified_fields if other_path.startswith(path + "/")]:
            raise UsageError(
                f"Field {path} is an array in one loader, but a group that contains {nested_paths[0]} in "
                f"another. All samples of a batch need the same nesting, so {_MISMATCH_REMEDY}."
            )
    return unified_fields


def _can_unify_fields(field: Field, other_field: Field, pad: bool) -> bool:
    is_same_kind = (field.is_float and other_field.is_float) or (field.is_string and other_field.is_string)
    if field.dtype != other_field.dtype and not is_same_kind:
        return False
    if pad and field.shape and other_field.shape and not (field.is_ragged or other_field.is_ragged):
        return field.shape[:-1] == other_field.shape[:-1]
    return field.shape == other_field.shape


def _promote_fields(fields: list[Field]) -> Field:
    dtype = np.result_type(*(field.dtype for field in fields)).name if fields[0].is_float else fields[0].dtype
    if any(field.dtype == TEXT for field in fields):
        dtype = TEXT
    return max(fields, key=lambda field: field.resolve_shape(0)).replace(dtype=dtype)


def build_pad_masks(
    unified_fields: FieldsByPath, fields_by_loader: Mapping[Any, FieldsByPath]
) -> tuple[dict[str, Field], list[dict[str, Any]]]:
    """Return the `pad_mask/` fields for `unified_fields`, and the constant mask values of each loader's samples."""
    mask_fields, constants = {}, [dict[str, Any]() for _ in fields_by_loader]
    for path, field in unified_fields.items():
        loader_fields = [fields.get(path) for fields in fields_by_loader.values()]
        # In a dataset without the presence mask `path`, the masked field is either always or never present.
        if is_in_group(path, "present"):
            for fields, loader_constants in zip(fields_by_loader.values(), constants, strict=True):
                if path not in fields:
                    loader_constants[path] = path.removeprefix("present/") in fields
            continue
        has_different_widths = any(loader_field and loader_field.shape != field.shape for loader_field in loader_fields)
        if is_in_group(path, "shapes") or (all(loader_fields) and not has_different_widths):
            continue
        shape = field.resolve_shape(0)[-1:] if has_different_widths else ()
        mask_fields[f"pad_mask/{path}"] = Field("bool", shape, keys=field.keys and ("pad_mask", *field.keys))
        for loader_field, loader_constants in zip(loader_fields, constants, strict=True):
            loader_constants[f"pad_mask/{path}"] = (
                np.arange(*shape) < loader_field.resolve_shape(0)[-1] if loader_field and shape else bool(loader_field)
            )
    return mask_fields, constants
