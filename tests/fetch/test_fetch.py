"""`fetch` as a whole: consent, failures, second runs, downloads, and the command line."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from mircaps_cli.main import app
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_fetch import FetchIncomplete, check_sources, fetch, list_sources
from mircaps_fetch.sources import SOURCES
from mircaps_fetch.sources.declaration import Route
from tests.builders import add_street, mircaps, write
from tests.standins import sources
from tests.standins.hosts import cut
from tests.standins.hosts_http import browser_check, drive_quota_page, web_page
from tests.standins.hosts_sites import ROBOFLOW_KEY, ROBOFLOW_LINK_SECRET
from tests.standins.loopback import wait_until
from tests.standins.sources import offer_release, release_files, rightly_joined, stored, zipped

pytestmark = pytest.mark.usefixtures("world")


def offer(world, *names):
    minis = [sources.miniature(name) for name in names]
    for mini in minis:
        mini.offer(world)
    offer_release(world, *map(release_files, minis))
    return minis


def failing(*arguments, **options):
    with pytest.raises(FetchIncomplete) as raised:
        fetch(*arguments, **options)
    return raised.value.result.outcomes


def downloads(root):
    return sorted(path.name for path in (root / "downloads").rglob("*.*") if path.is_file() and path.suffix != ".json")


def test_restricted_terms_are_shown_and_nothing_is_fetched_without_consent(world, root, capsys):
    offer(world, "fgvc_aircraft", "cub", "ppe")

    outcomes = failing(["fgvc_aircraft", "cub", "ppe"])

    assert [outcome.state for outcome in outcomes.values()] == ["needs you", "needs you", "fetched"]
    assert "--accept-license" in outcomes["cub"].problem
    assert "non-commercial research only" in capsys.readouterr().err
    assert not world.asked("ox.ac.uk") and not (root / "consent.json").exists()


def test_consent_is_recorded_and_asked_for_once(world, root):
    offer(world, "fgvc_aircraft", "cub")
    world.fail(web_page("Down for maintenance"), where="ox.ac.uk")
    asked = []

    failing(["fgvc_aircraft", "cub"], accept_license=lambda facts: asked.append(facts.name) or facts.name != "cub")
    world.heal()
    fetch("fgvc_aircraft")

    assert asked == ["fgvc_aircraft", "cub"]
    ((name, record),) = json.loads((root / "consent.json").read_text()).items()
    assert name == "fgvc_aircraft" and record["by"] == "prompt" and "non-commercial" in record["terms"]


def test_failing_sources_stop_no_other_and_nothing_of_theirs_is_cached(world, root, monkeypatch):
    names = ["dfire", "dfs_fire_smoke", "forest_fire", "cq_fire_smoke", "mcships", "ppe"]
    offer(world, *names)
    monkeypatch.delenv("ROBOFLOW_API_KEY")
    world.fail(drive_quota_page(), where="drive.google.com/uc")
    world.fail(browser_check(), where="ndownloader.figshare.com")
    monkeypatch.setitem(SOURCES, "forest_fire", replace(SOURCES["forest_fire"], read=lambda *_: 1 / 0))

    outcomes = failing(names, upstream=True, accept_license=True)

    assert outcomes.pop("ppe").state == "fetched" and rightly_joined(root) == 3
    problems = {name: outcome.problem for name, outcome in outcomes.items()}
    assert (
        "1. Open https://1drv.ms" in problems["dfire"] and str(root / "downloads/dfire/D-Fire.zip") in problems["dfire"]
    )
    assert "ROBOFLOW_API_KEY" in problems["dfs_fire_smoke"]
    assert "ZeroDivisionError" in problems["forest_fire"]
    assert "202" in problems["cq_fire_smoke"]
    assert "Too many users" in problems["mcships"]
    assert [name for name in downloads(root) if name.endswith(".zip")] == ["ForesFireDataset(ObjectDetection).zip"]


def test_a_short_drive_listing_is_named(world):
    (mini,) = offer(world, "od_virat_tiny")
    world.offer(SOURCES["od_virat_tiny"].routes[0].hosts[0], {"train.zip": mini.files["train.zip"]})
    assert "is short" in failing("od_virat_tiny", accept_license=True)["od_virat_tiny"].problem


def test_crowdhuman_comes_from_drive_when_the_hub_turns_us_away(world, root):
    (mini,) = offer(world, "crowdhuman")
    world.sites.logins["huggingface.co"] = "Bearer someone else's"
    assert "HF_TOKEN" in failing("crowdhuman", accept_license=True)["crowdhuman"].problem

    mini.offer(world, route=1)
    outcome = fetch("crowdhuman").outcomes["crowdhuman"]
    assert outcome.holdings.images == 4 and "came from https://drive" in " ".join(outcome.summary.notes)


@pytest.mark.parametrize("own_file", [False, True])
def test_a_checksum_mismatch_shows_both_hashes_and_the_way_forward(world, root, tmp_path, monkeypatch, own_file):
    (mini,) = offer(world, "ppe")
    pinned = replace(SOURCES["ppe"].routes[0].hosts[0], checksum="sha256:" + "ab" * 32)
    monkeypatch.setitem(SOURCES, "ppe", replace(SOURCES["ppe"], routes=(Route((pinned,)),)))
    archives = mini.save(tmp_path / "mine") if own_file else ()

    problem = failing("ppe", upstream=True, archives=archives)["ppe"].problem
    assert "ab" * 32 in problem and problem.count("sha256:") == 2 and "--skip-checksum" in problem
    assert check_sources(["ppe"]).failed == ["ppe"]

    fetch("ppe", upstream=True, archives=archives, skip_checksum=True)
    assert rightly_joined(root) == 3 and all(path.exists() for path in archives)


def test_downloads_stay_while_captions_are_aside_or_when_asked(world, root):
    offer(world, "mcships", "fgvc_aircraft")
    fetch("fgvc_aircraft", accept_license=True, keep_archives=True)
    notes = fetch("mcships", accept_license=True).outcomes["mcships"].summary.notes
    assert {"Mcship_database_lite.zip", "fgvc-aircraft-2013b.tar.gz"} <= set(downloads(root))
    assert "until it is fully joined" in notes[-1]

    outcomes = fetch(["mcships", "fgvc_aircraft"], box_order="upstream").outcomes

    assert outcomes["fgvc_aircraft"].state == "already here"
    assert not [name for name in downloads(root) if "ship" in name] and "fgvc-aircraft-2013b.tar.gz" in downloads(root)


def test_disk_space_is_checked_before_the_download(world, root, tmp_path, monkeypatch):
    (mini,) = offer(world, "mcships")
    world.offer(SOURCES["mcships"].routes[0].hosts[0], mini.files["Mcship_database_lite.zip"] + bytes(1_000_000))
    usage = shutil.disk_usage(tmp_path)._replace(free=1_500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    problem = failing("mcships", accept_license=True)["mcships"].problem

    assert "needs 2.2 MB" in problem and "--root" in problem and world.file_bytes < 10_000


def test_a_want_of_space_is_no_reason_to_turn_to_another_copy(world, tmp_path, monkeypatch):
    (mini,) = offer(world, "crowdhuman")
    mini.offer(world, route=1)
    world.offer(SOURCES["crowdhuman"].routes[0].hosts[0], {name: bytes(1_000_000) for name in mini.files})
    usage = shutil.disk_usage(tmp_path)._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    assert "500.0 kB free" in failing("crowdhuman", accept_license=True)["crowdhuman"].problem
    assert not world.asked("drive")


def test_coco_reads_only_the_images_that_the_release_names(world):
    (mini,) = offer(world, "coco2014")
    files = {f"train2014/{shot.stem}.jpg": shot.data for shot in mini.shots[:3]}
    files |= {f"train2014/COCO_train2014_{number:012}.jpg": os.urandom(100_000) for number in range(100, 110)}
    world.offer(SOURCES["coco2014"].routes[0].hosts[1], zipped(files))

    assert fetch("coco2014", upstream=True).outcomes["coco2014"].holdings.images == 3
    assert world.file_bytes < 60_000


def test_coco_licences_are_unknown_until_its_annotations_can_be_read(world, root, tmp_path):
    (mini,) = offer(world, "coco2014")
    world.fail(web_page("Gone", status=404), where="cocodataset")
    notes = fetch("coco2014").outcomes["coco2014"].summary.notes
    assert {row["license"] for row in stored(root, "coco2014", "images")} == {"unknown"}
    assert "--archive annotations_trainval2014.zip" in " ".join(notes)

    fetch("coco2014", archives=mini.save(tmp_path)[-1])
    assert {row["license"] for row in stored(root, "coco2014", "images")} == {"CC-BY-2.0", "CC-BY-NC-SA-2.0"}


def test_a_source_with_an_archive_lacking_is_incomplete_until_it_has_all(world, root, tmp_path):
    (mini,) = offer(world, "crowdhuman")
    archives = mini.save(tmp_path)
    outcome = failing("crowdhuman", archives=archives[1:], accept_license=True)["crowdhuman"]
    assert (outcome.state, outcome.holdings.images) == ("incomplete", 3) and "1 of the 4 images" in outcome.problem
    assert list_sources(["crowdhuman"])[0].state == "incomplete"

    assert fetch("crowdhuman", archives=archives).outcomes["crowdhuman"].holdings.images == 4


def test_a_part_of_the_archives_never_replaces_a_whole_source(world, root, tmp_path):
    (mini,) = offer(world, "crowdhuman")
    archives = mini.save(tmp_path)
    fetch("crowdhuman", archives=archives, accept_license=True)

    outcome = failing("crowdhuman", archives=archives[1:])["crowdhuman"]

    assert (outcome.state, outcome.holdings.images) == ("failed", 4) and "left as it is" in outcome.problem


def test_a_browser_download_of_zips_in_a_zip_is_opened(world, root, tmp_path):
    (mini,) = offer(world, "od_virat_tiny")
    archive = write(tmp_path, {"drive-download.zip": zipped(mini.files)}) / "drive-download.zip"
    fetch("od_virat_tiny", archives=archive, accept_license=True, box_order="upstream")
    assert rightly_joined(root) == 9 and not downloads(root)


def test_earlier_options_hold_until_again_and_a_changed_release_is_read_anew(world, root, tmp_path):
    mini = sources.mcships()
    copy, archives = write(tmp_path / "copy", release_files(mini)), mini.save(tmp_path)
    fetch("mcships", archives=archives, release=copy, accept_license=True)
    assert fetch("mcships", archives=archives, release=copy).outcomes["mcships"].state == "already here"

    fetch("mcships", box_order="upstream")
    assert rightly_joined(root) == 3 and not world.requests

    with next(copy.rglob("*global*")).open("a") as file:
        file.write("\n20180001.jpg,A new caption.")
    assert fetch("mcships", release=copy).outcomes["mcships"].holdings.captions == 5 and rightly_joined(root) == 3

    offer(world, "mcships")
    assert fetch("mcships", again=True).outcomes["mcships"].holdings.captions == 4 and rightly_joined(root) == 1


def test_a_users_source_under_a_papers_name_neither_gives_way_nor_passes_for_it(world, root, tmp_path):
    offer(world, "ppe")
    add_street(tmp_path / "street", "ppe", count=2)

    outcome = failing("ppe")["ppe"]
    assert "mircaps remove ppe" in outcome.problem and outcome.holdings.images == 0
    assert list_sources(["ppe"])[0].state == "name taken by your own source"
    assert [row["file_name"] for row in stored(root, "ppe", "images")] == ["p0.jpg", "p1.jpg"]

    remove("ppe"), clean()
    fetch("ppe")
    assert (root / "datasets/12_PPE/images").is_dir()
    with pytest.raises(MircapsError, match="another name"):
        add_street(tmp_path / "street", "ppe", count=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sources": "cocoa"}, "no source named 'cocoa'.*coco2014"),
        ({"release": "nowhere"}, "Check the path after --release"),
        ({"archives": __file__}, "does not show which"),
        ({"columns": {"colour": "x"}}, "--columns does not know colour"),
        ({"box_order": "random"}, "certain, upstream"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_work(world, root, options, words):
    with pytest.raises(MircapsError, match=words):
        fetch(**options)
    assert not root.exists() and not world.requests


def test_a_killed_command_resumes_and_its_table_and_status_say_what_is_missing(world, root):
    mini, _ = offer(world, "mcships", "dfs_fire_smoke")
    ballast = zipped({"ballast.bin": os.urandom(2_000_000)})
    with zipfile.ZipFile(padded := io.BytesIO(mini.files["Mcship_database_lite.zip"]), "a") as archive:
        archive.writestr("ballast.bin", ballast)
    world.offer(SOURCES["mcships"].routes[0].hosts[0], padded.getvalue())
    world.fail(cut(400_000, hang=True), where="drive.usercontent")
    with subprocess.Popen([sys.executable, "-m", "mircaps_cli", "fetch", "mcships", "--accept-license"]) as process:
        note = root / "downloads/mcships/Mcship_database_lite.zip.part.json"
        wait_until(lambda: note.exists() and len(json.loads(note.read_text())["arrived"]) == 4)
        process.kill()
    world.heal(), world.reset_counters()

    result = mircaps("fetch", "mcships", "dfs_fire_smoke", "ppe", "--accept-license")

    assert world.file_bytes < 1_200_000
    assert result.returncode == 1 and "Missing: 1 of 3 sources" in result.stderr and "Traceback" not in result.stderr
    table = {line.split()[0]: line.split()[1:] for line in result.stdout.splitlines()[-4:]}
    assert table["mcships"] == ["fetched", "2", "7,879", "4", "55,153", "2", "55,153", "4"]
    assert table["ppe"][:3] == ["failed", "0", "2,286"]
    written = b"".join(path.read_bytes() for path in root.rglob("*.json")).decode() + result.stdout + result.stderr
    assert ROBOFLOW_KEY not in written and ROBOFLOW_LINK_SECRET not in written


def test_sources_lists_licence_size_access_and_state(world, root):
    offer(world, "ppe")
    assert CliRunner().invoke(app, ["sources"]).output.count("not fetched") == 13 and not root.exists()
    fetch("ppe")
    lines = {line.split(" ")[0]: line for line in CliRunner().invoke(app, ["sources"]).output.splitlines()}
    assert "CC-BY-4.0" in lines["ppe"] and "fetched, 2 images" in lines["ppe"]
    assert "Non-Commercial-Research *" in lines["cub"] and "1.2 GB" in lines["cub"] and "browser" in lines["dfire"]
    assert CliRunner().invoke(app, ["sources", "ppe", "--check"]).exit_code == 0
