"""fp16 for GPUs without bf16: matmuls stay in fp16, residual sums and norms use float32.

A transformer's hidden states grow with depth, and are the first values to exceed 65504.
"""

from dataclasses import replace

from torch import Tensor

from aris_kernels.operations import LinearOperation, Operations


def with_fp32_residual(ops: Operations) -> Operations:
    """Return `ops` with residual sums and norms in float32, and matmuls in the weights' dtype."""

    def add_fp32_residual(operation: LinearOperation) -> LinearOperation:
        def run(
            source: Tensor,
            weight: Tensor,
            bias: Tensor | None,
            activation: str,
            residual: Tensor | None,
        ) -> Tensor:
            result = operation(source.to(weight.dtype), weight, bias, activation, None)
            return result if residual is None else residual.float() + result

        return run

    def norm(hidden_states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.norm(hidden_states.float(), weight.float(), bias.float()).to(weight.dtype)

    def add_norm(
        hidden_states: Tensor, branch: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        total, normalized = ops.add_norm(
            hidden_states.float(), branch, gate, weight.float(), bias.float()
        )
        return total, normalized.to(weight.dtype)

    linear, convolve = add_fp32_residual(ops.linear), add_fp32_residual(ops.convolve)
    return replace(ops, linear=linear, convolve=convolve, norm=norm, add_norm=add_norm)
