"""LIIF on EDSR-baseline at x4, beside the paper's formulation: `python -m benchmarks.liif`."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import aris_deploy
from aris_deploy.diagnosis.parity import compare_images
from aris_deploy.images.sample import draw_sample_planes
from aris_deploy.models.backbones.config import EdsrConfig
from aris_deploy.models.checkpoint import save_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.implicit.config import ImplicitConfig
from aris_deploy.models.network import convert_network
from aris_deploy.models.seeded import create_seeded_network
from aris_deploy.runtime.backends.selection import DTYPES
from aris_kernels import REFERENCE_OPS
from benchmarks.bench import Bench, Method
from benchmarks.report import RESULTS

SCALE = 4
LIIF = ModelConfig(EdsrConfig(tail_scale=1), ImplicitConfig(), (1, 30))
TINY_LIIF = ModelConfig(EdsrConfig(8, 1, tail_scale=1), ImplicitConfig(width=16), (1, 30))
# The authors decode 30,000 queries at once. On a GPU, more spare the baseline its launches.
QUERIES_PER_CALL = {"cpu": 30_000, "cuda": 2**18}


def create_baseline(network: Any, compiles: bool) -> Callable[[Tensor], Tensor]:
    """Return LIIF as its paper states it: the whole MLP on each neighbor's unfolded features."""
    backbone, decoder = network.backbone, network.plugin
    first_weight = torch.cat([decoder.projection.weight.flatten(1), decoder.position.T], 1)

    def encode(images: Tensor) -> Tensor:
        features = backbone.encode(images, REFERENCE_OPS).permute(0, 3, 1, 2)
        return F.unfold(features, 3, padding=1)[0].T.contiguous()

    def decode(unfolded: Tensor, centers: Tensor, shape: Tensor) -> Tensor:
        floor, total = centers.floor(), centers.new_zeros(())
        cells = torch.full_like(centers, 2 / SCALE)
        for row, column in product(range(2), repeat=2):
            corner = torch.stack([floor[:, 0] + row, floor[:, 1] + column], 1)
            pixel = torch.minimum(corner.clamp(min=0), shape - 1)
            features = unfolded[pixel[:, 0].long() * shape[1].long() + pixel[:, 1].long()]
            positions = torch.cat([2 * (centers - pixel), cells], 1).to(features.dtype)
            inputs = torch.cat([features, positions], 1)
            hidden = F.linear(inputs, first_weight, decoder.projection.bias).relu()
            for layer in decoder.hidden:
                hidden = layer(hidden, REFERENCE_OPS)
            area = (1 - (centers - corner).abs()).prod(1, keepdim=True)
            total = total + decoder.output(hidden, REFERENCE_OPS) * area
        return total

    wrap: Any = partial(torch.compile, fullgraph=True, dynamic=False) if compiles else lambda f: f
    run_encoder, run_decoder = wrap(encode), wrap(decode)

    @torch.no_grad()
    def upscale(images: Tensor) -> Tensor:
        shape, device = images.shape[2:], images.device
        axes = ((torch.arange(size * SCALE, device=device) + 0.5) / SCALE - 0.5 for size in shape)
        centers, unfolded = torch.cartesian_prod(*axes), run_encoder(images)
        # Equal pieces compile once.
        pieces = centers.chunk(1 << (len(centers) // QUERIES_PER_CALL[device.type]).bit_length())
        lengths = torch.tensor(shape, dtype=torch.float32, device=device)
        pixels = torch.cat([run_decoder(unfolded, piece, lengths) for piece in pieces])
        return backbone.convert_to_images(pixels.view(1, shape[0] * SCALE, -1, 3)).clamp(0, 1)

    return upscale


def create_methods(bench: Bench, size: tuple[int, int]) -> dict[str, Method]:
    """Seeded weights run as fast as trained ones."""
    network = create_seeded_network(TINY_LIIF if bench.tiny else LIIF)
    for block in network.backbone.get_submodule("blocks").children():
        block.get_parameter("second.weight").mul_(0.1)  # keeps the features near 1, as trained
    network.get_parameter("plugin.output.weight").mul_(0.25)
    network.get_parameter("plugin.output.bias").fill_(0.5)
    save_network(network, path := bench.scratch / "liif.safetensors")
    load = partial(aris_deploy.load, path, device=str(bench.device))
    precision = load().backend.precision
    images = torch.from_numpy(draw_sample_planes(size))[None].to(bench.device)
    corner_size = 8
    box = 0, 0, corner_size, corner_size
    expected = load(backend="reference")(images, SCALE, box=box).cpu()

    def check(result: Tensor) -> tuple[bool, str]:
        corner = result[..., : corner_size * SCALE, : corner_size * SCALE]
        return compare_images(np.asarray(corner.cpu()), expected, precision)

    def prepare_ours(backend: str) -> Callable[[], Any]:
        return partial(load(backend=backend), images, SCALE)

    def prepare_baseline(compiles: bool) -> Callable[[], Any]:
        converted = convert_network(network, bench.device, DTYPES[precision])
        return partial(create_baseline(converted, compiles), images)

    preparations = {"ours": partial(prepare_ours, "auto")}
    if bench.on_gpu:
        preparations["ours, without the kernel"] = partial(prepare_ours, "torch")
    preparations["paper's form, eager"] = partial(prepare_baseline, False)
    if not bench.tiny:
        preparations["paper's form, torch.compile"] = partial(prepare_baseline, True)
    notes = {"megapixels": size[0] * size[1] * SCALE**2 / 1e6, "precision": precision}
    return {name: Method(prepare, check, notes=notes) for name, prepare in preparations.items()}


def run(bench: Bench) -> None:
    size = bench.select_size((12, 8), (96, 64), (480, 270))
    labels = {"case": "LIIF", "input": "{}x{}".format(*size), "scale": SCALE}
    bench.run_case(labels, partial(create_methods, bench, size), seconds=5, min_runs=5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    run(Bench("liif", parser.parse_args().device, False, 600, RESULTS, None))
