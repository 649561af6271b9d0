"""Image files without their private metadata: positions, serial numbers, names, comments and embedded thumbnails.

Each format keeps only the parts that are known to be needed to show it: the encoded pixels, the colour profile and the
orientation. A file that has nothing else comes back as it is.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import ExifTags, Image

from mircaps_core.images.reading import BadImage, decode, read_header

JPEG_START = b"\xff\xd8"

_EXIF = b"Exif\0\0"
_APP0, _APP1, _APP15, _COMMENT, _START_OF_SCAN, _END_OF_IMAGE = 0xE0, 0xE1, 0xEF, 0xFE, 0xDA, 0xD9
# Restarts, the start of an image, and padding.
_NO_SEGMENT = {*range(0xD0, 0xD9), 0xFF}
# The colour profile, and how the channels are encoded.
_JPEG_APPLICATIONS = {0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}
_PNG_CHUNKS = b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP sBIT cICP mDCV cLLI bKGD pHYs acTL fcTL fdAT".split()
_WEBP_CHUNKS = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP")
_GIF_APPLICATIONS = (b"NETSCAPE2.0", b"ANIMEXTS1.0", b"ICCRGBG1012")
# Size, layout, compression, orientation, resolution and colour.
_TIFF_TAGS = {
    *(254, 256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 280, 281, 282, 283, 284, 292, 293, 296, 301),
    *(317, 318, 319, 320, 322, 323, 324, 325, 332, 338, 339, 340, 341, 347, 529, 530, 531, 532, 34675),
}
_TIFF_NUMBERS = {3: "H", 4: "I", 16: "Q"}
_TIFF_SIZES = {3: 2, 8: 2, 4: 4, 9: 4, 11: 4, 5: 8, 10: 8, 12: 8, 16: 8, 17: 8}
# The boxes inside which there are others, and how many bytes come before those.
_AVIF_CONTAINERS = {b"meta": 4, b"moov": 0, b"trak": 0, b"iprp": 0, b"ipco": 0}
_AVIF_PRIVATE = (b"udta", b"udes", b"uuid", b"xml ", b"free", b"skip", b"mpvd", b"sefd")
_AVIF_IMAGES = (b"av01", b"grid", b"tmap", b"sato")


def stripped(data: bytes) -> bytes:
    """The file with the same encoded pixels, and nothing private. Raises BadImage if it is no image."""
    with suppress(LookupError, ValueError, StopIteration, struct.error, BadImage):
        strip = next(strip for start, strip in _FORMATS if start.match(data))
        if (result := strip(data)) == data:
            return data
        if strip is _jpeg or read_header(result) == read_header(data):
            return result
    # A container that only a forgiving decoder can follow: the same pixels, in a new one.
    return as_png(Image.fromarray(decode(data)))


def as_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


@cache
def _exif_of(orientation: int) -> bytes:
    """A TIFF directory that states only the orientation, or nothing for an upright image."""
    entry = struct.pack(">HHIHH", ExifTags.Base.Orientation, 3, 1, orientation, 0)
    return b"MM\0*\0\0\0\x08\0\x01" + entry + bytes(4) if orientation != 1 else b""


def _jpeg(data: bytes) -> bytes:
    """Whatever follows the first image's end goes too: previews, depth maps and clips."""
    kept, at, may_be_turned, changed = [JPEG_START], 2, False, False
    view, next_segment, in_scan = memoryview(data), _segment_finder(data), False
    while (start := next_segment(at)) >= 0:
        if in_scan:
            kept.append(view[at:start])  # type: ignore[arg-type]
        changed |= start > at and not in_scan
        kind = data[start + 1]
        at = start + 2 + (0 if kind == _END_OF_IMAGE else int.from_bytes(data[start + 2 : start + 4]))
        segment, in_scan = data[start:at], kind == _START_OF_SCAN
        if kind == _APP0 and segment.startswith(b"JFIF\0", 4):
            public = b"\xff\xe0\0\x10" + segment[4:16].ljust(12, b"\0") + b"\0\0"  # without its thumbnail
        elif kind == _COMMENT or _APP0 <= kind <= _APP15:
            public = segment if kind in _JPEG_APPLICATIONS and segment.startswith(_JPEG_APPLICATIONS[kind], 4) else b""
        else:
            public = segment
        may_be_turned |= kind == _APP1
        changed |= public != segment
        kept.append(public)
        if kind == _END_OF_IMAGE:
            changed |= at < len(data)
            break
    else:
        kept.append(data[at:])
    if not changed:
        return data
    if may_be_turned and (exif := _exif_of(read_header(data).orientation)):
        segment = b"\xff\xe1" + (len(_EXIF + exif) + 2).to_bytes(2) + _EXIF + exif
        kept.insert(2 if kept[1].startswith(b"\xff\xe0") else 1, segment)
    return b"".join(kept)


def _segment_finder(data: bytes) -> Callable[[int], int]:
    """Gives where the next segment starts, or -1. In the pixels' code, 0xFF is followed only by 0 or a restart."""
    values = np.frombuffer(data, np.uint8)
    pairs = values[1:] | 0x3F
    pairs &= values[:-1]
    find = pairs.tobytes().find  # 0xFF where the file has 0xFF, then 0xC0 or more

    def next_segment(at: int) -> int:
        while (at := find(0xFF, at)) >= 0 and data[at + 1] in _NO_SEGMENT:
            at += 1
        return at

    return next_segment


def _png(data: bytes) -> bytes:
    kept, at, exif = [data[:8]], 8, _exif_of(read_header(data).orientation)
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        if kind in _PNG_CHUNKS:
            kept.append(data[at : at + size + 12])
        if kind == b"IHDR" and exif:
            kept.append(len(exif).to_bytes(4) + b"eXIf" + exif + zlib.crc32(b"eXIf" + exif).to_bytes(4))
        at = len(data) if kind == b"IEND" else at + size + 12
    return b"".join(kept)


def _webp(data: bytes) -> bytes:
    kept, at, exif = [b"WEBP"], 12, _exif_of(read_header(data).orientation)
    end = min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while at + 8 <= end:
        kind, size = struct.unpack_from("<4sI", data, at)
        chunk = data[at : (at := at + 8 + size + size % 2)]
        if kind == b"VP8X":  # whose flags announce EXIF and XMP
            chunk = chunk[:8] + bytes([chunk[8] & ~0x0C | (0x08 if exif else 0)]) + chunk[9:]
        kept.append(chunk if kind in _WEBP_CHUNKS else b"")
    content = b"".join(kept) + (b"EXIF" + len(exif).to_bytes(4, "little") + exif if exif else b"")
    return b"RIFF" + len(content).to_bytes(4, "little") + content


def _gif(data: bytes) -> bytes:
    def palette_size(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    at = 13 + palette_size(data[10])
    kept = [data[:at]]
    while data[at : at + 1] in (b",", b"!"):
        start, is_frame = at, data[at] == ord(",")
        at += 11 + palette_size(data[at + 9]) if is_frame else 2
        while data[at]:
            at += data[at] + 1
        block = data[start : (at := at + 1)]
        if is_frame or block[1] == 0xF9 or (block[1] == 0xFF and block[3:14] in _GIF_APPLICATIONS):
            kept.append(block)
    return b"".join(kept) + b";"


def _tiff(data: bytes) -> bytes:
    """The first page's needed parts stay where they are, so that offsets hold. All else is blanked."""
    order, big = "<" if data[:2] == b"II" else ">", b"+" in data[2:4]
    offset, count = (struct.Struct(order + kind) for kind in ("QQ" if big else "IH"))
    entry = struct.Struct(f"{order}HH{offset.format[1]}{offset.size}s")
    (directory,) = offset.unpack_from(data, offset.size)
    ranges, entries, numbers = [(0, 2 * offset.size)], [], {}
    for number in range(count.unpack_from(data, directory)[0]):
        tag, kind, length, value = fields = entry.unpack_from(data, directory + count.size + number * entry.size)
        if tag in _TIFF_TAGS:
            entries.append(entry.pack(*fields))
            if (size := length * _TIFF_SIZES.get(kind, 1)) > offset.size:
                ranges.append((start := offset.unpack(value)[0], size))
                value = data[start : start + size]
            if kind in _TIFF_NUMBERS:
                numbers[tag] = struct.unpack_from(f"{order}{length}{_TIFF_NUMBERS[kind]}", value)
    if numbers.get(259) == (6,):
        raise ValueError("old-style JPEG keeps its tables outside the strips")
    ranges += zip(*((numbers[324], numbers[325]) if 324 in numbers else (numbers[273], numbers[279])), strict=True)
    listing = count.pack(len(entries)) + b"".join(entries) + offset.pack(0)
    result = bytearray(min(len(data), max(directory + len(listing), *map(sum, ranges))))
    for start, size in ranges:
        result[start : start + size] = data[start : start + size]
    result[directory : directory + len(listing)] = listing
    return bytes(result)


def _avif(data: bytes) -> bytes:
    """Private boxes and items are blanked where they are, so that offsets hold. Readers skip an unknown type."""
    result = bytearray(data)

    def blank(start: int, end: int) -> None:
        result[start:end] = bytes(len(result[start:end]))

    def visit(start: int, end: int) -> None:
        for kind, at, first, last in _boxes(data, start, end):
            if kind in _AVIF_PRIVATE:
                result[at + 4 : at + 8] = b"free"
                blank(first, last)
            elif kind in _AVIF_CONTAINERS:
                visit(first + _AVIF_CONTAINERS[kind], last)
            if kind == b"meta":
                for entry, extents in _private_items(data, first + 4, last):
                    for extent in (entry, *extents):
                        blank(*extent)
                    result[entry[0] : entry[0] + 4] = b"skip"

    visit(0, len(data))
    return bytes(result)


def _boxes(data: bytes, at: int, end: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Each ISO media box's type and start, and the start and end of its content."""
    while at < end:
        size, kind = struct.unpack_from(">I4s", data, at)
        first, size = (at + 16, int.from_bytes(data[at + 8 : at + 16])) if size == 1 else (at + 8, size or end - at)
        if not first <= at + size <= end:
            raise ValueError("a box lies outside its parent")
        yield kind, at, first, at + size
        at += size


def _private_items(data: bytes, start: int, end: int) -> Iterator[tuple[tuple[int, int], list[tuple[int, int]]]]:
    """For each item of a `meta` box that is a thumbnail or no image: where its type and name are, and its bytes."""
    boxes = {kind: (first, last) for kind, _, first, last in _boxes(data, start, end)}
    if b"iinf" not in boxes:
        return
    small = set()
    if b"iref" in boxes:
        first, last = boxes[b"iref"]
        width = 4 if data[first] else 2
        # An alpha plane or a tile goes with the thumbnail that it belongs to.
        links = [
            (kind, int.from_bytes(data[at : at + width]), int.from_bytes(data[to : to + width]))
            for kind, _, at, stop in _boxes(data, first + 4, last)
            for to in range(at + width + 2, stop, width)
        ]
        small = {item for kind, item, _ in links if kind == b"thmb"}
        small |= {to for kind, item, to in links if kind == b"dimg" and item in small}
        small |= {item for kind, item, to in links if kind == b"auxl" and to in small}
    extents = _item_extents(data, boxes[b"iloc"][0], boxes.get(b"idat", (0, 0))[0])
    first, last = boxes[b"iinf"]
    for _, _, at, stop in _boxes(data, first + (8 if data[first] else 6), last):
        width = 4 if data[at] > 2 else 2
        item, kind_at = int.from_bytes(data[at + 4 : at + 4 + width]), at + 6 + width
        if item in small or data[kind_at : kind_at + 4] not in _AVIF_IMAGES:
            yield (kind_at, stop), extents.get(item, [])


def _item_extents(data: bytes, at: int, inline_start: int) -> dict[int, list[tuple[int, int]]]:
    """From the content of an `iloc` box."""
    version, extents = data[at], {}
    (offset_size, length_size), (base_size, index_size) = (divmod(sizes, 16) for sizes in data[at + 4 : at + 6])
    at += 6

    def take(size: int) -> int:
        nonlocal at
        return int.from_bytes(struct.unpack_from(f"{size}s", data, (at := at + size) - size)[0])

    for _ in range(take(4 if version == 2 else 2)):
        item, is_inline, _ = take(4 if version == 2 else 2), version and take(2) & 15 == 1, take(2)
        base, own = take(base_size) + inline_start * is_inline, []
        for _ in range(take(2)):
            _, offset, length = take(index_size if version else 0), take(offset_size), take(length_size)
            own.append((base + offset, base + offset + length))
        extents[item] = own
    return extents


def _netpbm(data: bytes) -> bytes:
    """Comments may stand in the header, and among the pixels if those are text."""
    with Image.open(io.BytesIO(data), formats=["PPM"]) as image:
        end = len(data) if data[1:2] in b"123" else image.tile[0].offset
    return re.sub(rb"#[^\r\n]*[\r\n]?", b"", data[:end]) + data[end:]


_FORMATS: list[tuple[re.Pattern[bytes], Callable[[bytes], bytes]]] = [
    (re.compile(JPEG_START), _jpeg),
    (re.compile(rb"\x89PNG"), _png),
    (re.compile(rb"RIFF....WEBP", re.DOTALL), _webp),
    (re.compile(rb"GIF8"), _gif),
    (re.compile(rb"II[*+]\0|MM\0[*+]"), _tiff),
    (re.compile(rb"....ftyp", re.DOTALL), _avif),
    (re.compile(rb"P[1-6f]"), _netpbm),
    (re.compile(rb"BM"), bytes),  # which has no place for metadata
]
