import json
import threading

import pytest
from PIL import Image

import mircaps
from mircaps import MircapsError
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.editing import StaleEdit
from mircaps_core.folder.packing import pending_images
from mircaps_core.folder.store import read_folder
from tests.builders import add_street, is_red, rows, write, yolo_row
from tests.builders import mircaps as command
from tests.changes import change, generate, ground, live, region, said

P0 = "street/p0"


@pytest.fixture
def car(root):
    add_street("in", count=3)
    return region(root, P0, "car")


def everything(root):
    return {config: live(root, config) for config in ("image", "region", "grounded")}


def test_a_file_of_edits_from_the_command_line_and_its_undoing(root, car):
    before, person = everything(root), region(root, P0, "person")
    lines = [
        "id,field,old,new",
        f"{P0},caption,A street called p0.,A ferry leaves the pier.",
        f"{P0},caption,,One more caption.",
        f"{person},caption,The person of p0.,",
        f"{car},bbox,,9 8 22 16",
        f"{person},category,,Boat",
        f"{P0},tag,,night",
        f"{P0},region,,traffic light 70 2 8 12",
        "street/p2,drop,,",
    ]
    write(".", {"edits.csv": "\n".join(lines)})

    tried, result, again = (command("edit", "edits.csv", *more) for more in (["--dry-run"], [], []))

    row = rows(root, "image")[0]
    assert (row["captions"], row["tags"]) == (["A ferry leaves the pier.", "One more caption."], ["night"])
    assert {info["origin"] for info in row["caption_info"]} == {"human"}
    assert row["objects"]["category"] == ["car", "watercraft", "traffic light"]
    assert row["objects"]["region_id"][:2] == [car, person]
    assert row["objects"]["origin"] == ["human"] * 3
    assert row["labelled_categories"] == ["car", "person", "traffic light", "watercraft"]
    crop = Image.open(live(root, "region")[car]["image"]["path"])
    assert (crop.size, is_red(crop), live(root, "region")[car]["tags"]) == ((22, 16), True, ["night"])
    assert set(live(root, "image")) == {P0, "street/p1"}
    assert "A ferry leaves" in (root / "datasets/14_street/14_street_global_captions.csv").read_text()
    assert len((root / "datasets/14_street/labels/p0.txt").read_text().splitlines()) == 3
    assert "Would add 1 box and 1 caption." in tried.stdout
    assert "Added 1 box and 1 caption." in result.stdout
    assert again.stdout == "Made 0 edits; 8 had been made before.\nNo row changed.\n"
    assert "edit edits.csv" in command("log", "--limit", 1).stdout
    assert command("undo").returncode == 0
    assert everything(root) == before
    assert mircaps.verify().problems == []


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffMonday\r\n\r\nID;Field;Old;New;Why\r\n{id};Caption;A street called p0.;"One; two.";typo\r\n;;;;\r\n',
        "new\told\tfield\tid\nOne; two.\tA street called p0.\tcaption\t{id}\n",
        '\n{"id": "{id}", "field": "caption", "old": "A street\\u00a0called p0.", "new": "One; two."}\n',
    ],
)
def test_files_as_people_save_them(root, car, content):
    write(".", {"edits.txt": content.replace("{id}", P0)})

    mircaps.edit("edits.txt")

    assert said(root, "image")[P0] == ["One; two."]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{P0},caption,Never said.,New.", "has no caption 'Never said.'"),
        ("street/p9,drop,,", "No image has the id"),
        ("nowhere/p0,drop,,", "No image has the id"),
        (f"{P0}#0123456789abcdef,drop,,", "No region has the id"),
        ("{car},bbox,1 1 5 5,2 2 5 5", "is now at 8 8 24 16"),
        ("{car},category,bus,truck", "is now of the class car"),
        ("{car},bbox,,500 500 5 5", "covers no pixel"),
        ("{car},bbox,,0.1 0.1 0.5 0.5", "covers no pixel"),
        ("{car},bbox,,1 2 nan 4", "is no box"),
        (f"{P0},bbox,,1 1 5 5", "needs the id of a region"),
        (f"{P0},colour,,red", "There is no field"),
        (f"{P0},caption,A street called p0.", "has 3 cells"),
        (f"{P0},caption,,One, two.", "has 5 cells"),
        (f'{P0},caption,,"Never closed', "check its quotes"),
    ],
)
def test_a_bad_line_is_named_and_nothing_changes(root, car, line, message):
    write(".", {"e.csv": f"id,field,old,new\nstreet/p1,tag,,fine\n{line.replace('{car}', car)}\n"})
    manifest = (root / "manifest.json").read_bytes()

    with pytest.raises(MircapsError, match=f"e.csv, line 3.*{message}"):
        mircaps.edit("e.csv")

    assert (root / "manifest.json").read_bytes() == manifest


def test_the_second_of_two_edits_of_one_caption_is_refused(root, car):
    mircaps.edit([change(car, "caption", "The red car of p0.", "Mine.")])

    with pytest.raises(StaleEdit):
        mircaps.edit([change(car, "caption", "The red car of p0.", "Theirs.")])

    mircaps.edit([change(car, "caption", "Mine.", "The red car of p0.")])
    assert live(root, "region")[car]["caption_info"][0]["origin"] == "file:regions.csv"


def test_an_edit_shows_whatever_lies_below_it(root, car):
    generate(root, use="replace")
    mircaps.edit([change(car, "caption", "Generated car.", "Corrected.")])
    assert said(root)[car] == ["Corrected."]

    generate(root, "Better", "replace", "second")
    assert said(root)[car] == ["Better car.", "Corrected."]
    add_street("in", count=3, replace=True)
    mircaps.remove("street")
    mircaps.clean()
    add_street("in", count=3)
    assert said(root)[car] == ["Better car.", "Corrected."]
    mircaps.remove("street", purge=True)
    add_street("in", count=3)
    assert said(root)[car] == ["The red car of p0."]


def test_the_first_text_shows_when_it_is_written_again_over_another_set(root, car):
    mircaps.edit([change(car, "caption", "The red car of p0.", "Mine.")])
    generate(root, use="replace")

    mircaps.edit([change(car, "caption", "Mine.", "The red car of p0.")])

    assert said(root)[car] == ["Generated car.", "The red car of p0."]


@pytest.mark.parametrize("new", ["Better.", ""])
def test_a_correction_that_the_caption_file_has_taken_over_can_be_corrected_again(root, car, new):
    mircaps.edit([change(car, "caption", "The red car of p0.", "Fixed.")])
    write("in", {"regions.csv": "file_name,box_index,caption\np0.jpg,0,Fixed."})
    mircaps.add("in", "street", region_captions="in/regions.csv")

    mircaps.edit([change(car, "caption", "Fixed.", new)])

    assert said(root).get(car, [""]) == [new]


@pytest.mark.parametrize(("field", "there", "back"), [("bbox", "50 40 20 20", "8 8 24 17"), ("category", "bus", "car")])
def test_captions_wait_while_their_box_is_edited_into_something_else(root, car, field, there, back):
    mircaps.edit([change(car, "caption", new="By hand.")])

    assert mircaps.edit([change(car, field, new=there)]).changes.set_aside == 1

    assert said(root)[car] == ["By hand."]
    generate(root)
    assert said(root)[car] == [f"Generated {there if field == 'category' else 'car'}.", "By hand."]
    mircaps.edit([change(car, field, new=back)])
    assert said(root)[car] == ["The red car of p0.", "By hand."]


def test_labels_that_catch_up_with_the_edits_add_no_second_box(root, car):
    edits = [
        change(car, "bbox", new="30 40 20 20"),
        change(car, "caption", new="Moved."),
        change(P0, "region", new="person 1 1 9 30"),
    ]
    (drawn,) = mircaps.edit(edits).new_regions
    before = said(root), set(live(root, "image")[P0]["objects"]["region_id"])
    boxes = [(1, (1, 1.2, 9, 30)), (0, (30, 40, 20, 20)), (1, (60, 20, 16, 40))]
    write("in", {"labels/p0.txt": "".join(yolo_row(*each) for each in boxes)})

    mircaps.add("in", "street")

    assert (said(root), set(live(root, "image")[P0]["objects"]["region_id"])) == before
    assert drawn in before[1]


@pytest.mark.parametrize(
    ("field", "there", "back", "label"),
    [("bbox", "30 40 20 20", "8 8 24 16", (0, (30, 40, 20, 20))), ("category", "person", "car", (1, (8, 8, 24, 16)))],
)
@pytest.mark.parametrize(("shift", "file"), [(0, "in/regions.csv"), (0.5, None)])
def test_captions_return_when_labels_follow_an_edit_and_go_back(root, car, field, there, back, label, shift, file):
    mircaps.edit([change(car, field, new=there)])
    write("in", {"labels/p0.txt": yolo_row(*label), "new.csv": "file_name,box_index,caption\np0.jpg,0,Another thing."})
    mircaps.add("in", "street", region_captions="in/new.csv", index_from=0)
    assert said(root)[car] == ["Another thing."]

    mircaps.edit([change(car, field, new=back)])
    assert car not in said(root)
    mircaps.add(write("in", {"labels/p0.txt": yolo_row(0, (8 + shift, 8, 24, 16))}), "street", region_captions=file)

    assert said(root)[car] == ["The red car of p0."]


def test_a_map_that_comes_and_goes_costs_a_moved_box_no_caption(root, car):
    before = said(root)
    mircaps.edit([change(car, "bbox", new="9 8 24 16")])

    for category in ("vehicle", "car"):
        mircaps.add("in", "street", class_map={"car": category})
        assert said(root) == before


def test_a_dropped_region_is_restored_after_the_labels_have_lost_it(root, car):
    before = said(root)
    mircaps.edit([change(car, "drop")])
    mircaps.add(write("in", {"labels/p0.txt": yolo_row(1, (60, 20, 16, 40))}), "street")

    mircaps.edit([change(car, "restore")])

    assert said(root) == before


def test_a_caption_file_finds_drawn_boxes_and_counts_past_no_dropped_one(root, car):
    edits = [change(car, "drop"), *(change(f"street/p{n}", "region", new="dog 40 2 10 10") for n in (0, 1))]
    drawn = mircaps.edit(edits).new_regions
    before = said(root)
    write(".", {"i.csv": "file_name,box_index,caption\np0.jpg,1,The dog or the person.\np1.jpg,2,A dog."})
    write(".", {"c.csv": "file_name,x,y,width,height,caption\np0.jpg,40,2,10,10,A small dog."})

    mircaps.add(name="street", region_captions=["i.csv", "c.csv"], index_from=0)

    assert said(root) == before | {drawn[0]: ["A small dog."], drawn[1]: ["A dog."]}


def test_a_grounded_caption_keeps_no_words_that_an_edit_took_out(root, car):
    ground(root, "descriptions", brief="A stolen car.", text="A stolen car waits.")
    ground(root, "scenes", caption="A stolen car waits here.", spans=[], method="written")

    mircaps.edit([change(car, "caption", "The red car of p0.", "A parked car.")])

    found = live(root, "grounded")
    assert (found[P0]["method"], found[P0]["objects"]["description"][0]) == ("composed", "A parked car.")
    assert "red car" not in found[P0]["caption"]
    assert found["street/p1"]["caption"] == "A stolen car waits here."
    ground(root, "scenes", caption="Written anew.", spans=[], method="written")
    assert live(root, "grounded")[P0]["caption"] == "Written anew."


@pytest.mark.parametrize("first", ["", "The red car of p0."])
def test_nor_does_it_keep_a_persons_words_once_they_are_taken_back(root, car, first):
    mircaps.edit([change(car, "caption", first, "A stolen car.")])
    ground(root, "scenes", caption="A stolen car waits here.", spans=[], method="written")

    mircaps.edit([change(car, "caption", "A stolen car.", first)])

    assert "stolen" not in live(root, "grounded")[P0]["caption"]
    assert said(root)[car] == ["The red car of p0."]


def test_a_proposed_box_is_accepted_or_rejected_for_good(root, car):
    found = [{"x": x, "y": 45, "width": 10, "height": 12, "category": name} for x, name in ((2, "dog"), (30, "cat"))]
    ground(root, "discoveries", objects=found)
    dog, cat = region(root, P0, "dog"), region(root, P0, "cat")

    mircaps.edit([change(dog, "accept"), change(cat, "drop")])
    ground(root, "discoveries", objects=[found[1] | {"x": 30.5}])

    row = live(root, "image")[P0]
    assert (row["objects"]["region_id"][2:], row["objects"]["origin"][2:]) == ([dog], ["human"])
    assert "dog" in row["labelled_categories"]
    mircaps.edit([change(cat, "restore")])
    assert live(root, "image")[P0]["objects"]["category"][2:] == ["dog", "cat"]


def test_a_dropped_image_stays_out_until_it_is_restored(root, car):
    before = everything(root)
    mircaps.edit([change(P0, "drop")])
    add_street("in", count=3)
    mircaps.clean()
    assert not any(row["image_id"] == P0 for config in everything(root).values() for row in config.values())

    with pytest.raises(MircapsError, match="Restore it first"):
        mircaps.edit([change(car, "tag", new="x")])
    mircaps.edit([change(P0, "restore")])

    assert everything(root) == before
    assert mircaps.verify().problems == []


def test_edits_are_made_and_undone_while_another_command_holds_the_folder(root, car):
    def beside():
        mircaps.edit([change(car, "bbox", new="9 9 22 15"), change(car, "caption", new="Meanwhile.")])
        mircaps.edit([change(P0, "drop")])
        mircaps.undo()

    with writing(root) as folder:
        captions = folder.table("street", "captions")
        folder.set_table("street", "captions", captions[:-1])
        thread = threading.Thread(target=beside)
        thread.start()
        thread.join()
        assert said(root)[car] == ["The red car of p0.", "Meanwhile."]
        changes = commit(folder)

    assert (said(root)[car], changes.removed) == (["The red car of p0.", "Meanwhile."], {"region captions": 1})
    assert [each.command for each in mircaps.log()][:4] == ["a change made in Python", "undo 3", "edit", "edit"]
    mircaps.clean()
    assert mircaps.verify().problems == []


def test_edits_that_were_only_stored_are_packed_by_the_next_reader(root, car):
    summary = mircaps.edit([change(car, "caption", new="Later.")], pack=False)

    assert (summary.changes.added, pending_images(read_folder(root))) == ({"region captions": 1}, [P0])
    assert ["The red car of p0.", "Later."] in [
        row["captions"] for own in mircaps.load_dataset("region").values() for row in own
    ]
    assert (pending_images(read_folder(root)), mircaps.log()[0].number) == ([], summary.commit)


def test_a_misspelt_key_drops_no_caption(root, car):
    write(".", {"e.jsonl": json.dumps({"id": P0, "field": "caption", "old": "A street called p0.", "nwe": "X."})})

    with pytest.raises(MircapsError, match="line 1 has the key 'nwe'"):
        mircaps.edit("e.jsonl")
