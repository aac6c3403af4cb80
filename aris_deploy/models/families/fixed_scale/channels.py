"""Running a network of 1, 3 or 4 channels on RGB, in any array library."""

from collections.abc import Callable

from aris_deploy.core.errors import CheckpointError
from aris_deploy.core.resampling import Array, Namespace


def check_channels(input_count: int, output_count: int) -> None:
    if not {input_count, output_count} <= {1, 3, 4}:
        raise CheckpointError(
            f"has {input_count} input and {output_count} output channels: each must be 1, 3 or 4"
        )


def run_on_rgb(
    xp: Namespace, network: Callable[[Array], Array], images: Array, channels: tuple[int, int]
) -> Array:
    """Map (batch, 3, height, width) to RGB through a network of (input, output) `channels`."""
    if channels == (1, 1):
        return xp.concatenate([network(images[:, index, None]) for index in range(3)], axis=1)
    if channels[0] == 1:
        images = images.mean(1)[:, None]
    elif channels[0] == 4:
        images = xp.concatenate([images, xp.ones_like(images[:, :1])], axis=1)
    pixels = network(images)
    return xp.concatenate([pixels] * 3, axis=1) if channels[1] == 1 else pixels[:, :3]
