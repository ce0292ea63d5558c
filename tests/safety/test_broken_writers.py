"""A writer that stores wrong values is detected, although the export manifest could restore the correct ones."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.converters.arrays import hdf5_serialization as demos
from rlds_builders.converters.d3rlpy import sink as d3rlpy
from rlds_builders.converters.d4rl import layout as d4rl
from rlds_builders.converters.envlogger import encoder as envlogger
from rlds_builders.converters.lerobot import arrow_columns as lerobot
from rlds_builders.converters.minari import batch_encoder as minari
from rlds_builders.converters.rlds_hdf5 import array_encoding as rlds_hdf5
from rlds_builders.converters.robomimic.sink import RobomimicSink
from rlds_builders.converters.table import arrow_columns as table
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.formats.patch import NativeFields, WriteMismatchError
from rlds_builders.rlds import encoder as rlds
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.formats import WRITABLE_FORMATS, write_dataset

# Each field has a distinct `dtype`, by which `inject_writer_fault` selects the field.
FIELDS = {
    "observation": Field("float32", (3,)),
    "action": Field("int32", (2,)),
    "reward": Field("float64"),
    "infos/count": Field("int16"),
}
# For each format: a function in the write path, and the index of its argument that has the values.
WRITERS = {
    "rlds": (rlds, "_encode_values", 1),
    "d3rlpy": (d3rlpy, "to_d3rlpy_array", 0),
    "d4rl": (d4rl.D4rlArraySpec, "encode_column", 1),
    "envlogger": (envlogger.EnvloggerEncoder, "_encode_column", 2),
    "hdf5": (demos, "_to_hdf5_array", 0),
    "lerobot": (lerobot, "to_tensor_cells", 0),
    "minari": (minari.MinariBatchEncoder, "_extract_rows", None),
    "minari-arrow": (minari.MinariBatchEncoder, "_extract_rows", None),
    "minari-parquet": (minari.MinariBatchEncoder, "_extract_rows", None),
    "rlds-hdf5": (rlds_hdf5, "write_column", 4),
    "robomimic": (demos, "_to_hdf5_array", 0),
    "table": (table, "to_cells", 1),
}


def inject_writer_fault(patch, format, dtype):
    owner, name, argument_index = WRITERS[format]
    original_function = getattr(owner, name)

    def clear_matching_values(values):
        return np.zeros_like(values) if values.dtype == dtype else values

    def write_zeros(*arguments):
        if argument_index is None:
            rows, row_counts = original_function(*arguments)
            return clear_matching_values(rows), row_counts
        return original_function(
            *arguments[:argument_index],
            clear_matching_values(arguments[argument_index]),
            *arguments[argument_index + 1 :],
        )

    patch.setattr(owner, name, write_zeros)


def is_fault_detected(source, directory, format):
    try:
        return not rb.verify(source, write_dataset(source, directory, format))
    except rb.Error as error:
        assert isinstance(error, WriteMismatchError) and "This is a bug in rlds-builders" in str(error)
        assert not list(directory.iterdir())
        return True


@pytest.mark.slow
@pytest.mark.parametrize("path", FIELDS)
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_convert_or_verify_detects_zeroed_field(tmp_path, monkeypatch, format, path):
    assert not is_fault_detected(make_random_source(FIELDS), tmp_path / "sound", format)
    inject_writer_fault(monkeypatch, format, FIELDS[path].dtype)
    (tmp_path / "broken").mkdir()
    assert is_fault_detected(make_random_source(FIELDS), tmp_path / "broken", format)


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_verify_ignores_export_manifest_patches(tmp_path, monkeypatch, format):
    with monkeypatch.context() as patch:
        inject_writer_fault(patch, format, "int32")
        patch.setattr(NativeFields, "validate_patch", lambda self, batch, patch: patch)
        path = write_dataset(make_random_source(FIELDS), tmp_path, format)
    assert "field action" in rb.verify(make_random_source(FIELDS), path).differences[0]


def make_source_with_endings():
    return make_random_source(FLAT_FIELDS, [(RECORDED, True, False), (RECORDED, False, True)] * 2)


def test_convert_or_verify_detects_zeroed_d4rl_flags(tmp_path, monkeypatch):
    inject_writer_fault(monkeypatch, "d4rl", "bool")
    assert is_fault_detected(make_source_with_endings(), tmp_path, "d4rl")


@pytest.mark.parametrize("value", [False, True])
def test_verify_detects_wrong_minari_flags(tmp_path, monkeypatch, value):
    original_build_flags = minari.MinariBatchEncoder._build_flags
    monkeypatch.setattr(
        minari.MinariBatchEncoder,
        "_build_flags",
        lambda *arguments: (
            np.full_like(original_build_flags(*arguments)[0], value),
            original_build_flags(*arguments)[1],
        ),
    )
    assert not rb.verify(make_source_with_endings(), write_dataset(make_source_with_endings(), tmp_path, "minari"))


def test_convert_or_verify_detects_missing_envlogger_last_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(envlogger, "LAST", envlogger.MID)
    assert is_fault_detected(make_source_with_endings(), tmp_path, "envlogger")


def test_convert_or_verify_detects_wrong_robomimic_dones(tmp_path, monkeypatch):
    original_function = RobomimicSink._build_contents

    def clear_dones(*arguments):
        demo_contents = original_function(*arguments)
        demo_contents.arrays["dones"][:] = 0
        return demo_contents

    monkeypatch.setattr(RobomimicSink, "_build_contents", clear_dones)
    assert is_fault_detected(make_source_with_endings(), tmp_path, "robomimic")
