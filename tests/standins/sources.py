"""The 13 sources in miniature, each in its real layout, and a release that captions them.

Every box is painted a colour of its own, and its captions name that colour, so a crop shows whether a join is right.
"""

import io
import json
import random
import tarfile
import zipfile
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from mircaps_core.catalogue import CATALOGUE, IN_PAPER
from mircaps_core.categories import CATEGORIES
from mircaps_core.folder.store import read_folder
from mircaps_fetch.release.finding import RECORD
from mircaps_fetch.sources import SOURCES
from tests.builders import encoded, make_image, voc_xml, yolo_row

SIZE = (128, 96)
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
PLACES = [(4, 6, 24, 32), (36, 20, 24, 40), (68, 8, 20, 30), (96, 30, 28, 40)]
COCO_LICENCES = [
    {"id": 1, "url": "http://creativecommons.org/licenses/by-nc-sa/2.0/", "name": "NonCommercial-ShareAlike"},
    {"id": 4, "url": "http://creativecommons.org/licenses/by/2.0/", "name": "Attribution License"},
]


@dataclass
class Thing:
    # As the source's labels name it, and its category or None if the paper drops it.
    label: object
    category: str | None
    bbox: tuple
    colour: str


@dataclass
class Shot:
    stem: str
    things: list
    data: bytes
    # Its file name in the release, or None if the release leaves it out.
    name: str | None

    @property
    def kept(self):
        return [thing for thing in self.things if thing.category]


@dataclass
class Miniature:
    source: str
    shots: list
    # The files on the source's own host.
    files: dict
    metadata: dict = field(default_factory=dict)

    @property
    def captioned(self):
        return [shot for shot in self.shots if shot.name]

    def offer(self, hosts, route=0):
        declared = SOURCES[self.source].routes[route].hosts
        for host in declared:
            kind = type(host).__name__
            if kind in ("Invenio", "Figshare", "Mendeley", "Hub", "DriveFolder"):
                hosts.offer(host, self.files)
            elif kind != "Manual":
                hosts.offer(host, self.files[host.file_name] if len(declared) > 1 else next(iter(self.files.values())))

    def save(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            (directory / name).write_bytes(_bytes(content))
        return [directory / name for name in self.files]


def colour_of(image):
    middle = np.asarray(image.convert("RGB"), float)[3:-3, 3:-3].reshape(-1, 3)
    return next((name for name, colour in COLOURS.items() if np.abs(middle - colour).mean() < 20), None)


def shot(stem, labels, name="same"):
    """`labels` are (source's class, category) pairs, placed from left to right."""
    things = [Thing(*label, place, colour) for label, place, colour in zip(labels, PLACES, COLOURS, strict=False)]
    image = make_image(random.Random(repr((stem, labels, name))).getrandbits(32), SIZE)
    for thing in things:
        x, y, width, height = thing.bbox
        image.paste(COLOURS[thing.colour], (x, y, x + width, y + height))
    return Shot(stem, things, encoded(image, subsampling=0), f"{stem}.jpg" if name == "same" else name)


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(_bytes(content))
            archive.addfile(info, io.BytesIO(_bytes(content)))
    return buffer.getvalue()


def yolo_files(shots, pattern, splits):
    """`pattern` has `{split}` and `{kind}`."""
    files = {}
    for number, each in enumerate(shots):
        place = pattern.replace("{split}", splits[number % len(splits)])
        files[f"{place.format(kind='images')}/{each.stem}.jpg"] = each.data
        rows = "".join(yolo_row(thing.label, thing.bbox, SIZE) for thing in each.things)
        files[f"{place.format(kind='labels')}/{each.stem}.txt"] = rows
    return files


def coco_file(shots, categories, **more):
    ids = {name: number for number, name in categories.items()}
    images = [
        {"id": number, "file_name": f"{each.stem}.jpg", "width": SIZE[0], "height": SIZE[1]}
        | ({"license": (1, 4)[number % 2], "flickr_url": f"http://flickr.example/{each.stem}"} if more else {})
        for number, each in enumerate(shots)
    ]
    annotations = [
        {"image_id": number, "category_id": ids[thing.label], "bbox": thing.bbox, "iscrowd": 0}
        for number, each in enumerate(shots)
        for thing in each.things
    ]
    named = [{"id": number, "name": name} for number, name in categories.items()]
    return json.dumps({"images": images, "annotations": annotations, "categories": named} | more)


def exported(stem, number):
    return f"{stem}.rf.{number:032x}"


def fgvc_aircraft():
    plane = [("aircraft", "aircraft")]
    shots = [shot("0034309", plane), shot("1025794", plane), shot("0056978", plane, None)]
    files = {f"images/{each.stem}.jpg": each.data for each in shots}
    x, y, width, height = PLACES[0]
    files["images_box.txt"] = "".join(f"{each.stem} {x + 1} {y + 1} {x + width} {y + height}\n" for each in shots)
    files["images_manufacturer_train.txt"] = "0034309 McDonnell Douglas\n1025794 Boeing\n"
    files["images_variant_train.txt"] = "0034309 DC-8\n1025794 707-320\n"
    archive = tarred({f"fgvc-aircraft-2013b/data/{name}": content for name, content in files.items()})
    models = {"1_fgvc_aircraft_models.csv": '1025794.jpg, "Boeing 707-320"\n'}
    return Miniature("fgvc_aircraft", shots, {"fgvc-aircraft-2013b.tar.gz": archive}, models)


def dfire():
    smoke, fire = (0, "smoke"), (1, "fire")
    shots = [shot("AoF00001", [smoke, fire, fire]), shot("WEB00002", [smoke]), shot("PublicDataset00003", [])]
    return Miniature("dfire", shots, {"D-Fire.zip": zipped(yolo_files(shots, "{split}/{kind}", ("train", "test")))})


def dfs_fire_smoke():
    fire, other, smoke = (0, "fire"), (1, None), (2, "smoke")
    shots = [
        shot(exported("large_-1-_jpg", 1), [other, fire, smoke], "large_1.jpg"),
        shot(exported("middle_-1447-_JPG", 2), [fire, fire, smoke], "middle_1447.jpg"),
        shot(exported("small_-3-_png_jpg", 3), [fire], None),
    ]
    files = yolo_files(shots, "{split}/{kind}", ("train", "valid", "test"))
    files["data.yaml"] = "nc: 3\nnames: ['fire', 'other', 'smoke']\nroboflow:\n  license: Public Domain\n"
    return Miniature("dfs_fire_smoke", shots, {"DFS-Fire.v3i.yolov8.zip": zipped(files)})


def crowdhuman():
    one = [("fbox", "person"), ("hbox", "head")]
    stems = ["273271,1a0d6000b9e1f5b7", "273275,cd061000af95f691", "273278,600e5000db6370fb", "284193,faa9000f2678b5e"]
    shots = [shot(stem, one * (1 + number % 2), stem.replace(",", "_") + ".jpg") for number, stem in enumerate(stems)]
    records = [
        json.dumps(
            {
                "ID": each.stem,
                "gtboxes": [
                    {"tag": "person", "fbox": body.bbox, "vbox": body.bbox, "hbox": head.bbox, "head_attr": {}}
                    for body, head in zip(each.things[::2], each.things[1::2], strict=True)
                ],
            }
        )
        for each in shots
    ]
    parts = ("train01", "train02", "train03", "val")
    files = {
        f"CrowdHuman_{part}.zip": zipped({f"Images/{each.stem}.jpg": each.data})
        for part, each in zip(parts, shots, strict=True)
    }
    files |= {"annotation_train.odgt": "\n".join(records[:3]).encode(), "annotation_val.odgt": records[3].encode()}
    return Miniature("crowdhuman", shots, files)


def od_virat_tiny(numbers=((0, 1), (2,), (3,)), named=lambda _split, number: f"od_virat_tiny_{number}.jpg"):
    """`numbers` are the frames of each split."""
    classes = {1: "Bike/Bicycle", 2: "Car", 3: "Carrying_object", 4: "Person"}
    labels = {
        "train": [("Carrying_object", None), ("Car", "car"), ("Car", "car"), ("Vehicle", "vehicle")],
        "val": [("Bike/Bicycle", "bicycle"), ("Person", "person")],
        "test": [("Person", "person")],
    }
    shots, files, annotations = [], {}, {}
    for split, own in zip(labels, numbers, strict=True):
        frames = [shot(str(number), labels[split], named(split, number)) for number in own]
        ids = {1: "Vehicle"} | {number + 1: name for number, name in classes.items()} if split == "train" else classes
        files[f"{split}.zip"] = zipped({f"data/{split}/{each.stem}.jpg": each.data for each in frames})
        annotations[f"json_anntations/{split}_annotations.json"] = coco_file(frames, ids)
        shots += frames
    return Miniature("od_virat_tiny", shots, files | {"json_anntations.zip": zipped(annotations)})


def forest_fire():
    fire = (0, "fire")
    shots = [shot(exported("1_JPG", 1), [fire, fire]), shot(exported("1_png", 2), [fire])]
    files = yolo_files(shots, "{split}/{kind}", ("train", "valid")) | {"data.yaml": "names: ['Fire']"}
    return Miniature("forest_fire", shots, {"ForesFireDataset(ObjectDetection).zip": zipped(files)})


def cq_fire_smoke():
    fire, smoke = (0, "fire"), (1, "smoke")
    shots = [
        shot(exported("fire_212_png", 1), [fire, smoke, smoke]),
        shot(exported("fire_212_png", 2), [smoke], None),
        shot(exported("image_95_jpg", 3), [fire]),
    ]
    files = yolo_files(shots, "{split}/{kind}", ("train", "valid", "test"))
    files["data.yaml"] = "names: ['fire', 'smoke']\nroboflow:\n  license: Private\n"
    return Miniature("cq_fire_smoke", shots, {"MyData_Fire.zip": zipped(files)})


def cub():
    species = ["001.Black_footed_Albatross", "002.Laysan_Albatross"]
    shots = [shot(f"{name[4:]}_0046_18", [("bird", "bird")]) for name in species]
    files = {f"images/{name}/{each.stem}.jpg": each.data for name, each in zip(species, shots, strict=True)}
    files["images.txt"] = "".join(f"{number} {path[7:]}\n" for number, path in enumerate(list(files), 1))
    files["bounding_boxes.txt"] = "".join(f"{number} 4.0 6.0 24.0 32.0\n" for number in (2, 1))
    files["image_class_labels.txt"] = "2 2\n1 1\n"
    files["classes.txt"] = "".join(f"{number} {name}\n" for number, name in enumerate(species, 1))
    archive = tarred({f"CUB_200_2011/{name}": content for name, content in files.items()} | {"attributes.txt": "1 a"})
    table = f"image_name,species\n{shots[0].name},Black footed Albatross\n"
    return Miniature("cub", shots, {"CUB_200_2011.tgz": archive}, {"8_caltech_bird_species.csv": table})


def vehicle_orientation():
    shots = [
        shot("img_1", [(2, "car"), (3, "truck"), (8, "motorcycle"), (11, "bicycle")]),
        shot("img_2", [(0, "car"), (1, "car")]),
    ]
    files = yolo_files(shots, "training-2/{kind}", ("",))
    return Miniature("vehicle_orientation", shots, {"training-2.zip": zipped(files)})


def coco2014():
    classes = {1: "person", 2: "bicycle", 3: "car", 4: "motorcycle", 5: "airplane", 6: "bus", 8: "truck"}
    splits = {
        "train": [
            shot("COCO_train2014_000000000009", [("person", None), ("bus", "bus"), ("bus", "bus"), ("car", None)]),
            shot("COCO_train2014_000000000025", [("bicycle", "bicycle"), ("motorcycle", "motorcycle")]),
            shot("COCO_train2014_000000000030", [("airplane", None)], None),
        ],
        "val": [shot("COCO_val2014_000000001146", [("truck", "truck")])],
    }
    files, annotations = {}, {}
    for split, shots in splits.items():
        files[f"{split}2014.zip"] = zipped({f"{split}2014/{each.stem}.jpg": each.data for each in shots})
        annotations[f"annotations/instances_{split}2014.json"] = coco_file(shots, classes, licenses=COCO_LICENCES)
        bare = [replace(each, things=[]) for each in shots]
        annotations[f"annotations/captions_{split}2014.json"] = coco_file(bare, {}, licenses=COCO_LICENCES)
    files["annotations_trainval2014.zip"] = zipped(annotations)
    return Miniature("coco2014", [*splits["train"], *splits["val"]], files)


def mcships():
    shots = [
        shot("20180001", [("civilianship", "watercraft")]),
        shot("20180002", [("aircraft", "watercraft"), ("warship", "watercraft")]),
    ]
    files = {"ImageSets/Main/train.txt": "20180001\n20180002\n"}
    for each in shots:
        files[f"JPEGImages/{each.stem}.jpg"] = each.data
        files[f"Annotations/{each.stem}.xml"] = voc_xml([(thing.label, thing.bbox) for thing in each.things], SIZE)
    archive = zipped({f"Mcship_database_lite/{name}": content for name, content in files.items()})
    return Miniature("mcships", shots, {"Mcship_database_lite.zip": archive})


def ppe():
    helmet, bare_head, no_vest, vest = (0, "helmet"), (1, None), (2, None), (3, "vest")
    shots = [
        shot(exported("00301_jpg", 1), [bare_head, helmet, vest, helmet]),
        shot(exported("12_jpg", 2), [bare_head, no_vest]),
    ]
    files = yolo_files(shots, "20250731-ppe2286y/{split}/{kind}", ("train", "valid"))
    names = "names: ['Helmet', 'NoHelmet', 'NoVest', 'Vest']"
    files["20250731-ppe2286y/data.yaml"] = f"path: D:\\yolo\\ppe\ntrain: train/images\ntest:\n{names}\n"
    files["20250731-ppe2286y/统计.py"] = "print()"
    return Miniature("ppe", shots, {"20250731-PPE2286y.zip": zipped(files)})


def hardhat_vest():
    helmet, vest, head, person = (0, "helmet"), (1, "vest"), (2, "head"), (3, None)
    shots = [shot("000010", [person, helmet, helmet, vest]), shot("000011", [head]), shot("000012", [head], None)]
    files = yolo_files(shots, "{kind}/{split}", ("train", "val", "test"))
    files["labels/classes.txt"] = "helmet\nvest\nhead\nperson\n"
    return Miniature("hardhat_vest", shots, {"hardhat-vest-dataset-v3.zip": zipped(files)})


def miniature(name):
    return globals()[name]()


def release_files(mini, *, start=0, order=list, labels=None, images=None, key="box_index", named=lambda name: name):
    """One source's folder of the release, as the paper describes it.

    `order` gives an image's boxes in the authors' order, and `named` the name that they gave a category.
    """
    if mini.source not in IN_PAPER:
        return {}
    facts = CATALOGUE[mini.source]
    images = not facts.restricted if images is None else images
    files, captions = dict(mini.metadata), ["image_name,caption"]
    regions = [f"image_name,{'x1,y1,x2,y2' if key == 'corners' else key},category,caption"]
    for each in mini.captioned:
        captions += [f'"{each.name}",A view called {each.stem.replace(",", " ")}.', f'"{each.name}",An outdoor scene.']
        things = order(each.kept)
        for index, thing in enumerate(things, start):
            x, y, width, height = thing.bbox
            box = f"{x},{y},{x + width},{y + height}" if key == "corners" else index
            for words in ("This one is", "Its colour is"):
                regions.append(f'"{each.name}",{box},{named(thing.category)},{words} {thing.colour}.')
        if images:
            files[f"images/{each.name}"] = each.data
        if images if labels is None else labels:
            rows = (yolo_row(CATEGORIES.index(named(thing.category)), thing.bbox, SIZE) for thing in things)
            files[f"labels/{each.name.removesuffix('.jpg')}.txt"] = "".join(rows)
    files[f"{facts.folder.lower()}_global_captions.csv"] = "\n".join(captions)
    files[f"{facts.folder.lower()}_region_captions.csv"] = "\n".join(regions)
    return {f"MIRCaps/datasets/{facts.folder}/{name}": _bytes(content) for name, content in files.items()}


def offer_release(hosts, *parts):
    """Put one zip of these `release_files` on the stand-in's Zenodo."""
    hosts.offer(RECORD, {"MIRCaps.zip": zipped({name: data for part in parts for name, data in part.items()})})


def unpin(monkeypatch):
    """Miniatures cannot have the real archives' sizes and checksums. Those that hosts list are still verified."""

    def unpinned(host):
        return replace(host, size=None, checksum=None)

    for name, source in SOURCES.items():
        routes = tuple(replace(route, hosts=tuple(map(unpinned, route.hosts))) for route in source.routes)
        credits = source.credits and replace(source.credits, host=unpinned(source.credits.host))
        monkeypatch.setitem(SOURCES, name, replace(source, routes=routes, credits=credits))


def _bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def stored(root, source, name):
    """One of the source's tables as dicts: quicker than `load_dataset`, for tests that are not about loading."""
    return read_folder(root).table(source, name).to_pylist()


def regions(root):
    """Each captioned box as (the colour of its crop, the colours that its captions name, its row)."""
    folder = read_folder(root)
    return [
        (colour_of(Image.open(row["image"]["path"])), {text.split()[-1][:-1] for text in row["captions"]}, row)
        for _, shard in folder.manifest.shards("region")
        for row in folder.read(shard.file).to_pylist()
    ]


def rightly_joined(root):
    """How many boxes have captions, after checking that each has its own."""
    found = regions(root)
    assert all({shown} == named for shown, named, _ in found), [(shown, named) for shown, named, _ in found]
    return len(found)
