"""Access to the scanned source of a dataset."""

import rlds_builders as rb
from rlds_builders.building.execution import DEFAULT_EXECUTION
from rlds_builders.building.source_scan import scan_source


def scan_dataset(dataset):
    """Return the dataset or source `dataset` as a scanned source, with headers and a final schema."""
    return scan_source(dataset.source if isinstance(dataset, rb.Dataset) else dataset, DEFAULT_EXECUTION)
