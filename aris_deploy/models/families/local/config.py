"""The local family's sizes, specification and memory. It imports no torch."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from aris_deploy.core.geometry import Shape
from aris_deploy.models.backbones.config import BackboneConfig, ConvConfig, check_sizes
from aris_deploy.models.families.base import PluginConfig, get_backbone_properties
from aris_deploy.models.spec import FUSED_PATHS, ExecutionMode, MemoryModel, ModelSpec

if TYPE_CHECKING:
    from aris_deploy.models.network_base import Network

# Channels of the fused path's differences and detail. A test compares it with the kernels' value.
PADDED_CHANNELS = 16
GATHERED_MAP_COUNTS = {"reference": 24, "graph": 24, "fused": 6, "kernel": 0}


@dataclass(frozen=True)
class LocalConfig(PluginConfig):
    kind = "local"
    is_trainable = True

    heads: int = 4
    offset_width: int = 32
    feed_forward: int = 128

    def validate(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> None:
        check_sizes(self)
        if backbone.features % self.heads:
            raise ValueError(f"heads={self.heads} must divide features={backbone.features}")

    def create_spec(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> ModelSpec:
        return ModelSpec(
            scales=scales,
            is_continuous=True,
            fixed_input_size=backbone.size_step if backbone.fixed_size else None,
            output_step=1,
            has_fused_path=isinstance(backbone, ConvConfig),
            fusion_obstacle=self._get_fusion_obstacle(backbone),
            memory=LocalMemory(backbone, self),
            **get_backbone_properties(backbone),
        )

    def get_network_class(self) -> "type[Network]":
        from aris_deploy.models.families.local.network import LocalNetwork

        return LocalNetwork

    def _get_fusion_obstacle(self, backbone: BackboneConfig) -> str | None:
        """Return why fusion is unsupported: weights must fit shared memory in power-of-2 blocks."""
        for name, value, supported in (
            ("features", backbone.features, (16, 32, 64)),
            ("offset_width", self.offset_width, (16, 32, 64)),
            ("feed_forward", self.feed_forward, (16, 32, 64, 128)),
        ):
            if value not in supported:
                return f"{name} is {value}, not one of {supported}"
        return None


@dataclass(frozen=True)
class LocalMemory(MemoryModel):
    backbone: BackboneConfig
    plugin: LocalConfig

    def estimate_pass(
        self,
        mode: ExecutionMode,
        source: Shape,
        output: Shape,
        scales: tuple[Fraction, Fraction],
        chunk: int,
    ) -> int:
        backbone, plugin, channels = self.backbone, self.plugin, self.backbone.features
        tail_scale = backbone.tail_scale
        height, width = mode.get_chunk_shape(output, chunk, tail_scale)
        counts = [size // tail_scale + 1 + 2 * backbone.tail_halo for size in (height, width)]
        pixel_count, query_count = math.prod(source), math.prod(counts)
        element_size = mode.plane_count * mode.element_size
        support = math.prod(
            min(math.ceil(tail_scale * counts[axis] / scales[axis]) + 3, source[axis])
            for axis in (0, 1)
        )
        if mode.implementation in FUSED_PATHS:
            encoding = pixel_count * (3 * channels + PADDED_CHANNELS)
            # The previous chunk's detail is alive until this one's exists.
            decoding = pixel_count * channels + query_count * (channels + 2 * PADDED_CHANNELS)
            source_channels = 1  # the chroma range
            if mode.implementation == "fused_cpu":  # it also stores RGB, keys and values
                decoding, source_channels = decoding + 3 * support * channels, 4
            source_bytes = mode.plane_count * pixel_count * source_channels * 4
            return max(encoding, decoding) * element_size + source_bytes

        gathered = GATHERED_MAP_COUNTS[mode.implementation] * channels
        attention = gathered and gathered + 4 * (plugin.offset_width + 8 * plugin.heads)
        tail = backbone.tail_map_count * channels
        per_query = max(attention, 3 * channels + plugin.feed_forward, tail)
        decoding = ((pixel_count + 3 * support) * channels + query_count * per_query) * element_size
        return max(
            mode.plane_count * pixel_count * backbone.estimate_encoding_bytes(mode),
            decoding + mode.get_plane_bytes(output) + 2 * mode.get_plane_bytes((height, width)),
        )

    def count_max_elements(self, input_shape: Shape, output_shape: Shape) -> int:
        query_count = math.prod(-(-size // self.backbone.tail_scale) for size in output_shape)
        in_backbone = self.backbone.count_max_elements(math.prod(input_shape), query_count)
        return max(in_backbone, query_count * self.plugin.feed_forward)
