"""What holds for each source, from its real layout through to `load_dataset`."""

import json

import pytest

from mircaps_core.catalogue import CATALOGUE, IN_PAPER
from mircaps_core.categories import CATEGORIES
from mircaps_core.folder.verify import verify
from mircaps_fetch import fetch
from mircaps_fetch.sources import SOURCES
from mircaps_fetch.sources.declaration import fits
from tests.builders import rows, write
from tests.standins.sources import colour_of, miniature, offer_release, release_files, stored

MINIATURES = {name: miniature(name) for name in SOURCES}


def check_contract(root, names=SOURCES):
    images, boxes = rows(root, "image"), rows(root, "region")
    for name in names:
        mini, released = MINIATURES[name], name in IN_PAPER
        facts, own = CATALOGUE[name], {row["file_name"]: row for row in images if row["source"] == name}
        assert sorted(own) == sorted(shot.name for shot in mini.captioned), name
        for shot in mini.captioned:
            row = own[shot.name]
            assert (root / "datasets" / facts.folder / "images" / shot.name).read_bytes() == shot.data
            assert row["image_id"] == f"{name}/{shot.name.removesuffix('.jpg')}"
            assert len(row["captions"]) == 2 * released
            assert not released or row["captions"][0].lower().endswith(f"{shot.stem.replace(',', ' ')}.".lower()), name
            assert row["objects"]["bbox"] == [list(thing.bbox) for thing in shot.kept], name
            assert row["objects"]["category_id"] == [CATEGORIES.index(thing.category) for thing in shot.kept], name
            assert set(row["objects"]["category"]) <= set(row["labelled_categories"]) <= set(SOURCES[name].categories)
            assert row["domain"] == facts.domain
            assert row["license"] == facts.licence or name == "coco2014"
            assert row["attribution"]
            assert json.loads(row["metadata"]).get("synthetic", False) == facts.synthetic
        captioned = [row for row in boxes if row["source"] == name]
        assert len(captioned) == sum(len(shot.kept) for shot in mini.captioned) * released, name
        for row in captioned:
            colour = colour_of(row["image"])
            assert row["captions"] == [f"This one is {colour}.", f"Its colour is {colour}."], name
        assert not stored(root, name, "unmatched")
    licences = {row["file_name"][-8:]: row["license"] for row in images if row["source"] == "coco2014"}
    assert licences == {"0009.jpg": "CC-BY-NC-SA-2.0", "0025.jpg": "CC-BY-2.0", "1146.jpg": "CC-BY-NC-SA-2.0"}
    assert not verify(root).problems


def test_from_nothing_to_the_whole_dataset(world, root):
    offer_release(world, *map(release_files, MINIATURES.values()))
    for mini in MINIATURES.values():
        mini.offer(world)

    result = fetch(accept_license=True, box_order="upstream")

    assert [outcome.state for outcome in result.outcomes.values()] == ["fetched"] * 13
    check_contract(root, IN_PAPER)
    assert not (root / "downloads").exists()
    unasked = ("mendeley", "figshare", "kaggle", "caltech", "bigdatacup", "zips/train2014", "google.com/uc?")
    assert not [request.url for request in world.requests if any(host in request.url for host in unasked)]
    world.reset_counters()
    assert {outcome.state for outcome in fetch().outcomes.values()} == {"already here"}
    assert not world.requests


def test_every_source_from_its_own_host(world, root):
    offer_release(world, *(release_files(mini, start=1) for mini in MINIATURES.values()))
    for mini in MINIATURES.values():
        mini.offer(world)
    fetch("ppe")
    (by_browser,) = MINIATURES["dfire"].save(root / "downloads" / "dfire")

    fetch(SOURCES, accept_license=True, upstream=True, box_order="upstream")

    check_contract(root)
    assert [path for path in (root / "downloads").rglob("*") if path.is_file()] == [by_browser]
    assert stored(root, "ppe", "images")[0]["original_path"].startswith("20250731-ppe2286y/")


def test_every_source_from_files_on_disk_without_a_request(world, root, tmp_path):
    archives = [path for name, mini in MINIATURES.items() for path in mini.save(tmp_path / "files" / name)]
    for at, path in enumerate(archives):
        if path.parent.name == "od_virat_tiny":
            archives[at] = path.parent  # its zips have no telling names, but their folder has
    for mini in MINIATURES.values():
        write(tmp_path / "copy", release_files(mini))
    before = sorted((tmp_path / "files").rglob("*"))

    fetch(SOURCES, accept_license=True, archives=archives, release=tmp_path / "copy", box_order="upstream")

    check_contract(root)
    assert not world.requests
    assert sorted((tmp_path / "files").rglob("*")) == before


@pytest.mark.parametrize("name", SOURCES)
def test_a_declared_file_is_known_by_its_name_and_by_no_other_source(name):
    for route in SOURCES[name].routes:
        for file in filter(None, (host.file_name for host in route.hosts if "*" not in host.file_name)):
            assert [other for other, source in SOURCES.items() if fits(file, source.archive_names)] == [name]
