"""Decoding the records of a JSON label file, while noting every field that is not read."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from mircaps_core.lenient_json import decode_json
from mircaps_core.report import Report
from mircaps_fetch.labels.model import note_unread
from mircaps_fetch.tables.headers import as_option, names_text, squeezed

_NO_LABEL = re.compile(
    r"(?i)(.*[_ ]|image)?(url|date|path|file|licen[cs]e|id|width|height|area|data)|date[_ ].*|file_?name"
    r"|extra|rotation|source|labelled_categories|info|type|version|kie_linking"
)
_MOST_OTHER_FIELDS = 200
_NONE = Meta(max_length=0)
_Empty = Annotated[str, _NONE] | Annotated[list[Any], _NONE] | Annotated[dict[str, Any], _NONE] | bool | None
_Zero = Annotated[float, Meta(ge=0, le=0)]


class Records:
    """Decodes records of a kind that has `captions`. `unread` gains the other fields that hold something.

    The decoder forbids the fields that it has not met, so only a record with a new one costs a closer look.
    """

    def __init__(self, kind: type[msgspec.Struct], unread: set[str], columns: Mapping[str, str]) -> None:
        self._kind, self._unread, self._wanted = kind, unread, squeezed(columns.get("caption", ""))
        self._known = {field.encode_name for field in msgspec.structs.fields(kind)}
        # By its name in the file: each further field's name in the record, and its type.
        self._others: dict[str, tuple[str, Any]] = {}
        self._renew()

    def decode(self, raw: bytes | Raw) -> Any:
        """Raises ValueError."""
        try:
            return self._decode(raw)
        except (ValueError, RecursionError):
            record, before = decode_json(raw, self._kind), dict(self._others)
        for name, value in decode_json(raw).items():
            if name in self._known:
                continue
            kind: Any
            if self._wanted and squeezed(name) == self._wanted:
                record.captions, kind = value, Any
            elif value and value is not True:
                self._unread.add(name)
                kind = Raw
            else:
                kind = _Empty | _Zero
            field, earlier = self._others.get(name, ("captions" if kind is Any else f"other_{len(self._others)}", None))
            if earlier is not Raw and len(self._others) < _MOST_OTHER_FIELDS and re.fullmatch(r"[\w .:-]+", name):
                self._others[name] = field, kind
        if before != self._others:
            self._renew()
        return record

    def _renew(self) -> None:
        fields = {
            own: (own, kind, msgspec.field(default=None, name=name)) for name, (own, kind) in self._others.items()
        }
        kind = msgspec.defstruct("Record", fields.values(), bases=(self._kind,), forbid_unknown_fields=True, gc=False)
        self._decode = msgspec.json.Decoder(kind, strict=False).decode


def note_unread_fields(report: Report, where: str, fields: Iterable[str], others: Iterable[str] = ()) -> None:
    """`fields` are those of `Records`, which `--columns` reaches."""
    texts = sorted(filter(names_text, fields))[:3]
    for name in texts:
        note_unread(report, where, [name], f"--columns caption={as_option(name, column=True)}")
    note_unread(report, where, [name for name in {*fields, *others} - {*texts} if not _NO_LABEL.fullmatch(name)])
