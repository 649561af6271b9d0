"""What a change reuses must be what a build from nothing would make."""

import random
import shutil

import pyarrow as pa
import pytest

from mircaps import add, edit
from mircaps_core.folder import chunks, packing
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.generated import Subjects, caption_results
from mircaps_core.folder.in_use import choose_use
from mircaps_core.folder.manifest import CaptionSet
from mircaps_core.folder.store import read_folder
from mircaps_core.folder.takedown import exclude
from mircaps_core.schemas import GENERATED_CAPTIONS
from mircaps_fetch import add_captions
from tests.builders import add_street, write, yolo_row
from tests.changes import change, region
from tests.grounded_streets import stored_rows


def derived(root):
    folder = read_folder(root)
    shards = {config: folder.manifest.shards(config) for config in ("image", "region", "grounded")}
    tables = {
        config: pa.concat_tables(folder.read(shard.file) for _, shard in sorted(own, key=lambda each: each[1].split))
        for config, own in shards.items()
    }
    files = (path for path in folder.layout_dir("street").rglob("*.*") if path.suffix != ".jpg")
    crops = sorted(folder.table("street", "crops")["name"].to_pylist())
    return tables, {path.name: path.read_bytes() for path in files}, crops


def generate(root, chance, name):
    with writing(root) as folder:
        subjects = Subjects(images := folder.table("street", "images"), folder.table("street", "boxes"))
        keys = list(zip(subjects.keys.tolist(), images["sha256"].take(subjects.images).to_pylist(), strict=True))
        folder.manifest.caption_sets.setdefault(name, CaptionSet(f"model:{name}", {"recipe": "r"}))
        made = [
            {
                "subject": key,
                "sha256": of,
                "rank": chance.randrange(3),
                "text": f"Said {chance.random()}.",
                "sampling": "",
            }
            for key, of in chance.sample(keys, 4)
        ]
        caption_results(folder, name).append(pa.Table.from_pylist(made, GENERATED_CAPTIONS))
        choose_use(folder, name, "street", chance.choice(["replace", "replace", "fill", "off"]))
        commit(folder)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_after_any_small_changes_the_files_are_those_of_one_chunk_built_anew(root, monkeypatch, seed):
    chance, layout = random.Random(seed), root / "datasets/14_street"
    with monkeypatch.context() as patch:
        patch.setattr(chunks, "_MOST_WEIGHT", 110)
        patch.setattr("mircaps_core.folder.packing._ROWS_AT_ONCE", 3)  # which parts an image's regions
        add_street("in", count=24)
        for turn in range(5):
            add_street(f"in{turn}", count=2, first_seed=100 + 2 * turn, prefix=f"{chance.choice('aqz')}{turn}")
            generate(root, chance, chance.choice(["one", "two"]))
            write(".", {"more.csv": f"file_name,caption\np{chance.randrange(10)}.jpg,Turn {turn}."})
            if turn == 3:
                (layout / "labels/p7.txt").unlink()
                write(layout, {"14_street_global_captions.csv": "An edit that shifts every row."})
            add_captions("street", captions="more.csv")
            exclude(f"street/p{10 + turn}")
            edit([change(f"street/p{turn}", "caption", new="By hand."), change(f"street/p{20 + turn % 4}", "drop")])
            edit([change(region(root, f"street/p{15 + turn}", "car"), "bbox", new=f"{8 + 3 * turn} 8 24 16")])
        assert len(read_folder(root).source("street").shards) > 5
    assert derived(root) == built_anew(root)


def test_a_few_changed_images_are_patched_into_the_shards_that_a_new_build_would_make(root, monkeypatch):
    add_street("in", count=20)
    held_out = next(row for row in stored_rows(root, "image") if row["split"] != "train")["file_name"]
    made, make = [], packing._builder
    monkeypatch.setattr(packing, "_builder", lambda *given: made.append(len(given[3].images)) or make(*given))
    changes = [
        lambda: add_captions("street", captions=write(".", {"a.csv": "file_name,caption\np7.jpg,More."}) / "a.csv"),
        lambda: add(write("in", {"labels/p5.txt": yolo_row(1, (3, 3, 30, 30))}), "street"),
        lambda: add_street("later", count=1, first_seed=90, prefix="q"),
        lambda: exclude(f"street/{held_out.removesuffix('.jpg')}"),
    ]
    for change_it in changes:
        made.clear()
        change_it()
        assert sum(made) <= 1
        assert derived(root) == built_anew(root)


def built_anew(root):
    shutil.rmtree(root / "datasets/14_street/labels")
    with writing(root) as folder:
        entry = folder.source("street")
        entry.shards, entry.packed = {}, ""
        commit(folder, restore_layout=True)
    assert len(entry.shards) == 1
    return derived(root)
