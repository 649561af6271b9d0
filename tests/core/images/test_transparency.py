import io
import json

import numpy as np
import pytest
from PIL import Image

from mircaps_build.engines.job_queue import fit_image
from mircaps_card.exports.exporting import export
from mircaps_core.folder.verify import verify
from mircaps_core.images.reading import decode, read_header
from mircaps_fetch import add
from tests.builders import encoded, make_image, rows, voc_xml, write

BOX = (16, 16, 32, 32)


def artwork(mode="RGBA"):
    """A black square on a clear ground, which hides black too."""
    alpha = Image.new("L", (96, 64))
    alpha.paste(255, (16, 16, 32, 48))
    if mode in ("RGBA", "LA"):
        image = Image.new(mode[:-1], alpha.size)
        image.putalpha(alpha)
        return image
    image = alpha.point(lambda level: level // 255).convert(mode)
    image.info["transparency"] = (0, 0, 0) if mode == "RGB" else 0
    return image


def assert_black_on_white(image, square=(24, 32), ground=(40, 32)):
    grey = image.convert("L")
    assert grey.getpixel(square) < 10 and grey.getpixel(ground) > 245


@pytest.mark.parametrize(
    ("mode", "format"),
    [(mode, "PNG") for mode in ("RGBA", "LA", "P", "L", "RGB")] + [("RGBA", "WEBP"), ("RGBA", "TIFF"), ("P", "GIF")],
)
def test_every_kind_of_transparency_lies_on_white(mode, format):
    data = encoded(artwork(mode), format)

    assert read_header(data).deep
    assert_black_on_white(Image.fromarray(decode(data)))
    assert_black_on_white(fit_image(Image.open(io.BytesIO(data)), 10**6))


def test_half_transparent_black_is_grey_also_in_a_large_image():
    pixels = decode(encoded(Image.new("RGBA", (3000, 1500), (0, 0, 0, 128)), "PNG", compress_level=1))

    assert np.unique(pixels).tolist() == [127]


def test_rows_crops_and_exports_show_artwork_on_white(root, tmp_path):
    files = {"a.png": encoded(artwork(), "PNG"), "opaque.png": encoded(make_image(0).convert("RGBA"), "PNG")}
    files |= dict.fromkeys(("a.xml", "opaque.xml"), voc_xml([("car", BOX)]))
    path = write("in", files | {"regions.csv": "file_name,box_index,caption\na.png,0,A black square.\n"})
    add(path, "x", region_captions=path / "regions.csv")

    (art, opaque), (region,) = rows(root, "image"), rows(root, "region")
    assert_black_on_white(art["image"])
    assert_black_on_white(region["image"], (8, 16), (24, 16))
    assert np.array_equal(opaque["image"], make_image(0))
    assert (root / "datasets/14_x/images/a.png").read_bytes() == files["a.png"]

    export("yolo", tmp_path / "out")
    (exported,) = (tmp_path / "out" / "images").rglob("*a.jpg")
    assert_black_on_white(Image.open(exported))


def test_artwork_in_a_folder_of_format_1_is_put_right_by_the_first_write(root, monkeypatch):
    files = {"a.png": encoded(artwork(), "PNG"), "a.xml": voc_xml([("car", BOX)])}
    path = write("in", files | {"regions.csv": "file_name,box_index,caption\na.png,0,A black square.\n"})
    with monkeypatch.context() as former:
        former.setattr(Image.Image, "has_transparency_data", False)
        add(path, "x", region_captions=path / "regions.csv")
    assert not np.asarray(rows(root, "region")[0]["image"]).any()
    manifest = root / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"mircaps_format_version": 1}))

    add(write("other", {"b.png": encoded(make_image(0), "PNG")}), "y")

    assert_black_on_white(rows(root, "image")[0]["image"])
    assert_black_on_white(rows(root, "region")[0]["image"], (8, 16), (24, 16))
    assert verify().problems == []
