"""Taking a source in: decode and crop, merge with what the source holds, store, commit."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

import numpy as np
import pyarrow as pa

from mircaps_core.columns import Mask, is_in, release_memory, texts, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import commit
from mircaps_core.folder.crops import decode_and_crop, plan_crops, plan_deep_views
from mircaps_core.folder.exclusions import EXCLUDED_REASON, apply_exclusions
from mircaps_core.folder.manifest import SourceEntry
from mircaps_core.folder.store import Folder
from mircaps_core.report import Report
from mircaps_core.splits import assign_splits
from mircaps_fetch.captions.join import Captions
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.intake.caption_tables import Resolved, resolve
from mircaps_fetch.intake.duplicate_tables import add_fingerprints, update_duplicates
from mircaps_fetch.intake.incoming import Incoming, read_incoming
from mircaps_fetch.intake.merging import Merge
from mircaps_fetch.intake.spec import SourceSpec
from mircaps_fetch.intake.staging import Staging
from mircaps_fetch.intake.strips import hide_in_copies
from mircaps_fetch.intake.summary import Summary, summarise
from mircaps_fetch.labels.model import Labelled

_FIRST_USER_NUMBER = 14
_FEW_IMAGES = 1000


def take_in(
    folder: Folder, spec: SourceSpec, labelled: Labelled, captions: Sequence[Captions], report: Report
) -> Summary:
    """Bring labelled images and their captions into a locked folder, and commit.

    If this raises, the folder is as it was, and the same call later resumes from the work done.
    """
    return take_in_with(
        folder, spec, labelled.format, lambda: _store_tables(folder, spec, labelled, captions, report), report
    )


def take_in_with(folder: Folder, spec: SourceSpec, format: str, store: Callable[[], int], report: Report) -> Summary:
    """As `take_in`, for a source whose tables `store` sets. It returns how many images are new."""
    release_memory()
    reserve_directory(folder, spec)
    with folder.undone_on_failure():
        _begin_source(folder, spec, report)
        new_images = store()
        hide_in_copies(folder)
        for image_id in apply_exclusions(folder):
            report.add(EXCLUDED_REASON, image_id)
            new_images = max(0, new_images - image_id.startswith(f"{spec.name}/"))
        for path in commit(folder):
            report.add("edited file moved aside", str(path))
    return summarise(folder, spec.name, format, new_images, report)


def reserve_directory(folder: Folder, spec: SourceSpec) -> None:
    """Saved at once, so that `clean` finds what a killed run leaves there."""
    folders = folder.manifest.folders
    if spec.name not in folders:
        numbers_taken = (int(name.partition("_")[0]) + 1 for name in folders.values())
        folders[spec.name] = spec.folder or f"{max([_FIRST_USER_NUMBER, *numbers_taken])}_{spec.name}"
        folder.save_manifest()


def _begin_source(folder: Folder, spec: SourceSpec, report: Report) -> None:
    sources = folder.manifest.sources
    for name, entry in list(sources.items()):
        if entry.kind == "sample" and spec.kind != "sample":
            del sources[name]
            report.notes.append("The demo's sample was taken out, so that it does not mix with real data.")
        elif entry.kind != "sample" and spec.kind == "sample":
            raise MircapsError(
                f"{folder.root} holds real data, which the demo's sample must not mix with. "
                "Give the demo a folder of its own: mircaps demo --root mircaps-demo"
            )
    entry = sources.setdefault(spec.name, SourceEntry(kind=spec.kind))
    if entry.kind == "paper" and spec.kind != "paper":
        raise MircapsError(f"{spec.name} is the paper's source, which your data must not pass for. Give another name.")
    entry.domain = spec.domain or entry.domain
    # Once anything else has gone in, a published version may no longer take the source for its own.
    entry.facts.pop("restored", None)


def _store_tables(
    folder: Folder, spec: SourceSpec, labelled: Labelled, files: Sequence[Captions], report: Report
) -> int:
    """Returns how many images are new."""
    source, staging = spec.name, Staging(folder, spec)
    incoming = read_incoming(folder, spec, labelled, staging, report)
    release_memory()
    captions = []
    for file in files:
        captions.append(resolve(file.join(incoming.targets, report), incoming.targets))
        release_memory()
    whole, fingerprints = _decode(folder, source, incoming, captions, report)
    if not whole.any():
        staging.discard()
        reasons = "; ".join(f"{count:,} x {reason}" for reason, count in report.counts.most_common(4))
        raise MircapsError(f"No image could be added ({reasons}). Nothing was changed.")
    merge, new_count = Merge(folder, spec, incoming.images.filter(whole), report), len(fingerprints)
    images = merge.images
    add_fingerprints(folder, source, images["sha256"], fingerprints)
    del fingerprints
    release_memory()
    with ThreadPoolExecutor(1) as pool:
        # For many images, the search for near-duplicates needs the memory that their labels hold.
        early = pool.submit(_splits, folder, source, images, new_count) if len(whole) <= _FEW_IMAGES else None
        merge.store_labels(incoming, whole, captions)
        moves = list(compress(zip(incoming.paths, incoming.images["file_name"].to_pylist(), strict=True), whole))
        del incoming, captions
        splits = early.result() if early else _splits(folder, source, images, new_count)
    # The table comes first, so that `clean` knows the files as ours if a kill comes before the commit.
    folder.set_table(source, "images", with_column(images, "split", texts(splits)))
    staging.move_in(moves)
    return new_count


def _splits(folder: Folder, source: str, images: pa.Table, new_count: int) -> list[str]:
    duplicates = update_duplicates(folder, source, images["sha256"], new_count)
    return assign_splits(source, images["original_path"].to_pylist(), images["split"].to_pylist(), duplicates)


def _decode(
    folder: Folder, source: str, incoming: Incoming, captions: Sequence[Resolved], report: Report
) -> tuple[Mask, dict[str, bytes]]:
    """Decode each new image once, to check it, fingerprint it and cut its crops.

    Returns which of the kept images are whole, and the fingerprints of the new ones.
    """
    images, rows = incoming.images, incoming.targets.rows
    captioned = np.concatenate([np.zeros(0, np.uint64), *(np.unique(each.box[each.image >= 0]) for each in captions)])
    wanted = np.flatnonzero(rows.kept & is_in(rows.keys, captioned))
    plan = plan_crops(images, np.searchsorted(incoming.kept, rows.image[wanted]), rows.bbox[wanted])
    new = ~is_in(images["sha256"], folder.table(source, "images", ["sha256"])["sha256"])
    plan = pa.concat_tables([plan, plan_deep_views(images)])
    release_memory()
    decoded, crops = decode_and_crop(folder, source, incoming.paths, plan, np.flatnonzero(new))
    folder.set_table(source, "crops", crops)
    whole, fingerprints = np.ones(len(images), bool), {}
    for row, result in decoded.items():
        at = incoming.kept[row]
        if result.damage and not new[row]:
            raise MircapsError(f"The stored {incoming.paths[row]} is damaged: {result.damage}. Run: mircaps verify")
        if result.damage:
            whole[row] = False
            report.add("image dropped: truncated or corrupt", incoming.listed[at].member.path, result.damage)
        elif new[row]:
            fingerprints[incoming.probes[at].sha256] = result.fingerprint
    for each in captions:
        each.image[np.isin(each.image, incoming.kept[~whole])] = Miss.IMAGE_DROPPED
    return whole, fingerprints
