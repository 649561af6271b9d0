"""What may be published: which sources, whose pixels and whose boxes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import Mask, is_in, numbers, texts
from mircaps_core.errors import MircapsError
from mircaps_core.folder.restrictions import boxless_hashes, restricted_by_terms, restricted_hashes
from mircaps_core.folder.store import Folder
from mircaps_core.published import DUPLICATE, NO_CREDIT, TERMS

RESTRICTIONS = {
    TERMS: "its terms are non-commercial, no-derivatives or unknown",
    DUPLICATE: "it is a near-duplicate of an image with such terms",
    NO_CREDIT: "its licence asks for credit, and it has no attribution",
}


@dataclass(frozen=True)
class Clearance:
    folder: Folder
    sources: tuple[str, ...]
    # Hashes of images whose pixels stay here, and of those whose boxes do too.
    restricted: pa.Array
    boxless: pa.Array

    def images(self, source: str) -> pa.Table:
        """The source's `images` table, with `restriction` (null for an open image) and `boxless`."""
        images = self.folder.table(source, "images")
        restriction = np.full(len(images), None, object)
        restriction[lacks_credit(images)] = NO_CREDIT
        restriction[is_in(images["sha256"], self.restricted)] = DUPLICATE
        restriction[restricted_by_terms(source, images["license"])] = TERMS
        images = images.append_column("restriction", texts(restriction.tolist()))
        return images.append_column("boxless", pa.array(is_in(images["sha256"], self.boxless)))


def choose_sources(folder: Folder, include: Iterable[str]) -> tuple[str, ...]:
    """The paper's sources in its order, then the included ones. Refuses at once what the user has to put right."""
    held, included = folder.manifest.sources, sorted(set(include))
    if any(entry.kind == "sample" for entry in held.values()):
        raise MircapsError(
            f"{folder.root} holds the demo's model-labelled sample, which is never published. "
            "Run `mircaps fetch` for the real sources, or `mircaps add` for your own."
        )
    own = [name for name in included if folder.source(name).kind == "user"]
    chosen = [name for name in CATALOGUE if name in held and held[name].kind == "paper"] + own
    if not (chosen := [name for name in chosen if held[name].tables["images"].rows]):
        raise MircapsError(
            f"{folder.root} has none of the paper's sources. Run `mircaps fetch`, or publish a source of your own "
            f"with --include NAME. Its sources: {', '.join(sorted(held)) or 'none'}."
        )
    for name in own:
        images = folder.table(name, "images", ["image_id", "license", "attribution"])
        if len(bare := images.filter(lacks_credit(images) & ~restricted_by_terms(name, images["license"]))):
            raise MircapsError(
                f"{len(bare):,} images of {name}, such as {bare['image_id'][0]}, are under {bare['license'][0]}, "
                f"which asks for credit, but have no attribution. "
                f"Run: mircaps add PATH --name {name} --attribution TEXT"
            )
    return tuple(chosen)


def clear(folder: Folder, include: Iterable[str]) -> Clearance:
    sources = choose_sources(folder, include)
    return Clearance(folder, sources, texts(list(restricted_hashes(folder))), boxless_hashes(folder))


def lacks_credit(rows: pa.Table) -> Mask:
    asks = pc.match_substring_regex(rows["license"], "^(CC-BY|MIT$)")
    return numbers(pc.and_(asks, pc.equal(pc.utf8_trim_whitespace(rows["attribution"].fill_null("")), "")))
