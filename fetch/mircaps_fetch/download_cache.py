"""Files on hosts, in remote zips and on disk as members of one tree, fetched only when they are wanted.

A member that is still on its host already has the place where it will lie. `DownloadCache.bring` makes it readable.
"""

import os
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import prune_empty_directories
from mircaps_core.report import Report
from mircaps_fetch.hosts import Client, RemoteFile, RemoteZip, discard, download
from mircaps_fetch.hosts.disk import path_inside, with_ending
from mircaps_fetch.hosts.downloader import probe
from mircaps_fetch.space import Budget
from mircaps_fetch.tree import Member, file_member, is_hidden, open_tree, path_parts

_ARCHIVE_ENDINGS = (".zip", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tar")
# A download, the dataset's copy of its images, and their crops.
_SPACE_PER_DOWNLOADED_BYTE = 2.2
_FILES_AT_ONCE = 4


class _OnHost(NamedTuple):
    file: RemoteFile
    directory: Path


class _InZip(NamedTuple):
    archive: RemoteZip
    name: str
    directory: Path


@dataclass
class Downloads:
    """What the caches of one command share. With `listing_only`, no whole file is ever fetched."""

    client: Client
    directory: Path
    skip_checksum: bool = False
    # The user gave files for the release and for sources, so nothing is asked of a host unless it must be.
    offline: bool = False
    listing_only: bool = False
    awaited: dict[object, _OnHost | _InZip] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.budget = Budget(self.directory)

    def remove_empty_directories(self, unfinished: Iterable[str]) -> None:
        """Once all downloads have ended. An unfinished source gets its directory, for a browser to save into."""
        prune_empty_directories(self.directory)
        for name in unfinished:
            (self.directory / name).mkdir(parents=True, exist_ok=True)


def is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_ENDINGS)


def without_archive_ending(name: str) -> str:
    return next((name[: -len(ending)] for ending in _ARCHIVE_ENDINGS if name.lower().endswith(ending)), name)


class DownloadCache:
    """One source's files. It remembers what it fetched or unpacked, and `discard` deletes that and nothing else."""

    def __init__(self, downloads: Downloads, name: str, report: Report) -> None:
        self._downloads, self._name, self._report = downloads, name, report
        self.directory = downloads.directory / name
        self._opened = ExitStack()
        self._whole: set[Path] = set()
        self._pieces: dict[str, int] = {}

    def close(self) -> None:
        self._opened.close()

    def on_disk(self, path: Path, prefix: str = "") -> list[Member]:
        """The files of a folder or archive under `prefix`, or a loose file by itself."""
        if path.is_file() and path.suffix.lower() in (".odgt", ".json", ".txt", ".csv", ".yaml"):
            return [file_member(path)]
        root = self._downloads.directory.parent
        return self._opened.enter_context(open_tree([(prefix, path)], root, self._report, skip=root))

    def on_host(self, files: Iterable[RemoteFile]) -> list[Member]:
        """A member for each file. Nothing is requested yet."""
        members = []
        for file in files:
            place = str(path_inside(self.directory, file.name))
            self._downloads.awaited[place] = _OnHost(file, self.directory)
            members.append(Member(file.name, file.size or 0, f"{file.size}:{file.checksum}", place))
        return members

    def inside(self, archive: Member, prefix: str, *, in_part: bool) -> list[Member]:
        """The files in an archive. `in_part` leaves a zip on its host, and reads only its directory."""
        origin = self._downloads.awaited.get(archive.place)
        remote_zip = archive.suffix == ".zip" and not os.path.exists(str(archive.place))
        if isinstance(origin, _OnHost) and in_part and remote_zip:
            return self._in_remote_zip(origin, prefix)
        self.bring([archive])
        path = Path(archive.place) if isinstance(archive.place, str) else self._copy_out(archive)
        return self.on_disk(path, prefix)

    def bring(self, members: Iterable[Member]) -> None:
        """Make these members readable, after checking that they and the dataset made of them fit on the disk."""
        files, zipped = [], defaultdict(list)
        for member in members:
            origin = self._downloads.awaited.get(member.place)
            if isinstance(origin, _OnHost) and Path(str(member.place)) not in self._whole:
                files.append(origin)
            elif isinstance(origin, _InZip) and member.place not in self._pieces:
                zipped[origin.archive, origin.directory].append((origin.name, str(member.place), member.size))
        if not files and not zipped:
            return
        if self._downloads.listing_only:
            name = files[0].file.name if files else next(iter(zipped.values()))[0][0]
            raise MircapsError(f"{name} cannot be listed without downloading it.")
        client = self._downloads.client
        sizes = client.map(self._size_and_present, files, workers=_FILES_AT_ONCE)
        sizes += [(size, os.path.exists(place)) for own in zipped.values() for _, place, size in own]
        needed = sum(size * (_SPACE_PER_DOWNLOADED_BYTE - present) for size, present in sizes)
        # A compressed tar cannot be read in place, so it is unpacked first.
        needed += sum(size for (size, _), each in zip(sizes, files, strict=False) if each.file.name.endswith("gz"))
        self._downloads.budget.claim(int(needed), f"fetching {self._name}")

        def fetch(client: Client, job: _OnHost | tuple[RemoteZip, Path]) -> None:
            if isinstance(job, _OnHost):
                path = download(client, job.file, job.directory, skip_checksum=self._downloads.skip_checksum)
                self._whole.add(path)
            else:
                job[0].extract((name for name, _, _ in zipped[job]), job[1])
                self._pieces.update((place, size) for _, place, size in zipped[job])

        jobs: list[_OnHost | tuple[RemoteZip, Path]] = [*files, *zipped]
        client.map(fetch, jobs, workers=_FILES_AT_ONCE)

    def start_of(self, member: Member, count: int) -> bytes:
        """The first bytes of a member, without fetching the rest."""
        origin, client = self._downloads.awaited.get(member.place), self._downloads.client
        if isinstance(origin, _InZip):
            return origin.archive.start_of(origin.name, count)
        if origin is None:
            return member.read()[:count]
        link = probe(client, origin.file, Path(str(member.place)))

        def attempt(client: Client) -> bytes:
            if link.ranges:
                return b"".join(link.read(client, 0, min(count, link.size or count)))
            with closing(link.read_whole(client)) as chunks:
                return next(chunks)[:count]

        return client.retry(attempt)

    @property
    def fetched_bytes(self) -> int:
        return sum(self._pieces.values()) + sum(path.stat().st_size for path in self._whole if path.exists())

    def discard(self) -> None:
        """A file that the user saved among the downloads stays."""
        self._downloads.budget.give_back(self.fetched_bytes)
        for path in self._whole:
            discard(path)
        for place in self._pieces:
            with suppress(FileNotFoundError):
                os.unlink(place)
        self._whole, self._pieces = set(), {}

    def _size_and_present(self, client: Client, origin: _OnHost) -> tuple[int, bool]:
        target = path_inside(origin.directory, origin.file.name)
        if target.exists():
            return target.stat().st_size, True
        # Drive and Kaggle list no sizes, and a file that takes a browser is explained here.
        if origin.file.size is None or origin.file.address is None or self._downloads.skip_checksum:
            link = probe(client, origin.file, target, skip_checksum=self._downloads.skip_checksum)
            return link.size or 0, with_ending(target, ".part").exists()
        return origin.file.size, with_ending(target, ".part").exists()

    def _in_remote_zip(self, origin: _OnHost, prefix: str) -> list[Member]:
        downloads = self._downloads
        archive = RemoteZip(
            downloads.client,
            origin.file,
            origin.directory,
            skip_checksum=downloads.skip_checksum,
            whole_if_needed=not downloads.listing_only,
        )
        if archive.archive:
            self._whole.add(archive.archive)
            return self.on_disk(archive.archive, prefix)
        directory = path_inside(origin.directory, f"{origin.file.name}.unpacked")
        members = []
        for name, size in sorted(archive.sizes.items()):
            if (parts := path_parts(name)) and not is_hidden(parts):
                place = os.path.join(directory, *parts)
                downloads.awaited[place] = _InZip(archive, name, directory)
                path = "/".join([prefix, *parts] if prefix else parts)
                members.append(Member(path, size, f"{size}:{archive.crc_of(name)}", place))
        return members

    def _copy_out(self, archive: Member) -> Path:
        """An archive inside another, as a file of its own."""
        assert not isinstance(archive.place, str)
        target = path_inside(self.directory / "inner.unpacked", archive.path)
        self._downloads.budget.claim(archive.size, f"unpacking {archive.name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        self._pieces[str(target)] = archive.size
        if not archive.zipped:
            target.write_bytes(archive.read())
            return target
        try:
            with zipfile.ZipFile(str(archive.place.file.name)) as outer, target.open("wb") as file:
                info = next(info for info in outer.infolist() if info.header_offset == archive.offset)
                shutil.copyfileobj(outer.open(info), file, 1 << 20)
        except zipfile.BadZipFile as error:
            raise MircapsError(f"{archive.path} is damaged ({error}). Download it again.") from None
        return target


def opened_up(cache: DownloadCache, members: Sequence[Member], *, in_part: bool = False) -> list[Member]:
    """The members with each archive replaced by its files. Several archives are kept apart by their names."""
    archives = [member for member in members if is_archive(member.name)]
    cache.bring(archive for archive in archives if not (in_part and archive.suffix == ".zip"))
    files = [member for member in members if not is_archive(member.name)]
    for archive in archives:
        prefix = without_archive_ending(archive.path) if len(archives) > 1 else ""
        files += cache.inside(archive, prefix, in_part=in_part)
    return files
