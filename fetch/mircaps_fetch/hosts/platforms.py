"""Hosts that may ask for a key: the Hugging Face Hub, Kaggle and Roboflow."""

import base64
import json
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from mircaps_core.errors import MircapsError
from mircaps_core.progress import progress
from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.host import Host, listed_checksum, matching
from mircaps_fetch.hosts.remote_file import Address, RemoteFile
from mircaps_fetch.hosts.replies import NeedsUser

_KAGGLE_API = "https://api.kaggle.com/v1/datasets.DatasetApiService"
_NEW_TOKEN = "make a token at https://www.kaggle.com/settings and set KAGGLE_API_TOKEN to it."

_SECONDS_BETWEEN_POLLS = 2
_MOST_POLLS = 300


@dataclass(frozen=True)
class Hub(Host):
    """A dataset repository. huggingface_hub gives the endpoint, the token and the links; files bypass its cache."""

    repo: str
    match: str | tuple[str, ...] = "*"
    revision: str = "main"

    @property
    def page(self) -> str:
        return f"https://huggingface.co/datasets/{self.repo}"

    def _list(self, client: Client) -> list[RemoteFile]:
        from huggingface_hub import constants, get_token, hf_hub_url

        token = get_token()
        login_help = f"Sign in at {self.page} and accept any terms there, then run `hf auth login` or set HF_TOKEN."

        def address(url: str) -> Address:
            return Address(url, f"Bearer {token}" if token else None, login_help=login_help)

        revision = quote(self.revision, safe="")
        repo = client.get_json(address(f"{constants.ENDPOINT}/api/datasets/{self.repo}/revision/{revision}?blobs=true"))
        files = (
            RemoteFile(
                item["rfilename"],
                item.get("size"),
                listed_checksum("sha256", (item.get("lfs") or {}).get("sha256")),
                # The commit, not the branch, so that the bytes are the ones listed.
                address=address(hf_hub_url(self.repo, item["rfilename"], repo_type="dataset", revision=repo["sha"])),
            )
            for item in repo["siblings"]
        )
        return matching(files, self.match, self.page)


@dataclass(frozen=True)
class Kaggle(Host):
    """`dataset` is `owner/slug`. It gives the zip that kagglehub would unpack and delete:

    `slug.zip`, or `slug-vN.zip` where a version is pinned.
    """

    dataset: str
    version: int | None = None

    @property
    def page(self) -> str:
        return f"https://www.kaggle.com/datasets/{self.dataset}"

    def _list(self, client: Client) -> list[RemoteFile]:
        owner, slug = self.dataset.split("/")
        authorization = _kaggle_authorization()
        login_help = f"Sign in at {self.page} and accept any terms there, then {_NEW_TOKEN}"

        def call(method: str, **fields: object) -> Address:
            return Address(
                f"{_KAGGLE_API}/{method}",
                authorization,
                {"ownerSlug": owner, "datasetSlug": slug, **fields},
                login_help,
            )

        # Naming the version keeps all ranges on one file, even if a new version appears meanwhile.
        version = self.version or int(client.get_json(call("GetDataset"))["currentVersionNumber"])
        name = f"{slug}-v{version}.zip" if self.version else f"{slug}.zip"
        return [RemoteFile(name, address=call("DownloadDataset", datasetVersionNumber=version))]


def _kaggle_authorization() -> str | None:
    """Kaggle's own order. Most public datasets need none."""
    folder = Path(os.environ.get("KAGGLE_CONFIG_DIR") or Path.home() / ".kaggle")
    path = folder / "access_token"
    try:
        token = os.environ.get("KAGGLE_API_TOKEN", "").strip()
        if os.path.isfile(token):  # Kaggle's notebooks put a path in the variable.
            path, token = Path(token), ""
        if token := token or (path.read_text(encoding="utf-8-sig").strip() if path.is_file() else ""):
            return f"Bearer {token}"
        user, key = os.environ.get("KAGGLE_USERNAME"), os.environ.get("KAGGLE_KEY")
        path = folder / "kaggle.json"
        if not (user and key):
            if not path.is_file():
                return None
            saved = json.loads(path.read_bytes())
            user, key = saved["username"], saved["key"]
        return "Basic " + base64.b64encode(f"{user.strip()}:{key.strip()}".encode()).decode()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise NeedsUser(
            f"Your Kaggle file {path.name} cannot be read as credentials. Remove it, or {_NEW_TOKEN}"
        ) from None


@dataclass(frozen=True)
class Roboflow(Host):
    """An export of `project`, which is `workspace/project`. Two may differ in their bytes, so pin no checksum.

    The key travels in a header, and the export's secret link stays in memory.
    """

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
