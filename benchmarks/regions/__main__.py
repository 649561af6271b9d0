"""Whether region captions are about their own object, and worth keeping. Runs the whole command on COCO's boxes alone.

    python -m benchmarks.regions COCO_DIR                      # the held-out half; exits with 1 if a target is missed
    python -m benchmarks.regions COCO_DIR --checkout OLD       # the same for another checkout
    python -m benchmarks.regions COCO_DIR --fit                # on the tuning half: a `region` curve for the verifier

COCO_DIR holds images/ and instances.json. The measures:

    colour    Objects in crowds are tinted. Does the colour caption give the box's own colour, or a neighbour's?
    yield     On photos as they are: filler, low scores, answers thrown away, and good captions a box and a second.
    matching  On crowds as they are: how often does a second model prefer another box of the class for a caption?
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.regions import measures
from benchmarks.regions.commands import HERE, caption_regions
from benchmarks.regions.fit import fit
from benchmarks.regions.photos import half_of, natural, planted, untinted

MEASURES = ("colour", "yield", "matching")
JUDGE = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def figures(args: argparse.Namespace, work: Path) -> Iterator[tuple[str, bool]]:
    """Each line of the report, and whether it meets its target."""
    half, wanted = half_of(args.coco, tuning=args.tuning_half), args.measure or MEASURES
    options = [f"--{name}={value}" for name in ("model", "dtype") if (value := getattr(args, name))]
    if "colour" in wanted:
        photos = planted(half, 56)
        counts = measures.whose_colour(
            caption_regions(args.checkout, work / "colour", photos, options, "colour"), photos
        )
        own, others = (counts[whose] / counts.total() for whose in ("own", "neighbour's"))
        yield f"own colour: {own:.0%} of {counts.total()} crowded boxes; target 85%", own >= 0.85
        yield f"a neighbour's colour: {others:.0%}; target at most 5%; all: {dict(counts)}", others <= 0.05
    if "yield" in wanted:
        photos = natural(half, 48)
        run = caption_regions(args.checkout, work / "natural", photos, options)
        boxes, kept = sum(box.large_enough for photo in photos for box in photo.boxes), len(run.captions)
        dull, low = sum(measures.filler(run.captions)) / kept, sum(map(measures.is_low, run.captions)) / kept
        wasted, good = run.thrown_away / (run.thrown_away + kept), measures.good_count(run)
        yield f"filler: {dull:.0%} of {kept} captions on {boxes} boxes; target under 10%", dull < 0.1
        yield f"kept with a score under 0.5: {low:.0%}; target none", not low
        yield f"answers thrown away: {wasted:.0%}; target under 25%", wasted < 0.25
        yield f"good captions a box: {good / boxes:.2f}; target 2.5", good / boxes >= 2.5
        yield f"good captions: {good} in {run.seconds:.1f} s, and {run.cpu_seconds:.1f} s of CPU time", True
        measures.contact_sheet(run, work / "natural.png")
    if "matching" in wanted:
        photos = untinted(planted(half, 24))
        run = caption_regions(args.checkout, work / "crowds", photos, options)
        boxes, wrong = (
            sum(box.large_enough for photo in photos for box in photo.boxes),
            measures.mismatches(run, args.judge),
        )
        yield f"matched to another box: {sum(wrong) / len(wrong):.0%} of {len(wrong)} captions on {boxes} boxes", True
        yield f"good captions a box in these crowds: {measures.good_count(run) / boxes:.2f}", True
        measures.contact_sheet(run, work / "crowds.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--measure", action="append", choices=MEASURES)
    parser.add_argument("--tuning-half", action="store_true")
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--checkout", type=lambda path: Path(path).resolve(), default=HERE)
    parser.add_argument("--work", type=Path, help="keep the runs and their contact sheets here; they are not repeated")
    parser.add_argument("--model")
    parser.add_argument("--dtype", help="also keeps the image encoder out of 8 bits")
    parser.add_argument("--judge", default=JUDGE)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.fit:
            half = half_of(args.coco, tuning=True)
            return fit(planted(half, 56), natural(half, 48), Path(scratch), args.model)
        missed = False
        for line, met in figures(args, (args.work or Path(scratch)).resolve()):
            print(line + ("" if met else " MISSED"), flush=True)
            missed |= not met
    return sys.exit(missed)


if __name__ == "__main__":
    main()
