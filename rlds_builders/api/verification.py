"""`rb.verify`: comparing the episodes and metadata of two datasets in any formats."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_factory import DatasetLike, OpenedDataset, locate_dataset
from rlds_builders.building.source_scan import run_with_schema_retry
from rlds_builders.configuration import load_requested_config
from rlds_builders.configuration.options import add_change_parameters
from rlds_builders.episodes import columns, images, video_quality
from rlds_builders.episodes.batch import EpisodeBatch, split_into_batches
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field, Schema, flatten_tree, is_in_group
from rlds_builders.errors import DataError, format_count, truncate_text
from rlds_builders.formats.provenance import LOSSY_VIDEO_KEY
from rlds_builders.formats.restored_source import use_native_values
from rlds_builders.formats.sink import WriteTask, plan_write_tasks
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.storage import typed_json
from rlds_builders.storage.paths import PathLike
from rlds_builders.transforms.common_options import as_source
from rlds_builders.transforms.derived_metadata import find_derived_metadata, regenerate_metadata
from rlds_builders.transforms.subset import undo_shuffle

if TYPE_CHECKING:
    from rlds_builders.configuration.loaded_config import LoadedConfig


MAX_DIFFERENCES = 10
_LARGE_EPISODE_BYTES = 64 << 20  # In an episode above this size, cameras are compared one frame at a time.
# Not compared, because this package derives these fields from the other data.
_IGNORED_FIELDS = ("episode_index", "episode_id")


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. It is true if the datasets are equal; otherwise `differences` lists the first ones.

    Attributes:
        hints: possible causes of the differences.
        worst_frame: for lossy video, the lowest PSNR in dB and the location of that frame.
    """

    episodes: int
    steps: int
    differences: list[str]
    hints: Sequence[str] = ()
    worst_frame: tuple[float, str] | None = None

    def __bool__(self) -> bool:
        return not self.differences

    def __str__(self) -> str:
        if self.differences:
            return "\n".join(["A and B differ:", *(f"  {difference}" for difference in self.differences), *self.hints])
        counts_text = f"{format_count(self.episodes, 'episode')}, {format_count(self.steps, 'step')} and the metadata"
        if self.worst_frame:
            psnr, location = self.worst_frame
            return (
                f"The same except for lossy video encoding: {counts_text}.\nThe worst frame has a PSNR of "
                f"{psnr:.1f} dB: {location}."
            )
        return f"The same: {counts_text}."


@add_change_parameters
def verify(
    a: DatasetLike,
    b: DatasetLike,
    *,
    min_psnr: float | None = None,
    marks: PathLike | None = None,
    workers: int | None = None,
    **changes: Any,
) -> Verification:
    """Compare the fields, splits and metadata of `a` and `b` bit for bit, in their order before any shuffle.

    Images are equal if their decoded pixels are. The original dataset is read with the options, such as `horizon`, that
    were recorded when the other was converted.

    Args:
        min_psnr: the minimum PSNR in dB of each frame, if one dataset was encoded as lossy video. Default: 25. Each
            frame must also be at the correct step.
        marks: the marks file that was passed to `convert`.
        workers: the maximum number of worker processes.
        changes: `config` and the other change options of `convert`. They are applied to the original dataset, so
            exactly these changes are allowed.
    """
    config = load_requested_config(**changes)
    execution = Execution(workers)
    min_psnr = video_quality.MIN_PSNR if min_psnr is None else min_psnr
    opened_sources = _open_sources((a, b), config, marks, execution)
    sources = [undo_shuffle(regenerate_metadata(source, execution)) for source in opened_sources]
    a_source, b_source, comparison = run_with_schema_retry(
        partial(_compare_episodes, execution, min_psnr), *sources, execution=execution
    )
    differences = [
        *islice(_find_dataset_differences(a_source, b_source), MAX_DIFFERENCES),
        *comparison.differences[:MAX_DIFFERENCES],
    ]
    hints = [*_describe_unmatched_changes("B", b_source, a_source)] or [
        *_describe_unmatched_changes("A", a_source, b_source)
    ]
    return Verification(len(a_source), comparison.step_count, differences, hints, comparison.worst_frame)


def _open_sources(
    datasets: tuple[DatasetLike, DatasetLike],
    config: "LoadedConfig | None",
    marks: PathLike | None,
    execution: Execution,
) -> list[Source]:
    """Open `datasets`, and apply `marks` and `config` to the original dataset: the one with fewer recorded changes.

    The original may be readable only with the reading options that the converted dataset records in its provenance.
    """

    def try_open_source(
        dataset_input: DatasetLike, open_function: Callable[[DatasetLike, Execution], Source] = as_source
    ) -> Source | DataError:
        try:
            return open_function(dataset_input, execution)
        except DataError as error:
            return error

    open_results = [try_open_source(dataset_input) for dataset_input in datasets]
    change_counts = [
        len(open_result.info.provenance.changes) if isinstance(open_result, Source) else -1
        for open_result in open_results
    ]
    original_index = int(change_counts[1] < change_counts[0])
    if config and (config.model.format or config.model.options):
        open_results[original_index] = try_open_source(datasets[original_index], config.open_source)
    sources = [
        _reopen_with_recorded_options(dataset_input, open_result, other_open_result, execution)
        for dataset_input, open_result, other_open_result in zip(
            datasets, open_results, open_results[::-1], strict=True
        )
    ]
    sources = [use_native_values(source) for source in sources]
    if marks:
        from rlds_builders.configuration.marks import with_marks  # Imports pydantic, which is slow.

        sources[original_index] = with_marks(sources[original_index], marks, execution)
    if config:
        sources[original_index] = config.apply(sources[original_index], execution)
    return sources


def _reopen_with_recorded_options(
    dataset_input: DatasetLike,
    open_result: Source | DataError,
    other_open_result: Source | DataError,
    execution: Execution,
) -> Source:
    """Return the source of `dataset_input`, reopened if `other_open_result` records more options for its format.

    Otherwise return `open_result`, or raise it if it is a `DataError`.
    """
    origin, other_origin = (
        source_or_error.info.provenance.origin if isinstance(source_or_error, Source) else {}
        for source_or_error in (open_result, other_open_result)
    )
    has_fewer_options = origin.get("options", {}).keys() < other_origin.get("options", {}).keys()
    if (
        has_fewer_options
        and not isinstance(dataset_input, OpenedDataset | Source)
        and locate_dataset(dataset_input, **other_origin["options"])[1].name == other_origin["format"]
    ):
        options = other_origin["options"] | origin.get("options", {})
        return as_source(dataset_input, execution, **options | {"correct_fps": "fps" in options})
    if isinstance(open_result, DataError):
        raise open_result
    return open_result


def read_recorded_options(original_path: PathLike, converted_path: PathLike) -> dict[str, Any]:
    """Return the reading options that `converted_path` records for a source in the format of `original_path`."""
    try:
        origin = as_source(converted_path).info.provenance.origin
    except DataError:  # `verify` reports this error, unless the options that `original_path` records resolve it.
        return {}
    options: dict[str, Any] = origin.get("options", {})
    options = options | ({"correct_fps": True} if "fps" in options else {})
    return options if options and locate_dataset(original_path, **options)[1].name == origin["format"] else {}


def _describe_unmatched_changes(label: str, source: Source, other_source: Source) -> Iterator[str]:
    """Yield hints about the changes that `source` records and `other_source` does not. `label` names `source`.

    Recorded changes are only reported, never applied.
    """
    for recorded_change in source.info.provenance.changes:
        is_config = isinstance(recorded_change, dict) and LOSSY_VIDEO_KEY not in recorded_change
        if is_config and not any(
            typed_json.is_equal(recorded_change, other_change) for other_change in other_source.info.provenance.changes
        ):
            yield f"{label} has the changes {typed_json.dumps(recorded_change.get('config', recorded_change))}."
            yield f"To allow them, pass the same {format_flag_name('config')} and options to verify as to convert."


def _find_dataset_differences(a_source: Source, b_source: Source) -> Iterator[str]:
    """Yield the differences in the episode count, splits, schema and metadata of `a_source` and `b_source`."""
    if len(a_source) != len(b_source):
        yield f"A has {len(a_source)} episodes, B has {len(b_source)}"
    elif not typed_json.is_equal(_normalize_splits(a_source.info.splits), _normalize_splits(b_source.info.splits)):
        split_sizes = [
            {name: len(indices) for name, indices in source.info.splits.items()} for source in (a_source, b_source)
        ]
        yield f"the splits contain different episodes: A has {split_sizes[0]}, B has {split_sizes[1]}"
    for prefix, level in (("steps/", "steps"), ("", "episode")):
        a_fields, b_fields = getattr(a_source.schema, level), getattr(b_source.schema, level)
        for path in a_fields | b_fields:
            if (
                not _has_same_dtype_and_shape(a_fields.get(path), b_fields.get(path))
                and prefix + path not in _IGNORED_FIELDS
            ):
                yield f"field {prefix}{path}: A has {a_fields.get(path, 'none')}, B has {b_fields.get(path, 'none')}"
    a_fields, b_fields = a_source.schema.get_fields_by_key(), b_source.schema.get_fields_by_key()
    for key in (key for key in a_fields if key in b_fields):
        for attribute in ("labels", "description"):
            if (a_value := getattr(a_fields[key], attribute)) != (b_value := getattr(b_fields[key], attribute)):
                yield f"field {key}, {attribute}: A has {_format_value(a_value)}, B has {_format_value(b_value)}"
    a_metadata, b_metadata = flatten_tree(a_source.info.metadata), flatten_tree(b_source.info.metadata)
    # The source file does not contain the metadata that a catalog added, such as reference scores.
    added_keys = {
        key for source in (a_source, b_source) for key in source.info.provenance.origin.get("added_metadata", [])
    }
    derived_entries = find_derived_metadata(a_source, b_source)
    optional_keys = [
        key
        for entry in derived_entries
        for key in entry.optional_keys
        if key not in a_source.info.metadata or key not in b_source.info.metadata
    ]
    for path in a_metadata | b_metadata:
        if is_in_group(path, *optional_keys):
            continue
        if path in added_keys and (path in a_metadata) != (path in b_metadata):
            continue
        if (
            path not in a_metadata
            or path not in b_metadata
            or not typed_json.is_equal(a_metadata[path], b_metadata[path])
        ):
            value_texts = [
                _format_value(metadata[path]) if path in metadata else "none" for metadata in (a_metadata, b_metadata)
            ]
            yield f"metadata {path}: A has {value_texts[0]}, B has {value_texts[1]}"


def _normalize_splits(splits: dict[str, Array]) -> dict[str, Any]:
    """Return the non-empty `splits`, each with sorted int64 indices."""
    return {name: np.sort(indices).astype(np.int64) for name, indices in splits.items() if len(indices)}


def _has_same_dtype_and_shape(a_field: Field | None, b_field: Field | None) -> bool:
    return (
        a_field is not None and b_field is not None and (a_field.dtype, a_field.shape) == (b_field.dtype, b_field.shape)
    )


@dataclass
class _ComparisonResult:
    """The number of compared steps, their differences, and the video frame with the lowest PSNR."""

    step_count: int
    differences: list[str]
    worst_frame: tuple[float, str] | None = None

    def merge_result(self, other_result: "_ComparisonResult") -> None:
        self.step_count += other_result.step_count
        self.differences += other_result.differences
        self.worst_frame = min(filter(None, (self.worst_frame, other_result.worst_frame)), default=None)


def _compare_episodes(
    execution: Execution, min_psnr: float, a_source: Source, b_source: Source
) -> tuple[Source, Source, _ComparisonResult]:
    tasks, comparison = (
        plan_write_tasks(np.arange(min(len(a_source), len(b_source))), a_source.info.episodes.sizes),
        _ComparisonResult(0, []),
    )
    format_label = partial(_format_episode_label, a_source.info.episodes.numbers, b_source.info.episodes.numbers)
    compare_task = partial(_compare_task_episodes, a_source, b_source, format_label, min_psnr)
    with closing(execution.map(compare_task, tasks, a_source.info.episodes.sizes.sum(), "Comparing")) as task_results:
        for task_result in task_results:
            comparison.merge_result(task_result)
            if len(comparison.differences) >= MAX_DIFFERENCES:
                break
    return a_source, b_source, comparison


def _format_episode_label(a_numbers: Array, b_numbers: Array, index: int) -> str:
    """Return a label for the episodes at `index`, with their episode numbers from `a_numbers` and `b_numbers`.

    An episode number differs from `index` after a slice or a shuffle.
    """
    a_number, b_number = a_numbers[index], b_numbers[index]
    return f"episode {a_number}" if a_number == b_number else f"B's episode {b_number} and A's episode {a_number}"


def _find_lossy_cameras(a_source: Source, b_source: Source) -> list[str]:
    """Return the cameras for which `a_source` and `b_source` record a different number of lossy video encodings."""

    def count_encodings(source: Source) -> Counter[str]:
        changes = (
            recorded_change for recorded_change in source.info.provenance.changes if isinstance(recorded_change, dict)
        )
        return Counter(path for recorded_change in changes for path in recorded_change.get(LOSSY_VIDEO_KEY, ()))

    a_counts, b_counts = count_encodings(a_source), count_encodings(b_source)
    differing_paths = (path for path in a_counts | b_counts if a_counts[path] != b_counts[path])
    return [
        path
        for path in differing_paths
        if _has_same_dtype_and_shape(a_source.schema.steps.get(path), b_source.schema.steps.get(path))
    ]


def _compare_task_episodes(
    a_source: Source, b_source: Source, format_label: Callable[[int], str], min_psnr: float, task: WriteTask
) -> _ComparisonResult:
    comparison, lossy_paths = _ComparisonResult(0, []), _find_lossy_cameras(a_source, b_source)
    for indices in split_into_batches(task.indices, a_source.info.episodes.sizes):
        has_large_episode = (
            max(a_source.info.episodes.sizes[indices].max(), b_source.info.episodes.sizes[indices].max())
            > _LARGE_EPISODE_BYTES
        )
        schemas = [
            source.schema.as_lazy() if has_large_episode or lossy_paths else source.schema
            for source in (a_source, b_source)
        ]
        a_batch, b_batch = (
            EpisodeBatch.join(a_source.read(indices, schemas[0])),
            EpisodeBatch.join(b_source.read(indices, schemas[1])),
        )
        comparison.step_count += int(a_batch.lengths.sum())
        exact_schemas = [
            Schema({path: field for path, field in schema.steps.items() if path not in lossy_paths}, schema.episode)
            for schema in schemas
        ]
        first_difference = next(_find_batch_differences(format_label, a_batch, b_batch, *exact_schemas), None)
        for episode_pair in (
            zip(a_batch.split(), b_batch.split(), strict=True) if first_difference or lossy_paths else ()
        ):
            # Compare each episode separately, so that the differences are reported in episode order.
            comparison.differences += (
                _find_batch_differences(format_label, *episode_pair, *exact_schemas) if first_difference else ()
            )
            for path in lossy_paths if episode_pair[0].lengths == episode_pair[1].lengths else ():
                frame_iterators = [
                    images.iter_pixels(batch.steps[path], schema.steps[path])
                    for batch, schema in zip(episode_pair, schemas, strict=True)
                ]
                comparison.merge_result(
                    _compare_video(frame_iterators, min_psnr, format_label(episode_pair[0].indices[0]), path)
                )
            if len(comparison.differences) >= MAX_DIFFERENCES:
                return comparison
    return comparison


def _compare_video(frames: list[Iterator[Array]], min_psnr: float, episode_label: str, path: str) -> _ComparisonResult:
    """Compare the two iterators of `frames`. Report a one-step shift, or a frame with a PSNR below `min_psnr`."""
    psnr_values, shifted_step = video_quality.compare_lossy_frames(*frames)
    worst_frame = float(psnr_values.min()), f"{episode_label}, step {psnr_values.argmin()}, field {path}"
    if shifted_step is not None:
        return _ComparisonResult(
            0, [f"{episode_label}, step {shifted_step}, field {path}: the frames are one step apart"], worst_frame
        )
    low_psnr_message = (
        f"{worst_frame[1]}: a PSNR of {worst_frame[0]:.1f} dB, under the {min_psnr:g} of {format_flag_name('min_psnr')}"
    )
    return _ComparisonResult(0, [low_psnr_message] * (worst_frame[0] < min_psnr), worst_frame)


def _find_batch_differences(
    format_label: Callable[[int], str], a_batch: EpisodeBatch, b_batch: EpisodeBatch, a_schema: Schema, b_schema: Schema
) -> Iterator[str]:
    """Yield the first difference between the batches `a_batch` and `b_batch` in each field."""
    if (mismatch_indices := np.flatnonzero(a_batch.lengths != b_batch.lengths)).size:
        index = mismatch_indices[0]
        last_shared_step = min(a_batch.lengths[index], b_batch.lengths[index]) - 1
        location = f"{format_label(a_batch.indices[index])}, step {last_shared_step}, field is_last"
        yield f"{location}: A has {a_batch.lengths[index]} steps, B has {b_batch.lengths[index]}"
        return
    for path in a_schema.steps | b_schema.steps:
        a_column, b_column = _get_step_column(a_batch, a_schema, path), _get_step_column(b_batch, b_schema, path)
        if a_column and b_column and (difference := _find_first_difference(*a_column, *b_column)):
            episode_index, step = a_batch.locate_row(difference[0])
            yield f"{format_label(a_batch.indices[episode_index])}, step {step}, field {path}{difference[1]}"
    for path, field in a_schema.episode.items():
        if path in b_schema.episode and path not in _IGNORED_FIELDS:
            difference = _find_first_difference(
                a_batch.episode[path], field, b_batch.episode[path], b_schema.episode[path]
            )
            if difference:
                yield f"{format_label(a_batch.indices[difference[0]])}, field {path}{difference[1]}"


def _get_step_column(batch: EpisodeBatch, schema: Schema, path: str) -> tuple[Array, Field] | None:
    """Return the column `path` of `batch` and its field, or None if the batch has no such column."""
    if path in schema.steps:
        return batch.steps[path], schema.steps[path]
    if path != "next_observation" or (field := schema.steps.get("observation")) is None:
        return None
    # A dataset omits `next_observation` if it equals the next step's `observation`.
    next_observations = np.roll(batch.steps["observation"], -1, axis=0)
    next_observations[batch.last_rows] = columns.create_zeros(field, 1)
    return next_observations, field


def _find_first_difference(a_column: Array, a_field: Field, b_column: Array, b_field: Field) -> tuple[int, str] | None:
    """Return the first row in which `a_column` and `b_column` differ, with a description of the difference.

    Return None if the columns are equal, or if `a_field` and `b_field` differ in dtype or shape.
    """
    if not _has_same_dtype_and_shape(a_field, b_field):
        return None
    candidate_rows: Any = (
        columns.find_differing_rows(a_column, b_column)
        if bool(a_field.codec) == bool(b_field.codec)
        else range(len(a_column))
    )
    if LAZY_CODEC in (a_field.codec, b_field.codec) and a_field.codec and b_field.codec:
        pixel_pairs = zip(
            images.iter_pixels(a_column[candidate_rows], a_field),
            images.iter_pixels(b_column[candidate_rows], b_field),
            strict=True,
        )
        value_pairs: Iterator[tuple[Array, Array]] = (
            (columns.to_object_array([a_pixels]), columns.to_object_array([b_pixels]))
            for a_pixels, b_pixels in pixel_pairs
        )
    else:
        value_pairs = (
            (_decode_if_encoded(a_column[row : row + 1], a_field), _decode_if_encoded(b_column[row : row + 1], b_field))
            for row in candidate_rows
        )
    for row, (a_values, b_values) in zip(candidate_rows, value_pairs, strict=True):
        if columns.find_differing_rows(a_values, b_values).size:
            return row, _describe_difference(a_values[0], b_values[0])
    return None


def _decode_if_encoded(column: Array, field: Field) -> Array:
    return images.decode_column(column, field) if field.codec else column


def _describe_difference(a_value: Any, b_value: Any) -> str:
    index_text = ""
    if isinstance(a_value, np.ndarray) and a_value.shape == b_value.shape:
        index = np.unravel_index(columns.find_differing_rows(a_value.ravel(), b_value.ravel())[0], a_value.shape)
        index_text, a_value, b_value = str([int(axis_index) for axis_index in index]), a_value[index], b_value[index]
    value_texts = [_format_value(a_value), _format_value(b_value)]
    # Two NaNs with different bit patterns have the same text.
    if value_texts[0] == value_texts[1] and isinstance(a_value, np.floating):
        value_texts = [
            f"{text} (0x{value.tobytes()[::-1].hex()})"
            for text, value in zip(value_texts, (a_value, b_value), strict=True)
        ]
    return f"{index_text}: A has {value_texts[0]}, B has {value_texts[1]}"


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"{value.dtype} {value.shape} starting {value.ravel()[:3]}"
    text = str(value) if isinstance(value, np.number | np.bool_) else repr(value)
    return truncate_text(text)
