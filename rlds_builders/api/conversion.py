"""`rb.convert`: writing a dataset in another format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rlds_builders.building.build_estimates import list_growth_notes
from rlds_builders.building.commit import commit_output
from rlds_builders.building.execution import Execution, Executor
from rlds_builders.building.overwrite_policy import list_file_names, list_replaceable_files, require_only_dataset_files
from rlds_builders.building.source_factory import DatasetLike, OpenedDataset, open_source
from rlds_builders.building.source_scan import run_with_schema_retry
from rlds_builders.building.staging_directories import open_staging_root
from rlds_builders.building.task_runner import StagedOutput, write_staged_output
from rlds_builders.configuration import list_training_advice, pop_config
from rlds_builders.configuration.options import add_change_parameters
from rlds_builders.errors import DataError, LossError, UsageError, format_count
from rlds_builders.formats import registry
from rlds_builders.formats.registry import DEFAULT_FORMAT, Format
from rlds_builders.formats.sink import AppendSinkFactory, Sink, SourceFileReader
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flag_name, format_flags
from rlds_builders.storage.paths import PathLike, as_path, is_inside_directory, is_local
from rlds_builders.transforms.bad_episodes import skip_bad_episodes
from rlds_builders.transforms.common_options import as_source
from rlds_builders.transforms.derived_metadata import regenerate_metadata
from rlds_builders.transforms.sink_input import prepare_for_sink
from rlds_builders.transforms.subset import select_episodes, undo_shuffle

T = TypeVar("T")


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`. It can be used as the output's path, and prints as a summary.

    Attributes:
        path: the output path. For RLDS, the version directory.
        notes: what was inferred or changed during the conversion.
        skipped: each file or episode that `skip_bad` skipped, with the cause.
        lost: the data that the format cannot store and `allow_loss` omitted.
        reused_parts: the number of parts that were reused from an interrupted run.
        usage: lines of code that open the output.
    """

    path: Path
    episodes: int
    steps: int
    notes: list[str]
    skipped: list[str]
    lost: list[str]
    reused_parts: int
    usage: list[str]
    advice: Sequence[str] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Conversion({str(self.path)!r}, {format_count(self.episodes, 'episode')}; print() shows the rest)"

    def __str__(self) -> str:
        lines = [*self.notes, *(f"Skipped {reason}" for reason in self.skipped)]
        lines += [f"Lost {loss}" for loss in self.lost]
        if self.skipped:
            skipped_count = len(self.skipped)
            lines.append(f"{self.episodes + skipped_count} found, {self.episodes} written, {skipped_count} skipped.")
        if self.reused_parts:
            lines.append(f"Resumed: reused {self.reused_parts} finished parts.")
        lines.append(
            f"Wrote {format_count(self.episodes, 'episode')} ({format_count(self.steps, 'step')}) to {self.path}"
        )
        if self.usage:
            lines += ["Open it with:", *(f"  {line}" for line in self.usage)]
        return "\n".join([*lines, *self.advice])


@add_change_parameters
def convert(
    src: DatasetLike,
    dst: PathLike,
    to: str = DEFAULT_FORMAT,
    *,
    from_format: str | None = None,
    workers: int | None = None,
    marks: PathLike | None = None,
    executor: Executor | None = None,
    shuffle: int | None = None,
    allow_loss: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
    **options: Any,
) -> Conversion:
    """Write `src`, a path or an opened dataset, to `dst` in the format `to`.

    `dst` is committed atomically. An interrupted conversion resumes when it is run again.

    Every other option of the `convert` command is also a keyword, such as `profile="openx"` or `trim_idle=True`.
    `config` is a YAML file, a preset name or a dict of changes; a keyword overrides the config key of the same name.
    `resize` is the output size of every camera: (height, width), or one number for a square. Each clean-up is
    documented at the `Dataset` method that applies it.

    Args:
        from_format: the name of the source's format. By default it is detected.
        workers: the maximum number of worker processes.
        marks: a marks file that `view` saved.
        executor: runs the write tasks instead of local worker processes.
        shuffle: the seed for a random episode order.
        allow_loss: write even if the format cannot store a field.
        overwrite: replace an existing `dst` after the new dataset is complete.
        skip_bad: skip files and episodes that cannot be read.
        options: format options. Each is passed to the source or sink that accepts it.
    """
    if shuffle is not None and shuffle < 0:
        raise UsageError(
            f"The seed for {format_flag_name('shuffle')} must be 0 or more, not {shuffle}. Pass a non-negative integer."
        )
    target_format = registry.get_format(to)
    config = pop_config(options, src, from_format, target_format.load_sink_class())
    options = {name: value for name, value in options.items() if value is not None}
    sink_options = registry.select_accepted_options(target_format.load_sink_class(), options)
    source_options = {name: value for name, value in options.items() if name not in sink_options}
    if not isinstance(src, OpenedDataset | Source):
        source_options["skip_bad"] = skip_bad
    if config and config.model.images.codec == "video":
        if not registry.select_accepted_options(target_format.load_sink_class(), {"video": True}):
            raise UsageError(
                f"The format {to} cannot store video. Pass {format_flags(images='jpeg')}, or write LeRobot data "
                f"with {format_flags(to='lerobot')}."
            )
        sink_options["video"] = True
    execution = Execution(workers, executor)
    original_source = (config.open_source if config else as_source)(
        src, execution, format=from_format, **source_options
    )
    create_sink = partial(target_format.load_sink_class(), **sink_options)
    job = _ConversionJob(as_path(dst), target_format, create_sink, sink_options, execution, shuffle, allow_loss)
    destination = target_format.load_sink_class().resolve_destination(job.target_path)

    def run_with_skip_retry(operation: Callable[[Source], T], source: Source) -> T:
        """Return `operation(source)`. On `DataError` with `skip_bad`, retry without the unreadable episodes."""
        try:
            return operation(source)
        except DataError:
            if not skip_bad:
                raise
            return operation(skip_bad_episodes(source, execution))

    source = original_source
    if marks:
        from rlds_builders.configuration.marks import with_marks  # Imports pydantic, which is slow.

        source = run_with_skip_retry(partial(with_marks, file=marks, execution=execution), source)
    source = run_with_skip_retry(partial(config.apply, execution=execution), source) if config else source
    with open_staging_root(destination) as staging_root:
        _check_destination(destination, source, target_format, overwrite)

        def write_source(selected_source: Source) -> tuple[Sink[Source], StagedOutput]:
            return job.write_to_staging(staging_root, regenerate_metadata(selected_source, execution))

        sink, staged_output = run_with_skip_retry(
            partial(run_with_schema_retry, write_source, execution=execution), source
        )
        if not is_local(destination):  # The lock on `destination` does not exclude writers on other machines.
            _check_destination(destination, source, target_format, overwrite)
        commit_output(staged_output.path, destination, staging_root, list_replaceable_files(destination, to))
    sink.update_external_files()
    written_source = sink.source
    advice = (
        list_training_advice(original_source, written_source, destination, config)
        if target_format.opens_in_tfds
        else []
    )
    notes = [*written_source.info.diagnostics.notes, *sink.notes, *list_growth_notes(sink, destination)]
    return Conversion(
        destination,
        len(written_source),
        staged_output.step_count,
        notes,
        list(written_source.info.diagnostics.skipped),
        sink.losses,
        staged_output.reused_part_count,
        sink.usage() if is_local(destination) else _format_remote_usage(sink, target_format),
        advice,
    )


def rewrite_for_append(source: Source, path: Path, format: Format, execution: Execution) -> list[str]:
    """Replace the dataset at `path` by `source`, which must start with the episodes that are already at `path`.

    Return the notes for the summary.
    """
    sink_class = format.load_sink_class()
    create_sink = sink_class.create_append_sink if isinstance(sink_class, AppendSinkFactory) else sink_class
    job = _ConversionJob(path, format, create_sink, {"append": True}, execution, keeps_order=True)
    with open_staging_root(path) as staging_root:
        sink, staged_output = run_with_schema_retry(
            partial(job.write_to_staging, staging_root), source, execution=execution
        )
        commit_output(staged_output.path, path, staging_root, list_replaceable_files(path, format.name))
    sink.update_external_files()
    return [*sink.source.info.diagnostics.notes, *sink.notes]


@dataclass(frozen=True)
class _ConversionJob:
    """The settings for writing one dataset to a staging directory."""

    target_path: Path
    format: Format
    create_sink: Callable[[Path, Source], Sink[Source]]
    sink_options: dict[str, Any]  # Included in the key that identifies an interrupted job.
    execution: Execution
    shuffle: int | None = None
    allow_loss: bool = False
    keeps_order: bool = False  # If true, write a shuffled source in its stored order instead of undoing the shuffle.

    def create_checked_sink(self, source: Source) -> Sink[Source]:
        """Return the sink for `source`. Raise `LossError` if the sink would lose data and `allow_loss` is false."""
        if not len(source):
            raise DataError(
                f"{source.path}: found 0 episodes to write; expected at least 1. Check the input and the options "
                "that select episodes."
            )
        sink = self.create_sink(self.target_path, source)
        if len(source.info.splits) > 1 and not (sink.stores_splits or self.format.export):
            sink.losses.append(f"the splits {', '.join(source.info.splits)}: all episodes would be in one split")
        if sink.losses and not self.allow_loss:
            losses_text = "".join(f"\n  {loss}" for loss in sink.losses)
            raise LossError(
                f"{self.format.name} would lose:{losses_text}\nChoose another format, or pass "
                f"{format_flags(allow_loss=True)}."
            )
        return sink

    def write_to_staging(self, staging_root: Path, source: Source) -> tuple[Sink[Source], StagedOutput]:
        sink_class = self.format.load_sink_class()
        source = prepare_for_sink(sink_class, source, self.execution)
        if self.shuffle is not None:
            source = prepare_for_sink(sink_class, self._shuffle_episodes(staging_root, source), self.execution)
        elif not (self.keeps_order or sink_class.keeps_shuffle):
            source = undo_shuffle(source)
        sink = self.create_checked_sink(source)
        return sink, write_staged_output(sink, staging_root, self.execution, self.sink_options)

    def _shuffle_episodes(self, staging_root: Path, source: Source) -> Source:
        """Return `source` in a random order that is seeded by `self.shuffle`.

        If `source` has no random access, it is first copied to `staging_root` in `DEFAULT_FORMAT`, which has random
        access.
        """
        sink_class = self.format.load_sink_class()
        requires_files = isinstance(sink_class, SourceFileReader) and sink_class.requires_source_files(source)
        if not (source.info.capabilities.has_random_access or requires_files):
            self.create_checked_sink(source)  # Raise any `LossError` before the temporary copy is written.
            format = registry.get_format(DEFAULT_FORMAT)
            temporary_copy = write_staged_output(
                format.load_sink_class()(Path("spool"), source), staging_root, self.execution, {}
            )
            source = open_source(temporary_copy.path, format).with_info(diagnostics=source.info.diagnostics)
        return select_episodes(
            source, source.info.episodes.original_order[np.random.default_rng(self.shuffle).permutation(len(source))]
        )


def _format_remote_usage(sink: Sink[Source], format: Format) -> list[str]:
    """Return code that opens the remote output of `sink`.

    Most formats' libraries cannot open a URL, and TFDS needs a plug-in for any storage but Google Cloud Storage.
    """
    url = str(sink.destination)
    tfds_calls = sink.usage() if format.opens_in_tfds and url.startswith("gs://") else []
    return [*tfds_calls, f"import rlds_builders as rb; rb.open({url!r})"]


def _check_destination(destination: Path, source: Source, format: Format, overwrite: bool) -> None:
    """Raise `UsageError` unless `source` may be written to `destination` in `format`."""
    if not destination.exists():
        return
    if any(is_inside_directory(file, destination) for file in source.info.files):
        raise UsageError(f"{destination} contains the source dataset. Write to another path.")
    if destination.is_dir():
        existing_file_names, dataset_file_names = (
            list_file_names(destination),
            list_replaceable_files(destination, format.name),
        )
        require_only_dataset_files(destination, existing_file_names, dataset_file_names)
        if not existing_file_names & dataset_file_names:
            return
    elif format.folder:
        raise UsageError(
            f"{destination} is a file, but the format {format.name} needs a directory. Choose another path."
        )
    if not overwrite:
        raise UsageError(
            f"{destination} exists already. Pass {format_flags(overwrite=True)} to replace it, or choose another path."
        )
