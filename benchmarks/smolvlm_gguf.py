"""SmolVLM's weights as the two GGUF files that llama.cpp serves.

python -m benchmarks.smolvlm_gguf FOLDER
llama-server -m FOLDER/model.gguf --mmproj FOLDER/mmproj.gguf
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_gguf(folder: Path, model: str = MODEL) -> tuple[Path, Path]:
    """The language model's file and the vision encoder's."""
    source = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="onnx/*"))
    described = {path.stem: json.loads(path.read_bytes()) for path in source.glob("*.json")}
    weights = load_file(source / "model.safetensors")
    seeing = {name: weights.pop(name) for name in list(weights) if "vision_model" in name or "connector" in name}
    folder.mkdir(parents=True, exist_ok=True)
    _write_language_model(folder / "model.gguf", described, weights)
    _write_vision_encoder(folder / "mmproj.gguf", described, seeing)
    return folder / "model.gguf", folder / "mmproj.gguf"


def _write_language_model(path: Path, described: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
    text, tokenizer, file = described["config"]["text_config"], described["tokenizer"], gguf.GGUFWriter(path, "llama")
    file.add_block_count(text["num_hidden_layers"])
    file.add_context_length(text["max_position_embeddings"])
    file.add_embedding_length(text["hidden_size"])
    file.add_feed_forward_length(text["intermediate_size"])
    file.add_head_count(text["num_attention_heads"])
    file.add_head_count_kv(text["num_key_value_heads"])
    file.add_rope_freq_base(text["rope_theta"])
    file.add_layer_norm_rms_eps(text["rms_norm_eps"])

    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    file.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
    file.add_bos_token_id(ids["<|im_start|>"])
    file.add_eos_token_id(ids["<end_of_utterance>"])
    file.add_add_bos_token(False)
    file.add_chat_template(described["chat_template"]["chat_template"])

    half = text["hidden_size"] // text["num_attention_heads"] // 2
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            weights[name] = weight.view(-1, 2, half, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
    renamed = {name.replace("text_model.", ""): weight for name, weight in weights.items()}
    _finish(file, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, text["num_hidden_layers"]), renamed)


def _write_vision_encoder(path: Path, described: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
    config, images, file = described["config"], described["preprocessor_config"], gguf.GGUFWriter(path, "clip")
    vision = config["vision_config"]
    widths = [len(weight) for name, weight in weights.items() if name.endswith("fc1.bias")]
    file.add_clip_has_vision_encoder(True)
    file.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    file.add_vision_block_count(len(widths))
    file.add_vision_feed_forward_length(widths[0])
    file.add_vision_embedding_length(vision["hidden_size"])
    file.add_vision_head_count(vision["num_attention_heads"])
    file.add_vision_attention_layernorm_eps(1e-6)
    file.add_vision_use_gelu(True)
    file.add_vision_patch_size(vision["patch_size"])
    file.add_vision_image_size(vision["image_size"])
    # One tile, as mircaps shows the model by default.
    file.add_vision_preproc_image_size(vision["image_size"])
    file.add_vision_image_mean(images["image_mean"])
    file.add_vision_image_std(images["image_std"])
    file.add_vision_projector_scale_factor(config["scale_factor"])
    file.add_vision_projection_dim(config["text_config"]["hidden_size"])
    _finish(file, gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, len(widths)), weights)


def _finish(file: Any, names: Any, weights: dict[str, torch.Tensor]) -> None:
    for name, weight in weights.items():
        in_half = weight.dim() == 2 and "position_embedding" not in name
        file.add_tensor(
            names.get_name(name, (".weight", ".bias")), (weight.half() if in_half else weight.float()).numpy()
        )
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


if __name__ == "__main__":
    print(*write_gguf(Path(sys.argv[1])))
