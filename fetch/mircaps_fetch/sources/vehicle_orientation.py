"""Vehicle Orientation. The paper's archive is the simulator set of a 2022 challenge: 12 class ids, and no bus.

The owner's real photos have 15 ids. That list would turn the challenge's trucks into buses, its motorcycles into
trucks and its bicycles into motorcycles.
"""

import re
from collections.abc import Sequence

from mircaps_core.report import Report
from mircaps_fetch.hosts import Http
from mircaps_fetch.labels import yolo
from mircaps_fetch.labels.model import Labelled
from mircaps_fetch.sources.declaration import Route, Source
from mircaps_fetch.sources.reading import read_numbered
from mircaps_fetch.tree import Member

_SIDES = ("back", "side", "front")
_CHALLENGE = [f"{kind}_{side}" for kind in ("car", "truck", "motorcycle", "bicycle") for side in _SIDES]
_PHOTOS = [f"{kind}_{side}" for kind in ("car", "bus", "truck", "motorcycle", "bicycle") for side in _SIDES]
_PART_OF_THE_PHOTOS = re.compile(r"vehicle-orientation-[1-5]\b")


def read(members: Sequence[Member], report: Report) -> Labelled:
    photos = any(_PART_OF_THE_PHOTOS.search(member.directory) for member in members)
    if not photos and not yolo.find_class_names(members):
        report.notes.append(
            "The archive names no classes, so its 12 ids are read as car, truck, motorcycle and bicycle, three each. "
            "That order comes from an entrant of the challenge, not from its owner; look at a few crops."
        )
    labelled = read_numbered(members, report, _PHOTOS if photos else _CHALLENGE)
    for image in labelled.images:
        image.metadata = {"synthetic": not photos}
    return labelled


_CHALLENGE_SET = Http("https://bigdatacup.s3.ap-northeast-1.amazonaws.com/2022/VOD22/training-2.zip")
# Used only if the release's file names turn out to be these.
_PHOTOS_PART_2 = Http(
    "https://sekilab-students.s3.ap-northeast-1.amazonaws.com/2021/vehicle-orientation-dataset/"
    "vehicle-orientation-2.zip"
)

SOURCE = Source(
    name="vehicle_orientation",
    routes=(Route((_CHALLENGE_SET,), in_part=True), Route((_PHOTOS_PART_2,), in_part=True)),
    access="direct",
    size=None,
    archive_names=("training?2*", "vehicle-orientation*"),
    read=read,
    classes={name: name.partition("_")[0] for name in _PHOTOS},
)
