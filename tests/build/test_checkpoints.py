"""No checkpoint gets code from the Hub, and one that is damaged or lacks weights gets a message."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

import mircaps
from mircaps_build.engines import open_engine
from mircaps_build.perception import open_detector, open_segmenter
from mircaps_core.errors import MircapsError

pytest.importorskip("transformers")

import transformers
from safetensors.torch import load_file, save_file

from mircaps_build.checkpoints import Checkpoint, loading
from mircaps_build.training.drc import RegionCaptioner
from tests.build.grounding.stand_ins import tiny_sam
from tests.build.training.tiny_checkpoints import write_checkpoint
from tests.builders import add_street

# The stand-in takes the place of the download, before transformers binds it.
LOAD = """
import sys, kernels
kernels.get_kernel = lambda name, **_: print("fetched", name)
from mircaps_build.engines import open_engine
print("swaps layers:", open_engine(sys.argv[1], device="cpu")._model.use_kernels)
from transformers.integrations.hub_kernels import get_kernel
get_kernel("a-quantization/kernel")
"""


@pytest.mark.slow
def test_a_checkpoint_that_names_a_hub_kernel_loads_without_it(tmp_path):
    write_checkpoint("llava", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for part in (config, config["text_config"], config["vision_config"]):
        part["attn_implementation"] = "someone/attention"
    (tmp_path / "config.json").write_text(json.dumps(config))
    untold = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"} | {"HF_HUB_OFFLINE": "1"}

    done = subprocess.run([sys.executable, "-c", LOAD, tmp_path], env=untold, capture_output=True, text=True)

    assert done.stdout == "swaps layers: False\n", done.stderr
    assert "a-quantization/kernel. To run that, set USE_HUB_KERNELS=YES." in done.stderr


def test_a_chat_model_with_damaged_weights_gives_a_message(tmp_path):
    write_checkpoint("llava", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")

    with pytest.raises(MircapsError, match=r"could not be loaded: .*\nGive --model"):
        open_engine(str(tmp_path), device="cpu")


def drop_weights(folder, part):
    weights = load_file(path := next(folder.glob("*.safetensors")))
    kept = {name: weight.clone() for name, weight in weights.items() if part not in name}
    assert len(kept) < len(weights)
    save_file(kept, path, {"format": "pt"})


def test_a_chat_model_that_lacks_weights_is_refused(tmp_path):
    write_checkpoint("internvl", tmp_path)
    drop_weights(tmp_path, "multi_modal_projector")

    with pytest.raises(MircapsError, match=r"lacks weights such as \S*multi_modal_projector"):
        open_engine(str(tmp_path), device="cpu")


def test_a_sam_without_its_mask_decoder_is_refused(tmp_path):
    tiny_sam()[0].save_pretrained(tmp_path)
    drop_weights(tmp_path, "mask_decoder")

    with pytest.raises(MircapsError, match="lacks weights such as mask_decoder"):
        open_segmenter(str(tmp_path), "cpu", None)


def test_a_detector_to_train_may_have_new_class_heads_and_nothing_else(tmp_path):
    def load(**changes):
        checkpoint = Checkpoint(str(tmp_path))
        checkpoint.config.update({"id2label": {0: "bus", 1: "car"}, **changes})
        return checkpoint.model(transformers.AutoModelForObjectDetection, ignore_mismatched_sizes=True)

    write_checkpoint("rt_detr", tmp_path)

    assert load().config.num_labels == 2
    with pytest.raises(ValueError, match="lacks weights"):
        load(encoder_ffn_dim=48)
    drop_weights(tmp_path, "score_head")
    with pytest.raises(MircapsError, match="lacks weights"):
        open_detector(str(tmp_path), "cpu", None)


def test_a_missing_package_is_not_blamed_on_the_model():
    with pytest.raises(MircapsError, match=r"needs timm\n.*install the package"), loading("a/b", "a model"):
        raise ImportError("It needs timm")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_training_does_not_resume_from_a_checkpoint_that_lacks_weights(root, tmp_path, lora_rank):
    add_street(tmp_path / "in", count=3)
    base, out = write_checkpoint("idefics3", tmp_path / "base"), tmp_path / "run"
    train = partial(mircaps.train, "captioner", out=out, model=base, steps=3, lora_rank=lora_rank, device="cpu")
    train(max_minutes=1e-9)
    drop_weights(out / "checkpoint-1", "layers.0.")

    with pytest.raises(MircapsError, match="checkpoint-1 lacks weights"):
        train()


def test_a_drc_without_its_own_layer_is_refused(tmp_path):
    with pytest.raises(MircapsError, match="lacks the weights of its layer"):
        RegionCaptioner(write_checkpoint("idefics3", tmp_path), "cpu", None, None)
