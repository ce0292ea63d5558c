"""The code blocks of each page run in order, in an empty directory."""

import os
import re
import sys
from pathlib import Path

import pytest

import rlds_builders as rb
from tests.support.cli_runner import ROOT, build_subprocess_env, run_python

PAGES = sorted((ROOT / "docs").glob("*.md"))
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
REFERENCE = sorted((ROOT / "docs/reference").glob("*.md"))
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
IN_LEROBOT = 'python title="In LeRobot\'s environment"'
BLOCK_AND_OUTPUT = re.compile(
    rf"^```(python|bash|{IN_LEROBOT})\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL
)
END_OF_OUTPUT = "\f"


def build_script(code_blocks):
    """Return one Python program for `code_blocks`, so that the Python blocks of a page share their variables."""
    lines = ["import subprocess"]
    for language, code in code_blocks:
        if language == "python":
            lines.append(code)
        else:
            program = ["bash", "-euc"] if language == "bash" else [os.environ["RLDS_BUILDERS_LEROBOT"], "-c"]
            lines.append(f"subprocess.run({[*program, code]!r}, check=True)")
    return "\n".join(lines)


def run_code_blocks(code_blocks, directory):
    (bin_directory := directory / "bin").mkdir()
    (bin_directory / "rlds-builders").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m rlds_builders "$@"\n')
    (bin_directory / "rlds-builders").chmod(0o755)
    path = os.pathsep.join([str(bin_directory), str(Path(sys.executable).parent), os.environ["PATH"]])
    (working_directory := directory / "work").mkdir()
    variables = build_subprocess_env(
        PATH=path, TFDS_DATA_DIR=str(directory / "tfds"), MINARI_DATASETS_PATH=str(directory / "minari")
    )
    return run_python(build_script(code_blocks), cwd=working_directory, env=variables)


def skip_unless_imports_are_available(text):
    # `rlds`, `envlogger` and `torch` are not available on every platform.
    for module in ("rlds", "envlogger", "torch"):
        if re.search(rf"^(import|from) {module}\b", text, re.MULTILINE):
            pytest.importorskip(module)


def compile_output_pattern(documented_output):
    """Return a pattern for `documented_output`.

    `...` matches any text, and sizes and PSNRs vary with encoder versions.
    """
    pattern = re.escape(documented_output).replace(re.escape("...\n"), ".*").replace(re.escape("..."), ".*")
    return re.compile(re.sub(r"\d+\\\.\d(?=\\ [kd]B)", r"[\\d.]+", pattern), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page_path for page_path in PAGES if BLOCK.search(page_path.read_text())], ids=lambda page: page.name
)
def test_docs_page_code_runs(tmp_path, page):
    skip_unless_imports_are_available(text := page.read_text())
    run_code_blocks(BLOCK.findall(text), tmp_path)


def make_guide_parameter(guide):
    return pytest.param(guide, id=guide.name, marks=[pytest.mark.integration] * (IN_LEROBOT in guide.read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("guide", list(map(make_guide_parameter, GUIDES)))
def test_docs_guide_prints_documented_output(tmp_path, guide):
    skip_unless_imports_are_available(text := guide.read_text())
    steps = BLOCK_AND_OUTPUT.findall(text)
    assert sum(bool(documented_output) for *_, documented_output in steps) == text.count("```text")
    if "RLDS_BUILDERS_LEROBOT" not in os.environ:
        steps = [step for step in steps if step[0] != IN_LEROBOT]
    code_blocks = []
    for language, code, documented_output in steps:
        code_blocks.append((language, f"! {code.strip()} 2>&1" if documented_output.startswith("error:") else code))
        code_blocks.append(("python", f"print(end={END_OF_OUTPUT!r}, flush=True)"))
    outputs = run_code_blocks(code_blocks, tmp_path).split(END_OF_OUTPUT)[:-1]
    for (*_, documented_output), actual_output in zip(steps, outputs, strict=True):
        assert not documented_output or compile_output_pattern(documented_output).fullmatch(actual_output), (
            actual_output
        )


def test_docs_reference_lists_every_public_name():
    text = "".join(page.read_text() for page in REFERENCE)
    assert set(re.findall(r"(?:^::: rlds_builders|`rb)\.(\w+)", text, re.MULTILINE)) >= {*rb.__all__} - {"__version__"}


@pytest.mark.slow
def test_readme_quick_start_loads_a_dataset(tmp_path):
    (_, command), _, loading_block = BLOCK.findall((ROOT / "README.md").read_text())
    after_installing = re.sub(r"\A.*?pip install [^&]*&&", "", command, flags=re.DOTALL)
    assert "40 episodes" in run_code_blocks([("bash", after_installing), loading_block], tmp_path).splitlines()[-1]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES, *GUIDES, *REFERENCE], ids=lambda page: page.name)
def test_docs_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        # `mkdocs build` generates and checks the reference's headings.
        if anchor and target.resolve() not in REFERENCE:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
