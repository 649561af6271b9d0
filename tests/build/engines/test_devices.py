"""A GPU that PyTorch or Triton cannot use, with stand-ins for `nvidia-smi` and for what PyTorch sees."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from mircaps_build.engines import default_model  # noqa: E402
from mircaps_build.engines.local import decoder  # noqa: E402
from mircaps_build.engines.local.devices import choose_device  # noqa: E402
from mircaps_build.engines.local.operations import Operations, Shape  # noqa: E402
from mircaps_core.errors import MircapsError  # noqa: E402

DRIVER_12 = "| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: 12.4     |", 0
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(smi=DRIVER_12, build="13.0", card=None, architectures=CUDA_13):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi[0]}'\nexit {smi[1]}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: card is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return set_up


@pytest.mark.parametrize(
    ("parts", "cure"),
    [
        ({}, "needs CUDA 13.0, and the driver has 12. Install a build of PyTorch for CUDA 12, or update the driver"),
        ({"build": None}, "for CPUs only. Install a build of PyTorch for CUDA 12"),
        ({"smi": ("Failed to initialize NVML: Driver/library version mismatch", 18)}, "Restart the machine"),
        ({"card": (7, 0)}, "compute capability 7.0. Install one for an older CUDA"),
        ({"card": (12, 0), "architectures": ["sm_70", "sm_90"]}, "for a newer CUDA"),
    ],
)
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_gpu_that_pytorch_cannot_use_stops_the_command_with_the_cure(machine, parts, cure, device):
    machine(**parts)

    with pytest.raises(MircapsError, match=f"{cure}.*--device cpu"):
        default_model(device)
    assert "SmolVLM" in default_model("cpu")


@pytest.mark.parametrize("card", [(8, 9), (9, 0), (13, 0)])
def test_a_card_that_the_build_has_code_for_is_used(machine, card):
    machine(card=card)

    assert choose_device(None).type == "cuda"


@pytest.mark.parametrize("visible", ["", "-1"])
def test_hidden_gpus_leave_the_cpu(machine, monkeypatch, visible):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert choose_device(None).type == "cpu"


def test_a_login_node_with_the_tool_and_no_gpu_uses_the_cpu(machine):
    machine(smi=("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", 9))

    assert choose_device(None).type == "cpu"


def test_triton_without_pythons_headers_falls_back_with_a_notice(machine, monkeypatch, caplog):
    def try_a_kernel(_):
        raise subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"])

    machine(card=(9, 0))
    monkeypatch.setattr(decoder, "find_spec", lambda name: name)
    kernels = SimpleNamespace(KernelOperations=None, try_a_kernel=try_a_kernel)
    monkeypatch.setitem(sys.modules, "mircaps_build.engines.local.kernels", kernels)

    assert decoder.fastest_operations(Shape(2, 4, 2, 64, 1e-6), torch.device("cuda")) is Operations
    assert f"python3.{sys.version_info.minor}-dev" in caplog.text
