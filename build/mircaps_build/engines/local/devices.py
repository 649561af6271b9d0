"""The device, the precision, and the best model that fits."""

import os
import re
import subprocess

import torch

from mircaps_build.engines.job_queue import failure
from mircaps_core.errors import MircapsError

NO_MEMORY = failure("the device ran out of memory on this request alone; lower the pixel budget or use a smaller model")

_GIB = 2**30
_SMALLEST_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The memory for each model's 16-bit weights and a batch worth having.
_MODELS_BY_MEMORY = (
    (38 * _GIB, "OpenGVLab/InternVL3_5-14B-HF"),
    (21 * _GIB, "OpenGVLab/InternVL3_5-8B-HF"),
    (13 * _GIB, "OpenGVLab/InternVL3_5-4B-HF"),
    (7 * _GIB, "OpenGVLab/InternVL3_5-2B-HF"),
    (3.5 * _GIB, "OpenGVLab/InternVL3_5-1B-HF"),
)
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def best_model(device_type: str, memory: int) -> str:
    """Goes by total memory, not by what is free, so that a resumed run gets the same model."""
    if device_type == "cpu":
        return _SMALLEST_MODEL
    return next((model for needed, model in _MODELS_BY_MEMORY if memory >= needed), _SMALLEST_MODEL)


def choose_device(name: str | None) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    chosen = {None: present[0], "cuda": "cuda:0"}.get(name, str(name))
    if name != "cpu" and (fault := _gpu_fault(chosen if chosen in present else None)):
        raise MircapsError(
            f"There is a GPU that PyTorch {torch.__version__} cannot use: {fault} The builds are listed at "
            "https://pytorch.org/get-started/locally/. To use the CPU all the same, add --device cpu."
        )
    if chosen not in present:
        raise MircapsError(f"PyTorch finds no device {name!r} here. Choose one of: {', '.join(present)}.")
    return torch.device(chosen)


def _gpu_fault(chosen: str | None) -> str | None:
    """Why an NVIDIA GPU cannot be used, and the cure. Left alone, PyTorch passes over it or fails at the first step."""
    if torch.cuda.is_available():
        return _architecture_fault(chosen) if chosen and chosen.startswith("cuda") and torch.version.cuda else None
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return None
    try:
        asked = subprocess.run(["nvidia-smi"], capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "version mismatch" in asked.stdout:
        return "its driver was updated while it was loaded. Restart the machine."
    if asked.returncode or not (driver := re.search(r"CUDA[\w ]*Version *: *(\d+)[\d.]*", asked.stdout)):
        return None  # as on a cluster's login node, which has the tool and no GPU
    cure = f"Install a build of PyTorch for CUDA {driver[1]}"
    if not torch.version.cuda:
        return f"this build is for CPUs only. {cure}."
    if int(torch.version.cuda.partition(".")[0]) > int(driver[1]):
        return f"it needs CUDA {torch.version.cuda}, and the driver has {driver[1]}. {cure}, or update the driver."
    return "CUDA does not start. Check CUDA_VISIBLE_DEVICES, and what `nvidia-smi` shows."


def _architecture_fault(device: str) -> str | None:
    """Machine code runs on later cards of its own generation, and PTX ("compute") on all later cards."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    fitting = (kind == "compute" or int(a) == major for kind, a, b in built if (int(a), int(b)) <= (major, minor))
    if not built or any(fitting):
        return None
    age = "an older" if (major, minor) < min((int(a), int(b)) for _, a, b in built) else "a newer"
    return f"this build has no code for compute capability {major}.{minor}. Install one for {age} CUDA."


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """By default 16 bits, except on a CPU that would have to emulate them."""
    if name is not None:
        if name not in _DTYPES:
            raise MircapsError(f"There is no dtype {name!r}. Choose one of: {', '.join(_DTYPES)}.")
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if device.type == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


def cpu_has_bfloat16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())  # type: ignore[no-untyped-call]


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 * _GIB


def spare_memory(device: torch.device) -> int:
    """Bytes that batches may take, once the weights are loaded."""
    if device.type == "cuda":
        release_memory(device)
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return total_memory(device) - torch.mps.driver_allocated_memory()
    return total_memory(device) // 8


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception class for it; the MPS and CPU allocators raise RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)
