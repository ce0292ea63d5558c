"""`RldsBuilder` acquires the dataset's lock only when it writes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorflow_datasets as tfds

import rlds_builders as rb
from rlds_builders.building.dataset_lock import DatasetLock
from tests.support.datasets import make_random_source

CONFIG = tfds.download.DownloadConfig(try_download_gcs=False)


def make_builder(data_directory):
    return rb.RldsBuilder.from_source(make_random_source(), "locked", data_dir=data_directory)


def test_builder_holds_lock_while_it_writes(tmp_path, monkeypatch):
    builder, generate_splits = make_builder(tmp_path), rb.RldsBuilder._generate_splits
    lock = DatasetLock(Path(builder.data_dir), timeout=0)

    def check_lock_and_generate(*arguments, **options):
        with ThreadPoolExecutor(1) as executor, pytest.raises(rb.Error, match="another process is writing"):
            executor.submit(lock.__enter__).result()
        return generate_splits(*arguments, **options)

    monkeypatch.setattr(rb.RldsBuilder, "_generate_splits", check_lock_and_generate)
    builder.download_and_prepare(download_config=CONFIG)
    assert len(rb.open(builder.data_dir)) == len(make_random_source())


def test_builder_reads_dataset_that_another_builder_wrote_first(tmp_path, monkeypatch):
    first_builder, second_builder = make_builder(tmp_path), make_builder(tmp_path)
    first_builder.download_and_prepare(download_config=CONFIG)
    # `second_builder` must not acquire the lock, because an existing dataset's directory may be read-only.
    monkeypatch.delattr(DatasetLock, "__enter__")
    second_builder.download_and_prepare(download_config=CONFIG)
    assert sum(1 for _ in second_builder.as_dataset("train")) == len(make_random_source())
