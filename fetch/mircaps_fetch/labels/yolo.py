"""YOLO: one text file per image, rows of `class xc yc w h` or `class x1 y1 x2 y2 ...`, as fractions."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import yaml

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.model import (
    MALFORMED,
    UNNAMED_CLASS,
    Box,
    Labelled,
    LabelledImage,
    ReadOptions,
    box_around,
    note_unread,
    uploader_note,
)
from mircaps_fetch.labels.outlines import outlined
from mircaps_fetch.labels.pairing import beside_images, images_in, read_pairs
from mircaps_fetch.tree import Member, Unreadable

_NAME_LISTS = ("classes.txt", "labels.txt", "names.txt", "class_names.txt", "_darknet.labels")
_NOT_LABELS = re.compile(r"(readme|licen[cs]e).*|(train|val|valid|test|trainval|requirements)\.txt")
_LARGEST_NAMES_FILE = 1_000_000
_DEEPEST_YAML = 50
_FILES_CHECKED = 200
_SLACK = 0.1
_LONG_ROWS = {"pose": "box", "segment": "polygon", "obb": "turned box"}
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


class ClassNames(NamedTuple):
    by_number: dict[str, str]
    # What a row of over five numbers is: a "box" and more, a "polygon", a "turned box"; "" if nothing says.
    long_rows: str = ""
    stated_licence: str = ""


def find(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    files = beside_images(members, ".txt")
    return _without(files, caption_texts(files))


def read(members: Sequence[Member], report: Report, options: ReadOptions, long_rows: str = "") -> Labelled:
    texts = caption_texts(beside_images(members, ".txt"))
    return read_yolo(_without(members, texts), report, options.class_names, long_rows)


read_boxes, read_polygons = partial(read, long_rows="box"), partial(read, long_rows="polygon")


def caption_texts(beside_images: Sequence[Member]) -> list[Member]:
    """Those of these text files that hold words, and not rows of numbers. A directory has one kind."""
    by_directory = defaultdict(list)
    for file in beside_images:
        by_directory[file.directory].append(file)
    texts = []
    for files in by_directory.values():
        filled = [file for file in files if 0 < file.size < 1_000_000]
        looked_at = filled[:: len(filled) // 5 + 1]
        texts += files if 2 * sum(map(holds_words, looked_at)) > len(looked_at) else []
    return texts


def _without(members: Sequence[Member], others: Sequence[Member]) -> list[Member]:
    paths = {file.path for file in others}
    return [member for member in members if member.path not in paths]


def label_files(members: Sequence[Member]) -> list[Member]:
    stems = {image.stem.lower() for image in images_in(members)}
    files = [member for member in members if member.suffix == ".txt"]
    # Of those that are named after no image, one of words is a table of captions or the like.
    others = [file for file in files if file.stem.lower() not in stems]
    left_out = {
        file.path for file in others if file.name.lower() in _NAME_LISTS or _NOT_LABELS.fullmatch(file.name.lower())
    }
    left_out |= {file.path for file in others[:_FILES_CHECKED] if holds_words(file)}
    return [file for file in files if file.path not in left_out]


def holds_words(file: Member) -> bool:
    """Whether a text file has words, and no row that is mostly numbers."""
    try:
        lines = file.read()[:5000].replace(b"\0", b"").decode(errors="ignore").splitlines()
    except Unreadable:
        return False
    rows = [_fields(line) for line in lines]
    numeric = (sum(map(_is_number, row)) >= max(4, len(row) / 2) for row in rows)
    return any(letter.isalpha() for row in rows for field in row for letter in field) and not any(numeric)


def read_yolo(
    members: Sequence[Member], report: Report, default_names: Mapping[str, str] | None = None, long_rows: str = ""
) -> Labelled:
    """Each label file uses the nearest list of class names; `default_names` serve where there is none."""
    lists, files = find_class_names(members), label_files(members)
    nearest: dict[str, ClassNames] = {}
    fallback = ClassNames(dict(default_names or {}))
    unexplained: list[str] = []
    passed_over: set[str] = set()

    def read(image: LabelledImage, label: Member) -> None:
        if label.directory not in nearest:
            nearest[label.directory] = _nearest(label.directory, lists) or fallback
        text, names, unusual = label.text(), nearest[label.directory], list[str]()
        names = names._replace(long_rows=long_rows) if long_rows else names
        image.boxes, image.normalised = parse_rows(text, names, unusual), True
        if unusual and len(unexplained) < _FILES_CHECKED and not names.long_rows:
            unexplained.append(text)
        passed_over.update(unusual)

    images = read_pairs(images_in(members), files, read, report)
    _refuse_if_ambiguous(unexplained)
    _refuse_if_not_yolo(images, named=bool(nearest) and fallback not in nearest.values())
    note_unread(report, "the YOLO files", passed_over - {""})
    for licence in {names.stated_licence for names in nearest.values()} - {""}:
        report.notes.append(uploader_note(licence))
    used = [names.by_number for names in nearest.values()]
    classes = [name for by_number in used for name in by_number.values()]
    classes += {box.class_name for image in images for box in image.boxes or () if not box.dropped}
    numbers = used[0] if used and all(by_number == used[0] for by_number in used) else {}
    if lists:
        _refuse_if_one_off(images, numbers)
    return Labelled("yolo", images, list(dict.fromkeys(classes)), numbers, [*files, *filter(may_name_classes, members)])


def parse_rows(text: str, names: ClassNames, unusual: list[str] | None = None) -> list[Box]:
    """One Box per row. Blank lines, comments and lines without a number, such as a heading, are not rows.

    For each row of over five numbers, `unusual` gains what was passed over in it, or "".
    """
    boxes = []
    for line in text.splitlines():
        try:
            number, x, y, width, height = line.split()
            x1, y1, w, h = float(x), float(y), float(width) / 2, float(height) / 2
            boxes.append(Box(names.by_number[number], x1 - w, y1 - h, x1 + w, y1 + h))
        except (ValueError, KeyError):
            if box := _unusual_row(line, names, [] if unusual is None else unusual):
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


def _unusual_row(line: str, names: ClassNames, unusual: list[str]) -> Box | None:
    fields = _fields(line)
    if (values := _numbers(fields[1:])) is None or len(values) < 4:
        return Box(fields[0], dropped=MALFORMED) if any(map(_is_number, fields)) else None
    if len(values) <= 5 or names.long_rows == "box" or (not names.long_rows and _has_visibility_flags(values)):
        x, y, width, height = values[:4]
        box = Box(fields[0], x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        unusual += ["the numbers after a box, such as a confidence or keypoints"] * (len(values) > 4)
    else:
        box = (box_around if names.long_rows == "turned box" else outlined)(fields[0], values)
        unusual.append("")
    if _is_number(fields[0]) and not box.dropped:
        number = f"{float(fields[0]):g}"
        box.class_name = names.by_number.get(number, number)
        box.dropped = "" if number in names.by_number else UNNAMED_CLASS
    return box


def _numbers(fields: Sequence[str]) -> list[float] | None:
    try:
        return list(map(float, fields))
    except ValueError:
        return None


def _is_number(text: str) -> bool:
    return _numbers([text]) is not None


def may_name_classes(member: Member) -> bool:
    path = member.path.lower()
    return path.endswith((".yaml", ".yml", ".names")) or path.rpartition("/")[2] in _NAME_LISTS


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


def load_yaml(path: str, text: str) -> Any:
    """Every value is a string, a list or a dict."""
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST_YAML:
                raise yaml.YAMLError(f"it nests deeper than {_DEEPEST_YAML} levels")
        # BaseLoader keeps a class named `no` or `007` a string.
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise MircapsError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None


def _yaml_names(member: Member) -> ClassNames | None:
    text = "\n".join(member.text().splitlines()).replace("\t", "  ").replace("\xa0", " ")
    if not re.search(r"""(?im)(^|[{,]) *+["']?names["']?\s*+:""", text):
        return None
    # Paths are never used, and a Windows one in double quotes is not valid YAML.
    text = re.sub(r'(?m)^(path|train|val|test):\s*".*$', "", text)
    loaded = load_yaml(member.path, text)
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
    task = "pose" if "kpt_shape" in settings else settings.get("task")
    long_rows = _LONG_ROWS.get(task, "") if isinstance(task, str) else ""
    return ClassNames(names, long_rows, licence if isinstance(licence, str) else "")


def _listed_names(member: Member) -> ClassNames | None:
    """Lines may start with their id, but so may names: `1 euro`, `2 euro`, `5 euro`."""
    lines = [line.strip() for line in member.text().splitlines() if line.strip() and not line.startswith("#")]
    numbered = [match for line in lines if (match := re.fullmatch(r"(\d{1,9})([\s:,;]+)(.+)", line))]
    by_number = {str(int(match[1])): match[3] for match in numbered}
    ids, names = sorted(map(int, by_number)), set(by_number.values())
    # A long list may skip ids, as COCO's does.
    from_one = ids[:1] == [1] and (1 < len(names) == ids[-1] or len(names) > 20)
    counted = from_one or (ids[:1] == [0] and (ids[-1] < len(ids) or len(names) == len(ids)))
    if len(ids) != len(lines) or not (counted or all(match[2].strip(" ") for match in numbered)):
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


def _refuse_if_ambiguous(texts: Sequence[str]) -> None:
    """Long rows are taken for polygons unless they could as well be a box and then keypoints, an id or an outline."""
    given = (_numbers(_fields(line)[1:]) or [] for text in texts for line in text.splitlines())
    rows = [row for row in given if len(row) > 4 and max(row[:4]) <= 2 and not _has_visibility_flags(row)]
    if fifth := next((row[4] for row in rows if len(row) == 5 and not 0 <= row[4] <= 1), None):
        raise MircapsError(
            f"A label row has {fifth:g} after its box, which is no confidence. If it is an id or the like, give "
            "--format yolo-box. If it is an angle, write each turned box as its four corners."
        )
    if not (rows := [row for row in rows if len(row) > 5]):
        return
    alike = len(set(map(len, rows))) == 1 and (len(rows) >= 3 or len(rows[0]) <= 20)
    # A tracker writes a confidence and an id, which look like the third corner of a triangle.
    tracked = alike and len(rows[0]) == 6 and all(row[5] >= 1 and row[5].is_integer() for row in rows)
    if tracked or sum(_may_follow_a_box(row, alike) for row in rows) >= (0.8 if alike else 0.5) * len(rows):
        raise MircapsError(
            f"The label rows have {len(rows[0])} numbers after the class, which could be a box and then keypoints or "
            "other values, or could be a polygon. Say which: --format yolo-box or --format yolo-polygon. In a "
            "data.yaml, `kpt_shape` or `task: segment` does the same."
        )


def _has_visibility_flags(values: Sequence[float]) -> bool:
    """Whether keypoints of x, y and 0, 1 or 2 follow the box. A polygon has no 2, and no odd count of numbers."""
    if len(values) % 3 != 1 or not (flags := set(values[6::3])) or not flags <= {0, 1, 2}:
        return False
    return 2 in flags or len(values) % 2 == 1 or not any(values[4:]) or _are_in_the_box(values, 3, True)


def _may_follow_a_box(row: Sequence[float], alike: bool) -> bool:
    return any(_are_in_the_box(row, step, alike) for step in (2, 3) if (len(row) - 4) % step == 0)


def _are_in_the_box(row: Sequence[float], step: int, alike: bool) -> bool:
    """Whether the first four numbers, as a box, hold the points after them. `alike`: all rows have one length."""
    x, y, width, height = row[:4]

    def inside(across: float, down: float) -> bool:
        return abs(across - x) <= width * (0.5 + _SLACK) and abs(down - y) <= height * (0.5 + _SLACK)

    # A keypoint that was not labelled is written as 0 0.
    points = [point for point in zip(row[4::step], row[5::step], strict=True) if any(point)]
    if not all(inside(*point) for point in points):
        return False
    # A small polygon fits such a box too. But then so does its second corner, and its first is often on its edge.
    xs, ys = [point[0] for point in points] or [x], [point[1] for point in points] or [y]
    tight = max(abs(max(xs) - min(xs) - width), abs(max(ys) - min(ys) - height)) < 0.01
    return tight or not inside(width, height) or (alike and min(xs) < x < max(xs) and min(ys) < y < max(ys))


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
