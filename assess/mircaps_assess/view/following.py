"""Keeping the index up with a folder that changes. Nothing is written to disk."""

import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from mircaps_assess.view.index import FolderIndex, ImageContents
from mircaps_assess.view.parts import Codes, IndexPart
from mircaps_assess.view.rows import ChosenCaptions, MemoryRows, PartRows, StoreRows, shard_rows
from mircaps_core.assessment import assessment_path
from mircaps_core.boxes import hashes_of
from mircaps_core.chosen import Filters
from mircaps_core.columns import Column, release_memory, sorted_positions, texts
from mircaps_core.errors import MircapsError
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.commit import stored_state
from mircaps_core.folder.packing import MOST_IMAGES_AT_ONCE, edited_images, in_chunks, pending_images, rows_of_images
from mircaps_core.folder.store import MANIFEST, Folder, digest, read_folder
from mircaps_core.parallel import in_parallel
from mircaps_core.selection import IdList


class LiveIndex:
    """After a change, only new shards are read. Edits that have not reached the shards lie in small parts over them."""

    def __init__(self, folder: Folder, filters: Filters) -> None:
        if not folder.manifest.sources:
            raise MircapsError(f"{folder.root} has no images. Add some with `mircaps add PATH --name NAME`.")
        if filters.keywords:
            filters.open_tables(folder)  # says which filter leaves nothing
        self.root, self.filters, self._listed = folder.root, filters, IdList(filters.ids) if filters.ids else None
        self._codes, self._lock = Codes(), threading.Lock()
        self._watched = (folder.root / MANIFEST, assessment_path(folder))
        self._packed: dict[str, IndexPart] = {}
        # By image id, the part that has it as edited.
        self._edited: dict[str, IndexPart] = {}
        self._stamps, self._contents_key, self._folder = [_stamp(path) for path in self._watched], "", folder
        self._index = self._build(self._stamps[1], None)

    @property
    def version(self) -> str:
        """Changes whenever what the page shows may have."""
        return digest([_stamp(path) for path in self._watched], not self._index.unread)

    def current(self, latest: tuple[int | None, Changes] | None = None) -> FolderIndex:
        """`latest` is a commit that was just made, whose rows then need not be read again."""
        with self._lock:
            if (stamps := [_stamp(path) for path in self._watched]) != self._stamps:
                if stamps[1] != self._stamps[1]:
                    self._packed, self._edited = {}, {}  # they hold CLIPScores
                self._index, self._stamps = self._build(stamps[1], latest), stamps
                self.read_ahead()
            return self._index

    def make_room(self, image_ids: Column) -> None:
        """These images' shards are about to be rewritten, which needs the memory that their captions take."""
        keys = np.unique(hashes_of(image_ids))
        with self._lock:
            for part in self._index.parts:
                if (sorted_positions(part.keys, keys) >= 0).any():
                    part.forget_captions()
            self._index = self._build(self._stamps[1], None)
        release_memory()

    def read_ahead(self) -> None:
        """Index the captions while the user looks at the first page. A request that meets a fault reports it."""

        def read(index: FolderIndex) -> None:
            with suppress(MircapsError, OSError):
                for part in index.largest_first:
                    if part.captions is None and index is self._index and threading.main_thread().is_alive():
                        index.captions_of(part)
                        if len(part.ids) > MOST_IMAGES_AT_ONCE or part not in self._edited.values():
                            release_memory()

        threading.Thread(target=read, args=(self._index,)).start()

    def _build(self, assessed: object, latest: tuple[int | None, Changes] | None) -> FolderIndex:
        folder = read_folder(self.root)
        sources = folder.manifest.sources.values()
        key = digest(assessed, [(each.tables.get("images"), each.tables.get("twins")) for each in sources])
        if key != self._contents_key:
            self._contents, self._contents_key = ImageContents(folder), key
        if not self._packed or _shown_shards(folder) != _shown_shards(self._folder):
            self._packed = self._packed_parts(folder)
        self._edited = self._edited_parts(folder, latest)
        self._folder, edited = folder, list(dict.fromkeys(self._edited.values()))
        packed = np.concatenate([np.zeros(0, np.uint64), *(part.keys for part in self._packed.values())])
        current = [np.isin(packed, hashes_of(texts(list(self._edited))), invert=True)]
        current += [
            np.array([self._edited.get(each) is part for each in part.ids.to_pylist()], bool) for part in edited
        ]
        parts = [*self._packed.values(), *edited]
        return FolderIndex(folder, parts, self.filters, self._codes, self._contents, np.concatenate(current))

    def _packed_parts(self, folder: Folder) -> dict[str, IndexPart]:
        # A set's captions are read from the store, whatever the shards show.
        of_set = digest(folder.manifest.caption_sets.get(self.filters.caption_set or ""))
        wanted = {digest(rows.shards, of_set): rows for rows in shard_rows(folder, self.filters)}
        new = [key for key in wanted if key not in self._packed]
        made = in_parallel(lambda key: self._part(folder, wanted[key]), new, "reading rows")
        parts = self._packed | dict(zip(new, made, strict=True))
        return {key: parts[key] for key in wanted}

    def _edited_parts(self, folder: Folder, latest: tuple[int | None, Changes] | None) -> dict[str, IndexPart]:
        pending, kept = pending_images(folder), {}
        now, before = folder.manifest, self._folder.manifest
        if pending and self._edited and stored_state(now, with_edits=False) == stored_state(before, with_edits=False):
            with suppress(MircapsError):  # `clean` may have deleted the former edits
                tables = ((before.edits(source), now.edits(source)) for source in now.sources)
                changed = {image_id for pair in tables for image_id in edited_images(folder, *pair)}
                kept = {each: self._edited[each] for each in pending if each in self._edited and each not in changed}
        if not (new := [each for each in pending if each not in kept]):
            return kept
        if len(new) > MOST_IMAGES_AT_ONCE:
            for some in in_chunks(folder, new):
                kept |= dict.fromkeys(some, self._part(folder, StoreRows(folder, some)))
            return kept
        known = latest[1].unpacked if latest and latest[0] == now.last.number else None
        rows = known[1] if known and set(new) <= set(known[0]) else rows_of_images(folder, new)
        return kept | dict.fromkeys(new, self._part(folder, MemoryRows(rows)))

    def _part(self, folder: Folder, rows: PartRows) -> IndexPart:
        chosen = ChosenCaptions(rows, folder, self.filters) if self.filters.chooses_captions else rows
        return IndexPart(chosen, self._codes, folder, self._listed)


def _shown_shards(folder: Folder) -> object:
    manifest = folder.manifest
    return [(name, each.domain, each.shards) for name, each in manifest.sources.items()], manifest.caption_sets


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns
