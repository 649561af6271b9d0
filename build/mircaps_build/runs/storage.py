"""What a worker on another machine must be able to read."""

import os
from collections.abc import Iterable
from pathlib import Path

from mircaps_core.folder.store import Folder


def shared_paths(folder: Folder, sources: Iterable[str], *models: str | None) -> list[Path]:
    """The sources' images, and those of the models that are folders.

    A table is named after its content, so it tells this folder from another that a worker has at the same path.
    """
    paths = [Path(model).absolute() for model in models if model and os.path.isdir(model)]
    for source in sources:
        if (images := folder.source(source).tables.get("images")) and images.rows:
            paths += [folder.root / images.path, folder.images_dir(source)]
    return [path for path in paths if path.exists()]
