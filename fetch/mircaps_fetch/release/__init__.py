"""The MIRCaps release: which images belong to each source, and their captions."""

from mircaps_fetch.release.paper import Part, Release
from mircaps_fetch.release.settings import BoxOrder, JoinSettings

__all__ = ["BoxOrder", "JoinSettings", "Part", "Release"]
