"""The conv backbone and local plugin in fused kernels, with I/O in the image's dtype."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from aris_deploy.core.geometry import Region, SamplingGrid, to_slice
from aris_deploy.models.backbones.conv import ConvBackbone
from aris_deploy.models.families.local.network import LocalNetwork
from aris_deploy.models.network import convert_network
from aris_deploy.models.positions import get_axis
from aris_deploy.models.regions import split_region
from aris_deploy.models.spec import Implementation
from aris_kernels import Axis, Operations

# Takes an output, the detail, the output's positions on the images and the detail's first pixel.
Reconstruct = Callable[[Tensor, Tensor, tuple[Axis, Axis], tuple[int, int]], object]


class FusedLocalNetwork(ABC):
    """Runs a `LocalNetwork` that has no `fusion_obstacle`. It has no gradients."""

    implementation: Implementation
    float_image_dtype: torch.dtype | None = None
    _ops: Operations

    def __init__(self, network: LocalNetwork, device: torch.device, dtype: torch.dtype) -> None:
        converted = convert_network(network, device, dtype)
        assert isinstance(converted, LocalNetwork)
        assert isinstance(converted.backbone, ConvBackbone)
        self.network, self._backbone = converted, converted.backbone
        self._chroma_limit = network.config.backbone.chroma_limit
        self._non_finite = torch.zeros((), dtype=torch.int32, device=device)

    @abstractmethod
    def _read_images(self, images: Tensor, clamp: bool) -> tuple[Tensor, Reconstruct]:
        """Return the stem's input, and the function that adds detail to these images."""

    @abstractmethod
    def _decode(self, features: Tensor, axes: tuple[Axis, Axis]) -> Tensor:
        """Run the plugin at the query positions of `axes`."""

    def _encode(self, differences: Tensor) -> Tensor:
        return self._backbone.encode_differences(differences, self._ops)

    def render(
        self,
        images: Tensor,
        output: Tensor,
        grids: SamplingGrid,
        region: Region,
        chunk: int,
        clamp: bool,
    ) -> Tensor:
        """Write `LocalNetwork.forward`'s result into `output`, and return it.

        Args:
            images: (batch, 1 or 3, height, width) in any image dtype, with any strides.
            output: (batch, 1 or 3, rows, columns), likewise.
            grids: Where the output pixels lie on `images`.
            region: The rows and columns to render.
            chunk: The maximum number of queries to decode at once, per image.
            clamp: Whether to clamp to the dtype's value range.
        """
        differences, reconstruct = self._read_images(images, clamp)
        features = self._encode(differences)
        del differences
        for subregion in split_region(region, chunk):
            rows, columns = map(self.network.locate_queries, grids, subregion)
            query_axes = (
                get_axis(rows.axis_grid, rows.span),
                get_axis(columns.axis_grid, columns.span),
            )
            detail = self._backbone.to_pixels(self._decode(features, query_axes), self._ops)
            reconstruct(
                output[
                    ...,
                    to_slice(subregion[0], region[0].start),
                    to_slice(subregion[1], region[1].start),
                ],
                detail,
                (get_axis(grids[0], subregion[0]), get_axis(grids[1], subregion[1])),
                (rows.crop.start, columns.crop.start),
            )
        return output

    def pop_non_finite(self) -> bool:
        """Wait for the device, and return whether a result since the last call was not finite."""
        if is_set := bool(self._non_finite):
            self._non_finite.zero_()
        return is_set
