"""Sources side by side: each is prepared on a thread, and ingested on the calling one, where Ctrl-C lands."""

import os
import queue
import sys
import textwrap
import threading
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from mircaps_core.catalogue import CATALOGUE, SourceFacts
from mircaps_core.errors import MircapsError, explained, full_disk_behind
from mircaps_core.folder.files import as_json, names_in, replace_file
from mircaps_core.folder.store import Folder
from mircaps_fetch.download_cache import DownloadCache, Downloads
from mircaps_fetch.fetching.outcome import Outcome, State, holdings_of
from mircaps_fetch.hosts import Client, NeedsUser
from mircaps_fetch.hosts.disk import read_note
from mircaps_fetch.ingest.pipeline import Summary

Accept = bool | Callable[[SourceFacts], bool]

Prepared = TypeVar("Prepared")

_ON_DISK_AT_ONCE = 2


def require_consent(root: Path, facts: SourceFacts, accept: Accept) -> None:
    """Show a restricted source's terms and record the answer, unless these very terms were accepted before."""
    path = root / "consent.json"
    record = read_note(path)
    earlier = record.get(facts.name)
    if not facts.needs_consent or (isinstance(earlier, dict) and earlier.get("terms") == facts.terms):
        return
    terms = textwrap.fill(
        facts.terms, 100, initial_indent="  ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    print(f"Terms of {facts.title} ({facts.homepage}):\n{terms}", file=sys.stderr, flush=True)
    if not (accept(facts) if callable(accept) else accept):
        raise NeedsUser("Its terms were not accepted. Read them above, and add --accept-license if you agree.")
    record[facts.name] = {
        "terms": facts.terms,
        "homepage": facts.homepage,
        "accepted": datetime.now(UTC).isoformat(timespec="seconds"),
        "by": "prompt" if callable(accept) else "--accept-license",
    }
    replace_file(path, [as_json(record)])


@dataclass
class Driver:
    """What fetching from the authors' release and restoring a published version share."""

    folder: Folder
    downloads: Downloads
    keep_archives: bool
    on_outcome: Callable[[Outcome], None]
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def admit(self, name: str, accept: Accept) -> bool:
        """Whether one of the paper's sources may come in. If not, it has ended."""
        try:
            _require_name(self.folder, name)
            require_consent(self.folder.root, CATALOGUE[name], accept)
        except NeedsUser as error:
            self.end(name, "needs you", str(error))
            return False
        return True

    def side_by_side(
        self,
        caches: Mapping[str, DownloadCache],
        prepare: Callable[[Client, str], Prepared],
        ingest: Callable[[str, Prepared], tuple[Summary, str]],
        on_disk: Collection[str] = (),
    ) -> None:
        """Ingest each source as soon as it is ready. `ingest` also says what it still lacks, or "".

        Those `on_disk` have no download to wait for, so they take turns: all 13, prepared, would fill over a gigabyte.
        """
        turns = threading.Semaphore(_ON_DISK_AT_ONCE)
        ready: queue.SimpleQueue[tuple[str, Prepared | Exception]] = queue.SimpleQueue()

        def work(client: Client, name: str) -> None:
            while name in on_disk and not turns.acquire(timeout=0.05):
                client.raise_if_stopped()
            try:
                ready.put((name, prepare(client, name)))
            except Exception as error:
                ready.put((name, error))

        def take_next() -> bool:
            if ready.empty():
                return False
            name, prepared = ready.get()
            try:
                if isinstance(prepared, Exception):
                    raise prepared
                summary, lacking = ingest(name, prepared)
            except Exception as error:  # a fault in one source must not cost the other twelve their night
                self.end(name, "needs you" if isinstance(error, NeedsUser) else "failed", _problem(error))
            else:
                # Notes about empty configs would be out of date by the next source.
                summary = replace(summary, notes=[note for note in summary.notes if " config: " not in note])
                self.end(name, "incomplete" if lacking else "fetched", lacking, summary)
            finally:
                caches[name].close()
                if name in on_disk:
                    turns.release()
            return True

        try:
            self.downloads.client.map(work, list(caches), workers=len(caches), meanwhile=take_next)
            while take_next():
                pass
        finally:
            self.downloads.client.stop()

    def end(self, name: str, state: State, problem: str = "", summary: Summary | None = None) -> None:
        self.outcomes[name] = Outcome(name, state, holdings_of(self.folder, name), problem, summary)
        self.on_outcome(self.outcomes[name])


def _problem(error: Exception) -> str:
    if isinstance(error, MircapsError | OSError) or full_disk_behind(error):
        return explained(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(last.filename)}:{last.lineno}"
    return f"mircaps met something unforeseen; please report this. {error!r} at {place}"


def _require_name(folder: Folder, name: str) -> None:
    """A user's own source never gives way to the paper's, and never lends it its directory."""
    manifest, wanted = folder.manifest, CATALOGUE[name].folder
    if name in manifest.sources and manifest.sources[name].kind == "user":
        raise NeedsUser(
            f"You added a source of your own as {name}, and it was left as it is. Add that data under another "
            f"name and run `mircaps remove {name}`, or fetch into another folder with --root."
        )
    if manifest.folders.get(name, wanted) != wanted:
        if names_in(directory := folder.layout_dir(name)):
            raise NeedsUser(
                f"{directory} still holds the files of a source of yours that had this name. Run "
                "`mircaps clean`, and move away whatever it leaves there."
            )
        del manifest.folders[name]
        folder.save_manifest()
