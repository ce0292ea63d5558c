"""Discovering the operations in the modules of this package."""

import dataclasses
import importlib
import pkgutil
from functools import cache

from pydantic.fields import FieldInfo

from rlds_builders import operations
from rlds_builders.operations.base import Operation
from rlds_builders.operations.options import Option


@cache
def list_operation_classes() -> tuple[type[Operation], ...]:
    """Return every `Operation` subclass in this package, in ascending `order`."""
    module_infos = pkgutil.iter_modules(operations.__path__, f"{operations.__name__}.")
    classes = dict.fromkeys(
        member
        for module_info in module_infos
        for member in vars(importlib.import_module(module_info.name)).values()
        if isinstance(member, type(Operation)) and issubclass(member, Operation) and "order" in vars(member)
    )
    return tuple(sorted(classes, key=lambda operation_class: operation_class.order))


def list_operation_fields() -> dict[str, FieldInfo]:
    """Return the fields of all operations by key, in order. A shared field follows the last operation that has it."""
    fields: dict[str, FieldInfo] = {}
    for operation_class in list_operation_classes():
        for key in dict.fromkeys([*operation_class.list_declared_keys(), *operation_class.model_fields]):
            fields.pop(key, None)
            fields[key] = operation_class.model_fields[key]
    return fields


def list_operation_options() -> dict[str, Option]:
    """Return the `Option` of each key of an operation, with its `keyword_type` set."""
    options = {}
    for key, field in list_operation_fields().items():
        (option,) = (entry for entry in field.metadata if isinstance(entry, Option))
        options[key] = dataclasses.replace(option, keyword_type=option.keyword_type or field.annotation)
    return options
