"""`manifest.json`: which files make up the dataset right now. Replacing it is what commits a change."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from mircaps_core.categories import CATEGORIES

FORMAT_VERSION = 2

CaptionUse = Literal["replace", "fill", "off"]


class StoredFile(msgspec.Struct, frozen=True, gc=False):
    """A Parquet file, named after its content and never changed."""

    path: str
    sha256: str
    rows: int


class Shard(msgspec.Struct, frozen=True, gc=False):
    config: str
    split: str
    file: StoredFile


class ChunkPlace(msgspec.Struct, frozen=True):
    """Where a chunk's rows lie in the store, so that it can be read without the rest."""

    first_id: str
    # Its start and end in the tables `images`, `boxes` and `captions`.
    rows: dict[str, tuple[int, int]]
    # For each kind of generated result: the numbers of the parts that speak of its images.
    parts: dict[str, list[int]]


class SourceEntry(msgspec.Struct):
    domain: str = "general"
    # "paper": one of the 13. "sample": the demo's, which never stands beside another source.
    kind: Literal["paper", "user", "sample"] = "user"
    # The categories that each folder or archive added to this source labels.
    inputs: dict[str, list[str]] = {}
    # The options that `add` was given: for the source, for each input, and for each caption file.
    reading: dict[str, dict[str, Any]] = {}
    tables: dict[str, StoredFile] = {}
    chunks: list[ChunkPlace] = []
    # Each chunk's shards, by a digest of its imported and generated rows, `-`, and a digest of its edits.
    shards: dict[str, list[Shard]] = {}
    leaks: int = 0
    # What `chunks`, the shards and the sidecar files were last made from.
    chunked: str = ""
    packed: str = ""
    packed_edits: StoredFile | None = None
    laid_out: str = ""
    # Where each chunk's rows start and end in the CSVs of captions.
    csv_ranges: dict[str, list[tuple[int, int]]] = {}
    # Whatever the command that brought the source wants to remember.
    facts: dict[str, Any] = {}

    @property
    def imported(self) -> list[StoredFile | None]:
        """The tables that hold what the source brought."""
        return [self.tables.get(name) for name in ("images", "boxes", "captions", "unmatched")]


class CaptionSet(msgspec.Struct):
    """Generated captions. They outlive the sources that they describe."""

    origin: str
    settings: dict[str, Any] = {}
    parts: list[StoredFile] = []
    # Where the set shows: in place of a source's other captions, or only for the images and boxes that have none.
    # "default" is what nobody chose: it shows as "fill" does, but `caption` describes everything.
    use: dict[str, CaptionUse | Literal["default"]] = {}
    # A source's sets are applied in the order in which they were chosen for it.
    order: dict[str, int] = {}


class GroundingEntry(msgspec.Struct):
    """What `mircaps ground` made (see `grounding`). It outlives the sources that it describes."""

    parts: dict[str, list[StoredFile]] = {}
    # The settings of each stage, for every run that had work to do. Results name their run by its place here.
    runs: list[dict[str, Any]] = []
    # The run in which each unfinished `--redo` began, by a digest of its options, so that it can resume.
    redoing: dict[str, int] = {}

    @property
    def files(self) -> list[StoredFile]:
        return [part for parts in self.parts.values() for part in parts]


class Commit(msgspec.Struct, frozen=True):
    """One change to the dataset, as `mircaps log` lists it."""

    number: int = 0
    time: str = ""  # UTC, as in 2027-01-02T16:48:36Z
    command: str = ""
    summary: str = ""
    # A takedown or a purge, which `undo` does not take back.
    final: bool = False

    def __str__(self) -> str:
        return f"{self.number:>4}  {self.time}  {self.command}\n      {self.summary}".rstrip()


class Manifest(msgspec.Struct):
    mircaps_format_version: int = FORMAT_VERSION
    # Where the folder was when its shards were written: they hold absolute paths.
    root: str = ""
    # The name under `datasets/` of every source that was ever begun, so that `clean` can find what it left.
    folders: dict[str, str] = {}
    sources: dict[str, SourceEntry] = {}
    # By source, present or removed: its `schemas.LASTING_TABLES`.
    lasting: dict[str, dict[str, StoredFile]] = {}
    caption_sets: dict[str, CaptionSet] = {}
    grounding: GroundingEntry = msgspec.field(default_factory=GroundingEntry)
    # Generated parts that `undo` took out of the rows. They cost too much to delete, so the next run takes them back.
    undone: dict[str, list[StoredFile]] = {}
    # The classes beyond the paper's 15, in the order of their arrival. None ever leaves, so each keeps its id.
    classes: list[str] = []
    # A digest of what the sources' `leaking` tables were made from.
    leaks_from: str = ""
    last: Commit = Commit()
    # What `undo` would take back.
    undoable: Commit | None = None

    @property
    def labelled_categories(self) -> set[str]:
        return {name for entry in self.sources.values() for own in entry.inputs.values() for name in own}

    @property
    def is_demo(self) -> bool:
        return any(entry.kind == "sample" for entry in self.sources.values())

    @property
    def class_names(self) -> list[str]:
        """Every class, at the place of its id."""
        return [*CATEGORIES, *self.classes]

    @property
    def generated(self) -> dict[str, list[StoredFile]]:
        """The parts of each kind of generated result, by its directory under `generated/`."""
        sets = {f"captions/{name}": each.parts for name, each in self.caption_sets.items()}
        return sets | {f"grounding/{kind}": parts for kind, parts in self.grounding.parts.items()}

    @property
    def lasting_files(self) -> list[StoredFile]:
        """What outlives the sources: generated results, edits, and the ids of what has left."""
        generated = [part for parts in (*self.generated.values(), *self.undone.values()) for part in parts]
        return generated + [table for tables in self.lasting.values() for table in tables.values()]

    def add_classes(self, names: set[str]) -> None:
        self.classes += sorted(names.difference(self.class_names))

    def edits(self, source: str) -> StoredFile | None:
        return self.lasting.get(source, {}).get("edits")

    def set_edits(self, tables: Mapping[str, StoredFile | None]) -> None:
        for source, table in tables.items():
            self.lasting.setdefault(source, {}).pop("edits", None)
            self.lasting[source] |= {"edits": table} if table else {}

    def shards(self, config: str) -> list[tuple[str, Shard]]:
        """The config's shards with their sources, in row order."""
        return [
            (name, shard)
            for name, entry in sorted(self.sources.items())
            for shards in entry.shards.values()
            for shard in shards
            if shard.config == config
        ]

    def row_counts(self, config: str, source: str | None = None) -> dict[str, int]:
        """Rows by split."""
        counts: dict[str, int] = {}
        for name, shard in self.shards(config):
            if source in (None, name):
                counts[shard.split] = counts.get(shard.split, 0) + shard.file.rows
        return counts


def manifest_from(content: dict[str, Any]) -> Manifest:
    """From the JSON of any format version. Version 1 keeps its number until its shards are packed anew."""
    is_first = content["mircaps_format_version"] == 1
    for each in content.get("caption_sets", {}).values() if is_first else ():
        each["use"] = {source: "default" if use == "alone" else use for source, use in each["use"].items()}
    manifest = msgspec.convert(content, Manifest)
    if is_first:
        manifest.add_classes(manifest.labelled_categories)
    return manifest


def adopt_edits(ours: Manifest, base: Manifest, theirs: Manifest) -> None:
    """Bring into `ours` what was committed beside it since both were `base`. That can only be people's edits."""
    ours.set_edits({name: theirs.edits(name) for name in theirs.lasting if base.edits(name) == ours.edits(name)})
    ours.classes = list(dict.fromkeys([*theirs.classes, *ours.classes]))
    ours.last, ours.undoable, ours.leaks_from = theirs.last, theirs.undoable, ""
    for source in ours.sources.keys() & theirs.sources.keys() & base.sources.keys():
        own, then, now = ours.sources[source], base.sources[source], theirs.sources[source]
        keep_sidecars(own, now)
        # Shards go with the list of their crops. Where that has changed here, the edits are packed again.
        if own.tables.get("crops") == then.tables.get("crops"):
            own.tables |= {name: stored for name, stored in now.tables.items() if name == "crops"}
            own.shards, own.packed, own.packed_edits = now.shards, now.packed, now.packed_edits


def keep_sidecars(entry: SourceEntry, current: SourceEntry) -> None:
    """Labels and CSVs are changed in place, so only the `current` entry knows what they hold."""
    entry.tables.pop("layout", None)
    entry.tables |= {name: stored for name, stored in current.tables.items() if name == "layout"}
    entry.laid_out, entry.csv_ranges = current.laid_out, current.csv_ranges
