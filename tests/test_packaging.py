import configparser
import os
import subprocess
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.cli_runner import ROOT, run_python
from tests.support.optional_dependencies import WITHOUT_EXTRAS


def list_files(directory):
    return {
        path.relative_to(directory)
        for path in directory.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    }


def test_build_includes_every_package_file(tmp_path):
    run_python("import setuptools; setuptools.setup()", "build_py", "--build-lib", tmp_path, cwd=ROOT)
    installed_directory = tmp_path / "rlds_builders"
    assert list(tmp_path.iterdir()) == [installed_directory]
    assert list_files(installed_directory) == list_files(ROOT / "rlds_builders")


def test_checkout_has_no_symbolic_links():
    """With `core.symlinks=false`, Git's default on Windows, a link is checked out as a text file."""
    listing = subprocess.run(["git", "ls-files", "--stage"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("not a Git checkout")
    assert [line for line in listing.stdout.splitlines() if line.startswith("120000")] == []


def read_requirements():
    """Return the requirements on this platform, by extra. Those of the base install have the key ""."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines_by_extra = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
    requirements_by_extra = {
        extra_name: map(Requirement, lines.strip().splitlines()) for extra_name, lines in lines_by_extra.items()
    }
    return {
        extra_name: [
            requirement for requirement in extra_requirements if not requirement.marker or requirement.marker.evaluate()
        ]
        for extra_name, extra_requirements in requirements_by_extra.items()
        if extra_name not in ("test", "test-torch", "lint", "docs")
    }


def get_lower_bounds(extra_requirements):
    return {
        requirement.name: Version(specifier.version)
        for requirement in extra_requirements
        for specifier in requirement.specifier
        if specifier.operator in (">=", "==")
    }


def test_requirements_have_lower_bounds():
    for extra_requirements in read_requirements().values():
        assert get_lower_bounds(extra_requirements).keys() == {requirement.name for requirement in extra_requirements}


@pytest.mark.skipif("RLDS_BUILDERS_LOWEST" not in os.environ, reason="for the environment that .ci/lowest makes")
def test_lowest_environment_has_lower_bound_versions():
    """The resolver silently raises a version that another package constrains, which would leave its bound untested."""
    for extra_name in ["", *os.environ["RLDS_BUILDERS_LOWEST"].split(",")]:
        bounds = get_lower_bounds(read_requirements()[extra_name])
        assert {name: Version(version(name)) for name in bounds} == bounds


def test_package_help_and_completion_work_without_extras():
    code = """
import inspect, pydoc, rlcompleter
import rlds_builders as rb
assert "RLDS" in pydoc.render_doc(rb)
assert {"convert", "record", "RldsBuilder"} < dict(inspect.getmembers(rb)).keys()
assert "rb.EpisodeWriter(" in rlcompleter.Completer({"rb": rb}).attr_matches("rb.E")
try:
    rb.EnvloggerBackend
except rb.UsageError as error:
    print(error)
"""
    assert "`envlogger` extra" in run_python(WITHOUT_EXTRAS + code)
