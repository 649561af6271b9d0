"""Joined captions as the stored `captions` and `unmatched` tables: cleansed, and merged with the existing ones."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from mircaps_core.boxes import Keys, hashes_of
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    equals,
    first_of_each,
    is_in,
    numbers,
    positions,
    sorted_positions,
    table_of,
    whole,
)
from mircaps_core.folder.chunks import image_rows, rows_about, rows_of
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_core.text.cleanse import cleanse_all
from mircaps_fetch.captions.join import Joined, JoinOptions
from mircaps_fetch.captions.names import REASONS, Miss
from mircaps_fetch.captions.targets import Targets

_CAPTIONS_PER_PIECE = 65_536
_MIX = np.uint64(0x9E3779B97F4A7C15)

# Gives these columns of a source's `captions` table, in pieces.
StoredCaptions = Callable[[Sequence[str]], Iterable[pa.Table]]


@dataclass
class Resolved:
    """For each caption of a file: the kept image that it belongs to or a Miss, and its box's key or 0."""

    joined: Joined
    image: Indices
    box: Keys
    # For each record of a user's file of region captions: its kept image or -1, and a hash of how it names its box.
    naming: tuple[Indices, Keys] | None = None


class _Line(NamedTuple):
    """A caption of a file, with how it names its box, and the box that this name leads to now or 0."""

    number: int
    name: int
    text: str
    box: int


def resolve(found: Joined, targets: Targets, options: JoinOptions | None = None) -> Resolved:
    """Follow duplicates to the images and boxes that were kept. `options` are those of a user's file."""
    rows, image = targets.rows, found.image.copy()
    known = image >= 0
    image[known] = np.where(targets.keeper[image[known]] < 0, Miss.IMAGE_DROPPED, targets.keeper[image[known]])
    box, naming = np.zeros(len(image), np.uint64), None
    if found.label_row is not None:
        naming = (image.clip(-1), _box_names(found.rows.keys, options)) if options else None
        image = np.where((image >= 0) & (found.label_row < 0), found.label_row, image)
        own = np.flatnonzero(image >= 0)
        box[own] = rows.keys[found.label_row[own]]
        # A row that is not kept may still repeat one that is.
        if len(doubtful := own[~rows.kept[found.label_row[own]]]):
            image[doubtful[~is_in(box[doubtful], rows.keys[rows.kept])]] = Miss.BOX_DROPPED
    return Resolved(found, image[found.rows.record], box[found.rows.record], naming)


def _box_names(keys: Mapping[str, Column], options: JoinOptions) -> Keys:
    """Equal for records that name a box in the same words, read with the same options."""
    salt = xxh3_64_intdigest(msgspec.json.encode((options.counting, options.bbox_format)))
    names = np.full(len(next(iter(keys.values()))), salt, np.uint64)
    for meaning in sorted(keys.keys() - {"image"}):
        encoded = whole(keys[meaning]).cast(pa.string()).fill_null("").dictionary_encode()
        names = names * _MIX + hashes_of(encoded.dictionary)[numbers(encoded.indices)]
    return names


def keep_on_regions(new: Resolved, stored: StoredCaptions, image_ids: Column, reordered: Column) -> None:
    """Where a file still names boxes as it did before the labels changed, leave its captions on their regions.

    `image_ids` has each incoming image's id, and `reordered` those whose label rows have just changed.
    """
    if new.naming is None:
        return
    rows, (images, names) = new.joined.rows, new.naming

    def earlier(*more: str) -> Iterator[pa.Table]:
        """What a file of this name has said about boxes."""
        for own in stored(["origin", *(columns := ["image_id", "box", "key", *more])]):
            ours = equals(own["origin"], rows.file.origin)
            yield own.select(columns).filter(ours & (numbers(own["box"]) != 0))

    if not (pieces := list(earlier())):
        return
    # Byte duplicates have one id, and the first of them stands for all.
    images = np.append(positions(image_ids, image_ids), -1)[images[rows.record]]
    names, boxes = names[rows.record], np.where(new.image >= 0, new.box, np.uint64(0))
    suspects = _renumbered_images(pa.concat_tables(pieces), images, names, boxes, image_ids, reordered)
    if not len(suspects):
        return
    before: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for own in earlier("text"):
        for row in rows_about(own, image_ids.take(suspects)).to_pylist():
            before[row["image_id"]].append(row)
    asked, now = np.flatnonzero(np.isin(images, suspects)), defaultdict[int, list[_Line]](list)
    for at, text in zip(asked.tolist(), cleanse_all(rows.text.take(asked)).to_pylist(), strict=True):
        now[images[at]].append(_Line(at, int(names[at]), text, int(boxes[at])))
    for image, lines in now.items():
        for at, box in _former_boxes(before[image_ids[image].as_py()], lines).items():
            new.image[at], new.box[at] = new.naming[0][rows.record[at]], box


def _renumbered_images(
    stored: pa.Table, images: Indices, names: Keys, boxes: Keys, image_ids: Column, reordered: Column
) -> Indices:
    """Those in which a name leads to another box than it did. `images`, `names` and `boxes` are by new caption."""
    places = images.astype(np.uint64) * _MIX + names
    order, owners = np.argsort(places), image_rows(stored, pa.table({"image_id": image_ids}))
    at = sorted_positions(owners.astype(np.uint64) * _MIX + numbers(stored["key"].fill_null(0)), places[order])
    elsewhere = (at >= 0) & (np.append(boxes[order], np.uint64(0))[at] != numbers(stored["box"]))
    # Format 1 did not store the names.
    unnamed = numbers(stored["key"].is_null()) & is_in(image_ids, reordered)[owners]
    return np.unique(owners[(owners >= 0) & (elsewhere | unnamed)])


def _former_boxes(stored: list[dict[str, Any]], lines: list[_Line]) -> dict[int, int]:
    """By the number of each of one image's lines: the box that its name stood for before.

    Empty unless the file still names boxes as it did: its texts must stand under their old names at least as often as
    they have followed their boxes to new names.
    """
    name_of, counts = {line.text: line.name for line in lines}, Counter(line.text for line in lines)
    for row in stored:
        if row["key"] is None and counts[row["text"]] == 1:
            row["key"] = name_of[row["text"]]
    old_box = {(row["key"], row["text"]): row["box"] for row in stored}
    old_name = {(row["box"], row["text"]): row["key"] for row in stored}
    stayed = sum(old_box.get((line.name, line.text), line.box) != line.box for line in lines)
    followed = sum(old_name.get((line.box, line.text), line.name) != line.name for line in lines)
    if stayed < max(followed, 1):
        return {}
    box_of = {row["key"]: row["box"] for row in stored}
    return {line.number: box_of[line.name] for line in lines if line.name in box_of}


def keep_off_successors(new: Resolved, stored: StoredCaptions, image_ids: Column, namesakes: pa.Table) -> None:
    """A file that says of a new photo only what it said of an earlier one of that name still means the earlier one."""
    rows, successor = new.joined.rows, dict(zip(*namesakes.to_pydict().values(), strict=True))
    said_before = {
        (successor[row["image_id"]], row["text"])
        for own in stored(["image_id", "box", "origin", "text"])
        for row in rows_about(own, namesakes["image_id"]).to_pylist()
        if row["origin"] == rows.file.origin
    }
    own = np.flatnonzero((new.image >= 0) & is_in(image_ids, namesakes["successor"])[new.image.clip(0)])
    said = list(
        zip(image_ids.take(new.image[own]).to_pylist(), cleanse_all(rows.text.take(own)).to_pylist(), strict=True)
    )
    rewritten = {image_id for image_id, text in said if (image_id, text) not in said_before}
    new.image[own[[image_id not in rewritten for image_id, _ in said]]] = Miss.SEVERAL_IMAGES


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


def merged_captions(
    existing: Iterable[pa.Table],
    count: int,
    new: Sequence[Resolved],
    rows: Indices,
    image_ids: Column,
    report: Report,
    corrected: Container[str] = (),
) -> Iterator[pa.Table]:
    """The source's `captions` table, in pieces. `rows` has each incoming image's row in `image_ids`.

    A file replaces what a file of its name said about the same image or box. One whose origin is `corrected` is the
    same file again, and replaces all that it said about the boxes of each image that it still speaks of.
    """
    new_rows = [np.where(each.image >= 0, rows[each.image.clip(0)], -1) for each in new]
    total = max(count, sum(map(len, new_rows)), 1)
    step = max(1, len(image_ids) * _CAPTIONS_PER_PIECE // total)
    spans = [(start, start + step) for start in range(0, len(image_ids), step)]
    texts = [whole(each.joined.rows.text) for each in new]
    for (start, end), earlier in zip(spans, rows_of(spans, image_ids, "captions", existing), strict=True):
        arriving = []
        for each, own_rows, text in zip(new, new_rows, texts, strict=True):
            if len(own := np.flatnonzero((own_rows >= start) & (own_rows < end))):
                arriving.append(said := _cleansed(each, own, image_ids.take(own_rows[own]), text.take(own), report))
                file = each.joined.rows.file
                column = "box" if file.level == "region" and file.origin not in corrected else "image_id"
                again = equals(earlier["origin"], file.origin)
                again &= (numbers(earlier["box"]) != 0) == (file.level == "region")
                earlier = earlier.filter(~(again & is_in(earlier[column], said[column]))) if again.any() else earlier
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
        key=resolved.naming and resolved.naming[1][rows.record[own]],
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
