"""Research repositories, which list their files with sizes and checksums and need no login."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.host import Host, all_pages, listed_checksum, matching
from mircaps_fetch.hosts.remote_file import Address, RemoteFile

ZENODO = "https://zenodo.org"
CALTECH_DATA = "https://data.caltech.edu"
_PAGE_SIZE = 100


@dataclass(frozen=True)
class Invenio(Host):
    """A record on an InvenioRDM site, such as `ZENODO` or `CALTECH_DATA`. A concept id gives its latest version."""

    site: str
    record: str
    match: str | tuple[str, ...] = "*"

    @property
    def page(self) -> str:
        return f"{self.site}/records/{self.record}"

    def _list(self, client: Client) -> list[RemoteFile]:
        records = f"{self.site}/api/records"
        closed = f"The record's files are not public. Ask for access at {self.page}."
        url = f"{records}/{self.record}/files"
        reply, listing = client.get(Address(url, login_help=closed), 404)
        if reply.status == 404:
            # A concept id stands for all versions of a record, and has no files of its own.
            latest = client.get_json(Address(f"{records}/{self.record}/versions/latest", login_help=closed))
            url = f"{records}/{quote(str(latest['id']), safe='')}/files"
            reply, listing = client.get(Address(url, login_help=closed))
        files = (
            RemoteFile(
                entry["key"],
                int(entry["size"]),
                listed_checksum("md5", entry["checksum"][4:]) if entry.get("checksum", "")[:4] == "md5:" else None,
                address=Address(f"{url}/{quote(entry['key'], safe='')}/content"),
            )
            for entry in reply.as_json(listing)["entries"]
        )
        return matching(files, self.match, self.page)


@dataclass(frozen=True)
class Figshare(Host):
    """An article, at its newest version unless one is given."""

    article: int
    match: str | tuple[str, ...] = "*"
    version: int | None = None

    @property
    def page(self) -> str:
        return f"https://figshare.com/articles/dataset/_/{self.article}"

    def _list(self, client: Client) -> list[RemoteFile]:
        version = f"/versions/{self.version}" if self.version else ""
        url = f"https://api.figshare.com/v2/articles/{self.article}{version}/files?page_size={_PAGE_SIZE}"
        files = (
            RemoteFile(
                item["name"],
                int(item["size"]),
                listed_checksum("md5", item.get("computed_md5")),
                # Not the listed URL: on figshare.com itself and on its portals, scripts get an empty 202.
                address=Address(f"https://ndownloader.figshare.com/files/{int(item['id'])}"),
            )
            for item in all_pages(lambda page: client.get_json(Address(f"{url}&page={page + 1}")), _PAGE_SIZE)
            if not item.get("is_link_only")
        )
        return matching(files, self.match, self.page)


@dataclass(frozen=True)
class Mendeley(Host):
    """One version of a dataset on Mendeley Data. A file's name includes its folders."""

    dataset: str
    version: int
    match: str | tuple[str, ...] = "*"

    @property
    def page(self) -> str:
        return f"https://data.mendeley.com/datasets/{self.dataset}/{self.version}"

    def _list(self, client: Client) -> list[RemoteFile]:
        api = f"https://data.mendeley.com/public-api/datasets/{self.dataset}"
        # Whether a dataset without folders gives an empty list or a 404 is not documented.
        listed = client.get_json(Address(f"{api}/folders/{self.version}"), 404)
        folders = {folder["id"]: folder for folder in listed} if isinstance(listed, list) else {}
        paths = {"root": ""} | {folder_id: _folder_path(folders, folder_id) for folder_id in folders}
        found = client.map(
            lambda client, folder_id: list(self._files_in(client, api, folder_id, paths[folder_id])),
            list(paths),
            workers=4,
        )
        return matching((file for files in found for file in files), self.match, self.page)

    def _files_in(self, client: Client, api: str, folder_id: str, path: str) -> Iterator[RemoteFile]:
        url = f"{api}/files?folder_id={quote(folder_id, safe='')}&version={self.version}&$limit={_PAGE_SIZE}"
        for item in all_pages(lambda page: client.get_json(Address(f"{url}&$start={page * _PAGE_SIZE}")), _PAGE_SIZE):
            details = item["content_details"]
            checksum = listed_checksum("sha256", details.get("sha256_hash"))
            yield RemoteFile(
                path + item["filename"], int(item["size"]), checksum, address=Address(details["download_url"])
            )


def _folder_path(folders: dict[str, Any], folder_id: str) -> str:
    path, seen = "", set()
    while folder_id in folders and folder_id not in seen:
        seen.add(folder_id)
        path, folder_id = f"{folders[folder_id]['name']}/{path}", folders[folder_id].get("parent_id")
    return path
