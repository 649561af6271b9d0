"""`mircaps.find_duplicates`: the search, for files that are in no dataset."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mircaps_core.arguments import File, one_or_many
from mircaps_core.errors import MircapsError
from mircaps_core.images.duplicates import pairs_among
from mircaps_core.images.fingerprint import FINGERPRINT_BYTES, fingerprint
from mircaps_core.images.reading import IMAGE_SUFFIXES, BadImage, decode
from mircaps_core.parallel import in_parallel


def find_duplicates(
    paths: File | Iterable[File], *, against: File | Iterable[File] | None = None
) -> list[tuple[Path, Path]]:
    """The pairs of image files that are near-duplicates, in the order of `paths`.

    Args:
        paths: Image files, or folders, which are searched at every depth.
        against: More images. They are compared with `paths`, but not with each other.

    Raises:
        MircapsError: A path does not exist, or a file is not a whole image.
    """
    own = _image_files(paths)
    files = [*own.values(), *(path for real, path in _image_files(against).items() if real not in own)]
    prints = np.empty((len(files), FINGERPRINT_BYTES), np.uint8)
    for row, made in zip(prints, in_parallel(_fingerprint_of, files, "Reading images"), strict=True):
        row[:] = np.frombuffer(made, np.uint8)
    return [(files[one], files[other]) for one, other in pairs_among(prints[: len(own)], prints[len(own) :]).tolist()]


def _image_files(paths: File | Iterable[File] | None) -> dict[Path, Path]:
    """By their real paths, so that a file that is named twice is not its own duplicate."""
    files: dict[Path, Path] = {}
    for path in (Path(given).expanduser() for given in one_or_many(paths)):
        if not path.exists():
            raise MircapsError(f"There is no file or folder {path}. Check the path.")
        found = [path]
        if path.is_dir():
            images = (file for file in path.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES and file.is_file())
            found = sorted(file for file in images if not any(p[0] == "." for p in file.relative_to(path).parts))
        for file in found:
            files.setdefault(file.resolve(), file)
    return files


def _fingerprint_of(path: Path) -> bytes:
    try:
        return fingerprint(decode(path.read_bytes()))
    except (BadImage, OSError) as error:
        raise MircapsError(f"{path} cannot be read as an image ({error}). Replace it, or leave it out.") from None
