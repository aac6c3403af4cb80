"""Sampling of each step's scale and of the losses that apply at it."""

from dataclasses import dataclass

from numpy.random import Generator

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape
from aris_deploy.models.config import ModelConfig
from aris_deploy.training.recipe import TrainingConfig


@dataclass(frozen=True)
class ScaleSample:
    target: Shape  # of the high-resolution crop from which the input is downsampled
    output: Shape  # equal to `target`, unless a consistency loss applies
    down: bool = False
    up: bool = False


class ScaleSampler:
    """Samples the listed scales for the global plugin, and the range between for the local one."""

    def __init__(self, recipe: TrainingConfig, config: ModelConfig) -> None:
        self._recipe, self._is_continuous = recipe, config.spec.is_continuous
        self._unpaired_scales = sorted({*recipe.down_scales, *recipe.up_scales})
        for scale in self._unpaired_scales:
            name = "down_scales" if scale in recipe.down_scales else "up_scales"
            if scale <= max(recipe.pair_scales):
                raise InputError(
                    f"{name} value {scale:g} must exceed "
                    f"max(pair_scales)={max(recipe.pair_scales):g}"
                )
            if not self._get_paired_factors(scale):
                raise InputError(
                    f"{name} value {scale:g} must equal the product of two "
                    f"pair_scales {recipe.pair_scales}, one of them an integer"
                )
        input_step = config.spec.input_step
        fixed_size = config.spec.fixed_input_size
        if fixed_size not in (None, recipe.side):
            raise InputError(f"side must be {fixed_size} for this model, got {recipe.side}")
        if recipe.side % input_step:
            raise InputError(
                f"side must be a multiple of {input_step} for this model, got {recipe.side}"
            )

    def sample(self, rng: Generator) -> ScaleSample | None:
        """Return one step's shapes and losses, or None if each crop draws its own pair scale."""
        recipe, crop_size = self._recipe, self._recipe.side
        index = rng.integers(len(recipe.pair_scales) + len(self._unpaired_scales))
        if index < len(recipe.pair_scales):
            shape = (round(crop_size * recipe.pair_scales[index]),) * 2
            return None if self._is_continuous else ScaleSample(shape, shape)

        listed_scale = scale = self._unpaired_scales[index - len(recipe.pair_scales)]
        if self._is_continuous:
            scale = rng.uniform(
                max(other for other in recipe.scales if other < listed_scale), listed_scale
            )
        factor = int(
            rng.choice(self._get_paired_factors(scale) or self._get_paired_factors(listed_scale))
        )
        target, output = crop_size * factor, round(crop_size * scale / factor) * factor
        losses = listed_scale in recipe.down_scales, listed_scale in recipe.up_scales
        return ScaleSample((target, target), (output, output), *losses)

    def _get_paired_factors(self, scale: float) -> list[int]:
        """Return the paper's k: each integer pair scale for which scale / k is a pair scale."""
        scales = self._recipe.pair_scales

        def is_paired(factor: float) -> bool:
            return min(scales) <= factor <= max(scales) if self._is_continuous else factor in scales

        return [k for k in range(2, int(max(scales)) + 1) if is_paired(k) and is_paired(scale / k)]
