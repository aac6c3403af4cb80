"""The global family's sizes, specification and memory. It imports no torch."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from aris_deploy.core.geometry import Shape
from aris_deploy.models.backbones.config import TAIL_SCALE, BackboneConfig, check_sizes
from aris_deploy.models.families.base import PluginConfig, get_backbone_properties
from aris_deploy.models.spec import PLANE_PIXEL_BYTES, ExecutionMode, MemoryModel, ModelSpec

if TYPE_CHECKING:
    from aris_deploy.models.network_base import Network
    from aris_deploy.models.weights import Checkpoint

# Copies of kernel constants, which cannot be imported without torch. A test compares them.
BLOCKED_QUERIES = 128


@dataclass(frozen=True)
class GlobalConfig(PluginConfig):
    """The paper's plugin. The defaults are those of the released model."""

    kind = "global"
    is_trainable = True
    checkpoint_description = "HAT-ARIS"

    tile: int = 48
    patch: int = 3
    heads: int = 6
    encoder_layers: int = 6
    decoder_layers: int = 6
    feed_forward: int = 2304

    @classmethod
    def read_checkpoint(cls, checkpoint: "Checkpoint") -> "Network | None":
        from aris_deploy.models.families.global_.hat_aris_checkpoint import read_hat_aris

        return read_hat_aris(checkpoint.weights)

    @property
    def pixels_per_query(self) -> int:
        """The size of the output square that one query decodes."""
        return self.patch * TAIL_SCALE

    def get_grid_size(self, scale: Fraction) -> int:
        """Return the size of the query grid that upscales a tile by `scale`."""
        return scale * self.tile // self.pixels_per_query

    def validate(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> None:
        check_sizes(self)
        tile, step, width = self.tile, backbone.size_step, backbone.features * self.patch**2
        if backbone.tail_scale != TAIL_SCALE:
            raise ValueError(
                f"the global plugin requires a x2 backbone, got x{backbone.tail_scale}: "
                "use the local plugin"
            )
        if tile % math.lcm(self.patch, 4):
            raise ValueError(f"tile={tile} must be a multiple of 4 and of patch={self.patch}")
        if backbone.features % 4:
            raise ValueError(f"features must be a multiple of 4, got {backbone.features}")
        if width % self.heads:
            raise ValueError(f"heads={self.heads} must divide the token width, {width}")
        if tile % step or (backbone.fixed_size and tile != step):
            raise ValueError(f"the backbone, whose size_step is {step}, cannot take tile={tile}")
        for scale in scales:
            if scale * tile % self.pixels_per_query:
                raise ValueError(f"scale {scale:g} must give a whole number of queries")

    def create_spec(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> ModelSpec:
        return ModelSpec(
            scales=scales,
            is_continuous=False,
            fixed_input_size=self.tile,
            output_step=self.pixels_per_query,
            has_fused_path=False,
            fusion_obstacle=None,
            memory=GlobalMemory(backbone, self),
            **get_backbone_properties(backbone),
        )

    def get_network_class(self) -> "type[Network]":
        from aris_deploy.models.families.global_.network import GlobalNetwork

        return GlobalNetwork


@dataclass(frozen=True)
class GlobalMemory(MemoryModel):
    """Per tile. An alpha plane's tiles count as more tiles."""

    backbone: BackboneConfig
    plugin: GlobalConfig

    def estimate_pass(
        self,
        mode: ExecutionMode,
        source: Shape,
        output: Shape,
        scales: tuple[Fraction, Fraction],
        chunk: int,
    ) -> int:
        plugin, element_size = self.plugin, mode.element_size
        grid_size, width = plugin.get_grid_size(scales[0]), self.backbone.features * plugin.patch**2
        query_count, tile_tokens = grid_size**2, (plugin.tile // plugin.patch) ** 2
        is_fused, token_bytes = mode.implementation == "fused", width * element_size

        def estimate_layer(token_count: int, key_count: int) -> int:
            scores = 2 * plugin.heads * key_count if mode.implementation == "reference" else 0
            return token_count * (6 * width + max(plugin.feed_forward, scores)) * element_size

        tokens = query_count * token_bytes
        key_values = 3 * plugin.decoder_layers * tile_tokens * token_bytes
        decoding = 3 * tokens + estimate_layer(
            min(chunk, query_count), max(query_count, tile_tokens)
        )
        if is_fused and element_size == 2:
            # One head's keys and values, and its scores for the smallest block of queries.
            decoding += 3 * tokens // plugin.heads + BLOCKED_QUERIES * query_count * element_size
        strip = min(max(chunk // grid_size, 1) + 3, grid_size) * grid_size
        decoded = (grid_size * plugin.pixels_per_query) ** 2 * PLANE_PIXEL_BYTES
        tail = tokens + decoded + strip * (2 + 3 * TAIL_SCALE**2) * token_bytes
        in_plugin = max(estimate_layer(tile_tokens, tile_tokens), key_values + decoding, tail)
        return plugin.tile**2 * PLANE_PIXEL_BYTES + max(
            plugin.tile**2 * self.backbone.estimate_encoding_bytes(mode),
            3 * tile_tokens * token_bytes + in_plugin,
        )

    def estimate_constants(self, mode: ExecutionMode, scale: Fraction) -> int:
        plugin = self.plugin
        key_count = plugin.decoder_layers * (plugin.tile // plugin.patch) ** 2
        token_bytes = self.backbone.features * plugin.patch**2 * mode.element_size
        return (plugin.get_grid_size(scale) ** 2 + key_count) * token_bytes

    def count_max_elements(self, input_shape: Shape, output_shape: Shape) -> int:
        plugin, feature_count = self.plugin, math.ceil(output_shape[0] / TAIL_SCALE) ** 2
        tokens = feature_count // plugin.patch**2
        in_backbone = self.backbone.count_max_elements(math.prod(input_shape), feature_count)
        # The scores are a tensor of the network, even where fusion never stores them.
        return max(in_backbone, plugin.heads * tokens**2, tokens * plugin.feed_forward)
