"""Making changes count: derived files first, then the manifest, then the README."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mircaps_core.folder.crops import forget_journal
from mircaps_core.folder.exclusions import apply_exclusions
from mircaps_core.folder.layout import lay_out
from mircaps_core.folder.locks import Busy
from mircaps_core.folder.packing import leaking_images, pack
from mircaps_core.folder.readme import readme_is_current, write_readme
from mircaps_core.folder.restrictions import remember_departures
from mircaps_core.folder.store import Folder, Root, locked_folder, read_folder


def commit(folder: Folder, *, restore_layout: bool = False) -> list[Path]:
    """Bring everything derived up to date with the tables and publish the new state. Needs the lock.

    Shards and crops are only ever added here, so a kill at any point leaves the former state loadable.
    Returns where edited label and CSV files were moved.
    """
    apply_exclusions(folder)
    remember_departures(folder)
    for source, leaking in leaking_images(folder).items():
        pack(folder, source, leaking)
    folder.manifest.root = str(folder.root)
    folder.save_manifest()
    write_readme(folder)
    rescued = []
    for source in folder.manifest.sources:
        forget_journal(folder, source)
        rescued += lay_out(folder, source, restore=restore_layout)
    folder.save_manifest()
    return rescued


@contextmanager
def writing(root: Root, *, create: bool = False) -> Iterator[Folder]:
    """The locked folder, its paths repaired if it was moved. Nothing counts until `commit`."""
    with locked_folder(root, create=create) as folder:
        yield repaired(folder)


def repaired(folder: Folder) -> Folder:
    """Needs the lock."""
    if folder.manifest.root != str(folder.root):
        commit(folder)
    else:
        write_readme(folder)  # a kill may have come between the manifest and the README
    return folder


def open_folder(root: Root) -> Folder:
    """The folder for reading. A move or an outdated README is put right, unless the folder is read-only or busy."""
    folder = read_folder(root)
    moved = folder.manifest.root != str(folder.root)
    if (moved or not readme_is_current(folder)) and os.access(folder.root, os.W_OK):
        # Our own readers go by the manifest, so a disk too full for a README does not stop them.
        with suppress(Busy, *(() if moved else (OSError,))), writing(root) as current:
            return current
    return folder
