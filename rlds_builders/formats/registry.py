"""The format registry: lookup by name, detection from a path, and validation of format options."""

import importlib
import inspect
import pkgutil
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args

from rlds_builders.errors import AmbiguousInputWarning, DataError, UsageError, create_read_error
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.storage.directory_listing import list_data_files

DEFAULT_FORMAT = "rlds"
ENTRY_POINT_GROUP = "rlds_builders.formats"

_TYPE_NAMES: dict[Any, str] = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    Sequence[str]: "a list of strings",
    Sequence[int]: "a list of integers",
}


@dataclass(frozen=True)
class DirectoryFormat:
    """The description of a format's dataset directories, for overwriting, copying and listing them."""

    list_dataset_files: Callable[[Path], set[str]]  # Returns the file names that the dataset's metadata lists.
    # The files by which readers detect a dataset. They are written last, in reverse order.
    marker_files: tuple[str, ...]
    # Returns the dataset's directory, given any path that opens it.
    find_root: Callable[[Path], Path | None] | None = None
    # For formats with version directories: returns the destination of a copy, given the path that the user specified.
    resolve_version_directory: Callable[[Path, Path], Path] | None = None
    count_episodes: Callable[[Path], int | None] = lambda directory: None
    # The Git tag by which the format's own library loads the dataset in a directory from the Hub, if it needs one.
    read_hub_tag: Callable[[Path], str | None] = lambda directory: None


@dataclass(frozen=True)
class DerivedMetadata:
    """A format's metadata that is computed from the episodes. Other formats copy it, and only this one edits it.

    Attributes:
        is_present: whether a source has such metadata, determined from its `SourceInfo` alone.
        regenerate: the `module:function` that takes a source whose episodes changed and an execution, and returns the
            source with this metadata recomputed. It removes what it cannot compute.
        merge: the `module:function` that takes sources, a function that concatenates sources and an execution, and
            returns the concatenation. It is needed if the metadata must be reconciled, like a table that columns index.
        optional_keys: the top-level keys that `verify` skips if one side lacks them, and the nested paths that it
            always skips. An earlier release did not store these, or did not regenerate them.
        regenerate_appended: replaces `regenerate` in `append`, which does not change the target's episodes.
        is_stored_stale: whether a source has stale metadata, which an earlier release did not regenerate.
    """

    is_present: Callable[[Any], bool]
    regenerate: str
    merge: str | None = None
    optional_keys: tuple[str, ...] = ()
    regenerate_appended: str | None = None
    is_stored_stale: Callable[[Any], bool] = lambda info: False


@dataclass(frozen=True)
class Format:
    """A format's entry in the registry.

    It names its classes as `module:Class`, so that listing and detecting formats imports none of them.

    Attributes:
        name: the value of `--from` and `--to`.
        source: its `Source`, or a function that returns one.
        sink: its `Sink`, or None if it is read-only.
        recognises: a fast check of whether the content at a path has this format.
        fallback: whether it is tried only if no other format recognizes the path.
        folder: the description of its directories, for a writable format whose datasets are directories.
        append: the `module:function` that adds episodes in place. Without it, `append` rewrites the dataset.
        opens_in_tfds: whether TFDS loads it.
        export: its `ExportReader`, if its sink stores an export manifest.
        derived_metadata: how to regenerate the metadata that it computes from the episodes.
        holds: its description in the list of formats.
    """

    name: str
    source: str
    sink: str | None
    recognises: Callable[[Path], bool]
    fallback: bool = False
    folder: "DirectoryFormat | None" = None
    append: str | None = None
    opens_in_tfds: bool = False
    export: str | None = None
    derived_metadata: DerivedMetadata | None = None
    holds: str = ""

    def get_summary(self) -> str:
        """Return `holds`, or by default the first docstring line of the package that contains the source class."""
        if self.holds:
            return self.holds
        module = importlib.import_module(self.source.partition(":")[0])
        return (importlib.import_module(module.__package__ or module.__name__).__doc__ or "").partition("\n")[0]

    def load_source_class(self) -> Any:
        return pkgutil.resolve_name(self.source)

    def load_sink_class(self) -> Any:
        if self.sink is None:
            writable_names = ", ".join(format.name for format in iter_formats() if format.sink)
            raise UsageError(f"{self.name} can only be read. The formats that can be written are: {writable_names}.")
        return pkgutil.resolve_name(self.sink)


def iter_formats() -> Iterator[Format]:
    yield from _load_builtin_formats()
    yield from _load_plugin_formats()


@cache
def _load_builtin_formats() -> list[Format]:
    """Discover the built-in formats at run time, like plugins, so that the core imports no format."""
    converters = importlib.import_module("rlds_builders.converters")
    module_infos = pkgutil.iter_modules(converters.__path__, f"{converters.__name__}.")
    modules = map(
        importlib.import_module, ["rlds_builders.rlds", *(module.name for module in module_infos if module.ispkg)]
    )
    return [format for module in modules for format in getattr(module, "FORMATS", ())]


@cache
def _load_plugin_formats() -> list[Format]:
    from importlib.metadata import entry_points

    return [entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP)]


def get_format(name: str) -> Format:
    for format in iter_formats():
        if format.name == name:
            return format
    raise UsageError(f"There is no format {name!r}. The formats are: {_join_format_names()}.")


def get_directory_format(name: str) -> DirectoryFormat | None:
    """Return the `DirectoryFormat` of the format `name`, or None if it has none or is not installed."""
    return next((format.folder for format in iter_formats() if format.name == name), None)


def probe_data_files(path: Path, suffixes: Sequence[str], probe_function: Callable[[Path], bool | None]) -> bool:
    """Return the result of `probe_function` for the file at `path`, or for the first conclusive file in that directory.

    Only files with `suffixes` are probed. A file is inconclusive if `probe_function` returns None or raises
    `DataError`; opening the dataset reports such files.
    """
    for file in list_data_files(path, *suffixes) if path.is_dir() else ():
        with suppress(DataError):
            if (is_match := probe_function(file)) is not None:
                return is_match
    return path.is_file() and bool(probe_function(path))


def detect_format(path: Path, options: Collection[str] = ()) -> Format:
    """Return the first format that recognizes `path`, preferring one that accepts all `options`."""
    matches = (
        candidate
        for fallback in (False, True)
        for candidate in iter_formats()
        if candidate.fallback == fallback and candidate.recognises(path)
    )
    if best_match := next(matches, None):
        compatible_matches = (
            candidate
            for candidate in chain([best_match], matches)
            if set(options) <= get_option_parameters(candidate.load_source_class()).keys()
        )
        if (selected_format := next(compatible_matches, best_match) if options else best_match) is not best_match:
            message = (
                f"{path} was detected as {best_match.name}, which does not accept all of the options "
                f"{', '.join(sorted(options))}, so it is read as {selected_format.name}. To choose the format, set "
                f"{format_flag_name('format')}."
            )
            warnings.warn(message, AmbiguousInputWarning, stacklevel=2)
        return selected_format
    raise create_read_error(
        path,
        "expected a dataset, found a path that is not HDF5 or any other known format "
        f"({_join_format_names()}). Specify its format with {format_flag_name('format')} to get a more "
        "specific error.",
    )


def get_option_parameters(cls: Any) -> dict[str, inspect.Parameter]:
    """Return the keyword-only parameters of the source or sink class `cls`, by name."""
    return {
        name: parameter
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def get_option_help(option: str, cls: Any) -> str:
    """Return the help for `option` from the docstrings of `cls`: its Args line, or the first sentence that cites it."""
    if line_match := re.search(rf"^ +{option}: (.+)", cls.__doc__ or "", re.MULTILINE):
        return line_match[1][0].upper() + line_match[1][1:]
    text = " ".join(f"{cls.__doc__ or ''} {cls.__init__.__doc__ or ''}".split())
    return next((sentence for sentence in re.split(r"(?<=\.) ", text) if f"`{option}`" in sentence), "")


def select_accepted_options(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that the source or sink class `cls` accepts, each converted to its annotated type."""
    annotations_by_name = {name: parameter.annotation for name, parameter in get_option_parameters(cls).items()}
    return {
        name: coerce_option(name, value, annotations_by_name[name])
        for name, value in options.items()
        if name in annotations_by_name
    }


def coerce_option(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to `annotation`, or raise a `UsageError` for the option `name`.

    Options from YAML and the command line may be strings, such as `"20"` for 20 and `"false"` for False.
    """
    accepted_types = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    is_untyped = annotation in (inspect.Parameter.empty, Any) or isinstance(annotation, str)
    if value is None or type(value) in accepted_types or is_untyped:
        return value
    import pydantic  # Slow to import, and rarely needed.

    config = pydantic.ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    if not (isinstance(value, bool) and int in accepted_types):  # pydantic would convert True to 1.
        with suppress(pydantic.ValidationError):
            return pydantic.TypeAdapter(tuple[annotation], config=config).validate_python([value])[0]
    expected_types = " or ".join(
        _TYPE_NAMES.get(accepted_type, str(accepted_type))
        for accepted_type in accepted_types
        if accepted_type is not NoneType
    )
    raise UsageError(f"The option {name} must be {expected_types}, not {value!r}.")


def _join_format_names() -> str:
    return ", ".join(format.name for format in iter_formats())
