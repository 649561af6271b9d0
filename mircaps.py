"""MIRCaps for Python: `load_dataset`, its `datasets` builder `MIRCaps`, and each command as a function.

    import mircaps

    mircaps.add("harbour.zip", "harbour", captions="captions.csv")
    regions = mircaps.load_dataset("region", "train", categories="watercraft")

A name is imported when it is first used, so nothing waits for `datasets` or torch unless it needs them.
"""

from typing import TYPE_CHECKING

from mircaps_core.errors import MircapsError
from mircaps_core.lazy import lazy_names

if TYPE_CHECKING:
    from mircaps_assess import assess
    from mircaps_assess.evaluation import evaluate
    from mircaps_assess.review.reviewing import review
    from mircaps_assess.view import view
    from mircaps_build import caption, ground
    from mircaps_build.captioning.recipe import recipe
    from mircaps_build.captioning.sets import sets
    from mircaps_build.train import train
    from mircaps_card import publish
    from mircaps_card.exports import export
    from mircaps_cli.demo import demo
    from mircaps_core import masks, spans
    from mircaps_core.chosen import Filters
    from mircaps_core.folder.clean import clean, remove
    from mircaps_core.folder.editing import edit
    from mircaps_core.folder.history import log, undo
    from mircaps_core.folder.takedown import exclude
    from mircaps_core.folder.verify import verify
    from mircaps_core.images.drawing import show
    from mircaps_core.images.duplicates.files import find_duplicates
    from mircaps_core.loading import MIRCaps, load_dataset
    from mircaps_fetch import FetchIncomplete, add, fetch
    from mircaps_fetch.fetching.listing import sources
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "FetchIncomplete",
    "Filters",
    "MIRCaps",
    "MircapsError",
    "add",
    "assess",
    "caption",
    "clean",
    "demo",
    "edit",
    "evaluate",
    "exclude",
    "export",
    "fetch",
    "find_duplicates",
    "ground",
    "load_dataset",
    "log",
    "masks",
    "publish",
    "recipe",
    "remove",
    "review",
    "sets",
    "show",
    "sources",
    "spans",
    "train",
    "undo",
    "verify",
    "view",
]
