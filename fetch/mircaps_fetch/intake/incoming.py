"""The first half of taking a source in: images read, named and given unified boxes. Nothing is stored yet."""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from mircaps_core.categories import CATEGORIES
from mircaps_core.columns import Indices, table_of, texts
from mircaps_core.folder.files import names_in
from mircaps_core.folder.store import Folder
from mircaps_core.licences import UNKNOWN
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_fetch.captions.metadata import apply_metadata
from mircaps_fetch.captions.names import ImageNames
from mircaps_fetch.captions.targets import LabelRows, Targets
from mircaps_fetch.intake.frames import place_boxes
from mircaps_fetch.intake.identities import Identity, choose_keepers, identify
from mircaps_fetch.intake.label_rows import frames_of, map_classes, unify_rows
from mircaps_fetch.intake.spec import SourceSpec
from mircaps_fetch.intake.staging import Probe, Staging
from mircaps_fetch.intake.strips import hidden_bottoms
from mircaps_fetch.labels.model import Labelled, LabelledImage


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
    pictures, held, images_dir = labelled.images, folder.table(spec.name, "images"), folder.images_dir(spec.name)
    categories = sorted(set(filter(None, map_classes(labelled, labelled.classes, spec))))
    on_disk = names_in(images_dir)
    files = zip(held["sha256"].to_pylist(), held["file_name"].to_pylist(), strict=True)
    in_place = {sha256: f"{images_dir}/{name}" for sha256, name in files if name in on_disk}
    probes = staging.read(pictures, in_place)
    placements = place_boxes(pictures, probes, spec.box_frame, report)
    keepers = np.array(choose_keepers(pictures, probes, report), np.int64)
    identities = identify(pictures, probes, keepers, held, images_dir, spec, report)
    ids, is_kept = [identity.image_id for identity in identities], keepers == np.arange(len(keepers))
    rows = unify_rows(labelled, probes, placements, ids, is_kept, spec, report)
    _note_classes(rows, report)
    names = ImageNames(pictures, [probe.sha256 for probe in probes], ids)
    for file, within in spec.metadata:
        apply_metadata(file, within, spec.metadata_columns, pictures, keepers, names, report)
    kept = np.flatnonzero(is_kept)
    images = _images_table(folder, [(pictures[at], probes[at], identities[at]) for at in kept.tolist()], held, spec)
    paths = [in_place.get(sha256) or staging.path(sha256) for sha256 in images["sha256"].to_pylist()]
    targets = Targets(names, rows, frames_of(probes), keepers)
    return Incoming(pictures, probes, identities, kept, targets, images, paths, categories)


def _note_classes(rows: LabelRows, report: Report) -> None:
    def listing(names: list[str]) -> str:
        return ", ".join(sorted(names)[:12]) + f" and {len(names) - 12} more" * (len(names) > 12)

    used = [(rows.class_names[code], rows.categories[code]) for code in np.unique(rows.class_codes[rows.kept])]
    if mapped := [f"{name!r} as {category}" for name, category in used if name.lower() != category]:
        report.notes.append(f"Classes read: {listing(mapped)}.")
    if others := list({str(category) for _, category in used} - set(CATEGORIES)):
        report.notes.append(f"Classes kept beside the 15 (see --map): {listing(others)}.")


def _images_table(
    folder: Folder, kept: list[tuple[LabelledImage, Probe, Identity]], held: pa.Table, spec: SourceSpec
) -> pa.Table:
    images, probes, identities = zip(*kept, strict=True) if kept else ((), (), ())
    before = held.take(pa.array([None if identity.held < 0 else identity.held for identity in identities], pa.int64()))
    hashes = [probe.sha256 for probe in probes]
    unchanged = [old == new and not spec.replace for old, new in zip(before["sha256"].to_pylist(), hashes, strict=True)]

    def stated(column: str, own: list[str], default: str, nothing: str) -> list[str]:
        """The image's own, else the command's, else what an earlier command said of the same bytes."""
        earlier = (old if same else nothing for old, same in zip(before[column].to_pylist(), unchanged, strict=True))
        return [
            value if value != nothing else default if default != nothing else old
            for value, old in zip(own, earlier, strict=True)
        ]

    facts = [
        json.dumps(each.metadata, ensure_ascii=False, sort_keys=True) if each.metadata else "{}" for each in images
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
        hidden_bottom=np.maximum(spec.hidden_bottom, hidden_bottoms(folder, texts(hashes))),
        labelled=[image.boxes is not None for image in images],
        split=before["split"],
        license=stated("license", [image.license for image in images], spec.license, UNKNOWN),
        attribution=stated("attribution", [image.attribution for image in images], spec.attribution, ""),
        metadata=stated("metadata", facts, "{}", "{}"),
    )
