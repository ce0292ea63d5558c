import os
import subprocess
import sys
from importlib.util import find_spec

import h5py
import pytest
import tensorflow_datasets as tfds

import rlds_builders as rb
from rlds_builders import catalog
from rlds_builders.catalog.builder import CatalogBuilder
from rlds_builders.catalog.dataset_family import DatasetFamily
from rlds_builders.demo import write_demo
from tests.support import rl_unplugged as rlu
from tests.support.cli_runner import build_subprocess_env, run_cli
from tests.support.demos import write_aloha


@pytest.fixture
def write_family(tmp_path):
    directory = tmp_path / "my lab"
    directory.mkdir()
    write_demo(directory / "demo.hdf5")

    def write_yaml(text):
        (directory / "family.yaml").write_text(text)
        return directory / "family.yaml"

    return write_yaml


def test_register_family_with_one_local_file(tmp_path, mirror_server, write_family):
    path = write_family("name: custom_single\nfile: demo.hdf5\nversion: 2.1.0\noptions:\ndescription:\n")
    assert catalog.register(path) is catalog.register(path)
    _, info = tfds.load("custom_single", data_dir=tmp_path / "data", with_info=True)
    assert rb.verify(path.parent / "demo.hdf5", tmp_path / "data/custom_single/2.1.0")
    assert (info.full_name, mirror_server.requested_paths) == ("custom_single/2.1.0", [])
    with pytest.raises(rb.UsageError, match="already registered"):
        catalog.register(write_family("name: custom_single\nfile: other.hdf5\n"))


def test_build_creates_all_variants_with_family_defaults(tmp_path, write_family):
    path = write_family(
        "name: custom_variants\nfile: demo.hdf5\nenvironment: demo\nreference_scores: {demo: {min: 0, max: 1e3}}\n"
        "variants:\n  whole:\n  short: {options: {horizon: 2}}\n"
    )
    assert [line.split()[0] for line in run_cli("list", path).stdout.splitlines()] == [
        "custom_variants/whole",
        "custom_variants/short",
    ]
    assert run_cli("build", path, "--data-dir", tmp_path / "data").exit_code == 0
    full_dataset, short_dataset = (rb.open(tmp_path / "data/custom_variants" / name) for name in ("whole", "short"))
    assert len(full_dataset) < len(short_dataset) == len(rb.open(path.parent / "demo.hdf5", horizon=2))
    assert short_dataset.metadata["ref_max_score"] == 1000


def test_build_rejects_stale_dataset_after_yaml_change(tmp_path, write_family):
    old_builder_class = CatalogBuilder.create_family_class(
        DatasetFamily.from_yaml_file(write_family("name: custom_old\nfile: demo.hdf5\n")), __name__
    )
    old_builder_class(data_dir=tmp_path / "data").download_and_prepare()
    (tmp_path / "data/custom_old").rename(tmp_path / "data/custom_new")
    for file in (tmp_path / "data/custom_new/1.0.0").glob("*custom_old*"):
        file.rename(file.with_name(file.name.replace("custom_old", "custom_new")))
    info_file = tmp_path / "data/custom_new/1.0.0/dataset_info.json"
    info_file.write_text(info_file.read_text().replace("custom_old", "custom_new"))
    path = write_family("name: custom_new\nfile: demo.hdf5\noptions: {horizon: 2}\n")
    cli_result = run_cli("build", path, "--data-dir", tmp_path / "data")
    assert (cli_result.exit_code, "family.yaml changed" in cli_result.stderr) == (2, True)
    with pytest.raises(rb.UsageError, match="--overwrite"):
        tfds.load("custom_new", data_dir=tmp_path / "data")
    assert run_cli("build", path, "--data-dir", tmp_path / "data", "--overwrite").exit_code == 0
    episodes = tfds.load("custom_new", split="train", data_dir=tmp_path / "data")
    assert len(episodes) == len(rb.open(path.parent / "demo.hdf5", horizon=2))


@pytest.mark.parametrize("skip_bad", [False, True])
def test_build_explains_reader_options_and_reports_skipped_files(tmp_path, write_family, skip_bad):
    path = write_family(f"name: custom_skips_{skip_bad:d}\nfile: demos\noptions: {{skip-bad: {skip_bad}}}\n")
    write_aloha(path.parent / "demos").joinpath("episode_1.hdf5").write_text("cut")
    cli_result = run_cli("build", path, "--data-dir", tmp_path / "data")
    assert "episode_1.hdf5" in cli_result.output
    assert (cli_result.exit_code, "set it under `options`" in cli_result.stderr) == (int(not skip_bad), not skip_bad)


def test_catalog_builder_reads_shards_from_host_or_manual_directory(tmp_path, mirror_server, write_family, monkeypatch):
    monkeypatch.delenv("RLDS_BUILDERS_MIRROR")
    for shard_number in range(10):
        rlu.write_shard(
            mirror_server.directory / f"task/train-0000{shard_number}-of-00010", [rlu.make_control_record(shard_number)]
        )
    builder_class = catalog.register(
        write_family(f"name: custom_shards\nbase_url: {mirror_server.url}/\nfile: task/train\nshards: 10\n")
    )
    manual_builder = builder_class(data_dir=tmp_path / "manual", shards="3-4")
    manual_builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(manual_dir=mirror_server.directory)
    )
    assert (
        manual_builder.info.full_name,
        len(rb.open(manual_builder.data_dir)),
        mirror_server.requested_paths,
    ) == (
        "custom_shards/shards_3-4/1.0.0",
        2,
        [],
    )
    downloading_builder = builder_class(data_dir=tmp_path / "downloaded")
    downloading_builder.download_and_prepare()
    assert rb.verify(mirror_server.directory, downloading_builder.data_dir)


@pytest.mark.skipif(not find_spec("mlcroissant"), reason="the tfds command imports mlcroissant")
@pytest.mark.parametrize("registration", ["variable", "script"])
def test_tfds_build_command_finds_registered_family(tmp_path, write_family, registration):
    path = write_family("name: custom_cli\nfile: demo.hdf5\n")
    script = path.with_name("custom_cli.py")
    script.write_text(f"from rlds_builders.catalog import register\nregister({str(path)!r})\n")
    arguments = [script] if registration == "script" else ["custom_cli", "--imports", "rlds_builders.catalog"]
    environment_variables = {} if registration == "script" else {"RLDS_BUILDERS_CATALOG": str(path.parent)}
    command = [sys.executable, "-m", "tensorflow_datasets.scripts.cli.main", "build", *arguments]
    process = subprocess.run(
        [*command, "--data_dir", "data"],
        cwd=tmp_path,
        env=build_subprocess_env(**environment_variables),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert rb.verify(path.parent / "demo.hdf5", tmp_path / "data/custom_cli")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: locomotion\nfile: a", "TFDS already has a dataset named locomotion"),
        ("name: rb_rlu_atari\nfile: a", "already registered"),
        ("name: My Data\nfile: a", "line 1: name: expected lower-case"),
        ("name: a\nfile: a\nversion: 1.0", "line 3: version: expected three numbers"),
        ("name: a\nfile: a\nformat: d4rll", "line 3: format: There is no format"),
        ("name: a\nfiles: a", "Did you mean file"),
        ("name: a\nvariants: {b: {}}", "variants.b: the key `file` is missing"),
        ("name: a\nfile: a\nformat: d4rl\nshards: 2", "`shards` requires the format rl-unplugged"),
        ("name: a\nfile: a\nvariants: {../b: {}}", "expected a name of letters"),
        ("name: a\nfile: a\nvariants: {'b{x}': {}}", "uses {x}, which is not a key of for_each"),
        ("name: a\nfile: a\nvariants: {b: {for_each: {x: [1, 2]}}}", "b is declared twice"),
        ("name: a\nfile: a\nreference_scores: {b: {min: 0, max: 1}}", "no variant has that environment"),
        (f"name: a\nvariants: {{b: {{for_each: {{x: &n {list(range(99))}, y: *n, z: *n}}}}}}", "at most 10,000"),
    ],
)
def test_build_reports_invalid_family_yaml(tmp_path, write_family, text, message):
    cli_result = run_cli("build", write_family(text), "--data-dir", tmp_path / "data")
    assert cli_result.exit_code == 2
    assert "family.yaml" in cli_result.stderr and message in cli_result.stderr


@pytest.mark.parametrize("file", ["demo.hdf5", "."])
def test_build_rejects_stale_dataset_after_data_file_change(write_family, file):
    path = write_family(f"name: custom_replaced_{len(file)}\nfile: {file}\n")
    demo_file, data_directory = path.with_name("demo.hdf5"), path.with_name("data")
    assert run_cli("build", path, "--data-dir", data_directory).exit_code == 0
    assert "already built" in run_cli("build", path, "--data-dir", data_directory).stdout
    original_stat = demo_file.stat()
    with h5py.File(demo_file, "r+") as hdf5_file:
        hdf5_file["rewards"][0] = 12345
    os.utime(demo_file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert (
        f"was built before {demo_file.parent / file} changed"
        in run_cli("build", path, "--data-dir", data_directory).stderr
    )
    with pytest.raises(rb.UsageError, match="--overwrite"):
        tfds.load(catalog.register(path).name, data_dir=data_directory)
    assert run_cli("build", path, "--data-dir", data_directory, "--overwrite").exit_code == 0
    assert rb.open(data_directory / catalog.register(path).name)[0].steps["reward"][0] == 12345


def test_tfds_load_reads_dataset_after_source_is_deleted(tmp_path, write_family):
    path = write_family("name: custom_orphan\nfile: demo.hdf5\n")
    assert run_cli("build", path, "--data-dir", tmp_path / "data").exit_code == 0
    path.with_name("demo.hdf5").unlink()
    assert "train" in tfds.load("custom_orphan", data_dir=tmp_path / "data")


def test_build_overwrite_keeps_user_files(tmp_path, write_family):
    path = write_family("name: custom_kept\nfile: demo.hdf5\n")
    assert run_cli("build", path, "--data-dir", tmp_path / "data").exit_code == 0
    (model_file := tmp_path / "data/custom_kept/1.0.0/model.pt").write_text("weights")
    assert "model.pt" in run_cli("build", path, "--data-dir", tmp_path / "data", "--overwrite").stderr
    redownload_config = tfds.download.DownloadConfig(
        download_mode=tfds.GenerateMode.FORCE_REDOWNLOAD, try_download_gcs=False
    )
    with pytest.raises(rb.UsageError, match=r"model\.pt"):
        catalog.register(path)(data_dir=tmp_path / "data").download_and_prepare(download_config=redownload_config)
    assert model_file.read_text() == "weights"


def test_build_parses_quoted_number_and_reports_variant_of_invalid_option(tmp_path, write_family):
    path = write_family(
        'name: custom_typed\nfile: demo.hdf5\nvariants:\n  a: {options: {horizon: "2"}}\n  b: {options: '
        "{horizon: long}}\n"
    )
    cli_result = run_cli("build", path, "--data-dir", tmp_path / "data")
    assert f"{path}: variants.b: The option horizon must be an integer, not 'long'" in cli_result.stderr
    assert rb.verify(path.with_name("demo.hdf5"), tmp_path / "data/custom_typed/a")
    assert len(rb.open(tmp_path / "data/custom_typed/a")) == len(rb.open(path.with_name("demo.hdf5"), horizon=2))
