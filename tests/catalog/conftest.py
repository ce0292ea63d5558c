import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typing_extensions import override


class MirrorRequestHandler(BaseHTTPRequestHandler):
    @override
    def do_GET(self):
        server = self.server
        server.requested_paths.append(self.path)
        file = server.directory / self.path.lstrip("/")
        if not file.is_file():
            self.send_error(404)
            return
        content = file.read_bytes()
        self.send_response(200)
        if server.sends_content_length:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content[: len(content) // 2] if self.path in server.truncated_paths else content)

    @override
    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def mirror_server(tmp_path, monkeypatch):
    """A loopback HTTP server for its `directory`. Every test uses it as the mirror, so none reaches a public host."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorRequestHandler) as server:
        server.directory, server.url = tmp_path / "host", f"http://127.0.0.1:{server.server_port}"
        server.requested_paths, server.truncated_paths, server.sends_content_length = [], [], True
        monkeypatch.setenv("RLDS_BUILDERS_MIRROR", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
