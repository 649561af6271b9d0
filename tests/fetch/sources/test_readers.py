"""Each source's own traps, on the real excerpts where there are any."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mircaps_card import publish
from mircaps_core.catalogue import CATALOGUE
from mircaps_fetch import FetchIncomplete, add, fetch
from mircaps_fetch.sources.dfs_fire_smoke import paper_name
from mircaps_fetch.tree import Member
from tests.builders import encoded, jpeg, make_image, rows, write
from tests.standins import sources
from tests.standins.sources import exported, offer_release, regions, release_files, shot, stored, yolo_files, zipped

pytestmark = pytest.mark.usefixtures("world")


@pytest.fixture
def excerpts(shared_data):
    return shared_data / "annotations"


@pytest.fixture
def fetch_files(tmp_path):
    """Fetch a source from these files, with a release that names these images."""

    def run(source, files, names, region_rows=()):
        prefix = f"{CATALOGUE[source].folder}/{CATALOGUE[source].folder.lower()}"
        release = {
            f"{prefix}_global_captions.csv": "file_name,caption\n" + "".join(f'"{n}",Of {n}\n' for n in names),
            f"{prefix}_region_captions.csv": "\n".join(["file_name,box_index,caption", *region_rows]),
        }
        archive, copy = write(tmp_path / "source", files), write(tmp_path / "release", release)
        return fetch(source, archives=archive, release=copy, accept_license=True).outcomes[source]

    return run


def boxes_by_image(root, source):
    found = {}
    for box in stored(root, source, "boxes"):
        bbox = [box[side] for side in ("x", "y", "width", "height")]
        found.setdefault(box["image_id"].partition("/")[2], []).append((box["category"], bbox))
    return found


def metadata(root, source):
    return {row["file_name"]: json.loads(row["metadata"]) for row in stored(root, source, "images")}


def test_fgvc_corners_count_from_one_and_its_strip_is_hidden(fetch_files, excerpts, root):
    files = {f"data/{path.name}": path.read_bytes() for path in (excerpts / "fgvc_aircraft").iterdir()}
    stems = ("1025794", "0582363")
    for number, stem in enumerate(stems):
        files[f"data/images/{stem}.jpg"] = jpeg(number, (1024, 440), red=(0, 420, 1024, 20))

    fetch_files("fgvc_aircraft", files, [f"{stem}.jpg" for stem in stems], ["1025794.jpg,1,A plane."])

    assert boxes_by_image(root, "fgvc_aircraft") == {
        "1025794": [("aircraft", [2, 143, 996, 288])],
        "0582363": [("aircraft", [0, 143, 993, 283])],
    }
    assert metadata(root, "fgvc_aircraft")["0582363.jpg"] == {"family": "Boeing 707"}
    ((_, _, row),) = regions(root)
    assert row["category_id"] == 13
    assert Image.open(row["image"]["path"]).size == (996, 420 - 143)
    assert (root / "datasets/1_FGVC_Aircraft/images/1025794.jpg").read_bytes() == files["data/images/1025794.jpg"]


@pytest.mark.parametrize("copy_comes_first", [False, True])
def test_fgvcs_strip_is_hidden_in_a_users_copy_and_in_no_other_image(fetch_files, root, tmp_path, copy_comes_first):
    plane = jpeg(0)
    own = {"plane.jpg": plane, "other.jpg": jpeg(1), "classes.txt": "aircraft"}
    own |= dict.fromkeys(["plane.txt", "other.txt"], "0 0.5 0.5 1 1")
    write(tmp_path / "own", own | {"r.csv": "file_name,box_index,caption\nplane,0,A plane.\nother,0,Another one."})
    steps = [
        lambda: fetch_files("fgvc_aircraft", {"images/1.jpg": plane, "images_box.txt": "1 1 1 9 9"}, ["1.jpg"]),
        lambda: add("own", "own", region_captions="own/r.csv"),
    ]
    for step in reversed(steps) if copy_comes_first else steps:
        step()

    assert {row["image_id"]: row["image"].height for row in rows(root, "region")} == {"own/plane": 44, "own/other": 64}
    version = publish("lab/mircaps", "1.0.0", include="own", dry_run=True, out="staged").release
    assert {name: source.hidden_bottom for name, source in version.sources.items()} == {"fgvc_aircraft": 20, "own": 0}


def test_models_species_and_ship_types_come_from_the_csv_or_the_source(world, root):
    minis = [sources.fgvc_aircraft(), sources.cub(), sources.mcships()]
    offer_release(world, *map(release_files, minis))
    for mini in minis:
        mini.offer(world)

    fetch([mini.source for mini in minis], accept_license=True)

    assert metadata(root, "fgvc_aircraft")["0034309.jpg"]["model"] == "McDonnell Douglas DC-8"
    assert metadata(root, "fgvc_aircraft")["1025794.jpg"]["models"] == "Boeing 707-320"
    assert metadata(root, "cub")["Black_footed_Albatross_0046_18.jpg"] == {"species": "Black footed Albatross"}
    assert [each["ship_type"] for each in metadata(root, "mcships").values()] == ["civilian ship", "warship"]


def test_dfire_class_0_is_smoke_and_its_defective_rows_are_counted(fetch_files, excerpts, root):
    defective = list(csv.DictReader((excerpts / "dfire/defective_rows.csv").read_text().splitlines()))
    files = {}
    for number, row in enumerate(defective):
        values = " ".join(row[name] for name in ("class", "xc", "yc", "w", "h"))
        files[f"train/labels/{row['file']}"] = f"0 0.5 0.5 0.25 0.25\n{values}\n"
        files[f"train/images/{row['file'][:-4]}.jpg"] = jpeg(number)
    empty = sum(float(row["w"]) * float(row["h"]) == 0 for row in defective)

    outcome = fetch_files("dfire", files, [name.rpartition("/")[2] for name in files if name.endswith("jpg")])

    assert {boxes[0][0] for boxes in boxes_by_image(root, "dfire").values()} == {"smoke"}
    assert outcome.summary.counts["box dropped: zero size"] == empty > 0
    assert outcome.summary.counts["box clipped to the frame"] == len(defective) - empty > 0


def test_crowdhuman_masks_are_neither_people_nor_heads(fetch_files, excerpts, root):
    text = (excerpts / "crowdhuman/annotation_excerpt.odgt").read_text()
    record = json.loads(text.splitlines()[0])
    people = [entry for entry in record["gtboxes"] if entry["tag"] == "person"]
    hidden = {"tag": "person", "fbox": [-5, 0, 40, 90], "hbox": [1, 1, 9, 9], "head_attr": {"ignore": 1}}
    text += "\n" + json.dumps({"ID": "1,a", "gtboxes": [hidden, hidden | {"extra": {"ignore": 1}}]})
    files = {"CrowdHuman/annotation_train.odgt": text, "CrowdHuman/Images_val/1,a.jpg": jpeg(1)}
    files[f"CrowdHuman/Images/{record['ID']}.jpg"] = jpeg(2, (2048, 1356))

    outcome = fetch_files("crowdhuman", files, ["283554_35288000868e92d4.jpg", "1_a.jpg"])

    found = boxes_by_image(root, "crowdhuman")
    assert [category for category, _ in found["283554_35288000868e92d4"]] == ["person", "head"] * len(people)
    assert found["283554_35288000868e92d4"][0] == ("person", [1330, 317, 418, 1356 - 317])
    assert found["1_a"] == [("person", [0, 0, 35, 64])]
    assert outcome.summary.counts["box dropped: marks a crowd"] == 2 * (len(record["gtboxes"]) - len(people)) > 0


def test_cub_photos_get_their_own_boxes_and_species(fetch_files, shared_data, tmp_path, root):
    shutil.copytree(shared_data / "cub_birds", tmp_path / "source/CUB_200_2011", copy_function=shutil.copyfile)
    tables = {
        name: dict(line.split(maxsplit=1) for line in (shared_data / "cub_birds" / name).read_text().splitlines())
        for name in ("images.txt", "bounding_boxes.txt")
    }
    names = {number: path.rpartition("/")[2] for number, path in tables["images.txt"].items()}

    fetch_files("cub", {}, names.values())

    found, facts = boxes_by_image(root, "cub"), metadata(root, "cub")
    assert len(found) == len(names) == 15
    for number, name in names.items():
        expected = [float(value) for value in tables["bounding_boxes.txt"][number].split()]
        assert np.allclose(found[name[:-4]][0][1], expected, atol=1)
        assert name.lower().startswith(facts[name]["species"].lower().replace(" ", "_"))
    assert {row["license"] for row in stored(root, "cub", "images")} == {"LicenseRef-Non-Commercial-Research"}


def test_cub_tables_are_joined_by_id_and_a_box_that_overruns_is_clipped(fetch_files, excerpts, root):
    files = {path.name: path.read_bytes() for path in (excerpts / "cub").glob("*.txt")}
    path = dict(line.split() for line in files["images.txt"].decode().splitlines())["47"]
    sizes = {row[0]: row[1:] for row in csv.reader((excerpts / "cub/image_sizes.csv").read_text().splitlines())}
    files[f"images/{path}"] = encoded(make_image(1, tuple(map(int, sizes[path]))).convert("L"))
    files[f"images/{path[:-4]}_rgb.jpg"] = jpeg(2)

    outcome = fetch_files("cub", files, [path.rpartition("/")[2]])

    (((_, (x, _, width, _)),),) = boxes_by_image(root, "cub").values()
    assert x + width == 500
    assert outcome.summary.counts["box clipped to the frame"] == 1


def test_coco_keeps_four_classes_and_each_image_its_licence(fetch_files, excerpts, root):
    text = (excerpts / "coco2014/instances_val2014_excerpt.json").read_text()
    dataset = json.loads(text)
    files = {
        f"val2014/{each['file_name']}": jpeg(each["id"], (each["width"], each["height"])) for each in dataset["images"]
    }
    files["annotations/instances_val2014.json"] = text
    wanted = [each for each in dataset["annotations"] if each["category_id"] in (2, 4, 6, 8)]
    images = [each for each in dataset["images"] if each["id"] in {box["image_id"] for box in wanted}]

    outcome = fetch_files("coco2014", files, [each["file_name"] for each in images])

    names = {2: "bicycle", 4: "motorcycle", 6: "bus", 8: "truck"}
    boxes = stored(root, "coco2014", "boxes")
    assert sorted(box["category"] for box in boxes) == sorted(names[each["category_id"]] for each in wanted)
    licences = {1: "CC-BY-NC-SA-2.0", 2: "CC-BY-NC-2.0", 3: "CC-BY-NC-ND-2.0", 4: "CC-BY-2.0", 5: "CC-BY-SA-2.0"}
    assert {row["file_name"]: row["license"] for row in stored(root, "coco2014", "images")} == {
        each["file_name"]: licences[each["license"]] for each in images
    }
    assert outcome.summary.counts["image left out: the release has no captions for it"] == 17 - len(images) > 0


@pytest.mark.parametrize(("source", "categories"), [("ppe", ["helmet", "vest"]), ("cq_fire_smoke", ["fire", "smoke"])])
def test_real_roboflow_names_stay_as_they_are(fetch_files, excerpts, root, source, categories):
    paths = [line for line in (excerpts / source / "member_names.txt").read_text().split() if line.endswith("jpg")]
    files = {path: jpeg(number) for number, path in enumerate(paths)}
    labels = "".join(f"{number} 0.5 0.5 0.2 0.{number + 1}\n" for number in range(4 if source == "ppe" else 2))
    files |= {path.replace("/images/", "/labels/")[:-3] + "txt": labels for path in paths}
    if source == "ppe":
        files["20250731-ppe2286y/data.yaml"] = (excerpts / "ppe/data.yaml").read_text()
    names = [path.rpartition("/")[2] for path in paths]

    fetch_files(source, files, names)

    found = {stem: [category for category, _ in boxes] for stem, boxes in boxes_by_image(root, source).items()}
    assert found == {name[:-4]: categories for name in names}


@pytest.mark.parametrize(
    ("directory", "with_names", "categories"),
    [
        ("training-2", False, ["car", "motorcycle", "car", "car"]),
        ("training-2", True, ["car", "truck", "car", "car"]),
        ("vehicle-orientation-5", False, ["car", "truck", "car", "car"]),
    ],
)
def test_vehicle_orientation_ids_follow_the_set(fetch_files, excerpts, root, directory, with_names, categories):
    stem, own = "SUG007M5MX5JAZGUI4EI", excerpts / "vehicle_orientation"
    files = {f"{directory}/{stem}.txt": (own / f"{stem}.txt").read_text(), f"{directory}/{stem}.jpg": jpeg(1)}
    files |= {"vehicle_orientation.names": (own / "vehicle_orientation.names").read_text()} if with_names else {}

    fetch_files("vehicle_orientation", files, [f"{stem}.jpg"])

    assert [category for category, _ in boxes_by_image(root, "vehicle_orientation")[stem]] == categories


def test_vehicle_orientation_takes_the_photos_if_the_release_names_those(world, root):
    challenge, photo = sources.vehicle_orientation(), shot("SUG007M5MX5JAZGUI4EI", [(3, "bus"), (14, "bicycle")])
    archive = zipped(yolo_files([photo], "vehicle-orientation-2", ("",)))
    photos = sources.Miniature("vehicle_orientation", [photo], {"vehicle-orientation-2.zip": archive})
    challenge.offer(world), photos.offer(world, route=1), offer_release(world, release_files(photos))

    fetch("vehicle_orientation", upstream=True)

    assert [box["category"] for box in stored(root, "vehicle_orientation", "boxes")] == ["bus", "bicycle"]
    assert list(metadata(root, "vehicle_orientation").values()) == [{"synthetic": False}]


@pytest.mark.parametrize(
    ("source", "files", "words"),
    [
        ("vehicle_orientation", {"a.txt": "12 0.5 0.5 0.2 0.2"}, "the classes id 12"),
        ("forest_fire", {"a.txt": "0 0.5 0.5 0.2 0.2", "data.yaml": "names: [smoke]"}, "the classes smoke"),
        ("ppe", {"README.md": ""}, r"Expected YOLO label files.*a\.jpg"),
        ("cub", {"classes.txt": "1 001.A"}, r"Expected images\.txt"),
        ("crowdhuman", {"annotation_val.odgt": '{"ID": "a"}'}, "line 1, is not a CrowdHuman record"),
        ("coco2014", {}, "annotations_trainval2014.zip"),
    ],
)
def test_an_unexpected_layout_or_class_list_stops_the_source(fetch_files, root, source, files, words):
    with pytest.raises(FetchIncomplete, match=words):
        fetch_files(source, files | {"a.jpg": jpeg(1)}, ["a.jpg"])
    assert not stored(root, source, "images")


@pytest.mark.parametrize(
    ("exported_as", "expected"),
    [("large_-1-_jpg", "large_1.jpg"), ("middle_-1447-_png_JPG", "middle_1447.jpg"), ("Fire-3_jpeg", "Fire-3.jpg")],
)
def test_dfs_is_renamed_as_in_the_paper(exported_as, expected):
    assert paper_name(Member(f"train/{exported(exported_as, 7)}.jpg", 0, "", "")) == expected


def test_dfs_names_that_collide_overwrite_nothing_and_take_no_captions(fetch_files, root):
    fire = [(0, "fire")]
    shots = [
        shot(exported(stem, number), fire) for number, stem in enumerate(["large_-1-_jpg"] * 2 + ["large_-2-_jpg"])
    ]
    shots.append(replace(shots[2], stem=exported("large_-2-_png", 9)))

    outcome = fetch_files("dfs_fire_smoke", yolo_files(shots, "train/{kind}", ("",)), ["large_1.jpg", "large_2.jpg"])

    first, second, third = (row["file_name"] for row in stored(root, "dfs_fire_smoke", "images"))
    assert first.startswith("large_1-") and second.startswith("large_1-") and third == "large_2.jpg"
    assert [row["image_id"] for row in stored(root, "dfs_fire_smoke", "captions")] == ["dfs_fire_smoke/large_2"]
    assert outcome.summary.counts["caption kept aside: several pictures have that name"] == 1


REPEATING = ((0, 1, 2), (0, 1), (0,))


def fetch_virat(world, mini):
    mini.offer(world), offer_release(world, release_files(mini))
    return fetch("od_virat_tiny", accept_license=True).outcomes["od_virat_tiny"].holdings


def test_virat_frame_numbers_that_repeat_keep_every_frame_but_take_no_captions(world, root):
    assert fetch_virat(world, sources.od_virat_tiny(REPEATING)).images == 6
    assert {row["image_id"] for row in stored(root, "od_virat_tiny", "captions")} == {"od_virat_tiny/od_virat_tiny_2"}


def test_virat_names_with_their_split_are_all_joined(world, root):
    mini = sources.od_virat_tiny(REPEATING, lambda split, number: f"od_virat_tiny_{split}_{number}.jpg")
    assert fetch_virat(world, mini).captions == 12
    assert sources.rightly_joined(root) == 3 + 2 * 2 + 1


def test_virat_frames_that_the_authors_numbered_anew_are_never_matched_by_number(world, root):
    first = {"test": 0, "val": 1, "train": 3}
    mini = sources.od_virat_tiny(REPEATING, lambda split, number: f"od_virat_tiny_{first[split] + number}.jpg")
    with pytest.raises(FetchIncomplete) as raised:
        fetch_virat(world, mini)
    outcome = raised.value.result.outcomes["od_virat_tiny"]
    assert (outcome.state, outcome.holdings.images, outcome.holdings.captions) == ("incomplete", 6, 0)
    assert "numbered the frames anew" in " ".join(outcome.summary.notes)


def test_virat_without_a_split_is_refused(world):
    mini = sources.od_virat_tiny(REPEATING)
    del mini.files["val.zip"]
    with pytest.raises(FetchIncomplete, match="of the val split"):
        fetch_virat(world, mini)
