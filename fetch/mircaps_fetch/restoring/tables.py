"""Storing a published source: its open images and crops, the restricted images that were found, and their rows."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from mircaps_core.boxes import bbox_of, region_ids
from mircaps_core.columns import (
    Indices,
    Mask,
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
from mircaps_core.folder.exclusions import EXCLUDED_REASON
from mircaps_core.folder.files import names_in, read_small, sha256_of, write_small
from mircaps_core.folder.restrictions import remember_duplicates
from mircaps_core.folder.store import Folder
from mircaps_core.images.reading import read_header
from mircaps_core.progress import progress
from mircaps_core.report import Report
from mircaps_core.schemas import BBOX, TABLES
from mircaps_fetch.intake.caption_tables import set_aside
from mircaps_fetch.intake.duplicate_tables import add_fingerprints, update_duplicates
from mircaps_fetch.restoring.grounding import GroundingRestorer
from mircaps_fetch.restoring.hosted import Hosted, name_key
from mircaps_fetch.restoring.rows import PublishedImages, read_captions
from mircaps_fetch.restoring.version import Version

NOT_FOUND = "image not restored: it was not found"
CHANGED = "image not restored: the copy that was found has another hash"
DISPLACED = "image taken out: it was here, but the version lacks it"
BOX_LOST = "box not restored: it is not among its source's labels"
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
        held = folder.table(source, "images")
        self.report.add_all(DISPLACED, held["image_id"].filter(~is_in(held["sha256"], published.images["sha256"])))
        self._stage_open_images()
        images, paths = self._placed(published.images.filter(self._arrived()), held)
        boxes = self._boxes(images)
        release_memory()
        self._store_captions(images, boxes)
        self._store_crops(images)
        release_memory()
        new = np.flatnonzero(~is_in(images["sha256"], held["sha256"]))
        self._find_duplicates(images, paths, boxes, new)
        folder.set_table(source, "images", images)
        folder.set_table(source, "boxes", boxes)
        if self.version.release.sources[source].grounded:
            GroundingRestorer(folder, self.version, source, self.report).store()
        hashes = published.images["sha256"]
        folder.set_table(source, "leaks", table_of(TABLES["leaks"], sha256=hashes.filter(published.leaks)))
        remember_duplicates(folder, self.version.release.twins)
        folder.source(source).inputs = {key: published.inputs[key] for key in sorted(set(images["input"].to_pylist()))}
        # In the same commit as the rows, so that after a kill they do not pass for the user's own.
        folder.source(source).facts["restored"] = {"state": "", "lacking": len(self.hosted.wanted)}
        self.hosted.staging.move_in(zip(paths, images["file_name"].to_pylist(), strict=True))
        return len(new)

    def _stage_open_images(self) -> None:
        hashes, staging = self.published.images["sha256"], self.hosted.staging
        wanted = set(hashes.filter(numbers(self.published.restrictions.is_null()) & ~self.excluded).to_pylist())
        wanted -= self.hosted.in_place
        with progress(f"{self._source}: unpacking images", len(wanted)) as advance:
            for rows in (
                self.version.groups(self._source, "image", ["image.bytes", "original", "sha256"]) if wanted else ()
            ):
                files = pc.coalesce(rows["original"], pc.struct_field(rows["image"], "bytes"))
                for sha256, file in zip(rows["sha256"].to_pylist(), files, strict=True):
                    if sha256 in wanted:
                        if hashlib.sha256(data := file.as_py() or b"").hexdigest() != sha256:
                            raise MircapsError(
                                f"An image in {self.version.location} does not have the hash {sha256} that its row "
                                "states, so it was changed after publishing. Ask the repository's owner about it."
                            )
                        write_small(staging.path(sha256), data)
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

    def _placed(self, images: pa.Table, held: pa.Table) -> tuple[pa.Table, list[str]]:
        """The table with `deep` read from the files and with names that overwrite nothing, and where the files are."""
        before = {row["sha256"]: row for row in held.select(["sha256", "file_name", "deep"]).to_pylist()}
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
        columns = {name: images[name] for name in images.column_names} | {"file_name": names, "deep": deep}
        return table_of(TABLES["images"], **columns), paths

    def _holds(self, name: str, sha256: str) -> bool:
        return (self._directory / name).is_file() and sha256_of(self._directory / name) == sha256

    def _boxes(self, images: pa.Table) -> pa.Table:
        """The published boxes. A withheld one gets the coordinates of the source's box that has its key."""
        boxes = self.published.boxes.filter(is_in(self.published.boxes["image_id"], images["image_id"]))
        known = pa.concat_tables([*self.hosted.boxes, self.folder.table(self._source, "boxes")])
        same = take_or_null(known, positions(boxes["box"], known["box"]))
        for name in (*BBOX, "row", "source_class"):
            boxes = with_column(boxes, name, pc.coalesce(same[name], boxes[name]))
        self.report.add_all(BOX_LOST, region_ids(boxes.filter(boxes["x"].is_null())))
        return boxes.filter(boxes["x"].is_valid())

    def _store_captions(self, images: pa.Table, boxes: pa.Table) -> None:
        captions, earlier = read_captions(self.version, self._source), self.folder.table(self._source, "unmatched")
        aside = [earlier.filter(~is_in(earlier["reason"], texts([_NO_IMAGE, _NO_BOX])))]
        if not self.was_restored and len(held := self.folder.table(self._source, "captions")):
            ours, theirs = (joined(region_ids(table), table["text"]) for table in (held, captions))
            aside.append(self._set_aside(held.filter(~is_in(ours, theirs)), "the version lacks it"))
        captions = captions.filter(
            ~is_in(captions["image_id"], self.published.images["image_id"].filter(self.excluded))
        )
        has_image = is_in(captions["image_id"], images["image_id"])
        has_box = (numbers(captions["box"]) == 0) | is_in(captions["box"], boxes["box"])
        aside.append(self._set_aside(captions.filter(~has_image), _NO_IMAGE))
        aside.append(self._set_aside(captions.filter(has_image & ~has_box), _NO_BOX))
        self.folder.set_table(self._source, "unmatched", pa.concat_tables(aside))
        self.folder.set_table(self._source, "captions", captions.filter(has_image & has_box))

    def _set_aside(self, captions: pa.Table, reason: str) -> pa.Table:
        keys = pc.if_else(pc.equal(captions["box"], pa.scalar(0, pa.uint64())), "", region_ids(captions))
        return set_aside(captions, reason, self.report, keys)

    def _store_crops(self, images: pa.Table) -> None:
        """The publisher's own crops: another JPEG library might not give the same bytes."""
        directory, tables = self.folder.crops_dir(self._source), [self.folder.table(self._source, "crops")]
        held = set(tables[0]["name"].to_pylist())

        def write(names: list[str], cells: pa.Array) -> None:
            checksums = {}
            for name, cell in zip(names, pc.struct_field(cells, "bytes"), strict=True):
                if name not in held and name not in checksums:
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
            for rows in self.version.groups(self._source, "image", ["image.bytes", "image_id"]):
                rows = rows.filter(is_in(rows["image_id"], deep_ids))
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
