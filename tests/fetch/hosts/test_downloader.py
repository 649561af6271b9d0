import gzip
import hashlib
import random
import shutil
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mircaps_core.errors import MircapsError
from mircaps_fetch.hosts import ZENODO, Http, Invenio, NeedsUser, discard, download, verify_file
from mircaps_fetch.hosts.disk import path_inside
from mircaps_fetch.space import require_space
from tests.standins.hosts import cut, download_all
from tests.standins.hosts_http import Blob, Reply, browser_check, web_page

DATA = random.Random(0).randbytes(3_000_000)
OTHER = random.Random(1).randbytes(3_000_000)
SHA = "sha256:" + hashlib.sha256(DATA).hexdigest()
URL = "https://files.example/data.zip"
PLAIN, PINNED = Http(URL), Http(URL, checksum=SHA)


def fetch(host, client, folder, **options):
    [path] = download_all(host, client, folder, **options)
    return path.read_bytes()


def interrupt(hosts, client, folder, host=PLAIN):
    """Leave a part file with 100 kB from each of a few ranges."""
    hosts.fail(cut(100_000), skip=1, times=8)
    hosts.fail(Reply(500), skip=9)
    with pytest.raises(MircapsError, match="it resumes"):
        download_all(host, client, folder)
    assert not (folder / "data.zip").exists()
    hosts.heal()
    hosts.reset_counters()


def test_file_arrives_over_parallel_ranges_under_our_name(hosts, client, tmp_path):
    hosts.latency = 0.2
    assert fetch(hosts.offer(PINNED, DATA), client, tmp_path) == DATA
    assert hosts.most_at_once["files.example"] > 1
    assert hosts.file_bytes < len(DATA) + 1000
    for request in hosts.requests:
        assert request.headers["User-Agent"].startswith("mircaps/0")
        assert request.headers["Accept-Encoding"] == "identity"
    assert not list(tmp_path.glob("*.part*"))


@pytest.mark.parametrize("host", [PLAIN, PINNED])
def test_finished_file_is_not_asked_for_again(hosts, client, tmp_path, host):
    fetch(hosts.offer(host, DATA), client, tmp_path)
    hosts.reset_counters()
    assert fetch(host, client, tmp_path) == DATA
    assert hosts.requests == []


@pytest.mark.parametrize(("validator", "begins"), [("etag", '"'), ("weak", ""), ("date", "")])
def test_next_run_resumes_with_if_range(hosts, client, tmp_path, validator, begins):
    hosts.validator = validator
    interrupt(hosts, client, tmp_path, hosts.offer(PLAIN, DATA))
    assert fetch(PLAIN, client, tmp_path) == DATA
    assert hosts.file_bytes < len(DATA) - 90_000
    if_range = hosts.requests[-1].headers["If-Range"]
    assert if_range.startswith('"') if begins else if_range.endswith("GMT")


@pytest.mark.parametrize("validator", ["etag", "date", None])
def test_old_bytes_are_never_joined_to_a_changed_file(hosts, client, tmp_path, validator):
    hosts.validator = validator
    interrupt(hosts, client, tmp_path, hosts.offer(PLAIN, DATA))
    assert fetch(hosts.offer(PLAIN, OTHER), client, tmp_path) == OTHER


@pytest.mark.parametrize("new", [OTHER, OTHER[:1000]], ids=["same size", "shrunk"])
@pytest.mark.parametrize("validator", ["etag", "date"])
@pytest.mark.parametrize("if_range", [True, False], ids=["If-Range honoured", "If-Range ignored"])
def test_file_replaced_in_mid_transfer_starts_again(hosts, client, tmp_path, new, validator, if_range):
    hosts.validator, hosts.if_range = validator, if_range
    hosts.fail(lambda reply: replace(reply, file=Blob(new)), skip=3)
    assert fetch(hosts.offer(PLAIN, DATA), client, tmp_path) == new


@pytest.mark.parametrize(
    "fault",
    [Reply(416), Reply(206, {"Content-Range": f"bytes 7-8/{len(DATA)}"}, b"no")],
    ids=["416", "wrong start"],
)
def test_range_that_is_not_the_one_asked_for_is_not_written(hosts, client, tmp_path, fault):
    hosts.fail(fault, skip=2, times=1)
    assert fetch(hosts.offer(PLAIN, DATA), client, tmp_path) == DATA


def test_complete_part_file_is_verified_without_fetching_it_again(hosts, client, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mircaps_fetch.hosts.downloader._put_in_place", lambda *_: 1 / 0)
        download_all(hosts.offer(PINNED, DATA), client, tmp_path)
    hosts.reset_counters()
    assert fetch(PINNED, client, tmp_path) == DATA
    assert hosts.file_bytes < 1000


def test_connection_that_keeps_breaking_goes_on_while_it_brings_data(hosts, client, tmp_path):
    hosts.fail(cut(30_000))
    assert fetch(hosts.offer(PINNED, DATA), client, tmp_path) == DATA
    assert hosts.file_bytes < len(DATA) + 1000


def test_silent_connection_times_out_and_is_retried(hosts, client, tmp_path):
    hosts.fail(cut(1000, hang=True), skip=1, times=1)
    assert fetch(hosts.offer(PINNED, DATA), replace(client, timeout=0.3), tmp_path) == DATA


def test_host_without_ranges_starts_again_after_a_break(hosts, client, tmp_path):
    hosts.ranges = False
    hosts.fail(cut(500_000), skip=1, times=2)
    assert fetch(hosts.offer(PINNED, DATA), client, tmp_path) == DATA


def test_short_reply_without_a_length_is_not_taken_for_the_file(hosts, client, tmp_path):
    hosts.fail(Reply(200, {"Content-Length": None}, DATA[:5000]))
    with pytest.raises(MircapsError, match="ended after 5,000 of 3,000,000 bytes"):
        download_all(Http(URL, size=len(DATA)), client, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "unpacked"), [("table.csv", True), ("data.tar.gz", False)])
def test_gzip_on_the_way_is_undone_but_a_stored_gzip_is_kept(hosts, client, tmp_path, name, unpacked):
    text = b"a,b\n" * 1000
    hosts.fail(Reply(200, {"Content-Encoding": "gzip"}, packed := gzip.compress(text)))
    assert fetch(Http(URL, name), client, tmp_path) == (text if unpacked else packed)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (web_page("Quota exceeded"), 'a web page in place of data.zip .title: "Quota exceeded"'),
        (Reply(body=b"\n<HTML><title>Sign in</title>"), "a web page in place of data.zip"),
        (Reply(body=b'{"message": "Slow down"}'), 'a message in place of data.zip .message: "Slow down"'),
        (Reply(202), "202 with no file"),
        (browser_check(), "blocks scripts"),
        (Reply(200), "empty reply"),
        (web_page("Gone", status=404), "answered 404"),
    ],
)
@pytest.mark.parametrize("skip", [0, 1])
def test_what_is_not_the_file_is_named_and_never_kept(hosts, client, tmp_path, fault, words, skip, ranges):
    hosts.ranges = ranges
    hosts.fail(fault, skip=skip)
    with pytest.raises(MircapsError, match=words) as failure:
        download_all(hosts.offer(PLAIN, DATA), client, tmp_path)
    assert f"save it as {tmp_path / 'data.zip'}" in str(failure.value)
    assert not (tmp_path / "data.zip").exists()
    hosts.heal()
    assert fetch(PLAIN, client, tmp_path) == DATA


def test_browser_check_asks_for_the_user_at_once(hosts, client, tmp_path):
    hosts.fail(browser_check())
    with pytest.raises(NeedsUser):
        download_all(PLAIN, client, tmp_path)
    assert len(hosts.requests) == 1


def test_mismatch_shows_both_hashes_and_skipping_needs_no_second_download(hosts, client, tmp_path):
    with pytest.raises(MircapsError, match="--skip-checksum") as failure:
        download_all(hosts.offer(PINNED, OTHER), client, tmp_path)
    assert SHA in str(failure.value)
    assert hashlib.sha256(OTHER).hexdigest() in str(failure.value)
    assert not (tmp_path / "data.zip").exists()
    hosts.reset_counters()
    assert fetch(PINNED, client, tmp_path, skip_checksum=True) == OTHER
    assert hosts.requests == []


@pytest.mark.parametrize("skipped_before", [False, True])
def test_file_that_never_passed_its_checksum_is_fetched_afresh(hosts, client, tmp_path, skipped_before):
    hosts.offer(PINNED, OTHER)
    if skipped_before:
        download_all(PINNED, client, tmp_path, skip_checksum=True)
    else:
        with pytest.raises(MircapsError):
            download_all(PINNED, client, tmp_path)
    assert fetch(hosts.offer(PINNED, DATA), client, tmp_path) == DATA
    assert not list(tmp_path.glob("*.mismatch"))


def test_wrong_size_is_refused_before_the_download(hosts, client, tmp_path):
    host = hosts.offer(Http(URL, size=5), DATA)
    with pytest.raises(MircapsError, match="3,000,000 bytes, not the expected 5"):
        download_all(host, client, tmp_path)
    assert hosts.file_bytes < 1000
    assert fetch(host, client, tmp_path, skip_checksum=True) == DATA


def test_users_own_file_is_verified_but_never_replaced_or_discarded(hosts, client, tmp_path):
    own = tmp_path / "data.zip"
    own.write_bytes(OTHER)
    with pytest.raises(MircapsError, match="left as it is"):
        download_all(hosts.offer(PINNED, DATA), client, tmp_path)
    with pytest.raises(MircapsError, match=SHA):
        verify_file(client, own, SHA)
    assert own.read_bytes() == OTHER
    own.write_bytes(DATA)
    assert fetch(PINNED, client, tmp_path) == DATA
    assert not discard(own)
    assert own.exists()
    assert hosts.requests == []


def test_discard_removes_every_trace_of_our_download(hosts, client, tmp_path):
    [path] = download_all(hosts.offer(PINNED, DATA), client, tmp_path)
    assert discard(path)
    assert list(tmp_path.iterdir()) == []


def test_two_threads_that_want_one_file_fetch_it_once(hosts, client, tmp_path):
    [file] = hosts.offer(PINNED, DATA).files(client)
    client.map(lambda client, _: download(client, file, tmp_path), [1, 2], workers=2)
    assert hosts.file_bytes < len(DATA) + 1000


def test_full_disk_is_reported_before_the_download(hosts, client, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    require_space(tmp_path / "not" / "yet", 999_999, "COCO")
    with pytest.raises(MircapsError, match=r"data.zip needs 3.0 MB, but .* has 1.0 MB free"):
        download_all(hosts.offer(PLAIN, DATA), client, tmp_path)
    assert hosts.file_bytes < 1000


@pytest.mark.parametrize("name", ["../out.zip", "a/../../out.zip", "..\\out.zip", "C:out.zip", "a\nb.zip", ".."])
def test_listed_name_cannot_leave_the_folder(hosts, client, tmp_path, name):
    with pytest.raises(MircapsError, match="not a plain path"):
        download_all(hosts.offer(Invenio(ZENODO, "1"), {name: b"PK"}), client, tmp_path / "downloads")
    assert list(tmp_path.iterdir()) == []


@settings(derandomize=True, max_examples=300, database=None, suppress_health_check=list(HealthCheck))
@given(st.text("./\\:a \0", max_size=8))
def test_any_accepted_name_lies_inside_the_folder(tmp_path, name):
    try:
        path = path_inside(tmp_path, name)
    except MircapsError:
        return
    assert tmp_path.resolve() in path.resolve().parents
