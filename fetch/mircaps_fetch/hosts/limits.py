"""How hard each host may be pressed. All threads of the process share one gate per host."""

import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime


@dataclass(frozen=True)
class HostLimits:
    """At most `connections` at once and, where the host has such a rule, `requests` in any `seconds`."""

    connections: int
    requests: int | None = None
    seconds: float = 60


# A key also covers its subdomains; the first match counts.
_LIMITS = {
    "zenodo.org": HostLimits(4, requests=60),
    "data.caltech.edu": HostLimits(4, requests=60),
    "api.figshare.com": HostLimits(1, requests=1, seconds=1),
    "ndownloader.figshare.com": HostLimits(4, requests=60),
    "huggingface.co": HostLimits(8, requests=500, seconds=300),
    "google.com": HostLimits(4),
    "ox.ac.uk": HostLimits(4),
    "amazonaws.com": HostLimits(32),
    "images.cocodataset.org": HostLimits(32),
    "storage.googleapis.com": HostLimits(16),
}
_OTHER_HOSTS = HostLimits(8)
MOST_CONNECTIONS = max(limits.connections for limits in _LIMITS.values())


def limits_of(host: str) -> HostLimits:
    return next((limits for name, limits in _LIMITS.items() if f".{host}".endswith(f".{name}")), _OTHER_HOSTS)


class Gate:
    def __init__(self, limits: HostLimits) -> None:
        self.connections = threading.Semaphore(limits.connections)
        self._limits = limits
        self._lock = threading.Lock()
        self._starts: deque[float] = deque(maxlen=limits.requests or 0)
        self._closed_until = 0.0
        self._host_counts_for_us = False

    def book(self) -> float:
        """Book the next request, and give the seconds until it may start."""
        with self._lock:
            now = time.monotonic()
            start = max(now, self._closed_until)
            if len(self._starts) == self._limits.requests and not self._host_counts_for_us:
                start = max(start, self._starts[0] + self._limits.seconds)
            self._starts.append(start)
            return start - now

    def learn(self, status: int, headers: Mapping[str, str]) -> None:
        """Hold every thread back when a reply says that the allowance is spent."""
        remaining = _number(headers.get("X-RateLimit-Remaining"))
        with self._lock:
            self._host_counts_for_us |= remaining is not None
            wait = None
            if status == 429:
                wait = asked_wait(headers)
            # The other connections may each have a request under way that this count does not include.
            elif remaining is not None and remaining < self._limits.connections:
                wait = _seconds_to_reset(headers)
            if wait:
                self._closed_until = max(self._closed_until, time.monotonic() + wait)


_gates: dict[tuple[str, str], Gate] = {}


def gate_of(host: str, mirror: str) -> Gate:
    return _gates.setdefault((host, mirror), Gate(limits_of(host)))


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The pause that a refusal asks for. Zenodo sends Retry-After with good replies too, so check the status first."""
    retry_after = headers.get("Retry-After", "")
    if (seconds := _number(retry_after)) is not None:
        return seconds
    try:
        return max(0, parsedate_to_datetime(retry_after).timestamp() - _host_time(headers))
    except ValueError:
        return _seconds_to_reset(headers)


def _seconds_to_reset(headers: Mapping[str, str]) -> float | None:
    if hub_style := re.search(r"\bt=(\d+)", headers.get("RateLimit", "")):
        return float(hub_style[1])
    reset = _number(headers.get("X-RateLimit-Reset"))
    if reset is None:
        return None
    is_unix_time = reset > 1e9
    return max(0, reset - _host_time(headers)) if is_unix_time else reset


def _host_time(headers: Mapping[str, str]) -> float:
    """The host's clock, because the user's may be hours off."""
    try:
        return parsedate_to_datetime(headers.get("Date", "")).timestamp()
    except ValueError:
        return time.time()


def _number(text: str | None) -> float | None:
    return float(text) if text and re.fullmatch(r"\d+(\.\d+)?", text) else None
