"""Real architectures with random weights and a made-up vocabulary, for where no checkpoint can be downloaded."""

import json
from collections.abc import Iterable
from typing import Any

import tokenizers
import torch
import transformers

from mircaps_build.engines.local.loading import processor_class

INTERNVL_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}


def chat_template(image: str) -> str:
    """ChatML, as InternVL and Qwen-VL use it, with `image` standing for the image."""
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
        "{% for part in message['content'] %}"
        f"{{{{ {image!r} if part['type'] == 'image' else part['text'] }}}}"
        "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def made_up_tokenizer(texts: Iterable[str], size: int, named_tokens: dict[str, str]) -> Any:
    """Byte-level BPE in which every word of `texts` is one token, filled to `size` with numbered words."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *named_tokens.values()]
    trained = tokenizers.ByteLevelBPETokenizer()
    words = [*texts, "user", "assistant", "Yes", "No"]
    trained.train_from_iterator(words, vocab_size=size, min_frequency=1, show_progress=False, special_tokens=special)
    description = json.loads(trained.to_str())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {f"\u0120word{number}": number for number in range(len(vocabulary), size)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(description)),
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        extra_special_tokens=named_tokens,
        model_input_names=["input_ids", "attention_mask"],
    )


def image_processor(name: str, **options: Any) -> Any:
    """The kind that a checkpoint would load here."""
    with_torchvision = transformers.utils.is_torchvision_available()
    return getattr(transformers, name if with_torchvision else f"{name}Pil")(**options)


def processor_with_video(config: Any, video: str, **parts: Any) -> Any:
    """The processor of a family whose processor also has a video part, of the class named `video`."""
    if transformers.utils.is_torchvision_available():
        return transformers.PROCESSOR_MAPPING[type(config)](video_processor=getattr(transformers, video)(), **parts)
    return processor_class(config)(**parts)


def random_model(config: Any, tokenizer: Any, device: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    return model.eval()


def internvl(
    texts: Iterable[str], text: dict[str, Any], vision: dict[str, Any], device: str, dtype: torch.dtype
) -> tuple[Any, Any]:
    tokenizer = made_up_tokenizer(texts, text["vocab_size"], INTERNVL_TOKENS)
    side = vision["image_size"]
    tile_tokens = (side // vision["patch_size"] // 2) ** 2
    config = transformers.InternVLConfig(
        text_config=text,
        vision_config=vision,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=tile_tokens,
        tie_word_embeddings=False,
    )
    processor = processor_with_video(
        config,
        "InternVLVideoProcessor",
        image_processor=image_processor("GotOcr2ImageProcessor", size={"height": side, "width": side}),
        tokenizer=tokenizer,
        image_seq_length=tile_tokens,
        chat_template=chat_template("<IMG_CONTEXT>\n"),
    )
    return random_model(config, tokenizer, device, dtype), processor


def smolvlm(
    texts: Iterable[str], text: dict[str, Any], vision: dict[str, Any], family: str = "idefics3", **image_options: Any
) -> tuple[Any, Any]:
    """The configuration and the processor."""
    names = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "end": "<end_of_utterance>"}
    tokenizer = made_up_tokenizer(texts, text["vocab_size"], names | {"global_image_token": "<global-img>"})
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"model_type": "llama"},
        vision_config=vision,
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=0,
    )
    side = vision["image_size"]
    return config, transformers.Idefics3Processor(
        image_processor("Idefics3ImageProcessor", max_image_size={"longest_edge": side}, **image_options),
        tokenizer,
        image_seq_len=(side // vision["patch_size"] // 2) ** 2,
        chat_template=chat_template("<image>"),
    )


def internvl_14b(texts: Iterable[str]) -> tuple[Any, Any]:
    """InternVL3.5-14B: Qwen3-14B behind InternViT-300M, 15.1 billion weights."""
    text = {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 40,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
    }
    vision = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 448,
        "patch_size": 14,
        "attention_bias": True,
    }
    return internvl(texts, text, vision, "cuda", torch.bfloat16)
