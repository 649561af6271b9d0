"""`fetch` against download, unzip and convert in sequence; and the bytes that it reads of COCO.

python -m benchmarks.fetch all [--scale 0.01] [--rate 5] [--one-zip]
python -m benchmarks.fetch coco [--scale 0.02]

All hosts are loopback stand-ins that cap each connection at `--rate` MB/s and answer after 20 ms. Both sides run in
a fresh process, verify checksums and convert with the same code, so only the way of getting the files differs.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks.fetch_workload import coco_archives, restricted_source, shots_of
from mircaps_core.catalogue import CATALOGUE
from mircaps_core.folder.store import read_folder
from mircaps_fetch import fetch
from mircaps_fetch.download_cache import is_archive
from mircaps_fetch.hosts import Client
from mircaps_fetch.release.finding import RECORD
from mircaps_fetch.sources import SOURCES
from tests.standins.hosts import Hosts
from tests.standins.sources import Miniature, offer_release, release_files, unpin, zipped

OPTIONS = {"accept_license": True, "box_order": "upstream"}
# Zenodo's own configuration allows a guest this many requests a minute.
ZENODO_ALLOWANCE = (133, 60)


def download_and_unpack(client, host, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for file in host.files(client):
        path, digest = directory / file.name, hashlib.md5()
        with client.open(file.address) as reply, path.open("wb") as out:
            for chunk in reply.chunks(decode=False):
                out.write(chunk)
                digest.update(chunk)
        assert not (file.checksum or "").startswith("md5") or file.checksum == f"md5:{digest.hexdigest()}"
        if is_archive(path.name):
            shutil.unpack_archive(path, directory)
            path.unlink()


def in_sequence(root):
    client, work = Client(), root.with_name("unpacked")
    download_and_unpack(client, RECORD, work / "release")
    for name, source in SOURCES.items():
        hosts = source.routes[0].hosts if source.facts.restricted else [source.credits.host] if source.credits else []
        for host in hosts:
            download_and_unpack(client, host, work / name)
        own = work / "release/MIRCaps/datasets" / source.facts.folder
        fetch(name, archives=[work / name] if hosts else (), release=own, root=root, **OPTIONS)


def run(hosts, side, root):
    hosts.reset_counters()
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.fetch", side, "--root", str(root)]
    subprocess.run(command, env=os.environ | hosts.env, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def whole_dataset(arguments, scratch):
    with Hosts(bytes_per_second=arguments.rate * 1e6, latency=0.02) as hosts:
        hosts.allowance = {"zenodo.org": ZENODO_ALLOWANCE}
        parts = {}
        for name, facts in CATALOGUE.items():
            shots = shots_of(name, max(4, round(facts.paper.images * arguments.scale)))
            mini = restricted_source(name, shots) if facts.restricted else Miniature(name, shots, {})
            if facts.restricted:
                mini.offer(hosts)
            if name == "coco2014":
                hosts.offer(SOURCES[name].credits.host, coco_archives(shots, 0)["annotations_trainval2014.zip"])
            parts[f"{facts.folder}.zip"] = release_files(mini)
        if arguments.one_zip:
            offer_release(hosts, *parts.values())
        else:
            hosts.offer(RECORD, {name: zipped(files) for name, files in parts.items()})
        seconds, content = {}, {}
        for side in ("sequence", "fetch"):
            seconds[side] = run(hosts, side, scratch / side)
            folder = read_folder(scratch / side)
            content[side] = [folder.table(name, table) for name in CATALOGUE for table in ("boxes", "captions")]
            images = sum(entry.tables["images"].rows for entry in folder.manifest.sources.values())
            print(f"{side}: {seconds[side]:.1f} s, {hosts.file_bytes / 1e6:.0f} MB, {images:,} images")
        assert content["sequence"] == content["fetch"] and not hosts.refusals
        print(f"{seconds['sequence'] / seconds['fetch']:.2f}x at {arguments.rate:g} MB/s; the target is 3x at least")


def coco(arguments, scratch):
    shots = shots_of("coco2014", round(CATALOGUE["coco2014"].paper.images * arguments.scale))
    mini = Miniature("coco2014", shots, coco_archives(shots, round(123_287 * arguments.scale) - len(shots)))
    with Hosts(bytes_per_second=arguments.rate * 1e6, latency=0.02) as hosts:
        mini.offer(hosts)
        offer_release(hosts, release_files(mini, images=False, labels=True))
        seconds = run(hosts, "fetch-coco", scratch / "coco")
    assert read_folder(scratch / "coco").source("coco2014").tables["images"].rows == len(shots)
    needed, offered = sum(len(shot.data) for shot in shots), sum(map(len, mini.files.values()))
    print(f"{len(shots):,} images of {needed / 1e6:.1f} MB in archives of {offered / 1e6:.0f} MB, in {seconds:.1f} s")
    print(f"read {hosts.file_bytes / 1e6:.1f} MB, annotations and captions included: {hosts.file_bytes / needed:.2f}x")
    print("the target is 1.2x at most")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["all", "coco", "sequence", "fetch", "fetch-coco"])
    parser.add_argument("--scale", type=float, default=0.01, help="of the paper's image counts")
    parser.add_argument("--rate", type=float, default=5)
    parser.add_argument("--one-zip", action="store_true", help="the release is one zip, not one for each source")
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    unpin(pytest.MonkeyPatch())
    if arguments.what == "sequence":
        in_sequence(arguments.root)
    elif arguments.root:
        fetch("coco2014" if arguments.what == "fetch-coco" else (), root=arguments.root, **OPTIONS)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            (whole_dataset if arguments.what == "all" else coco)(arguments, Path(scratch))


if __name__ == "__main__":
    main()
