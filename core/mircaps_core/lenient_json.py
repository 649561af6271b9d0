"""JSON as Python writes it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

# Strings are stepped over, so that a NaN in a caption stays a word.
_UP_TO_A_NON_NUMBER = re.compile(rb'((?:[^"NI-]++|-(?!I)|"(?:[^"\\]++|\\.)*+")*+)(?:NaN|-?Infinity)')
_FIRST_LINE = re.compile(rb"\s*+[^\r\n]*+")
_BYTES_AT_ONCE = 100_000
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


def starts_with_a_record(data: bytes) -> bool:
    """Whether the first line is a whole JSON object, as in JSON Lines."""
    try:
        return bool((line := _FIRST_LINE.match(data)) and decode_json(line[0], dict[str, msgspec.Raw]))
    except ValueError:
        return False


def json_lines(data: bytes, kind: Any = Any) -> Iterator[Any]:
    """`decode_json` of each line that is not blank."""
    decoder, start, first_line = msgspec.json.Decoder(kind, strict=False), 0, 1
    while start < len(data):
        end = data.find(b"\n", start + _BYTES_AT_ONCE) + 1 or len(data)
        lines = data[start:end].splitlines()
        try:
            records: Iterable[Any] = list(map(decoder.decode, filter(None, lines)))
        except (ValueError, RecursionError):
            records = (_line(line, kind, number) for number, line in enumerate(lines, first_line) if line.strip())
        yield from records
        start, first_line = end, first_line + len(lines)


def as_list(value: Any) -> list[Any]:
    """For a field that holds either one value or a list of them."""
    return value if isinstance(value, list) else [value]


def _line(line: bytes, kind: Any, number: int) -> Any:
    try:
        return decode_json(line, kind, first_line=number)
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
