"""Ingestion: images and their labels, from any reader, become a source's tables. `pipeline` has the steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mircaps_core.licences import UNKNOWN
from mircaps_fetch.tree import Member

BoxFrame = Literal["upright", "stored"]


@dataclass(frozen=True)
class SourceSpec:
    """How a source is ingested."""

    name: str
    # Tells one folder or archive of the source from another: each labels its own classes.
    input: str
    kind: Literal["paper", "user", "sample"] = "user"
    # Under `datasets/`. By default, the next free number and the name.
    folder: str | None = None
    domain: str | None = None
    # For images that bring none of their own.
    license: str = UNKNOWN
    attribution: str = ""
    # Class name (or YOLO id) to category, or to "" to drop the class.
    class_map: Mapping[str, str] = field(default_factory=dict)
    # What earlier commands mapped, by class name. Unlike `class_map`, it may name classes that this input lacks.
    earlier_map: Mapping[str, str] = field(default_factory=dict)
    # Whether classes that the map leaves out are kept, under a synonym's category or their own name.
    keep_unmapped: bool = True
    # The frame that boxes of EXIF-rotated images are in. None: the label files' image sizes decide.
    box_frame: BoxFrame | None = None
    box_origin: str = "source"
    hidden_bottom: int = 0
    # What to keep in the source's `reading`, for later commands.
    reading: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    # For the log.
    command: str = "fetch"
    # Whether new images take the `split` that they come with.
    keep_splits: bool = False
    # Whether the source becomes exactly this input, rather than gaining from it.
    replace: bool = False
    # Files of per-image facts, each with the path that its images start with.
    metadata: Sequence[tuple[Member, str]] = ()
    metadata_columns: Mapping[str, str] = field(default_factory=dict)
