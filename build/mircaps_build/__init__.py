"""Model engines, and the stages that run on them."""

import os
from typing import TYPE_CHECKING

from mircaps_core.lazy import lazy_names

if TYPE_CHECKING:
    from mircaps_build.captioning.run import caption
    from mircaps_build.captioning.sets import use_caption_set
    from mircaps_build.grounding.run import ground
    from mircaps_build.runs.models import ModelOptions

__all__ = ["ModelOptions", "caption", "ground", "use_caption_set"]

# Otherwise transformers would fetch compiled layers from the Hub and run them. Every model loader imports this package.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

# Loaded on first use, so that the engines can be used without the dataset folder's libraries.
__getattr__, __dir__ = lazy_names(__name__)
