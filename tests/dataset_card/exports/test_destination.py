import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from mircaps_card.exports import export
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from tests.builders import add_street, mircaps, write, yolo_row
from tests.dataset_card.private_images import SECRET, private_image
from tests.grounded_streets import hide_bottom, stored_rows


def state(directory):
    return {path: path.lstat().st_mtime_ns for path in directory.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_strangers_folder_is_left_alone(streets, tmp_path, overwrite):
    before = state(write(tmp_path, {"images/mine.jpg": "mine"}))

    with pytest.raises(MircapsError, match="neither empty nor a mircaps export"):
        export("yolo", tmp_path, Filters(streets), overwrite=overwrite)
    assert state(tmp_path) == before


def test_the_dataset_folder_is_no_destination(streets):
    with pytest.raises(MircapsError, match="inside the dataset folder"):
        export("yolo", streets / "datasets" / "new", Filters(streets))


def test_the_same_export_again_restores_what_is_missing_and_keeps_edits(streets, tmp_path):
    first = export("yolo", tmp_path, Filters(streets))
    edited, lost, *_ = tmp_path.glob("labels/train/*")
    edited.write_text("edited")
    content = lost.read_text()
    lost.unlink()
    before = state(tmp_path)

    assert export("yolo", tmp_path, Filters(streets)) == first
    assert lost.read_text() == content
    assert state(tmp_path).items() >= before.items()


def test_another_export_replaces_only_ours_and_only_when_told(streets, tmp_path):
    export("yolo", tmp_path, Filters(streets))
    write(tmp_path, {"runs/best.pt": "weights"})
    originals = state(streets)
    with pytest.raises(MircapsError, match="--overwrite"):
        export("coco", tmp_path, Filters(streets, domain="cctv"))

    export("coco", tmp_path, Filters(streets, domain="cctv"), overwrite=True)

    assert {path.name for path in tmp_path.iterdir()} == {"runs", "images", "annotations", "mircaps-export.json"}
    assert {(path.parent.name, path.is_symlink()) for path in tmp_path.glob("images/*/*/*")} == {("yard", False)}
    assert state(streets) == originals


def test_an_export_stays_whole_when_its_replacement_turns_out_empty(streets, tmp_path):
    export("yolo", tmp_path, Filters(streets))
    before = state(tmp_path)

    with pytest.raises(MircapsError, match="nothing for llava"):
        export("llava", tmp_path, Filters(streets, sources="yard"), tasks="region", overwrite=True)
    assert state(tmp_path) == before


def test_a_replacement_names_its_final_place(streets, tmp_path):
    export("coco", tmp_path, Filters(streets))

    export("yolo", tmp_path, Filters(streets), overwrite=True)

    assert f"data: {tmp_path}/data.yaml" in (tmp_path / "train-yolo12s.yaml").read_text()


@pytest.mark.parametrize(("format", "settings"), [("yolo", "train-yolo12s.yaml"), ("internvl", "meta.json")])
def test_no_file_tells_more_of_the_machine_than_the_path_that_was_given(
    streets, tmp_path, monkeypatch, format, settings
):
    monkeypatch.chdir(tmp_path)

    out = export(format, "exports/out", Filters(streets)).directory

    assert "exports/out/" in (out / settings).read_text()
    places = [str(place).encode() for place in (tmp_path, streets)]
    assert not [file for file in out.rglob("*.*") for place in places if place in file.read_bytes()]


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("voc", {}, "no export format named 'voc'"),
        ("llava", {"tasks": "boxes"}, "no task 'boxes'"),
        ("yolo", {"split": "val"}, "no split named 'val'"),
        ("webdataset", {"shard_megabytes": float("inf")}, "--shard-megabytes cannot be"),
        ("llava", {"tasks": "region"}, "nothing for llava"),
    ],
)
def test_a_wrong_request_writes_nothing(streets, tmp_path, format, options, message):
    with pytest.raises(MircapsError, match=message):
        export(format, tmp_path / "out", Filters(streets, sources="yard"), **options)
    assert not (tmp_path / "out").exists()


def test_the_command_filters_and_reports(streets, tmp_path):
    done = mircaps("export", "yolo", tmp_path, "--root", streets, "--license", "commercial", "--split", "train")

    assert done.returncode == 0, done.stderr
    assert {path.name.partition(".")[0] for path in tmp_path.glob("images/*/*")} == {"street"}
    assert f"yolo cfg={tmp_path}/train-yolo12s.yaml" in done.stdout


def test_no_export_has_private_metadata_and_each_says_what_is_restricted(root, tmp_path):
    kinds = ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "AVIF"]
    files = {f"{n}.{kind.lower()}": private_image(kind, n, orientation=1) for n, kind in enumerate(kinds)}
    files |= {f"{n}.txt": yolo_row(0, (8, 8, 24, 16)) for n in range(len(kinds))} | {"classes.txt": "car"}
    captions = "file_name,caption\n" + "".join(f"{n}.{kind.lower()},A car.\n" for n, kind in enumerate(kinds))
    add(write(tmp_path / "in", files), "mine", captions=write(tmp_path, {"c.csv": captions}) / "c.csv")

    for format in ("yolo", "coco", "llava", "qwen", "internvl", "webdataset", "mircaps"):
        result = export(format, tmp_path / "out" / format)

        assert not any(SECRET in path.read_bytes() for path in result.directory.rglob("*") if path.is_file())
        assert result.notes[-1].startswith("This export has 6 restricted images")


def test_an_export_inside_the_input_does_not_bring_a_deleted_box_back(root, tmp_path):
    add_street(tmp_path / "in", count=2)
    export("yolo", tmp_path / "in/exports/yolo")
    write(tmp_path / "in", {"labels/p0.txt": yolo_row(0, (8, 8, 24, 16))})

    add(tmp_path / "in", "street")

    assert sorted(len(row["objects"]["bbox"]) for row in stored_rows(root)) == [1, 2]


def test_labels_corrected_in_an_export_come_back_to_the_same_images(root, tmp_path):
    files = {f"{n}.jpg": private_image("JPEG", n, orientation) for n, orientation in enumerate((1, 3))}
    files |= {"2.tif": private_image("TIFF", 2, 1), "classes.txt": "car"}
    files |= {f"{n}.txt": yolo_row(0, (8, 8, 24, 16)) + yolo_row(0, (50, 8, 24, 16)) for n in range(3)}
    add(write(tmp_path / "in", files), "mine")
    for path in export("yolo", tmp_path / "out").directory.glob("labels/*/*"):
        path.write_text(path.read_text().splitlines()[0])

    add(tmp_path / "out", "mine")

    found = {row["file_name"]: row["objects"]["bbox"] for row in stored_rows(root)}
    assert found == {name: [[8, 8, 24, 16]] for name in ("0.jpg", "1.jpg", "2.tif")}


def test_a_copyright_strip_is_painted_over_and_crops_are_left_alone(root, tmp_path):
    add_street(tmp_path / "in", count=1)
    hide_bottom(root, 20)

    export("yolo", tmp_path / "yolo", link=True)
    whole = [np.asarray(Image.open(next((tmp_path / "yolo" / "images").rglob("*.jpg"))))]
    for task in ("image", "region"):
        export("webdataset", tmp_path / task, tasks=[task])
        with tarfile.open(next((tmp_path / task).rglob("*.tar"))) as shard:
            whole.append(np.asarray(Image.open(io.BytesIO(shard.extractfile(shard.next()).read()))))
    crop = whole.pop()

    for pixels in whole:
        assert pixels.shape == (64, 96, 3) and pixels[44:].mean() < 3 and pixels[43].mean() > 30
    assert crop[-1].mean() > 30
