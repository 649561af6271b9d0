"""The three stages against a direct implementation with the same models, and the memory that merging masks takes.

python -m benchmarks.ground_speed stages ../shared/data/coco [--image 0] [--cpu-time]
python -m benchmarks.ground_speed merging
"""

import argparse
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mircaps_build.engines import Ask, Dialogue, Job, Reply, Request, YesNo
from mircaps_build.grounding.merging import Candidate, distinct_objects
from mircaps_build.perception import ScoredMask
from mircaps_core import masks
from mircaps_core.images.files import ImageFile


class DirectEngine:
    """One `generate` for each request, stopped where the engine would stop."""

    def __init__(self, name: str, dtype: Any) -> None:
        import transformers

        from mircaps_build.engines.local.chat import ChatFormat

        self._model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).eval()
        self._chat = ChatFormat(self._model, transformers.AutoProcessor.from_pretrained(name), None)
        self.calls = 0

    def run(self, jobs: Iterable[Job[Any]]) -> Iterator[Any]:
        for job in jobs:
            image = self._chat.fit(job.load())
            try:
                asks = next(job.dialogue)
                while True:
                    asks = job.dialogue.send([self.reply(image, ask) for ask in asks])
            except StopIteration as end:
                yield end.value

    def reply(self, image: Image.Image, ask: Ask) -> Reply:
        import torch

        self.calls += 1
        chat, inputs = self._chat, self._chat.inputs([image], [ask]).to(self._model.dtype)
        if not isinstance(ask, Request):
            first = self._model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
            logits = first.logits[0][0].float()
            odds = float(logits[chat.yes_tokens].logsumexp(0) - logits[chat.no_tokens].logsumexp(0))
            return Reply("Yes" if odds > 0 else "No", "stop", odds)

        def finished(tokens: Any) -> Reply | None:
            return chat.finished_reply(ask, tokens[0, inputs["input_ids"].shape[1] :].tolist())

        style = ask.sampling
        tokens = self._model.generate(
            **inputs,
            max_new_tokens=ask.max_new_tokens,
            stopping_criteria=[lambda tokens, *_, **__: torch.tensor([finished(tokens) is not None])],
            **(
                {"do_sample": True, "temperature": style.temperature, "top_p": style.top_p} if style.temperature else {}
            ),
        )
        return finished(tokens) or Reply("", "length")


class DirectSam:
    """One whole pass for each box."""

    origin = "direct"

    def __init__(self, name: str, dtype: Any) -> None:
        import transformers

        self._model = transformers.SamModel.from_pretrained(name, dtype=dtype).eval()
        self._processor = transformers.SamProcessor.from_pretrained(name)

    def embed(self, image: Image.Image, size: Any) -> "DirectSam":
        self._image = image
        return self

    def from_boxes(self, corners: Any) -> list[ScoredMask]:
        import torch

        segments = []
        for box in corners.tolist():
            inputs = self._processor(self._image, input_boxes=[[box]], return_tensors="pt")
            with torch.inference_mode():
                pixels = inputs["pixel_values"].to(self._model.dtype)
                output = self._model(pixels, input_boxes=inputs["input_boxes"].float(), multimask_output=False)
            sizes = inputs["original_sizes"], inputs["reshaped_input_sizes"]
            (mask,) = self._processor.post_process_masks(output.pred_masks.float(), *sizes)
            segments.append(ScoredMask(masks.encode(mask[0, 0].numpy()), float(output.iou_scores)))
        return segments


def time_stages(coco: Path, place: int, *, cpu_time: bool) -> None:
    """Both run the same prompts and checks in the same precision. Loading and a first call are not timed."""
    import torch

    from benchmarks.ground_quality import MODEL, SEGMENTER, Photos
    from mircaps_build.grounding.grounder import Grounder
    from mircaps_build.grounding.image import GroundingImage, Instance
    from mircaps_build.grounding.models import Settings
    from mircaps_build.runs.models import ModelOptions

    if cpu_time:
        torch.set_num_threads(1)
    photos, clock = Photos(coco), time.process_time if cpu_time else time.perf_counter
    image = [each for each in photos.images if len(photos.objects[each["id"]]) >= 10][place]
    ours, direct = (Grounder(Settings(segmenter=SEGMENTER, models=ModelOptions(model=MODEL))) for _ in range(2))
    dtype: Any = ours.segmenter.dtype
    engine = DirectEngine(MODEL, dtype)
    direct.segmenter, direct.opened = DirectSam(SEGMENTER, dtype), ours.opened._replace(engine=engine)

    seconds = {}
    for name, grounder in (("mircaps", ours), ("direct", direct)):
        list(grounder.opened.engine.run([Job(lambda: Image.new("RGB", (64, 64)), _warm_up())]))
        grounded = GroundingImage(
            "", "", ImageFile(coco / "images" / image["file_name"]), image["width"], image["height"]
        )
        for label in photos.objects[image["id"]]:
            category, bbox = photos.names[label["category_id"]], label["bbox"]
            grounded.items.append(Instance(grounded.subject_of(category, bbox), category, bbox, wants_mask=True))
        seconds[name] = [_timed(grounder, grounded, clock)]
        for item in grounded.items:
            small = grounder.recipe.region.too_small(np.array([item.bbox]), np.array([grounded.height]))[0]
            item.wants_mask, item.wants_description = False, not small
        grounded.wants_scene = True
        seconds[name].append(_timed(grounder, grounded, clock))
        described = f"{sum(bool(item.brief) for item in grounded.items)} of {len(grounded.items)} objects described"
        print(f"{name}: masks {seconds[name][0]:.1f} s, words {seconds[name][1]:.1f} s, {described}", flush=True)
    stages = np.divide(seconds["direct"], seconds["mircaps"])
    print(
        f"{image['file_name']}, {dtype}, {engine.calls - 1} calls of generate: masks {stages[0]:.1f}x, "
        f"words {stages[1]:.1f}x, in all {sum(seconds['direct']) / sum(seconds['mircaps']):.1f}x"
    )


def _warm_up() -> Dialogue[None]:
    yield [YesNo("Is it black? Answer Yes or No.")]


def _timed(grounder: Any, image: Any, clock: Callable[[], float]) -> float:
    start = clock()
    grounder.run([image], 0, lambda *_: None, lambda _: None)
    return clock() - start


def time_merging(count: int = 500, width: int = 3840, height: int = 2160) -> None:
    """Ellipses from 40 to 1,600 pixels across, a third of them named. As bitmaps they would take 4.1 GB."""
    rng, candidates = np.random.default_rng(0), []
    for number in range(count):
        across, down = np.exp(rng.uniform(np.log(40), np.log(1600), 2)).astype(int)
        shape = np.hypot(*np.ogrid[-1 : 1 : down * 1j, -1 : 1 : across * 1j]) < 1
        mask = masks.encode_window(shape, rng.integers(width - across), rng.integers(height - down), (height, width))
        candidates.append(Candidate(mask, *((f"kind {number % 7}", rng.random()) if number % 3 == 0 else ())))
    start = time.perf_counter()
    kept = distinct_objects(candidates)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    edges = [each.edges for each in kept]
    shared = sum(map(masks.pixels_in, edges)) - masks.pixels_in(masks.covered(edges))
    print(f"{count} masks to {len(kept)}, sharing {shared} pixels, in {seconds:.2f} s; peak memory {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["stages", "merging"])
    parser.add_argument("coco", type=Path, nargs="?", default=Path("../shared/data/coco"))
    parser.add_argument("--image", type=int, default=0, help="which of those with ten or more objects")
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a machine that is not idle")
    arguments = parser.parse_args()
    if arguments.what == "stages":
        time_stages(arguments.coco, arguments.image, cpu_time=arguments.cpu_time)
    else:
        time_merging()


if __name__ == "__main__":
    main()
