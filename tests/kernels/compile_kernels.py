"""Compiles every launch configuration for one architecture, and prints its properties as JSON.

It runs in its own process, because the interpreter must be off when the kernels are imported.
"""

import ast
import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.jit import create_function_from_signature

from aris_kernels import Axis, Positions
from aris_kernels.affine import Affine
from aris_kernels.attention import backward
from aris_kernels.attention import kernel as attention
from aris_kernels.block_output import kernel as block_output
from aris_kernels.channel_gate import kernel as channel_gate
from aris_kernels.conv3x3 import kernel as conv3x3
from aris_kernels.cubic import kernel as cubic
from aris_kernels.differences import kernel as differences
from aris_kernels.fold import kernel as fold
from aris_kernels.fourier import kernel as fourier
from aris_kernels.linear import kernel as linear
from aris_kernels.local_attention import kernel as local
from aris_kernels.local_decoder import kernel as decoder
from aris_kernels.local_decoder.reference import create_test_weights
from aris_kernels.local_ensemble import kernel as ensemble
from aris_kernels.norm import kernel as norm
from aris_kernels.norm_linear import kernel as norm_linear
from aris_kernels.reconstruction import kernel as reconstruction
from aris_kernels.selfcheck import move_inputs
from aris_kernels.window_attention import kernel as windows

CPU = torch.device("cpu")


def generate_attention_launches(dtype):
    # The largest head of each set of configurations; 96 is also the released model's.
    for head_size, keys in product((96, attention.MAX_HEAD_SIZE), (256, 250)):
        query, key = (torch.empty(2, 6, count, head_size, dtype=dtype) for count in (100, keys))
        yield f"head {head_size}, {keys} keys", attention.describe_launch(query, key, key)


def generate_fused_local_launches(dtype):
    def allocate(*shape):
        return torch.empty(shape, dtype=dtype)

    axes, images = (Axis.from_lengths(8, 16),) * 2, torch.empty(1, 3, 8, 8, dtype=torch.uint8)
    yield "uint8", differences.describe_launch(images, 8.0, dtype, with_range=True)
    for width in (64, 32):
        for inputs, outputs, activation, residual in [
            (16, width, "none", None),
            (width, width, "relu", None),
            (width, width, "none", allocate(1, 8, 8, width)),
            (width, 16, "none", None),
        ]:
            label = f"{inputs} to {outputs}, {activation if residual is None else 'residual'}"
            tensors = allocate(1, 8, 8, inputs), allocate(outputs, inputs, 3, 3)
            yield label, conv3x3.describe_launch(*tensors, activation, residual)
        weights = move_inputs(
            create_test_weights(dtype, width, width // 16, 32, 2 * width), CPU, dtype
        )
        for launch in decoder.describe_launches(allocate(1, 8, 8, width), axes, *weights):
            yield f"{width} channels", launch
    flag, chroma_range = torch.zeros((), dtype=torch.int32), torch.empty(1, 8, 8)
    inputs = flag, allocate(1, 8, 8, 16), chroma_range, images, axes, (0, 0), 0.125
    yield "uint8", reconstruction.describe_launch(images, *inputs, clamp=True)


def generate_ensemble_launches(dtype):
    inputs = ensemble.create_test_inputs(dtype, (1, 8, 8, 256), (16, 16), 3)
    yield "LIIF", ensemble.describe_launch(*ensemble.move_test_inputs(inputs, CPU, dtype))


def generate_fused_block_launches(dtype):
    inputs = block_output.create_test_inputs(dtype, (2, 8, 8), (180, 192, 192, 368), True)
    hidden_states, *_, weights = inputs = move_inputs(inputs, CPU, dtype)
    yield "HAT", block_output.describe_launch(*inputs)
    qkv = Affine(hidden_states.new_empty(576, 192), hidden_states.new_empty(576))
    yield "HAT", norm_linear.describe_launch(hidden_states, weights.norm, qkv)
    inputs = move_inputs(
        channel_gate.create_test_inputs(dtype, (2, 8, 8), (64, 192, 16)), CPU, dtype
    )
    yield "HAT", channel_gate.describe_launch(*inputs, 0.01)


def generate_custom_op_launches(dtype):
    yield from generate_attention_launches(dtype)

    def allocate(*shape):
        return torch.empty(shape, dtype=dtype)

    for size in (96, 256):
        tensor = allocate(2, 6, 100, size)
        for launch in backward.describe_launches(*[tensor] * 5, torch.empty(2, 6, 100)):
            yield f"backward, head {size}", launch
    yield "encoding", fourier.describe_launch(16, 144, dtype, CPU)
    for weight, activation in [
        ((2304, 576), "relu"),
        ((368, 192), "gelu"),
        ((64, 64, 3, 3), "none"),
        ((12, 64, 3, 3), "none"),
    ]:
        source, result = allocate(2, 8, 8, weight[1]), allocate(2, 8, 8, weight[0])
        yield (
            str(weight),
            linear.describe_launch(
                source, allocate(*weight), allocate(weight[0]), activation, result
            ),
        )
    hidden_states = allocate(2, 48, 48, 192)
    yield (
        "gated",
        norm.describe_launch(
            hidden_states, hidden_states, allocate(2, 1, 1, 192), allocate(180), allocate(180)
        ),
    )
    yield (
        "alone",
        norm.describe_launch(allocate(2, 9, 576), None, None, allocate(576), allocate(576)),
    )
    for window_size, key_window_size, shift in [(16, 16, 8), (16, 24, 0), (8, 8, 4)]:
        bias = allocate((window_size + key_window_size - 1) ** 2, 6)
        yield (
            f"window {window_size}, {key_window_size}",
            windows.describe_launch(
                allocate(2, 48, 48, 576), bias, window_size, key_window_size, shift
            ),
        )
    yield "fold", fold.describe_launch(allocate(2, 9, 9, 576), allocate(2, 48, 48, 64), 3, 3, 96)
    if dtype == torch.float32:
        axis = Positions.from_lengths(4, 8)[:2]
        yield (
            "cubic",
            cubic.describe_launch(allocate(1, 3, 8, 8), allocate(1, 3, 4, 4), *axis, *axis),
        )
    inputs = local.create_test_inputs(dtype, (1, 8, 8, 64), (16, 16), heads=4, hidden=32)
    yield "bundled", local.describe_launch(*move_inputs(inputs, CPU, dtype))


def compile_launch(launch, target):
    """Specialize as a real launch does: alignment determines pipelining, and so shared memory."""
    kernel, backend = launch.kernel, make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    settings = launch.get_settings()
    bound = bind(launch.output, *launch.arguments, **settings)
    options, *source = kernel._pack_args(backend, settings, *bound)
    return triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))


def get_resource_usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return {name.lower(): int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", usage)}


def describe_result(launch, architecture):
    compiled = compile_launch(launch, GPUTarget("cuda", architecture, 32))
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "strides": [
            type_name for name, type_name in compiled.src.signature.items() if "stride" in name
        ],
        "shared": compiled.metadata.shared,
        "mma": "mma.sync" in ptx,
        "wgmma": "wgmma.mma_async" in ptx,
        **get_resource_usage(compiled.asm["cubin"]),
    }


def reject_uncarried_variables():
    """Triton carries a variable through a loop only if the first iteration changes its value.

    Otherwise the compiled kernel ignores the assignment in every iteration, unlike the interpreter.
    """
    find_carries = CodeGenerator._find_carries

    def find_and_check_carries(generator, loop, live_values, ignore=frozenset()):
        carries = find_carries(generator, loop, live_values, ignore)
        for statement in ast.walk(loop):
            if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Name):
                for name in {ast.unparse(target) for target in statement.targets}:
                    assert name not in live_values or name in carries[0], f"{name} is not carried"
        return carries

    CodeGenerator._find_carries = find_and_check_carries


def main(architecture, *dtype_names):
    reject_uncarried_variables()
    # The fused kernels compile in the precision that `auto` gives their models.
    groups = [
        (generate_fused_local_launches, torch.float16),
        (generate_ensemble_launches, torch.float16),
        (generate_fused_block_launches, torch.bfloat16),
    ]
    groups += [(generate_custom_op_launches, getattr(torch, name)) for name in dtype_names]
    for create_launches, dtype in groups:
        for label, launch in create_launches(dtype):
            configs = launch.configs.get(90 if architecture == 90 else 80, ())
            for variant in [launch.with_config(config) for config in configs] or [launch]:
                row = {"dtype": str(dtype), "label": label} | describe_result(variant, architecture)
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
