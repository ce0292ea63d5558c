"""`append` to an export preserves its sink options and the user's edits."""

import inspect
import json
import zipfile

import av
import h5py
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.converters.lerobot import EXPORT_MANIFEST_FILE
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.formats import registry
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.storage.riegeli.reader import RiegeliReader
from tests.support.datasets import FLAT_FIELDS, make_random_source, read_all_episodes
from tests.support.formats import WRITABLE_FORMATS, get_dataset_name
from tests.support.lerobot import write_lerobot

CAMERA_KEY = "observation.images.top"
REWRITTEN_FORMATS = [format for format in WRITABLE_FORMATS if not registry.get_format(format).append]


def make_dataset(episode_count, first_index=0):
    row_indices, column_indices = np.mgrid[:64, :64]
    step_indices, episodes = np.arange(4)[:, None, None, None], []
    for index in range(first_index, first_index + episode_count):
        frames = np.uint8(
            128 + 90 * np.sin((column_indices + row_indices)[..., None] / 20 + index + step_indices / 4 + np.arange(3))
        )
        vectors = np.full((4, 2), index, np.float32)
        episodes.append({"observation": {"state": vectors, "top": frames}, "action": vectors, "reward": np.ones(4)})
    return rb.from_episodes(episodes)


def export_dataset(directory, format, **options):
    options |= {"fps": 10} if format == "lerobot" else {}
    return rb.convert(make_dataset(2), directory / get_dataset_name(format), format, workers=1, **options).path


def read_info(target):
    return json.loads((target / "meta/info.json").read_text())


def edit_json(path, edit_function):
    content = json.loads(path.read_text())
    edit_function(content)
    path.write_text(json.dumps(content))


def read_video_packets(target):
    packets = []
    for path in sorted(target.rglob("*.mp4")):
        with av.open(path) as container:
            codec = container.streams.video[0].codec_context.codec.canonical_name
            packets += [(codec, bytes(packet)) for packet in container.demux() if packet.size]
    return packets


def read_stored_images(target):
    return [image for batch in rb.open(target).source.read() for image in batch.steps["observation/top"]]


def read_hdf5_compression(target):
    with h5py.File(target) as file:
        return file["actions"].compression


def read_riegeli_compression_types(target):
    return {RiegeliReader(path).read_codec().type_byte for path in target.rglob("steps.riegeli")}


# For each option of a sink: a value other than its default, a reader of the setting, and the expected result.
OPTION_CASES = {
    ("d4rl", "compress"): (True, read_hdf5_compression, "gzip"),
    ("envlogger", "compression"): ("brotli", read_riegeli_compression_types, {ord("b")}),
    ("lerobot", "version"): ("2.1", lambda target: read_info(target)["codebase_version"], "v2.1"),
    ("lerobot", "video"): (True, lambda target: {codec for codec, _ in read_video_packets(target)}, {"av1"}),
    ("lerobot", "codec"): ("h264", lambda target: {codec for codec, _ in read_video_packets(target)}, {"h264"}),
}
SINK_OPTIONS = [
    (format, name)
    for format in REWRITTEN_FORMATS
    for name, parameter in inspect.signature(registry.get_format(format).load_sink_class()).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "option"), SINK_OPTIONS)
def test_append_keeps_every_sink_option(format, option, tmp_path):
    assert (format, option) in OPTION_CASES, f"Keep {option} in create_append_sink, and add it to OPTION_CASES."
    value, read_setting, expected = OPTION_CASES[format, option]
    target = export_dataset(tmp_path, format, **{option: value})
    assert rb.append(make_dataset(1, 2), target, workers=1).total == 3
    assert read_setting(target) == expected


def test_append_keeps_npz_compression(tmp_path):
    dataset = rb.Dataset(make_random_source(FLAT_FIELDS))
    target = rb.convert(dataset, tmp_path / "data.npz", "d4rl", compress=True).path
    rb.append(dataset, target)
    with zipfile.ZipFile(target) as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_DEFLATED}


@pytest.mark.parametrize("format", ["lerobot", "table", "rlds-hdf5", "minari", "minari-arrow"])
def test_append_keeps_jpeg_cameras(format, tmp_path):
    target = export_dataset(tmp_path, format, images="jpeg")
    expected_images = read_stored_images(target)
    assert "JPEG to match" in str(rb.append(make_dataset(1, 2), target, workers=1))
    actual_images = read_stored_images(target)
    assert actual_images[:8] == expected_images and [image[:2] for image in actual_images] == [b"\xff\xd8"] * 12


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_append_copies_existing_video_and_encodes_new_frames_to_match(version, tmp_path):
    target = export_dataset(tmp_path, "lerobot", codec="h264", version=version)
    packets, feature = read_video_packets(target), read_info(target)["features"][CAMERA_KEY]
    rb.append(make_dataset(1, 2), target, workers=1)
    assert read_video_packets(target)[:8] == packets
    assert read_info(target)["features"][CAMERA_KEY] == feature
    actual_frames, expected_frames = (
        dataset[-1].steps["observation"]["top"] for dataset in (rb.open(target), make_dataset(1, 2))
    )
    assert np.abs(np.asarray(actual_frames, float) - expected_frames).mean() < 4


@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "codec"), [("libx265", "hevc"), ("mpeg4", "mpeg4"), ("libvpx-vp9", "vp9")])
def test_append_encodes_video_of_another_codec_to_match(encoder, codec, tmp_path):
    source = rb.open(write_lerobot(tmp_path / "source", "v2.1", codec=encoder))[:1]
    target = rb.convert(source, tmp_path / "target", "lerobot", workers=1).path
    packets = read_video_packets(target)
    rb.append(rb.open(write_lerobot(tmp_path / "added", "v2.1"))[:1], target, workers=1)
    actual_packets = read_video_packets(target)
    assert actual_packets[: len(packets)] == packets and [name for name, _ in actual_packets] == [codec] * 2 * len(
        packets
    )


def test_append_keeps_the_edited_card_and_updates_its_counts(tmp_path):
    card_path = export_dataset(tmp_path, "lerobot") / "README.md"
    card_text = card_path.read_text().replace("---\n", "---\nlicense: cc-by-4.0\n", 1) + "\nRecorded in lab 4.\n"
    card_path.write_text(card_text)
    rb.append(make_dataset(1), card_path.parent, workers=1)
    assert (
        card_path.read_text()
        == card_text.replace("| 2 | 8 |", "| 3 | 12 |").replace("episodes 0:2", "episodes 0:3")
        != card_text
    )


@pytest.mark.slow
@pytest.mark.parametrize("manifest_has_info", [True, False])
def test_append_keeps_edits_to_info_json_and_the_final_observations(manifest_has_info, tmp_path):
    source = make_random_source(FLAT_FIELDS, [(RECORDED, True, False)] * 2, action_counts=[3, 2])
    target = rb.convert(source, tmp_path / "target", "lerobot", fps=10, workers=1).path
    edit_json(target / "meta/info.json", lambda info: info.update(robot_type="so101", site="lab 4"))
    if manifest_has_info:
        edit_json(target / "meta/info.json", lambda info: info["features"]["action"].update(unit="rad"))
    else:  # Simulate an export that version 0.2.0 wrote.
        manifest = ExportManifest.loads((target / EXPORT_MANIFEST_FILE).read_bytes())
        del manifest.field_locations["info"]
        (target / EXPORT_MANIFEST_FILE).write_text(manifest.dumps())
    expected_info = read_info(target) | {"total_episodes": 6, "total_frames": 15, "splits": {"train": "0:6"}}
    for _ in range(2):
        rb.append(rb.Dataset(source), target, workers=1)
    assert read_info(target) == expected_info
    assert rb.open(target).metadata["info"]["robot_type"] == "so101"
    restored_source = registry.get_format("lerobot").load_sink_class().open_append_source(target)
    observations = np.concatenate([read_all_episodes(source).steps["observation"]] * 3)
    assert read_all_episodes(restored_source).steps["observation"].tobytes() == observations.tobytes()


def test_append_rejects_structural_edit_that_would_delete_final_observations(tmp_path):
    source = make_random_source(FLAT_FIELDS, [(RECORDED, True, False)] * 2, action_counts=[3, 2])
    target = rb.convert(source, tmp_path / "target", "lerobot", fps=10, workers=1).path
    edit_json(target / "meta/info.json", lambda info: info.update(fps=20))
    with pytest.raises(rb.Error, match=r"final_steps.*append would delete"):
        rb.append(rb.open(target), target, workers=1)


@pytest.mark.parametrize("format", ["minari", "minari-arrow", "minari-parquet"])
def test_append_keeps_edited_minari_metadata(format, tmp_path):
    target = export_dataset(tmp_path, format)
    space = {"type": "Box", "dtype": "float32", "shape": [2], "low": [-5.0, -5.0], "high": [5.0, 5.0]}
    edits = {"author": ["Ada"], "minari_version": "0.5.3", "action_space": json.dumps(space)}
    edit_json(target / "data/metadata.json", lambda metadata: metadata.update(edits))
    data_format = json.loads((target / "data/metadata.json").read_text())["data_format"]
    rb.append(make_dataset(1), target, workers=1)
    actual_metadata = json.loads((target / "data/metadata.json").read_text())
    assert actual_metadata == actual_metadata | edits | {"total_episodes": 3, "data_format": data_format}


def test_append_keeps_the_key_names_of_the_original_file(tmp_path):
    with h5py.File(tmp_path / "original.hdf5", "w") as file:
        file["observations"], file["actions"] = np.zeros((2, 4, 2), np.float32)
        file["rewards"], file["terminals"] = np.ones(4, np.float32), np.float32([0, 0, 0, 1])
    target = rb.convert(tmp_path / "original.hdf5", tmp_path / "target.hdf5", "d4rl").path
    rb.append(rb.open(target).map(lambda episode: episode), target)
    with h5py.File(target) as file:
        assert file["terminals"].dtype == np.float32 and file["terminals"][:].tolist() == [0, 0, 0, 1] * 2
