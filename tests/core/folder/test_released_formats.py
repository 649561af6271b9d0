"""A folder written by any release opens, whole, in this one.

Each zip in `formats/` was written by the first release of its format version, from invented images and stand-in
models, and the JSON beside it is what that release read from it. Never write either again.
"""

import hashlib
import json
import shutil
from pathlib import Path

import msgspec
import pytest

from mircaps_core.folder.clean import clean
from mircaps_core.folder.manifest import FORMAT_VERSION
from mircaps_core.folder.ratings import read_ratings
from mircaps_core.folder.store import read_folder
from mircaps_core.folder.takedown import takedown_list
from mircaps_core.folder.verify import verify
from tests.builders import add_street, rows

FORMATS = Path(__file__).parent / "formats"


def contents(root):
    """What is stored rather than derived: crops and composed captions may change between releases."""
    found = {config: rows(root, config) for config in ("image", "region", "grounded")}
    found["grounded"] = [row for row in found["grounded"] if row["method"] != "composed"]
    found = {
        config: [row | {"image": row["image"].size, "context": None} for row in own] for config, own in found.items()
    }
    images = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in root.glob("datasets/*/images/*"))
    others = {"pictures": images, "ratings": read_ratings(read_folder(root)), "excluded": takedown_list(root)}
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
