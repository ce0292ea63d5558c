"""The change options of `convert` and `verify`, as keyword arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from rlds_builders.operations.options import Option
from rlds_builders.storage.paths import PathLike

ConfigLike = PathLike | Mapping[str, Any]  # The path of a YAML file, a preset name, or a dict of config keys.

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# `config`, and the keywords that override its keys and belong to no operation. `resize` overrides `images.resize`.
GENERAL_OPTIONS = {
    "config": Option("A config file, as written by init, or a preset such as aloha or libero.", "YAML", ConfigLike),
    "profile": Option("The output layout. Use openx for Octo and OpenVLA.", "exact|openx", str),
    "images": Option("The image codec. Default: lossless, or JPEG with the openx profile.", "png|jpeg|video", str),
    "resize": Option(
        "Resize every camera. A single number specifies a square.", "HEIGHT,WIDTH", int | Sequence[int] | str
    ),
    "instruction": Option("The language instruction for steps that have none.", "TEXT", str),
    "val_fraction": Option("Hold out this fraction of episodes as the val split.", "FRACTION", float),
    "float32": Option("Round float64 fields to float32, which stock TFDS reads faster.", None, bool),
}


def list_change_options() -> dict[str, Option]:
    """Return all change options by keyword. The call imports pydantic, which takes longer than a small conversion."""
    from rlds_builders.operations.registry import list_operation_options

    return GENERAL_OPTIONS | list_operation_options()


def add_change_parameters(function: FunctionT) -> FunctionT:
    """Decorate `function`, which accepts the change options as `**keywords`, so that its signature lists each one."""
    signature = _ChangesSignature.__new__(_ChangesSignature)
    vars(signature)["base_signature"] = inspect.signature(function)
    vars(function)["__signature__"] = signature
    return function


class _ChangesSignature(inspect.Signature):
    """A signature that is initialized from `base_signature` on first use, so that decorating imports no operation."""

    def __getattr__(self, name: str) -> Any:
        if (base_signature := vars(self).pop("base_signature", None)) is None:
            raise AttributeError(name)
        *parameters, variadic_parameter = base_signature.parameters.values()
        parameters += [
            variadic_parameter.replace(
                name=key, kind=variadic_parameter.KEYWORD_ONLY, default=None, annotation=option.keyword_type | None
            )
            for key, option in list_change_options().items()
        ]
        super().__init__([*parameters, variadic_parameter], return_annotation=base_signature.return_annotation)
        return getattr(self, name)
