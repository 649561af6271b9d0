"""Roboflow Universe exports. The key travels in a header, and the export's secret link stays in memory."""

import os
from dataclasses import dataclass

from mircaps_core.errors import MircapsError
from mircaps_core.progress import progress
from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.errors import NeedsUser
from mircaps_fetch.hosts.kinds.base import Host
from mircaps_fetch.hosts.remote_file import Address, RemoteFile

_SECONDS_BETWEEN_POLLS = 2
_MOST_POLLS = 300


@dataclass(frozen=True)
class Roboflow(Host):
    """`project` is `workspace/project`. Two exports may differ in their bytes, so pin no checksum."""

    project: str
    version: int
    format: str = "yolov8"

    @property
    def page(self) -> str:
        return f"https://universe.roboflow.com/{self.project}/dataset/{self.version}"

    def test(self, client: Client) -> str:
        """Ask about the version only, because asking for an export would start building one."""
        match client.get_json(self._address("")):
            case {"version": {"images": int(images)}}:
                return f"version {self.version} has {images:,} images; the export itself was not requested"
        raise MircapsError(f"Roboflow does not describe version {self.version}. Please report this.")

    def _list(self, client: Client) -> list[RemoteFile]:
        address = self._address(f"/{self.format}?nocache=true")
        name = f"{self.project.partition('/')[2]}-v{self.version}-{self.format}.zip"
        with progress(f"Roboflow is building {name} (percent)", 100) as advance:
            shown = 0
            for _ in range(_MOST_POLLS):
                answer = client.get_json(address, 202)
                if "progress" not in answer or "link" in (answer.get("export") or {}):
                    return [RemoteFile(name, address=Address(answer["export"]["link"]))]
                percent = int(100 * float(answer["progress"] or 0))
                advance(percent - shown)
                shown = percent
                client.pause(_SECONDS_BETWEEN_POLLS, "Roboflow is building the export")
        raise MircapsError(
            f"Roboflow is still building {name} after {_MOST_POLLS * _SECONDS_BETWEEN_POLLS // 60} minutes "
            f"({shown}% done). Run the same command again later."
        )

    def _address(self, ending: str) -> Address:
        login_help = (
            "Copy the private API key of a free account from https://app.roboflow.com/settings/api into "
            f"ROBOFLOW_API_KEY, or export the zip as {self.format} from {self.page} and pass it with --archive FILE."
        )
        key = os.environ.get("ROBOFLOW_API_KEY", "").strip()
        if not key:
            raise NeedsUser(f"Roboflow needs a key. {login_help}")
        url = f"https://api.roboflow.com/{self.project}/{self.version}{ending}"
        return Address(url, f"Bearer {key}", login_help=login_help)
