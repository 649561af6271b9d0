"""CrowdHuman: a JSON record a line, each entry with a full-body box and a head box."""

from collections.abc import Iterator, Sequence

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.hosts import DriveFile, Hub
from mircaps_fetch.labels.model import CROWD, Box, Labelled, LabelledImage
from mircaps_fetch.labels.pairing import MISSING_IMAGE, images_in
from mircaps_fetch.sources.declaration import Route, Source
from mircaps_fetch.sources.reading import NOT_LISTED, files_like, unexpected_layout
from mircaps_fetch.tree import Member

_IGNORED = "box dropped: the source says to ignore it"


class _Flags(msgspec.Struct, gc=False, frozen=True):
    ignore: int = 0


class _Entry(msgspec.Struct, gc=False):
    tag: str
    fbox: tuple[float, float, float, float]
    hbox: tuple[float, float, float, float]
    extra: _Flags = _Flags()
    head_attr: _Flags = _Flags()


class _OdgtLine(msgspec.Struct, gc=False):
    ID: str
    gtboxes: list[_Entry]


def read(members: Sequence[Member], report: Report) -> Labelled:
    files = files_like(members, "*.odgt")
    if not files:
        raise unexpected_layout("annotation_train.odgt and annotation_val.odgt", members)
    boxes = {record.ID: list(_boxes(record)) for file in files for record in _records(file)}
    images = [
        LabelledImage(member, boxes[member.stem]) if member.stem in boxes else LabelledImage(member, dropped=NOT_LISTED)
        for member in images_in(members)
    ]
    for stem in sorted(boxes.keys() - {image.member.stem for image in images}):
        report.add(MISSING_IMAGE, stem)
    return Labelled("odgt", images, ["person", "head"])


def _records(file: Member) -> Iterator[_OdgtLine]:
    decode = msgspec.json.Decoder(_OdgtLine).decode
    for number, line in enumerate(file.text().splitlines(), 1):
        try:
            if line.strip():
                yield decode(line)
        except msgspec.DecodeError as error:
            raise MircapsError(
                f"{file.path}, line {number}, is not a CrowdHuman record ({error}). Download the file again."
            ) from None


def _boxes(record: _OdgtLine) -> Iterator[Box]:
    for entry in record.gtboxes:
        # A `mask` entry marks a crowd or a reflection. Its hbox repeats its fbox and has no flag, yet is no head.
        body = CROWD if entry.tag != "person" else _IGNORED if entry.extra.ignore else ""
        head = body or (_IGNORED if entry.head_attr.ignore else "")
        for name, (x, y, width, height), dropped in (("person", entry.fbox, body), ("head", entry.hbox, head)):
            yield Box(name, x, y, x + width, y + height, dropped)


# The hashes come from users of the dataset. The Hub lists its own.
_ON_DRIVE = (
    DriveFile(
        "134QOvaatwKdy0iIeNqA_p-xkAhkV4F8Y",
        "CrowdHuman_train01.zip",
        checksum="sha256:7ba340163cff0f2446027af95dc96bcb9c66be18506eabb57822c400a7efd3b8",
    ),
    DriveFile(
        "17evzPh7gc1JBNvnW1ENXLy5Kr4Q_Nnla",
        "CrowdHuman_train02.zip",
        checksum="sha256:d9ecfb43eaf8381ddd4d1ff4e9a0877b694dbfba7a7a33ed3966ee2c2a628663",
    ),
    DriveFile(
        "1tdp0UCgxrqy1B6p8LkR-Iy0aIJ8l4fJW",
        "CrowdHuman_train03.zip",
        checksum="sha256:9cac171914c4f5c7371e3d42d20b50858caa1602811ae573aa35bbfe672dc29f",
    ),
    DriveFile(
        "18jFI789CoHTppQ7vmRSFEdnGaSQZ4YzO",
        "CrowdHuman_val.zip",
        checksum="sha256:c0ab99bb80ac162cd3efdf94a1a6100c4f059a61d69596412c6b44ebc20d1363",
    ),
    DriveFile("1UUTea5mYqvlUObsC1Z8CFldHJAtLtMX3", "annotation_train.odgt"),
    DriveFile(
        "10WIRwu8ju8GRLuCkZ_vT6hnNxs5ptwoL",
        "annotation_val.odgt",
        checksum="sha256:be422c79a190ff7e30fe5cbd74cbf45a2dadda6c5af58c6ec11a038ba2993c04",
    ),
)

SOURCE = Source(
    name="crowdhuman",
    routes=(Route((Hub("sshao0516/CrowdHuman", tuple(file.name for file in _ON_DRIVE)),)), Route(_ON_DRIVE)),
    access="Hub, maybe a login",
    size=11_000_000_000,
    archive_names=("crowdhuman*", "*.odgt"),
    read=read,
    classes={"person": "person", "head": "head"},
    label_files=("*.odgt",),
    renamings=(lambda member: member.name.replace(",", "_"),),
)
