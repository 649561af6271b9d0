"""A small source to change, and quick ways to read its rows."""

import pyarrow as pa
import pyarrow.parquet as pq

from mircaps_core.columns import table_of
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.generated import caption_results, grounding_results
from mircaps_core.folder.grounding import GroundedChunk, Grounding
from mircaps_core.folder.in_use import choose_use, chunks_in_use
from mircaps_core.folder.manifest import CaptionSet
from mircaps_core.schemas import GENERATED_CAPTIONS


def live(root, config):
    """The rows as pandas or DuckDB would read them from `data/`, by id."""
    files = sorted((root / "data" / config).glob("*.parquet"))
    rows = [row for file in files for row in pq.read_table(file).to_pylist()]
    by_id = {row["region_id" if config == "region" else "image_id"]: row for row in rows}
    assert len(by_id) == len(rows)
    return by_id


def said(root, config="region"):
    return {key: row["captions"] for key, row in live(root, config).items()}


def region(root, image_id, category):
    objects = live(root, "grounded")[image_id]["objects"]
    return objects["region_id"][objects["category"].index(category)]


def change(identifier, field, old="", new=""):
    return {"id": identifier, "field": field, "old": old, "new": new}


def generate(root, text="Generated", use="default", name="model", source="street"):
    """As a run of `caption` would: one caption for each image and box that the set lacks. Returns how many."""
    with writing(root) as folder:
        folder.manifest.caption_sets.setdefault(name, CaptionSet(f"model:{name}", {"recipe": "r"}))
        store, count = caption_results(folder, name), 0
        store.compact()
        done = {key for rows in store.rows(["subject"]) for key in rows[0].to_pylist()}
        for chunk in chunks_in_use(folder, source):
            subjects, names = chunk.subjects, ["image"] * len(chunk.images) + chunk.boxes["category"].to_pylist()
            hashes = chunk.images["sha256"].take(subjects.images).to_pylist()
            rows = [
                {"subject": key, "sha256": sha256, "rank": 0, "text": f"{text} {what}.", "sampling": ""}
                for key, sha256, what in zip(subjects.keys.tolist(), hashes, names, strict=True)
                if key not in done
            ]
            if rows:
                store.append(pa.Table.from_pylist(rows, GENERATED_CAPTIONS))
            count += len(rows)
        choose_use(folder, name, source, use)
        commit(folder, "caption")
    return count


def ground(root, kind, source="street", **columns):
    """As a run of `ground` would: the same result for each box, or for each image."""
    with writing(root) as folder:
        runs = folder.manifest.grounding.runs
        runs.append({})
        for chunk in chunks_in_use(folder, source):
            keys = GroundedChunk(Grounding(folder), chunk)
            own = keys.chunk
            hashes = (
                own.images["sha256"]
                if kind in ("discoveries", "scenes")
                else own.images["sha256"].take(own.image_of_box)
            )
            store, values = (
                grounding_results(folder, kind),
                {name: [value] * len(hashes) for name, value in columns.items()},
            )
            same = {"run": len(runs) - 1, "origin": "model:x", "settled": True}
            store.append(table_of(store.schema, subject=keys.subjects[kind], sha256=hashes, **same, **values))
        commit(folder, "ground")
