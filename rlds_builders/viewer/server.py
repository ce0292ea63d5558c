"""The HTTP server for one app: its page, static files and routes."""

import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from string import Template

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from rlds_builders.errors import Error, UsageError, import_extra
from rlds_builders.storage.text_encoding import encode_text_lossy
from rlds_builders.viewer.access_control import AccessControlMiddleware, is_loopback

_PACKAGE = resources.files("rlds_builders")
_ASSET_DIRECTORIES = ("inspection/report", "viewer/pages")
_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    ("Content-Security-Policy", _CONTENT_SECURITY_POLICY),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Referrer-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
]
_WILDCARD_ADDRESSES = ("0.0.0.0", "::")


class AppServer(uvicorn.Server):
    """Serves `routes` and an HTML page that loads the script named `page`.

    The constructor binds the socket. Requests are handled once the server runs.
    """

    def __init__(self, page: str, routes: Sequence[BaseRoute], host: str = "127.0.0.1", port: int = 0) -> None:
        import_extra("websockets", "web")  # Uvicorn would import it only when the server runs.
        token = secrets.token_urlsafe(24)
        html = Template((_PACKAGE / "viewer/pages/app.html").read_text("utf-8")).substitute(page=page)
        mount = Mount(
            f"/{token}",
            routes=[_create_static_route("/", html.encode(), "text/html"), *_create_asset_routes(), *routes],
        )
        app = Starlette(
            routes=[mount], exception_handlers={Error: _create_error_response, OSError: _create_error_response}
        )
        logging_options = {"log_level": "warning", "access_log": False, "server_header": False, "proxy_headers": False}
        # Disable WebSocket compression, because frames are already compressed.
        options = {"ws": "websockets-sansio", "ws_per_message_deflate": False, "lifespan": "off", "headers": _HEADERS}
        # Uvicorn's default logging config would close all of the program's handlers, including absl's stream.
        protected_app = AccessControlMiddleware(app, token, host)
        config = uvicorn.Config(protected_app, log_config=None, **logging_options, **options)  # type: ignore[arg-type]
        super().__init__(config)
        self._socket, self._host = _create_listener(host, port), host
        hostname = socket.gethostname() if host in _WILDCARD_ADDRESSES else f"[{host}]" if ":" in host else host
        self.url = f"http://{hostname}:{self._socket.getsockname()[1]}/{token}/"

    @property
    def startup_message(self) -> str:
        lines = [f"Open {self.url}", "Press Ctrl-C to stop."]
        warning = "Anyone on the network who has this URL can use it, and traffic is not encrypted."
        return "\n".join(lines if is_loopback(self._host) else [*lines, warning])

    def run_until_stopped(self) -> None:
        with suppress(KeyboardInterrupt):
            self.run([self._socket])

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Also shut down gracefully on SIGHUP, unless it is ignored, as under nohup.

        Uvicorn handles SIGINT and SIGTERM.
        """
        can_handle_sighup = sys.platform != "win32" and threading.current_thread() is threading.main_thread()
        with super().capture_signals():
            if not can_handle_sighup or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
                yield
                return
            previous_handler = signal.signal(signal.SIGHUP, self.handle_exit)
            try:
                yield
            finally:
                signal.signal(signal.SIGHUP, previous_handler)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UsageError(f"Cannot listen on {host}, port {port}: {cause}. Pass another --host or --port.") from None
    # Without TCP_NODELAY, a small frame is delayed by 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _create_asset_routes() -> list[Route]:
    """Return one route per script and style sheet, so that a request path is never used as a file path."""
    return [
        _create_static_route(f"/{directory}/{file.name}", file.read_bytes(), media_type)
        for directory in _ASSET_DIRECTORIES
        for file in (_PACKAGE / directory).iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    ]


def _create_static_route(url_path: str, content: bytes, media_type: str) -> Route:
    async def send_content(request: Request) -> Response:
        return Response(content, media_type=media_type)

    return Route(url_path, send_content)


def _create_error_response(request: Request, error: Exception) -> Response:
    return PlainTextResponse(encode_text_lossy(str(error)), 400 if isinstance(error, UsageError) else 500)
