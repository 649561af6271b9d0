"""Failures, and what a reply means when it is not what was asked for."""

import html
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import requests
import urllib3

from mircaps_core.errors import MircapsError
from mircaps_fetch.hosts.limits import asked_wait
from mircaps_fetch.hosts.remote_file import Address, fit_to_show

LONGEST_PAGE = 1 << 20
_CHUNK = 1 << 20
_PAGE_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype\s+html|html|head|body|script|meta|title)\b", re.I)
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz")


class NeedsUser(MircapsError):
    """Nothing is broken, but the user must act: give a key, accept terms or use a browser."""


class Stopped(BaseException):
    """The work was told to stop. As with Ctrl-C, no handler of failures takes it for one."""


class RangeRefused(MircapsError):
    """A byte range was not served: the file changed, or the host stopped honouring ranges."""


class Transient(Exception):
    """A failure worth another try. `wait` is the pause in seconds that the host asked for."""

    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


@dataclass
class HostReply:
    """An open reply. `asked` is the request as made, and `answered` is where its redirects ended."""

    response: requests.Response
    asked: Address
    answered: Address

    @property
    def status(self) -> int:
        return self.response.status_code

    @property
    def headers(self) -> Mapping[str, str]:
        return self.response.headers

    def chunks(self, *, decode: bool = True) -> Iterator[bytes]:
        try:
            while chunk := self.response.raw.read1(_CHUNK, decode_content=decode):
                yield chunk
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise connection_failure(self.answered.host, error) from None

    def read(self, limit: int) -> bytes:
        return take(self.chunks(), limit)

    def require(self, *statuses: int) -> None:
        """Raise, in words for the user, unless the status is one of these."""
        host = self.answered.host
        if self.headers.get("x-amzn-waf-action") or (self.status == 202 and 202 not in statuses):
            raise NeedsUser(
                f"{host} answered {self.status} with no file: it blocks scripts with a browser check. "
                "Nothing was saved."
            )
        if self.status in statuses:
            return
        problem = f"{host} answered {self.status}{self.quote_body(body := self.read(LONGEST_PAGE))}"
        # An API that wants a login says so in JSON. A web page comes from the firewall in front of it.
        if self.status == 403 and host == self.asked.host and _PAGE_START.match(body):
            cause = ' for "unusual traffic"' * (b"unusual traffic" in body)
            raise NeedsUser(
                f"{problem}: it is turning away scripts from your network{cause}, which does not mean that the data "
                "is private. Nothing is lost. Wait an hour or two and run the same command again; it resumes."
            )
        if self.status in (408, 429) or self.status >= 500:
            raise Transient(problem, asked_wait(self.headers) if self.status in (429, 503) else None)
        if self.status in (400, 401, 403, 410) and host != self.asked.host:
            raise Transient(f"{problem}; its signed link may have expired")
        raise self._refusal(self.status, problem)

    def as_json(self, body: bytes) -> Any:
        try:
            content = json.loads(body)
        except (ValueError, RecursionError):
            raise MircapsError(
                f"{self.asked.host} sent {'a web page' if body else 'an empty reply'} in place of a listing"
                f"{self.quote_body(body)}. It may be down or blocking scripts; try again later."
            ) from None
        if self.status == 200:
            self.refuse_coded_error(body)
        return content

    def refuse_page(self, name: str, start: bytes, rest: Iterator[bytes]) -> None:
        """Raise if a body that begins with `start` is a web page or an error message, and not the file `name`."""
        if name.lower().endswith((".html", ".htm")):
            return
        first = start.lstrip()[:1]
        if _PAGE_START.match(start) or (first == b"<" and "html" in self.headers.get("Content-Type", "")):
            kind = "a web page"
        elif first in (b"<", b"{") and name.lower().endswith(_ARCHIVES):
            kind = "a message"
        else:
            return
        body = start + take(rest, LONGEST_PAGE)
        self.refuse_coded_error(body)
        raise MircapsError(
            f"{self.answered.host} sent {kind} in place of {name}{self.quote_body(body)}. It was not saved."
        )

    def refuse_coded_error(self, body: bytes) -> None:
        """Kaggle reports errors under status 200, as JSON with the true status in `code`."""
        content = _json_object(body)
        if isinstance(code := content.get("code"), int) and code >= 400:
            raise self._refusal(code, f"{self.answered.host} answered {code}{self.quote_body(body)}")

    def quote_body(self, body: bytes) -> str:
        """The title of a page or the message of a JSON error, in brackets; else nothing."""
        content = _json_object(body)
        error = content.get("error", content)
        if message := error.get("message") if isinstance(error, dict) else error:
            label, words = "message", str(message)
        elif title := re.search(r"<(title|message)>([^<]{1,4000})", body.decode(errors="replace"), re.I):
            label, words = title[1].lower(), html.unescape(title[2])
        else:
            return ""
        return f' ({label}: "{fit_to_show(words, self.asked, self.answered)}")'

    def _refusal(self, status: int, problem: str) -> MircapsError:
        if status in (401, 403) and self.asked.login_help:
            return NeedsUser(f"{problem}. {self.asked.login_help}")
        return MircapsError(f"{problem}. The link may have moved or been closed; please report this if it lasts.")


def _json_object(body: bytes) -> dict[str, object]:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def connection_failure(host: str, error: Exception) -> Exception:
    """Our own words for a network error, because the library's words include the URL."""
    text = f"{type(error).__name__} {error}"
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return MircapsError(
            f"The TLS certificate of {host} could not be verified. "
            "Behind a company proxy, point REQUESTS_CA_BUNDLE at its certificate."
        )
    reasons = {
        "ProxyError": f"the proxy did not connect to {host}",
        "NameResolutionError": f"the name {host} could not be resolved (is this machine online?)",
        "Timeout": f"{host} did not answer in time",
        "NewConnectionError": f"{host} could not be reached",
    }
    return Transient(next((words for sign, words in reasons.items() if sign in text), f"the link to {host} broke"))


def take(chunks: Iterator[bytes], at_least: int) -> bytes:
    """Whole chunks, until there are `at_least` bytes or no more."""
    taken = bytearray()
    while len(taken) < at_least and (chunk := next(chunks, b"")):
        taken += chunk
    return bytes(taken)
