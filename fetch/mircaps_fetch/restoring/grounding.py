"""Published masks, descriptions and grounded captions, stored as if `mircaps ground` had made them here."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys
from mircaps_core.columns import (
    Indices,
    Mask,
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
from mircaps_core.folder.grounding import Grounding, Kind, scene_subjects, with_captions
from mircaps_core.folder.store import Folder
from mircaps_core.published import box_keys_of, restricted_name
from mircaps_core.report import Report
from mircaps_core.schemas import GROUNDED, GROUNDING
from mircaps_fetch.restoring.version import Version

OWN_RESULT_STAYS = "published mask, description or grounded caption unused: this folder has made its own"
SCENE_LOST = "grounded caption not restored: one of its boxes was not"


class GroundingRestorer:
    """For a source whose `images`, `boxes` and `captions` tables are set. `published_keys` name its boxes."""

    def __init__(self, folder: Folder, version: Version, source: str, published_keys: Keys, report: Report) -> None:
        self._published_keys = published_keys
        self._origin = f"published:{version.release.repo}@v{version.release.version}"
        self._folder, self._version, self._source, self._report = folder, version, source, report
        self._images, self._boxes = folder.table(source, "images"), folder.table(source, "boxes")
        self._owners = positions(self._boxes["image_id"], self._images["image_id"])
        images, self._box_subjects = np.split(Subjects(self._images, self._boxes).keys, [len(self._images)])
        self._scene_subjects = scene_subjects(images, self._box_subjects, self._owners)
        captions = folder.table(source, "captions", ["box", "text"])
        first = positions(self._boxes["box"], captions["box"])
        self._first_captions = take_or_null(captions["text"], first)
        boxes = positions(captions["box"], self._boxes["box"])
        said, boxes = captions["text"].filter(boxes >= 0), boxes[boxes >= 0]
        self._quoting = with_captions(self._scene_subjects, said, self._box_subjects[boxes], self._owners[boxes])

    def store(self) -> None:
        entry, origin = self._folder.manifest.grounding, self._origin
        entry.runs.append({"published": origin})
        same = {"run": len(entry.runs) - 1, "origin": origin}
        found: dict[Kind, list[pa.Table]] = {"masks": [], "descriptions": [], "scenes": []}
        existing = Grounding(self._folder)
        made_here = [number for number, run in enumerate(entry.runs) if "published" not in run]

        def is_own(kind: Kind, subjects: Keys) -> Mask:
            return np.isin(existing[kind].runs(subjects, final_only=True), made_here)

        either = np.stack([self._scene_subjects, self._quoting])
        own_scenes = either[:, is_own("scenes", either[0]) | is_own("scenes", either[1])]
        needed = ["image_id", "caption", "spans", "objects", "method"]
        for config in (GROUNDED.name, restricted_name(GROUNDED.name)):
            for rows in self._version.groups(self._source, config, needed):
                rows = rows.filter(is_in(rows["image_id"], self._images["image_id"]))
                for kind, columns in self._results(rows).items():
                    # The latest run counts, so a published result would hide the user's own for good.
                    own = is_own(kind, columns["subject"]) | np.isin(columns["subject"], own_scenes)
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
        owners, stands_in = owners_of(objects.field("region_id")), numbers(described.is_valid()) & ~numbers(is_own)
        lost, quotes = (np.bincount(owners[each], minlength=len(rows)) > 0 for each in (at < 0, stands_in))
        self._report.add_all(SCENE_LOST, rows["image_id"].filter(lost))
        results["scenes"] = self._scenes(rows.append_column("quotes", pa.array(quotes)).filter(~lost))
        return results

    def _scenes(self, rows: pa.Table) -> dict[str, Any]:
        """A composed one is composed again at packing. It is stored only if `ground` had it name every object."""
        named = whole(rows["spans"]).field("region_ids")
        scene_of_id = owners_of(named)[owners_of(named.flatten())]
        _, first = np.unique(self._box_rows(named.flatten().flatten()), return_index=True)
        objects = numbers(pc.list_value_length(whole(rows["objects"]).field("region_id")))
        is_whole = np.bincount(scene_of_id[first], minlength=len(rows)) == objects
        rows = rows.filter(is_whole | numbers(pc.not_equal(rows["method"], "composed")))

        images, spans = positions(rows["image_id"], self._images["image_id"]), whole(rows["spans"])
        named = spans.field("region_ids").flatten()
        subjects = lists(
            offsets_of(owners_of(named), len(named)), pa.array(self._box_subjects[self._box_rows(named.flatten())])
        )
        columns = [spans.field("start").flatten(), spans.field("end").flatten(), subjects]
        linked = pa.StructArray.from_arrays(columns, ["start", "end", "subjects"])
        is_written = numbers(pc.not_equal(rows["method"], "composed"))
        quotes = is_written & numbers(rows["quotes"])
        return {
            "subject": np.where(quotes, self._quoting[images], self._scene_subjects[images]),
            "sha256": self._images["sha256"].take(images),
            "settled": is_written,
            "caption": rows["caption"],
            "spans": lists(offsets_of(owners_of(spans.field("start")), len(rows)), linked),
            "method": rows["method"],
        }

    def _box_rows(self, region_ids: pa.Array) -> Indices:
        return positions(box_keys_of(region_ids), self._published_keys)
