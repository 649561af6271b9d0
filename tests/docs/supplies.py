"""What the tests of several pages need."""

import json
from pathlib import Path

from tests.standins.sources import miniature, offer_release, release_files


def offer(hosts, *names):
    minis = [miniature(name) for name in names]
    offer_release(hosts, *map(release_files, minis))
    for mini in minis:
        mini.offer(hosts)
    return minis


def read_json(path):
    return json.loads(Path(path).read_text())
