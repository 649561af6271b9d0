"""Google Drive. gdown reads Drive's pages, and our downloader moves the bytes, which adds parallel ranges."""

from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from mircaps_core.errors import MircapsError
from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.host import MOST_LISTINGS, Host, matching
from mircaps_fetch.hosts.remote_file import Address, RemoteFile, fit_to_show
from mircaps_fetch.hosts.replies import NeedsUser

_GOOGLE_TYPE = "application/vnd.google-apps."


@dataclass(frozen=True)
class DriveFile(Host):
    """A file shared with anyone who has the link, saved as `name`."""

    id: str
    name: str

    @property
    def page(self) -> str:
        return f"https://drive.google.com/file/d/{self.id}/view"

    def _list(self, client: Client) -> list[RemoteFile]:
        return [_drive_file(self.id, self.name)]


@dataclass(frozen=True)
class DriveFolder(Host):
    """A shared folder and its subfolders. Drive's listing has no total, so say how many files must match `at_least`."""

    id: str
    match: str | tuple[str, ...] = "*"
    at_least: int = 1

    @property
    def page(self) -> str:
        return f"https://drive.google.com/drive/folders/{self.id}"

    def _list(self, client: Client) -> list[RemoteFile]:
        files, folders, seen = [], [(self.id, "")], {self.id}
        while folders:
            folder_id, path = folders.pop()
            for child_id, name, kind in self._children(client, folder_id):
                if not kind.startswith(_GOOGLE_TYPE):
                    files.append(_drive_file(child_id, path + name))
                elif kind == _GOOGLE_TYPE + "folder" and child_id not in seen:
                    seen.add(child_id)
                    folders.append((child_id, f"{path}{name}/"))
            if len(seen) > MOST_LISTINGS:
                raise MircapsError(f"{self.page} has over {MOST_LISTINGS} subfolders. Download it with a browser.")
        chosen = matching(files, self.match, self.page) if files else []
        if len(chosen) < self.at_least:
            raise MircapsError(
                f"Google Drive's listing of {self.page} is short: it shows {len(chosen)} of at least {self.at_least} "
                f"expected files ({', '.join(repr(file.name) for file in chosen) or 'none'}). Nothing was downloaded. "
                "Try again later, or download the folder with a browser and pass each zip with --archive FILE."
            )
        return chosen

    def _children(self, client: Client, folder_id: str) -> list[tuple[str, str, str]]:
        _load_gdown()
        # Private, since gdown's public function opens its own session: users would lose retries and MIRCAPS_MIRROR.
        from gdown.download_folder import _parse_embedded_folder_view
        from gdown.exceptions import DownloadError

        def get(url: str, **_: object) -> SimpleNamespace:
            return SimpleNamespace(status_code=200, text=client.get(Address(url))[1].decode(errors="replace"))

        session: Any = SimpleNamespace(get=get)
        try:
            return _parse_embedded_folder_view(sess=session, folder_id=folder_id, verify=True, timeout=None)[1]
        except DownloadError:
            raise MircapsError(
                f"Google Drive sent a web page that is not the listing of {self.page}. "
                "Download the folder with a browser and pass each zip with --archive FILE."
            ) from None


def _drive_file(file_id: str, name: str) -> RemoteFile:
    return RemoteFile(name, address=Address(f"https://drive.google.com/uc?id={file_id}", link_in_page=_confirmed_link))


def _load_gdown() -> None:
    """The package first: two threads that each begin with another of its modules meet in a circular import."""
    import_module("gdown")


def _confirmed_link(page: str) -> str:
    _load_gdown()
    from gdown.download import get_url_from_gdrive_confirmation
    from gdown.exceptions import DownloadError

    try:
        return get_url_from_gdrive_confirmation(page)
    except (DownloadError, KeyError) as error:
        raise NeedsUser(
            f'Google Drive sent a web page in place of the file ("{fit_to_show(str(error))}"). It was not saved. '
            "Drive blocks a popular file for up to a day, but usually not for people who are signed in."
        ) from None
