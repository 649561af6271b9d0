import io
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mircaps_assess import assess
from mircaps_assess.clip.stage import SCORES
from mircaps_assess.report.outputs import CLIP_SCORES
from mircaps_assess.view import view
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.store import read_folder
from mircaps_fetch import add
from tests.assess.view.folders import ODD_ID, ask, found, get
from tests.builders import add_street, encoded, is_red, make_image, write


@pytest.mark.parametrize(
    ("query", "total"),
    [
        ({}, 15),
        ({"source": "harbour"}, 3),
        ({"source": ["harbour", "street"]}, 15),
        ({"source": "absent"}, 0),
        ({"category": "person"}, 13),
        ({"category": ["car", "watercraft"]}, 13),
        ({"category": "person", "domain": "cctv"}, 1),
        ({"license": "unknown"}, 3),
        ({"license": "commercial"}, 12),
        ({"has": "masks"}, 1),
        ({"has": "no caption"}, 1),
        ({"has": "no box"}, 1),
        ({"has": "region captions"}, 12),
        ({"high": 0.15}, 3),
        ({"low": 0.1, "high": 0.2}, 3),
        ({"low": 0}, 12),
        ({"q": "red"}, 13),
        ({"q": "red", "source": "harbour"}, 1),
        ({"q": "red person"}, 0),
        ({"q": "???"}, 0),
    ],
)
def test_filters_leave_the_images_that_pass_them_all(viewer, query, total):
    assert len(set(found(viewer, **query))) == get(viewer, "grid", **query)["total"] == total


def test_a_filters_counts_follow_the_other_filters(viewer, town):
    counts = get(viewer, "grid", source="harbour")["counts"]

    assert counts["source"] == {"harbour": 3, "street": 12}
    assert counts["category"] == {"person": 1, "watercraft": 1, "<i>buoy</i>": 1, "car": 0}
    for split, rows in read_folder(town).manifest.row_counts("image").items():
        assert [card["split"] for card in get(viewer, "grid", split=split)["cards"]] == [split] * rows


def test_a_card_shows_the_caption_that_matched_even_a_regions(viewer):
    (card,) = get(viewer, "grid", q='person "p1"')["cards"]

    assert (card["image_id"], card["caption"]) == ("street/p1", "The person of p1.")


def test_any_row_is_found_by_its_id_or_file_name(viewer):
    region_id = get(viewer, "details", id="street/p3")["objects"][0]["region_id"]

    assert found(viewer, q=region_id) == found(viewer, q="street/p3") == found(viewer, q="p3.jpg") == ["street/p3"]


def test_orders_put_images_without_a_score_last(viewer):
    assert found(viewer, order="lowest")[:12] == [f"street/p{number}" for number in range(12)]
    assert found(viewer, order="highest")[:2] == ["street/p11", "street/p10"]
    assert found(viewer, order="objects")[-1] == "harbour/empty"
    assert found(viewer, order="id") == sorted(found(viewer))


def test_details_link_each_phrase_to_its_objects(viewer):
    details = get(viewer, "details", id="street/p2")

    linked = [phrase for phrase in details["grounded"][0]["phrases"] if phrase["objects"]]
    assert {details["objects"][phrase["objects"][0]]["category"] for phrase in linked} == {"car", "person"}
    assert all(details["objects"][phrase["objects"][0]]["category"] in phrase["text"] for phrase in linked)
    assert [each["captions"][0]["text"] for each in details["objects"]] == ["The red car of p2.", "The person of p2."]


def test_clip_scores_of_assess_are_offered_until_the_rows_change(tmp_path, root):
    add_street(tmp_path / "a", count=3)
    with view(browser=False) as viewer:
        assert get(viewer, "grid")["scores"] == {}
        rows = [{"image_id": f"street/p{n}", "caption": f"A street called p{n}.", "score": 30 - n} for n in range(3)]
        pq.write_table(
            pa.Table.from_pylist(rows, SCORES), assess(quality=False, clip=False).report.with_name(CLIP_SCORES)
        )

        assert found(viewer, order="lowest", score="clip", high=29) == ["street/p2", "street/p1"]
        assert get(viewer, "details", id="street/p1")["captions"][0]["clip"] == 29
        add_street(tmp_path / "b", "more", count=1, first_seed=50)
        assert get(viewer, "grid")["scores"] == {}


def test_it_follows_other_commands_and_stops_serving_what_was_removed(tmp_path, root):
    add_street(tmp_path / "a", count=2)
    with view(browser=False) as viewer:
        add_street(tmp_path / "b", "lane", count=1, first_seed=50)
        remove("street")
        assert ask(viewer, "image", id="street/p0")[0] == 404
        clean()
        assert found(viewer, q="car") == ["lane/p0"]


def test_an_image_is_served_upright_and_without_its_exif(tmp_path, root):
    exif = Image.Exif()
    exif[274], exif[315] = 6, "Somebody's name"
    add(write(tmp_path / "in", {"a.jpg": encoded(make_image(0, (1200, 600), red=(0, 0, 300, 300)), exif=exif)}), "own")
    with view(browser=False) as viewer:
        data, small = (ask(viewer, "image", id="own/a", **size)[1] for size in ({}, {"small": 1}))

    served = Image.open(io.BytesIO(data))
    assert (served.size, Image.open(io.BytesIO(small)).size) == ((600, 1200), (240, 480))
    assert is_red(served.crop((300, 0, 600, 300)))
    assert b"Somebody" not in data


def test_it_serves_nothing_but_the_datasets_images(town, tmp_path):
    root = shutil.copytree(town, tmp_path / "copy")
    secret = write(tmp_path, {"secret.jpg": encoded(make_image(1))}) / "secret.jpg"
    link = read_folder(root).images_dir("street") / "p0.jpg"
    link.unlink()
    link.symlink_to(secret)
    link.with_name("p1.jpg").write_bytes(b"damaged")
    with view(root, browser=False) as viewer:
        assert ask(viewer, "image", id=ODD_ID)[0] == 200
        assert ask(viewer, "image", id="street/p0")[0] == 403
        assert ask(viewer, "image", id="street/p1") == (404, b"p1.jpg is missing or damaged. Run: mircaps verify")
        for name in (str(secret), "../secret.jpg", "street/../../../secret", "manifest.json", "%2e%2e/secret.jpg"):
            assert ask(viewer, "image", id=name)[0] == ask(viewer, name)[0] == 404


def test_it_answers_only_at_its_own_address(viewer):
    port = urlsplit(viewer.url).port

    for host in (f"rebound.example:{port}", f"127.0.0.1.example:{port}", "localhost.example", ""):
        assert ask(viewer, "grid", headers={"Host": host})[0] == 403
    for path in ("/", "/grid", "//grid", "/wrong-key/grid"):
        assert ask(viewer, path, whole_path=True)[0] == 403
    assert ask(viewer, "grid", headers={"Host": "localhost:9000"})[0] == 200, "an SSH tunnel changes the port"


@pytest.mark.parametrize("query", [{"page": "x"}, {"low": "nan"}, {"q": "a" * 501}])
def test_a_bad_query_is_refused(viewer, query):
    assert ask(viewer, "grid", **query)[0] == 400


def test_a_taken_port_is_named(viewer, town):
    with pytest.raises(MircapsError, match="it is taken"):
        view(town, port=urlsplit(viewer.url).port, browser=False)


def test_the_command_prints_its_address_and_ends_on_ctrl_c(town):
    command = [sys.executable, "-m", "mircaps_cli", "view", "--no-browser", "--root", town]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        try:
            assert len(found(SimpleNamespace(url=process.stdout.readline().split()[-1]))) == 15
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0
