"""What all hosts share, the two that need no listing, and the test of their links."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import count
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from mircaps_core.errors import MircapsError
from mircaps_core.printable import first_few
from mircaps_core.progress import format_bytes
from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.link import Link
from mircaps_fetch.hosts.remote_file import Address, RemoteFile
from mircaps_fetch.hosts.replies import NeedsUser, Stopped

MOST_LISTINGS = 200
_FILES_AT_ONCE = 4
_FILES_TESTED = 6
_NAMES_SHOWN = 20

Status = Literal["ok", "needs you", "failed"]


@dataclass(frozen=True, kw_only=True)
class Host(ABC):
    """Files on some host. `size` and `checksum` pin a single file, and take precedence over what the host lists."""

    size: int | None = None
    checksum: str | None = None

    @property
    @abstractmethod
    def page(self) -> str:
        """Where a person finds these files."""

    @property
    def file_name(self) -> str:
        """The name of its one file, where the declaration gives it."""
        given = getattr(self, "name", "") or getattr(self, "match", "")
        return given if isinstance(given, str) else ""

    @abstractmethod
    def _list(self, client: Client) -> list[RemoteFile]: ...

    def files(self, client: Client) -> list[RemoteFile]:
        """The files as the host lists them now; never none."""
        try:
            files = self._list(client)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise MircapsError(
                f"The listing of {self.page} is not in the form that mircaps knows ({type(error).__name__}). "
                "Please report this. Until it is fixed, download the data with a browser and use that copy."
            ) from None
        if len({file.name for file in files}) < len(files):
            raise MircapsError(f"{self.page} lists two files under one name: {_names(files)}. Please report this.")
        if len(files) > 1 and (self.size or self.checksum):
            raise MircapsError(f"One file was expected at {self.page}, but found: {_names(files)}. Please report this.")
        return [
            replace(file, size=self.size or file.size, checksum=self.checksum or file.checksum, page=self.page)
            for file in files
        ]

    def test(self, client: Client) -> str:
        """List the files, ask for the first bytes of a few, and describe what was found."""
        files = replace(self, checksum=None).files(client)
        listed = files[0].checksum
        if self.checksum and listed and listed[:3] == self.checksum[:3] and listed != self.checksum:
            raise MircapsError(f"{files[0].name!r} is listed with {listed}, not the expected {self.checksum}.")
        files = [replace(file, checksum=self.checksum or file.checksum) for file in files]
        found = client.map(_test_file, files[:_FILES_TESTED], workers=_FILES_AT_ONCE)
        return "; ".join(found) + (f"; and {len(files) - len(found)} more listed" if len(files) > len(found) else "")


@dataclass(frozen=True)
class Http(Host):
    """A fixed, public URL, S3 included. The file is named by the end of the URL, unless `name` is given."""

    url: str
    name: str = ""

    @property
    def page(self) -> str:
        return self.url

    @property
    def file_name(self) -> str:
        return self.name or unquote(urlsplit(self.url).path.rpartition("/")[2])

    def _list(self, client: Client) -> list[RemoteFile]:
        return [RemoteFile(self.file_name, address=Address(self.url))]


@dataclass(frozen=True)
class Manual(Host):
    """A file that takes a browser. `steps` are what to do between opening `url` and saving the file."""

    url: str
    name: str
    steps: tuple[str, ...] = ()

    @property
    def page(self) -> str:
        return self.url

    def _list(self, client: Client) -> list[RemoteFile]:
        return [RemoteFile(self.name, steps=self.steps)]


def matching(files: Iterable[RemoteFile], patterns: str | tuple[str, ...], page: str) -> list[RemoteFile]:
    """The files whose path or base name fits a glob, in any letter case. Each glob must find one."""
    listed, chosen = list(files), set()
    for pattern in (patterns,) if isinstance(patterns, str) else patterns:
        found = {file.name for file in listed if _fits(file.name.lower(), pattern.lower())}
        if not found:
            raise MircapsError(
                f"{page} has no file like {pattern!r}. It lists: {_names(listed) or 'nothing'}. "
                "Its owner may have renamed or withdrawn it; please report this."
            )
        chosen |= found
    return [file for file in listed if file.name in chosen]


def all_pages(get_page: Callable[[int], list[Any]], page_size: int) -> list[Any]:
    """The items of pages 0, 1, 2 ... up to the first that is short, or that repeats because paging is ignored."""
    items: list[Any] = []
    for number in count():
        page = get_page(number)
        if not isinstance(page, list) or number >= MOST_LISTINGS:
            raise TypeError
        if page and page == items[: len(page)]:
            break
        items += page
        if len(page) < page_size:
            break
    return items


def listed_checksum(algorithm: str, digest: str | None) -> str | None:
    return f"{algorithm}:{digest.lower()}" if digest else None


def _fits(path: str, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in (path, path.rpartition("/")[2]))


def _names(files: list[RemoteFile]) -> str:
    return first_few([repr(file.name) for file in files], _NAMES_SHOWN)


def _test_file(client: Client, file: RemoteFile) -> str:
    if file.address is None:
        raise NeedsUser(f"{file.name} takes a browser, so the link was not tested.")
    if file.size == 0:
        return f"{file.name!r} (empty)"
    link = Link.probe(client, file.name, file.address)
    if None not in (file.size, link.size) and file.size != link.size:
        raise MircapsError(f"{file.name!r} has {link.size:,} bytes, not the expected {file.size:,}.")
    size = "size unknown" if link.size is None else format_bytes(link.size)
    checksum = file.checksum or link.checksum or "no checksum"
    return f"{file.name!r} ({size}, {'ranges' if link.ranges else 'no ranges'}, {checksum})"


@dataclass(frozen=True)
class Check:
    """As text it is one line, with no key, signed link or local path in it."""

    host: Host
    status: Status
    detail: str

    def __str__(self) -> str:
        return f"{self.status}: {self.host.page}: {self.detail}"


def check(client: Client, hosts: Sequence[Host], *, seconds: float = 50) -> list[Check]:
    """Test all at once, and give a result for each, in order, within `seconds`."""
    hasty = replace(client, attempts=2, timeout=min(client.timeout, 15), longest_wait=10)
    deadline = time.monotonic() + seconds

    def check_one(client: Client, host: Host) -> Check:
        limited = client.branch()

        def stop_at_deadline() -> bool:
            if time.monotonic() > deadline:
                limited.stop()
            return False

        try:
            [detail] = limited.map(lambda client, _: host.test(client), [None], workers=1, meanwhile=stop_at_deadline)
        except Stopped:
            client.raise_if_stopped()
            return Check(host, "failed", f"no answer within {seconds:g} s")
        except MircapsError as error:
            return Check(host, "needs you" if isinstance(error, NeedsUser) else "failed", " ".join(str(error).split()))
        return Check(host, "ok", detail)

    return hasty.map(check_one, hosts, workers=len(hosts))
