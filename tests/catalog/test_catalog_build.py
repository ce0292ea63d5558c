import pickle

import pytest
import tensorflow_datasets as tfds

import rlds_builders as rb
import rlds_builders.catalog
from rlds_builders.demo import write_demo
from tests.support import rl_unplugged as rlu
from tests.support.cli_runner import run_cli, run_python

HOPPER_FILE = "gym_mujoco_v2/hopper_medium-v2.hdf5"
CARTPOLE_PREFIX = "rwrl/combined_challenge_none/cartpole/swingup/1_percent/episodes.tfrecord"
RWRL_VARIANT = "rb_rlu_rwrl/cartpole_swingup_combined_challenge_none_1_percent"


@pytest.fixture
def mirror_directory(mirror_server):
    (mirror_server.directory / HOPPER_FILE).parent.mkdir(parents=True)
    write_demo(mirror_server.directory / HOPPER_FILE)
    for shard_number in range(3):
        rlu.write_shard(
            mirror_server.directory / f"{CARTPOLE_PREFIX}-0000{shard_number}-of-00003",
            [rlu.make_rwrl_record(shard_number)],
            "",
        )
    return mirror_server.directory


@pytest.fixture
def run_build(tmp_path):
    return lambda *arguments: run_cli("build", *arguments, "--data-dir", tmp_path / "data")


def test_build_reuses_dataset_until_overwrite(tmp_path, mirror_server, mirror_directory, run_build):
    dataset_directory = tmp_path / "data/rb_d4rl_mujoco/hopper-medium-v2"
    assert 'tfds.load("rb_d4rl_mujoco/hopper-medium-v2:1.0.0"' in run_build("hopper-medium-v2").stdout
    expected_metadata = {"environment": "hopper", "ref_min_score": -20.272305, "ref_max_score": 3234.3}
    assert rb.open(dataset_directory).metadata.items() >= expected_metadata.items()
    assert "already built" in run_build("rb_d4rl_mujoco", "--variant", "hopper-medium-v2").stdout
    assert run_build("hopper-medium-v2", "--source", mirror_directory / HOPPER_FILE).exit_code == 2
    assert "Wrote" in run_build("hopper-medium-v2", "--overwrite", "--workers", 2).stdout
    assert mirror_server.requested_paths == [f"/{HOPPER_FILE}"]

    (tmp_path / "bad.hdf5").write_text("<html>")
    assert run_build("hopper-medium-v2", "--overwrite", "--source", tmp_path / "bad.hdf5").exit_code == 1
    assert rb.verify(mirror_directory / HOPPER_FILE, dataset_directory)
    assert [path.name for path in dataset_directory.iterdir()] == ["1.0.0"]


def test_build_reports_url_and_mirror_option_on_404(tmp_path, mirror_server, mirror_directory, run_build):
    (mirror_directory / f"{CARTPOLE_PREFIX}-00001-of-00003").unlink()
    cli_result = run_build(RWRL_VARIANT)
    assert cli_result.exit_code == 1
    assert cli_result.stderr.startswith(f"error: {mirror_server.url}/{CARTPOLE_PREFIX}-00001-of-00003: ")
    assert "404" in cli_result.stderr and "--mirror" in cli_result.stderr
    with pytest.raises(rb.DataError, match="404"):
        tfds.load(RWRL_VARIANT, data_dir=tmp_path / "data")
    assert not list((tmp_path / "data").rglob("dataset_info.json"))


@pytest.mark.parametrize("sends_content_length", [True, False])
@pytest.mark.parametrize(
    ("name", "file"), [("hopper-medium-v2", HOPPER_FILE), (RWRL_VARIANT, f"{CARTPOLE_PREFIX}-00002-of-00003")]
)
def test_build_reports_and_deletes_truncated_download(
    mirror_server, mirror_directory, run_build, name, file, sends_content_length
):
    mirror_server.truncated_paths, mirror_server.sends_content_length = [f"/{file}"], sends_content_length
    cli_result = run_build(name)
    assert cli_result.exit_code == 1
    assert cli_result.stderr.startswith(f"error: {mirror_server.url}/{file}: ")
    assert "truncated" in cli_result.stderr
    mirror_server.truncated_paths = []
    assert run_build(name).exit_code == 0


def test_catalog_builder_reads_local_copies_without_download(tmp_path, mirror_server, mirror_directory, monkeypatch):
    builder_options = [
        {"mirror": mirror_directory},
        {"mirror": (mirror_directory / HOPPER_FILE).parent},
        {"source": mirror_directory / HOPPER_FILE},
        {},
    ]
    monkeypatch.setenv("RLDS_BUILDERS_MIRROR", str(mirror_directory))
    for index, options in enumerate(builder_options):
        builder = tfds.builder("rb_d4rl_mujoco/hopper-medium-v2", data_dir=tmp_path / str(index), **options)
        builder.download_and_prepare()
        assert rb.verify(mirror_directory / HOPPER_FILE, builder.data_dir)
    assert not mirror_server.requested_paths


def test_build_reports_file_missing_from_mirror(mirror_directory, run_build):
    cli_result = run_build("hopper-expert-v2", "--mirror", mirror_directory)
    assert cli_result.exit_code == 1
    assert "hopper_expert-v2.hdf5: the file is missing" in cli_result.stderr
    assert "--source" in run_build(RWRL_VARIANT, "--mirror", (mirror_directory / CARTPOLE_PREFIX).parent).stderr
    assert run_build(RWRL_VARIANT, "--source", (mirror_directory / CARTPOLE_PREFIX).parent).exit_code == 0


def test_build_stores_shard_subset_as_separate_config(tmp_path, mirror_server, mirror_directory, run_build):
    assert f"{RWRL_VARIANT}_shards_0+2:1.0.0" in run_build(RWRL_VARIANT, "--shards", "2,0").stdout
    assert len(mirror_server.requested_paths) == 2
    episode_counts = {"_shards_0+2": 2, "_shards_1": 1, "": 3}
    for suffix, episode_count in episode_counts.items():
        assert len(tfds.load(RWRL_VARIANT + suffix, split="train", data_dir=tmp_path / "data")) == episode_count
    assert "already built" in run_build(RWRL_VARIANT, "--shards", "0-2").stdout
    assert len(mirror_server.requested_paths) == 3


def test_catalog_builder_keeps_settings_after_pickling(tmp_path, mirror_directory):
    builder = tfds.builder(RWRL_VARIANT, data_dir=tmp_path / "data", mirror=mirror_directory, shards=1)
    unpickled_builder = pickle.loads(pickle.dumps(builder))
    assert (unpickled_builder.data_dir, unpickled_builder._mirror) == (builder.data_dir, mirror_directory)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hopper-medium"], "Did you mean rb_d4rl_mujoco/hopper-medium-v"),
        (["rb_rlu_atari"], "Specify a variant"),
        (["hopper-medium-v2", "--shards", "0"], "is one file"),
        (["Carnival_run_1", "--shards", "49"], "from 0 to 48"),
        (["hopper-medium-v2", "--mirror", "a", "--source", "b"], "not both"),
        (["absent.yaml"], "no such file"),
    ],
)
def test_build_rejects_invalid_arguments(run_build, arguments, message):
    cli_result = run_build(*arguments)
    assert cli_result.exit_code == 2
    assert message in cli_result.stderr


def test_build_does_not_import_tensorflow(tmp_path, mirror_directory):
    script = (
        "import sys; from tests.support.cli_runner import run_cli\n"
        "print(run_cli('build', 'hopper-medium-v2', '--data-dir', sys.argv[1]).exit_code, 'tensorflow' in sys.modules)"
    )
    assert run_python(script, tmp_path / "data") == "0 False\n"


def test_list_prints_catalog_variants_and_built_datasets(tmp_path, mirror_directory, run_build):
    names = [line.split()[0] for line in run_cli("list").stdout.splitlines()]
    assert names == [
        builder_class.FAMILY.format_full_name(variant)
        for builder_class in rlds_builders.catalog.list_builder_classes()
        for variant in builder_class.FAMILY.variants
    ]
    pong_lines = run_cli("list", "pong").stdout.splitlines()
    assert len(pong_lines) == 5
    assert pong_lines[0].endswith("atari_episodes_ordered/Pong/run_1 (50 shards)")
    assert run_cli("list", "no_such_name").exit_code == 2
    run_build("hopper-medium-v2")
    assert "hopper-medium-v2" in run_cli("list", (tmp_path / "data").as_uri()).stdout


def test_build_with_beam_writes_identical_shards(tmp_path, mirror_directory, run_build):
    pytest.importorskip("apache_beam")
    shard_contents_by_run = []
    for flags in ([], ["--beam", "--runner=FnApiRunner", "--overwrite"]):
        assert run_build(RWRL_VARIANT, *flags).exit_code == 0
        shard_contents_by_run.append(
            [path.read_bytes() for path in sorted((tmp_path / "data" / RWRL_VARIANT).rglob("*.tfrecord-*"))]
        )
    assert len(shard_contents_by_run[0]) == 3
    assert shard_contents_by_run[0] == shard_contents_by_run[1]
