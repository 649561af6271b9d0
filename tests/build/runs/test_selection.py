import pytest

import mircaps
from tests.build.captioning.scripted import good
from tests.build.grounding.stand_ins import add_blocks, good_model, packed
from tests.standins.chat_server import ChatServer


@pytest.fixture
def blocks(tmp_path, root):
    add_blocks(tmp_path / "cars", root, ["red", "blue"], "cars", seeds=[0])
    add_blocks(tmp_path / "both", root, ["red", "green"], "both", seeds=[1, 2])


def test_caption_describes_only_what_is_chosen_and_ends_with_what_changed(blocks):
    with ChatServer(good) as server:
        options = {"endpoint": server.url, "verify": False}
        people = mircaps.caption(categories="person", limit=1, **options)
        listed = mircaps.caption(ids=["cars/p0"], level="region", **options)
        again = mircaps.caption(ids=["cars/p0"], level="region", **options)

    assert [(each.images, each.boxes) for each in (people, listed)] == [(1, 1), (0, 2)]
    assert str(people).splitlines()[-1].startswith("Added ")
    assert str(again).endswith("No row changed.")
    assert "Took out" in str(mircaps.sets(people.set_name, use="off")).splitlines()[-1]


def test_ground_describes_only_the_chosen_objects(blocks, root):
    with ChatServer(good_model) as server:
        summary = mircaps.ground(endpoint=server.url, boxes_only=True, categories="person")

    assert (summary.made, summary.objects) == ({"descriptions": 2, "scenes": 2}, 2)
    objects = [zip(row["objects"]["category"], row["objects"]["description"], strict=True) for row in packed(root)]
    assert {category for own in objects for category, description in own if description} == {"person"}
    assert str(summary).endswith(str(summary.changes)) and summary.changes


def test_a_category_is_not_mistaken_for_what_to_discover():
    with pytest.raises(mircaps.MircapsError, match="--look-for"):
        mircaps.ground(discover=True, categories="paper")
