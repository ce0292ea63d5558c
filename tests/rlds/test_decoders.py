"""Every TFDS read path returns bit-identical values, with and without `rb.decoders`."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes.schema import NUMERIC_DTYPES, Field, flatten_tree
from rlds_builders.testing import assert_same_bits
from tests.support.datasets import ALL_ENDINGS, FLAT_FIELDS, make_random_source, read_all_episodes

SEQUENTIAL_READ_CONFIG = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
IMAGE_FIELD = Field("uint8", (8, 6, 3), image=True)
UNUSUAL_FIELDS = [
    Field("float32", (0,)),
    Field("float64", (None, 2)),
    Field("text"),
    Field("float64", (9000,)),
    IMAGE_FIELD,
]
numeric_fields = st.builds(
    Field, st.sampled_from([*NUMERIC_DTYPES, "float64"]), st.sampled_from([(), (1,), (2, 3), (300,)])
)
schemas = st.dictionaries(st.sampled_from(["observation/a", "observation/b/0", "infos/c"]), numeric_fields, min_size=1)


def assert_episodes_match_source(episodes, source):
    for episode, expected_episode in zip(episodes, read_all_episodes(source).split(), strict=True):
        steps = [flatten_tree(step) for step in episode["steps"]]
        assert steps[0].keys() == expected_episode.steps.keys()
        for path, column in expected_episode.steps.items():
            for step, value in zip(steps, column, strict=True):
                assert_same_bits(step[path], value.encode() if isinstance(value, str) else value, path)


@pytest.mark.slow
@settings(max_examples=5)
@given(schemas, st.booleans())
@example({f"infos/{dtype}": Field(dtype, (300,)) for dtype in NUMERIC_DTYPES}, False)
@example({f"infos/{index}": field for index, field in enumerate(UNUSUAL_FIELDS)}, False)
def test_decoders_match_source_in_both_containers(tmp_path_factory, fields, fits_float32):
    directory = tmp_path_factory.mktemp("out")
    source = make_random_source(fields | {"reward": Field("float64")}, ALL_ENDINGS[:2])
    if fits_float32:
        source.batch.steps["reward"][:] = source.batch.steps["reward"].astype(np.float32)
    rlds_builder = rb.RldsBuilder.from_source(source, "data", data_dir=directory / "own")
    rlds_builder.download_and_prepare()
    stock_builder = tfds.builder_from_directory(rb.convert(source, directory / "data").path)
    for builder, decoders in ((rlds_builder, None), (stock_builder, None), (stock_builder, rb.decoders())):
        assert_episodes_match_source(
            tfds.as_numpy(builder.as_dataset("train", read_config=SEQUENTIAL_READ_CONFIG, decoders=decoders)), source
        )
    if all(field.is_dense and not field.image and field.row_bytes < 5000 for field in fields.values()):
        column_dataset = rlds_builder.as_dataset(
            "train", read_config=SEQUENTIAL_READ_CONFIG, decoders={"steps": tfds.decode.SkipDecoding()}
        )
        assert_episodes_match_source(
            (
                {"steps": tf.data.Dataset.from_tensor_slices(episode["steps"]).as_numpy_iterator()}
                for episode in column_dataset
            ),
            source,
        )
    stock_builder = tfds.builder_from_directory(
        rb.convert(source, directory / "other", file_format="array_record").path
    )
    for decoders in (None, rb.decoders()):
        assert_episodes_match_source(stock_builder.as_data_source("train", decoders=decoders), source)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    fields = FLAT_FIELDS | {"infos/qpos": Field("float64", (2,)), "infos/camera": IMAGE_FIELD}
    builder = rb.RldsBuilder.from_source(make_random_source(fields), "data", data_dir=tmp_path_factory.mktemp("out"))
    builder.download_and_prepare()
    return builder


def read_first_steps(builder, decoders):
    return next(iter(builder.as_dataset("train", decoders=decoders)))["steps"]


def test_builder_as_dataset_avoids_per_step_tensor_decoding(builder, monkeypatch):
    monkeypatch.setattr(tfds.features.Tensor, "decode_example", lambda _, value: value)
    stock_builder = tfds.builder_from_directory(builder.data_dir)
    assert read_first_steps(stock_builder, None).element_spec["infos"]["qpos"].dtype == tf.string
    assert read_first_steps(builder, None).element_spec["infos"]["qpos"].dtype == tf.float64


def test_decoders_select_fields_and_ignore(builder):
    def list_paths(**options):
        return set(flatten_tree(read_first_steps(builder, rb.decoders(**options)).element_spec))

    assert list_paths(fields=["action", "infos"], ignore="*camera") == {"action", "infos/qpos"}
    assert list_paths() - list_paths(ignore="steps/infos") == {"infos/qpos", "infos/camera"}
    with pytest.raises(rb.UsageError, match="Did you mean action"):
        list_paths(fields="actoin")


def test_builder_as_dataset_preserves_user_decoders(builder):
    skip_decoding = tfds.decode.SkipDecoding()
    spec = read_first_steps(builder, {"steps": {"infos": {"camera": skip_decoding}}}).element_spec["infos"]
    assert spec == {"camera": tf.TensorSpec((), tf.string), "qpos": tf.TensorSpec((2,), tf.float64)}
    columns = read_first_steps(builder, {"steps": skip_decoding})["infos"]
    assert (columns["qpos"].dtype, columns["camera"].dtype) == (tf.float64, tf.string)
    with pytest.raises(rb.UsageError, match="no step field infos/image"):
        read_first_steps(builder, {"steps": {"infos": {"image": skip_decoding}}})


@pytest.mark.parametrize("length", [0, 3])
def test_decoders_steps_have_cardinality_and_are_reiterable(length):
    zlib_feature = tfds.features.Tensor(shape=(2,), dtype=np.float64, encoding="zlib")
    features = tfds.features.FeaturesDict(
        {"steps": tfds.features.Dataset({"x": zlib_feature, "text": tfds.features.Text()})}
    )
    record = features.serialize_example({"steps": [{"x": np.full(2, 0.1), "text": "long " * 20}] * length})
    steps = features.deserialize_example(record, decoders=rb.decoders())["steps"]
    assert steps.element_spec == features.deserialize_example(record)["steps"].element_spec
    assert len(steps) == length
    for _ in range(2):
        actual_steps = [(step["x"].tolist(), step["text"]) for step in steps.as_numpy_iterator()]
        assert actual_steps == [([0.1, 0.1], b"long " * 20)] * length
