"""CUB-200-2011: tables joined on an image id, and one box an image as x, y, width, height from 0."""

from collections.abc import Sequence

from mircaps_core.report import Report
from mircaps_fetch.hosts import CALTECH_DATA, Invenio
from mircaps_fetch.labels.model import Labelled, LabelledImage
from mircaps_fetch.labels.pairing import MISSING_IMAGE, images_in
from mircaps_fetch.sources.declaration import Route, Source
from mircaps_fetch.sources.reading import NOT_LISTED, four_numbers, table
from mircaps_fetch.tree import Member


def read(members: Sequence[Member], report: Report) -> Labelled:
    ids = {path.rpartition("/")[2]: number for number, path in table(members, "images.txt").items()}
    boxes, class_ids = table(members, "bounding_boxes.txt"), table(members, "image_class_labels.txt")
    classes = table(members, "classes.txt")
    images = []
    for member in images_in(members):
        if (number := ids.pop(member.name, "")) not in boxes:
            images.append(LabelledImage(member, dropped=NOT_LISTED))
            continue
        box = four_numbers("bird", boxes[number])
        box.x2, box.y2 = box.x1 + box.x2, box.y1 + box.y2
        # `001.Black_footed_Albatross`
        species = classes.get(class_ids.get(number, ""), "").partition(".")[2].replace("_", " ")
        images.append(LabelledImage(member, [box], metadata={"species": species} if species else None))
    for name in ids:
        report.add(MISSING_IMAGE, name)
    return Labelled("cub", images, ["bird"])


_ARCHIVE = Invenio(
    CALTECH_DATA,
    "65de6-vp158",
    "CUB_200_2011.tgz",
    size=1_150_585_339,
    checksum="md5:97eceeb196236b17998738112f37df78",
)

SOURCE = Source(
    name="cub",
    routes=(Route((_ARCHIVE,)),),
    access="direct",
    size=_ARCHIVE.size,
    archive_names=("cub_200_2011*",),
    read=read,
    classes={"bird": "bird"},
)
