"""The incoming images: read, named and given their boxes. Nothing is stored yet."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mircaps_core.boxes import hashes_of
from mircaps_core.categories import CATEGORIES
from mircaps_core.columns import Column, Indices, numbers, positions, table_of, take_or_null, texts, with_column
from mircaps_core.folder.files import names_in, sha256_of
from mircaps_core.folder.store import Folder
from mircaps_core.licences import UNKNOWN, is_open
from mircaps_core.printable import first_few
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_fetch.captions.metadata import apply_metadata
from mircaps_fetch.captions.names import ImageNames
from mircaps_fetch.captions.targets import LabelRows, Targets
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.boxes import frames_of, map_classes, place_boxes, unify_rows
from mircaps_fetch.ingest.staging import Probe, Staging
from mircaps_fetch.labels.model import Labelled, LabelledImage
from mircaps_fetch.labels.pairing import folded

# What Windows forbids, `#` (which starts a region id) and `::` (which fsspec reads as a chained URL).
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*#]')
_LONGEST_STEM_BYTES = 200


class Identity(NamedTuple):
    image_id: str = ""
    file_name: str = ""
    # The row of the stored `images` table that it is, or takes the place of.
    existing: int = -1


@dataclass
class Incoming:
    """Lists have an entry for every image that the reader listed; `kept` are the positions of those that stay."""

    listed: list[LabelledImage]
    probes: list[Probe]
    identities: list[Identity]
    kept: Indices
    targets: Targets
    # A row for each of `kept`. New images have no split yet.
    images: pa.Table
    # Where the bytes of each of `kept` are now.
    paths: list[str]
    labelled_categories: list[str]

    @cached_property
    def image_ids(self) -> pa.Array:
        return texts([identity.image_id for identity in self.identities])


def read_incoming(folder: Folder, spec: SourceSpec, labelled: Labelled, staging: Staging, report: Report) -> Incoming:
    listed, existing, images_dir = labelled.images, folder.table(spec.name, "images"), folder.images_dir(spec.name)
    categories = sorted(set(filter(None, map_classes(labelled, labelled.classes, spec))))
    on_disk = names_in(images_dir)
    files = zip(existing["sha256"].to_pylist(), existing["file_name"].to_pylist(), strict=True)
    in_place = {sha256: f"{images_dir}/{name}" for sha256, name in files if name in on_disk}
    probes = staging.read(listed, in_place)
    placements = place_boxes(listed, probes, spec.box_frame, report)
    keepers = np.array(choose_keepers(listed, probes, report), np.int64)
    identities = identify(listed, probes, keepers, existing, folder, spec, report)
    ids, is_kept = [identity.image_id for identity in identities], keepers == np.arange(len(keepers))
    rows = unify_rows(labelled, probes, placements, ids, is_kept, spec, report)
    _note_classes(rows, report)
    names = ImageNames(listed, [probe.sha256 for probe in probes], ids)
    for file, within in spec.metadata:
        apply_metadata(file, within, spec.metadata_columns, listed, keepers, names, report)
    kept = np.flatnonzero(is_kept)
    images = _images_table(folder, [(listed[at], probes[at], identities[at]) for at in kept.tolist()], existing, spec)
    paths = [in_place.get(sha256) or staging.path(sha256) for sha256 in images["sha256"].to_pylist()]
    targets = Targets(names, rows, frames_of(probes), keepers)
    return Incoming(listed, probes, identities, kept, targets, images, paths, categories)


def _note_classes(rows: LabelRows, report: Report) -> None:
    used = [(rows.class_names[code], rows.categories[code]) for code in np.unique(rows.class_codes[rows.kept])]
    if mapped := [f"{name!r} as {category}" for name, category in used if name.lower() != category]:
        report.notes.append(f"Classes read: {first_few(sorted(mapped), 12)}.")
    if others := sorted({str(category) for _, category in used} - set(CATEGORIES)):
        report.notes.append(f"Classes kept beside the 15 (see --map): {first_few(others, 12)}.")


def _images_table(
    folder: Folder, kept: list[tuple[LabelledImage, Probe, Identity]], existing: pa.Table, spec: SourceSpec
) -> pa.Table:
    images, probes, identities = zip(*kept, strict=True) if kept else ((), (), ())
    before = take_or_null(existing, np.array([identity.existing for identity in identities], np.int64))
    hashes = texts([probe.sha256 for probe in probes])
    # An image that replaces another takes its id and split, and nothing else.
    same = take_or_null(existing, positions(hashes, existing["sha256"]))
    facts = [
        (json.loads(old) if old not in (None, "{}") and not spec.replace else {}) | (image.metadata or {})
        for image, old in zip(images, same["metadata"].to_pylist(), strict=True)
    ]
    return table_of(
        TABLES["images"],
        image_id=[identity.image_id for identity in identities],
        file_name=[identity.file_name for identity in identities],
        original_path=[image.member.path for image in images],
        input=spec.input,
        sha256=hashes,
        width=[probe.header.width for probe in probes],
        height=[probe.header.height for probe in probes],
        deep=[probe.header.deep for probe in probes],
        hidden_bottom=np.maximum(spec.hidden_bottom, _hidden(_strips(folder), hashes)),
        labelled=[image.boxes is not None for image in images],
        split=before["split"],
        **_stated("license", [image.license for image in images], UNKNOWN, same, spec),
        **_stated("attribution", [image.attribution for image in images], "", same, spec),
        metadata=[json.dumps(each, ensure_ascii=False, sort_keys=True) if each else "{}" for each in facts],
        tags=same["tags"],
    )


def _stated(column: str, own: list[str], nothing: str, before: pa.Table, spec: SourceSpec) -> dict[str, list[Any]]:
    """The licence or credit: the image's own, now or earlier; else this command's; else an earlier command's."""
    option, values, are_own = getattr(spec, column), [], []
    earlier = zip(before[column].fill_null(nothing).to_pylist(), before[f"own_{column}"].to_pylist(), strict=True)
    for value, (old, was_own) in zip(own, earlier, strict=True):
        if was_own is None and old != nothing and spec.kind == "user":
            # Format 1 did not record whose it was. An option may confirm it or restrict the image, and no more.
            stays = old != option and not (column == "license" and option != nothing and is_open(old) > is_open(option))
        else:
            stays = bool(was_own) or (option == nothing and old != nothing and not spec.replace)
        values.append(value if value != nothing else old if stays else option)
        are_own.append(True if value != nothing else was_own if stays else False)
    return {column: values, f"own_{column}": are_own}


def choose_keepers(images: Sequence[LabelledImage], probes: Sequence[Probe], report: Report) -> list[int]:
    """For each image, the one that stands for its bytes: the copy with the most boxes, then the first; or -1."""
    best: dict[str, int] = {}
    for at, probe in enumerate(probes):
        if not probe.dropped:
            rival = best.setdefault(probe.sha256, at)
            if len(images[at].boxes or ()) > len(images[rival].boxes or ()):
                best[probe.sha256] = at
    keepers = [-1 if probe.dropped else best[probe.sha256] for probe in probes]
    for at, keeper in enumerate(keepers):
        if keeper < 0:
            report.add(probes[at].dropped, images[at].member.path, probes[at].detail)
        elif keeper != at:
            report.add("image dropped: a byte duplicate", images[at].member.path, images[keeper].member.path)
    return keepers


def identify(
    images: Sequence[LabelledImage],
    probes: Sequence[Probe],
    keepers: Indices,
    existing: pa.Table,
    folder: Folder,
    spec: SourceSpec,
    report: Report,
) -> list[Identity]:
    """An identity for each image: a duplicate has its keeper's, and a dropped one the empty one."""
    existing_ids, existing_names, hashes = (existing[name].to_pylist() for name in ("image_id", "file_name", "sha256"))
    by_hash = {sha256: row for row, sha256 in enumerate(hashes)}
    incoming = {probe.sha256 for probe in probes if not probe.dropped}
    # Cameras use names again, so other bytes under a stored image's name take its place only on request.
    paths = existing["original_path"].to_pylist() if spec.replace else []
    changed = {path: row for row, path in enumerate(paths) if hashes[row] not in incoming}
    images_dir, former_ids = folder.images_dir(spec.name), _former_ids(folder, spec.name, incoming - by_hash.keys())
    staying = [row for row, sha256 in enumerate(hashes) if not spec.replace or sha256 in incoming]
    taken_ids = {folded(existing_ids[row]) for row in (*staying, *changed.values())}
    taken_stems = {folded(name.rpartition(".")[0]) for name in existing_names}
    on_disk = {folded(name): name for name in names_in(images_dir)}

    kept = [at for at, keeper in enumerate(keepers.tolist()) if keeper == at]
    names = {at: _stem_and_suffix(images[at]) for at in kept}
    namesakes = Counter(folded(stem) for stem, _ in names.values())
    identities = {}
    for at in kept:
        (stem, suffix), path, sha256 = names[at], images[at].member.path, probes[at].sha256
        if sha256 in by_hash:
            row = by_hash[sha256]
            identities[at] = Identity(existing_ids[row], existing_names[row], row)
        else:
            if (row := changed.get(path, -1)) >= 0:
                stem = existing_ids[row].partition("/")[2]
            elif sha256 in former_ids and folded(former_ids[sha256]) not in taken_ids:
                stem = former_ids[sha256].partition("/")[2]
            else:
                if namesakes[folded(stem)] > 1 or folded(f"{spec.name}/{stem}") in taken_ids:
                    stem += f"-{hashlib.sha256(path.encode()).hexdigest()[:8]}"
                while folded(f"{spec.name}/{stem}") in taken_ids:
                    stem += f"-{sha256[:8]}"
            image_id = f"{spec.name}/{stem}"
            # The former state, and jobs that still read it, need every file that is there.
            while folded(stem) in taken_stems or _holds_other_bytes(images_dir, on_disk, stem + suffix, sha256):
                stem += f"-{sha256[:8]}"
            taken_ids.add(folded(image_id))
            taken_stems.add(folded(stem))
            identities[at] = Identity(image_id, stem + suffix, row)
        if identities[at].image_id.startswith(f"{spec.name}/{names[at][0]}-"):
            report.add("image renamed: another has its name", path, identities[at].image_id)
    return [identities.get(keeper, Identity()) for keeper in keepers.tolist()]


def _former_ids(folder: Folder, source: str, hashes: set[str]) -> dict[str, str]:
    """The id that each of these images had when it was last in the source. Its regions' ids and edits go with it."""
    departed = folder.table(source, "departed", ["image_id", "content", "box"])
    if not len(departed := departed.filter(numbers(departed["box"]) == 0)):
        return {}
    ids = take_or_null(departed["image_id"], positions(hashes_of(texts(asked := list(hashes))), departed["content"]))
    return {sha256: image_id for sha256, image_id in zip(asked, ids.to_pylist(), strict=True) if image_id}


def _stem_and_suffix(image: LabelledImage) -> tuple[str, str]:
    stem, _, suffix = (image.renamed or image.member.name).rpartition(".")
    stem = _UNSAFE.sub("_", unicodedata.normalize("NFC", stem))
    return stem.encode()[:_LONGEST_STEM_BYTES].decode(errors="ignore"), f".{suffix}"


def _holds_other_bytes(directory: Path, on_disk: dict[str, str], name: str, sha256: str) -> bool:
    return folded(name) in on_disk and sha256_of(directory / on_disk[folded(name)]) != sha256


def hide_in_copies(folder: Folder) -> None:
    """A strip that one source hides from models, such as FGVC's copyright line, is hidden in every copy of the file.

    What models make is kept by image hash, so a caption that quoted a copy's strip would show in that source too.
    """
    strips = _strips(folder)
    for source in folder.manifest.sources if strips else ():
        own = folder.table(source, "images", ["sha256", "hidden_bottom"])
        if ((hidden := _hidden(strips, own["sha256"])) > numbers(own["hidden_bottom"])).any():
            images = with_column(folder.table(source, "images"), "hidden_bottom", pa.array(hidden, pa.int32()))
            folder.set_table(source, "images", images)


def _strips(folder: Folder) -> list[pa.Table]:
    """Of each source that hides any: those images."""
    return [
        folder.table(source, "images", ["sha256", "hidden_bottom"]).filter(hides)
        for source in folder.manifest.sources
        if (hides := numbers(folder.table(source, "images", ["hidden_bottom"])[0]) > 0).any()
    ]


def _hidden(strips: list[pa.Table], hashes: Column) -> Indices:
    hidden = np.zeros(len(hashes), np.int64)
    for own in strips:
        hidden = np.maximum(hidden, np.append(numbers(own["hidden_bottom"]), 0)[positions(hashes, own["sha256"])])
    return hidden
