"""Creation of a `Source` from a path and options."""

import math
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from rlds_builders.building.execution import DEFAULT_EXECUTION, SERIAL_EXECUTION, Execution
from rlds_builders.building.incomplete_marker import require_complete_dataset
from rlds_builders.building.skip_policy import separate_failures
from rlds_builders.errors import AmbiguousInputWarning, AmbiguousMappingError, DataError, UsageError
from rlds_builders.formats import registry
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.formats.registry import Format
from rlds_builders.formats.restored_source import ExportReader, restore_export
from rlds_builders.formats.source import Source
from rlds_builders.storage.paths import PathLike, as_path

T = TypeVar("T")

COMMON_OPTION_NAMES = ("skip_bad", "split", "split_episodes", "fps", "correct_fps", "restore")


@runtime_checkable
class OpenedDataset(Protocol):
    """The interface of `Dataset` for the lower layers, which cannot import it."""

    source: Source


DatasetLike = PathLike | OpenedDataset | Source


def locate_dataset(path: PathLike, format: str | None = None, **options: Any) -> tuple[Path, Format]:
    """Return the absolute `path` and its format, which is detected from the files and `options` if `format` is None."""
    dataset_path = as_path(path)
    if not dataset_path.exists():
        raise UsageError(
            f"{dataset_path}: there is no such file or directory. Pass the path or URL of an existing dataset."
        )
    require_complete_dataset(dataset_path)
    option_names = [name for name, value in options.items() if value is not None and name not in COMMON_OPTION_NAMES]
    dataset_format = registry.get_format(format) if format else registry.detect_format(dataset_path, option_names)
    return dataset_path.absolute(), dataset_format


def open_source(
    path: Path,
    format: Format,
    execution: Execution = DEFAULT_EXECUTION,
    *,
    skip_bad: bool = False,
    restore: bool | None = None,
    **options: Any,
) -> Source:
    """Open `path` as `format`. The `options` whose value is None are ignored.

    `skip_bad` and `execution` are passed on if `format` accepts them. An export of this package is restored to the
    dataset that it was made from, unless `restore` is false or one of `options` requests another interpretation.
    """
    source_class = format.load_source_class()
    options = {name: value for name, value in options.items() if value is not None}
    format_options = registry.select_accepted_options(source_class, options)
    if unknown_names := options.keys() - format_options.keys():
        raise UsageError(
            f"{path} is {format.name}, which has no option {', '.join(sorted(unknown_names))}. Remove the option, "
            "or specify another format."
        )
    restore = registry.coerce_option("restore", restore, bool)
    general_options = registry.select_accepted_options(
        source_class, {"skip_bad": skip_bad, "execution": execution, "restore": restore is not False}
    )
    reader_class: Any = pkgutil.resolve_name(format.export) if format.export and restore is not False else None
    is_restorable = reader_class and format_options.keys() <= set(reader_class.compatible_options)
    source = open_restored_source(
        reader_class(path, execution) if is_restorable else None,
        partial(source_class, path, **format_options, **general_options),
    )
    require_readable_episodes(emit_warnings(source))
    # Reset `has_stale_metadata` and `has_changed_steps`: transforms that `source_class` applies internally are not
    # changes to the dataset.
    source = source.with_info(has_stale_metadata=bool(source.info.diagnostics.skipped), has_changed_steps=False)
    match source.info.metadata:  # An export that is not restored has the metadata, but not the stored schema.
        case {"fps": int(fps) | float(fps)} if source.schema.fps is None and 0 < fps < math.inf:
            source = source.with_info(schema=source.schema.with_fps(float(fps)))
    if source.info.provenance.origin:
        return source
    origin = {
        "format": format.name,
        "name": path.absolute().name,
        "options": format_options | ({"restore": False} if restore is False else {}),
    }
    return source.with_info(provenance=source.info.provenance.replace(origin=origin), is_origin=True)


def open_restored_source(reader: ExportReader | None, open_plain_source: Callable[[], Source]) -> Source:
    """Return the dataset that `reader` restores, or else `open_plain_source()`, with a note for an edited export."""
    restore_result = restore_export(reader) if reader else None
    if isinstance(restore_result, Source):
        return restore_result
    source = open_plain_source()
    if restore_result is None:
        return source
    diagnostics = source.info.diagnostics
    return source.with_info(diagnostics=diagnostics.replace(entries=(Diagnostic(restore_result), *diagnostics.entries)))


def emit_warnings(source: Source) -> Source:
    for warning in source.info.diagnostics.warnings:
        warnings.warn(f"{source.path}: {warning}", AmbiguousInputWarning, stacklevel=2)
    return source


def require_readable_episodes(source: Source) -> None:
    """Raise `DataError` with the first skip reason if every episode of `source` was skipped."""
    if (skip_reasons := source.info.diagnostics.skipped) and not len(source):
        raise DataError(f"{source.path}: no episode can be read. {skip_reasons[0]}")


def open_files(
    files: Sequence[Any],
    open_file: Callable[[Any], T],
    skip_bad: bool,
    execution: Execution = SERIAL_EXECUTION,
    total_bytes: int = 0,
) -> tuple[list[T], list[str]]:
    """Return the results of `open_file` for the readable `files`, and the error messages of the unreadable `files`.

    Without `skip_bad`, the first error is raised. `total_bytes` determines the worker count.
    """

    def try_open_file(file: Any) -> T | DataError:
        try:
            return open_file(file)
        except AmbiguousMappingError:  # The file is not corrupt, so skipping it would lose valid episodes.
            raise
        except DataError as error:
            return DataError(str(error))

    opened_files, skip_reasons = separate_failures(execution.map(try_open_file, files, total_bytes), skip_bad, "files")
    if skip_reasons and not opened_files:
        raise DataError(f"None of the {len(files)} files can be read. First error: {skip_reasons[0]}")
    return opened_files, skip_reasons


def resolve_source(
    dataset: DatasetLike, execution: Execution = DEFAULT_EXECUTION, format: str | None = None, **options: Any
) -> Source:
    """Return the source of `dataset`, which is a path or an opened dataset. `format` and `options` require a path."""
    if not isinstance(dataset, OpenedDataset | Source):
        return open_source(*locate_dataset(dataset, format, **options), execution, **options)
    if option_names := [
        name for name, value in ({"format": format} | options).items() if value is not None and value is not False
    ]:
        raise UsageError(f"The dataset is already open: pass {', '.join(option_names)} to rb.open instead.")
    return dataset if isinstance(dataset, Source) else dataset.source
