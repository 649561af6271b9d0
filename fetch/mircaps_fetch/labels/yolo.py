"""YOLO: one text file per image, rows of `class xc yc w h` or `class x1 y1 x2 y2 ...`, as fractions."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.model import MALFORMED, UNNAMED_CLASS, Box, Labelled, LabelledImage, box_around, uploader_note
from mircaps_fetch.labels.pairing import images_in, read_pairs
from mircaps_fetch.labels.pose import has_visibility_flags, look_like_poses
from mircaps_fetch.tree import Member

_NAME_LISTS = ("classes.txt", "labels.txt", "names.txt", "class_names.txt", "_darknet.labels")
_NOT_LABELS = re.compile(r"(readme|licen[cs]e).*|(train|val|valid|test|trainval|requirements)\.txt")
_LARGEST_NAMES_FILE = 1_000_000
_DEEPEST_YAML = 50
_FILES_CHECKED_FOR_POSES = 200
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


class ClassNames(NamedTuple):
    by_number: dict[str, str]
    keypoints: bool = False
    stated_licence: str = ""
    # Whether the YAML file says that long rows are polygons.
    polygons: bool = False


def label_files(members: Sequence[Member]) -> list[Member]:
    stems = {image.stem.lower() for image in images_in(members)}
    return [
        member
        for member in members
        if member.suffix == ".txt"
        and (
            member.stem.lower() in stems
            or not (member.name.lower() in _NAME_LISTS or _NOT_LABELS.fullmatch(member.name.lower()))
        )
    ]


def read_yolo(members: Sequence[Member], report: Report, default_names: Mapping[str, str] | None = None) -> Labelled:
    """Each label file uses the nearest list of class names; `default_names` serve where there is none."""
    lists = find_class_names(members)
    nearest: dict[str, ClassNames] = {}
    fallback = ClassNames(dict(default_names or {}))
    unexplained: list[str] = []

    def read(image: LabelledImage, label: Member) -> None:
        if label.directory not in nearest:
            nearest[label.directory] = _nearest(label.directory, lists) or fallback
        text, names = label.text(), nearest[label.directory]
        if text and len(unexplained) < _FILES_CHECKED_FOR_POSES and not (names.keypoints or names.polygons):
            unexplained.append(text)
        image.boxes, image.normalised = parse_rows(text, names), True

    images = read_pairs(images_in(members), label_files(members), read, report)
    _refuse_if_not_yolo(images, named=bool(nearest) and fallback not in nearest.values())
    _refuse_if_poses(unexplained)
    for licence in {names.stated_licence for names in nearest.values()} - {""}:
        report.notes.append(uploader_note(licence))
    used = [names.by_number for names in nearest.values()]
    classes = [name for by_number in used for name in by_number.values()]
    classes += {box.class_name for image in images for box in image.boxes or () if not box.dropped}
    numbers = used[0] if used and all(by_number == used[0] for by_number in used) else {}
    if lists:
        _refuse_if_one_off(images, numbers)
    return Labelled("yolo", images, list(dict.fromkeys(classes)), numbers)


def parse_rows(text: str, names: ClassNames) -> list[Box]:
    """One Box per row. Blank lines, comments and lines without a number, such as a heading, are not rows."""
    boxes = []
    for line in text.splitlines():
        try:
            number, x, y, width, height = line.split()
            x1, y1, w, h = float(x), float(y), float(width) / 2, float(height) / 2
            boxes.append(Box(names.by_number[number], x1 - w, y1 - h, x1 + w, y1 + h))
        except (ValueError, KeyError):
            if box := _unusual_row(line, names):
                boxes.append(box)
    # A caption in a text file, or the zeros that a crash leaves, must not pass for an image without objects.
    if not boxes and any(line.partition("#")[0].strip() for line in text.splitlines()):
        return [Box("", dropped=MALFORMED)]
    return boxes


def _fields(line: str) -> list[str]:
    line = line.partition("#")[0].replace('"', " ")
    if len(line.replace(";", " ").split()) >= 5 and "." not in line:
        line = _DECIMAL_COMMA.sub(".", line)
    return line.replace(",", " ").replace(";", " ").split()


def _unusual_row(line: str, names: ClassNames) -> Box | None:
    fields = _fields(line)
    if not any(map(_is_number, fields[1:])) and not (fields and _is_number(fields[0])):
        return None
    if len(fields) < 5 or not all(map(_is_number, fields[1:])):
        return Box(fields[0], dropped=MALFORMED)
    values = [float(field) for field in fields[1:]]
    # A fifth value is a confidence.
    if len(values) <= 5 or names.keypoints or has_visibility_flags(values):
        x, y, width, height = values[:4]
        box = Box(fields[0], x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        box = box_around(fields[0], values)
    if _is_number(fields[0]) and not box.dropped:
        number = f"{float(fields[0]):g}"
        box.class_name = names.by_number.get(number, number)
        box.dropped = "" if number in names.by_number else UNNAMED_CLASS
    return box


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def may_name_classes(member: Member) -> bool:
    return member.suffix in (".yaml", ".yml", ".names") or member.name.lower() in _NAME_LISTS


def find_class_names(members: Sequence[Member]) -> dict[str, ClassNames]:
    """The class names that each directory declares. A YAML file wins over a plain list."""
    found: dict[str, dict[int, tuple[Member, ClassNames]]] = {}
    for member in filter(may_name_classes, members):
        if member.suffix in (".yaml", ".yml"):
            rank, read = 0 if member.stem.lower() == "data" else 1, _yaml_names
        else:
            rank, read = 2 if member.name.lower() == "classes.txt" else 3, _listed_names
        if member.size > _LARGEST_NAMES_FILE:
            raise MircapsError(f"{member.path} is over {_LARGEST_NAMES_FILE:,} bytes, the limit for class names.")
        if names := read(member):
            rival, rival_names = found.setdefault(member.directory, {}).setdefault(rank, (member, names))
            if rival_names.by_number != names.by_number:
                raise MircapsError(f"{rival.path} and {member.path} name the classes differently. Keep only one.")
    return {directory: ranked[min(ranked)][1] for directory, ranked in found.items()}


def _nearest(directory: str, lists: Mapping[str, ClassNames]) -> ClassNames | None:
    while directory and directory not in lists:
        directory = directory.rpartition("/")[0]
    if directory in lists:
        return lists[directory]
    # Annotation tools often leave the one list in a side folder.
    others = list(lists.values())
    return others[0] if others and all(other.by_number == others[0].by_number for other in others) else None


def _yaml_names(member: Member) -> ClassNames | None:
    text = "\n".join(member.text().splitlines()).replace("\t", "  ").replace("\xa0", " ")
    if not re.search(r"""(?im)(^|[{,]) *+["']?names["']?\s*+:""", text):
        return None
    # Paths are never used, and a Windows one in double quotes is not valid YAML.
    text = re.sub(r'(?m)^(path|train|val|test):\s*".*$', "", text)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST_YAML:
                raise yaml.YAMLError(f"it nests deeper than {_DEEPEST_YAML} levels")
        # BaseLoader keeps a class named `no` or `007` a string.
        loaded: Any = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise MircapsError(f"{member.path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    settings = {key.lower(): value for key, value in loaded.items()} if isinstance(loaded, dict) else {}
    names = settings.get("names")
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        return None
    names = {number: name for number, name in names.items() if name.strip()}
    licence = ""
    with suppress(KeyError, TypeError):
        licence = settings["roboflow"]["license"]
    polygons = settings.get("task") in ("segment", "obb")
    return ClassNames(names, "kpt_shape" in settings, licence if isinstance(licence, str) else "", polygons)


def _listed_names(member: Member) -> ClassNames | None:
    lines = [line.strip() for line in member.text().splitlines() if line.strip() and not line.startswith("#")]
    numbered = [re.fullmatch(r"(\d+)[\s:,;]+(.+)", line) for line in lines]
    by_number = {match[1]: match[2] for match in numbered if match}
    if len(by_number) != len(lines):
        by_number = {str(number): line for number, line in enumerate(lines)}
    return ClassNames(by_number) if by_number else None


def _refuse_if_one_off(images: Sequence[LabelledImage], names: Mapping[str, str]) -> None:
    """An id just past one end of the list, while the other end is unused: every box would get its neighbour's class."""
    used = {(box.class_name, box.dropped) for image in images for box in image.boxes or ()}
    if not (ids := sorted(int(number) for number in names if number.isdecimal() and len(number) < 10)):
        return
    for beyond, opposite in ((ids[-1] + 1, ids[0]), (ids[0] - 1, ids[-1])):
        if (str(beyond), UNNAMED_CLASS) in used and (names.get(str(opposite)), "") not in used:
            raise MircapsError(
                f"The labels use the class id {beyond} and never {opposite}, while the class list runs from {ids[0]} "
                f"to {ids[-1]}, so they seem to be one off. Put a data.yaml beside them that gives each id its name, "
                f"as in `names: {{{beyond}: person, ...}}`."
            )


def _refuse_if_poses(texts: Sequence[str]) -> None:
    long_rows = (fields[1:] for text in texts for line in text.splitlines() if len(fields := _fields(line)) > 6)
    numeric = (list(map(float, row)) for row in long_rows if all(map(_is_number, row)))
    if look_like_poses(rows := [row for row in numeric if len(row) % 2 == 0 and not has_visibility_flags(row)]):
        raise MircapsError(
            f"The label rows have {len(rows[0])} numbers each, which look like a box and its keypoints but could be a "
            "polygon. Say which in a data.yaml beside them: `kpt_shape: [POINTS, 2 or 3]`, or `task: segment`."
        )


def _refuse_if_not_yolo(images: Sequence[LabelledImage], named: bool) -> None:
    rows = [box for image in images for box in image.boxes or ()]
    if not rows:
        return
    first = next(image.member.path for image in images if image.boxes)
    if all(box.dropped == MALFORMED for box in rows):
        raise MircapsError(
            f"The text files beside the images (such as that of {first}) have no YOLO row, "
            "`class xc yc w h`. To add the images without labels, give --format images."
        )
    if sum(box.x2 > 2 or box.y2 > 2 for box in rows) > len(rows) / 2:
        raise MircapsError(
            f"The label of {first} and most others hold pixels, where YOLO has fractions of the "
            "image's size, and their order is unknown. Convert them to YOLO, COCO JSON or Pascal VOC."
        )
    unnamed = sorted({box.class_name for box in rows if box.dropped == UNNAMED_CLASS})
    if unnamed and not named:
        raise MircapsError(
            f"The labels use the class ids {', '.join(unnamed[:20])}, and nothing names them. Put a data.yaml or "
            f"classes.txt beside them, or name each id: --map {unnamed[0]}=person"
        )
