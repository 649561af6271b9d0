"""Which images may not be redistributed: by their own terms, or as near-duplicates of such images, even removed."""

import logging
from contextlib import suppress
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import (
    Column,
    Mask,
    is_in,
    joined,
    map_distinct,
    numbers,
    positions,
    table_of,
    take_or_null,
    texts,
    whole,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.duplicates import duplicate_pairs, duplicates_of_absent, spread
from mircaps_core.folder.store import Folder, read_folder
from mircaps_core.licences import UNKNOWN, is_open
from mircaps_core.printable import counted
from mircaps_core.published import Exclusion

# Restricted images that are not in the folder. Without them, removing a source would clear its near-duplicates.
ABSENT = pa.schema({"source": pa.string(), "sha256": pa.string(), "fingerprint": pa.binary()})

# Restored images that were published without their metadata, and the hashes of the files that they were made from.
_STRIPPED = pa.schema({"sha256": pa.string(), "source_sha256": pa.string()})

# Its CC0 covers the collection, not the images.
_MAKERS_OWN_NO_IMAGE = ("dfire",)


def source_is_restricted(source: str) -> bool:
    """Whether none of its images is open, whatever licence a row states. The name decides, not how it came in."""
    return source in _MAKERS_OWN_NO_IMAGE or (source in CATALOGUE and CATALOGUE[source].needs_consent)


def restricted_by_terms(source: str, licences: Column) -> Mask:
    def restricted(licence: str) -> bool:
        return source_is_restricted(source) or not is_open(licence)

    return numbers(map_distinct(licences, restricted, pa.bool_()))


def unconfirmed_hashes(folder: Folder, source: str) -> Column:
    """The user's images that only release 0.1.0 found open. It passed over conditions, and did not keep the text."""
    entry = folder.source(source)
    if entry.kind != "user" or "restored" in entry.facts:
        return texts([])
    images = folder.table(source, "images", ["sha256", "license", "own_license"])
    return images["sha256"].filter(
        numbers(images["own_license"].is_null()) & ~restricted_by_terms(source, images["license"])
    )


def how_to_confirm(source: str, count: int) -> str:
    return (
        f"The licences of {counted(count, 'image')} of {source} were read by mircaps 0.1.0, which took text such as "
        "'CC BY 4.0 (non-commercial use only)' for an open licence. They count as restricted until you "
        f"repeat `mircaps add PATH --name {source}` with its --license or --metadata."
    )


@cache
def _warn_once(root: object, message: str) -> None:
    logging.getLogger("mircaps").warning(message)


def restricted_hashes(folder: Folder) -> set[str]:
    """The hashes of all images with restricted terms, in any source, and of all their near-duplicates.

    Every command goes by this. An image without a licence is restricted, the user's own too.
    """
    absent, seeds = folder.read_list("absent", ABSENT), []
    for source in folder.manifest.sources:
        images = folder.table(source, "images", ["sha256", "license"])
        seeds += images["sha256"].filter(restricted_by_terms(source, images["license"])).to_pylist()
        if unconfirmed := unconfirmed_hashes(folder, source).to_pylist():
            seeds += unconfirmed
            _warn_once(folder.root, how_to_confirm(source, len(unconfirmed)))
        # Back in its own source, an image is judged by the terms that it has now.
        absent = absent.filter(
            ~(numbers(pc.equal(absent["source"], source)) & is_in(absent["sha256"], images["sha256"]))
        )
    pairs = pa.concat_tables([duplicate_pairs(folder), duplicates_of_absent(folder, absent, folder.manifest.sources)])
    return set(spread(dict.fromkeys([*seeds, *absent["sha256"].to_pylist()]), pairs))


def are_restricted(folder: Folder, image_ids: Column) -> Mask:
    """Which of these images are among `restricted_hashes`."""
    images = folder.of_all_sources("images", ["image_id", "sha256"])
    restricted = is_in(images["sha256"], texts(list(restricted_hashes(folder))))
    return is_in(image_ids, images["image_id"].filter(restricted))


def boxless_hashes(folder: Folder) -> pa.Array:
    """The five restricted sources' images, present or removed, whose boxes must not leave through a copy."""
    five = [name for name, source in CATALOGUE.items() if source.restricted]
    absent = folder.read_list("absent", ABSENT)
    removed = absent.filter(is_in(absent["source"], texts(five)))
    tables = [removed.select(["sha256"]), *(folder.table(name, "images", ["sha256"]) for name in five)]
    theirs = pa.concat_tables(tables)["sha256"]
    # An export may resize or re-encode them. The paper's other sources drew their own boxes, which are not withheld.
    if len(theirs) and (own := [name for name, entry in folder.manifest.sources.items() if entry.kind == "user"]):
        pairs = pa.concat_tables([duplicate_pairs(folder), duplicates_of_absent(folder, removed, own)])
        linked = texts(list(spread(dict.fromkeys(theirs.to_pylist()), pairs)))
        for images in (folder.table(name, "images", ["sha256"]) for name in own):
            tables.append(images.filter(is_in(images["sha256"], linked)))
    return whole(pa.concat_tables(tables)["sha256"])


def _remember(folder: Folder, images: pa.Table) -> None:
    existing = folder.read_list("absent", ABSENT)
    keys, existing_keys = (joined(table["source"], "/", table["sha256"]) for table in (images, existing))
    if len(new := images.filter(~is_in(keys, existing_keys))):
        folder.write_list("absent", pa.concat_tables([existing, new]))


def remember_duplicates(folder: Folder, hashes: list[str]) -> None:
    """Keep restricted what a published version withheld as near-duplicates of images which may never come here."""
    _remember(folder, table_of(ABSENT, source="", sha256=hashes))


def remember_departures(folder: Folder) -> None:
    """Keep the hash and fingerprint of each restricted image that the coming commit takes out."""
    before = read_folder(folder.root)
    for source, entry in before.manifest.sources.items():
        now = folder.manifest.sources.get(source)
        if now and now.tables.get("images") == entry.tables.get("images"):
            continue
        departed = ABSENT.empty_table()
        # Removing a source is the remedy for a damaged table, so reading one must not fail here.
        with suppress(MircapsError, OSError):
            images = before.table(source, "images", ["sha256", "license"])
            gone = restricted_by_terms(source, images["license"])
            gone &= ~is_in(images["sha256"], folder.table(source, "images", ["sha256"])["sha256"])
            if source not in CATALOGUE:
                # A user who gave no licence, and took the folder out again, has said nothing about its images.
                gone &= numbers(pc.not_equal(images["license"], UNKNOWN))
            if gone.any():
                hashes = images["sha256"].filter(gone)
                prints = fingerprints_of(before, source, hashes)
                departed = table_of(ABSENT, source=source, sha256=hashes, fingerprint=prints)
        if len(departed):
            _remember(folder, departed)


def remember_stripped(folder: Folder, images: pa.Table) -> None:
    known = folder.read_list("stripped", _STRIPPED)
    new = images.select(_STRIPPED.names).filter(pc.not_equal(images["sha256"], images["source_sha256"]))
    if len(new := new.filter(~is_in(new["sha256"], known["sha256"]))):
        folder.write_list("stripped", pa.concat_tables([known, new]))


def source_hashes(folder: Folder, hashes: Column) -> Column:
    """For each restored image, the hash of its publisher's file if that differs; else null."""
    known = folder.read_list("stripped", _STRIPPED)
    return take_or_null(known["source_sha256"], positions(hashes, known["sha256"]))


def under_both_hashes(folder: Folder, entries: list[Exclusion]) -> list[Exclusion]:
    """A takedown of a file covers its copy without metadata, and the other way round."""
    known, listed = folder.read_list("stripped", _STRIPPED), texts([entry.sha256 for entry in entries])
    pairs = known.filter(is_in(known["sha256"], listed) | is_in(known["source_sha256"], listed))
    both = {sha256 for column in pairs.columns for sha256 in column.to_pylist()}
    return entries + [Exclusion(None, sha256) for sha256 in sorted(both.difference(listed.to_pylist()))]


def fingerprints_of(folder: Folder, source: str, hashes: Column) -> Column:
    prints = folder.table(source, "fingerprints")
    return take_or_null(prints["fingerprint"], positions(hashes, prints["sha256"]))
