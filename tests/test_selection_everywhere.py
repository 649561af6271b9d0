"""One selection chooses the same images in every command. Each image but two fails exactly one of its filters."""

import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import mircaps
from mircaps_build import perception
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.generated import caption_results
from mircaps_core.folder.in_use import choose_use, chunks_in_use
from mircaps_core.folder.manifest import CaptionSet
from mircaps_core.schemas import GENERATED_CAPTIONS
from tests.build.captioning import scripted
from tests.build.grounding.stand_ins import ColourSegmenter
from tests.builders import jpeg, write, yolo_row
from tests.changes import change, live, region
from tests.dataset_card.folders import ids_in
from tests.standins.chat_server import ChatServer

CHOSEN = ["street/first", "street/second"]
STREET = ["first", "second", "tested", "carless", "unlisted", "untagged", "poor", "sized", "undescribed"]
SOURCES = {"street": STREET, "yard": ["elsewhere"], "cams": ["filmed"], "bought": ["licensed"]}
IMAGES = [f"{source}/{name}" for source, names in SOURCES.items() for name in names]
SELECTIONS = {
    "of a set": {
        "sources": ["street", "cams", "bought"],
        "domain": "general",
        "license": "CC0-1.0",
        "split": "train",
        "categories": "car",
        "ids": [each for each in IMAGES if each != "street/unlisted"],
        "tags": "good",
        "min_score": 0.5,
        "aspects": "colour",
        "caption_set": "trial",
    },
    "of edits": {"origin": "human"},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    base = tmp_path_factory.mktemp("everywhere")
    root = base / "mircaps"
    for source, names in SOURCES.items():
        files = {"classes.txt": "car\nperson\n", "captions.csv": "file_name,caption\n"}
        for name in names:
            split, seed = "test" if name == "tested" else "train", IMAGES.index(f"{source}/{name}")
            files[f"{split}/images/{name}.jpg"] = jpeg(seed, red=(8, 8, 48, 40))
            files[f"{split}/labels/{name}.txt"] = yolo_row(int(name == "carless"), (8, 8, 48, 40))
            files["captions.csv"] += f"{name}.jpg,An imported caption.\n"
        path = write(base / source, files)
        facts = {"license": "MIT" if source == "bought" else "CC0-1.0", "attribution": "Made for the tests"}
        facts["domain"] = "cctv" if source == "cams" else "general"
        mircaps.add(path, source, captions=path / "captions.csv", keep_splits=True, root=root, **facts)
    tags = [change(each, "tag", new="good") for each in IMAGES if each != "street/untagged"]
    corrected = [*CHOSEN, *(region(root, each, "car") for each in CHOSEN)]
    mircaps.edit([*tags, *(change(each, "caption", new="A person wrote this.") for each in corrected)], root=root)
    write_set_that_is_off(root)
    return root


def write_set_that_is_off(root):
    with writing(root) as folder:
        folder.manifest.caption_sets["trial"] = CaptionSet("model:trial", {"recipe": "r"})
        for source in SOURCES:
            (chunk,) = chunks_in_use(folder, source)
            images = chunk.images.take(chunk.subjects.images).to_pylist()
            rows = [
                {"subject": key, "sha256": image["sha256"], "rank": 0, "text": "It is red.", "sampling": ""}
                | {"aspect": "size" if name == "sized" else "colour", "score": 0.1 if name == "poor" else 0.9}
                for key, image in zip(chunk.subjects.keys.tolist(), images, strict=True)
                if (name := Path(image["image_id"]).name) != "undescribed"
            ]
            caption_results(folder, "trial").append(pa.Table.from_pylist(rows, GENERATED_CAPTIONS))
            choose_use(folder, "trial", source, "off")
        commit(folder, "caption trial")


def image_ids(**keywords):
    return [row["image_id"] for split in mircaps.load_dataset(**keywords).values() for row in split]


def named_in(text):
    return [each for each in IMAGES if re.search(rf"{each.replace('/', '.')}\b", text)]


def caption(selection):
    with ChatServer(scripted.good) as server:
        mircaps.caption(level="image", set_name="new", endpoint=server.url, verify=False, yes=True, **selection)
    return image_ids(caption_set="new")


def ground(selection):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(perception, "default_segmenter", lambda _device: "colour-segmenter")
        patch.setattr(perception, "open_segmenter", lambda *_: ColourSegmenter())
        mircaps.ground(stages="masks", yes=True, **selection)
    return [image_id for image_id, row in live(Path("mircaps"), "grounded").items() if any(row["objects"]["mask"])]


def assess(selection):
    report = mircaps.assess(quality=False, clip=False, **selection).report
    return named_in(report.with_name("pictures.csv").read_text())


def view(selection):
    mircaps.view(html="saved.html", **selection)
    return named_in(Path("saved.html").read_text())


def review(selection):
    return [item.id for item in mircaps.review(export="study.json", **selection).study.items if item.level == "image"]


def export(selection):
    mircaps.export("llava", "out", **selection)
    return named_in(" ".join(path.read_text() for path in Path("out").glob("*.json")))


def publish(selection):
    mircaps.publish("lab/mircaps", "1.0.0", include=list(SOURCES), dry_run=True, out="staged", **selection)
    return ids_in("staged", "image")


@pytest.fixture(params=SELECTIONS.values(), ids=SELECTIONS)
def selection(request, built, root):
    shutil.copytree(built, root, symlinks=True)
    return request.param


@pytest.mark.parametrize("command", [caption, ground, assess, view, review, export, publish])
def test_a_command_works_on_the_chosen_images_alone(selection, command):
    assert sorted(command(selection)) == CHOSEN


@pytest.mark.parametrize("streaming", [False, True])
def test_load_dataset_gives_them(selection, streaming):
    rows = mircaps.load_dataset(streaming=streaming, **{"split": "train"} | selection)

    assert sorted(row["image_id"] for row in rows) == CHOSEN


def test_evaluate_scores_against_their_chosen_captions(selection):
    text = "It is red." if "caption_set" in selection else "A person wrote this."
    Path("said.json").write_text(json.dumps([{"image_id": each, "caption": text} for each in IMAGES]))

    overall = mircaps.evaluate("captions", "said.json", metrics="bleu", **{"split": "train"} | selection).overall

    assert (overall.pictures, overall.scores["BLEU-1"]) == (len(CHOSEN), pytest.approx(1))


def test_train_learns_from_their_chosen_captions(selection):
    pytest.importorskip("peft")
    from tests.build.training.tiny_checkpoints import write_checkpoint

    model = write_checkpoint("blip", Path("base"))

    trained = mircaps.train("captioner", "run", model=model, steps=1, dtype="float32", device="cpu", **selection)

    assert trained.examples == len(CHOSEN)
