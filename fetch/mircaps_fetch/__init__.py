"""Bringing images, labels and captions into the dataset folder."""

from typing import TYPE_CHECKING

from mircaps_core.lazy import lazy_names

if TYPE_CHECKING:
    from mircaps_fetch.adding import add, add_captions
    from mircaps_fetch.fetch_run import fetch
    from mircaps_fetch.fetching.listing import check_sources, list_sources
    from mircaps_fetch.fetching.outcome import FetchIncomplete

__all__ = ["FetchIncomplete", "add", "add_captions", "check_sources", "fetch", "list_sources"]

# Loaded on first use, so that `add` does not wait for the network libraries.
__getattr__, __dir__ = lazy_names(__name__)
