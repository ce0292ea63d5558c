"""The server's access control. Every request goes to a loopback server that the test starts."""

import http.client
import logging
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import rlds_builders as rb
from rlds_builders.building.execution import SERIAL_EXECUTION
from rlds_builders.viewer.play_app import PlayApp
from rlds_builders.viewer.server import AppServer
from rlds_builders.viewer.view_app import ViewApp
from tests.support.browser import serve_app
from tests.support.datasets import make_counter_source


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("guarded")


@pytest.fixture(scope="module")
def server_url(data_directory):
    (data_directory / "private.txt").write_text("private")
    source = rb.open(rb.convert(make_counter_source(), data_directory / "count")).source
    with ViewApp(source, SERIAL_EXECUTION, is_check_enabled=False) as view_app:
        routes = [*view_app.routes, *PlayApp("CartPole-v1", data_directory / "played", {}).routes]
        with serve_app("view", routes) as url:
            yield urlsplit(url)


def get_status(server_url, path, method="GET", body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server_url.port)
    try:
        connection.request(method, path, body, headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_server_listens_on_loopback_and_accepts_same_origin(server_url):
    assert server_url.hostname == "127.0.0.1"
    assert get_status(server_url, server_url.path + "dataset", Origin=f"http://{server_url.netloc}") == 200
    assert get_status(server_url, server_url.path, Host="localhost:8000") == 200  # The Host header of an SSH tunnel.


def test_server_rejects_request_without_token(server_url):
    for prefix in ("/", "//", "/wrong/", "/%C3%A9/", server_url.path[:-2] + "/"):
        assert [get_status(server_url, prefix + suffix) for suffix in ("", "dataset", "viewer/pages/view.js")] == [
            403
        ] * 3


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://other.test"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1"}, {"Host": "a.test"}]
)
def test_server_rejects_cross_origin_request(server_url, data_directory, headers):
    assert get_status(server_url, server_url.path + "dataset", **headers) == 403
    assert (
        get_status(server_url, server_url.path + "episodes/0/marks", "PATCH", '{"verdict": "reject"}', **headers) == 403
    )
    assert not (data_directory / "count.marks").exists()


def test_websocket_requires_token_and_same_origin(server_url):
    game_url = f"ws://{server_url.netloc}{server_url.path}game"
    with connect(game_url, origin=f"http://{server_url.netloc}", proxy=None) as socket:
        assert "bindings" in socket.recv()
    for url, origin in ((game_url, "http://other.test"), (f"ws://{server_url.netloc}/game", None)):
        with pytest.raises(InvalidStatus, match="403"), connect(url, origin=origin, proxy=None):
            pass


def test_server_serves_no_files_outside_dataset(server_url, data_directory):
    private_paths = [
        "../private.txt",
        "episodes/..%2F..%2Fprivate.txt",
        str(data_directory / "private.txt"),
        "viewer/server.py",
    ]
    for path in (*private_paths, "viewer/pages/__init__.py", "episodes/3", "episodes/-1", "episodes/0/cameras/0/0"):
        assert get_status(server_url, server_url.path + path) == 404, path


def test_server_rejects_invalid_marks(server_url, data_directory):
    for body in ("", "[1]", '{"verdict": "maybe"}', '{"add_tags": ["late"], "step": 4}', '{"path": "x"}'):
        assert get_status(server_url, server_url.path + "episodes/0/marks", "PATCH", body) == 400, body
    assert not (data_directory / "count.marks").exists()


def test_server_reports_port_in_use(server_url):
    with pytest.raises(rb.UsageError, match=f"port {server_url.port}: .*--port"):
        AppServer("view", [], port=server_url.port)


def test_server_leaves_logging_handlers_open(tmp_path):
    handler = logging.FileHandler(tmp_path / "log")
    with serve_app("view", []):
        assert handler.stream
    handler.close()
