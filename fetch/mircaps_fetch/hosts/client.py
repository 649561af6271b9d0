"""Requests, retries and threads, within each host's limits and stoppable at any moment."""

import logging
import os
import random
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from mircaps_core.errors import MircapsError
from mircaps_core.printable import counted
from mircaps_fetch.hosts.limits import MOST_CONNECTIONS, gate_of
from mircaps_fetch.hosts.remote_file import Address
from mircaps_fetch.hosts.replies import LONGEST_PAGE, HostReply, Stopped, Transient, connection_failure

MIRROR_VARIABLE = "MIRCAPS_MIRROR"
USER_AGENT = f"mircaps/{version('mircaps')} (dataset downloader; +https://arxiv.org/abs/2606.21419)"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_MOST_REDIRECTS = 10
_LONGEST_BACKOFF = 30
_LONGEST_LISTING = 64 << 20
_POLL_SECONDS = 0.05
_SECONDS_TO_TIDY_UP = 0.5
_SECONDS_WORTH_A_NOTICE = 10

Item = TypeVar("Item")
Result = TypeVar("Result")

_this_thread = threading.local()


def _hide_queries(record: logging.LogRecord) -> bool:
    """urllib3 logs every URL, and the query of a signed or secret link is a key."""
    if getattr(_this_thread, "sending", False):
        record.msg, record.args = re.sub(r"\?\S+", "?...", record.getMessage()), ()
    return True


logging.getLogger("urllib3.connectionpool").addFilter(_hide_queries)
logging.getLogger("urllib3.connection").addFilter(_hide_queries)


class _Session(requests.Session):
    def __init__(self) -> None:
        super().__init__()
        self.headers.update({"User-Agent": USER_AGENT, "Accept-Encoding": "identity"})
        # Without an auth of its own, requests would replace our Authorization with one from ~/.netrc.
        self.auth = lambda request: request
        for scheme in ("http://", "https://"):
            self.mount(scheme, requests.adapters.HTTPAdapter(pool_connections=32, pool_maxsize=4 * MOST_CONNECTIONS))

    def get_redirect_target(self, resp: requests.Response) -> None:
        """`Client.open` follows redirects, so that each hop passes its own host's gate."""


@dataclass(frozen=True)
class Client:
    """Make one for a command and share it between threads.

    With a `mirror`, `https://HOST/PATH` is requested as `MIRROR/HOST/PATH`, redirects included.
    `attempts` counts tries in a row that bring no data. A host that asks for a pause above `longest_wait` seconds
    is given up on. `sleep` replaces every pause.
    """

    mirror: str = field(default_factory=lambda: os.environ.get(MIRROR_VARIABLE, ""))
    attempts: int = 6
    timeout: float = 30
    longest_wait: float = 3700
    sleep: Callable[[float], None] | None = None
    _session: requests.Session = field(default_factory=_Session, repr=False)
    _stops: tuple[threading.Event, ...] = field(default_factory=lambda: (threading.Event(),), repr=False)

    def stop(self) -> None:
        """Make all work on this client, in every thread, raise `Stopped` within a moment."""
        self._stops[-1].set()

    def raise_if_stopped(self) -> None:
        if any(stop.is_set() for stop in self._stops):
            raise Stopped

    def branch(self) -> "Client":
        """A client that stops with this one, and can also be stopped alone."""
        return replace(self, _stops=(*self._stops, threading.Event()))

    def pause(self, seconds: float, reason: str) -> None:
        if seconds > self.longest_wait:
            raise MircapsError(f"{reason}, and asks for a pause of {seconds:,.0f} s. Try again after that.")
        if self.sleep:
            self.sleep(seconds)
            return
        if seconds > _SECONDS_WORTH_A_NOTICE:
            print(f"{reason}; waiting {seconds:,.0f} s.", file=sys.stderr, flush=True)
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.raise_if_stopped()
            time.sleep(min(left, _POLL_SECONDS))

    @contextmanager
    def holding(self, lock: "threading.Semaphore | threading.Lock") -> Iterator[None]:
        while not lock.acquire(timeout=_POLL_SECONDS):
            self.raise_if_stopped()
        try:
            yield
        finally:
            lock.release()

    def back_off(self, failure: Transient, failures: int) -> None:
        """Wait before the next try, or give up if `failures` in a row is too many."""
        if failures >= self.attempts:
            raise MircapsError(
                f"Gave up after {counted(failures, 'try')}: {failure}. Run the same command again later; it resumes."
            ) from None
        backoff = min(2 ** (failures - 1), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
        self.pause(max(backoff, failure.wait or 0), str(failure))

    def retry(self, attempt: Callable[["Client"], Result]) -> Result:
        def keep_trying(client: Client, _: None) -> Result:
            failures = 0
            while True:
                try:
                    return attempt(client)
                except Transient as failure:
                    failures += 1
                    client.back_off(failure, failures)

        return self.map(keep_trying, [None], workers=1)[0]

    def map(
        self,
        work: Callable[["Client", Item], Result],
        items: Sequence[Item],
        *,
        workers: int,
        meanwhile: Callable[[], bool] = lambda: False,
    ) -> list[Result]:
        """Run `work` on each item in threads; the first failure stops the rest and is raised.

        `meanwhile` is called over and over while waiting, and says whether it has more to do at once.
        The threads are daemons, so that Ctrl-C never waits for a silent socket.
        """
        branch, waiting = self.branch(), deque(enumerate(items))
        results: dict[int, Result] = {}
        failures: list[BaseException] = []

        def run() -> None:
            while not failures:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                try:
                    results[index] = work(branch, item)
                except BaseException as failure:
                    failures.append(failure)
                    branch.stop()

        threads = [threading.Thread(target=run, daemon=True) for _ in range(min(workers, len(items)))]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    self.raise_if_stopped()
                    thread.join(0 if meanwhile() else _POLL_SECONDS)
        except BaseException as failure:
            branch.stop()
            if isinstance(failure, KeyboardInterrupt):
                # A moment for the threads to note what has arrived and to take their bars off the terminal.
                deadline = time.monotonic() + _SECONDS_TO_TIDY_UP
                for thread in filter(threading.Thread.is_alive, threads):
                    thread.join(max(0, deadline - time.monotonic()))
            raise
        if failures:
            raise failures[0]
        return [results[index] for index in range(len(items))]

    @contextmanager
    def open(self, address: Address, headers: Mapping[str, str] | None = None) -> Iterator[HostReply]:
        """One try at a request, through its redirects. It holds one of the host's connections until closed."""
        hop = address
        for _ in range(_MOST_REDIRECTS):
            gate = gate_of(hop.host, self.mirror)
            with self.holding(gate.connections):
                if wait := gate.book():
                    self.pause(wait, f"{hop.host} limits the rate of requests")
                with self._send(hop, headers or {}) as response:
                    gate.learn(response.status_code, response.headers)
                    reply = HostReply(response, address, hop)
                    next_hop = _next_hop(reply)
                    if next_hop is None:
                        yield reply
                        return
            hop = next_hop
        raise MircapsError(f"{address.host} redirects in a circle, as a login page does. Try again later.")

    def _send(self, address: Address, headers: Mapping[str, str]) -> requests.Response:
        self.raise_if_stopped()
        url, headers = address.url, dict(headers)
        if self.mirror and not url.startswith(base := self.mirror.rstrip("/") + "/"):
            url = base + url.partition("://")[2]
        # A mirror elsewhere is a third party, so it gets no keys.
        trusted = not self.mirror or urlsplit(self.mirror).hostname in _LOOPBACK
        if address.authorization and trusted:
            headers["Authorization"] = address.authorization
        method = "GET" if address.post is None else "POST"
        body: Any = address.post
        _this_thread.sending = True
        try:
            return self._session.request(method, url, json=body, headers=headers, stream=True, timeout=self.timeout)
        except ValueError:
            raise MircapsError(
                f"The request to {address.host or 'a host'} could not be formed. "
                f"Look for stray characters in your key for it, and in {MIRROR_VARIABLE} if that is set."
            ) from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise connection_failure(address.host, error) from None
        finally:
            _this_thread.sending = False

    def get(self, address: Address, *statuses: int) -> tuple[HostReply, bytes]:
        """A small reply, read whole, with retries. Its status is 200 or one of `statuses`."""

        def attempt(client: Client) -> tuple[HostReply, bytes]:
            with client.open(address) as reply:
                reply.require(200, *statuses)
                body = reply.read(_LONGEST_LISTING)
            if len(body) >= _LONGEST_LISTING:
                raise MircapsError(f"{address.host} sent over 64 MiB in place of a listing. Please report this.")
            return reply, body

        return self.retry(attempt)

    def get_json(self, address: Address, *statuses: int) -> Any:
        reply, body = self.get(address, *statuses)
        return reply.as_json(body)


def _next_hop(reply: HostReply) -> Address | None:
    hop, link_in_page = reply.answered, reply.asked.link_in_page
    is_page = "html" in reply.headers.get("Content-Type", "") and "Content-Disposition" not in reply.headers
    if reply.response.is_redirect:
        reply.read(LONGEST_PAGE)  # A drained connection can be used again.
        link = reply.headers["Location"]
    elif link_in_page and is_page and reply.status in (200, 403):
        link = link_in_page(reply.read(LONGEST_PAGE).decode(errors="replace"))
    else:
        return None
    try:
        url = urljoin(hop.url, link)
    except ValueError:
        raise MircapsError(f"{hop.host} redirects to something that is not a link. Try again later.") from None
    same_origin = urlsplit(url)[:2] == urlsplit(hop.url)[:2]
    return replace(
        hop,
        url=url,
        authorization=hop.authorization if same_origin else None,
        post=hop.post if reply.status in (307, 308) else None,
    )
