"""`rb.inspect`: computes a dataset's summary, and optionally writes its HTML report."""

from contextlib import suppress
from typing import Any

import numpy as np

from rlds_builders.building import source_scan
from rlds_builders.building.dataset_files import DatasetFiles
from rlds_builders.building.execution import Execution
from rlds_builders.building.source_factory import DatasetLike
from rlds_builders.building.source_scan import scan_readable_source
from rlds_builders.errors import DataError
from rlds_builders.formats import registry
from rlds_builders.formats.source import Source
from rlds_builders.inspection.summary import Summary
from rlds_builders.storage.paths import PathLike
from rlds_builders.transforms.common_options import as_source
from rlds_builders.transforms.derived_metadata import regenerate_metadata


def inspect(data: DatasetLike, *, html: PathLike | None = None, workers: int | None = None, **options: Any) -> Summary:
    """Return a summary of the schema, counts, endings, returns and size of `data`.

    Args:
        html: the path of an HTML report to write, with histograms and an episode player.
        workers: the maximum number of worker processes.
        options: keywords of `rb.open`.
    """
    execution = Execution(workers)
    source = scan_readable_source(regenerate_metadata(as_source(data, execution, **options), execution), execution)
    summary = Summary(
        source.path,
        options.get("format") or _detect_format_name(source),
        _compute_file_bytes(source),
        {name: len(indices) for name, indices in source.info.splits.items()},
        source.schema,
        source.info.metadata,
        source.info.diagnostics.notes,
        source.index.headers,
        source_scan.compute_returns(source, np.arange(len(source)), execution),
    )
    if html is not None:
        from rlds_builders.inspection.report.page import write_report

        write_report(source, summary, html, execution)
    return summary


def _detect_format_name(source: Source) -> str | None:
    with suppress(DataError):
        return registry.detect_format(source.path).name if source.info.files else None
    return None


def _compute_file_bytes(source: Source) -> int:
    """Return the total size of the file or directory of `source`, and of any datasets that it was merged with."""
    root_paths = {source.path if file.is_relative_to(source.path) else file for file in source.info.files}
    return sum(sum(DatasetFiles(root_path, root_path.is_file()).list_data_sizes().values()) for root_path in root_paths)
