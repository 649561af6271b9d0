import os
import subprocess
from itertools import groupby, pairwise
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mircaps_card import publish
from mircaps_card.publishing.plan import stable_cuts
from mircaps_fetch import add
from tests.builders import encoded, write
from tests.dataset_card.folders import REPO, add_source


def add_noise(root, name, count, caption="Noise", side=330):
    """Images of about 130 kB that share no bytes."""
    rng = np.random.default_rng(list(name.encode()))
    files = {
        f"{n}.jpg": encoded(Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))) for n in range(count)
    }
    lines = "".join(f"{n}.jpg,{caption} number {n}.\n" for n in range(count))
    path = write(root.parent / name, files | {"captions.csv": f"file_name,caption\n{lines}"})
    add(path, name, captions=path / "captions.csv", license="CC0-1.0", root=root)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=80), st.integers(1, 1000))
def test_cuts_cover_every_item_once_and_keep_the_limit(weights, most):
    cuts = stable_cuts(np.array(weights), np.random.default_rng(0).permutation(len(weights)), most)

    assert cuts[0] == 0 and cuts[-1] == len(weights)
    assert all(end - start == 1 or 0 < sum(weights[start:end]) <= most for start, end in pairwise(cuts))


def test_taking_out_one_image_leaves_nearly_every_shard_as_it_was():
    rng = np.random.default_rng(0)
    weights, priorities = rng.integers(50, 300, 20_000), rng.permutation(20_000)

    def shards(kept):
        cuts = stable_cuts(weights[kept], priorities[kept], 128_000)
        return {kept[start:end].tobytes() for start, end in pairwise(cuts)}

    before = shards(np.arange(20_000))
    changed = [len(shards(np.delete(np.arange(20_000), gone)) - before) for gone in rng.integers(0, 20_000, 50)]
    assert len(before) > 30 and np.mean(changed) < 1.5


def test_shards_are_small_indexed_of_one_source_and_interleaved(root, tmp_path):
    for seed, name in ((0, "ppe"), (100, "hardhat_vest")):
        add_source(root, name, seed, 40)

    publish(REPO, "1.0.0", dry_run=True, out=tmp_path / "out", shard_bytes=80_000, root=root)

    for path in tmp_path.glob("out/data/image/*"):
        file = pq.ParquetFile(path)
        groups = [file.read_row_group(group).to_pylist() for group in range(file.num_row_groups)]
        assert len({row["source"] for rows in groups for row in rows}) == 1
        assert all(sum(len(row["image"]["bytes"]) for row in rows) <= 20_000 for rows in groups)
        pixels, _, image_id = (file.metadata.row_group(0).column(at) for at in range(3))
        assert pixels.has_offset_index and image_id.has_column_index and pixels.compression == "UNCOMPRESSED"
    stream = datasets.load_dataset(str(tmp_path / "out"), split="train", streaming=True).select_columns("source")
    runs = [len(list(run)) for _, run in groupby(row["source"] for row in stream)]
    assert len(runs) >= 8 and max(runs) < sum(runs) / 4


def test_captions_stream_without_the_images(hub, root):
    add_noise(root, "noise", 20)
    result = publish(REPO, "1.0.0", include="noise", root=root)
    hub.bytes_served = 0

    stream = datasets.load_dataset(REPO, split="train", revision="v1.0.0", streaming=True, columns=["captions"])

    assert len([row["captions"][0] for row in stream]) == result.rows["image"]["train"]
    assert hub.bytes_served < result.total_bytes / 8


@pytest.mark.parametrize("hub", ["xet"], indirect=True)
def test_new_captions_resend_almost_no_image_under_xet(hub, root):
    add_noise(root, "noise", 12, side=900)
    publish(REPO, "1.0.0", include="noise", root=root)
    first = hub.bytes_received()
    add_noise(root, "noise", 12, "Quite another and longer caption", side=900)

    result = publish(REPO, "1.1.0", include="noise", root=root)

    assert result.new_bytes == result.total_bytes and first > 0.9 * result.total_bytes
    assert 0 < hub.bytes_received() - first < first / 12


def test_a_change_to_a_small_source_resends_only_its_shards(hub, root):
    add_noise(root, "noise", 10)
    add_source(root, "ppe", 0, 2)
    publish(REPO, "1.0.0", include="noise", root=root)
    first = hub.bytes_received()
    add_source(root, "ppe", 0, 3)

    result = publish(REPO, "1.1.0", include="noise", root=root)

    assert 0 < hub.bytes_received() - first == result.new_bytes < first / 10
    assert result.changes == ["Changed `ppe`: +1 image, +2 boxes, +1 caption, +2 region captions, +1 grounded caption."]


@pytest.mark.parametrize("python", os.environ.get("MIRCAPS_OTHER_PYTHONS", "").split() or [None])
def test_other_releases_of_datasets_load_and_stream_every_config(hub, mixed, python):
    if python is None:
        pytest.skip("MIRCAPS_OTHER_PYTHONS names no interpreter that has another release of datasets")
    result = publish("lab/old", "1.0.0", root=mixed)
    script = """
import sys, datasets
for config in sys.argv[1:]:
    loaded, stream = (datasets.load_dataset("lab/old", config, revision="v1.0.0", streaming=s) for s in (False, True))
    row, streamed = loaded["train"][0], next(iter(stream["train"]))
    assert row == streamed and ("image" not in row or row["image"].mode == "RGB")
    print(sum(map(len, loaded.values())))
"""

    done = subprocess.run([Path(python), "-c", script, *result.rows], capture_output=True, text=True, check=False)

    assert done.stdout.split() == [str(sum(rows.values())) for rows in result.rows.values()], done.stderr
