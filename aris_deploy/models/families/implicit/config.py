"""The implicit family's sizes, specification and memory. It imports no torch."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from aris_deploy.core.geometry import Shape
from aris_deploy.models.backbones.config import BackboneConfig, check_sizes
from aris_deploy.models.families.base import PluginConfig, get_backbone_properties
from aris_deploy.models.spec import ExecutionMode, MemoryModel, ModelSpec

if TYPE_CHECKING:
    from aris_deploy.models.network_base import Network
    from aris_deploy.models.weights import Checkpoint

METHODS = ("liif", "lte", "metasr")
# A copy of the kernel's limit, which cannot be imported without Triton. A test compares them.
MAX_KERNEL_WIDTH = 256
# A layer's activations then stay in the cache: 8% faster than 112**2, measured with LIIF at x4.
CPU_CHUNK = 56**2


@dataclass(frozen=True)
class ImplicitConfig(PluginConfig):
    """The defaults are those of LIIF's published models."""

    kind = "implicit"
    checkpoint_description = "LIIF, LTE and Meta-SR on EDSR, RDN or SwinIR"

    method: str = "liif"
    width: int = 256
    layers: int = 4  # the MLP's hidden layers

    @classmethod
    def read_checkpoint(cls, checkpoint: "Checkpoint") -> "Network | None":
        from aris_deploy.models.families.implicit.checkpoint import read_implicit

        return read_implicit(checkpoint)

    @property
    def projected_width(self) -> int:
        """The channels that the decoder computes per input pixel."""
        return {"liif": 1, "lte": 2, "metasr": 3}[self.method] * self.width + 3 * (
            self.method == "metasr"
        )

    def validate(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> None:
        check_sizes(self)
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}")
        if backbone.tail_scale != 1:
            raise ValueError(f"the encoder's tail_scale must be 1, got {backbone.tail_scale}")

    def create_spec(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> ModelSpec:
        halo = None if backbone.halo is None else backbone.halo + 1  # the 3x3 projection
        overrides: dict[str, Any] = {
            "halo": halo,
            "tail_halo": 0,
            "fits_fp16": not backbone.has_residual_stream,
        }
        return ModelSpec(
            scales=scales,
            is_continuous=True,
            fixed_input_size=None,
            output_step=1,
            has_fused_path=False,
            fusion_obstacle=None,
            fits_bf16=self.method == "liif",  # the only one that was measured with trained weights
            cpu_chunk=CPU_CHUNK,
            memory=ImplicitMemory(backbone, self),
            **get_backbone_properties(backbone) | overrides,
        )

    def get_network_class(self) -> "type[Network]":
        from aris_deploy.models.families.implicit.network import ImplicitNetwork

        return ImplicitNetwork


@dataclass(frozen=True)
class ImplicitMemory(MemoryModel):
    backbone: BackboneConfig
    plugin: ImplicitConfig

    def estimate_pass(
        self,
        mode: ExecutionMode,
        source: Shape,
        output: Shape,
        scales: tuple[Fraction, Fraction],
        chunk: int,
    ) -> int:
        plugin, pixel_count = self.plugin, math.prod(source)
        chunk_shape = mode.get_chunk_shape(output, chunk)
        is_fused = (plugin.method, mode.implementation, mode.element_size) == ("liif", "kernel", 2)
        is_fused &= plugin.width <= MAX_KERNEL_WIDTH and plugin.layers > 1
        # The gathered columns and neighbors, then a layer's input and output, or float32 angles.
        maps = 2 * plugin.projected_width + (3 if plugin.method == "liif" else 6) * plugin.width
        projected = pixel_count * (2 * plugin.projected_width + self.backbone.features)
        decoding = projected + math.prod(chunk_shape) * (0 if is_fused else maps)
        return max(
            mode.plane_count * pixel_count * self.backbone.estimate_encoding_bytes(mode),
            mode.plane_count * mode.element_size * decoding
            + mode.get_plane_bytes(output)
            + 8 * mode.get_plane_bytes(chunk_shape),
        )

    def count_max_elements(self, input_shape: Shape, output_shape: Shape) -> int:
        pixel_count, width = math.prod(input_shape), self.plugin.projected_width
        in_decoder = width * max(pixel_count, math.prod(output_shape))
        return max(self.backbone.count_max_elements(pixel_count, 0), in_decoder)
