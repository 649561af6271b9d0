"""Restoring each source of a published version: downloads on threads, and storing on the calling one."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import pyarrow.compute as pc

from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import is_in, numbers, texts, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import commit
from mircaps_core.folder.exclusions import adopt, is_excluded, unknown_entries
from mircaps_core.folder.files import names_in
from mircaps_core.folder.restrictions import under_both_hashes
from mircaps_core.folder.store import digest
from mircaps_core.printable import counted
from mircaps_core.report import Report
from mircaps_fetch.download_cache import DownloadCache
from mircaps_fetch.fetching.driver import Accept, Driver
from mircaps_fetch.fetching.outcome import FetchResult
from mircaps_fetch.fetching.request import Fetched, FetchRequest, Given, archives_by_source, source_names
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.pipeline import Summary, ingest_with, reserve_directory
from mircaps_fetch.ingest.staging import Staging
from mircaps_fetch.release import PaperRelease
from mircaps_fetch.restoring.hosted import Hosted
from mircaps_fetch.restoring.rows import published_keys, read_images
from mircaps_fetch.restoring.tables import Restorer
from mircaps_fetch.restoring.version import Version
from mircaps_fetch.space import NoRoom

# Hosts lose or replace an image now and then. More than this is a wrong or partial copy, which is worth another try.
_MOST_IMAGES_LACKING = 0.1


@dataclass
class _Job:
    spec: SourceSpec
    request: FetchRequest
    cache: DownloadCache
    report: Report
    # Whether all that the source holds came from some version.
    was_restored: bool
    # Why the restricted images could not be looked for.
    obstacle: MircapsError | None = None
    restricted: int = 0


class Restoration(Driver):
    def run(
        self,
        location: str,
        asked: Sequence[str],
        archives: Sequence[Given],
        accept: Accept,
        *,
        upstream: bool,
        again: bool,
    ) -> FetchResult:
        self._version = version = Version(location, self.downloads)
        self._authors = PaperRelease(None, self.downloads)
        names = self._chosen(asked)
        notes = []
        if unknown_entries(self.folder, exclusions := under_both_hashes(self.folder, version.exclusions)):
            notes = adopt(self.folder, exclusions)
            commit(self.folder, "fetch a takedown list", final=True)
        papers = [name for name in names if version.release.sources[name].kind == "paper"]
        files = {names[0]: tuple(archives)} if len(names) == 1 else archives_by_source(archives, papers)
        planned = (self._plan(name, FetchRequest(None, files.get(name, ()), upstream), accept, again) for name in names)
        jobs = {job.spec.name: job for job in planned if job}
        self.side_by_side(
            {name: job.cache for name, job in jobs.items()},
            lambda _, name: self._prepare(jobs[name]),
            lambda name, restorer: self._store(jobs[name], restorer),
            [name for name, job in jobs.items() if job.request.archives],
        )
        result = FetchResult({name: self.outcomes[name] for name in names}, notes)
        result.notes.extend(self._authors.close(None if self.keep_archives or result.missing else list(CATALOGUE)))
        self.downloads.remove_empty_directories(outcome.source for outcome in result.missing)
        return result

    def _chosen(self, asked: Sequence[str]) -> list[str]:
        existing = self._version.release.sources
        chosen = {name if name in existing else source_names([name])[0] for name in asked}
        if lacking := sorted(chosen - existing.keys()):
            raise MircapsError(
                f"{self._version.location} lacks {', '.join(lacking)}. Its sources: {', '.join(existing)}."
            )
        return [name for name in existing if name in chosen or not asked]

    def _plan(self, name: str, request: FetchRequest, accept: Accept, again: bool) -> _Job | None:
        folder, published = self.folder, self._version.release.sources[name]
        entry, facts = folder.manifest.sources.get(name), CATALOGUE.get(name) if published.kind == "paper" else None
        former = entry.facts.get("restored", {}) if entry else {}
        if former.get("state") == self._state(name) and not again and not (request.archives and former["lacking"]):
            self.end(name, "already here")
            return None
        if facts and not self.admit(name, accept):
            return None
        if entry and not facts and not former:
            problem = (
                f"You have a source of your own named {name}, and it was left as it is. Fetch into another folder "
                f"with --root, or run `mircaps remove {name}` first."
            )
            self.end(name, "needs you", problem)
            return None
        spec = SourceSpec(
            name, "published", "paper" if facts else "user", facts.folder if facts else None, published.domain
        )
        reserve_directory(folder, spec)
        return _Job(spec, request, DownloadCache(self.downloads, name, report := Report()), report, bool(former))

    def _prepare(self, job: _Job) -> Restorer:
        """All that needs the network. Images and boxes that the folder has already are not looked for."""
        folder, name = self.folder, job.spec.name
        self._version.bring(name, job.cache)
        on_disk, directory = names_in(folder.images_dir(name)), folder.images_dir(name)
        existing = folder.table(name, "images", ["image_id", "sha256", "file_name"]).to_pylist()
        existing = [row for row in existing if row["file_name"] in on_disk]
        in_place = {row["sha256"] for row in existing}
        published = read_images(self._version, name, in_place)
        images, boxes = published.images, published.boxes
        taken_down = is_excluded(folder, images)
        for hashes in (published.stated_hashes, published.source_hashes):
            taken_down |= is_excluded(folder, with_column(images, "sha256", hashes))
        withheld = boxes.filter(pc.and_(boxes["x"].is_null(), pc.equal(boxes["origin"], "source")))
        paths = {row["image_id"]: f"{directory}/{row['file_name']}" for row in existing}
        known = folder.table(name, "boxes")
        known = known.filter(
            is_in(known["image_id"], withheld["image_id"]) & is_in(known["image_id"], texts(list(paths)))
        )
        lacking = ~is_in(withheld["box"], published_keys(self._version, known, paths))
        unboxed = set(withheld["image_id"].filter(lacking).to_pylist())
        restricted = images.filter(numbers(published.restrictions.is_valid()) & ~taken_down)
        wanted = {
            row["sha256"]: (row["image_id"], row["file_name"])
            for row in restricted.select(["sha256", "image_id", "file_name"]).to_pylist()
            if row["sha256"] not in in_place or row["image_id"] in unboxed
        }
        hosted = Hosted(job.spec, Staging(folder, job.spec), job.cache, wanted, in_place)
        job.restricted = len(restricted)
        try:
            if wanted:
                hosted.look(job.request, self.downloads, self._authors)
        except NoRoom:
            raise
        except MircapsError as error:
            job.obstacle = error
        if len(hosted.wanted.keys() - in_place) == len(images) - taken_down.sum() and job.spec.kind == "paper":
            raise job.obstacle or MircapsError(self._advice(name, len(hosted.wanted), job.restricted))
        return Restorer(folder, self._version, published, hosted, taken_down, job.was_restored, job.report)

    def _store(self, job: _Job, restorer: Restorer) -> tuple[Summary, str]:
        folder, name, report = self.folder, job.spec.name, job.report
        lacking, problem = len(restorer.hosted.wanted), str(job.obstacle or "")
        if job.spec.kind == "user" and lacking:
            report.notes.append(f"{name} has no host. If you have its restricted images, give them with --archive.")
        elif not problem and lacking > job.restricted * _MOST_IMAGES_LACKING:
            problem = self._advice(name, lacking, job.restricted)
        summary = ingest_with(folder, job.spec, f"version {self._version.release.version}", restorer.store, report)
        facts = folder.source(name).facts
        facts["restored"] = {"state": "" if problem else self._state(name), "lacking": lacking}
        if job.spec.kind == "paper":
            facts["fetch"] = msgspec.to_builtins(Fetched(FetchRequest(), self._version.location, not problem, True, 0))
            facts["synthetic"] = CATALOGUE[name].synthetic
        folder.save_manifest()
        job.cache.close()
        if not problem and not self.keep_archives:
            job.cache.discard()
        return summary, problem

    def _advice(self, name: str, lacking: int, restricted: int) -> str:
        return (
            f"Could not find {lacking:,} of its {counted(restricted, 'restricted image')} by the published hashes, "
            f"so its host has changed them. If you have another copy, run this again for {name} with --archive FILE."
        )

    def _state(self, name: str) -> str:
        entry = self.folder.manifest.sources.get(name)
        tables = [entry and entry.tables.get(table) for table in ("images", "boxes", "captions")]
        return digest(self._version.content_digest(name), tables)
