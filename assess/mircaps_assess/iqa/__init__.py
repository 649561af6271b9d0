"""NIQE, BRISQUE and PIQE, the three no-reference quality scores, from one pass over an image. Lower is better."""

from typing import NamedTuple

import numpy as np

from mircaps_assess.iqa import piqe
from mircaps_assess.iqa.coefficients import normalised, pad, redo_borders
from mircaps_assess.iqa.scene_statistics import NIQE_BLOCK, brisque_score, niqe_score
from mircaps_core.images.reading import Pixels


class QualityScores(NamedTuple):
    """NaN where a score is not defined: NIQE needs two blocks of 96 x 96 pixels with something in them."""

    niqe: float
    brisque: float
    piqe: float


def quality_scores(grey: Pixels) -> QualityScores:
    """The scores of a height x width image, such as `pixels.batch.grey_of` gives."""
    height, width = grey.shape
    padded = pad(grey, 0, (-height % piqe.BLOCK, -width % piqe.BLOCK), "symmetric")
    brightest = int(grey.max())
    # The three normalise the image alike except at its borders, so one array serves them in turn.
    if 0 < brightest < 255:
        piqe_score = piqe.score(normalised(piqe.stretched(padded, brightest), "edge"))
        coefficients = normalised(padded, "edge")
    else:
        coefficients = normalised(padded, "edge")
        piqe_score = piqe.score(coefficients)
    del padded
    brisque = brisque_score(grey, redo_borders(coefficients, grey, "constant"))
    blocks = grey[: height - height % NIQE_BLOCK, : width - width % NIQE_BLOCK]
    niqe = niqe_score(blocks, redo_borders(coefficients, blocks, "edge")) if blocks.size else np.nan
    return QualityScores(niqe, brisque, piqe_score)
