"""Each host's API, as its documents and its users describe it."""

import base64
import hashlib
import html
import secrets
from collections import defaultdict
from posixpath import basename, dirname
from urllib.parse import unquote, urlsplit

from tests.standins.hosts_http import Blob, Reply, as_json, redirect, web_page

ROBOFLOW_KEY = "roboflow-key-of-the-stand-in"
ROBOFLOW_LINK_SECRET = "secret-part-of-the-link"
COMMIT = "c0ffee00" * 5
_KAGGLE = "api.kaggle.com/v1/datasets.DatasetApiService"


class Sites:
    """`routes` maps `host/path` to a function of the request. Each method is named for a kind of declaration."""

    def __init__(self):
        self.signed_link_uses = None
        self.roboflow_polls = 0
        self.logins = {}
        self._signatures = {}
        self._kaggle, self._drive_files, self._drive_folders = {}, {}, {}
        self.routes = {
            f"{_KAGGLE}/GetDataset": self._kaggle_call,
            f"{_KAGGLE}/DownloadDataset": self._kaggle_call,
            "drive.google.com/uc": self._drive_warning,
            "drive.usercontent.google.com/download": self._drive_download,
            "drive.google.com/embeddedfolderview": self._drive_listing,
        }

    def _signed(self, storage, blob, headers=None):
        """A route that redirects to a fresh signed link on `storage`."""
        place = f"{storage}/{secrets.token_hex(8)}"

        def serve(request):
            signature = request.query.get("Signature")
            if "Authorization" in request.headers:
                return Reply(400, body=b"<Error><Message>Only one auth mechanism allowed</Message></Error>")
            uses = self._signatures[signature] = self._signatures.get(signature, float("inf")) + 1
            if request.method != "GET" or uses > (self.signed_link_uses or 1e9):
                return Reply(403, body=b"<Error><Message>Request has expired</Message></Error>")
            return Reply(headers=dict(headers or {}), file=blob)

        def sign(request):
            signature = secrets.token_hex(16)
            self._signatures[signature] = 0
            return redirect(f"https://{place}?Signature={signature}")

        self.routes[place] = serve
        return sign

    def _turned_away(self, request):
        return request.host in self.logins and request.headers.get("Authorization") != self.logins[request.host]

    def http(self, host, blob):
        self.routes[unquote(host.url.partition("://")[2].partition("?")[0])] = lambda request: Reply(file=blob)

    def invenio(self, host, blobs):
        site = urlsplit(host.site).hostname
        api = f"{site}/api/records/{host.record}/files"
        entries = [{"key": name, "size": blob.size, "checksum": f"md5:{blob.md5}"} for name, blob in blobs.items()]
        self.routes[api] = lambda request: as_json({"enabled": True, "entries": entries})
        for name, blob in blobs.items():
            self.routes[f"{api}/{name}/content"] = (
                (lambda request, blob=blob: Reply(headers={"Accept-Ranges": "none"}, file=blob))
                if site == "zenodo.org"
                else self._signed("s3.us-west-2.amazonaws.com", blob)
            )

    def invenio_concept(self, concept, latest):
        """The id of all versions has no files. Only `versions/latest` resolves it, by a redirect."""
        records = f"{urlsplit(concept.site).hostname}/api/records"
        unknown = {"status": 404, "message": "The persistent identifier does not exist."}
        self.routes[f"{records}/{concept.record}/files"] = lambda request: as_json(unknown, 404)
        moved = Reply(301, {"Location": f"https://{records}/{latest.record}"})
        self.routes[f"{records}/{concept.record}/versions/latest"] = lambda request: moved
        self.routes[f"{records}/{latest.record}"] = lambda request: as_json(
            {"id": int(latest.record), "conceptrecid": concept.record}
        )

    def figshare(self, host, blobs):
        items = []
        for name, blob in blobs.items():
            number = len(self.routes)
            url = f"ndownloader.figshare.com/files/{number}"
            self.routes[url] = self._signed("s3-eu-west-1.amazonaws.com", blob)
            item = {"id": number, "name": name, "size": blob.size, "is_link_only": False}
            items.append(item | {"download_url": f"https://{url}", "supplied_md5": "", "computed_md5": blob.md5})

        def listing(request):
            size = int(request.query.get("page_size", 10))
            return as_json(items[(int(request.query.get("page", 1)) - 1) * size :][:size])

        version = f"/versions/{host.version}" if host.version else ""
        self.routes[f"api.figshare.com/v2/articles/{host.article}{version}/files"] = listing

    def mendeley(self, host, blobs):
        api, items = f"data.mendeley.com/public-api/datasets/{host.dataset}", defaultdict(list)
        for name, blob in blobs.items():
            url = f"data.mendeley.com/public-files/datasets/{host.dataset}/files/{_id(name)}/file_downloaded"
            self.routes[url] = self._signed("prod-dcd-datasets-public-files.s3.eu-west-1.amazonaws.com", blob)
            details = {"download_url": f"https://{url}", "sha256_hash": blob.sha256}
            folder_id = _id(dirname(name)) if dirname(name) else "root"
            items[folder_id].append({"filename": basename(name), "size": blob.size, "content_details": details})
        folders = [
            {"id": _id(path), "name": basename(path)} | ({"parent_id": _id(dirname(path))} if dirname(path) else {})
            for path in _folders(blobs)
        ]

        def listing(request):
            if request.query["version"] != str(host.version):
                return as_json({"message": "No such version"}, 404)
            start, limit = int(request.query.get("$start", 0)), int(request.query.get("$limit", 100))
            return as_json(items[request.query["folder_id"]][start : start + limit])

        self.routes[f"{api}/files"] = listing
        self.routes[f"{api}/folders/{host.version}"] = lambda request: as_json(folders)

    def kaggle(self, host, blob):
        hashes = {"x-goog-hash": f"crc32c=AAAAAA==,md5={base64.b64encode(bytes.fromhex(blob.md5)).decode()}"}
        self._kaggle[host.dataset] = host.version or 7, self._signed("storage.googleapis.com", blob, hashes)

    def _kaggle_call(self, request):
        if self._turned_away(request):
            return as_json({"code": 403, "message": "Permission 'datasets.get' was denied"})
        version, sign = self._kaggle.get("{ownerSlug}/{datasetSlug}".format(**request.body), (None, None))
        if sign and request.path.endswith("GetDataset"):
            return as_json({"currentVersionNumber": version})
        if sign and request.body.get("datasetVersionNumber") == version:
            return sign(request)
        return as_json({"code": 404, "message": "Not found"}, 404)

    def roboflow(self, host, blob):
        api, link = f"api.roboflow.com/{host.project}/{host.version}", f"app.roboflow.com/ds/{_id(host.project)}"
        sign = self._signed("storage.googleapis.com", blob)

        def answer(request):
            given = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if given != ROBOFLOW_KEY:
                return as_json({"error": {"message": f"The API key {given} does not exist."}}, 401)
            if request.url == api:
                return as_json({"version": {"generating": False, "progress": 1, "images": 12}})
            if self.roboflow_polls > 0:
                self.roboflow_polls -= 1
                return as_json({"progress": 0.5}, 202)
            return as_json({"export": {"link": f"https://{link}?key={ROBOFLOW_LINK_SECRET}"}})

        self.routes[api] = self.routes[f"{api}/{host.format}"] = answer
        self.routes[link] = lambda request: (
            sign(request) if request.query.get("key") == ROBOFLOW_LINK_SECRET else Reply(403)
        )

    def drivefile(self, host, blob):
        self._drive_files[host.id] = blob

    def drivefolder(self, host, blobs):
        def drive_id(path):
            return _id(host.id + path) if path else host.id

        self._drive_folders |= {drive_id(path): [] for path in ["", *_folders(blobs)]}
        for path in [*_folders(blobs), *blobs]:
            if path in blobs:
                self._drive_files[drive_id(path)] = blobs[path]
            place = f"file/d/{drive_id(path)}/view" if path in blobs else f"drive/folders/{drive_id(path)}"
            link = f'<a href="https://drive.google.com/{place}">{html.escape(basename(path))}</a>'
            self._drive_folders[drive_id(dirname(path))].append(link)

    def _drive_listing(self, request):
        links = self._drive_folders.get(request.query["id"])
        return web_page("Not Found", status=404) if links is None else web_page("Folder", "\n".join(links))

    def _drive_warning(self, request):
        if request.query["id"] not in self._drive_files:
            return web_page("Not Found", status=404)
        inputs = "".join(
            f'<input type="hidden" name="{name}" value="{value}">'
            for name, value in {"id": request.query["id"], "confirm": "t"}.items()
        )
        form = f'<form id="download-form" action="https://drive.usercontent.google.com/download">{inputs}</form>'
        return web_page("Google Drive - Virus scan warning", form)

    def _drive_download(self, request):
        if request.query.get("confirm") != "t":
            return self._drive_warning(request)
        headers = {"Content-Disposition": 'attachment; filename="file"'}
        return Reply(headers=headers, file=self._drive_files[request.query["id"]])

    def hub(self, host, blobs):
        def gated(route):
            refusal = as_json({"error": "Access to this dataset is restricted."}, 401)
            return lambda request: refusal if self._turned_away(request) else route(request)

        siblings = [
            {"rfilename": name, "size": blob.size, "lfs": {"sha256": blob.sha256, "size": blob.size}}
            for name, blob in blobs.items()
        ]
        self.routes[f"huggingface.co/api/datasets/{host.repo}/revision/{host.revision}"] = lambda request: as_json(
            {"sha": COMMIT, "siblings": siblings if "blobs" in request.query else [{"rfilename": n} for n in blobs]}
        )
        for name, blob in blobs.items():
            route = gated(self._signed("cas-bridge.xethub.hf.co", blob))
            self.routes[f"huggingface.co/datasets/{host.repo}/resolve/{COMMIT}/{name}"] = route


def as_blobs(files):
    """One blob for bytes or a file; a dict of them for a dict or a folder."""
    if isinstance(files, dict):
        return {name: Blob(content) for name, content in files.items()}
    if not isinstance(files, bytes) and files.is_dir():
        return {path.relative_to(files).as_posix(): Blob(path) for path in sorted(files.rglob("*")) if path.is_file()}
    return Blob(files)


def _id(text):
    return hashlib.sha1(text.encode()).hexdigest()


def _folders(names):
    return sorted({name[:at] for name in names for at, letter in enumerate(name) if letter == "/"})
