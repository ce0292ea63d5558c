"""`append` to a robomimic file that another program compressed."""

import h5py
import numpy as np

import rlds_builders as rb


def test_append_keeps_gzip_compression_of_a_robomimic_file(tmp_path):
    target, values = tmp_path / "demos.hdf5", np.arange(8, dtype=np.float32).reshape(4, 2)
    with h5py.File(target, "w") as file:
        for key in ("actions", "obs/state"):
            file.create_dataset(f"data/demo_0/{key}", data=values, compression="gzip")
        file["data"].attrs["env_args"] = '{"env_name": "Lift", "type": 1, "env_kwargs": {}}'
        file["data/demo_0"].attrs["num_samples"] = 4
    rb.append([rb.open(target)] * 11, target, workers=1)
    with h5py.File(target) as file:
        assert [demo["obs/state"].compression for demo in file["data"].values()] == ["gzip"] * 12
        assert np.array_equal(file["data/demo_11/actions"], values)
    dataset = rb.open(target)
    assert len(dataset) == 12 and "edited" not in " ".join(dataset.source.info.diagnostics.notes)
