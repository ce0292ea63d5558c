"""The public interface for third-party formats."""

import pytest

import rlds_builders as rb
from rlds_builders.formats import registry
from tests.support.datasets import make_random_source


class CountSink(rb.SerialSink):
    def write_blocks(self, blocks, stage):
        return sum(map(len, blocks))

    def commit(self, written, stage):
        (stage / "count").write_text(str(sum(episode_count for _, episode_count in written)))
        return stage / "count"


def test_source_public_member_count_is_within_limit():
    assert len({"info", *(name for name in dir(rb.Source) if not name.startswith("_"))}) <= 12


def test_convert_rejects_splits_for_sink_that_cannot_store_them(tmp_path, monkeypatch):
    format = rb.Format("count", "", f"{__name__}:CountSink", lambda path: False)
    monkeypatch.setattr(registry, "_load_plugin_formats", lambda: [format])
    source = make_random_source(splits={"train": range(6), "val": [6, 7]})
    with pytest.raises(rb.Error, match="would lose:\n  the splits train, val"):
        rb.convert(source, tmp_path / "count", "count")
    assert rb.convert(source, tmp_path / "count", "count", allow_loss=True, workers=1).path.read_text() == "8"
