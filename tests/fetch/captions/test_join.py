import csv
import io
import json
import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from mircaps_fetch.captions.reading import CaptionFile, read_captions
from mircaps_fetch.tree import file_member
from tests.builders import coco_json, jpeg, rows, write

ONE, TWO = "A dog, running.", 'It says "stop" here.'
CAR, PERSON, OTHER_PERSON = (8, 8, 24, 16), (40, 20, 16, 40), (60, 20, 16, 40)
BOXES = [("car", CAR), ("person", PERSON), ("person", OTHER_PERSON)]

IMAGE_FILES = {
    "plain.csv": f'file_name,caption\na.jpg,"{ONE}"\na.jpg,"It says ""stop"" here."\n',
    "typed.csv": f"file_name, caption\na.jpg, {ONE}\na.jpg, {TWO}",
    "excel.csv": f"\ufeffsep=;\r\nOurs;;\r\n;;\r\nImage Name;CAPTION;\r\nA.JPG;{ONE};\r\n;;\r\na.jpg;{TWO};\r\n",
    "unicode.txt": f"Caption\tPath\n{ONE}\tC:\\shots\\a.jpg\n{TWO}\t/home/x/a.jpg".encode("utf-16"),
    "wide.tsv": f"image\tcaption_1\tcaption_2\tcaption_3\na\t{ONE}\t\t{TWO}\n",
    "flickr.txt": f"a.jpg#0\t{ONE}\na.jpg#1\t{TWO}\n",
    "pandas.csv": ',file_name,captions\n0,a.jpg,"' + str([ONE, TWO]).replace('"', '""') + '"\n',
    "lines.jsonl": "\n\n".join(json.dumps({"file_name": "a.jpg", "text": text}) for text in (ONE, TWO)),
    "listed.jsonl": json.dumps({"image": "a.jpg", "captions": [ONE, TWO]}),
    "results.json": json.dumps([{"image_id": 1, "caption": text} for text in (ONE, TWO)]),
    "by_name.json": json.dumps({"a.jpg": [ONE, TWO]}),
    "coco.json": json.dumps(
        {
            "images": [{"id": 7, "file_name": "a.jpg"}],
            "annotations": [{"id": 1, "image_id": 7, "caption": text} for text in (ONE, TWO)],
        }
    ),
}

REGION_FILES = {
    "index": "file_name,box_index,caption\na.jpg,2,Right one.\na.jpg,0,Red car.",
    "index from one": "file_name,box_index,caption\na.jpg,3,Right one.\na.jpg,1,Red car.",
    "index as floats": "Image;Region ID;Caption\na.jpg;2.0;Right one.\na.jpg;0.0;Red car.",
    "no header": "a.jpg,2,Right one.\na.jpg,0,Red car.",
    "per category": "image,object_id,class,caption\na.jpg,1,Person,Right one.\na.jpg,0,cars,Red car.\nb,0,person,",
    "xywh": "file_name,x,y,w,h,caption\na.jpg,60,20,16,40,Right one.\na.jpg,8,8,24,16,Red car.",
    "corners": "file_name,xmin,ymin,xmax,ymax,caption\na.jpg,61,21,76,60,Right one.\na.jpg,9,9,32,24,Red car.",
    "corners from x0": "file_name,x0,y0,x1,y1,caption\na.jpg,60,20,76,60,Right one.\na.jpg,8,8,32,24,Red car.",
    "prefixed corners": "image,bbox_x1,bbox_y1,bbox_x2,bbox_y2,caption\na,60,20,76,60,Right one.\na,8,8,32,24,Red car.",
    "coco's class ids": "image,box_index,category_id,caption\na.jpg,2,1,Right one.\na.jpg,0,0,Red car.",
    "both levels": "image,region_id,global_caption,region_caption\na,2,A street.,Right one.\na,0,A street.,Red car.",
    "crop names beside row numbers": "index,image,crop,caption\n0,a.jpg,a_2.jpg,Right one.\n1,a.jpg,a_0.jpg,Red car.",
    "crop names beside an index": "file_name,region_id,caption\na_2.jpg,2,Right one.\na_0.jpg,0,Red car.",
    "corners in a cell": 'file_name,bbox,caption\na.jpg,"[60, 20, 76, 60]",Right one.\na.jpg,8 8 32 24,Red car.',
    "yolo": "image,x,y,w,h,caption\na.jpg,.708,.625,.167,.625,Right one.\na.jpg,.208,.25,.25,.25,Red car.",
    "crop names": "crop,caption\na_2.jpg,Right one.\na_0.jpg,Red car.",
    "crop names as file names": "file_name,caption\ncrops/a_person_crop3.png,Right one.\na_car_1.jpg,Red car.",
    "crop names with coordinates": "crop_name,caption\na_60_20_76_60.jpg,Right one.\na_8_8_32_24.jpg,Red car.",
    "json lines": '{"image": "a.jpg", "bbox": [60, 20, 16, 40], "caption": "Right one."}\n'
    '{"image": "a.jpg", "bbox": [8, 8, 24, 16], "caption": "Red car."}',
}


def source(boxes=BOXES, names=("a.jpg", "b.jpg", "c.jpg")):
    images = {name: jpeg(seed) for seed, name in enumerate(names)}
    return write("in", images | {"labels.json": coco_json(dict.fromkeys(names, boxes))})


def add_regions(text, boxes=BOXES, **options):
    name = "r.jsonl" if text.startswith("{") else "r.csv"
    return add(source(boxes), "x", region_captions=write(".", {name: text}) / name, **options)


def regions(root):
    return {tuple(row["bbox"]): row["captions"] for row in rows(root, "region") if row["image_id"] == "x/a"}


@pytest.mark.parametrize("name", IMAGE_FILES)
def test_every_form_of_caption_file_gives_the_same_captions(root, name):
    summary = add(source(), "x", captions=write(".", IMAGE_FILES) / name)

    assert [row["captions"] for row in rows(root, "image")] == [[ONE, TWO], [], []]
    assert summary.counts == {}


@pytest.mark.parametrize("form", REGION_FILES)
def test_every_kind_of_key_finds_the_same_boxes(root, form):
    add_regions(REGION_FILES[form])

    assert regions(root) == {CAR: ["Red car."], OTHER_PERSON: ["Right one."]}


def test_cells_stay_strings(root):
    write(".", {"c.csv": "file_name,caption\n0034309,NA\n34309,null\nNA,0034309\n"})

    add(source(names=("0034309.jpg", "34309.jpg", "NA.jpg")), "x", captions="c.csv")

    assert [row["captions"] for row in rows(root, "image")] == [["NA"], ["null"], ["0034309"]]


def test_captions_are_cleansed_and_exact_duplicates_counted(root):
    write(
        ".",
        {"c.csv": "file_name,caption\na,an  A340-200 of the U.S. Navy \na,An A340-200 of the U.S. Navy.\na,"},
    )

    summary = add(source(), "x", captions="c.csv")

    assert rows(root, "image")[0]["captions"] == ["An A340-200 of the U.S. Navy."]
    assert summary.counts == {"caption dropped: an exact duplicate": 1, "caption dropped: empty": 1}


def test_columns_named_for_aspects_keep_them(root):
    add(source(), "x", captions=write(".", {"c.csv": "image,Object,Color\na.jpg,A bus.,It is red."}) / "c.csv")

    assert [info["aspect"] for info in rows(root, "image")[0]["caption_info"]] == ["object", "colour"]


def test_dropped_boxes_shift_nothing(root):
    boxes = [("car", (1, 1, 0, 0)), ("person", (0, 0, 90, 60), {"iscrowd": 1}), *BOXES]
    text = "file_name,box_index,caption\n" + "".join(f"a.jpg,{index},Row {index}.\n" for index in range(5))

    summary = add_regions(text, boxes)

    assert regions(root) == {CAR: ["Row 2."], PERSON: ["Row 3."], OTHER_PERSON: ["Row 4."]}
    assert summary.counts["caption kept aside: its box was dropped"] == 2


def test_an_index_that_could_count_from_either_is_refused_until_the_option_settles_it(root):
    text = "file_name,box_index,caption\na.jpg,1,The one.\nb.jpg,2,Another one.\nc.jpg,1,A third."
    with pytest.raises(MircapsError, match=r"--index-from 0.*--index-from 1"):
        add_regions(text)

    add_regions(text, index_from=1)

    assert regions(root) == {CAR: ["The one."]}


def test_the_category_column_settles_where_an_index_starts(root):
    summary = add_regions("image,region,category,caption\na.jpg,1,car,The car.\na.jpg,2,person,The left one.")

    assert regions(root) == {CAR: ["The car."], PERSON: ["The left one."]}
    assert any("--index-from 1" in note for note in summary.notes)


def test_unmatched_captions_are_kept_aside_by_reason(root):
    lines = [
        "a.jpg,0,car,Good one.",
        "a.jpg,1,car,Not a car.",
        "a.jpg,9,car,No box.",
        "a.jpg,x,car,No key.",
        "z.jpg,0,car,=1+1",
    ]

    summary = add_regions("\n".join(["file_name,box_index,category,caption", *lines]))

    assert regions(root) == {CAR: ["Good one."]}
    aside = csv.DictReader((root / "datasets/14_x/unmatched_captions.csv").open())
    assert {row["text"]: row["reason"] for row in aside} == {
        "Not a car.": "its category is not that box's",
        "No box.": "the picture has no such box",
        "No key.": "its box key is missing or not a number",
        "'=1+1": "no picture has that name",
    }
    assert sum(summary.counts.values()) == 4


def test_coordinates_between_two_boxes_choose_neither(root):
    boxes = [("person", (40, 20, 16, 40)), ("person", (41, 20, 16, 40))]

    summary = add_regions(
        "file_name,x,y,w,h,caption\na.jpg,40.5,20,16,40,Which one.\na.jpg,41,20,16,40,The second.", boxes
    )

    assert regions(root) == {(41, 20, 16, 40): ["The second."]}
    assert summary.counts == {"caption kept aside: it fits several boxes": 1}


def test_coordinates_that_fit_other_boxes_in_another_format_are_refused(root):
    boxes, text = (
        [("car", (10, 10, 20, 20)), ("car", (10, 10, 30, 30))],
        "image,bbox,caption\na.jpg,10 10 30 30,Which car.",
    )
    with pytest.raises(MircapsError, match="--bbox-format"):
        add_regions(text, boxes)

    add_regions(text, boxes, bbox_format="xyxy")

    assert regions(root) == {(10, 10, 20, 20): ["Which car."]}


def test_a_name_that_two_images_share_needs_its_directory_even_if_one_was_dropped(root):
    write("in", {"day/a.jpg": jpeg(0), "night/a.jpg": b"broken", "night/b.jpg": jpeg(1)})
    write(
        ".",
        {"c.csv": "image,caption\na.jpg,Either one.\nday/a.jpg,By day.\nnight/a.jpg,By night.\nday/b.jpg,Not there."},
    )

    summary = add("in", "x", captions="c.csv")

    assert [row["captions"] for row in rows(root, "image")] == [["By day."], []]
    assert sum(count for reason, count in summary.counts.items() if "aside" in reason) == 3


def test_captions_of_a_byte_duplicate_go_to_the_same_box_of_the_copy_that_is_kept(root):
    labels = coco_json({"a.jpg": BOXES, "b.jpg": BOXES[::-1]})
    write("in", {"a.jpg": jpeg(0), "b.jpg": jpeg(0), "labels.json": labels})

    add("in", "x", region_captions=write(".", {"r.csv": "file_name,box_index,caption\nb.jpg,0,Right one."}) / "r.csv")

    assert regions(root) == {OTHER_PERSON: ["Right one."]}


def test_unknown_columns_are_shown_with_the_option_that_names_them(root):
    write(".", {"c.csv": "foto,legenda\na.jpg,Um carro vermelho."})
    with pytest.raises(MircapsError, match=r"foto, legenda.*--columns"):
        add(source(), "x", captions="c.csv")

    add(source(), "x", captions="c.csv", columns={"picture": "foto", "caption": "legenda"})

    assert rows(root, "image")[0]["captions"] == ["Um carro vermelho."]


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("captions", 'file_name,caption\na.jpg,"Never closed.\nb.jpg,Swallowed.\n', "quotation mark"),
        ("captions", "file_name,caption\na.jpg,Un café.".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ("captions", "file_name,caption\na.jpg," + "x" * 30_000, "the limit is 20,000"),
        ("captions", "\n", "is empty"),
        ("captions", "file_name,captions\na.jpg,[{'text': 'A dog.'}]", "records where captions belong"),
        ("captions", "file_name,caption,score\na.jpg,A dog, running.,0.9", "more cells than"),
        ("captions", REGION_FILES["index"], "--region-captions"),
        ("region_captions", "file_name,caption\na.jpg,Which box.", "does not say which box"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_is_refused(root, option, content, message):
    with pytest.raises(MircapsError, match=message):
        add(source(), "x", **{option: write(".", {"c.csv": content}) / "c.csv"})


@pytest.mark.parametrize("key", ["index", "coordinates"])
def test_in_a_shuffled_crowd_every_caption_is_on_its_own_box(root, key):
    chance = random.Random(7)
    boxes = [("person", (chance.randrange(-9, 99), chance.randrange(60), chance.randrange(20), 4)) for _ in range(300)]
    lines = [
        f"a.jpg,{at if key == 'index' else ' '.join(map(str, box))},Row {at}." for at, (_, box) in enumerate(boxes)
    ]
    chance.shuffle(lines)

    add_regions("\n".join([f"file_name,{'box_index' if key == 'index' else 'bbox'},caption", *lines]), boxes)

    assert len(regions(root)) > 200
    for (x, y, width, _), captions in regions(root).items():
        for caption in captions:
            left, top, given_width, _ = boxes[int(caption[4:-1])][1]
            assert (x, y, x + width) == (max(left, 0), top, min(left + given_width, 96))


words = st.text("ab \"',;\t|é\n", min_size=1, max_size=12).map(lambda text: f"x{text}x")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(words, min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_reads_back(tmp_path_factory, captions, separator, quoting):
    # In TSV, a tab after a line break shows a quotation mark that was never closed.
    assume(separator != "\t" or not any("\t" in caption.partition("\n")[2] for caption in captions))
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(
        [("file_name", "caption"), *(("a.jpg", c) for c in captions)]
    )
    path = write(tmp_path_factory.getbasetemp(), {"written.csv": text.getvalue()}) / "written.csv"

    assert read_captions(CaptionFile(file_member(path), "image", ""), {}).text.to_pylist() == captions


def test_ids_that_run_through_the_file_are_not_taken_for_positions(root):
    lines = [f"{name}.jpg,{number},Annotation {number}." for number, name in enumerate("abcabcabc")]

    with pytest.raises(MircapsError, match=r"5 of 9 .* find no box"):
        add_regions("\n".join(["file_name,region_id,caption", *lines]))


def test_a_caption_of_an_absent_roboflow_variant_stays_off_the_one_that_is_there(root):
    write(".", {"c.csv": "image,caption\n1_png.rf.aaaaaaaa.jpg,Another upload.\n1.jpg,Its name before the export."})

    add(source(names=("1_jpg.rf.bbbbbbbb.jpg",)), "x", captions="c.csv")

    assert rows(root, "image")[0]["captions"] == ["Its name before the export."]


def test_a_column_of_sentences_that_is_not_read_is_named(root):
    write(".", {"c.csv": "image,id,caption_color,caption_setting\na.jpg,1,It is red.,It stands in a street."})

    summary = add(source(), "x", captions="c.csv")

    assert any("--columns caption=caption_color+caption_setting" in note for note in summary.notes)


def test_metadata_keeps_every_row_of_an_image_and_of_its_byte_duplicate(root):
    write("in", {"a.jpg": jpeg(0), "b.jpg": jpeg(0)})
    write(".", {"m.csv": "image,ship,license\na.jpg,ferry,MIT\na.jpg,tug,\na.jpg,ferry,\nb.jpg,,CC-BY-NC-4.0"})

    add("in", "x", metadata="m.csv")

    (row,) = rows(root, "image")
    assert (row["metadata"], row["license"]) == ('{"ship": "ferry; tug"}', "CC-BY-NC-4.0 AND MIT")


def test_crop_names_of_an_unknown_form_leave_an_images_only_box_certain(root):
    add_regions("image,crop_name,caption\na.jpg,a_cropped.jpg,Red car.", BOXES[:1])

    assert regions(root) == {CAR: ["Red car."]}
