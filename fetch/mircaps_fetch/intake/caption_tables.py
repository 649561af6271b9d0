"""Joined captions as the stored `captions` and `unmatched` tables: cleansed, and merged with those held."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys, bbox_of
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    first_of_each,
    is_in,
    joined,
    numbers,
    positions,
    table_of,
    whole,
    with_column,
)
from mircaps_core.folder.chunks import rows_of
from mircaps_core.folder.store import ROWS_PER_TABLE_GROUP
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_core.text.cleanse import cleanse_all
from mircaps_fetch.captions.join import Joined
from mircaps_fetch.captions.names import REASONS, Miss
from mircaps_fetch.captions.targets import Targets


@dataclass
class Resolved:
    """For each caption of a file: the kept image that it belongs to or a Miss, and its box's key or 0."""

    joined: Joined
    image: Indices
    box: Keys
    # The images whose earlier captions from this file it replaces, where those are not all that arrive.
    replaces: Column | None = None


def resolve(found: Joined, targets: Targets) -> Resolved:
    """Follow duplicates to the images and boxes that were kept."""
    rows, image = targets.rows, found.image.copy()
    known = image >= 0
    image[known] = np.where(targets.keeper[image[known]] < 0, Miss.IMAGE_DROPPED, targets.keeper[image[known]])
    box = np.zeros(len(image), np.uint64)
    if found.label_row is not None:
        image = np.where((image >= 0) & (found.label_row < 0), found.label_row, image)
        own = np.flatnonzero(image >= 0)
        box[own] = rows.keys[found.label_row[own]]
        # A row that is not kept may still repeat one that is.
        if len(doubtful := own[~rows.kept[found.label_row[own]]]):
            image[doubtful[~is_in(box[doubtful], rows.keys[rows.kept])]] = Miss.BOX_DROPPED
    return Resolved(found, image[found.rows.record], box[found.rows.record])


def unmatched_table(resolved: Resolved, report: Report) -> pa.Table:
    rows, tables = resolved.joined.rows, [TABLES["unmatched"].empty_table()]
    for miss in np.unique(resolved.image[resolved.image < 0]).tolist():
        own = np.flatnonzero(resolved.image == miss)
        image, key = resolved.joined.keys_as_text(rows.record[own])
        reason = REASONS[Miss(miss)]
        report.add_all(f"caption kept aside: {reason}", image, key)
        columns = {"picture": image, "key": key, "text": rows.text.take(own)}
        tables.append(table_of(TABLES["unmatched"], origin=rows.file.origin, reason=reason, **columns))
    return pa.concat_tables(tables)


def set_aside(captions: pa.Table, reason: str, report: Report, keys: Column | str = "") -> pa.Table:
    """Rows of a `captions` table as rows of `unmatched`. `keys` say which box each was of."""
    report.add_all(f"caption kept aside: {reason}", captions["image_id"], keys)
    columns = {"origin": captions["origin"], "picture": captions["image_id"], "text": captions["text"]}
    return table_of(TABLES["unmatched"], key=keys, reason=reason, **columns)


def follow_boxes(captions: pa.Table, former: pa.Table, boxes: pa.Table, report: Report) -> tuple[pa.Table, pa.Table]:
    """Held captions, and those of them that lose their box, now that the `former` boxes have given way to `boxes`.

    A box that only changed its category keeps its captions.
    """
    keys = numbers(captions["box"]).copy()
    lost = is_in(keys, former["box"])
    if not lost.any():
        return captions, TABLES["unmatched"].empty_table()
    former = former.filter(is_in(former["box"], keys[lost]))
    new = boxes.filter(is_in(boxes["image_id"], former["image_id"]))
    successors: dict[tuple[object, ...], int] = {}
    for place, key in zip(_places(new), new["box"].to_pylist(), strict=True):
        successors[place] = 0 if place in successors else key
    moved = np.array([successors.get(place, 0) for place in _places(former)], np.uint64)
    keys[lost] = moved[positions(keys[lost], former["box"])]
    gone = captions.filter(lost & (keys == 0))
    bbox = bbox_of(former)[positions(gone["box"], former["box"])]
    key = joined("bbox=", *(part for side in bbox.T for part in (pa.array(side), " ")))
    aside = set_aside(gone, REASONS[Miss.BOX_GONE], report, key)
    captions = with_column(captions, "box", pa.array(keys))
    return captions.filter(~lost | (keys != 0)), aside


def _places(boxes: pa.Table) -> Iterator[tuple[object, ...]]:
    columns = (boxes["image_id"].to_pylist(), boxes["source_class"].to_pylist(), *bbox_of(boxes).T.tolist())
    return zip(*columns, strict=True)


def merged_captions(
    held: Iterable[pa.Table], held_count: int, new: Sequence[Resolved], rows: Indices, image_ids: Column, report: Report
) -> Iterator[pa.Table]:
    """The source's `captions` table, in pieces. `rows` has each incoming image's row in `image_ids`."""
    new_rows = [np.where(each.image >= 0, rows[each.image.clip(0)], -1) for each in new]
    total = max(held_count, sum(map(len, new_rows)), 1)
    step = max(1, len(image_ids) * ROWS_PER_TABLE_GROUP // total)
    spans = [(start, start + step) for start in range(0, len(image_ids), step)]
    texts = [whole(each.joined.rows.text) for each in new]
    for (start, end), earlier in zip(spans, rows_of(spans, image_ids, "captions", held), strict=True):
        arriving = []
        for each, own_rows, text in zip(new, new_rows, texts, strict=True):
            if len(own := np.flatnonzero((own_rows >= start) & (own_rows < end))):
                arriving.append(_cleansed(each, own, image_ids.take(own_rows[own]), text.take(own), report))
        merged = pa.concat_tables([earlier, *arriving])
        yield _without_repeats(merged, image_ids[start:end], report) if arriving else merged


def _cleansed(resolved: Resolved, own: Indices, image_ids: Column, text: Column, report: Report) -> pa.Table:
    rows, note = resolved.joined.rows, resolved.joined.note
    table = table_of(
        TABLES["captions"],
        image_id=image_ids,
        box=resolved.box[own],
        text=cleanse_all(text),
        aspect=rows.aspect.take(own),
        origin=rows.file.origin,
        note=note if note is None or isinstance(note, str) else note.take(rows.record[own]),
    )
    blank = pc.equal(table["text"], "")
    report.add_all("caption dropped: empty", table["image_id"].filter(blank), rows.file.origin)
    return table.filter(pc.invert(blank)) if pc.any(blank).as_py() else table


def _without_repeats(captions: pa.Table, image_ids: Column, report: Report) -> pa.Table:
    """Sorted by image, then by origin so that the order of separate additions does not matter."""
    images, origins = positions(captions["image_id"], image_ids), pc.unique(captions["origin"]).sort()
    order = np.lexsort((positions(captions["origin"], origins), images))
    boxes = numbers(captions["box"])
    subjects = np.where(boxes == 0, images.astype(np.uint64), boxes)[order]
    same_subject = np.unique(subjects, return_inverse=True)[1]
    same_text = numbers(whole(captions["text"]).dictionary_encode().indices)[order]
    first: Mask = first_of_each(same_subject * len(captions) + same_text)
    repeats = captions.take(order[~first])
    report.add_all("caption dropped: an exact duplicate", repeats["image_id"], repeats["text"])
    return captions.take(order[first])
