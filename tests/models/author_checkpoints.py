"""Tiny checkpoints in other projects' layouts.

`author_outputs.npz` holds, per case, the names and shapes of a state dict of the authors' code, and
what that code computes from `create_weights` and `create_input`.
"""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch

OUTPUTS_PATH = Path(__file__).with_name("author_outputs.npz")


def create_input():
    return torch.from_numpy(np.random.RandomState(0).rand(1, 3, 8, 12).astype(np.float32))


def create_weights(shapes):
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if "_mean." in name:
            mean = np.array([0.45, 0.44, 0.4]) * (255 if "add" in name else -255)
            values = mean if len(shape) == 1 else np.eye(3).reshape(shape)
        elif len(shape) > 1:
            values = 0.8 * noise / math.prod(shape[-3:] if len(shape) > 2 else shape[1:]) ** 0.5
        else:
            values = 0.1 * noise + name.endswith(("weight", "running_var"))
        weights[name] = torch.tensor(values, dtype=torch.float32)
    return weights


def write_checkpoint(case, path):
    """Write the checkpoint of `case`, and return the authors' outputs."""
    with np.load(OUTPUTS_PATH) as stored:
        layout = json.loads(stored[f"{case}/layout"].item())
        outputs = [stored[key] for key in stored if key.startswith(f"{case}/output")]
    weights = create_weights(layout["shapes"])
    torch.save({"model": layout["spec"] | {"sd": weights}} if layout["spec"] else weights, path)
    return [torch.from_numpy(output) for output in outputs]
