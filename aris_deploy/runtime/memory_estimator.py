"""An upper bound on the peak memory of rendering one block."""

import math

from aris_deploy.models.spec import ExecutionMode
from aris_deploy.runtime.backends.base import BackendCapabilities
from aris_deploy.runtime.channels import ChannelConverter
from aris_deploy.runtime.stages import Plan, Stage

# Reordered weights and the scratch space of convolutions and attention.
LIBRARY_SCRATCH_BYTES = 4 << 20


def is_single_fused_pass(
    pipeline: list[Stage], capabilities: BackendCapabilities, channels: ChannelConverter
) -> bool:
    """Return whether `Backend.run_fused` can render blocks, without float32 planes."""
    is_single_pass = len(pipeline) == 1 and pipeline[0].runs_network
    return is_single_pass and capabilities.has_fused_path and not channels.has_alpha


class MemoryEstimator:
    def __init__(self, capabilities: BackendCapabilities, channels: ChannelConverter) -> None:
        self.capabilities, self._channels = capabilities, channels
        self._mode = ExecutionMode(
            capabilities.element_size,
            capabilities.implementation,
            channels.planes,
            capabilities.limits.strip_count or 1,
        )

    def estimate_block(self, pipeline: list[Stage], plan: Plan) -> int:
        """Return an upper bound on the bytes allocated to render a block of `plan`."""
        mode, channels, output = self._mode, self._channels, plan.block
        if is_single_fused_pass(pipeline, self.capabilities, channels):
            source = pipeline[0].get_max_source_shape(output)
            # The previous block is still downloading. A float may have 8 bytes.
            pixel_bytes = channels.count * {255: 1, 65535: 2}.get(channels.max_value, 8)
            image_bytes = (math.prod(source) + 2 * math.prod(output)) * pixel_bytes
            return (
                image_bytes
                + pipeline[0].estimate_bytes(mode, source, output, plan)
                + LIBRARY_SCRATCH_BYTES
            )

        peaks = [3 * mode.get_plane_bytes(output)]  # `from_planes`
        for stage in reversed(pipeline):
            source = stage.get_max_source_shape(output)
            # An exported graph's input is padded to its minimum shape.
            min_rows, min_columns = self.capabilities.limits.min_shape
            padded = max(source[0], min_rows), max(source[1], min_columns)
            inputs = padded if stage.runs_network else source
            peak = mode.get_plane_bytes(source) + stage.estimate_bytes(mode, inputs, output, plan)
            if stage.runs_network and self.capabilities.has_fused_path:
                peak += mode.get_plane_bytes(output)  # which the fused kernels don't allocate
            peaks.append(peak)
            output = source
        padded_input = output[0] + 2 * channels.margin, output[1] + 2 * channels.margin
        peaks.append(4 * mode.get_plane_bytes(padded_input))  # `to_planes`
        cached_bytes = sum(stage.estimate_cached_bytes(mode) for stage in pipeline)
        return max(peaks) + cached_bytes + LIBRARY_SCRATCH_BYTES
