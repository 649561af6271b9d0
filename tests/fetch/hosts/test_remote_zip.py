import io
import random
import zipfile
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mircaps_core.errors import MircapsError
from mircaps_fetch.hosts import ZENODO, Http, Invenio, RemoteZip, discard
from mircaps_fetch.hosts.remote_zip import ZipEntry, plan_requests
from tests.standins.hosts import cut
from tests.standins.hosts_http import Blob, Reply

COCO = Http("https://s3.amazonaws.com/bucket/train.zip")
_random = random.Random(0)
IMAGES = {f"train/{n:03}.jpg": _random.randbytes(_random.randrange(10_000, 30_000)) for n in range(300)}
CHOSEN = {name: IMAGES[name] for name in _random.sample(sorted(IMAGES), 45)}


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


def zipped(files, method=zipfile.ZIP_STORED, buffer=io.BytesIO, comment=b""):
    with zipfile.ZipFile(out := buffer(), "w", method) as archive:
        archive.comment = comment
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


@pytest.fixture
def open_zip(hosts, client, tmp_path):
    def open_zip(content, host=COCO, **options):
        [file] = hosts.offer(host, content if host is COCO else {"release.zip": content}).files(client)
        return RemoteZip(client, file, tmp_path / "downloads", **options)

    return open_zip


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_listing_and_one_member_cost_little(hosts, open_zip):
    archive = open_zip(zipped({"train/": b"", "names ü.yaml": b"fire"} | IMAGES))
    assert archive.sizes == {"names ü.yaml": 4} | {name: len(content) for name, content in IMAGES.items()}
    assert archive.start_of("names ü.yaml", 100) == b"fire"
    assert (len(hosts.requests), archive.archive) == (4, None)
    assert hosts.file_bytes < 25_000
    with pytest.raises(MircapsError, match=r"has no 'gone.jpg'. Its 301 files"):
        archive.start_of("gone.jpg", 100)


@pytest.mark.parametrize("host", [COCO, Invenio(ZENODO, "1")], ids=["S3", "Zenodo"])
def test_scattered_members_cost_at_most_a_fifth_more_than_their_bytes(hosts, open_zip, tmp_path, host):
    assert contents(open_zip(zipped(IMAGES), host).extract(CHOSEN, tmp_path / "out")) == CHOSEN
    assert hosts.file_bytes <= 1.2 * sum(map(len, CHOSEN.values()))


def test_neighbours_share_a_few_parallel_requests(hosts, open_zip, tmp_path):
    wanted = {name: content for n, (name, content) in enumerate(IMAGES.items()) if 50 < n < 250 and n % 10}
    archive = open_zip(zipped(IMAGES), Invenio(ZENODO, "1"))
    hosts.reset_counters()
    hosts.latency = 0.2
    assert contents(archive.extract(wanted, tmp_path / "out")) == wanted
    assert len(hosts.requests) <= 5
    assert hosts.most_at_once["zenodo.org"] > 1


@pytest.mark.parametrize(
    "options",
    [
        {"method": zipfile.ZIP_DEFLATED},
        {"method": zipfile.ZIP_BZIP2},
        {"method": zipfile.ZIP_DEFLATED, "buffer": Unseekable},
        {"comment": b"made by a tool " * 100},
    ],
)
def test_zips_of_other_makes_give_the_same_files(open_zip, tmp_path, options):
    files = {"empty.txt": b"", "a/b.csv": b"x,y\n" * 500_000, "c.jpg": IMAGES["train/000.jpg"]}
    assert contents(open_zip(zipped(files, **options)).extract(files, tmp_path / "out")) == files


def test_zip64_members_beyond_four_gigabytes(hosts, open_zip, tmp_path):
    with (path := tmp_path / "sparse.zip").open("wb") as file:
        file.seek(5 << 30)
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in CHOSEN.items():
                with archive.open(name, "w", force_zip64=True) as member:
                    member.write(content)
    blob = Blob(path)
    blob.md5 = "a" * 32  # Spares the stand-in hashing five gigabytes of nothing.
    hosts.fail(Reply(file=blob))
    assert contents(open_zip(b"").extract(CHOSEN, tmp_path / "out")) == CHOSEN
    path.unlink()


def test_second_run_fetches_only_what_is_missing_or_damaged(hosts, open_zip, tmp_path):
    folder = open_zip(zipped(IMAGES)).extract(CHOSEN, tmp_path / "out")
    gone, damaged, *_ = CHOSEN
    (folder / gone).unlink()
    (folder / damaged).write_bytes(CHOSEN[damaged][::-1])
    archive = open_zip(zipped(IMAGES))
    hosts.reset_counters()
    assert contents(archive.extract(CHOSEN, folder)) == CHOSEN
    assert hosts.file_bytes < len(CHOSEN[gone] + CHOSEN[damaged]) + 200
    hosts.reset_counters()
    archive.extract(CHOSEN, folder)
    assert hosts.requests == []


def test_breaking_connections_cost_no_byte_twice(hosts, open_zip, tmp_path):
    hosts.fail(cut(7_000))
    assert contents(open_zip(zipped(IMAGES)).extract(CHOSEN, tmp_path / "out")) == CHOSEN
    assert hosts.file_bytes <= 1.2 * sum(map(len, CHOSEN.values()))


def test_large_member_comes_in_parallel_and_resumes_inside(hosts, open_zip, tmp_path):
    files = {"inner.zip": random.Random(2).randbytes(9 << 20)}
    archive = open_zip(zipped(CHOSEN | files))
    hosts.fail(Reply(500), skip=20)
    with pytest.raises(MircapsError, match="it resumes"):
        archive.extract(files, tmp_path / "out")
    hosts.heal()
    hosts.reset_counters()
    assert contents(archive.extract(files, tmp_path / "out")) == files
    assert hosts.file_bytes < 9 << 20


def test_damaged_member_is_named_and_not_kept(open_zip, tmp_path):
    archive = open_zip(zipped({"a.txt": b"correct"}).replace(b"correct", b"corrupt"))
    with pytest.raises(MircapsError, match=r"'a.txt' in train.zip is damaged \(Bad CRC"):
        archive.extract(["a.txt"], tmp_path / "out")
    assert contents(tmp_path / "out") == {}


def test_archive_replaced_after_listing_is_noticed(hosts, open_zip, tmp_path):
    archive = open_zip(zipped(IMAGES))
    hosts.fail(lambda reply: replace(reply, file=Blob(zipped(CHOSEN))))
    with pytest.raises(MircapsError, match=r"changed on s3\.amazonaws\.com"):
        archive.extract(CHOSEN, tmp_path / "out")


def test_host_without_ranges_gives_the_same_folder_from_the_whole_archive(hosts, open_zip, tmp_path):
    hosts.ranges = False
    with pytest.raises(MircapsError, match="only whole"):
        open_zip(zipped(IMAGES), whole_if_needed=False)
    archive = open_zip(zipped(IMAGES))
    hosts.reset_counters()
    assert contents(archive.extract(CHOSEN, tmp_path / "out")) == CHOSEN
    assert open_zip(zipped(IMAGES)).sizes == archive.sizes
    assert hosts.requests == []
    assert discard(archive.archive)


def test_member_name_cannot_leave_the_folder(open_zip, tmp_path):
    for name in ("../out.txt", str(tmp_path / "out.txt")):
        archive = open_zip(zipped({name: b"x"}))
        with pytest.raises(MircapsError, match="not a plain path"):
            archive.extract(archive.sizes, tmp_path / "out")
    assert contents(tmp_path) == {}


def test_two_members_that_become_one_file_are_refused(open_zip, tmp_path):
    archive = open_zip(zipped({"a/b.jpg": b"one", "a//b.jpg": b"two"}))
    with pytest.raises(MircapsError, match="become the one file"):
        archive.extract(archive.sizes, tmp_path / "out")


@pytest.mark.parametrize("content", [b"PK", zipped(CHOSEN)[:-100]], ids=["tiny", "cut short"])
def test_what_is_not_a_zip_is_named(open_zip, content):
    with pytest.raises(MircapsError, match=r"train\.zip cannot be read as a zip"):
        open_zip(content)


@settings(derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 50))), st.integers(-10, 200), st.integers(1, 300))
def test_plan_covers_each_member_once_within_its_limits(layout, spare, largest):
    members, position = [], 0
    for gap, size in layout:
        members.append(ZipEntry(position + gap, position := position + gap + size, None))
    runs = plan_requests(members, spare=spare, widest_gap=40, largest=largest)
    assert [member for run in runs for member in run] == members
    assert sum(run[-1].end - run[0].start for run in runs) <= sum(size for _, size in layout) + max(spare, 0)
    assert all(len(run) == 1 or run[-1].end - run[0].start <= largest for run in runs)
