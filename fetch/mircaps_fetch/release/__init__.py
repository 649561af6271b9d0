"""The MIRCaps release: which images belong to each source, and their captions."""

from mircaps_fetch.release.paper import PaperRelease, ReleasePart
from mircaps_fetch.release.regions import BoxOrder, JoinSettings

__all__ = ["BoxOrder", "JoinSettings", "PaperRelease", "ReleasePart"]
