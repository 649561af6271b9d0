"""`format_1.zip` holds a version as release 0.1.0 published it, its restricted source, and the publisher's rows."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

from mircaps_core.folder.verify import verify
from mircaps_fetch import fetch
from tests.grounded_streets import stored_rows


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path / "released")
    return tmp_path / "released"


def within(row, known):
    """Without the columns that came later."""
    return {name: within(row[name], value) for name, value in known.items()} if isinstance(known, dict) else row


def test_it_loads(released):
    assert sum(map(len, datasets.load_dataset(str(released / "version"), "region").values())) == 4


def test_it_comes_back_with_its_masks_and_withheld_boxes(root, released):
    fetch(["mine"], release=released / "version")
    fetch(["mcships"], release=released / "version", accept_license=True, archives=released / "mcships")

    for config, rows in json.loads((released / "rows.json").read_text()).items():
        for row in rows:
            if row.get("method") == "composed":  # by today's rules, from what was restored
                del row["caption"], row["spans"]
        assert [within(row, known) for row, known in zip(stored_rows(root, config), rows, strict=True)] == rows
    assert not verify(root).problems
