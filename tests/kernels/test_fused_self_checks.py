"""The self-checks of the fused kernels, reached through each kernel's entry point."""

import importlib

import pytest
import torch

from aris_kernels import Axis, KernelError
from aris_kernels.affine import Affine
from aris_kernels.launch import Launch
from aris_kernels.local_decoder.reference import create_test_weights
from aris_kernels.selfcheck import move_inputs
from support import DEVICE, KERNEL_ERROR_LIMITS, needs_triton

DTYPE = torch.float16
AXES = (Axis.from_lengths(1, 2),) * 2


def create_ones(*shape):
    return torch.ones(shape, dtype=DTYPE, device=DEVICE)


def run_conv3x3(module):
    module.convolve(create_ones(1, 1, 1, 16), create_ones(16, 16, 3, 3), None, "none", None)


def run_local_decoder(module):
    weights = move_inputs(create_test_weights(DTYPE, 16, 4, 16, 16), DEVICE, DTYPE)
    module.decode_local(create_ones(1, 1, 1, 16), AXES, *weights)


def run_reconstruction(module):
    output, flag = create_ones(1, 3, 2, 2), torch.zeros((), dtype=torch.int32, device=DEVICE)
    detail, images = create_ones(1, 1, 1, 16), create_ones(1, 3, 1, 1)
    module.reconstruct(output, flag, detail, None, images, AXES, (0, 0), 0.125, clamp=True)


def run_differences(module):
    module.extract_differences(create_ones(1, 3, 1, 1), 8.0, DTYPE, with_range=False)


def run_norm_linear(module):
    layer_norm = Affine(create_ones(16), create_ones(16))
    module.norm_linear(create_ones(1, 16), layer_norm, Affine(create_ones(16, 16), create_ones(16)))


def run_block_output(module):
    inputs = module.create_test_inputs(DTYPE, (1, 1, 1), (16, 16, 16, 16), has_branch=False)
    module.compute_block_output(*move_inputs(inputs, DEVICE, DTYPE))


def run_channel_gate(module):
    inputs = module.create_test_inputs(DTYPE, (1, 1, 1), (4, 12, 2))
    module.compute_channel_gate(*move_inputs(inputs, DEVICE, DTYPE), 0.01)


RUNNERS = {
    "conv3x3": run_conv3x3,
    "local_decoder": run_local_decoder,
    "reconstruction": run_reconstruction,
    "differences": run_differences,
    "norm_linear": run_norm_linear,
    "block_output": run_block_output,
    "channel_gate": run_channel_gate,
}


@needs_triton
@pytest.mark.parametrize("name", RUNNERS)
def test_self_check_raises_on_every_call_until_result_is_correct(monkeypatch, name):
    module = importlib.import_module(f"aris_kernels.{name}.kernel")
    module.self_check.cache_clear()
    run, error_factors = Launch.run, [1 + 4 * KERNEL_ERROR_LIMITS[DTYPE], float("nan")]

    def run_with_error(launch):
        output = run(launch)
        if error_factors and launch.kernel.__name__ == f"{name}_kernel":
            # In place, since `reconstruct` writes into its caller's tensor.
            output.mul_(error_factors.pop(0))
        return output

    monkeypatch.setattr(Launch, "run", run_with_error)
    for _ in range(len(error_factors)):
        with pytest.raises(KernelError, match=f"'{name}' on {DEVICE} .* differs"):
            RUNNERS[name](module)
    RUNNERS[name](module)
