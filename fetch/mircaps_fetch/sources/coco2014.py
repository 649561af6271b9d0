"""COCO 2014: the four classes of the paper's Table 9, and a licence for each image."""

from collections.abc import Sequence

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.licences import UNKNOWN, spdx_id
from mircaps_core.report import Report
from mircaps_fetch.hosts import Http
from mircaps_fetch.labels.coco import read_coco
from mircaps_fetch.labels.model import Labelled
from mircaps_fetch.sources.declaration import Credits, Route, Source
from mircaps_fetch.sources.reading import files_like, unexpected_layout
from mircaps_fetch.tree import Member

_INSTANCES = "instances_*.json"


class _CreditedImage(msgspec.Struct, gc=False):
    file_name: str
    license: int | None = None
    flickr_url: str = ""


class _Licence(msgspec.Struct):
    id: int
    url: str = ""


class _Listing(msgspec.Struct):
    images: list[_CreditedImage]
    licenses: list[_Licence]


def read(members: Sequence[Member], report: Report) -> Labelled:
    if not files_like(members, _INSTANCES):
        raise unexpected_layout(f"{_INSTANCES} from annotations_trainval2014.zip", members)
    return read_coco(members, report)


def _files_with_credits(members: Sequence[Member]) -> list[Member]:
    """The caption files list the same images as the instance files, in a fifth of the bytes."""
    return files_like(members, "captions_*.json") or files_like(members, _INSTANCES)


def _read_credits(files: Sequence[Member]) -> dict[str, tuple[str, str]]:
    credits = {}
    for file in files:
        try:
            listing = msgspec.json.decode(file.text(), type=_Listing)
        except msgspec.DecodeError as error:
            raise MircapsError(f"{file.path} is not a COCO annotation file ({error}). Download it again.") from None
        licences: dict[int | None, str] = {licence.id: spdx_id(licence.url) for licence in listing.licenses}
        for image in listing.images:
            credits[image.file_name.rpartition(".")[0].lower()] = licences.get(image.license, UNKNOWN), image.flickr_url
    return credits


# images.cocodataset.org itself has no valid certificate.
_BUCKET = "https://s3.amazonaws.com/images.cocodataset.org"
_ANNOTATIONS = Http(
    f"{_BUCKET}/annotations/annotations_trainval2014.zip",
    size=252_872_794,
    checksum="sha256:031296bbc80c45a1d1f76bf9a90ead27e94e99ec629208449507a4917a3bf009",
)
_TRAIN = Http(
    f"{_BUCKET}/zips/train2014.zip",
    size=13_510_573_713,
    checksum="sha256:ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775",
)
_VAL = Http(
    f"{_BUCKET}/zips/val2014.zip",
    size=6_645_013_297,
    checksum="sha256:fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0",
)

SOURCE = Source(
    name="coco2014",
    routes=(Route((_ANNOTATIONS, _TRAIN, _VAL), in_part=True),),
    access="direct",
    size=2_300_000_000,
    archive_names=("train2014*", "val2014*", "annotations_trainval2014*", "instances_*2014*.json"),
    read=read,
    classes={name: name for name in ("bicycle", "motorcycle", "bus", "truck")},
    other_classes_dropped=True,
    label_files=(_INSTANCES,),
    credits=Credits(_ANNOTATIONS, _files_with_credits, _read_credits),
)
