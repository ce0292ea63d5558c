"""A typical hand-written TFDS builder for a Parquet file or a Zarr store of steps."""

import sys

import numpy as np
import tensorflow_datasets as tfds

SOURCE, DATA_DIR = sys.argv[1:]


def load_arrays() -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the arrays by key, and the end row of each episode."""
    if SOURCE.endswith(".zarr"):
        import zarr

        group = zarr.open_group(SOURCE, mode="r")
        return {key: array[:] for key, array in group["data"].arrays()}, group["meta/episode_ends"][:]
    import pyarrow.parquet as pq

    table = pq.read_table(SOURCE)
    arrays = {
        key: table[key].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        for key in ("observation", "action")
    }
    return arrays | {"reward": table["reward"].to_numpy()}, np.cumsum(np.bincount(table["episode_id"].to_numpy()))


class BaselineArrayBuilder(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        step_features = {
            key: tfds.features.Tensor(shape=(width,), dtype=np.float32)
            for key, width in (("observation", 17), ("action", 6))
        }
        step_features |= dict.fromkeys(("reward", "discount"), np.float32) | dict.fromkeys(
            ("is_first", "is_last", "is_terminal"), np.bool_
        )
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step_features)})
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        arrays, episode_ends = load_arrays()
        for episode_number, (start, stop) in enumerate(zip([0, *episode_ends], episode_ends, strict=False)):
            steps, step_indices = {key: rows[start:stop] for key, rows in arrays.items()}, np.arange(stop - start)
            steps |= {
                "is_first": step_indices == 0,
                "is_last": step_indices == step_indices[-1],
                "is_terminal": step_indices < 0,
            }
            yield episode_number, {"steps": steps | {"discount": np.ones(len(step_indices), np.float32)}}


BaselineArrayBuilder(data_dir=DATA_DIR).download_and_prepare(
    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
)
