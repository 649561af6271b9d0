"""Ids and file names for incoming images. No two share one, and a stored image keeps its own."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from mircaps_core.columns import Indices
from mircaps_core.folder.files import names_in, sha256_of
from mircaps_core.report import Report
from mircaps_fetch.intake.spec import SourceSpec
from mircaps_fetch.intake.staging import Probe
from mircaps_fetch.labels.model import LabelledImage
from mircaps_fetch.labels.pairing import folded

# What Windows forbids, `#` (which starts a region id) and `::` (which fsspec reads as a chained URL).
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*#]')
_LONGEST_STEM_BYTES = 200


class Identity(NamedTuple):
    image_id: str = ""
    file_name: str = ""
    # The row of the stored `images` table that it is, or takes the place of.
    held: int = -1


def choose_keepers(images: Sequence[LabelledImage], probes: Sequence[Probe], report: Report) -> list[int]:
    """For each image, the one that stands for its bytes: the copy with the most boxes, then the first; or -1."""
    best: dict[str, int] = {}
    for at, probe in enumerate(probes):
        if not probe.dropped and len(images[at].boxes or ()) > len(
            images[best.setdefault(probe.sha256, at)].boxes or ()
        ):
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
    held: pa.Table,
    images_dir: Path,
    spec: SourceSpec,
    report: Report,
) -> list[Identity]:
    """An identity for each image: a duplicate has its keeper's, and a dropped one the empty one."""
    held_ids, held_names, hashes = (held[name].to_pylist() for name in ("image_id", "file_name", "sha256"))
    by_hash = {sha256: row for row, sha256 in enumerate(hashes)}
    incoming = {probe.sha256 for probe in probes if not probe.dropped}
    # A stored image whose file now has other bytes: the new ones take its place.
    places = zip(held["input"].to_pylist(), held["original_path"].to_pylist(), strict=True)
    changed = {
        path: row
        for row, (input, path) in enumerate(places)
        if (spec.replace or input == spec.input) and hashes[row] not in incoming
    }
    staying = [row for row, sha256 in enumerate(hashes) if not spec.replace or sha256 in incoming]
    taken_ids = {folded(held_ids[row]) for row in (*staying, *changed.values())}
    taken_stems = {folded(name.rpartition(".")[0]) for name in held_names}
    on_disk = {folded(name): name for name in names_in(images_dir)}

    kept = [at for at, keeper in enumerate(keepers.tolist()) if keeper == at]
    names = {at: _stem_and_suffix(images[at]) for at in kept}
    namesakes = Counter(folded(stem) for stem, _ in names.values())
    identities = {}
    for at in kept:
        (stem, suffix), path, sha256 = names[at], images[at].member.path, probes[at].sha256
        if sha256 in by_hash:
            row = by_hash[sha256]
            identities[at] = Identity(held_ids[row], held_names[row], row)
        else:
            if (row := changed.get(path, -1)) >= 0:
                stem = held_ids[row].partition("/")[2]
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


def _stem_and_suffix(image: LabelledImage) -> tuple[str, str]:
    stem, _, suffix = (image.renamed or image.member.name).rpartition(".")
    stem = _UNSAFE.sub("_", unicodedata.normalize("NFC", stem))
    return stem.encode()[:_LONGEST_STEM_BYTES].decode(errors="ignore"), f".{suffix}"


def _holds_other_bytes(directory: Path, on_disk: dict[str, str], name: str, sha256: str) -> bool:
    return folded(name) in on_disk and sha256_of(directory / on_disk[folded(name)]) != sha256
