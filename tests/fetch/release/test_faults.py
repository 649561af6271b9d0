"""The paper's Table 9 is wrong about D-Fire and FGVC, and the release may have followed it."""

from collections import Counter

import pytest

from mircaps_core.categories import CATEGORIES
from mircaps_fetch import FetchIncomplete, fetch
from tests.builders import jpeg
from tests.standins import sources
from tests.standins.sources import offer_release, regions, release_files, rightly_joined, stored

pytestmark = pytest.mark.usefixtures("world")

SWAP = {"fire": "smoke", "smoke": "fire"}
CATEGORY_OF_COLOUR = {"red": "smoke", "green": "fire", "blue": "fire"}


def dfire_release(named, *, smoke=11_865, fire=14_692):
    """The miniature, and one crowded image that brings the counts up to the owner's."""
    files = release_files(sources.dfire(), named=named)
    top = "MIRCaps/datasets/2_DFire"
    classes = [CATEGORIES.index(named("smoke"))] * (smoke - 2) + [CATEGORIES.index(named("fire"))] * (fire - 2)
    rows = (f"{number} {0.1 + at % 200 / 250} {0.1 + at // 200 / 200} 0.1 0.1\n" for at, number in enumerate(classes))
    files[f"{top}/labels/WEB9.txt"], files[f"{top}/images/WEB9.jpg"] = "".join(rows).encode(), jpeg(1)
    files[f"{top}/2_dfire_global_captions.csv"] += b"\nWEB9.jpg,A crowd of flames."
    return files


def marked(root, source):
    return Counter(
        (row["image_id"].partition("/")[2], row["box"] != 0) for row in stored(root, source, "captions") if row["note"]
    )


def test_swapped_fire_and_smoke_are_corrected_and_their_captions_marked(world, root):
    offer_release(world, dfire_release(SWAP.get))

    summary = fetch("dfire").outcomes["dfire"].summary

    assert Counter(box["category"] for box in stored(root, "dfire", "boxes")) == {"smoke": 11_865, "fire": 14_692}
    assert rightly_joined(root) == 4
    for colour, _, row in regions(root):
        assert row["category"] == CATEGORY_OF_COLOUR[colour]
        assert row["caption_info"][0]["note"].endswith(f"has this {row['category']} as {SWAP[row['category']]}")
    # An image with both was prompted with both, and one with neither with neither.
    assert marked(root, "dfire") == {("AoF00001", True): 6, ("WEB00002", True): 2, ("WEB00002", False): 2}
    assert summary.counts["box corrected: smoke, where the release has fire"] == 11_865
    assert summary.counts["caption marked: prompted with the wrong class"] == 10
    assert "were swapped" in " ".join(summary.notes)


def test_right_labels_are_left_alone(world, root):
    offer_release(world, dfire_release(str, smoke=1_186, fire=1_469))
    summary = fetch("dfire").outcomes["dfire"].summary
    assert not summary.counts and not marked(root, "dfire") and "swap" not in " ".join(summary.notes)


def test_counts_that_fit_neither_way_change_nothing_and_are_said_to(world, root):
    offer_release(world, dfire_release(str, smoke=900, fire=300))
    summary = fetch("dfire").outcomes["dfire"].summary
    assert not summary.counts and "cannot be told" in " ".join(summary.notes)


def test_the_swap_is_found_for_upstream_boxes_too(world, root, tmp_path):
    offer_release(world, dfire_release(SWAP.get, smoke=1_186, fire=1_469))
    with pytest.raises(FetchIncomplete, match="1 of the 4 images"):  # the crowded one is not upstream
        fetch("dfire", archives=sources.dfire().save(tmp_path))
    assert rightly_joined(root) == 4
    assert all(row["category"] == CATEGORY_OF_COLOUR[colour] for colour, _, row in regions(root))
    assert marked(root, "dfire")["WEB00002", False] == 2


def test_dfire_ids_that_were_never_unified_are_smoke_and_fire(world, root):
    offer_release(world, release_files(sources.dfire(), named={"smoke": "person", "fire": "head"}.get))
    fetch("dfire")
    assert rightly_joined(root) == 4
    assert all(row["category"] == CATEGORY_OF_COLOUR[colour] for colour, _, row in regions(root))


@pytest.mark.parametrize("how", [{"images": True}, {}])
def test_fgvc_boxes_with_id_0_are_aircraft(world, root, how):
    mini = sources.fgvc_aircraft()
    files = release_files(mini, named=lambda _: "person", **how)
    mini.offer(world), offer_release(world, {name: data.replace(b",person,", b",0,") for name, data in files.items()})

    fetch("fgvc_aircraft", accept_license=True)

    assert rightly_joined(root) == 2
    assert {row["category_id"] for _, _, row in regions(root)} == {13}
    assert marked(root, "fgvc_aircraft").total() == 8


def test_labels_of_other_categories_than_the_sources_are_refused(world):
    offer_release(world, release_files(sources.ppe(), named={"helmet": "person", "vest": "fire"}.get))
    with pytest.raises(FetchIncomplete, match=r"1 fire, 2 person.*--upstream"):
        fetch("ppe")
