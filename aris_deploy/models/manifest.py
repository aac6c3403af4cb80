"""The metadata of an exported model, which lets a runtime execute it without torch."""

import json
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import msgspec

from aris_deploy.core.errors import CheckpointError
from aris_deploy.core.geometry import Shape
from aris_deploy.models.backbones.config import TAIL_SCALE
from aris_deploy.models.config import ModelConfig

METADATA_KEY = "aris_deploy"
FORMAT_VERSION = 1
UNLIMITED = 2**30


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The input limits of one call. Shapes are (height, width)."""

    least_side: int = 1
    largest_side: int = UNLIMITED
    largest_batch: int = UNLIMITED
    largest_scale: int | float = UNLIMITED
    fixed_scale: int | float | None = None  # if set, the only scale that the graph computes
    # The fields below are stored only where they are set. A rectangle overrides its side.
    min_rectangle: Shape | None = None
    max_rectangle: Shape | None = None
    optimal_shape: Shape | None = None  # what an engine is tuned for
    max_output_shape: Shape | None = None  # if below the maximum input at `largest_scale`
    whole_image: bool | None = None  # the graph has no `box`
    strip_count: int | None = None  # the graph decodes its output in this many strips of rows

    @classmethod
    def from_shapes(cls, min_shape: Shape, max_shape: Shape, **limits: Any) -> "Limits":
        return cls(
            max(min_shape),
            min(max_shape),
            min_rectangle=None if min_shape[0] == min_shape[1] else min_shape,
            max_rectangle=None if max_shape[0] == max_shape[1] else max_shape,
            **limits,
        )

    @property
    def min_shape(self) -> Shape:
        return self.min_rectangle or (self.least_side, self.least_side)

    @property
    def max_shape(self) -> Shape:
        return self.max_rectangle or (self.largest_side, self.largest_side)

    def to_stored_values(self) -> dict[str, Any]:
        values = msgspec.structs.asdict(self)
        return {
            name: value
            for name, value in values.items()
            if value is not None or name == "fixed_scale"
        }


NO_LIMITS = Limits()


class _Header(msgspec.Struct):
    """The field that every format version has."""

    format_version: Any


class _StoredManifest(msgspec.Struct):
    """The schema of `FORMAT_VERSION`. `tiling` is derived, so it is not read."""

    architecture: dict[str, dict[str, Any]]
    trained_scales: list[int | float]  # integers stay integers, so the JSON round-trips
    precision: Literal["fp32", "fp16", "bf16"]
    target: Literal["onnxruntime", "tensorrt"]
    uint8: bool
    limits: Limits


@dataclass(frozen=True)
class Manifest:
    config: ModelConfig
    precision: str
    target: str  # selects the attention operator: "onnxruntime" or "tensorrt"
    limits: Limits
    uint8: bool = False  # images are NHWC bytes, not NCHW floats

    @property
    def inputs(self) -> tuple[str, ...]:
        if self.limits.fixed_scale:
            return ("image",)
        has_box = self.config.spec.is_continuous and not self.limits.whole_image
        return ("image", "size", "box") if has_box else ("image", "size")

    @property
    def max_output_shape(self) -> Shape:
        """The maximum of `size`."""
        spec, limits = self.config.spec, self.limits
        scale, step = Fraction(str(limits.largest_scale)), spec.output_step
        rows, columns = limits.max_output_shape or (
            math.ceil(length * scale / step) * step for length in limits.max_shape
        )
        # A tile's output covers whole queries, plus the tail's halo on both sides.
        margin = 2 * spec.tail_scale * (spec.tail_halo + 1) * spec.is_continuous
        return min(rows + margin, UNLIMITED), min(columns + margin, UNLIMITED)

    def to_json(self) -> str:
        spec = self.config.spec
        # For programs that tile by themselves. Every value derives from the architecture.
        tiling = {
            "tile": spec.tile_size if spec.has_square_grids else None,
            "input_step": spec.input_step,
            "output_step": spec.output_step,
            "largest_output": min(self.max_output_shape),
            "halo": spec.halo,
            "tail_halo": spec.tail_halo,
        }
        if spec.tail_scale != TAIL_SCALE:
            tiling["tail_scale"] = spec.tail_scale
        return json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "architecture": self.config.to_architecture(),
                "trained_scales": self.config.scales,
                "precision": self.precision,
                "target": self.target,
                "uint8": self.uint8,
                "limits": self.limits.to_stored_values(),
                "tiling": tiling,
            }
        )

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        """Parse and validate the result of `to_json`.

        Raises:
            CheckpointError: `text` is not a valid manifest, or has another format version.
        """
        try:
            version = msgspec.json.decode(text, type=_Header).format_version
        except (TypeError, ValueError, msgspec.DecodeError) as error:
            raise CheckpointError("was not made by `aris export`") from error
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"has format version {version}, and this release reads {FORMAT_VERSION}: "
                "upgrade aris-deploy"
            )
        try:
            stored = msgspec.json.decode(text, type=_StoredManifest)
            config = ModelConfig.from_architecture(stored.architecture, stored.trained_scales)
        except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise CheckpointError(
                f"was not made by `aris export`: invalid manifest ({error})"
            ) from error
        return cls(config, stored.precision, stored.target, stored.limits, stored.uint8)
