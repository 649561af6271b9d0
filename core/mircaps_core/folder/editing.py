"""`mircaps edit`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from mircaps_core.columns import is_in, texts
from mircaps_core.errors import MircapsError
from mircaps_core.folder.changes import Changes, RowComparison
from mircaps_core.folder.chunks import by_chunk
from mircaps_core.folder.commit import SECONDS_TO_WAIT, commit, record, repaired, trying
from mircaps_core.folder.edit_files import EditRecord, Records, read_records
from mircaps_core.folder.editor import Editor, parsed_id, stale
from mircaps_core.folder.editor import StaleEdit as StaleEdit
from mircaps_core.folder.in_use import Layers
from mircaps_core.folder.manifest import FORMAT_VERSION, StoredFile
from mircaps_core.folder.packing import MOST_IMAGES_AT_ONCE, edited_images, in_chunks, rows_of_images
from mircaps_core.folder.store import Folder, Root, locked_for_edits
from mircaps_core.parallel import on_threads
from mircaps_core.printable import Printable, counted

# An edit reads the same files three times, and keeps them if they are those of no more images than this.
_FEW_IMAGES = 3


@dataclass(frozen=True)
class EditSummary(Printable):
    made: int
    # Edits whose result was there already, as when a file is given twice.
    already_made: int
    new_regions: list[str]
    changes: Changes
    # Its number in the log; None if nothing was stored.
    commit: int | None
    dry_run: bool = False

    def lines(self) -> list[str]:
        made = f"{'Would make' if self.dry_run else 'Made'} {counted(self.made, 'edit')}"
        lines = [made + (f"; {self.already_made:,} had been made before." if self.already_made else ".")]
        lines += [f"New region: {region_id}" for region_id in self.new_regions[:10]]
        return [*lines, self.changes.told(self.dry_run)]


def edit(records: Records, *, dry_run: bool = False, pack: bool = True, root: Root = None) -> EditSummary:
    """Correct captions, boxes and tags, or drop regions and images. Either every record is applied, or none.

    Args:
        records: A CSV or JSON Lines file, or mappings, with `id`, `field`, `old` and `new`. The fields are `caption`,
            `tag`, `bbox`, `category`, `region`, `drop`, `restore` and `accept`.
        dry_run: Only say what would change.
        pack: With False, the edits are only stored, and the next command or load puts them in the rows. That is quicker
            for many calls in a row.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.

    Raises:
        MircapsError: A record is malformed, or what it replaces is no longer there. The message names its line.
    """
    given = read_records(records)
    name = f" {Path(records).name}" if isinstance(records, str | os.PathLike) else ""
    with locked_for_edits(root, SECONDS_TO_WAIT) as folder:
        if not dry_run and (pack or folder.manifest.mircaps_format_version != FORMAT_VERSION):
            repaired(folder)
        folder.keep_reads(not pack and len(given) <= _FEW_IMAGES)
        with trying(folder) if dry_run else nullcontext():
            edited, before = edit_records(folder, given), folder.manifest.last
            count = len(given)
            del given  # packing needs its memory
            changes = store_edits(folder, edited.tables, f"edit{name}", pack=pack and not dry_run)
    number = None if dry_run or folder.manifest.last == before else folder.manifest.last.number
    return EditSummary(edited.made, count - edited.made, edited.new_regions, changes, number, dry_run)


class Edited(NamedTuple):
    # Each source's new table of edits, or None if it has none left.
    tables: dict[str, StoredFile | None]
    made: int
    new_regions: list[str]


def edit_records(folder: Folder, records: Sequence[EditRecord]) -> Edited:
    """Check the records in order, and store the tables that they give. The manifest is not changed."""
    by_source: dict[str, dict[str, list[int]]] = {}
    for number, each in enumerate(records):
        image_id = parsed_id(each)[0]
        by_source.setdefault(image_id.partition("/")[0], {}).setdefault(image_id, []).append(number)
    tables, made, new_regions, refusals = {}, 0, dict[int, str](), dict[int, MircapsError]()
    for source, by_image in by_source.items():
        if source not in folder.manifest.sources or not (layers := Layers(folder, source)).places:
            number = min(map(min, by_image.values()))
            refusals[number] = stale(records[number], f"No image has the id {records[number].id!r}")
            continue
        pieces = [layers.edits.filter(~is_in(layers.edits["image_id"], texts(list(by_image))))]
        # No record depends on another image's, so memory holds only a few chunks' images at a time.
        chunks = by_chunk(layers.places, by_image).values()
        groups = [sorted(number for image_id in image_ids for number in by_image[image_id]) for image_ids in chunks]
        chosen = ([records[number] for number in own] for own in groups)
        editors = on_threads(partial(Editor, folder, source, layers), chosen, 1, 2)
        for own, editor in zip(groups, editors, strict=True):
            for number in own:
                try:
                    made += editor.apply(records[number])
                except MircapsError as error:
                    refusals[number] = error.with_traceback(None)
                    break
                if editor.new_regions:
                    new_regions[number] = editor.new_regions.pop()
            pieces.append(editor.table())
        tables[source] = pa.concat_tables(pieces)
    if refusals:
        raise refusals[min(refusals)]
    stored = {source: _stored(folder, source, table) for source, table in tables.items() if made}
    return Edited(stored, made, [region_id for _, region_id in sorted(new_regions.items())])


def _stored(folder: Folder, source: str, edits: pa.Table) -> StoredFile | None:
    edits = edits.sort_by([(name, "ascending") for name in ("image_id", "sha256", "box")])
    return folder.store(f"tables/{source}/edits", edits.schema, [edits]) if len(edits) else None


def store_edits(
    folder: Folder, tables: Mapping[str, StoredFile | None], command: str, *, pack: bool, undoing: bool = False
) -> Changes:
    """Commit these tables of edits, by source."""
    manifest, comparison = folder.manifest, RowComparison()
    tables = {source: table for source, table in tables.items() if table != manifest.edits(source)}
    if pack:
        manifest.set_edits(tables)
        return commit(folder, command, undoing=undoing)
    former, unpacked = {source: manifest.edits(source) for source in tables}, None
    images = [each for source, new in tables.items() for each in edited_images(folder, former[source], new)]
    folder.keep_reads(0 < len(images) <= _FEW_IMAGES)
    for some in [images] if len(images) <= MOST_IMAGES_AT_ONCE else in_chunks(folder, images):
        manifest.set_edits(former)
        before = rows_of_images(folder, some)
        manifest.set_edits(tables)
        for config, rows in (after := rows_of_images(folder, some)).items():
            comparison.add_both(config, before[config], rows)
        unpacked = (images, after) if some is images else None
    manifest.set_edits(tables)
    changes = comparison.changes()
    changes.unpacked = unpacked
    if tables:
        record(folder, command, changes, undoing=undoing)
        folder.save_manifest()
    return changes
