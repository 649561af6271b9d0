"""The models for a CPU, with their real weights."""

import pytest
from PIL import Image, ImageDraw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from mircaps_build.engines import Request, YesNo, default_model, open_engine  # noqa: E402
from mircaps_build.engines.local.tuned import TunedEngine  # noqa: E402
from tests.build.engines.jobs import ask  # noqa: E402
from tests.build.engines.tiny_models import plain_generate  # noqa: E402
from tests.real_models import downloadable  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def name():
    return downloadable(default_model("cpu"))


def red_circle():
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((80, 40, 240, 200), "red")
    return image


def test_float32_gives_the_text_of_plain_generate(name):
    prompt = "Describe this image."
    engine = open_engine(device="cpu", dtype="float32")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)

    ((reply, _),) = ask(engine, [red_circle()], [Request(prompt, 12), Request("Describe this shape.", 5)])

    assert (
        reply.text
        == plain_generate(model, processor, red_circle(), prompt, 12, **engine.chat.image_options(red_circle()))[0]
    )


@pytest.mark.parametrize("model", ["SmolVLM-256M-Instruct", "SmolVLM2-500M-Video-Instruct"])
def test_the_defaults_see_the_image(model):
    engine = open_engine(downloadable(f"HuggingFaceTB/{model}"), device="cpu")
    checks = [YesNo(f"Is there a {thing}? Answer Yes or No.") for thing in ("red circle", "dog")]
    caption = Request("Describe the colour of the circle in detail.", stop="sentence", answer_start="The circle is")

    ((sentence, circle, dog),) = ask(engine, [red_circle()], [caption], checks)

    assert isinstance(engine, TunedEngine)
    assert sentence.text.startswith("The circle is ") and "red" in sentence.text
    assert (sentence.finish, sentence.text.count(".")) == ("stop", 1)
    assert circle.yes and circle.log_odds > dog.log_odds + 2
    assert (len(engine.info.revision), engine.info.max_pixels, engine.info.forces_answer_start) == (40, 512**2, True)
