"""The CLIPScores that `assess` has computed so far.

Each is kept under the pixels and the words that it scored, so no change to the dataset can make one stale.
"""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mircaps_assess.pixels.cache import KnownValues, keys_of
from mircaps_core.assessment import assessment_dir
from mircaps_core.boxes import Keys
from mircaps_core.columns import Column, is_in, joined, positions, python_values, runs, take_or_null
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.store import Folder
from mircaps_core.images.files import FILE_COLUMNS, visible_content

# Holds the name of the cache file of the model that was used last.
_LATEST = "clip-latest.txt"


class StoredScores:
    def __init__(self, folder: Folder, path: Path) -> None:
        status = path.stat()
        # Changes when scores are added, or another model's take over.
        self.stamp = (path.name, status.st_size)
        self._known = KnownValues(path, 1, np.float32)
        self._images = folder.of_all_sources("images", FILE_COLUMNS)
        self._content = visible_content(self._images)

    def of(self, subjects: Column, captions: Column) -> NDArray[np.float32]:
        """Each caption's score, or NaN. A subject is an image's SHA-256, or the path of a region's crop."""
        subjects, run = runs(subjects)
        # Narrowed first, because a hash table of all images takes longer to build than to use.
        own = is_in(self._images["sha256"], subjects)
        whole_images = take_or_null(self._content.filter(own), positions(subjects, self._images["sha256"].filter(own)))
        crops = pc.replace_substring_regex(subjects, r"^.*[/\\]([^/\\]+)[/\\]([^/\\]+)$", r"\1/\2")
        values, found = self._known.get(pair_keys(pc.coalesce(whole_images, crops).take(run), captions))
        return np.where(found, values[:, 0], np.float32("nan"))


def stored_scores(folder: Folder) -> StoredScores | None:
    """Those of the CLIP model that `assess` used last, if any."""
    cache_dir = assessment_dir(folder) / "cache"
    try:
        path = cache_dir / Path((cache_dir / _LATEST).read_text()).name
        return StoredScores(folder, path) if folder.manifest.sources else None
    except OSError:
        return None


def pair_keys(content: Column, captions: Column) -> Keys:
    """`content` is an image's `visible_content`, or a crop's name."""
    return keys_of(python_values(joined(content, "|", captions)))


def mark_as_latest(cache_file: Path) -> None:
    replace_file(cache_file.with_name(_LATEST), [cache_file.name.encode()])
