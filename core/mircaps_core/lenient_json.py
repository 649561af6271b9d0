"""JSON as Python writes it."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

# Strings are stepped over, so that a NaN in a caption stays a word.
_UP_TO_A_NON_NUMBER = re.compile(rb'((?:[^"NI-]++|-(?!I)|"(?:[^"\\]++|\\.)*+")*+)(?:NaN|-?Infinity)')
_POSITION = re.compile(r"\(byte (\d+)\)")


def decode_json(data: bytes | msgspec.Raw, kind: Any = Any, *, first_line: int = 1) -> Any:
    """Decode into `kind`, reading the NaN that `json.dump` and pandas write as null. Raises ValueError."""
    try:
        try:
            return msgspec.json.decode(data, type=kind, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            data = _with_nulls(bytes(data))
            return msgspec.json.decode(data, type=kind, strict=False)
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError(_POSITION.sub(lambda at: _line_of(bytes(data), int(at[1]), first_line), str(error))) from None


def json_lines(data: bytes, kind: Any = Any) -> Iterator[Any]:
    """`decode_json` of each line that is not blank."""
    for number, line in enumerate(re.finditer(rb"[^\r\n]*+(?:\r\n?|\n|$)", data), 1):
        if line[0].strip():
            try:
                yield decode_json(line[0], kind, first_line=number)
            except ValueError as error:
                raise ValueError(error if "(line " in str(error) else f"{error} (line {number})") from None


def _with_nulls(data: bytes) -> bytes:
    if b"NaN" not in data and b"Infinity" not in data:
        return data
    result, done = bytearray(), 0
    while found := _UP_TO_A_NON_NUMBER.match(data, done):
        result += found[1] + b"null"
        done = found.end()
    return bytes(result + data[done:]) if done else data


def _line_of(data: bytes, position: int, first_line: int) -> str:
    line, start = first_line + data.count(b"\n", 0, position), data.rfind(b"\n", 0, position) + 1
    return f"(line {line}, near {data[max(start, position - 20) : position + 20].decode(errors='ignore').strip()!r})"
