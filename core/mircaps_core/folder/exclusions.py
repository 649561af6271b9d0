"""The takedown list: images that no build or version may hold under any name, and their near-duplicates."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import Mask, is_in, numbers, table_of, texts, with_column
from mircaps_core.folder.crops import owners_of_crops
from mircaps_core.folder.duplicates import duplicate_pairs, duplicates_of_absent, spread
from mircaps_core.folder.files import sha256_of
from mircaps_core.folder.restrictions import fingerprints_of
from mircaps_core.folder.store import Folder, digest
from mircaps_core.published import Exclusion
from mircaps_core.schemas import TAKEN_DOWN

EXCLUDED = pa.schema(
    {
        "image_id": pa.string(),
        "sha256": pa.string(),
        # Finds near-duplicates that come later. It is a thumbnail, so it never leaves the folder.
        "fingerprint": pa.binary(),
        # The id that was asked for: the image's own, or its near-duplicate's.
        "request": pa.string(),
        # A lifted entry stays, so that the list of a published version cannot bring it back.
        "lifted": pa.bool_(),
    }
)
EXCLUDED_REASON = "image dropped: it or a near-duplicate is on the takedown list"

_SCREENED = pa.schema({"state": pa.string()})
_REPORTS_WITH_PIXELS = ("assessment/report.html", "assessment/restricted-images.css", "reports/*-box-order.html")


def excluded(folder: Folder) -> pa.Table:
    """The entries in force."""
    entries = folder.read_list("excluded", EXCLUDED)
    return entries.filter(pc.invert(entries["lifted"]))


def is_excluded(folder: Folder, images: pa.Table) -> Mask:
    """Which images are listed, by hash or by id."""
    listed = excluded(folder)
    return is_in(images["sha256"], listed["sha256"]) | is_in(images["image_id"], listed["image_id"])


def list_ids(folder: Folder, image_ids: Iterable[str]) -> None:
    """Put ids on the list, again if they were lifted. The next commit takes their images out."""
    asked = list(dict.fromkeys(image_ids))
    _set_lifted(folder, asked, False)
    listed = set(excluded(folder)["image_id"].to_pylist())
    new = [image_id for image_id in asked if image_id not in listed]
    _append(folder, table_of(EXCLUDED, image_id=new, request=new, lifted=False))


def lift_ids(folder: Folder, image_ids: Iterable[str]) -> None:
    """Take back the requests that cover these ids, near-duplicates and all."""
    _set_lifted(folder, list(image_ids), True)


def unknown_entries(folder: Folder, published: Iterable[Exclusion]) -> list[Exclusion]:
    """The entries of a published list that the folder has never had.

    Outside the paper's sources only the hash counts: the same id may name another image in a user's own source.
    """
    entries = folder.read_list("excluded", EXCLUDED)
    ids, hashes = ({None, *entries[name].to_pylist()} for name in ("image_id", "sha256"))
    portable = (
        entry if (entry.image_id or "").partition("/")[0] in CATALOGUE else Exclusion(None, entry.sha256)
        for entry in published
    )
    return [entry for entry in portable if entry.image_id not in ids or entry.sha256 not in hashes]


def adopt(folder: Folder, published: Iterable[Exclusion]) -> list[str]:
    """Add a published version's list to the folder's and apply it, for the next commit. Returns notes for the user."""
    new = unknown_entries(folder, published)
    ids, hashes = [entry.image_id for entry in new], [entry.sha256 for entry in new]
    requests = [entry.image_id or entry.sha256 for entry in new]
    _append(folder, table_of(EXCLUDED, image_id=ids, sha256=hashes, request=requests, lifted=False))
    if not (gone := apply_exclusions(folder)):
        return []
    return [
        f"The takedown list took {len(gone):,} of this folder's images out, such as {gone[0]}. See: mircaps exclude"
    ]


def unscreened_sources(folder: Folder) -> list[str]:
    """The sources whose images have not been held against the list as it is now."""
    if not folder.list_path("excluded").exists():
        return []
    screened = set(folder.read_list("screened", _SCREENED)["state"].to_pylist())
    return [source for source, state in _states(folder).items() if state not in screened]


def apply_exclusions(folder: Folder) -> list[str]:
    """Take listed images and their near-duplicates out of the tables, and list what was found. Returns their ids."""
    if not (unscreened := unscreened_sources(folder)):
        return []
    entries = excluded(folder)
    pairs = pa.concat_tables([duplicate_pairs(folder), duplicates_of_absent(folder, entries, unscreened)])
    requests = spread(_seeds(folder, entries), pairs)
    dropped = [image_id for source in folder.manifest.sources for image_id in _take_out(folder, source, requests)]
    folder.write_list("screened", table_of(_SCREENED, state=list(_states(folder).values())))
    for pattern in _REPORTS_WITH_PIXELS if dropped and not folder.scratch else ():
        for report in folder.root.glob(pattern):
            report.unlink()
    return dropped


def _states(folder: Folder) -> dict[str, str]:
    listed = sha256_of(folder.list_path("excluded"))
    return {source: digest(listed, entry.tables.get("images")) for source, entry in folder.manifest.sources.items()}


def _seeds(folder: Folder, entries: pa.Table) -> dict[str, str]:
    """The request for each listed hash, and for the hash of each image that has a listed id."""
    listed = entries.select(["image_id", "sha256", "request"]).to_pylist()
    seeds = {entry["sha256"]: entry["request"] for entry in listed if entry["sha256"]}
    by_id = {entry["image_id"]: entry["request"] for entry in listed}
    for source in folder.manifest.sources:
        images = folder.table(source, "images", ["image_id", "sha256"])
        for row in images.filter(is_in(images["image_id"], entries["image_id"])).to_pylist():
            seeds.setdefault(row["sha256"], by_id[row["image_id"]])
    return seeds


def _take_out(folder: Folder, source: str, requests: dict[str, str]) -> list[str]:
    images = folder.table(source, "images", ["image_id", "sha256"])
    images = images.filter(is_in(images["sha256"], texts(list(requests))))
    if not len(images):
        return []
    ids, hashes = images["image_id"], images["sha256"]
    found = table_of(
        EXCLUDED,
        image_id=ids,
        sha256=hashes,
        fingerprint=fingerprints_of(folder, source, hashes),
        request=[requests[sha256] for sha256 in hashes.to_pylist()],
        lifted=False,
    )
    entries = folder.read_list("excluded", EXCLUDED)
    same_hash = is_in(entries["sha256"], hashes) | numbers(entries["sha256"].is_null())
    superseded = same_hash & (is_in(entries["image_id"], ids) | numbers(entries["image_id"].is_null()))
    folder.write_list("excluded", _sorted(pa.concat_tables([entries.filter(~superseded), found])))
    for name in TAKEN_DOWN:
        _move_rows(folder, source, name, f"excluded_{name}", images)
    crops = folder.table(source, "crops")
    folder.set_table(source, "crops", crops.filter(owners_of_crops(crops["name"], hashes) < 0))
    return list(ids.to_pylist())


def bring_back(folder: Folder) -> list[str]:
    """Put back the images that are no longer listed, if `clean` has not deleted them. Returns their ids."""
    returned = []
    for source in folder.manifest.sources:
        images = folder.table(source, "excluded_images")
        present = folder.table(source, "images", ["image_id", "sha256"])
        on_disk = [(folder.images_dir(source) / name).is_file() for name in images["file_name"].to_pylist()]
        taken = is_in(images["image_id"], present["image_id"]) | is_in(images["sha256"], present["sha256"])
        images = images.filter(np.array(on_disk, bool) & ~taken & ~is_excluded(folder, images))
        for name in TAKEN_DOWN if len(images) else ():
            _move_rows(folder, source, f"excluded_{name}", name, images)
        for key in pc.unique(images["input"]).to_pylist():
            folder.source(source).inputs.setdefault(key, [])
        returned += images["image_id"].to_pylist()
    return returned


def _move_rows(folder: Folder, source: str, origin: str, target: str, images: pa.Table) -> None:
    """These images' rows take the place of any that the target table has of them."""
    key = TAKEN_DOWN[origin.removeprefix("excluded_")]
    rows, others = folder.table(source, origin), folder.table(source, target)
    moving = is_in(rows[key], images[key])
    folder.set_table(source, origin, rows.filter(~moving))
    joined = pa.concat_tables([others.filter(~is_in(others[key], images[key])), rows.filter(moving)])
    folder.set_table(source, target, joined.sort_by(key) if key == "image_id" else joined)


def _set_lifted(folder: Folder, image_ids: list[str], lifted: bool) -> None:
    entries = folder.read_list("excluded", EXCLUDED)
    covered = is_in(entries["request"], entries["request"].filter(is_in(entries["image_id"], texts(image_ids))))
    if covered.any():
        column = pa.array(np.where(covered, lifted, numbers(entries["lifted"])))
        folder.write_list("excluded", with_column(entries, "lifted", column))


def _append(folder: Folder, new: pa.Table) -> None:
    if len(new):
        folder.write_list("excluded", _sorted(pa.concat_tables([folder.read_list("excluded", EXCLUDED), new])))


def _sorted(entries: pa.Table) -> pa.Table:
    return entries.sort_by([("image_id", "ascending"), ("sha256", "ascending")])
