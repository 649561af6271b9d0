"""Images of coloured blocks, and models that can really see those: a segmenter, a detector and a chat model."""

import json
import re

import numpy as np
from PIL import Image

from mircaps_build.perception import Detection, ScoredMask
from mircaps_core import masks
from mircaps_core.folder.store import read_folder
from mircaps_core.spans import composition_of
from mircaps_fetch import add
from tests.builders import coco_json, encoded, write

SIZE = (320, 200)
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}
# The block of each colour: what it is, and where.
BLOCKS = {
    "red": ("car", (20, 100, 80, 50)),
    "blue": ("car", (220, 110, 70, 40)),
    "green": ("person", (130, 40, 40, 120)),
    "yellow": ("kite", (250, 10, 40, 40)),
}


def blocks_image(seed):
    """Each block lacks a corner, so that its mask is not its box."""
    grey = np.random.default_rng(seed).integers(60, 180, (5, 8), np.uint8)
    image = Image.fromarray(grey).resize(SIZE, Image.Resampling.BICUBIC).convert("RGB")
    for colour, (_, (x, y, width, height)) in BLOCKS.items():
        image.paste(COLOURS[colour], (x, y + 5, x + width, y + height))
        image.paste(COLOURS[colour], (x + 5, y, x + width, y + height))
    return image


def add_blocks(directory, root, labelled=("red", "blue", "green"), name="blocks", seeds=(0, 1), license="CC0-1.0"):
    files = {f"p{seed}.png": encoded(blocks_image(seed), "PNG") for seed in seeds}
    if labelled:
        files["instances.json"] = coco_json({file: [BLOCKS[colour] for colour in labelled] for file in files}, SIZE)
    return add(write(directory, files), name, root=root, license=license)


def pixels_of(image, colour):
    channels = (np.asarray(channel) for channel in image.convert("RGB").split())
    return np.logical_and.reduce([c > 205 if on else c < 50 for c, on in zip(channels, COLOURS[colour], strict=True)])


class ColourSegmenter:
    origin = "model:colour-segmenter"

    def __init__(self):
        self.encodings = 0

    def embed(self, image, size):
        self.encodings += 1
        return _ColourEmbedding([masks.encode_window(pixels_of(image, colour), 0, 0, size) for colour in COLOURS])

    for_boxes = embed


class _ColourEmbedding:
    def __init__(self, blocks):
        self._blocks = blocks

    def from_boxes(self, corners):
        found = []
        for left, top, right, bottom in np.asarray(corners, int):
            windows = [masks.decode_window(block, (left, top, right, bottom)) for block in self._blocks]
            found.append(
                ScoredMask(masks.encode_window(max(windows, key=np.sum), left, top, self._blocks[0]["size"]), 0.9)
            )
        return found

    def from_points(self, points, corners):
        return self.from_boxes(corners)

    def everything(self, taken):
        return [ScoredMask(block, 0.95) for block in self._blocks]


class BlockDetector:
    """Finds what it is asked for, each twice, and never the kite."""

    origin, vocabulary = "model:block-detector", None

    def __init__(self):
        self.asked = []

    def detect(self, image, categories):
        self.asked.append(list(categories))
        return [
            Detection(category, score, (x - slack, y, x + width, y + height))
            for category, (x, y, width, height) in BLOCKS.values()
            if category in categories and category != "kite"
            for score, slack in ((0.9, 0), (0.6, 2))
        ]


def tiny_sam():
    """SAM's real architecture and processor, with random weights."""
    import transformers

    vision = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 32, "image_size": 384}
    config = transformers.SamConfig(
        vision_config=vision
        | {"global_attn_indexes": [1], "window_size": 7, "output_channels": 32, "num_pos_feats": 16},
        prompt_encoder_config={"hidden_size": 32, "image_size": 384},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2},
    )
    sizes = {"size": {"longest_edge": 384}, "pad_size": {"height": 384, "width": 384}}
    processor = transformers.SamProcessor(transformers.SamImageProcessorPil(**sizes))
    return randomised(transformers.SamModel(config), 0.3), processor


def write_tiny_sam(directory):
    for part in tiny_sam():
        part.save_pretrained(directory)
    return directory


def randomised(model, deviation):
    import torch

    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=deviation)
    return model.eval()


def listed_objects(prompt):
    """Number, name and description of each object in a scene's or a merge's prompt."""
    return [(int(n), name, said) for n, name, said in re.findall(r"^(\d+)\. ([^,]+), [^:\n]+:? ?(.*)$", prompt, re.M)]


def scene_json(*sentences):
    """Each sentence is its text, then pairs of a phrase and its ids."""
    rows = [{"text": text, "mentions": [{"phrase": p, "ids": ids} for p, ids in links]} for text, *links in sentences]
    return json.dumps({"sentences": rows})


def good_scene(call, leave_out=()):
    sentences = []
    for number, name, said in listed_objects(call.prompt):
        phrase = " ".join(["A", *re.findall("|".join(COLOURS), said)[:1], name])
        verb = "waits" if "Merge them" in call.prompt else "stands"
        if number not in leave_out:
            sentences.append((f"{phrase} {verb} in daylight.", (phrase, [number])))
    return scene_json(*sentences)


def kind_of(call):
    kinds = {"Yes or No": "check", "Merge them": "merge", "numbered": "scene", "is outlined": "detail"}
    kinds |= {"List the kinds": "tags", "What is it?": "name", "cut out": "brief"}
    kinds |= {"in one paragraph": "plain scene", "short caption": "plain brief", "can be seen?": "looks"}
    kinds |= {"in detail": "looks", "wearing?": "looks", "doing, and": "surroundings", "next to it": "surroundings"}
    kinds |= {"shape and surface": "looks", "seen behind": "surroundings", "is beside": "surroundings"}
    return next(kind for sign, kind in kinds.items() if sign in call.prompt)


def good_model(call):
    """A chat model that looks at the pixels."""
    kind, prompt = kind_of(call), call.prompt
    if kind == "check":
        return "No" if "unicorn" in prompt else "Yes"
    if kind in ("scene", "merge"):
        return good_scene(call)
    if kind in ("plain scene", "plain brief", "looks", "surroundings"):
        return ""
    if kind == "tags":
        return "Cars, person, grey wall"
    if kind == "detail":
        return f"The {re.search('Describe that (.+?) in three', prompt)[1]} has a notch. Its surface is smooth."
    image = call.image
    colour = max(COLOURS, key=lambda colour: pixels_of(image, colour).sum())
    name = BLOCKS[colour][0] if kind == "name" else re.search("shows an? (.+?), cut", prompt)[1]
    return f"A {name}." if kind == "name" else f"A {colour} {name} with sharp corners."


def packed(root, config="grounded"):
    """The rows of the shards, without the start-up cost of `datasets`."""
    folder = read_folder(root)
    rows = [row for _, shard in folder.manifest.shards(config) for row in folder.read(shard.file).to_pylist()]
    return sorted(rows, key=lambda row: row["image_id"])


def links(row):
    """Each span's phrase, and the boxes that it points to."""
    boxes = dict(zip(row["objects"]["region_id"], map(tuple, row["objects"]["bbox"]), strict=True))
    return [(row["caption"][start:end], [boxes[id_] for id_ in ids]) for start, end, ids in composition_of(row).spans]
