"""Interoperability tests: the source reads the envlogger package's logs, and the package reads the sink's logs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.episodes.schema import NUMERIC_DTYPES, Field, flatten_tree, nest_by_path
from rlds_builders.testing import assert_same_bits
from tests.converters.envlogger.log_helpers import (
    COUNTER_LOGS,
    FIRST,
    LAST,
    MID,
    assert_same_tree,
    import_envlogger,
    make_episode,
    make_step,
    read_with_envlogger,
    write_with_envlogger,
)
from tests.support import datasets, random_columns

CODECS = ["uncompressed", "brotli:6", "zstd", "snappy"]
SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
FIELDS = st.one_of(
    st.builds(Field, st.sampled_from([dtype for dtype in NUMERIC_DTYPES if dtype != "float16"]), SHAPES),
    st.builds(Field, st.sampled_from(["text", "bytes"])),
)
NESTED_FIELDS = st.recursive(
    FIELDS,
    lambda member_strategy: st.one_of(
        st.dictionaries(st.sampled_from(["a", "b", "tag:c", "größe"]), member_strategy, min_size=1),
        st.lists(member_strategy, min_size=1, max_size=3).map(tuple),
    ),
    max_leaves=5,
)
LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=4)


def generate_value(spec, rng):
    if isinstance(spec, dict):
        return {name: generate_value(member, rng) for name, member in spec.items()}
    if isinstance(spec, tuple):
        return tuple(generate_value(member, rng) for member in spec)
    return random_columns.generate_column(spec, 1, rng)[0]


def assert_step_equals(steps, t, tree):
    for path, value in flatten_tree(tree, tuples=set()).items():
        assert_same_bits(steps[path][t], value, path)


@pytest.mark.slow
@given(
    NESTED_FIELDS,
    NESTED_FIELDS,
    NESTED_FIELDS,
    LENGTHS,
    st.sampled_from(CODECS),
    st.booleans(),
    st.sampled_from(["200", "1M"]),
)
def test_envlogger_source_reads_and_reexports_random_reference_logs(
    tmp_path_factory, observation, action, custom_data_spec, lengths, codec, transpose, chunk_size
):
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("log")

    def make_record(t, length):
        outcome_values = (generate_value(action, rng), rng.random(), np.float32(t < length - 1)) if t else ()
        step_type = FIRST if t == 0 else LAST if t == length - 1 else MID
        return make_step(
            step_type,
            generate_value(observation, rng),
            *outcome_values,
            custom_data=generate_value(custom_data_spec, rng),
        )

    episodes = [[make_record(t, length) for t in range(length)] for length in lengths]
    options = "transpose," * transpose + f"{codec},chunk_size:{chunk_size}"
    metadata = [generate_value(custom_data_spec, rng) for _ in lengths]
    log = write_with_envlogger(directory / "log", episodes, metadata, writer_options=options, max_episodes_per_file=3)
    source = rb.open(log, scan=False).source
    for batch, records, episode_metadata in zip(
        datasets.read_all_episodes(source).split(), episodes, metadata, strict=True
    ):
        assert batch.lengths.tolist() == [len(records)]
        assert batch.episode["ending/terminated"].tolist() == [len(records) > 1]
        assert_step_equals(batch.episode, 0, {"episode_metadata": episode_metadata})
        for t, (timestep, step_action, infos) in enumerate(records):
            assert_step_equals(batch.steps, t, {"observation": timestep.observation, "infos": infos})
            if t:
                outcome = {"action": step_action, "reward": timestep.reward, "discount": timestep.discount}
                assert_step_equals(batch.steps, t - 1, outcome)
    assert_same_tree(
        read_with_envlogger(rb.convert(log, directory / "again", "envlogger").path)[1:], read_with_envlogger(log)[1:]
    )


@pytest.mark.slow
@given(NESTED_FIELDS, NESTED_FIELDS, LENGTHS, st.sampled_from(["zstd", "brotli", "snappy", "none"]))
def test_envlogger_sink_writes_random_logs_that_reference_reader_reads(
    tmp_path_factory, observation, action, action_counts, compression
):
    tuple_paths = set()
    fields = flatten_tree(
        {"observation": observation, "action": action, "reward": Field("float64")}, tuples=tuple_paths
    )
    endings = [(RECORDED, index % 2 == 0, index % 2 == 1) for index in range(len(action_counts))]
    episode_fields = {"episode_metadata/seed": Field("uint64")}
    source = datasets.make_random_source(
        fields | {"infos/x": Field("int16")}, endings, action_counts, episode_fields, tuple_paths
    )
    log = rb.convert(source, tmp_path_factory.mktemp("log") / "log", "envlogger", compression=compression).path
    _, metadata, episodes = read_with_envlogger(log)
    for batch, records, episode_metadata in zip(source.batch.split(), episodes, metadata, strict=True):
        assert [record.timestep.step_type for record in records] == [FIRST, *[MID] * (batch.lengths[0] - 2), LAST]
        assert episode_metadata == {"seed": batch.episode["episode_metadata/seed"][0]}
        assert (records[0].action, records[0].timestep.reward, records[0].timestep.discount) == (
            None,
            None,
            None,
        )
        for step_index, (timestep, step_action, infos) in enumerate(records):
            actual_tuple_paths = set()
            assert (
                flatten_tree({"observation": timestep.observation}, tuples=actual_tuple_paths).keys() <= fields.keys()
            )
            assert actual_tuple_paths == {path for path in tuple_paths if path.startswith("observation")}
            assert_step_equals(batch.steps, step_index, {"observation": timestep.observation, "infos": infos})
            if step_index:
                outcome = {"action": step_action, "reward": timestep.reward, "discount": timestep.discount}
                assert_step_equals(batch.steps, step_index - 1, outcome)


@pytest.mark.parametrize("name", ["flat", "nested-sharded", "flat-early-reset", "long-frames"])
def test_envlogger_round_trip_through_rlds_is_identical_for_reference_reader(tmp_path, name):
    log = COUNTER_LOGS / name / "log"
    export_path = rb.convert(rb.convert(log, tmp_path / "rlds").path, tmp_path / "again", "envlogger").path
    assert_same_tree(read_with_envlogger(export_path), read_with_envlogger(log))
    assert rb.verify(log, export_path)


def test_envlogger_sink_separates_unindexed_episodes_of_crashed_log(tmp_path):
    crashed_log = COUNTER_LOGS / "flat-hard-exit" / "log"
    assert [len(steps) for steps in read_with_envlogger(crashed_log)[2]] == [4, 8]
    assert [
        len(steps) for steps in read_with_envlogger(rb.convert(crashed_log, tmp_path / "log", "envlogger").path)[2]
    ] == [
        4,
        2,
        6,
    ]


def test_envlogger_sink_writes_specs_metadata_and_filler_marker(tmp_path):
    fields = {
        "observation/state": Field("float32", (3,), bounds=(-1, 1)),
        "action": Field("int64"),
        "language_instruction": Field("text"),
    }
    metadata = {"name": "demo", "sizes": [1, 2**70], 3: (1.5, b"x"), "weights": np.eye(2, dtype=np.float32)}
    source = datasets.make_random_source(
        fields, [(ABSENT, False, True), (RECORDED, True, False)], [2, 2], metadata=metadata
    )
    conversion = rb.convert(source, tmp_path / "log", "envlogger")
    assert "filler" in str(conversion)
    with import_envlogger().Reader(str(conversion.path)) as reader:
        assert reader.observation_spec()["state"].maximum == 1
        assert (reader.action_spec().dtype, reader.action_spec().shape) == (np.int64, ())
        assert [reader.metadata()[key] for key in ("name", "sizes", 3)] == ["demo", [1, 2**70], (1.5, b"x")]
        assert [entry["final_observation"] for entry in reader.episode_metadata()] == ["filler", "recorded"]
        first_episode = list(reader.episodes[0])
    assert [record.action for record in first_episode[1:]] == source.batch.steps["action"][:2].tolist()
    assert not first_episode[2].timestep.observation["state"].any()
    assert first_episode[0].custom_data == nest_by_path(
        {"language_instruction": source.batch.steps["language_instruction"][0]}
    )


def test_envlogger_source_reads_episodes_appended_to_export_last(tmp_path):
    original_log = write_with_envlogger(tmp_path / "first", [make_episode([1.0, 2.0])])
    log = rb.convert(original_log, tmp_path / "log", "envlogger").path
    dataset = rb.open(write_with_envlogger(log, [make_episode([3.0, 4.0, 5.0])]))
    assert [episode.steps["observation"].tolist() for episode in dataset] == [[1, 2], [3, 4, 5]]
    assert "read as plain data of its format" in dataset.notes[0]
