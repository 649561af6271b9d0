"""The paper's own layout: `<N_Source>/images`, `labels` with the unified ids, and CSVs beside them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mircaps_core.categories import CATEGORIES
from mircaps_core.report import Report
from mircaps_fetch.labels import yolo
from mircaps_fetch.labels.model import Labelled, LabelledImage, ReadOptions
from mircaps_fetch.labels.pairing import images_in
from mircaps_fetch.tree import Member

UNIFIED_NAMES = {str(number): name for number, name in enumerate(CATEGORIES)}

_CAPTIONS = re.compile(r"\d+_.*_(global|region)_captions\.csv")
_OTHER_CSV = re.compile(r"\d+_.*\.csv")


class PaperTables(NamedTuple):
    """The CSVs in one source's directory."""

    captions: list[Member]
    region_captions: list[Member]
    metadata: list[Member]


def source_directories(members: Sequence[Member]) -> dict[str, PaperTables]:
    """The directories that hold a caption file named as in the paper."""
    found = {
        member.directory: PaperTables([], [], []) for member in members if _CAPTIONS.fullmatch(member.name.lower())
    }
    for member in members:
        if member.directory in found and _OTHER_CSV.fullmatch(name := member.name.lower()):
            level = _CAPTIONS.fullmatch(name)
            found[member.directory][2 if not level else level[1] == "region"].append(member)
    return found


def find(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return [file for own in source_directories(members).values() for kind in own for file in kind]


def read(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    """Each source directory is read by itself, and nothing outside them is: a dataset folder has crops too."""
    result = Labelled("paper", [], files=find(members, options))
    for directory in source_directories(members) or [""]:
        own = [member for member in members if member.path.startswith(directory and f"{directory}/")]
        if not yolo.label_files(own):
            result.images += map(LabelledImage, images_in(own))
            continue
        labelled = yolo.read_yolo(own, report, UNIFIED_NAMES)
        result.images += labelled.images
        result.files = [*result.files, *labelled.files]
    read = {image.member.path for image in result.images}
    for member in images_in(members):
        if member.path not in read and "crops" not in member.directory.split("/"):
            report.add("image dropped: outside the paper's layout", member.path)
    # The list of 15 is everyone's; only the boxes say what this source labels.
    result.classes = sorted({box.class_name for image in result.images for box in image.boxes or ()})
    return result
