"""The columnar encoder and decoder, compared with those of TFDS."""

import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st
from tensorflow_datasets.proto import tf_example_pb2

from rlds_builders.episodes.schema import NUMERIC_DTYPES, Field, Schema, nest_by_path
from rlds_builders.errors import DataError
from rlds_builders.rlds.decoder import decode_batch
from rlds_builders.rlds.encoder import encode_batch, encode_field_prefix
from rlds_builders.rlds.example_parser import ExampleParser
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.storage import varints
from rlds_builders.testing import assert_same_batches
from tests.support import random_columns

shapes = st.lists(st.sampled_from([1, 2, 3, 17]), max_size=2).map(tuple)
fields = st.one_of(
    st.builds(Field, st.sampled_from([*NUMERIC_DTYPES, "text", "bytes"]), shapes),
    st.sampled_from(
        [
            Field("float32", (0,)),
            Field("float32", (None, 2)),
            Field("int16", (None, None)),
            Field("uint32", (None,)),
            Field("text", (None,)),
            Field("uint8", (8, 6, 3), image=True, codec="png"),
            Field("uint16", (8, 6, 1), image=True, codec="png"),
            Field("uint8", (None, None, 3), image=True, codec="jpeg"),
            Field("uint8", (None, 8, 6, 3), image=True, codec="png"),
        ]
    ),
)
field_dicts = st.dictionaries(st.sampled_from(["a", "b/c", "b/d/0", "größe"]), fields)
schemas = st.builds(
    lambda steps, episode: Schema({"is_first": Field("bool")} | steps, episode), field_dicts, field_dicts
)


def encode_with_package(batch, layout):
    return [b"".join(buffers) for buffers, _ in encode_batch(batch, layout)]


def encode_with_tfds(batch, layout):
    features = tfds.features.FeatureConnector.from_json(layout.features)
    for episode in batch.split():
        steps = [
            nest_by_path({path: column[step_index] for path, column in episode.steps.items()})
            for step_index in range(episode.lengths[0])
        ]
        yield features.serialize_example(
            nest_by_path({path: episode_column[0] for path, episode_column in episode.episode.items()})
            | {"steps": steps}
        )


@given(schemas, st.lists(st.sampled_from([1, 2, 40]), min_size=1, max_size=3), st.integers(0, 99))
def test_encode_batch_matches_tfds_and_round_trips(schema, lengths, seed):
    batch = random_columns.generate_batch(schema, lengths, np.random.default_rng(seed))
    layout = ExampleLayout.from_schema(schema)
    expected_records = list(encode_with_tfds(batch, layout))
    parse_example = tf_example_pb2.Example.FromString
    assert list(map(parse_example, encode_with_package(batch, layout))) == list(map(parse_example, expected_records))
    assert_same_batches(decode_batch(expected_records, layout, schema), batch)
    assert_same_batches(decode_batch(encode_with_package(batch, layout), layout, schema), batch)


@given(st.lists(st.integers(-(2**63), 2**63 - 1)))
def test_varints_encode_round_trips_and_matches_scalar_encoding(integer_values):
    varint_bytes, _ = varints.encode_array(np.array(integer_values, np.int64))
    assert varint_bytes.tobytes() == b"".join(
        varints.encode_scalar(integer_value % 2**64) for integer_value in integer_values
    )
    assert varints.decode_array(varint_bytes)[0].tolist() == integer_values


def wrap_in_example(feature):
    entry = encode_field_prefix(1, 1) + b"x" + encode_field_prefix(2, len(feature)) + feature
    entries = encode_field_prefix(1, len(entry)) + entry
    return encode_field_prefix(1, len(entries)) + entries


def test_example_parser_reads_unpacked_list():
    list_bytes = b"\x0d" + np.float32(1.5).tobytes() + b"\x0d" + np.float32(-2).tobytes()
    float_values, value_counts = ExampleParser(
        [wrap_in_example(encode_field_prefix(2, len(list_bytes)) + list_bytes), wrap_in_example(b"")]
    ).read_floats("x")
    assert (float_values.tolist(), value_counts.tolist()) == ([1.5, -2], [2, 0])


def test_example_parser_rejects_wrong_list_type():
    with pytest.raises(DataError, match="expected a list of floats, found integers"):
        ExampleParser([wrap_in_example(b"\x1a\x03\x0a\x01\x07")]).read_floats("x")
