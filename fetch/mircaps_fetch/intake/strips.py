"""A strip that one source hides from models, such as FGVC's copyright line, is hidden in every copy of the file.

What models make is kept by image hash, so a caption that quoted the strip of a copy would show in that source too.
"""

import numpy as np
import pyarrow as pa

from mircaps_core.columns import Column, Indices, numbers, positions, with_column
from mircaps_core.folder.store import Folder


def hidden_bottoms(folder: Folder, hashes: Column) -> Indices:
    """The most pixel rows that any source hides of each image."""
    return _hidden(_strips(folder), hashes)


def hide_in_copies(folder: Folder) -> None:
    """For the copies that came before the source that hides the strip. It counts from the next commit."""
    strips = _strips(folder)
    for source in folder.manifest.sources if strips else ():
        own = folder.table(source, "images", ["sha256", "hidden_bottom"])
        if ((hidden := _hidden(strips, own["sha256"])) > numbers(own["hidden_bottom"])).any():
            images = with_column(folder.table(source, "images"), "hidden_bottom", pa.array(hidden, pa.int32()))
            folder.set_table(source, "images", images)


def _strips(folder: Folder) -> list[pa.Table]:
    """Of each source that hides any: those images."""
    return [
        folder.table(source, "images", ["sha256", "hidden_bottom"]).filter(hides)
        for source in folder.manifest.sources
        if (hides := numbers(folder.table(source, "images", ["hidden_bottom"])[0]) > 0).any()
    ]


def _hidden(strips: list[pa.Table], hashes: Column) -> Indices:
    hidden = np.zeros(len(hashes), np.int64)
    for own in strips:
        hidden = np.maximum(hidden, np.append(numbers(own["hidden_bottom"]), 0)[positions(hashes, own["sha256"])])
    return hidden
