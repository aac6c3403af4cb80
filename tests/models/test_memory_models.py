"""The memory estimates of other people's models, against recorded allocations."""

from fractions import Fraction

import pytest
import torch

from allocations import measure_peak_allocation
from aris_deploy.core.geometry import create_grids
from aris_deploy.models.backbones.config import EdsrConfig, RcanConfig, RdnConfig
from aris_deploy.models.checkpoint import load_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.arbsr.config import ArbSrConfig
from aris_deploy.models.families.fixed_scale.config import FixedScaleConfig
from aris_deploy.models.families.implicit.config import ImplicitConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_deploy.models.spec import ExecutionMode
from aris_deploy.runtime.memory_estimator import LIBRARY_SCRATCH_BYTES
from support import DEVICE, create_upscaler

ENCODER = EdsrConfig(blocks=1, tail_scale=1)
CONFIGS = {
    "liif": ModelConfig(ENCODER, ImplicitConfig(layers=3)),
    "lte": ModelConfig(ENCODER, ImplicitConfig("lte", layers=2)),
    "metasr": ModelConfig(RdnConfig(blocks=1, tail_scale=1), ImplicitConfig("metasr", layers=1)),
    "arbsr": ModelConfig(RcanConfig(groups=1, blocks=1), ArbSrConfig()),
    "edsr": ModelConfig(EdsrConfig(blocks=1, tail_scale=3), FixedScaleConfig(), (3,)),
    "rdn": ModelConfig(RdnConfig(blocks=1), FixedScaleConfig(), (2,)),
}


def check_estimate(network, size):
    backend, spec, chunk = create_upscaler(network).backend, network.config.spec, 80**2
    scale = spec.fixed.scale if spec.fixed else 2
    source, output = (size, size), (size * scale,) * 2
    images, region = torch.rand(1, 3, *source, device=DEVICE), (range(size * scale),) * 2
    with backend.execution_context():
        grids = create_grids(source, output)
        peak = measure_peak_allocation(lambda: backend.run_local(images, grids, region, chunk))
    mode = ExecutionMode(4, backend.capabilities.implementation, 1)
    estimate = spec.memory.estimate_pass(mode, source, output, (Fraction(scale),) * 2, chunk)
    assert estimate / 4 < peak <= estimate + LIBRARY_SCRATCH_BYTES


@pytest.mark.parametrize("name", CONFIGS)
def test_estimate_bounds_allocations(name):
    check_estimate(create_seeded_network(CONFIGS[name]), 80)


@pytest.mark.parametrize("name", ["2xParimgCompact", "4xHFA2kLUDVAESFMN", "team34_craft"])
def test_measured_estimate_bounds_allocations(shared, name):
    pytest.importorskip("spandrel")
    check_estimate(load_network(shared / f"checkpoints/{name}.pth"), 80)
