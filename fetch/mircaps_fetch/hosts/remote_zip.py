"""Some members of a remote zip, without the rest.

Not `remotezip`, which makes a request for each member: at Zenodo's 60 a minute, one source would take hours.
"""

import io
import lzma
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZipInfo

from mircaps_core.errors import MircapsError
from mircaps_core.progress import Advance, progress
from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.disk import PartFile, explain_disk_errors, path_inside, with_ending
from mircaps_fetch.hosts.downloader import download, probe
from mircaps_fetch.hosts.remote_file import RemoteFile
from mircaps_fetch.space import require_space

Read = Callable[[Client, int, int], Generator[bytes, None, None]]

_BLOCK = 1 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_USUAL_HEADER = 1024
# Holds the end records of a zip without a comment, ZIP64's included.
_TAIL_BYTES = 128
_LARGEST_DIRECTORY = 1 << 30
_MOST_BYTES_PER_WANTED_BYTE = 1.2
# Skipping more than this takes longer than a new request, unless the host counts requests.
_WIDEST_GAP = 64 << 10
# Where it does, minutes of waiting cost more than unwanted bytes: label files may lie between all the images.
_MOST_RATIONED_REQUESTS, _RATIONED_GAPS = 120, 20
# A member gets parallel ranges and a `.part` file of its own above the second size, and above the first if it alone
# is more than one connection's share.
_LARGE_MEMBER, _HUGE_MEMBER = 8 << 20, 64 << 20


class ZipEntry(NamedTuple):
    """A member's bytes in the archive, from its local header up to the next member."""

    start: int
    end: int
    info: ZipInfo


def plan_requests(
    members: Sequence[ZipEntry], *, spare: int, widest_gap: int, largest: int, most_gaps: int | None = None
) -> list[list[ZipEntry]]:
    """Group members, given in archive order, into runs of at most `largest` bytes (or of one larger member).

    Unwanted bytes between members are fetched too where that saves a request: the narrowest gaps first,
    and `spare` bytes at most in all, or as many as it takes to leave only `most_gaps`.
    """
    gaps = sorted((after.start - before.end, after.start) for before, after in pairwise(members))
    bridged: set[int] = set()
    for gap, start in gaps:
        too_many = most_gaps is not None and len(gaps) - len(bridged) > most_gaps
        if gap > min(max(spare, 0), widest_gap) and not too_many:
            break
        spare -= gap
        bridged.add(start)
    runs: list[list[ZipEntry]] = []
    for member in members:
        if member.start in bridged and member.end - runs[-1][0].start <= largest:
            runs[-1].append(member)
        else:
            runs.append([member])
    return runs


class RemoteZip:
    """Opening one reads only its directory; `sizes` then maps each file in it to its unpacked size.

    If the host ignores Range, the whole archive is downloaded into `downloads`, or refused when `whole_if_needed` is
    off. A whole copy that is already there is used. In both cases `archive` is its path, to `discard` later.
    """

    def __init__(
        self,
        client: Client,
        file: RemoteFile,
        downloads: Path,
        *,
        skip_checksum: bool = False,
        whole_if_needed: bool = True,
    ) -> None:
        self._client, self._name = client, file.name
        self.archive: Path | None = None
        target = path_inside(downloads, file.name)
        link = None if target.exists() else probe(client, file, target, skip_checksum=skip_checksum)
        self._link = link if link and link.ranges else None
        self._read: Read
        if self._link:
            self._read, size = self._link.read, self._link.size or 0
        elif link and not whole_if_needed:
            raise MircapsError(
                f"{link.origin.host} serves {file.name} only whole, so it must be downloaded to list it."
            )
        else:
            self.archive = download(client, file, downloads, skip_checksum=skip_checksum)
            self._read, size = partial(_read_local, self.archive), self.archive.stat().st_size
        self._members, self._directory_bytes = client.retry(partial(self._read_directory, size))
        self.sizes = {name: member.info.file_size for name, member in self._members.items()}

    def start_of(self, name: str, count: int) -> bytes:
        """The first bytes of a member, unchecked; fewer than `count` if it is packed by an unusual method."""
        member = self._member(name)
        end = min(member.end, member.start + _LONGEST_USUAL_HEADER + count)
        data = self._client.retry(lambda client: b"".join(self._read(client, member.start, end)))
        if len(data) < _LOCAL_HEADER.size:
            return b""
        data = data[_LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data)[1:]) :][: member.info.compress_size]
        if member.info.compress_type == zipfile.ZIP_DEFLATED:
            with suppress(zlib.error):
                return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, count)
        return data[:count] if member.info.compress_type == zipfile.ZIP_STORED else b""

    def crc_of(self, name: str) -> int:
        return self._member(name).info.CRC

    def extract(self, names: Iterable[str], folder: Path) -> Path:
        """Unpack these members under their own paths in `folder`, and give `folder`. Those already there are kept."""
        members = [self._member(name) for name in set(names)]
        with explain_disk_errors(folder):
            paths = {member.start: path_inside(folder, member.info.filename) for member in members}
            members = sorted(
                (member for member in members if not self._is_there(member, paths[member.start])),
                key=lambda member: member.start,
            )
            limit = total = _packed_bytes(members)
            if self._link:
                limit = min(max(_LARGE_MEMBER, self._link.request_size(total)), _HUGE_MEMBER)
            large = [member for member in members if member.end - member.start > limit]
            small = [member for member in members if member.end - member.start <= limit]
            packed_copy = max((member.end - member.start for member in large), default=0)
            require_space(folder, packed_copy + sum(member.info.file_size for member in members), self._name)
            for parent in {folder} | {paths[member.start].parent for member in members}:
                parent.mkdir(parents=True, exist_ok=True)
            with progress(self._name, total, in_bytes=True) as advance:
                self._extract_small(small, paths, advance)
                for member in large:
                    self._extract_large(member, paths[member.start], advance)
            self._refuse_shared_files(paths.values())
        return folder

    def _refuse_shared_files(self, paths: Iterable[Path]) -> None:
        """On a disk that ignores letter case, `A.jpg` would silently stand in for `a.jpg`."""
        seen: dict[str, Path] = {}
        for path in paths:
            namesake = seen.setdefault(str(path).lower(), path)
            if namesake is not path and namesake.samefile(path):
                raise MircapsError(
                    f"Two members of {self._name} become the one file {path} on this disk. If their names differ "
                    "only in letter case, choose a disk that tells them apart with --root."
                )

    def _extract_small(self, members: list[ZipEntry], paths: dict[int, Path], advance: Advance) -> None:
        link, total = self._link, _packed_bytes(members)
        allowed = int(_MOST_BYTES_PER_WANTED_BYTE * sum(member.info.compress_size for member in members))
        spare = allowed - total - self._directory_bytes - 1024
        runs = plan_requests(
            members,
            spare=spare,
            widest_gap=total if link and link.rationed else _WIDEST_GAP,
            largest=link.request_size(total) if link else total,
        )
        if link and link.rationed and len(runs) > _MOST_RATIONED_REQUESTS:
            largest = link.request_size(members[-1].end - members[0].start)
            runs = plan_requests(members, spare=0, widest_gap=0, largest=largest, most_gaps=_RATIONED_GAPS)

        def extract_run(client: Client, run: list[ZipEntry]) -> None:
            with closing(self._read(client, run[0].start, run[-1].end)) as chunks:
                stream = _Stream(chunks, run[0].start)
                for member in run:
                    self._save(member, stream, paths[member.start])
                    advance(member.end - member.start)
                for _ in chunks:  # A drained connection can be used again.
                    pass

        self._client.map(extract_run, runs, workers=link.connections if link else 2)

    def _extract_large(self, member: ZipEntry, path: Path, advance: Advance) -> None:
        assert self._link
        size = member.end - member.start
        part = PartFile(path, size, f"{self._link.validator} {member.start} {member.info.CRC}")
        advance(size - part.missing_bytes())
        part.fill_in_ranges(self._client, self._link, advance, offset=member.start)
        try:
            with closing(_read_local(part.path, self._client, 0, size)) as chunks:
                self._save(member, _Stream(chunks, member.start), path)
        except MircapsError:
            part.remove()
            raise
        part.remove()

    def _save(self, member: ZipEntry, stream: "_Stream", path: Path) -> None:
        draft = with_ending(path, ".unpacking")
        try:
            with draft.open("wb") as file:
                self._unpack(member, stream, file)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        draft.replace(path)

    def _unpack(self, member: ZipEntry, stream: "_Stream", out: IO[bytes]) -> None:
        info = member.info
        try:
            if info.flag_bits & 1:
                raise NotImplementedError
            stream.skip_to(member.start)
            signature, name_length, extra_length = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
            if signature != b"PK\x03\x04":
                raise zipfile.BadZipFile("no header at its place")
            stream.read(name_length + extra_length)
            source: Any = stream
            # It checks the CRC, and never gives more than the size in the directory.
            with zipfile.ZipExtFile(source, "r", info) as content:
                shutil.copyfileobj(content, out, _BLOCK)
        except NotImplementedError:
            raise MircapsError(
                f"{info.filename!r} in {self._name} is encrypted, or packed by a method that Python cannot read. "
                "Download the archive, unpack it with 7-Zip, and give mircaps that folder."
            ) from None
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # bz2 reports damage as one without a number
                raise
            raise MircapsError(
                f"{info.filename!r} in {self._name} is damaged ({error}), and was not saved. Run the same command "
                "again to fetch what is missing; if this repeats, the archive itself is damaged."
            ) from None

    def _member(self, name: str) -> ZipEntry:
        if name not in self._members:
            examples = ", ".join(map(repr, list(self._members)[:3]))
            raise MircapsError(f"{self._name} has no {name!r}. Its {len(self._members):,} files begin with {examples}.")
        return self._members[name]

    def _is_there(self, member: ZipEntry, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != member.info.file_size:
            return False
        crc = 0
        for block in _read_local(path, self._client, 0, member.info.file_size):
            crc = zlib.crc32(block, crc)
        return crc == member.info.CRC

    def _read_directory(self, size: int, client: Client) -> tuple[dict[str, ZipEntry], int]:
        source: Any = _Seekable(lambda start, end: b"".join(self._read(client, start, end)), size)
        try:
            with zipfile.ZipFile(source) as archive:
                infos, directory_start = sorted(archive.infolist(), key=lambda i: i.header_offset), archive.start_dir
            starts = [*(info.header_offset for info in infos), directory_start]
            if starts[0] < 0 or starts != sorted(set(starts)):
                raise zipfile.BadZipFile("its members overlap")
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise MircapsError(f"{self._name} cannot be read as a zip ({error}). Please report this.") from None
        members = (ZipEntry(info.header_offset, end, info) for info, end in zip(infos, starts[1:], strict=True))
        files = {member.info.filename: member for member in members if not member.info.filename.endswith(("/", "\\"))}
        return files, source.bytes_read


def _packed_bytes(members: list[ZipEntry]) -> int:
    return sum(member.end - member.start for member in members)


def _read_local(path: Path, client: Client, start: int, end: int) -> Generator[bytes, None, None]:
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(_BLOCK, end - file.tell())):
            client.raise_if_stopped()
            yield block


class _Stream:
    """Chunks as a file that is read forwards. `position` counts from the start of the archive."""

    def __init__(self, chunks: Generator[bytes, None, None], position: int) -> None:
        self._chunks, self._position, self._buffer = chunks, position, memoryview(b"")

    def read(self, count: int) -> bytes:
        pieces = []
        while count:
            self._buffer = self._buffer or memoryview(next(self._chunks, b""))
            if not self._buffer:
                raise EOFError("it ends too soon")
            piece, self._buffer = self._buffer[:count], self._buffer[count:]
            pieces.append(piece)
            count -= len(piece)
            self._position += len(piece)
        return b"".join(pieces)

    def skip_to(self, position: int) -> None:
        while self._position < position:
            self.read(min(position - self._position, _BLOCK))


class _Seekable:
    """Enough of a file for `zipfile` to read the directory, in two requests."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0
        self._tail_start = max(0, size - _TAIL_BYTES)
        self._tail = read(self._tail_start, size)
        self.bytes_read = len(self._tail)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, count: int = -1) -> bytes:
        start = self._position
        end = self._position = self._size if count < 0 else min(self._size, start + count)
        if end - start > _LARGEST_DIRECTORY:
            raise zipfile.BadZipFile("its directory is over 1 GiB")
        if start >= self._tail_start:
            return self._tail[start - self._tail_start : end - self._tail_start]
        self.bytes_read += end - start
        return self._read(start, end)
