"""Load a model and give it to the engine that suits it."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.utils.import_utils import is_torchvision_available

from mircaps_build.checkpoints import Checkpoint, loading
from mircaps_build.engines.interface import Engine, EngineInfo
from mircaps_build.engines.local.chat import ChatFormat
from mircaps_build.engines.local.decoder import fits_decoder
from mircaps_build.engines.local.devices import choose_device, choose_dtype
from mircaps_build.engines.local.general import GeneralEngine
from mircaps_build.engines.local.linear import can_quantize
from mircaps_build.engines.local.tuned import TunedEngine

_PARTS = ("image_processor", "tokenizer")
_WANTED = (
    "an image-text-to-text model that transformers runs without custom code (for InternVL, an id that ends in -HF), "
    "or serve the model and give its endpoint"
)


def load_engine(
    name: str, revision: str | None, device: str | None, dtype: str | None, max_pixels: int | None, batch: int | None
) -> Engine:
    chosen = choose_device(device)
    precision = choose_dtype(dtype, chosen)
    checkpoint = Checkpoint(name, revision)
    with loading(name, _WANTED):
        model = checkpoint.model(transformers.AutoModelForImageTextToText, dtype=precision)
        processor = checkpoint.load(processor_class(checkpoint.config))
        return engine_for(
            model.to(chosen), processor, name, checkpoint.commit, max_pixels, batch, exact=dtype is not None
        )


def engine_for(
    model: Any,
    processor: Any,
    name: str,
    revision: str | None = None,
    max_pixels: int | None = None,
    batch: int | None = None,
    *,
    exact: bool = True,
) -> Engine:
    """An engine over a loaded model. The tuned engine takes the model apart, so do not use it afterwards.

    Unless it is to be `exact`, a CPU may run the image encoder in 8 bits.
    """
    chat = ChatFormat(model.eval(), processor, max_pixels)
    info = EngineInfo(
        model=name,
        revision=revision,
        device=str(model.device),
        dtype=str(model.dtype).removeprefix("torch."),
        max_pixels=chat.max_pixels,
        forces_answer_start=chat.forces_answer_start,
        on_this_machine=True,
    )
    with torch.inference_mode():
        if chat.family and fits_decoder(getattr(model.model, chat.family.decoder)) and chat.has_image_prefix():
            quantized = not exact and chat.family.quantizes and can_quantize(model.device)
            info = replace(info, dtype=f"{info.dtype} and int8") if quantized else info
            return TunedEngine(model, chat, info, batch, quantized=quantized)
    return GeneralEngine(model, chat, info, batch)


def processor_class(config: Any) -> Any:
    """Many processors insist on a video part, which needs torchvision. Images do not."""
    if config.model_type == "smolvlm":
        # For images it is Idefics3's, and its own also insists on num2words, to count a video's frames.
        return transformers.Idefics3Processor
    full: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if is_torchvision_available() or not full or set(full.get_attributes()) != {*_PARTS, "video_processor"}:
        return transformers.AutoProcessor

    def init(self: Any, image_processor: Any, tokenizer: Any, video_processor: None = None, **options: Any) -> None:
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, **options)  # type: ignore[no-untyped-call]

    attributes = classmethod(lambda _: list(_PARTS))
    without_video = type("WithoutVideo", (transformers.ProcessorMixin,), {"__init__": init})
    return type(full.__name__, (full, without_video), {"get_attributes": attributes, "__module__": full.__module__})
