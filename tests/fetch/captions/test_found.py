"""The captions that come with an input, and what the summary says of everything that is not read."""

import io
import json
import re
import shlex
import shutil

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from tests.builders import coco_json, encoded, jpeg, make_image, rows, voc_xml, write, yolo_row
from tests.fetch.labels.tool_exports import BOX, cvat, labelme, studio, studio_result

ONE, TWO = "A red car waits.", "It is wet."
YOLO = {"labels/a.txt": yolo_row(0, BOX), "classes.txt": "car"}
COCO = {"instances.json": coco_json({"a.jpg": [("bus", (40, 8, 9, 9)), ("car", BOX)]})}


def added(files, **options):
    return add(write("in", {"a.jpg": jpeg(0)} | files), "x", **options)


def coco_captions(name="a.jpg"):
    annotations = [{"id": at, "image_id": 7, "caption": text} for at, text in enumerate((ONE, TWO))]
    return json.dumps({"images": [{"id": 7, "file_name": name}], "annotations": annotations})


def sentences():
    return [{"tokens": text.split(), "raw": text, "sentid": 1} for text in (ONE, TWO)]


def chat(*turns):
    said = [{"from": "gpt" if at % 2 else "human", "value": text} for at, text in enumerate(turns)]
    return {"id": "1", "image": "coco/a.jpg", "conversations": said}


def workbook(*sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for sheet in sheets:
        page = book.create_sheet()
        for row in sheet:
            page.append(row)
    book.save(content)
    return content.getvalue()


def parquet(**columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content)
    return content.getvalue()


OF_THE_IMAGE = {
    "text file": {"a.txt": f"{ONE}\r\n\r\n{TWO}\r\n"},
    "wrapped text file beside yolo labels": YOLO | {"a.txt": f"A red car\nwaits.\n{TWO}"},
    "caption file beside voc labels": {"a.xml": voc_xml([("car", BOX)]), "captions/a.caption": f"{ONE}\n{TWO}"},
    "coco": COCO | {"annotations/captions.json": coco_captions()},
    "karpathy": {
        "d.json": json.dumps({"images": [{"filepath": "val", "filename": "a.jpg", "sentences": sentences()}]})
    },
    "llava": {"d.json": json.dumps([chat("<image>\nDescribe the image briefly.", ONE), chat("What is this?", TWO)])},
    "label studio": {"x.json": studio({"type": "textarea", "to_name": "image", "value": {"text": [ONE, TWO]}})},
}


@pytest.mark.parametrize("case", OF_THE_IMAGE)
def test_captions_of_images_are_found_in_the_input(root, case):
    summary = added(OF_THE_IMAGE[case])

    assert rows(root, "image")[0]["captions"] == [ONE, TWO]
    assert not [note for note in summary.notes if "Not read" in note and "predictions" not in note]


REGION = {"region_id": 9, "image_id": 1, "phrase": ONE, "x": 8, "y": 8, "width": 24, "height": 16}
REFERENCE = {"ref_id": 0, "ann_id": 1, "image_id": 1, "category_id": 1, "file_name": "a_5.jpg"}
MDETR = {
    "images": [{"id": at, "file_name": "a.jpg", "caption": ONE, "dataset_name": "refcoco"} for at in (1, 2)],
    "annotations": [{"id": at, "image_id": at, "category_id": 1, "bbox": BOX} for at in (1, 2)],
    "categories": [{"id": 1, "name": "car"}],
}
OF_THE_BOX = {
    "labelme": {"a.json": labelme().replace('"group_id"', f'"description": "{ONE}", "group_id"')},
    "label studio": {"x.json": studio(studio_result(), studio_result("textarea", text=[ONE]))},
    "cvat": {"x.xml": cvat().replace('"24.00"/>', f'"24.00"><attribute name="Caption">{ONE}</attribute></box>')},
    "coco": {"x.json": coco_json({"a.jpg": [("car", BOX, {"caption": ONE})]})},
    "table": {"r.csv": f"image,class,x1,y1,x2,y2,caption\na.jpg,car,8,8,32,24,{ONE}"},
    "visual genome": {"region_descriptions.json": json.dumps([{"id": "a", "regions": [REGION | {"image_id": "a"}]}])},
    "visual genome beside labels": COCO | {"vg.json": json.dumps([{"id": 1, "regions": [REGION]}])},
    "refcoco": COCO | {"refs(unc).json": json.dumps([REFERENCE | {"sentences": sentences()[:1]}])},
    "refcoco of mdetr": {"finetune_refcoco_val.json": json.dumps(MDETR)},
}


@pytest.mark.parametrize("case", OF_THE_BOX)
def test_captions_of_boxes_are_found_in_the_input(root, case):
    added(OF_THE_BOX[case])

    assert [(row["bbox"], row["captions"]) for row in rows(root, "region")] == [(list(BOX), [ONE])]


def test_region_captions_bring_their_boxes_to_images_that_have_none(root):
    given = write(".", {"vg.json": json.dumps([{"id": "a", "regions": [REGION | {"image_id": "a"}]}])}) / "vg.json"

    summary = added({}, region_captions=given)

    assert [(row["bbox"], row["captions"]) for row in rows(root, "region")] == [(list(BOX), [ONE])]
    assert summary.counts == {}


TABLES = {
    "c.xlsx": workbook([["Notes"]], [["Our captions"], [], ["Image", "Caption"], ["a.jpg", ONE], ["a", TWO]]),
    "flat.parquet": parquet(file_name=["a.jpg", "a.jpg"], caption=[ONE, TWO], score=[0.5, None]),
    "listed.parquet": parquet(image=[{"bytes": None, "path": "a.jpg"}], captions=[[ONE, TWO]]),
    "nested.json": json.dumps({"version": 1, "data": [{"image": "a.jpg", "caption": text} for text in (ONE, TWO)]}),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_of_other_kinds_give_the_same_captions(root, name):
    added({}, captions=write(".", {name: TABLES[name]}) / name)

    assert rows(root, "image")[0]["captions"] == [ONE, TWO]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("c.tsv", ['"Never closed, it says.', 'A pipe of 12"', '"Slow" is painted on the road.', "The last."]),
        ("c.tsv", ['"Never closed, it says.', 'A pipe of 12" here.']),
        ("c.csv", ['"Slow" is painted on the road.', 'It says "stop", in red.']),
    ],
)
def test_quotation_marks_that_enclose_no_cell_stay_as_written(root, name, written):
    separator = "\t" if name == "c.tsv" else ","
    text = "\n".join(separator.join(row) for row in [("image", "caption"), *(("a", caption) for caption in written)])

    added({}, captions=write(".", {name: text}) / name)

    assert [text.rstrip(".") for text in rows(root, "image")[0]["captions"]] == [text.rstrip(".") for text in written]


def test_coco_captions_whose_images_share_an_id_are_refused(root):
    shared = coco_captions().replace('"a.jpg"}', '"a.jpg"}, {"id": 7, "file_name": "b.jpg"}')

    with pytest.raises(MircapsError, match=r"gives the id 7 to several images, a\.jpg and b\.jpg"):
        added({"b.jpg": jpeg(1)}, captions=write(".", {"c.json": shared}) / "c.json")


def test_the_captions_of_an_absent_split_are_passed_over_in_one_count(root):
    summary = added(COCO | {"captions_val.json": coco_captions(), "captions_train.json": coco_captions("z.jpg")})

    assert (summary.captions, summary.counts) == (2, {"file skipped: its captions are of none of these images": 1})


def test_an_answer_to_another_question_is_counted_and_is_no_caption(root):
    turns = chat("<image>\nDescribe this picture.", ONE, "Describe the region [1, 2, 3, 4] of the image.", "A wheel.")

    summary = added({"d.json": json.dumps([turns])})

    assert (summary.captions, summary.counts) == (1, {"row skipped: its text is in a column that was not read": 1})


def test_a_text_file_that_fits_two_images_captions_neither(root):
    summary = added({"a.png": encoded(make_image(5), "PNG"), "a.txt": ONE})

    assert (summary.captions, summary.counts["caption kept aside: several pictures have that name"]) == (0, 1)


def test_given_captions_take_the_place_of_those_in_the_input(root):
    given = write(".", {"c.csv": "image,caption\na.jpg,My own."}) / "c.csv"

    summary = added({"a.txt": ONE, "captions.json": coco_captions()}, captions=given)

    assert rows(root, "image")[0]["captions"] == ["My own."]
    assert all(name in " ".join(summary.notes) for name in ("Not read: a.txt", "--captions in/captions.json"))


def followed(advice):
    """The options in a note, as keywords."""
    words = shlex.split(re.split(" if |, or else", advice)[0].removeprefix("also "))
    options = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    pairs = [pair.split("=") for pair in options.pop("columns", "").split(",") if pair]
    return options | {"columns": dict(pairs)}


@pytest.mark.parametrize(
    ("files", "gained"),
    [
        (YOLO | {"my captions.csv": f"file_name,caption\na.jpg,{ONE}"}, "captions"),
        (YOLO | {"c.xlsx": workbook([["Image", "Caption"], ["a.jpg", ONE]])}, "captions"),
        (YOLO | {"t/c.tsv": f"foto\tlegenda\na.jpg\t{ONE}"}, "captions"),
        (YOLO | {"c.txt": f"7|a.jpg|{ONE}"}, "captions"),
        (YOLO | {"r.csv": f"file_name,box_index,caption\na.jpg,0,{ONE}"}, "region_captions"),
        (YOLO | {"r.csv": f"file_name,x,y,w,h,caption\na.jpg,8,8,24,16,{ONE}"}, "region_captions"),
        ({"d.json": json.dumps([chat("<image>\nWhat colour is the car?", "The car is red.")])}, "captions"),
        (YOLO | {"metadata.jsonl": json.dumps({"file_name": "a.jpg", "text": ONE})}, "captions"),
        ({"x.json": coco_json({"a.jpg": [("car", BOX, {"description": ONE})]})}, "region_captions"),
        ({"a.json": labelme().replace('"group_id"', f'"text": "{ONE}", "group_id"', 1)}, "region_captions"),
        ({"a.json": json.dumps({"caption": ONE})}, "captions"),
        ({"l.jsonl": json.dumps({"image": "a.jpg", "objects": {"bbox": [[56, 8, 9, 9]], "label": ["car"]}})}, "boxes"),
        ({"weather.csv": "a.jpg,3,12,60,50,sunny"}, "boxes"),
        ({"b.csv": "bild;art;links;oben;rechts;unten\na.jpg;car;8;8;32;24"}, "boxes"),
        ({"labels/a.txt": "", "classes.txt": "car", "x.xml": cvat().replace('<tag label="day"/>', "")}, "boxes"),
    ],
)
def test_the_summary_names_what_was_not_read_with_an_option_that_works_in_an_archive(root, files, gained):
    archive = shutil.make_archive("packed", "zip", write("in", {"a.jpg": jpeg(0)} | files))
    first = add(archive, "x")
    (note,) = [note for note in first.notes if note.startswith("Not read")]

    second = add(archive, "x", **followed(note.partition("To read: ")[2]))

    assert getattr(first, gained) == 0 < getattr(second, gained)
    assert not [note for note in second.notes if note.startswith("Not read") and "yolo" not in note]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"x.json": coco_json({"a.jpg": [("car", BOX, {"keypoints": [1], "note": "Dented."})]})}, "keypoints, note"),
        ({"x.json": coco_json({"a.jpg": [("car", BOX, {"attribute_ids": [1], "score": 0.5})]})}, "_ids, score"),
        ({"x.json": '{"tracks": [{}], ' + COCO["instances.json"][1:]}, "the list tracks"),
        ({"x.json": studio(studio_result()).replace('"data": {', '"data": {"caption": "Hi.", ')}, "data.caption"),
        ({"a.xml": voc_xml([("car", BOX)]).replace("<object>", "<caption>Hi.</caption><object>")}, "caption"),
        ({"b.csv": "file,class,x,y,w,h,note\na.jpg,car,8,8,24,16,Dented (left)!"}, "note"),
        ({"stats.json": '{"count": 1, "status": "done"}'}, "stats.json."),
        ({"d.json": json.dumps([chat("Describe the colour of the car in the image.", "It is red.")])}, "answer"),
        ({"x.xml": cvat()}, "the tag day"),
        ({"x.json": studio(studio_result(), {"type": "choices", "from_name": "weather"})}, "predictions, weather"),
        ({"a.xml": voc_xml([("car", BOX)]).replace("<bndbox>", "<part><a/></part><bndbox>")}, "part"),
        ({"a.json": labelme().replace('"group_id"', '"flags": {"parked": true}, "group_id"')}, "parked"),
        (YOLO | {"labels/a.txt": yolo_row(0, BOX).strip() + " .1 .2 2"}, "keypoints"),
        (YOLO | {"refs(unc).p": b"\x80", "parts/a.mat": b"", "README.md": "Hello."}, "parts/a.mat"),
        ({"masks/a_1.png": encoded(make_image(5), "PNG")}, "masks/a_1.png, taken for masks"),
    ],
)
def test_what_no_option_reads_is_named_too(root, files, named):
    summary = added(files)

    assert summary.images == 1
    assert [note for note in summary.notes if note.startswith("Not read") and named in note]
    assert "README" not in " ".join(summary.notes) and "--captions in/stats" not in " ".join(summary.notes)


@pytest.mark.parametrize("stored", [str, str.encode, lambda text: {"raw": text}, lambda text: [text, None]])
def test_a_parquet_caption_is_read_however_it_is_stored(root, stored):
    caption = "A car" + " and a car" * 200 + "."
    pq.write_table(pa.table({"image": ["a.jpg"], "caption": [stored(caption)], "meta": [{"alt": ONE}]}), "c.parquet")

    summary = added({}, captions="c.parquet")

    assert rows(root, "image")[0]["captions"] == [caption]
    assert "Not read in c.parquet: meta." in summary.notes


def test_what_one_record_in_thousands_holds_is_named(root):
    boxes = [("car", BOX, {"note": "Dented." * (at == 6001), "empty": []}) for at in range(6003)]
    table = "file,caption,alt\n" + "".join(f"a.jpg,{ONE},{TWO * (at == 6001)}\n" for at in range(6003))

    notes = added({"x.json": coco_json({"a.jpg": boxes}), "c.csv": table}, captions="in/c.csv").notes

    assert {"Not read in x.json: note.", "Not read in c.csv: alt. To read: --columns caption=caption+alt"} <= set(notes)


@pytest.mark.parametrize(("second", "of_image", "of_boxes"), [(ONE, 1, 0), (TWO, 0, 2)])
def test_a_caption_on_every_box_of_a_table_is_the_images(root, second, of_image, of_boxes):
    summary = added({"b.csv": f"file,class,x,y,w,h,caption\na.jpg,car,8,8,24,16,{ONE}\na.jpg,bus,40,8,9,9,{second}"})

    assert (summary.boxes, summary.captions, summary.region_captions) == (2, of_image, of_boxes)


def test_a_yolo_row_among_text_files_of_words_is_no_caption(root):
    summary = added({"b.jpg": jpeg(1), "c.jpg": jpeg(2), "a.txt": ONE, "b.txt": TWO, "c.txt": yolo_row(0, BOX)})

    assert (summary.captions, list(summary.counts.values())) == (2, [1])


STATED = {"a.jpg": "restval", "b.jpg": "test", "c.jpg": "val"}


@pytest.mark.parametrize(
    ("name", "text", "option"),
    [
        (
            "d.json",
            {"images": [{"filename": n, "split": s, "sentences": [{"raw": ONE}]} for n, s in STATED.items()]},
            "",
        ),
        (
            "x.json",
            {"images": [{"id": n, "file_name": n, "split": s} for n, s in STATED.items()], "categories": []},
            "",
        ),
        ("b.csv", "file,split,class,x,y,w,h\n" + "".join(f"{n},{s},car,8,8,9,9\n" for n, s in STATED.items()), ""),
        ("m.csv", "file,split\n" + "".join(f"{n},{s}\n" for n, s in STATED.items()), "metadata"),
    ],
)
def test_a_stated_split_goes_before_the_directorys(root, name, text, option):
    files = {f"val2014/{image}": jpeg(at) for at, image in enumerate(STATED)}
    path = write("in", files | {name: text if isinstance(text, str) else json.dumps(text)})
    options = {option: path / name} if option else {}

    assert "--keep-splits" in " ".join(add(path, "x", dry_run=True, **options).notes)
    add(path, "x", keep_splits=True, **options)

    assert {row["image_id"]: row["split"] for row in rows(root, "image")} == {
        "x/a": "train",
        "x/b": "test",
        "x/c": "validation",
    }


def test_the_columns_of_a_file_without_a_header_can_be_given_by_number(root):
    given = write(".", {"c.csv": f"a,{ONE}\na,{TWO}"}) / "c.csv"
    with pytest.raises(MircapsError, match="--columns image=1,caption=2"):
        added({}, captions=given)

    assert added({}, captions=given, columns={"image": "1", "caption": "2"}).captions == 2
