"""`mircaps fetch`: from the authors' release, or by restoring a published version."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import msgspec
import pyarrow.compute as pc

from mircaps_core.arguments import File, one_or_many
from mircaps_core.errors import MircapsError, check_choice
from mircaps_core.folder.commit import writing
from mircaps_core.folder.store import Root, find_root
from mircaps_core.printable import counted
from mircaps_core.progress import format_bytes
from mircaps_fetch.captions.names import REASONS, Miss
from mircaps_fetch.download_cache import Downloads
from mircaps_fetch.fetching.driver import Accept, Driver
from mircaps_fetch.fetching.outcome import FetchIncomplete, FetchResult, Outcome
from mircaps_fetch.fetching.preparing import Prepared, Preparer
from mircaps_fetch.fetching.request import Fetched, FetchRequest, archives_by_source, fetched, given, source_names
from mircaps_fetch.hosts import Client
from mircaps_fetch.ingest.pipeline import Summary, ingest
from mircaps_fetch.release import BoxOrder, JoinSettings, PaperRelease
from mircaps_fetch.release.regions import OrderVerdict
from mircaps_fetch.restoring.run import Restoration
from mircaps_fetch.restoring.version import is_published
from mircaps_fetch.sources import SOURCES
from mircaps_fetch.tables.headers import BBOX_FORMATS, meanings_of

# No option and no second try would join these.
_FINAL_REASONS = {REASONS[Miss.IMAGE_DROPPED], REASONS[Miss.BOX_DROPPED]}
# Sources whose images come from the release take turns on its few connections. If they shared them, all would
# arrive at the end, and none could be converted meanwhile.
_ON_THE_RELEASE_AT_ONCE = 2


def fetch(
    sources: str | Iterable[str] = (),
    *,
    accept_license: Accept = False,
    archives: File | Iterable[File] = (),
    release: File | None = None,
    upstream: bool = False,
    box_order: BoxOrder | None = None,
    columns: Mapping[str, str] | None = None,
    index_from: int | None = None,
    index_per_category: bool = False,
    bbox_format: str | None = None,
    skip_checksum: bool = False,
    keep_archives: bool = False,
    again: bool = False,
    root: Root = None,
    on_outcome: Callable[[Outcome], None] = lambda _outcome: None,
) -> FetchResult:
    """Download the paper's sources (by default all 13), and join them with the captions of the MIRCaps release.

    A source that is already there costs no request. Options that a call leaves out keep their earlier values.

    Args:
        sources: Names that `mircaps.sources` lists.
        accept_license: Accept the terms of restricted sources; or a function that is asked about each.
        archives: The sources' own files or folders, in place of their hosts. They are only read.
        release: A folder or archive with a copy of the release, in place of Zenodo. Or a version that
            `mircaps publish` made, as `hf://datasets/ORG/NAME@vX.Y.Z` or as a folder: its rows are then restored.
        upstream: Take images and labels from the sources' hosts even where the release has them.
        box_order: `upstream` also joins the region captions that only the order of the boxes can place, and marks
            them. `certain`, the default, leaves them unmatched.
        columns: Meaning to column name, for headers of the release that are not understood.
        index_from: 0 or 1, where the data does not show how the release counts boxes.
        index_per_category: The release's index counts only the boxes of the caption's category.
        bbox_format: `xywh`, `xyxy` or `cxcywh`, where the data does not show how coordinates are written.
        skip_checksum: Use files whose size or checksum is not the expected one.
        keep_archives: Keep the downloads of sources that are fully joined.
        again: Fetch sources that are already there, and forget their earlier options.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        on_outcome: Called as each source ends.

    Raises:
        FetchIncomplete: Some source is missing. Every other was fetched all the same; see its `result`.
    """
    asked = one_or_many(sources)
    path = find_root(root)
    join = JoinSettings(dict(columns or {}), index_from, index_per_category, bbox_format, box_order)
    _check(join)
    copies = [given(file, "--archive", path) for file in one_or_many(archives)]
    if release and is_published(os.fspath(release)):
        with writing(root, create=True) as folder:
            downloads = Downloads(Client(), path / "downloads", skip_checksum)
            restoration = Restoration(folder, downloads, keep_archives, on_outcome)
            return _complete(
                restoration.run(os.fspath(release), asked, copies, accept_license, upstream=upstream, again=again)
            )
    names = source_names(asked)
    by_source = archives_by_source(copies, names)
    copy = given(release, "--release", path) if release else None

    with writing(root, create=True) as folder:
        offline = bool(copy and any(by_source.values()))
        run = _PaperFetch(
            folder, Downloads(Client(), path / "downloads", skip_checksum, offline), keep_archives, on_outcome
        )
        for name in names:
            request = FetchRequest(copy, by_source[name], upstream, join)
            run.plan(name, request, accept_license, again=again, named=bool(asked))
        notes = run.fetch_planned()
        result = FetchResult({name: run.outcomes[name] for name in names}, notes)
    return _complete(result)


def _complete(result: FetchResult) -> FetchResult:
    if result.missing:
        raise FetchIncomplete(result)
    return result


def _check(join: JoinSettings) -> None:
    meanings_of([], join.columns)
    check_choice("--box-order", join.box_order, ("certain", "upstream"))
    check_choice("--index-from", join.index_from, (0, 1))
    check_choice("--bbox-format", join.bbox_format, BBOX_FORMATS)


@dataclass
class _PaperFetch(Driver):
    _planned: dict[str, Preparer] = field(default_factory=dict)
    _releases: dict[str | None, PaperRelease] = field(default_factory=dict)

    def plan(self, name: str, request: FetchRequest, accept: Accept, *, again: bool, named: bool) -> None:
        former = None if again else fetched(self.folder.manifest.sources.get(name))
        if former and former.satisfies(request, named=named):
            self.end(name, "already here")
        elif self.admit(name, accept):
            request = request.over(former.request) if former else request
            self._planned[name] = Preparer(SOURCES[name], request, self.downloads)
            if (location := request.release_path) not in self._releases:
                self._releases[location] = PaperRelease(location, self.downloads)

    def fetch_planned(self) -> list[str]:
        planned = self._planned.values()
        # First those that need only captions of the release, and have a host of their own to get started on.
        elsewhere = [each for each in planned if each.source.facts.restricted or each.request.archives]
        in_turn = sorted(set(planned) - set(elsewhere), key=lambda each: each.source.facts.paper.images)
        read = {preparer: threading.Event() for preparer in planned}

        def prepare(client: Client, name: str) -> Prepared:
            preparer = self._planned[name]
            if preparer in in_turn and not preparer.request.release:
                ahead = in_turn[: in_turn.index(preparer)]
                while sum(not read[each].is_set() for each in ahead) >= _ON_THE_RELEASE_AT_ONCE or not all(
                    read[each].is_set() for each in elsewhere if not each.request.archives
                ):
                    client.pause(0.01, "waiting for the release")
            try:
                return preparer.prepare(self._releases[preparer.request.release_path], read[preparer].set)
            finally:
                read[preparer].set()

        caches = {name: each.cache for name, each in self._planned.items()}
        on_disk = [
            each.source.name
            for each in planned
            if each.request.archives or (each in in_turn and each.request.release and not each.request.upstream)
        ]
        self.side_by_side(caches, prepare, self._ingest, on_disk)
        sources = self.folder.manifest.sources
        final = [name for name, entry in sources.items() if (state := fetched(entry)) and state.final]
        done = set(final) - {outcome.source for outcome in self.outcomes.values() if outcome.problem}
        notes = [
            note for release in self._releases.values() for note in release.close(None if self.keep_archives else done)
        ]
        waiting = [name for name in self._planned if not self.outcomes[name].summary]
        self.downloads.remove_empty_directories(waiting)
        return notes

    def _ingest(self, name: str, prepared: Prepared) -> tuple[Summary, str]:
        folder, preparer, cache = self.folder, self._planned[name], self._planned[name].cache
        existing, arriving = len(folder.table(name, "images", ["sha256"])), prepared.labelled.images
        if prepared.lacking and sum(not image.dropped for image in arriving) < existing:
            raise MircapsError(
                f"{prepared.lacking} The copy here, with {counted(existing, 'image')}, was left as it is."
            )
        summary = ingest(folder, prepared.spec, prepared.labelled, prepared.captions, preparer.report)
        verdict = prepared.part.verdict(folder) if prepared.part else OrderVerdict()
        reasons = set(pc.unique(folder.table(name, "unmatched", ["reason"])["reason"]).to_pylist())
        final = reasons <= _FINAL_REASONS and not prepared.licences_lacking
        state = Fetched(preparer.request, prepared.images_from, not prepared.lacking, final, verdict.by_order)
        facts = folder.source(name).facts
        facts["fetch"], facts["synthetic"] = msgspec.to_builtins(state), preparer.source.facts.synthetic
        folder.save_manifest()
        notes = [*verdict.notes, *summary.notes]
        cache.close()
        if final and not self.keep_archives:
            cache.discard()
        elif not self.keep_archives and (size := cache.fetched_bytes):
            notes.append(
                f"Its downloads ({format_bytes(size)}) stay in {cache.directory.parent} until it is fully joined, so "
                "that another option costs no new download. You may delete them."
            )
        return replace(summary, notes=notes), prepared.lacking
