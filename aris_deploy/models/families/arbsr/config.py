"""ArbSR's sizes, specification and memory. It imports no torch."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from aris_deploy.core.geometry import Shape
from aris_deploy.models.backbones.config import BackboneConfig, RcanConfig, check_sizes
from aris_deploy.models.families.base import PluginConfig, get_backbone_properties
from aris_deploy.models.spec import ExecutionMode, MemoryModel, ModelSpec

if TYPE_CHECKING:
    from aris_deploy.models.network_base import Network
    from aris_deploy.models.weights import Checkpoint

# Float32 maps per query: the embedding, the samples, and the residual filter's output.
DECODER_MAP_COUNT = 6


@dataclass(frozen=True)
class ArbSrConfig(PluginConfig):
    """The defaults are those of the published model."""

    kind = "arbsr"
    checkpoint_description = "ArbSR"

    experts: int = 4
    width: int = 64  # of the MLPs that route the experts
    mask_width: int = 16

    @classmethod
    def read_checkpoint(cls, checkpoint: "Checkpoint") -> "Network | None":
        from aris_deploy.models.families.arbsr.checkpoint import read_arbsr

        return read_arbsr(checkpoint.weights)

    def validate(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> None:
        check_sizes(self)
        if not isinstance(backbone, RcanConfig):
            raise ValueError(f"ArbSR requires the rcan backbone, got {backbone.kind}")

    def create_spec(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> ModelSpec:
        overrides: dict[str, Any] = {"input_step": 2}  # the adapters pool by 2
        return ModelSpec(
            scales=scales,
            is_continuous=True,
            fixed_input_size=None,
            output_step=1,
            has_fused_path=False,
            fusion_obstacle=None,
            fits_bf16=False,  # which was not measured with trained weights
            memory=ArbSrMemory(backbone, self),
            **get_backbone_properties(backbone) | overrides,
        )

    def get_network_class(self) -> "type[Network]":
        from aris_deploy.models.families.arbsr.network import ArbSrNetwork

        return ArbSrNetwork


@dataclass(frozen=True)
class ArbSrMemory(MemoryModel):
    backbone: BackboneConfig
    plugin: ArbSrConfig

    def estimate_pass(
        self,
        mode: ExecutionMode,
        source: Shape,
        output: Shape,
        scales: tuple[Fraction, Fraction],
        chunk: int,
    ) -> int:
        features, width = self.backbone.features, max(self.backbone.features, self.plugin.width)
        experts = 3 * self.plugin.experts * features * mode.element_size
        encoding = math.prod(source) * (self.backbone.estimate_encoding_bytes(mode) + experts)
        query_count = math.prod(size + 2 for size in mode.get_chunk_shape(output, chunk))
        decoding = 4 * (2 * math.prod(source) * features + query_count * DECODER_MAP_COUNT * width)
        return mode.plane_count * max(encoding, decoding) + mode.get_plane_bytes(output)

    def count_max_elements(self, input_shape: Shape, output_shape: Shape) -> int:
        in_adapters = math.prod(input_shape) * self.plugin.experts
        width = max(self.backbone.features, self.plugin.width)
        return width * max(in_adapters, math.prod(output_shape))
