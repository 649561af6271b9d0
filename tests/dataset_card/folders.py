"""Small folders to publish, and ways to look at what was published."""

import io
import json
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image

from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import table_of
from mircaps_core.folder import grounding
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.in_use import chunks_in_use
from mircaps_core.schemas import GROUNDING
from mircaps_fetch import add
from tests.builders import encoded, jpeg, street, write, yolo_row

REPO = "lab/mircaps"
CREDIT = "Made for the tests"


def add_source(root, name, seed, count=6, licence="CC-BY-4.0", files=None, attribution=CREDIT, **options):
    """A street as the source `name`: one of the paper's, if it has such a name. `files` are written over it."""
    path = write(street(root.parent / "inputs" / name, count, seed), files or {})
    captions = {"captions": path / "captions.csv", "region_captions": path / "regions.csv"}
    _set_kind(root, name, "user")
    summary = add(path, name, license=licence, attribution=attribution, root=root, **captions, **options)
    _set_kind(root, name, "paper")
    return summary


def _set_kind(root, name, kind):
    with writing(root, create=True) as folder:
        if name in CATALOGUE:
            folder.manifest.folders[name] = CATALOGUE[name].folder
            if name in folder.manifest.sources:
                folder.source(name).kind = kind
            folder.save_manifest()


def ground(root, source, masks="mask"):
    """Stored results, as from models: a discovered dog, masks, descriptions, and a scene for every other image."""

    def store(kind, **columns):
        rows = table_of(GROUNDING[kind], run=len(entry.runs), origin="model", settled=True, **columns)
        entry.parts.setdefault(kind, []).append(folder.store(f"generated/grounding/{kind}/part", rows.schema, [rows]))

    def read():
        results = grounding.GroundedChunk(grounding.Grounding(folder), next(chunks_in_use(folder, source)))
        return results.chunk, results.subjects

    with writing(root) as folder:
        entry, (chunk, subjects) = folder.manifest.grounding, read()
        dog = {"x": 40.0, "y": 2.0, "width": 9.0, "height": 9.0, "category": "dog"}
        store("discoveries", subject=subjects["discoveries"][-1:], sha256=chunk.images["sha256"][-1:], objects=[[dog]])
        chunk, subjects = read()
        boxes = {"subject": subjects["masks"], "sha256": chunk.images["sha256"].take(chunk.image_of_box)}
        store("masks", **boxes, counts=[f"{source}-{masks}-{n}" for n in range(len(chunk.boxes))])
        store(
            "descriptions",
            **boxes,
            brief="A small thing.",
            text=[f"Thing {n}, at length." for n in range(len(chunk.boxes))],
        )
        spans = [[{"start": 0, "end": 5, "subjects": [subjects["masks"][first]]}] for first in chunk.box_offsets[:-1:2]]
        scenes = {"subject": subjects["scenes"][::2], "sha256": chunk.images["sha256"][::2], "spans": spans}
        store("scenes", **scenes, caption="A car waits.", method="model")
        entry.runs.append({})
        commit(folder)


def copy_of(seed):
    """The street image of this seed, re-encoded: other bytes, and a near-duplicate."""
    return encoded(Image.open(io.BytesIO(jpeg(seed, red=(8, 8, 24, 16)))), quality=70)


def mixed_folder(root):
    """Open, restricted and mixed sources. `ppe/p0` is a near-duplicate of `crowdhuman/p0`; `mine` is the user's own."""
    add_source(root, "ppe", 0, 14, files={"images/p0.jpg": copy_of(100)})
    secret_box = {
        f"labels/p{n}.txt": yolo_row(0, (8.25, 8.75, 24, 16)) + yolo_row(1, (61, 21, 16, 40)) for n in range(6)
    }
    add_source(root, "crowdhuman", 100, licence="LicenseRef-Non-Commercial-Research", files=secret_box)
    add_source(root, "dfire", 200, licence="CC0-1.0")
    licences = ["CC-BY-2.0", "CC-BY-SA-2.0", "CC-BY-NC-2.0", "CC-BY-ND-2.0", "no known copyright restrictions", "?"]
    facts = "file_name,license\n" + "".join(f"p{n}.jpg,{licence}\n" for n, licence in enumerate(licences))
    facts_file = write(root.parent, {"facts.csv": facts}) / "facts.csv"
    add_source(root, "coco2014", 300, licence=None, metadata=facts_file)
    add_source(root, "mine", 400, 3)
    return root


def published_rows(directory, config):
    """The config's rows as plain values, each with its `split`, sorted by id."""
    rows = [
        row | {"split": path.name.partition("-")[0]}
        for path in Path(directory, "data", config).glob("*.parquet")
        for row in pq.read_table(path).to_pylist()
    ]
    return sorted(rows, key=lambda row: (row["image_id"], row.get("region_id")))


def ids_in(directory, config):
    return sorted({row["image_id"] for row in published_rows(directory, config)})


def release_in(files):
    return json.loads(files["release.json"])
