import json
import os
import re

import pytest

from mircaps_assess.view import save_html
from mircaps_core.errors import MircapsError
from tests.builders import add_street, mircaps


def saved_ids(path):
    data = json.loads(re.search(r'id="page-data">(.*?)</script>', path.read_text())[1])
    return [entry["card"]["image_id"] for entry in data["entries"]]


def test_the_seed_chooses_the_sample_and_no_path_is_in_it(town, tmp_path):
    one, same, other = (save_html(tmp_path / f"{n}.html", town, sample=5, seed=n // 2).path for n in range(3))

    assert one.read_bytes() == same.read_bytes()
    assert len(saved_ids(one)) == 5
    assert saved_ids(one) != saved_ids(other)
    assert str(town) not in one.read_text()


def test_the_page_does_not_depend_on_when_the_files_were_written(tmp_path, root):
    add_street(tmp_path / "a", count=1, license="CC0-1.0")
    before = save_html("a.html").path.read_bytes()
    os.utime(next(root.glob("datasets/*/images/*")), (0, 0))

    assert save_html("a.html").path.read_bytes() == before


def test_the_command_saves_what_passes_its_filters(town, tmp_path):
    done = mircaps("view", "--html", tmp_path / "a.html", "--category", "car", "--search", "p3", "--root", town)

    assert "Saved 1 of 1 image " in done.stdout
    assert saved_ids(tmp_path / "a.html") == ["street/p3"]


def test_restricted_images_and_their_copies_stay_out_unless_asked_for(tmp_path, root):
    add_street(tmp_path / "a", "closed", count=2, license="CC-BY-NC-4.0")
    add_street(tmp_path / "b", "own", count=3, license="CC0-1.0")
    add_street(tmp_path / "c", "unstated", count=1, first_seed=50)

    saved = save_html("a.html")

    assert (saved_ids(saved.path), saved.withheld) == (["own/p2"], 5)
    assert save_html("a.html", include_restricted=True).images == 6
    with pytest.raises(MircapsError, match="--include-restricted"):
        save_html("a.html", sources="closed")


def test_only_a_saved_page_is_overwritten(town, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Mine.")

    with pytest.raises(MircapsError, match="left alone"):
        save_html(notes, town)
    save_html(tmp_path / "a.html", town, sample=1)

    assert notes.read_text() == "Mine."
    assert len(saved_ids(save_html(tmp_path / "a.html", town, sample=2).path)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": "stret"}, "harbour, street"),
        ({"search": "zebra"}, "No image passes"),
        ({"sample": 1001}, "at most 1,000"),
    ],
)
def test_a_hopeless_choice_is_explained(town, tmp_path, options, message):
    with pytest.raises(MircapsError, match=message):
        save_html(tmp_path / "a.html", town, **options)
