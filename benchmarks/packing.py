"""CPU seconds to pack a dataset folder anew, and the composer's share of them. The folder stays as it is.

python benchmarks/packing.py DATASET_FOLDER

To compare with 0.1.0, run it with that release installed, on a folder that it made from the same input.
"""

import gc
import sys
import time

from mircaps_core.folder import packing, rows
from mircaps_core.folder.store import read_folder


def seconds_to_pack(root):
    folder = read_folder(root)
    if hasattr(packing, "RowComparison"):
        third = {source: packing.RowComparison() for source in folder.manifest.sources}
    else:
        third = packing.leaking_pictures(folder)
    start = time.process_time()
    for source, entry in folder.manifest.sources.items():
        entry.packed, entry.shards = "", {}
        packing.pack(folder, source, third[source])
    return time.process_time() - start


def main():
    gc.set_threshold(50_000)  # as the command line does
    print(f"Packing: {min(seconds_to_pack(sys.argv[1]) for _ in range(3)):.2f} s")
    compose, spent = rows.compose, []

    def timed(*arguments, **keywords):
        start = time.thread_time()
        composed = compose(*arguments, **keywords)
        spent.append(time.thread_time() - start)
        return composed

    rows.compose = timed
    seconds_to_pack(sys.argv[1])
    print(f"Composing {len(spent):,} captions: {sum(spent):.2f} s")


if __name__ == "__main__":
    main()
