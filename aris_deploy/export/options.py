"""Validation of export options and their conversion to a manifest. It imports no torch."""

from dataclasses import dataclass, replace
from fractions import Fraction

import msgspec

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape, format_shape, is_within
from aris_deploy.export.profile import MAX_ELEMENTS, count_max_elements, count_strips
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.manifest import UNLIMITED, Limits, Manifest
from aris_deploy.runtime.tiling import create_backbone_tiling

# An engine's default profile. Larger images are tiled.
DEFAULT_ENGINE_SIZE = 512
FULL_HD = 1080, 1920  # for the bundled models' small backbone
# An engine's default output limit is the first of these multiples of its input that fits.
OUTPUT_FACTORS = (8, 4, 2)
SQUARE_GRID_BATCH = 4
# The input of a network whose trace holds for one size, if the model has no tile size.
DEFAULT_STATIC_SIZE = 512
# A fixed scale p/q tiles in steps of q pixels.
MAX_DENOMINATOR = 20
# The global plugin's positional encoding table grows with the square of this.
MAX_GRID_SIZE = 512


@dataclass(frozen=True)
class ExportOptions:
    """Sizes are (height, width), or one side for both."""

    target: str = "onnxruntime"
    precision: str = "fp32"
    scale: float | None = None  # fixed in the graph; None for a dynamic scale
    max_scale: float | None = None
    min_size: Shape | int | None = None
    max_size: Shape | int | None = None
    max_batch: int | None = None
    uint8: bool = False
    opt_size: Shape | int | None = None
    whole_image: bool = False
    strips: int | None = None

    def create_manifest(self, config: ModelConfig) -> Manifest:
        """Return the manifest for a model with `config`. Raise InputError for an invalid option."""
        spec = config.spec
        if self.precision == "bf16" and self.target != "tensorrt":
            raise InputError(
                f"precision bf16 is for TensorRT, got target {self.target!r}: "
                "ONNX Runtime has no bf16 convolution"
            )
        if self.precision in spec.unsupported_precisions:
            raise InputError(f"this model does not support {self.precision}: use --precision fp32")
        max_scale, (min_shape, max_shape) = self._get_max_scale(config), self._get_shapes(config)
        fixed_scale = spec.fixed.scale if spec.fixed else self.scale
        optimal_shape = _to_shape(self.opt_size, spec.input_step)
        if optimal_shape and not (
            is_within(min_shape, optimal_shape) and is_within(optimal_shape, max_shape)
        ):
            raise InputError(
                f"--opt-size must lie between {format_shape(min_shape)} and "
                f"{format_shape(max_shape)}, got {format_shape(optimal_shape)}"
            )
        takes_any_size = spec.is_continuous and not fixed_scale
        output_shapes: list[Shape | None] = [None]
        if takes_any_size and self._has_profile and not self.max_scale:
            # x8 of 1080p has 133 million pixels, and every engine would reserve memory for them.
            factors = OUTPUT_FACTORS[max_shape == FULL_HD and not self.max_size :]
            output_shapes = [
                (max_shape[0] * factor, max_shape[1] * factor) if factor < max_scale else None
                for factor in factors
            ]
        for output_shape in output_shapes:
            limits = Limits.from_shapes(
                min_shape,
                max_shape,
                largest_batch=self._get_max_batch(config),
                largest_scale=max_scale,
                fixed_scale=fixed_scale,
                optimal_shape=optimal_shape,
                max_output_shape=output_shape,
                whole_image=(self.whole_image and takes_any_size) or None,
            )
            manifest = Manifest(config, self.precision, self.target, limits, self.uint8)
            if count_max_elements(manifest) <= MAX_ELEMENTS:
                break
        if (self.strips or 1) > 1 and not spec.is_continuous:
            raise InputError(f"this model cannot decode in strips, got --strips {self.strips}")
        if (strip_count := self.strips or count_strips(manifest)) == 1:
            return manifest
        return replace(manifest, limits=msgspec.structs.replace(limits, strip_count=strip_count))

    @property
    def _has_profile(self) -> bool:
        return self.target == "tensorrt"

    def _get_max_batch(self, config: ModelConfig) -> int:
        spec = config.spec
        if spec.fixed and not spec.fixed.has_dynamic_export:
            if (self.max_batch or 1) > 1:
                raise InputError(
                    f"this model exports for one image at a time, got --max-batch {self.max_batch}"
                )
            return 1
        engine_batch = SQUARE_GRID_BATCH if spec.has_square_grids else 1
        return self.max_batch or (engine_batch if self._has_profile else UNLIMITED)

    def _get_max_scale(self, config: ModelConfig) -> float:
        spec, requested = config.spec, self.scale or self.max_scale
        if spec.fixed:
            if requested not in (None, spec.fixed.scale):
                raise InputError(
                    f"this model has only the scale x{spec.fixed.scale}, not x{requested:g}"
                )
            return spec.fixed.scale
        for flag, scale in (("--scale", self.scale), ("--max-scale", self.max_scale)):
            if scale is not None and not 1 < scale <= 1024:
                raise InputError(f"{flag} must be above 1 and at most 1024, got {scale:g}")
        if not spec.is_continuous:
            scale = requested or max(config.scales)
            if self.scale and self.scale not in config.scales:
                trained = ", ".join(f"{value:g}" for value in config.scales)
                raise InputError(f"this model was trained at x{trained}, not at x{scale:g}")
            if (
                scale < min(config.scales)
                or scale * spec.tile_size // spec.output_step > MAX_GRID_SIZE
            ):
                limit = MAX_GRID_SIZE * spec.output_step // spec.tile_size
                raise InputError(
                    f"--max-scale must lie in {min(config.scales):g}..{limit}, got {scale:g}"
                )
            return scale
        if self.scale:
            self._check_fixed_scale(config, Fraction(str(self.scale)))
        return requested or (max(config.scales) if self._has_profile else UNLIMITED)

    def _check_fixed_scale(self, config: ModelConfig, scale: Fraction) -> None:
        spec = config.spec
        if not min(config.scales) <= scale <= max(config.scales):
            raise InputError(f"this model was not trained at x{self.scale:g}: use --dynamic-scale")
        if scale.denominator > MAX_DENOMINATOR or (
            spec.fixed_input_size and spec.input_step % scale.denominator
        ):
            raise InputError(f"tiles cannot be joined at x{self.scale:g}: use --dynamic-scale")

    def _get_shapes(self, config: ModelConfig) -> tuple[Shape, Shape]:
        """Return the minimum and the maximum input shape."""
        spec, step = config.spec, config.spec.input_step
        min_shape, max_shape = _to_shape(self.min_size, step), _to_shape(self.max_size, step)
        if min_shape and max_shape and not is_within(min_shape, max_shape):
            raise InputError(
                f"--min-size {format_shape(min_shape)} exceeds --max-size {format_shape(max_shape)}"
            )
        if fixed_size := spec.fixed_input_size:
            tile, constraint = (
                (fixed_size,) * 2,
                f"this model takes only tiles of {fixed_size} pixels",
            )
            if min_shape and not is_within(min_shape, tile):
                raise InputError(f"{constraint}, got --min-size {format_shape(min_shape)}")
            if max_shape and not is_within(tile, max_shape):
                raise InputError(f"{constraint}, got --max-size {format_shape(max_shape)}")
            return tile, tile
        if spec.fixed and not spec.fixed.has_dynamic_export:
            shape = self._get_static_shape(config, min_shape, max_shape)
            return shape, shape
        min_size = -(-(spec.fixed.min_size if spec.fixed else 1) // step) * step
        min_rows, min_columns = (max(size, min_size) for size in min_shape or (1, 1))
        if spec.fixed or (spec.halo is not None and not self.scale):
            required_size = 4 * (spec.halo or min_size)
        else:
            required_size = create_backbone_tiling(
                spec, UNLIMITED, Fraction(str(self.scale or 1))
            ).tile
        if max_shape is None:
            size = max(DEFAULT_ENGINE_SIZE, required_size) if self._has_profile else UNLIMITED
            rows, columns = FULL_HD if self._has_profile and spec.has_fused_path else (size, size)
            max_shape = max(rows, min_rows) // step * step, max(columns, min_columns) // step * step
        if min(max_shape) < required_size and not self.whole_image:
            raise InputError(
                f"--max-size must be {required_size} or more for tiling, "
                f"got {format_shape(max_shape)}"
            )
        return (min_rows, min_columns), max_shape

    def _get_static_shape(
        self, config: ModelConfig, min_shape: Shape | None, max_shape: Shape | None
    ) -> Shape:
        fixed, step = config.spec.fixed, config.spec.input_step
        assert fixed
        if min_shape and min_shape != (max_shape or min_shape):
            raise InputError("this model exports for one input size: pass only --max-size")
        size = -(-max(fixed.tile_size or DEFAULT_STATIC_SIZE, fixed.min_size) // step) * step
        shape = max_shape or min_shape or (size, size)
        if min(shape) < fixed.min_size or (fixed.is_square and shape[0] != shape[1]):
            raise InputError(
                f"this model takes {'square ' * fixed.is_square}inputs of {fixed.min_size} pixels "
                f"or more, got {format_shape(shape)}"
            )
        return shape


def _to_shape(size: Shape | int | None, step: int) -> Shape | None:
    """Round up to multiples of `step`, so that an image of `size` fits."""
    if size is None:
        return None
    rows, columns = (size, size) if isinstance(size, int) else size
    return -(-rows // step) * step, -(-columns // step) * step
