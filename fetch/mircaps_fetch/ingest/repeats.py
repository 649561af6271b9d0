"""Recognising an `add` that has been done already, so that a large input need not be read and merged again."""

import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version

import msgspec

from mircaps_core.folder.commit import commit
from mircaps_core.folder.files import as_json, names_in, replace_file
from mircaps_core.folder.store import Folder, digest
from mircaps_core.report import Report
from mircaps_fetch.ingest.pipeline import Summary, summarise
from mircaps_fetch.tree import Member

# A smaller source is read again within a second or so.
FEWEST_IMAGES = 1000


class _Finished(msgspec.Struct):
    key: str
    format: str
    counts: dict[str, int]


class LastAdd:
    """The same files, read in the same way into a source that is as they left it, would change nothing."""

    def __init__(self, folder: Folder, source: str, files: Iterable[Member], options: object) -> None:
        self._folder, self._source, self._path = folder, source, folder.work_dir(source) / "added.json"
        self._input = digest(version("mircaps"), [(each.path, each.stamp) for each in files], options)

    def repeated(self, report: Report) -> Summary | None:
        """The summary, if this is the last `add` once more."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            last = msgspec.json.decode(self._path.read_bytes(), type=_Finished)
            if self._source in self._folder.manifest.sources and last.key == self._key():
                report.counts.clear()
                report.counts.update(last.counts)
                report.notes.append("No file or option has changed since the last add.")
                return summarise(self._folder, self._source, last.format, report, commit(self._folder))
        return None

    def remember(self, summary: Summary) -> None:
        # A file that could not be read may be readable next time.
        if summary.images >= FEWEST_IMAGES and not any("unreadable" in reason for reason in summary.counts):
            replace_file(self._path, [as_json(_Finished(self._key(), summary.format, summary.counts))])

    def _key(self) -> str:
        """A second `add` also brings back an image whose file was deleted, or whose takedown was lifted."""
        folder, entry = self._folder, self._folder.source(self._source)
        takedowns = folder.list_path("excluded")
        on_disk = os.fsencode("/".join(sorted(names_in(folder.images_dir(self._source)))))
        listed_at = takedowns.exists() and takedowns.stat().st_mtime_ns
        return digest(self._input, entry.domain, entry.reading, entry.imported, on_disk, listed_at)
