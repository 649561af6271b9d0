"""Reading predictions and ground truth, and finding the row that a prediction is about."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from mircaps_core.arguments import File
from mircaps_core.chosen import coco_id
from mircaps_core.columns import Indices
from mircaps_core.errors import MircapsError
from mircaps_core.lenient_json import decode_json, json_lines, starts_with_a_record

T = TypeVar("T")
Id: TypeAlias = int | str

NOT_SCORED = "predictions left out: about no scored row"


class CocoImage(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    width: int | None = None
    height: int | None = None
    # These three are in our exports.
    image_id: Id = ""
    source: str = ""
    labelled_categories: list[str] | None = None


def read_object(file: File, kind: type[T], shape: str) -> T:
    """`shape` tells the user what the file should hold."""
    data = _content(file)
    try:
        found: T = decode_json(data, kind)
    except ValueError as error:
        raise _malformed(file, error, shape) from None
    return found


def read_records(file: File, kind: type[T], shape: str) -> list[T]:
    """A JSON list, the `annotations` of a COCO file, JSON Lines, or a folder with a JSON file for each record."""
    if (path := Path(file).expanduser()).is_dir():
        if not (files := sorted(path.glob("*.json"))):
            raise MircapsError(f"The folder {file} holds no .json file. Give JSON of the form {shape}.")
        return [read_object(each, kind, shape) for each in files]
    data = _content(file)
    try:
        found: list[T] = _records(data, kind)
    except ValueError as error:
        raise _malformed(file, error, shape) from None
    return found


def _records(data: bytes, kind: Any) -> Any:
    if not data.lstrip().startswith(b"{"):
        return decode_json(data, list[kind])
    try:
        document = decode_json(data, dict[str, msgspec.Raw])
    except ValueError:
        if not starts_with_a_record(data):
            raise
        return list(json_lines(data, kind))
    return decode_json(document["annotations"], list[kind]) if "annotations" in document else [decode_json(data, kind)]


def _content(file: File) -> bytes:
    if not (path := Path(file).expanduser()).is_file():
        raise MircapsError(f"There is no file {file}. Check the path.")
    if not (data := path.read_bytes()):
        raise MircapsError(f"{file} is empty, as a failed run leaves it. Write it again.")
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeError:
        raise MircapsError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _malformed(file: File, error: Exception, shape: str) -> MircapsError:
    return MircapsError(f"{file} cannot be read: {error}. It should be JSON of the form {shape}.")


class Rows:
    """The scored rows by their ids, and by any other name that only one of them has."""

    def __init__(self, ids: Sequence[Id], other_names: Iterable[Iterable[Id]] = ()) -> None:
        self.ids = [str(each) for each in ids]
        self._places: dict[str, int] = {}
        for at, names in enumerate(other_names):
            for name in map(str, names):
                self._places[name] = at if self._places.get(name, at) == at else -2
        self._places |= {name: at for at, name in enumerate(self.ids)}

    @classmethod
    def of_dataset(cls, ids: Sequence[str]) -> "Rows":
        """An export's numbers serve too, and the file stems that Ultralytics writes, with or without the source."""
        return cls(ids, ((coco_id(each), each.replace("/", ".", 1), *_stems(each.partition("/")[2])) for each in ids))

    @classmethod
    def of_coco(cls, images: Sequence[CocoImage], file: File) -> "Rows":
        if len({str(image.id) for image in images}) < len(images):
            raise MircapsError(f"{file} gives one id to several images, so they cannot be told apart. Correct it.")
        return cls([image.id for image in images], ([*filter(None, (i.image_id, i.file_name))] for i in images))

    def places(self, names: Sequence[Id]) -> Indices:
        """-1 for a name that no row has."""
        place_of = {name: self._places.get(str(name), -1) for name in set(names)}
        if shared := [name for name, at in place_of.items() if at == -2]:
            raise MircapsError(
                f"Several rows are named {shared[0]!r}. Use full ids, or predict and score one --source at a time."
            )
        return np.fromiter(map(place_of.__getitem__, names), np.int64, len(names))

    def find(self, names: Sequence[Id], file: File, left_out: Counter[str]) -> Indices:
        """The places of a predictions file's rows."""
        places = self.places(names)
        if len(names) and (places < 0).all():
            raise MircapsError(
                f"No prediction in {file} is about a scored row: it has ids such as {names[0]!r}, and the rows such "
                f"as {self.ids[0]!r}. Check the ids, the split and the filters."
            )
        left_out[NOT_SCORED] += int((places < 0).sum())
        return places

    def one_each(self, names: Sequence[Id], values: Sequence[T], file: File, left_out: Counter[str]) -> dict[int, T]:
        """By place, for tasks with one prediction a row."""
        if not names:
            raise MircapsError(f"{file} holds no predictions. Check that they were written.")
        found: dict[int, T] = {}
        for at, value in zip(self.find(names, file, left_out).tolist(), values, strict=True):
            if at in found:
                raise MircapsError(f"{file} has several predictions for {self.ids[at]}. Keep one for each row.")
            if at >= 0:
                found[at] = value
        return found


def _stems(stem: str) -> list[str]:
    return [stem, stem.lstrip("0") or "0"] if stem.isdigit() else [stem]
