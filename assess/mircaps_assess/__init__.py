"""Seeing and judging the data: the quality report, the viewer and the rating study."""

from typing import TYPE_CHECKING

from mircaps_core.lazy import lazy_names

if TYPE_CHECKING:
    from mircaps_assess.assessing import assess

__all__ = ["assess"]

# Loaded on first use, so that the viewer does not wait for the measuring code.
__getattr__, __dir__ = lazy_names(__name__)
