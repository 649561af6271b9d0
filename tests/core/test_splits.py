from collections import Counter

from PIL import ImageOps

from mircaps_core.folder.clean import remove
from mircaps_core.splits import assign_splits
from mircaps_fetch import add
from tests.builders import encoded, jpeg, make_image, rows, write


def splits_of(paths, duplicates=(), source="s"):
    return assign_splits(source, paths, [None] * len(paths), duplicates)


def test_the_shares_are_about_80_10_10():
    counts = Counter(splits_of([f"{number:06}.jpg" for number in range(10_000)]))

    assert abs(counts["train"] - 8000) < 150
    assert abs(counts["validation"] - 1000) < 100
    assert abs(counts["test"] - 1000) < 100


def test_an_images_split_depends_on_no_unrelated_image():
    paths = [f"{number}.jpg" for number in range(200)]

    assert splits_of(paths[::-2]) == splits_of(paths)[::-2]


def test_variants_and_neighbouring_frames_share_a_split():
    seen = set()
    for number in range(60):
        variants = [f"train/s{number}_jpg.rf.{'a' * 32}.jpg", f"valid/s{number}_png_jpg.rf.{'b' * 32}.jpg"]
        variants += [f"s{number}_aug2.jpg", f"s{number} - Copy.jpg"]
        frames = [f"clip{number}_mp4-{frame}_jpg.rf.{'c' * 32}.jpg" for frame in range(0, 100, 10)]
        for group in (variants, frames):
            (split,) = set(splits_of(group))
            seen.add(split)
    assert len(seen) == 3


def test_a_stored_split_stays_and_newcomers_follow_it():
    stored = ["test", "train", None, "validation", None]

    splits = assign_splits("s", list("abcde"), stored, [(0, 1), (0, 2), (3, 4)])

    assert splits == ["test", "train", "train", "validation", "validation"]


def test_one_long_video_is_trained_on():
    for source in "abcdefghijklmnopqrst":
        assert set(splits_of([f"frame{number}.jpg" for number in range(300)], source=source)) == {"train"}


def test_copies_under_unrelated_names_share_a_split(root):
    files = {f"a{seed}.jpg": jpeg(seed, (192, 128)) for seed in range(40)}
    files |= {f"b{seed}.jpg": encoded(ImageOps.mirror(make_image(seed, (150, 100))), quality=70) for seed in range(40)}

    summary = add(write("in", files), "x")

    split = {row["image_id"]: row["split"] for row in rows(root, "image")}
    assert all(split[f"x/a{seed}"] == split[f"x/b{seed}"] for seed in range(40))
    assert (len(set(split.values())), summary.leaks) == (3, 0)


def test_a_duplicate_in_another_sources_training_split_flags_a_leak_until_it_is_removed(root):
    def state():
        return {row["image_id"]: (row["split"], row["leaks"]) for row in rows(root, "image")}

    add(write("one", {f"{seed}.jpg": jpeg(seed) for seed in range(40)}), "one")
    alone = state()
    summary = add(
        write("two", {f"{seed}.jpg": encoded(make_image(seed), quality=60 + seed % 2 * 35) for seed in range(40)}),
        "two",
    )

    both = state()
    for own, other in (("one", "two"), ("two", "one")):
        for seed in range(40):
            split, leaks = both[f"{own}/{seed}"]
            assert leaks == (split != "train" and both[f"{other}/{seed}"][0] == "train")
    assert summary.leaks == sum(leaks for name, (_, leaks) in both.items() if name.startswith("two")) > 0
    assert all(both[name][0] == split for name, (split, _) in alone.items())
    remove("two")
    assert state() == alone
