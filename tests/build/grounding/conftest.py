from types import SimpleNamespace

import pytest

from mircaps_build import ground, perception
from tests.build.grounding.stand_ins import BlockDetector, ColourSegmenter, good_model, kind_of
from tests.standins.chat_server import ChatServer


@pytest.fixture
def models(monkeypatch, root):
    """`models.ground()` runs on the stand-ins. Put a function in `models.answers[kind]` to change some answers."""
    own = SimpleNamespace(segmenter=ColourSegmenter(), detector=BlockDetector(), answers={})
    monkeypatch.setattr(perception, "default_segmenter", lambda device: "colour-segmenter")
    monkeypatch.setattr(perception, "open_segmenter", lambda *_: own.segmenter)
    monkeypatch.setattr(perception, "open_detector", lambda *_: own.detector)
    with ChatServer(lambda call: own.answers.get(kind_of(call), good_model)(call)) as server:
        own.server = server
        own.calls = lambda kind: [call for call in server.calls if kind_of(call) == kind]
        own.ground = lambda **options: ground(**{"endpoint": server.url, "concurrency": 4, "yes": True} | options)
        yield own
