from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mircaps_build.engines.job_queue import fit_image

SIDE = st.integers(1, 12) | st.integers(1, 900)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(SIDE, SIDE)
def test_any_shape_comes_out_usable_within_the_budget_and_in_the_middle(width, height):
    fitted = fit_image(Image.new("RGB", (width, height), "red"), 200 * 200)

    assert fitted.width * fitted.height <= 200 * 200
    assert min(fitted.size) >= 32 and max(fitted.size) / min(fitted.size) < 10.5
    assert fitted.getpixel(((fitted.width - 1) // 2, (fitted.height - 1) // 2)) == (255, 0, 0)


def test_an_ordinary_image_is_left_as_it_is():
    image = Image.effect_noise((64, 48), 50).convert("RGB")

    assert fit_image(image, 64 * 48).tobytes() == image.tobytes()
