"""FGVC-Aircraft: one box an image, as corners that count from 1."""

from collections.abc import Sequence

from mircaps_core.report import Report
from mircaps_fetch.hosts import Http
from mircaps_fetch.labels.model import Labelled, LabelledImage
from mircaps_fetch.labels.pairing import MISSING_IMAGE, images_in
from mircaps_fetch.sources.declaration import Route, Source
from mircaps_fetch.sources.reading import NOT_LISTED, four_numbers, table
from mircaps_fetch.tree import Member


def read(members: Sequence[Member], report: Report) -> Labelled:
    boxes = table(members, "images_box.txt")
    labels = {
        kind: table(members, f"images_{kind}_*.txt", required=False) for kind in ("manufacturer", "family", "variant")
    }
    images = []
    for member in images_in(members):
        if member.stem not in boxes:
            images.append(LabelledImage(member, dropped=NOT_LISTED))
            continue
        box = four_numbers("aircraft", boxes.pop(member.stem))
        # The maximum is inclusive, so it stays. A few minimums are 0 all the same, and get clipped.
        box.x1, box.y1 = box.x1 - 1, box.y1 - 1
        facts = {kind: names[member.stem] for kind, names in labels.items() if member.stem in names}
        if "manufacturer" in facts and "variant" in facts:
            facts["model"] = f"{facts['manufacturer']} {facts['variant'].removeprefix(facts['manufacturer']).strip()}"
        images.append(LabelledImage(member, [box], metadata=facts))
    for stem in boxes:
        report.add(MISSING_IMAGE, stem)
    return Labelled("fgvc", images, ["aircraft"])


_ARCHIVE = Http(
    "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
    # What people get. Oxford's own checksum page shows another.
    checksum="md5:d4acdd33327262359767eeaa97a4f732",
)

SOURCE = Source(
    name="fgvc_aircraft",
    routes=(Route((_ARCHIVE,)),),
    access="direct",
    size=2_753_340_328,
    archive_names=("fgvc-aircraft*",),
    read=read,
    classes={"aircraft": "aircraft"},
    hidden_bottom=20,
    # The paper's Table 9 gives aircraft the id 0, which is person.
    confusions=({"person": "aircraft"},),
)
