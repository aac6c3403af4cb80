"""Upscale with less address space than the plan needs. Print the maximum error in 8-bit levels."""

import resource

import numpy as np
import psutil

import aris_deploy
from aris_deploy.images.sample import draw_sample

upscaler = aris_deploy.load("fast", device="cpu", precision="fp32", max_memory="32MiB")
pixels = np.asarray(draw_sample((320, 320)))
expected = upscaler(pixels, 1.5)

upscaler.max_memory = None
limit = psutil.Process().memory_info().vms + (30 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(np.abs(upscaler(pixels, 1.5).astype(np.int16) - expected).max())
