"""`mircaps exclude`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mircaps_core.arguments import Names, one_or_many
from mircaps_core.catalogue import CATALOGUE
from mircaps_core.errors import MircapsError
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.commit import commit, open_folder, writing
from mircaps_core.folder.edit_files import EditRecord
from mircaps_core.folder.editing import edit_records
from mircaps_core.folder.exclusions import bring_back, excluded, lift_ids, list_ids
from mircaps_core.folder.store import Folder, Root
from mircaps_core.printable import Printable, first_few

_DUPLICATES_SHOWN = 20


@dataclass(frozen=True)
class Takedown(Printable):
    # The list as it is now: `image_id`, `sha256` and `request` (the id that was asked for) of each image.
    entries: list[dict[str, str | None]]
    # None if the list was only looked at.
    changes: Changes | None = None
    # The images that left the dataset just now: those asked for, and their near-duplicates.
    asked: list[str] = field(default_factory=list)
    duplicates: list[str] = field(default_factory=list)
    # Ids of the paper's sources that are not in the folder. They are listed for when these are fetched.
    waiting: list[str] = field(default_factory=list)
    # With `undo`: how many entries left the list, and the images that were still on disk and are back.
    lifted: int = 0
    restored: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        if self.changes is None:
            for entry in self.entries:
                name = entry["image_id"] or entry["sha256"]
                yield f"{name}" if entry["request"] == name else f"{name}  (near-duplicate of {entry['request']})"
            yield f"Images on the takedown list: {len(self.entries):,}."
            return
        yield from (f"  near-duplicate: {duplicate}" for duplicate in self.duplicates[:_DUPLICATES_SHOWN])
        if self.waiting:
            yield f"Not here, and left out when their sources are fetched: {len(self.waiting):,}."
        if self.asked:
            yield "To delete the files, run: mircaps clean. To take them off the Hub, publish a new version, then"
            yield "withdraw the older ones as docs/publishing.md describes."
        if self.lifted:
            yield f"Taken off the list: {self.lifted:,}. Back from the disk: {len(self.restored):,}."
        if self.lifted > len(self.restored):
            yield "The others return when you add or fetch their sources again."
        yield str(self.changes)


def exclude(ids: Names = None, root: Root = None, *, undo: bool = False) -> Takedown:
    """Take images and their near-duplicates out of the dataset, and keep them out of every later build and version.

    The files stay on disk until `clean`.

    Args:
        ids: Image ids. A `region_id` drops only that region, as an edit. With none, the list is only shown.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        undo: Take these off the list, and bring back what is still on disk.
    """
    images, regions = _images_and_regions(ids)
    if not (images or regions):
        if undo:
            raise MircapsError("--undo needs the ids to take off the list. See them with: mircaps exclude")
        return Takedown(_entries(open_folder(root)))
    with writing(root) as folder, folder.committing():
        records = [EditRecord("exclude", each, "restore" if undo else "drop", "", "") for each in regions]
        folder.manifest.set_edits(edit_records(folder, records).tables)
        command = f"exclude {'--undo ' * undo}{first_few([*images, *regions], 3, ' ')}"
        return (_lift if undo else _take_down)(folder, images, command)


def _take_down(folder: Folder, ids: list[str], command: str) -> Takedown:
    absent_sources = CATALOGUE.keys() - folder.manifest.sources.keys()
    waiting = [image_id for image_id in ids if image_id.rpartition("/")[0] in absent_sources]
    listed, present = set(excluded(folder)["image_id"].to_pylist()), _ids_in(folder, "images")
    _require(ids, {*waiting, *present, *listed}, "No image has")
    list_ids(folder, ids)
    changes = commit(folder, command, final=not (listed - present).issuperset(ids))
    gone = set(changes.excluded)
    return Takedown(_entries(folder), changes, sorted(gone.intersection(ids)), sorted(gone.difference(ids)), waiting)


def _lift(folder: Folder, ids: list[str], command: str) -> Takedown:
    before = excluded(folder)
    # After a kill, an image may be off the list and still wait to return.
    _require(ids, {*before["image_id"].to_pylist(), *_ids_in(folder, "excluded_images")}, "The takedown list lacks")
    lift_ids(folder, ids)
    restored = bring_back(folder)
    changes = commit(folder, command, final=bool(ids))
    lifted = len(before) - len(excluded(folder))
    return Takedown(_entries(folder), changes, lifted=lifted, restored=sorted(set(restored) - set(changes.excluded)))


def _entries(folder: Folder) -> list[dict[str, str | None]]:
    return list(excluded(folder).select(["image_id", "sha256", "request"]).to_pylist())


def _images_and_regions(ids: Names) -> tuple[list[str], list[str]]:
    given = list(dict.fromkeys(one_or_many(ids)))
    return [each for each in given if "#" not in each], [each for each in given if "#" in each]


def _ids_in(folder: Folder, table: str) -> set[str]:
    return set(folder.of_all_sources(table, ["image_id"])[0].to_pylist())


def _require(ids: list[str], known: set[str], complaint: str) -> None:
    if unknown := [image_id for image_id in ids if image_id not in known]:
        raise MircapsError(
            f"{complaint} the id {first_few(list(map(repr, unknown)), 5)}, so nothing was changed. "
            "An id is as in the image_id column: the source, `/`, and the file name without its extension."
        )
