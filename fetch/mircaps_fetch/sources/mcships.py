"""McShips, the lite release: Pascal VOC. Its class `aircraft` is an aircraft carrier."""

from collections.abc import Sequence

from mircaps_core.report import Report
from mircaps_fetch.hosts import DriveFile
from mircaps_fetch.labels import voc
from mircaps_fetch.labels.model import Labelled
from mircaps_fetch.sources.declaration import Route, Source
from mircaps_fetch.sources.reading import unexpected_layout
from mircaps_fetch.tree import Member

_SHIP_TYPES = {"civilianship": "civilian ship"} | dict.fromkeys(
    ("warship", "aircraft", "submarines", "destroyer"), "warship"
)


def read(members: Sequence[Member], report: Report) -> Labelled:
    if not voc.label_files(members):
        raise unexpected_layout("Pascal VOC files (Annotations/*.xml)", members)
    labelled = voc.read_voc(members, report)
    for image in labelled.images:
        # Its other users take the size from the image, not from the XML.
        image.declared_size = None
        if types := {_SHIP_TYPES.get(box.class_name.lower(), "") for box in image.boxes or ()} - {""}:
            image.metadata = {"ship_type": " and ".join(sorted(types))}
    return labelled


SOURCE = Source(
    name="mcships",
    routes=(Route((DriveFile("1udewXbHCS9WKM-MPpWqouUUGs6Vx5iWf", "Mcship_database_lite.zip"),)),),
    access="Google Drive",
    size=None,
    archive_names=("mcship*",),
    read=read,
    classes=dict.fromkeys(_SHIP_TYPES, "watercraft"),
    label_files=("*.xml",),
)
