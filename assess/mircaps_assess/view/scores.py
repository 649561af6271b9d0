"""An image's score, for filtering and ordering, is the lowest among its own captions and its regions'."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mircaps_assess.report.outputs import CLIP_SCORES
from mircaps_core.assessment import assessment_dir, read_assessment
from mircaps_core.columns import Indices, numbers, positions
from mircaps_core.folder.store import Folder

# NaN for an image without one.
Scores = NDArray[np.float64]

TITLES = {"clip": "CLIPScore", "caption": "Caption score"}


def lowest_scores(scores: NDArray[np.float32], images: Indices, image_count: int) -> Scores:
    """Rounded as the page shows them, so that a bound typed from the page includes the image."""
    lowest, scored = np.full(image_count, np.inf), np.isfinite(scores)
    np.minimum.at(lowest, images[scored], scores[scored].astype(np.float64))
    return np.where(np.isinf(lowest), np.nan, lowest.round(2))


def clip_scores(folder: Folder, ids: pa.Array) -> Scores | None:
    """What `mircaps assess` measured, unless the rows have changed since."""
    path = assessment_dir(folder) / CLIP_SCORES
    if not path.is_file() or read_assessment(folder) is None:
        return None
    with pq.ParquetFile(path) as file:
        scored = file.read(["image_id", "score"])
    return lowest_scores(numbers(scored["score"]), positions(scored["image_id"], ids), len(ids))


def clip_scores_of(folder: Folder, image_id: str) -> dict[tuple[str | None, str], float]:
    """One image's, by region id and caption. They hold for as long as the caption does."""
    with pq.ParquetFile(assessment_dir(folder) / CLIP_SCORES) as file:
        column, found = file.schema_arrow.get_field_index("image_id"), {}
        for group in range(file.num_row_groups):
            known = file.metadata.row_group(group).column(column).statistics
            if known is None or not known.has_min_max or known.min <= image_id <= known.max:
                rows = file.read_row_group(group)
                for row in rows.filter(positions(rows["image_id"], pa.array([image_id])) == 0).to_pylist():
                    found[row["region_id"], row["caption"]] = row["score"]
    return found
