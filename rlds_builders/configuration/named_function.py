"""Loading the Python function that a config's `function` key names."""

import pkgutil
import runpy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlds_builders.configuration.import_paths import allow_imports_from
from rlds_builders.errors import UsageError


@dataclass
class NamedFunction:
    """The function that `name` specifies as `file.py:name` or `module:name`.

    Only `name` and `base_directory` are pickled, so any worker can reload the function.
    """

    name: str
    base_directory: Path  # The config's directory, against which a relative file path is resolved.

    def __post_init__(self) -> None:
        self.base_directory = self.base_directory.absolute()
        if not callable(self.function):
            raise UsageError(
                f"function: {self.name} is {type(self.function).__name__}; expected a callable. Specify the name "
                "of a function that the file or module defines."
            )

    @cached_property
    def function(self) -> Any:
        module_or_file, _, function_name = self.name.rpartition(":")
        file_path = self.base_directory / (module_or_file if module_or_file.endswith(".py") else f"{module_or_file}.py")
        try:
            if module_or_file.endswith(".py") or file_path.is_file():
                with allow_imports_from(file_path.resolve().parent):
                    return runpy.run_path(str(file_path)).get(function_name)
            with allow_imports_from(self.base_directory):
                return pkgutil.resolve_name(self.name)
        except Exception as error:  # Importing user code can raise any exception.
            raise UsageError(
                f"function: {self.name} cannot be loaded: {type(error).__name__}: {str(error).rstrip('.')}. "
                f"Check that the file or module is in {self.base_directory} or is installed, and that it can "
                "be imported."
            ) from None

    def __call__(self, episode: Any) -> Any:
        return self.function(episode)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedFunction, (self.name, self.base_directory)
