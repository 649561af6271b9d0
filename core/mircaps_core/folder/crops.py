"""The files in `crops/`. Each is named after its image's hash and its window, so it never goes stale."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from mircaps_core.boxes import Floats, crop_windows
from mircaps_core.columns import (
    Column,
    Indices,
    distinct,
    first_of_each,
    is_in,
    joined,
    numbers,
    offsets_of,
    positions,
    table_of,
    with_column,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.duplicates import add_fingerprints
from mircaps_core.folder.files import put_small, read_small, replace_small
from mircaps_core.folder.journal import resumable
from mircaps_core.folder.store import Folder
from mircaps_core.images.files import visible_heights
from mircaps_core.images.fingerprint import fingerprint
from mircaps_core.images.reading import BadImage, decode, encode_crop, read_header
from mircaps_core.parallel import in_parallel
from mircaps_core.schemas import TABLES

_WINDOW = ("left", "top", "right", "bottom")


NO_CROPS = pa.schema(
    {"image": pa.int64(), "name": pa.string(), **dict.fromkeys(_WINDOW, pa.int32()), "file_name": pa.string()}
).empty_table()
# Under `work/`. `add` and a commit of edits may both be cropping, so each has a journal of its own.
DECODED, CROPPED = "decoded.log", "cropped.log"


class Decoded(msgspec.Struct, array_like=True, gc=False):
    """What one full decode of an image gave."""

    fingerprint: bytes = b""
    checksums: bytes = b""
    damage: str = ""


def plan_crops(images: pa.Table, owners: Indices, bbox: Floats) -> pa.Table:
    """`image`, `name` and the window for each box. `owners` are rows of `images`."""
    frames = np.column_stack([numbers(images["width"]), visible_heights(images)]).astype(np.float64)
    window = {name: pa.array(side) for name, side in zip(_WINDOW, crop_windows(bbox, frames[owners]).T, strict=True)}
    hashes = images["sha256"]
    stems = joined(pc.utf8_slice_codeunits(hashes, 0, 2), "/", pc.utf8_slice_codeunits(hashes, 2, 20))
    names = joined(stems.take(owners), *(part for side in window.values() for part in ("-", side)), ".jpg")
    return pa.table({"image": owners, "name": names, **window})


def owners_of_crops(names: Column, hashes: Column) -> Indices:
    """Which of these images each crop was cut from, or -1."""
    stems = pc.replace_substring(pc.utf8_slice_codeunits(names, 0, 21), "/", "")
    return positions(stems, pc.utf8_slice_codeunits(hashes, 0, 20))


def plan_deep_views(images: pa.Table) -> pa.Table:
    """A view of each 16-bit or transparent image, for its rows to show: Pillow would show the original wrongly."""
    deep = np.flatnonzero(numbers(images["deep"]))
    frames = np.column_stack([np.zeros((len(images), 2)), numbers(images["width"]), numbers(images["height"])])
    return plan_crops(images, deep, frames[deep])


def decode_and_crop(
    folder: Folder, source: str, paths: Sequence[str], plan: pa.Table, also: Indices, journal: str = DECODED
) -> tuple[dict[int, Decoded], pa.Table]:
    """Cut the planned crops that the source lacks, decoding each image once, and decode the images `also`.

    Returns what each decoded image gave, and the source's `crops` table with the new ones.
    """
    existing = folder.table(source, "crops")
    plan = plan[:0] if folder.scratch else plan.filter(~is_in(plan["name"], existing["name"]))
    plan = plan.filter(first_of_each(positions(plan["name"], plan["name"]))).sort_by("image").combine_chunks()
    owners = numbers(plan["image"])
    offsets = offsets_of(owners, len(paths)).tolist()
    windows = np.column_stack([numbers(plan[side]) for side in _WINDOW])
    names, directory = plan["name"], str(folder.crops_dir(source))
    images = np.union1d(owners, also).tolist()

    def names_of(image: int) -> list[str]:
        return list(names.slice(offsets[image], offsets[image + 1] - offsets[image]).to_pylist())

    def work(position: int) -> Decoded:
        image = images[position]
        try:
            pixels = decode(read_small(paths[image]))
        except (BadImage, FileNotFoundError) as error:
            return Decoded(damage=str(error))
        checksums = b""
        own_windows = windows[offsets[image] : offsets[image + 1]].tolist()
        for name, (left, top, right, bottom) in zip(names_of(image), own_windows, strict=True):
            crop = encode_crop(pixels[top:bottom, left:right])
            put_small(f"{directory}/{name}", crop)
            checksums += xxh3_64_intdigest(crop).to_bytes(8, "little")
        return Decoded(fingerprint(pixels), checksums)

    keys = [xxh3_64_hexdigest("|".join([paths[image], *names_of(image)]).encode()) for image in images]
    log = folder.work_dir(source) / journal
    results = resumable(log, keys, work, Decoded, f"{source}: decoding and cropping", lambda _, r: not r.damage)
    decoded = dict(zip(images, results, strict=True))
    damaged = [image for image, result in decoded.items() if result.damage]
    checksums = np.frombuffer(b"".join(result.checksums for result in results), "<u8")
    new = table_of(TABLES["crops"], name=names.filter(~np.isin(owners, damaged)), checksum=checksums)
    return decoded, pa.concat_tables([existing, new])


def ensure_crops(folder: Folder, source: str, plan: pa.Table, unchanged: Column) -> None:
    """Make the source's crops those planned (see `RowBuilder.crops`), and those it has of the `unchanged` hashes.

    Files that drop out stay until `clean`.
    """
    names, owners = distinct(plan["file_name"])
    directory = str(folder.images_dir(source))
    paths = [f"{directory}/{name}" for name in names]
    plan = with_column(plan, "image", pa.array(owners))
    decoded, crops = decode_and_crop(folder, source, paths, plan, np.empty(0, np.int64), CROPPED)
    for image, result in decoded.items():
        if result.damage:
            raise MircapsError(f"Cannot crop {paths[image]}: {result.damage}. Run: mircaps verify")
    kept = is_in(crops["name"], plan["name"]) | (owners_of_crops(crops["name"], unchanged) >= 0)
    folder.set_table(source, "crops", crops.filter(kept))


def put_transparent_on_white(folder: Folder, source: str) -> None:
    """Format 1 showed the colour that hides under transparency. Such images get a view, and all else anew."""
    images, directory = folder.table(source, "images"), folder.images_dir(source)
    names, deep = images["file_name"].to_pylist(), numbers(images["deep"]).copy()

    def new_fingerprint(row: int) -> bytes | None:
        with suppress(BadImage, OSError):  # `verify` names such files
            if read_header(data := read_small(f"{directory}/{names[row]}")).deep:
                return fingerprint(decode(data))
        return None

    rows = [row for row, name in enumerate(names) if not deep[row] and not name.lower().endswith((".jpg", ".jpeg"))]
    prints = zip(rows, in_parallel(new_fingerprint, rows, f"{source}: looking for transparency"), strict=True)
    if found := {row: made for row, made in prints if made}:
        deep[list(found)], hashes, crops = True, images["sha256"].take(list(found)), folder.table(source, "crops")
        folder.set_table(source, "images", with_column(images, "deep", pa.array(deep)))
        folder.set_table(source, "crops", crops.filter(owners_of_crops(crops["name"], hashes) < 0))
        add_fingerprints(folder, source, images["sha256"], dict(zip(hashes.to_pylist(), found.values(), strict=True)))


def cut_unlisted_crops(folder: Folder, source: str, plan: pa.Table) -> None:
    """Cut the planned crops that are not on disk, for rows that the folder does not show. Needs no lock."""
    crops, images = folder.crops_dir(source), folder.images_dir(source)
    missing: dict[str, list[dict[str, Any]]] = {}
    for crop in plan.to_pylist():
        if not os.path.exists(f"{crops}/{crop['name']}"):
            missing.setdefault(crop["file_name"], []).append(crop)

    def cut(name: str) -> None:
        try:
            pixels = decode(read_small(f"{images}/{name}"))
        except (BadImage, FileNotFoundError) as error:
            raise MircapsError(f"Cannot crop {images}/{name}: {error}. Run: mircaps verify") from None
        for crop in missing[name]:
            window = pixels[crop["top"] : crop["bottom"], crop["left"] : crop["right"]]
            replace_small(f"{crops}/{crop['name']}", encode_crop(window))

    list(in_parallel(cut, list(missing), f"{source}: cropping"))


def forget_journal(folder: Folder, source: str, journal: str) -> None:
    """Once crops are committed, the manifest is the only word on which of them can be trusted."""
    (folder.work_dir(source) / journal).unlink(missing_ok=True)
