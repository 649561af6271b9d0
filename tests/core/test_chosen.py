import pickle

import pyarrow as pa
import pytest

import mircaps
from mircaps_core.folder.commit import commit, writing
from tests.builders import add_street, is_red, jpeg, street, write
from tests.changes import change, generate, region


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Beside its imported captions, p0 has a model's about itself, p1 about its car, and p2 a poor one."""
    base = tmp_path_factory.mktemp("chosen")
    add_street(base / "in", root=base / "mircaps", count=4, license="CC0-1.0")
    with writing(base / "mircaps") as folder:
        captions, boxes = folder.table("street", "captions"), folder.table("street", "boxes").to_pylist()
        car = next(box["box"] for box in boxes if (box["image_id"], box["category"]) == ("street/p1", "car"))
        written = [("p0", 0, "It is grey.", "colour", 0.7), ("p1", car, "It is red.", "colour", 0.9)]
        more = [
            {"image_id": f"street/{name}", "box": box, "text": text, "aspect": aspect, "score": score}
            | {"origin": "model:x"}
            for name, box, text, aspect, score in [*written, ("p2", 0, "It is vast.", "size", 0.2)]
        ]
        together = pa.concat_tables([captions, pa.Table.from_pylist(more, captions.schema)])
        folder.set_table("street", "captions", together.sort_by("image_id"))
        commit(folder)
    return base / "mircaps"


def loaded(root, config, **keywords):
    splits = mircaps.load_dataset(config, root=root, **keywords).values()
    return sorted((row for split in splits for row in split), key=lambda row: (row["image_id"], row.get("category")))


def captions(root, config, **keywords):
    found = loaded(root, config, **keywords)
    assert all(len(row["captions"]) == len(row["caption_info"]) for row in found)
    return [row["captions"] for row in found]


def names(root, config, **keywords):
    return [row["image_id"].removeprefix("street/") for row in loaded(root, config, **keywords)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("config", "filters", "expected"),
    [
        ("image", {"origin": "model"}, [["It is grey."], ["It is vast."]]),
        ("image", {"min_score": 0.7}, [["It is grey."]]),
        ("image", {"aspects": ["size"]}, [["It is vast."]]),
        ("image", {"origin": "source", "ids": ["street/p0"]}, [["A street called p0."]]),
        ("region", {"aspects": "colour", "min_score": 0.8}, [["It is red."]]),
        ("region", {"ids": "street/p3"}, [["The red car of p3."], ["The person of p3."]]),
    ],
)
def test_rows_keep_only_the_chosen_captions(built, config, filters, expected, streaming):
    assert captions(built, config, streaming=streaming, **filters) == expected


@pytest.mark.parametrize("config", ["region", "grounded"])
@pytest.mark.parametrize("filters", [{}, {"origin": "model", "license": "commercial"}, {"caption_set": "imported"}])
def test_a_stream_can_be_sent_to_a_spawned_worker(built, config, filters):
    streams = mircaps.load_dataset(config, root=built, streaming=True, **filters).values()

    received = [row["image_id"] for stream in streams for row in pickle.loads(pickle.dumps(stream))]

    assert sorted(received) == [row["image_id"] for row in loaded(built, config, **filters)]


def test_training_examples_are_made_of_the_chosen_captions(built):
    splits = mircaps.load_dataset("region", root=built, origin="model", format="trl").values()

    assert [row["completion"][0]["content"][0]["text"] for split in splits for row in split] == ["It is red."]


def test_a_listed_region_brings_its_image_but_not_its_neighbour(built, tmp_path, caplog):
    (car,) = loaded(built, "region", ids="street/p1", categories="car")
    listed = tmp_path / "ids.txt"
    listed.write_text(f"\ufeff{car['region_id']}\r\n\r\n street/p2 \r\nstreet/gone\r\n")

    assert names(built, "region", ids=listed) == ["p1", "p2", "p2"]
    assert names(built, "image", ids=str(listed)) == names(built, "grounded", ids=listed) == ["p1", "p2"]
    assert "1 of the ids" in caplog.text and "street/gone" in caplog.text

    listed.write_text("street/p3\n")
    assert names(built, "image", ids=listed) == ["p3"]


def test_the_stored_tables_are_narrowed_as_the_rows_are(built):
    (chunk,) = mircaps.Filters(built, min_score=0.5).open_tables().chunks("street")

    assert chunk.images["image_id"].to_pylist() == ["street/p0", "street/p1"]
    assert chunk.boxes["category"].to_pylist() == ["car"]
    assert chunk.captions["text"].to_pylist() == ["It is grey.", "It is red."]


def test_commercial_leaves_out_a_copy_of_a_restricted_image(root):
    add_street("open", count=3, license="CC0-1.0")
    assert names(root, "image", license="commercial") == ["p0", "p1", "p2"]

    mircaps.add(write("closed", {"a.jpg": jpeg(1, red=(8, 8, 24, 16))}), "closed", license="CC-BY-NC-4.0")

    assert names(root, "image", license="commercial") == ["p0", "p2"]
    assert names(root, "image", license="CC0-1.0") == ["p0", "p1", "p2"]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"ids": "good.txt"}, "No image or region has any of the ids, such as 'good.txt'"),
        ({"ids": []}, "The list of ids is empty"),
        ({"sources": []}, "The list of sources is empty"),
        ({"min_score": 0.95}, "passes --min-score 0.95.*best score 0.7"),
        ({"min_score": float("nan")}, "--min-score cannot be nan"),
        ({"aspects": "action"}, "caption aspects colour, size"),
        ({"origin": "person"}, "Choose from: source, model, human"),
        ({"aspects": ["size", "color"]}, "no aspect 'color'"),
        ({"caption_set": "x"}, "no caption set named 'x'"),
    ],
)
def test_a_selection_of_nothing_says_why(built, filters, message):
    with pytest.raises(mircaps.MircapsError, match=message):
        mircaps.load_dataset(root=built, **filters)


def test_tags_choose_images_with_their_regions_and_regions_with_their_images(root):
    add_street("in", count=3)
    car = region(root, "street/p1", "car")
    mircaps.edit([change("street/p0", "tag", new="night"), change(car, "tag", new="night")])

    assert names(root, "image", tags="night") == names(root, "grounded", tags="night") == ["p0", "p1"]
    assert names(root, "region", tags="night", streaming=True) == ["p0", "p0", "p1"]
    with pytest.raises(mircaps.MircapsError, match=r"Nothing has the tag 'nigth'\. The tags in use: night"):
        mircaps.load_dataset(tags=["night", "nigth"])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_set_that_is_off_loads_with_its_crops_also_after_clean_and_a_second_run(root, streaming):
    mircaps.add(street("in", count=1), "street", format="yolo")
    generate(root, use="off")

    for _ in range(2):
        car, person = loaded(root, "region", caption_set="model", streaming=streaming)
        assert (car["captions"], person["captions"]) == (["Generated car."], ["Generated person."])
        assert is_red(car["image"])
        mircaps.clean()
    assert loaded(root, "grounded", caption_set="model")[0]["caption"].startswith("Generated image.")
    assert captions(root, "image") == [[]]

    mircaps.add(street("more", count=1, first_seed=7, prefix="q"), "street", format="yolo")
    assert names(root, "image", caption_set="model", streaming=streaming) == ["p0"]
    generate(root, "Later", use="off")
    assert captions(root, "image", caption_set="model", streaming=streaming) == [["Generated image."], ["Later image."]]


def test_the_imported_captions_are_a_set_too(root):
    add_street("in", count=1)
    generate(root, use="replace")

    assert captions(root, "image", caption_set="imported") == [["A street called p0."]]


def test_a_grounded_caption_is_woven_from_the_chosen_captions_alone(built):
    first, second = loaded(built, "grounded", min_score=0.5)

    assert "is red" in second["caption"]
    assert not any(name in row["caption"] for row in (first, second) for name in ("p0", "p1"))
