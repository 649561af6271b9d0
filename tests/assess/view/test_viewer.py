import io
import shlex
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from PIL import Image
from typer.testing import CliRunner

import mircaps
from mircaps_assess.view import view
from mircaps_assess.view.cards import PAGE_SIZES
from mircaps_cli.main import app
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.store import Folder, read_folder
from mircaps_fetch import add
from tests.assess.view.folders import ODD_ID, ask, found, get, store_clip_scores
from tests.builders import add_street, encoded, is_red, jpeg, make_image, write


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
        ({"q": "boats"}, 0),
        ({"q": "runn"}, 0),
        ({"q": "runn", "typing": 1}, 1),
        ({"q": "p1", "typing": 1}, 1),
        ({"q": "watercraft"}, 1),
        ({"q": "011"}, 1),
        ({"of": "regions"}, 27),
        ({"of": "regions", "category": "person"}, 13),
        ({"of": "regions", "domain": "cctv", "has": "no caption"}, 3),
        ({"of": "regions", "q": "red"}, 12),
        ({"of": "regions", "high": 0.15}, 3),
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
    assert card["opens"] == get(viewer, "details", id="street/p1")["objects"][1]["region_id"]


def test_a_card_has_a_score_only_beside_the_caption_that_has_it(viewer):
    lowest, plain = (get(viewer, "grid", source="street", order=order)["cards"][0] for order in ("lowest", "id"))

    assert (lowest["caption"], lowest["score"]) == ("The person of p0.", 0.05)
    assert (plain["caption"], plain["score"]) == ("A street called p0.", None)


def test_regions_are_counted_by_their_images_facets_and_their_own(viewer):
    counts = get(viewer, "grid", of="regions", category="person")["counts"]

    assert counts["source"] == {"harbour": 1, "street": 12}
    assert counts["category"] == {"person": 13, "watercraft": 1, "<i>buoy</i>": 1, "car": 12}


@pytest.mark.parametrize("order", ["", "id", "objects", "lowest", "smallest"])
def test_the_pages_hold_each_region_once_in_one_order(viewer, monkeypatch, order):
    everything = found(viewer, of="regions", order=order)
    monkeypatch.setitem(PAGE_SIZES, "regions", 5)

    assert [each for page in range(1, 7) for each in found(viewer, of="regions", order=order, page=page)] == everything
    assert sorted(everything) == get(viewer, "ids", of="regions")


def test_a_crop_shows_its_window(viewer):
    crop = ask(viewer, "image", id="street/p0", size="crop", window=f"{10 / 96},{10 / 64},{30 / 96},{20 / 64}")[1]

    assert Image.open(io.BytesIO(crop)).size == (224, 112)
    assert is_red(Image.open(io.BytesIO(crop)))
    assert ask(viewer, "image", id="street/p0", window="0,0,0,1")[0] == 400


@pytest.mark.parametrize(
    ("chosen", "images", "regions"),
    [
        ({"sources": "harbour"}, 3, 3),
        ({"categories": "car", "license": "commercial"}, 12, 12),
        ({"ids": ["street/p1", "harbour/empty"]}, 2, 2),
        ({"min_score": 0.58}, 12, 13),
    ],
)
def test_it_shows_only_what_the_command_chose(town, chosen, images, regions):
    with view(town, browser=False, **chosen) as viewer:
        assert (len(found(viewer)), len(found(viewer, of="regions"))) == (images, regions)
        assert get(viewer, "ids", q="person p0") == ["street/p0"] * ("categories" in chosen)


@pytest.mark.parametrize(
    "query",
    [
        {"source": "street", "split": ["train", "test"]},
        {"category": ["watercraft", "<i>buoy</i>"], "domain": ["cctv", "general"]},
        {"q": "p3"},
        {"of": "regions", "high": 0.15},
    ],
)
def test_the_command_and_the_call_choose_what_is_shown(town, viewer, query, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown, said = get(viewer, "ids", **query), get(viewer, "commands", **query)
    (tmp_path / "ids.txt").write_text("\n".join(shown))

    loaded = eval(said["python"], {"mircaps": mircaps})
    done = CliRunner().invoke(app, shlex.split(said["command"])[1:])

    splits = loaded.values() if isinstance(loaded, dict) else [loaded]
    assert sorted(each for rows in splits for each in rows["region_id" if "of" in query else "image_id"]) == shown
    assert done.exit_code == 0, done.output
    assert len(list(tmp_path.glob("exported/**/*.jpg"))) == len(shown)


def test_the_call_for_regions_without_a_caption_loads_their_images(viewer):
    said = get(viewer, "commands", of="regions", category="watercraft")

    loaded = eval(said["python"], {"mircaps": mircaps})

    assert [each for rows in loaded.values() for each in rows["image_id"]] == ["harbour/boat"]


def test_the_command_says_that_export_leaves_leaks_out(tmp_path, root):
    for split in ("train", "test"):
        files = {f"{split}/a.png": encoded(make_image(0), "PNG")}
        add(write(tmp_path / f"with-{split}", files), f"with_{split}", keep_splits=True)
    with view(browser=False, read_only=True) as server:
        assert "leaves out the 1 with a near-duplicate" in get(server, "commands")["note"]
        assert "leaves out" not in get(server, "commands", split="train")["note"]


def test_commercial_leaves_out_the_open_copy_of_a_restricted_image_as_commands_do(tmp_path, root):
    add(write(tmp_path / "open", {"copy.jpg": jpeg(0), "other.jpg": jpeg(1)}), "open", license="CC-BY-4.0")
    with view(browser=False) as server:
        assert get(server, "ids", license="commercial") == ["open/copy", "open/other"]
        add(write(tmp_path / "closed", {"a.jpg": jpeg(0)}), "closed", license="CC-BY-NC-4.0")

        assert get(server, "ids", license="commercial") == ["open/other"]
    with view(browser=False, license="commercial") as server:
        assert found(server) == list(mircaps.load_dataset("image", "all", license="commercial")["image_id"])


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


def test_clip_scores_stay_when_other_rows_change(tmp_path, root):
    add_street(tmp_path / "a", count=3)
    with view(browser=False) as viewer:
        assert get(viewer, "grid")["scores"] == {}
        store_clip_scores(root, {(f"street/p{n}", f"A street called p{n}."): 30 - n for n in range(3)})

        assert found(viewer, order="lowest", score="clip", high=29) == ["street/p2", "street/p1"]
        assert get(viewer, "details", id="street/p1")["captions"][0]["clip"] == 29
        assert b"<body data-served" in ask(viewer, "report")[1]
        mircaps.edit([{"id": "street/p2", "field": "drop"}])
        assert found(viewer, order="lowest", score="clip", high=29) == ["street/p1"]
        mircaps.edit([{"id": "street/p1", "field": "caption", "old": "A street called p1.", "new": "A lane."}])
        assert found(viewer, order="lowest", score="clip", high=29) == []


def test_clip_scores_show_where_no_box_has_a_caption(tmp_path, root):
    mircaps.add(write(tmp_path / "a", {"p0.jpg": jpeg(0), "p0.caption": "A street."}), "street")
    store_clip_scores(root, {("street/p0", "A street."): 30})

    with view(browser=False) as viewer:
        assert found(viewer, order="lowest", score="clip", high=31) == ["street/p0"]


def test_a_change_makes_it_read_only_the_new_shards(tmp_path, root, monkeypatch):
    add_street(tmp_path / "a", count=2)
    with view(browser=False) as viewer:
        found(viewer, q="car")
        add_street(tmp_path / "b", "lane", count=1, first_seed=50)
        paths, parquet = [], Folder.parquet
        monkeypatch.setattr(Folder, "parquet", lambda *given: (paths.append(given[1].path), parquet(*given))[1])

        assert len(found(viewer, q="car")) == 3

    shards = [path for path in paths if path.startswith("shards/")]
    assert shards
    assert all("lane" in path for path in shards)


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
        data, small = (ask(viewer, "image", id="own/a", **size)[1] for size in ({}, {"size": "card"}))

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
