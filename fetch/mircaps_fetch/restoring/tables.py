"""Storing a published source: its open images and crops, the restricted images that were found, and their rows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from mircaps_core.boxes import Keys, bbox_of, region_ids
from mircaps_core.columns import (
    Indices,
    Mask,
    conformed,
    first_of_each,
    is_in,
    joined,
    numbers,
    positions,
    release_memory,
    table_of,
    take_or_null,
    texts,
    whole,
    with_column,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.crops import decode_and_crop, plan_crops, plan_deep_views
from mircaps_core.folder.duplicates import add_fingerprints, update_duplicates
from mircaps_core.folder.exclusions import EXCLUDED_REASON
from mircaps_core.folder.files import names_in, read_small, sha256_of, write_small
from mircaps_core.folder.regions import keep_anchors
from mircaps_core.folder.restrictions import remember_duplicates, remember_stripped
from mircaps_core.folder.store import Folder
from mircaps_core.images.reading import read_header
from mircaps_core.progress import progress
from mircaps_core.report import Report
from mircaps_core.schemas import BBOX, TABLES
from mircaps_fetch.ingest.captions import set_aside
from mircaps_fetch.restoring.grounding import GroundingRestorer
from mircaps_fetch.restoring.hosted import Hosted, name_key
from mircaps_fetch.restoring.rows import PublishedImages, marked, open_files, published_keys, read_captions
from mircaps_fetch.restoring.version import Version

NOT_FOUND = "image not restored: it was not found"
CHANGED = "image not restored: the copy that was found has another hash"
DISPLACED = "image taken out: it was here, but the version lacks it"
BOX_LOST = "box not restored: it is withheld, and its source's labels do not have it there"
_NO_IMAGE, _NO_BOX = "its image was not restored", "its box was not restored"


@dataclass
class Restorer:
    folder: Folder
    version: Version
    published: PublishedImages
    hosted: Hosted
    # Which of the published images are on the takedown list.
    excluded: Mask
    # If not, the source may hold captions that no version has.
    was_restored: bool
    report: Report

    def __post_init__(self) -> None:
        self._source = self.hosted.spec.name
        self._directory = self.folder.images_dir(self._source)

    def store(self) -> int:
        """Make the source exactly what can be restored of it. Returns how many images are new."""
        folder, source, published = self.folder, self._source, self.published
        existing = folder.table(source, "images")
        self.report.add_all(
            DISPLACED, existing["image_id"].filter(~is_in(existing["sha256"], published.images["sha256"]))
        )
        self._stage_open_images()
        images, paths = self._placed(published.images.filter(self._arrived()), existing)
        boxes, keys = self._boxes(images, paths)
        release_memory()
        self._store_captions(images, boxes, keys)
        self._store_crops(images)
        release_memory()
        new = np.flatnonzero(~is_in(images["sha256"], existing["sha256"]))
        self._find_duplicates(images, paths, boxes, new)
        folder.set_table(source, "images", images)
        folder.set_table(source, "boxes", boxes)
        if self.version.release.sources[source].grounded:
            GroundingRestorer(folder, self.version, source, keys, self.report).store()
        hashes = published.images["sha256"]
        folder.set_table(source, "leaks", table_of(TABLES["leaks"], sha256=hashes.filter(published.leaks)))
        remember_duplicates(folder, self.version.release.twins)
        remember_stripped(folder, pa.table({"sha256": hashes, "source_sha256": published.source_hashes}))
        folder.source(source).inputs = {key: published.inputs[key] for key in sorted(set(images["input"].to_pylist()))}
        # In the same commit as the rows, so that after a kill they do not pass for the user's own.
        folder.source(source).facts["restored"] = {"state": "", "lacking": len(self.hosted.wanted)}
        self.hosted.staging.move_in(zip(paths, images["file_name"].to_pylist(), strict=True))
        return len(new)

    def _stage_open_images(self) -> None:
        published, staging = self.published, self.hosted.staging
        images = published.images.select(["image_id", "sha256"]).append_column("stated", published.stated_hashes)
        images = images.filter(numbers(published.restrictions.is_null()) & ~self.excluded)
        wanted = {row["image_id"]: row for row in images.to_pylist() if row["sha256"] not in self.hosted.in_place}
        with progress(f"{self._source}: unpacking images", len(wanted)) as advance:
            for image_id, data in open_files(self.version, self._source, texts(list(wanted))):
                sha256, stated = wanted[image_id]["sha256"], wanted[image_id]["stated"]
                write_small(staging.path(sha256), data if sha256 == stated else marked(data, image_id))
                advance(1)

    def _arrived(self) -> Mask:
        images, hosted = self.published.images, self.hosted
        lost = is_in(images["sha256"], texts([sha256 for sha256 in hosted.wanted if sha256 not in hosted.in_place]))
        for row in images.filter(lost).select(["image_id", "file_name", "sha256"]).to_pylist():
            reason = CHANGED if name_key(row["file_name"]) in hosted.changed else NOT_FOUND
            self.report.add(reason, row["image_id"], row["sha256"])
        self.report.add_all(EXCLUDED_REASON, images["image_id"].filter(self.excluded))
        arrived: Mask = ~lost & ~self.excluded
        return arrived

    def _placed(self, images: pa.Table, existing: pa.Table) -> tuple[pa.Table, list[str]]:
        """The table with `deep` read from the files and with names that overwrite nothing, and where the files are."""
        before = {row["sha256"]: row for row in existing.select(["sha256", "file_name", "deep"]).to_pylist()}
        on_disk = {name.lower() for name in names_in(self._directory)}
        names, paths, deep = [], [], []
        for name, sha256 in zip(images["file_name"].to_pylist(), images["sha256"].to_pylist(), strict=True):
            if sha256 in self.hosted.in_place:
                name, is_deep = before[sha256]["file_name"], before[sha256]["deep"]
                path = f"{self._directory}/{name}"
            else:
                is_deep = read_header(read_small(path := self.hosted.staging.path(sha256))).deep
                # The former state, and jobs that still read it, need every file that is there.
                if name.lower() in on_disk and not self._holds(name, sha256):
                    stem, _, suffix = name.rpartition(".")
                    name = f"{stem}-{sha256[:8]}.{suffix}"
            names.append(name)
            paths.append(path)
            deep.append(is_deep)
        images = with_column(conformed(images, TABLES["images"]), "file_name", texts(names))
        return with_column(images, "deep", pa.array(deep, pa.bool_())), paths

    def _holds(self, name: str, sha256: str) -> bool:
        return (self._directory / name).is_file() and sha256_of(self._directory / name) == sha256

    def _boxes(self, images: pa.Table, paths: list[str]) -> tuple[pa.Table, Keys]:
        """The boxes, and their keys as published. A withheld one is the source's box that gives its blinded key."""
        boxes = self.published.boxes.filter(is_in(self.published.boxes["image_id"], images["image_id"]))
        known = pa.concat_tables([*self.hosted.boxes, self.folder.table(self._source, "boxes")])
        withheld, at = numbers(boxes["x"].is_null()), positions(boxes["box"], known["box"])
        candidates = np.flatnonzero(is_in(known["image_id"], boxes["image_id"].filter(withheld)))
        path_of = dict(zip(images["image_id"].to_pylist(), paths, strict=True))
        keys = published_keys(self.version, known.take(candidates), path_of)
        at[withheld] = np.append(candidates, -1)[positions(boxes["box"].filter(withheld), keys)]
        same, published = take_or_null(known, at), numbers(boxes["box"])
        for name in ("box", "row", "source_class"):
            boxes = with_column(boxes, name, pc.coalesce(same[name], boxes[name]))
        for name in BBOX:
            boxes = with_column(boxes, name, pc.coalesce(boxes[name], same[name]))
        # A restricted image's masks are not published, but its source may have them.
        is_restricted = is_in(
            boxes["image_id"], self.published.images["image_id"].filter(self.published.restrictions.is_valid())
        )
        unmoved = (bbox_of(boxes) == bbox_of(same)).all(axis=1)
        boxes = with_column(boxes, "mask", pc.if_else(is_restricted & unmoved, same["mask"], boxes["mask"]))
        found = numbers(boxes["x"].is_valid())
        self.report.add_all(BOX_LOST, region_ids(boxes.filter(~found)))
        return keep_anchors(self.folder, self._source, images, boxes.filter(found)), published[found]

    def _store_captions(self, images: pa.Table, boxes: pa.Table, keys: Keys) -> None:
        captions, earlier = read_captions(self.version, self._source), self.folder.table(self._source, "unmatched")
        own_keys = take_or_null(boxes["box"], positions(captions["box"], keys))
        captions = with_column(captions, "box", pc.coalesce(own_keys, captions["box"]))
        unmatched = [earlier.filter(~is_in(earlier["reason"], texts([_NO_IMAGE, _NO_BOX])))]
        if not self.was_restored and len(existing := self.folder.table(self._source, "captions")):
            ours, theirs = (joined(region_ids(table), table["text"]) for table in (existing, captions))
            unmatched.append(self._set_aside(existing.filter(~is_in(ours, theirs)), "the version lacks it"))
        captions = captions.filter(
            ~is_in(captions["image_id"], self.published.images["image_id"].filter(self.excluded))
        )
        has_image = is_in(captions["image_id"], images["image_id"])
        has_box = (numbers(captions["box"]) == 0) | is_in(captions["box"], boxes["box"])
        unmatched.append(self._set_aside(captions.filter(~has_image), _NO_IMAGE))
        unmatched.append(self._set_aside(captions.filter(has_image & ~has_box), _NO_BOX))
        self.folder.set_table(self._source, "unmatched", pa.concat_tables(unmatched))
        self.folder.set_table(self._source, "captions", captions.filter(has_image & has_box))

    def _set_aside(self, captions: pa.Table, reason: str) -> pa.Table:
        keys = pc.if_else(pc.equal(captions["box"], pa.scalar(0, pa.uint64())), "", region_ids(captions))
        return set_aside(captions, reason, self.report, keys)

    def _store_crops(self, images: pa.Table) -> None:
        """The publisher's own crops: another JPEG library might not give the same bytes."""
        directory, tables = self.folder.crops_dir(self._source), [self.folder.table(self._source, "crops")]
        existing = set(tables[0]["name"].to_pylist())

        def write(names: list[str], cells: pa.Array) -> None:
            checksums = {}
            for name, cell in zip(names, pc.struct_field(cells, "bytes"), strict=True):
                if name not in existing and name not in checksums:
                    write_small(f"{directory}/{name}", crop := cell.as_py())
                    checksums[name] = xxh3_64_intdigest(crop)
            tables.append(table_of(TABLES["crops"], name=list(checksums), checksum=list(checksums.values())))

        for rows in self.version.groups(self._source, "region", ["image.bytes", "image_id", "bbox"]):
            rows = rows.filter(is_in(rows["image_id"], images["image_id"]))
            bbox = numbers(pc.list_flatten(rows["bbox"])).reshape(-1, 4)
            plan = plan_crops(images, positions(rows["image_id"], images["image_id"]), bbox)
            write(plan["name"].to_pylist(), whole(rows["image"]))
        if len(views := plan_deep_views(images)):
            deep_ids = images["image_id"].take(views["image"])
            for rows in self.version.groups(self._source, "image", ["image.bytes", "image_id", "original"]):
                rows = rows.filter(is_in(rows["image_id"], deep_ids) & numbers(rows["original"].is_valid()))
                write(views["name"].take(positions(rows["image_id"], deep_ids)).to_pylist(), whole(rows["image"]))
        crops = pa.concat_tables(tables)
        self.folder.set_table(
            self._source, "crops", crops.filter(first_of_each(positions(crops["name"], crops["name"])))
        )

    def _find_duplicates(self, images: pa.Table, paths: list[str], boxes: pa.Table, new: Indices) -> None:
        """Decodes each new image once, for its fingerprint and for the crops that were not published."""
        folder, source = self.folder, self._source
        captioned = boxes.filter(is_in(boxes["box"], folder.table(source, "captions", ["box"])["box"]))
        plan = plan_crops(images, positions(captioned["image_id"], images["image_id"]), bbox_of(captioned))
        decoded, crops = decode_and_crop(folder, source, paths, plan, new)
        for row, result in decoded.items():
            if result.damage:
                raise MircapsError(f"{paths[row]} cannot be decoded: {result.damage}. Run: mircaps verify")
        folder.set_table(source, "crops", crops)
        prints = [decoded[row].fingerprint for row in new.tolist()]
        added = dict(zip(images["sha256"].take(new).to_pylist(), prints, strict=True))
        add_fingerprints(folder, source, images["sha256"], added)
        update_duplicates(folder, source, images["sha256"], len(new))
