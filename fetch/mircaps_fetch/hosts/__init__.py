"""Getting files from the hosts of the sources.

A source declares where its files are. Every declaration also takes `size=` and `checksum="sha256:HEX"` (or `md5:`)
to pin a single file, and `match` is one glob or several, in any letter case:

    Http(url)                              Kaggle("owner/slug", version=None)
    Invenio(ZENODO, "20418601", match)     Roboflow("workspace/project", 3, "yolov8")
    Figshare(28747046, match)              DriveFile(id, name), DriveFolder(id, match, at_least=3)
    Mendeley("zkzghjvpn2", 6, match)       Hub("owner/name", match), Manual(url, name, steps)

One `Client` serves a whole command and all its threads:

    client = Client()
    files = host.files(client)                                  # RemoteFile: name, size, checksum
    path = download(client, files[0], folder)                   # one of them; no request once it is there
    discard(path)                                               # deletes only what `download` fetched
    verify_file(client, users_file, checksum)                   # for --archive; no network

    archive = RemoteZip(client, files[0], folder)               # reads the directory only
    archive.sizes                                               # member name -> unpacked size
    archive.extract(names, other_folder)                        # an ordinary folder; resumes
    archive.archive                                             # the whole zip, if the host forced that; else None

    for result in check(client, hosts): print(result)           # .status is "ok", "needs you" or "failed"

Every failure is a `MircapsError`; `NeedsUser` is the kind that asks for a key, consent or a browser. Run sources
side by side with `client.map(work, sources, workers=n)`, where `work(client, source)` catches its own errors, and
Ctrl-C stops them all at once. With threads of your own, call `client.stop()` on Ctrl-C, and they raise `Stopped`.

`MIRCAPS_MIRROR=URL` sends every `https://HOST/PATH` to `URL/HOST/PATH`. Keys go to a mirror only on loopback.
"""

from mircaps_fetch.hosts.client import MIRROR_VARIABLE, Client
from mircaps_fetch.hosts.downloader import discard, download, verify_file
from mircaps_fetch.hosts.drive import DriveFile, DriveFolder
from mircaps_fetch.hosts.host import Check, Host, Http, Manual, check
from mircaps_fetch.hosts.platforms import Hub, Kaggle, Roboflow
from mircaps_fetch.hosts.remote_file import RemoteFile
from mircaps_fetch.hosts.remote_zip import RemoteZip
from mircaps_fetch.hosts.replies import NeedsUser, Stopped
from mircaps_fetch.hosts.repositories import CALTECH_DATA, ZENODO, Figshare, Invenio, Mendeley

__all__ = [
    "CALTECH_DATA",
    "MIRROR_VARIABLE",
    "ZENODO",
    "Check",
    "Client",
    "DriveFile",
    "DriveFolder",
    "Figshare",
    "Host",
    "Http",
    "Hub",
    "Invenio",
    "Kaggle",
    "Manual",
    "Mendeley",
    "NeedsUser",
    "RemoteFile",
    "RemoteZip",
    "Roboflow",
    "Stopped",
    "check",
    "discard",
    "download",
    "verify_file",
]
