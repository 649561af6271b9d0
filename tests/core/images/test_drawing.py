import numpy as np
import pytest
from PIL import ImageColor

import mircaps
from mircaps_core import masks
from mircaps_core.images.drawing import PALETTE, phrases
from mircaps_core.published import PUBLISHED
from tests.builders import add_street, encoded, is_red

FIRST, SECOND = map(ImageColor.getrgb, PALETTE[:2])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drawing")
    add_street(directory / "street", root=directory / "data", count=1)
    configs = ("image", "region", "grounded")
    return {config: mircaps.load_dataset(config, "train", root=directory / "data")[0] for config in configs}


def has(image, colour):
    return (np.asarray(image) == colour).all(axis=2).any()


def published(row, name):
    """With only the columns and object fields of that published config."""
    schema = PUBLISHED[name]
    row = {column: row[column] for column in schema.names if column in row}
    if "objects" in row:
        row["objects"] = {field.name: row["objects"][field.name] for field in schema.field("objects").type}
    return row


@pytest.mark.parametrize("config", ["image", "grounded"])
def test_boxes_are_drawn_around_their_objects(rows, config):
    before = rows[config]["image"].tobytes()

    drawing = mircaps.show(rows[config], size=960, text=False)

    assert drawing.size == (960, 640)
    assert is_red(drawing.crop((100, 100, 300, 220)))
    assert drawing.getpixel((80, 160)) == drawing.getpixel((319, 160)) == FIRST
    assert drawing.getpixel((600, 400)) == SECOND
    assert rows[config]["image"].tobytes() == before


def test_phrases_under_the_image_have_their_objects_colours(rows):
    grounded, plain = (mircaps.show(rows[config]) for config in ("grounded", "image"))

    text, plain_text = (drawing.crop((0, 480, *drawing.size)) for drawing in (grounded, plain))
    assert has(text, FIRST) and has(text, SECOND)
    assert plain_text.height > 40 and not has(plain_text, FIRST)


def test_a_mask_tints_its_pixels_and_no_others(rows):
    mask = np.zeros((64, 96), bool)
    mask[40:60, 62:70] = True
    row = rows["grounded"]
    masked = row | {"objects": row["objects"] | {"mask": [masks.encode(np.zeros_like(mask)), masks.encode(mask)]}}

    before, after = (np.asarray(mircaps.show(each, size=960, text=False)) for each in (row, masked))

    ys, xs = np.nonzero((before != after).any(axis=2))
    assert (xs.min(), xs.max(), ys.min(), ys.max()) == pytest.approx((620, 699, 400, 599), abs=2)


def test_a_region_is_shown_beside_its_place_in_the_image(rows):
    with_context = mircaps.show(rows["region"], text=False)
    alone = mircaps.show(published(rows["region"], "region"), text=False)

    assert is_red(alone) and is_red(with_context.crop((0, 0, *alone.size)))
    assert has(with_context.crop((alone.width, 0, *with_context.size)), FIRST)


@pytest.mark.parametrize("name", PUBLISHED)
def test_rows_of_every_published_config_are_drawn_even_without_pixels(rows, name):
    assert has(mircaps.show(published(rows[name.removesuffix("_restricted")], name)), FIRST)


def test_a_restricted_row_without_boxes_still_shows_its_text(rows):
    row = published(rows["grounded"], "grounded_restricted")
    row["objects"]["bbox"] = [None, None]

    assert has(mircaps.show(row), SECOND)


def test_an_undecoded_image_is_drawn_alike(rows):
    row = rows["image"]
    undecoded = row | {"image": {"bytes": encoded(row["image"], "PNG"), "path": "p0.png"}}

    assert mircaps.show(undecoded).tobytes() == mircaps.show(row).tobytes()


@pytest.mark.parametrize("wrong", [[], {"image_id": ["a", "b"]}, {"images": [], "prompt": []}])
def test_what_is_no_row_is_refused(wrong):
    with pytest.raises(mircaps.MircapsError, match="one row"):
        mircaps.show(wrong)


def test_overlapping_spans_are_cut_without_losing_text():
    spans = {"start": [0, 2], "end": [11, 5], "region_ids": [["hat"], ["man"]]}

    assert phrases("a man's hat.", spans) == [("a ", ["hat"]), ("man", ["man", "hat"]), ("'s hat", ["hat"]), (".", [])]


def test_a_notebook_shows_each_row_once(rows, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shells = pytest.importorskip("IPython.core.interactiveshell")
    shell, shown = shells.InteractiveShell.instance(user_ns={"mircaps": mircaps, "rows": rows}), []
    shell.display_formatter.active_types = ["image/png"]
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **_: shown.append(data["image/png"]))
    monkeypatch.setattr(shell.displayhook, "write_format_data", lambda data, _: shown.append(data["image/png"]))
    cells = {"for row in rows.values(): drawing = mircaps.show(row)": 3, "mircaps.show(row)": 1, "drawing": 1}
    try:
        for cell, count in cells.items():
            shown.clear()
            shell.run_cell(cell, store_history=True).raise_error()
            assert len(shown) == count, cell
    finally:
        shell.cleanup()
        shells.InteractiveShell.clear_instance()
