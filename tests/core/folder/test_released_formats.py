"""A folder written by any release opens, whole, in this one.

Each zip in `formats/` was written by the first release of its format version, from invented images and stand-in
models, and the JSON beside it is what that release read from it. Never write either again.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest
from PIL import Image

from mircaps import edit, load_dataset
from mircaps_core.folder.clean import clean
from mircaps_core.folder.manifest import FORMAT_VERSION
from mircaps_core.folder.ratings import read_ratings
from mircaps_core.folder.store import read_folder
from mircaps_core.folder.takedown import exclude
from mircaps_core.folder.verify import verify
from tests.builders import add_street, rows
from tests.changes import live

FORMATS = Path(__file__).parent / "formats"


def contents(root):
    """What is stored rather than derived: crops and composed captions may change between releases."""
    found = {config: rows(root, config) for config in ("image", "region", "grounded")}
    found["grounded"] = [row for row in found["grounded"] if row["method"] != "composed"]
    found = {
        config: [row | {"image": row["image"].size, "context": None} for row in own] for config, own in found.items()
    }
    images = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in root.glob("datasets/*/images/*"))
    others = {"pictures": images, "ratings": read_ratings(read_folder(root)), "excluded": exclude(root=root).entries}
    return json.loads(msgspec.json.encode(found | others))


def holds(found, expected):
    """Later releases may add columns."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == expected


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_folder_of_each_released_format_opens_whole_and_takes_more(root, version):
    shutil.unpack_archive(FORMATS / f"{version}.zip", root)
    expected = json.loads((FORMATS / f"{version}.json").read_text())

    assert verify().problems == []
    clean()

    assert all(expected.values())
    assert holds(contents(root), expected)
    assert add_street("more", count=1, first_seed=50, prefix="q").new_images == 1


@pytest.fixture
def format_1(root):
    """As if it had been written here: a folder that has moved is packed anew by its first reader."""
    shutil.unpack_archive(FORMATS / "1.zip", root)
    manifest = json.loads((root / "manifest.json").read_text())
    (root / "manifest.json").write_text(json.dumps(manifest | {"root": str(root)}))


def test_a_dry_run_on_format_1_says_what_would_change_and_migrates_nothing(root, format_1):
    tried = add_street("more", count=1, first_seed=50, prefix="q", dry_run=True).changes

    assert version_of(root) == 1
    assert (tried.added["images"], tried.removed, tried.changed.keys() - {"grounded captions"}) == (1, {}, set())


def test_format_1_with_a_transparent_image_is_migrated(root, format_1):
    transparent = Image.open(path := root / "datasets/15_blocks/images/p0.png").convert("RGBA")
    transparent.putpixel((0, 0), (0, 0, 0, 0))
    transparent.save(path)

    edit([{"id": "street/p0", "field": "tag", "new": "kept"}])

    assert "crops" in Path(live(root, "image")["blocks/p0"]["image"]["path"]).parts


class Killed(BaseException):
    pass


@pytest.mark.parametrize("renames", [0, 3, 8, 13, 21])
def test_format_1_is_migrated_by_its_first_write_even_through_a_kill(root, format_1, monkeypatch, renames):
    expected = json.loads((FORMATS / "1.json").read_text())
    assert sum(map(len, load_dataset("image").values())) == len(expected["image"])
    assert version_of(root) == 1
    calls, replace = iter(range(renames)), os.replace

    def dying(*paths):
        if next(calls, None) is None:
            raise Killed
        replace(*paths)

    edits = [{"id": expected["image"][0]["image_id"], "field": "tag", "new": "kept"}]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "replace", dying)
        edit(edits)
    assert len(load_dataset("region")) > 0
    edit(edits)

    assert version_of(root) == FORMAT_VERSION
    assert holds(contents(root), expected)
    assert rows(root, "image")[0]["tags"] == ["kept"]
    assert len(live(root, "region")) == len(expected["region"])
    assert verify().problems == []


def version_of(root):
    return read_folder(root).manifest.mircaps_format_version
