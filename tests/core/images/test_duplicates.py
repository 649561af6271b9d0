import io
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from mircaps_core.errors import MircapsError
from mircaps_core.images.duplicates import pairs_among
from mircaps_core.images.duplicates.files import find_duplicates
from mircaps_core.images.fingerprint import FINGERPRINT_BYTES, fingerprint


def prints(images):
    joined = b"".join(fingerprint(np.asarray(image)) for image in images)
    return np.frombuffer(joined, np.uint8).reshape(-1, FINGERPRINT_BYTES)


def duplicates(new, existing=None):
    return {(i, j) for i, j in pairs_among(new, existing).tolist()}


def texture(seed, size=(160, 120)):
    """Blotches at several scales, as in a photograph."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (4, 9, 18)]
    return Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))


def jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=40)
    return Image.open(file)


def cut(image, left, top, right, bottom):
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def street(background, seed, moved=0):
    rng, frame = np.random.default_rng(seed), background.copy()
    for x, y in rng.integers((5, 5), (135, 100), (4, 2)).tolist():
        ImageDraw.Draw(frame).ellipse((x + moved, y, x + moved + 20, y + 14), fill=(int(rng.choice([40, 215])),) * 3)
    return frame


def real(files):
    return [Image.open(file).convert("RGB") for file in sorted(files)]


def groups(count, pairs):
    labels = np.arange(count)
    for i, j in pairs:
        if labels[i] != labels[j]:
            labels[labels == labels[j]] = labels[i]
    return labels


EDITS = {
    "re-encoded": jpeg,
    "halved": lambda p: ImageOps.scale(p, 0.5),
    "stretched": lambda p: p.resize((416, 416)),
    "mirrored": ImageOps.mirror,
    "turned": lambda p: p.transpose(Image.Transpose.ROTATE_90),
    "brighter": lambda p: ImageEnhance.Brightness(p).enhance(1.25),
    "grey": lambda p: p.convert("L").convert("RGB"),
    "cropped all round": lambda p: cut(p, 0.1, 0.1, 0.1, 0.1),
    "cropped on one side": lambda p: cut(p, 0.1, 0, 0, 0),
    "padded": lambda p: ImageOps.pad(p, (320, 320)),
    "several at once": lambda p: jpeg(ImageOps.mirror(cut(p, 0.02, 0.07, 0.05, 0.03)).resize((200, 200))),
}


def test_fingerprint_layout_never_changes():
    image = np.zeros((48, 64, 3), np.uint8)
    image[:24, :32], image[24:] = (255, 0, 0), (255, 255, 255)

    def quarters(side, top_left, top_right, bottom):
        return bytes(([top_left] * side + [top_right] * side) * side + [bottom] * 2 * side * side)

    assert fingerprint(image) == quarters(16, 77, 0, 255) + quarters(4, 85, 128, 128) + quarters(4, 255, 128, 128)


@pytest.mark.parametrize("shape", [(1, 1), (1, 700), (31, 33), (512, 1024), (1500, 2)])
def test_a_view_has_the_fingerprint_of_its_copy(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 4), np.uint8)[..., :3]

    for view in (pixels, pixels[::-1], pixels[:, ::-1], np.rot90(pixels), np.rot90(pixels, 3), pixels[::2, ::3]):
        assert len(fingerprint(view)) == FINGERPRINT_BYTES
        assert fingerprint(view) == fingerprint(view.copy())


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_is_a_duplicate_of_its_original_only(edit):
    originals = [texture(seed) for seed in range(6)]

    assert duplicates(prints(originals), prints(map(EDITS[edit], originals))) == {(i, i + 6) for i in range(6)}


def test_nearly_all_copies_of_real_photographs_are_found(shared_data):
    photos = [ImageOps.scale(photo, 0.5) for photo in real(shared_data.glob("coco/images/*.jpg"))[1::4]]
    count = len(photos) * len(EDITS)

    found = duplicates(prints(photos), prints(edit(photo) for edit in EDITS.values() for photo in photos))

    assert all(i == j % len(photos) for i, j in found)
    assert len(found) >= 0.95 * count > 0


@pytest.mark.parametrize("source", ["traffic_cctv", "fire_smoke", "ships"])
def test_real_scenes_that_share_a_camera_or_padding_are_not_duplicates(shared_data, source):
    scenes = real(shared_data.glob(f"{source}/*/images/*.jpg"))
    assert scenes and duplicates(prints(scenes)) == set()


def test_neighbouring_frames_are_duplicates_but_other_scenes_from_the_camera_are_not():
    background = texture(0)

    found = duplicates(prints(street(background, seed, moved) for seed in range(12) for moved in (0, 2)))

    assert found == {(i, i + 1) for i in range(0, 24, 2)}


def test_cropped_copies_are_found_among_a_thousand_scenes_from_one_camera():
    background = texture(0)
    scenes = [street(background, seed) for seed in range(1000)]

    found = duplicates(prints(cut(scene, 0.06, 0.02, 0.03, 0.08) for scene in scenes[:100]), prints(scenes))

    assert sum((i, i + 100) in found for i in range(100)) >= 95
    assert len(found) <= 102


def test_plain_colours_small_shapes_and_noise_are_duplicates_only_of_their_copies():
    rng = np.random.default_rng(0)
    images = [Image.new("RGB", (64, 48), colour) for colour in ("black", "white", "red", "green", "#828282", "#808080")]
    for ground, ink in (("white", "red"), ("white", "blue"), ("skyblue", "red"), ("gray", "black")):
        for x in (10, 13, 16, 25):
            images.append(Image.new("RGB", (100, 100), ground))
            ImageDraw.Draw(images[-1]).rectangle((x, 20, x + 15, 35), fill=ink)
    images += [rng.integers(0, 256, (side, side, 3), np.uint8) for side in (8, 64, 300) for _ in range(10)]

    assert duplicates(prints(images * 2)) == {(i, i + len(images)) for i in range(len(images))}


@pytest.mark.parametrize("new_count", [1, 20, 90])
def test_a_pair_does_not_depend_on_order_company_or_which_is_new(new_count):
    rng = np.random.default_rng(new_count)
    # Crops of up to 16% put many pairs near the thresholds.
    everything = prints(cut(texture(i % 12), *rng.uniform(0, 0.16, 4)) for i in range(144))
    expected = duplicates(everything)
    chosen = rng.permutation(144)[:120].tolist()

    found = duplicates(everything[chosen[:new_count]], everything[chosen[new_count:]])

    assert 200 < len(expected) < 12 * 66
    pairs = (pair for pair in combinations(range(120), 2) if pair[0] < new_count)
    assert found == {(i, j) for i, j in pairs if tuple(sorted((chosen[i], chosen[j]))) in expected}


@pytest.mark.parametrize("kind", ["identical", "noisy", "batches of copies", "blank"])
@pytest.mark.parametrize("new_count", [3, 300, 600])
def test_a_huge_cluster_stays_connected_with_few_pairs(kind, new_count):
    rng = np.random.default_rng(0)
    cluster = prints([np.zeros((4, 4, 3), np.uint8) if kind == "blank" else texture(0)]).repeat(600, axis=0)
    if kind == "noisy":
        cluster += rng.integers(0, 3, cluster.shape, np.uint8)
    if kind == "batches of copies":
        cluster += rng.integers(0, 4, (6, FINGERPRINT_BYTES), np.uint8).repeat(100, axis=0)

    found = duplicates(cluster[:new_count], cluster[new_count:])

    assert len(set(groups(600, found))) == 1
    assert len(found) <= 10 * 600
    assert all(i < min(j, new_count) for i, j in found)


def test_nothing_new_gives_no_pairs():
    existing = prints([texture(0)] * 2)

    assert pairs_among(existing[:0], existing).shape == pairs_among(existing[:1]).shape == (0, 2)


def test_files_and_folders_give_pairs_of_paths(tmp_path):
    (tmp_path / "old" / ".cache").mkdir(parents=True)
    seeds = {"a.jpg": 1, "b.PNG": 1, "c.jpg": 2, "old/d.jpg": 2, "old/e.jpg": 3, "old/f.png": 3, "old/.cache/g.jpg": 1}
    for name, seed in seeds.items():
        texture(seed).save(tmp_path / name)
    a, b, c, d, e, f, _ = (tmp_path / name for name in seeds)

    assert find_duplicates(tmp_path) == [(a, b), (c, d), (e, f)]
    assert find_duplicates([str(c), c], against=tmp_path) == [(c, d)]
    assert find_duplicates([]) == []


def test_a_missing_or_damaged_file_is_named(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8")

    with pytest.raises(MircapsError, match=r"cut\.jpg cannot be read"):
        find_duplicates(tmp_path)
    with pytest.raises(MircapsError, match="no file or folder"):
        find_duplicates(tmp_path / "none")
