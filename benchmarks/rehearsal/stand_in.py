"""A stand-in for the release and for the five sources that it leaves out, each in its real layout.

Images, captions and captioned boxes follow the paper's Table 1, and boxes its total. Most boxes are CrowdHuman's, in
crowds of up to 800. OD-VIRAT's frames come from fixed cameras, and some fire images are copies of D-Fire's.
"""

import io
import json
import tarfile
import zipfile
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from benchmarks.rehearsal.sentences import Sentences
from mircaps_core.catalogue import ABSTRACT_BOXES, CATALOGUE
from mircaps_core.categories import CATEGORIES
from mircaps_fetch.sources import SOURCES
from tests.builders import voc_xml, yolo_row
from tests.standins.sources import COCO_LICENCES, exported

# The least that NIQE can score.
SIZE = WIDTH, HEIGHT = 192, 128
CAPTIONS_EACH = 7
_LARGEST_CROWD = 800
_CAMERAS = 40
# From the owners' pages. Elsewhere but in CrowdHuman, every box is taken to have captions.
_VIRAT_BOXES, _DFIRE_EMPTY_SHARE, _DFIRE_SMOKE_SHARE = 288_901, 9_838 / 21_527, 11_865 / 26_557
_COPIES_OF_DFIRE = {"cq_fire_smoke": 10, "dfs_fire_smoke": 25}
_VIRAT_CLASSES = {"bicycle": "Bike/Bicycle", "car": "Car", "person": "Person", "vehicle": "Vehicle"}


class Shot(NamedTuple):
    # In the release.
    stem: str
    data: bytes
    categories: list
    boxes: list


def pixels_of(*seed):
    cells = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)
    return np.array(Image.fromarray(cells).resize(SIZE, Image.Resampling.BICUBIC))


def box_totals():
    totals = {name: facts.paper.region_captions // CAPTIONS_EACH for name, facts in CATALOGUE.items()}
    totals |= {"od_virat_tiny": _VIRAT_BOXES, "crowdhuman": 0}
    return totals | {"crowdhuman": ABSTRACT_BOXES - sum(totals.values())}


def box_counts(source, images, total, chance):
    if total <= images:
        return np.ones(images, int)
    weights, least = chance.lognormal(0, 1, images), np.ones(images, int)
    if source == "dfire":
        least = (chance.random(images) > _DFIRE_EMPTY_SHARE).astype(int)
    if source == "crowdhuman":  # a body and a head each
        weights = weights.clip(0, weights.mean() * _LARGEST_CROWD * images / total * 0.9)
        return 2 * (1 + chance.multinomial(total // 2 - images, weights / weights.sum()))
    return least + chance.multinomial(total - least.sum(), weights * least / (weights * least).sum())


def shots_of(source, scale):
    number_of_source, categories = list(CATALOGUE).index(source), SOURCES[source].categories
    chance = np.random.default_rng(number_of_source)
    images = round(CATALOGUE[source].paper.images * scale)
    for number, count in enumerate(box_counts(source, images, round(box_totals()[source] * scale), chance).tolist()):
        sides = chance.uniform(12, 24 if count > 100 else 60, (count, 2))
        boxes = np.hstack([chance.random((count, 2)) * ([WIDTH, HEIGHT - 20] - sides), sides]).round(1).tolist()
        shares = [1 - _DFIRE_SMOKE_SHARE, _DFIRE_SMOKE_SHARE] if source == "dfire" else None
        names = (
            ["person", "head"] * (count // 2) if source == "crowdhuman" else chance.choice(categories, count, p=shares)
        )
        if source == "od_virat_tiny":
            pixels = pixels_of(number_of_source, number * _CAMERAS // images)
            for x, y, *_ in boxes[:12]:
                pixels[int(y) : int(y) + 5, int(x) : int(x) + 3] = chance.integers(0, 256, 3)
        elif source in _COPIES_OF_DFIRE and number % _COPIES_OF_DFIRE[source] == 0:
            pixels = pixels_of(list(CATALOGUE).index("dfire"), number)[:, ::-1].copy()
        else:
            pixels = pixels_of(number_of_source, number)
        stem = {
            "dfs_fire_smoke": f"large_{number}",
            "crowdhuman": f"{273_271 + number}_{chance.integers(1 << 62):016x}",
            "od_virat_tiny": f"od_virat_tiny_{number}",
            "coco2014": f"COCO_train2014_{number:012}",
        }.get(source, f"{source[:4]}{number:07}")
        yield Shot(stem, simplejpeg.encode_jpeg(pixels, 80), list(map(str, names)), boxes)


def yolo_label(shot, classes):
    rows = zip(shot.categories, shot.boxes, strict=True)
    return "".join(yolo_row(classes.index(category), box, SIZE) for category, box in rows)


def released_files(source, shots, scale):
    facts, sentences, chance = CATALOGUE[source], Sentences(source), np.random.default_rng(0)
    # The few boxes that Table 1 has too few captions for are left out at random.
    share = facts.paper.region_captions * scale / CAPTIONS_EACH / sum(len(shot.boxes) for shot in shots)
    captions, regions = ["image_name,caption\n"], ["image_name,box_index,category,caption\n"]
    for shot in shots:
        subject = shot.categories[0] if shot.categories else "tree"
        captions += [f'{shot.stem}.jpg,"{text}"\n' for text in sentences.about(subject)]
        for index in np.flatnonzero(chance.random(len(shot.boxes)) < share).tolist():
            category = shot.categories[index]
            regions += [f'{shot.stem}.jpg,{index},{category},"{text}"\n' for text in sentences.about(category)]
        if not facts.restricted:
            yield f"images/{shot.stem}.jpg", shot.data
            yield f"labels/{shot.stem}.txt", yolo_label(shot, CATEGORIES)
    yield f"{facts.folder.lower()}_global_captions.csv", "".join(captions)
    yield f"{facts.folder.lower()}_region_captions.csv", "".join(regions)


def fgvc_aircraft(shots):
    corners = [(shot.stem, *map(round, (x + 1, y + 1, x + w, y + h))) for shot in shots for x, y, w, h in shot.boxes]
    yield "data/images_box.txt", "".join(" ".join(map(str, row)) + "\n" for row in corners)
    yield from ((f"data/images/{shot.stem}.jpg", shot.data) for shot in shots)


def yolo_tree(shots, stems, classes):
    yield "data.yaml", f"names: {classes}\n"
    for shot, stem in zip(shots, stems, strict=True):
        yield f"train/images/{stem}.jpg", shot.data
        yield f"train/labels/{stem}.txt", yolo_label(shot, classes)


def coco_listing(shots, stems, classes):
    """`classes` gives each category the owner's name for it."""
    ids = {category: number for number, category in enumerate(classes)}
    return {
        "images": [
            {"id": at, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT} for at, stem in enumerate(stems)
        ],
        "annotations": [
            {"image_id": at, "category_id": ids[category], "bbox": box}
            for at, shot in enumerate(shots)
            for category, box in zip(shot.categories, shot.boxes, strict=True)
        ],
        "categories": [{"id": number, "name": classes[category]} for category, number in ids.items()],
    }


def dfs_fire_smoke(shots):
    stems = [exported(f"large_-{number}-_jpg", number) for number in range(len(shots))]
    return yolo_tree(shots, stems, ["fire", "other", "smoke"])


def crowdhuman(shots):
    records = []
    for shot in shots:
        stem, pairs = shot.stem.replace("_", ","), zip(shot.boxes[::2], shot.boxes[1::2], strict=True)
        people = [{"tag": "person", "fbox": body, "vbox": body, "hbox": head, "head_attr": {}} for body, head in pairs]
        records.append(json.dumps({"ID": stem, "gtboxes": people}))
        yield f"Images/{stem}.jpg", shot.data
    yield "annotation_train.odgt", "\n".join(records)


def od_virat_tiny(shots):
    for split, numbers in zip(("train", "val", "test"), np.array_split(range(len(shots)), 3), strict=True):
        own = [shots[number] for number in numbers]
        yield f"json_anntations/{split}_annotations.json", json.dumps(coco_listing(own, numbers, _VIRAT_CLASSES))
        yield from ((f"data/{split}/{number}.jpg", shots[number].data) for number in numbers)


def mcships(shots):
    for shot in shots:
        yield f"JPEGImages/{shot.stem}.jpg", shot.data
        yield f"Annotations/{shot.stem}.xml", voc_xml([("warship", box) for box in shot.boxes], SIZE)


def coco2014(shots):
    """A quarter of the licences are open."""
    listing = coco_listing(
        shots, [shot.stem for shot in shots], {name: name for name in SOURCES["coco2014"].categories}
    )
    for image in listing["images"]:
        image |= {"license": 1 if image["id"] % 4 else 4, "flickr_url": f"http://flickr.example/{image['id']}"}
    yield "annotations/instances_train2014.json", json.dumps(listing | {"licenses": COCO_LICENCES})
    yield from ((f"train2014/{shot.stem}.jpg", shot.data) for shot in shots)


def cub(shots):
    yield "images.txt", "".join(f"{number} {shot.stem}.jpg\n" for number, shot in enumerate(shots))
    rows = (" ".join(map(str, [number, *shot.boxes[0]])) for number, shot in enumerate(shots))
    yield "classes.txt", "1 001.Black_footed_Albatross\n"
    yield "image_class_labels.txt", "".join(f"{number} 1\n" for number in range(len(shots)))
    yield "bounding_boxes.txt", "\n".join(rows)
    yield from ((f"images/{shot.stem}.jpg", shot.data) for shot in shots)


def dfire(shots):
    return yolo_tree(shots, [shot.stem for shot in shots], ["smoke", "fire"])


def cq_fire_smoke(shots):
    return yolo_tree(shots, [shot.stem for shot in shots], ["fire", "smoke"])


def write_archive(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files:
                archive.writestr(
                    name, content, zipfile.ZIP_STORED if name.endswith(".jpg") else zipfile.ZIP_DEFLATED, 1
                )
        return
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in files:
            info, data = tarfile.TarInfo(name), content if isinstance(content, bytes) else content.encode()
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def write_stand_in(directory, scale):
    """`release/` has a zip for each source, and `archives/` the owners' copies of those that `publish` withholds."""
    writers = fgvc_aircraft, dfs_fire_smoke, crowdhuman, od_virat_tiny, mcships, coco2014, cub, dfire, cq_fire_smoke
    owners = {writer.__name__: writer for writer in writers}
    for source, facts in CATALOGUE.items():
        shots = list(shots_of(source, scale))
        released = ((f"{facts.folder}/{name}", content) for name, content in released_files(source, shots, scale))
        write_archive(directory / "release" / f"{facts.folder}.zip", released)
        if source in owners:
            files = dict(owners[source](shots))
            suffix = ".tar.gz" if source in ("fgvc_aircraft", "cub") else ".zip"
            write_archive(directory / "archives" / f"{source}{suffix}", files.items())
            if source == "coco2014":
                labels = [(name, content) for name, content in files.items() if name.endswith(".json")]
                write_archive(directory / "archives" / "coco2014_licences.zip", labels)
