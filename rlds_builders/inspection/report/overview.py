"""The data that overview.js renders, in the report and in `view`."""

from typing import Any

import numpy as np
from rich.filesize import decimal

from rlds_builders.building.execution import Execution
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.formats.source import ScannedSource
from rlds_builders.inspection.report.histograms import compute_field_distributions, compute_histogram
from rlds_builders.inspection.summary import Summary, summarize_values
from rlds_builders.inspection.value_formatting import format_short_value, to_json_value
from rlds_builders.loading.statistics.parallel_statistics import compute_stats

_MAX_METADATA_CHARACTERS = 2000


def describe_schema(source: ScannedSource) -> dict[str, Any]:
    """Return the rows of the schema and metadata tables of `source`, without reading any episode."""
    metadata = flatten_tree(source.info.metadata)
    return {
        "fields": [[path, str(field)] for path, field in source.schema.get_fields_by_key().items()],
        "metadata": [[path, format_short_value(value, _MAX_METADATA_CHARACTERS)] for path, value in metadata.items()],
    }


def describe_statistics(source: ScannedSource, summary: Summary, execution: Execution) -> dict[str, Any]:
    """Return the counts of `summary`, and histograms of its lengths, its returns and the fields of `source`.

    This reads every numeric field of `source`, unless the field statistics are cached.
    """
    finite_returns = None if summary.returns is None else summary.returns[np.isfinite(summary.returns)]
    summary_json = {key: value for key, value in summary.to_json().items() if key not in ("path", "metadata", "notes")}
    return summary_json | {
        "size": decimal(summary.size),
        "lengthHistogram": compute_histogram(summary.lengths),
        "returns": to_json_value(summarize_values(finite_returns)),
        "returnHistogram": None if finite_returns is None else compute_histogram(finite_returns),
        "distributions": to_json_value(compute_field_distributions(source, compute_stats(source, execution=execution))),
    }
