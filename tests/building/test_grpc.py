"""No process forks while gcsfs may have a gRPC channel open."""

import sys
from types import ModuleType

import fsspec
import pytest

from rlds_builders.building import process_pool
from rlds_builders.storage.paths import GCS_GRPC_MODULE, as_path


def test_get_process_context_does_not_fork_after_gcsfs_import(monkeypatch):
    monkeypatch.setattr(process_pool, "START_METHOD", "fork")
    monkeypatch.setitem(sys.modules, GCS_GRPC_MODULE, ModuleType(GCS_GRPC_MODULE))
    assert process_pool.get_process_context().get_start_method() == "loky"


@pytest.mark.parametrize(("setting", "expected_name"), [(None, "HttpClient"), ("true", "GrpcClient")])
def test_as_path_uses_grpc_client_only_on_request(monkeypatch, setting, expected_name):
    class HttpClient(fsspec.AbstractFileSystem):
        protocol = "gs"

    class GrpcClient(HttpClient):
        __module__ = GCS_GRPC_MODULE

    for name in ("gcsfs", "gcsfs.core"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["gcsfs.core"].GCSFileSystem = HttpClient
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", GrpcClient)
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)
    if setting:
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", setting)
    assert type(as_path("gs://bucket/data").fs).__name__ == expected_name
