"""`mircaps view --html`: the viewer with a sample of images inside it, as one file."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack
from urllib.parse import urlencode

import numpy as np

from mircaps_assess.view.cards import (
    PAGE_SIZES,
    caption_sets,
    captions_by_id,
    card_of,
    details_of,
    outline,
    sets_to_compare,
)
from mircaps_assess.view.following import LiveIndex
from mircaps_assess.view.grid import GridQuery, Shown
from mircaps_assess.view.index import FolderIndex
from mircaps_assess.view.pages import assemble
from mircaps_assess.view.pixels import as_jpeg
from mircaps_assess.view.server import Refused
from mircaps_core.arguments import File, FilterKeywords, with_keywords
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.locks import replace_output
from mircaps_core.folder.packing import rows_of_images
from mircaps_core.folder.restrictions import are_restricted
from mircaps_core.folder.store import Folder, Root
from mircaps_core.images.drawing import PALETTE
from mircaps_core.outputs import refuse_foreign
from mircaps_core.parallel import in_parallel
from mircaps_core.printable import Printable, counted
from mircaps_core.text.nouns import IRREGULAR_PLURALS

MOST_IMAGES = 1000

_SIDE, _QUALITY = 1024, 82
_MARK = b'<title>mircaps</title>\n<link rel="icon" href="data:,">'
# The pixels are in the page. Without the time and place of their files, equal data gives an equal page.
_NO_VERSION = {"version": ""}
_REMEDY = "State their licence with `mircaps add --license`, or for a file that you keep, add --include-restricted."


@dataclass(frozen=True)
class SavedSample(Printable):
    path: Path
    images: int
    # How many images passed the filters, and how many of those could not be drawn from, being restricted.
    matching: int
    withheld: int
    # The ids of those whose file is missing or damaged. They are in the page, without their pixels.
    unreadable: list[str]

    def lines(self) -> Iterator[str]:
        yield f"Saved {self.images:,} of {counted(self.matching, 'image')} in {self.path}"
        if self.withheld:
            yield f"Left out of the draw, having no open licence: {self.withheld:,}. {_REMEDY}"
        if self.unreadable:
            yield f"Saved without their pixels, which cannot be read: {len(self.unreadable):,}. Run: mircaps verify"


def viewer_page(folder: Folder, source_script: str, notice: str, data: dict[str, Any]) -> str:
    """`source_script` tells the page where its images come from."""
    notice = " · ".join(filter(None, ["model-labelled demo sample" * folder.manifest.is_demo, notice]))
    data = {"name": folder.root.name, "notice": notice, "palette": PALETTE, "pageSizes": PAGE_SIZES, **data}
    scripts = [source_script, "stage.js", "details.js", "cards.js", "filters.js", "editing.js", "viewer.js"]
    return assemble("mircaps_assess.view", "viewer.html", ["viewer.css"], scripts, data)


@with_keywords
def save_html(
    path: File,
    root: Root = None,
    *,
    sample: int = 60,
    seed: int = 0,
    search: str = "",
    compare: Sequence[str] | None = None,
    include_restricted: bool = False,
    **chosen: Unpack[FilterKeywords],
) -> SavedSample:
    """What `view(html=path)` does.

    Args:
    """
    check_number("--sample", sample, least=1, most=MOST_IMAGES)
    check_number("--seed", seed, least=0)
    target = Path(path).expanduser().resolve()
    refuse_foreign(target, _MARK)
    folder = open_folder(root)
    sides = sets_to_compare(folder, compare)
    index = LiveIndex(folder, Filters(root, **chosen)).current()
    if not (matching := Shown(index, GridQuery(search=search)).chosen if search else index.alive).any():
        raise MircapsError("No image passes all of the filters, so nothing was saved. Leave some out.")
    allowed = matching if include_restricted else matching & ~are_restricted(folder, index.ids)
    if not allowed.any():
        raise MircapsError(
            f"Saved pages get passed on, and no chosen image has an open licence, so nothing was saved. {_REMEDY}"
        )
    by_id = np.argsort(index.ranks_by_id)
    drawn = np.random.default_rng(seed).permutation(by_id[allowed[by_id]])[:sample]
    image_ids, own = index.ids.take(drawn).to_pylist(), index.of_images(drawn)
    entries = _Entries(own)
    saved = list(in_parallel(entries.of_image, image_ids, "saving images"))
    data = {
        "entries": saved,
        "outlines": {"images": outline(entries.images), "regions": outline(entries.regions)},
        "plurals": IRREGULAR_PLURALS,
        "start": urlencode(sides),
        "sets": [each for each in caption_sets(folder) if each[0] in sides.values()],
        "compared": {name: captions_by_id(own, rows_of_images(folder, image_ids, name)) for name in sides.values()},
    }
    notice = f"a sample from {counted(int(matching.sum()), 'image')}"
    replace_output(target, [viewer_page(folder, "saved.js", notice, data).encode()])
    unreadable = [entry["card"]["id"] for entry in saved if not entry["url"]]
    return SavedSample(target, len(saved), int(matching.sum()), int((matching & ~allowed).sum()), unreadable)


class _Entries:
    """All that the page needs to answer for itself."""

    def __init__(self, index: FolderIndex) -> None:
        self._index, kinds = index, index.score_kinds
        self.images, self.regions = (Shown(index, GridQuery(regions)) for regions in (False, True))
        self._by_score = {
            regions: {kind: Shown(index, GridQuery(regions, score=kind, order="lowest")) for kind in kinds}
            for regions in (False, True)
        }

    def of_image(self, image_id: str) -> dict[str, Any]:
        index = self._index
        place, number = index.find(image_id), index.image_number(image_id) or 0
        try:
            jpeg = as_jpeg(index.folder, place.part.paths[place.image].as_py(), _SIDE, _QUALITY)
            url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        except Refused:
            url = ""
        regions = [each for each in range(*index.first_object[number : number + 2]) if self.regions.alive[each]]
        details = details_of(index, place)
        return self._entry(self.images, number) | {
            "details": details | _NO_VERSION | {"duplicates": [each | _NO_VERSION for each in details["duplicates"]]},
            "url": url,
            "regions": [self._entry(self.regions, region) for region in regions],
        }

    def _entry(self, shown: Shown, item: int) -> dict[str, Any]:
        cards = {
            kind: card_of(each, item) for kind, each in self._by_score[shown.regions].items() if each.score == kind
        }
        return {
            "card": card_of(shown, item) | _NO_VERSION,
            "facets": shown.values_of(item),
            "scored": {
                kind: {name: card[name] for name in ("score", "caption", "opens")}
                for kind, card in cards.items()
                if card["score"] is not None
            },
        }
