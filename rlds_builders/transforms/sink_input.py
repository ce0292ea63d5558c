"""Preparing a source as the input of a sink."""

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import can_skip_scan, scan_source
from rlds_builders.formats.sink import Sink
from rlds_builders.formats.source import Source
from rlds_builders.transforms.concatenated_source import apply_explicit_order


def prepare_for_sink(sink_class: type[Sink[Source]], source: Source, execution: Execution) -> Source:
    """Renumber `source` if it is reordered, and scan it unless `sink_class` can write it with a guessed schema."""
    source = apply_explicit_order(source)
    return source if sink_class.takes_guess and can_skip_scan(source) else scan_source(source, execution)
