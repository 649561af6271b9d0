"""Everything of one source that needs the network: after `prepare`, all that is ingested is on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mircaps_core.catalogue import IN_PAPER
from mircaps_core.errors import MircapsError
from mircaps_core.printable import counted
from mircaps_core.report import Report
from mircaps_fetch.captions.join import Captions
from mircaps_fetch.download_cache import DownloadCache, Downloads, is_archive, opened_up
from mircaps_fetch.fetching.choosing import choose_images
from mircaps_fetch.fetching.request import FetchRequest
from mircaps_fetch.hosts import NeedsUser, verify_file
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.labels.model import Labelled
from mircaps_fetch.labels.pairing import images_in
from mircaps_fetch.release import PaperRelease, ReleasePart
from mircaps_fetch.release.faults import correct_labels
from mircaps_fetch.sources.declaration import Route, Source, fits
from mircaps_fetch.sources.reading import unexpected_layout
from mircaps_fetch.space import NoRoom
from mircaps_fetch.tree import Member

# Picks the wanted images and makes them readable. Returns how many wanted ones are lacking.
Choose = Callable[[Labelled], int]

# CrowdHuman's count in the paper is 5% too high. A split or an archive that is lacking costs far more.
_MOST_IMAGES_LACKING = 0.1


@dataclass
class Prepared:
    spec: SourceSpec
    labelled: Labelled
    captions: Sequence[Captions]
    # None for a source that the paper lacks.
    part: ReleasePart | None
    images_from: str
    # Why the source does not count as whole, or "".
    lacking: str
    licences_lacking: bool


class Preparer:
    def __init__(
        self, source: Source, request: FetchRequest, downloads: Downloads, cache: DownloadCache | None = None
    ) -> None:
        self.source, self.request, self._downloads = source, request, downloads
        self.report = Report()
        self.cache = cache or DownloadCache(downloads, source.name, self.report)

    def prepare(self, release: PaperRelease, release_read: Callable[[], None]) -> Prepared:
        """`release_read` is called when the release's host is free for the next source."""
        source, report = self.source, self.report
        given = self._given_files()
        if source.name not in IN_PAPER:
            release_read()
            images_from, (whole, _) = self._from_owner(given, self._bring)
            return Prepared(self._spec(whole, self._class_map(whole), ()), whole, (), None, images_from, "", False)
        # COCO's annotations may be given only for the licences in them.
        upstream = self.request.upstream or bool(images_in(given) or (given and not source.credits))
        part = release.part(source, self.cache, self.request.join, report, images=not upstream)
        labelled, licences_lacking = None if upstream else part.own_images(), False
        if labelled:
            images_from, class_map = "release", {name: name for name in labelled.classes}
            unknown = self._choose_and_bring(labelled, part, rebuilt=False)
            release_read()
            licences_lacking = not self._add_credits(labelled, given)
        else:
            release_read()
            choose = partial(self._choose_and_bring, part=part, rebuilt=True)
            images_from, (labelled, unknown) = self._from_owner(given, choose)
            class_map = self._class_map(labelled)
        spec = self._spec(labelled, class_map, part.metadata)
        lacking = ""
        if unknown > len(part.names) * _MOST_IMAGES_LACKING:
            lacking = (
                f"Could not find {unknown:,} of the {counted(len(part.names), 'image')} that the release names. "
                "If an archive of the source is lacking, give all of them with --archive FILE."
            )
        captions = part.captions(labelled, rebuilt=images_from != "release")
        return Prepared(spec, labelled, captions, part, images_from, lacking, licences_lacking)

    def from_owner(self, choose: Choose) -> Labelled:
        """The source's own images and labels, from the user's files or its hosts, with no release."""
        return self._from_owner(self._given_files(), choose)[1][0]

    def _class_map(self, labelled: Labelled) -> dict[str, str]:
        return {name: self.source.category_of(name) or "" for name in labelled.classes}

    def _spec(self, labelled: Labelled, class_map: dict[str, str], metadata: Sequence[Member]) -> SourceSpec:
        source, facts = self.source, self.source.facts
        if facts.synthetic:
            for image in labelled.images:
                image.metadata = {"synthetic": True} | (image.metadata or {})
        return SourceSpec(
            source.name,
            input="paper",
            kind="paper",
            folder=facts.folder,
            domain=facts.domain,
            license=facts.licence,
            attribution=f"{facts.title}, by {facts.makers}, {facts.homepage}",
            class_map=class_map,
            keep_unmapped=False,
            hidden_bottom=source.hidden_bottom,
            replace=True,
            metadata=[(member, "") for member in metadata],
            metadata_columns=self.request.join.columns,
        )

    def _given_files(self) -> list[Member]:
        paths, members = [Path(archive.path) for archive in self.request.archives], []
        several = sum(path.is_dir() or is_archive(path.name) for path in paths) > 1
        for path in paths:
            checksum = self.source.checksum_of(path.name)
            if checksum and path.is_file() and not self._downloads.skip_checksum:
                verify_file(self._downloads.client, path, checksum)
            members += self.cache.on_disk(path, path.name.partition(".")[0] if several else "")
        return members if images_in(members) else opened_up(self.cache, members)

    def _from_owner(self, given: list[Member], choose: Choose) -> tuple[str, tuple[Labelled, int]]:
        if given:
            return "archive", self._rebuild(given, choose)
        failures: list[MircapsError] = []
        for route in self.source.routes:
            try:
                rebuilt = self._rebuild(self._on_route(route), choose)
            except NoRoom:
                raise
            except MircapsError as error:
                failures.append(error)
                continue
            page = route.hosts[0].page
            self.report.notes += [f"It came from {page}, because its first host failed: {each}" for each in failures]
            return page, rebuilt
        message = "\nIts other copy failed too: ".join(map(str, failures))
        raise (NeedsUser if isinstance(failures[0], NeedsUser) else MircapsError)(message)

    def _on_route(self, route: Route) -> list[Member]:
        listed = self._downloads.client.map(lambda client, host: host.files(client), route.hosts, workers=4)
        files = self.cache.on_host(file for files in listed for file in files)
        members = opened_up(self.cache, files, in_part=route.in_part)
        return members if images_in(members) else opened_up(self.cache, members)

    def _rebuild(self, members: list[Member], choose: Choose) -> tuple[Labelled, int]:
        """Read the source's own labels. Returns them, and how many of the release's images they lack."""
        source, report = self.source, Report()
        if not (images := images_in(members)):
            raise unexpected_layout("images", members)
        labels = [member for member in members if fits(member.name, source.label_files)]
        self.cache.bring(labels)
        labelled = source.read(sorted([*images, *labels], key=lambda member: member.path), report)
        if strangers := [name for name in labelled.classes if source.category_of(name) is None]:
            raise MircapsError(
                f"Its labels have the classes {', '.join(strangers[:12])}, which are not among the expected "
                f"{', '.join(source.classes)}. Nothing was guessed. Check that these are the source's own files; to "
                "add them under a mapping of yours, use `mircaps add --map`."
            )
        rows = [(image.member.path, image.boxes) for image in labelled.images if image.boxes]
        if source.box_counts:
            correct_labels(source, rows, "this copy of the source", report)
        unknown = choose(labelled)
        # Only now, so that a route that failed leaves nothing in the report.
        self.report.merge(report)
        return labelled, unknown

    def _choose_and_bring(self, labelled: Labelled, part: ReleasePart, *, rebuilt: bool) -> int:
        unknown = choose_images(self.source, labelled.images, part.names, self.report, rebuilt=rebuilt)
        self._bring(labelled)
        return unknown

    def _bring(self, labelled: Labelled) -> int:
        """A `Choose` that wants every image."""
        self.cache.bring(image.member for image in labelled.images if not image.dropped)
        return 0

    def _add_credits(self, labelled: Labelled, given: list[Member]) -> bool:
        """Give the release's images the licences that only their source states. False if that is still to do."""
        if not (credits := self.source.credits):
            return True
        advice = (
            f"Each image's licence is unknown. To read them, download {credits.host.page} and run: "
            f"mircaps fetch {self.source.name} --archive {credits.host.file_name}"
        )
        if not given and self._downloads.offline:
            self.report.notes.append(advice)
            return False
        try:
            if not given:
                files = self.cache.on_host(credits.host.files(self._downloads.client))
                given = opened_up(self.cache, files, in_part=True)
            self.cache.bring(files := credits.files(given))
            known = credits.read(files)
        except NoRoom:
            raise
        except MircapsError as error:
            self.report.notes.append(f"{str(error).splitlines()[0]} {advice}")
            return False
        for image in labelled.images:
            if (stem := image.member.stem.lower()) in known:
                image.license, image.attribution = known[stem]
            elif not image.dropped:
                self.report.add("licence unknown: not in the source's annotations", image.member.path)
        return True
