"""Scoring, against pycocoevalcap and pycocotools.

python -m benchmarks.eval_speed [--captions 5000] [--images 2000]

Both sides must agree to 1e-6. Needs `pip install pycocoevalcap pycocotools`; no Java is used, so pycocoevalcap is
spared its tokeniser.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.timing import cost_of, timed
from mircaps_assess.evaluation import Scoring, evaluate_captions, evaluate_detection

METRICS = Path(__file__).parents[2] / "shared" / "data" / "metrics"
PYCOCOEVALCAP = """
import collections, json
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

def by_image(records):
    texts = collections.defaultdict(list)
    for record in records:
        texts[record["image_id"]].append(record["caption"].lower().removesuffix(" ."))
    return texts

said, truth = by_image(json.load(open("said.json"))), by_image(json.load(open("truth.json"))["annotations"])
print([metric.compute_score(truth, said)[0] for metric in (Bleu(4), Cider())])
"""


def saved(path, content):
    path.write_text(json.dumps(content))
    return path


def captions(work, count, chance):
    """COCO's references, seven to a candidate, with one word of each replaced so that few sentences repeat."""
    real = list(json.loads((METRICS / "captions/references_tokenized.json").read_text()).values())
    vocabulary = sorted({word for own in real for text in own for word in text.split() if word.isalpha()})

    def varied(own):
        words = [word for word in own[chance.integers(len(own))].split() if word.isalpha()]
        words[chance.integers(len(words))] = vocabulary[chance.integers(len(vocabulary))]
        return " ".join(words)

    said, truth = ({n: [varied(real[n % len(real)]) for _ in range(each)] for n in range(count)} for each in (1, 7))
    with contextlib.redirect_stdout(io.StringIO()):
        theirs, (bleu, cider) = timed(lambda: [m.compute_score(truth, said)[0] for m in (Bleu(4), Cider())])

    def records(by_id):  # as people write them, so that our side tokenises too
        return [{"image_id": n, "caption": f"{text.capitalize()} ."} for n, own in by_id.items() for text in own]

    files = saved(work / "said.json", records(said)), saved(work / "truth.json", {"annotations": records(truth)})
    for resamples in (0, 1000):
        scoring = Scoring(references=files[1], resamples=resamples)
        ours, result = timed(evaluate_captions, files[0], scoring, metrics=["bleu", "cider"])
        assert np.allclose([result.overall.scores[name] for name in ("BLEU-4", "CIDEr-D")], [bleu[3], cider], 0, 1e-6)
        report(f"BLEU and CIDEr-D, {count:,} x 7, {resamples} resamples", ours, "pycocoevalcap", theirs)
    options = ["said.json", "--references", "truth.json", "--metric", "bleu", "--metric", "cider"]
    ours, theirs = (
        np.median([cost_of(command, work).seconds for _ in range(3)])
        for command in (["-m", "mircaps_cli", "eval", "captions", *options], ["-c", PYCOCOEVALCAP])
    )
    report("  the whole command, with intervals, against a script", ours, "pycocoevalcap", theirs)


def generated_detections(work, count, chance):
    """COCO's 100 images repeated, each with 100 predictions: half near an object, half anywhere."""
    real = json.loads((METRICS / "detection/instances_val2014_100.json").read_text())
    images, objects, said = [], [], []
    for number in range(count):
        image = real["images"][number % 100]
        images.append(image | {"id": number})
        own = [each | {"segmentation": []} for each in real["annotations"] if each["image_id"] == image["id"]]
        objects += [each | {"id": len(objects) + at, "image_id": number} for at, each in enumerate(own, 1)]
        for at in range(100):
            pool, error = (own, chance.exponential(0.3)) if own and at % 2 else (real["annotations"], 1)
            model = pool[chance.integers(len(pool))]
            bbox = np.abs(model["bbox"] + error * np.tile(model["bbox"][2:], 2) * chance.normal(size=4)).round(2)
            score = round(float(np.exp(-3 * error) * chance.uniform(0.3, 1)), 5)
            said.append({"image_id": number, "category_id": model["category_id"], "bbox": list(bbox), "score": score})
    truth = real | {"images": images, "annotations": objects}
    return saved(work / "found.json", said), saved(work / "instances.json", truth)


def detection(title, said, truth):
    def pycocotools():
        known = COCO(truth)
        run = COCOeval(known, known.loadRes(str(said)), "bbox")
        run.evaluate(), run.accumulate(), run.summarize()
        return run.stats[0]

    with contextlib.redirect_stdout(io.StringIO()):
        theirs, expected = timed(pycocotools)
    for resamples in (0, 1000):
        ours, result = timed(evaluate_detection, said, Scoring(references=truth, resamples=resamples))
        assert abs(result.overall.scores["mAP@50:95"] - expected) < 1e-6
        report(f"{title}, {resamples} resamples", ours, "pycocotools", theirs)


def report(title, ours, rival, theirs):
    print(f"{title}: mircaps {ours:.3f} s, {rival} {theirs:.3f} s ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--captions", type=int, default=5000)
    parser.add_argument("--images", type=int, default=2000)
    arguments, chance = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        captions(Path(scratch), arguments.captions, chance)
        example = METRICS / "detection/instances_val2014_fakebbox100_results.json"
        detection("COCO's example, 100 images", example, METRICS / "detection/instances_val2014_100.json")
        files = generated_detections(Path(scratch), arguments.images, chance)
        detection(f"{arguments.images:,} images x 100 predictions", *files)
