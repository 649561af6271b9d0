import json

import pytest

from mircaps_card import publish
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.commit import open_folder, writing
from mircaps_core.folder.exclusions import EXCLUDED_REASON, list_ids
from mircaps_core.folder.takedown import exclude
from mircaps_core.folder.verify import verify
from tests.builders import jpeg
from tests.dataset_card.folders import REPO, add_source, copy_of, ids_in


def held(root, config="image"):
    folder = open_folder(root)
    tables = (folder.read(shard.file, ["image_id"]) for _, shard in folder.manifest.shards(config))
    return sorted({image_id for table in tables for image_id in table["image_id"].to_pylist()})


def test_an_excluded_image_leaves_with_its_duplicates_its_captions_and_its_files(root):
    add_source(root, "ppe", 0, 2)
    add_source(root, "mine", 10, 2, files={"images/p1.jpg": copy_of(0)})

    result = exclude(["ppe/p0"], root)
    clean(root)

    assert (result.asked, result.duplicates) == (["ppe/p0"], ["mine/p1"])
    assert held(root) == held(root, "region") == held(root, "grounded") == ["mine/p0", "ppe/p1"]
    files = [path.read_bytes() for path in root.rglob("*") if path.is_file()]
    assert jpeg(0, red=(8, 8, 24, 16)) not in files and copy_of(0) not in files
    assert "p0" not in next(open_folder(root).layout_dir("ppe").glob("*global_captions.csv")).read_text()
    assert len(list(root.glob("crops/*/*/*"))) == 4 and not verify(root).problems


def test_it_stays_out_when_added_again_renamed_or_as_a_new_duplicate(root):
    add_source(root, "ppe", 0, 2)
    exclude(["ppe/p0"], root)
    manifest = (root / "manifest.json").read_bytes()

    again = add_source(root, "ppe", 0, 2)
    assert (again.new_images, again.counts[EXCLUDED_REASON]) == (0, 1)
    assert (root / "manifest.json").read_bytes() == manifest
    remove("ppe", root)
    clean(root)
    add_source(root, "mine", 10, 3, files={"images/p1.jpg": copy_of(0), "images/p2.jpg": jpeg(0, red=(8, 8, 24, 16))})

    assert held(root) == ["mine/p0"]
    assert {entry["request"] for entry in exclude(root=root).entries} == {"ppe/p0"}


def test_an_id_of_a_source_not_yet_fetched_waits_and_a_typo_changes_nothing(root):
    add_source(root, "ppe", 0, 2)
    with pytest.raises(MircapsError, match="No image has the id 'ppe/p7'"):
        exclude(["ppe/p0", "ppe/p7"], root)
    assert exclude(root=root).entries == []

    assert exclude(["cub/p0"], root).waiting == ["cub/p0"]
    add_source(root, "cub", 10, 1)

    assert held(root) == ["ppe/p0", "ppe/p1"]


def test_a_takedown_whose_commit_was_killed_still_holds_in_the_next_version(root, tmp_path):
    add_source(root, "ppe", 0, 2)
    with writing(root) as folder:
        list_ids(folder, ["ppe/p0"])

    publish(REPO, "1.0.0", dry_run=True, out=tmp_path / "out", root=root)

    assert ids_in(tmp_path / "out", "image") == ["ppe/p1"]


def test_the_list_travels_to_another_publisher_without_private_names_and_can_be_undone(hub, root, tmp_path):
    other = tmp_path / "elsewhere" / "mircaps"
    for each in (root, other):
        add_source(each, "ppe", 0, 2)
    add_source(root, "private", 10, 1, files={"images/p0.jpg": copy_of(0)})
    exclude(["ppe/p0"], root)
    publish(REPO, "1.0.0", root=root)

    second = publish(REPO, "1.1.0", root=other)

    assert held(other) == ["ppe/p1"] and second.changes == ["No row changed."]
    assert [entry["image_id"] for entry in json.loads(hub.files(REPO)["excluded.json"])] == [None, "ppe/p0"]
    assert exclude(["ppe/p0"], root, undo=True).lifted == 2
    add_source(root, "ppe", 0, 2)
    assert publish(REPO, "1.2.0", root=root).release.sources["ppe"].counts["pictures"] == 2
    assert json.loads(hub.files(REPO)["excluded.json"]) == []
