"""A caption file, however it is laid out, as one caption per row."""

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.columns import Column, Indices, map_distinct, numbers, owners_of, texts
from mircaps_core.errors import MircapsError
from mircaps_core.printable import counted
from mircaps_core.report import Report
from mircaps_fetch.labels.model import note_unread
from mircaps_fetch.tables.cells import Cells, path_option, read_cells
from mircaps_fetch.tables.headers import Meanings, as_option, aspect_named, holds_words, meanings_of, squeezed
from mircaps_fetch.tree import Member

LONGEST_CAPTION = 20_000

_QUOTED_LIST = r"""(?s)^\[\s*['"].*['"]\s*\]$"""
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_LIST_OF_STRINGS = re.compile(rf"\[\s*+(?:(?:{_STRING})[\s,]*+)++\]")
_NESTED = r"""^\[?\s*\{['"].*\}\s*\]?$"""
_SENTENCE = r"(?:\pL+,? ){3}\pL|[\p{Han}\p{Hiragana}\p{Thai}]{6}"
_SAYS_TEXT = re.compile("caption(?!type|aspect|id|origin)|descri|answer|alttext|^alt$|title|prompt|phrase")
_SAYS_LABEL = re.compile("class|label|categor|tags|objects")
# How the names of caption columns start that belong to the other level.
_OTHER_LEVEL = {"image": ("region", "crop", "box"), "region": ("global", "image")}


@dataclass(frozen=True)
class CaptionFile:
    member: Member
    level: Literal["image", "region"]
    # Stored with each caption. Giving the same origin again replaces its captions; another adds to them.
    origin: str
    # Only images whose path starts with this can be meant.
    within: str = ""
    # What else the same file was given as: "image" or "region" captions, or "metadata".
    also: frozenset[str] = frozenset()


@dataclass
class CaptionRows:
    """`keys` has a row per record of the file and a column per meaning; `record` is each caption's row in it."""

    file: CaptionFile
    keys: dict[str, Column]
    headers: dict[str, str]
    record: Indices
    text: Column
    aspect: Column
    # For the summary.
    notes: Sequence[str] = ()
    # The records whose only text is in a column that was not read.
    passed_over: Sequence[int] = ()
    # For each record, as Karpathy's and RefCOCO's files state it.
    split: Column | None = None


def read_captions(file: CaptionFile, overrides: Mapping[str, str]) -> CaptionRows:
    def is_header(row: Sequence[str]) -> bool:
        found = meanings_of(row, overrides)
        return bool(found.captions and found.columns.keys() & {"image", "crop"})

    cells = read_cells(file.member, is_header)
    if not cells.columns:
        return CaptionRows(file, {"image": texts([])}, {"image": ""}, np.empty(0, np.int64), texts([]), texts([]))
    header = cells.header or _implied_header(cells, file)
    if not is_header(header):
        advice = "Which names the image, and which holds the caption? Say so with --columns image=NAME,caption=NAME."
        raise MircapsError(
            f"{file.member.path} has the columns {', '.join(header[:30])}. "
            + (advice if len(header) > 1 else "Give it one that names the image and one that holds the caption.")
        )
    found = meanings_of(header, overrides)
    foreign = {number for number, name in enumerate(header) if squeezed(name).startswith(_OTHER_LEVEL[file.level])}
    found.captions = {at: aspect for at, aspect in found.captions.items() if at not in foreign} or found.captions
    if cells.overfull and list(found.captions) != [len(header) - 1]:
        raise MircapsError(
            f"{file.member.path} has rows with more cells than its header, so its captions would be cut. "
            "Put quotation marks around the cells that contain the separator."
        )
    keys = {meaning: cells.columns[number] for meaning, number in found.columns.items()}
    others = [at for at in range(len(header)) if at not in {*found.captions, *found.columns.values()}]
    unread = [at for at in others if at not in foreign and _may_hold_captions(header[at], cells.columns[at])]
    record, text, aspect = _one_per_row(cells, found, file)
    passed_over = np.empty(0, np.int64)
    if unread:
        # A row whose only text is in such a column is counted as that, and not as an empty caption.
        elsewhere = np.any([numbers(pc.not_equal(cells.columns[at], "")) for at in unread], axis=0)
        filled = numbers(pc.not_equal(text, ""))
        elsewhere[record[filled]] = False
        passed_over, present = np.flatnonzero(elsewhere), ~elsewhere[record]
        record, text, aspect = record[present], text.filter(present), aspect.filter(present)
    if "aspect" in keys and len(found.captions) == 1:
        named = map_distinct(keys["aspect"], lambda name: aspect_named(name) or name.lower() or None, pa.string())
        aspect = named.take(record)
    headers = {meaning: squeezed(header[number]) for meaning, number in found.columns.items()}
    # pandas calls its row numbers `index`.
    if "crop" in keys and headers.get("index") == "index" and len(pc.unique(keys["index"])) == len(keys["index"]):
        del keys["index"], headers["index"]
    notes = _unread_notes(cells, header, found, unread, foreign, file)
    split = next((cells.columns[at] for at in others if squeezed(header[at]) == "split"), None)
    return CaptionRows(file, keys, headers, record, text, aspect, notes, passed_over.tolist(), split)


def _may_hold_captions(name: str, column: Column) -> bool:
    return holds_words(column, r"\pL" if _SAYS_TEXT.search(squeezed(name)) else _SENTENCE)


def _unread_notes(
    cells: Cells, header: list[str], found: Meanings, unread: list[int], foreign: set[int], file: CaptionFile
) -> list[str]:
    report, name, path = Report(), file.member.name, path_option(file.member)
    plain = [at for at in unread if not holds_words(cells.columns[at], _NESTED)]
    option = "+".join(as_option(header[at], column=True) for at in (*found.captions, *plain))
    note_unread(report, name, [header[at] for at in plain], f"--columns caption={option}")
    note_unread(report, name, [header[at] for at in unread if at not in plain])
    if not file.also - {"metadata"}:
        other = [header[at] for at in foreign & meanings_of(header, {}).captions.keys() - found.captions.keys()]
        note_unread(report, name, other, f"also --{'region-' * (file.level == 'image')}captions {path}")
    if file.level == "image" and "metadata" not in file.also:
        labels = [each for at, each in enumerate(header) if at not in unread and _SAYS_LABEL.search(squeezed(each))]
        note_unread(report, name, set(labels) - {header[at] for at in found.captions}, f"also --metadata {path}")
    note_unread(report, name, [f"the sheet {sheet}" for sheet in cells.other_sheets], "save each as a file of its own")
    return report.notes


def _implied_header(cells: Cells, file: CaptionFile) -> list[str]:
    """Without a header, only the two plain forms are certain."""
    width = len(cells.columns)
    numbered = width > 2 and re.fullmatch(r"\d+", cells.columns[1][0].as_py()) is not None
    if width == 2:
        return ["file_name", "caption"]
    if width == 3 and numbered and file.level == "region":
        return ["file_name", "index", "caption"]
    raise MircapsError(
        f"{file.member.path} has {counted(width, 'column')} and no header. Give their numbers, as in "
        f"--columns image=1,{'index=2,' if file.level == 'region' else ''}caption={width}."
    )


def _one_per_row(cells: Cells, found: Meanings, file: CaptionFile) -> tuple[Indices, Column, Column]:
    records, columns, aspects = [], [], []
    for number, aspect in found.captions.items():
        column, record = cells.columns[number], np.arange(len(cells.columns[number]))
        if (longest := pc.max(pc.binary_length(column)).as_py() or 0) > LONGEST_CAPTION:
            raise MircapsError(
                f"{file.member.path} has a caption of {longest:,} bytes; the limit is {LONGEST_CAPTION:,}. "
                "Is a quotation mark not closed?"
            )
        if holds_words(column[:20], _NESTED):
            raise MircapsError(
                f"{file.member.path} has records where captions belong. Give each caption as plain text."
            )
        if pc.any(pc.starts_with(column, "[")).as_py() and holds_words(column, _QUOTED_LIST):
            listed = pa.array(map(_listed_captions, column.to_pylist()), pa.list_(pa.string()))
            column, record = listed.flatten(), owners_of(listed)
        # A blank cell of a wide row, or a blank row, is no caption. A lone blank caption is reported later.
        present = numbers(pc.not_equal(column, ""))
        if len(found.captions) == 1 and not present.all():
            present |= numbers(pc.not_equal(cells.columns[next(iter(found.columns.values()))], ""))[record]
        records.append(record[present])
        columns.append(column if present.all() else column.filter(present))
        aspects.append(pa.repeat(pa.scalar(aspect, pa.string()), len(records[-1])))
    if len(columns) == 1:
        return records[0], columns[0], aspects[0]
    order = np.argsort(np.concatenate(records), kind="stable")
    text = pa.concat_tables(pa.table({"text": column}) for column in columns)["text"]
    return np.concatenate(records)[order], text.take(order), pa.concat_arrays(aspects).take(order)


def _listed_captions(cell: str) -> list[str]:
    """pandas writes a list of captions into one cell as `['A dog.', 'A cat.']`, and an array without the commas."""
    if not _LIST_OF_STRINGS.fullmatch(cell):
        return [cell]
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            captions = [ast.literal_eval(item) for item in re.findall(_STRING, cell)]
        # JSON writes an emoji as two halves.
        return [caption.encode("utf-16", "surrogatepass").decode("utf-16") for caption in captions]
    except (ValueError, SyntaxError):
        return [cell]
