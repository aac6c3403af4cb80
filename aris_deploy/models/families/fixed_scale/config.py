"""The fixed-scale family's requirements, specification and memory. It imports no torch."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from aris_deploy.core.geometry import Shape
from aris_deploy.models.backbones.config import BackboneConfig, check_sizes
from aris_deploy.models.families.base import PluginConfig, get_backbone_properties
from aris_deploy.models.spec import (
    PLANE_PIXEL_BYTES,
    ExecutionMode,
    FixedScale,
    MemoryModel,
    ModelSpec,
)

if TYPE_CHECKING:
    from aris_deploy.models.network_base import Network
    from aris_deploy.models.weights import Checkpoint

DEFAULT_TILE_SIZE = 256
TILINGS = ("supported", "discouraged", "internal")


@dataclass(frozen=True)
class FixedScaleConfig(PluginConfig):
    """There is no plugin: the backbone's tail follows its encoder."""

    kind = "fixed_scale"
    min_top_scale = 1
    checkpoint_description = "EDSR, RDN, and every image-to-image network that spandrel loads"

    min_size: int = 1
    is_square: bool = False
    tiling: str = "supported"  # one of `TILINGS`, as in spandrel
    supports_fp16: bool = True
    supports_bf16: bool = True
    has_dynamic_export: bool = True

    @classmethod
    def read_checkpoint(cls, checkpoint: "Checkpoint") -> "Network | None":
        from aris_deploy.models.families.fixed_scale.checkpoint import read_fixed_scale

        return read_fixed_scale(checkpoint)

    def validate(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> None:
        check_sizes(self)
        if scales != (backbone.tail_scale,):
            raise ValueError(
                f"a x{backbone.tail_scale} network has no other scales, got {scales}: "
                "train it as the backbone of a plugin"
            )
        if self.tiling not in TILINGS:
            raise ValueError(f"tiling must be one of {', '.join(TILINGS)}, got {self.tiling!r}")

    def create_spec(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> ModelSpec:
        fixed = FixedScale(
            backbone.tail_scale,
            self.min_size,
            self.is_square,
            DEFAULT_TILE_SIZE if self.tiling == "supported" else None,
            self.tiling != "internal",
            self.has_dynamic_export,
        )
        supported = {"fp16": self.supports_fp16, "bf16": self.supports_bf16}
        return ModelSpec(
            scales=scales,
            is_continuous=False,
            fixed_input_size=None,
            output_step=1,
            has_fused_path=False,
            fusion_obstacle=None,
            memory=FixedScaleMemory(backbone),
            fixed=fixed,
            unsupported_precisions=tuple(name for name in supported if not supported[name]),
            fits_bf16=False,  # which would round the image itself to 8 bits of mantissa
            **get_backbone_properties(backbone) | {"fits_fp16": self.supports_fp16},
        )

    def get_network_class(self) -> "type[Network]":
        from aris_deploy.models.families.fixed_scale.network import FixedScaleNetwork

        return FixedScaleNetwork


@dataclass(frozen=True)
class FixedScaleMemory(MemoryModel):
    """Per plane: an alpha plane runs after the colors."""

    backbone: BackboneConfig

    def estimate_pass(
        self,
        mode: ExecutionMode,
        source: Shape,
        output: Shape,
        scales: tuple[Fraction, Fraction],
        chunk: int,
    ) -> int:
        backbone = self.backbone
        tail = backbone.tail_map_count * backbone.features * mode.element_size
        images = 2 * (1 + backbone.tail_scale**2) * PLANE_PIXEL_BYTES
        return math.prod(source) * (max(backbone.estimate_encoding_bytes(mode), tail) + images)

    def count_max_elements(self, input_shape: Shape, output_shape: Shape) -> int:
        pixel_count = math.prod(input_shape)
        return self.backbone.count_max_elements(pixel_count, pixel_count)
