import io
import json
import tarfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfApi

from mircaps_core.errors import MircapsError
from mircaps_fetch import add, inputs
from mircaps_fetch.labels import dataset_boxes, dataset_formats
from mircaps_fetch.tables import records
from tests.builders import encoded, is_red, jpeg, make_image, rows, write
from tests.standins.hub import Hub

BOX = [56, 8, 24, 16]
NAMES = ["dog", "car"]


def cars(count=3, first=0, bbox=BOX, **more):
    features = {
        "image": datasets.Image(),
        "objects": {
            "bbox": datasets.Sequence(datasets.Sequence(datasets.Value("float32"))),
            "category": datasets.Sequence(datasets.ClassLabel(names=NAMES)),
        },
        "caption": datasets.Value("string"),
    }
    seeds = range(first, first + count)
    columns = {
        "image": [{"bytes": jpeg(seed, red=BOX), "path": None} for seed in seeds],
        "objects": [{"bbox": [bbox], "category": [1]}] * count,
        "caption": [f"Street {seed}." for seed in seeds],
    }
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    for name, values in more.items():
        dataset = dataset.add_column(name, values)
    return dataset


def parquet(dataset):
    dataset.to_parquet(file := io.BytesIO())
    return file.getvalue()


def table(*records):
    images = ({"image": {"bytes": jpeg(seed, red=BOX), "path": f"{seed}.jpg"}} for seed in range(len(records)))
    pq.write_table(pa.Table.from_pylist([image | own for image, own in zip(images, records, strict=True)]), "a.parquet")
    return "a.parquet"


def tar(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data := content if isinstance(content, bytes) else content.encode())
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def assert_cars(root, seeds=range(3)):
    found = rows(root, "image")
    assert sorted(row["captions"] for row in found) == [[f"Street {seed}."] for seed in seeds]
    for row in found:
        assert (row["objects"]["category"], row["objects"]["bbox"]) == (["car"], [pytest.approx(BOX, abs=0.01)])
        assert is_red(row["image"].crop((56, 8, 80, 24)))
    return found


def saved(dataset):
    dataset.save_to_disk("saved")
    return "saved"


@pytest.mark.parametrize(
    "given",
    [
        cars,
        lambda: cars().to_iterable_dataset(),
        lambda: cars(5).select([2, 0, 1]).with_format("numpy"),
        lambda: write(".", {"a.parquet": parquet(cars())}) / "a.parquet",
        lambda: write("in", {"data/a.parquet": parquet(cars(2)), "data/b.parquet": parquet(cars(1, 2))}),
        lambda: saved(cars()),
    ],
)
def test_rows_keep_their_bytes_boxes_and_captions_and_a_second_add_changes_nothing(root, given):
    add(given(), "x")
    manifest = (root / "manifest.json").read_bytes()

    assert add(given(), "x").new_images == 0
    assert (root / "manifest.json").read_bytes() == manifest
    assert_cars(root)
    stored = {path.read_bytes() for path in root.glob("datasets/*/images/*.jpg")}
    assert stored == {jpeg(seed, red=BOX) for seed in range(3)}


def test_another_dataset_adds_to_the_source_even_under_the_same_names(root):
    add(cars(2, image_id=[0, 1]), "x")
    add(cars(1, 2, image_id=[0]), "x")

    assert {"x/0", "x/1"} < {row["image_id"] for row in assert_cars(root)}


def test_a_dataset_of_files_on_disk_keeps_their_names(root):
    paths = [str(write("in", {f"p{seed}.png": encoded(make_image(seed), "PNG")}) / f"p{seed}.png") for seed in (0, 1)]
    dataset = datasets.Dataset.from_dict({"img": [*paths, None], "label": [1, 0, 0]})

    summary = add(
        dataset.cast_column("img", datasets.Image()).cast_column("label", datasets.ClassLabel(names=NAMES)), "x"
    )

    found = [(row["file_name"], json.loads(row["metadata"])) for row in rows(root, "image")]
    assert found == [("p0.png", {"label": "car"}), ("p1.png", {"label": "dog"})]
    assert summary.counts == {"row skipped: it holds no image, or several": 1}


def test_a_path_in_a_parquet_file_reaches_nothing_outside_the_input(root):
    private = write("home", {"private.jpg": jpeg(9)}).resolve() / "private.jpg"

    summary = add(table({}, {"image": {"bytes": None, "path": str(private)}}), "x")

    assert (summary.images, sum(summary.counts.values())) == (1, 1)


@pytest.mark.parametrize(
    "row",
    [
        {"objects": [{"bbox": BOX, "label": "car"}]},
        {"objects": {"bbox": [[56, 8, 80, 24]], "category": ["car"]}},
        {"annotations": [{"xmin": 56, "ymin": 8, "xmax": 80, "ymax": 24, "name": "car"}]},
        {"objects": [{"box": {"x": 56, "y": 8, "w": 24, "h": 16}, "category_id": 7, "category_name": "car"}]},
        {"bboxes": [BOX], "labels": ["car"]},
        {"bbox": BOX, "category": "car"},
        {"xmin": 56, "ymin": 8, "xmax": 80, "ymax": 24, "label": "car"},
        {"regions": {"x": [56], "y": [8], "width": [24], "height": [16], "name": ["car"]}},
        {"objects": json.dumps({"bbox": [BOX], "category": ["car"]})},
    ],
)
def test_objects_are_read_in_their_usual_shapes(root, row):
    add(table(row | {"sentences": [{"raw": "Street 0.", "tokens": ["street"]}]}), "x")

    assert_cars(root, [0])


def test_the_area_or_the_user_decides_where_the_values_fit_two_box_formats(root):
    def read(bbox, area=None, **options):
        add(table({"objects": [{"bbox": bbox, "area": area, "label": "car"}]}), "x", replace=True, **options)
        return rows(root, "image")[0]["objects"]["bbox"][0]

    with pytest.raises(MircapsError, match=r"xywh or as xyxy.*--bbox-format xywh"):
        read([8, 8, 24, 16])
    assert read([8, 8, 24, 16], area=300) == [8, 8, 24, 16]
    assert read([8, 8, 24, 16], area=128) == [8, 8, 16, 8]
    with pytest.raises(MircapsError, match=r"xywh or as cxcywh.*--bbox-format cxcywh"):
        read([0.5, 0.5, 0.25, 0.25])
    assert read([0.5, 0.5, 0.25, 0.25], bbox_format="cxcywh") == [36, 24, 24, 16]
    assert read([8, 8, 24, 16], bbox_format="xyxy") == [8, 8, 16, 8]


def test_rows_of_one_image_are_joined_and_what_is_not_read_is_named(root):
    same = {"image": {"bytes": jpeg(0), "path": "0.jpg"}, "qa": [{"q": "Why?"}], "license": "CC-BY-4.0"}
    path = table(*(same | {"bbox": [x, 8, 9, 9], "label": "car", "prompt": f"Car at {x}."} for x in (20, 60)))

    summary = add(path, "x")

    assert (summary.images, summary.boxes, summary.captions) == (1, 2, 0)
    assert all(
        words in " ".join(summary.notes) for words in ("Not read in the dataset: qa.", "--columns caption=prompt")
    )
    assert add(path, "x", columns={"caption": "prompt"}).captions == 0
    assert sorted((row["bbox"][0], *row["captions"]) for row in rows(root, "region")) == [
        (20, "Car at 20."),
        (60, "Car at 60."),
    ]
    assert rows(root, "image")[0]["license"] == "CC-BY-4.0"


def test_a_caption_that_each_box_row_repeats_is_the_images(root):
    same = {"image": {"bytes": jpeg(0), "path": "0.jpg"}, "label": "car", "caption": "Two cars."}

    summary = add(table(*(same | {"bbox": [x, 8, 9, 9]} for x in (20, 60))), "x")

    assert (summary.boxes, summary.captions, summary.region_captions) == (2, 1, 0)


@pytest.mark.parametrize("measured", [500, 1])
def test_corners_are_told_from_sizes_by_a_sample_and_despite_a_bad_row(root, monkeypatch, measured):
    monkeypatch.setattr(dataset_boxes, "_IMAGES_MEASURED", measured)
    boxes = [[56, 8, 80, 24]] * 60 + [[56, 8, 50, 24]] * 2

    add(table(*({"objects": [{"bbox": box, "label": "car"}]} for box in boxes)), "x")

    assert {tuple(box) for row in rows(root, "image") for box in row["objects"]["bbox"]} >= {tuple(BOX)}


def test_centres_in_pixels_are_not_taken_for_corners(root):
    with pytest.raises(MircapsError, match="cxcywh"):
        add(table({"objects": [{"bbox": [80, 20 + at, 24, 16], "label": "car"} for at in range(6)]}), "x")


def test_the_other_fields_of_objects_are_named_with_options_that_read_them(root):
    chat = [{"from": "human", "value": "<image>\nDescribe the image."}, {"from": "gpt", "value": "A street."}]
    car = {"bbox": BOX, "category": "car", "label": "bus", "text": "It is red.", "phrase": "A red car."}
    path = table({"objects": [car], "conversations": chat})

    first = add(path, "x")
    add(path, "x", columns={"caption": "text", "category": "label"})

    assert (first.captions, first.region_captions) == (1, 1)
    assert "--columns category=kind" in " ".join(add(table({"objects": [{"bbox": BOX, "kind": "car"}]}), "y").notes)
    assert all(option in " ".join(first.notes) for option in ("--columns caption=text", "--columns category=label"))
    assert [(row["category"], row["captions"]) for row in rows(root, "region")] == [
        ("bus", ["It is red.", "A red car."])
    ]


@pytest.mark.parametrize(
    ("module", "limit", "given", "words"),
    [
        (dataset_formats, "MOST_FILES", lambda: table({}, {}, {}), "over 2 rows, the limit"),
        (dataset_formats, "MOST_FILES", lambda: cars().to_iterable_dataset(), "over 2 rows, the limit"),
        (records, "MOST_COLUMNS", lambda: table({"a": 1, "b": 2}), "over 2 columns, the limit"),
        (
            inputs,
            "MOST_SHARDS",
            lambda: write("in", {f"{n}.tar": tar({"a.jpg": jpeg(n)}) for n in range(3)}),
            "over 2 a",
        ),
    ],
)
def test_a_dataset_past_a_limit_is_refused(root, monkeypatch, module, limit, given, words):
    monkeypatch.setattr(module, limit, 2)

    with pytest.raises(MircapsError, match=words):
        add(given(), "x")


def test_a_small_parquet_file_that_swells_past_a_gigabyte_is_refused(root):
    # Rows that share one value, which the file holds once.
    notes = pa.DictionaryArray.from_arrays([0] * 1100, ["x" * 1_000_000])
    pq.write_table(pa.table({"image": [b""] * 1100, "notes": notes}), "a.parquet", store_schema=False)

    with pytest.raises(MircapsError, match="unpacks to over 1 GB and 100 times its size"):
        add("a.parquet", "x")


def test_an_objects_caption_and_outline_stay_with_it(root):
    car = {"bbox": BOX, "label": "car", "caption": "A red car.", "segmentation": [[56, 8, 80, 8, 80, 24]], "iscrowd": 0}

    summary = add(table({"objects": [car, car | {"iscrowd": 1}, car | {"bbox": [1, 2]}]}), "x")

    (region,) = rows(root, "region")
    assert region["captions"] == ["A red car."] and is_red(region["image"])
    assert summary.counts["box dropped: marks a crowd"] == summary.counts["box dropped: malformed row"] == 1


def test_a_cut_file_and_rows_without_images_are_refused(root):
    whole = parquet(cars())

    with pytest.raises(MircapsError, match=r"b\.parquet is damaged or incomplete"):
        add(write("in", {"a.parquet": whole, "b.parquet": whole[:-50], "teaser.png": jpeg(9)}), "x")
    with pytest.raises(MircapsError, match="Cannot add a list"):
        add([], "x")
    for empty in (cars().select([]), datasets.IterableDataset.from_generator(lambda: iter(()))):
        with pytest.raises(MircapsError, match=r"The dataset has no (rows|column)"):
            add(empty, "x")
    with pytest.raises(MircapsError, match=r"no column of images, only \['url', 'caption'"):
        add(datasets.Dataset.from_dict({"url": ["a"], "caption": ["b"]}), "x")


CARD = """---
license: cc-by-4.0
configs:
- config_name: day
  data_files:
  - {split: train, path: day/train-*}
  - {split: validation, path: day/validation-*}
- config_name: night
  data_dir: night
dataset_info:
- config_name: night
  features:
  - name: objects
    sequence:
    - {name: bbox, sequence: float32}
    - name: category
      dtype: {class_label: {names: {'0': dog, '1': car}}}
---
"""


def metadata_lines(seeds):
    objects = {"bbox": [BOX], "category": [1]}
    return "\n".join(json.dumps({"file_name": f"{n}.jpg", "text": f"Street {n}.", "objects": objects}) for n in seeds)


def test_a_hub_dataset_is_added_by_its_id_one_config_at_a_time(root, tmp_path):
    files = {"day/train-0.parquet": parquet(cars(2)), "day/validation-0.parquet": parquet(cars(1, 2))}
    files |= {"night/test/3.jpg": jpeg(3, red=BOX), "night/test/metadata.jsonl": metadata_lines([3]).encode()}
    with Hub(tmp_path / "store").serving(tmp_path / "home") as hub:
        HfApi().create_repo("lab/cars", repo_type="dataset")
        hub.push("lab/cars", files | {"README.md": CARD.encode(), "teaser.jpg": jpeg(9)})
        with pytest.raises(MircapsError, match=r"the configs day, night. Choose one with --config"):
            add("lab/cars", "x")
        with pytest.raises(MircapsError, match="lab/none is neither a folder here nor a dataset on the Hub"):
            add("lab/none", "x")

        summary = add("lab/cars", "x", config="day", keep_splits=True)
        assert not list(tmp_path.glob("home/**/night/*/*.jpg"))
        served = hub.bytes_served
        assert add("hf://datasets/lab/cars@main", "x", config="day").new_images == hub.bytes_served - served == 0
        add("lab/cars", "x", config="night", keep_splits=True)

    found = sorted(assert_cars(root, range(4)), key=lambda row: row["captions"])
    assert [row["split"] for row in found] == ["train", "train", "validation", "test"]
    assert "The uploader states 'cc-by-4.0'" in " ".join(summary.notes) and found[0]["license"] == "unknown"


def test_an_imagefolder_needs_names_for_its_classes_and_counts_what_has_no_partner(root):
    images = {f"train/{seed}.jpg": jpeg(seed, red=BOX) for seed in range(3)}
    path = write("in", images | {"train/metadata.jsonl": metadata_lines([0, 1, 2, 7])})

    with pytest.raises(MircapsError, match=r"class ids 1, and nothing names them.*--map 1=NAME"):
        add(path, "x")
    assert add(path, "x", class_map={1: "car"}).counts == {"label skipped: its image is missing": 1}
    assert_cars(root)
    counts = add(write(path, {"train/new.jpg": jpeg(5)}), "x", class_map={1: "car"}).counts
    assert counts["image kept without labels: the metadata file has no row for it"] == 1


def test_a_metadata_csv_may_hold_objects_as_pandas_writes_them(root):
    lines = [f"{n}.jpg;Street {n}.;\"{{'bbox': [{BOX}], 'category': ['car']}}\";007" for n in range(3)]
    files = {f"{seed}.jpg": jpeg(seed, red=BOX) for seed in range(3)}

    add(write("in", files | {"metadata.csv": "\ufefffile_name;caption;objects;camera\r\n" + "\r\n".join(lines)}), "x")

    assert assert_cars(root)[0]["metadata"] == '{"camera": "007"}'


def test_webdataset_shards_are_read_from_a_folder(root):
    def sample(key, seed):
        facts = json.dumps({"objects": [{"bbox": BOX, "category": "car"}], "url": f"a{seed}"})
        return {f"{key}.jpg": jpeg(seed, red=BOX), f"{key}.json": facts, f"{key}.txt": f"Street {seed}.\n"}

    first = sample("000", 0) | sample("001", 1) | {"001.depth.png": jpeg(8), "000.cls": "5", "002.txt": "Lost."}
    broken = sample("001", 3) | {"001.json": "{"}

    summary = add(
        write("in", {"train-0.tar": tar(first), "val-0.tar": tar(sample("000", 2) | broken)}), "x", keep_splits=True
    )

    assert {"cls": 5, "url": "a0"} in [json.loads(row["metadata"]) for row in assert_cars(root)]
    assert summary.rows["image"] == {"train": 2, "validation": 1} and "depth.png" in " ".join(summary.notes)
    assert summary.counts["label skipped: unreadable"] == summary.counts["label skipped: its image is missing"] == 1


def test_each_text_file_of_a_sample_is_a_caption(root):
    files = {"0.jpg": jpeg(0), "0.cls": "1", "0.txt": "A street.", "0.alt.txt": "A road."}

    assert add(write("in", {"0.tar": tar(files)}), "x").captions == 2


def test_directories_that_may_be_classes_are_named_and_read_on_request(root):
    write("pets", {"train/cat/1.jpg": jpeg(0), "train/dog/2.jpg": jpeg(1), "test/cat/3.jpg": jpeg(2)})
    write("plain", {"train/4.jpg": jpeg(3), "test/5.jpg": jpeg(4)})

    assert "which may be classes: cat, dog. To read: --format imagefolder" in str(add("pets", "pets"))
    add("pets", "pets", format="imagefolder")

    assert [json.loads(row["metadata"]) for row in rows(root, "image")] == [{"label": x} for x in ("cat", "dog", "cat")]
    assert "Not read" not in str(add("plain", "plain"))


def test_a_real_imagefolder(root, shared_data):
    summary = add(Path(shared_data, "tool_exports/imagefolder"), "x", class_map={0: "person", 1: "car"})

    assert (summary.format, summary.images, summary.boxes) == ("imagefolder", 6, 6)
    assert rows(root, "image")[0]["objects"]["bbox"] == [[83, 174, 112, 157]]
