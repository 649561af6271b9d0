"""`mircaps publish`: one version, from the dataset folder to a tag."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from mircaps_card.publishing.clearance import choose_sources, clear
from mircaps_card.publishing.plan import SHARD_BYTES
from mircaps_card.publishing.staging import Heading, StagedVersion, plain_version
from mircaps_core.arguments import File, FilterKeywords, Names, one_or_many, with_keywords
from mircaps_core.catalogue import IN_PAPER
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import commit, open_folder, writing
from mircaps_core.folder.exclusions import adopt, unknown_entries, unscreened_sources
from mircaps_core.folder.files import as_json, replace_file
from mircaps_core.folder.locks import locked, locked_output, replace_output
from mircaps_core.folder.restrictions import remember_duplicates, under_both_hashes
from mircaps_core.folder.store import Folder, Root
from mircaps_core.printable import Printable, count_lines, counted, split_lines
from mircaps_core.progress import format_bytes
from mircaps_core.published import Exclusion, Gate, Release, parse_release, version_numbers
from mircaps_core.report import Report

_REPO = re.compile(r"(?!.*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?/\w(?:[\w.-]{0,94}\w)?", re.ASCII)
_SHARDS_PER_BATCH = 4


@dataclass(frozen=True)
class Publication(Printable):
    release: Release
    # What changed since the last version, as in the release notes.
    changes: list[str]
    # Rows by config and split.
    rows: dict[str, dict[str, int]]
    # Of all shards, and of those that the last version lacks. Xet sends only the new parts of these.
    total_bytes: int
    new_bytes: int
    # What was published in part or left out, by reason; `report` lists each.
    counts: dict[str, int]
    report: Path | None
    notes: list[str]
    # The staged repository, if it was kept; and, unless it was a dry run, where the version is.
    directory: Path | None
    url: str | None = None
    commit: str | None = None
    private: bool | None = None

    def lines(self) -> Iterator[str]:
        yield f"Changes in {self.release.version}:"
        yield from (*(f"  {change}" for change in self.changes), *split_lines(self.rows), *count_lines(self.counts))
        if self.counts and self.report:
            yield f"Each is listed in {self.report}"
        yield from self.notes
        shards = counted(len(self.release.files), "shard")
        size = f"{shards}, {format_bytes(self.total_bytes)} ({format_bytes(self.new_bytes)} new)"
        if self.url is None:
            yield f"Staged and checked {size} in {self.directory}. Nothing was sent."
        else:
            access = ("private" if self.private else "public") + (", gated" if self.release.gated else "")
            yield f"Published {size} as {self.url} ({access})."


@with_keywords
def publish(
    repo: str,
    version: str,
    *,
    include: Names = None,
    title: str | None = None,
    description: str | None = None,
    public: bool = False,
    gated: bool = False,
    review_requests: bool = False,
    dry_run: bool = False,
    out: File | None = None,
    shard_bytes: int = SHARD_BYTES,
    root: Root = None,
    **selection: Unpack[FilterKeywords],
) -> Publication:
    """Publish the folder as version `X.Y.Z` of the Hub dataset `ORG/NAME`, tagged `vX.Y.Z`.

    Restricted images go out without pixels, and every staged file is checked for that before anything is sent.
    After a failure, earlier versions are intact, and the same call resumes.

    Args:
        include: The user's own sources to publish beside the paper's. Those named in `sources` need none.
        title: The name on the card. By default the last version's; else MIRCaps for the paper's sources, or `NAME`.
        description: Plain text that opens the card. By default the last version's.
        public: Make the repository public. Otherwise a new one is private, and an existing one stays as it is.
        gated: Make users accept the sources' terms in a form. A gate stays in later versions.
        review_requests: As `gated`, and the owner approves each request.
        dry_run: Only stage the repository in `out`, with no network.
        out: Where to stage and keep the repository. By default it is staged in the dataset folder, then deleted.
        shard_bytes: The largest shard, roughly; a row group is a quarter of it. Changing it rewrites every shard.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
    """
    version, included = plain_version(version), one_or_many(include)
    if not _REPO.fullmatch(repo):
        raise MircapsError(f"{repo!r} cannot name a repository. Give its owner and name, as in my-lab/mircaps.")
    if dry_run and out is None:
        raise MircapsError("--dry-run needs --out DIR, the folder in which to stage the repository.")
    folder, filters, report = open_folder(root), Filters(root, **selection), Report()
    choose_sources(folder, included, filters)
    gate: Gate | None = "manual" if review_requests else "auto" if gated else None
    directory = None if out is None else Path(out).expanduser().resolve()

    def heading(gated: Gate | None, last: Release | None) -> Heading:
        former = (last.title, last.description) if last else ("", "")
        words = (old if new is None else new.strip() for new, old in zip((title, description), former, strict=True))
        return Heading(repo, version, _gate(gate, gated), *words)

    if dry_run and directory:
        last = _last_published(folder, repo, version)
        staging = StagedVersion(
            clear(_honouring(folder, [], None, report), included, filters), directory, shard_bytes, report
        )
        with locked_output(directory):
            release = staging.stage(heading(last.gated if last else None, last), last)
        return _publication(folder, release, last, report, directory)

    from mircaps_card.publishing.hub import Repository

    repository = Repository(repo)
    with _workspace(folder, repo) as workspace, locked_output(directory) if directory else nullcontext():
        # Stays until all that follows the tag is done, so that a rerun knows the tag as its own.
        pushed = _record(folder, repo).with_suffix(".pushed")
        own = parse_release(pushed.read_bytes(), str(pushed)) if pushed.is_file() else None
        remote = repository.open(version, public=public, pushed=own)
        folder = _honouring(folder, remote.exclusions, remote.at_head, report)
        staging = StagedVersion(
            clear(folder, included, filters),
            directory or workspace / "staged",
            shard_bytes,
            report,
            workspace / "marks",
        )
        release = staging.stage(heading(remote.gated, remote.at_head), remote.last)
        repository.require_same_rows(release, remote)
        # Before the data, which must not be open for a moment.
        if release.gated and release.gated != remote.gated:
            repository.set_gate(release.gated)
        if own and remote.tagged:
            release, commit_id = own, remote.head
        else:
            replace_file(pushed, [as_json(release)])
            commit_id = repository.push(staging.directory, release, remote, shard_bytes * _SHARDS_PER_BATCH)
        replace_file(_record(folder, repo), [as_json(release)])
        if public and remote.private:
            repository.make_public()
        where = (f"{repository.url}/tree/v{version}", commit_id, remote.private and not public)
        publication = _publication(folder, release, remote.last, report, directory, *where)
        shutil.rmtree(workspace)
        pushed.unlink()
    return publication


def _gate(asked: Gate | None, existing: Gate | None) -> Gate | None:
    """A gate is never loosened here."""
    return existing if existing == "manual" else asked or existing


def _record(folder: Folder, repo: str) -> Path:
    """The last release that this folder published there, from which a dry run tells the changes."""
    return folder.root / "published" / f"{repo.lower().replace('/', '--')}.json"


def _last_published(folder: Folder, repo: str, version: str) -> Release | None:
    if not (record := _record(folder, repo)).is_file():
        return None
    last = parse_release(record.read_bytes(), str(record))
    if version_numbers(version) <= version_numbers(last.version):
        raise MircapsError(f"This folder has published version {last.version} of {repo}. Give a higher --version.")
    return last


@contextmanager
def _workspace(folder: Folder, repo: str) -> Iterator[Path]:
    """Has a lock of its own: an upload reads only files that never change, so it need not hold up other commands."""
    record = _record(folder, repo)
    record.parent.mkdir(exist_ok=True)
    with locked(record.with_suffix(".lock"), f"publishing {folder.root} to {repo}"):
        yield folder.work_dir(f".publish-{record.stem}")


def _honouring(folder: Folder, published: list[Exclusion], last: Release | None, report: Report) -> Folder:
    """The folder, once it keeps its own takedowns, and what the repository knows from any other publisher's folder."""
    published = under_both_hashes(folder, published)
    new = unknown_entries(folder, published)
    # Without all of the last version's sources, this folder may not see why those images were withheld.
    duplicates = last.twins if last and last.sources.keys() - folder.manifest.sources.keys() else []
    if not (new or duplicates or unscreened_sources(folder)):
        return folder
    with writing(folder.root) as current:
        report.notes += adopt(current, published)
        remember_duplicates(current, duplicates)
        commit(current, "publish: apply the repository's takedown list", final=True)
    if new:
        report.notes.append(f"Took over {counted(len(new), 'new entry')} from the repository's takedown list.")
    return current


def _publication(
    folder: Folder,
    release: Release,
    last: Release | None,
    report: Report,
    directory: Path | None,
    url: str | None = None,
    commit_id: str | None = None,
    private: bool | None = None,
) -> Publication:
    earlier = {file.sha256 for file in last.files.values()} if last else set()
    notes, sources = list(report.notes), folder.manifest.sources
    if own := [name for name, entry in sources.items() if entry.kind == "user" and name not in release.sources]:
        notes.append(f"Your own sources are published only with --include NAME. Left out: {', '.join(own)}.")
    missing = [name for name in IN_PAPER if name not in sources]
    if 0 < len(missing) < len(IN_PAPER):
        notes.append(
            f"The folder lacks {', '.join(missing)}. A copy of a restricted image is recognised only if that "
            "image has been in the folder."
        )
    # A dry run also works on a read-only folder.
    if written := folder.root / "published" / "report.csv" if os.access(folder.root, os.W_OK) else None:
        replace_output(written, report.csv_parts())
    return Publication(
        release=release,
        changes=release.history[0].changes,
        rows=release.row_counts(),
        total_bytes=sum(file.size for file in release.files.values()),
        new_bytes=sum(file.size for file in release.files.values() if file.sha256 not in earlier),
        counts=dict(sorted(report.counts.items())),
        report=written,
        notes=notes,
        directory=directory,
        url=url,
        commit=commit_id,
        private=private,
    )
