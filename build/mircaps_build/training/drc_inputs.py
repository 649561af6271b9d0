"""DRC's inputs, and its one new layer, which adds each object's id embedding to the vision patches under its mask."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image, ImageChops
from torch import Tensor, nn

from mircaps_build.engines.local.chat import ChatFormat
from mircaps_build.training.examples import Regions
from mircaps_build.training.vision_language import IGNORED, Inputs, padded
from mircaps_core.errors import MircapsError

LAYER = "id_patches"
# Inputs with a row for each patch that an object touches: the patch, the object's token, and its mask there (0 to 255).
MARKS = ("id_places", "id_tokens", "id_cover")

# A convolution over all of a text embedding's channels would take 514 million weights in Qwen2.5-VL-3B.
_CHANNELS = 16


@dataclass(frozen=True)
class Layout:
    """`cut` turns one image's `pixel_values` into (patch, colour, pixel), in the order of `embedder`'s output."""

    embedder: str
    cut: Callable[[Tensor, int], Tensor]


def _cut_tiles(values: Tensor, side: int) -> Tensor:
    return values[0].unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).reshape(-1, 3, side * side)


def _first_frame(values: Tensor, side: int) -> Tensor:
    return values.reshape(len(values), 3, -1, side * side)[:, :, 0]


_SMOLVLM = Layout("vision_model.embeddings", _cut_tiles)
# Qwen's encoder sorts patches into windows only after `patch_embed`, so the ids are sorted with them.
LAYOUTS = {"idefics3": _SMOLVLM, "smolvlm": _SMOLVLM, "qwen2_5_vl": Layout("visual.patch_embed", _first_frame)}


class IdPatches(nn.Module):
    """A 1x1 convolution and a patch convolution over the id map. The second starts at zero.

    Both are linear and the map is empty outside the masks, so the map itself is never built.
    """

    def __init__(self, text_width: int, vision_width: int, side: int) -> None:
        super().__init__()
        self.narrow = nn.Parameter(torch.randn(_CHANNELS, text_width) / text_width**0.5)
        self.kernel = nn.Parameter(torch.zeros(vision_width, _CHANNELS, side, side))

    def forward(self, embeddings: Tensor, cover: Tensor) -> Tensor:
        ids = nn.functional.normalize(embeddings.to(self.narrow.dtype), dim=-1) * embeddings.shape[-1] ** 0.5
        # Adam moves all of a patch's weights alike, so without the division a step would grow with the patch's size.
        filled = (ids @ self.narrow.T)[:, :, None] * (cover[:, None].to(ids.dtype) / 255 / self.kernel.shape[-1])
        return nn.functional.linear(filled.flatten(1), self.kernel.flatten(1))


class Marking:
    """Gives `model` the new layer. Its `forward` then also takes `MARKS`; for `generate`, use `showing`."""

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        self._marks: list[Tensor] = []
        vision = config.vision_config
        layer = IdPatches(config.get_text_config().hidden_size, vision.hidden_size, vision.patch_size)
        model.add_module(LAYER, layer.to(model.device))
        model.model.register_forward_pre_hook(self._take_marks, with_kwargs=True)
        model.model.get_submodule(LAYOUTS[config.model_type].embedder).register_forward_hook(self._add_ids)

    @contextmanager
    def showing(self, inputs: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yields the other inputs."""
        self._marks = [inputs[name] for name in MARKS if name in inputs]
        try:
            yield {name: tensor for name, tensor in inputs.items() if name not in MARKS}
        finally:
            self._marks = []

    def _take_marks(self, _: nn.Module, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._marks = [inputs.pop(name) for name in MARKS if name in inputs] or self._marks
        return args, inputs

    def _add_ids(self, _: nn.Module, __: Any, patches: Tensor) -> Tensor:
        if not self._marks:
            return patches
        (places, tokens, cover), self._marks = self._marks, []
        ids = getattr(self._model, LAYER)(self._model.get_input_embeddings()(tokens), cover)
        return patches.flatten(0, -2).index_add(0, places, ids.to(patches.dtype)).view_as(patches)


ID_TOKENS = tuple(f"<obj{number}>" for number in range(16))
MOST_TOKENS_AN_OBJECT = 256

_CROP_PIXELS = 336 * 336
_CUT = "MIRCAPSCUT"


@dataclass
class EncodedRegions:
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
        self._before = self._tokens(f"{before}Picture:")
        self._after = self._tokens(f"\nDescribe each object.{after}")

    def encode(self, regions: Regions, ids: Sequence[int]) -> EncodedRegions:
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
        return EncodedRegions(tokens + self._after, pixels, marks, len(self._cut(pixels["pixel_values"], self._side)))

    def batch(self, passes: Sequence[EncodedRegions]) -> Inputs:
        """Padded on the left, for `generate`."""
        return self._joined(passes, "left")

    def collate(self, examples: Sequence[Regions]) -> Inputs:
        return self.training_batch(list(map(self.answered, examples)))

    def answered(self, regions: Regions) -> EncodedRegions:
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

    def training_batch(self, passes: Sequence[EncodedRegions]) -> Inputs:
        """The objects' tokens are drawn anew each time."""
        drawn = list(map(self._with_random_ids, passes))
        labels = _padded_rows([each.labels for each in drawn], IGNORED, "right")
        return self._joined(drawn, "right") | {"labels": labels}

    def _with_random_ids(self, own: EncodedRegions) -> EncodedRegions:
        new = torch.arange(max(self.ids + own.tokens) + 1)
        new[self.ids] = new[self.ids][torch.randperm(len(self.ids))]
        marks = own.marks and [own.marks[0], new[own.marks[1]], own.marks[2]]
        return replace(own, tokens=new[own.tokens].tolist(), marks=marks)

    def _joined(self, passes: Sequence[EncodedRegions], side: str) -> Inputs:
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
