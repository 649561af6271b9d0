import numpy as np
import pytest

from mircaps_build.engines import Reply
from mircaps_build.grounding.discovery import inner_points, refined, tags_in
from mircaps_build.grounding.merging import Candidate
from mircaps_build.perception import ScoredMask
from mircaps_core import masks
from mircaps_core.categories import CATEGORIES
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import read_folder
from tests.build.grounding.stand_ins import BLOCKS, add_blocks, good_model, links, packed
from tests.standins.chat_server import Fault


def objects_of(row):
    return sorted(zip(row["objects"]["category"], row["objects"]["origin"], strict=True))


def test_images_without_labels_are_discovered_by_default_and_labelled_ones_are_not(tmp_path, root, models):
    add_blocks(tmp_path / "a", root, (), name="bare", seeds=[0])
    add_blocks(tmp_path / "b", root, ["red"], name="boxed", seeds=[1])

    summary = models.ground()

    bare, boxed = packed(root)
    assert objects_of(bare) == [("car", "model"), ("car", "model"), ("kite", "model"), ("person", "model")]
    assert objects_of(boxed) == [("car", "source")]
    assert ("A yellow kite", [BLOCKS["yellow"][1]]) in links(bare)
    assert all(bare["objects"]["mask"]) and all(bare["objects"]["description"])
    assert {"wall", "helmet"} <= set(models.detector.asked[0])
    assert (summary.discovered, models.segmenter.encodings, models.ground().images) == (4, 2, 0)


def test_discovered_objects_neither_repeat_a_sources_box_nor_enter_its_labels(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, ["red"], seeds=[0])
    layout = read_folder(root).layout_dir("blocks")
    labels = {path: path.read_bytes() for path in layout.rglob("p*.txt")}

    models.ground(discover=True, stages="masks")

    (row,) = packed(root, "image")
    assert objects_of(row) == [("car", "model"), ("car", "source"), ("kite", "model"), ("person", "model")]
    assert row["labelled_categories"] == ["car"]
    assert {path: path.read_bytes() for path in layout.rglob("p*.txt")} == labels


def test_a_discovered_object_gives_way_to_a_box_that_its_source_gains(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, ["red"], seeds=[0])
    models.ground(discover=True)

    add_blocks(tmp_path / "in", root, ["red", "blue"], seeds=[0])

    assert objects_of(packed(root)[0]) == [("car", "source"), ("car", "source"), ("kite", "model"), ("person", "model")]


def test_an_object_that_one_source_labels_is_still_discovered_in_a_copy_without_labels(tmp_path, root, models):
    add_blocks(tmp_path / "a", root, ["red"], name="a", seeds=[0])
    add_blocks(tmp_path / "b", root, (), name="b", seeds=[0])

    models.ground(discover=True)

    boxed, bare = packed(root)
    assert objects_of(boxed) == [("car", "model"), ("car", "source"), ("kite", "model"), ("person", "model")]
    assert objects_of(bare) == [("car", "model"), ("car", "model"), ("kite", "model"), ("person", "model")]
    assert all(bare["objects"]["mask"]) and bare["method"] == boxed["method"] == "model"


def test_the_papers_categories_as_boxes_need_neither_segmenter_nor_chat_model(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, ["red"], seeds=[0])

    models.ground(stages="masks", discover=True, look_for="paper", boxes_only=True)

    (row,) = packed(root)
    assert objects_of(row) == [("car", "model"), ("car", "source"), ("person", "model")]
    assert row["objects"]["mask"] == [None] * 3
    assert (models.detector.asked, models.segmenter.encodings, models.server.calls) == ([sorted(CATEGORIES)], 0, [])
    assert models.ground(stages="masks").masks == 3


def test_categories_are_never_silently_left_unsought(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, ["red"], seeds=[0])

    with pytest.raises(MircapsError, match=r"every image has labels.*add --discover"):
        models.ground(look_for="person")
    with pytest.raises(MircapsError, match="leave out --look-for"):
        models.ground(look_for="person", stages="scene")
    add_blocks(tmp_path / "bare", root, (), name="bare", seeds=[1])
    mixed = models.ground(look_for="person", stages="masks")

    assert mixed.discovered == 1
    assert "not looked for in 1 image with labels" in mixed.notes[0]


def test_a_redo_replaces_the_discovered_objects_and_keeps_the_words_about_those_that_stay(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, (), seeds=[0])
    models.ground()

    models.ground(stages="masks", redo=True, look_for="person")

    assert objects_of(packed(root)[0]) == [("person", "model")]
    assert models.ground().made == {"scenes": 1}


@pytest.mark.parametrize("model", ["SmolVLM-256M-Instruct", "SmolVLM2-500M-Video-Instruct"])
def test_a_small_model_is_not_trusted_to_name_masks(tmp_path, root, models, model):
    add_blocks(tmp_path / "in", root, (), seeds=[0])

    assert models.ground(stages="masks", model=model).discovered == 3
    assert not models.calls("name")


@pytest.mark.parametrize("name", ["A unicorn.", "None", "An airplane.", "the surface"])
def test_a_mask_that_cannot_be_named_is_dropped_and_counted(tmp_path, root, models, name):
    add_blocks(tmp_path / "in", root, (), seeds=[0])
    models.answers["name"] = lambda _: name

    summary = models.ground(stages="masks")

    assert (summary.discovered, summary.rejected) == (3, {"mask dropped: the model could not name it": 1})


def test_a_discovery_that_got_no_answer_is_asked_again(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, (), seeds=[0])
    models.answers["tags"] = lambda _: Fault(400)

    assert (models.ground().failed, packed(root)) == (1, [])
    models.answers["tags"] = good_model
    assert models.ground().discovered == 4


def test_tags_are_read_from_lists_and_from_prose():
    assert tags_in(Reply("1. Boats\n2. **traffic light**\n3. red umbrella", "stop")) == (
        ["watercraft", "traffic light", "umbrella"]
    )
    assert tags_in(Reply("There is a dog on a sofa, a lamp, a bro", "length")) == ["dog", "sofa", "lamp"]
    assert tags_in(Reply("None", "stop")) == []


def test_prompt_points_lie_inside_even_a_ring_or_a_hair():
    rows, columns = np.mgrid[:300, :400]
    ring = np.abs(np.hypot(rows - 150, columns - 200) - 100) < 8
    for mask in (ring, rows == columns + 1, (rows == 7) & (columns == 9)):
        x, y = inner_points(Candidate(masks.encode(mask)), 6).astype(int).T
        assert mask[y, x].all()


def test_refinement_takes_a_surer_mask_of_the_same_object_and_no_other():
    def strip(left, right):
        return masks.encode_window(np.ones((20, right - left), bool), left, 0, (20, 100))

    class Embedding:
        def from_points(self, points, corners):
            return [ScoredMask(strip(0, 22), 0.9), ScoredMask(strip(30, 35), 0.99), ScoredMask(strip(60, 81), 0.5)]

    candidates = [Candidate(strip(left, left + 20), mask_score=0.8) for left in (0, 30, 60)]

    assert [each.mask for each in refined(Embedding(), candidates)] == [strip(0, 22), strip(30, 50), strip(60, 80)]
