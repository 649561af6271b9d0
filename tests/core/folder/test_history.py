import pytest

import mircaps
from mircaps import MircapsError
from tests.builders import add_street, encoded, make_image, rows, write, yolo_row
from tests.changes import change, generate, ground, live, region, said


def state(root):
    labels = {path.name: path.read_text() for path in root.glob("datasets/14_street/*.csv")}
    return [live(root, config) for config in ("image", "region", "grounded")], labels


def test_each_change_is_logged_and_undone_in_turn(root):
    add_street("in", count=2)
    states = []
    for step in (
        lambda: add_street("more", count=1, first_seed=9, prefix="q"),
        lambda: generate(root, use="replace"),
        lambda: mircaps.edit([change("street/p0", "drop")]),
        lambda: mircaps.add(write("in", {"labels/p1.txt": yolo_row(0, (40, 40, 9, 9))}), "street", domain="cctv"),
        lambda: mircaps.remove("street"),
    ):
        states.append(state(root))
        step()
    mircaps.verify(repair=True)
    assert [each.command for each in mircaps.log()] == [
        "remove street",
        "add street",
        "edit",
        "caption",
        "add street",
        "add street",
    ]
    assert mircaps.log()[0].summary.startswith("Took out 2 images, 3 boxes")

    while states:
        assert mircaps.undo().changes
        assert state(root) == states.pop()
        assert mircaps.verify().problems == []

    assert len(rows(root, "region")) == 4
    assert not (root / "edited").exists()


def test_undone_captions_come_back_without_the_model(root):
    add_street("in", count=2)
    generate(root, use="replace")
    before = said(root)
    mircaps.undo()
    mircaps.clean()

    assert generate(root, use="replace") == 0
    assert said(root) == before


def test_a_purge_brings_back_nothing_that_was_undone(root):
    add_street("in", count=1)
    add_street("other", "other", count=1, first_seed=9)
    before = live(root, "grounded")["street/p0"]
    for source in ("street", "other"):
        ground(root, "scenes", source, caption="Wrong.", spans=[], method="model")
    for _ in range(2):
        mircaps.undo()

    assert mircaps.remove("other", purge=True).purged == 1

    assert live(root, "grounded") == {"street/p0": before}


def test_a_command_that_changes_nothing_is_no_commit_and_clean_ends_undoing(root):
    for _ in range(2):
        add_street("in", count=1)
    assert len(mircaps.log()) == 1
    with pytest.raises(MircapsError, match="the last one is 1"):
        mircaps.undo(commit=7)

    mircaps.clean()

    with pytest.raises(MircapsError, match="nothing to undo"):
        mircaps.undo()
    assert len(mircaps.log()) == 1


def test_data_holds_exactly_the_rows_while_a_running_job_keeps_its_files(root):
    add_street("in", count=12)
    stream = mircaps.load_dataset("region", "train", streaming=True)
    count = len(mircaps.load_dataset("region", "train"))

    mircaps.exclude("street/p0")
    mircaps.edit([change(region(root, "street/p1", "car"), "drop")])

    assert len(live(root, "region")) == len(rows(root, "region")) == 21
    assert sum(1 for _ in stream) == count


def test_a_takedown_is_not_undone_but_lifted(root):
    write("in", {"images/copy.jpg": encoded(make_image(0, red=(8, 8, 24, 16)), quality=60), "labels/copy.txt": ""})
    add_street("in", count=2)
    before = state(root)
    assert mircaps.exclude("street/p0").duplicates == ["street/copy"]
    with pytest.raises(MircapsError, match="exclude --undo"):
        mircaps.undo()

    assert mircaps.exclude("street/p0", undo=True).restored == ["street/copy", "street/p0"]

    assert state(root) == before
    assert mircaps.exclude("street/copy").duplicates == ["street/p0"]
    mircaps.clean()
    assert mircaps.exclude("street/copy", undo=True).restored == []
    assert mircaps.verify().problems == []


def test_excluding_a_region_drops_only_that_region(root):
    add_street("in", count=1)
    before, car = state(root), region(root, "street/p0", "car")

    result = mircaps.exclude(car)

    assert (live(root, "image")["street/p0"]["objects"]["category"], result.entries) == (["person"], [])
    mircaps.exclude(car, undo=True)
    assert state(root) == before
