"""A dataset repository on the Hub: what it holds, and one more version."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.hf_api import RepoFile

from mircaps_card.publishing.check import CARD_FILE, DOCUMENTS
from mircaps_core.errors import MircapsError
from mircaps_core.progress import format_bytes
from mircaps_core.published import (
    EXCLUDED_FILE,
    RELEASE_FILE,
    Exclusion,
    Gate,
    Release,
    parse_exclusions,
    parse_release,
    version_numbers,
)

_DATASET = "dataset"
# What the Hub advises, since it gives a commit 60 seconds.
MOST_FILES_PER_COMMIT = 100
# What a repository that was made on the Hub's website may hold.
_BLANK = {".gitattributes", CARD_FILE, "LICENSE", "LICENSE.md"}
_TOKEN_HELP = "Make a token with write access in your Hub settings, then run `hf auth login` or set HF_TOKEN."
_INTACT = "Every earlier version is intact. Run the same command again: it sends only what is missing."

Operation = CommitOperationAdd | CommitOperationDelete


@dataclass(frozen=True)
class Remote:
    """The repository when publishing began."""

    head: str
    private: bool
    gated: Gate | None
    files: dict[str, RepoFile]
    # What the head says of itself, and the last version before the one to publish. A failed tag makes them differ.
    at_head: Release | None
    last: Release | None
    exclusions: list[Exclusion]
    # An interrupted run of this folder got as far as the tag.
    tagged: bool


class Repository:
    def __init__(self, name: str) -> None:
        self.name, self._api = name, HfApi(library_name="mircaps")
        self.url = f"{self._api.endpoint}/datasets/{name}"

    def open(self, version: str, *, public: bool, pushed: Release | None) -> Remote:
        """Prove the token, create the repository if it is new, and refuse a version that cannot follow.

        `pushed` is this version as an interrupted run began to send it.
        """
        if get_token() is None:
            raise MircapsError(f"Publishing needs a Hugging Face token, and none was found. {_TOKEN_HELP}")
        api = self._api
        with self._talking("checking the token", "Nothing was sent. Try again when the Hub can be reached."):
            if api.whoami().get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise MircapsError(f"The Hugging Face token can only read. {_TOKEN_HELP}")
            api.create_repo(self.name, repo_type=_DATASET, private=not public, exist_ok=True)
            # Asking how a file would be uploaded takes write access, and sends nothing.
            api.preupload_lfs_files(self.name, [CommitOperationAdd(RELEASE_FILE, b"{}")], repo_type=_DATASET)
        with self._talking("reading the repository", "Nothing was sent. Run the same command again."):
            info, tags = api.dataset_info(self.name), self._version_tags()
            head = str(info.sha)
            tree = api.list_repo_tree(self.name, repo_type=_DATASET, revision=head, recursive=True)
            files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
            if RELEASE_FILE not in files and (foreign := sorted(files.keys() - _BLANK)):
                raise MircapsError(
                    f"{self.name} holds files that mircaps did not publish, such as {foreign[0]}, so it was left "
                    "alone. Publish to a new repository."
                )
            last = at_head = self._release(head) if RELEASE_FILE in files else None
            tag = f"v{version}"
            if tagged := bool(pushed and pushed == at_head and tag in tags and self._describes(tag, pushed)):
                tags.remove(tag)
            self._require_newest(version, tags, at_head)
            if at_head and at_head.version == version:
                last = self._release(max(tags, key=version_numbers)) if tags else None
            listed = self._read(EXCLUDED_FILE, head) if EXCLUDED_FILE in files else b"[]"
        gated: Gate | None = "manual" if info.gated == "manual" else "auto" if info.gated else None
        exclusions = parse_exclusions(listed, self.name)
        return Remote(head, bool(info.private), gated, files, at_head, last, exclusions, tagged)

    def require_same_rows(self, release: Release, remote: Remote) -> None:
        """A version whose tag failed or was withdrawn may be tagged again, but people may have loaded it."""
        if remote.at_head and remote.at_head.version == release.version and remote.at_head.files != release.files:
            how = "with other rows" if remote.tagged else "untagged and with other rows"
            raise MircapsError(
                f"{self.name} already holds version {release.version}, {how}, and a version is never overwritten. "
                "Give a higher --version."
            )

    def set_gate(self, gated: Gate) -> None:
        with self._talking("setting the gate", _INTACT):
            self._api.update_repo_settings(self.name, repo_type=_DATASET, gated=gated)

    def make_public(self) -> None:
        with self._talking("making the repository public", f"The version is published. See {self.url}/settings."):
            self._api.update_repo_settings(self.name, repo_type=_DATASET, private=False)

    def push(self, directory: Path, release: Release, remote: Remote, batch_bytes: int) -> str:
        """Upload what is missing, move `main` to the new version in one step, and tag it. Returns the commit."""
        shards = [CommitOperationAdd(path, directory / path) for path in missing_shards(release, remote)]
        self._upload(shards, release, batch_bytes)
        stale = [path for path in remote.files if path.startswith("data/") and path not in release.files]
        notes = "\n".join(f"- {change}" for change in release.history[0].changes)
        operations: list[Operation] = [*shards, *map(CommitOperationDelete, stale)]
        # The client drops a commit that changes nothing, and then names the head without checking it.
        if operations or release != remote.at_head:
            operations += [CommitOperationAdd(name, directory / name) for name in DOCUMENTS]
            commit = self._commit(operations, release, notes, remote.head)
        else:
            commit = remote.head
        tag, advice = f"v{release.version}", "The version is committed. Run the same command again to tag it."
        with self._talking(f"tagging {tag}", advice):
            try:
                self._api.create_tag(self.name, repo_type=_DATASET, tag=tag, tag_message=notes, revision=commit)
            except Exception:
                if tag not in self._version_tags():
                    raise
                if not self._describes(tag, release):
                    raise MircapsError(
                        f"Someone else tagged {tag} of {self.name} meanwhile, and it stays theirs. "
                        "Publish yours under a higher version."
                    ) from None
        return commit

    def _upload(self, shards: list[CommitOperationAdd], release: Release, batch_bytes: int) -> None:
        """In batches, because Xet may keep nothing of one that fails. The client shows the progress within each."""
        sizes = [release.files[shard.path_in_repo].size for shard in shards]
        start = 0
        for end in range(1, len(shards) + 1):
            if sum(sizes[start:end]) >= batch_bytes or end == len(shards):
                which = f"shard {end}" if end - start == 1 else f"shards {start + 1} to {end}"
                doing = f"uploading {which} of {len(shards)}"
                print(f"{self.name}: {doing}, {format_bytes(sum(sizes[start:]))} to go", file=sys.stderr, flush=True)
                with self._talking(doing, _INTACT):
                    self._api.preupload_lfs_files(self.name, shards[start:end], repo_type=_DATASET)
                start = end

    def _commit(self, operations: list[Operation], release: Release, notes: str, parent: str) -> str:
        with self._talking("committing", _INTACT):
            try:
                if len(operations) > MOST_FILES_PER_COMMIT:
                    return self._commit_in_parts(operations, release, notes, parent)
                return self._api.create_commit(
                    self.name,
                    operations,
                    repo_type=_DATASET,
                    commit_message=f"Version {release.version}",
                    commit_description=notes,
                    parent_commit=parent,
                ).oid
            except Exception as error:
                # A commit whose reply was lost may have landed all the same.
                commits = [each.commit_id for each in self._api.list_repo_commits(self.name, repo_type=_DATASET)]
                if commits[0] == parent:
                    raise
                if _status(error) != 412 and self._describes(commits[0], release):
                    return commits[0]
                raise MircapsError(
                    f"Someone else pushed to {self.name} meanwhile, so this version was not committed. "
                    f"Look at {self.url}/commits/main, then run the same command again. No shard is sent twice."
                ) from None

    def _commit_in_parts(self, operations: list[Operation], release: Release, notes: str, parent: str) -> str:
        """On a draft pull request, which readers of `main` do not see until all of it is merged."""
        api, title = self._api, f"Version {release.version}"
        request = api.create_pull_request(self.name, title, description=notes, repo_type=_DATASET)
        try:
            for number, start in enumerate(range(0, len(operations), MOST_FILES_PER_COMMIT), 1):
                api.create_commit(
                    self.name,
                    operations[start : start + MOST_FILES_PER_COMMIT],
                    repo_type=_DATASET,
                    revision=request.git_reference,
                    commit_message=f"{title}, part {number}",
                )
            api.change_discussion_status(self.name, request.num, "open", repo_type=_DATASET)
            # Unlike a commit, a merge cannot name the parent that it expects.
            if api.dataset_info(self.name).sha != parent:
                raise RuntimeError("main has moved")
            api.merge_pull_request(self.name, request.num, repo_type=_DATASET)
        except BaseException:
            with suppress(Exception):
                api.change_discussion_status(self.name, request.num, "closed", repo_type=_DATASET)
            raise
        if not self._describes(head := str(api.dataset_info(self.name).sha), release):
            raise RuntimeError("main is not at the merged version")
        return head

    def _require_newest(self, version: str, tags: list[str], at_head: Release | None) -> None:
        # The history also lists withdrawn versions, whose tags are gone.
        history = [notes.version for notes in at_head.history] if at_head else []
        earlier = history[1:] if history[:1] == [version] else history
        newest = max([*(tag[1:] for tag in tags), *earlier], key=version_numbers, default="")
        if f"v{version}" in tags or version in earlier:
            raise MircapsError(
                f"{self.name} already has version {version}, and a version is never overwritten. "
                f"Give a --version above {newest}."
            )
        if version_numbers(version) < version_numbers(newest):
            raise MircapsError(
                f"{self.name} is at version {newest}, so {version} cannot follow. Give a higher --version."
            )

    def _version_tags(self) -> list[str]:
        tags = self._api.list_repo_refs(self.name, repo_type=_DATASET).tags
        return [tag.name for tag in tags if tag.name.startswith("v") and version_numbers(tag.name)]

    def _describes(self, revision: str, release: Release) -> bool:
        is_ours = self._api.file_exists(self.name, RELEASE_FILE, repo_type=_DATASET, revision=revision)
        return is_ours and self._release(revision) == release

    def _release(self, revision: str) -> Release:
        return parse_release(self._read(RELEASE_FILE, revision), self.name)

    def _read(self, name: str, revision: str) -> bytes:
        with tempfile.TemporaryDirectory() as cache:
            path = self._api.hf_hub_download(self.name, name, repo_type=_DATASET, revision=revision, cache_dir=cache)
            return Path(path).read_bytes()

    @contextmanager
    def _talking(self, doing: str, advice: str) -> Iterator[None]:
        """The client raises errors of three HTTP libraries and of Xet, with no common base."""
        try:
            yield
        except MircapsError:
            raise
        except Exception as error:
            if (status := _status(error)) in (401, 403) and doing == "checking the token":
                refusal = "refused the token" if status == 401 else f"does not let this token write to {self.name}"
                raise MircapsError(f"The Hub {refusal}, so nothing was staged or sent. {_TOKEN_HELP}") from None
            raise MircapsError(f"{self.name}: {doing} failed ({_reason(error)}). {advice}") from None


def missing_shards(release: Release, remote: Remote) -> list[str]:
    """The shards that the head does not hold already, under the same name."""

    def remote_hash(path: str) -> str | None:
        entry, listed = remote.files.get(path), remote.at_head.files.get(path) if remote.at_head else None
        if entry and entry.lfs:
            return entry.lfs.sha256
        # Some repositories list only Xet hashes.
        return listed.sha256 if entry and listed and entry.size == listed.size else None

    return [path for path, file in release.files.items() if remote_hash(path) != file.sha256]


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _reason(error: BaseException) -> str:
    """Signed upload links carry secrets in their queries, so those are cut."""
    while error.__cause__ and not getattr(error, "server_message", None):
        error = error.__cause__
    text = getattr(error, "server_message", None) or str(error) or type(error).__name__
    words = " ".join(word.partition("?")[0] for word in str(text).replace(get_token() or "\0", "...").split())
    return (f"HTTP {status}: " if (status := _status(error)) else "") + words[:300]
