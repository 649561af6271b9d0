"""Generated captions: kept by image hash and box, so that they survive `remove` and a new `add`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from mircaps_core.boxes import Keys, bbox_of, box_keys
from mircaps_core.columns import Column, Indices, is_in, numbers, positions, sorted_positions
from mircaps_core.folder.manifest import CaptionSet, CaptionUse, StoredFile
from mircaps_core.folder.result_log import fold_logs, logged_rows, logs_in
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import BBOX, GENERATED_CAPTIONS


class Subjects:
    """What there is to describe: the images, and after them the boxes, in the order of their tables.

    A subject's key depends on the image's bytes and on the box, never on a name or a source.
    """

    def __init__(self, images: pa.Table, boxes: pa.Table, known_keys: Keys | None = None) -> None:
        owners = positions(boxes["image_id"], images["image_id"])
        self.keys = _keys(images["sha256"], boxes, owners) if known_keys is None else known_keys
        self.images: Indices = np.concatenate([np.arange(len(images)), owners])
        # As in a `captions` table: 0 for a whole image.
        self.boxes: Keys = np.concatenate([np.zeros(len(images), np.uint64), numbers(boxes["box"])])

    def find(self, keys: Column) -> Indices:
        """Which subject each key is, or -1."""
        ordered, order = self._ordered
        return order[sorted_positions(numbers(keys), ordered)]

    @cached_property
    def _ordered(self) -> tuple[Keys, Indices]:
        order = np.argsort(self.keys)
        return self.keys[order], np.append(order, -1)


def _keys(hashes: Column, boxes: pa.Table, owners: Indices) -> Keys:
    of_images = box_keys(hashes, pa.repeat("", len(hashes)), np.zeros((len(hashes), 4)))
    return np.concatenate([of_images, box_keys(hashes.take(owners), boxes["category"], bbox_of(boxes))])


def subjects_of(folder: Folder, source: str) -> Subjects:
    """Those of a whole source. Hashing a million boxes takes a second, so a command does it once."""
    tables = folder.source(source).tables
    return folder.remembered(_stored_subjects, (tables["images"], tables["boxes"]))


def _stored_subjects(folder: Folder, files: tuple[StoredFile, StoredFile]) -> Subjects:
    images = folder.read(files[0], ["image_id", "sha256"])
    return Subjects(images, folder.read(files[1], ["image_id", "box", *BBOX, "category"]))


def set_directory(name: str) -> str:
    """Where a set's parts and logs lie, under the folder's root."""
    return f"generated/captions/{name}"


def set_rows(folder: Folder, name: str, columns: Sequence[str]) -> Iterator[pa.Table]:
    """All that a set holds, oldest first and in pieces, with what a running or killed run has only logged."""
    for part in folder.manifest.caption_sets[name].parts:
        yield folder.read(part, columns)
    for rows in logged_rows(logs_in(folder.root / set_directory(name)), GENERATED_CAPTIONS):
        yield rows.select(columns)


def append_generated(folder: Folder, name: str, rows: pa.Table) -> None:
    """Add rows (`schemas.GENERATED_CAPTIONS`) to a set that the manifest lists. They count from the next commit."""
    part = folder.store(f"{set_directory(name)}/part", GENERATED_CAPTIONS, [rows])
    folder.manifest.caption_sets[name].parts.append(part)


def fold_set(folder: Folder, name: str) -> None:
    """Turn the set's logs into parts. Needs the lock; rows show them from the next commit."""
    fold_logs(folder, set_directory(name), GENERATED_CAPTIONS, folder.manifest.caption_sets[name].parts)


def choose_use(folder: Folder, name: str, source: str, use: CaptionUse | Literal["alone"]) -> None:
    """Of two sets that replace, the later choice wins; of two that fill, the earlier. Counts from the next commit."""
    caption_set, in_use = folder.manifest.caption_sets[name], sets_in_use(folder, source)
    if caption_set.use.get(source) != use or (use == "replace" and in_use[-1] is not caption_set):
        orders = [other.order.get(source, 0) for other in folder.manifest.caption_sets.values()]
        caption_set.use[source], caption_set.order[source] = use, max(orders) + 1


def use_of(folder: Folder, caption_set: CaptionSet, source: str) -> CaptionUse | None:
    """What the set does in the source now, or None if it waits for a choice."""
    use = caption_set.use.get(source)
    if use != "alone":
        return use
    return None if has_own_captions(folder, source) else "fill"


def has_own_captions(folder: Folder, source: str) -> bool:
    captions = folder.source(source).tables.get("captions")
    return bool(captions and captions.rows)


def sets_in_use(folder: Folder, source: str) -> list[CaptionSet]:
    """The sets that the source's rows draw on, in the order in which they are applied."""
    used = [each for each in folder.manifest.caption_sets.values() if use_of(folder, each, source) not in (None, "off")]
    return sorted(used, key=lambda each: each.order.get(source, 0))


def purge_generated(folder: Folder, hashes: Column) -> int:
    """Drop the generated captions of these images from every set, logs included, and say how many there were."""
    sets, purged = folder.manifest.caption_sets, 0
    # Folding saves the manifest, so it is over before anything is dropped.
    for name in sets:
        fold_set(folder, name)
    for name, caption_set in sets.items():
        parts, caption_set.parts = caption_set.parts, []
        for part in parts:
            rows = folder.read(part)
            doomed = is_in(rows["sha256"], hashes)
            purged += len(rows["text"].filter(doomed).drop_null())
            if not doomed.all():
                append_generated(folder, name, rows.filter(~doomed))
    return purged
