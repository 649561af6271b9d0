"""Which of a source's images belong to MIRCaps, and under which names. The release's captions say."""

from collections.abc import Callable, Sequence

from mircaps_core.columns import texts
from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_core.splits import without_roboflow_suffix
from mircaps_fetch.captions.names import ImageNames, Miss
from mircaps_fetch.labels.model import LabelledImage
from mircaps_fetch.sources.declaration import Source
from mircaps_fetch.tree import Member

LEFT_OUT = "image left out: the release has no captions for it"

# More strangers than this among running numbers that repeat mean that the authors numbered the frames anew.
_MOST_UNKNOWN_NUMBERS = 0.01


def choose_images(
    source: Source, images: Sequence[LabelledImage], names: Sequence[str], report: Report, *, rebuilt: bool
) -> int:
    """Rename the images as the paper does, drop those that no name can mean, and count the names not found."""
    renamings = source.renamings if rebuilt else ()
    found = _find(images, names, renamings[0] if renamings else None)
    if len(renamings) > 1:
        results = [found, *(_find(images, names, renaming) for renaming in renamings[1:])]
        best = min(range(len(results)), key=lambda at: results[at].count(Miss.UNKNOWN_IMAGE))
        found = _find(images, names, renamings[best])
    unknown = found.count(Miss.UNKNOWN_IMAGE)
    if unknown == len(names):
        ours = [image.renamed or image.member.name for image in images[:3]]
        raise MircapsError(
            f"None of the {len(names):,} images that the release names (such as {', '.join(names[:3])}) is among "
            f"the {len(images):,} found (such as {', '.join(ours) or 'none'}). Give the right files with --archive "
            "FILE, or the column of file names with --columns image=NAME."
        )
    repeats = source.numbered and len({image.member.name for image in images}) < len(images)
    if rebuilt and repeats and unknown > len(names) * _MOST_UNKNOWN_NUMBERS:
        for image in images:
            image.renamed = renamings[-1](image.member)
            image.member = image.member._replace(path=f"{image.member.directory}/{image.renamed}")
        report.notes.append(
            f"Frame numbers repeat across the splits, and {unknown:,} of the release's {len(names):,} names are not "
            "among them, so the authors numbered the frames anew in an unknown order. Every frame is kept, and "
            "every caption is left unmatched. Please report this."
        )
        return len(names)

    chosen = set(found)
    # A name that several images share keeps them all. Its captions are joined only if their bytes are equal.
    shared = {_bare(name) for name, at in zip(names, found, strict=True) if at == Miss.SEVERAL_IMAGES}
    for at, image in enumerate(images):
        if at not in chosen and not (shared and shared & {_bare(image.member.name), _bare(image.renamed)}):
            image.dropped, image.boxes = LEFT_OUT, None
    return unknown


def _find(images: Sequence[LabelledImage], names: Sequence[str], renaming: Callable[[Member], str] | None) -> list[int]:
    if renaming:
        for image in images:
            image.renamed = renaming(image.member)
    unknown = [""] * len(images)
    return list(ImageNames(images, unknown, unknown).find_all(texts(names), by_number=True).tolist())


def _bare(name: str) -> str:
    name = name.replace("\\", "/").rpartition("/")[2]
    return without_roboflow_suffix(name.rpartition(".")[0] or name)
