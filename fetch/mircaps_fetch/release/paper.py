"""The authors' release, on Zenodo or as a copy on disk."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from mircaps_core.catalogue import RELEASE_RECORD
from mircaps_core.columns import run_starts
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import Folder
from mircaps_core.parallel import on_threads
from mircaps_core.report import Report
from mircaps_fetch.captions.join import Captions, Joined, find_images
from mircaps_fetch.captions.reading import CaptionFile, CaptionRows, read_captions
from mircaps_fetch.captions.targets import Targets
from mircaps_fetch.download_cache import DownloadCache, Downloads
from mircaps_fetch.labels import yolo
from mircaps_fetch.labels.model import CROWD, Box, Labelled
from mircaps_fetch.labels.paper import UNIFIED_NAMES
from mircaps_fetch.release import faults
from mircaps_fetch.release.finding import Finder, ReleaseFiles, paper_name
from mircaps_fetch.release.regions import JoinSettings, OrderVerdict, RegionCaptions
from mircaps_fetch.sources.declaration import Source
from mircaps_fetch.tree import Member

ORIGIN = f"zenodo:{RELEASE_RECORD}"
LEVELS: tuple[Literal["image", "region"], ...] = ("image", "region")


class PaperRelease:
    """At a path, or by default on Zenodo. Nothing is read until a part is asked for."""

    def __init__(self, location: str | None, downloads: Downloads) -> None:
        self._finder = Finder(Path(location) if location else None, downloads)

    def part(
        self, source: Source, cache: DownloadCache, settings: JoinSettings, report: Report, *, images: bool
    ) -> "ReleasePart":
        """Fetch the source's captions into its cache. `images`: the release's own are wanted too. Thread-safe."""
        files = self._finder.find(source.facts, cache, images=images)
        cache.bring(filter(None, (files.captions, files.region_captions, *files.metadata)))
        part = ReleasePart(source, files, settings, report)
        # Together, because a zip may hold them in turns, and Zenodo counts requests.
        cache.bring([*files.labels, *(part.named_images() if images else ())])
        return part

    def close(self, final: Collection[str] | None) -> list[str]:
        """Delete the shared downloads if every source in them is `final`; None keeps them. Returns notes."""
        return self._finder.close(final)


class ReleasePart:
    """One source's share. Both caption files are read at once, so that a bad header stops the download."""

    def __init__(self, source: Source, files: ReleaseFiles, settings: JoinSettings, report: Report) -> None:
        assert files.captions
        self._source, self._files, self._settings, self._report = source, files, settings, report
        given = zip(filter(None, (files.captions, files.region_captions)), LEVELS, strict=False)
        self._captions, *regions = on_threads(lambda file: read_release_file(*file, settings), given, 1)
        self._region_rows = next(iter(regions), None)
        self._regions: RegionCaptions | None = None
        self._mistake: faults.Mistake = {}
        self.metadata = files.metadata
        self.names: list[str] = list(filter(None, pc.unique(self._captions.keys["image"]).to_pylist()))
        if not self.names:
            raise MircapsError(f"{files.captions.path} has no captions. Download the release again.")
        report.notes += [*self._captions.notes, *(self._region_rows.notes if self._region_rows else ())]
        if not files.region_captions:
            report.notes.append(f"The release has no file like {paper_name(source.facts, 'region')}.")

    @property
    def _has_images(self) -> bool:
        """A few samples do not make a copy of the source."""
        return bool(self._files.labels) and len(self._files.images) * 2 >= len(self.names)

    def named_images(self) -> list[Member]:
        """Those of its own images that the captions name as they are spelled; nearly always all."""
        names = set(self.names) if self._has_images else set()
        return [member for member in self._files.images if member.name in names]

    def own_images(self) -> Labelled | None:
        """The release's images and boxes, or None where it lacks them. The images may still be on their host."""
        files = self._files
        if not self._has_images:
            return None
        labelled = yolo.read_yolo([*files.images, *files.labels], self._report, UNIFIED_NAMES)
        labels = [(image.member.path, image.boxes) for image in labelled.images if image.boxes]
        self._mistake = faults.correct_labels(self._source, labels, "the release", self._report)
        faults.refuse_foreign_labels(self._source, labels, self._report)
        used = {box.class_name for _, boxes in labels for box in boxes if not box.dropped}
        # The list of 15 is everyone's; only the boxes say what this source labels.
        return Labelled("release", labelled.images, sorted(used), labelled.class_numbers)

    def captions(self, labelled: Labelled, *, rebuilt: bool) -> Sequence[Captions]:
        """For these images. `rebuilt`: their boxes come from the source, not from the release."""
        labels = self._release_labels() if rebuilt else None
        if self._region_rows:
            images = labelled.images
            crowds = np.array([box.dropped == CROWD for image in images for box in image.boxes or ()], bool)
            members = [image.member for image in images]
            self._regions = RegionCaptions(
                self._source, self._region_rows, self._settings, members, crowds, labels, self._mistake
            )
        # Regions first: their category column shows what the prompts of both were told.
        return [*filter(None, [self._regions]), _ImageCaptions(self._captions, self._regions, self._mistake)]

    def verdict(self, folder: Folder) -> OrderVerdict:
        """After the join: what the user should know of it. Anything to look at is written to `reports/`."""
        return self._regions.verdict(folder) if self._regions else OrderVerdict()

    def _release_labels(self) -> list[tuple[str, list[Box]]]:
        names = yolo.ClassNames(UNIFIED_NAMES)
        labels = [(file.path, yolo.parse_rows(file.text(), names)) for file in self._files.labels]
        if labels:
            self._mistake = faults.correct_labels(self._source, labels, "the release", self._report)
        return labels


def read_release_file(member: Member, level: Literal["image", "region"], settings: JoinSettings) -> CaptionRows:
    rows = read_captions(CaptionFile(member, level, ORIGIN), settings.columns)
    if level == "image" and "image" not in rows.keys:
        raise MircapsError(
            f"No column of {member.path} is understood to name the image. Name it with --columns image=NAME."
        )
    # An image or a box has about seven captions on neighbouring rows. As one record, they are joined once.
    keys = {meaning: column for meaning, column in rows.keys.items() if meaning != "aspect"}
    starts = np.any([run_starts(column) for column in (*keys.values(), rows.split) if column is not None], axis=0)
    return replace(
        rows,
        keys={meaning: column.filter(starts) for meaning, column in keys.items()},
        record=(np.cumsum(starts) - 1)[rows.record],
        passed_over=(),
        split=None if rows.split is None else rows.split.filter(starts),
    )


@dataclass(frozen=True)
class _ImageCaptions:
    rows: CaptionRows
    regions: RegionCaptions | None
    in_labels: faults.Mistake

    def join(self, targets: Targets, report: Report) -> Joined:
        joined = Joined(self.rows, find_images(self.rows, targets))
        if mistake := self.regions.mistake if self.regions else self.in_labels:
            joined.note = faults.image_notes(mistake, targets.rows, joined.image)
            faults.count_marked(joined.note, self.rows, report)
        return joined
