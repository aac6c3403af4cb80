"""Copies between the caller's arrays and a device."""

import numpy as np
import pytest
import torch

import aris_deploy
from aris_deploy.runtime.backends.transfers import copy_on_host
from support import create_image, needs_cuda


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(1, 5, 7, 3), (2, 701, 1500, 3), (1, 1, 3_000_000, 3)], ids=str)
def test_host_copy_fills_a_strided_block_and_nothing_else(monkeypatch, dtype, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    source = torch.randint(1, 200, shape).to(dtype)
    planes = torch.zeros(shape[0], 3, shape[1] + 1, shape[2] + 1, dtype=dtype)
    copy_on_host(source, planes.permute(0, 2, 3, 1)[:, 1:, 1:])
    assert torch.equal(planes[..., 1:, 1:].permute(0, 2, 3, 1), source)
    assert planes.float().count_nonzero() == source.numel()


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_large_host_image_matches_the_same_image_on_the_device(dtype):
    planes = torch.from_numpy(create_image(1100, 1500)).permute(2, 0, 1)
    upscaler, planes = aris_deploy.load("fast"), planes * (255 if dtype == torch.uint8 else 1)
    for image in planes.to(dtype), planes.to(dtype).contiguous():
        upscaler(image, 1.7)  # tunes
        np.testing.assert_array_equal(
            upscaler(image, 1.7).float(), upscaler(image.cuda(), 1.7).float().cpu()
        )
