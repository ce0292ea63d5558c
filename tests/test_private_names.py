"""The private interfaces of other libraries that this package uses. A failure means that an upgrade changed one."""

import inspect

import numpy as np
import tensorflow_datasets as tfds

import rlds_builders as rb
from rlds_builders.storage import jit
from tests.support.datasets import make_random_source


def test_tfds_has_private_members_that_builder_uses(tmp_path):
    builder = rb.RldsBuilder.from_source(make_random_source(), "data", data_dir=tmp_path)
    tensor = tfds.features.Tensor(shape=(), dtype=np.float64)
    private_members = [
        (builder, ["_original_state", "_get_filename_template"]),
        (tfds.core.DatasetInfo(builder=builder), ["_features", "_metadata"]),
        (tfds.features.Sequence(tensor), ["_length"]),
        (tensor, ["_encoded_to_bytes", "_optional"]),
    ]
    assert [name for owner, names in private_members for name in names if not hasattr(owner, name)] == []
    overridden = inspect.signature(tfds.core.GeneratorBasedBuilder._generate_splits)
    assert list(overridden.parameters) == ["self", "dl_manager", "download_config"]


def test_numba_has_nrt_option():
    from numba.core.cpu import CPUTargetOptions

    assert hasattr(CPUTargetOptions, "_nrt")
    assert jit.read_varint(np.frombuffer(b"\x96\x01", np.uint8), 0) == (150, 2)


def test_upath_gets_filesystem_from_overridden_property(monkeypatch):
    import fsspec

    from rlds_builders.storage.paths import as_path

    url, requested_protocols, filesystem = as_path("memory://directory") / "file", [], fsspec.filesystem
    monkeypatch.setattr(
        fsspec, "filesystem", lambda protocol: requested_protocols.append(protocol) or filesystem(protocol)
    )
    monkeypatch.setattr("rlds_builders.storage.paths._shared_clients", {})
    assert not url.exists()
    assert "memory" in requested_protocols
