"""`mircaps edit`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mircaps_core.folder.changes import Changes, RowComparison
from mircaps_core.folder.commit import SECONDS_TO_WAIT, commit, record, repaired, trying
from mircaps_core.folder.edit_files import EditRecord, Records, read_records
from mircaps_core.folder.editor import Editor, parsed_id, stale
from mircaps_core.folder.editor import StaleEdit as StaleEdit
from mircaps_core.folder.manifest import FORMAT_VERSION, StoredFile
from mircaps_core.folder.packing import edited_images, rows_of_images
from mircaps_core.folder.store import Folder, Root, locked_for_edits
from mircaps_core.printable import Printable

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
        made = f"{'Would make' if self.dry_run else 'Made'} {self.made:,} edit{'s' * (self.made != 1)}"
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
            changes = store_edits(folder, edited.tables, f"edit{name}", pack=pack and not dry_run)
    number = None if dry_run or folder.manifest.last == before else folder.manifest.last.number
    return EditSummary(edited.made, len(given) - edited.made, edited.new_regions, changes, number, dry_run)


class Edited(NamedTuple):
    # Each source's new table of edits, or None if it has none left.
    tables: dict[str, StoredFile | None]
    made: int
    new_regions: list[str]


def edit_records(folder: Folder, records: Sequence[EditRecord]) -> Edited:
    """Check the records in order, and store the tables that they give. The manifest is not changed."""
    by_source: dict[str, list[EditRecord]] = {}
    for each in records:
        by_source.setdefault(parsed_id(each)[0].partition("/")[0], []).append(each)
    editors = {name: Editor(folder, name, own) for name, own in by_source.items() if name in folder.manifest.sources}
    made = 0
    for each in records:
        if (editor := editors.get(each.id.partition("/")[0])) is None:
            raise stale(each, f"No image has the id {each.id!r}")
        made += editor.apply(each)
    tables = {name: editor.store() for name, editor in editors.items()} if made else {}
    return Edited(tables, made, [region_id for editor in editors.values() for region_id in editor.new_regions])


def store_edits(
    folder: Folder, tables: Mapping[str, StoredFile | None], command: str, *, pack: bool, undoing: bool = False
) -> Changes:
    """Commit these tables of edits, by source."""
    manifest, comparison = folder.manifest, RowComparison()
    tables = {source: table for source, table in tables.items() if table != manifest.edits(source)}
    images = (
        []
        if pack
        else [each for name, new in tables.items() for each in edited_images(folder, manifest.edits(name), new)]
    )
    folder.keep_reads(0 < len(images) <= _FEW_IMAGES)
    for config, rows in rows_of_images(folder, images).items():
        comparison.add(config, rows, now=False)
    manifest.set_edits(tables)
    if pack:
        return commit(folder, command, undoing=undoing)
    for config, rows in (edited := rows_of_images(folder, images)).items():
        comparison.add(config, rows, now=True)
    changes = comparison.changes()
    changes.unpacked = images, edited
    if tables:
        record(folder, command, changes, undoing=undoing)
        folder.save_manifest()
    return changes
