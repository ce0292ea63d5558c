"""`rb.merge`: concatenating datasets."""

from collections.abc import Iterable, Iterator
from typing import Any

from rlds_builders.api.dataset import Dataset, open
from rlds_builders.building.execution import Execution
from rlds_builders.building.source_factory import DatasetLike
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import Source
from rlds_builders.loading.training_set import merge_training_sets
from rlds_builders.transforms.common_options import as_source
from rlds_builders.transforms.merge_checks import merge_sources


def merge(
    *datasets: DatasetLike | Iterable[DatasetLike], force: bool = False, workers: int | None = None, **options: Any
) -> Dataset:
    """Return a view that concatenates `datasets`, or a list of datasets, and renumbers their episodes.

    The datasets must have the same fields and, unless `force` is set, the same stored environment. Metadata that all of
    them share is kept; the other entries move to the list `merged`. `options` are keywords of `open`, for the datasets
    that are passed as paths.
    """
    execution = Execution(workers)
    opened_datasets = [
        dataset_input if isinstance(dataset_input, Dataset) else open(dataset_input, workers=workers, **options)
        for dataset_input in _flatten_datasets(datasets)
    ]
    if not opened_datasets:
        raise UsageError("There is nothing to merge: datasets is empty. Pass at least one dataset.")
    merged_dataset = Dataset(
        merge_sources([dataset.source for dataset in opened_datasets], force, execution), execution
    )
    merged_dataset._training_set = merge_training_sets(
        lambda *sources: merge_sources(list(sources), force, execution),
        [dataset._training_set for dataset in opened_datasets],
    )
    return merged_dataset


def open_sources(datasets: Iterable[Any], execution: Execution, options: dict[str, Any]) -> list[Source]:
    return [
        dataset_input.source if isinstance(dataset_input, Dataset) else as_source(dataset_input, execution, **options)
        for dataset_input in _flatten_datasets(datasets)
    ]


def _flatten_datasets(datasets: Iterable[Any]) -> Iterator[Any]:
    for dataset_input in datasets:
        if isinstance(dataset_input, Iterable) and not isinstance(dataset_input, str | bytes | Dataset):
            yield from _flatten_datasets(dataset_input)
        else:
            yield dataset_input
