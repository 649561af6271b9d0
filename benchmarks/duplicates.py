"""Recall, precision and speed of the near-duplicate finder, on copies and scenes made from real photographs.

python benchmarks/duplicates.py PHOTOS [--only quality|speed] [--half tuning|report]

PHOTOS is a folder of unrelated photographs, searched recursively. The thresholds were chosen on the even-numbered
files; figures are reported on the odd-numbered ones.
"""

import argparse
import io
import time
import timeit
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from mircaps_core.images.duplicates import pairs_among
from mircaps_core.images.duplicates.sketches import Bytes
from mircaps_core.images.fingerprint import FINGERPRINT_BYTES, fingerprint

Photo = Image.Image
Random = np.random.Generator


def fingerprints(images: Iterable[Photo | Bytes]) -> Bytes:
    joined = b"".join(fingerprint(np.asarray(image)) for image in images)
    return np.frombuffer(joined, np.uint8).reshape(-1, FINGERPRINT_BYTES)


def reencode(image: Photo, rng: Random) -> Photo:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(rng.integers(30, 90)))
    return Image.open(file)


def cut(image: Photo, sides: Iterable[float]) -> Photo:
    left, top, right, bottom = sides
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def mixed(image: Photo, rng: Random) -> Photo:
    for name in ("cropped", "stretched", "brightness scaled", "mirrored" if rng.random() < 0.5 else "resized"):
        image = EDITS[name](image, rng)
    return reencode(image, rng)


EDITS: dict[str, Callable[[Photo, Random], Photo]] = {
    "re-encoded": reencode,
    "resized": lambda p, rng: ImageOps.scale(p, rng.uniform(0.25, 0.9)),
    "stretched": lambda p, rng: p.resize((416, 416), Image.Resampling.BILINEAR),
    "mirrored": lambda p, rng: ImageOps.mirror(p),
    "turned or upside down": lambda p, rng: p.transpose(Image.Transpose(int(rng.integers(1, 7)))),
    "brightness scaled": lambda p, rng: ImageEnhance.Brightness(p).enhance(rng.uniform(0.7, 1.3)),
    "brightness shifted": lambda p, rng: p.point((np.arange(256) + rng.integers(-40, 41)).clip(0, 255).tolist() * 3),
    "grey": lambda p, rng: p.convert("L").convert("RGB"),
    "cropped": lambda p, rng: cut(p, rng.uniform(0, 0.1, 4)),
    "cropped by 5% all round": lambda p, rng: cut(p, [0.05] * 4),
    "cropped by a full 10%": lambda p, rng: cut(p, 0.1 * (rng.integers(1, 16) >> np.arange(4) & 1)),
    "padded": lambda p, rng: ImageOps.pad(p, (416, 416), color=(int(rng.choice([0, 114, 255])),) * 3),
    "crop, stretch, brightness and JPEG": mixed,
}


def scene(background: Photo, photos: list[Photo], rng: Random, frames: int = 2) -> list[Photo]:
    """Consecutive frames of 3 to 6 objects, 8 to 22% of a side long, that move up to 1.5% a frame each way."""
    size = np.array(background.size)
    result = [background.copy() for _ in range(frames)]
    for _ in range(rng.integers(3, 7)):
        width, height = (rng.uniform(0.08, 0.22, 2) * size).astype(int).tolist()
        thing = cut(photos[rng.integers(len(photos))], rng.uniform(0.3, 0.45, 4))
        thing = thing.resize((width, height), Image.Resampling.NEAREST)
        outline = Image.new("L", thing.size)
        ImageDraw.Draw(outline).ellipse((0, 0, width, height), fill=255)
        start, velocity = rng.uniform(0, 0.85, 2), rng.uniform(-0.015, 0.015, 2)
        for step, frame in enumerate(result):
            frame.paste(thing, ((start + step * velocity) * size).astype(int).tolist(), outline)
    return result


def plain_images(rng: Random, count: int) -> Iterator[Photo | Bytes]:
    """In turn: a plain colour, a plain colour with a small shape, an aircraft on blue sky, and noise."""
    aircraft = np.array([(10, 0), (2, 1), (-2, 9), (-4, 9), (-2, 1), (-8, 1), (-10, 4), (-10, 0)], float)
    aircraft = np.concatenate([aircraft, aircraft[::-1] * [1, -1]])
    for _ in range(count // 4):
        yield Image.new("RGB", (64, 48), tuple(rng.integers(0, 256, 3).tolist()))
        image = Image.new("RGB", (160, 120), tuple(rng.integers(0, 256, 3).tolist()))
        corner = rng.integers(0, 100, 2)
        box = [*corner.tolist(), *(corner + rng.integers(8, 30, 2)).tolist()]
        ImageDraw.Draw(image).rectangle(box, fill=tuple(rng.integers(0, 256, 3).tolist()))
        yield image
        sky = rng.normal((100, 150, 220), 8) + np.linspace(0, rng.uniform(0, 25), 120)[:, None, None]
        image = Image.fromarray(sky.clip(0, 255).astype(np.uint8).repeat(160, axis=1))
        points = aircraft @ (rng.normal(0, 1, (2, 2)) + np.eye(2) * rng.uniform(1, 4)) + rng.normal((80, 60), 10)
        ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=(int(rng.integers(20, 255)),) * 3)
        yield image
        yield rng.integers(0, 256, (48, 64, 3), np.uint8)


def collages(photos: list[Photo], rng: Random, count: int) -> Iterator[Bytes]:
    """Unrelated images in any number: a sky, a ground and a subject, each from a random part of a random photo."""
    sheets = [np.asarray(photo.resize((side, side))) for photo in photos for side in (48, 64, 96)]

    def part() -> Bytes:
        sheet = sheets[rng.integers(len(sheets))]
        top, left = rng.integers(len(sheet) - 31, size=2)
        return sheet[top : top + 32, left : left + 32]

    for horizon, top, left, height, width in rng.integers((10, 4, 4, 8, 8), (22, 14, 14, 18, 18), (count, 5)):
        image = part().copy()
        image[horizon:] = part()[horizon:]
        image[top : top + height, left : left + width] = part()[:height, :width]
        yield image


def planted(photos: list[Photo], rng: Random) -> Iterator[tuple[Photo | Bytes, str, str]]:
    """Images with their family and kind. A family's first image is the original, and the rest are its copies."""
    for number, photo in enumerate(photos):
        yield photo, f"photo {number}", "original"
        for kind, edit in EDITS.items():
            yield edit(photo, rng), f"photo {number}", kind
        yield reencode(cut(photo, rng.uniform(0, 0.03, 4)).rotate(rng.uniform(-1, 1)), rng), f"photo {number}", "shaken"
        for take in range(6):
            first, second = scene(photo, photos, rng)
            yield reencode(first, rng), f"camera {number} {take}", "original"
            yield reencode(second, rng), f"camera {number} {take}", "next frame"
    for number, image in enumerate(plain_images(rng, 2000)):
        yield image, f"plain {number}", "original"


def quality(photos: list[Photo]) -> None:
    labelled = [(fingerprints([p]), family, kind) for p, family, kind in planted(photos, np.random.default_rng(0))]
    prints, families, kinds = zip(*labelled, strict=True)
    pairs = {(i, j) for i, j in pairs_among(np.concatenate(prints)).tolist()}
    wanted, found = Counter[str](), Counter[str]()
    for index, kind in enumerate(kinds):
        if kind == "original":
            original = index
        else:
            wanted[kind] += 1
            found[kind] += (original, index) in pairs
    for kind, count in wanted.items():
        print(f"{kind:36} {found[kind]:4} of {count:4}  {found[kind] / count:.1%}")
    # Pairs of two copies are left out, since they would flatter the precision.
    false = Counter(
        f"{families[i].split()[0]} and {families[j].split()[0]}"
        for i, j in pairs
        if families[i] != families[j] and kinds[i] == kinds[j] == "original"
    )
    print(f"recall {found.total() / wanted.total():.2%} of {wanted.total()}")
    print(f"precision {found.total() / (found.total() + false.total()):.2%}; false pairs: {dict(false)}")
    print(f"negatives: {len(photos) * len(list(combinations(range(7), 2)))} pairs of scenes from one camera")


def timed(name: str, new: Bytes, existing: Bytes | None = None) -> set[tuple[int, int]]:
    start = time.perf_counter()
    pairs = pairs_among(new, existing)
    print(f"{name:44} {time.perf_counter() - start:6.2f} s  {len(pairs):7,} pairs", flush=True)
    return {(i, j) for i, j in pairs.tolist()}


def camera_frames(photos: list[Photo], rng: Random, cameras: int, scenes: int) -> Iterator[Photo]:
    """Four images a scene: three consecutive frames and a cropped copy of the first."""
    small = [photo.resize((160, 120)) for photo in photos]
    for background in small[:cameras]:
        for _ in range(scenes):
            frames = scene(background, small, rng, frames=3)
            yield from (*frames, EDITS["cropped"](frames[0], rng))


def speed(photos: list[Photo]) -> None:
    rng = np.random.default_rng(0)
    pixels = np.asarray(photos[0].resize((640, 480)))
    print(f"fingerprint of 640x480: {min(timeit.repeat(lambda: fingerprint(pixels), number=1000, repeat=3)):.3f} ms")
    unrelated = fingerprints(collages(photos, rng, 141_000))
    timed("5,000 unrelated", unrelated[:5000])
    timed("10 new, 141,000 existing", fingerprints(photos[:10]), unrelated)
    timed("5,000 new, 136,000 existing", unrelated[:5000], unrelated[5000:])
    timed("141,000 unrelated", unrelated)
    small = [photo.resize((160, 120)) for photo in photos[:120]]
    timed("5,000 variants of 120 photos", fingerprints(mixed(small[i % len(small)], rng) for i in range(5000)))
    pairs = timed("20,000 frames from 12 cameras", fingerprints(camera_frames(photos, rng, 12, 417)))
    for kind, step in (("next frames", 1), ("cropped copies", 3)):
        print(f"  {kind} found: {np.mean([(i, i + step) in pairs for i in range(0, 12 * 417 * 4, 4)]):.1%}")
    print(f"  pairs of different scenes: {sum(i // 4 != j // 4 for i, j in pairs):,}")
    still = np.asarray(small[0].resize((64, 48))).clip(4, 251) - 4
    timed("10,000 alike", fingerprints(still + rng.integers(0, 9, still.shape, np.uint8) for _ in range(10_000)))
    tracemalloc.start()
    pairs_among(unrelated)
    print(f"peak memory for 141,000: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")


def load(folder: Path) -> list[Photo]:
    files = sorted(path for path in folder.rglob("*") if path.parent.name != "panoptic" and "metrics" not in path.parts)
    return [Image.open(path).convert("RGB") for path in files if path.suffix.lower() in {".jpg", ".jpeg", ".png"}]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", choices=["quality", "speed"])
    parser.add_argument("--half", choices=["tuning", "report"], default="report")
    arguments = parser.parse_args()
    everything = load(arguments.photos)
    if arguments.only != "speed":
        quality(everything[arguments.half == "report" :: 2])
    if arguments.only != "quality":
        speed(everything)
