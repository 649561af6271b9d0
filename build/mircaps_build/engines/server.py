"""HTTP to an OpenAI-compatible server: where it is, and bounded retries."""

import ipaddress
import os
import random
import re
import socket
import threading
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import requests

from mircaps_build.engines.interface import KEY_VARIABLE
from mircaps_core.errors import MircapsError

_ATTEMPTS = 6
_TIMEOUT = (10, 600)  # seconds to connect, and to answer from the back of a full queue
_LONGEST_PAUSE = 60
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}


@dataclass(frozen=True)
class Address:
    url: str
    host: str
    on_this_machine: bool

    @classmethod
    def parse(cls, endpoint: str) -> Self:
        """The URL is rebuilt from the parts that were judged, so no other parser can read another host into it."""
        problem = MircapsError(
            "The endpoint is not a plain http or https address. Write it as http://localhost:8000/v1, with no "
            f"user name or query, and put a key in the variable {KEY_VARIABLE}."
        )
        try:
            parts = urlsplit(endpoint.strip() if "://" in endpoint else f"http://{endpoint.strip()}")
            name, port = parts.hostname or "", parts.port
        except ValueError:
            raise problem from None
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:\[\]-]+", parts.netloc) or parts.query:
            raise problem
        # Servers print the address they listen on, and people paste it.
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
        host = (f"[{name}]" if ":" in name else name) + (f":{port}" if port is not None else "")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return cls(f"{parts.scheme}://{host}{path}", host, _is_loopback(name))


def _is_loopback(name: str) -> bool:
    """No name but localhost counts: what another resolves to can change between the check and the request."""
    try:
        addresses = [found[4][0] for found in socket.getaddrinfo(name, None)] if name == "localhost" else [name]
        return all(ipaddress.ip_address(address).is_loopback for address in addresses)
    except (ValueError, OSError):
        return False


class RequestFailed(Exception):
    """One request got no answer. `status` is None when no response came."""

    def __init__(self, cause: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.status, self.retry_after = status, retry_after


class Server:
    def __init__(self, address: Address, first_pause: float, key_variable: str) -> None:
        self.address, self._first_pause, self._key_variable = address, first_pause, key_variable
        self._key = os.environ.get(key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise MircapsError(f"{key_variable} holds a space or an unusual character. Set it to the key alone.")

    def session(self) -> requests.Session:
        """For one thread."""
        session = requests.Session()
        # A proxy from the environment would carry a local server's images off this machine.
        session.trust_env = not self.address.on_this_machine
        session.auth = self._authorise
        return session

    def call(self, session: requests.Session, path: str, body: Any, cancelled: threading.Event) -> dict[str, Any]:
        """Raises RequestFailed, or MircapsError where no other request could fare better."""
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self.call_once(session, path, body)
            except RequestFailed as failed:
                pause = max(failed.retry_after, self._first_pause * 2**attempt * random.uniform(1, 1.5))
                if failed.status not in {None, *_PASSING_STATUSES} or cancelled.wait(min(pause, _LONGEST_PAUSE)):
                    raise
        return self.call_once(session, path, body)

    def call_once(self, session: requests.Session, path: str, body: Any) -> dict[str, Any]:
        url, method = self.address.url + path, "GET" if body is None else "POST"
        try:
            response = session.request(method, url, json=body, timeout=_TIMEOUT, allow_redirects=False)
        except requests.RequestException as error:
            raise RequestFailed(f"no response ({type(error).__name__})") from None
        status = response.status_code
        if 300 <= status < 400:
            raise MircapsError(
                f"{url} redirects elsewhere (status {status}), and images never follow a redirect. "
                "Give the server's final address as the endpoint."
            )
        if status in (401, 403):
            raise MircapsError(
                f"{url} refused access (status {status}). Put its key in the variable {self._key_variable}."
            )
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if status == 200 and isinstance(answer, dict):
            return answer
        if status == 200:
            raise RequestFailed("the response was not a JSON object")
        wait = response.headers.get("Retry-After", "")
        cause = f"status {status}: {self._message(answer or response.text)}"
        raise RequestFailed(cause, status, float(wait) if wait.isdecimal() else 0)

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _message(self, body: Any) -> str:
        """Servers nest their message differently, and some quote the request, key and image included."""
        for field in ("error", "message", "detail"):
            if isinstance(body, dict):
                body = body.get(field, body)
        text = re.sub(r"base64,[\w+/=]+", "base64,...", str(body))
        return " ".join((text.replace(self._key, "<key>") if self._key else text).split())[:300]
