"""Loading YAML files into strict models."""

import pytest

from rlds_builders.configuration.yaml_files import StrictModel, load_yaml
from rlds_builders.errors import UsageError


class CameraModel(StrictModel):
    size: tuple[int, int] | None = None
    mirrored: bool = False


class RigModel(StrictModel):
    name: str = ""
    rate: float = 0
    cameras: dict[str, CameraModel] = {}  # noqa: RUF012


def load_rig(directory, content):
    path = directory / "rig.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_yaml(path, RigModel)


@pytest.mark.parametrize("text", ["no", "1.10", "1.5", "010", "12:30", "2024-01-02", "7", "größer"])
def test_load_yaml_preserves_ambiguous_scalars_as_text(tmp_path, text):
    assert load_rig(tmp_path, f"name: {text}").name == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_yaml_reads_windows_encodings_and_line_endings(tmp_path, encoding):
    text = "name: größer\r\nrate: 1e-3\r\ncameras:\r\n  top: &a {mirrored: yes}\r\n  side: {<<: *a, size: [2, 3]}\r\n"
    cameras = {"top": CameraModel(mirrored=True), "side": CameraModel(mirrored=True, size=(2, 3))}
    assert load_rig(tmp_path, text.encode(encoding)) == RigModel(name="größer", rate=0.001, cameras=cameras)


def test_load_yaml_returns_defaults_for_empty_file(tmp_path):
    assert load_rig(tmp_path, "# nothing\n") == RigModel()


ALIAS_BOMB_YAML = "a0: &a0 [x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(25)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\nrate: 1\nname: b", "rig.yaml, line 3: duplicate key name, first defined on line 1"),
        ("cameras:\n  top:\n    mirored: true", r"line 3: cameras.top.mirored: unknown key. Did you mean mirrored\?"),
        ("zzz: 1", "line 1: zzz: unknown key. The keys are: name, rate, cameras"),
        ("name: a\nrate: fast", "line 2: rate: expected a valid number.*found 'fast'"),
        ("cameras:\n\ttop: {}", "line 2: .*not tabs"),
        ("rate: 1\nname:\N{NO-BREAK SPACE}a\ncameras: {}", "no-break spaces"),
        ("name:a", "a space after the colon"),
        ("name: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
        ("name: größer".encode("cp1252"), "expected UTF-8"),
        ("name: &a [*a]", "at most 32 levels"),
        pytest.param("name: " + "[" * 2000, "32 levels", id="deep"),
        pytest.param(ALIAS_BOMB_YAML, "200,000 values", id="aliases"),
    ],
)
def test_load_yaml_errors_name_location_and_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load_rig(tmp_path, content)
