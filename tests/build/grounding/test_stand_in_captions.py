"""A scene that a model wrote from region captions, in place of descriptions, is shown only as long as they are."""

import pytest

from mircaps_card import publish
from mircaps_core.folder.history import undo
from mircaps_fetch import add, fetch
from tests.build.grounding.stand_ins import add_blocks, packed
from tests.builders import write
from tests.changes import generate


@pytest.fixture
def caption_the_car(tmp_path, root):
    add_blocks(tmp_path / "in", root, labelled=("red",), seeds=[0])

    def imported(colour, name="blocks"):
        words = write(tmp_path / "words", {"regions.csv": f"file_name,box_index,caption\np0.png,0,A {colour} car."})
        add(tmp_path / "in", name, root=root, license="CC0-1.0", region_captions=words / "regions.csv")

    return imported


def scenes(root):
    return [(row["method"], row["caption"].partition(" car")[0].split()[-1]) for row in packed(root)]


def test_a_caption_that_is_imported_again_takes_the_old_words_with_it(root, models, caption_the_car):
    caption_the_car("blue")
    models.ground(stages="scene")
    assert scenes(root) == [("model", "blue")]

    caption_the_car("red")

    assert scenes(root) == [("composed", "red")]
    assert models.ground(stages="scene").made == {"scenes": 1}
    assert (scenes(root), models.ground(stages="scene").images) == ([("model", "red")], 0)
    undo(root=root)
    undo(root=root)
    assert scenes(root) == [("model", "blue")]


def test_so_does_a_generated_caption_that_replaces_it(root, models, caption_the_car):
    caption_the_car("blue")
    models.ground(stages="scene")

    generate(root, "A red", use="replace", source="blocks")

    assert scenes(root) == [("composed", "red")]


def test_a_scene_from_descriptions_outlasts_the_captions(root, models, caption_the_car):
    caption_the_car("blue")
    models.ground()

    caption_the_car("green")

    assert (scenes(root), models.ground().images) == ([("model", "red")], 0)


def test_two_sources_that_caption_one_image_differently_each_keep_a_scene(root, models, caption_the_car):
    caption_the_car("blue")
    caption_the_car("red", name="copy")

    models.ground(stages="scene")

    assert (scenes(root), models.ground(stages="scene").images) == ([("model", "blue"), ("model", "red")], 0)


def test_a_published_scene_goes_with_its_captions_too(tmp_path, root, models, caption_the_car):
    caption_the_car("blue")
    models.ground(stages="scene")
    version = publish("lab/blocks", "1.0.0", dry_run=True, out=tmp_path / "out", include="blocks", root=root).directory
    fetch(release=version, root=(theirs := tmp_path / "theirs"))
    assert scenes(theirs) == [("model", "blue")]

    generate(theirs, "A red", use="replace", source="blocks")

    assert scenes(theirs) == [("composed", "red")]
