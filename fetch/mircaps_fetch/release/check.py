"""The release's layout, tested without downloading it."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mircaps_core.errors import MircapsError
from mircaps_core.printable import counted
from mircaps_core.progress import format_bytes
from mircaps_core.report import Report
from mircaps_fetch.download_cache import DownloadCache, Downloads
from mircaps_fetch.hosts import Client, Invenio
from mircaps_fetch.hosts.remote_file import fit_to_show
from mircaps_fetch.release.finding import Finder, ReleaseFiles
from mircaps_fetch.release.paper import LEVELS, read_release_file
from mircaps_fetch.release.regions import JoinSettings
from mircaps_fetch.sources.declaration import Source
from mircaps_fetch.tree import Member, file_member

_START_BYTES = 4096
_FILES_SHOWN = 40
# Zenodo allows 60 requests a minute, and the directory of each zip takes three.
_SOURCES_WITH_HEADERS_READ = 2


@dataclass(frozen=True)
class ReleaseLayout(Invenio):
    """Its `test` adds to `findings` as it goes, so that they outlast a failure or the deadline."""

    sources: tuple[Source, ...] = ()
    findings: list[str] = field(default_factory=list)

    def test(self, client: Client) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            downloads = Downloads(client, Path(scratch, "downloads"), listing_only=True)
            finder, cache = Finder(None, downloads), DownloadCache(downloads, "check", Report())

            def find(_: Client, source: Source) -> ReleaseFiles | MircapsError:
                try:
                    return finder.find(source.facts, cache, images=False)
                except MircapsError as error:
                    return error

            results = client.map(find, self.sources, workers=4)
            if not finder.top and isinstance(results[0], MircapsError):
                raise results[0]
            self.findings.extend(f"file {file.path} ({format_bytes(file.size)})" for file in finder.top[:_FILES_SHOWN])
            found = [result for result in results if isinstance(result, ReleaseFiles)]
            for source, result in zip(self.sources, results, strict=True):
                self.findings.append(f"{source.name}: {_describe(result, scratch)}")
            understood = [
                self._read_header(cache, member, level, Path(scratch))
                for files in found[:_SOURCES_WITH_HEADERS_READ]
                for member, level in zip((files.captions, files.region_captions), LEVELS, strict=True)
                if member
            ]
        outcome = f"the captions of {len(found)} of {counted(len(results), 'source')} were found"
        if len(found) < len(results) or not all(understood):
            raise MircapsError(f"{outcome}, and headers understood: {sum(understood)} of {len(understood)}")
        return outcome

    def _read_header(
        self, cache: DownloadCache, member: Member, level: Literal["image", "region"], scratch: Path
    ) -> bool:
        start = cache.start_of(member, _START_BYTES)
        (scratch / member.name).write_bytes(start.rpartition(b"\n")[0] if len(start) == _START_BYTES else start)
        lines = " / ".join(fit_to_show(line) for line in start.decode(errors="replace").splitlines()[:2])
        self.findings.append(f"{member.name} starts: {lines}")
        try:
            rows = read_release_file(file_member(scratch / member.name), level, JoinSettings())
        except MircapsError as error:
            self.findings.append(f"  not understood: {error}")
            return False
        self.findings.append(f"  read as: {', '.join(f'{key}={name}' for key, name in rows.headers.items())}")
        return True


def _describe(result: ReleaseFiles | MircapsError, scratch: str) -> str:
    if isinstance(result, MircapsError):
        return " ".join(str(result).replace(scratch, "").split())
    tables = [member.name for member in (result.captions, result.region_captions, *result.metadata) if member]
    return f"{', '.join(tables)}; {counted(len(result.images), 'image')}, {counted(len(result.labels), 'label file')}"
