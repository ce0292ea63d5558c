"""Conversion between Arrow and NumPy arrays."""

import numpy as np
import pyarrow as pa
import pytest

from rlds_builders.episodes import arrow
from rlds_builders.episodes.schema import NUMERIC_DTYPES
from rlds_builders.errors import DataError


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_to_numpy_matches_arrow_for_any_slice(dtype):
    rng = np.random.default_rng(0)
    cells = pa.array(rng.integers(0, 2, 40).astype(dtype))
    for start_row, row_count in rng.integers(0, 30, (100, 2)):
        array_slice = cells.slice(start_row, row_count)
        actual, expected = arrow.to_numpy(array_slice), array_slice.to_numpy(zero_copy_only=False)
        assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize("dtype", NUMERIC_DTYPES)
@pytest.mark.parametrize("is_fixed_size", [True, False])
def test_from_numpy_nests_a_strided_array(dtype, is_fixed_size):
    column = (np.arange(48) % 5).astype(dtype).reshape(4, 3, 4)[:, :, ::2]
    array = arrow.from_numpy(column, is_fixed_size=is_fixed_size)
    array.validate(full=True)
    inner_size, outer_size = (2, 3) if is_fixed_size else (-1, -1)
    assert array.type == pa.list_(pa.list_(pa.from_numpy_dtype(column.dtype), inner_size), outer_size)
    assert array.to_pylist() == column.tolist()
    actual = arrow.to_numpy(array.slice(1, 2))
    assert (actual.dtype, actual.tolist()) == (column.dtype, column[1:3].tolist())
    assert arrow.to_flat_numpy(array.slice(1, 2)).tolist() == column[1:3].ravel().tolist()


def test_from_numpy_keeps_the_rows_and_type_of_an_empty_dimension():
    array = arrow.from_numpy(np.empty((3, 0), object), pa.string(), is_fixed_size=False)
    assert array.equals(pa.array([[], [], []], pa.list_(pa.string())))


@pytest.mark.parametrize("create_list_type", [pa.list_, pa.large_list])
def test_create_variable_lists_is_read_back_as_ragged_rows(create_list_type):
    list_type, expected_rows = create_list_type(pa.int64()), [[0, 1], [], [2, 3, 4]]
    array = arrow.create_variable_lists(pa.array(range(5)), np.array([0, 2, 2, 5]), list_type)
    assert array.equals(pa.array(expected_rows, list_type))
    assert [row.tolist() for row in arrow.to_numpy(array)] == expected_rows


@pytest.mark.parametrize("rows", [[1, None], [[1], None], [[1], [None]]])
@pytest.mark.parametrize("convert_array", [arrow.to_numpy, arrow.to_column])
def test_to_numpy_and_to_column_reject_nulls(convert_array, rows):
    with pytest.raises(DataError, match="found 1 missing"):
        convert_array(pa.array(rows))


def test_to_column_copies_numbers_and_converts_structs_and_dates_to_text():
    assert arrow.to_column(pa.array([[1.0], [2.0]])).flags.writeable
    assert arrow.to_column(pa.array([[{"a": 1}], None])).tolist() == ['[{"a": 1}]', "null"]
    dates = arrow.to_column(pa.array([[0], [1, 2]], pa.list_(pa.date32())))
    assert [row.tolist() for row in dates] == [["1970-01-01"], ["1970-01-02", "1970-01-03"]]
