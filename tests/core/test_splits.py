from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageOps

from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import remove
from mircaps_core.splits import RelatedNames, assign_splits
from mircaps_fetch import add
from tests.builders import coco_json, encoded, jpeg, make_image, rows, write


def splits_of(paths, source="s", inputs=None):
    names = RelatedNames(paths, inputs)
    return assign_splits(source, names.keys, list(map(str, range(len(paths)))), [None] * len(paths), names.links())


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

    splits = assign_splits("s", list("abcde"), list("abcde"), stored, [(0, 1), (0, 2), (3, 4)])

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
    assert summary.leaks_elsewhere == sum(leaks for name, (_, leaks) in both.items() if name.startswith("one")) > 0
    assert all(both[name][0] == split for name, (split, _) in alone.items())
    remove("two")
    assert state() == alone


@pytest.mark.parametrize(
    "pattern",
    [
        "clip{clip}/{frame:04}.jpg",
        "clip{clip}_{frame:06}.jpg",
        "day{clip}/frame{frame}.png",
        "{clip}/cam_frame_{frame}.jpg",
    ],
)
def test_unrelated_clips_are_shared_out_whole(pattern):
    splits = splits_of([pattern.format(clip=clip, frame=frame) for clip in range(40) for frame in range(20)])

    assert all(len(set(splits[start : start + 20])) == 1 for start in range(0, 800, 20))
    assert len(set(splits)) == 3 and splits.count("train") > 500


def test_clips_that_are_added_one_by_one_are_unrelated_too():
    splits = splits_of([f"frame{frame}.jpg" for frame in range(5)] * 40, inputs=[str(n // 5) for n in range(200)])

    assert len(set(splits)) == 3


@pytest.mark.parametrize("twin", ["infrared/{:04}.jpg", "augmented/{:04}.jpg", "export/train/{:04}_jpg.rf.abcdef.jpg"])
def test_other_views_of_one_image_share_its_split(twin):
    splits = splits_of([pattern.format(number) for pattern in ("visible/{:04}.jpg", twin) for number in range(50)])

    assert splits[:50] == splits[50:] and len(set(splits)) == 3


def pan(seed, count):
    """Each frame shares three quarters of its view with the last, which is too little for a near-duplicate."""
    cells = np.random.default_rng(seed).integers(0, 256, (8, 3 * count + 9, 3), np.uint8)
    street = Image.fromarray(cells).resize((24 * count + 72, 64), Image.Resampling.BICUBIC)
    return [encoded(street.crop((24 * frame, 0, 24 * frame + 96, 64))) for frame in range(count)]


def test_a_panning_cameras_frames_share_a_split_and_numbered_photographs_do_not(root):
    files = {f"gate{clip}_{n:06}.jpg": frame for clip in range(20) for n, frame in enumerate(pan(clip, 6))}

    add(write("in", files | {f"IMG_{seed:04}.jpg": jpeg(seed) for seed in range(40)}), "x")

    splits = {(row["file_name"].partition("_")[0], row["split"]) for row in rows(root, "image")}
    assert Counter(name for name, _ in splits) == {"IMG": 3} | {f"gate{clip}": 1 for clip in range(20)}
    assert len({split for name, split in splits if name != "IMG"}) > 1


def test_a_rotated_roboflow_copy_in_another_source_is_a_leak_and_a_namesake_is_not(root):
    def export(mark, image_of):
        return write(mark, {f"p{seed}_jpg.rf.{mark * 32}.jpg": encoded(image_of(seed)) for seed in range(40)})

    add(export("a", lambda seed: make_image(seed, (192, 128))), "a")
    add(export("b", lambda seed: make_image(seed + 100 * (seed % 2), (192, 128)).rotate(12 + seed // 2)), "b")

    found = {(row["source"], int(row["file_name"][1:].partition("_")[0])): row for row in rows(root, "image")}
    for (source, seed), row in found.items():
        other = found["b" if source == "a" else "a", seed]
        assert row["leaks"] == (seed % 2 == 0 and row["split"] != "train" == other["split"])
    assert any(row["leaks"] for row in found.values())


@pytest.mark.parametrize(
    "files",
    [
        {"train/a.jpg": 0, "Valid/b.jpg": 1, "images/test2017/c.jpg": 2},
        {"a.jpg": 0, "b.jpg": 1, "c.jpg": 2}
        | {
            f"ImageSets/Main/{name}.txt": text
            for name, text in {"train": "a", "val": "b", "test": "c", "trainval": "a\nb"}.items()
        },
        {"a.jpg": 0, "b.jpg": 1, "c.jpg": 2}
        | {
            f"instances_{name}2017.json": coco_json({f"{image}.jpg": []})
            for name, image in {"train": "a", "val": "b", "test": "c"}.items()
        },
    ],
)
def test_keep_splits_takes_directories_lists_and_the_names_of_label_files(root, files):
    add(
        write("in", {name: jpeg(own) if isinstance(own, int) else own for name, own in files.items()}),
        "x",
        keep_splits=True,
    )

    assert [row["split"] for row in rows(root, "image")] == ["train", "validation", "test"]


def test_kept_splits_flag_their_leaks_and_never_move_a_stored_image(root):
    with pytest.raises(MircapsError, match="no split of its own"):
        add(write("plain", {"a.jpg": jpeg(0)}), "x", keep_splits=True)
    first, second = pan(0, 2)
    files = {"train/p_jpg.rf.aaaaaa.jpg": jpeg(1), "test/p_jpg.rf.bbbbbb.jpg": encoded(make_image(1).rotate(15))}
    files |= {"train/gate_1.jpg": first, "test/gate_2.jpg": second, "test/alone.jpg": jpeg(2), "extra/e.jpg": jpeg(3)}

    summary = add(write("in", files), "x", keep_splits=True)
    moved = add(write("moved", {"train/alone.jpg": jpeg(2)}), "x", keep_splits=True)

    assert (summary.leaks, summary.counts) == (2, {"image given a split: the input names none for it": 1})
    assert "stays in the split that it has" in next(iter(moved.counts))
    assert (rows(root, "image")[0]["image_id"], rows(root, "image")[0]["split"]) == ("x/alone", "test")


def test_the_advice_on_an_inputs_own_split_works(root):
    path = write(
        "in", {f"{split}/{split}{n}.jpg": jpeg(n + len(split) * 9) for split in ("train", "test") for n in range(5)}
    )

    assert "remove x and add it with --keep-splits" in " ".join(add(path, "x").notes)
    remove("x")
    assert add(path, "x", keep_splits=True).rows["image"] == {"train": 5, "test": 5}
