"""Backbone configurations and their derived properties. It imports no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from aris_deploy.models.spec import PLANE_PIXEL_BYTES, ExecutionMode

# The scale of the paper's and the bundled backbones, which are split before their upsampler.
TAIL_SCALE = 2
# An external encoder's peak memory, in feature maps. IPT's feed-forward layers need the most, 30.
EXTERNAL_MAP_COUNT = 32


def declare_optional(default: Any) -> Any:
    """Declare a field that is stored only where it is set, so that older files stay identical."""
    return field(default=default, metadata={"optional": True})


def check_sizes(config: Any) -> None:
    """Raise ValueError unless each integer field of the dataclass `config` is positive."""
    for name in (entry.name for entry in fields(config) if entry.type is int):
        size, minimum = getattr(config, name), int(name != "tail_halo")
        if type(size) is not int or size < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, got {size!r}")


class BackboneConfig(ABC):
    """Subclasses are frozen dataclasses, whose fields are stored in model files."""

    kind: ClassVar[str]
    fits_fp16: ClassVar[bool] = False
    has_residual_stream: ClassVar[bool] = False
    has_external_layers: ClassVar[bool] = False
    predicts_residual: ClassVar[bool] = False

    features: int
    tail_halo: int
    size_step: int
    fixed_size: bool
    chroma_limit: bool = False
    tail_scale: int = TAIL_SCALE  # 1 for an encoder without an upsampler

    @property
    def tail_map_count(self) -> int:
        """The feature maps that the tail holds per input feature."""
        return 2 + 4 * self.tail_scale**2

    @property
    def halo(self) -> int | None:
        """The receptive radius of a feature in pixels, or None if it is the whole input."""
        return None

    @property
    def has_fusable_blocks(self) -> bool:
        return False

    def validate(self) -> None:
        check_sizes(self)

    @abstractmethod
    def estimate_encoding_bytes(self, mode: ExecutionMode) -> int:
        """Return the encoder's peak bytes per input pixel."""

    def count_max_elements(self, pixel_count: int, query_count: int) -> int:
        """Return the size of the largest tensor in the encoder and the tail."""
        return self.features * max(4 * pixel_count, self.tail_scale**2 * query_count)


@dataclass(frozen=True)
class ConvConfig(BackboneConfig):
    """The small residual network of the bundled models."""

    kind = "conv"
    fits_fp16 = predicts_residual = True
    tail_map_count = 2
    tail_halo, size_step, fixed_size = 1, 1, False

    features: int = 64
    blocks: int = 4
    # Clamps the predicted color detail to the input's local color range, so gray stays gray.
    chroma_limit: bool = declare_optional(False)

    @property
    def halo(self) -> int:
        return 2 + 2 * self.blocks  # the differences, the stem and the blocks

    def validate(self) -> None:
        super().validate()
        if type(self.chroma_limit) is not bool:
            raise ValueError(f"chroma_limit must be a boolean, got {self.chroma_limit!r}")

    def estimate_encoding_bytes(self, mode: ExecutionMode) -> int:
        return 5 * self.features * mode.element_size + 6 * PLANE_PIXEL_BYTES

    def count_max_elements(self, pixel_count: int, query_count: int) -> int:
        return self.features * max(4 * pixel_count, query_count)


@dataclass(frozen=True)
class TransformerConfig(BackboneConfig):
    """The fields shared by SwinIR and HAT."""

    has_residual_stream = True
    tail_halo, fixed_size = 2, False

    features: int = 64
    width: int = 180
    groups: int = 6
    blocks: int = 6
    heads: int = 6
    window: int = 8
    feed_forward: int = 360
    upsampler: str = "shuffle"  # or SwinIR's lightweight "direct", or its real-world "nearest"
    tail_scale: int = declare_optional(TAIL_SCALE)

    @property
    def size_step(self) -> int:  # type: ignore[override]
        return self.window

    @property
    def key_size(self) -> int:
        """The size of the largest key window, in pixels."""
        return self.window

    @property
    def has_fusable_blocks(self) -> bool:
        return self.width <= 192  # the fused kernels keep whole rows in registers

    def validate(self) -> None:
        super().validate()
        if self.width % self.heads:
            raise ValueError(f"heads={self.heads} must divide the backbone's width={self.width}")
        if self.upsampler not in ("shuffle", "direct", "nearest"):
            raise ValueError(
                f"upsampler must be shuffle, direct or nearest, got {self.upsampler!r}"
            )

    def estimate_encoding_bytes(self, mode: ExecutionMode) -> int:
        # The keys and values of overlapping windows, gathered and then reordered.
        overlap = -(-(self.key_size**2) // self.window**2)
        maps = (12 + 4 * overlap) * self.width + self.feed_forward
        bias = (self.heads + 2) * self.window**2
        scores = 3 * self.heads * self.key_size**2 * (mode.implementation in ("reference", "graph"))
        return mode.element_size * (maps + bias + scores)

    def count_max_elements(self, pixel_count: int, query_count: int) -> int:
        per_pixel = max(self.heads * self.key_size**2, 4 * self.width)
        return max(pixel_count * per_pixel, self.tail_scale**2 * self.features * query_count)


@dataclass(frozen=True)
class SwinConfig(TransformerConfig):
    """The defaults are those of SwinIR's classical models."""

    kind = "swinir"


@dataclass(frozen=True)
class HatConfig(TransformerConfig):
    """The defaults are those of the released model."""

    kind = "hat"

    window: int = 16
    overlapping_window: int = 24
    conv_width: int = 60
    gate_width: int = 6

    @property
    def key_size(self) -> int:
        return self.overlapping_window

    @property
    def has_fusable_blocks(self) -> bool:
        return super().has_fusable_blocks and self.conv_width <= 64


@dataclass(frozen=True)
class EdsrConfig(BackboneConfig):
    """EDSR (Lim et al. 2017). The defaults are those of EDSR-baseline."""

    kind = "edsr"
    tail_halo, size_step, fixed_size = 2, 1, False

    features: int = 64
    blocks: int = 16
    residual_scale: float = 1.0
    tail_scale: int = TAIL_SCALE

    @property
    def halo(self) -> int:
        return 2 + 2 * self.blocks

    def estimate_encoding_bytes(self, mode: ExecutionMode) -> int:
        return 7 * self.features * mode.element_size + 3 * PLANE_PIXEL_BYTES


@dataclass(frozen=True)
class RdnConfig(BackboneConfig):
    """The residual dense network (Zhang et al. 2018). The defaults are the paper's."""

    kind = "rdn"
    tail_halo, size_step, fixed_size = 2, 1, False

    features: int = 64
    blocks: int = 16
    layers: int = 8  # per block
    growth: int = 64
    tail_scale: int = TAIL_SCALE

    @property
    def halo(self) -> int:
        return 3 + self.blocks * self.layers

    @property
    def dense_width(self) -> int:
        return self.features + self.layers * self.growth

    def estimate_encoding_bytes(self, mode: ExecutionMode) -> int:
        return (4 * self.dense_width + 4 * self.features) * mode.element_size

    def count_max_elements(self, pixel_count: int, query_count: int) -> int:
        in_tail = super().count_max_elements(pixel_count, query_count)
        return max(pixel_count * self.dense_width, in_tail)


@dataclass(frozen=True)
class RcanConfig(BackboneConfig):
    """RCAN's encoder (Zhang et al. 2018), with the paper's sizes as defaults."""

    kind = "rcan"
    tail_halo, size_step, fixed_size, tail_scale = 1, 1, False, 1

    features: int = 64
    groups: int = 10
    blocks: int = 20  # per group
    gate_width: int = 4

    def estimate_encoding_bytes(self, mode: ExecutionMode) -> int:
        return 8 * self.features * mode.element_size + 3 * PLANE_PIXEL_BYTES


@dataclass(frozen=True)
class ExternalConfig(BackboneConfig):
    """A registered network. `backbones.foreign.Halves` explains the sizes."""

    kind = "foreign"
    has_external_layers = True

    name: str
    settings: dict[str, Any]
    features: int
    tail_halo: int
    size_step: int
    fixed_size: bool
    tail_scale: int = declare_optional(TAIL_SCALE)
    encoder_halo: int | None = declare_optional(None)

    @property
    def halo(self) -> int | None:
        return self.encoder_halo

    def estimate_encoding_bytes(self, mode: ExecutionMode) -> int:
        return EXTERNAL_MAP_COUNT * self.features * mode.element_size


@dataclass(frozen=True)
class OpaqueConfig(BackboneConfig):
    """A whole network of which only the measured sizes are known. Its encoder is the identity."""

    kind = "opaque"
    has_external_layers = True
    features, tail_halo, fixed_size = 3, 0, False

    name: str
    tail_scale: int = field()  # without the base class's default
    size_step: int
    peak_values: int  # the live activations per input pixel
    max_tensor_values: int  # of the largest tensor, per input pixel
    network_halo: int | None = None

    @property
    def halo(self) -> int | None:
        return self.network_halo

    @property
    def tail_map_count(self) -> int:
        return -(-self.peak_values // self.features)

    def estimate_encoding_bytes(self, mode: ExecutionMode) -> int:
        return PLANE_PIXEL_BYTES

    def count_max_elements(self, pixel_count: int, query_count: int) -> int:
        return pixel_count * self.max_tensor_values


BACKBONE_CONFIGS: dict[str, type[BackboneConfig]] = {
    config.kind: config
    for config in (
        ConvConfig,
        HatConfig,
        SwinConfig,
        EdsrConfig,
        RdnConfig,
        RcanConfig,
        ExternalConfig,
        OpaqueConfig,
    )
}
