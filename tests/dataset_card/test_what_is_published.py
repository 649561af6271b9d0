import hashlib
import io
import json

import datasets
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from mircaps import load_dataset, view
from mircaps_card import publish
from mircaps_card.exports import export
from mircaps_core.columns import table_of, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.commit import commit, writing
from mircaps_core.published import PUBLISHED
from mircaps_core.schemas import TABLES
from mircaps_fetch import add
from tests.builders import encoded, is_red, jpeg, mircaps, rows, street, write
from tests.changes import generate
from tests.dataset_card.folders import CREDIT, REPO, add_source, copy_of, ground, ids_in, published_rows
from tests.dataset_card.private_images import private_image
from tests.standins.hosts import refuse_other_machines

OPEN = sorted([*(f"ppe/p{n}" for n in range(1, 14)), "coco2014/p0", "coco2014/p1", "coco2014/p4"])


def dry_run(root, **options):
    publish(REPO, "1.0.0", dry_run=True, out=root.parent / "out", root=root, **options)
    return root.parent / "out"


@pytest.mark.parametrize("config", ["image", "region", "grounded"])
def test_open_configs_hold_exactly_the_open_rows_as_they_are_locally(mixed, staged, config):
    local = [row for row in rows(mixed, config) if row["image_id"] in OPEN]

    published = rows(staged, config)

    assert sorted({row["image_id"] for row in published}) == OPEN
    for ours, theirs in zip(local, published, strict=True):
        assert np.array_equal(ours.pop("image"), theirs.pop("image"))
        assert theirs.keys() - ours.keys() <= {"sha256", "original", "source_sha256"}
        assert {name: theirs[name] for name in ours.keys() - {"context"}} == {
            name: ours[name] for name in ours.keys() - {"context"}
        }
        assert theirs["attribution"] == CREDIT


def test_region_rows_carry_the_crop_and_no_whole_image(staged):
    cars = [row for row in rows(staged, "region") if row["category"] == "car"]

    assert {row["image"].size for row in cars} == {(24, 16)}
    assert all(is_red(row["image"]) and "context" not in row for row in cars)


def test_restricted_rows_give_captions_hash_and_reason(mixed, staged):
    found = {row["image_id"]: row for row in rows(staged, "image_restricted")}

    assert {name for name, row in found.items() if row["restriction"] == "twin"} == {"ppe/p0"}
    assert {name for name in found if name.startswith("coco")} == {"coco2014/p2", "coco2014/p3", "coco2014/p5"}
    assert {f"{source}/p{n}" for source in ("dfire", "crowdhuman") for n in range(6)} < found.keys()
    assert found["dfire/p3"]["captions"] == ["A street called p3."]
    assert found["dfire/p3"]["sha256"] == hashlib.sha256(jpeg(203, red=(8, 8, 24, 16))).hexdigest()


def test_no_restricted_pixel_and_no_local_path_is_in_any_file(mixed, staged):
    everything = b"".join(path.read_bytes() for path in staged.rglob("*") if path.is_file())
    decoded = repr([published_rows(staged, config) for config in PUBLISHED])

    assert jpeg(1, red=(8, 8, 24, 16))[-200:] in everything
    for image in (copy_of(100), *(jpeg(seed, red=(8, 8, 24, 16)) for seed in (100, 200, 302, 303, 305, 400))):
        assert image[-200:] not in everything
    assert str(mixed.parent) not in decoded and str(mixed.parent).encode() not in everything
    for config in ("image_restricted", "region_restricted", "grounded_restricted"):
        assert "binary" not in str(PUBLISHED[config].remove_metadata()) and "mask" not in str(PUBLISHED[config])


def test_the_five_give_no_box_no_plain_region_id_and_no_composed_caption(mixed, staged):
    regions = rows(staged, "region_restricted")
    images = {row["image_id"]: row["objects"] for row in published_rows(staged, "image_restricted")}

    assert {(row["source"] == "crowdhuman", row["bbox"] is None) for row in regions} == {(True, True), (False, False)}
    assert images["crowdhuman/p1"]["bbox"] == [None, None]
    assert images["dfire/p1"]["bbox"] == [[8, 8, 24, 16], [60, 20, 16, 40]]
    local = {row["region_id"] for row in rows(mixed, "region") if row["source"] == "crowdhuman"}
    blinded = {row["region_id"] for row in regions if row["source"] == "crowdhuman"}
    assert len(blinded) == len(local) and blinded.isdisjoint(local)
    assert blinded == {each for name in images if "crowdhuman" in name for each in images[name]["region_id"]}
    assert {name.split("/")[0] for name in ids_in(staged, "grounded_restricted")} == {"dfire", "coco2014", "ppe"}


def test_masks_go_out_only_with_open_images_and_written_scenes_without_the_fives_boxes(root):
    for seed, name in ((0, "ppe"), (10, "cub"), (20, "mcships")):
        add_source(root, name, seed, 2)
        ground(root, name)

    out = dry_run(root)

    restricted = published_rows(out, "grounded_restricted")
    assert published_rows(out, "grounded")[0]["objects"]["mask"][0] == {"size": [64, 96], "counts": "ppe-mask-0"}
    assert "-mask-" not in repr(
        [published_rows(out, f"{config}_restricted") for config in ("image", "region", "grounded")]
    )
    assert [row["image_id"] for row in restricted] == ["cub/p0", "cub/p1", "mcships/p0"]
    assert (restricted[2]["caption"], restricted[2]["objects"]["bbox"]) == ("A car waits.", [None, None])
    assert restricted[2]["spans"]["region_ids"] == [restricted[2]["objects"]["region_id"][:1]]


def test_a_users_source_goes_out_only_when_included(mixed, staged, tmp_path, monkeypatch):
    refuse_other_machines(monkeypatch)

    result = publish(REPO, "1.0.0", include="mine", dry_run=True, out=tmp_path / "out", root=mixed)

    assert b"mine" not in (staged / "release.json").read_bytes() and not list(staged.rglob("*mine*"))
    assert [name for name in ids_in(tmp_path / "out", "image") if "mine" in name] == ["mine/p0", "mine/p1", "mine/p2"]
    assert result.counts["image published without pixels: it is a near-duplicate of an image with such terms"] == 1


def test_a_users_copy_of_a_restricted_source_gives_neither_pixels_nor_boxes(root):
    add_source(root, "mcships", 0, 2, licence="CC0-1.0")
    add_source(root, "copy", 1, 2, licence="CC0-1.0")

    out = dry_run(root, include=["copy"])

    assert ids_in(out, "image") == ["copy/p1"]
    assert all(row["bbox"] is None for row in published_rows(out, "region_restricted"))


def test_restriction_follows_a_chain_of_duplicates(root):
    add_source(root, "cub", 100, 1)
    add_source(root, "ppe", 0, 4, files={"images/p0.jpg": copy_of(100)})
    with writing(root) as folder:
        p0, p1, p2, _ = folder.table("ppe", "images")["sha256"].to_pylist()
        pairs = folder.table("ppe", "twins").to_pydict()
        chain = table_of(TABLES["twins"], sha256=[*pairs["sha256"], p1, p1], twin=[*pairs["twin"], p0, p2])
        folder.set_table("ppe", "twins", chain)
        commit(folder)

    assert ids_in(dry_run(root), "image") == ["ppe/p3"]


@pytest.mark.parametrize("added_later", [False, True])
def test_a_duplicate_stays_restricted_when_the_restricted_source_is_removed(root, added_later):
    if not added_later:
        add_source(root, "ppe", 0, 2, files={"images/p0.jpg": copy_of(100)})
    add_source(root, "dfs_fire_smoke", 100, 1, licence=None)
    remove("dfs_fire_smoke", root)
    clean(root)
    if added_later:
        add_source(root, "ppe", 0, 2, files={"images/p0.jpg": copy_of(100)})

    assert ids_in(dry_run(root), "image") == ["ppe/p1"]


def test_stating_a_licence_later_opens_a_users_images(root):
    add_source(root, "first_try", 0, 2, licence=None)
    remove("first_try", root)
    add_source(root, "mine", 0, 2, licence="CC-BY-NC-4.0")
    remove("mine", root)
    add_source(root, "mine", 0, 2)

    assert ids_in(dry_run(root, include=["mine"]), "image") == ["mine/p0", "mine/p1"]


def test_an_image_without_the_credit_its_licence_asks_for_is_held_back(root):
    add_source(root, "ppe", 0, 1, attribution="")
    add_source(root, "mine", 10, 1, attribution="")

    assert [row["restriction"] for row in published_rows(dry_run(root), "image_restricted")] == ["attribution"]
    with pytest.raises(MircapsError, match="--name mine --attribution"):
        dry_run(root, include=["mine"])


def test_text_goes_out_as_written_unless_it_holds_what_is_withheld(root):
    facts = {
        "species": "Wren",
        "model": "707-320",
        "from": "/home/ann/My Photos/p0.jpg",
        "bbox": "8 8",
        "note": "1,2,3,4",
    }
    facts |= {"preview": "data:image/png;base64,AAAA", "mask": "abc"}
    cell = json.dumps(facts).replace('"', '""')
    write(root.parent, {"facts.csv": f'file_name,metadata\np0.jpg,"{cell}"\n'})
    written = ["A ship at [10, 20, 30, 40] today.", r"A screen shows C:\Windows and a sign for 30 km/h."]
    captions = {"captions.csv": "file_name,caption\n" + "".join(f'p0.jpg,"{text}"\n' for text in written)}
    credit = r"Ann, C:\Users\ann\shots\credit.txt, https://example.org/photos/1/"
    for seed, name in enumerate(["mcships", "cub", "ppe"]):
        add_source(root, name, seed, 1, files=captions, attribution=credit, metadata=root.parent / "facts.csv")

    out = dry_run(root)

    (cub, ships), (ppe,) = published_rows(out, "image_restricted"), published_rows(out, "image")
    assert json.loads(ships["metadata"]) == {name: facts[name] for name in ("species", "model", "from")}
    assert json.loads(cub["metadata"]).keys() == {"species", "model", "from", "bbox", "note"}
    assert json.loads(ppe["metadata"]) == facts
    assert (ships["captions"], len(ships["caption_info"])) == (written[1:], 1)
    assert cub["captions"] == ppe["captions"] == written
    assert ppe["attribution"] == cub["attribution"] == credit


def test_filters_choose_what_is_published(root):
    add_source(root, "ppe", 0, 3)
    add_source(root, "cub", 10, 1)
    add_source(root, "mine", 20, 2)

    out = dry_run(root, sources=["ppe", "mine"], ids=["ppe/p1", "mine/p0", "cub/p0"], categories="car")

    assert ids_in(out, "image") == ids_in(out, "grounded") == ["mine/p0", "ppe/p1"]
    assert [row["category"] for row in published_rows(out, "region")] == ["car", "car"]
    assert not published_rows(out, "image_restricted") and "cub" not in (out / "README.md").read_text()


def test_a_caption_that_was_not_chosen_is_in_no_row(root):
    captions = "file_name,caption,aspect\np0.jpg,Not for you.,scene\np0.jpg,It is red.,colour"
    add_source(root, "ppe", 0, 1, files={"captions.csv": captions})

    out = dry_run(root, aspects="colour")

    assert published_rows(out, "image")[0]["captions"] == ["It is red."]
    assert "Not for you" not in repr([published_rows(out, config) for config in PUBLISHED])


def test_a_deep_image_is_shown_in_8_bits_and_kept_whole(root):
    deep = encoded(Image.fromarray(np.linspace(0, 60_000, 64 * 96).reshape(64, 96).astype(np.uint16)), "PNG")
    add(write(root.parent / "in", {"thermal.png": deep, "a.jpg": jpeg(1)}), "mine", license="CC0-1.0", root=root)

    plain, thermal = published_rows(dry_run(root, include=["mine"]), "image")

    assert plain["original"] is None and thermal["original"] == deep
    assert 100 < np.asarray(Image.open(io.BytesIO(thermal["image"]["bytes"]))).mean() < 135


def test_restaging_drops_old_shards_and_serves_no_stale_rows(root):
    add_source(root, "ppe", 0, 2)
    add_source(root, "hardhat_vest", 10, 2)
    assert sum(map(len, datasets.load_dataset(str(dry_run(root))).values())) == 4
    remove("ppe", root)

    assert sum(map(len, datasets.load_dataset(str(dry_run(root))).values())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"repo": "mircaps"}, "owner and name"),
        ({"repo": "lab/../x"}, "owner and name"),
        ({"version": "1.0"}, "three numbers"),
        ({"include": ["mien"]}, "no source named 'mien'"),
        ({"out": None}, "--out DIR"),
    ],
)
def test_bad_arguments_are_refused_with_advice(mixed, tmp_path, arguments, message):
    with pytest.raises(MircapsError, match=message):
        publish(**{"repo": REPO, "version": "1.0.0", "out": tmp_path / "out"} | arguments, dry_run=True, root=mixed)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["README.md", "data/notes.txt"])
def test_an_out_folder_with_other_files_is_left_alone(mixed, tmp_path, name):
    write(tmp_path, {name: "mine"})

    with pytest.raises(MircapsError, match="left alone"):
        publish(REPO, "1.0.0", dry_run=True, out=tmp_path, root=mixed)
    assert (tmp_path / name).read_text() == "mine"


def test_the_sample_and_unincluded_sources_are_never_published(root):
    add(street(root.parent / "in", 1), "demo", license="CC0-1.0", sample=True, root=root)
    with pytest.raises(MircapsError, match="never published"):
        dry_run(root, include=["demo"])

    add_source(root, "mine", 10, 1)
    with pytest.raises(MircapsError, match="--include NAME"):
        dry_run(root)


def test_the_command_shows_changes_rows_and_what_was_withheld(mixed, tmp_path):
    done = mircaps("publish", REPO, "--version", "1.0.0", "--dry-run", "--out", tmp_path / "out", "--root", mixed)

    assert done.returncode == 0, done.stderr
    for expected in (
        "Added `ppe`: 14 images (1 restricted)",
        "region_restricted",
        "Left out: mine",
        "Nothing was sent",
    ):
        assert expected in done.stdout


@pytest.mark.parametrize(("reencoded", "removed"), [(False, True), (True, True), (True, False)])
def test_a_copy_of_one_of_the_five_gives_no_boxes_even_reencoded_or_once_that_source_is_out(root, reencoded, removed):
    add_source(root, "mcships", 0, 1)
    add_source(root, "copy", 0, 1, licence="CC0-1.0", files={"images/p0.jpg": copy_of(0)} if reencoded else {})
    if removed:
        remove("mcships", root)

    published = published_rows(dry_run(root, include=["copy"]), "region_restricted")

    assert [row["bbox"] for row in published if row["source"] == "copy"] == [None] * 2


def test_an_exported_copy_of_one_of_the_five_gives_no_boxes(root):
    add_source(root, "mcships", 0, 1, files={"images/p0.jpg": private_image("JPEG", orientation=1)})
    add(export("coco", root.parent / "coco", root=root).directory, "copy", license="CC0-1.0", root=root)

    published = published_rows(dry_run(root, include="copy"), "image_restricted")

    assert len({row["sha256"] for row in published}) == 2
    assert [row["objects"]["bbox"] for row in published] == [[None, None]] * 2


def test_a_licence_with_a_condition_is_not_open(root):
    facts = "file_name,license\np0.jpg,CC BY 4.0 (non-commercial use only)\np1.jpg,CC0; photo all rights reserved"
    add_source(root, "mine", 0, 3, metadata=write(root.parent, {"facts.csv": facts}) / "facts.csv")

    assert ids_in(dry_run(root, include="mine"), "image") == ["mine/p2"]


def test_licences_that_the_first_release_read_are_restricted_everywhere_until_read_again(root, caplog):
    def commercial():
        splits = load_dataset("image", license="commercial", root=root).values()
        return sorted(image_id for split in splits for image_id in split["image_id"])

    add_source(root, "other", 50, 1)
    add_source(root, "mine", 0, 2)
    with writing(root) as folder:  # as a folder of format 1 has them
        folder.set_table(
            "mine", "images", with_column(folder.table("mine", "images"), "own_license", pa.nulls(2, pa.bool_()))
        )
        commit(folder, "test")
    with pytest.raises(MircapsError, match="repeat `mircaps add PATH --name mine`"):
        dry_run(root, include="mine")
    assert commercial() == ["other/p0"] and view(html=root.parent / "page.html", root=root).withheld == 2
    assert "has 2 restricted images" in str(export("coco", root.parent / "coco", root=root))
    assert caplog.text.count("repeat `mircaps add PATH --name mine`") == 1

    facts = write(root.parent, {"facts.csv": "file_name,license\np0.jpg,CC BY 4.0 (non-commercial use only)"})
    add_source(root, "mine", 0, 2, metadata=facts / "facts.csv")

    assert ids_in(dry_run(root, include="mine"), "image") == ["mine/p1"]
    assert commercial() == ["mine/p1", "other/p0"]


def test_a_caption_set_that_is_not_in_use_can_be_published_and_exported(root, tmp_path):
    add(street(root.parent / "in", 2), "street", license="CC0-1.0", root=root)
    generate(root, use="off")

    regions = published_rows(dry_run(root, include="street", caption_set="model"), "region")

    assert sorted(row["captions"] for row in regions) == [["Generated car."]] * 2 + [["Generated person."]] * 2
    for format in ("webdataset", "llava", "coco", "mircaps"):
        files = export(format, tmp_path / "exports" / format, caption_set="model").directory.rglob("*.*")
        assert any(b"Generated image." in path.read_bytes() for path in files), format
