"""Reading and writing of HDF5 groups, compared with h5py."""

import h5py
import numpy as np
import pytest

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import NUMERIC_DTYPES
from rlds_builders.errors import DataError
from rlds_builders.storage import hdf5
from rlds_builders.storage.hdf5_groups import GroupContents, list_member_names, read_group, to_vlen_bytes, write_group
from rlds_builders.testing import assert_same_bits

NUMERIC_ARRAYS = {f"numbers/{dtype}": np.arange(6).reshape(3, 2).astype(dtype) for dtype in (*NUMERIC_DTYPES, ">f4")}
NUMERIC_ARRAYS |= {"none": np.zeros((0, 3)), "one": np.array(1.5), "strided": np.arange(6)[::2]}
TEXTS = columns.to_object_array(["", "größer"])


@pytest.fixture
def hdf5_file(tmp_path):
    with h5py.File(tmp_path / "data.hdf5", "w") as open_file:
        yield open_file


def test_write_group_output_is_readable_by_h5py(hdf5_file):
    arrays = NUMERIC_ARRAYS | {"text": hdf5.to_hdf5_value(TEXTS), "blob": to_vlen_bytes([b"a\0", b"b\0"])}
    attributes = {
        "": {"seed": np.uint64(2**64 - 1), "a/b": hdf5.to_hdf5_value("é")},
        "one": {"flags": np.ones(2, bool)},
    }
    write_group(hdf5_file, "episode", GroupContents(arrays, attributes, ["empty"]))
    group = hdf5_file["episode"]
    for key, array in NUMERIC_ARRAYS.items():
        assert_same_bits(group[key][...], array, key)
    assert group["text"].asstr()[:].tolist() == TEXTS.tolist()
    assert [row.tobytes() for row in group["blob"]] == [b"a\0", b"b\0"]
    assert dict(group.attrs) == {"seed": 2**64 - 1, "a/b": "é"}
    assert_same_bits(group["one"].attrs["flags"], np.ones(2, bool))
    assert len(group["empty"]) == 0


def test_read_group_reads_h5py_output(hdf5_file):
    group = hdf5_file.create_group("episode")
    for key, array in NUMERIC_ARRAYS.items():
        group.create_dataset(key, data=array, compression="gzip" if array.ndim == 2 else None)
    group["text"] = TEXTS.astype(h5py.string_dtype())
    group["alias"] = h5py.SoftLink("/episode/strided")
    group.attrs.update({"name": "é", "count": 3})
    contents = read_group(hdf5_file, "episode")
    for key, array in (NUMERIC_ARRAYS | {"text": TEXTS, "alias": NUMERIC_ARRAYS["strided"]}).items():
        assert_same_bits(contents.arrays[key], array, key)
    assert contents.attributes == {"": {"name": "é", "count": 3}}
    assert (contents.groups, list_member_names(hdf5_file)) == (["numbers"], ["episode"])

    partial_arrays = read_group(hdf5_file, "episode", lambda key: key == "one").arrays
    assert_same_bits(partial_arrays["numbers/int16"], np.zeros((3, 2), np.int16))
    assert partial_arrays["one"] == 1.5


@pytest.mark.parametrize("defect_kind", ["missing", "link", "storage", "loop"])
def test_read_group_rejects_missing_external_or_cyclic_data(hdf5_file, tmp_path, defect_kind):
    group = hdf5_file.create_group("other" if defect_kind == "missing" else "episode")
    if defect_kind == "link":
        group["x"] = h5py.ExternalLink("other.hdf5", "/x")
    elif defect_kind == "storage":
        group.create_dataset("x", (4,), "u1", external=[(str(tmp_path / "other.bin"), 0, 4)])
    elif defect_kind == "loop":
        group["x"] = group
    expected_messages = {"missing": "found none", "loop": "linked twice", "storage": "found external storage"}
    with pytest.raises(DataError, match=expected_messages.get(defect_kind, "external or dangling link")):
        read_group(hdf5_file, "episode")
