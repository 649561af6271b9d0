import numpy as np
import pytest

from mircaps_build.grounding.image import GroundingImage, Instance, Views
from mircaps_core.images.files import ImageFile
from tests.build.grounding.stand_ins import BLOCKS, SIZE, add_blocks, blocks_image, packed, pixels_of
from tests.standins.chat_server import Answer

BRIEF = "A red car with sharp corners."


@pytest.fixture
def describe(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, ["red"], seeds=[0])

    def run(options=None, **answers):
        models.answers |= {kind: lambda _, text=text: text for kind, text in answers.items()}
        summary = models.ground(stages=["masks", "objects"], **options or {})
        return packed(root)[0]["objects"]["description"][0], list(summary.missing)

    return run


def magenta(image):
    return np.abs(np.asarray(image, int) - (255, 0, 255)).max(axis=2) < 60


def test_the_model_sees_the_cut_out_then_the_outlined_whole_and_the_verifier_a_clean_close_up(describe, models):
    describe()

    cut_out, (detail,), close_up = models.calls("brief")[0].image, models.calls("detail"), models.calls("check")[0]
    assert (pixels_of(cut_out, "red") | (np.asarray(cut_out).min(axis=2) > 230)).mean() > 0.95
    assert BRIEF in detail.prompt
    assert pixels_of(detail.image, "blue").any()
    rows, columns = np.nonzero(magenta(detail.image))
    outline = np.array([columns.min(), rows.min(), np.ptp(columns), np.ptp(rows)]) * SIZE[0] / detail.image.width
    assert np.allclose(outline, BLOCKS["red"][1], atol=3)
    assert pixels_of(close_up.image, "red").any()
    assert not magenta(close_up.image).any() and not pixels_of(close_up.image, "blue").any()


@pytest.mark.parametrize(
    ("detail", "added", "missing"),
    [
        ("The car has a dent. A unicorn sits on it.", " The car has a dent.", None),
        ("The car is outlined in pink. It has a dent.", " It has a dent.", None),
        ("The car has a dent. The car has a dent. The car has a dent.", " The car has a dent.", None),
        (Answer("The car has a dent. Its roof is", "length"), " The car has a dent.", None),
        ("The car has a dent. A unicorn sits on it. A unicorn eats hay.", "", "most of its sentences"),
        ("The person stands beside a car.", "", "does not name its subject"),
        ("I'm sorry, I cannot help with that.", "", "a refusal"),
    ],
)
def test_only_details_that_hold_are_kept(describe, detail, added, missing):
    description, reasons = describe(detail=detail)

    assert description == BRIEF + added
    assert [missing in reason for reason in reasons] == ([True] if missing else [])


@pytest.mark.parametrize(
    ("brief", "kept"),
    [
        ("A red car on a white background.", "A red car."),
        ("A red car with a unicorn.", "A red car."),
        ("A red unicorn car.", None),
        ("A man washes a car.", None),
        ("A red car in the middle of the image.", None),
    ],
)
def test_a_brief_caption_is_cut_or_dropped_if_it_is_not_true_of_the_object(describe, brief, kept):
    description, reasons = describe(brief=brief, detail="The car has a dent.")

    assert description == (kept and f"{kept} The car has a dent.")
    assert len(reasons) == (kept is None)


@pytest.mark.parametrize("model", ["large", "SmolVLM-256M-Instruct"])
def test_text_is_quoted_only_by_a_model_that_can_read(tmp_path, root, models, model):
    add_blocks(tmp_path / "in", root, ["red"], seeds=[0])
    models.server.respond = lambda call: "Yes" if "Yes or No" in call.prompt else 'A red car with the plate "AB 12".'

    assert models.ground(stages="objects", model=model).descriptions == (model == "large")


def test_without_verification_nothing_is_checked(describe, models):
    description, _ = describe({"verify": False}, detail="The car carries a unicorn.")

    assert (description, models.calls("check")) == (f"{BRIEF} The car carries a unicorn.", [])


def test_hidden_rows_are_in_no_view(tmp_path):
    image = blocks_image(0)
    image.paste((255, 255, 0), (0, 140, *SIZE))
    image.paste((0, 0, 0), (200, 0, 320, 60))
    image.save(tmp_path / "p.png")
    views = Views(GroundingImage("p", "", ImageFile(tmp_path / "p.png", hidden_bottom=60), *SIZE))
    item = Instance(1, "car", BLOCKS["red"][1])

    for view in (views.cut_out(item), views.close_up(item), views.outlined(item), views.numbered([item], whole=False)):
        assert pixels_of(view, "red").any()
        assert not pixels_of(view, "yellow").any()


def test_a_run_ends_with_its_token_totals(tmp_path, root, models):
    add_blocks(tmp_path / "in", root)

    models.ground(announce=(lines := []).append)

    assert models.server.token_totals in lines
