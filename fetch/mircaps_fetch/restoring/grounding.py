"""Published masks, descriptions and grounded captions, stored as if `mircaps ground` had made them here."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys
from mircaps_core.columns import (
    Indices,
    is_in,
    lists,
    numbers,
    offsets_of,
    owners_of,
    positions,
    table_of,
    take_or_null,
    whole,
)
from mircaps_core.folder.generated import Subjects, grounding_results
from mircaps_core.folder.grounding import Grounding, Kind, scene_subjects
from mircaps_core.folder.store import Folder
from mircaps_core.published import box_keys_of, restricted_name
from mircaps_core.report import Report
from mircaps_core.schemas import GROUNDED, GROUNDING
from mircaps_core.text.compose import opening_of
from mircaps_fetch.restoring.version import Version

OWN_RESULT_STAYS = "published mask, description or grounded caption unused: this folder has made its own"
SCENE_LOST = "grounded caption not restored: one of its boxes was not"


class GroundingRestorer:
    """For a source whose `images`, `boxes` and `captions` tables are set. `published_keys` name its boxes."""

    def __init__(self, folder: Folder, version: Version, source: str, published_keys: Keys, report: Report) -> None:
        self._published_keys, self._origin = (
            published_keys,
            f"published:{version.release.repo}@v{version.release.version}",
        )
        self._folder, self._version, self._source, self._report = folder, version, source, report
        self._images, self._boxes = folder.table(source, "images"), folder.table(source, "boxes")
        self._owners = positions(self._boxes["image_id"], self._images["image_id"])
        images, self._box_subjects = np.split(Subjects(self._images, self._boxes).keys, [len(self._images)])
        self._scene_subjects = scene_subjects(images, self._box_subjects, self._owners)
        captions = folder.table(source, "captions", ["image_id", "box", "text"])
        self._image_captions = captions.filter(numbers(captions["box"]) == 0)
        first = positions(self._boxes["box"], captions["box"])
        self._first_captions = take_or_null(captions["text"], first)

    def store(self) -> None:
        entry, origin = self._folder.manifest.grounding, self._origin
        entry.runs.append({"published": origin})
        same = {"run": len(entry.runs) - 1, "origin": origin}
        found: dict[Kind, list[pa.Table]] = {"masks": [], "descriptions": [], "scenes": []}
        existing = Grounding(self._folder)
        made_here = [number for number, run in enumerate(entry.runs) if "published" not in run]
        for config in (GROUNDED.name, restricted_name(GROUNDED.name)):
            for rows in self._version.groups(
                self._source, config, ["image_id", "caption", "spans", "objects", "method"]
            ):
                for kind, columns in self._results(
                    rows.filter(is_in(rows["image_id"], self._images["image_id"]))
                ).items():
                    # The latest run counts, so a published result would hide the user's own for good.
                    own = np.isin(existing[kind].runs(columns["subject"], final_only=True), made_here)
                    results = table_of(GROUNDING[kind], **same | columns)
                    self._report.add_all(OWN_RESULT_STAYS, results["sha256"].filter(own), kind)
                    found[kind].append(results.filter(~own))
                self._flush(found, least_bytes=64 << 20)
        self._flush(found, least_bytes=0)

    def _flush(self, found: dict[Kind, list[pa.Table]], least_bytes: int) -> None:
        for kind, tables in found.items():
            if sum(map(len, tables)) and sum(table.nbytes for table in tables) >= least_bytes:
                grounding_results(self._folder, kind).append(pa.concat_tables(tables))
                tables.clear()

    def _results(self, rows: pa.Table) -> dict[Kind, dict[str, Any]]:
        objects = whole(rows["objects"])
        values = {field.name: pc.list_flatten(objects.field(field.name)) for field in objects.type}
        at = self._box_rows(values["region_id"])

        def of_boxes(column: str, results: pa.Array, chosen: pa.Array) -> dict[str, Any]:
            wanted = numbers(chosen) & (at >= 0)
            hashes = self._images["sha256"].take(self._owners[at[wanted]])
            return {
                "subject": self._box_subjects[at[wanted]],
                "sha256": hashes,
                "settled": True,
                column: results.filter(wanted),
            }

        # A box that no model described shows its first caption.
        described, plain = values["description"], take_or_null(self._first_captions, at)
        is_own = pc.and_(described.is_valid(), pc.not_equal(described, plain).fill_null(True))
        results: dict[Kind, dict[str, Any]] = {"descriptions": of_boxes("text", described, is_own)}
        if "mask" in values:
            origins = values["mask_origin"] if len(values["mask_origin"]) == len(at) else pa.nulls(len(at), pa.string())
            by_model = pc.and_(values["mask"].is_valid(), pc.not_equal(origins, "source").fill_null(True))
            results["masks"] = of_boxes("counts", pc.struct_field(values["mask"], "counts"), by_model)
            results["masks"] |= of_boxes("origin", origins.fill_null(self._origin), by_model)
        lost = np.bincount(owners_of(objects.field("region_id"))[at < 0], minlength=len(rows)) > 0
        self._report.add_all(SCENE_LOST, rows["image_id"].filter(lost))
        results["scenes"] = self._scenes(rows.filter(~lost))
        return results

    def _scenes(self, rows: pa.Table) -> dict[str, Any]:
        """Composed ones too, since they may rest on brief descriptions that no row holds. `ground` may redo those."""
        cuts = self._opening_lengths(rows)
        rows, cuts = rows.filter(cuts >= 0), cuts[cuts >= 0]
        images, spans = positions(rows["image_id"], self._images["image_id"]), whole(rows["spans"])
        scene_of_span, named = owners_of(spans.field("start")), spans.field("region_ids").flatten()
        starts, ends = (
            pa.array(numbers(spans.field(name).flatten()) - cuts[scene_of_span], pa.int32())
            for name in ("start", "end")
        )
        subjects = lists(
            offsets_of(owners_of(named), len(named)), pa.array(self._box_subjects[self._box_rows(named.flatten())])
        )
        linked = pa.StructArray.from_arrays([starts, ends, subjects], ["start", "end", "subjects"])
        return {
            "subject": self._scene_subjects[images],
            "sha256": self._images["sha256"].take(images),
            "settled": pc.not_equal(rows["method"], "composed"),
            "caption": [caption[cut:] for caption, cut in zip(rows["caption"].to_pylist(), cuts, strict=True)],
            "spans": lists(offsets_of(scene_of_span, len(rows)), linked),
            "method": rows["method"],
        }

    def _opening_lengths(self, rows: pa.Table) -> Indices:
        """A composed scene is stored without the image's caption that opens it, which packing puts back.

        Gives how many characters to cut from each; -1 if it opens otherwise, so that it is composed anew.
        """
        own = self._image_captions.filter(is_in(self._image_captions["image_id"], rows["image_id"]))
        captions = defaultdict(list)
        for image_id, text in zip(own["image_id"].to_pylist(), own["text"].to_pylist(), strict=True):
            captions[image_id].append(text)
        lengths = []
        for row in rows.select(["image_id", "caption", "method"]).to_pylist():
            opening = opening_of(captions[row["image_id"]]) if row["method"] == "composed" else ""
            start = opening and f"{opening} "
            lengths.append(len(start) if row["caption"].startswith(start) else -1)
        return np.array(lengths, np.int64)

    def _box_rows(self, region_ids: pa.Array) -> Indices:
        return positions(box_keys_of(region_ids), self._published_keys)
