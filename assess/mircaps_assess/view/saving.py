"""`mircaps view --html`: the viewer with a sample of images inside it, as one file."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mircaps_assess.view.details import details_of
from mircaps_assess.view.grid import GridFilters, Shown, outline, path_of
from mircaps_assess.view.index import ImageIndex
from mircaps_assess.view.pixels import as_jpeg
from mircaps_assess.view.server import Refused
from mircaps_assess.view.viewer import viewer_page
from mircaps_core.arguments import one_or_many
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.locks import replace_output
from mircaps_core.folder.restrictions import are_restricted
from mircaps_core.folder.store import Root
from mircaps_core.parallel import in_parallel
from mircaps_core.selection import Names

MOST_IMAGES = 1000

_SIDE, _QUALITY = 1024, 82


@dataclass(frozen=True)
class SavedSample:
    path: Path
    images: int
    # How many images passed the filters, and how many of those could not be drawn from, being restricted.
    matching: int
    withheld: int
    # The ids of those whose file is missing or damaged. They are in the page, without their pixels.
    unreadable: list[str]


def save_html(
    path: str | os.PathLike[str],
    root: Root = None,
    *,
    sample: int = 60,
    seed: int = 0,
    sources: Names = None,
    splits: Names = None,
    categories: Names = None,
    domain: Names = None,
    license: Names = None,
    search: str = "",
    include_restricted: bool = False,
) -> SavedSample:
    """Write a random sample of the chosen images as one HTML file that needs no server.

    Args:
        path: The file to write.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        sample: How many images, up to 1,000.
        seed: Chooses them.
        sources: Keep the images of these sources.
        splits: Of these splits.
        categories: That have one of these categories.
        domain: `general` or `cctv`.
        license: `commercial`, or SPDX ids.
        search: That have a caption with these words.
        include_restricted: Also draw from images that may not be passed on.
    """
    check_number("--sample", sample, least=1, most=MOST_IMAGES)
    check_number("--seed", seed, least=0)
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise MircapsError(f"{target} is a folder. Give the name of a file, such as sample.html.")
    index = ImageIndex(open_folder(root))
    selection = Filters(sources=sources, categories=categories, domain=domain, license=license)
    facets = {
        "source": selection.sources or (),
        "split": one_or_many(splits),
        "category": selection.categories or (),
        "domain": selection.domain or (),
        "license": selection.license or (),
    }
    for name, wanted in facets.items():
        if absent := set(wanted).difference(known := index.facets[name].names):
            raise MircapsError(f"No image has the {name} {min(absent)!r}. Choose from: {', '.join(sorted(known))}.")
    found = Shown(index, GridFilters(facets, search))
    if not (matching := found.chosen()).any():
        raise MircapsError("No image passes all of the filters, so nothing was saved. Leave some out.")
    # As for publishing, except that users may save their own images for which they stated no licence.
    allowed = matching if include_restricted else matching & ~are_restricted(index.folder, index.ids, unstated=False)
    if not allowed.any():
        raise MircapsError(
            "Every chosen image is restricted, and a saved page is easily passed on, so nothing was saved. "
            "For a file that you keep to yourself, add --include-restricted."
        )
    drawn = np.random.default_rng(seed).permutation(index.by_id[allowed[index.by_id]])[:sample].tolist()
    plain = Shown(index, GridFilters())
    entries = list(in_parallel(lambda image: _entry(index, plain, image), drawn, "saving images"))
    page = viewer_page(index.folder, "saved.js", outline(index) | {"entries": entries})
    replace_output(target, [page.encode()])
    unreadable = [entry["card"]["image_id"] for entry in entries if not entry["url"]]
    return SavedSample(target, len(entries), int(matching.sum()), int((matching & ~allowed).sum()), unreadable)


def _entry(index: ImageIndex, found: Shown, image: int) -> dict[str, Any]:
    try:
        jpeg = as_jpeg(index.folder, path_of(index, image), _SIDE, _QUALITY)
        url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    except Refused:
        url = ""
    return {
        "card": found.card(image),
        "details": details_of(index, image),
        "url": url,
        "facets": {
            name: [facet.names[code] for code in facet.codes[facet.images == image]]
            for name, facet in index.facets.items()
        },
        "scores": {name: float(scores[image]) for name, scores in index.scores.items()},
    }
