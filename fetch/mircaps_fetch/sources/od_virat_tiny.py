"""OD-VIRAT-Tiny: a COCO file for each split. Class ids differ between the files, and frame numbers may repeat."""

import re
from collections.abc import Sequence

from mircaps_core.report import Report
from mircaps_fetch.hosts import DriveFolder
from mircaps_fetch.labels.coco import read_coco
from mircaps_fetch.labels.model import Labelled
from mircaps_fetch.labels.pairing import images_in
from mircaps_fetch.sources.declaration import Route, Source
from mircaps_fetch.sources.reading import unexpected_layout
from mircaps_fetch.tree import Member

_SPLITS = ("train", "val", "test")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


def read(members: Sequence[Member], report: Report) -> Labelled:
    """All three splits are required: with one missing, a frame number that repeats would pass for unique."""
    result = Labelled("coco", [])
    for split in _SPLITS:
        own = [member for member in members if _SPLIT_WORD.findall(member.path.lower())[-1:] == [split]]
        labelled = read_coco(own, report) if images_in(own) else None
        if not labelled or not labelled.classes:
            raise unexpected_layout(f"the frames and the annotation file of the {split} split", members)
        for image in labelled.images:
            # The same path however the archives wrap it, because ids of namesakes are made from it.
            image.member = image.member._replace(path=f"{split}/{image.member.name}")
        result.images += labelled.images
        result.classes += [name for name in labelled.classes if name not in result.classes]
    return result


SOURCE = Source(
    name="od_virat_tiny",
    routes=(Route((DriveFolder("1MqVKIfS_RimUVVin1UHk_uwPmex5vid7", at_least=2),)),),
    access="Google Drive",
    size=None,
    archive_names=("*virat*", "json_anntations*"),
    read=read,
    classes={
        "Person": "person",
        "Car": "car",
        "Vehicle": "vehicle",
        "Bike/Bicycle": "bicycle",
        "Carrying_object": "",
    },
    label_files=("*.json",),
    renamings=(
        lambda member: f"od_virat_tiny_{member.name}",
        lambda member: f"od_virat_tiny_{member.directory}_{member.name}",
    ),
    numbered=True,
)
