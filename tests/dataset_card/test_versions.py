"""The real clients against the loopback Hub."""

import datasets
import pyarrow as pa
import pytest
import yaml
from huggingface_hub import HfApi

from mircaps_card import publish
from mircaps_card.publishing import staging
from mircaps_core import published
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import remove
from mircaps_core.schemas import with_features
from mircaps_fetch import add
from tests.builders import is_red, jpeg, write
from tests.dataset_card.folders import REPO, add_source, copy_of, release_in
from tests.standins.hub import READER, STRANGER, WRITER

both_storages = pytest.mark.parametrize("hub", ["lfs", "xet"], indirect=True)


@pytest.fixture
def ppe(root):
    add_source(root, "ppe", 0, 3)
    return root


def sources_at(revision, **options):
    loaded = datasets.load_dataset(REPO, "image", revision=revision, **options)
    return sorted({row["source"] for split in loaded.values() for row in split})


@both_storages
def test_two_versions_load_and_stream_after_shards_went_and_a_column_came(hub, ppe, monkeypatch):
    add_source(ppe, "hardhat_vest", 10, 3)
    first = publish(REPO, "1.0.0", root=ppe)
    remove("hardhat_vest", ppe)
    wider = with_features([*published.PUBLISHED["region"], pa.field("mood", pa.string())])
    monkeypatch.setitem(published.PUBLISHED, "region", wider)

    second = publish(REPO, "1.1.0", root=ppe)

    repo = hub.repos[REPO]
    assert [commit.summary for commit in repo.commits] == ["initial commit", "Version 1.0.0", "Version 1.1.0"]
    assert repo.tags == {"v1.0.0": first.commit, "v1.1.0": second.commit}
    assert {path for path in hub.files(REPO) if path.startswith("data/")} == second.release.files.keys()
    assert len(second.release.files) < len(first.release.files)
    assert sources_at("v1.0.0") == ["hardhat_vest", "ppe"] and sources_at("v1.1.0") == ["ppe"]
    old, new = (
        next(iter(datasets.load_dataset(REPO, "region", split="train", revision=tag, streaming=True)))
        for tag in ("v1.0.0", "v1.1.0")
    )
    assert is_red(old["image"]) and is_red(new["image"]) and new.keys() - old.keys() == {"mood"}
    for notes in (repo.commits[-1].description, repo.tag_messages["v1.1.0"], hub.files(REPO)["README.md"].decode()):
        assert "- Removed `hardhat_vest`.\n- Added the column `mood` to `region`." in notes


@both_storages
def test_a_failure_at_shard_3_of_4_keeps_the_old_version_and_the_rerun_sends_the_rest(hub, ppe, monkeypatch):
    publish(REPO, "1.0.0", shard_bytes=70_000, root=ppe)
    images = {f"{name}.jpg": jpeg(50 + n, (640, 480)) for n, name in enumerate("abcd")}
    add(write(ppe.parent / "big", images), "big", license="CC0-1.0", root=ppe)
    monkeypatch.setattr("mircaps_card.publishing.versions._SHARDS_PER_BATCH", 0)
    options = {"include": ["big"], "shard_bytes": 70_000, "root": ppe}
    before = hub.bytes_received()
    hub.fail("PUT /lfs|xet-write-token", skip=2, times=99)

    with pytest.raises(MircapsError, match=r"uploading shard 3 of 4 failed.*earlier version is intact") as failure:
        publish(REPO, "1.1.0", **options)

    assert "secret" not in str(failure.value) and WRITER not in str(failure.value)
    assert list(hub.repos[REPO].tags) == ["v1.0.0"] and sources_at("main", streaming=True) == ["ppe"]
    half = hub.bytes_received() - before
    hub.heal()
    monkeypatch.setattr(staging, "write_shard", lambda *_: pytest.fail("a staged shard was written again"))
    result = publish(REPO, "1.1.0", **options)
    assert 0.35 * result.new_bytes < half < 0.65 * result.new_bytes
    assert hub.bytes_received() - before < 1.05 * result.new_bytes
    assert sources_at("v1.1.0", streaming=True) == ["big", "ppe"]
    assert not list(ppe.glob("work/.publish*"))


def test_a_dry_run_stages_the_exact_repository_and_asks_the_hub_nothing(hub, ppe, tmp_path):
    publish(REPO, "1.0.0", gated=True, root=ppe)
    add_source(ppe, "dfire", 10, 2)
    hub.requests.clear()

    publish(REPO, "1.1.0", dry_run=True, out=tmp_path / "out", root=ppe)

    assert hub.requests == []
    publish(REPO, "1.1.0", root=ppe)
    files = (path for path in (tmp_path / "out").rglob("*") if path.is_file())
    staged = {path.relative_to(tmp_path / "out").as_posix(): path.read_bytes() for path in files}
    assert staged == {path: data for path, data in hub.files(REPO).items() if path != ".gitattributes"}


def test_a_version_is_never_overwritten_even_after_its_tag_is_withdrawn(hub, ppe):
    for version in ("1.0.0", "1.10.0"):
        result = publish(REPO, version, root=ppe)
    HfApi().delete_tag(REPO, tag="v1.0.0", repo_type="dataset")

    for version, message in (
        ("1.10.0", "never overwritten"),
        ("1.0.0", "never overwritten"),
        ("1.9.0", "cannot follow"),
    ):
        with pytest.raises(MircapsError, match=message):
            publish(REPO, version, root=ppe)
    assert result.changes == ["No row changed."] and result.new_bytes == 0
    assert len(hub.repos[REPO].commits) == 3


def test_a_concurrent_push_is_detected_and_kept(hub, ppe):
    hub.on("PUT /lfs", lambda: hub.push(REPO, {"LICENSE": b"theirs"}))

    with pytest.raises(MircapsError, match="Someone else pushed"):
        publish(REPO, "1.0.0", root=ppe)

    assert hub.repos[REPO].tags == {}
    sent = hub.bytes_received()
    publish(REPO, "1.0.0", root=ppe)
    assert hub.files(REPO, "v1.0.0")["LICENSE"] == b"theirs" and hub.bytes_received() == sent


def test_a_tag_that_someone_else_took_meanwhile_stays_theirs(hub, ppe):
    hub.on("POST .*/commit/", lambda: hub.repos[REPO].tags.update({"v1.0.0": hub.repos[REPO].commits[0].id}))

    with pytest.raises(MircapsError, match="Someone else tagged"):
        publish(REPO, "1.0.0", root=ppe)


@pytest.mark.parametrize("step", ["commit", "tag"])
def test_a_step_whose_reply_is_lost_is_not_repeated(hub, ppe, step):
    hub.fail(f"POST .*/{step}/", 504, after=True)

    result = publish(REPO, "1.0.0", root=ppe)

    assert hub.repos[REPO].tags == {"v1.0.0": result.commit} and len(hub.repos[REPO].commits) == 2


def test_a_rerun_after_a_failed_tag_only_tags(hub, ppe):
    publish(REPO, "1.0.0", root=ppe)
    add_source(ppe, "dfire", 10, 1)
    hub.fail("POST .*/tag/", 500)
    with pytest.raises(MircapsError, match="Run the same command again to tag it"):
        publish(REPO, "1.1.0", root=ppe)

    result = publish(REPO, "1.1.0", root=ppe)

    assert len(hub.repos[REPO].commits) == 3 and hub.repos[REPO].tags["v1.1.0"] == result.commit
    assert result.changes[0].startswith("Added `dfire`")


@pytest.mark.parametrize(
    ("token", "message"),
    [(None, "none was found"), ("hf_mistyped", "refused the token"), (READER, "only read"), (STRANGER, "write to lab")],
)
def test_a_bad_token_is_found_before_any_staging(hub, ppe, monkeypatch, token, message):
    HfApi().create_repo(REPO, repo_type="dataset")
    monkeypatch.setenv("HF_TOKEN", token or "")

    with pytest.raises(MircapsError, match=message) as failure:
        publish(REPO, "1.0.0", root=ppe)

    assert not list(ppe.glob("work/.publish*")) and str(token) not in str(failure.value)


def test_a_repository_is_private_until_asked_and_its_gate_comes_first_and_stays(hub, ppe):
    publish(REPO, "1.0.0", root=ppe)
    repo, gate_at_commit = hub.repos[REPO], []
    assert repo.private and not repo.gated and b"extra_gated" not in hub.files(REPO)["README.md"]
    hub.on("POST .*/commit/", lambda: gate_at_commit.append(repo.gated))

    publish(REPO, "1.1.0", public=True, gated=True, root=ppe)
    publish(REPO, "1.2.0", root=ppe)

    header = yaml.safe_load(hub.files(REPO)["README.md"].decode().split("---\n")[1])
    assert not repo.private and gate_at_commit == [repo.gated] == ["auto"]
    assert "checkbox" in header["extra_gated_fields"].values() and header["extra_gated_prompt"]
    assert [notes["version"] for notes in release_in(hub.files(REPO))["history"]] == ["1.2.0", "1.1.0", "1.0.0"]
    assert not publish("lab/open", "1.0.0", public=True, review_requests=True, root=ppe).private
    assert (hub.repos["lab/open"].private, hub.repos["lab/open"].gated) == (False, "manual")


def test_a_duplicate_stays_withheld_when_a_folder_without_the_restricted_source_publishes_next(hub, root, tmp_path):
    other = tmp_path / "elsewhere" / "mircaps"
    for each in (root, other):
        add_source(each, "ppe", 0, 2, files={"images/p0.jpg": copy_of(100)})
    add_source(root, "cub", 100, 1)
    publish(REPO, "1.0.0", root=root)

    for version in ("1.1.0", "1.2.0"):
        publish(REPO, version, root=other)
        assert copy_of(100) not in b"".join(hub.files(REPO).values())


def test_a_repository_with_other_data_is_left_alone(hub, ppe):
    HfApi().create_repo(REPO, repo_type="dataset")
    hub.push(REPO, {"data/train.csv": b"theirs"})

    with pytest.raises(MircapsError, match="left alone"):
        publish(REPO, "1.0.0", root=ppe)


def test_the_newest_version_gets_no_other_rows_after_its_tag_is_withdrawn(hub, ppe):
    first = publish(REPO, "1.0.0", root=ppe)
    HfApi().delete_tag(REPO, tag="v1.0.0", repo_type="dataset")
    add_source(ppe, "hardhat_vest", 10, 1)

    with pytest.raises(MircapsError, match="never overwritten"):
        publish(REPO, "1.0.0", gated=True, root=ppe)

    assert not hub.repos[REPO].tags and hub.repos[REPO].commits[-1].summary == "Version 1.0.0"
    assert release_in(hub.files(REPO))["files"].keys() == first.release.files.keys()


@pytest.fixture
def small_commits(hub, monkeypatch):
    hub.most_files_per_commit = 3
    monkeypatch.setattr("mircaps_card.publishing.hub.MOST_FILES_PER_COMMIT", 3)


@both_storages
def test_a_large_version_takes_several_commits_and_main_shows_only_whole_ones(hub, ppe, small_commits):
    add_source(ppe, "hardhat_vest", 10, 2)
    publish(REPO, "1.0.0", root=ppe)
    remove("hardhat_vest", ppe)
    add_source(ppe, "dfire", 20, 2)
    hub.fail("POST .*/commit/", 500, skip=1)
    with pytest.raises(MircapsError, match="committing failed"):
        publish(REPO, "1.1.0", root=ppe)
    hub.fail("POST .*/merge", 504, after=True)

    result = publish(REPO, "1.1.0", root=ppe)

    repo = hub.repos[REPO]
    assert [pull.status for pull in repo.pull_requests] == ["merged", "closed", "merged"]
    assert repo.tags == {"v1.0.0": repo.commits[1].id, "v1.1.0": result.commit} and len(repo.commits) == 3
    for commit in repo.commits[1:]:
        files = hub.files(REPO, commit.id)
        assert {path for path in files if path.startswith("data/")} == release_in(files)["files"].keys()
    assert sources_at("v1.1.0", streaming=True) == ["ppe"]


def test_a_push_between_the_commits_of_a_large_version_stops_its_merge(hub, ppe, small_commits):
    hub.on("POST .*/commit/", lambda: hub.push(REPO, {"LICENSE": b"theirs"}), skip=1)

    with pytest.raises(MircapsError, match="Someone else pushed"):
        publish(REPO, "1.0.0", root=ppe)

    assert hub.files(REPO).keys() == {".gitattributes", "LICENSE"}
