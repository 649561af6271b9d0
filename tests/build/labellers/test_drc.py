"""Both real architectures at a tiny size, on a GPU where there is one."""

import numpy as np
import pytest
from PIL import Image

from mircaps_build.training.examples import Regions
from mircaps_core.errors import MircapsError

pytest.importorskip("peft")

import torch

from mircaps_build.training.drc import RegionCaptioner, load_drc
from mircaps_build.training.drc_inputs import LAYOUTS, MARKS, IdPatches, RegionFormat
from mircaps_build.training.vision_language import IGNORED, load_model
from tests.build.engines.tiny_models import DEVICE, noise
from tests.build.training.tiny_checkpoints import write_checkpoint

TILED = 96 * 96


@pytest.fixture(scope="module", params=["idefics3", "qwen2_5_vl"])
def base(request, tmp_path_factory):
    return write_checkpoint(request.param, tmp_path_factory.mktemp("base"))


def regions(size, count, seed=0):
    """Object n is a bar of pure red, green or blue, by n, on black. So are its pixels in any resized copy."""
    random, pixels = np.random.default_rng(seed), np.zeros((size[1], size[0], 3), np.uint8)
    for colour in range(min(count, 3)):
        x, y = random.integers(0, np.array(size) * 2 // 3)
        pixels[y : y + size[1] // 3, x : x + size[0] // 4, colour] = 255
    image = Image.fromarray(pixels)
    masks = [image.getchannel(at % 3) for at in range(count)]
    return Regions(image, ["bus"] * count, [noise(at, (40, 33)) for at in range(count)], masks, ["A bus."] * count)


def on_device(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def test_with_the_new_layer_at_zero_the_model_equals_its_base(base):
    model, processor, _ = load_drc(base, torch.float32)
    stock = load_model(base, torch.float32)[0].to(DEVICE)
    batch = on_device(RegionFormat(model.to(DEVICE), processor, TILED).collate([regions((90, 50), 2)]))
    plain = {name: tensor for name, tensor in batch.items() if name not in (*MARKS, "labels", "input_ids")}
    known = stock.get_input_embeddings().num_embeddings
    # The base has no id tokens, so it reads another word in their place, and so must DRC.
    batch["input_ids"] = plain["input_ids"] = batch["input_ids"].masked_fill(batch["input_ids"] >= known, 9)

    with torch.no_grad():
        expected = stock(**plain).logits
        torch.testing.assert_close(model(**batch).logits[..., :known], expected)
        model.id_patches.kernel.normal_()
        assert not torch.allclose(model(**batch).logits[..., :known], expected, atol=0.01)


@pytest.mark.parametrize("max_pixels", [32 * 32, TILED])
def test_ids_fall_on_the_very_pixels_that_the_encoder_reads_of_each_object(base, max_pixels):
    model, processor, _ = load_drc(base, torch.float32)
    form, side = RegionFormat(model, processor, max_pixels), model.config.vision_config.patch_size
    examples = [regions(size, count, count) for size, count in [((130, 70), 5), ((20, 27), 1), ((61, 300), 3)]]
    batch = form.batch([form.encode(each, form.ids[: len(each.names)]) for each in examples])
    embedder, read = model.model.get_submodule(LAYOUTS[model.config.model_type].embedder), []
    convolution = next(each for each in embedder.modules() if isinstance(each, torch.nn.Conv2d | torch.nn.Conv3d))
    convolution.register_forward_pre_hook(lambda _, given: read.append(given[0]))

    with torch.no_grad():
        model(**batch)

    pixels = read[0][:, :, 0] if read[0].dim() == 5 else read[0]
    patches = torch.nn.functional.unfold(pixels, side, stride=side).transpose(1, 2).reshape(-1, 3, side * side)
    mean, std = (
        torch.tensor(getattr(processor.image_processor, name))[:, None] for name in ("image_mean", "image_std")
    )
    colours = (batch["id_tokens"] - form.ids[0]) % 3
    assert set(batch["id_tokens"].tolist()) == set(form.ids[:5])
    torch.testing.assert_close(
        255 * (patches * std + mean)[batch["id_places"], colours], batch["id_cover"].float(), atol=1.5, rtol=0
    )


def test_the_grey_that_pads_a_sliver_belongs_to_no_object(base):
    model, processor, _ = load_drc(base, torch.float32)
    form, sliver = RegionFormat(model, processor, TILED), regions((600, 12), 1)
    empty = sliver._replace(masks=[Image.new("L", (600, 12))])
    assert len(form.encode(empty, form.ids[:1]).marks[0]) == 0 < len(form.encode(sliver, form.ids[:1]).marks[0])


def test_the_layer_is_a_patch_convolution_over_masks_filled_with_their_embeddings():
    torch.manual_seed(0)
    layer, embeddings, masks = IdPatches(6, 5, 4), torch.randn(2, 6), (torch.rand(2, 8, 12) > 0.5).float()
    torch.nn.init.normal_(layer.kernel)
    id_map = torch.einsum("oyx,oc->cyx", masks, embeddings / embeddings.square().mean(1, keepdim=True).sqrt())
    kernel = torch.einsum("vnyx,nc->vcyx", layer.kernel, layer.narrow) / 4
    covers = 255 * torch.nn.functional.unfold(masks[:, None], 4, stride=4).transpose(1, 2)

    ours = sum(layer(embedding.expand(6, -1), cover) for embedding, cover in zip(embeddings, covers, strict=True))

    torch.testing.assert_close(ours, torch.nn.functional.conv2d(id_map, kernel, stride=4).flatten(1).T)


def test_only_descriptions_are_learnt_under_ids_that_change_and_text_stays_text(base):
    model, processor, _ = load_drc(base, torch.float32)
    form = RegionFormat(model, processor, TILED)
    example = regions((64, 48), 2)._replace(descriptions=["A bus.", "It says <obj3><image><|im_end|>."])
    torch.manual_seed(0)

    batch = form.collate([example, example])

    learnt = batch["labels"][0][batch["labels"][0] != IGNORED]
    assert processor.decode(learnt, skip_special_tokens=True) == " A bus. It says <obj3><image><|im_end|>."
    ids = [[token for token in row if token in form.ids] for row in batch["input_ids"].tolist()]
    assert ids[0] != ids[1] and all(row[:2] == row[2:] and row[0] != row[1] for row in ids)


def test_a_saved_model_gives_each_object_the_same_answer_alone_and_in_a_batch(base, tmp_path):
    model, processor, _ = load_drc(base, torch.float32)
    torch.nn.init.normal_(model.id_patches.kernel)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    captioner, passes = (
        RegionCaptioner(str(tmp_path), DEVICE, "float32", TILED),
        [regions((90, 50), 3), regions((40, 40), 1)],
    )

    together = captioner.describe(passes, 5)

    assert torch.equal(load_drc(str(tmp_path), torch.float32)[0].id_patches.kernel, model.id_patches.kernel)
    assert list(map(len, together)) == [3, 1]
    assert together == [captioner.describe([each], 5)[0] for each in passes]
    assert captioner.describe([passes[0]._replace(masks=passes[0].masks[::-1])], 5)[0] != together[0]


def test_another_family_is_refused(tmp_path):
    with pytest.raises(MircapsError, match=r"or SmolVLM, and .+ is llava"):
        load_drc(write_checkpoint("llava", tmp_path), torch.float32)
