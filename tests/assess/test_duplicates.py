import csv
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageOps

from mircaps_assess import assess
from mircaps_core.columns import connected
from mircaps_core.folder.clean import remove
from mircaps_fetch import add
from tests.builders import encoded, jpeg, make_image, rows, write

SIZE = (192, 128)
EDITS = (
    lambda image: encoded(image),
    lambda image: encoded(image, quality=40),
    lambda image: encoded(image.resize((100, 100))),
    lambda image: encoded(ImageOps.mirror(image)),
    lambda image: encoded(image.crop((8, 4, 186, 124))),
)


def add_originals(directory, count=40):
    add(write(directory, {f"p{seed}.jpg": jpeg(seed, SIZE) for seed in range(count)}), "originals")


def copies(count):
    return {f"copy{seed}.jpg": EDITS[seed % len(EDITS)](make_image(seed, SIZE)) for seed in range(count)}


def measured(**options):
    return assess(clip=False, quality=False, **options).assessment


def listed(root, name):
    return list(csv.DictReader((root / "assessment" / name).read_text().splitlines()))


def test_duplicates_are_counted_between_splits_and_sources_as_the_rows_mark_them(root, tmp_path):
    add_originals(tmp_path / "originals")
    add(write(tmp_path / "copies", copies(30)), "copies")

    duplicates = measured().duplicates

    assert (
        duplicates.pictures_with_twin,
        duplicates.groups,
        duplicates.largest_group,
        duplicates.identical_copies,
    ) == (60, 30, 2, 6)
    sources = {(overlap.of, overlap.within): overlap.pictures for overlap in duplicates.between_sources}
    assert sources == {("copies", "originals"): 30, ("originals", "copies"): 30}
    loaded = {row["image_id"]: row for row in rows(root, "image")}
    pairs = [(f"copies/copy{seed}", f"originals/p{seed}") for seed in range(30)]
    splits = Counter((loaded[a]["split"], loaded[b]["split"]) for pair in pairs for a, b in (pair, pair[::-1]))
    assert {(overlap.of, overlap.within): overlap.pictures for overlap in duplicates.between_splits} == splits
    assert Counter(duplicates.leaks) == Counter(row["source"] for row in loaded.values() if row["leaks"])
    assert loaded[duplicates.examples[0].image_id]["leaks"]
    assert {tuple(sorted((row["image_id"], row["twin"]))) for row in listed(root, "twins.csv")} == set(pairs)
    assert Counter(Counter(row["twin_group"] for row in listed(root, "pictures.csv")).values()) == {2: 30, 10: 1}


def test_a_leak_names_its_near_duplicate_also_outside_the_chosen_rows(root, tmp_path):
    add_originals(tmp_path / "originals")
    add(write(tmp_path / "copies", copies(30)), "copies")

    leaking = measured(split=["test", "validation"]).duplicates.leaking

    assert leaking == measured().duplicates.leaking
    assert leaking
    assert all(leaking.values())


def test_duplicates_leave_with_their_source(root, tmp_path):
    add_originals(tmp_path / "originals", 5)
    add(write(tmp_path / "copies", copies(5)), "copies")
    remove("originals")

    duplicates = measured().duplicates

    assert (
        duplicates.pictures_with_twin,
        duplicates.largest_group,
        duplicates.between_splits,
        duplicates.examples,
    ) == (0, 0, [], [])


def test_against_finds_the_users_copies_and_names_what_it_could_not_read(root, tmp_path):
    add_originals(tmp_path / "originals", 12)
    own = {f"deep/{name.upper()}": data for name, data in copies(10).items()}
    own |= {"new.jpg": jpeg(90, SIZE), "new again.jpg": jpeg(90, SIZE), "broken.png": "text", "notes.txt": "x"}

    against = measured(against=write(tmp_path / "own", own)).against

    assert (against.pictures, against.pictures_with_twin, against.by_source) == (12, 10, {"originals": 10})
    assert sum(against.by_split.values()) == 10
    assert against.unreadable == {"broken.png": "not an image"}
    assert [(row["file"], row["image_id"], row["identical"]) for row in listed(root, "against.csv")] == [
        (f"deep/COPY{seed}.JPG", f"originals/p{seed}", "false" if seed % 5 else "true") for seed in range(10)
    ]
    write(tmp_path / "own", {"new.jpg": jpeg(11, SIZE)})
    assert measured(against=tmp_path / "own").against.pictures_with_twin == 11
    assert measured().against is None
    assert not (root / "assessment" / "against.csv").exists()


def test_against_a_folder_that_holds_the_dataset_does_not_match_it_with_itself(root, tmp_path_factory):
    add_originals(tmp_path_factory.mktemp("originals"), 3)
    against = measured(against=write(root.parent, {"new.jpg": jpeg(90)})).against
    assert (against.pictures, against.pictures_with_twin) == (1, 0)


def test_against_counts_every_frame_of_a_long_still_clip(root, tmp_path):
    add_originals(tmp_path / "originals", 3)
    still, rng = np.asarray(make_image(0, SIZE).crop((6, 4, 186, 124))).clip(0, 247), np.random.default_rng(0)
    frames = {
        f"{at}.jpg": encoded(Image.fromarray(still + rng.integers(0, 9, still.shape, np.uint8))) for at in range(200)
    }
    assert measured(against=write(tmp_path / "clip", frames)).against.pictures_with_twin == 200


@pytest.mark.parametrize("seed", range(20))
def test_groups_are_what_chains_of_pairs_reach(seed):
    rng = np.random.default_rng(seed)
    pairs = rng.integers(0, 40, (rng.integers(0, 45), 2))
    reach = np.eye(40, dtype=bool)
    reach[pairs[:, 0], pairs[:, 1]] = reach[pairs[:, 1], pairs[:, 0]] = True
    assert connected(40, pairs).tolist() == np.linalg.matrix_power(reach, 64).argmax(axis=1).tolist()
