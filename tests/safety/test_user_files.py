"""No command modifies or deletes a file that it did not write, whatever the file's location and name."""

import os
import random
import stat

import pytest

import rlds_builders as rb
from rlds_builders.building import commit
from rlds_builders.storage.directory_listing import list_files_recursively
from rlds_builders.storage.paths import as_path
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_random_source
from tests.support.flat_files import make_flat_arrays, save_arrays
from tests.support.formats import (
    WRITABLE_FORMATS,
    get_dataset_name,
    get_format_flags,
    get_required_options,
    write_dataset,
)

# Pairs of a directory name with special characters, and another name that it matches as a pattern or a URL.
PATTERN_LIKE_DIRECTORIES = [
    ("run[1]", "run1"),
    ("r*", "run"),
    ("a?c", "abc"),
    ("größe #1 100%", "größe "),
    ("{a,b}", "a"),
]
USER_FILE_NAMES = [
    *("checkpoints/model.pt", "notes [draft].txt", "*", ".env", ".git/HEAD", "index/mine.npy", "data/mine.json"),
    *("data-train.tfrecord-00000.bak", "data/99/part-0.arrow", "dataset_statistics_1.json", "é/ü #.txt"),
]


@pytest.fixture(params=["local", "s3"])
def storage_root(request, tmp_path):
    return tmp_path / "root" if request.param == "local" else as_path(request.getfixturevalue("s3"))


def write_user_file(path):
    if isinstance(path, os.PathLike):
        path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"mine")
    return path


def read_directory_files(directory):
    return {str(file): file.read_bytes() for file in list_files_recursively(directory)}


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
@pytest.mark.sweep
def test_write_commands_preserve_user_files(tmp_path, storage_root, format):
    rng = random.Random(format + type(storage_root).__name__)
    pattern_name, matched_name = rng.choice(PATTERN_LIKE_DIRECTORIES)
    source_path, other_source_path = (
        write_dataset(make_random_source(seed=seed), tmp_path / str(seed), format) for seed in (1, 2)
    )
    pushed_path = rb.push(other_source_path, tmp_path / "shared" / get_dataset_name(format)).path
    write_dataset(make_random_source(seed=3), storage_root / matched_name, format)
    matched_files = read_directory_files(storage_root / matched_name)
    target = write_dataset(make_random_source(), storage_root / pattern_name, format)
    sibling_names = [f"{target.name}{suffix}" for suffix in (".partial", ".lock", "2/x", "[1]")] + [
        f".{target.name}.partial/mine"
    ]
    user_files = [write_user_file(target.parent / name) for name in sibling_names]
    write_flags = [*get_format_flags(format), "--overwrite"]
    commands = [
        ["convert", source_path, target, *write_flags],
        ["filter", source_path, target, "--min-length", 2, *write_flags],
        ["split", source_path, target, "train=50%", "val=50%", *write_flags],
        ["merge", source_path, other_source_path, target, *write_flags],
        *[["append", source_path, target], ["pull", pushed_path, target, "--overwrite"]]
        * isinstance(storage_root, os.PathLike),
        ["push", source_path, target, "--overwrite"],
    ]
    for command in commands:
        assert (cli_result := run_cli(*command)).exit_code == 0, cli_result.output
    assert rb.verify(source_path, target)
    for command in commands if target.is_dir() else ():
        user_files.append(write_user_file(target / (name := rng.choice(USER_FILE_NAMES))))
        initial_files, cli_result = read_directory_files(target), run_cli(*command)
        if "up to date" not in cli_result.output and "was pushed" not in cli_result.output:
            assert cli_result.exit_code == 2, cli_result.output
            assert any(repr(user_name) in cli_result.stderr for user_name in USER_FILE_NAMES), (name, cli_result.stderr)
        assert read_directory_files(target) == initial_files
    for command in (
        ["inspect", source_path, "--html", write_user_file(storage_root / pattern_name / "page.html")],
        ["init", source_path, tmp_path / "1"],
    ):
        assert run_cli(*command).exit_code == 2
    assert [file.read_bytes() for file in [*user_files, storage_root / pattern_name / "page.html"]] == [b"mine"] * (
        len(user_files) + 1
    )
    assert read_directory_files(storage_root / matched_name) == matched_files


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
@pytest.mark.sweep
def test_pull_and_list_treat_glob_characters_literally(tmp_path, storage_root, format):
    dataset_path, other_path = (
        write_dataset(make_random_source(seed=seed), tmp_path / str(seed), format) for seed in (1, 2)
    )
    rb.push(other_path, storage_root / "run1" / get_dataset_name(format))
    url = rb.push(dataset_path, storage_root / "run[1]" / get_dataset_name(format)).path
    assert rb.verify(
        dataset_path,
        rb.pull(storage_root / "run[1]" / get_dataset_name(format), tmp_path / "got" / get_dataset_name(format)),
    )
    assert run_cli("list", storage_root / "run[1]").stdout.split()[0] == str(url)


def test_convert_preserves_file_created_during_build(tmp_path):
    target = write_dataset(make_random_source(), tmp_path, "rlds")

    def execute_after_creating_file(function, items, description):
        write_user_file(target / "checkpoints/model.pt")
        yield from enumerate(map(function, items))

    write_dataset(make_random_source(seed=1), tmp_path, "rlds", overwrite=True, executor=execute_after_creating_file)
    assert rb.verify(make_random_source(seed=1), target)
    assert (target / "checkpoints/model.pt").read_bytes() == b"mine"


def test_convert_overwrite_ignores_and_preserves_ds_store(tmp_path):
    system_file = write_user_file(write_dataset(make_random_source(), tmp_path, "rlds") / ".DS_Store")
    write_dataset(make_random_source(seed=1), tmp_path, "rlds", overwrite=True)
    assert system_file.exists()


def test_episode_writer_widening_preserves_user_files(tmp_path):
    with rb.EpisodeWriter(tmp_path / "data") as writer:
        writer.add_episode({"observation": [0.0, 1.0], "action": [1]})
        user_files = [write_user_file(tmp_path / "data/1.0.0" / name) for name in USER_FILE_NAMES]
        writer.add_episode({"observation": [0.0, 1.0], "action": [1], "infos": {"new": [1, 2]}})
    assert "infos/new" in rb.open(tmp_path / "data").schema.steps
    assert all(file.read_bytes() == b"mine" for file in user_files)


def test_pull_overwrites_only_files_from_earlier_pull(tmp_path):
    (demo_directory := tmp_path / "demos").mkdir()
    for name in "ab":
        save_arrays(demo_directory / f"{name}.hdf5", make_flat_arrays([0, 1]))
    rb.pull(rb.push(demo_directory, tmp_path / "shared"), tmp_path / "got")
    (demo_directory / "b.hdf5").unlink()
    rb.push(demo_directory, tmp_path / "shared", overwrite=True)
    added_file = save_arrays(tmp_path / "got/c.hdf5", make_flat_arrays([0, 0, 1]))
    with pytest.raises(rb.UsageError, match=r"'c\.hdf5'\. Move"):
        rb.pull(tmp_path / "shared", tmp_path / "got", overwrite=True)
    added_file.unlink()
    rb.pull(tmp_path / "shared", tmp_path / "got", overwrite=True)
    assert os.listdir(tmp_path / "got") == ["a.hdf5"]


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
@pytest.mark.parametrize("operation", ["append", "overwrite"])
def test_append_and_overwrite_preserve_symlinks_and_permissions(tmp_path, format, operation):
    real_path = write_dataset(make_random_source(), tmp_path / "real", format)
    for file in list_files_recursively(real_path) or [real_path]:
        file.chmod(0o600)
    link = tmp_path / "links" / real_path.relative_to(tmp_path / "real")
    link.parent.mkdir(parents=True)
    link.symlink_to(real_path)
    new_source = make_random_source(seed=1)
    if operation == "append":
        rb.append(rb.Dataset(new_source), link)
    else:
        rb.convert(new_source, link, format, overwrite=True, **get_required_options(format))
    assert link.is_symlink()
    assert rb.open(real_path)[-1].steps["action"].tolist() == rb.Dataset(new_source)[-1].steps["action"].tolist()
    assert {stat.S_IMODE(file.stat().st_mode) for file in list_files_recursively(real_path) or [real_path]} == {0o600}


def test_convert_completes_interrupted_remote_replacement(s3, monkeypatch):
    write_dataset(make_random_source(), as_path(s3), "rlds")

    def delete_info_and_interrupt(old_files, new_files):
        info = next(file for file in old_files if file.name == "dataset_info.json")
        info.fs.rm_file(info.path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commit, "replace_remote_files", delete_info_and_interrupt)
        write_dataset(make_random_source(seed=1), as_path(s3), "rlds", overwrite=True)
    assert rb.verify(
        make_random_source(seed=1), write_dataset(make_random_source(seed=1), as_path(s3), "rlds", overwrite=True)
    )
