"""Access control: the server accepts only requests from its own pages, with the token of the URL that it printed."""

import ipaddress
import re
import secrets
import socket

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rlds_builders.storage.text_encoding import encode_text_lossy


class AccessControlMiddleware:
    """ASGI middleware that checks the Host and Origin headers, and that `token` is the first path component.

    The token is not a cookie, because browsers also send cookies to other servers on the same host.
    """

    def __init__(self, app: ASGIApp, token: str, host: str) -> None:
        self._app, self._token, self._host = app, token.encode(), host.lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection_reason = None if scope["type"] == "lifespan" else self._get_rejection_reason(scope)
        if rejection_reason is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse(rejection_reason, 403)(scope, receive, send)

    def _get_rejection_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._is_allowed_host(re.sub(r":\d+$", "", host).strip("[]").lower()):
            return f"The Host header does not name this server: got {host!r}. Open the URL that the command printed."
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return (
                "The Origin header does not match this server, which accepts only requests from its own pages. "
                f"Got {headers.get('origin')!r}; expected 'http://{host}'."
            )
        token = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(encode_text_lossy(token), self._token):
            return (
                "The URL's token is missing or incorrect. Open the full URL that the command printed; the token "
                "changes at each start."
            )
        return None

    def _is_allowed_host(self, hostname: str) -> bool:
        """Return whether `hostname` names this machine. Any other name may be a DNS rebinding attack."""
        if is_loopback(hostname) or hostname == self._host:
            return True
        return not is_loopback(self._host) and (
            hostname == socket.gethostname().lower() or _parse_ip_address(hostname) is not None
        )


def is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
