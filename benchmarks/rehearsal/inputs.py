"""What the steps need beside the stand-in. Each function runs untimed, in a process of its own, in the work folder."""

import json
import random
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import simplejpeg

from benchmarks.rehearsal.sentences import Sentences
from benchmarks.rehearsal.stand_in import SIZE, pixels_of, write_stand_in
from mircaps_core import masks
from mircaps_core.boxes import bbox_of
from mircaps_core.chosen import EVERYTHING
from mircaps_core.columns import joined, table_of, take_or_null
from mircaps_core.folder.commit import writing
from mircaps_core.folder.generated import Subjects, caption_results
from mircaps_core.folder.manifest import CaptionSet
from mircaps_core.folder.store import read_folder
from mircaps_core.schemas import ASPECTS, BBOX, GENERATED_CAPTIONS, GROUNDING
from tests.builders import write, yolo_row

_RESULTS_PER_PART = 10_000


def stand_in(scale):
    write_stand_in(Path("input"), float(scale))


def move(folder, place):
    Path(folder).rename(place)


def ten_images():
    """With boxes and captions. Their names sort far apart, so each falls into a shard of its own."""
    sentences, files = Sentences(10), {"classes.txt": "person\n"}
    captions, regions = ["file_name,caption"], ["file_name,box_index,caption"]
    for number, stem in enumerate(_ten_far_apart()):
        files[f"images/{stem}_new.jpg"] = simplejpeg.encode_jpeg(pixels_of(99, number), 80)
        files[f"labels/{stem}_new.txt"] = yolo_row(0, (20, 20, 40, 60), SIZE)
        captions += [f'{stem}_new.jpg,"{text}"' for text in sentences.about("person")]
        regions += [f'{stem}_new.jpg,0,"{text}"' for text in sentences.about("person")]
    write("ten", files)
    write(".", {"ten.csv": "\n".join(captions), "ten_regions.csv": "\n".join(regions)})
    more = [f"{stem}_new.jpg,One more thing is said about it." for stem in _ten_far_apart()]
    write(".", {"ten_more.csv": "\n".join(["file_name,caption", *more])})
    more = [line.replace(",", ",0,", 1) for line in more]
    write(".", {"ten_boxes.csv": "\n".join(["file_name,box_index,caption", *more])})


def _ten_far_apart():
    folder = read_folder(None)
    tables = (folder.table(source, "images", ["file_name"]) for source in folder.manifest.sources)
    names = sorted(name for table in tables for name in table["file_name"].to_pylist())
    return [names[len(names) * (2 * tenth + 1) // 20].removesuffix(".jpg") for tenth in range(10)]


def _runs_of_subjects(folder):
    """As many subjects as a run stores in one part: their keys and hashes, and each one's box, or nulls."""
    for source in folder.manifest.sources:
        images, boxes = folder.table(source, "images"), folder.table(source, "boxes")
        subjects = Subjects(images, boxes)
        order = np.argsort(subjects.images, kind="stable")
        for at in np.split(order, range(_RESULTS_PER_PART, len(order), _RESULTS_PER_PART)):
            own = take_or_null(boxes.select([*BBOX, "category"]), np.maximum(at - len(images), -1))
            own = own.append_column("subject", pa.array(subjects.keys[at]))
            yield own.append_column("sha256", images["sha256"].take(subjects.images[at]))


def _said(count, chance):
    """Seven captions each. A random number apiece keeps them from repeating."""
    pool = _pool()
    rows = chance.integers(len(pool) // len(ASPECTS), size=(count, 1)) * len(ASPECTS) + np.arange(len(ASPECTS))
    return joined(pool.take(rows.ravel()), " by number ", pa.array(chance.integers(1000, size=rows.size)), ".")


@cache
def _pool():
    sentences = Sentences("generated")
    return pa.array([text[:-1] for _ in range(20_000) for text in sentences.about("person")])


def captions_of_everything():
    """Seven captions of every image and box, as a whole run of `caption` would store them."""
    chance = np.random.default_rng(0)
    with writing(None) as folder:
        folder.manifest.caption_sets["all"] = CaptionSet("model:stand-in", {"recipe": "0123abcd"})
        for own in _runs_of_subjects(folder):
            ranks = np.tile(np.arange(len(ASPECTS)), len(own))
            repeated = own.take(np.repeat(np.arange(len(own)), len(ASPECTS)))
            rows = table_of(
                GENERATED_CAPTIONS,
                **{name: repeated[name] for name in repeated.column_names},
                aspect=pa.array(ASPECTS).take(ranks),
                rank=ranks,
                text=_said(len(own), chance),
                score=chance.random(len(ranks)),
                settled=True,
                attempts=1,
                sampling="temperature=0.3 top_p=0.9 seed=51",
            )
            caption_results(folder, "all").append(rows)
        folder.save_manifest()


def grounding_results():
    """A mask and a description of every box, as a whole run of `ground` would store them."""
    chance = np.random.default_rng(0)
    with writing(None) as folder:
        entry = folder.manifest.grounding
        entry.runs.append({})
        for own in _runs_of_subjects(folder):
            own = own.drop_null()
            shared = {"subject": own["subject"], "sha256": own["sha256"], "run": len(entry.runs) - 1, "settled": True}
            said = _said(len(own), chance)
            brief, *details = (said[at :: len(ASPECTS)] for at in range(3))
            columns = {
                "masks": {"counts": [_oval(*box) for box in bbox_of(own).astype(int).tolist()]},
                "descriptions": {"brief": brief, "text": joined(brief, " ", details[0], " ", details[1])},
            }
            for kind, values in columns.items():
                rows = table_of(GROUNDING[kind], origin="model:stand-in", **shared, **values)
                part = folder.store(f"generated/grounding/{kind}/part", rows.schema, [rows])
                entry.parts.setdefault(kind, []).append(part)
        folder.save_manifest()


def _oval(x, y, width, height):
    reach = _reach(width, height)
    middles = (x + np.arange(width)) * SIZE[1] + y + height // 2
    return masks.from_edges((middles[:, None] + reach).ravel(), SIZE[::-1])["counts"]


@cache
def _reach(width, height):
    return (np.sqrt(1 - np.linspace(-0.9, 0.9, width) ** 2) * height / 2).astype(int)[:, None] * [-1, 1]


def predictions():
    """Imperfect answers for the test split."""
    chance, sentences = random.Random(0), Sentences("predicted")
    files = {"captions": [], "detection": [], "grounded": [], "referring": []}
    for part in EVERYTHING.open("grounded", "test").parts(["image_id", "objects"]):
        for row in part.rows.to_pylist():
            objects, image = row["objects"], {"image_id": row["image_id"]}
            said = sentences.about(objects["category"][0])
            files["captions"].append(image | {"caption": said[0]})
            for category, box in zip(objects["category"], objects["bbox"], strict=True):
                moved = [side + chance.uniform(-2, 2) for side in box]
                files["detection"].append(image | {"category": category, "bbox": moved, "score": chance.random()})
            phrases = [f"a {category}" for category in objects["category"][:5]]
            files["grounded"].append(
                image | {"caption": said[0], "phrases": phrases, "pred_masks": objects["mask"][:5]}
            )
            for region, mask in zip(objects["region_id"], objects["mask"][::-1], strict=True):
                files["referring"].append({"region_id": region, "segmentation": mask})
    write("predicted", {f"{task}.json": json.dumps(records) for task, records in files.items()})


def checkpoints():
    """Real architectures at a tiny size, so that what is measured is our work around the model."""
    from tests.build.training.tiny_checkpoints import write_checkpoint
    from tests.standins.bert import write_bert
    from tests.standins.clip import write_clip

    write_clip("models/clip", Sentences(0).about("person"))
    write_checkpoint("rt_detr", "models/rt_detr")
    write_bert("models/bert")
    path = Path(write_checkpoint("idefics3", "models/idefics3"), "config.json")
    config = json.loads(path.read_text())
    config["text_config"]["max_position_embeddings"] = 32_768
    path.write_text(json.dumps(config))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
