"""A real S3 server on loopback. `.ci/start-s3` starts one and prints the value for RLDS_BUILDERS_S3_ENDPOINT."""

import os
import uuid
from contextlib import suppress
from urllib.parse import urlsplit

import fsspec.config
import pytest

BUCKET = "tests"


@pytest.fixture
def s3(monkeypatch):
    """The URL of an empty directory. In this process and its children, `s3://` connects only to the test server."""
    endpoint = os.environ.get("RLDS_BUILDERS_S3_ENDPOINT")
    if not endpoint:
        pytest.skip("RLDS_BUILDERS_S3_ENDPOINT is not set to an S3 server: see .ci/start-s3")
    assert urlsplit(endpoint).hostname == "127.0.0.1", "the tests talk only to loopback"
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    # fsspec reads the environment only on import.
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    s3fs.S3FileSystem.clear_instance_cache()

    filesystem = s3fs.S3FileSystem(skip_instance_cache=True)
    with suppress(FileExistsError):
        filesystem.mkdir(BUCKET)
    directory = f"{BUCKET}/{uuid.uuid4().hex}"
    yield f"s3://{directory}"
    for file in filesystem.find(directory):
        filesystem.rm_file(file)  # `rm` would treat brackets in a name as a pattern.
    s3fs.S3FileSystem.clear_instance_cache()
