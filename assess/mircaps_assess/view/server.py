"""A web server for one person's browser. It listens on loopback, and knows no files: only its site's named routes."""

import errno
import os
import re
import secrets
import sys
import threading
import traceback
import webbrowser
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import parse_qs

import msgspec

from mircaps_core.errors import MircapsError, explained
from mircaps_core.printable import Printable

T = TypeVar("T")
Query = Mapping[str, list[str]]

# Any port, because an SSH tunnel may change it. No other name: its owner could point it here (DNS rebinding).
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    # Each page has a policy of its own besides.
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Response(NamedTuple):
    body: bytes
    content_type: str = "application/json"
    cache: str = "no-store"


class Refused(MircapsError):
    """A request that gets an error, with a message for the person who made it."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Site:
    """Routes by name; the page itself is named "". `reads` answer GET and change nothing. `writes` take JSON."""

    reads: Mapping[str, Callable[[Query], Response]]
    writes: Mapping[str, Callable[[bytes], Response]] = field(default_factory=dict)
    largest_body: int = 16_384
    on_close: Callable[[], None] = lambda: None


def json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content))


def html_response(page: str) -> Response:
    return Response(page.encode(), "text/html; charset=utf-8")


def jpeg_response(image: bytes) -> Response:
    return Response(image, "image/jpeg", "private, max-age=60")


def decoded(body: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(HTTPStatus.BAD_REQUEST, f"That is not {what}: {error}") from None


def parameter(query: Query, name: str, default: str = "") -> str:
    return query.get(name, [default])[0]


class LocalServer(Printable):
    """Serves on a background thread until it is closed. `url` ends in a random key, without which nothing is served.

    The key shuts out other users of the machine, who can reach its loopback ports too.
    """

    def __init__(self, site: Site, port: int = 0, *, browser: bool = False) -> None:
        try:
            self._server = _Server(site, port)
        except (OSError, OverflowError) as error:
            taken = getattr(error, "errno", None) == errno.EADDRINUSE
            raise MircapsError(
                f"Port {port} cannot be used: {'it is taken' if taken else error}. Give another, or leave it out."
            ) from None
        self.url = f"http://127.0.0.1:{self._server.server_port}/{self._server.key}/"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True)
        self._thread.start()
        if browser and _has_screen():
            threading.Thread(target=webbrowser.open, args=(self.url,), daemon=True).start()

    def lines(self) -> list[str]:
        return [f"Open {self.url} in a browser."]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        """Block until Ctrl-C, or until another thread closes the server."""
        while self._thread.is_alive():
            self._thread.join(0.5)

    def close(self) -> None:
        self._server.closed = True
        self._server.shutdown()
        self._server.server_close()
        self._server.site.on_close()


def _has_screen() -> bool:
    """Without one, `webbrowser` would start a text browser over the terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, site: Site, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.site, self.key, self.closed = site, secrets.token_urlsafe(12), False

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Browsers drop the images of a page that was left.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        status = HTTPStatus.OK
        try:
            response = self._answer()
        except Exception as error:  # without an answer, the page would say that the command has ended
            if not isinstance(error, MircapsError | OSError):
                traceback.print_exc()
            status = error.status if isinstance(error, Refused) else HTTPStatus.INTERNAL_SERVER_ERROR
            message = str(error) if isinstance(error, Refused) else explained(error)
            response = Response(message.encode(errors="replace"), "text/plain; charset=utf-8")
        self.send_response(status)
        headers = {"Content-Type": response.content_type, "Cache-Control": response.cache, **_HEADERS}
        if status != HTTPStatus.OK:
            # An unread body would otherwise be taken for the next request.
            headers["Connection"] = "close"
        for name, value in {**headers, "Content-Length": str(len(response.body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Addresses hold the key, so none is logged."""

    def _answer(self) -> Response:
        if self.server.closed:
            raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, "The mircaps command has ended. Start it again.")
        host = self.headers.get("Host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            raise Refused(HTTPStatus.FORBIDDEN, "This page is served to 127.0.0.1 and localhost only.")
        path, _, query = self.path.partition("?")
        key, slash, route = path[1:].partition("/")
        if not (slash and secrets.compare_digest(key.encode(), self.server.key.encode())):
            raise Refused(HTTPStatus.FORBIDDEN, "Open the whole address that the mircaps command printed.")
        site = self.server.site
        if self.command == "GET" and route in site.reads:
            return site.reads[route](parse_qs(query))
        if self.command == "POST" and route in site.writes:
            if self.headers.get("Origin") != f"http://{host}" or self.headers.get_content_type() != "application/json":
                raise Refused(HTTPStatus.FORBIDDEN, "Only this server's own page may write.")
            length = self.headers.get("Content-Length", "")
            if not (length.isdecimal() and len(length) < 10 and int(length) <= site.largest_body):
                raise Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"A request may hold {site.largest_body:,} bytes.")
            return site.writes[route](self.rfile.read(int(length)))
        raise Refused(HTTPStatus.NOT_FOUND, "There is no such page.")
