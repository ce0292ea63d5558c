import shutil
import uuid

import fsspec
import pytest

import rlds_builders as rb
from tests.support.datasets import make_counter_source, make_random_source


@pytest.fixture(params=["directory", "memory", "s3"])
def remote_url(request, tmp_path):
    """An empty location on each storage type: a local directory, fsspec's memory file system, and an S3 bucket."""
    if request.param == "s3":
        yield request.getfixturevalue("s3")
    elif request.param == "memory":
        yield f"memory://{uuid.uuid4().hex}"
        fsspec.filesystem("memory").store.clear()
    else:
        (tmp_path / "shared").mkdir()
        yield str(tmp_path / "shared")


@pytest.fixture(scope="session")
def template_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    rb.convert(make_counter_source(), root / "count")
    rb.convert(make_random_source(), root / "other" / "count")
    rb.convert(make_counter_source(), root / "count.hdf5", to="d4rl")
    for index in range(3):
        rb.convert(make_random_source(seed=index), root / "parts" / f"part [{index}].hdf5", to="d4rl")
    return root


@pytest.fixture
def local_directory(template_directory, tmp_path):
    """A directory with the RLDS datasets `count` and `other/count`, the D4RL file `count.hdf5`, and more in `parts`."""
    return shutil.copytree(template_directory, tmp_path / "local")
