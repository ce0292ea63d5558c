"""`Dataset`, the public interface to a dataset in any format, and the functions that open one."""

import operator
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, overload

import numpy as np

from rlds_builders.api.dataset_loaders import LoaderFactory
from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.building.source_factory import DatasetLike, OpenedDataset
from rlds_builders.building.source_scan import run_with_schema_retry, scan_readable_source, scan_source
from rlds_builders.configuration import ConfigLike
from rlds_builders.episodes.episode import Episode
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import UsageError, format_count, truncate_text
from rlds_builders.formats.metadata_merge import REFERENCE_SCORE_KEYS
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.loading.data_selection import has_only_full_splits
from rlds_builders.loading.options import parse_byte_size
from rlds_builders.loading.training_set import (
    TrainingSet,
    find_partition_training_sets,
    find_split_training_set,
    find_subset_training_set,
)
from rlds_builders.operations.options import Combine, Dimensions, Numbers
from rlds_builders.storage.disk_cache import with_disk_cache
from rlds_builders.storage.paths import PathLike, as_path
from rlds_builders.transforms import episode_filters
from rlds_builders.transforms.common_options import as_source
from rlds_builders.transforms.derived_metadata import regenerate_metadata
from rlds_builders.transforms.parent_episodes import ParentEpisodes
from rlds_builders.transforms.split_expressions import apply_split_expression
from rlds_builders.transforms.subset import select_episodes, with_splits

if TYPE_CHECKING:
    from rlds_builders.inspection.findings import Check
    from rlds_builders.inspection.summary import Summary


P = ParamSpec("P")


def _propagate_to_training_set(
    method: Callable[Concatenate["Dataset", P], "Dataset"],
) -> Callable[Concatenate["Dataset", P], "Dataset"]:
    """Decorate the transform `method`, so that calling it on a held-out dataset also transforms that dataset's
    `_training_set`, from which `normalize` computes statistics.
    """

    @wraps(method)
    def apply_method(dataset: "Dataset", /, *args: P.args, **kwargs: P.kwargs) -> "Dataset":
        transformed_dataset = method(dataset, *args, **kwargs)
        if dataset._training_set:
            transform = partial(_call_method, method.__name__, args, kwargs, dataset._execution)
            transformed_dataset._training_set = TrainingSet(transform, dataset._training_set)
        return transformed_dataset

    return apply_method


def _call_method(name: str, args: Any, kwargs: Any, execution: Execution, source: Source) -> Source:
    return getattr(Dataset(source, execution), name)(*args, **kwargs).source


class Dataset(LoaderFactory):
    """A sequence of episodes that are read on demand. Slices and transforms return views, which copy no data.

    If a dataset has several splits, the loaders and `stats` read only `train`, unless it was opened with `split=`.
    """

    def _scan_source(self) -> ScannedSource:
        self.source = source = scan_source(self.source, self._execution)
        return source

    def _create_view(self, source: Source, training_set: TrainingSet | None = None) -> "Dataset":
        """Return a `Dataset` for `source`, which is derived from this dataset's source."""
        dataset = Dataset(source, self._execution)
        dataset._training_set = self._training_set or training_set or find_subset_training_set(self.source, source)
        return dataset

    @property
    def schema(self) -> Schema:
        """The step and episode fields. If the files declare no schema, the first access scans them."""
        return self._scan_source().schema if self.source.info.is_schema_guessed else self.source.schema

    @property
    def notes(self) -> list[str]:
        """What was inferred while reading, such as episode boundaries. The first access may scan the dataset."""
        return self._scan_source().info.diagnostics.notes

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The dataset-level metadata. After a transform, the first access may read the data to update statistics."""
        return regenerate_metadata(self.source, self._execution).info.metadata

    @property
    def splits(self) -> dict[str, int]:
        """The number of episodes in each split."""
        return {name: len(indices) for name, indices in self.source.info.splits.items()}

    def __len__(self) -> int:
        return len(self.source)

    @overload
    def __getitem__(self, index: int) -> Episode: ...

    @overload
    def __getitem__(self, index: slice | str | Sequence[int] | Array) -> "Dataset": ...

    def __getitem__(self, index: Any) -> "Episode | Dataset":
        """Return the episode at an integer `index`, or a view for a slice, index list, mask or split name."""
        if isinstance(index, str):
            return self._create_view(
                apply_split_expression(self.source, index), find_split_training_set(self.source, index)
            )
        if isinstance(index, slice) or np.ndim(index):
            has_explicit_order = (index.step or 1) < 0 if isinstance(index, slice) else np.asarray(index).dtype != bool
            return self._create_view(
                select_episodes(self.source, episode_filters.resolve_indices(len(self), index), has_explicit_order)
            )
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(
                f"Episode index {index} is out of range: the dataset has {format_count(len(self), 'episode')}."
            )
        source = (
            self._scan_source()
            if self.source.info.is_schema_guessed and not self.source.info.capabilities.is_slow_to_scan
            else self.source
        )
        return run_with_schema_retry(
            lambda current_source: next(_iter_episodes(current_source, [index % len(self)])),
            source,
            execution=self._execution,
        )

    def __iter__(self) -> Iterator[Episode]:
        return _iter_episodes(self._scan_source() if self.source.info.is_schema_guessed else self.source)

    def __repr__(self) -> str:
        splits_text = ", ".join(f"{name} {episode_count:,}" for name, episode_count in self.splits.items())
        splits_suffix = f": {truncate_text(splits_text)}" if list(self.splits) not in ([], ["train"]) else ""
        return f"Dataset({str(self.source.path)!r}, {format_count(len(self), 'episode')}{splits_suffix})"

    def table(self) -> Any:
        """Return a `pyarrow.Table` of each episode's number, split, length, return, ending, instruction and fields."""
        from rlds_builders.inspection.episode_table import build_episode_table

        return build_episode_table(self.source, self._execution)

    def normalized_score(self, returns: Any = None) -> Any:
        """Return normalized scores, on the scale where the dataset's reference scores are 0 and 100.

        Args:
            returns: one or more returns to normalize, such as your policy's. By default, the returns of the dataset's
                episodes, with chunks joined.
        """
        min_score, max_score = (self.source.info.metadata.get(key) for key in REFERENCE_SCORE_KEYS)
        if min_score is None or max_score is None or min_score == max_score:
            raise UsageError(
                f"{self.source.path}: expected two different scores in the metadata keys "
                f"{' and '.join(REFERENCE_SCORE_KEYS)}, found {min_score} and {max_score}. "
                "The catalog's D4RL datasets have them."
            )
        if returns is None:
            source = ParentEpisodes(scan_readable_source(self.source, self._execution), "normalized_score").joined
            returns = episode_filters.require_returns(source, np.arange(len(source)), self._execution)
        return 100 * (np.asarray(returns, np.float64) - min_score) / (max_score - min_score)

    @_propagate_to_training_set
    def filter(
        self,
        function: Callable[[Episode], Any] | None = None,
        *,
        min_return: float | None = None,
        max_return: float | None = None,
        min_length: int | None = None,
        max_length: int | None = None,
        ending: str | Sequence[str] | None = None,
    ) -> "Dataset":
        """Return a view of the episodes that meet every condition.

        `min_return`, `max_return`, `min_length` and `max_length` are inclusive, and lengths count actions. For episode
        chunks, these limits and `ending` apply to the parent episode.

        Args:
            function: a predicate that is called with each `Episode`.
            ending: one or more of "terminated", "truncated", "neither", "invalid" and "valid".
        """
        source, indices = scan_readable_source(self.source, self._execution), np.arange(len(self))
        if any(limit is not None for limit in (min_return, max_return, min_length, max_length, ending)):
            parent_episodes = ParentEpisodes(source, "filter")
            limits = (min_return, max_return), (min_length, max_length), ending
            indices = indices[
                np.isin(
                    parent_episodes.parent_indices,
                    episode_filters.find_matches(parent_episodes.joined, *limits, self._execution),
                )
            ]
        if function is not None:
            episodes = _iter_episodes(source, indices)
            predicate_results = (episode_filters.to_predicate_result(function(episode)) for episode in episodes)
            indices = indices[np.fromiter(predicate_results, bool)]
        return self._create_view(select_episodes(source, indices))

    def sample(self, size: float, seed: int | None = None) -> "Dataset":
        """Return a view of random episodes, without replacement and in stored order.

        `size` is an episode count or a fraction of the episodes. `seed` is random by default.
        """
        return self.split([size], secrets.randbits(64) if seed is None else seed)[0]

    @overload
    def split(self, sizes: Mapping[str, float], seed: int | None = None) -> dict[str, "Dataset"]: ...

    @overload
    def split(self, sizes: Sequence[float], seed: int | None = None) -> list["Dataset"]: ...

    def split(self, sizes: Mapping[str, float] | Sequence[float], seed: int | None = None) -> Any:
        """Return disjoint views whose episode counts or fractions are `sizes`.

        Episodes are assigned in order, or at random if `seed` is set. A dict of sizes returns a dict of views.
        """
        if isinstance(sizes, float | int | str):
            raise UsageError(f"split takes a size for each part, such as [0.9, 0.1], not {sizes!r}.")
        sizes_by_name: dict[Any, float] = dict(sizes.items() if isinstance(sizes, Mapping) else enumerate(sizes))
        index_groups = episode_filters.partition_episodes(self.source, list(sizes_by_name.values()), seed)
        views = {
            name: self._create_view(select_episodes(self.source, indices))
            for name, indices in zip(sizes_by_name, index_groups, strict=True)
        }
        sources = {name: view.source for name, view in views.items()}
        for view, training_set in zip(
            views.values(), find_partition_training_sets(sources, self._training_set), strict=True
        ):
            view._training_set = training_set
        return views if isinstance(sizes, Mapping) else list(views.values())

    def with_splits(self, sizes: Mapping[str, float], seed: int | None = None) -> "Dataset":
        """Return one dataset with the splits that `split` creates for `sizes`, such as `{"train": 0.9, "val": 0.1}`."""
        indices_by_split = dict(
            zip(sizes, episode_filters.partition_episodes(self.source, list(sizes.values()), seed), strict=True)
        )
        if empty_splits := [name for name, indices in indices_by_split.items() if not len(indices)]:
            raise UsageError(
                f"The split {empty_splits[0]} would get 0 of the {len(self):,} episodes. Increase its size from "
                f"{sizes[empty_splits[0]]}."
            )
        source = with_splits(self.source, indices_by_split)
        return Dataset(source, self._execution) if "train" in indices_by_split else self._create_view(source)

    @_propagate_to_training_set
    def map(self, function: Callable[[Episode], Any], *, metadata: Mapping[str, Any] | None = None) -> "Dataset":
        """Return a view that applies `function` to an episode each time it is read.

        Args:
            function: takes an `Episode`, and returns the modified `Episode` or a dict of new step fields. A dict with
                the key `steps` also sets episode fields.
            metadata: replaces the dataset's metadata.
        """
        from rlds_builders.transforms.mapped_source import MappedSource

        return self._create_view(MappedSource(self._scan_source(), function, metadata))

    def exclude(self, numbers: Numbers) -> "Dataset":
        """Return a view without the episodes whose `numbers` in `table()` are listed, as `[3, 7]` or `"3,7-9"`."""
        return self._apply_config(exclude=numbers)

    def top_return(self, share: float) -> "Dataset":
        """Return a view of the fraction `share` of episodes with the highest returns, rounded up, in stored order."""
        return self._apply_operations(top_return=share)

    def with_instructions(self, instructions: PathLike | Mapping[int, str]) -> "Dataset":
        """Return a view with new `instructions`.

        Args:
            instructions: a dict by episode number, or a CSV file with the columns `episode` and `instruction`.
        """
        return self._apply_config(instructions=instructions)

    def invert_gripper(self, dims: Dimensions = -1) -> "Dataset":
        """Return a view with open and closed swapped in the action dimensions `dims`."""
        return self._apply_operations(invert_gripper=dims)

    def binarize_gripper(self, dims: Dimensions = -1) -> "Dataset":
        """Return a view with the action dimensions `dims` rounded to fully open or fully closed."""
        return self._apply_operations(binarize_gripper=dims)

    def scale_rewards(self, scale: float = 1, shift: float = 0) -> "Dataset":
        """Return a view with each reward replaced by `reward * scale + shift`.

        The equivalent options of `convert` are `reward_scale` and `reward_shift`.
        """
        return self._apply_operations(reward_scale=scale, reward_shift=shift)

    def trim_idle(self, *, delta_dims: Dimensions | None = None) -> "Dataset":
        """Return a view without the idle steps at the start and end of each episode. Their rewards are preserved.

        Args:
            delta_dims: the action dimensions that are deltas, or "none". By default they are inferred from the data.
        """
        return self._apply_operations(trim_idle=True, delta_dims=delta_dims)

    def drop_noops(self, *, combine: Combine | None = None, delta_dims: Dimensions | None = None) -> "Dataset":
        """Return a view without the steps whose action commands no motion.

        `combine` and `delta_dims` have the same meaning as in `every`.
        """
        return self._apply_operations(drop_noops=True, combine=combine, delta_dims=delta_dims)

    def every(self, n: int, *, combine: Combine | None = None, delta_dims: Dimensions | None = None) -> "Dataset":
        """Return a view with every `n`th step, the rewards of all steps, and `fps` divided by `n`.

        Args:
            combine: for delta actions, "sum" to add the actions of the dropped steps, or "keep" to discard them.
            delta_dims: as for `trim_idle`.
        """
        return self._apply_operations(every=n, combine=combine, delta_dims=delta_dims)

    def to_deltas(self, dims: Dimensions, *, relative_to: str | None = None) -> "Dataset":
        """Return a view with the action dimensions `dims` converted to deltas.

        The previous action is subtracted, or the step field `relative_to` if it is set.
        """
        return self._apply_operations(to_deltas=dims, relative_to=relative_to)

    @_propagate_to_training_set
    def _apply_operations(self, /, **config_keys: Any) -> "Dataset":
        return self._apply_config(**config_keys)

    def _apply_config(self, **config_keys: Any) -> "Dataset":
        """Return a view with `config_keys` applied, and leave `_training_set` unchanged.

        `exclude` and `with_instructions` call this directly, because their episode numbers are not in the training set.
        """
        from rlds_builders.configuration.loaded_config import LoadedConfig

        return self._create_view(LoadedConfig.load(**config_keys).apply(self.source, self._execution))

    def inspect(self, *, html: PathLike | None = None) -> "Summary":
        """Return a summary of the schema, counts, endings, returns and size. Write a report to `html` if it is set."""
        from rlds_builders.inspection.dataset_inspection import inspect

        return inspect(self.source, html=html, workers=self._execution.workers)

    def check(self, *, workers: int | None = None) -> "Check":
        """Check for corrupt files, RLDS rule violations, NaN and infinity, suspect boundaries and bad demos."""
        from rlds_builders.inspection.dataset_check import check

        return check(self.source, workers=self._execution.workers if workers is None else workers)

    def recover_environment(self, *, eval_env: bool = False, **make_options: Any) -> Any:
        """Create the Gymnasium environment from the stored spec. This imports the module that the spec names.

        Args:
            eval_env: use the evaluation environment's spec if the dataset has one.
            make_options: keywords of `gymnasium.make`.
        """
        from rlds_builders.recording.environment_recovery import recover_environment

        return recover_environment(self.metadata, eval_env=eval_env, **make_options)


def _iter_episodes(source: Source, indices: Array | list[int] | None = None) -> Iterator[Episode]:
    schema = source.info.episode_schema
    return (Episode(episode_batch, schema) for batch in source.read(indices, schema) for episode_batch in batch.split())


def open(
    path: PathLike,
    *,
    split: str | None = None,
    format: str | None = None,
    skip_bad: bool = False,
    split_episodes: int | None = None,
    fps: float | None = None,
    correct_fps: bool = False,
    workers: int | None = None,
    cache: float | str | None = None,
    **format_options: Any,
) -> Dataset:
    """Open the dataset at `path`, a local path or a URL, in any format.

    Args:
        split: the split or slice to read, such as `train[:90%]`. By default, all splits.
        format: the name of the format. By default it is detected.
        skip_bad: skip files that cannot be read.
        split_episodes: split longer episodes into chunks of this many actions.
        fps: the number of steps per second, for a source that does not declare it.
        correct_fps: replace the source's incorrect declared rate by `fps`. The steps are not changed.
        workers: the maximum number of worker processes for any pass over the data.
        cache: for a URL, the size of the local disk cache, in bytes or as a string such as "20GB".
        format_options: options of the format, such as `horizon` for D4RL.
    """
    options: dict[str, Any] = {"format": format, "skip_bad": skip_bad, "fps": fps} | format_options
    options |= {"split": split, "split_episodes": split_episodes, "correct_fps": correct_fps or None}
    execution = Execution(workers)
    if isinstance(path, OpenedDataset | Source):
        dataset = Dataset(as_source(path, execution, **options), execution)
        dataset._training_set = path._training_set if isinstance(path, Dataset) else None
        return dataset
    if cache is not None:
        path = with_disk_cache(as_path(path), parse_byte_size("cache", cache))
    dataset = Dataset(as_source(path, execution, **options | {"split": None}), execution)
    dataset = dataset if split is None else dataset[str(split)]
    if has_only_full_splits(split):
        dataset._reopen = partial(as_source, as_path(path).absolute(), execution, **options)
    return dataset


def configured(data: DatasetLike, config: ConfigLike | None = None, **keys: Any) -> Dataset:
    """Return a view of `data` as `convert` would write it with `config`. `keys` override the config's keys."""
    from rlds_builders.configuration.loaded_config import LoadedConfig

    loaded_config = LoadedConfig.load(config, **keys)
    dataset = Dataset(loaded_config.apply(loaded_config.open_source(data, DEFAULT_EXECUTION), DEFAULT_EXECUTION))
    if isinstance(data, Dataset) and data._training_set and not loaded_config.model.splits:
        dataset._training_set = TrainingSet(
            partial(loaded_config.apply, execution=DEFAULT_EXECUTION), data._training_set
        )
    return dataset
