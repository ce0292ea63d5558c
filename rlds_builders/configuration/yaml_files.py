"""Reading YAML into a validated model, with errors that name the file, the line and the key."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import pydantic
import yaml

from rlds_builders.errors import UsageError, suggest_close_match

ModelT = TypeVar("ModelT", bound=pydantic.BaseModel)
KeyPath = tuple[str | int, ...]

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 32
_MAX_VALUE_COUNT = 200_000  # The maximum number of YAML nodes, after alias expansion.
_MERGE_TAG = "tag:yaml.org,2002:merge"


class StrictModel(pydantic.BaseModel):
    """The base class of every model that is read from YAML. Unknown keys are rejected."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class _StrictYamlLoader(yaml.SafeLoader):
    """A loader that resolves only unambiguous scalars, and leaves the others as strings for the model to convert.

    YAML 1.1 would read the name `no` as false, the version `1.10` as 1.1, `010` as 8 and `12:30` as 750.
    """

    yaml_implicit_resolvers = {}  # noqa: RUF012


_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9][0-9]{0,30}",
    "float": r"-?(0|[1-9][0-9]{0,6})\.(0|[0-9]{0,3}[1-9])",
    "merge": r"<<",
}
for _kind, _pattern in _SCALAR_PATTERNS.items():
    _StrictYamlLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"(?:{_pattern})$"), None)


def load_yaml(path: Path, model: type[ModelT]) -> ModelT:
    """Load the file at `path` as `model`, a subclass of `StrictModel`. An empty file is an empty mapping."""
    if not path.is_file():
        raise UsageError(f"{path}: no such file; expected a YAML file. Check the path.")
    if (byte_count := path.stat().st_size) > _MAX_BYTES:
        raise UsageError(
            f"{path}: expected a YAML file of at most 1 MiB, found {byte_count:,} bytes. Check that the path is "
            "that of the YAML file."
        )
    content = path.read_bytes()
    try:
        loader = _StrictYamlLoader(content)
        root = loader.get_single_node()
        line_numbers = dict(_iter_key_lines(root, (), iter(range(_MAX_VALUE_COUNT)))) if root else {}
        tree = loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        if "\N{NO-BREAK SPACE}".encode() in content:
            hint += " The file contains no-break spaces, which are common in text from web pages. Use plain spaces."
        raise UsageError(f"{path}, line {mark.line + 1 if mark else 1}: {problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise UsageError(
            f"{path}: expected UTF-8 text, found {str(error).splitlines()[0]}. Save the file as UTF-8."
        ) from None
    except (RecursionError, ValueError) as error:
        raise UsageError(
            f"{path}: expected plain YAML at most {_MAX_DEPTH} levels deep, but parsing raised "
            f"{type(error).__name__}: {error}. Reduce the nesting, and remove YAML tags."
        ) from None
    return validate_tree({} if tree is None else tree, model, str(path), line_numbers)


def validate_tree(
    tree: Any, model: type[ModelT], source_name: str, line_numbers: Mapping[KeyPath, int] | None = None
) -> ModelT:
    """Return `tree` validated as `model`.

    On failure, raise `UsageError` with `source_name` and the `line_numbers` of the invalid keys.
    """
    try:
        return model.model_validate(tree)
    except pydantic.ValidationError as error:
        messages_by_location = dict(
            reversed(
                [
                    _describe_error(error_details, model, source_name, line_numbers or {})
                    for error_details in error.errors()
                ]
            )
        )
        raise UsageError(
            "\n".join(f"{location}: {message}" for location, message in list(messages_by_location.items())[::-1][:5])
        ) from None


def _iter_key_lines(node: yaml.Node, keys: KeyPath, value_budget: Iterator[int]) -> Iterator[tuple[KeyPath, int]]:
    """Yield the key path and line number of every key and item under `node`, whose path is `keys`.

    Raise `yaml.MarkedYAMLError` for a duplicate key, for excessive nesting, or when aliases exhaust `value_budget`.
    """
    if len(keys) > _MAX_DEPTH or next(value_budget, None) is None:
        problem = (
            f"expected at most {_MAX_DEPTH} levels of nesting, found {len(keys)} levels"
            if len(keys) > _MAX_DEPTH
            else f"the file exceeds the limit of {_MAX_VALUE_COUNT:,} values after alias expansion"
        )
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*keys, index), item.start_mark.line + 1
            yield from _iter_key_lines(item, (*keys, index), value_budget)
    elif isinstance(node, yaml.MappingNode):
        line_numbers: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(
                    problem=f"expected a scalar key, found a {key.id}", problem_mark=key.start_mark
                )
            if key.value in line_numbers and key.tag != _MERGE_TAG:
                problem = (
                    f"duplicate key {key.value}, first defined on line {line_numbers[key.value]}. Remove one of "
                    "the two definitions"
                )
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            line_numbers[key.value] = key.start_mark.line + 1
            yield (*keys, key.value), line_numbers[key.value]
            yield from _iter_key_lines(value, (*keys, key.value), value_budget)


def _describe_error(
    error_details: Any, model: Any, source_name: str, line_numbers: Mapping[KeyPath, int]
) -> tuple[str, str]:
    """Return the location and the message for `error_details`, one entry of a pydantic `ValidationError`."""
    keys: KeyPath = () if line_numbers else error_details["loc"]
    # `loc` also contains the names of the union members that pydantic tried.
    for key in error_details["loc"] if line_numbers else ():
        keys = next((candidate for candidate in ((*keys, key), (*keys, str(key))) if candidate in line_numbers), keys)
    location = source_name + (f", line {line_numbers[keys]}" if keys in line_numbers else "")
    location += f": {'.'.join(map(str, keys))}" if keys else ""
    if error_details["type"] == "missing":
        return location, f"the key {error_details['loc'][-1]} is missing. Add this required key."
    if error_details["type"] == "extra_forbidden":
        known_keys = _list_known_keys(model, error_details["loc"][:-1])
        remedy = (
            suggest_close_match(str(error_details["loc"][-1]).lower(), known_keys)
            or f"The keys are: {', '.join(known_keys)}."
        )
        return location, f"unknown key. {remedy}"
    message = error_details["msg"].removeprefix("Value error, ").rstrip(".")
    if error_details["type"] == "value_error":
        return location, f"{message}."
    if error_details["type"] in ("model_type", "dict_type"):
        message = "expected lines of `key: value`, with a space after the colon"
    return location, f"{message.replace('Input should be', 'expected')}, found {error_details['input']!r:.80}."


def _list_known_keys(model: Any, keys: Sequence[str | int]) -> list[str]:
    """Return the valid keys of the model that is nested in `model` at the path `keys`."""

    def get_annotations(model: Any) -> dict[str, Any]:
        return {field.alias or name: field.annotation for name, field in model.model_fields.items()}

    def find_models(annotation: Any) -> list[Any]:
        if hasattr(annotation, "model_fields"):
            return [annotation]
        return [nested_model for argument in get_args(annotation) for nested_model in find_models(argument)]

    for key in keys:
        model = next(iter(find_models(get_annotations(model).get(str(key)))), model)
    return list(get_annotations(model))
