"""What every format's writer works with."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow.compute as pc

from mircaps_card.exports.destination import Destination
from mircaps_card.exports.images import Images
from mircaps_core.boxes import frames_of
from mircaps_core.chosen import Boxes, Filters, Part, class_names, paths_of, unlabelled_warnings
from mircaps_core.columns import Column, Mask, is_in, texts
from mircaps_core.progress import progress

IMAGE_COLUMNS = ["image", "image_id", "width", "height", "objects", "labelled_categories"]

# Trainers find their control tokens by searching the text: <image>, <ref>, <|im_end|>, [SEG] and the like.
_TAG_START = re.compile(r"<(?=[/|_A-Za-z])")


@dataclass(frozen=True)
class Options:
    """See `export`."""

    tasks: tuple[str, ...]
    link: bool
    model_boxes: bool
    only_categories: bool
    qwen_version: str
    min_pixels: int
    max_pixels: int
    shard_bytes: int


@dataclass
class ExportJob:
    chosen: Filters
    out: Destination
    options: Options
    # The export's folder as the user wrote it. Its files may be passed on, so they tell no more of this machine.
    given_path: Path
    # By what was written, then by split.
    written: dict[str, Counter[str]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    # Of the images whose pixels were written.
    image_ids: list[Column] = field(default_factory=list)
    _label_sets: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)
    _boxed: set[str] = field(default_factory=set)

    def parts(self, columns: Sequence[str] = ()) -> Iterator[Part]:
        """The chosen images, a shard at a time."""
        with progress("Exporting", sum(shard.file.rows for _, shard in self.chosen.shards)) as advance:
            for part in self.chosen.parts([*IMAGE_COLUMNS, *columns]):
                yield part
                advance(part.shard.file.rows)

    def tally(self, what: str, split: str, count: int) -> None:
        self.written.setdefault(what, Counter())[split] += count

    @cached_property
    def classes(self) -> list[str]:
        """Those that the export declares."""
        only = self.chosen.categories if self.options.only_categories else None
        return [name for name in self.all_classes if not only or name in only]

    @cached_property
    def all_classes(self) -> list[str]:
        folder, found = self.chosen.folder, set()
        if self.options.model_boxes:
            for _, shard in folder.manifest.shards("image"):
                objects = folder.read(shard.file, ["objects.category"])["objects"]
                found |= set(pc.unique(pc.list_flatten(pc.struct_field(objects, "category"))).to_pylist())
        return class_names(folder, found)

    @cached_property
    def has_masks(self) -> bool:
        folder = self.chosen.folder
        imported = (own for source in folder.manifest.sources for own in folder.row_groups(source, "boxes", ["mask"]))
        return bool(folder.manifest.grounding.parts.get("masks")) or any(
            own["mask"].null_count < len(own) for own in imported
        )

    @cached_property
    def strips(self) -> dict[str, int]:
        """The height of the copyright strip, for each image that has one."""
        columns, strips = ["image_id", "hidden_bottom"], dict[str, int]()
        for source in dict(self.chosen.shards):
            images = self.chosen.folder.table(source, "images", columns).filter(pc.field("hidden_bottom") > 0)
            strips.update(zip(*(images[name].to_pylist() for name in columns), strict=True))
        return strips

    def labelled(self, part: Part) -> Mask:
        has_labels = self.chosen.labelled(part, model_boxes=self.options.model_boxes)
        self.counts["images left out of the box labels: their source has none for them"] += int((~has_labels).sum())
        return has_labels

    def boxes(self, part: Part) -> Boxes:
        """The boxes to write as labels."""
        boxes = self.chosen.boxes(part, model_boxes=self.options.model_boxes)
        everything = len(pc.list_flatten(pc.struct_field(part.rows["objects"], "category")))
        self.counts["boxes left out: model-labelled (--model-boxes includes them)"] += everything - len(boxes.owner)
        if self.options.only_categories:
            boxes = boxes.where(is_in(boxes.category, texts(self.chosen.categories or ())))
        self._boxed.update(pc.unique(boxes.category).to_pylist())
        label_sets = pc.unique(pc.binary_join(part.rows["labelled_categories"], "\n")).to_pylist()
        self._label_sets.update((part.source, tuple(names.split("\n"))) for names in label_sets if names)
        return boxes

    def warn_of_unlabelled(self) -> None:
        self.notes += unlabelled_warnings(sorted(self._label_sets), self._boxed)

    def put_images(self, part: Part) -> list[str]:
        """Each image's path below `images/<split>/`."""
        stems = [image_id.partition("/")[2] for image_id in part.rows["image_id"].to_pylist()]
        return [f"{part.source}/{name}" for name in self.put_as(part, f"{part.shard.split}/{part.source}", stems)]

    def put_as(self, part: Part, within: str, stems: Sequence[str], **needs: Any) -> list[str]:
        """Each image's name in `images/<within>/`. `needs` are the reader's, as `Images` takes them."""
        self.tally("images", part.shard.split, len(part.rows))
        self.image_ids.append(part.rows["image_id"])
        images, sides = Images(self.counts, self.options.link, **needs), frames_of(part.rows).min(axis=1).tolist()
        strips = [self.strips.get(image_id, 0) for image_id in part.rows["image_id"].to_pylist()]
        return images.put(paths_of(part.rows), self.out.directory(f"images/{within}"), stems, sides, strips)

    @contextmanager
    def json_files(self) -> Iterator["JsonFiles"]:
        with ExitStack() as stack:
            files = JsonFiles(self.out, stack)
            yield files
            files.close()


class JsonFiles:
    """JSON written a batch at a time, so that millions of records never exist as objects at once."""

    def __init__(self, out: Destination, stack: ExitStack) -> None:
        self._out, self._stack = out, stack
        self._files: dict[str, BinaryIO] = {}
        self._begun: set[str] = set()
        self._heads: dict[str, dict[str, Any]] = {}

    def add(self, name: str, records: Sequence[Any]) -> None:
        """Extend a JSON list, or JSON Lines if the name ends so. No file is made for no records."""
        if not records:
            return
        if name.endswith(".jsonl"):
            self._file(name, b"").write(msgspec.json.Encoder().encode_lines(records))
        else:
            self._extend(name, b"[", records)

    def add_coco(self, name: str, images: Sequence[Any], annotations: Sequence[Any], **shared: Any) -> None:
        """Extend a COCO file. `shared` are its other keys, as they stand at the end."""
        self._extend(name, b'{"annotations":[', annotations)
        head = self._heads.setdefault(name, {"info": {"description": "Exported by mircaps"}, "images": []})
        head["images"] += images
        head |= shared

    def close(self) -> None:
        for name, file in self._files.items():
            if name in self._heads:
                file.write(b"]," + msgspec.json.encode(self._heads[name])[1:] + b"\n")
            elif not name.endswith(".jsonl"):
                file.write(b"]\n")

    def _extend(self, name: str, start: bytes, records: Sequence[Any]) -> None:
        file = self._file(name, start)
        if records:
            file.writelines([b",\n" * (name in self._begun), memoryview(msgspec.json.encode(records))[1:-1]])
            self._begun.add(name)

    def _file(self, name: str, start: bytes) -> BinaryIO:
        if name not in self._files:
            self._files[name] = self._stack.enter_context(self._out.open(name))
            self._files[name].write(start)
        return self._files[name]


def as_text(text: str) -> str:
    """Text that no trainer takes for a control token. It keeps its length, so offsets into it hold."""
    if "<" not in text and "[" not in text:
        return text
    return _TAG_START.sub("\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}", text).replace("[SEG]", "(SEG)")
