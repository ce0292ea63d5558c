import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.episodes.schema import Field
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.formats import write_dataset
from tests.support.round_trip_cases import NESTED_FIELDS

UNUSUAL_FIELDS = {
    "ragged": Field("float32", (None, 3)),
    "very_ragged": Field("int16", (None, None)),
    "empty": Field("float32", (0, 2)),
    "words": Field("text", (2,)),
    "sentence": Field("text", (None,)),
    "blob": Field("bytes"),
    "half": Field("float16", (2,)),
    "wide": Field("float64", (20, 3)),
    "photo": Field("uint8", (32, 32, 3), image=True, codec="jpeg"),
    "stack": Field("uint8", (2, 32, 32, 3), image=True),
}


def test_table_export_has_readable_data_frame_columns(tmp_path):
    episode_fields = {"episode_metadata/goal": Field("float32", (2,)), "episode_metadata/map": Field("int64", (100,))}
    splits = {"train": [1], "val": [0]}
    source = make_random_source(
        NESTED_FIELDS, [(RECORDED, True, False), (ABSENT, False, True)], [2, 2], episode_fields, splits=splits
    )
    table = pq.read_table(write_dataset(source, tmp_path, "table"))
    assert table.schema.field("observation/arm/1").type == pa.list_(pa.list_(pa.float32(), 2), 2)
    data_frame = table.to_pandas()
    assert data_frame["episode"].tolist() == [0, 0, 0, 1, 1]
    assert data_frame["step"].tolist() == [0, 1, 2, 0, 1]
    assert data_frame["split"].tolist() == ["val"] * 3 + ["train"] * 2
    assert data_frame["episode_id"].tolist() == ["episode-0"] * 3 + ["episode-1"] * 2
    assert data_frame["episode_metadata/map"].notna().tolist() == [True, False, False, True, False]
    assert (
        data_frame["episode_metadata/goal"][4].tobytes() == source.batch.episode["episode_metadata/goal"][1].tobytes()
    )
    pixels = Image.open(io.BytesIO(data_frame["observation/pixels"][4]))
    assert np.array_equal(pixels, source.batch.steps["observation/pixels"][4])


@pytest.mark.parametrize("seed", range(3))
def test_table_export_round_trips_all_field_types_across_row_groups(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("rlds_builders.converters.table.sink._ROW_GROUP_BYTES", 20_000)
    source = make_random_source(
        FLAT_FIELDS | UNUSUAL_FIELDS | {"step": Field("int8")},
        episode=UNUSUAL_FIELDS | {"split": Field("text")},
        seed=seed,
    )
    path = write_dataset(source, tmp_path, "table")
    assert pq.read_metadata(path).num_row_groups > len(source)
    assert pq.read_schema(path).names[:3] == ["episode", "step_", "split_"]
    assert rb.verify(source, path)


@pytest.mark.parametrize(
    "edit_table",
    [
        lambda table: table.slice(1),
        lambda table: table.sort_by("step"),
        lambda table: table.drop_columns("reward"),
        lambda table: table.set_column(2, "split", pa.array(["test"] * len(table))),
    ],
)
def test_table_open_ignores_manifest_after_row_or_column_edit(tmp_path, edit_table):
    path = write_dataset(make_random_source(), tmp_path, "table")
    pq.write_table(edit_table(pq.read_table(path)), path)
    edited_dataset, original_dataset = rb.open(path), rb.Dataset(make_random_source())
    assert "was edited" in edited_dataset.notes[0]
    assert rb.inspect(edited_dataset).lengths[1:].tolist() == rb.inspect(original_dataset).lengths[1:].tolist()
    assert [episode["ending/terminated"] for episode in edited_dataset] == [
        episode["ending/terminated"] for episode in original_dataset
    ]


def test_table_open_reads_edited_values(tmp_path):
    path = write_dataset(make_random_source(), tmp_path, "table")
    table = pq.read_table(path)
    rewards = pa.array(np.full(len(table), 7, np.float32))
    pq.write_table(table.set_column(table.column_names.index("reward"), "reward", rewards), path)
    assert set(rb.open(path)[3].steps["reward"]) == {7}


def test_table_open_without_restore_reads_plain_table(tmp_path):
    path = write_dataset(make_random_source(metadata={"author": "Ada"}), tmp_path, "table")
    restored_dataset, plain_dataset = rb.open(path), rb.open(path, restore=False)
    assert restored_dataset.metadata == {"author": "Ada"} and "author" not in plain_dataset.metadata
    assert [episode.steps["reward"].tolist() for episode in plain_dataset] == [
        episode.steps["reward"].tolist() for episode in restored_dataset
    ]
