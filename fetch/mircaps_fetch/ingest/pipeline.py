"""Ingesting a source: decode and crop, merge with what the source holds, store, commit, and sum up."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa

from mircaps_core.columns import Mask, is_in, numbers, release_memory, runs, texts, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.clean import superseded_bytes_worth_cleaning
from mircaps_core.folder.commit import commit
from mircaps_core.folder.crops import DECODED, decode_and_crop, forget_journal, plan_crops, plan_deep_views
from mircaps_core.folder.duplicates import add_fingerprints, update_duplicates
from mircaps_core.folder.exclusions import EXCLUDED_REASON
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.in_use import sets_in_use
from mircaps_core.folder.layout import UNMATCHED_TABLE
from mircaps_core.folder.manifest import SourceEntry
from mircaps_core.folder.store import Folder
from mircaps_core.printable import Printable, count_lines, counted, split_lines
from mircaps_core.progress import format_bytes
from mircaps_core.report import Report
from mircaps_core.schemas import CONFIGS
from mircaps_fetch.captions.join import Captions, FileCaptions
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.captions import Resolved, resolve
from mircaps_fetch.ingest.images import Incoming, hide_in_copies, read_incoming
from mircaps_fetch.ingest.merging import Merge
from mircaps_fetch.ingest.splitting import has_own_splits, split_images, take_stated_splits, with_own_splits
from mircaps_fetch.ingest.staging import Staging
from mircaps_fetch.labels.model import Labelled

_FIRST_USER_NUMBER = 14
_FEW_IMAGES = 1000


@dataclass(frozen=True)
class Summary(Printable):
    """What a source holds once a command has changed it. The first figures count what it has imported."""

    source: str
    root: Path
    format: str
    images: int
    new_images: int
    boxes: int
    captions: int
    region_captions: int
    # Rows of this source, by config and split.
    rows: dict[str, dict[str, int]]
    leaks: int
    # Held-out images of other sources that leak since this command.
    leaks_elsewhere: int
    # What was dropped, changed or left unmatched, by reason; `report` lists each.
    counts: dict[str, int]
    report: Path
    notes: list[str]
    changes: Changes
    dry_run: bool = False

    def lines(self) -> Iterator[str]:
        yield (
            f"{self.source} ({self.format}): {counted(self.images, 'image')} ({self.new_images:,} new), "
            f"{counted(self.boxes, 'box')}, {counted(self.captions, 'caption')}, "
            f"{counted(self.region_captions, 'region caption')}"
        )
        yield from split_lines(self.rows)
        if self.leaks:
            yield f"Validation or test images with a near-duplicate in training (the leaks column): {self.leaks:,}."
        if self.leaks_elsewhere:
            yield f"Held-out images of other sources with a new near-duplicate in training: {self.leaks_elsewhere:,}."
        yield from count_lines(self.counts)
        if self.counts and not self.dry_run:
            yield f"Each is listed in {self.report}"
        yield from self.notes
        yield self.changes.told(self.dry_run)


def ingest(
    folder: Folder, spec: SourceSpec, labelled: Labelled, captions: Sequence[Captions], report: Report
) -> Summary:
    """Bring labelled images and their captions into a locked folder, and commit.

    If this raises, the folder is as it was, and the same call later resumes from the work done.
    """
    return ingest_with(
        folder, spec, labelled.format, lambda: _store_tables(folder, spec, labelled, captions, report), report
    )


def ingest_with(folder: Folder, spec: SourceSpec, format: str, store: Callable[[], int], report: Report) -> Summary:
    """As `ingest`, for a source whose tables `store` sets. It returns how many images are new."""
    release_memory()
    reserve_directory(folder, spec)
    leaks = {name: entry.leaks for name, entry in folder.manifest.sources.items() if name != spec.name}
    with folder.undone_on_failure():
        _begin_source(folder, spec, report)
        new_images = store()
        hide_in_copies(folder)
        folder.source(spec.name).reading |= spec.reading
        changes = commit(folder, f"{spec.command} {spec.name}")
    forget_journal(folder, spec.name, DECODED)
    report.add_all(EXCLUDED_REASON, texts(changes.excluded))
    report.add_all("edited file moved aside", texts(list(map(str, changes.rescued))))
    new_images -= sum(image_id.startswith(f"{spec.name}/") for image_id in changes.excluded)
    caused = sum(max(0, entry.leaks - leaks[name]) for name, entry in folder.manifest.sources.items() if name in leaks)
    if not folder.scratch:
        replace_file(_report_path(folder, spec.name), report.csv_parts())
    return summarise(folder, spec.name, format, report, changes, max(new_images, 0), caused)


def _report_path(folder: Folder, source: str) -> Path:
    return folder.root / "reports" / f"{source}.csv"


def count_captions(folder: Folder, source: str) -> tuple[int, int]:
    """How many imported captions are of whole images, and how many of boxes that the source has."""
    keys = numbers(folder.table(source, "captions", ["box"])[0])
    of_boxes, run = runs(pa.array(keys[keys != 0]))
    return int((keys == 0).sum()), int(is_in(of_boxes, folder.table(source, "boxes", ["box"])[0])[run].sum())


def summarise(
    folder: Folder, source: str, format: str, report: Report, changes: Changes, new_images: int = 0, leaks: int = 0
) -> Summary:
    """Sum up the committed source. `leaks` are those that it has caused in other sources."""
    entry, notes = folder.source(source), list(report.notes)
    empty = (config for name, config in CONFIGS.items() if not folder.manifest.shards(name))
    notes += [f"There is no {config.name} config: {config.why_empty}." for config in empty]
    notes += [
        f"The set {name} shows in place of imported captions. To correct a caption under it, use `mircaps edit`."
        for name, use in sets_in_use(folder, source).items()
        if use == "replace"
    ]
    if not folder.scratch:
        if (unmatched := folder.layout_dir(source) / UNMATCHED_TABLE).exists():
            notes.append(f"Unmatched captions are in {unmatched}.")
        if superseded := superseded_bytes_worth_cleaning(folder):
            notes.append(
                f"Superseded files take {format_bytes(superseded)}. When no job reads them, run: mircaps clean"
            )
    captions, region_captions = count_captions(folder, source)
    return Summary(
        source=source,
        root=folder.root,
        format=format,
        images=entry.tables["images"].rows,
        new_images=new_images,
        boxes=entry.tables["boxes"].rows,
        captions=captions,
        region_captions=region_captions,
        rows={config: folder.manifest.row_counts(config, source) for config in CONFIGS},
        leaks=entry.leaks,
        leaks_elsewhere=leaks,
        counts=dict(sorted(report.counts.items())),
        report=_report_path(folder, source),
        notes=notes,
        changes=changes,
        dry_run=bool(folder.scratch),
    )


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
            folder.manifest.lasting.pop(name, None)
            folder.manifest.classes = []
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
        options = file.options if isinstance(file, FileCaptions) else None
        captions.append(resolve(file.join(incoming.targets, report), incoming.targets, options))
        release_memory()
    take_stated_splits(incoming.listed, [each.joined for each in captions], incoming.targets.keeper, spec, report)
    if spec.keep_splits:
        incoming.images = with_own_splits(incoming.images, [incoming.listed[at] for at in incoming.kept], report)
    elif spec.command == "add" and not folder.stored(source, "images") and has_own_splits(incoming.listed):
        report.notes.append(
            f"The input's own split was not kept. For that, remove {source} and add it with --keep-splits."
        )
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
    staging.move_in([] if folder.scratch else moves)
    return new_count


def _splits(folder: Folder, source: str, images: pa.Table, new_count: int) -> list[str]:
    duplicates = update_duplicates(folder, source, images["sha256"], new_count)
    return split_images(folder, source, images, duplicates, new_count)


def _decode(
    folder: Folder, source: str, incoming: Incoming, captions: Sequence[Resolved], report: Report
) -> tuple[Mask, dict[str, bytes]]:
    """Decode each new image once, to check it, fingerprint it and cut its crops.

    `commit` cuts every other crop. Leaving it these would mean a second decode, which takes most of `add`'s time.
    Returns which of the kept images are whole, and the fingerprints of the new ones.
    """
    images, rows = incoming.images, incoming.targets.rows
    captioned = np.concatenate([np.zeros(0, np.uint64), *(np.unique(each.box[each.image >= 0]) for each in captions)])
    wanted = np.flatnonzero(rows.kept & is_in(rows.keys, captioned))
    plan = plan_crops(images, np.searchsorted(incoming.kept, rows.image[wanted]), rows.bbox[wanted])
    new = ~is_in(images["sha256"], folder.table(source, "images", ["sha256"])["sha256"])
    plan = pa.concat_tables([plan, plan_deep_views(images)])
    plan = plan.filter(new[numbers(plan["image"])])
    release_memory()
    decoded, crops = decode_and_crop(folder, source, incoming.paths, plan, np.flatnonzero(new))
    folder.set_table(source, "crops", crops)
    whole, fingerprints = np.ones(len(images), bool), {}
    for row, result in decoded.items():
        at = incoming.kept[row]
        if result.damage:
            whole[row] = False
            report.add("image dropped: truncated or corrupt", incoming.listed[at].member.path, result.damage)
        else:
            fingerprints[incoming.probes[at].sha256] = result.fingerprint
    for each in captions:
        each.image[np.isin(each.image, incoming.kept[~whole])] = Miss.IMAGE_DROPPED
    return whole, fingerprints
