"""Nobody has seen how the release is packed, so any reasonable packing gives the same dataset."""

import os

import pytest

from mircaps_core.catalogue import CATALOGUE, IN_PAPER
from mircaps_fetch import FetchIncomplete, check_sources, fetch
from mircaps_fetch.release.finding import RECORD, by_owner
from mircaps_fetch.tree import Member
from tests.builders import write
from tests.standins import sources
from tests.standins.hosts_sites import ROBOFLOW_KEY
from tests.standins.sources import offer_release, release_files, rightly_joined, stored, tarred, zipped

pytestmark = pytest.mark.usefixtures("world")

PPE, FOREST = release_files(sources.ppe()), release_files(sources.forest_fire())
BALLAST = {"MIRCaps/datasets/6_Forest_Fire/images/large.jpg": os.urandom(400_000)}


def below(files, parts, keep=lambda _name: True):
    return {name.split("/", parts)[parts]: data for name, data in files.items() if keep(name)}


def is_table(name):
    return name.endswith(".csv")


PACKINGS = {
    "one zip": {"MIRCaps.zip": zipped(PPE | FOREST), "README.md": b"# MIRCaps"},
    "one tar": {"release.tar.gz": tarred(PPE | FOREST)},
    "a zip each": {"12_PPE.zip": zipped(below(PPE, 2)), "6_Forest_Fire.zip": zipped(below(FOREST, 2))},
    "no top folder": {"MIRCaps-12_ppe.zip": zipped(below(PPE, 3))},
    "zips in a zip": {"data.zip": zipped({"datasets/12_PPE.zip": zipped(below(PPE, 3))})},
    "loose tables": below(PPE, 3, is_table) | {"images.zip": zipped(below(PPE, 1, lambda name: not is_table(name)))},
    "a zip for each kind": {
        "captions.zip": zipped(below(PPE, 3, is_table)),
        "PPE_images.zip": zipped(below(PPE, 4, lambda name: "/images/" in name)),
        "PPE_labels.zip": zipped(below(PPE, 4, lambda name: "/labels/" in name)),
    },
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("on_disk", [False, True])
def test_any_packing_gives_the_same_source(world, root, tmp_path, packing, on_disk):
    world.offer(RECORD, PACKINGS[packing] | {"code.zip": b"never opened"})
    copy = write(tmp_path / "copy", PACKINGS[packing]) if on_disk else None

    holdings = fetch("ppe", release=copy).outcomes["ppe"].holdings

    assert (holdings.images, holdings.captions, rightly_joined(root)) == (2, 4, 3)
    assert not world.asked("zenodo.org" if on_disk else "code.zip")
    left = [path.name for path in (root / "downloads").rglob("*.*") if path.suffix != ".json"]
    assert left == (["release.tar.gz"] if (packing, on_disk) == ("one tar", False) else [])


@pytest.mark.parametrize("packing", ["one zip", "one tar", "no top folder", "zips in a zip"])
def test_the_release_may_be_one_archive_on_disk(root, tmp_path, packing):
    archive = write(tmp_path, PACKINGS[packing]) / next(iter(PACKINGS[packing]))
    fetch("ppe", release=archive)
    assert rightly_joined(root) == 3 and archive.exists()


def test_only_the_chosen_source_is_read_out_of_a_shared_zip(world):
    offer_release(world, PPE, FOREST, BALLAST)
    fetch("ppe")
    assert world.file_bytes < 40_000


@pytest.mark.parametrize("upstream", [False, True])
def test_labels_that_lie_between_the_images_cost_few_of_zenodos_requests(world, upstream):
    shots = [sources.shot(f"p{number}", [(0, "fire")]) for number in range(150)]
    mini = sources.Miniature("forest_fire", shots, sources.forest_fire().files)
    mini.files = dict.fromkeys(mini.files, zipped(sources.yolo_files(shots, "{kind}", ("",))))
    mini.offer(world), offer_release(world, release_files(mini))

    assert fetch("forest_fire", upstream=upstream).outcomes["forest_fire"].holdings.region_captions == 300
    assert len(world.asked("zenodo.org")) < (35 if upstream else 12)


def test_a_shared_archive_that_had_to_be_fetched_whole_stays_until_its_last_source_is_in(world, root):
    world.ranges = False
    offer_release(world, PPE, FOREST)

    assert "also hold forest_fire" in fetch("ppe").notes[0]
    world.reset_counters()
    fetch("forest_fire")

    assert world.file_bytes == 0 and not (root / "downloads").exists()


def test_upstream_leaves_the_releases_images_on_zenodo(world):
    sources.forest_fire().offer(world)
    world.offer(RECORD, {"6_Forest_Fire.zip": zipped(FOREST | BALLAST)})
    fetch("forest_fire", upstream=True)
    assert world.file_bytes < 60_000


def test_a_release_without_a_sources_images_sends_us_to_its_host(world, root):
    mini = sources.hardhat_vest()
    mini.offer(world), offer_release(world, release_files(mini, images=False))
    assert fetch("hardhat_vest").outcomes["hardhat_vest"].holdings.images == 2
    assert world.asked("kaggle")


def test_names_belong_to_the_source_that_they_spell():
    for name, facts in CATALOGUE.items():
        paths = [f"x/{facts.folder}/images/1.jpg", f"{facts.folder.lower()}_global_captions.csv", f"{facts.folder}.zip"]
        assert list(by_owner(Member(path, 0, "", "") for path in paths)) == [name]
    strangers = ["cubes/a.jpg", "code/ppe/a.jpg", "12_PPE/crops/a.jpg", "ppe_1.jpg", "112_PPE/a.jpg"]
    assert list(by_owner(Member(path, 0, "", "") for path in strangers)) == [None]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"everything.7z": b"7z"}, r"no file like 12_ppe_global_captions\.csv.*everything\.7z.*--release PATH"),
        (
            {"ppe_global_captions_a.csv": b"a", "ppe_global_captions_b.csv": b"b"},
            r"several files.*_a\.csv.*_b\.csv.*--release PATH",
        ),
        (
            {"x.zip": zipped({"a/12_ppe_global_captions.csv": b"a", "b/12_ppe_global_captions.csv": b"bb"})},
            r"several files.*a/12_ppe.*b/12_ppe.*--release PATH",
        ),
        ({"12_ppe_global_captions.csv": b"bild,zeile\na.jpg,A hat.\n"}, r"columns bild, zeile.*--columns"),
    ],
)
def test_what_is_not_understood_is_shown_with_its_remedy(world, files, words):
    world.offer(RECORD, files)
    with pytest.raises(FetchIncomplete, match=words):
        fetch("ppe")
    assert not world.asked("mendeley")


def test_columns_can_be_named(world, root):
    offer_release(world, {name: data.replace(b"image_name,", b"bild,") for name, data in PPE.items()})
    fetch("ppe", columns={"picture": "bild"})
    assert len(stored(root, "ppe", "captions")) == 10


def test_the_check_reports_layout_headers_and_links_without_the_data(world, root, tmp_path):
    minis = [sources.miniature(name) for name in IN_PAPER]
    world.allowance = {"zenodo.org": (60, 60)}
    parts = {f"{CATALOGUE[mini.source].folder}.zip": release_files(mini) for mini in minis}
    parts["6_Forest_Fire.zip"] |= BALLAST
    world.offer(RECORD, {name: zipped(files) for name, files in parts.items()})
    for mini in minis:
        if mini.source != "mcships":
            mini.offer(world)

    report = check_sources(seconds=10)

    assert report.failed == ["mcships"] and not world.refusals
    text = str(report)
    assert "ppe: 12_ppe_global_captions.csv, 12_ppe_region_captions.csv; 2 images, 2 label files" in text
    assert "starts: image_name,box_index,category,caption" in text and "index=boxindex" in text
    assert "needs you" in text and "D-Fire.zip takes a browser" in text
    assert ROBOFLOW_KEY not in text and str(tmp_path.parent) not in text
    assert world.file_bytes < 100_000 and not root.exists()


def test_the_check_names_what_it_cannot_understand_or_list(world):
    world.offer(RECORD, {"12_ppe_global_captions.csv": b"bild,zeile\na.jpg,A hat.\n", "data.tar.gz": tarred(FOREST)})
    report = check_sources(["forest_fire"])
    assert "the release" in report.failed and "data.tar.gz cannot be listed" in str(report)

    world.offer(RECORD, {"12_ppe_global_captions.csv": b"bild,zeile\na.jpg,A hat.\n"})
    assert "not understood: 12_ppe_global_captions.csv has the columns bild, zeile" in str(check_sources(["ppe"]))
