"""Finding the shards to read: the folder's own, or others that are made on demand with other captions."""

from collections.abc import Callable, Container, Iterable

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_128

from mircaps_core.columns import Mask, joined
from mircaps_core.folder.in_use import ROWS_VERSION
from mircaps_core.folder.manifest import Shard, StoredFile
from mircaps_core.folder.packing import ROWS_PER_GROUP, rows_with_set
from mircaps_core.folder.rows import image_cells
from mircaps_core.folder.store import Folder, digest
from mircaps_core.progress import progress
from mircaps_core.schemas import CONFIGS, IMAGE_CELL, ROWS


class ShardFinder:
    """A set's captions need not be in any shard, and a caption cannot be taken out of a grounded one again. Rows with
    such captions are built from the store, and kept under `work/` until `clean` deletes them with their crops."""

    def __init__(
        self, folder: Folder, caption_set: str | None, passing: Callable[[pa.Table], Mask] | None, rule: object
    ) -> None:
        """`passing` chooses among captions, and `rule` differs whenever it would choose others."""
        self._folder, self._caption_set, self._passing, self._rule = folder, caption_set, passing, rule
        chunks = (shards for entry in folder.manifest.sources.values() for shards in entry.shards.values())
        # For each shard's path, the folder's own shards of the same chunk.
        self._siblings = {shard.file.path: shards for shards in chunks for shard in shards}

    def of(self, config: str, sources: Container[str], splits: Container[str]) -> list[tuple[str, Shard]]:
        shards = self._folder.manifest.shards("image" if self._is_rebuilt(config) else config)
        shards = [(source, shard) for source, shard in shards if source in sources and shard.split in splits]
        if not self._is_rebuilt(config):
            return shards
        found = []
        with progress("Gathering the chosen captions", len(shards)) as advance:
            for source, shard in shards:
                if made := self.beside(source, shard, config):
                    found.append((source, made))
                advance(1)
        return found

    def beside(self, source: str, shard: Shard, config: str) -> Shard | None:
        """The shard of this config about the same images."""
        siblings = self._siblings[shard.file.path]
        own = {each.config: each for each in siblings if each.split == shard.split}
        if not self._is_rebuilt(config):
            return own.get(config)
        file = self._rebuilt(source, own, config)
        self._siblings[file.path] = siblings
        return Shard(config, shard.split, file) if file.rows else None

    def _is_rebuilt(self, config: str) -> bool:
        return bool(self._caption_set or (self._passing and CONFIGS[config].woven))

    def _rebuilt(self, source: str, own: dict[str, Shard], config: str) -> StoredFile:
        folder, name, passing = self._folder, self._caption_set, self._passing if CONFIGS[config].woven else None
        of_set, edits = folder.manifest.caption_sets.get(name or ""), folder.manifest.edits(source)
        captions = (name, of_set.parts if of_set else folder.stored(source, "captions"), passing and self._rule)
        unpacked_edits = edits != folder.source(source).packed_edits and edits
        stem = f"work/.chosen/{config}-{digest(ROWS_VERSION, str(folder.root), own, captions, unpacked_edits)}"
        if not (path := next(folder.root.glob(f"{stem}-*.parquet"), None)):
            rows = rows_with_set(folder, source, own["image"], name, config, passing)
            path = folder.root / folder.store(stem, ROWS[config], [rows], ROWS_PER_GROUP).path
        # The name ends in a hash of the content, so it can stand for one.
        return StoredFile(path.relative_to(folder.root).as_posix(), path.stem, pq.read_metadata(path).num_rows)


def content_digest(folder: Folder, shards: Iterable[tuple[str, Shard]]) -> str:
    """Of the shards' bytes except their paths."""
    hasher = xxh3_128()
    for _, shard in shards:
        with folder.parquet(shard.file) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            columns = [group.column(at) for group in groups for at in range(group.num_columns)]
        content = memoryview((folder.root / shard.file.path).read_bytes())
        for column in columns:
            if column.path_in_schema not in ("image.path", "context.path"):
                start = column.dictionary_page_offset or column.data_page_offset
                hasher.update(content[start : start + column.total_compressed_size])
    return hasher.hexdigest()


def repointed(rows: pa.Table, folder: Folder) -> pa.Table:
    """For a moved folder whose shards cannot be repaired, such as a read-only mount."""
    if folder.manifest.root != str(folder.root):
        for number, field in enumerate(rows.schema):
            if field.type == IMAGE_CELL:
                inside = pc.utf8_slice_codeunits(pc.struct_field(rows[number], "path"), len(folder.manifest.root))
                rows = rows.set_column(number, field, image_cells(joined(str(folder.root), inside)))
    return rows
