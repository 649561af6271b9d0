"""Sources of any size for `benchmarks.fetch`: images of about 170 kB, in the real layouts."""

import json
import os
import random

import numpy as np
import simplejpeg

from mircaps_fetch.sources import SOURCES
from tests.builders import make_image, voc_xml
from tests.standins.sources import (
    COCO_LICENCES,
    COLOURS,
    PLACES,
    SIZE,
    Miniature,
    Shot,
    Thing,
    coco_file,
    exported,
    tarred,
    yolo_files,
    zipped,
)

PIXELS = (800, 600)
# annotations_trainval2014.zip has 2,051 bytes for each image. Three quarters are taken to be the instance files.
PACKED_INSTANCE_BYTES, OTHER_ANNOTATION_BYTES = 1540, 511

_GRAIN = np.random.default_rng(0).integers(-9, 10, (PIXELS[1] + 64, PIXELS[0] + 64, 1), np.int16)


def shots_of(source, count):
    chance, shots = random.Random(source), []
    categories = ["person", "head"] if source == "crowdhuman" else SOURCES[source].categories
    for number in range(count):
        top, left = chance.randrange(64), chance.randrange(64)
        pixels = np.asarray(make_image(chance.getrandbits(32), PIXELS)) + _GRAIN[top:, left:][: PIXELS[1], : PIXELS[0]]
        data = simplejpeg.encode_jpeg(pixels.clip(0, 255).astype(np.uint8), chance.randrange(80, 96))
        kinds = categories[:1] if source in ("fgvc_aircraft", "cub") else (categories * 2)[:2]
        things = [Thing(kind, kind, *rest) for kind, *rest in zip(kinds, PLACES, COLOURS, strict=False)]
        stem, name = {
            "dfs_fire_smoke": (exported(f"large_-{number}-_jpg", number), f"large_{number}"),
            "od_virat_tiny": (str(number), f"od_virat_tiny_{number}"),
        }.get(source, (f"{number:07}",) * 2)
        shots.append(Shot(stem, things, data, f"{name}.jpg"))
    return shots


def restricted_source(name, shots):
    def images(directory, own=shots):
        return {f"{directory}/{shot.stem}.jpg": shot.data for shot in own}

    if name == "fgvc_aircraft":
        boxes = {"data/images_box.txt": "".join(f"{shot.stem} 50 100 700 400\n" for shot in shots)}
        files = {"fgvc-aircraft-2013b.tar.gz": tarred(images("data/images") | boxes)}
    elif name == "dfs_fire_smoke":
        files = {"dfs.zip": zipped(yolo_files(shots, "{split}/{kind}", ("train", "valid")))}
    elif name == "crowdhuman":
        parts = ("train01", "train02", "train03", "val")
        files = {f"CrowdHuman_{part}.zip": zipped(images("Images", shots[at::4])) for at, part in enumerate(parts)}
        entry = {"tag": "person", "fbox": [100, 100, 150, 400], "hbox": [140, 100, 60, 70]}
        for split, own in (("train", shots[1:]), ("val", shots[:1])):
            records = (json.dumps({"ID": shot.stem, "gtboxes": [entry]}) for shot in own)
            files[f"annotation_{split}.odgt"] = "\n".join(records).encode()
    elif name == "od_virat_tiny":
        files, classes = {}, dict(enumerate(SOURCES[name].categories))
        for at, split in enumerate(("train", "val", "test")):
            labels = {f"json_anntations/{split}_annotations.json": coco_file(shots[at::3], classes)}
            files[f"{split}.zip"] = zipped(images(f"data/{split}", shots[at::3]) | labels)
    else:
        xml = voc_xml([("warship", place) for place in PLACES[:2]], SIZE)
        files = {"ships.zip": zipped(images("JPEGImages") | {f"Annotations/{shot.stem}.xml": xml for shot in shots})}
    return Miniature(name, shots, files)


def coco_archives(shots, others):
    """The wanted images lie scattered among `others`, which are never decoded and so are random bytes."""
    chance = random.Random(0)
    sizes = (int(chance.lognormvariate(11.9, 0.45)) for _ in range(others))
    everything = [*shots, *(Shot(f"other{at}", [], os.urandom(size), None) for at, size in enumerate(sizes))]
    chance.shuffle(everything)
    files, annotations, third = {}, {}, len(everything) // 3
    for split, own in (("train", everything[third:]), ("val", everything[:third])):
        files[f"{split}2014.zip"] = zipped({f"{split}2014/{shot.stem}.jpg": shot.data for shot in own})
        # Hexadecimal digits pack to a little over half.
        outlines = os.urandom(int(len(own) * PACKED_INSTANCE_BYTES / 1.14)).hex()
        classes = dict(enumerate(SOURCES["coco2014"].categories))
        annotations[f"annotations/instances_{split}2014.json"] = coco_file(
            own, classes, licenses=COCO_LICENCES, outlines=outlines
        )
        annotations[f"annotations/person_keypoints_{split}2014.json"] = os.urandom(len(own) * OTHER_ANNOTATION_BYTES)
    return files | {"annotations_trainval2014.zip": zipped(annotations)}
