"""What the columns of a table mean."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Floats, corners_of
from mircaps_core.columns import Column, numbers
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_core.schemas import ASPECTS

BBOX_FORMATS = ("xywh", "xyxy", "cxcywh")
IMAGE_EXTENSIONS = "|".join(suffix[1:] for suffix in sorted(IMAGE_SUFFIXES))
# The first rows, which show whether a column holds coordinates.
ROWS_SAMPLED = 100

# By preference. Compared without case, spaces or punctuation.
_NAMES = {
    "image": "filename imagename imagefilename imagefile imgname imgfile originalimage sourceimage parentimage "
    "imagepath imgpath filepath image img file picture photo path imageid imgid name",
    "crop": "cropname cropfilename cropfile cropimage croppath crop croppedimage croppedimagename croppedfilename "
    "regionfilename regionfile regionimage regionname",
    "index": "boxindex bboxindex regionindex objectindex boxidx bboxidx regionidx objectidx objidx boxid bboxid "
    "regionid objectid objid cropindex cropid boxnumber regionnumber objectnumber boxno box region index idx",
    "annotation": "annid annotationid",
    "category": "category categoryname class classname label labelname classlabel objectclass objectcategory "
    "objectname object categoryid classid",
    "aspect": "aspect captiontype captionaspect",
    "bbox": "bbox boundingbox bboxxywh bboxxyxy coordinates coords",
    "x": "x xmin minx x0 x1 xtl left bboxx boxx bboxleft bboxxmin bboxx1 xcenter xcentre centerx cx xc",
    "y": "y ymin miny y0 y1 ytl top bboxy boxy bboxtop bboxymin bboxy1 ycenter ycentre centery cy yc",
    "width": "w bboxw bboxwidth boxw boxwidth width",
    "height": "h bboxh bboxheight boxh boxheight height",
    "right": "xmax maxx x2 xbr right bboxxmax bboxx2 x1",
    "bottom": "ymax maxy y2 ybr bottom bboxymax bboxy2 y1",
}
MEANINGS = (*_NAMES, "caption")

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NO_WORDS = r"(?i)^(\S*[/\\]\S*|\S+\.\w{3,4}|[\d\pP +a-ftz]*\d[\d\pP +a-ftz]*|true|false|nan|null|none)$"
_FOUR_NUMBERS = r"""^[\s\[("']*""" + r"""[\s,;"']+""".join(f"(?P<{n}>{_NUMBER})" for n in "abcd") + r"""[\s\])"']*$"""
_IMAGE_NAME = re.compile(rf"(?i).+\.({IMAGE_EXTENSIONS})(#\d+)?")
_CAPTION = re.compile(r"(?:global|image|region|object|crop|box|generated|clean|cleaned)?(?:caption|description)s?\d*")
_OTHER_TEXT = re.compile(r"(?:text|sentence|sent|phrase|comment|cap)s?\d*")
_ASPECT_SPELLINGS = {
    **{aspect: aspect for aspect in ASPECTS},
    "color": "colour",
    "details": "detail",
    "furtherdetail": "detail",
    "additionalinformation": "detail",
}


@dataclass
class Meanings:
    """Column numbers by meaning, and the caption columns with the aspect that their names give."""

    columns: dict[str, int] = field(default_factory=dict)
    captions: dict[int, str | None] = field(default_factory=dict)


def squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def names_an_image(cell: str) -> bool:
    return _IMAGE_NAME.fullmatch(cell) is not None


def names_captions(name: str) -> bool:
    """Whether a field or an attribute of this name holds captions."""
    return _CAPTION.fullmatch(squeezed(name)) is not None


def names_text(name: str) -> bool:
    """Whether it may."""
    return re.search("caption|descri|text|sentence|phrase|comment|prompt|expression", name.lower()) is not None


def holds_words(column: Column, pattern: str | None = None) -> bool:
    """Whether any cell fits the pattern. By default: is text, and no number, date, path or address."""
    worded = column.filter(pc.match_substring_regex(column, pattern or r"\pL"))
    return bool(len(worded) and (pattern or not pc.all(pc.match_substring_regex(worded, _NO_WORDS)).as_py()))


def as_option(text: str, column: bool = False) -> str:
    """A path or a column's name, as it can be typed in a command."""
    return re.sub(r"\W+", "_", text) if column else shlex.quote(text)


def aspect_named(name: str) -> str | None:
    return _ASPECT_SPELLINGS.get(squeezed(name))


def image_column(header: Sequence[str], overrides: Mapping[str, str]) -> int | None:
    """The column that names the image, for files that hold something other than captions."""
    return meanings_of(header, overrides).columns.get("image")


def meanings_of(header: Sequence[str], overrides: Mapping[str, str]) -> Meanings:
    """`overrides` give, for a meaning, its column's name: several joined by `+` for captions, or none to ignore it."""
    overrides = {"image" if meaning == "picture" else meaning: name for meaning, name in overrides.items()}
    if unknown := overrides.keys() - set(MEANINGS):
        raise MircapsError(f"--columns does not know {', '.join(sorted(unknown))}. It takes: {', '.join(MEANINGS)}.")
    names = dict(enumerate(map(squeezed, header)))
    found = Meanings()
    given = {meaning for meaning, wanted in overrides.items() if not wanted}
    # One --columns serves several files, so a name that this header lacks is passed over.
    for meaning, wanted in overrides.items():
        for number in _named(names, wanted):
            given.add(meaning)
            del names[number]
            if meaning == "caption":
                found.captions[number] = aspect_named(header[number])
            else:
                found.columns[meaning] = number
    if "caption" not in given:
        found.captions = _caption_columns(names)
    free = {name: number for number, name in reversed(names.items()) if number not in found.captions}
    for meaning, known in _NAMES.items():
        if meaning not in given and (name := next((name for name in known.split() if name in free), None)):
            found.columns[meaning] = free.pop(name)
    return found


def _named(names: Mapping[int, str], wanted: str) -> list[int]:
    """A JSON list is spread over numbered columns, which its own name covers."""
    exact = set(map(squeezed, wanted.split("+"))) - {""}
    lists = exact - set(names.values())
    return [number for number, name in names.items() if name in exact or name.rstrip("0123456789") in lists]


def _caption_columns(names: Mapping[int, str]) -> dict[int, str | None]:
    by_aspect = {number: aspect_named(name.replace("caption", "")) for number, name in names.items()}
    captions = {
        number: by_aspect[number]
        for number, name in names.items()
        if _CAPTION.fullmatch(name) or ("caption" in name and by_aspect[number])
    }
    # Beside a `caption` column, a `description` or a `colour` is something else.
    named_caption = {number: aspect for number, aspect in captions.items() if "caption" in names[number]}
    other_text = {number: None for number, name in names.items() if _OTHER_TEXT.fullmatch(name)}
    aspects = {number: aspect for number, aspect in by_aspect.items() if aspect}
    return named_caption or captions or {**other_text} or ({**aspects} if len(aspects) > 1 else {})


def coordinates_in(keys: Mapping[str, Column], headers: Mapping[str, str]) -> tuple[Floats, tuple[str, ...]] | None:
    """Four numbers for each record (NaN where there are none), and the formats that the column names allow."""
    if {"x", "y", "right", "bottom"} <= keys.keys():
        return floats_of([keys[name] for name in ("x", "y", "right", "bottom")]), ("xyxy",)
    if {"x", "y", "width", "height"} <= keys.keys():
        centred = "c" in headers["x"]
        formats = ("cxcywh",) if centred else ("xywh", "cxcywh") if headers["x"].endswith("x") else ("xywh",)
        return floats_of([keys[name] for name in ("x", "y", "width", "height")]), formats
    # A column named `box` or `region` may hold either a number or four.
    for meaning in ("bbox", "index"):
        if meaning in keys and (
            meaning == "bbox" or pc.any(pc.match_substring_regex(keys[meaning][:ROWS_SAMPLED], _FOUR_NUMBERS)).as_py()
        ):
            parts = pc.extract_regex(keys[meaning], _FOUR_NUMBERS)
            return floats_of([pc.struct_field(parts, name).fill_null("") for name in "abcd"]), BBOX_FORMATS
    return None


def floats_of(columns: list[Column]) -> Floats:
    """NaN where a cell is no number. A comma is a decimal mark, unless every one stands as in `1,200`."""

    def any_cell(pattern: str) -> bool:
        return any(pc.any(pc.match_substring_regex(column, pattern)).as_py() for column in columns)

    spaced = any_cell("[, \u00a0\u202f]")
    decimal_comma = spaced and any_cell(r"^-?0,|,(\d{1,2}|\d{4,})$|\d{4},|\..*,")
    decimal_comma |= spaced and not any_cell(r"^-?\d+(\.\d+)?$")
    between_thousands = r"(\d)[ \x{a0}\x{202f}" + ("." if decimal_comma else ",") + r"](\d{3})\b"

    def parse(column: Column) -> Floats:
        if spaced:
            column = pc.replace_substring(pc.replace_substring_regex(column, between_thousands, r"\1\2"), ",", ".")
        valid = pc.match_substring_regex(column, f"^{_NUMBER}$")
        return numbers(pc.if_else(valid, column, "nan").cast(pa.float64()))

    values = np.column_stack([parse(column) for column in columns])
    values[np.abs(values) > 1e9] = np.nan  # sums of such numbers overflow
    return values


def are_fractions(values: Floats) -> bool:
    """Whether boxes are written as shares of their image's size. Some poke out a little."""
    return bool(len(values) and values.max() <= 1.1 and (values % 1).any())


def as_corners(values: Floats, name: str) -> Floats:
    """From one of `BBOX_FORMATS`."""
    if name == "xyxy":
        return values
    corners = corners_of(values)
    if name == "cxcywh":
        np.subtract(corners, np.tile(values[:, 2:] / 2, 2), out=corners)
    return corners
