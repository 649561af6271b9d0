"""Time and peak memory of `mircaps assess` on the paper's largest images: two JPEGs and a PNG of 7200 x 10800.

python -m benchmarks.assess_memory WORK_DIR [--model ID]
"""

import argparse
import multiprocessing
from pathlib import Path

from benchmarks.generated_sources import real_photos
from benchmarks.timing import cost_of
from mircaps_fetch import add


def build(work):
    (source := work / "source").mkdir(parents=True)
    names = ("a.jpg", "b.jpg", "c.png")
    for name, (photo, *_) in zip(names, real_photos(), strict=False):
        photo.resize((10800, 7200)).save(source / name, compress_level=1)
    (source / "captions.csv").write_text("file_name,caption\n" + "".join(f"{name},A photo.\n" for name in names))
    add(source, "huge", captions=source / "captions.csv", root=work / "mircaps")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="openai/clip-vit-base-patch32")
    options = parser.parse_args()
    work = options.work.resolve()
    if not (work / "source").exists():
        # In a process of its own, since a child's peak memory starts from its parent's.
        builder = multiprocessing.Process(target=build, args=[work])
        builder.start()
        builder.join()
    for arguments in (["--no-clip"], ["--clip-model", options.model]):
        cost = cost_of(["-m", "mircaps_cli", "assess", *arguments], work)
        print(f"{arguments[0]:<14} {cost.seconds:6.1f} s {cost.peak_bytes / 1e6:6.0f} MB")


if __name__ == "__main__":
    main()
