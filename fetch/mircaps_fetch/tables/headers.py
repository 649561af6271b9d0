"""What the columns of a caption file mean."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mircaps_core.errors import MircapsError
from mircaps_core.schemas import ASPECTS

# By preference. Compared without case, spaces or punctuation.
_NAMES = {
    "image": "filename imagename imagefilename imagefile imgname imgfile originalimage sourceimage parentimage "
    "imagepath imgpath filepath image img file picture photo path imageid imgid name",
    "crop": "cropname cropfilename cropfile cropimage croppath crop croppedimage croppedimagename croppedfilename "
    "regionfilename regionfile regionimage regionname",
    "index": "boxindex bboxindex regionindex objectindex boxidx bboxidx regionidx objectidx objidx boxid bboxid "
    "regionid objectid objid cropindex cropid boxnumber regionnumber objectnumber boxno box region index idx",
    "category": "category categoryname class classname label objectclass objectcategory objectname object "
    "categoryid classid",
    "aspect": "aspect captiontype captionaspect",
    "bbox": "bbox boundingbox bboxxywh bboxxyxy coordinates coords",
    "x": "x xmin x0 x1 left bboxx boxx bboxxmin bboxx1 xcenter xcentre centerx cx xc",
    "y": "y ymin y0 y1 top bboxy boxy bboxymin bboxy1 ycenter ycentre centery cy yc",
    "width": "w bboxw bboxwidth boxw boxwidth width",
    "height": "h bboxh bboxheight boxh boxheight height",
    "right": "xmax x2 right bboxxmax bboxx2 x1",
    "bottom": "ymax y2 bottom bboxymax bboxy2 y1",
}
MEANINGS = (*_NAMES, "caption")

_CAPTION = re.compile(r"(?:global|image|region|object|crop|box|generated|clean|cleaned)?(?:caption|description)s?\d*")
_OTHER_TEXT = re.compile(r"(?:text|sentence|phrase|comment|cap)s?\d*")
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
        for number in [number for number, name in names.items() if name and name in map(squeezed, wanted.split("+"))]:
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
