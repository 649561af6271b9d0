import pytest

from mircaps_build import caption
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.in_use import chunks_in_use
from mircaps_fetch import add
from tests.build.captioning.scripted import good
from tests.builders import coco_json, jpeg, write
from tests.standins.chat_server import ChatServer


@pytest.fixture
def server():
    with ChatServer(good) as server:
        yield server


@pytest.fixture
def run(root, server):
    """`caption` on the stand-in, whose `calls` are then this run's."""

    def run(respond=good, **options):
        server.respond, server.calls = respond, []
        return caption(**{"endpoint": server.url, "concurrency": 4} | options)

    return run


@pytest.fixture
def add_cars(root):
    """Adds images without captions, each with a red car unless it is given other boxes."""

    def add_cars(name="cars", count=1, boxes=(("car", [8, 8, 40, 24]),), seed=0, size=(96, 64), **options):
        names = [f"p{number}.jpg" for number in range(count)]
        files = {file: jpeg(seed + at, size, red=(8, 8, 40, 24)) for at, file in enumerate(names)}
        labels = {"labels.json": coco_json(dict.fromkeys(names, boxes), size)} if boxes else {}
        return add(write(f"in-{name}", files | labels), name, **options)

    return add_cars


@pytest.fixture
def shown(root):
    """The captions that a source's rows are packed from, of images or of boxes."""

    def shown(source="cars", level="image"):
        captions = next(chunks_in_use(open_folder(root), source)).captions.to_pylist()
        return [row for row in captions if (row["box"] == 0) == (level == "image")]

    return shown
