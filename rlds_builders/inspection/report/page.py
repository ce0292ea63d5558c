"""Assembles the report's template, styles, scripts and data into one HTML file."""

import base64
import hashlib
import json
import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from rlds_builders.building import source_scan
from rlds_builders.building.execution import Execution
from rlds_builders.errors import UsageError
from rlds_builders.formats.dataset_names import is_version
from rlds_builders.formats.source import ScannedSource
from rlds_builders.inspection.episode_table import STANDARD_COLUMNS, build_episode_table
from rlds_builders.inspection.report.episode_subsampling import subsample_episodes
from rlds_builders.inspection.report.list_columns import to_list_columns
from rlds_builders.inspection.report.overview import describe_schema, describe_statistics
from rlds_builders.inspection.summary import Summary
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.storage.paths import PathLike, as_path
from rlds_builders.transforms.chunked_source import join_chunks

_SCRIPT_MODULES = ("elements", "histograms", "curves", "cameras", "player", "list", "explorer", "overview", "page")
_IMPORTS_AND_EXPORTS = re.compile(r"^import .*\n|^export ", re.MULTILINE)


def write_report(source: ScannedSource, summary: Summary, target: PathLike, execution: Execution) -> None:
    """Write the report to `target`. Raise `UsageError` if that would replace anything but an earlier report."""
    path = as_path(target)
    if path.is_dir() or (path.exists() and path.stat().st_size and not _is_report(path)):
        raise UsageError(
            f"{path} exists, and is not a report that `inspect` wrote. Pass another path to {format_flag_name('html')}."
        )
    # The modules are concatenated into one inline script, so their top-level names must be unique.
    script = _IMPORTS_AND_EXPORTS.sub("", "\n".join(_read_asset(f"{name}.js") for name in _SCRIPT_MODULES))
    report_data = _build_report_data(source, summary, execution)
    page_html = Template(_read_asset("page.html")).substitute(
        style=_read_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With "<" escaped, the data cannot close its script element.
        data=json.dumps(report_data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page_html.encode())


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        leading_bytes = file.read(1024)
    return all(marker in leading_bytes for marker in (b"<title>Dataset report</title>", b"script-src 'sha256-"))


def _build_report_data(source: ScannedSource, summary: Summary, execution: Execution) -> dict[str, Any]:
    """Return the JSON data of the report on `source`. It omits the dataset's path, because reports are shared."""
    # The page identifies episodes by episode number, which is equal for the chunks of one episode.
    joined_source = join_chunks(source)
    returns = (
        summary.returns
        if joined_source is source
        else source_scan.compute_returns(joined_source, np.arange(len(joined_source)), execution)
    )
    return {
        **describe_schema(source),
        **describe_statistics(source, summary, execution),
        "name": get_dataset_name(summary.path),
        "notes": [note.replace(str(summary.path), get_dataset_name(summary.path)) for note in summary.notes],
        "isPart": len(joined_source) < joined_source.index.number_count - len(joined_source.index.skipped_numbers),
        "columns": to_list_columns(build_episode_table(joined_source, execution).select(STANDARD_COLUMNS)),
        "shown": subsample_episodes(joined_source, returns),
    }


def get_dataset_name(path: Path) -> str:
    path, dataset_path = path.absolute(), strip_version_directory(path)
    return path.name if dataset_path == path else f"{dataset_path.name} {path.name}"


def strip_version_directory(path: Path) -> Path:
    """Return `path` as an absolute path, or its parent if it is a version directory."""
    path = path.absolute()
    return path.parent if is_version(path.name) else path


def _read_asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")
