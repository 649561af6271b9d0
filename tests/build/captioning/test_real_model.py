import pytest

from mircaps_build import caption
from mircaps_cli.demo import SAMPLE
from mircaps_fetch import add
from tests.builders import write
from tests.real_models import downloadable

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.slow
def test_smolvlm_names_and_checks_what_a_photograph_shows(root, shown):
    downloadable(MODEL)
    add(write("in", {"dogs.jpg": (SAMPLE / "images/dogs.jpg").read_bytes()}), "mine")

    caption(model=MODEL, device="cpu")

    captions = shown("mine")
    assert len({row["text"] for row in captions}) >= 4
    assert "dog" in captions[0]["text"]
    assert all(0 < row["score"] < 1 and row["origin"].startswith(f"model:{MODEL}@") for row in captions)
