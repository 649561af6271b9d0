"""`mircaps log` and `mircaps undo`."""

from dataclasses import dataclass

import msgspec

from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder import commit as committing
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.commit import LOG, SECONDS_TO_WAIT, repaired, state_before, stored_state, writing
from mircaps_core.folder.editing import store_edits
from mircaps_core.folder.journal import whole_lines
from mircaps_core.folder.manifest import Commit, Manifest, SourceEntry, keep_sidecars, manifest_from
from mircaps_core.folder.store import Folder, Root, locked_for_edits, read_folder
from mircaps_core.printable import Printable


class History(Printable, list[Commit]):
    """Commits, the newest first."""

    def lines(self) -> list[str]:
        return list(map(str, self)) or ["Nothing has changed since this folder began to keep a log."]


@dataclass(frozen=True)
class Undoing(Printable):
    # The change that was taken back, and the number of the commit that did so.
    undone: Commit
    commit: int
    changes: Changes

    def lines(self) -> list[str]:
        return [f"Took back change {self.undone.number}: {self.undone.command}", str(self.changes)]


def log(root: Root = None, *, limit: int | None = None) -> History:
    """List the changes to the dataset, the newest first.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        limit: Only this many.
    """
    check_number("--limit", limit, least=1)
    folder = read_folder(root)
    commits = {each.number: each for each in (*whole_lines(folder.root / LOG, Commit), folder.manifest.last)}
    return History([commits[number] for number in sorted(commits, reverse=True) if number][:limit])


def undo(root: Root = None, *, commit: int | None = None, pack: bool = True) -> Undoing:
    """Take the last change back. Each further call takes back the one before, as far as the last `clean` or takedown.

    What a model generated leaves the rows but is not deleted: the same command brings it back without asking again.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        commit: Refuse unless the change to take back has this number.
        pack: As for `edit`.
    """
    with locked_for_edits(root, SECONDS_TO_WAIT) as folder:
        change, former = _undoable(repaired(folder) if pack else folder, commit)
        # Edits are also taken back while another command runs.
        if stored_state(former, with_edits=False) == stored_state(folder.manifest, with_edits=False):
            edits = {source: former.edits(source) for source in folder.manifest.lasting}
            folder.manifest.undoable = former.undoable
            changes = store_edits(folder, edits, f"undo {change.number}", pack=pack, undoing=True)
            return Undoing(change, folder.manifest.last.number, changes)
    with writing(root) as folder, folder.committing():
        change, former = _undoable(folder, commit)
        _return_to(folder.manifest, former)
        changes = committing.commit(folder, f"undo {change.number}", undoing=True)
        return Undoing(change, folder.manifest.last.number, changes)


def _undoable(folder: Folder, asked: int | None) -> tuple[Commit, Manifest]:
    """The change that is next to be taken back, and the state before it."""
    if (change := folder.manifest.undoable) is None:
        raise MircapsError("There is nothing to undo. `mircaps clean` deletes what is needed to undo earlier changes.")
    if change.final:
        raise MircapsError(
            f"Change {change.number} ({change.command}) cannot be undone, nor can those before it: a takedown or a "
            "purge is meant to last. To lift a takedown, run: mircaps exclude --undo ID"
        )
    if asked not in (None, change.number):
        raise MircapsError(
            f"Change {asked} was not taken back, because the last one is {change.number}: {change.command}"
        )
    try:
        return change, manifest_from(msgspec.json.decode(state_before(folder, change).read_bytes()))
    except (FileNotFoundError, msgspec.DecodeError):
        raise MircapsError(f"{state_before(folder, change)} is missing or damaged, so nothing was undone.") from None


def _return_to(manifest: Manifest, former: Manifest) -> None:
    for name, entry in former.sources.items():
        keep_sidecars(entry, manifest.sources.get(name, SourceEntry()))
    for name, parts in manifest.generated.items():
        kept = former.generated.get(name, [])
        if later := [part for part in parts if part not in kept]:
            manifest.undone[name] = [*later, *manifest.undone.get(name, [])]
        parts[:] = kept
    for name, caption_set in manifest.caption_sets.items():
        then = former.caption_sets.get(name)
        caption_set.use, caption_set.order = (then.use, then.order) if then else ({}, {})
    manifest.sources, manifest.lasting, manifest.undoable = former.sources, former.lasting, former.undoable
    manifest.leaks_from = ""
