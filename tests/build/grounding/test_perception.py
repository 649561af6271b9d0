"""The real architectures at a tiny size, and the real weights of SAM and DETR on one photograph."""

import copy
import json

import numpy as np
import pytest

from mircaps_build import ground
from mircaps_build.perception import open_detector, open_segmenter
from mircaps_core import masks
from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from tests.build.grounding.stand_ins import SIZE, blocks_image, packed, pixels_of, randomised, tiny_sam
from tests.builders import write
from tests.real_models import downloadable

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
NAMES = ["car", "traffic light", "watercraft"]


def test_masks_equal_those_of_transformers_own_pipeline():
    from mircaps_build.perception.sam import Sam

    (model, processor), image = tiny_sam(), blocks_image(0)
    corners = np.array([[20.0, 100, 100, 150], [0, 0, *SIZE], [130, 40, 170, 160]])
    inputs = processor(image, input_boxes=[corners.tolist()], return_tensors="pt")
    with torch.inference_mode():
        logits = model(**inputs, multimask_output=False).pred_masks
    (theirs,) = processor.post_process_masks(logits, inputs["original_sizes"], inputs["reshaped_input_sizes"])

    ours = Sam(copy.deepcopy(model), "tiny", torch.float32).embed(image, SIZE[::-1]).from_boxes(corners)

    assert 0.1 < theirs.float().mean() < 0.9
    for segment, expected, (left, top, right, bottom) in zip(
        ours, theirs[:, 0].numpy(), corners.astype(int), strict=True
    ):
        mask = masks.decode(segment.mask)
        assert (mask == expected)[top:bottom, left:right].mean() > 0.93
        assert mask.sum() == mask[top:bottom, left:right].sum()


def tiny_owl():
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    tokens = ["!", *letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: n for n, token in enumerate(tokens)}, [], pad_token="!")
    tokenizer.model_max_length = 32
    text = SMALL | {"vocab_size": len(tokens), "max_position_embeddings": 32, "bos_token_id": 53, "eos_token_id": 54}
    config = transformers.Owlv2Config(
        text_config=text, vision_config=SMALL | {"image_size": 64, "patch_size": 16}, projection_dim=32
    )
    images = transformers.Owlv2ImageProcessorPil(size={"height": 64, "width": 64})
    return randomised(transformers.Owlv2ForObjectDetection(config), 0.1), transformers.Owlv2Processor(images, tokenizer)


def tiny_dino():
    # The model knows BERT's ids for [CLS], [SEP] and the full stop.
    tokens = [f"[unused{number}]" for number in range(1040)]
    tokens[0], tokens[100:104], tokens[1012] = "[PAD]", ["[UNK]", "[CLS]", "[SEP]", "[MASK]"], "."
    tokens[1030:1034] = ["car", "traffic", "light", "boat"]
    tokenizer = transformers.BertTokenizer({token: number for number, token in enumerate(tokens)})
    backbone = transformers.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4])
    config = transformers.GroundingDinoConfig(
        backbone_config=backbone,
        text_config=SMALL | {"model_type": "bert", "vocab_size": len(tokens)},
        d_model=32,
        num_queries=10,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
    )
    images = transformers.GroundingDinoImageProcessorPil(size={"shortest_edge": 224, "longest_edge": 400})
    model = randomised(transformers.GroundingDinoForObjectDetection(config), 0.1)
    return model, transformers.GroundingDinoProcessor(images, tokenizer)


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (tiny_owl, [["a photo of a car", "a photo of a traffic light", "a photo of a boat"]]),
        (tiny_dino, "car. traffic light. boat."),
    ],
)
def test_open_vocabulary_boxes_lie_where_transformers_own_post_processing_puts_them(tmp_path, build, text):
    pytest.importorskip("scipy")
    model, processor = build()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = blocks_image(0)
    with torch.inference_mode():
        outputs = model(**processor(images=image, text=text, return_tensors="pt"))
    (theirs,) = processor.post_process_grounded_object_detection(outputs, threshold=0, target_sizes=[SIZE[::-1]])
    boxes = theirs["boxes"].numpy().clip(0, SIZE * 2)

    found = open_detector(str(tmp_path), "cpu", 0).detect(image, NAMES)

    assert len(found) == (boxes[:, 2:] - boxes[:, :2] >= 1).all(axis=1).sum() > 3
    for detection in found:
        (at,) = np.flatnonzero(np.abs(boxes - detection.corners).max(axis=1) < 0.01)
        assert detection.category in NAMES
        if build is tiny_owl:
            assert detection.category == NAMES[theirs["labels"][at]]


def test_a_model_of_the_wrong_kind_is_refused_with_what_to_give(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)

    with pytest.raises(MircapsError, match="--segmenter the Hub id or the folder of a SAM model"):
        open_segmenter(str(tmp_path), "cpu", None)
    with pytest.raises(MircapsError, match="--detector the Hub id"):
        open_detector(str(tmp_path), "cpu", None)


@pytest.mark.slow
def test_real_sam_segments_everything_but_what_is_taken():
    sam, image = open_segmenter(downloadable("facebook/sam-vit-base"), "cpu", None), blocks_image(0)
    sam.grid = 5
    red, green = (masks.encode(pixels_of(image, colour)) for colour in ("red", "green"))

    found = sam.embed(image, SIZE[::-1]).everything(taken=[red])

    assert max(masks.iou(each.mask, green) for each in found) > 0.9
    assert max(masks.iou(each.mask, red) for each in found) < 0.5


@pytest.mark.slow
def test_real_sam_finds_a_loosely_boxed_object_from_its_close_up():
    sam, image = open_segmenter(downloadable("facebook/sam-vit-base"), "cpu", None), blocks_image(0)
    corners = np.array([[16.0, 96, 104, 154], [126, 36, 174, 164]])

    found = sam.for_boxes(image, SIZE[::-1]).from_boxes(corners)

    for (mask, _), colour in zip(found, ("red", "green"), strict=True):
        assert masks.iou(mask, masks.encode(pixels_of(image, colour))) > 0.9


@pytest.mark.slow
def test_real_detr_and_sam_find_the_people_in_an_unlabelled_photograph(tmp_path, root, shared_data):
    coco = pytest.importorskip("pycocotools.mask")
    models = {"segmenter": downloadable("facebook/sam-vit-base"), "detector": downloadable("facebook/detr-resnet-50")}
    labels = json.loads((shared_data / "coco" / "instances.json").read_text())["annotations"]
    photo = shared_data / "coco" / "images" / "000000252219.jpg"
    add(write(tmp_path / "in", {photo.name: photo.read_bytes()}), "street", root=root)

    ground(stages="masks", look_for="person", yes=True, **models)

    found = packed(root)[0]["objects"]["mask"]
    people = [each["segmentation"] for each in labels if (each["image_id"], each["category_id"]) == (252219, 1)]
    truth = [coco.merge(coco.frPyObjects(polygons, *found[0]["size"])) for polygons in people]
    assert len(found) == len(truth) == 3
    assert coco.iou(found, truth, [0] * 3).max(axis=0).min() > 0.8


def test_running_out_of_memory_on_an_image_gives_a_message():
    from mircaps_build.perception.detectors import ClosedDetector

    def processor(**_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = torch.nn.Identity()
    model.config = transformers.PreTrainedConfig()

    with pytest.raises(MircapsError, match=r"ran out of memory.*--detector"):
        ClosedDetector(model, processor, "", 0.5).detect(blocks_image(0), [])


def test_damaged_weights_give_a_message(tmp_path):
    transformers.SamConfig().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")

    with pytest.raises(MircapsError, match="could not be loaded"):
        open_segmenter(str(tmp_path), "cpu", None)
