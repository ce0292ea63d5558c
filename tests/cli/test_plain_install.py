"""Conversion works without extras, and a feature that needs an extra names it in its error."""

import pytest

from tests.support.cli_runner import run_python
from tests.support.optional_dependencies import WITHOUT_EXTRAS

ROUND_TRIP_SCRIPT = """
from pathlib import Path
import numpy as np
import pytest
import rlds_builders as rb
from rlds_builders.formats import registry

observation = {"state": np.ones((4, 3)), "top": np.zeros((4, 32, 32, 3), np.uint8)}
original = rb.convert(rb.from_episodes([{"observation": observation, "action": np.ones((3, 2))}]), "original", fps=10)
for index, format in enumerate(format for format in registry.iter_formats() if format.sink):
    export = rb.convert(original, f"export_{index}" + "-v0" * format.name.startswith("minari"), format.name)
    assert rb.verify(original, rb.convert(export, f"back_{index}")), format.name
for format in registry.iter_formats():
    format.load_source_class()

Path("store.zarr").mkdir()
Path("store.zarr/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
loader = rb.open(original).steps()
for feature in (lambda: rb.open("store.zarr"), loader.to_tf, loader.to_torch):
    try:
        feature()
    except rb.UsageError as error:
        print(error)
"""


@pytest.mark.slow
def test_plain_install_converts_all_formats_and_names_missing_extras(tmp_path):
    error_messages = run_python(WITHOUT_EXTRAS + ROUND_TRIP_SCRIPT, cwd=tmp_path).splitlines()
    for extra_name, error_message in zip(["zarr", "tf", "torch"], error_messages, strict=True):
        assert f"`{extra_name}` extra" in error_message
