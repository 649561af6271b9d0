import pytest

import mircaps
from mircaps_fetch.ingest import repeats
from tests.builders import jpeg, rows, street, write, yolo_row

UNCHANGED = "No file or option has changed since the last add."


def add(**options):
    return mircaps.add("in", "street", **{"captions": "captions.csv"} | options)


@pytest.fixture
def first(root, monkeypatch):
    monkeypatch.setattr(repeats, "FEWEST_IMAGES", 1)
    write(street("in", count=3), {"images/copy.jpg": jpeg(0, red=(8, 8, 24, 16))})
    write(".", {"captions.csv": "file_name,caption\np0.jpg,A quiet street."})
    return add()


def test_an_unchanged_input_is_summed_up_as_before(root, first):
    report = first.report.read_bytes()

    again = add()

    assert UNCHANGED in again.notes
    assert (again.images, again.new_images, again.counts, again.rows) == (3, 0, first.counts, first.rows)
    assert first.counts and again.report.read_bytes() == report
    assert not again.changes and len(mircaps.log()) == 1


@pytest.mark.parametrize(
    ("files", "options", "changed"),
    [
        ({"in/labels/p1.txt": yolo_row(0, (8, 8, 24, 16))}, {}, "boxes"),
        ({"in/images/p9.jpg": jpeg(9), "in/labels/p9.txt": ""}, {}, "images"),
        ({"captions.csv": "file_name,caption\np0.jpg,A lively street."}, {}, "captions"),
        ({}, {"license": "CC0-1.0"}, "images"),
        ({}, {"class_map": {"car": "truck"}}, "boxes"),
        ({}, {"region_captions": "in/regions.csv"}, "region captions"),
    ],
)
def test_any_other_file_or_option_is_read(root, first, files, options, changed):
    write(".", files)

    changes = add(**options).changes

    assert changed in changes.added | changes.changed | changes.removed


@pytest.mark.parametrize("loss", ["undo", "remove", "takedown", "file"])
def test_what_the_source_has_lost_since_comes_back(root, first, loss):
    before = rows(root, "image")
    if loss == "undo":
        mircaps.undo()
    elif loss == "remove":
        mircaps.remove("street")
    elif loss == "takedown":
        mircaps.exclude("street/p1")
        mircaps.clean()
        add()
        mircaps.exclude("street/p1", undo=True)
    else:
        next(root.glob("datasets/*/images/p1.jpg")).unlink()

    assert UNCHANGED not in add().notes
    assert rows(root, "image") == before


def test_an_export_that_is_added_again_is_recognised_before_its_images_are_read(root, first, monkeypatch):
    mircaps.export("yolo", "exported")
    mircaps.add("exported", "copy")
    monkeypatch.setattr("mircaps_fetch.adding.with_originals", lambda *_: pytest.fail("the images were read"))

    assert UNCHANGED in mircaps.add("exported", "copy").notes
