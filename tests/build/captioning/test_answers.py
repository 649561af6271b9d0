import pytest

from mircaps_build.captioning.answers import Reason, fault_of, lists_labels, repeats, sentence_of, without_the_unseen
from mircaps_build.captioning.facts import BoxFacts, image_facts, region_facts
from mircaps_build.captioning.recipe import load_recipe
from mircaps_build.engines import Reply
from mircaps_build.verification.things import things_in


@pytest.mark.parametrize(
    "text",
    [
        "A red bus is parked.",
        '"A red bus is parked."',
        "Sure, here is a caption: a red bus is parked",
        "It may be a tram.</think>A **red** bus is parked.",
        "In this image, we can see a red bus is parked.",
    ],
)
def test_wrapping_is_taken_off(text):
    assert sentence_of(Reply(text, "stop")) == "A red bus is parked."


@pytest.mark.parametrize(
    ("sentence", "fault"),
    [
        ("The aircraft is a Boeing 737-300 marked N1000000.", None),
        ("The boat bears the letter A.", None),
        ("The man wears a black hat, black pants and black shoes.", None),
        ('The sign reads "I don\'t stop".', None),
        ("红色的公共汽车停在路边。", None),
        ("As an AI, I have no eyes.", Reason.REFUSAL),
        ("The bus is on the road on the road.", Reason.LOOP),
        ("The bus is aaaaaaaa.", Reason.LOOP),
        ("The bus is next to the.", Reason.CUT_OFF),
        ("A bus.", Reason.EMPTY),
        ("The helmet is not doing anything.", Reason.NOT_APPLICABLE),
        ("N/A", Reason.NOT_APPLICABLE),
        ("There is no car in the image.", Reason.NOT_APPLICABLE),
        ("The image does not contain a car.", Reason.NOT_APPLICABLE),
        ("The image is too blurry to make out the car.", Reason.NOT_APPLICABLE),
        ("The car cannot be identified from this image.", Reason.NOT_APPLICABLE),
        ("Please provide a clearer image of the car.", Reason.REFUSAL),
        ("Certainly, I can describe the car.", Reason.EMPTY),
        ("Got it, let's look at the car.", Reason.EMPTY),
        ("Write a short caption for this image of a car.", Reason.EMPTY),
        ("There is no damage to the car.", None),
        ("A World War I ship is too small to carry aircraft.", None),
    ],
)
def test_faults_are_told_from_unusual_sentences(sentence, fault):
    assert fault_of(sentence, "stop") == fault


@pytest.mark.parametrize(
    ("sentence", "repeated"),
    [("The man rides.", True), ("The man is riding on a bike.", True), ("The man is riding downhill fast.", False)],
)
def test_a_repeat_is_found_whatever_its_word_forms(sentence, repeated):
    assert repeats(sentence, ["A man riding a bike."], {"man"}) == repeated


def test_an_image_is_about_its_largest_box_or_about_a_crowd():
    recipe, crowd = load_recipe(), [BoxFacts("person", "person", 0.1)] * 9

    assert image_facts(recipe, [*crowd, BoxFacts("bus", "bus", 0.5)], None).objects == "a bus and many people"
    facts = image_facts(recipe, crowd, None).placeholders()
    assert [facts[key] for key in ("name", "is", "largest", "share")] == [
        "people", "are", "largest person", "about a tenth",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("box", "metadata", "kind"),
    [
        (("aircraft", "aircraft"), '{"manufacturer": "Airbus", "model": "Airbus A340-200"}', "an Airbus A340-200"),
        (("aircraft", "aircraft"), '{"models": "F-16"}', "an F-16"),
        (("watercraft", "civilianship"), '{"ship_type": "civilian ship and warship"}', "a civilian ship"),
        (("bird", "bird"), '{"species": ["odd"]}', None),
    ],
)
def test_a_kind_comes_from_the_class_or_the_metadata(box, metadata, kind):
    assert region_facts(load_recipe(), BoxFacts(*box, 0.5), metadata).placeholders().get("a_kind") == kind


@pytest.mark.parametrize(
    ("category", "name"),
    [
        ("no-safety vest", "person"),
        ("person without vest", "person"),
        ("no-hardhat", "head"),
        ("without_mask", "head"),
        ("no-gloves", "hand"),
        ("no parking sign", "no parking sign"),
        ("vest", "safety vest"),
    ],
)
def test_a_class_named_after_missing_gear_is_its_wearer(category, name):
    assert region_facts(load_recipe(), BoxFacts(category, None, 0.5), None).name == name


def test_a_box_is_not_told_its_share_of_the_scene():
    assert "share" not in region_facts(load_recipe(), BoxFacts("car", None, 0.5), None).placeholders()


def test_broken_sentences_label_lists_and_overlays_are_no_captions():
    labels = ("book", "pizza", "cup", "chair")

    assert fault_of("The woman is putting.", "stop") == Reason.CUT_OFF
    assert lists_labels("A book, a pizza, a cup, a book and a chair.", labels)
    assert not lists_labels("A pizza lies between a book and a cup.", labels)
    assert without_the_unseen("The camera angle has red and white colors.", "plain", given=None)[1]
    assert things_in("A camera angle of a street.") == ["street"]


@pytest.mark.parametrize(
    ("sentence", "left"),
    [
        ('A book lies on a desk, with the title "EDUCATION".', "A book lies on a desk."),
        ("A red backpack with a MEC logo.", "A red backpack."),
        ("The aircraft is a Boeing 737 with a red tail.", "The aircraft is a Boeing 737 with a red tail."),
        ("A blue bus with the number 5 on it.", "A blue bus."),
        ("A white car with the plate AB1234.", "A white car."),
        ("A bus with a number of windows.", "A bus with a number of windows."),
        ("A man in a T-shirt watches TV.", "A man in a T-shirt watches TV."),
    ],
)
def test_lettering_that_the_prompt_lacks_is_cut_off(sentence, left):
    assert without_the_unseen(sentence, "plain", given="The aircraft is a Boeing 737.") == (left, None)


@pytest.mark.parametrize(
    ("sentence", "view", "left"),
    [
        ("A surfboard is held by a man in the foreground.", "plain", "A surfboard is held by a man."),
        ("A man with a bald head is on the left side of the image.", "plain", "A man with a bald head."),
        (
            "Around the cup, there is a green cloth, possibly a napkin.",
            "plain",
            "Around the cup, there is a green cloth.",
        ),
        ("The cup is placed on the right.", "plain", None),
        ("Around the cup, there are several items.", "plain", None),
        ("The man has a watch on the left wrist.", "plain", "The man has a watch on the left wrist."),
        ("A car with a red roof is parked on the road.", "plain", "A car with a red roof is parked on the road."),
        ("A car with a red roof is parked on the road.", "focused", "A car with a red roof."),
    ],
)
def test_a_box_loses_clauses_that_its_view_cannot_bear_out(sentence, view, left):
    forbids = load_recipe().aspects_for("region", "car", small=False)["object"].forbids

    text, reason = without_the_unseen(sentence, view, given=None, forbids=forbids)

    assert (None if reason else text) == left
