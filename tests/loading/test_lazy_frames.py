"""Lazy frames: cameras that exceed the memory budget are read from their files by address."""

import gc
import itertools
import pickle
import shutil
import tracemalloc
from functools import partial

import av
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders import testing
from rlds_builders.episodes import images, packet_index
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import LAZY_CODEC, Field, Schema, flatten_tree
from rlds_builders.formats.source import conform_batch
from rlds_builders.formats.transform import list_addressable_cameras
from rlds_builders.rlds import frame_index
from rlds_builders.rlds.encoder import encode_field_prefix
from rlds_builders.rlds.features import ExampleLayout
from tests.loading import oracle
from tests.loading.oracle import assert_same_batches, assert_same_samples, count_samples, iter_samples
from tests.support import demos
from tests.support.corruption import flip_random_bit, iter_corrupted_files
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.lerobot import write_camera_demos, write_lerobot

SMALL_BUDGET_BYTES = 200_000  # Enough for the small fields, but for only a few frames.
PNG_FIELD = Field("uint8", (96, 96, 3), image=True, codec="png")
FIELDS = {
    "observation/top": PNG_FIELD,
    "observation/wrist": PNG_FIELD.replace(codec="jpeg"),
    "action": FLAT_FIELDS["action"],
}
DATASET_NAMES = ["rlds", "unindexed", "lerobot", "export", "hdf5", "chunked", "robomimic", "merged", "configured"]
DATASET_NAMES += ["subsampled", "subsampled video", "shifted"]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cameras")
    extra_fields = {"reward": FLAT_FIELDS["reward"], "infos/contacts": Field("float32", (None, 3))}
    rlds_path = rb.convert(make_random_source(FIELDS | extra_fields), directory / "own").path
    unindexed_path = shutil.copytree(
        rlds_path, directory / "bare/own/1.0.0", ignore=shutil.ignore_patterns("index", "rlds_builders.json")
    )
    hdf5_path = write_camera_demos(directory / "filmed")
    export_path = rb.convert(hdf5_path, directory / "export", to="lerobot", fps=10, images="video").path
    (directory / "chunked").mkdir()
    for episode_index in range(3):
        with h5py.File(directory / f"chunked/episode_{episode_index}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = np.ones((2, 3, 2)) * episode_index
            pixels = demos.make_random_frames(3, episode_index, (200, 224))
            file.create_dataset("observations/images/top", data=pixels, chunks=(1, 200, 224, 3), compression="gzip")
    demo_trees = {episode_index: demos.make_robomimic_demo(episode_index, 150) for episode_index in range(3)}
    datasets_by_name = {
        "rlds": rb.open(rlds_path),
        "unindexed": rb.open(unindexed_path),
        "lerobot": rb.open(export_path, restore=False),
        "export": rb.open(export_path),
        "hdf5": rb.open(hdf5_path),
        "chunked": rb.open(directory / "chunked"),
        "robomimic": rb.open(demos.write_tree(directory / "lift.hdf5", demos.make_robomimic_tree(demo_trees))),
    }
    return datasets_by_name | {
        "merged": rb.merge([datasets_by_name["rlds"][:3], datasets_by_name["unindexed"][2:]]),
        "configured": rb.configured(rlds_path, drop=["infos"]),
        "subsampled": datasets_by_name["rlds"].every(2, combine="keep"),
        "subsampled video": datasets_by_name["lerobot"].every(2, combine="keep"),
        "shifted": rb.configured(hdf5_path, shift=["observation"]),
    }


def get_lazy_paths(loader):
    fields = loader.stream.builder.pool_loader.pool_schema.steps
    return {path for path, field in fields.items() if field.codec == LAZY_CODEC}


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", DATASET_NAMES)
def test_lazy_frames_match_in_memory_samples(datasets, dataset_name):
    dataset, options = datasets[dataset_name], {"shuffle": False, "fields": ["observation", "action"]}
    step_loader = dataset.steps(7, memory=SMALL_BUDGET_BYTES, **options)
    assert get_lazy_paths(step_loader)
    expected = [{path: sample[path] for path in step_loader.fields} for sample in oracle.iter_steps(dataset)]
    assert_same_samples(iter_samples(step_loader), expected)
    for make_loader in (partial(dataset.windows, 3, 7), partial(dataset.transitions, 7, frame_stack=2)):
        assert_same_batches(make_loader(memory=SMALL_BUDGET_BYTES, **options), make_loader(**options))


@pytest.mark.parametrize("has_stored_next", [False, True])
def test_lazy_frames_match_oracle_windows_and_transitions(tmp_path, has_stored_next):
    camera_fields = dict.fromkeys(["observation", "next_observation"][: 1 + has_stored_next], PNG_FIELD)
    dataset = rb.open(rb.convert(make_random_source(FLAT_FIELDS | camera_fields), tmp_path / "data").path)
    window_loader = dataset.windows(3, 5, shuffle=False, returns_to_go=True, memory=SMALL_BUDGET_BYTES)
    transition_loader = dataset.transitions(
        5, shuffle=False, frame_stack=2, goals={"final": 1}, memory=SMALL_BUDGET_BYTES
    )
    assert get_lazy_paths(window_loader) == get_lazy_paths(transition_loader) == camera_fields.keys()
    assert_same_samples(iter_samples(window_loader), oracle.iter_windows(dataset, 3), 1e-6)
    assert_same_samples(
        iter_samples(transition_loader), oracle.iter_transitions(dataset, frame_stack=2, goal="final"), 1e-6
    )


@pytest.mark.parametrize("dataset_name", DATASET_NAMES)
def test_lazy_frames_keep_full_shuffle_order_and_resume(datasets, dataset_name):
    def make_loader(**options):
        return datasets[dataset_name].steps(4, seed=3, fields=["observation", "action"], **options)

    expected_batches, first_loader = list(make_loader()), make_loader(memory=SMALL_BUDGET_BYTES)
    initial_batches = list(itertools.islice(first_loader, 2))
    resumed_loader = pickle.loads(pickle.dumps(make_loader(memory=SMALL_BUDGET_BYTES)))
    resumed_loader.load_state_dict(first_loader.state_dict())
    assert_same_batches(initial_batches + list(resumed_loader), expected_batches)
    actor_counts = [count_samples(make_loader(memory=SMALL_BUDGET_BYTES, actor=(index, 2))) for index in range(2)]
    assert actor_counts[0] + actor_counts[1] == count_samples(expected_batches)
    assert_same_batches([make_loader(memory=SMALL_BUDGET_BYTES).to_arrays()], [make_loader().to_arrays()])


@pytest.mark.parametrize("dataset_name, tolerance", [("rlds", 0), ("hdf5", 0), ("lerobot", 2)])
def test_lazy_frames_resize_like_in_memory_frames(datasets, dataset_name, tolerance):
    loaders = (
        datasets[dataset_name].steps(seed=0, image_size=(20, 30), memory=memory) for memory in (SMALL_BUDGET_BYTES, 1e9)
    )
    actual, expected = (flatten_tree(next(iter(loader))) for loader in loaders)
    for path in actual:
        if actual[path].dtype == np.uint8:
            assert np.abs(actual[path].astype(int) - expected[path]).mean() <= tolerance


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1"])
def test_fetch_frames_matches_sequential_video_decoding(tmp_path, version, codec):
    write_lerobot(tmp_path, version, codec=codec)
    source, rng = rb.open(tmp_path).source, np.random.default_rng(0)
    assert list(list_addressable_cameras(source)) == ["observation/images/top"]
    for column in (batch.steps["observation/images/top"] for batch in source.read(schema=source.schema.as_lazy())):
        for frame_reader, frames in itertools.groupby(column, lambda frame: frame.frame_reader):
            expected = np.stack(list(frame_reader.iter_frames(np.arange(len(list(frames))))))
            for frame_count in [1] * 20 + [2, 3] * 5:
                indices = np.sort(rng.choice(len(expected), frame_count, replace=False))
                np.testing.assert_array_equal(list(frame_reader.fetch_frames(indices, None)), expected[indices])


def test_fetch_frames_reads_gop_once_without_reopening_video(tmp_path, monkeypatch):
    write_lerobot(tmp_path, "v3.0")
    source = rb.open(tmp_path).source
    frame_reader = next(source.read([0], source.schema.as_lazy())).steps["observation/images/top"][0].frame_reader
    list(frame_reader.fetch_frames(np.array([0]), None))
    requested_ranges, read_ranges = [], packet_index.read_ranges
    monkeypatch.setattr(
        packet_index, "read_ranges", lambda *arguments: requested_ranges.extend(arguments[1]) or read_ranges(*arguments)
    )
    monkeypatch.setattr(av, "open", None)
    assert [frame.shape for frame in frame_reader.fetch_frames(np.arange(8, 12), (8, 6))] == [(8, 6, 3)] * 4
    assert len(requested_ranges) == len(set(requested_ranges)) <= 7


def test_lazy_frames_are_not_used_for_unsuitable_sources(datasets, tmp_path):
    np.savez_compressed(
        tmp_path / "a.npz",
        observations=demos.make_random_frames(400),
        actions=np.ones(400),
        episode=np.arange(400) // 20,
    )
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"], file["observations/qpos"] = np.ones((2, 8, 2))
        pixels = demos.make_random_frames(8, size=(200, 224))
        file.create_dataset("observations/images/top", data=pixels, chunks=(8, 50, 56, 1), compression="gzip")
    array_record_path = rb.convert(datasets["rlds"], tmp_path / "records", file_format="array_record").path
    unsuitable_datasets = [
        rb.open(tmp_path / "a.npz"),
        rb.open(tmp_path / "episode_0.hdf5"),
        rb.open(array_record_path),
    ]
    for dataset in [*unsuitable_datasets, datasets["rlds"].map(lambda episode: episode.steps)]:
        assert not get_lazy_paths(dataset.steps(1, memory=SMALL_BUDGET_BYTES))
    assert not get_lazy_paths(datasets["rlds"].steps())


def test_lazy_frames_use_little_memory_per_frame(tmp_path):
    field = Field("uint8", (32, 32, 3), image=True, codec="png")
    source = make_random_source({"observation": field, "action": FLAT_FIELDS["action"]}, action_counts=[200] * 8)
    dataset = rb.open(rb.convert(source, tmp_path / "data").path)
    dataset.steps(memory=1e6).stream.preload_episodes()
    loader = dataset.steps(memory=1e6)
    tracemalloc.start()
    loader.stream.preload_episodes()
    gc.collect()
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 1600 * 100 < dataset.source.info.episodes.sizes.sum() / 20


def test_lazy_frames_report_corrupt_frame_and_tolerate_corrupt_addresses(datasets, tmp_path):
    directory = shutil.copytree(datasets["rlds"].source.path, tmp_path / "own/1.0.0")
    expected = list(datasets["rlds"].steps(seed=0))
    for _ in iter_corrupted_files(directory.rglob("*.addresses"), 4, flip_random_bit):
        assert_same_batches(rb.open(directory).steps(seed=0, memory=SMALL_BUDGET_BYTES), expected)
    shard = min(directory.glob("*.tfrecord-*"))
    shard_bytes = bytearray(shard.read_bytes())
    shard_bytes[shard_bytes.index(b"\xff\xd8\xff\xe0") + 1000] ^= 1
    shard.write_bytes(shard_bytes)
    assert list(rb.open(directory).steps(fields="observation/top", memory=SMALL_BUDGET_BYTES))
    with pytest.raises(rb.DataError, match=f"{shard.name}: episode 0: a value fails its checksum"):
        list(rb.open(directory).steps(memory=SMALL_BUDGET_BYTES))


@pytest.mark.parametrize("dataset_name, pattern", [("rlds", "*.tfrecord-*"), ("lerobot", "*.mp4"), ("hdf5", "*.hdf5")])
def test_lazy_frames_detect_replaced_files(datasets, dataset_name, pattern, tmp_path):
    directory = shutil.copytree(datasets[dataset_name].source.path, tmp_path / "own/1.0.0")
    loader = rb.open(directory).steps(memory=SMALL_BUDGET_BYTES)
    list(loader)
    for file in directory.rglob(pattern):
        file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(rb.Error, match="changed after it was opened"):
        list(loader)


def test_frame_addresses_survive_append_and_copy_without_rescan(datasets, tmp_path, monkeypatch):
    path = rb.convert(datasets["rlds"][::-1], tmp_path / "data").path
    rb.append(datasets["rlds"], path)
    assert len(list(path.rglob("*.addresses"))) == len(list(path.glob("*.tfrecord-*")))
    list_addressable_cameras(datasets["unindexed"].source)
    monkeypatch.setattr(frame_index.FrameIndexBuilder, "add_record", None)
    for dataset in (rb.open(path), rb.open(datasets["unindexed"].source.path)):
        assert_same_batches(dataset.steps(seed=0, memory=2 * SMALL_BUDGET_BYTES), dataset.steps(seed=0))


def test_refresh_switches_to_lazy_frames_when_budget_is_exceeded(datasets, tmp_path):
    path = rb.convert(datasets["rlds"], tmp_path / "data").path
    loader = rb.open(path).steps(shuffle=False, memory=1.5 * datasets["rlds"].source.info.episodes.sizes.sum())
    assert list(loader) and not get_lazy_paths(loader)
    rb.append(datasets["rlds"], path)
    assert loader.refresh() and get_lazy_paths(loader)
    assert_same_batches(loader, rb.open(path).steps(shuffle=False))


@given(st.data())
def test_lazy_read_matches_full_record_read_for_any_fields(datasets, data):
    source = datasets[data.draw(st.sampled_from(["rlds", "unindexed"]))].source
    assert list_addressable_cameras(source)
    paths = data.draw(st.sets(st.sampled_from(list(source.schema.steps)), min_size=1))
    indices = data.draw(st.lists(st.integers(0, len(source) - 1), min_size=1, max_size=4))
    requested_schema = source.schema.select_fields(paths, source.schema.episode)
    lazy_schema = requested_schema.map_fields(lambda field: field.replace(codec=field.codec and LAZY_CODEC))
    actual, expected = (EpisodeBatch.join(source.read(indices, schema)) for schema in (lazy_schema, None))
    testing.assert_same_batches(
        conform_batch(actual, source.schema, requested_schema), conform_batch(expected, source.schema, requested_schema)
    )


def test_frame_index_builder_returns_none_if_value_precedes_key():
    index_builder = frame_index.FrameIndexBuilder(ExampleLayout.from_schema(Schema({"x": PNG_FIELD})))
    entry = encode_field_prefix(2, 0) + encode_field_prefix(1, 7) + b"steps/x"
    index_builder.add_record([encode_field_prefix(1, len(entry) + 2) + encode_field_prefix(1, len(entry)) + entry], 0)
    assert index_builder.build_index() is None


@pytest.mark.parametrize("dataset_name", ["rlds", "lerobot", "hdf5"])
def test_lazy_frames_work_in_forked_workers_after_peek(datasets, dataset_name):
    torch = pytest.importorskip("torch")
    loader = datasets[dataset_name].steps(4, fields="observation", seed=0, memory=SMALL_BUDGET_BYTES)
    loader.set_epoch(0)
    expected = list(loader)
    next(iter(loader))
    batches = torch.utils.data.DataLoader(loader.to_torch(), batch_size=None, num_workers=2, timeout=60)
    assert_same_batches(
        ({path: tensor.numpy() for path, tensor in flatten_tree(batch).items()} for batch in batches), expected
    )


def test_lazy_frames_preserve_encoded_hdf5_bytes(tmp_path):
    field = Field("uint8", (200, 224, 3), image=True, codec="jpeg")
    encoded_images = [images.encode_image(pixels, field) for pixels in demos.make_random_frames(6, size=(200, 224))]
    tree = {
        "action": np.ones((6, 2)),
        "observations/qpos": np.ones((6, 2)),
        "observations/images/top": np.array(encoded_images),
    }
    dataset = rb.open(demos.write_tree(tmp_path / "episode_0.hdf5", tree), channel_order="rgb")
    make_loader = partial(dataset.steps, seed=0, image_size=(50, 50))
    assert get_lazy_paths(make_loader(memory=20_000))
    assert_same_batches(make_loader(memory=20_000), make_loader())
    (batch,) = dataset.source.read(schema=Schema({"observation/images/top": field.replace(codec=LAZY_CODEC)}))
    assert images.transcode_column(batch.steps["observation/images/top"], field, field).tolist() == encoded_images
