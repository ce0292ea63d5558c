"""Files that users own or edit: rewriting one preserves its permissions, and parsing one rejects duplicate keys."""

import os
import stat

import pytest

import rlds_builders as rb
from rlds_builders.storage.paths import write_atomically
from rlds_builders.storage.strict_json import DuplicateKeyError, parse_json
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_counter_source


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def shared_file(tmp_path):
    """A file of mode 0640 in a group other than the user's primary one."""
    (path := tmp_path / "shared").touch()
    other_groups = {os.getegid() + 1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not other_groups:
        pytest.skip("the user has no second group")
    os.chown(path, -1, min(other_groups))
    path.chmod(0o640)
    return path


def test_write_atomically_preserves_group_before_first_write(shared_file):
    group_id = shared_file.stat().st_gid
    with write_atomically(shared_file) as file:
        file_stat = os.fstat(file.fileno())
        file.write(b"new")
    assert (stat.S_IMODE(file_stat.st_mode), file_stat.st_gid) == (0o640, group_id)
    assert (get_mode(shared_file), shared_file.stat().st_gid, shared_file.read_bytes()) == (0o640, group_id, b"new")


def test_write_atomically_denies_group_access_if_chown_fails(shared_file, monkeypatch):
    def reject_chown(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "chown", reject_chown)
    with write_atomically(shared_file) as file:
        file.write(b"new")
    assert get_mode(shared_file) == 0o600


def test_inspect_html_preserves_mode_and_symlink(tmp_path):
    (target := tmp_path / "report.html").touch(0o600)
    (link := tmp_path / "link.html").symlink_to(target)
    rb.inspect(make_counter_source(), html=link)
    assert (link.is_symlink(), get_mode(target), "Dataset report" in target.read_text()) == (True, 0o600, True)


@pytest.mark.parametrize(("command", "flags"), [("inspect", ["--csv"]), ("init", [])])
def test_inspect_csv_and_init_follow_symlink_and_never_overwrite(tmp_path, command, flags):
    dataset_path = rb.convert(make_counter_source(), tmp_path / "count").path
    (link := tmp_path / "link").symlink_to(target := tmp_path / "target")
    assert run_cli(command, dataset_path, *flags, link).exit_code == 0
    assert (link.is_symlink(), "episode" in target.read_text()) == (True, True)
    target.write_text("edited")
    assert (run_cli(command, dataset_path, *flags, link).exit_code, target.read_text()) == (2, "edited")


def test_parse_json_rejects_only_duplicate_key_with_different_values():
    assert parse_json('{"a": {"b": [1]}, "a": {"b": [1]}}', "file") == {"a": {"b": [1]}}
    with pytest.raises(DuplicateKeyError, match=r"file: the key 'a\.1\.b' appears twice"):
        parse_json('{"a": [0, {"b": 1, "c": 2, "b": 3}]}', "file")


def test_open_rejects_duplicate_key_in_lerobot_info(tmp_path):
    info_path = rb.convert(make_counter_source(), tmp_path / "export", "lerobot", fps=10).path / "meta/info.json"
    info_path.write_text(info_path.read_text().replace("{", '{"fps": 30,', 1))
    with pytest.raises(rb.DataError, match=r"info\.json: the key 'fps' appears twice"):
        rb.open(tmp_path / "export")


def test_convert_rejects_duplicate_key_in_config(tmp_path):
    (config_path := tmp_path / "config.yaml").write_text("exclude: [0]\nexclude: [1]\n")
    with pytest.raises(rb.UsageError, match="line 2: duplicate key exclude, first defined on line 1"):
        rb.convert(make_counter_source(), tmp_path / "out", config=config_path)
