import base64
import json
import logging
import random
import traceback
from dataclasses import replace
from pathlib import Path

import pytest

from mircaps_core.errors import MircapsError
from mircaps_fetch.hosts import (
    CALTECH_DATA,
    ZENODO,
    DriveFile,
    DriveFolder,
    Figshare,
    Http,
    Hub,
    Invenio,
    Kaggle,
    Manual,
    Mendeley,
    NeedsUser,
    Roboflow,
    check,
)
from tests.standins.hosts import cut, download_all
from tests.standins.hosts_http import Blob, Reply, as_json, drive_quota_page, web_page, zenodo_block_page
from tests.standins.hosts_sites import ROBOFLOW_KEY, ROBOFLOW_LINK_SECRET

DATA = random.Random(0).randbytes(700_000)
NAME = "Fire (v1) #2 ü.zip"
KAGGLE, ROBOFLOW, HUB = Kaggle("owner/slug"), Roboflow("space/project", 3), Hub("owner/repo")
DRIVE_FILE, DRIVE_FOLDER, FIGSHARE = DriveFile("f" * 33, "ships.zip"), DriveFolder("d" * 33), Figshare(1)
SINGLE = [Http("https://s3.amazonaws.com/bucket/a%20b.zip"), KAGGLE, Kaggle("owner/old", 2), ROBOFLOW, DRIVE_FILE]
LISTED = [Invenio(ZENODO, "1"), Invenio(CALTECH_DATA, "a-b"), FIGSHARE, Figshare(1, version=2), Mendeley("m", 6), HUB]
EVERY = [*SINGLE, *LISTED, DRIVE_FOLDER]


def offer(hosts, host):
    return hosts.offer(host, DATA if host in SINGLE else {NAME: DATA})


def kind(host):
    return type(host).__name__


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("host", EVERY, ids=kind)
def test_every_kind_downloads_once(hosts, client, tmp_path, host, ranges):
    hosts.ranges = ranges
    [path] = download_all(offer(hosts, host), client, tmp_path)
    assert path.read_bytes() == DATA
    assert host in SINGLE or path.name == NAME
    hosts.reset_counters()
    assert download_all(host, client, tmp_path) == [path]
    assert hosts.file_bytes == 0


@pytest.mark.parametrize("host", [*LISTED, KAGGLE], ids=kind)
def test_checksum_from_the_host_catches_a_damaged_file(hosts, client, tmp_path, host):
    hosts.fail(lambda reply: replace(reply, file=Blob(DATA[::-1])) if reply.file else reply)
    with pytest.raises(MircapsError, match="does not match its checksum"):
        download_all(offer(hosts, host), client, tmp_path)


@pytest.mark.parametrize("host", [*LISTED, KAGGLE, ROBOFLOW], ids=kind)
@pytest.mark.parametrize(
    ("fault", "words"),
    [(web_page("Just a moment"), "web page in place of a listing.*Just a moment"), (as_json([7]), "not in the form")],
)
def test_listing_that_cannot_be_understood_is_named(hosts, client, host, fault, words):
    hosts.fail(fault)
    with pytest.raises(MircapsError, match=words):
        host.files(client)


@pytest.mark.parametrize("host", [FIGSHARE, Mendeley("m", 1), DRIVE_FOLDER], ids=kind)
def test_long_listing_is_read_to_its_end(hosts, client, host):
    names = [f"{n}.zip" for n in range(230)]
    assert [file.name for file in hosts.offer(host, dict.fromkeys(names, b"PK")).files(client)] == names


@pytest.mark.parametrize("make", [lambda match: Mendeley("m", 1, match), lambda match: DriveFolder("d" * 33, match)])
def test_folders_are_walked_and_names_match_in_any_case(hosts, client, tmp_path, make):
    files = {"Top/Deep/ForesFire(ObjectDetection).ZIP": DATA, "Top/Classes.zip": b"PK"}
    [path] = download_all(hosts.offer(make("fores*(objectdetection).zip"), files), client, tmp_path)
    assert path == tmp_path / "Top/Deep/ForesFire(ObjectDetection).ZIP"
    with pytest.raises(MircapsError, match=r"no file like 'gone.zip'. It lists: .*'Top/Classes.zip'"):
        make(("classes.zip", "gone.zip")).files(client)


def test_record_lists_sizes_and_checksums_and_may_hold_an_empty_file(hosts, client, tmp_path):
    record = hosts.offer(Invenio(ZENODO, "1"), {"empty.txt": b""})
    [file] = record.files(client)
    assert (file.size, file.checksum) == (0, "md5:d41d8cd98f00b204e9800998ecf8427e")
    assert download_all(record, client, tmp_path)[0].read_bytes() == b""


def test_a_concept_id_gives_the_latest_version_and_an_unknown_one_fails(hosts, client, tmp_path):
    hosts.sites.invenio_concept(concept := Invenio(ZENODO, "7"), offer(hosts, Invenio(ZENODO, "9")))

    assert download_all(concept, client, tmp_path)[0].read_bytes() == DATA
    with pytest.raises(MircapsError, match="answered 404"):
        Invenio(ZENODO, "8").files(client)


@pytest.mark.parametrize("where", ["/files", "/content"])
def test_zenodos_block_for_unusual_traffic_is_not_taken_for_a_private_record(hosts, client, tmp_path, where):
    record = offer(hosts, Invenio(ZENODO, "1"))
    hosts.fail(zenodo_block_page(), where=where)

    with pytest.raises(NeedsUser, match=r"unusual traffic.*run the same command again") as raised:
        download_all(record, client, tmp_path)

    assert "Ask for access" not in str(raised.value) and len(hosts.asked(where)) == 1


def test_a_private_record_is_still_called_so(hosts, client):
    hosts.fail(as_json({"status": 403, "message": "Permission denied."}, 403))

    with pytest.raises(NeedsUser, match="Ask for access"):
        Invenio(ZENODO, "1").files(client)


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


def test_kaggle_credentials_are_taken_in_order(hosts, client, monkeypatch):
    def sent():
        offer(hosts, KAGGLE).files(client)
        return hosts.requests[-1].headers["Authorization"]

    assert sent() is None
    (folder := Path.home() / ".kaggle").mkdir()
    (folder / "kaggle.json").write_text(json.dumps({"username": "file", "key": "one"}), encoding="utf-8-sig")
    assert sent() == basic("file:one")
    monkeypatch.setenv("KAGGLE_USERNAME", "variable")
    monkeypatch.setenv("KAGGLE_KEY", "two")
    assert sent() == basic("variable:two")
    (folder / "access_token").write_text("three\r\n", encoding="utf-8-sig")
    assert sent() == "Bearer three"
    monkeypatch.setenv("KAGGLE_API_TOKEN", "four")
    assert sent() == "Bearer four"


@pytest.mark.parametrize(
    ("host", "site", "variable"),
    [
        (KAGGLE, "api.kaggle.com", "KAGGLE_API_TOKEN"),
        (Kaggle("owner/old", 2), "api.kaggle.com", "KAGGLE_API_TOKEN"),
        (HUB, "huggingface.co", "HF_TOKEN"),
    ],
)
def test_login_is_asked_for_by_name_and_then_stays_with_its_host(
    hosts, client, tmp_path, monkeypatch, host, site, variable
):
    hosts.sites.logins[site] = "Bearer my-token"
    with pytest.raises(NeedsUser, match=variable):
        download_all(offer(hosts, host), client, tmp_path)
    monkeypatch.setenv(variable, "my-token")
    assert download_all(host, client, tmp_path)[0].read_bytes() == DATA
    assert {request.host for request in hosts.requests if request.headers["Authorization"]} == {site}


def test_roboflow_is_polled_while_it_builds_but_not_for_ever(hosts, client, pauses):
    hosts.sites.roboflow_polls = 302
    with pytest.raises(MircapsError, match=r"still building .* after 10 minutes \(50% done\)"):
        offer(hosts, ROBOFLOW).files(client)
    assert sum(pauses) == 600
    assert [file.name for file in ROBOFLOW.files(client)] == ["project-v3-yolov8.zip"]


@pytest.mark.parametrize("key", ["", "a-mistyped-key", "a-mistyped\nkey"])
def test_bad_roboflow_key_is_explained_but_not_shown(hosts, client, monkeypatch, key):
    monkeypatch.setenv("ROBOFLOW_API_KEY", key)
    with pytest.raises(MircapsError, match="key") as failure:
        offer(hosts, ROBOFLOW).files(client)
    assert "mistyped" not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize(
    ("fault", "where", "skip"),
    [
        (web_page(f"No such key: {ROBOFLOW_LINK_SECRET}", status=404), "app.roboflow.com", 0),
        (Reply(500), "storage", 2),
        (cut(0), "storage", 1),
    ],
)
def test_roboflow_secrets_reach_no_log_file_or_error(hosts, client, tmp_path, caplog, capsys, fault, where, skip):
    caplog.set_level(logging.DEBUG)
    hosts.fail(fault, where=where, skip=skip)
    with pytest.raises(MircapsError) as failure:
        download_all(offer(hosts, ROBOFLOW), client, tmp_path)
    assert "app.roboflow.com/ds/" in caplog.text
    seen = [caplog.text, *capsys.readouterr(), *traceback.format_exception(failure.value), repr(ROBOFLOW.files(client))]
    seen += [path.name + path.read_text("latin-1") for path in tmp_path.iterdir()]
    seen += [f"{request.url} {request.query}" for request in hosts.asked("api.roboflow.com")]
    for secret in (ROBOFLOW_KEY, ROBOFLOW_LINK_SECRET, "Signature"):
        assert secret not in "".join(seen)


@pytest.mark.parametrize("skip", [0, 1])
def test_drive_quota_page_is_named_and_not_kept(hosts, client, tmp_path, skip):
    hosts.fail(drive_quota_page(), where="usercontent", skip=skip)
    with pytest.raises(NeedsUser, match="Too many users have viewed") as failure:
        download_all(offer(hosts, DRIVE_FILE), client, tmp_path)
    assert DRIVE_FILE.page in str(failure.value)
    assert not (tmp_path / "ships.zip").exists()


@pytest.mark.parametrize("names", [[], ["a.zip", "b.zip", "notes.txt"]])
def test_short_drive_listing_is_named(hosts, client, tmp_path, names):
    folder = hosts.offer(DriveFolder("d" * 33, "*.zip", at_least=3), dict.fromkeys(names, b"PK"))
    with pytest.raises(MircapsError, match=f"is short: it shows {len(names[:2])} of at least 3"):
        download_all(folder, client, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_manual_download_gives_exact_steps_then_takes_the_saved_file(hosts, client, tmp_path):
    manual = Manual("https://share.example/x", "D-Fire.zip", ("Press Download.",), checksum=f"md5:{Blob(DATA).md5}")
    with pytest.raises(NeedsUser) as failure:
        download_all(manual, client, tmp_path)
    assert str(failure.value).splitlines()[1:4] == [
        "  1. Open https://share.example/x in a browser.",
        "  2. Press Download.",
        f"  3. Save the file as {tmp_path / 'D-Fire.zip'}",
    ]
    (tmp_path / "D-Fire.zip").write_bytes(DATA)
    assert download_all(manual, client, tmp_path) == [tmp_path / "D-Fire.zip"]
    assert hosts.requests == []


def test_check_tests_every_kind_without_downloading(hosts, client):
    results = check(client, [offer(hosts, host) for host in EVERY])
    assert [(result.host, result.status) for result in results] == [(host, "ok") for host in EVERY]
    assert hosts.file_bytes <= 512 * len(EVERY)
    assert not hosts.asked("yolov8")
    assert str(results[0]) == f"ok: {SINGLE[0].url}: 'a b.zip' (700.0 kB, ranges, no checksum)"


def test_check_reports_each_problem_on_one_line_and_keeps_its_deadline(hosts, client, monkeypatch):
    monkeypatch.delenv("ROBOFLOW_API_KEY")
    silent = hosts.offer(Http("https://silent.example/a.zip"), DATA)
    resized = hosts.offer(Http("https://files.example/a.zip", size=5), DATA)
    hosts.fail(cut(0, hang=True), where="silent")
    manual = Manual("https://share.example/x", "a.zip")
    results = check(client, [silent, resized, KAGGLE, ROBOFLOW, manual, offer(hosts, HUB)], seconds=3)
    assert [result.status for result in results] == ["failed"] * 3 + ["needs you"] * 2 + ["ok"]
    for result, words in zip(results, ["no answer", "expected 5", "404", "ROBOFLOW", "browser", "sha256"], strict=True):
        assert words in str(result)
        assert "\n" not in str(result)
