import subprocess
import sys

from mircaps_cli.demo import SAMPLE, demo
from tests.builders import add_street, mircaps, rows, street


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "mircaps_cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)

    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"datasets", "torch", "pyarrow", "pandas", "numpy", "requests"}


def test_the_demo_loads_all_three_configs_and_says_what_it_is(root):
    result = mircaps("demo")

    assert result.returncode == 0, result.stderr
    assert result.stdout.count('datasets.load_dataset("mircaps"') == 3
    assert "model-labelled sample" in result.stdout
    images = rows(root, "image")
    assert len(images) >= 6
    assert {row["split"] for row in images} == {"train", "validation", "test"}
    assert all(row["license"] != "unknown" and row["attribution"] and row["captions"] for row in images)
    assert {origin for row in images for origin in row["objects"]["origin"]} == {"model"}
    assert {info["origin"] for row in images for info in row["caption_info"]} == {"model:sample"}
    assert sum(path.stat().st_size for path in SAMPLE.rglob("*")) < 2_000_000


def test_the_sample_never_mixes_with_real_data(root):
    assert demo().counts == {}

    add_street("in", count=2)
    refused = mircaps("demo")

    assert {row["source"] for row in rows(root, "image")} == {"street"}
    assert (refused.returncode, "--root" in refused.stderr) == (1, True)


def test_add_verify_remove_and_clean(root):
    street("in", count=3)
    files = ["--captions", "in/captions.csv", "--region-captions", "in/regions.csv"]

    added = mircaps("add", "in", "--name", "cams", *files, "--map", "car=truck", "--map", "person=", "--license", "MIT")

    assert "cams (yolo): 3 images (3 new), 3 boxes, 3 captions, 3 region captions" in added.stdout
    assert "3  caption kept aside: its box was dropped" in added.stdout
    assert mircaps("verify").returncode == 0
    next(root.glob("datasets/*/images/*")).unlink()
    damaged = mircaps("verify")
    assert (damaged.returncode, "image missing" in damaged.stdout) == (1, True)
    assert "Took out 3 images" in mircaps("remove", "cams").stdout
    assert mircaps("clean").stdout.startswith("Freed")
    assert not (root / "datasets").exists()


def test_a_failure_is_one_message_and_a_non_zero_exit(root):
    result = mircaps("add", "nowhere", "--name", "x")

    assert (result.returncode, result.stderr) == (
        1,
        "mircaps: There is no folder or archive nowhere. Check the path.\n",
    )
    assert not root.exists()
