"""A caption for each of many images, from any model that `mircaps train captioner` takes or makes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from mircaps_build.engines import TOKENS_USED, Dialogue, Endpoints, Job, Request, open_engine
from mircaps_build.training.captioner import model_named
from mircaps_build.training.examples import open_image
from mircaps_core.errors import MircapsError
from mircaps_core.images.files import ImageFile

_BLIP_BATCH = 16


def describe(
    files: Sequence[ImageFile],
    prompt: str,
    max_new_tokens: int,
    model: str | None,
    endpoint: Endpoints | None,
    device: str | None,
    max_pixels: int | None,
) -> Iterator[tuple[int, str]]:
    """Each image's place with its greedy caption, in any order."""
    request = Request(prompt, max_new_tokens)
    if model and endpoint is None and _is_blip(model := model_named(model)):
        yield from _by_blip(files, max_new_tokens, model, device)
        return

    def ask(at: int) -> Dialogue[tuple[int, str]]:
        (reply,) = yield [request]
        if reply.error:
            raise MircapsError(
                f"No caption for {files[at].path}: {reply.error}. Put that right; the same command resumes."
            )
        return at, reply.text

    engine = open_engine(model, endpoint=endpoint, device=None if endpoint else device, max_pixels=max_pixels)
    with TOKENS_USED.announced():
        yield from engine.run(Job(partial(open_image, file), ask(at)) for at, file in enumerate(files))


def _is_blip(model: str) -> bool:
    # If it cannot be told, `open_engine` says what is wrong.
    with suppress(ImportError, OSError, ValueError):
        from mircaps_build.checkpoints import Checkpoint
        from mircaps_build.training.vision_language import UNPROMPTED

        return Checkpoint(model).config.model_type in UNPROMPTED
    return False


def _by_blip(
    files: Sequence[ImageFile], max_new_tokens: int, name: str, device: str | None
) -> Iterator[tuple[int, str]]:
    from mircaps_build.engines.local.devices import choose_device, choose_dtype
    from mircaps_build.training.vision_language import load_model

    chosen = choose_device(device)
    model, processor = load_model(name, choose_dtype(None, chosen))
    model.to(chosen).eval()
    for start in range(0, len(files), _BLIP_BATCH):
        images = [open_image(file) for file in files[start : start + _BLIP_BATCH]]
        pixels = processor.image_processor(images, return_tensors="pt")["pixel_values"].to(chosen, model.dtype)
        tokens = model.generate(pixel_values=pixels, max_new_tokens=max_new_tokens, do_sample=False, num_beams=1)
        yield from enumerate(map(str.strip, processor.batch_decode(tokens, skip_special_tokens=True)), start)
