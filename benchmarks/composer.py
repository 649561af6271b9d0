"""The composer on COCO's photographs: how many openings it links, and its CPU time an image.

python -m benchmarks.composer COCO_DIR [--half tuning|held-out] [--paper-categories] [--show N] [--sheets DIR]

The linker's rules were chosen on every other photograph by id (`tuning`). `--sheets` draws 100 of the openings' links,
20 to a sheet, for somebody to judge.
"""

import argparse
import json
import random
import time
from collections import defaultdict
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from mircaps_core.categories import CATEGORIES, category_of
from mircaps_core.masks import rle_of
from mircaps_core.text.cleanse import cleanse
from mircaps_core.text.compose import compose
from mircaps_core.text.linking import SceneObject

CELL, COLUMNS, ROWS = (400, 330), 5, 4


def photographs(directory, half, paper_categories):
    """Each one's file, and the arguments of `compose`."""
    labels = json.loads((directory / "instances.json").read_text())
    names = {each["id"]: category_of(each["name"]) for each in labels["categories"]}
    captions, boxes = defaultdict(list), defaultdict(list)
    for each in json.loads((directory / "captions.json").read_text())["annotations"]:
        captions[each["image_id"]].append(cleanse(each["caption"]))
    for each in labels["annotations"]:
        if not each["iscrowd"] and (not paper_categories or names[each["category_id"]] in CATEGORIES):
            boxes[each["image_id"]].append(each)
    for image in sorted(labels["images"], key=lambda each: each["id"])[half == "held-out" :: 2]:
        size, objects = (image["height"], image["width"]), []
        for each in boxes[image["id"]]:
            mask = rle_of(each["segmentation"], size)["counts"]
            objects.append(SceneObject(str(each["id"]), names[each["category_id"]], each["bbox"], [], mask))
        if objects:
            yield directory / "images" / image["file_name"], (*size[::-1], captions[image["id"]], objects)


def opening_links(arguments):
    caption, spans = compose(*arguments)
    opening = next((each for each in arguments[2] if caption.startswith(each)), "")
    return opening, [span for span in spans if span.end <= len(opening)]


def links_of(photos):
    for file, arguments in photos:
        text, spans = opening_links(arguments)
        yield from ((file, arguments, text, span) for span in spans)


def draw(photos, out):
    links = list(links_of(photos))
    # Links of the other captions make up the hundred.
    shown = {(file, text) for file, _, text, _ in links}
    others = [(file, (*each[:2], [text], each[3])) for file, each in photos for text in each[2]]
    more = [each for each in links_of(others) if (each[0], each[2]) not in shown]
    links = (links + random.Random(0).sample(more, len(more)))[:100]
    out.mkdir(parents=True, exist_ok=True)
    font = ImageFont.load_default(15)
    for first in range(0, len(links), COLUMNS * ROWS):
        sheet = Image.new("RGB", (CELL[0] * COLUMNS, CELL[1] * ROWS), "white")
        for at, (file, arguments, text, (start, end, ids)) in enumerate(links[first : first + COLUMNS * ROWS]):
            photo = Image.open(file).convert("RGB")
            for item in arguments[3]:
                if item.region_id in ids:
                    x, y, width, height = item.bbox
                    ImageDraw.Draw(photo).rectangle((x, y, x + width, y + height), outline="magenta", width=4)
            photo.thumbnail((CELL[0] - 6, CELL[1] - 60))
            left, top = at % COLUMNS * CELL[0], at // COLUMNS * CELL[1]
            sheet.paste(photo, (left, top))
            words = f"{first + at + 1}. {text[:start]}[{text[start:end].upper()}]{text[end:]}"
            lines = "\n".join(words[cut : cut + 52] for cut in range(0, 156, 52))
            ImageDraw.Draw(sheet).text((left, top + CELL[1] - 58), lines, "black", font, spacing=1)
        sheet.save(out / f"links-{first // (COLUMNS * ROWS) + 1}.png")


def microseconds(scenes):
    def once():
        start = time.process_time()
        for arguments in scenes:
            compose(*arguments)
        return time.process_time() - start

    return min(once() for _ in range(20)) / len(scenes) * 1e6


def crowds(count):
    rng = random.Random(0)
    for _ in range(20):
        objects = []
        for number in range(count // 2):
            x, y, side = rng.uniform(0, 900), rng.uniform(0, 500), rng.uniform(10, 100)
            captions = [f"A man in a coat with {number} buttons.", "The man is walking."] * (number % 8 == 0)
            objects.append(SceneObject(f"p{number}", "person", (x, y, side, 3 * side), captions))
            objects.append(SceneObject(f"h{number}", "head", (x + side / 4, y, side / 2, side / 2), []))
        yield 1000, 800, ["A crowd of people walks down a street.", "A woman crosses a road."], objects


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--paper-categories", action="store_true", help="keep only boxes of the paper's 15")
    parser.add_argument("--show", type=int, default=0, help="print this many captions")
    parser.add_argument("--sheets", type=Path)
    args = parser.parse_args()
    photos = list(photographs(args.directory, args.half, args.paper_categories))
    for file, arguments in photos[: args.show]:
        caption, spans = compose(*arguments)
        for start, end, ids in reversed(spans):
            caption = f"{caption[:start]}[{caption[start:end]}]{len(ids) if len(ids) > 1 else ''}{caption[end:]}"
        print(int(file.stem), caption)
    scenes = [arguments for _, arguments in photos]
    for name, tried in {"": scenes, " given one caption": [(*s[:2], s[2][:1], s[3]) for s in scenes]}.items():
        print(f"Openings linked{name}: {sum(bool(opening_links(each)[1]) for each in tried)} of {len(tried)}")
    print(f"A photograph: {microseconds(scenes):.0f} microseconds")
    for count in (40, 800):
        print(f"A crowd of {count} boxes: {microseconds(list(crowds(count))):.0f} microseconds")
    return draw(photos, args.sheets) if args.sheets else None


if __name__ == "__main__":
    main()
