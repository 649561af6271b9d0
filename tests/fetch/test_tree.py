import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from mircaps_assess import assess
from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from mircaps_fetch.tree import OWN_OUTPUT
from tests.builders import jpeg, rows, write


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("in.zip", "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return Path("in.zip")


def test_members_never_land_outside_the_folder(root, tmp_path):
    outside = {"../up.jpg": jpeg(1), f"{tmp_path}/absolute.jpg": jpeg(2), "..\\..\\back.jpg": jpeg(3)}

    summary = add(zipped({"a.jpg": jpeg(0), "__MACOSX/._a.jpg": b"x"} | outside), "x")

    assert summary.counts == {"file skipped: its path leads outside the archive": 3}
    assert sorted(os.listdir(tmp_path)) == ["in.zip", "mircaps"]
    assert [row["image_id"] for row in rows(root, "image")] == ["x/a"]


def test_a_link_in_a_tar_is_not_followed(root, tmp_path):
    write(tmp_path, {"private.jpg": jpeg(1)})
    with tarfile.open("in.tar", "w") as archive:
        link, file = tarfile.TarInfo("link.jpg"), tarfile.TarInfo("a.jpg")
        link.type, link.linkname, file.size = tarfile.SYMTYPE, str(tmp_path / "private.jpg"), len(jpeg(0))
        archive.addfile(link)
        archive.addfile(file, io.BytesIO(jpeg(0)))

    summary = add("in.tar", "x")

    assert (summary.images, summary.counts) == (1, {"file skipped: a link or special file in an archive": 1})


def test_an_archive_that_swells_past_the_limit_is_refused_unread(root):
    with zipfile.ZipFile("in.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jpg", jpeg(0))
        archive.filelist[0].file_size = 3 * 10**9

    with pytest.raises(MircapsError, match=r"unpacks to over 3\.0 GB"):
        add("in.zip", "x")


def test_a_cut_archive_is_named_incomplete(root):
    path = zipped({"a.jpg": jpeg(0)})
    path.write_bytes(path.read_bytes()[:500])

    with pytest.raises(MircapsError, match="damaged or incomplete"):
        add(path, "x")


def test_a_member_that_fails_its_checksum_is_dropped(root):
    path = zipped({"a.jpg": jpeg(0), "b.jpg": jpeg(1)}, zipfile.ZIP_STORED)
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)

    assert add(path, "x").counts == {"image dropped: unreadable": 1}


def test_other_zip_methods_and_odd_names_work(root):
    add(zipped({"straße 1:2.jpg": jpeg(0)}, zipfile.ZIP_BZIP2), "x")

    assert [row["image_id"] for row in rows(root, "image")] == ["x/straße 1_2"]


def test_adding_the_directory_that_holds_the_dataset_leaves_the_dataset_out(root):
    write(".", {"a.jpg": jpeg(0)})
    os.symlink(".", "loop")
    add(".", "x")

    summary = add(".", "x")

    assert (summary.images, summary.counts) == (1, {})


@pytest.mark.parametrize("pack", [lambda files: write("in", files), zipped])
def test_our_own_output_inside_an_input_is_passed_over(root, pack):
    files = {"a.jpg": jpeg(0), "theirs/release.json": "{}", "theirs/b.jpg": jpeg(1)}
    files |= {"exports/yolo/mircaps-export.json": '{"request": ""}', "exports/yolo/images/c.jpg": jpeg(2)}
    files |= {"staged/release.json": '{"mircaps_release_format": 1}', "staged/d.jpg": jpeg(3)}
    files |= {"other/manifest.json": '{"mircaps_format_version": 1}', "other/datasets/e.jpg": jpeg(4)}

    summary = add(pack(files), "x")

    assert summary.counts == {OWN_OUTPUT: 3}
    assert [row["image_id"] for row in rows(root, "image")] == ["x/a", "x/b"]


@pytest.mark.parametrize("out", [".", "report"])
def test_a_quality_report_inside_an_input_is_no_label_file(root, out):
    write(".", {"a.jpg": jpeg(0), "a.txt": "0 .5 .5 .2 .2", "classes.txt": "car"})
    add(write(".", {"report/b.jpg": jpeg(1), "report/b.txt": ""}), "x")
    assess(clip=False, quality=False, out=out)

    summary = add(".", "x", replace=True)

    assert (summary.images, summary.boxes, bool(summary.changes)) == (2, 1, False)
    assert ".csv" not in str(summary.notes)


@pytest.mark.parametrize("pack", [lambda files: write("in", files) / "yolo", zipped])
def test_an_export_that_is_named_is_read(root, pack):
    add(pack({"yolo/mircaps-export.json": '{"request": ""}', "yolo/images/c.jpg": jpeg(2)}), "x")

    assert [row["image_id"] for row in rows(root, "image")] == ["x/c"]
