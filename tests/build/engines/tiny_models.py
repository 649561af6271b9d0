"""Each family's real architecture and processor at a tiny size, and plain `generate` to compare engines with."""

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.caption_models import (
    chat_template,
    image_processor,
    internvl,
    made_up_tokenizer,
    processor_with_video,
    random_model,
    smolvlm,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = ["Describe the bus.", "Describe the bus.", "Describe the bus and the road.", "What colour is it?", "Why"]
TUNED = ["idefics3", "smolvlm", "internvl", "internvl_qwen2", "qwen2_5_vl", "qwen3_vl"]

# Wide initial weights make the answers depend on the image and on every token of the prompt.
TEXT = {
    "vocab_size": 400,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.2,
}
MAX_PIXELS = 64 * 64


def tiny(family):
    """A new (model, processor), the same each time."""
    if family.startswith("internvl"):
        text = {"model_type": "qwen2"} if family == "internvl_qwen2" else {"model_type": "qwen3", "head_dim": 32}
        model, processor = internvl(PROMPTS, TEXT | text, VISION, DEVICE, torch.float32)
    else:
        config, processor = {"qwen2_5_vl": _qwen, "qwen3_vl": _qwen, "llava": _llava}.get(family, _smolvlm)(family)
        model = random_model(config, processor.tokenizer, DEVICE, torch.float32)
    # Norms start as ones and biases as zeros, which would hide a mix-up of them.
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model, processor


def noise(seed, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def plain_generate(model, processor, image, prompt, max_new_tokens, answer_start="", **image_options):
    """The text, and the first step's logits, by transformers' usual recipe."""
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True) + answer_start
    inputs = processor(images=[[image]], text=[text], return_tensors="pt", **image_options).to(model.device)
    output = model.generate(
        **inputs, max_new_tokens=max_new_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    answer = processor.decode(output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return (answer_start + answer).strip(), output.logits[0][0]


def _smolvlm(family):
    return smolvlm(PROMPTS, TEXT, VISION, family, size={"longest_edge": 128})


def _qwen(family):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer = made_up_tokenizer(PROMPTS, 400, {f"{name}_token": f"<|{token}|>" for name, token in names.items()})
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "initializer_range": 0.2}
    text = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
    if family == "qwen3_vl":
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        text["head_dim"] = 16
    else:
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **ids)
    size = {"shortest_edge": 256, "longest_edge": MAX_PIXELS}
    return config, processor_with_video(
        config,
        "Qwen3VLVideoProcessor" if family == "qwen3_vl" else "Qwen2VLVideoProcessor",
        image_processor=image_processor("Qwen2VLImageProcessor", patch_size=4, size=size),
        tokenizer=tokenizer,
        chat_template=chat_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def _llava(_):
    tokenizer = made_up_tokenizer(PROMPTS, 400, {"image_token": "<image>"})
    config = transformers.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_id=tokenizer.image_token_id,
    )
    return config, transformers.LlavaProcessor(
        image_processor("CLIPImageProcessor", size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("<image>\n"),
    )


def tiny_paligemma():
    """A model that has no chat template."""
    tokenizer = made_up_tokenizer(PROMPTS, 400, {"image_token": "<image>"})
    tokenizer.bos_token = "<|im_start|>"
    images = image_processor("SiglipImageProcessor", size={"height": 32, "width": 32})
    images.image_seq_length = 16
    config = transformers.PaliGemmaConfig(
        text_config=TEXT | {"model_type": "gemma", "head_dim": 16},
        vision_config=VISION | {"model_type": "siglip_vision_model"},
        image_token_index=tokenizer.image_token_id,
        projection_dim=64,
        hidden_size=64,
    )
    return random_model(config, tokenizer, DEVICE, torch.float32), transformers.PaliGemmaProcessor(images, tokenizer)
