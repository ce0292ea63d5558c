"""The entry point that opens one flat file, or a directory of flat files, as a source."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.building.skip_policy import assign_numbers_with_gaps
from rlds_builders.building.source_factory import open_files, open_restored_source
from rlds_builders.building.source_scan import complete_info
from rlds_builders.converters.arrays.ambiguity_checks import require_aligned_actions
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.d4rl import SUFFIXES, reset_detection
from rlds_builders.converters.d4rl.export_reader import D4rlExportReader
from rlds_builders.converters.d4rl.source import D4rlSource, FlatFileSource
from rlds_builders.errors import DataError, UsageError, add_error_context
from rlds_builders.formats.key_options import KeyOption, require_matches, to_pattern_list
from rlds_builders.formats.source import Source
from rlds_builders.formats.transform import find_stored_episodes, replace_sources
from rlds_builders.storage.directory_listing import list_data_files
from rlds_builders.transforms.concatenated_source import concatenate_sources


def open_d4rl(
    path: Path,
    *,
    boundaries: str | None = None,
    horizon: int | None = None,
    autoreset: str | None = None,
    environment_count: int | None = None,
    shift: bool | None = None,
    ignore: KeyOption = None,
    restore: bool = True,
    skip_bad: bool = False,
    execution: Execution = DEFAULT_EXECUTION,
) -> Source:
    """Open `path`, which is one file or a directory of files with the same keys.

    In a directory, OGBench's `*-val.npz` files form the split `val`. `autoreset`, `environment_count` and `shift` work
    as in the hdf5 format. If one of these options changes the rows, the hdf5 format's reader is used.
    """
    mapping = ArrayMapping(autoreset=autoreset, environment_count=environment_count, horizon=horizon, shift=shift)
    changes_rows = mapping.has_resets or mapping.is_interleaved or shift
    if changes_rows and boundaries not in (None, "flags"):
        raise UsageError(
            "autoreset, environment_count and shift end an episode at every flag, so they require boundaries "
            f"to be 'flags' or unset; got {boundaries!r}."
        )

    def open_array_source() -> Source:
        from rlds_builders.converters.arrays import source_factory  # This import is slow and rarely needed.

        options: dict[str, Any] = {"autoreset": autoreset, "horizon": horizon, "shift": shift, "ignore": ignore}
        options["environment_count"] = environment_count
        source = source_factory.open_arrays(path, episodes="rows", skip_bad=skip_bad, execution=execution, **options)
        diagnostics = source.info.diagnostics
        inferred_options = {name: value for name, value in diagnostics.inferred_options.items() if name in options}
        return source.with_info(diagnostics=diagnostics.replace(inferred_options=inferred_options))

    is_directory = path.is_dir()
    # `open_source` restores a single file that is opened without options. An option such as `shift=False` does not
    # change the data, so `may_restore` stays true.
    has_options = any(value is not None for value in (horizon, autoreset, environment_count, shift, ignore))
    may_restore = restore and (is_directory or has_options) and not (boundaries or horizon)

    def open_file(file: Path) -> Source:
        reader = D4rlExportReader(file, execution, to_pattern_list(ignore)) if may_restore else None
        return open_restored_source(reader, partial(D4rlSource, file, boundaries, horizon, to_pattern_list(ignore)))

    paths = list_data_files(path, *SUFFIXES) if is_directory else [path]
    sources, skip_reasons = open_files(paths, open_file, skip_bad) if is_directory else ([open_file(path)], [])
    if not sources:
        raise DataError(
            f"{path}: the directory contains no {', '.join(SUFFIXES)} file. Pass a D4RL file, or the directory "
            "that contains one."
        )
    file_sources = [_get_file_source(source) for source in sources]
    require_matches(path, "ignore", to_pattern_list(ignore), {key for file in file_sources for key in file.keys})
    if changes_rows:
        return open_array_source()
    # A restored export wraps its `FlatFileSource`, so the test `file in sources` excludes restored exports.
    flagged_sources = [file for file in file_sources if file in sources and file.layout.rule == "flags"]
    for source in flagged_sources:
        with add_error_context(source.path):
            if autoreset is None and reset_detection.needs_array_reader(
                source.arrays(), source.row_counts, environment_count
            ):
                return open_array_source()
            if boundaries is None and horizon is None:
                reset_detection.require_marked_time_limit(source.arrays(), source.row_counts)
    combined_source = _concatenate_files(path, paths, sources, skip_reasons, execution) if is_directory else sources[0]
    if shift is None and len(flagged_sources) == len(file_sources):
        require_aligned_actions(combined_source)
    return combined_source


def _get_file_source(source: Source) -> FlatFileSource:
    """Return the `FlatFileSource` that `source` wraps if `source` is a restored export, and otherwise `source`."""
    return cast(FlatFileSource, next(find_stored_episodes(source, np.arange(len(source))))[0])


def _conform_file(source: Source, field_keys: Collection[str]) -> Source:
    """Return `source` with a field for each array in `field_keys`, and with OGBench's validation split assigned."""
    file_source = _get_file_source(source)
    conformed_source = file_source.with_array_fields(field_keys)
    source = replace_sources(source, lambda node: conformed_source if node is file_source else node)
    is_validation = file_source.layout.rule == "ogbench" and file_source.path.stem.endswith("-val")
    splits = {"val": np.arange(len(source))} if is_validation else source.info.splits
    return source.with_info(schema=conformed_source.schema, splits=splits)


def _concatenate_files(
    directory: Path, paths: Sequence[Path], sources: Sequence[Source], skip_reasons: Sequence[str], execution: Execution
) -> Source:
    """Concatenate the `sources` of the files in `directory`.

    All files must have the same fields, so an array that is a field in one file becomes a field in all.
    """
    sources = [complete_info(source, execution) for source in sources]
    field_keys = {
        key for file in map(_get_file_source, sources) for key, spec in file.layout.arrays.items() if spec.path
    }
    sources = [_conform_file(source, field_keys) for source in sources]
    combined_source = concatenate_sources(sources, execution)
    episodes = assign_numbers_with_gaps(
        combined_source.info.episodes, paths, ((source.path, len(source)) for source in sources)
    )
    diagnostics = combined_source.info.diagnostics.replace(skipped=tuple(skip_reasons))
    return combined_source.with_info(path=directory, episodes=episodes, diagnostics=diagnostics)
