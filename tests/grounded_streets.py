"""A small folder with everything that exports, training and scoring read."""

import numpy as np
import pyarrow as pa

from mircaps_core import masks
from mircaps_core.boxes import bbox_of
from mircaps_core.columns import table_of
from mircaps_core.folder import grounding
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.in_use import chunks_in_use
from mircaps_core.schemas import GROUNDING
from mircaps_fetch import add
from tests.builders import add_street, jpeg, write, yolo_row


def box_mask(bbox, size=(96, 64)):
    x, y, width, height = map(round, bbox)
    mask = np.zeros(size[::-1], bool)
    mask[y : y + height, x : x + width] = True
    return masks.encode(mask)


def grounded_streets(directory):
    """`street` has 40 captioned images of a car and a person, with masks, and a discovered dog in one.

    `yard` labels only helmets, and holds ten images of `street` again, so that some leak.
    """
    root = directory / "mircaps"
    add_street(directory / "street", root=root, count=40, license="CC-BY-4.0")
    files = {"classes.txt": "helmet\n"}
    for number, seed in enumerate([*range(100, 120), *range(10)]):
        files[f"images/y{number}.jpg"] = jpeg(seed, red=(8, 8, 24, 16))
        files[f"labels/y{number}.txt"] = yolo_row(0, (8, 8, 24, 16))
    add(write(directory / "yard", files), "yard", domain="cctv", root=root)
    with writing(root) as folder:
        entry = folder.manifest.grounding

        def store(kind, **columns):
            rows = table_of(GROUNDING[kind], run=0, origin="model", settled=True, **columns)
            entry.parts[kind] = [folder.store(f"generated/grounding/{kind}/part", rows.schema, [rows])]

        def read():
            results = grounding.GroundedChunk(grounding.Grounding(folder), next(chunks_in_use(folder, "street")))
            return results.chunk, results.subjects

        chunk, subjects = read()
        first = chunk.images["split"].to_pylist().index("train")
        dog = {"x": 40.0, "y": 2.0, "width": 9.0, "height": 9.0, "category": "dog"}
        image = {"subject": subjects["discoveries"][[first]], "sha256": chunk.images["sha256"].take([first])}
        store("discoveries", **image, objects=[[dog]])
        chunk, subjects = read()
        counts = [box_mask(bbox)["counts"] for bbox in bbox_of(chunk.boxes)]
        store("masks", subject=subjects["masks"], sha256=chunk.images["sha256"].take(chunk.image_of_box), counts=counts)
        entry.runs.append({})
        commit(folder)
    return root


def hide_bottom(root, pixels, source="street"):
    with writing(root) as folder:
        images = folder.table(source, "images")
        at, hidden = images.schema.get_field_index("hidden_bottom"), pa.array([pixels] * len(images), pa.int32())
        folder.set_table(source, "images", images.set_column(at, "hidden_bottom", hidden))
        commit(folder)


def stored_rows(root, config="image"):
    """Plain rows with their `split`, read without the code under test."""
    from mircaps_core.folder.store import read_folder

    folder = read_folder(root)
    shards = folder.manifest.shards(config)
    return [row | {"split": shard.split} for _, shard in shards for row in folder.read(shard.file).to_pylist()]
