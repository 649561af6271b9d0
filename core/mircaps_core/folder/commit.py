"""Making changes count: derived files first, then the manifest, then the README."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.folder.changes import Changes, RowComparison
from mircaps_core.folder.crops import CROPPED, forget_journal, put_transparent_on_white
from mircaps_core.folder.duplicates import update_leaks
from mircaps_core.folder.exclusions import apply_exclusions
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.journal import appending
from mircaps_core.folder.layout import sidecars_are_current, write_sidecars
from mircaps_core.folder.locks import Busy
from mircaps_core.folder.manifest import FORMAT_VERSION, Commit, Manifest
from mircaps_core.folder.packing import pack
from mircaps_core.folder.readme import readme_is_current, write_readme
from mircaps_core.folder.restrictions import remember_departures
from mircaps_core.folder.store import (
    HISTORY,
    MANIFEST,
    Folder,
    Root,
    digest,
    find_root,
    holds_no_dataset,
    locked_folder,
    locked_for_edits,
    read_folder,
)

# How long an edit waits for another command's commit.
SECONDS_TO_WAIT = 10
LOG = f"{HISTORY}/log.jsonl"


def commit(
    folder: Folder,
    command: str = "a change made in Python",
    *,
    final: bool = False,
    undoing: bool = False,
    restore_layout: bool = False,
) -> Changes:
    """Bring everything derived up to date with the store, and publish the new state. Needs the lock.

    Shards and crops are only ever added here, so a kill at any point leaves the former state loadable. If what is
    stored has changed, the log gets an entry for `command`. `undo` does not take back one that is `final`.
    """
    with folder.committing():
        manifest, before, comparison = folder.manifest, read_folder(folder.root).manifest, RowComparison()
        for source in manifest.sources if manifest.mircaps_format_version == 1 else ():
            put_transparent_on_white(folder, source)
        excluded = apply_exclusions(folder)
        remember_departures(folder)
        update_leaks(folder)
        manifest.add_classes(manifest.labelled_categories)
        for source in manifest.sources:
            pack(folder, source, comparison)
        manifest.root, manifest.mircaps_format_version, changes = str(folder.root), FORMAT_VERSION, Changes()
        if final or stored_state(manifest) != stored_state(before):
            comparison.add_shards(folder, before)
            changes = comparison.changes()
            record(folder, command, changes, final=final, undoing=undoing)
        changes.excluded = excluded
        if folder.scratch:
            return changes
        folder.save_manifest()
        write_readme(folder)
        while folder.spent_logs:
            folder.spent_logs.pop().unlink(missing_ok=True)
        for source in manifest.sources:
            forget_journal(folder, source, CROPPED)
            changes.rescued += write_sidecars(folder, source, restore=restore_layout)
        folder.save_manifest()
    return changes


def record(folder: Folder, command: str, changes: Changes, *, final: bool = False, undoing: bool = False) -> None:
    """Make the state that is about to be saved a commit, and keep the one that it replaces for `undo`."""
    manifest, former = folder.manifest, folder.manifest.last
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    manifest.last = Commit(former.number + 1, time, command, str(changes), final)
    if folder.scratch:
        return
    # The newest entry is the manifest's own, so that the log never lists a change that a kill kept from counting.
    if former.number:
        with appending(folder.root / LOG) as file:
            file.write(msgspec.json.encode(former) + b"\n")
    if not undoing:
        replace_file(state_before(folder, manifest.last), [(folder.root / MANIFEST).read_bytes()])
        manifest.undoable = manifest.last


def state_before(folder: Folder, change: Commit) -> Path:
    return folder.root / HISTORY / f"before-{change.number}.json"


def stored_state(manifest: Manifest, *, with_edits: bool = True) -> str:
    """A digest of all that is not derived."""
    sources = {name: (entry.domain, entry.inputs, entry.imported) for name, entry in sorted(manifest.sources.items())}
    uses = {name: (each.use, each.order) for name, each in manifest.caption_sets.items() if each.use}
    generated = {name: parts for name, parts in manifest.generated.items() if parts}
    edits = {name: file for name in sorted(manifest.lasting) if with_edits and (file := manifest.edits(name))}
    return digest(sources, uses, generated, edits)


@contextmanager
def writing(root: Root, *, create: bool = False, dry_run: bool = False) -> Iterator[Folder]:
    """The locked folder, migrated if its format is older and repaired if it was moved. Nothing counts until `commit`.

    In a `dry_run`, `commit` says what would change, and nothing does.
    """
    if dry_run and create and holds_no_dataset(find_root(root)):
        beside = next(filter(Path.is_dir, find_root(root).parents))
        with (
            TemporaryDirectory(prefix=".mircaps-", dir=beside) as scratch,
            writing(scratch, create=True) as folder,
            trying(folder),
        ):
            yield folder
        return
    with locked_folder(root, create=create) as folder, trying(folder) if dry_run else nullcontext():
        yield folder if dry_run else repaired(folder)


@contextmanager
def trying(folder: Folder) -> Iterator[None]:
    """What the block would store goes to a directory that is deleted afterwards."""
    folder.scratch = f"work/.dry-run-{uuid4().hex[:8]}"
    try:
        yield
    finally:
        shutil.rmtree(folder.root / folder.scratch, ignore_errors=True)


def repaired(folder: Folder) -> Folder:
    """Needs one of the two locks."""
    with folder.committing():
        # Label files that a killed command had begun to change would otherwise pass for a person's.
        unfinished = not all(sidecars_are_current(folder, source) for source in folder.manifest.sources)
        if unfinished or _is_behind(folder) or folder.manifest.mircaps_format_version != FORMAT_VERSION:
            # The command that follows may be the remedy for whatever is damaged. If not, its own commit says so.
            with suppress(MircapsError), folder.undone_on_failure():
                commit(folder)
        else:
            write_readme(folder)  # a kill may have come between the manifest and the README
    return folder


def catch_up(root: Root = None, until: threading.Event | None = None) -> None:
    """Pack the edits that were only stored, and migrate an older format. Raises `Busy` soon after `until` is set."""
    with locked_for_edits(root, SECONDS_TO_WAIT) as folder:
        folder.wanted_elsewhere = until or folder.wanted_elsewhere
        commit(folder)


def open_folder(root: Root) -> Folder:
    """The folder for reading. What a move or a kill left outdated is put right, unless it is read-only or busy."""
    folder = read_folder(root)
    if (_is_behind(folder) or not readme_is_current(folder)) and os.access(folder.root, os.W_OK):
        # Our own readers go by the manifest, so a disk too full for a README does not stop them.
        with suppress(Busy, *(() if _is_behind(folder) else (OSError,))), locked_for_edits(root, 0) as current:
            if _is_behind(current):
                return repaired(current)
            write_readme(current)
            return current
    return folder


def _is_behind(folder: Folder) -> bool:
    manifest = folder.manifest
    unpacked = any(entry.packed_edits != manifest.edits(name) for name, entry in manifest.sources.items())
    return unpacked or manifest.root != str(folder.root)
