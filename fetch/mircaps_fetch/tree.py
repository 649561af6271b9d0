"""Folders, zips and tars as one list of files that can be read in any order, from any thread.

A member's name is only ever a key: nothing is written under it, so no archive can reach outside the folder.
"""

import bz2
import gzip
import json
import lzma
import os
import shutil
import stat
import struct
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, Self

from isal import igzip_lib, isal_zlib

from mircaps_core.arguments import File
from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import read_small
from mircaps_core.outputs import ASSESSMENT, MARKS, REPORT_FILES, is_own_output, is_report_file, start_of
from mircaps_core.progress import format_bytes, progress
from mircaps_core.report import Report
from mircaps_fetch.space import require_space

MOST_FILES = 5_000_000
MOST_UNPACKED_BYTES = 10**12
LARGEST_FILE = 2_000_000_000
# Images hardly compress, so an archive that swells this much, to over a gigabyte, is not a dataset.
MOST_EXPANSION = 100
_ANY_EXPANSION_BELOW = 10**9

OWN_OUTPUT = "folder skipped: mircaps wrote it (give it as the path to add it)"

VIDEO_SUFFIXES = frozenset((
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".flv", ".wmv", ".asf",
    ".ogv", ".3gp", ".mxf", ".dav", ".h264", ".264", ".h265", ".265", ".hevc",
))  # fmt: skip
_LABEL_FILES = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".arrow")
_LARGEST_TAR_HEADER = 10_000_000

# The last three come from names, numbers and methods that make no sense.
_ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError),
    *(ValueError, OverflowError, NotImplementedError),
)


class Unreadable(MircapsError):
    """One member cannot be read; the others may be fine."""


class _Container:
    """An open file that holds members at known offsets."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self.file.fileno(), size, offset)
        with self._lock:
            self.file.seek(offset)
            return self.file.read(size)


class _Zipped(NamedTuple):
    """What reading needs of a ZipInfo, in a quarter of its memory."""

    size: int
    method: int
    crc: int


class Member(NamedTuple):
    """A file of a tree. `stamp` changes whenever its content may have."""

    path: str
    size: int
    stamp: str
    place: str | _Container
    offset: int = 0
    zipped: _Zipped | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def directory(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def stem(self) -> str:
        name = self.path.rpartition("/")[2]
        return name.rpartition(".")[0] or name

    @property
    def suffix(self) -> str:
        """In lower case."""
        _, dot, suffix = self.path.rpartition(".")
        return "" if not dot or "/" in suffix else dot + suffix.lower()

    def read(self) -> bytes:
        if self.size > LARGEST_FILE:
            raise Unreadable(f"{self.path} is {format_bytes(self.size)}; the limit is {format_bytes(LARGEST_FILE)}.")
        try:
            if isinstance(self.place, str):
                return read_small(self.place)
            if self.zipped:
                return _read_zipped(self.place, self.offset, self.size, self.zipped)
            return self.place.read(self.offset, self.size)
        except (OSError, OverflowError, struct.error, isal_zlib.error, zipfile.BadZipFile) as error:  # type: ignore[misc]
            raise Unreadable(f"{self.path} cannot be read: {error}.") from None

    def is_same(self, other: "Member") -> bool:
        """Whether this is the same file, perhaps reached by another path."""
        return (self.name, self.stamp) == (other.name, other.stamp)

    def holds(self, *words: bytes) -> bool:
        """A quick sign of a format, in UTF-8 or UTF-16."""
        data = self.read().replace(b"\0", b"")
        return all(word in data for word in words)

    def utf8(self) -> bytes:
        """`text` as bytes, which most files are already."""
        data = self.read()
        return data if data.isascii() and b"\0" not in data[:4] else self.text().encode()

    def text(self) -> str:
        """UTF-8, or UTF-16 as Windows saves it; a byte-order mark is dropped."""
        data = self.read()
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise Unreadable(f"{self.path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None


def file_member(path: File) -> Member:
    """A single file on disk, known by its base name."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise MircapsError(f"There is no file {file}. Check the path.")
    return _disk_member(_printable(file.name), str(file), file.stat())


@contextmanager
def open_tree(
    inputs: Iterable[tuple[str, Path]], scratch: Path, report: Report, skip: Path | None = None
) -> Iterator[list[Member]]:
    """The files of folders and archives, sorted by path, each input's under its prefix ("" for the top).

    Compressed tars are unpacked into a nameless file in `scratch`. The directory `skip` is not entered,
    nor is an export, staged version or dataset folder inside an input. Quality reports are left out.
    """
    members: dict[str, Member] = {}
    with ExitStack() as opened:
        for prefix, path in inputs:
            for member in _members(path, scratch, skip, opened, report):
                parts = path_parts(member.path)
                if ".." in parts or member.path.startswith("/") or not parts or parts[0].endswith(":"):
                    report.add("file skipped: its path leads outside the archive", _printable(member.path))
                elif not is_hidden(parts):
                    name = _printable("/".join([prefix, *parts] if prefix else parts))
                    if name in members:
                        report.add("file skipped: a later one has the same path", name)
                    members[name] = member if name == member.path else member._replace(path=name)
                if len(members) > MOST_FILES:
                    raise MircapsError(f"{path} has over {MOST_FILES:,} files, the limit. Add it in parts.")
        yield _without_reports([members[name] for name in sorted(members)])


def path_parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def is_hidden(parts: list[str]) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def _members(path: Path, scratch: Path, skip: Path | None, opened: ExitStack, report: Report) -> Iterator[Member]:
    if path.is_dir():
        yield from _folder_members(path, skip, report)
        return
    if not path.is_file():
        raise MircapsError(f"There is no folder or archive {path}. Check the path.")
    if path.suffix.lower() in (*_LABEL_FILES, *VIDEO_SUFFIXES):
        yield file_member(path)
        return
    container = _Container(opened.enter_context(path.open("rb")))
    spool = _Spool(path, scratch, opened)
    try:
        # A plain tar that ends with a zip would pass for that zip.
        if container.read(257, 5) != b"ustar" and zipfile.is_zipfile(path):
            yield from _without_own_output(_zip_members(path, container, spool, report), report)
        elif _is_tar(path):
            yield from _without_own_output(_tar_members(path, container, spool, report), report)
        elif path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz"):
            raise EOFError("it has no list of files")
        else:
            raise MircapsError(f"{path} is not a folder, a zip or a tar. Give the folder that holds the images.")
    except (*_ARCHIVE_ERRORS, OSError) as error:
        # bz2 reports damage as an OSError without a number.
        if isinstance(error, OSError) and error.errno:
            raise
        raise MircapsError(f"{path} is damaged or incomplete ({error}). Download or pack it again.") from None


def _folder_members(top: Path, skip: Path | None, report: Report) -> Iterator[Member]:
    waiting: list[tuple[str, str, tuple[str, ...]]] = [("", str(top), (os.path.realpath(top), str(skip)))]
    while waiting:
        prefix, directory, above = waiting.pop()
        with os.scandir(directory) as found:
            entries = [entry for entry in found if not entry.name.startswith(".")]
        marks = {entry.name: Path(entry.path) for entry in entries if entry.name in MARKS and entry.is_file()}
        if prefix and is_own_output({name: start_of(path) for name, path in marks.items()}):
            report.add(OWN_OUTPUT, _printable(prefix))
            continue
        for entry in entries:
            if entry.is_file():
                yield _disk_member(prefix + entry.name, entry.path, entry.stat())
            elif not entry.is_dir():
                report.add("file skipped: a broken link or special file", _printable(prefix + entry.name))
            elif (real := os.path.realpath(entry.path)) not in above:
                waiting.append((f"{prefix}{entry.name}/", entry.path, (*above, real)))


def _without_own_output(archived: Iterator[Member], report: Report) -> list[Member]:
    """An archive that holds nothing but one export names it as directly as its folder would."""
    members = list(islice(archived, MOST_FILES + 1))
    ours = {each.directory for each in members if each.name in MARKS and is_own_output({each.name: each.read()})}
    for directory in sorted(ours - {"", "."}):
        others = [each for each in members if not each.path.startswith(f"{directory}/")]
        if len(others) < len(members) <= MOST_FILES and not all(is_hidden(path_parts(each.path)) for each in others):
            report.add(OWN_OUTPUT, _printable(f"{directory}/"))
            members = others
    return members


def _without_reports(members: list[Member]) -> list[Member]:
    found = [each for each in members if each.path.endswith(tuple(REPORT_FILES)) and each.name in REPORT_FILES]
    places = {each.directory for each in found if each.name == ASSESSMENT and is_report_file(each.name, each.read())}
    ours = {each.path for each in found if each.directory in places and is_report_file(each.name, each.read())}
    return [each for each in members if each.path not in ours]


def _disk_member(name: str, path: str, status: os.stat_result) -> Member:
    return Member(name, status.st_size, f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}", path)


def _zip_members(path: Path, container: _Container, spool: "_Spool", report: Report) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        infos = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
        _check_unpacked_size(path, sum(info.file_size for info in infos))
        for info in infos:
            name, stamp = _zip_name(info), f"{info.file_size}:{info.CRC}"
            if info.flag_bits & 1:
                raise MircapsError(f"{path} is encrypted. Unpack it with its password, and give the folder.")
            if not 0 <= info.header_offset < archive.start_dir:
                raise zipfile.BadZipFile(f"{name!r} lies outside it")
            if stat.S_ISLNK(info.external_attr >> 16):
                report.add("file skipped: a link or special file in an archive", name)
            elif info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2):
                zipped = _Zipped(info.compress_size, info.compress_type, info.CRC)
                yield Member(name, info.file_size, stamp, container, info.header_offset, zipped)
            else:
                with archive.open(info) as content:
                    # Small reads: each unpacks all that it has read, whatever size the member claims.
                    yield Member(name, info.file_size, stamp, *spool.add(content, info.file_size, 1 << 13))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and many `zip` builds write UTF-8 names without setting the flag that says so."""
    if info.flag_bits & 0x800 or info.filename.isascii():
        return info.filename
    return info.filename.encode("cp437", "replace").decode(errors="backslashreplace")


def _read_zipped(container: _Container, offset: int, size: int, zipped: _Zipped) -> bytes:
    """`ZipFile.read` holds one lock for all threads and costs several times as much for a small file."""
    name_size, extra_size = struct.unpack("<HH", container.read(offset + 26, 4))
    data = container.read(offset + 30 + name_size + extra_size, min(zipped.size, LARGEST_FILE))
    if zipped.method == zipfile.ZIP_BZIP2:
        data = bz2.BZ2Decompressor().decompress(data, size + 1)
    elif zipped.method == zipfile.ZIP_DEFLATED:
        # Unlike `decompressobj`, this sizes its buffer once and so takes the GIL back only once.
        data = igzip_lib.IgzipDecompressor().decompress(data, size + 1)
    if len(data) != size or isal_zlib.crc32(data) != zipped.crc:
        raise zipfile.BadZipFile("its checksum in the archive does not match")
    return data


class _TarInfo(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end, and reads a header of any size."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(error) from None

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        info = super().frombuf(buf, encoding, errors)
        if info.size < 0 or (info.type in b"LKxXg" and info.size > _LARGEST_TAR_HEADER):
            raise tarfile.ReadError(f"a header claims {info.size:,} bytes")
        return info


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path, tarinfo=_TarInfo):
            return True
    except tarfile.TarError:
        return False


def _tar_members(path: Path, container: _Container, spool: "_Spool", report: Report) -> Iterator[Member]:
    changed, unpacked = path.stat().st_ctime_ns, 0
    in_place = container.read(257, 5) == b"ustar"
    found: dict[str, Member] = {}
    with (
        tarfile.open(path, tarinfo=_TarInfo) as archive,
        progress(f"reading {path.name}", None, in_bytes=True) as advance,
    ):
        for info in archive:
            unpacked += info.size + tarfile.BLOCKSIZE
            _check_unpacked_size(path, unpacked)
            advance(info.size)
            stamp = f"{info.size}:{info.offset}:{changed}"
            if info.islnk() and info.linkname in found:
                found[info.name] = found[info.linkname]._replace(path=info.name)
            elif info.isfile() and in_place and not info.issparse():
                found[info.name] = Member(info.name, info.size, stamp, container, info.offset_data)
            elif info.isfile() and (content := archive.extractfile(info)):
                found[info.name] = Member(info.name, info.size, stamp, *spool.add(content, info.size))
            else:
                if not info.isdir():
                    report.add("file skipped: a link or special file in an archive", _printable(info.name))
                continue
            yield found[info.name]
        # The checksum of a compressed tar is checked at the end of its stream, past the padding.
        try:
            archive.fileobj.read(1 << 24)
        except gzip.BadGzipFile as error:
            if "Not a gzipped file" not in str(error):  # which only says that other bytes follow
                raise


class _Spool:
    """Members that cannot be read in place, one after another in a file that vanishes with the process."""

    def __init__(self, archive: Path, scratch: Path, opened: ExitStack) -> None:
        self._archive, self._scratch, self._opened = archive, scratch, opened
        self._container: _Container | None = None

    def add(self, content: IO[bytes], size: int, block: int = 1 << 20) -> tuple[_Container, int]:
        if self._container is None:
            require_space(self._scratch, self._archive.stat().st_size, f"unpacking {self._archive.name}")
            self._container = _Container(self._opened.enter_context(tempfile.TemporaryFile(dir=self._scratch)))  # noqa: SIM115
        file = self._container.file
        offset = file.tell()
        if size <= LARGEST_FILE:
            shutil.copyfileobj(content, file, block)
            file.flush()
            if file.tell() != offset + size:
                raise EOFError("a file in it is shorter than it says")
        return self._container, offset


def _check_unpacked_size(archive: Path, unpacked: int) -> None:
    if unpacked > _ANY_EXPANSION_BELOW and unpacked > min(MOST_UNPACKED_BYTES, archive.stat().st_size * MOST_EXPANSION):
        raise MircapsError(
            f"{archive} unpacks to over {format_bytes(unpacked)}. The limit is {format_bytes(MOST_UNPACKED_BYTES)}, "
            f"and {MOST_EXPANSION} times the archive's size. If you trust it, unpack it and give the folder."
        )


def _printable(name: str) -> str:
    """File names need not be valid text; tables and reports must be."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")
