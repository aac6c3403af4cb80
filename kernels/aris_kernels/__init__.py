"""The operations that ARIS's layers call, in reference, fused and Triton implementations."""

from aris_kernels.autotuner import Autotuner
from aris_kernels.axis import Axis
from aris_kernels.fp32_residual import with_fp32_residual
from aris_kernels.operations import (
    FUSED_OPS,
    MPS_OPS,
    ONEDNN_OPS,
    REFERENCE_OPS,
    WINOGRAD,
    Operations,
    create_autotuned_operations,
    triton_operations,
    with_block_kernels,
    with_matmul_convolutions,
)
from aris_kernels.positions import Positions
from aris_kernels.selfcheck import KernelError
from aris_kernels.tuning import set_autotuning

__all__ = [
    "FUSED_OPS",
    "MPS_OPS",
    "ONEDNN_OPS",
    "REFERENCE_OPS",
    "WINOGRAD",
    "Autotuner",
    "Axis",
    "KernelError",
    "Operations",
    "Positions",
    "create_autotuned_operations",
    "set_autotuning",
    "triton_operations",
    "with_block_kernels",
    "with_fp32_residual",
    "with_matmul_convolutions",
]
