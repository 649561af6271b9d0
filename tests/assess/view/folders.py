"""A small folder with something for each of the viewer's filters, and a way to ask the server."""

import csv
import http.client
import io
import json
from urllib.parse import urlencode, urlsplit

import numpy as np
import pyarrow as pa

from mircaps_assess import assess
from mircaps_assess.clip.stored import mark_as_latest, pair_keys
from mircaps_assess.pixels.cache import Cache
from mircaps_core import masks
from mircaps_core.assessment import assessment_dir, assessment_path
from mircaps_core.columns import positions
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.generated import Subjects, grounding_results
from mircaps_core.folder.store import read_folder
from mircaps_core.images.files import visible_content
from mircaps_core.schemas import BBOX, TABLES
from mircaps_fetch import add
from tests.assess.view.browser import MARKUP
from tests.builders import add_street, coco_json, jpeg, write

ODD_NAME = "<img src=x onerror=alert(1)> &lt; 'co' 100%"
# `add` replaces the characters that Windows forbids in a file's name.
ODD_ID = "harbour/_img src=x onerror=alert(1)_ &lt; 'co' 100%"
HARBOUR = {
    "boat.jpg": ["\N{SAILBOAT}\N{GRINNING FACE} A café boat is running past the pier.", "Its hull is red."],
    f"{ODD_NAME}.jpg": [MARKUP],
    "empty.jpg": [],
}


def ring():
    """A mask with a hole, in the boat's box."""
    y, x = np.mgrid[:64, :96]
    return np.abs(np.hypot(x - 30, y - 30) - 13) < 5


def csv_text(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def build_town(directory):
    """`street`: 12 images with scores, CC BY. `harbour`: 3 from CCTV with no licence, one with a mask."""
    root = directory / "mircaps"
    add_street(directory / "street", root=root, license="CC-BY-4.0")
    boxes = {"boat.jpg": [("boat", [10, 10, 40, 40]), ("person", [70, 20, 16, 30])], "empty.jpg": []}
    boxes[f"{ODD_NAME}.jpg"] = [("<i>buoy</i>", [5, 5, 20, 20])]
    files = {name: jpeg(100 + number) for number, name in enumerate(HARBOUR)}
    captions = [("file_name", "caption"), *((name, text) for name, own in HARBOUR.items() for text in own)]
    harbour = write(directory / "harbour", files | {"instances.json": coco_json(boxes), "c.csv": csv_text(captions)})
    add(harbour, "harbour", captions=harbour / "c.csv", domain="cctv", attribution=MARKUP, root=root)
    with writing(root) as folder:
        captions = folder.table("street", "captions")
        # p0's lowest is 0.05, p1's 0.1, and so on; that is the person's caption.
        scores = [
            0.05 * (int(row["image_id"][8:]) + 1) if "person" in row["text"] else 0.9 for row in captions.to_pylist()
        ]
        at = captions.schema.get_field_index("score")
        folder.set_table("street", "captions", captions.set_column(at, "score", pa.array(scores, pa.float32())))
        images, boxes = folder.table("harbour", "images"), folder.table("harbour", "boxes")
        subject = Subjects(images, boxes).keys[len(images) + boxes["category"].to_pylist().index("watercraft")]
        with grounding_results(read_folder(root), "masks").log() as log:
            counts = masks.encode(ring())["counts"]
            sha256 = images["sha256"][images["image_id"].to_pylist().index("harbour/boat")].as_py()
            log.append([{"subject": int(subject), "sha256": sha256, "run": 0, "settled": True, "counts": counts}])
        grounding_results(folder, "masks").compact()
        commit(folder)
    return root


def propose(root, image_id, *found):
    """As `ground --discover` would. Each is a category and a box."""
    with writing(root) as folder:
        images = folder.table(image_id.partition("/")[0], "images")
        at = images["image_id"].to_pylist().index(image_id)
        objects = [{"category": name, "score": 0.9, **dict(zip(BBOX, box, strict=True))} for name, box in found]
        subject = Subjects(images, TABLES["boxes"].empty_table()).keys[at]
        with grounding_results(folder, "discoveries").log() as log:
            about = {"subject": int(subject), "sha256": images["sha256"][at].as_py()}
            log.append([about | {"run": 0, "settled": True, "objects": objects}])
        grounding_results(folder, "discoveries").compact()
        commit(folder)


def store_clip_scores(root, scores):
    """As `assess` would, for these captions of whole images: `{(image_id, caption): score}`."""
    assess(root=root, quality=False, clip=False)
    folder = read_folder(root)
    images = folder.table("street", "images")
    image_ids, captions = map(pa.array, zip(*scores, strict=True))
    content = visible_content(images).take(positions(image_ids, images["image_id"]))
    with Cache(path := assessment_dir(folder) / "cache" / "clip-1-test.bin", 1, np.float32) as cache:
        cache.put(pair_keys(content, captions), np.array([*scores.values()])[:, None])
    mark_as_latest(path)
    assessment_path(folder).touch()


def ask(server, route, *, body=None, headers=None, whole_path=False, **query):
    """Status and body. The path is sent as it is written."""
    address = urlsplit(server.url)
    connection = http.client.HTTPConnection(address.netloc)
    path = route if whole_path else f"{address.path}{route}?{urlencode(query, doseq=True)}"
    try:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def get(server, route, **query):
    status, body = ask(server, route, **query)
    assert status == 200, body
    return json.loads(body)


def found(server, **query):
    return [card["id"] for card in get(server, "grid", **query)["cards"]]


def post(server, route, content):
    """As the page does."""
    headers = {"Origin": f"http://{urlsplit(server.url).netloc}", "Content-Type": "application/json"}
    return ask(server, route, body=json.dumps(content), headers=headers)
