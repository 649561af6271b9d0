"""A region caption lands on its own box or on none. Crops are checked by the colour that their captions name."""

import random
import re

import pytest

import mircaps
from mircaps_fetch import FetchIncomplete, fetch
from mircaps_fetch.release.regions import BY_ORDER_NOTE
from tests.standins import sources
from tests.standins.sources import offer_release, regions, release_files, rightly_joined, shot, stored, yolo_files

pytestmark = pytest.mark.usefixtures("world")

UNKNOWN_ORDER = "caption kept aside: the order of the boxes that it counts is unknown"


def one_class_permuted(things):
    """Each category stays in its places, so no check of categories can notice."""
    left = {category: [t for t in things if t.category == category] for category in {t.category for t in things}}
    return [left[thing.category].pop() for thing in things]


def run(world, mini, files=None, **options):
    mini.offer(world), offer_release(world, files or release_files(mini))
    return fetch(mini.source, accept_license=True, **options).outcomes[mini.source]


def edited(files, change):
    (name,) = (name for name in files if name.endswith("region_captions.csv"))
    return files | {name: change(files[name].decode()).encode()}


def test_people_in_another_order_are_held_aside_and_only_people_are_joined(world, root):
    mini = sources.crowdhuman()
    outcome = run(world, mini, release_files(mini, order=one_class_permuted))

    assert rightly_joined(root) == 4
    assert outcome.summary.counts == {UNKNOWN_ORDER: 16}
    assert len(stored(root, "crowdhuman", "unmatched")) == 16
    notes = " ".join(outcome.summary.notes)
    assert "indexes run from 0 to 3" in notes and "12 of 12 indexes found a box, and 12 also have the stated" in notes
    assert "--box-order upstream` would join 16" in notes
    page = (root / "reports/crowdhuman-box-order.html").read_text()
    assert page.count("data:image/jpeg") == 2 and "Its colour is" in page


def test_a_takedown_leaves_no_crop_of_the_image_in_the_box_order_page(world, root):
    mini, page = sources.crowdhuman(), root / "reports/crowdhuman-box-order.html"
    run(world, mini)
    shown = re.findall(r'alt="(.+?)\.jpg, index', page.read_text())
    assert len(shown) == 2

    mircaps.exclude(f"crowdhuman/{shown[0].replace(',', '_')}")
    assert not page.exists()

    fetch("crowdhuman", accept_license=True, again=True)
    assert re.findall(r'alt="(.+?)\.jpg, index', page.read_text()) == shown[1:]


def test_upstream_order_joins_the_rest_marks_them_and_can_be_undone_without_a_download(world, root):
    run(world, sources.crowdhuman())
    world.reset_counters()

    fetch("crowdhuman", box_order="upstream", keep_archives=True)

    assert rightly_joined(root) == 12
    marked = [row for _, _, row in regions(root) if row["caption_info"][0]["note"] == BY_ORDER_NOTE]
    assert len(marked) == 8 and {row["image_id"][-4:] for row in marked} == {"f691", "8b5e"}
    assert not world.asked("xethub")
    assert fetch("crowdhuman").outcomes["crowdhuman"].state == "already here"
    fetch("crowdhuman", box_order="certain")
    assert rightly_joined(root) == 4


@pytest.mark.parametrize("how", [{"key": "corners"}, {"labels": True}, {"labels": True, "start": 1}])
def test_coordinates_or_the_releases_label_files_undo_any_order(world, root, how):
    mini = sources.crowdhuman()
    outcome = run(world, mini, release_files(mini, order=one_class_permuted, **how))

    assert rightly_joined(root) == 12
    assert not outcome.summary.counts
    assert all(info["note"] is None for _, _, row in regions(root) for info in row["caption_info"])


def test_upstream_boxes_are_joined_through_the_releases_shuffled_labels(world, root):
    mini = sources.ppe()
    run(world, mini, release_files(mini, order=lambda things: things[::-1]), upstream=True)
    assert rightly_joined(root) == 3


def test_crop_names_are_keys_too(world, root):
    mini = sources.cq_fire_smoke()

    def by_crop(text):
        rows = (line.replace('"', "").split(",") for line in text.splitlines()[1:])
        return "crop_name,caption\n" + "".join(f"{row[0][:-4]}_{row[2]}_{row[1]}.jpg,{row[3]}\n" for row in rows)

    run(world, mini, edited(release_files(mini, start=1), by_crop))
    assert rightly_joined(root) == 4


def test_a_box_that_we_drop_still_makes_its_neighbour_uncertain(world, root):
    mini = sources.crowdhuman()
    mask = b'{"tag": "mask", "fbox": [90, 0, 30, 30], "hbox": [90, 0, 30, 30]}, '
    train = mini.files["annotation_train.odgt"]
    mini.files["annotation_train.odgt"] = train.replace(b'"gtboxes": [', b'"gtboxes": [' + mask, 1)

    outcome = run(world, mini)
    assert rightly_joined(root) == 2
    assert "without crowd marks" in (root / "reports/crowdhuman-box-order.html").read_text()
    assert outcome.summary.counts[UNKNOWN_ORDER] == 20


def test_two_numbered_boxes_never_share_our_only_one(world, root):
    mini = sources.mcships()
    more = '\n"20180001.jpg",1,watercraft,This one is blue.'
    run(world, mini, edited(release_files(mini), lambda text: text + more), box_order="upstream")
    assert rightly_joined(root) == 2
    assert {row["image_id"] for _, _, row in regions(root)} == {"mcships/20180002"}


def ships(count):
    shots = [shot(str(number), [("warship", "watercraft")] * 3) for number in range(count)]
    files = {f"JPEGImages/{each.stem}.jpg": each.data for each in shots}
    boxes = [("warship", thing.bbox) for thing in shots[0].things]
    files |= {f"Annotations/{each.stem}.xml": sources.voc_xml(boxes, sources.SIZE) for each in shots}
    return sources.Miniature("mcships", shots, {"Mcship_database_lite.zip": sources.zipped(files)})


def test_an_index_that_may_count_from_0_or_from_1_is_never_assumed(world, root):
    mini = ships(2)
    files = release_files(mini, start=1, order=lambda things: things[:2])
    outcome = run(world, mini, files, box_order="upstream")
    assert rightly_joined(root) == 0
    assert "--index-from" in " ".join(outcome.summary.notes)

    fetch("mcships", index_from=1)
    assert rightly_joined(root) == 4


def test_nor_is_it_assumed_for_the_releases_own_labels(world, root):
    mini = sources.Miniature("forest_fire", [shot("a", [(0, "fire")] * 3)], {"a.zip": b""})
    files = edited(release_files(mini, start=1), lambda text: "\n".join(text.splitlines()[:-2]))
    with pytest.raises(FetchIncomplete, match="--index-from 1"):
        run(world, mini, files)

    fetch("forest_fire", index_from=1)
    assert rightly_joined(root) == 2


def test_an_index_that_counts_over_something_else_than_the_label_file_is_not_trusted(world, root):
    draw = random.Random(0)
    shots = [shot(f"p{n}", [draw.choice([(0, "fire"), (1, "smoke")]) for _ in range(4)]) for n in range(12)]
    mini = sources.Miniature("cq_fire_smoke", shots, {"a.zip": b""})
    shuffled = release_files(mini, order=lambda things: draw.sample(things, 4))
    files = release_files(mini) | {name: data for name, data in shuffled.items() if name.endswith(".csv")}

    outcome = run(world, mini, files, index_from=0)

    only_ones = sum([t.category for t in each.things].count(name) == 1 for each in shots for name in ("fire", "smoke"))
    assert rightly_joined(root) == only_ones > 0
    assert "count over something else" in " ".join(outcome.summary.notes)


def test_an_unknown_key_column_is_shown_with_the_option_that_names_it(world, root):
    mini = sources.cq_fire_smoke()
    outcome = run(world, mini, release_files(mini, key="slot"))
    assert rightly_joined(root) == 2
    assert "'image_name,slot,category,caption'" in (notes := " ".join(outcome.summary.notes)) and "--columns" in notes

    fetch("cq_fire_smoke", columns={"index": "slot"})
    assert rightly_joined(root) == 4


def test_captions_stay_text_on_the_page_of_crops(world, root):
    mini = ships(1)
    run(world, mini, edited(release_files(mini), lambda text: text.replace("This one", "<script>x</script>")))
    page = (root / "reports/mcships-box-order.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page


@pytest.mark.parametrize("seed", range(8))
def test_whatever_the_authors_order_and_filter_no_caption_lands_on_another_box(world, root, seed):
    draw = random.Random(seed)
    classes = [(0, "helmet"), (1, "vest"), (2, "head"), (3, None)]
    shots = [shot(f"p{number}", draw.choices(classes, k=draw.randint(1, 4))) for number in range(10)]
    mini = sources.Miniature("hardhat_vest", shots, {"a.zip": sources.zipped(yolo_files(shots, "{kind}", ("",)))})
    files = release_files(
        mini,
        start=seed % 2,
        order=lambda things: draw.sample(things, max(0, len(things) - (draw.random() < 0.3))),
        images=False,
        labels=seed % 4 == 1,
        key="corners" if seed == 7 else "box_index",
    )

    holdings = run(world, mini, files).holdings

    (table,) = (data for name, data in files.items() if "region" in name)
    assert rightly_joined(root) * 2 == holdings.region_captions == table.count(b"\n") - holdings.unmatched_captions > 0
