"""Every entry point stores a user's values as they were when the generator or callback returned them."""

import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds

import rlds_builders as rb

EPISODE_COUNT, STEP_COUNT = 3, 2
EXPECTED_VALUES = [[10 * episode + step for step in range(STEP_COUNT)] for episode in range(EPISODE_COUNT)]


class SharedMemoryTensor:
    """Shares its memory with `np.asarray` and `copy.copy`, as a PyTorch tensor does."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return self.array[index]


def generate_buffers():
    buffer = np.zeros((STEP_COUNT, 1), np.float32)
    for values in EXPECTED_VALUES:
        buffer[:, 0] = values
        yield buffer


def read_first_values(dataset, path="observation"):
    return [[np.ravel(row)[0] for row in episode.steps[path]] for episode in dataset]


def generate_steps(values, wrap_array):
    row, nested_list, image = np.zeros(1, np.float32), [0.0], np.zeros((4, 4, 3), np.uint8)
    for value in values:
        row[:] = image[:] = nested_list[0] = value
        yield {
            "observation": nested_list if wrap_array is list else wrap_array(row),
            "ragged": row,
            "image": image,
            "images": [image],
        }


def to_columns(buffer, wrap_array=np.asarray):
    images = np.broadcast_to(buffer[:, :, None, None].astype(np.uint8), (STEP_COUNT, 4, 4, 3))
    return {"observation": wrap_array(buffer), "ragged": list(buffer), "image": images, "images": images[:, None]}


STEP_FORMS = {
    "columns": to_columns,
    "tensor_columns": lambda buffer: to_columns(buffer, SharedMemoryTensor),
    "list": lambda buffer: [
        {field_name: rows[index] for field_name, rows in to_columns(buffer).items()} for index in range(STEP_COUNT)
    ],
    "iterator": lambda buffer: generate_steps(buffer[:, 0], np.asarray),
    "iterator_of_lists": lambda buffer: generate_steps(buffer[:, 0], list),
    "iterator_of_tensors": lambda buffer: generate_steps(buffer[:, 0], SharedMemoryTensor),
}


@pytest.mark.parametrize("form", STEP_FORMS)
def test_builder_stores_values_at_yield(tmp_path, form):
    features = tfds.features

    class ReusedBufferBuilder(rb.RldsBuilder, skip_registration=True):
        def _info(self):
            steps = {
                "observation": features.Tensor(shape=(1,), dtype=np.float32),
                "ragged": features.Tensor(shape=(None,), dtype=np.float32, encoding="bytes"),
                "image": features.Image(shape=(4, 4, 3)),
                "images": features.Sequence(features.Image(shape=(4, 4, 3)), length=1),
            }
            episode = {"steps": features.Dataset(steps), "goal": features.Tensor(shape=(None,), dtype=np.float32)}
            return tfds.core.DatasetInfo(builder=self, features=features.FeaturesDict(episode))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for key, buffer in enumerate(generate_buffers()):
                yield key, {"steps": STEP_FORMS[form](buffer), "goal": buffer[:, 0]}

    builder = ReusedBufferBuilder(data_dir=tmp_path)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    dataset = rb.open(builder.data_dir)
    for path in ("observation", "ragged", "image", "images"):
        assert read_first_values(dataset, path) == EXPECTED_VALUES
    assert [episode["goal"].tolist() for episode in dataset] == EXPECTED_VALUES


@pytest.mark.parametrize("wrap_array", [np.asarray, list, SharedMemoryTensor])
def test_from_episodes_stores_values_at_yield(wrap_array):
    episodes = ({"observation": wrap_array(buffer), "action": np.zeros(STEP_COUNT)} for buffer in generate_buffers())
    assert read_first_values(rb.from_episodes(episodes)) == EXPECTED_VALUES


def make_dataset():
    return rb.from_episodes({"observation": buffer, "action": np.zeros(STEP_COUNT)} for buffer in generate_buffers())


def test_map_copies_returned_buffers():
    buffer = np.zeros((STEP_COUNT, 2), np.float32)

    def fill_buffer(episode):
        buffer[:] = episode.steps["observation"]
        return {"observation": buffer, "ragged": [buffer[0, :1], buffer[1]]}

    dataset = make_dataset().map(fill_buffer)
    assert read_first_values(dataset) == read_first_values(dataset, "ragged") == EXPECTED_VALUES


def test_rollout_source_copies_loaded_buffers(tmp_path):
    class ReusingSource(rb.RolloutSource):
        sizes = np.full(EPISODE_COUNT, 100)

        def __init__(self):
            super().__init__(tmp_path)
            self._steps = {"observation": np.zeros(STEP_COUNT), "action": np.zeros(STEP_COUNT - 1)}
            self.guess_schema(rb.Schema({}))

        def __len__(self):
            return EPISODE_COUNT

        def load(self, index, schema):
            self._steps["observation"][:] = EXPECTED_VALUES[index]
            return rb.Rollout(str(index), STEP_COUNT, rb.RECORDED, self._steps, {"goal": self._steps["observation"]})

    dataset = rb.Dataset(ReusingSource())
    assert (
        read_first_values(dataset)
        == read_first_values([dataset[index] for index in range(EPISODE_COUNT)])
        == EXPECTED_VALUES
    )
    assert [episode["goal"].tolist() for episode in dataset] == EXPECTED_VALUES


@pytest.mark.parametrize("wrap_array", [np.asarray, list, SharedMemoryTensor])
def test_episode_writer_copies_steps_and_metadata(tmp_path, wrap_array):
    with rb.EpisodeWriter(tmp_path / "data", durable=False) as writer:
        for buffer in generate_buffers():
            for step in generate_steps(buffer[:, 0], wrap_array):
                writer.add_step(observation=step["observation"])
            writer.end_episode(metadata={"goal": buffer[:, 0]}, wait=False)
    dataset = rb.open(writer.path)
    assert read_first_values(dataset) == EXPECTED_VALUES
    assert [episode["episode_metadata/goal"].tolist() for episode in dataset] == EXPECTED_VALUES


def test_loader_transform_may_reuse_thread_local_buffer():
    thread_state = threading.local()

    def fill_buffer(sample, rng):
        buffer = vars(thread_state).setdefault("buffer", np.zeros(1, np.float32))
        buffer[:] = sample["observation"]
        return {"observation": buffer}

    batch = make_dataset().steps(transform=fill_buffer).to_arrays()
    assert batch["observation"].reshape(EPISODE_COUNT, STEP_COUNT).tolist() == EXPECTED_VALUES
