"""Names each kind of file in an input that nothing read, with the option that reads it."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_core.report import Report
from mircaps_fetch.labels.formats import BRINGING_IMAGES, COUNTED_SUFFIXES, readers_for
from mircaps_fetch.labels.model import NO_OPTIONS, Labelled, ReadOptions, first_and_count, note_unread
from mircaps_fetch.labels.pairing import beside_images
from mircaps_fetch.tables.cells import JSON_SUFFIXES, SHEET_SUFFIXES, Cells, path_option, read_cells
from mircaps_fetch.tables.headers import as_option, meanings_of, names_an_image, squeezed
from mircaps_fetch.tree import Member

_NO_LABELS = re.compile(
    r"(?i)(readme|licen[cs]e|citation|notice|requirements|thumbs\.db|desktop\.ini).*"
    r"|.*\.(md|rst|pdf|html?|py|pyc|ipynb|sh|bat|cache|cfg|data|toml|pt|pth|weights|onnx)"
)
_MOST_NAMED = 12
_ROWS_LOOKED_AT = 20


def name_unread(
    left: Sequence[Member], labelled: Labelled, has_image_files: bool, options: ReadOptions, report: Report
) -> None:
    """`left` are the files that are neither images nor were read. Many of one kind get one note."""
    if labelled.format == "paper" and any(each.name == "manifest.json" for each in left):
        return  # a dataset folder, whose other files hold the same again
    columns = options.columns
    left = [each for each in left if each.suffix not in COUNTED_SUFFIXES and not _NO_LABELS.fullmatch(each.name)]
    masks, left = ([each for each in left if (each.suffix in IMAGE_SUFFIXES) == wanted] for wanted in (True, False))
    if masks and labelled.format != "paper":  # whose reader has counted them
        note_unread(report, "", [f"{first_and_count(masks)}, taken for masks"])
    images, advised = [image.member for image in labelled.images], set[str]()
    stems = {image.stem.lower() for image in images} if left else set()

    def is_an_image(cell: str) -> bool:
        """A table's first rows may be of images that are not here, and ids have digits."""
        name = cell.lower().replace("\\", "/").rpartition("/")[2]
        return names_an_image(name) or name in stems or ("." not in name and any(map(str.isdecimal, name)))

    for name, reader in readers_for(left, NO_OPTIONS):
        with suppress(MircapsError):
            # A folder with a JSON file for each image, as img2dataset writes it, is read only when asked for.
            asked = name == "webdataset" and labelled.format == "images"
            found = reader.find([*images, *left], ReadOptions(columns=columns, named=asked))
            found = [file for file in found if file.path not in advised and name != labelled.format]
            # A table with captions is about the labels that were read, and need not take their place.
            if found and not (
                name in ("csv", "imagefolder") and "-captions " in (_advice(found[0], columns, is_an_image) or "")
            ):
                option = f"--format {name}" + ", with PATH as --labels" * options.named
                # Frames and the images of rows are out of other formats' reach.
                works = name in BRINGING_IMAGES or has_image_files
                note_unread(report, "", [first_and_count(found)], option * works)
                advised.update(file.path for file in found)
    by_suffix: dict[str, list[Member]] = defaultdict(list)
    for file in left:
        by_suffix[file.suffix] += [file] * (file.path not in advised)
    for suffix, files in by_suffix.items():
        of_one_image = {file.path for file in beside_images([*images, *files], suffix)}
        few = [file for file in files if file.path not in of_one_image][:_MOST_NAMED]
        for file in few:
            if (advice := _advice(file, columns, is_an_image)) is not None:
                note_unread(report, "", [file.path], advice)
        if others := [file for file in files if file not in few]:
            note_unread(report, "", [first_and_count(others)])


def _advice(file: Member, columns: Mapping[str, str], is_an_image: Callable[[str], bool]) -> str | None:
    """The option that reads this file; "" if there is none, and None if it only lists images or holds settings."""
    try:
        if file.suffix in (".yaml", ".yml"):
            return "" if any(names_an_image(word.strip("\"':,")) for word in file.text().split()) else None
        if file.suffix == ".txt" and all(
            len(line.split()) < 2 and not re.search("[,;|]", line) for line in file.text().splitlines()
        ):
            return None
        if file.suffix not in (*JSON_SUFFIXES, *SHEET_SUFFIXES, ".txt", ".token"):
            return ""
        cells = read_cells(file, lambda row: "image" in meanings_of(row, columns).columns, _ROWS_LOOKED_AT)
    except MircapsError:
        return ""
    return (
        _table_advice(path_option(file), cells, columns, is_an_image) if cells.columns and len(cells.columns[0]) else ""
    )


def _table_advice(path: str, cells: Cells, columns: Mapping[str, str], is_an_image: Callable[[str], bool]) -> str:
    first = [next(filter(None, column.to_pylist()), "") for column in cells.columns]
    names = [as_option(name, column=True) for name in cells.header or map(str, range(1, len(first) + 1))]
    found = meanings_of(cells.header or (), columns)
    if "image" in found.columns and not any(map(is_an_image, cells.columns[found.columns["image"]].to_pylist())):
        return ""
    if re.search(r"\.(jsonl|parquet)'?$", path) and "image" in found.columns and any('"bbox' in cell for cell in first):
        return "--format imagefolder"
    if found.captions and found.columns.keys() & {"image", "crop"}:
        counted = "index" in found.columns and squeezed(names[found.columns["index"]]) not in ("index", "idx")
        of_boxes = counted or found.columns.keys() & {"crop", "annotation", "bbox", "x"}
        return f"--{'region-' if of_boxes else ''}captions {path}"
    image = found.columns.get("image", next((at for at, cell in enumerate(first) if names_an_image(cell)), None))
    if image is None:
        return ""
    sides = [name for at, name in enumerate(names) if at != image and re.fullmatch(r"-?[\d.,]+", first[at])]
    words = [at for at, cell in enumerate(first) if at != image and any(map(str.isalpha, cell))]
    facts = f"--metadata {path}" + f" --columns image={names[image]}" * (
        "image" not in found.columns and bool(cells.header)
    )
    if len(sides) == 4:
        corners = ",".join(map("=".join, zip(("x", "y", "right", "bottom"), sides, strict=True)))
        named = f"image={names[image]},{corners},category={names[words[0]] if words else ''}"
        return f"--format csv --columns {named} if those are the corners of boxes, or else {facts}"
    sentences = [names[at] for at in words if first[at].count(" ") > 1 and first[at][0] not in "[{"]
    if sentences and {"license", "licence"}.isdisjoint(map(squeezed, names)):
        return f"--captions {path} --columns image={names[image]},caption={'+'.join(sentences)}"
    return facts
