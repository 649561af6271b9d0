"""A source as its rows show it: what was imported, the generated captions in use, and people's edits on top."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa

from mircaps_core.columns import Column, conformed, equals, first_of_each, is_in, joined, numbers, table_of, texts
from mircaps_core.folder.chunks import CHUNKS_AT_ONCE, Chunk, by_chunk, chunk_places, in_order_of, read_chunk
from mircaps_core.folder.edits import dropped_images, edits_of, with_edited_boxes, with_edited_captions
from mircaps_core.folder.generated import Subjects, caption_results
from mircaps_core.folder.manifest import CaptionUse, ChunkPlace, StoredFile
from mircaps_core.folder.store import Folder, digest
from mircaps_core.parallel import on_threads
from mircaps_core.schemas import BBOX, HUMAN, TABLES

# Raise this when the same tables would give other rows: every folder then repacks when it next changes.
ROWS_VERSION = 2
# In place of a set's name: the captions that came with the source. No set can have this name.
IMPORTED = "(imported)"


def content_digest(folder: Folder, source: str, *, with_edits: bool = True) -> str:
    """Changes whenever anything that is derived from the source's own tables would."""
    entry, sets = folder.source(source), folder.manifest.caption_sets
    used = [(sets[name].origin, sets[name].parts, use) for name, use in sets_in_use(folder, source).items()]
    edits = with_edits and folder.manifest.edits(source)
    return digest(ROWS_VERSION, entry.imported, used, entry.inputs, entry.domain, edits)


def sets_in_use(folder: Folder, source: str) -> dict[str, CaptionUse]:
    """The sets that the source's rows draw on, in the order in which they are applied."""
    sets = sorted(folder.manifest.caption_sets.items(), key=lambda item: item[1].order.get(source, 0))
    uses = {name: each.use.get(source, "off") for name, each in sets}
    return {name: "fill" if use == "default" else use for name, use in uses.items() if use != "off"}


def choose_use(folder: Folder, name: str, source: str, use: CaptionUse | Literal["default"]) -> None:
    """Of two sets that replace, the later choice wins; of two that fill, the earlier. Counts from the next commit."""
    sets = folder.manifest.caption_sets
    if sets[name].use.get(source) != use or (use == "replace" and list(sets_in_use(folder, source))[-1] != name):
        sets[name].order[source] = max(other.order.get(source, 0) for other in sets.values()) + 1
        sets[name].use[source] = use


class Layers:
    """Reads a source's chunks with their layers put together.

    `caption_set` gives that set's captions alone, or with `IMPORTED` the source's. `without` names a set to leave out.
    """

    def __init__(self, folder: Folder, source: str, caption_set: str | None = None, without: str = "") -> None:
        if caption_set is not None and caption_set != IMPORTED:
            folder.caption_set(caption_set)  # raises if there is none
        self._folder, self._source, self._alone = folder, source, caption_set
        self._sets = {caption_set: "fill"} if caption_set else dict(sets_in_use(folder, source))
        self._sets.pop(without, None)
        self.places, self.edits = chunk_places(folder, source), folder.table(source, "edits").combine_chunks()

    def parts(self, place: ChunkPlace) -> list[tuple[str, str, list[StoredFile]]]:
        """Each set that speaks of the chunk: its name, its use, and the parts that do."""
        stores = {name: caption_results(self._folder, name) for name in self._sets}
        return [
            (name, self._sets[name], [store.parts[number] for number in place.parts[store.name]])
            for name, store in stores.items()
            if store.name in place.parts
        ]

    def read(self, place: ChunkPlace, image_ids: Column | None = None) -> Chunk:
        return self.over(read_chunk(self._folder, self._source, place, image_ids), place)

    def over(self, imported: Chunk, place: ChunkPlace) -> Chunk:
        chunk = with_edited_boxes(imported, self.edits)
        captions = chunk.captions if self._alone in (None, IMPORTED) else chunk.captions[:0]
        for name, use, parts in self.parts(place):
            generated = self._generated(chunk, name, parts)
            if use == "replace":
                # A published version brings people's edits as imported captions.
                by_people = equals(captions["origin"], HUMAN)
                captions = captions.filter(by_people | ~is_in(chunk.owners(captions), chunk.owners(generated)))
            else:
                generated = generated.filter(~is_in(chunk.owners(generated), chunk.owners(captions)))
            captions = in_order_of(chunk.images, captions, generated)
        if captions is not chunk.captions:
            chunk = replace(chunk, captions=captions)
        return chunk if self._alone else with_edited_captions(chunk)

    def of_images(self, image_ids: Iterable[str]) -> Iterator[tuple[ChunkPlace, Chunk]]:
        """Those of these images that the source shows, a chunk's at a time."""
        wanted = [(self.places[number], texts(own)) for number, own in by_chunk(self.places, image_ids).items()]
        return on_threads(lambda each: (each[0], self.read(*each)), wanted, 1, CHUNKS_AT_ONCE)

    def _generated(self, chunk: Chunk, name: str, parts: list[StoredFile]) -> pa.Table:
        """The set's captions as rows of a `captions` table, whatever order they were written in."""
        caption_set, subjects = self._folder.manifest.caption_sets[name], chunk.subjects
        found, places = [TABLES["captions"].empty_table()], [np.zeros(0, np.int64)]
        for part in parts:
            if not ((at := subjects.find(self._folder.read(part, ["subject"])[0])) >= 0).any():
                continue
            rows = self._folder.read(part, ["aspect", "rank", "text", "score", "sampling"])
            wanted = (at >= 0) & numbers(rows["text"].is_valid())
            rows, at = rows.filter(wanted), at[wanted]
            own = {column: rows[column] for column in ("text", "aspect", "score")}
            own["image_id"] = chunk.images["image_id"].take(subjects.images[at])
            own["note"] = joined(f"recipe={caption_set.settings['recipe']} ", rows["sampling"])
            found.append(table_of(TABLES["captions"], box=subjects.boxes[at], origin=caption_set.origin, **own))
            places.append(at * 256 + numbers(rows["rank"]))
        # Two workers may have been given the same subject, if one of them seemed dead.
        place = np.concatenate(places)
        first = np.flatnonzero(first_of_each(place))
        return pa.concat_tables(found).take(first[np.argsort(place[first])])


def chunks_in_use(folder: Folder, source: str, caption_set: str | None = None, without: str = "") -> Iterator[Chunk]:
    """The source, a chunk at a time. The arguments are those of `Layers`."""
    layers = Layers(folder, source, caption_set, without)
    return map(layers.read, layers.places)


def chunk_of(folder: Folder, source: str, image_ids: Iterable[str], caption_set: str | None = None) -> Chunk:
    """Only these images."""
    chunks = [chunk for _, chunk in Layers(folder, source, caption_set).of_images(image_ids)]
    names = ("images", "boxes", "captions", "edits")
    return Chunk(
        *(pa.concat_tables([TABLES[name].empty_table(), *(getattr(each, name) for each in chunks)]) for name in names)
    )


def shown_images(folder: Folder, source: str, columns: list[str] | None = None) -> pa.Table:
    """The source's `images` table without those that a person has dropped."""
    if not folder.manifest.edits(source):
        return folder.table(source, "images", columns)
    images = folder.table(source, "images", columns and list(dict.fromkeys([*columns, "image_id", "sha256"])))
    dropped = dropped_images(edits_of(folder.table(source, "edits", ["image_id", "sha256", "box", "dropped"]), images))
    return images.filter(~is_in(images["image_id"], dropped["image_id"])).select(columns or images.column_names)


def shown_tables(folder: Folder, source: str) -> tuple[pa.Table, pa.Table]:
    """A whole source's images and boxes, with people's edits. The boxes lack their masks, which can be large."""
    boxes = folder.table(source, "boxes", ["image_id", "box", *BBOX, "category", "source_class", "origin", "anchor"])
    imported = Chunk(
        folder.table(source, "images"), conformed(boxes, TABLES["boxes"]), TABLES["captions"].empty_table()
    )
    chunk = with_edited_boxes(imported, folder.table(source, "edits"))
    return chunk.images, chunk.boxes


def subjects_of(folder: Folder, source: str) -> Subjects:
    """Those of `shown_tables`. Hashing a million boxes takes a second, so a command does it once."""
    return folder.remembered(
        _subjects, (source, [folder.stored(source, name) for name in ("images", "boxes", "edits")])
    )


def _subjects(folder: Folder, key: tuple[str, object]) -> Subjects:
    return Subjects(*shown_tables(folder, key[0]))
