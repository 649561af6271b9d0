"""`mircaps sources`: the 13 with their local state, and a test of every link."""

import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version

from mircaps_core.arguments import Names, one_or_many
from mircaps_core.catalogue import IN_PAPER, SourceFacts
from mircaps_core.folder.files import names_in
from mircaps_core.folder.store import MANIFEST, Folder, Root, find_root, read_folder
from mircaps_core.printable import Printable, counted, table_lines
from mircaps_core.progress import format_bytes
from mircaps_fetch.fetching.outcome import Holdings, holdings_of
from mircaps_fetch.fetching.request import fetched, source_names
from mircaps_fetch.hosts import Check, Client, check
from mircaps_fetch.release.check import ReleaseLayout
from mircaps_fetch.release.finding import RECORD
from mircaps_fetch.sources import SOURCES


@dataclass(frozen=True)
class SourceStatus:
    facts: SourceFacts
    # How its own host is reached, and roughly how many bytes that brings.
    access: str
    size: int | None
    state: str
    holdings: Holdings


@dataclass(frozen=True)
class LinkReport(Printable):
    """As text it is fit to paste into a bug report: it holds no key, signed link or local path."""

    release: Check
    # What the release holds, a line each.
    findings: list[str]
    # By source, then by route: a later route is a fallback.
    links: dict[str, list[list[Check]]]

    @property
    def failed(self) -> list[str]:
        """The release if it was not understood, and the sources that no route reaches."""
        dead = [
            name
            for name, routes in self.links.items()
            if all(any(result.status == "failed" for result in route) for route in routes)
        ]
        return ["the release"] * (self.release.status != "ok") + dead

    def lines(self) -> Iterator[str]:
        today = datetime.now(UTC).date()
        lines = [f"mircaps {version('mircaps')}, Python {platform.python_version()}, {platform.system()}, {today}"]
        lines += ["", "release", f"  {self.release}", *(f"    {finding}" for finding in self.findings)]
        for name, routes in self.links.items():
            lines += [name, *(f"  {'fallback, ' * bool(at)}{each}" for at, own in enumerate(routes) for each in own)]
        return ("".join(filter(str.isprintable, line)) for line in lines)


@dataclass(frozen=True)
class SourceListing(Printable):
    statuses: list[SourceStatus]
    # With each source's homepage, terms and citation.
    in_full: bool
    # Only with `check`.
    links: LinkReport | None

    def lines(self) -> Iterator[str]:
        if self.links:
            yield from self.links.lines()
            return
        rows = [["Source", "Licence of the images", "Images", "Size", "From", "Own host", "Here"]]
        for status in self.statuses:
            facts, images = status.facts, status.holdings.images
            licence = facts.licence.removeprefix("LicenseRef-")
            if licence == "unknown":
                licence = "none stated" if facts.restricted else "one for each image"
            rows.append(
                [
                    facts.name,
                    licence + " *" * facts.needs_consent,
                    f"{facts.paper.images:,}",
                    format_bytes(status.size) if status.size else "unknown",
                    "release" if facts.released else "own host",
                    status.access,
                    status.state + f", {counted(images, 'image')}" * bool(images),
                ]
            )
        yield from table_lines(rows, right=(2, 3))
        yield "\n* Needs your consent to its terms. Images: the paper's count. Size: what its own host sends, roughly."
        for status in self.statuses if self.in_full else ():
            yield f"\n{status.facts.title}: {status.facts.homepage}\n{status.facts.terms}\n{status.facts.citation}"


def sources(sources: Names = None, *, check: bool = False, root: Root = None) -> SourceListing:
    """List the paper's sources with licence, size, access and local state.

    Args:
        sources: Only these, each with its homepage, terms and citation. By default all 13.
        check: Test every link and the release's layout, within a minute. The result's `links` tells what `failed`.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
    """
    names = one_or_many(sources)
    if check:
        return SourceListing([], in_full=False, links=check_sources(names))
    return SourceListing(list_sources(names, root=root), in_full=bool(names), links=None)


def list_sources(sources: Iterable[str] = (), *, root: Root = None) -> list[SourceStatus]:
    """The paper's sources (by default all 13), and how each stands in the folder. It uses no network."""
    folder = read_folder(root) if (find_root(root) / MANIFEST).is_file() else None
    return [
        SourceStatus(
            SOURCES[name].facts,
            SOURCES[name].access,
            SOURCES[name].size,
            _state(folder, name) if folder else "not fetched",
            holdings_of(folder, name) if folder else Holdings(),
        )
        for name in source_names(sources)
    ]


def check_sources(sources: Iterable[str] = (), *, seconds: float = 55) -> LinkReport:
    """Test the links of these sources and the release's layout within `seconds`, without downloading the data."""
    chosen = tuple(SOURCES[name] for name in source_names(sources))
    released = [source for source in chosen if source.name in IN_PAPER] or [SOURCES[IN_PAPER[0]]]
    layout = ReleaseLayout(RECORD.site, RECORD.record, sources=tuple(released))
    hosts = [host for source in chosen for route in source.routes for host in route.hosts]
    results = iter(check(Client(), [layout, *hosts], seconds=seconds))
    release = next(results)
    links = {source.name: [[next(results) for _ in route.hosts] for route in source.routes] for source in chosen}
    return LinkReport(release, list(layout.findings), links)


def _state(folder: Folder, name: str) -> str:
    entry = folder.manifest.sources.get(name)
    if entry and entry.kind == "user":
        return "name taken by your own source"
    if state := fetched(entry):
        return "fetched" if state.complete else "incomplete"
    return "begun" if entry or names_in(folder.root / "downloads" / name) else "not fetched"
