"""Where a part's rows come from: its shards, or the store for what the shards do not show."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.chosen import Filters
from mircaps_core.columns import whole, with_column
from mircaps_core.folder.manifest import Shard
from mircaps_core.folder.packing import rows_of_images
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import CONFIGS, ROWS
from mircaps_core.selection import caption_info, set_named, with_only

# Gives at least these columns of a config's rows.
RowReader = Callable[[str, Sequence[str]], pa.Table]
Tables = Mapping[str, pa.Table]


class PartRows(Protocol):
    def images(self, columns: Sequence[str]) -> pa.Table:
        """Rows of `image`, with their `split`. This is quick, and may leave out the captions."""

    def reader(self) -> RowReader: ...

    def of_image(self, image_id: str) -> Tables: ...


@dataclass(frozen=True)
class ShardRows:
    """The shards of one chunk and split, by config."""

    folder: Folder
    shards: Mapping[str, Shard]

    def images(self, columns: Sequence[str]) -> pa.Table:
        rows = self._read("image", columns)
        return rows.append_column("split", pa.repeat(self.shards["image"].split, len(rows)))

    def reader(self) -> RowReader:
        return self._read

    def of_image(self, image_id: str) -> Tables:
        return {config: _about(self._row_groups(config, image_id), image_id) for config in CONFIGS}

    def _read(self, config: str, columns: Sequence[str]) -> pa.Table:
        return (
            self.folder.read(self.shards[config].file, columns) if config in self.shards else ROWS[config].empty_table()
        )

    def _row_groups(self, config: str, image_id: str) -> pa.Table:
        if config not in self.shards:
            return ROWS[config].empty_table()
        with self.folder.parquet(self.shards[config].file) as file:
            column = [each.path for each in file.schema].index("image_id")
            spans = (file.metadata.row_group(group).column(column).statistics for group in range(file.num_row_groups))
            groups = [
                at for at, ids in enumerate(spans) if not (ids and ids.has_min_max) or ids.min <= image_id <= ids.max
            ]
            return file.read_row_groups(groups)


@dataclass(frozen=True)
class MemoryRows:
    """Such as those of images whose edits have not reached the shards yet."""

    tables: Tables

    def images(self, columns: Sequence[str]) -> pa.Table:
        return self.tables["image"]

    def reader(self) -> RowReader:
        return lambda config, _: self.tables[config]

    def of_image(self, image_id: str) -> Tables:
        return {config: _about(rows, image_id) for config, rows in self.tables.items()}


@dataclass(frozen=True)
class StoreRows:
    """Those of more edited images than memory should hold. They are made from the store whenever they are needed."""

    folder: Folder
    image_ids: Sequence[str]

    def images(self, columns: Sequence[str]) -> pa.Table:
        return rows_of_images(self.folder, self.image_ids, configs=["image"])["image"]

    def reader(self) -> RowReader:
        return MemoryRows(rows_of_images(self.folder, self.image_ids)).reader()

    def of_image(self, image_id: str) -> Tables:
        return rows_of_images(self.folder, [image_id])


@dataclass(frozen=True)
class ChosenCaptions:
    """Other rows, with only the captions that the filters choose."""

    rows: PartRows
    folder: Folder
    filters: Filters

    def images(self, columns: Sequence[str]) -> pa.Table:
        rows = self.rows.images(columns)
        return with_column(rows, "captions", pc.list_slice(rows["captions"], 0, 0))

    def reader(self) -> RowReader:
        read = self.rows.reader()
        if name := set_named(self.folder, self.filters.caption_set):
            image_ids = read("image", ["image_id"])["image_id"].to_pylist()
            read = MemoryRows(rows_of_images(self.folder, image_ids, name)).reader()

        def chosen(config: str, columns: Sequence[str]) -> pa.Table:
            whole_info = dict.fromkeys("caption_info" if name.startswith("caption_info") else name for name in columns)
            return self._narrowed(read(config, list(whole_info)))

        return chosen

    def of_image(self, image_id: str) -> Tables:
        name = set_named(self.folder, self.filters.caption_set)
        tables = rows_of_images(self.folder, [image_id], name) if name else self.rows.of_image(image_id)
        return {config: self._narrowed(rows) for config, rows in tables.items()}

    def _narrowed(self, rows: pa.Table) -> pa.Table:
        if "method" in rows.column_names:  # an object's description may be a caption that was not chosen
            objects = whole(rows["objects"])
            lists = {field.name: objects.field(field.name) for field in objects.type}
            none = pa.nulls(len(lists["description"].values), pa.string())
            lists["description"] = pa.ListArray.from_arrays(lists["description"].offsets, none)
            return with_column(rows, "objects", pa.StructArray.from_arrays(lists.values(), list(lists)))
        if "caption_info" not in rows.column_names:
            return rows
        return with_only(rows, self.filters.passing_captions(caption_info(rows)[0]))


def shard_rows(folder: Folder, filters: Filters) -> Iterator[ShardRows]:
    """Those of the chosen sources, domains and splits."""
    for source, entry in sorted(folder.manifest.sources.items()):
        if source in (filters.sources or [source]) and entry.domain in (filters.domain or [entry.domain]):
            for shards in entry.shards.values():
                for split in dict.fromkeys(
                    each.split for each in shards if each.split in (filters.split or [each.split])
                ):
                    yield ShardRows(folder, {shard.config: shard for shard in shards if shard.split == split})


def _about(rows: pa.Table, image_id: str) -> pa.Table:
    return rows.filter(pc.equal(rows["image_id"], image_id))
