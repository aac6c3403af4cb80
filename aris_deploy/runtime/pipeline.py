"""Selecting the stages that reach a target using only the model's trained scales."""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations_with_replacement

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import AxisGrid, SamplingGrid, Shape, format_shape, is_within
from aris_deploy.models.manifest import NO_LIMITS, Limits
from aris_deploy.models.spec import ModelSpec
from aris_deploy.runtime.fixed_scale_stage import FixedScalePass
from aris_deploy.runtime.stages import BackProjection, LocalPass, Resampling, Stage, WholeImagePass
from aris_deploy.runtime.tile_stages import LocalTilePass, TilePass
from aris_deploy.runtime.tiling import STRIDES_PER_TILE, Tiling, create_backbone_tiling

# For the local plugin. On the validation split, x9 as x1.125 then x8 scores 0.36 dB under x3 twice.
MIN_EARLY_SCALE = Fraction(3)
BACK_PROJECTION_COUNT = 3
MIN_TILE_SIZE = 32


@dataclass(frozen=True)
class PipelineBuilder:
    spec: ModelSpec
    tiling: str = "auto"
    direct: bool = False
    consistent: bool = False
    limits: Limits = NO_LIMITS
    tile_size: int | None = None

    def __post_init__(self) -> None:
        if self.tiling == "paper" and not self.spec.has_square_grids:
            raise InputError("tiling 'paper' requires a model with the global plugin: use 'auto'")
        if (tile_size := self.tile_size) is None:
            return
        if type(tile_size) is not int or tile_size < MIN_TILE_SIZE:
            raise InputError(
                f"tile_size must be an integer of at least {MIN_TILE_SIZE}, got {tile_size!r}"
            )
        if self.spec.fixed_input_size not in (None, tile_size):
            raise InputError(
                f"this model takes only tiles of {self.spec.tile_size} pixels, "
                f"got tile_size={tile_size}"
            )

    def build(self, source: Shape, target: SamplingGrid) -> list[Stage]:
        """Return the stages, in execution order, from a (height, width) `source` to `target`."""
        stages = self._build_stages(source, target)
        steps = [grid.step for grid in target]
        # At x1 it would undo a restoration.
        if self.consistent and min(steps) < 1 and max(steps) <= 1:
            stages += [BackProjection(Resampling(source, target))] * BACK_PROJECTION_COUNT
        return stages

    def _build_stages(self, source: Shape, target: SamplingGrid) -> list[Stage]:
        ratio = max(1 / grid.step for grid in target)
        if (fixed := self.spec.fixed) and (fixed.scale == 1 or self.direct):
            return self._build_fixed_scale_stages(source, target, 1)
        if ratio <= 1:
            return [Resampling(source, target)]
        if any(grid.step > 1 for grid in target):
            # Downsample first: a network would turn that axis's high frequencies into artifacts.
            (rows, remaining_rows), (columns, remaining_columns) = map(
                _split_downsampling, source, target
            )
            later_stages = self._build_stages(
                (rows.length, columns.length), (remaining_rows, remaining_columns)
            )
            return [Resampling(source, (rows, columns)), *later_stages]
        if fixed:
            count = _count_passes(ratio, Fraction(fixed.scale))
            return self._build_fixed_scale_stages(source, target, count)
        if self.direct and ratio > self.limits.largest_scale:
            max_scale = self.limits.largest_scale
            raise InputError(
                f"direct=True allows at most x{max_scale:g} with this exported model, "
                f"got x{float(ratio):g}"
            )
        if not self.spec.is_continuous or self.limits.fixed_scale:
            passes, resampling = self._build_tile_passes(source, target, ratio)
        else:
            passes, resampling = self._build_local_passes(source, target, ratio)
        return _append_resampling(passes, resampling)

    def _build_fixed_scale_stages(
        self, source: Shape, target: SamplingGrid, pass_count: int
    ) -> list[Stage]:
        passes: list[Stage] = []
        for _ in range(pass_count):
            passes.append(FixedScalePass.create(self.spec, source, self.limits, self.tile_size))
            scale = passes[-1].get_scale(0)
            source = int(source[0] * scale), int(source[1] * scale)
            target = target[0].scale_source(scale), target[1].scale_source(scale)
        return _append_resampling(passes, Resampling(source, target))

    def _get_trained_scales(self) -> list[Fraction]:
        """Return the scales to decode at, ascending, within an exported graph's limits."""
        fixed_scale, max_scale = self.limits.fixed_scale, self.limits.largest_scale
        scales = {
            min(scale, max_scale) for scale in ([fixed_scale] if fixed_scale else self.spec.scales)
        }
        if not (self.spec.is_continuous or fixed_scale):
            scales &= set(self.spec.scales)
        return sorted(Fraction(str(scale)) for scale in scales)

    def _build_local_passes(
        self, source: Shape, target: SamplingGrid, ratio: Fraction
    ) -> tuple[list[Stage], Resampling]:
        spec = self.spec
        trained_scales = [Fraction(1), ratio] if self.direct else self._get_trained_scales()
        passes: list[Stage] = []
        for later_passes in reversed(range(_count_passes(ratio, trained_scales[-1]))):
            (rows, remaining_rows), (columns, remaining_columns) = (
                _split_local_pass(
                    source[axis], target[axis], trained_scales[0], trained_scales[-1], later_passes
                )
                for axis in (0, 1)
            )
            if self.limits.whole_image:
                output = round(source[0] / rows.step), round(source[1] / columns.step)
                passes.append(self._create_whole_image_pass(source, output))
                rows, columns = map(AxisGrid.from_lengths, source, output)
                remaining_rows = target[0].scale_source(1 / rows.step)
                remaining_columns = target[1].scale_source(1 / columns.step)
            elif spec.halo is not None:
                passes.append(LocalPass(spec, source, (rows, columns), spec.halo))
            else:
                row_tiling, column_tiling = (
                    self._create_tiling(axis, source[axis], Fraction(1)) for axis in (0, 1)
                )
                passes.append(LocalTilePass(spec, (row_tiling, column_tiling), (rows, columns)))
            source, target = (rows.length, columns.length), (remaining_rows, remaining_columns)
        return passes, Resampling(source, target)

    def _create_whole_image_pass(self, source: Shape, output: Shape) -> Stage:
        limits, step = self.limits, self.spec.input_step
        is_valid = is_within(limits.min_shape, source) and is_within(source, limits.max_shape)
        if (
            not (is_valid and is_within(output, limits.max_output_shape))
            or math.gcd(*source) % step
        ):
            raise InputError(
                f"{format_shape(source)} to {format_shape(output)} is outside this model's limits, "
                "and a --whole-image export can neither tile nor pad: export it without that flag"
            )
        return WholeImagePass(self.spec, source, output)

    def _build_tile_passes(
        self, source: Shape, target: SamplingGrid, ratio: Fraction
    ) -> tuple[list[Stage], Resampling]:
        passes: list[Stage] = []
        for scale in self._select_tile_scales(ratio):
            rows, columns = (self._create_tiling(axis, source[axis], scale) for axis in (0, 1))
            passes.append(TilePass(self.spec, (rows, columns)))
            source = rows.output_length, columns.output_length
            target = target[0].scale_source(scale), target[1].scale_source(scale)
        return passes, Resampling(source, target)

    def _select_tile_scales(self, ratio: Fraction) -> tuple[Fraction, ...]:
        spec, trained_scales = self.spec, self._get_trained_scales()
        if not spec.is_continuous:
            step = Fraction(spec.output_step, spec.tile_size)
            # Tiles must begin on whole output pixels.
            step *= (step * spec.tile_size / STRIDES_PER_TILE[self.tiling]).denominator
            if self.direct and not self.limits.fixed_scale:
                return (math.ceil(ratio / step) * step,)
            if any(scale % step for scale in trained_scales):
                raise InputError(
                    f"tiling {self.tiling!r} needs a model trained at multiples of x{step}, "
                    f"got scales {spec.scales}"
                )
        return _select_scale_chain(trained_scales, ratio)

    def _create_tiling(self, axis: int, length: int, scale: Fraction) -> Tiling:
        spec = self.spec
        if spec.is_continuous:
            sizes = self.limits.min_shape[axis], self.limits.max_shape[axis], self.tile_size
            return create_backbone_tiling(spec, length, scale, *sizes)
        stride = spec.tile_size // STRIDES_PER_TILE[self.tiling]
        return Tiling(length, spec.tile_size, stride, scale, margin=spec.tile_size // 4)


def _append_resampling(passes: list[Stage], resampling: Resampling) -> list[Stage]:
    return passes if all(grid.is_identity for grid in resampling.grids) else [*passes, resampling]


def _split_downsampling(length: int, target: AxisGrid) -> tuple[AxisGrid, AxisGrid]:
    """Return the downsampling grid, and `target` relative to its output."""
    if target.step > 1:
        return target, AxisGrid.identity(target.length)
    return AxisGrid.identity(length), target


def _count_passes(ratio: Fraction, max_scale: Fraction) -> int:
    count = 1
    while max_scale**count < ratio:
        count += 1
    return count


def _split_local_pass(
    length: int, target: AxisGrid, min_scale: Fraction, max_scale: Fraction, later_passes: int
) -> tuple[AxisGrid, AxisGrid]:
    """Return one pass's grid, and `target` relative to that pass's output.

    Early passes use nearly the minimum scale, which keeps intermediate images small.
    """
    required_scale = 1 / target.step / max_scale**later_passes
    if later_passes == 0 and required_scale >= min_scale:
        return target, AxisGrid.identity(target.length)
    if required_scale > 1 and later_passes:
        required_scale = max(required_scale, min(MIN_EARLY_SCALE, max_scale))
    grid = AxisGrid.from_lengths(length, math.ceil(length * max(required_scale, min_scale)))
    return grid, target.scale_source(1 / grid.step)


def _select_scale_chain(trained_scales: list[Fraction], ratio: Fraction) -> tuple[Fraction, ...]:
    """Return the fewest scales with the minimum product >= `ratio`, ascending to save tiles."""
    chains = combinations_with_replacement(trained_scales, _count_passes(ratio, trained_scales[-1]))
    return min((chain for chain in chains if math.prod(chain) >= ratio), key=math.prod)
