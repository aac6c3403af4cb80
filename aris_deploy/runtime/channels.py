"""Conversion between an image's channels and the network's RGB planes.

Gray is replicated to three channels, and alpha becomes a second, gray image. The colors of
transparent pixels must not cause fringes. Downsampling is linear, so it uses premultiplied alpha.
A network is nonlinear, and unpremultiplying its output would tint edges, so upsampling instead
bleeds visible colors into transparent pixels.
"""

from dataclasses import dataclass

from aris_deploy.core.resampling import Array, Namespace, get_device_kwargs

# Upsampling extends the support of alpha by about three pixels, well within this radius.
BLEED_RADIUS = 8
BLEED_FALLOFF = 0.25
# At about this alpha, half of a pixel's color comes from its neighbors.
BLEED_ALPHA = 1 / 256
EPSILON = 1e-30


@dataclass(frozen=True)
class ChannelConverter:
    count: int
    max_value: int
    downsampling: bool
    is_alpha_separate: bool = False  # the last channel is data, which does not weight the colors

    @property
    def has_alpha(self) -> bool:
        return self.count in (2, 4)

    @property
    def has_transparency(self) -> bool:
        return self.has_alpha and not self.is_alpha_separate

    @property
    def planes(self) -> int:
        return 1 + self.has_alpha

    @property
    def margin(self) -> int:
        """The radius of the neighborhood that `to_planes` reads."""
        return BLEED_RADIUS if self.has_transparency and not self.downsampling else 0

    def to_planes(self, xp: Namespace, pixels: Array) -> Array:
        """Convert float32 NHWC in 0..max_value to (planes * N, 3, H, W), the colors first."""
        frame_count = len(pixels)
        shape = (self.planes * frame_count, 3, *pixels.shape[1:3])
        planes = xp.empty(shape, dtype=pixels.dtype, **get_device_kwargs(pixels))
        channels, colors = xp.moveaxis(pixels, -1, 1), planes[:frame_count]
        colors[...] = channels[:, : self.count - self.has_alpha]
        if self.has_alpha:
            planes[frame_count:] = channels[:, -1:]
        planes /= self.max_value
        if self.has_transparency:
            alpha = xp.clip(planes[frame_count:, :1], 0, 1)
            colors *= alpha
            if not self.downsampling:
                bleed_weight = (1 - alpha) * BLEED_ALPHA
                colors += bleed_weight * _sum_neighborhood(colors)
                colors /= alpha + bleed_weight * _sum_neighborhood(alpha) + EPSILON
        return planes

    def from_planes(self, xp: Namespace, planes: Array) -> Array:
        """Convert to NHWC in 0..max_value, rounded unless `max_value` is 1."""
        frame_count = len(planes) // self.planes
        channels = planes[:frame_count]
        if self.count < 3:
            channels = xp.mean(channels, axis=1)[:, None]
        if self.has_alpha:
            alpha = xp.mean(planes[frame_count:], axis=1)[:, None]
            if self.downsampling and self.has_transparency:
                channels /= xp.clip(alpha, EPSILON, None)
            channels = xp.concatenate([channels, alpha], axis=1)
        xp.clip(channels, 0, 1, out=channels)
        if self.max_value > 1:
            channels *= self.max_value
            xp.round(channels, out=channels)
        return xp.moveaxis(channels, 1, -1)


def _sum_neighborhood(maps: Array) -> Array:
    """Return sums over a square neighborhood, with weights that decay exponentially."""
    for _axis in range(2):
        total = maps * 1
        for distance in range(1, BLEED_RADIUS + 1):
            total[..., distance:] += BLEED_FALLOFF**distance * maps[..., :-distance]
            total[..., :-distance] += BLEED_FALLOFF**distance * maps[..., distance:]
        maps = total.swapaxes(-1, -2)
    return maps
