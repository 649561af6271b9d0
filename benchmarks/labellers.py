"""Trains DRC and SCM on generated scenes of look-alikes, and scores them on scenes that they have not seen.

python -m benchmarks.labellers drc WORK_DIR --model small --steps 2000 --batch-size 32 [--no-ids]
python -m benchmarks.labellers scm WORK_DIR --steps 60
python -m benchmarks.labellers speed WORK_DIR    after `drc` and `scm` with the same --model
"""

import argparse
import pickle
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.labellers_scenes import Scenes, write_small_smolvlm
from mircaps_build.captioning.recipe import load_recipe
from mircaps_build.engines import Job, Request, open_engine
from mircaps_build.grounding.asking import Lexicon
from mircaps_build.grounding.grounder import Grounder
from mircaps_build.grounding.image import Views
from mircaps_build.grounding.labellers import regions_of
from mircaps_build.grounding.models import Settings
from mircaps_build.grounding.scenes.checks import check_scene
from mircaps_build.grounding.scenes.prompts import read_sentences, scene_prompt
from mircaps_build.grounding.scenes.writer import SceneWriter
from mircaps_build.labellers.examples import RegionExamples, SceneExamples
from mircaps_build.runs.models import ModelOptions
from mircaps_build.training import Training
from mircaps_build.training.drc import RegionCaptioner, drc_learner, load_drc
from mircaps_build.training.drc_inputs import RegionFormat
from mircaps_build.training.run import train
from mircaps_build.training.vision_language import load_captioner

LEXICON = Lexicon(load_recipe())
UNSEEN = 10**6


def trained(options: Any, examples: Any, load: Any) -> str:
    small, out, start = options.model == "small", options.work / options.kind, time.monotonic()
    training = Training(
        out=out,
        model=options.base,
        steps=options.steps,
        batch_size=options.batch_size,
        learning_rate=options.rate,
        warmup=0.05,
        lora_rank=0 if small else 16,
        seed=options.seed,
        workers=options.workers,
        save_every=10**6,
    )
    losses = list(train(training, examples, load, [], kind=options.kind, max_pixels=None).losses.values())
    print(
        f"trained in {time.monotonic() - start:.0f} s; losses", [round(x, 3) for x in losses[:: len(losses) // 10 or 1]]
    )
    return str(out)


def place_in(text: str) -> str:
    return text.partition(" at the ")[2] or text.partition(":")[0]


def drc(options: Any, seen: Any, unseen: Scenes) -> None:
    own = {"train_vision": options.model == "small", "id_embedding": not options.no_ids}
    model, processor, _ = load_drc(options.base, torch.float32)
    form, examples = RegionFormat(model, processor, None, id_embedding=not options.no_ids), RegionExamples(seen)
    # Prepared once, or a small model would spend its time waiting for images.
    prepared = torch.utils.data.DataLoader(
        examples, None, num_workers=options.workers, collate_fn=lambda each: pickle.dumps(form.answered(each))
    )

    def load(dtype: torch.dtype) -> Any:
        return replace(drc_learner(options.base, dtype, None, **own), collate=form.training_batch)

    out = trained(options, list(map(pickle.loads, prepared)), load)
    model, images = RegionCaptioner(out, None, None, None), [image for image, _ in unseen]
    right, count = Counter[str](), Counter[str]()
    for start in range(0, len(images), model.batch):
        some = images[start : start + model.batch]
        replies = model.describe([regions_of(Views(each), each.items, LEXICON) for each in some], 24)
        for image, row in zip(some, replies, strict=True):
            for item, reply in zip(image.items, row, strict=True):
                count[item.category] += 1
                right[item.category] += place_in(reply.text) == place_in(str(item.brief))
    print("for example:", [reply.text for reply in replies[0]])
    for name, kind in (("ball", "look-alikes"), ("kite", "unique objects")):
        print(f"ids {not options.no_ids}, seed {options.seed}: {right[name]} of {count[name]} {kind} placed rightly")


def scm(options: Any, seen: Any, unseen: Scenes) -> None:
    """Valid: the first answer, unrepaired, links every object and has no fault."""
    load = partial(load_captioner, options.base, max_pixels=None, train_vision=options.model == "small")
    out = trained(options, SceneExamples(seen, composed=False), load)

    def ask(image: Any) -> Any:
        (reply,) = yield [Request(scene_prompt(image, image.items, LEXICON, whole=True, as_json=False), 128)]
        checked = check_scene(read_sentences(reply), image.items, image.width, LEXICON)
        return len(checked.mentioned) == len(image.items) and not checked.findings, reply.text

    for name, model in (("SCM", out), ("base", options.base)):
        jobs = (Job(partial(Views(each).numbered, each.items, whole=True), ask(each)) for each, _ in unseen)
        results = list(open_engine(model).run(jobs))
        print(f"{name}: {sum(valid for valid, _ in results)} of {len(results)} valid; for example {results[0][1]!r}")


def speed(options: Any, _: Any, unseen: Scenes) -> None:
    """Each stage with its checks, by the base model and by the trained one. Loading is not timed."""
    for stage, kind in (("objects", "drc"), ("scene", "scm")):
        for own in ({}, {kind: str(options.work / kind)}):
            grounder = Grounder(Settings(stages=(stage,), models=ModelOptions(model=options.base), **own))
            if not own:  # left alone, a model this small would not be asked for a scene at all
                grounder.narrator = SceneWriter(grounder.asking)
            grounder.load(segmenter=False, detector=False, describer=bool(own), narrator=bool(own))
            assert grounder.opened
            images = [image for image, _ in Scenes(options.work / "unseen", range(UNSEEN, UNSEEN + options.unseen))]
            for image in images:
                image.wants_scene = True
                for item in image.items:
                    item.wants_description = stage == "objects"
            rows: list[Any] = []
            start, cpu = time.perf_counter(), time.process_time()
            grounder.run(images, 0, lambda _, row, rows=rows: rows.append(row), lambda _: None)
            seconds, cpu = (time.perf_counter() - start) / len(images), (time.process_time() - cpu) / len(images)
            made = Counter(row.get("method") or ("described" if row["text"] else "dropped") for row in rows)
            print(f"{stage} by {kind if own else 'base'}: {seconds:.2f} s an image ({cpu:.2f} s of CPU), {dict(made)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["drc", "scm", "speed"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="or `small`, from scratch")
    parser.add_argument("--no-ids", action="store_true")
    parser.add_argument("--place-first", action="store_true", help="descriptions open with their place")
    parser.add_argument("--rate", type=float, default=1e-3)
    for name, default in {"steps": 60, "batch-size": 1, "scenes": 200, "unseen": 20, "seed": 0, "workers": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.base = str(options.work / "base") if options.model == "small" else options.model
    if options.model == "small":
        write_small_smolvlm(options.work / "base")
    seen = Scenes(options.work / "seen", range(options.scenes), place_first=options.place_first)
    unseen = Scenes(options.work / "unseen", range(UNSEEN, UNSEEN + options.unseen), place_first=options.place_first)
    {"drc": drc, "scm": scm, "speed": speed}[options.kind](options, seen, unseen)


if __name__ == "__main__":
    main()
