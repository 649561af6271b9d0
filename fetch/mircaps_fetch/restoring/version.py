"""A published version, on the Hub or staged on disk."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mircaps_core.columns import conformed
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import digest
from mircaps_core.published import (
    EXCLUDED_FILE,
    PUBLISHED,
    RELEASE_FILE,
    Exclusion,
    local_config,
    parse_exclusions,
    parse_release,
)
from mircaps_core.schemas import GROUNDED
from mircaps_fetch.download_cache import DownloadCache, Downloads
from mircaps_fetch.hosts import Hub, RemoteFile, discard, download, verify_file

_ON_THE_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^\s@]+?))?/?")


def is_published(location: str) -> bool:
    return location.startswith("hf:") or (Path(location).expanduser() / RELEASE_FILE).is_file()


class Version:
    def __init__(self, location: str, downloads: Downloads) -> None:
        self.location, self._downloads = location, downloads
        self._on_hub: dict[str, RemoteFile] = {}
        self._paths: dict[str, Path] = {}
        self.exclusions: list[Exclusion] = []
        if location.startswith("hf:"):
            if not (found := _ON_THE_HUB.fullmatch(location)):
                raise MircapsError(f"{location!r} names no version. Write it as hf://datasets/ORG/NAME@v1.0.0.")
            self._on_hub = self._listing(found[1], found[2] or "main")
            if RELEASE_FILE not in self._on_hub:
                raise MircapsError(f"{location} has no {RELEASE_FILE}, so `mircaps publish` did not make it.")
            # Takedowns that came after this version count too.
            if found[2] and (newest := self._listing(found[1], "main").get(EXCLUDED_FILE)):
                self.exclusions = parse_exclusions(self._download_once(newest), location)
        self.release = parse_release(self._document(RELEASE_FILE), location)
        self.exclusions = list(
            dict.fromkeys(self.exclusions + parse_exclusions(self._document(EXCLUDED_FILE), location))
        )

    def shards(self, source: str) -> list[str]:
        """Grounded rows without masks or a model's words are composed again, which saves a copy of every image."""
        published = self.release.sources[source]
        skipped = None if published.grounded or published.source_masks else GROUNDED.name
        files = self.release.files.items()
        return [path for path, file in files if file.source == source and local_config(file.config) != skipped]

    def content_digest(self, source: str) -> str:
        return digest(sorted(self.release.files[path].sha256 for path in self.shards(source)))

    def bring(self, source: str, cache: DownloadCache) -> None:
        """Make the source's shards readable, and check each against the hash that the release lists."""
        listed = {path: self.release.files[path] for path in self.shards(source)}
        if self._on_hub:
            members = cache.on_host(
                replace(self._hub_file(path), size=file.size, checksum=f"sha256:{file.sha256}")
                for path, file in listed.items()
            )
            cache.bring(members)
            self._paths |= {member.path: Path(str(member.place)) for member in members}
            return
        for path, file in listed.items():
            self._paths[path] = Path(self.location).expanduser() / path
            if not self._downloads.skip_checksum:
                verify_file(self._downloads.client, self._paths[path], f"sha256:{file.sha256}")

    def groups(self, source: str, config: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The source's rows of one config, a row group at a time, with their `split`."""
        for path in self.shards(source):
            if (listed := self.release.files[path]).config == config:
                with pq.ParquetFile(self._paths[path]) as file:
                    for group in range(file.num_row_groups):
                        rows = file.read_row_group(group, columns)
                        if "image" not in rows.column_names:  # of which only the bytes are read
                            rows = conformed(rows, PUBLISHED[config], columns)
                        yield rows.append_column("split", pa.repeat(listed.split, len(rows)))

    def _listing(self, repo: str, revision: str) -> dict[str, RemoteFile]:
        try:
            return {file.name: file for file in Hub(repo, revision=revision).files(self._downloads.client)}
        except MircapsError as error:
            raise type(error)(
                f"{self.location} could not be listed. {error}\nCheck its name and its tag. If it is private or gated, "
                "run `hf auth login` with an account that has access."
            ) from None

    def _hub_file(self, name: str) -> RemoteFile:
        if name not in self._on_hub:
            raise MircapsError(f"{self.location} lacks {name}, so it was changed by hand. Give the tag of a version.")
        return self._on_hub[name]

    def _document(self, name: str) -> bytes:
        if self._on_hub:
            return self._download_once(self._hub_file(name))
        return (Path(self.location).expanduser() / name).read_bytes()

    def _download_once(self, file: RemoteFile) -> bytes:
        """The address holds the commit, so what a killed run left of another version is never taken for this one."""
        directory = self._downloads.directory / f"version-{digest(file.address and file.address.url)}"
        path = download(self._downloads.client, file, directory)
        content = path.read_bytes()
        discard(path)
        return content
