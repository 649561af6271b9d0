"""DRC's inputs: the image, each object's token and crop, and where its mask lies among the patches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image, ImageChops
from torch import Tensor

from mircaps_build.engines.local.chat import ChatFormat
from mircaps_build.labellers.examples import Regions
from mircaps_build.labellers.id_patches import LAYOUTS, MARKS
from mircaps_build.training.vision_language import IGNORED, Inputs, padded
from mircaps_core.errors import MircapsError

ID_TOKENS = tuple(f"<obj{number}>" for number in range(16))
MOST_TOKENS_AN_OBJECT = 256

_CROP_PIXELS = 336 * 336
_CUT = "MIRCAPSCUT"


@dataclass
class Encoded:
    """One pass's prompt. `patches` counts those of the image and its crops."""

    tokens: list[int]
    pixels: Inputs
    marks: list[Tensor]
    patches: int
    labels: list[int] = field(default_factory=list)


class RegionFormat:
    """The answer is, for each object in turn, its token, its description and the model's end token."""

    def __init__(self, model: Any, processor: Any, max_pixels: int | None, *, id_embedding: bool = True) -> None:
        self._chat = chat = ChatFormat(model, processor, max_pixels)
        assert chat.family
        self._family, self._processor, self._id_embedding = chat.family, processor, id_embedding
        self._cut, self._side = LAYOUTS[model.config.model_type].cut, model.config.vision_config.patch_size
        self._image_token = model.config.image_token_id
        self.ids: list[int] = processor.tokenizer.convert_tokens_to_ids(list(ID_TOKENS))
        self.pad: int = processor.tokenizer.pad_token_id or 0
        self.end: int = processor.tokenizer.eos_token_id
        cut = {"type": "text", "text": _CUT}
        turn = {"role": "user", "content": [cut, {"type": "image"}, cut]}
        before, self._image, after = processor.apply_chat_template([turn], add_generation_prompt=True).split(_CUT)
        self._before, self._after = self._tokens(f"{before}Picture:"), self._tokens(f"\nDescribe each object.{after}")

    def encode(self, regions: Regions, ids: Sequence[int]) -> Encoded:
        """`ids` are the objects' tokens."""
        image = self._chat.fit(regions.image)
        options = self._chat.image_options(image)
        parts = [self._process(image, options)]
        tokens = self._before + parts[0].pop("input_ids")[0].tolist()
        for id_, name, crop in zip(ids, regions.names, map(self._chat.fit, regions.crops), strict=True):
            budget = min(_CROP_PIXELS, self._chat.max_pixels)
            parts.append(
                self._process(crop, self._family.image_options(self._processor.image_processor, crop.size, budget))
            )
            tokens += [*self._tokens("\n"), id_, *self._words(name)[:20], *parts[-1].pop("input_ids")[0].tolist()]
        pixels = {name: torch.cat([part[name] for part in parts], self._family.tile_axis) for name in parts[0]}
        marks = self._marks(regions.masks, ids, options) if self._id_embedding else []
        return Encoded(tokens + self._after, pixels, marks, len(self._cut(pixels["pixel_values"], self._side)))

    def batch(self, passes: Sequence[Encoded]) -> Inputs:
        """Padded on the left, for `generate`."""
        return self._joined(passes, "left")

    def collate(self, examples: Sequence[Regions]) -> Inputs:
        return self.training_batch(list(map(self.answered, examples)))

    def answered(self, regions: Regions) -> Encoded:
        """With the answer, of which the loss counts the descriptions alone."""
        own = self.encode(regions, self.ids[: len(regions.names)])
        own.labels = [IGNORED] * len(own.tokens)
        for id_, description in zip(self.ids, regions.descriptions, strict=False):
            # One that is cut has no end, or the model would learn to stop in mid-sentence.
            words = [*self._words(description), self.end][:MOST_TOKENS_AN_OBJECT]
            own.tokens += [id_, *words]
            own.labels += [IGNORED, *words]
        if len(own.tokens) > (self._chat.context_length or len(own.tokens)):
            raise MircapsError(f"An example's {len(own.tokens):,} tokens overflow the context. Lower --max-pixels.")
        return own

    def training_batch(self, passes: Sequence[Encoded]) -> Inputs:
        """The objects' tokens are drawn anew each time."""
        drawn = list(map(self._with_random_ids, passes))
        labels = _padded_rows([each.labels for each in drawn], IGNORED, "right")
        return self._joined(drawn, "right") | {"labels": labels}

    def _with_random_ids(self, own: Encoded) -> Encoded:
        new = torch.arange(max(self.ids + own.tokens) + 1)
        new[self.ids] = new[self.ids][torch.randperm(len(self.ids))]
        marks = own.marks and [own.marks[0], new[own.marks[1]], own.marks[2]]
        return replace(own, tokens=new[own.tokens].tolist(), marks=marks)

    def _joined(self, passes: Sequence[Encoded], side: str) -> Inputs:
        rows = [each.tokens for each in passes]
        batch = padded([each.pixels for each in passes], self.pad)
        batch["input_ids"] = _padded_rows(rows, self.pad, side)
        batch["attention_mask"] = _padded_rows([[1] * len(row) for row in rows], 0, side)
        if "image_grid_thw" in batch:  # Qwen gives positions by it
            batch["mm_token_type_ids"] = (batch["input_ids"] == self._image_token).long()
        if self._id_embedding:
            # The blank tiles that pad a batch are dropped before they are embedded, so they take no places.
            starts = torch.tensor([0, *(each.patches for each in passes)]).cumsum(0)
            marks = [(each.marks[0] + start, *each.marks[1:]) for each, start in zip(passes, starts, strict=False)]
            batch |= dict(zip(MARKS, map(torch.cat, zip(*marks, strict=True)), strict=True))
        return batch

    def _marks(self, masks: Sequence[Image.Image], ids: Sequence[int], options: dict[str, Any]) -> list[Tensor]:
        """Masks go, three at a time as colours, through the very code that resizes, tiles and orders the image."""
        blank = Image.new("L", masks[0].size)
        padding, covers = self._chat.fit(blank), []
        for start in range(0, len(masks), 3):
            fitted = self._chat.fit(Image.merge("RGB", [*masks[start : start + 3], blank, blank][:3]))
            raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
            values = self._processor.image_processor([[ImageChops.subtract(fitted, padding)]], **options, **raw)
            covers.append(self._cut(values["pixel_values"], self._side).clamp(0, 255).to(torch.uint8))
        cover = torch.cat(covers, 1)[:, : len(masks)]
        places, objects = cover.amax(2).nonzero().T
        return [places, torch.tensor(ids)[objects], cover[places, objects]]

    def _process(self, image: Image.Image, options: dict[str, Any]) -> Inputs:
        """One at a time, so that the image may be tiled while its crops are not."""
        inputs = self._processor(
            images=[[image]], text=[self._image], return_tensors="pt", add_special_tokens=False, **options
        )
        return {name: inputs[name] for name in ("input_ids", "pixel_values", "image_grid_thw") if name in inputs}

    def _tokens(self, text: str, **options: bool) -> list[int]:
        return list(self._processor.tokenizer.encode(text, add_special_tokens=False, **options))

    def _words(self, text: str) -> list[int]:
        """Users' text, in which a control token's spelling stays text."""
        return self._tokens(f" {text.strip()}", split_special_tokens=True)


def _padded_rows(rows: Sequence[list[int]], filler: int, side: str) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler, side)
