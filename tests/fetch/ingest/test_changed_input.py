"""A later `add` changes only what its input speaks of."""

import pytest

import mircaps
from mircaps_core.folder.store import read_folder
from tests.builders import add_street, jpeg, street, write, yolo_row
from tests.changes import change, generate, ground, live, region, said

CAR, PERSON = yolo_row(0, (8, 8, 24, 16)), yolo_row(1, (60, 20, 16, 40))


def by_category(root):
    return {row["category"]: row["captions"] for row in live(root, "region").values()}


def relabel(rows, **options):
    write("in", {"labels/p0.txt": rows})
    return mircaps.add("in", "street", **options)


def test_one_added_caption_changes_only_its_image(root):
    mircaps.add(street("in", count=3), "street")
    generate(root)
    before = said(root, "image"), said(root)
    write(".", {"one.csv": "file_name,caption\np1.jpg,By a person."})

    summary = mircaps.add(name="street", captions="one.csv")

    assert (said(root, "image"), said(root)) == (before[0] | {"street/p1": ["By a person."]}, before[1])
    assert len(before[1]) == 6
    assert summary.changes.changed == {"captions": 1, "grounded captions": 1}


def test_a_nudged_box_is_the_same_region_with_its_captions_mask_and_edits(root):
    add_street("in", count=1)
    mircaps.add(write("other", {"b.jpg": jpeg(7), "b.txt": CAR, "classes.txt": "car\nperson"}), "street")
    generate(root)
    ground(root, "masks", counts="Pa1")
    car = region(root, "street/p0", "car")
    mircaps.edit([change(car, "caption", new="Its lights are on.")])
    before, masks = said(root), live(root, "grounded")["street/p0"]["objects"]["mask"]
    nudged = yolo_row(0, (8.6, 8, 24, 17))

    summary = relabel(PERSON + nudged)
    mircaps.add(write("other", {"b.txt": nudged}), "street")

    assert (said(root), live(root, "region")[car]["bbox"]) == (before, [8.6, 8, 24, 17])
    assert live(root, "grounded")["street/p0"]["objects"]["mask"] == masks
    assert summary.changes.changed["boxes"] == 1
    assert not (summary.changes.added or summary.changes.removed)
    mircaps.remove("street")
    mircaps.clean()
    mircaps.add("other", "street")
    add_street("in", count=0)
    mircaps.add("in", "street")
    assert said(root) == before | {car: ["Generated car.", "Its lights are on."]} | {
        region(root, "street/p0", "person"): ["Generated person."]
    }


@pytest.mark.parametrize("items_at_once", [2, 1000])
def test_changes_are_counted_alike_in_a_source_of_any_size(root, monkeypatch, items_at_once):
    monkeypatch.setattr("mircaps_core.folder.changes._ITEMS_AT_ONCE", items_at_once)
    add_street("in", count=6)
    write("in", {f"labels/p{number}.txt": PERSON + CAR + yolo_row(0, (40, 40, 9, 9)) for number in (1, 2, 3)})

    changes = relabel(PERSON).changes

    assert (changes.added, changes.set_aside) == ({"boxes": 3}, 1)
    assert changes.removed == {"boxes": 1, "region captions": 1}


@pytest.mark.parametrize("row", [yolo_row(0, (40, 40, 24, 16)), yolo_row(1, (8, 8, 24, 16)), ""])
def test_a_box_that_moves_far_or_changes_class_gets_its_captions_back_when_it_returns(root, row):
    add_street("in", count=1)
    before = said(root)

    summary = relabel(row + PERSON)

    assert list(said(root).values()) == [["The person of p0."]]
    assert (summary.changes.set_aside, summary.region_captions) == (1, 1)
    assert "The red car of p0." in (aside := root / "datasets/14_street/unmatched_captions.csv").read_text()
    mircaps.clean()
    relabel(PERSON + yolo_row(0, (8, 9, 24, 16)))
    assert said(root) == before
    assert not aside.exists()


def test_small_steps_do_not_walk_a_caption_to_another_place(root):
    add_street("in", count=1)

    for x in range(12, 30, 4):
        relabel(yolo_row(0, (x, 8, 24, 16)) + PERSON)

    assert "car" not in by_category(root)


def test_overlapping_boxes_of_one_class_keep_their_own_captions(root):
    places = [(10 + 3 * number, 8, 24, 40) for number in range(5)]
    write("in", {"p0.jpg": jpeg(0), "p0.txt": "".join(yolo_row(0, each) for each in places), "classes.txt": "person"})
    write(".", {"r.csv": "file_name,box_index,caption\n" + "".join(f"p0.jpg,{n},Person {n}.\n" for n in range(5))})
    mircaps.add("in", "street", region_captions="r.csv")

    write("in", {"p0.txt": "".join(yolo_row(0, (x + 1, y, w, h)) for x, y, w, h in reversed(places))})
    mircaps.add("in", "street", region_captions="r.csv")

    found = sorted((row["bbox"][0], row["captions"]) for row in live(root, "region").values())
    assert found == [(11 + 3 * number, [f"Person {number}."]) for number in range(5)]


@pytest.mark.parametrize("with_path", [True, False])
def test_a_file_that_counts_by_the_old_order_leaves_its_captions_on_their_regions(root, with_path):
    add_street("in", count=2)
    before = said(root)
    relabel(PERSON + CAR)
    path, file = "in" if with_path else None, root.parent / "in/regions.csv"

    assert not mircaps.add(path, "street", region_captions=file).changes
    file.write_text(file.read_text().replace("The red car of p0", "The blue car of p0"))
    mircaps.add(path, "street", region_captions=file)
    assert said(root) == before | {region(root, "street/p0", "car"): ["The blue car of p0."]}

    file.write_text("file_name,box_index,caption\np0.jpg,0,The person of p0.\np0.jpg,1,A new car.")
    mircaps.add(path, "street", region_captions=file)
    assert said(root) == before | {region(root, "street/p0", "car"): ["A new car."]}


def test_a_deleted_label_row_shifts_no_caption(root):
    add_street("in", count=1)

    relabel(PERSON, region_captions="in/regions.csv")

    assert by_category(root) == {"person": ["The person of p0."]}


def test_a_corrected_index_moves_the_caption(root):
    add_street("in", count=1)
    write("in", {"regions.csv": "file_name,box_index,caption\np0.jpg,1,The red car of p0."})

    mircaps.add("in", "street", region_captions="in/regions.csv")

    assert by_category(root) == {"person": ["The red car of p0."]}


@pytest.mark.parametrize("replace", [False, True])
def test_an_images_own_licence_and_credit_outlast_the_options(root, replace):
    write(".", {"facts.csv": "file_name,license,attribution\np0.jpg,CC-BY-NC-4.0,A stranger"})
    mircaps.add(street("in", count=2), "street", metadata="facts.csv", license="MIT")

    mircaps.add("in", "street", license="CC-BY-4.0", attribution="Us", replace=replace)

    found = {key: (row["license"], row["attribution"]) for key, row in live(root, "image").items()}
    assert found == {"street/p0": ("CC-BY-NC-4.0", "A stranger"), "street/p1": ("CC-BY-4.0", "Us")}


def test_facts_of_two_metadata_files_add_up(root):
    write(".", {"a.csv": "file_name,camera\np0.jpg,north", "b.csv": "file_name,weather\np0.jpg,rain"})
    mircaps.add(street("in", count=1), "street", metadata="a.csv")

    mircaps.add("in", "street", metadata="b.csv")

    assert live(root, "image")["street/p0"]["metadata"] == '{"camera": "north", "weather": "rain"}'


def test_a_source_remembers_its_map_and_a_new_one_overrides(root):
    write(street("in", count=1), {"classes.txt": "capacete\ndefault\n"})
    mircaps.add("in", "street", class_map={"capacete": "helmet", "1": ""})

    def categories():
        return [row["objects"]["category"] for _, row in sorted(live(root, "image").items())]

    mircaps.add("in", "street", captions="in/captions.csv")
    assert categories() == [["helmet"]]
    mircaps.add(write(street("more", 1, 5, "q"), {"classes.txt": "bus\ncapacete\n"}), "street")
    assert categories() == [["helmet"], ["bus", "helmet"]]
    mircaps.add("in", "street", class_map={"default": "vest"})
    assert categories()[0] == ["helmet", "vest"]


def test_a_source_remembers_where_its_labels_are_and_how_a_file_is_read(root):
    write(street("in", count=1), {"c.csv": "foto,legenda\np0.jpg,Uma rua."})
    write("better", {"p0.txt": PERSON, "classes.txt": "car\nperson"})
    mircaps.add("in", "street", labels="better", captions="in/c.csv", columns={"image": "foto", "caption": "legenda"})

    summary = mircaps.add("in", "street", captions="in/c.csv")

    assert not summary.changes
    assert "--labels" in str(summary)


@pytest.mark.parametrize("path", ["in", None])
def test_files_of_one_name_add_up_and_an_empty_one_takes_nothing(root, path):
    mircaps.add(street("in", count=2), "street")
    header = "file_name,caption\n"
    write(".", {"1/c.csv": header + "p0.jpg,First week.", "2/c.csv": header + "p1.jpg,Second week.", "3/c.csv": header})
    header = "file_name,box_index,caption\n"
    write(".", {"1/r.csv": header + "p0.jpg,0,A car.", "2/r.csv": header + "p0.jpg,1,A man.", "3/r.csv": header})

    for week in "123":
        mircaps.add(path, "street", captions=f"{week}/c.csv", region_captions=f"{week}/r.csv", index_from=0)

    assert said(root, "image") == {"street/p0": ["First week."], "street/p1": ["Second week."]}
    assert by_category(root) == {"car": ["A car."], "person": ["A man."]}


def test_a_reused_file_name_displaces_no_photo_unless_asked(root):
    for seed in (1, 2):
        mircaps.add(write("card", {"IMG_0001.jpg": jpeg(seed)}), "cam")
    mircaps.clean()

    def stored():
        return {key: open(row["image"]["path"], "rb").read() for key, row in live(root, "image").items()}

    both = stored()
    assert (both["cam/IMG_0001"], set(both.values())) == (jpeg(1), {jpeg(1), jpeg(2)})
    assert not mircaps.add("card", "cam").changes
    mircaps.add(write("card", {"IMG_0001.jpg": jpeg(3)}), "cam", replace=True)
    assert list(stored().values()) == [jpeg(3)]


def test_a_reused_file_name_does_not_inherit_the_old_photos_caption(root):
    def captions_after(seed, text):
        write(".", {"card/IMG_1.jpg": jpeg(seed), "c.csv": f"file_name,caption\nIMG_1.jpg,{text}"})
        mircaps.add("card", "cam", captions="c.csv")
        return [captions for _, captions in sorted(said(root, "image").items())]

    assert captions_after(1, "A dog.") == [["A dog."]]
    assert captions_after(2, "A dog.") == [["A dog."], []]
    assert captions_after(2, "A cat.") == [["A dog."], ["A cat."]]


def test_a_class_keeps_its_id_for_good(root):
    for name, seed in (("zebra", 0), ("ant", 5)):
        mircaps.add(write(street(name, 1, seed), {"classes.txt": f"{name}\nperson"}), name[0])
    mircaps.remove("z")
    mircaps.clean()

    assert read_folder(root).manifest.class_names[15:] == ["zebra", "ant"]
    assert (root / "datasets/15_a/labels/p0.txt").read_text().startswith("16 ")
    assert (root / "datasets/15_a/classes.txt").read_text().split()[16] == "ant"


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_dry_run_says_what_the_command_then_does_and_changes_no_file(root):
    first = add_street("in", count=2, dry_run=True)
    assert [path.name for path in root.parent.iterdir()] == ["in"]
    assert first.changes == add_street("in", count=2).changes
    street("in", count=3)
    write("in", {"labels/p0.txt": PERSON})
    before = files(root)

    tried = mircaps.add("in", "street", captions="in/captions.csv", dry_run=True)

    assert files(root) == before
    assert str(tried).splitlines()[-1].startswith("Would add 1 image, 2 boxes, 1 caption and 1 grounded caption.")
    assert tried.changes == mircaps.add("in", "street", captions="in/captions.csv").changes
