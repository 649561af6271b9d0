"""The bytes of one version of a remote file."""

import base64
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import chain

from mircaps_core.errors import MircapsError
from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.limits import limits_of
from mircaps_fetch.hosts.remote_file import Address
from mircaps_fetch.hosts.replies import HostReply, RangeRefused, Transient, take

# Enough to tell a web page from a file. HEAD would not do: a link signed for GET refuses it.
_PROBE_BYTES = 512
_SMALLEST_REQUEST = 256 << 10
_LARGEST_REQUEST = 64 << 20
_LARGEST_RATIONED_REQUEST = 512 << 20


@dataclass
class Link:
    """What a first small request showed. `checksum` is one that the host sent as a header."""

    name: str
    origin: Address
    # Where the redirects ended. Going straight there spares the origin's allowance, until the signature expires.
    direct: Address
    size: int | None
    ranges: bool
    validator: str | None
    checksum: str | None

    @classmethod
    def probe(cls, client: Client, name: str, address: Address) -> "Link":
        def attempt(client: Client) -> Link:
            with client.open(address, {"Range": f"bytes=0-{_PROBE_BYTES - 1}"}) as reply:
                reply.require(200, 206, 416)
                # Only an empty file has no first byte.
                if reply.status == 416 or not _file_start(reply, name)[0]:
                    raise MircapsError(f"{reply.answered.host} sent an empty reply for {name}. It was not saved.")
            span = _content_range(reply)
            ranges = span is not None and span[0] == 0 and not _is_packed(reply, name)
            size = span[1] if span and ranges else _length(reply, name)
            return cls(name, address, reply.answered, size, ranges, _validator(reply), _google_md5(reply))

        return client.retry(attempt)

    @property
    def connections(self) -> int:
        return limits_of(self.direct.host).connections

    @property
    def rationed(self) -> bool:
        """Whether the host counts requests, so that few large ones are better than many small ones."""
        return limits_of(self.direct.host).requests is not None

    def request_size(self, total: int) -> int:
        """The size that spreads `total` bytes evenly over the connections, in whole rounds."""
        largest = _LARGEST_RATIONED_REQUEST if self.rationed else _LARGEST_REQUEST
        rounds = total // (self.connections * largest) + 1
        return max(_SMALLEST_REQUEST, total // (self.connections * rounds) + 1)

    def read(self, client: Client, start: int, end: int) -> Generator[bytes, None, None]:
        """The bytes from `start` up to `end`. A broken transfer goes on from where it broke."""
        address, failures = self.direct, 0
        while start < end:
            headers = {"Range": f"bytes={start}-{end - 1}"} | ({"If-Range": self.validator} if self.validator else {})
            try:
                with client.open(address, headers) as reply:
                    if address != self.origin and reply.status in (400, 401, 403, 404, 410):
                        address = self.origin
                        continue
                    self._require_range(reply, start)
                    self.direct = reply.answered
                    asked_from = start
                    for chunk in reply.chunks(decode=False):
                        client.raise_if_stopped()
                        if start == end:
                            break
                        chunk = chunk[: end - start]
                        start, failures = start + len(chunk), 0
                        yield chunk
                    if start == asked_from:
                        raise Transient(f"{reply.answered.host} sent an empty range")
            except Transient as failure:
                address, failures = self.origin, failures + 1
                if start < end:
                    client.back_off(failure, failures)

    def read_whole(self, client: Client) -> Generator[bytes, None, None]:
        """One try at the whole file, without ranges."""
        with client.open(self.origin) as reply:
            reply.require(200)
            start, rest = _file_start(reply, self.name)
            if not start:
                raise Transient(f"{reply.answered.host} sent an empty reply")
            for chunk in chain([start], rest):
                client.raise_if_stopped()
                yield chunk

    def _require_range(self, reply: HostReply, start: int) -> None:
        reply.require(200, 206, 416)
        if reply.status == 200:
            _file_start(reply, self.name)
        # Some hosts ignore If-Range, so the validator is compared here as well.
        if _content_range(reply) != (start, self.size) or _validator(reply) not in (None, self.validator):
            raise RangeRefused(
                f"{self.name} changed on {self.origin.host} while it was being read, or the host stopped serving "
                "parts of it. Run the same command again."
            )


def _file_start(reply: HostReply, name: str) -> tuple[bytes, Iterator[bytes]]:
    chunks = reply.chunks(decode=reply.status == 200 and _is_packed(reply, name))
    start = take(chunks, _PROBE_BYTES + (reply.status == 206))  # One more drains a probe, and frees its connection.
    reply.refuse_page(name, start, chunks)
    return start, chunks


def _is_packed(reply: HostReply, name: str) -> bool:
    """Whether the host compressed the file on the way. Some label a stored .tar.gz so, and that must stay as it is."""
    return reply.headers.get("Content-Encoding", "identity") != "identity" and not name.endswith("gz")


def _content_range(reply: HostReply) -> tuple[int, int] | None:
    """The first byte sent and the size of the whole file."""
    found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
    return (int(found[1]), int(found[2])) if found and reply.status == 206 else None


def _length(reply: HostReply, name: str) -> int | None:
    length = reply.headers.get("Content-Length", "")
    return int(length) if reply.status == 200 and length.isdecimal() and not _is_packed(reply, name) else None


def _validator(reply: HostReply) -> str | None:
    etag = reply.headers.get("ETag")
    return etag if etag and not etag.startswith("W/") else reply.headers.get("Last-Modified")


def _google_md5(reply: HostReply) -> str | None:
    # An ETag is never taken for a hash: on S3 it is none for uploads in parts, nor for some encrypted ones.
    found = re.search(r"md5=([A-Za-z0-9+/]{22}==)", reply.headers.get("x-goog-hash", ""))
    return f"md5:{base64.b64decode(found[1]).hex()}" if found else None
