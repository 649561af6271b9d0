import io
import random

import numpy as np
import pytest
from PIL import Image

from mircaps_card.stripping import stripped
from mircaps_core.images.reading import BadImage, decode, read_header
from tests.builders import encoded, make_image
from tests.dataset_card.private_images import SECRET, private_images

FILES = private_images()


@pytest.mark.parametrize("name", FILES)
def test_only_pixels_orientation_and_colour_profile_stay(name):
    result = stripped(FILES[name])

    before, after = (Image.open(io.BytesIO(data)) for data in (FILES[name], result))
    assert SECRET in FILES[name] and SECRET not in result and not after.getexif().get_ifd(0x8825)
    assert after.format == before.format.replace("MPO", "JPEG")
    assert after.info.get("icc_profile") == before.info.get("icc_profile")
    assert read_header(result) == read_header(FILES[name]) and np.array_equal(decode(result), decode(FILES[name]))
    assert stripped(result) == result


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "AVIF", "BMP", "PPM"])
def test_a_file_with_nothing_private_keeps_its_bytes(format):
    data = encoded(make_image(0), format)

    assert stripped(data) == data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_that_still_decodes_keeps_its_pixels(name):
    chance = random.Random(name)
    for _ in range(25):
        data = bytearray(FILES[name])
        data[chance.randrange(min(len(data), 1500))] = chance.randrange(256)
        try:
            pixels = decode(bytes(data))
        except BadImage:
            continue
        assert np.array_equal(decode(stripped(bytes(data))), pixels)
