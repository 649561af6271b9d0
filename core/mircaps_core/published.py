"""A published version: its configs, and the two files that say what it holds and what was taken down."""

import hashlib
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys
from mircaps_core.columns import Column, Mask, numbers
from mircaps_core.errors import MircapsError
from mircaps_core.schemas import CONFIGS, DOMAINS, ROWS, SOURCE_NAME, SPLITS, with_features

RELEASE_FILE = "release.json"
EXCLUDED_FILE = "excluded.json"
# Format 2 blinds the ids of withheld boxes, and takes private metadata out of images.
RELEASE_FORMAT = 2
_VERSION = re.compile(r"v?(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})")

# The values of the `restriction` column.
TERMS, DUPLICATE, NO_CREDIT = "terms", "twin", "attribution"
RESTRICTIONS = {
    TERMS: "its terms are non-commercial, no-derivatives or not known to be open",
    DUPLICATE: "it is a near-duplicate of an image with such terms",
    NO_CREDIT: "its licence asks for credit, and it has no attribution",
}
# The keys of a source's `counts`, as every version has spelled them.
COUNTS = ("pictures", "restricted pictures", "boxes", "captions", "region captions", "grounded captions")

_RESTRICTED_OBJECT_FIELDS = ("region_id", "bbox", "category", "category_id", "origin", "description", "tags")
_PROVENANCE = ("source", "domain", "license", "attribution", "leaks", "tags")


def count_name(key: str) -> str:
    return key.replace("pictures", "images")


def version_numbers(version: str) -> tuple[int, ...]:
    """`1.2.0` or the tag `v1.2.0` as numbers; nothing for any other name."""
    return tuple(map(int, found.groups())) if (found := _VERSION.fullmatch(version)) else ()


def restricted_name(config: str) -> str:
    """The config that holds this config's rows of restricted images."""
    return f"{config}_restricted"


def local_config(name: str) -> str:
    """The local config that a published one is made from."""
    return name.removesuffix("_restricted")


def is_composed(methods: Column) -> Mask:
    """Which grounded captions were put together by rules, wholly or in part, from the geometry of their boxes."""
    return numbers(pc.match_substring(methods, "composed"))


def box_keys_of(region_ids: Column) -> Keys:
    digits = "".join(pc.utf8_slice_codeunits(region_ids, -16).to_pylist())
    return np.frombuffer(bytes.fromhex(digits), ">u8").astype(np.uint64)


def blinding_key(image: bytes) -> bytes:
    """What only someone who holds the image's file can work out. Its published SHA-256 does not help."""
    return hashlib.sha256(b"mircaps region ids\0" + image).digest()


def blinded_id(region_id: str, bbox: Sequence[float], key: bytes) -> str:
    """The published id of a withheld box. A plain one is a hash of the coordinates, which could all be tried.

    It covers the coordinates as they are now, so that a corrected box is never matched with its source's.
    """
    text = " ".join([region_id[-16:], *(str(round(side * 100)) for side in bbox)])
    return region_id[:-16] + hashlib.blake2b(text.encode(), key=key, digest_size=8).hexdigest()


def _open_schema(config: str) -> pa.Schema:
    fields = [field for field in ROWS[config] if field.name != "context"]
    original = [pa.field("original", pa.binary()), pa.field("source_sha256", pa.string())] if config == "image" else []
    return with_features([*fields, pa.field("sha256", pa.string()), *original])


def _restricted_schema(config: str) -> pa.Schema:
    def field(name: str) -> pa.Field:
        local = ROWS[config].field(name)
        if name != "objects":
            return local
        return local.with_type(pa.struct([part for part in local.type if part.name in _RESTRICTED_OBJECT_FIELDS]))

    fields = [field(name) for name in ("image_id", *CONFIGS[config].restricted, *_PROVENANCE)]
    return with_features([*fields, pa.field("sha256", pa.string()), pa.field("restriction", pa.string())])


PUBLISHED = {config: _open_schema(config) for config in CONFIGS} | {
    restricted_name(config): _restricted_schema(config) for config in CONFIGS
}

# A release may come from anyone, and these values become parts of local paths.
SourceName = Annotated[str, msgspec.Meta(pattern=rf"\A{SOURCE_NAME}\Z")]
ShardPath = Annotated[str, msgspec.Meta(pattern=r"\Adata/[a-z_]+/[a-z0-9_-]+\.parquet\Z")]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Gate = Literal["auto", "manual"]


class PublishedFile(msgspec.Struct, frozen=True):
    config: str
    split: str
    source: str
    rows: int
    size: int
    sha256: Sha256


class PublishedSource(msgspec.Struct):
    kind: Literal["paper", "user"]
    domain: Annotated[str, msgspec.Meta(pattern=rf"\A({'|'.join(DOMAINS)})\Z")]
    hidden_bottom: int = 0
    counts: dict[str, int] = {}
    licences: dict[str, int] = {}
    # Whether `mircaps ground` worked on it, so that its grounded rows cannot be made again from the others.
    grounded: bool = False
    # Whether its grounded rows hold masks that came with its labels.
    source_masks: bool = False


class Notes(msgspec.Struct):
    version: str
    date: str
    changes: list[str]


class Release(msgspec.Struct):
    """`release.json`. `history` runs from this version back to the first."""

    mircaps_release_format: int
    repo: str
    version: str
    date: str
    gated: Gate | None
    sources: dict[SourceName, PublishedSource]
    columns: dict[str, list[str]]
    excluded: int
    history: list[Notes]
    files: dict[ShardPath, PublishedFile]
    # The images that are restricted only as near-duplicates, which a folder without the other source could not tell.
    twins: list[Sha256]
    # As the publisher gave them, for the card of this version and of later ones.
    title: str = ""
    description: str = ""

    def row_counts(self) -> dict[str, dict[str, int]]:
        """By config and split."""
        rows = {config: dict.fromkeys(SPLITS, 0) for config in self.columns}
        for file in self.files.values():
            rows[file.config][file.split] += file.rows
        return rows


class Exclusion(msgspec.Struct, frozen=True):
    """An entry of `excluded.json`. An image of an unpublished source has no id, and one not yet seen no hash."""

    image_id: str | None
    sha256: Sha256 | None


def parse_release(data: bytes, where: str) -> Release:
    try:
        version = msgspec.json.decode(data, type=dict[str, Any]).get("mircaps_release_format")
        if version not in range(1, RELEASE_FORMAT + 1):
            raise MircapsError(
                f"{where} has release format {version}; this mircaps reads up to {RELEASE_FORMAT}. Upgrade it."
            )
        return msgspec.json.decode(data, type=Release)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(RELEASE_FILE, where, error) from None


def parse_exclusions(data: bytes, where: str) -> list[Exclusion]:
    try:
        return msgspec.json.decode(data, type=list[Exclusion])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(EXCLUDED_FILE, where, error) from None


def _damaged(name: str, where: str, error: Exception) -> MircapsError:
    return MircapsError(f"The {name} of {where} is damaged ({error}). Its owner can restore it from an earlier commit.")
