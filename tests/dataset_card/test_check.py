"""Each test spoils a staged file as a faulty writer might. The check must stop it before any upload."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mircaps_card import publish
from mircaps_card.publishing import shards
from mircaps_card.publishing.check import Unfit, check_shards
from mircaps_card.publishing.clearance import clear
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import open_folder
from mircaps_core.published import PUBLISHED
from tests.builders import jpeg
from tests.dataset_card.folders import REPO, add_source, copy_of, published_rows
from tests.grounded_streets import stored_rows

RESTRICTED_IMAGE = jpeg(100, red=(8, 8, 24, 16))


def spoil(directory, config, source, change):
    path = next(directory.glob(f"data/{config}/train-*-{source}.parquet"))
    table = pq.read_table(path)
    first, *rest = table.to_pylist()
    pq.write_table(pa.Table.from_pylist([first | change(first), *rest], table.schema), path)


def as_the_duplicate(staged):
    duplicate = next(row for row in published_rows(staged, "image_restricted") if row["image_id"] == "ppe/p0")
    return {"image_id": "ppe/p0", "sha256": duplicate["sha256"], "image": {"bytes": copy_of(100), "path": "p0.jpg"}}


@pytest.fixture
def copy(staged, tmp_path):
    return shutil.copytree(staged, tmp_path / "copy")


def check(directory, mixed):
    return check_shards(directory, clear(open_folder(mixed), []))


@pytest.mark.parametrize(
    ("config", "source", "change", "problem"),
    [
        ("image", "ppe", {"image": {"bytes": RESTRICTED_IMAGE, "path": "a.jpg"}}, "not those of its image"),
        ("image", "ppe", {"image": {"bytes": None, "path": "a.jpg"}}, "not those of its image"),
        ("image", "ppe", {"original": RESTRICTED_IMAGE}, "not those of its image"),
        ("grounded", "ppe", {"image": {"bytes": RESTRICTED_IMAGE, "path": "a.jpg"}}, "not those of its image"),
        ("image", "ppe", {"license": "CC-BY-NC-4.0"}, "a restricted image"),
        ("image", "ppe", {"attribution": " "}, "without the attribution"),
        ("image", "ppe", {"image_id": "mine/p0"}, "another source"),
        ("image", "ppe", {"sha256": "0" * 64}, "not its image's"),
        ("region", "ppe", {"caption_info": [{"origin": "model:/home/ann/best"}]}, "a local path"),
        ("region_restricted", "crowdhuman", {"bbox": [1, 2, 3, 4]}, "a withheld box"),
        ("region_restricted", "crowdhuman", {"captions": ["A man at (1, 2, 3, 4)."]}, "a box in its text"),
        ("image_restricted", "crowdhuman", {"metadata": '{"xmin": 4}'}, "a box in its text"),
        ("image_restricted", "dfire", {"captions": ["data:image/png;base64,AAAA"]}, "an image or a box in its text"),
    ],
)
def test_a_spoilt_row_is_named(mixed, copy, config, source, change, problem):
    spoil(copy, config, source, lambda _: change)

    with pytest.raises(Unfit, match=problem):
        check(copy, mixed)


def test_a_duplicate_with_its_own_true_pixels_is_found(mixed, staged, copy):
    spoil(copy, "image", "ppe", lambda _: as_the_duplicate(staged))

    with pytest.raises(Unfit, match=r"a restricted image \(ppe/p0\)"):
        check(copy, mixed)


def test_the_crop_of_a_restricted_image_in_the_same_source_is_found(mixed, staged, copy):
    sha256 = as_the_duplicate(staged)["sha256"]
    crop = next((mixed / "crops" / "ppe" / sha256[:2]).glob(f"{sha256[2:20]}-*"))
    spoil(copy, "region", "ppe", lambda _: {"image": {"bytes": crop.read_bytes(), "path": crop.name}})

    with pytest.raises(Unfit, match="not those of its image"):
        check(copy, mixed)


def test_boxes_among_the_objects_and_paths_in_image_cells_are_found(mixed, copy):
    spoil(
        copy, "image_restricted", "crowdhuman", lambda row: {"objects": row["objects"] | {"bbox": [None, [1, 2, 3, 4]]}}
    )
    with pytest.raises(Unfit, match="a withheld box"):
        check(copy, mixed)

    shutil.rmtree(copy / "data" / "image_restricted")
    spoil(copy, "image", "ppe", lambda row: {"image": row["image"] | {"path": "images/p1.jpg"}})
    with pytest.raises(Unfit, match="a local path"):
        check(copy, mixed)


@pytest.mark.parametrize("method", ["composed", "model+composed"])
def test_a_caption_composed_from_withheld_boxes_is_found(mixed, staged, copy, method):
    crowd = next(row for row in published_rows(staged, "image_restricted") if row["source"] == "crowdhuman")
    scene = published_rows(staged, "grounded_restricted")[0]
    scene |= {name: crowd[name] for name in ("image_id", "source", "sha256", "objects")} | {"method": method}
    rows = pa.Table.from_pylist([scene], PUBLISHED["grounded_restricted"])
    pq.write_table(rows, copy / "data" / "grounded_restricted" / "train-000000-crowdhuman.parquet")

    with pytest.raises(Unfit, match="composed from withheld boxes"):
        check(copy, mixed)


def test_extra_columns_stray_files_and_damaged_shards_are_found(mixed, copy):
    path = next(copy.glob("data/image_restricted/*"))
    table = pq.read_table(path)
    pq.write_table(table.append_column("thumbnail", pa.array([b"x"] * len(table))), path)
    with pytest.raises(Unfit, match="other columns"):
        check(copy, mixed)

    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(Unfit, match="cannot be read"):
        check(copy, mixed)

    path.rename(copy / "image.jpg")
    with pytest.raises(Unfit, match="no shard of a published source"):
        check(copy, mixed)


def test_nothing_is_sent_when_a_local_file_was_swapped_for_another_image(root, hub):
    add_source(root, "ppe", 0, 3)
    path = next(root.glob("datasets/*/images/p1.jpg"))
    own = path.read_bytes()
    path.write_bytes(RESTRICTED_IMAGE)

    with pytest.raises(MircapsError, match=r"not those of its image \(ppe/p1\)"):
        publish(REPO, "1.0.0", root=root)

    assert hub.bytes_received() == 0 and list(hub.files(REPO)) == [".gitattributes"]
    path.write_bytes(own)
    publish(REPO, "1.0.0", root=root)
    assert RESTRICTED_IMAGE not in b"".join(hub.files(REPO).values())


def test_the_plain_id_of_a_withheld_box_is_found(mixed, copy):
    plain = next(row["region_id"] for row in stored_rows(mixed, "region") if row["source"] == "crowdhuman")
    spoil(copy, "region_restricted", "crowdhuman", lambda _: {"region_id": plain})

    with pytest.raises(Unfit, match="a withheld box"):
        check(copy, mixed)


def test_nothing_is_left_loadable_when_the_check_fails(root, tmp_path, monkeypatch):
    add_source(root, "ppe", 0, 1)
    monkeypatch.setattr(shards, "stripped", lambda _: RESTRICTED_IMAGE)

    with pytest.raises(Unfit, match="not its image's"):
        publish(REPO, "1.0.0", dry_run=True, out=tmp_path / "out", root=root)
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
