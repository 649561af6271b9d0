"""`mircaps exclude`."""

from collections.abc import Iterable
from dataclasses import dataclass

from mircaps_core.arguments import one_or_many
from mircaps_core.catalogue import CATALOGUE
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import commit, open_folder, writing
from mircaps_core.folder.exclusions import apply_exclusions, excluded, lift_ids, list_ids
from mircaps_core.folder.store import Folder, Root


@dataclass(frozen=True)
class Takedown:
    # The images that left the dataset just now: those asked for, and their near-duplicates.
    asked: list[str]
    duplicates: list[str]
    # Ids of the paper's sources that are not in the folder. They are listed for when these are fetched.
    waiting: list[str]


def exclude(image_ids: Iterable[str], root: Root = None) -> Takedown:
    """Take images and their near-duplicates out of the dataset, and keep them out of every later build and version.

    A `region_id` stands for its image. The files stay on disk until `clean`.
    """
    ids = _image_ids(image_ids)
    with writing(root) as folder:
        absent_sources = CATALOGUE.keys() - folder.manifest.sources.keys()
        waiting = [image_id for image_id in ids if image_id.rpartition("/")[0] in absent_sources]
        _require(ids, {*waiting, *_held_ids(folder), *excluded(folder)["image_id"].to_pylist()}, "No image has")
        list_ids(folder, ids)
        dropped = set(apply_exclusions(folder))
        commit(folder)
    return Takedown(sorted(dropped.intersection(ids)), sorted(dropped.difference(ids)), waiting)


def readmit(image_ids: Iterable[str], root: Root = None) -> int:
    """Take back exclusions, near-duplicates included, and count them. Images return with the next `add` or `fetch`."""
    ids = _image_ids(image_ids)
    with writing(root) as folder:
        before = excluded(folder)
        _require(ids, set(before["image_id"].to_pylist()), "The takedown list lacks")
        lift_ids(folder, ids)
        commit(folder)
        return len(before) - len(excluded(folder))


def takedown_list(root: Root = None) -> list[dict[str, str | None]]:
    """`image_id`, `sha256` and `request` (the id that was asked for) of each excluded image."""
    return list(excluded(open_folder(root)).select(["image_id", "sha256", "request"]).to_pylist())


def _image_ids(ids: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(each.partition("#")[0] for each in one_or_many(ids)))


def _held_ids(folder: Folder) -> list[str]:
    tables = (folder.table(source, "images", ["image_id"]) for source in folder.manifest.sources)
    return [image_id for table in tables for image_id in table["image_id"].to_pylist()]


def _require(ids: list[str], known: set[str], complaint: str) -> None:
    if unknown := [image_id for image_id in ids if image_id not in known]:
        more = f" (and {len(unknown) - 5:,} more)" * (len(unknown) > 5)
        raise MircapsError(
            f"{complaint} the id {', '.join(map(repr, unknown[:5]))}{more}, so nothing was changed. "
            "An id is as in the image_id column: the source, `/`, and the file name without its extension."
        )
