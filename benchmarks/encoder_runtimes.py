"""SmolVLM's image encoder on one CPU thread: ours against OpenVINO and ONNX Runtime, each also in 8 bits.

    pip install onnx onnxruntime openvino nncf
    python -m benchmarks.encoder_runtimes

The layers are all alike, so only the first two are run. Every 8-bit version leaves `fc2` alone, as ours does.
"""

import copy
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nncf
import onnxruntime
import openvino
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

from benchmarks.smolvlm_gguf import MODEL
from mircaps_build.engines.local.devices import choose_dtype
from mircaps_build.engines.local.linear import speed_up

LAYERS = 2


class Layers(torch.nn.Module):
    def __init__(self, vision: Any) -> None:
        super().__init__()
        self.vision = vision

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.vision.encoder(states).last_hidden_state


def contenders(vision: Any, states: torch.Tensor, work: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    dtype = choose_dtype(None, states.device)
    for quantized in (True, False):
        speed_up(own := copy.deepcopy(vision).to(dtype), quantized=quantized)
        yield f"mircaps, {'int8' if quantized else dtype}", partial(Layers(own), states.to(dtype))

    plain, small, inputs = work / "plain.onnx", work / "int8.onnx", {"states": states.numpy()}
    torch.onnx.export(Layers(vision), (states,), plain, input_names=["states"], dynamo=False)
    fc2 = [f"/encoder/layers.{layer}/mlp/fc2/MatMul" for layer in range(LAYERS)]
    quantize_dynamic(plain, small, ["MatMul"], per_channel=True, nodes_to_exclude=fc2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name, file in (("float32", plain), ("int8", small)):
        yield f"ONNX Runtime, {name}", partial(onnxruntime.InferenceSession(file, options).run, None, inputs)

    model = openvino.convert_model(Layers(vision), example_input=states, input=states.shape)
    ignored = nncf.IgnoredScope(patterns=[".*fc2.*"])
    quantized_model = nncf.quantize(
        model, nncf.Dataset([states.numpy()]), model_type=nncf.ModelType.TRANSFORMER, ignored_scope=ignored
    )
    for name, each in (("its default precision", model), ("int8", quantized_model)):
        compiled = openvino.compile_model(each, "CPU", {"INFERENCE_NUM_THREADS": 1})
        yield f"OpenVINO, {name}", partial(compiled, states.numpy())


def cpu_seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    vision = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).model.vision_model
    states = vision.embeddings(torch.rand(1, 3, 512, 512) * 2 - 1, torch.ones(1, 32, 32, dtype=torch.bool))
    del vision.encoder.layers[LAYERS:]
    with tempfile.TemporaryDirectory() as work:
        runs = dict(contenders(vision, states, Path(work)))
    # In turns, so that other work on the machine slows all alike.
    rounds = [[cpu_seconds(run) for run in runs.values()] for _ in range(8)]
    for name, times in zip(runs, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {min(times) / LAYERS * 1000:.0f} ms a layer")


if __name__ == "__main__":
    main()
