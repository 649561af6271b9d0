"""Fetch, publish, and fetch that version into another folder, with the real clients against loopback stand-ins."""

import hashlib
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mircaps_card import publish
from mircaps_core.catalogue import IN_PAPER
from mircaps_core.errors import MircapsError
from mircaps_core.folder.editing import edit
from mircaps_core.folder.files import sha256_of
from mircaps_core.folder.store import read_folder
from mircaps_core.folder.takedown import exclude
from mircaps_core.folder.verify import verify
from mircaps_core.schemas import CONFIGS
from mircaps_fetch import FetchIncomplete, add, fetch
from mircaps_fetch.restoring.grounding import OWN_RESULT_STAYS
from mircaps_fetch.restoring.tables import BOX_LOST, CHANGED, DISPLACED
from tests.builders import coco_json, encoded, jpeg, mircaps, rows, voc_xml, write, yolo_row
from tests.changes import change, live, region
from tests.dataset_card.folders import REPO, add_source, copy_of, ground, ids_in, published_rows
from tests.dataset_card.private_images import SECRET, private_image
from tests.standins.hosts_http import Reply
from tests.standins.sources import SIZE, miniature, offer_release, release_files, rightly_joined, stored

VERSION = f"hf://datasets/{REPO}@v1.0.0"


@pytest.fixture
def theirs(tmp_path):
    return tmp_path / "publisher" / "mircaps"


def fetch_and_publish(world, theirs, *names):
    minis = [miniature(name) for name in names]
    offer_release(world, *map(release_files, minis))
    for mini in minis:
        mini.offer(world)
    fetch(names, accept_license=True, box_order="upstream", root=theirs)
    publish(REPO, "1.0.0", root=theirs)
    world.reset_counters()
    return minis


def everything(root, config):
    """Every row with its split, and with the bytes of its images in place of their paths."""
    folder, found = read_folder(root), []
    for _, shard in folder.manifest.shards(config):
        for row in folder.read(shard.file).to_pylist():
            images = {name: sha256_of(row[name]["path"]) for name in ("image", "context") if name in row}
            found.append(row | images | {"split": shard.split})
    return found


def assert_same(root, theirs):
    for config in CONFIGS:
        assert everything(root, config) == everything(theirs, config), config
    assert not verify(root).problems


def test_all_13_sources_come_back_exactly_and_a_second_run_downloads_nothing(hub, world, root, theirs):
    fetch_and_publish(world, theirs, *IN_PAPER)

    result = fetch(release=VERSION, accept_license=True)

    assert [outcome.state for outcome in result.outcomes.values()] == ["fetched"] * 13
    assert_same(root, theirs)
    assert rightly_joined(root) == rightly_joined(theirs) > 40 and not (root / "downloads").exists()
    assert not [request for request in world.requests if "mendeley" in request.url or "bigdatacup" in request.url]
    assert not [line for line in hub.requests if "resolve" in line and "grounded" in line]
    world.reset_counters()
    hub.requests.clear()
    for release in (VERSION, None):
        assert {outcome.state for outcome in fetch(release=release).outcomes.values()} == {"already here"}
    assert not world.requests and not [line for line in hub.requests if "parquet" in line]


def test_region_captions_find_their_boxes_whatever_the_order_and_losses_are_counted(hub, world, root, theirs, tmp_path):
    (ships,) = fetch_and_publish(world, theirs, "mcships")
    first, second = ships.shots
    kept, moved = second.things
    boxes = [("warship", (1, 1, 5, 5)), (kept.label, kept.bbox)]
    files = {f"JPEGImages/{first.stem}.jpg": jpeg(7, SIZE), f"JPEGImages/{second.stem}.jpg": second.data}
    files |= {f"Annotations/{shot.stem}.xml": voc_xml(boxes, SIZE) for shot in ships.shots}

    with pytest.raises(FetchIncomplete, match="not find 1 of its 2 restricted images") as failure:
        fetch(release=VERSION, accept_license=True, archives=write(tmp_path / "copy", files))

    assert failure.value.result.outcomes["mcships"].summary.counts == {
        CHANGED: 1,
        BOX_LOST: 1,
        "caption kept aside: its box was not restored": 2,
        "caption kept aside: its image was not restored": 4,
    }
    assert rightly_joined(root) == 1 and not world.requests
    assert f"This one is {moved.colour}." in [row["text"] for row in stored(root, "mcships", "unmatched")]
    fetch(release=VERSION)
    assert_same(root, theirs)


def test_open_rows_arrive_when_hosts_are_down_or_terms_are_declined(hub, world, root, theirs):
    fetch_and_publish(world, theirs, "coco2014", "cub", "ppe")
    world.fail(Reply(404))

    with pytest.raises(FetchIncomplete) as failure:
        fetch(release=VERSION)

    states = {name: outcome.state for name, outcome in failure.value.result.outcomes.items()}
    assert states == {"cub": "needs you", "coco2014": "incomplete", "ppe": "fetched"}
    opened = [
        row for row in everything(theirs, "image") if row["license"].startswith("CC-BY-") and "NC" not in row["license"]
    ]
    assert everything(root, "image") == opened and len(opened) == 3
    world.heal()
    fetch(release=VERSION, accept_license=True)
    assert_same(root, theirs)


def test_masks_descriptions_and_written_scenes_come_back(hub, world, root, theirs):
    fetch_and_publish(world, theirs, "mcships", "ppe")
    for source in ("mcships", "ppe"):
        ground(theirs, source)
    publish(REPO, "1.1.0", root=theirs)

    result = fetch(release=f"hf://datasets/{REPO}@v1.1.0", accept_license=True)

    def of(source, folder, config):
        return [row for row in everything(folder, config) if row["source"] == source]

    for config in CONFIGS:
        assert of("ppe", root, config) == of("ppe", theirs, config)
    ours, original = (
        min(of("mcships", folder, "grounded"), key=lambda row: row["image_id"]) for folder in (root, theirs)
    )
    assert (
        ours == original | {"objects": original["objects"] | {"mask": [None], "mask_origin": [None]}}
        and ours["caption"] == "A car waits."
    )
    assert result.outcomes["mcships"].summary.counts == {BOX_LOST: 1}  # the dog that a model found


def test_an_old_version_honours_later_takedowns_and_a_new_one_needs_no_host(hub, world, root, theirs):
    fetch_and_publish(world, theirs, "mcships", "hardhat_vest")
    exclude(["mcships/20180001", "hardhat_vest/000011"], theirs)
    publish(REPO, "1.0.1", root=theirs)

    fetch(release=VERSION, accept_license=True)

    assert_same(root, theirs)
    assert [row["image_id"] for row in everything(root, "image")] == ["hardhat_vest/000010", "mcships/20180002"]
    assert len(list(root.glob("datasets/*/images/*"))) == 2
    world.reset_counters()
    fetch(release=f"hf://datasets/{REPO}")
    assert_same(root, theirs)
    assert not world.requests


def test_own_sources_deep_images_and_leaks_come_back_and_duplicates_stay_restricted(root, theirs, tmp_path):
    add_source(theirs, "private", 100, 2, licence=None)
    add_source(theirs, "mine", 0, 12, files={"images/p0.jpg": copy_of(100)})
    deep = Image.fromarray(np.linspace(0, 60_000, 64 * 96).reshape(64, 96).astype(np.uint16))
    add(write(tmp_path / "thermal", {"t.png": encoded(deep, "PNG")}), "mine", license="CC0-1.0", root=theirs)
    held_out = next(
        row for row in stored(theirs, "mine", "images") if row["split"] != "train" and row["file_name"] != "p0.jpg"
    )
    duplicate = encoded(
        Image.open(io.BytesIO(next(theirs.glob(f"datasets/*mine/images/{held_out['file_name']}")).read_bytes())),
        quality=60,
    )
    add(write(tmp_path / "twins", {"p0.jpg": duplicate}), "unshared", license="CC0-1.0", root=theirs)
    publish(REPO, "1.0.0", include="mine", dry_run=True, out=tmp_path / "staged", root=theirs)

    done = mircaps("fetch", "--release", tmp_path / "staged")

    assert done.returncode == 0 and "1  image not restored" in done.stdout, done.stderr
    for config in CONFIGS:
        wanted = [row for row in everything(theirs, config) if row["source"] == "mine" and row["image_id"] != "mine/p0"]
        assert everything(root, config) == wanted
    assert any(row["leaks"] for row in everything(root, "image"))
    fetch(release=tmp_path / "staged", archives=theirs.parent / "inputs" / "mine")
    publish(REPO, "1.0.0", include="mine", dry_run=True, out=tmp_path / "again", root=root)
    assert ids_in(tmp_path / "again", "image_restricted") == ["mine/p0"]
    assert (tmp_path / "again" / "release.json").read_bytes() == (tmp_path / "staged" / "release.json").read_bytes()
    with pytest.raises(FetchIncomplete, match="source of your own named mine"):
        fetch(release=tmp_path / "staged", root=theirs)


@pytest.mark.parametrize(
    ("change", "relisted", "message"),
    [
        ({"captions": ["Edited."]}, False, "sha256:"),
        ({"image": {"bytes": jpeg(9), "path": "p0.jpg"}}, True, "does not have the hash"),
        ({"file_name": "../../../p0.jpg"}, True, "never publishes"),
    ],
)
def test_a_version_that_was_tampered_with_is_refused(root, theirs, tmp_path, change, relisted, message):
    add_source(theirs, "ppe", 0, 1)
    staged = publish(REPO, "1.0.0", dry_run=True, out=tmp_path / "staged", root=theirs).directory
    shard = next(staged.glob("data/image/*"))
    table, listed = pq.read_table(shard), sha256_of(shard)
    pq.write_table(pa.Table.from_pylist([table.to_pylist()[0] | change], table.schema), shard)
    if relisted:
        write(staged, {"release.json": (staged / "release.json").read_text().replace(listed, sha256_of(shard))})

    with pytest.raises(FetchIncomplete, match=message):
        fetch(release=staged)
    assert not read_folder(root).manifest.sources and not list(tmp_path.glob("p0.jpg"))


def test_a_wrong_address_or_a_newer_format_is_explained(hub, root, theirs):
    add_source(theirs, "ppe", 0, 1)
    publish(REPO, "1.0.0", root=theirs)
    hub.push(REPO, {"release.json": json.dumps({"mircaps_release_format": 3}).encode()})

    for location, sources, message in (
        ("hf://lab/mircaps", (), "Write it as hf://datasets"),
        (f"hf://datasets/{REPO}@v9.0.0", (), "Check its name and its tag"),
        (f"hf://datasets/{REPO}", (), "Upgrade"),
        (VERSION, ["cub"], "lacks cub. Its sources: ppe"),
    ):
        with pytest.raises(MircapsError, match=message):
            fetch(sources, release=location)


def stage(theirs, version, **options):
    return publish(REPO, version, dry_run=True, out=theirs.parent / version, root=theirs, **options).directory


def test_a_takedown_in_a_publishers_own_source_does_not_block_its_next_version(root, theirs, tmp_path):
    add_source(theirs, "mine", 0, 3)
    fetch(release=stage(theirs, "1.0.0", include="mine"))
    exclude(["mine/p0"], theirs)
    add_source(theirs, "mine", 0, 4)

    result = fetch(release=stage(theirs, "1.1.0", include="mine"))

    assert_same(root, theirs)
    assert any("takedown list took 1 " in note and "mine/p0" in note for note in result.notes)
    add(write(tmp_path / "more", {"own.jpg": jpeg(50)}), "mine", root=root)
    with pytest.raises(FetchIncomplete, match="source of your own named mine"):
        fetch(release=theirs.parent / "1.1.0")


def test_a_publishers_takedown_spares_another_image_of_the_same_name(root, theirs):
    add_source(theirs, "ppe", 0, 1)
    add_source(theirs, "mine", 10, 2)
    exclude(["mine/p0"], theirs)
    add_source(root, "mine", 20, 1)

    fetch(["ppe"], release=stage(theirs, "1.0.0", include="mine"))

    assert [row["image_id"] for row in everything(root, "image")] == ["mine/p0", "ppe/p0"]


def test_what_a_version_displaces_in_an_existing_source_is_counted_and_its_captions_kept(root, theirs):
    add_source(theirs, "ppe", 0, 2)
    add_source(root, "ppe", 0, 3, files={"captions.csv": "file_name,caption\np0.jpg,My own words.\n"})
    staged = stage(theirs, "1.0.0")

    result = fetch(release=staged)

    assert_same(root, theirs)
    assert result.outcomes["ppe"].summary.counts == {DISPLACED: 1, "caption kept aside: the version lacks it": 3}
    fetch(release=staged, again=True)
    assert [row["text"] for row in stored(root, "ppe", "unmatched")].count("My own words.") == 1


def test_what_was_grounded_here_outlives_a_versions_results(root, theirs):
    for folder in (root, theirs):
        add_source(folder, "ppe", 0, 2)
    ground(theirs, "ppe")
    ground(root, "ppe", masks="my-own")
    before = everything(root, "grounded")

    result = fetch(release=stage(theirs, "1.0.0"))

    assert everything(root, "grounded") == before and "my-own" in repr(before)
    assert result.outcomes["ppe"].summary.counts[OWN_RESULT_STAYS] == 11


def add_private_images(root):
    """`p1` differs from `p0` only in its metadata."""
    first = private_image("JPEG", 0, orientation=3)
    files = {"images/p0.jpg": first, "images/p1.jpg": first.replace(b"Secret place", b"Secret house")}
    files |= {
        f"images/x{n}.{kind.lower()}": private_image(kind, 10 + n) for n, kind in enumerate(["PNG", "AVIF", "TIFF"])
    }
    add_source(root, "mine", 0, 3, files=files | {f"labels/x{n}.txt": yolo_row(0, (8, 8, 24, 16)) for n in range(3)})


def test_images_go_out_without_private_metadata_and_come_back_with_the_same_pixels(root, theirs):
    add_private_images(theirs)

    staged = stage(theirs, "1.0.0", include="mine")
    fetch(release=staged)

    assert not any(SECRET in path.read_bytes() for path in staged.rglob("*.parquet"))
    for row in published_rows(staged, "image"):
        assert hashlib.sha256(row["image"]["bytes"]).hexdigest() == row["sha256"]
    for config in CONFIGS:
        for ours, original in zip(rows(root, config), rows(theirs, config), strict=True):
            assert np.array_equal(ours["image"], original["image"])
            assert ours | {"image": 0, "context": 0} == original | {"image": 0, "context": 0}
    assert not verify(root).problems
    again = publish(REPO, "1.0.0", include="mine", dry_run=True, out=root.parent / "again", root=root).directory
    assert published_rows(again, "image") == published_rows(staged, "image")


def test_a_takedown_reaches_the_copy_without_metadata_and_the_other_way_round(hub, root, theirs, tmp_path):
    add_private_images(theirs)
    publish(REPO, "1.0.0", include="mine", root=theirs)
    fetch(release=VERSION)
    exclude(["mine/x0"], theirs)
    publish(REPO, "1.1.0", include="mine", root=theirs)
    exclude(["mine/x1"], root)

    publish(REPO, "1.2.0", include="mine", root=root)
    publish(REPO, "1.3.0", include="mine", root=theirs)
    fetch(release=VERSION, root=tmp_path / "third")

    for folder in (root, theirs, tmp_path / "third"):
        assert {row["image_id"] for row in everything(folder, "image")} == {"mine/p0", "mine/p1", "mine/p2", "mine/x2"}


def test_an_image_that_is_here_with_its_metadata_stays(root, theirs):
    for folder in (root, theirs):
        add_source(folder, "ppe", 0, 1, files={"images/p0.jpg": private_image("JPEG", orientation=1)})

    fetch(release=stage(theirs, "1.0.0"))

    assert_same(root, theirs)


def test_edits_tags_region_ids_and_the_sources_masks_travel_and_dropped_words_do_not(root, theirs, tmp_path):
    outline = {"segmentation": [[8, 8, 32, 8, 8, 24]]}
    boxes = {f"p{n}.jpg": [("car", [8, 8, 24, 16], outline), ("person", [60, 20, 16, 40])] for n in range(3)}
    files = {f"p{n}.jpg": jpeg(n) for n in range(3)} | {"labels.json": coco_json(boxes)}
    captions = write(tmp_path, {"captions.csv": "file_name,caption\np0.jpg,Ann Smith waits.\np1.jpg,A street."})
    add(write(tmp_path / "in", files), "mine", captions=captions / "captions.csv", license="CC0-1.0", root=theirs)
    person, car = region(theirs, "mine/p0", "person"), region(theirs, "mine/p1", "car")
    edits = [change("mine/p0", "caption", "Ann Smith waits.", "A woman waits."), change("mine/p0", "tag", new="night")]
    edits += [change(person, "bbox", new="50 10 20 30"), change(person, "caption", new="A woman.")]
    edits += [change(car, "tag", new="parked"), change(car, "category", new="van")]
    edits += [change("mine/p1", "region", new="dog 1 2 9 9"), change("mine/p2", "drop")]
    edit(edits, root=theirs)

    staged = stage(theirs, "1.0.0", include="mine")
    fetch(release=staged)

    assert_same(root, theirs)
    assert live(root, "region")[person]["bbox"] == [50, 10, 20, 30] and live(root, "region")[person]["tags"] == [
        "night"
    ]
    assert live(root, "grounded")["mine/p0"]["objects"]["mask_origin"] == ["source", None]
    assert "Smith" not in repr([published_rows(staged, config) for config in CONFIGS])
    edit([change(person, "caption", "A woman.", "A tall woman.")], root=root)
    assert "tall woman" in live(root, "grounded")["mine/p0"]["caption"]


def test_a_withheld_box_that_was_moved_is_counted_as_lost_and_one_that_was_renamed_comes_back(hub, world, root, theirs):
    fetch_and_publish(world, theirs, "mcships")
    moved, renamed, *_ = live(theirs, "region")
    edits = [change(moved, "bbox", new="1 1 9 9"), change(renamed, "category", new="ferry")]
    edit([*edits, change(renamed, "tag", new="seen")], root=theirs)

    result = fetch(release=stage(theirs, "1.1.0"), accept_license=True)

    assert result.outcomes["mcships"].summary.counts[BOX_LOST] == 1
    assert everything(root, "region") == [row for row in everything(theirs, "region") if row["region_id"] != moved]
