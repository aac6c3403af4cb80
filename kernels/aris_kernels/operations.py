"""The sets of operations that a network can be run with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.attention import blocked as blocked_attention
from aris_kernels.attention import fused as fused_attention
from aris_kernels.attention.reference import attention
from aris_kernels.autotuner import Autotuner
from aris_kernels.block_output.reference import BlockWeights
from aris_kernels.channel_gate.reference import GateWeights
from aris_kernels.chroma.reference import limit_chroma
from aris_kernels.cubic.reference import add_cubic
from aris_kernels.fold.reference import fold
from aris_kernels.fourier.reference import fourier_codes
from aris_kernels.linear import fused as fused_linear
from aris_kernels.linear import onednn, winograd_training
from aris_kernels.linear.reference import convolve, convolve_by_matmuls, linear
from aris_kernels.local_attention import fused as fused_local_attention
from aris_kernels.local_attention.reference import OffsetWeights, local_attention
from aris_kernels.local_ensemble.reference import EnsembleWeights, local_ensemble
from aris_kernels.norm.reference import add_norm, norm
from aris_kernels.positions import Positions
from aris_kernels.window_attention.reference import Windows, window_attention

LinearOperation = Callable[[Tensor, Tensor, Tensor | None, str, Tensor | None], Tensor]


class BlockKernels(NamedTuple):
    """Fused steps of a window transformer's block, for inference in half precision."""

    norm_linear: Callable[[Tensor, Affine, Affine], tuple[Tensor, Tensor]]
    channel_gate: Callable[[Tensor, GateWeights, float], Tensor]
    block_output: Callable[[Tensor, Tensor, Tensor | None, Tensor | None, BlockWeights], Tensor]


@dataclass(frozen=True)
class Operations:
    """One implementation of each operation. The defaults are the reference implementations."""

    linear: LinearOperation = linear
    convolve: LinearOperation = convolve
    norm: Callable[[Tensor, Tensor, Tensor], Tensor] = norm
    add_norm: Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor], tuple[Tensor, Tensor]] = (
        add_norm
    )
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] = attention
    window_attention: Callable[[Tensor, Tensor, Windows], Tensor] = window_attention
    local_attention: Callable[
        [Tensor, Tensor, Tensor, Positions, Positions, OffsetWeights], Tensor
    ] = local_attention
    local_ensemble: Callable[[Tensor, Positions, Positions, EnsembleWeights], Tensor] = (
        local_ensemble
    )
    fourier_codes: Callable[[int, int, torch.dtype, torch.device], Tensor] = fourier_codes
    fold: Callable[[Tensor, Tensor, int, int, int], Tensor] = fold
    add_cubic: Callable[[Tensor, Tensor, Positions, Positions], Tensor] = add_cubic
    limit_chroma: Callable[[Tensor, Tensor, Positions, Positions], Tensor] = limit_chroma
    # Converts a weight to the layout that `linear` and `convolve` prefer.
    pack: Callable[[Tensor], Tensor] = Tensor.detach
    # If None, a block calls the unfused operations.
    block_kernels: BlockKernels | None = None

    def with_attention(self, attention_function: Callable[..., Tensor]) -> "Operations":
        """Return a copy in which global and window attention both call `attention_function`."""
        windowed = partial(window_attention, attention_function=attention_function)
        return replace(self, attention=attention_function, window_attention=windowed)


REFERENCE_OPS = Operations()

# PyTorch's own fused kernels: for any device, and differentiable.
FUSED_OPS = Operations(
    linear=fused_linear.linear,
    convolve=fused_linear.convolve,
    local_attention=fused_local_attention.local_attention,
    local_ensemble=partial(local_ensemble, linear_function=fused_linear.linear),
).with_attention(fused_attention.attention)

# Apple's GPUs have no matmul with a fused activation.
MPS_OPS = replace(FUSED_OPS, linear=linear, local_ensemble=local_ensemble)


def _compute_cpu_attention(query: Tensor, *others: Tensor) -> Tensor:
    """Use SDPA in float32 (measured up to twice as fast), but not in bf16 (a third as fast)."""
    implementation = fused_attention if query.dtype == torch.float32 else blocked_attention
    return implementation.attention(query, *others)


# For inference on x86, in float32 or bf16.
ONEDNN_OPS = replace(
    FUSED_OPS,
    linear=onednn.linear,
    convolve=onednn.convolve,
    local_ensemble=partial(local_ensemble, linear_function=onednn.linear),
    pack=onednn.pack,
).with_attention(_compute_cpu_attention)

# For training on x86, in float32.
WINOGRAD = replace(FUSED_OPS, convolve=winograd_training.convolve)


def triton_operations() -> Operations:
    """Import Triton, and register the kernels as differentiable `torch.ops.aris.*`.

    Each operation checks its kernel before its first use on a device, and raises `KernelError` if
    the kernel fails or differs from its reference.

    Returns:
        The operations, with the arguments and shapes of their reference implementations.
    """
    from aris_kernels.attention.kernel import attention
    from aris_kernels.cubic.kernel import add_cubic
    from aris_kernels.fold.kernel import fold
    from aris_kernels.fourier.kernel import fourier_codes
    from aris_kernels.linear.kernel import linear
    from aris_kernels.local_attention.kernel import local_attention
    from aris_kernels.local_ensemble.kernel import local_ensemble
    from aris_kernels.norm.kernel import add_norm, norm
    from aris_kernels.window_attention.kernel import window_attention

    return Operations(
        linear=linear,
        convolve=linear,
        norm=norm,
        add_norm=add_norm,
        attention=attention,
        window_attention=window_attention,
        local_attention=local_attention,
        local_ensemble=local_ensemble,
        fourier_codes=fourier_codes,
        fold=fold,
        add_cubic=add_cubic,
    )


def with_block_kernels(ops: Operations) -> Operations:
    """Import Triton, and return `ops` with the fused block kernels, which have no gradients."""
    from aris_kernels.block_output.kernel import compute_block_output
    from aris_kernels.channel_gate.kernel import compute_channel_gate
    from aris_kernels.norm_linear.kernel import norm_linear

    kernels = BlockKernels(norm_linear, compute_channel_gate, compute_block_output)
    return replace(ops, block_kernels=kernels)


def with_matmul_convolutions(ops: Operations) -> Operations:
    """For some float32 shapes cuDNN selects an FFT, whose workspace exceeds a memory budget."""
    return replace(ops, convolve=convolve_by_matmuls)


def create_autotuned_operations(autotuner: Autotuner, library: Operations) -> Operations:
    """Return the Triton operations, with those of `library` where they are faster.

    Matmuls and convolutions default to the libraries, since their kernel compiles per layer shape.
    """
    kernels = triton_operations()
    return replace(
        kernels,
        linear=autotuner.create_dispatcher("linear", library=library.linear, kernel=kernels.linear),
        convolve=autotuner.create_dispatcher(
            "convolve", library=library.convolve, kernel=kernels.convolve
        ),
        attention=autotuner.create_dispatcher(
            "attention", kernel=kernels.attention, library=library.attention
        ),
        window_attention=autotuner.create_dispatcher(
            "window_attention", kernel=kernels.window_attention, library=library.window_attention
        ),
    )
