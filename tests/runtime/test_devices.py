"""The choice of a device, from what torch reports about it."""

import pytest
import torch

import aris_deploy
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import RELEASED
from aris_deploy.runtime.backends.selection import (
    Hardware,
    inspect_hardware,
    select_backend,
    supports_capability,
)
from support import FP32_LIMIT, compute_max_error, create_image, load, run_cli

CUDA_13_BUILD = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("architectures", "capability", "expected"),
    [
        (CUDA_13_BUILD, (7, 0), False),
        (CUDA_13_BUILD, (7, 5), True),
        (CUDA_13_BUILD, (8, 9), True),
        (CUDA_13_BUILD, (13, 0), False),
        (["sm_90", "compute_90"], (12, 0), True),
        (["sm_100a"], (10, 3), False),
    ],
)
def test_capability_support_follows_binary_compatibility(architectures, capability, expected):
    assert supports_capability(architectures, capability) == expected


def test_gpu_without_kernels_is_avoided_and_reported(monkeypatch, caplog, capsys):
    reported = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (7, 0),
        "get_arch_list": CUDA_13_BUILD,
    }
    for name, value in reported.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert inspect_hardware(None).device.type == "cpu"
    assert "cu126" in caplog.text
    with pytest.raises(aris_deploy.BackendError, match=r"no kernels for cuda:0 \(sm_70\).*cu126"):
        inspect_hardware("cuda")
    assert run_cli("doctor") == 1
    assert "CUDA is not usable" in capsys.readouterr().out


def test_mps_selects_torch_backend_and_safe_precision():
    hardware = Hardware(torch.device("mps"), False, "it needs a CUDA device")
    selected = [
        select_backend("auto", "auto", hardware, config) for config in (ModelConfig(), RELEASED)
    ]
    assert [(config.backend, config.precision) for config in selected] == [
        ("torch", "fp16"),
        ("torch", "fp32"),
    ]


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine without MPS")
def test_missing_mps_is_an_error():
    with pytest.raises(aris_deploy.BackendError, match="mps is not available"):
        aris_deploy.load(device="mps")


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
def test_mps_matches_cpu(small_model):
    pixels = create_image(30, 41).astype("f8")
    actual, expected = (load(small_model, device=device)(pixels, 2.7) for device in ("mps", "cpu"))
    assert compute_max_error(actual, expected) <= FP32_LIMIT
