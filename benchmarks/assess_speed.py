"""`mircaps assess` beside the usual tools, on the COCO photos in ../shared/data.

python -m benchmarks.assess_speed plain [--images 1000]      needs cleanvision
python -m benchmarks.assess_speed quality [--images 20]      needs pypiqe, brisque, and mmagic with --no-deps
python -m benchmarks.assess_speed clip --model ID [--images 32] [--captions 7]      needs torchmetrics

Imports and the loading of models are outside the times, on both sides.
"""

import argparse
import contextlib
import importlib.util
import io
import runpy
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.generated_sources import COCO, real_photos, variants
from benchmarks.timing import timed


def show(name, seconds, theirs=None):
    print(f"{name:<52}{seconds:8.2f} s" + (f"{theirs / seconds:7.1f}x" if theirs else ""), flush=True)


def plain(options, work):
    from cleanvision import Imagelab

    from mircaps_assess.assessing import assess
    from mircaps_core.images.duplicates import pairs_among
    from mircaps_core.images.fingerprint import fingerprint
    from mircaps_core.images.reading import decode
    from mircaps_core.parallel import thread_count
    from mircaps_fetch import add

    (photos := work / "photos").mkdir()
    prints, fingerprinting = [], 0
    for number, (data, *_) in enumerate(variants(options.images or 1000)):
        (photos / f"{number}.jpg").write_bytes(data)
        pixels = decode(data)
        seconds, made = timed(fingerprint, pixels)
        fingerprinting += seconds
        prints.append(np.frombuffer(made, np.uint8))
    add(photos, "photos", root=work / "mircaps")

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        theirs, _ = timed(lambda: Imagelab(str(photos)).find_issues(n_jobs=thread_count(), verbose=False))
    show(f"cleanvision, {len(prints):,} images, {thread_count()} jobs", theirs)
    ours, _ = timed(lambda: assess(work / "mircaps", quality=False, clip=False))
    show("assess --no-quality --no-clip, with its report", ours, theirs)
    searching, pairs = timed(lambda: pairs_among(np.array(prints)))
    show(
        f"  plus finding the {len(pairs):,} near-duplicates, which add has done",
        ours + fingerprinting + searching,
        theirs,
    )
    show("  again, from the cache", timed(lambda: assess(work / "mircaps", quality=False, clip=False))[0], theirs)


def mmagic_niqe():
    """mmagic's own two files, without the training framework that its package imports."""
    top = Path(importlib.util.find_spec("mmagic").submodule_search_locations[0])
    names = "mmcv mmcv.transforms mmagic mmagic.registry mmagic.utils mmagic.datasets mmagic.datasets.transforms"
    absent = {name: mock.MagicMock() for name in [*names.split(), "mmagic.base_sample_wise_metric"]}
    absent["mmcv.transforms"].BaseTransform = absent["mmagic.base_sample_wise_metric"].BaseSampleWiseMetric = object
    for registry in (absent["mmagic.registry"].TRANSFORMS, absent["mmagic.registry"].METRICS):
        registry.register_module = lambda: lambda cls: cls
    absent["mmagic.utils"].to_numpy = np.asarray
    with mock.patch.dict(sys.modules, absent):
        resizing = runpy.run_path(str(top / "datasets/transforms/matlab_like_resize.py"))
        absent["mmagic.datasets.transforms"].MATLABLikeResize = resizing["MATLABLikeResize"]
        spec = importlib.util.spec_from_file_location("mmagic.niqe", top / "evaluation/metrics/niqe.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return lambda grey: float(module.niqe(grey, 0, "HW"))


def quality(options, _work):
    from brisque import BRISQUE
    from pypiqe import piqe

    from mircaps_assess.iqa import quality_scores
    from mircaps_assess.pixels.batch import grey_of
    from mircaps_assess.pixels.memory import reuse_freed_memory

    class Brisque(BRISQUE):
        # Its own conversion of one-element arrays fails under numpy 2.4.
        def scale_features(self, features):
            return super().scale_features(np.hstack(features))

    reuse_freed_memory()
    photos = [np.asarray(photo) for photo, *_ in real_photos()[: options.images or 20]]
    greys, niqe, brisque = list(map(grey_of, photos)), mmagic_niqe(), Brisque()
    quality_scores(greys[0])
    ours, scores = timed(lambda: np.array([quality_scores(grey_of(photo)) for photo in photos]))
    rivals = {
        "mmagic NIQE": lambda: list(map(niqe, greys)),
        "brisque": lambda: list(map(brisque.score, photos)),
        "pypiqe": lambda: [piqe(grey)[0] for grey in greys],
    }
    total = 0
    for (name, rival), own in zip(rivals.items(), scores.T, strict=True):
        seconds, theirs = timed(rival)
        show(f"{name}, differs by {np.median(abs(own - theirs)):.4f} (median)", seconds)
        total += seconds
    show(f"the three packages, {len(photos)} photos, one thread", total)
    show("mircaps, all three", ours, total)


def clip(options, _work):
    import torch
    import transformers
    from torchmetrics.functional.multimodal.clip_score import _clip_score_update

    from mircaps_assess.clip import PictureFile, find_model, open_scorer

    # All different, and as long as the paper's: about 12.8 words.
    texts = list(dict.fromkeys(f"{caption} Seen outdoors." for *_, captions in real_photos() for caption in captions))
    paths, each = sorted((COCO / "images").iterdir())[: options.images or 32], options.captions
    subjects = [(path, texts[at * each : (at + 1) * each]) for at, path in enumerate(paths)]
    pairs = [(path, caption) for path, captions in subjects for caption in captions]

    network = transformers.CLIPModel.from_pretrained(options.model)
    processor = transformers.CLIPProcessor.from_pretrained(options.model)
    # torchmetrics expects these to return tensors, as they did before transformers 5.
    for name in ("get_image_features", "get_text_features"):
        features = getattr(network, name)
        setattr(network, name, lambda *inputs, features=features: features(*inputs).pooler_output)

    @torch.inference_mode()
    def pair_by_pair(pairs):
        scores = []
        for start in range(0, len(pairs), 32):
            files, captions = zip(*pairs[start : start + 32], strict=True)
            images = [torch.from_numpy(np.array(Image.open(file).convert("RGB"))).permute(2, 0, 1) for file in files]
            scores += _clip_score_update(images, list(captions), network, processor)[0].tolist()
        return np.array(scores)

    scorer = open_scorer(find_model(options.model), "cpu")

    def once_each(subjects):
        return np.concatenate(list(scorer.scores((PictureFile(str(path)), captions) for path, captions in subjects)))

    pair_by_pair(pairs[:2]), once_each(subjects[:2])
    theirs, expected = timed(lambda: pair_by_pair(pairs))
    show(f"torchmetrics, {len(pairs)} pairs in batches of 32", theirs)
    ours, found = timed(lambda: once_each(subjects))
    show(f"mircaps, differs by at most {abs(found - expected).max():.5f}", ours, theirs)


if __name__ == "__main__":
    jobs = {"plain": plain, "quality": quality, "clip": clip}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--images", type=int)
    parser.add_argument("--captions", type=int, default=7)
    parser.add_argument("--model", default="openai/clip-vit-base-patch32")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        jobs[arguments.job](arguments, Path(directory))
