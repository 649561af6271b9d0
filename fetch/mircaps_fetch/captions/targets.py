"""What captions can be joined to."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mircaps_core.columns import Indices
from mircaps_fetch.captions.names import ImageNames
from mircaps_fetch.intake.label_rows import LabelRows


@dataclass(frozen=True)
class Targets:
    """Images are numbered as the reader listed them, dropped ones included."""

    names: ImageNames
    rows: LabelRows
    # Upright width and height.
    frames: NDArray[np.float64]
    # The image that stands for each: itself, the copy that was kept, or -1.
    keeper: Indices
