"""Every line that a summary prints under "Open it with" runs as printed."""

import pytest

import rlds_builders as rb
from tests.support.cli_runner import evaluate_printed_line
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.formats import WRITABLE_FORMATS, get_dataset_name

CLIENT_MODULES = {"d3rlpy": "d3rlpy", "envlogger": "envlogger", "table": "pandas"}
# The usage lines of `rlds` and `lerobot` have their own tests.
FORMATS = [format for format in WRITABLE_FORMATS if format not in ("rlds", "lerobot")]


@pytest.mark.parametrize(("format", "suffix"), [*((format, "") for format in FORMATS), ("d4rl", ".npz")])
def test_usage_lines_run_in_an_empty_namespace(format, suffix, tmp_path, monkeypatch):
    pytest.importorskip("minari" if format.startswith("minari") else CLIENT_MODULES.get(format, "h5py"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", "")  # Restored afterwards, because Minari's line sets it.
    (line,) = rb.convert(
        make_random_source(FLAT_FIELDS), tmp_path / (get_dataset_name(format) + suffix), format, workers=1
    ).usage
    assert evaluate_printed_line(line) is not None
