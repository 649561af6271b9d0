"""Restricted images and their boxes, from their hosts. Names only suggest an image: its hash decides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from mircaps_core.columns import texts
from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_core.splits import without_roboflow_suffix
from mircaps_fetch.download_cache import DownloadCache, Downloads
from mircaps_fetch.fetching.preparing import Preparer
from mircaps_fetch.fetching.request import FetchRequest
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.boxes import boxes_table, place_boxes, unify_rows
from mircaps_fetch.ingest.staging import Staging
from mircaps_fetch.labels.model import Labelled, LabelledImage
from mircaps_fetch.labels.pairing import images_in
from mircaps_fetch.release import JoinSettings, PaperRelease
from mircaps_fetch.sources import SOURCES

# What `add` appends to the stems of namesakes.
_SUFFIXES = re.compile(r"(-[0-9a-f]{8})+$")


@dataclass
class Hosted:
    """`wanted` gives the id and file name for each hash that is still to be found."""

    spec: SourceSpec
    staging: Staging
    cache: DownloadCache
    wanted: dict[str, tuple[str, str]]
    # Hashes of images that need no copy, though their boxes are wanted.
    in_place: set[str]
    boxes: list[pa.Table] = field(default_factory=lambda: [TABLES["boxes"].empty_table()])
    # The keys of the names under which an image with other bytes was offered.
    changed: set[str] = field(default_factory=set)

    def look(self, request: FetchRequest, downloads: Downloads, authors: PaperRelease) -> None:
        """Stage the wanted images from the user's files; else from the source's host, then the authors' release."""
        source = SOURCES.get(self.spec.name) if self.spec.kind == "paper" else None
        if source is None:
            files = [member for each in request.archives for member in self.cache.on_disk(Path(each.path))]
            self._take(Labelled("images", [LabelledImage(member) for member in images_in(files)]), {})
            return
        failure = None
        try:
            preparer = Preparer(source, request, downloads, self.cache)
            labelled = preparer.from_owner(self._choose)
            self._take(labelled, {name: source.category_of(name) or "" for name in labelled.classes})
        except MircapsError as error:
            failure = error
        # The publisher probably had the authors' copies, which need no browser and may differ from the owner's.
        if self.wanted and source.facts.released and not (request.archives or request.upstream):
            try:
                copies = authors.part(source, self.cache, JoinSettings(), Report(), images=True).own_images()
                if copies:
                    self._choose(copies)
                    self._take(copies, {})
                    failure = None
            except MircapsError as error:
                failure = failure and type(failure)(f"{failure}\nThe authors' release did not help either: {error}")
        if failure:
            raise failure

    def _choose(self, labelled: Labelled) -> int:
        """Keep, and download, only the images that some wanted name may mean."""
        keys = {name_key(file_name) for _, file_name in self.wanted.values()}
        labelled.images = [image for image in labelled.images if not keys.isdisjoint(self._keys_of(image))]
        self.cache.bring(image.member for image in labelled.images if not image.dropped)
        return 0

    def _keys_of(self, image: LabelledImage) -> Sequence[str]:
        renamings = SOURCES[self.spec.name].renamings if self.spec.kind == "paper" else ()
        names = (image.member.name, image.renamed, *(renaming(image.member) for renaming in renamings))
        return [name_key(name) for name in names if name]

    def _take(self, labelled: Labelled, class_map: dict[str, str]) -> None:
        """Boxes are made as any fetch makes them, so they get the keys that the region ids name."""
        images, unheard = labelled.images, Report()
        probes = self.staging.read(images, self.in_place)
        ids = [self.wanted.get(probe.sha256, ("", ""))[0] for probe in probes]
        found = np.array([bool(image_id) for image_id in ids], bool)
        self.changed.update(key for at in np.flatnonzero(~found) for key in self._keys_of(images[at]))
        if class_map and found.any():
            placements = place_boxes(images, probes, None, unheard)
            spec = replace(self.spec, class_map=class_map, keep_unmapped=False)
            rows = unify_rows(labelled, probes, placements, ids, found, spec, unheard)
            self.boxes.append(boxes_table(rows, np.flatnonzero(rows.kept), texts(ids), "source"))
        for probe in probes:
            self.wanted.pop(probe.sha256, None)


def name_key(file_name: str) -> str:
    """What is left of a name whatever an export, a renaming for safety or a namesake did to it."""
    stem = without_roboflow_suffix(_SUFFIXES.sub("", file_name.rpartition(".")[0]))
    return "".join(filter(str.isalnum, stem))
