"""Generated scenes of look-alikes, as grounded images, and a small model of a real architecture to learn them.

A scene has two or three balls that are the same pixel for pixel, and a kite, each in its own cell of a 3 by 3 grid.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from benchmarks.caption_models import random_model, smolvlm
from mircaps_build.grounding.image import GroundingImage, Instance
from mircaps_core import masks
from mircaps_core.images.files import ImageFile

SIDE, SIZE = 96, 22
COLOURS = ("red", "blue", "yellow", "green", "white", "orange")
PLACES = ("top left", "top", "top right", "left", "centre", "right", "bottom left", "bottom", "bottom right")
BEARINGS = ("Northwest", "North", "Northeast", "West", "Centre", "East", "Southwest", "South", "Southeast")


class Scenes:
    """The same images for the same seeds. Has what the examples read of `GroundedImages`."""

    def __init__(self, directory: Path, seeds: range, *, place_first: bool = False) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._scenes = [_scene(directory, seed, place_first) for seed in seeds]

    def __iter__(self) -> Any:
        return iter(self._scenes)

    def __getitem__(self, at: int) -> tuple[GroundingImage, dict[str, Any]]:
        return self._scenes[at]


def _scene(directory: Path, seed: int, place_first: bool) -> tuple[GroundingImage, dict[str, Any]]:
    random = np.random.default_rng(seed)
    names = list(random.permutation(["ball"] * random.integers(2, 4) + ["kite"]))
    colours = dict(zip(("ball", "kite"), random.choice(COLOURS, 2, replace=False), strict=True))
    image, items, caption = Image.new("RGB", (SIDE, SIDE), (70, 70, 70)), [], ""
    spans: dict[str, list[Any]] = {"start": [], "end": [], "region_ids": []}
    for at, (name, cell) in enumerate(zip(map(str, names), random.permutation(9), strict=False)):
        x, y = (np.array([cell % 3, cell // 3]) * 32 + random.integers(2, 9, 2)).tolist()
        shape = Image.new("1", image.size)
        pen = ImageDraw.Draw(shape)
        (pen.ellipse if name == "ball" else pen.rectangle)((x, y, x + SIZE - 1, y + SIZE - 1), 1)
        image.paste(str(colours[name]), mask=shape)
        phrase = f"{'An' if colours[name] == 'orange' else 'A'} {colours[name]} {name}"
        said, mask = f"{phrase} is at the {PLACES[cell]}.", masks.encode(np.asarray(shape))
        own = f"{BEARINGS[cell]}: {phrase}." if place_first else said
        items.append(Instance(at, name, (x, y, SIZE, SIZE), mask=mask, brief=own, description=own))
        for column, value in zip(spans.values(), (len(caption), len(caption) + len(phrase), [str(at)]), strict=True):
            column.append(value)
        caption += f"{said} "
    image.save(path := directory / f"{seed}.png", compress_level=1)
    row = {"caption": caption.strip(), "spans": spans, "objects": {"region_id": [item.id for item in items]}}
    return GroundingImage(str(seed), f"{seed:064x}", ImageFile(path), SIDE, SIDE, items=items), row | {
        "method": "model"
    }


def write_small_smolvlm(directory: Path) -> None:
    """SmolVLM's architecture with random weights. A tile is 96 pixels a side, and nine tokens."""
    texts = [f" An A {colour} ball kite is at the {place}." for colour in COLOURS for place in PLACES]
    texts.append(f"Picture: Describe each object. {' '.join(BEARINGS)}")
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 6, "initializer_range": 0.04}
    ends = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text = shape | ends | {"vocab_size": 400, "num_hidden_layers": 4}
    config, processor = smolvlm(texts, text, shape | {"num_hidden_layers": 2, "image_size": SIDE, "patch_size": 16})
    model = random_model(config, processor.tokenizer, "cpu", torch.float32)
    # At their usual initial size the positions drown in the pixels, and no place is ever learnt.
    torch.nn.init.normal_(model.model.vision_model.embeddings.position_embedding.weight)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
