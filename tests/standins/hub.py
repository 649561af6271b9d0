"""A loopback Hugging Face Hub, enough for the real `huggingface_hub`, `hf_xet` and `datasets` clients."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

from tests.standins.hosts import refuse_other_machines
from tests.standins.hub_store import Entry, PullRequest, Repo, Store
from tests.standins.loopback import Handler, Server

WRITER, READER, STRANGER = "hf_writes_to_lab", "hf_only_reads", "hf_writes_elsewhere"
_ROLES = {WRITER: "write", READER: "read", STRANGER: "fineGrained"}
_SHA256_DIGITS = 64
_DATE = "2026-01-01T00:00:00.000Z"
_REPO = r"([^/]+/[^/]+)"
_API = rf"/api/datasets/{_REPO}"


class Refusal(Exception):
    def __init__(self, status, message="refused", code=None, **more):
        self.reply = status, {"error": message, **more}, {"X-Error-Code": code} if code else {}


class Hub:
    """`storage` is `lfs`, or `xet` for a repository that takes large files by Xet alone."""

    def __init__(self, directory, storage="lfs"):
        self.storage, self.store = storage, Store(directory)
        self.repos, self.requests, self.lfs_uploads, self.bytes_served = {}, [], [], 0
        self.most_files_per_commit = 100
        self._hooks, self._lock = [], threading.RLock()
        self._server = Server(_Handler)
        self._server.hub = self
        self.url = self._server.url
        self._routes = [
            ("GET", "/api/whoami-v2", self._whoami),
            ("POST", "/api/repos/create", self._create),
            ("POST", "/api/validate-yaml", self._validate),
            ("PUT", "/lfs/(\\w+)", self._put_lfs),
            ("POST", rf"/datasets/{_REPO}\.git/info/lfs/objects/batch", self._lfs_batch),
            ("GET", rf"/datasets/{_REPO}/resolve/([^/]+)/(.+)", self._resolve),
            ("POST", rf"{_API}/preupload/([^/]+)", self._preupload),
            ("GET", rf"{_API}/xet-write-token/([^/]+)", self._xet_token),
            ("POST", rf"{_API}/commit/([^/]+)", self._commit),
            ("POST", rf"{_API}/discussions", self._open_request),
            ("GET", rf"{_API}/discussions/(\d+)", self._request_details),
            ("POST", rf"{_API}/discussions/(\d+)/status", self._set_request_status),
            ("POST", rf"{_API}/discussions/(\d+)/merge", self._merge),
            ("GET", rf"{_API}/commits/main", self._commits),
            ("POST", rf"{_API}/tag/([^/]+)", self._tag),
            ("DELETE", rf"{_API}/tag/([^/]+)", self._untag),
            ("GET", rf"{_API}/refs", self._refs),
            ("POST", rf"{_API}/super-squash/main", self._squash),
            ("GET", rf"{_API}/lfs-files", self._lfs_files),
            ("POST", rf"{_API}/lfs-files/batch", self._delete_lfs_files),
            ("PUT", rf"{_API}/settings", self._settings),
            ("GET", rf"{_API}/tree/([^/]+)/?(.*)", self._tree),
            ("POST", rf"{_API}/paths-info/([^/]+)", self._paths_info),
            ("GET", rf"{_API}(?:/revision/([^/]+))?", self._info),
        ]

    @contextmanager
    def serving(self, home):
        """Serve, with the clients of this process and of its children pointed here and signed in as the writer."""
        import datasets
        from huggingface_hub import HfFileSystem, constants

        variables = {"HF_ENDPOINT": self.url, "HF_TOKEN": WRITER, "HF_HOME": home, "HF_XET_CACHE": f"{home}/xet"}
        variables |= {"HF_HUB_DISABLE_XET": int(self.storage == "lfs"), "HF_HUB_DISABLE_TELEMETRY": 1}
        with pytest.MonkeyPatch.context() as patch, self._server:
            refuse_other_machines(patch)
            for name, value in variables.items():
                patch.setenv(name, str(value))
            # The clients read most of their settings once, on import.
            patch.setattr(constants, "ENDPOINT", self.url)
            patch.setattr(
                constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + "/{repo_id}/resolve/{revision}/{filename}"
            )
            patch.setattr(constants, "HF_HUB_CACHE", f"{home}/hub")
            patch.setattr(constants, "HF_TOKEN_PATH", f"{home}/token")
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setattr(constants, "HF_HUB_DISABLE_XET", self.storage == "lfs")
            patch.setattr(datasets.config, "HF_ENDPOINT", self.url)
            patch.setattr(
                datasets.config, "HUB_DATASETS_URL", self.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
            )
            patch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
            HfFileSystem.clear_instance_cache()
            yield self

    def on(self, pattern, action, *, skip=0, times=1, after=False):
        """Call `action` before or after answering requests whose `METHOD path` matches. It may raise `Refusal`."""
        self._hooks.append({"pattern": pattern, "action": action, "skip": skip, "times": times, "after": after})

    def fail(self, pattern, status=400, **when):
        def refuse():
            raise Refusal(status, "the stand-in was told to fail")

        self.on(pattern, refuse, **when)

    def heal(self):
        self._hooks.clear()

    def push(self, name, files):
        """A commit by somebody else."""
        repo = self.repos[name]
        repo.append(
            repo.at("main").files | {path: self.store.put_regular(data) for path, data in files.items()}, "Edit"
        )

    def files(self, name, revision="main"):
        return {
            path: self.store.path(entry).read_bytes() for path, entry in self.repos[name].at(revision).files.items()
        }

    def bytes_received(self):
        """Of large files."""
        return sum(self.lfs_uploads) + self.store.xet_bytes()

    def answer(self, request):
        line = f"{request.command} {request.route}"
        with self._lock:
            self.requests.append(line)
            try:
                self._run_hooks(line, after=False)
                for method, pattern, handler in self._routes:
                    if method == request.command.replace("HEAD", "GET") and (
                        found := re.fullmatch(pattern, request.route)
                    ):
                        reply = handler(request, *(group and unquote(group) for group in found.groups()))
                        self._run_hooks(line, after=True)
                        return reply if isinstance(reply, tuple) else (200, reply, {})
                raise Refusal(404, f"no route for {line}")
            except Refusal as refusal:
                return refusal.reply

    def _run_hooks(self, line, after):
        for hook in self._hooks:
            if hook["after"] == after and re.search(hook["pattern"], line):
                hook["skip"] -= 1
                if -hook["times"] <= hook["skip"] < 0:
                    hook["action"]()

    def _repo(self, request, name, *, write=False):
        repo = self.repos.get(name)
        if repo is None or (repo.private and request.token not in (WRITER, READER)):
            raise Refusal(404 if request.token else 401, "Repository not found", "RepoNotFound")
        if write and request.token != WRITER:
            raise Refusal(403, "You do not have write access")
        return repo

    def _at(self, request, name, revision):
        if commit := self._repo(request, name).at(revision or "main"):
            return commit
        raise Refusal(404, "Revision not found", "RevisionNotFound")

    def _whoami(self, request):
        if request.token not in _ROLES:
            raise Refusal(401, "Invalid credentials")
        return {"name": "publisher", "auth": {"accessToken": {"role": _ROLES[request.token]}}}

    def _create(self, request):
        asked = request.json
        name = f"{asked['organization']}/{asked['name']}"
        if request.token != WRITER:
            raise Refusal(403, "You cannot create a dataset under this namespace")
        if name in self.repos:
            raise Refusal(409, "You already created this dataset repo", url=f"{self.url}/datasets/{name}")
        repo = self.repos[name] = Repo(private=asked.get("private", asked.get("visibility") == "private"))
        repo.append({".gitattributes": self.store.put_regular(b"*.parquet filter=lfs\n")}, "initial commit")
        return {"url": f"{self.url}/datasets/{name}"}

    def _validate(self, request):
        try:
            assert all(
                config["config_name"] for config in yaml.safe_load(request.json["content"].split("---\n")[1])["configs"]
            )
        except (yaml.YAMLError, LookupError, AssertionError) as error:
            raise Refusal(400, errors=[{"message": repr(error)}]) from None
        return {}

    def _preupload(self, request, name, revision):
        held = self._repo(request, name, write=True).at(revision).files

        def mode(path):
            answer = {"path": path, "shouldIgnore": False}
            answer["uploadMode"] = self.storage if path.endswith(".parquet") else "regular"
            return answer | ({"xetHash" if held[path].kind == "xet" else "oid": held[path].oid} if path in held else {})

        return {"files": [mode(file["path"]) for file in request.json["files"]]}

    def _lfs_batch(self, request, name):
        self._repo(request, name, write=True)

        def action(oid):
            link = {"actions": {"upload": {"href": f"{self.url}/lfs/{oid}?signature=signed-link-secret"}}}
            return {} if (self.store.blobs / oid).exists() else link

        return {"objects": [each | action(each["oid"]) for each in request.json["objects"]]}

    def _put_lfs(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            raise Refusal(400, "The content does not have this hash")
        (self.store.blobs / oid).write_bytes(request.body)
        self.lfs_uploads.append(len(request.body))
        return {}

    def _xet_token(self, request, name, _revision):
        self._repo(request, name, write=True)
        headers = {"X-Xet-Cas-Url": self.store.xet_url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": 2**33}
        return 200, {"casUrl": self.store.xet_url, "accessToken": "xet", "exp": 2**33}, headers

    def _commit(self, request, name, revision):
        repo = self._repo(request, name, write=True)
        header, *lines = map(json.loads, request.body.splitlines())
        if len(lines) > self.most_files_per_commit:
            raise Refusal(504, "The commit took over 60 seconds")
        if header["value"].get("parentCommit", repo.at("main").id) != repo.at("main").id:
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        files = dict(repo.at(revision).files)
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "file":
                files[value["path"]] = self.store.put_regular(base64.b64decode(value["content"]))
            elif key == "lfsFile":
                files[value["path"]] = Entry(value["algo"], value["oid"], value["size"])
                if value["algo"] == "sha256" and not self.store.path(files[value["path"]]).exists():
                    raise Refusal(400, f"The LFS object of {value['path']} was not uploaded")
            elif files.pop(value["path"], None) is None:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        if revision == "main":
            commit = repo.append(files, header["value"]["summary"], header["value"]["description"])
        else:
            repo.at(revision).files, commit = files, "f" * 40
        return {"commitUrl": f"{self.url}/datasets/{name}/commit/{commit}", "commitOid": commit}

    def _open_request(self, request, name):
        repo = self._repo(request, name, write=True)
        base = repo.at("main").files
        repo.pull_requests.append(PullRequest("", base, request.json["title"], request.json["description"], base))
        return {"num": len(repo.pull_requests)}

    def _request_details(self, request, name, number):
        pull = self._repo(request, name).at(f"refs/pr/{number}")
        about = {"num": int(number), "title": pull.summary, "status": pull.status, "createdAt": _DATE, "events": []}
        changes = {"isPullRequest": True, "changes": {"base": "refs/heads/main"}, "filesWithConflicts": []}
        return about | changes | {"repo": {"name": name, "type": "dataset"}}

    def _set_request_status(self, request, name, number):
        pull = self._repo(request, name, write=True).at(f"refs/pr/{number}")
        if pull.status == "merged":
            raise Refusal(400, "This pull request is merged")
        pull.status = request.json["status"]
        return {"newStatus": {"id": "1", "type": "status-change", "createdAt": _DATE, "data": request.json}}

    def _merge(self, request, name, number):
        repo = self._repo(request, name, write=True)
        if (pull := repo.at(f"refs/pr/{number}")).status != "open":
            raise Refusal(400, "Only an open pull request can be merged")
        files = repo.at("main").files | dict(pull.files.items() - pull.base.items())
        deleted, pull.status = pull.base.keys() - pull.files.keys(), "merged"
        repo.append({path: files[path] for path in files.keys() - deleted}, f"{pull.summary} (#{number})")
        return {}

    def _commits(self, request, name):
        return [
            {
                "id": each.id,
                "title": each.summary,
                "message": each.description,
                "authors": [],
                "date": _DATE,
            }
            for each in reversed(self._repo(request, name).commits)
        ]

    def _tag(self, request, name, revision):
        repo, tag = self._repo(request, name, write=True), request.json["tag"]
        if tag in repo.tags:
            raise Refusal(409, "Tag reference exists already")
        repo.tags[tag], repo.tag_messages[tag] = self._at(request, name, revision).id, request.json.get("message")
        return {}

    def _untag(self, request, name, tag):
        del self._repo(request, name, write=True).tags[tag]
        return {}

    def _refs(self, request, name):
        repo = self._repo(request, name)
        main = {"name": "main", "ref": "refs/heads/main", "targetCommit": repo.at("main").id}
        tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": commit} for tag, commit in repo.tags.items()]
        return {"branches": [main], "converts": [], "tags": tags}

    def _squash(self, request, name):
        repo = self._repo(request, name, write=True)
        files, repo.commits = repo.at("main").files, []
        repo.append(files, request.json["message"])
        return {}

    def _lfs_files(self, request, name):
        """The stand-in has one store for all repositories, so this lists everybody's."""
        self._repo(request, name)
        common = {"filename": "", "oid": "0" * 40, "pushedAt": _DATE}
        large = (path for path in self.store.blobs.iterdir() if len(path.name) == _SHA256_DIGITS)
        return [common | {"fileOid": path.name, "size": path.stat().st_size} for path in large]

    def _delete_lfs_files(self, request, name):
        self._repo(request, name, write=True)
        for oid in request.json["deletions"]["sha"]:
            (self.store.blobs / oid).unlink()
        return {}

    def _settings(self, request, name):
        repo, asked = self._repo(request, name, write=True), request.json
        repo.gated = asked.get("gated", repo.gated)
        repo.private = asked["visibility"] == "private" if "visibility" in asked else asked.get("private", repo.private)
        return {}

    def _info(self, request, name, revision):
        repo, commit = self._repo(request, name), self._at(request, name, revision)
        siblings = [
            {"rfilename": path, "size": entry.size}
            | ({"lfs": {"sha256": entry.oid, "size": entry.size, "pointerSize": 130}} if entry.kind == "sha256" else {})
            for path, entry in commit.files.items()
        ]
        return {"id": name, "sha": commit.id, "private": repo.private, "gated": repo.gated, "siblings": siblings}

    def _listing(self, request, name, revision):
        listing = {}
        for path, entry in sorted(self._at(request, name, revision).files.items()):
            for parent in (path[: slash.start()] for slash in re.finditer("/", path)):
                listing[parent] = {"type": "directory", "path": parent, "oid": "0" * 40, "size": 0}
            stored = {
                "sha256": {"lfs": {"oid": entry.oid, "size": entry.size, "pointerSize": 130}},
                "xet": {"xetHash": entry.oid},
            }
            listing[path] = {"type": "file", "path": path, "oid": entry.oid[:40], "size": entry.size}
            listing[path] |= stored.get(entry.kind, {})
        return listing

    def _tree(self, request, name, revision, directory):
        listing, prefix = self._listing(request, name, revision), directory and f"{directory}/"
        if directory and listing.get(directory, {}).get("type") != "directory":
            raise Refusal(404, "Entry not found", "EntryNotFound")
        deep = request.query.get("recursive", [""])[0].lower() == "true"
        below = (item for path, item in listing.items() if path.startswith(prefix))
        return [item for item in below if deep or "/" not in item["path"].removeprefix(prefix)]

    def _paths_info(self, request, name, revision):
        listing = self._listing(request, name, revision)
        return [listing[path] for path in parse_qs(request.body.decode())["paths"] if path in listing]

    def _resolve(self, request, name, revision, path):
        commit = self._at(request, name, revision)
        if self.repos[name].gated and request.token not in (WRITER, READER):
            raise Refusal(401, "Access to this dataset is restricted", "GatedRepo")
        if path not in commit.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        entry = commit.files[path]
        status, start, end = 200, 0, entry.size
        headers = {"X-Repo-Commit": commit.id, "ETag": f'"{entry.oid}"', "Accept-Ranges": "bytes"}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            status, start, end = 206, int(asked[1]), min(int(asked[2] or end) + 1, end)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{entry.size}"
        with self.store.path(entry).open("rb") as file:
            file.seek(start)
            self.bytes_served += (end - start) * (request.command == "GET")
            return status, file.read(end - start), headers


class _Handler(Handler):
    @property
    def json(self):
        return json.loads(self.body)

    def do_GET(self):
        address = urlsplit(self.path)
        self.route, self.query = address.path, parse_qs(address.query)
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.server.hub.answer(self)
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_head(status, headers | {"Content-Length": len(content)})
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET
