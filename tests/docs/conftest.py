import re
import sys
from functools import cache
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from mircaps_assess.view.server import LocalServer
from mircaps_build import perception
from mircaps_build.engines import open_engine
from tests.assess.evaluation.conftest import tiny_bert  # noqa: F401
from tests.build.captioning import scripted
from tests.build.grounding import stand_ins
from tests.docs.reader import Reader
from tests.docs.shell import has_bash
from tests.fetch.conftest import hosts, hub, world  # noqa: F401
from tests.standins.chat_server import ChatServer, Fault
from tests.standins.clip import write_clip

# The models that the examples name or default to, and the tiny architecture that stands for each. The tiny Qwen
# and InternVL have such small patches that the default pixel budget would overflow their context.
TINY_MODELS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
    "Qwen/Qwen2.5-VL-3B-Instruct": "idefics3",
    "OpenGVLab/InternVL3-8B-hf": "idefics3",
    "Salesforce/blip-image-captioning-base": "blip",
    "Salesforce/blip2-opt-2.7b": "blip2",
    "PekingU/rtdetr_r50vd": "rt_detr",
    "FacebookAI/roberta-large": "bert",
    "openai/clip-vit-base-patch32": "clip",
}


def answer(call):
    """A model that serves `ground`, `caption` and `review --judge`. Status 401 ends a run without retries."""
    try:
        return _answer(call)
    except Exception as error:
        print(f"The stand-in has no answer to {call.prompt!r}: {error!r}", file=sys.stderr)
        return Fault(401)


def _answer(call):
    if damaged := re.search(r"any damage to the (\w+)", call.prompt):
        return f"The {damaged[1]} has a dent."
    try:
        stand_ins.kind_of(call)
    except StopIteration:
        return scripted.good(call)
    return stand_ins.good_model(call)


@pytest.fixture
def reader(world, monkeypatch, tmp_path_factory):  # noqa: F811
    """In an empty directory. Every host is a stand-in, and any other machine is refused."""
    if not has_bash():
        pytest.skip("the examples need bash 4 or later")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("no-models")))
    # An example must not join whatever cluster this machine belongs to.
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("webbrowser.open", lambda _url: True)
    with Reader(answer) as reader:
        reader.visited, start = [], LocalServer.__init__

        def start_and_visit(server, *arguments, **options):
            start(server, *arguments, **options)
            reader.enter_context(server)
            reader.visited.append(build_opener(ProxyHandler({})).open(server.url).read().decode())

        monkeypatch.setattr(LocalServer, "__init__", start_and_visit)
        monkeypatch.setattr(LocalServer, "wait", lambda _server: None)
        yield reader


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory, tiny_bert):  # noqa: F811
    pytest.importorskip("peft")
    from tests.build.training.tiny_checkpoints import write_checkpoint

    @cache
    def checkpoint(family):
        if family == "bert":
            return tiny_bert
        directory = tmp_path_factory.mktemp(family)
        return write_clip(directory, ["A red bus."]) if family == "clip" else write_checkpoint(family, directory)

    return checkpoint


@pytest.fixture
def tiny_models(root, checkpoint, monkeypatch):
    """transformers prefers a folder to the Hub id of the same name, so the defaults load unpatched."""
    from mircaps_assess.evaluation import bert

    for name, family in TINY_MODELS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(checkpoint(family))
    monkeypatch.delitem(bert._LAYERS, "roberta-large")  # the tiny one has no layer 17


@pytest.fixture
def able_models(monkeypatch):
    """Random weights write nothing that passes a check, so a stand-in answers for any model given by its Hub id."""
    pytest.importorskip("torch")
    from mircaps_build.engines.local import loading

    load = loading.load_engine

    def load_or_stand_in(name, *options):
        trained = Path(name, "mircaps-training.json").exists()
        return load(name, *options) if trained else open_engine(endpoint=server.url)

    monkeypatch.setattr(loading, "load_engine", load_or_stand_in)
    monkeypatch.setattr(perception, "open_segmenter", lambda *_: stand_ins.ColourSegmenter())
    monkeypatch.setattr(perception, "open_detector", lambda *_: stand_ins.BlockDetector())
    with ChatServer(answer) as server:
        yield server
