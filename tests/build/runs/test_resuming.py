"""Runs go on across releases.

`format_1.zip` is a folder that the last release with format 1 wrote through the stand-ins, from two images with a car
and a person. It has two finished sets, one with failures, one that was killed, and a `ground --redo` with failures.
"""

import shutil
from pathlib import Path

import pytest

import mircaps
from mircaps_build.captioning import recipe as recipes
from mircaps_build.captioning.answers import Reason
from mircaps_build.runs.models import Models
from mircaps_core.folder.generated import caption_results
from mircaps_core.folder.store import read_folder
from tests.build.captioning.scripted import aspect_of, but, good
from tests.build.grounding.stand_ins import add_blocks, good_model
from tests.standins.chat_server import ChatServer

COLOUR = '[aspects.colour]\nprompt = "Say the color of the {name}."\n'


@pytest.fixture
def server():
    with ChatServer(good) as server:
        yield server


@pytest.fixture
def old(root):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), root)


@pytest.fixture
def later_release(monkeypatch):
    """Call it, and there is one more model option, which nobody has set, and another default recipe."""

    def upgrade():
        identity, text = Models.identity.func, recipes.recipe()
        monkeypatch.setattr(Models, "identity", property(lambda self: identity(self) | {"new_option": None}))
        monkeypatch.setattr(recipes, "recipe", lambda: text.replace("at most 25 words", "at most 30 words"))

    return upgrade


def test_old_sets_ask_only_for_what_they_lack(old, later_release, server, tmp_path):
    later_release()
    (tmp_path / "colour.toml").write_text(COLOUR)

    finished = mircaps.caption(endpoint=server.url)
    mircaps.caption(endpoint=server.url, level="image", recipe=tmp_path / "colour.toml")

    assert (server.calls, finished.already_done) == ([], 6)
    assert f"caption {Reason.REPEAT.text}" in finished.missing
    assert "keeps the default recipe that it began with" in str(finished)

    assert mircaps.caption(endpoint=server.url, level="image", verify=False).set_name == "failed"
    assert [aspect_of(call) for call in server.calls] == ["colour"] * 2
    assert all("at most 25 words" in call.prompt for call in server.calls)
    assert mircaps.caption(endpoint=server.url, level="image", model="killed").images == 1
    assert len(mircaps.sets().sets) == 4


def test_an_old_grounding_is_finished_and_its_redo_resumes(old, later_release, server):
    later_release()
    server.respond = good_model

    finished = mircaps.ground(endpoint=server.url, stages=["masks", "objects"], segmenter="colour-segmenter")

    assert (server.calls, finished.masks, finished.descriptions, finished.notes) == ([], 4, 4, [])
    assert mircaps.ground(endpoint=server.url, stages="objects", redo=True).made == {"descriptions": 2}


def test_a_set_stores_what_was_written_and_codes(root, server, tmp_path, later_release):
    add_blocks(tmp_path / "in", root, seeds=[0])
    recipe, server.respond = tmp_path / "colour.toml", but("colour", "None.")
    recipe.write_text(COLOUR)

    first = mircaps.caption(endpoint=server.url, level="image", recipe=recipe)

    assert first.caption_set.settings["recipe_content"].keys() == {"aspects"}
    (rows,) = caption_results(read_folder(root), first.set_name).rows(["reason"])
    assert (rows["reason"].to_pylist(), list(first.missing)) == (
        (["not_applicable"], ["caption skipped: the aspect does not apply"])
    )
    later_release()
    recipe.write_text(f"max_new_tokens = 48\n{COLOUR}")
    assert mircaps.caption(endpoint=server.url, level="image", recipe=recipe).already_done == 1
    recipe.write_text(f"max_new_tokens = 49\n{COLOUR}")
    with pytest.raises(mircaps.MircapsError, match="was written with recipe"):
        mircaps.caption(endpoint=server.url, recipe=recipe, set_name=first.set_name)
    assert mircaps.caption(endpoint=server.url, level="image", recipe=recipe).set_name != first.set_name
