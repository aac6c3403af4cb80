"""Compiles a CPU kernel, and runs its tasks on PyTorch's threads."""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from aris_kernels.cpu.language import (
    ELEMENT_TYPES,
    FLOAT,
    INDEX,
    INT32,
    POINTER,
    Builder,
    Pointer,
    Value,
)

# The float32 values in a vector register, and in a cache line.
LANES = 16 if torch.cpu.get_capabilities().get("avx512_f") else 8
CACHE_LINE = 16
TORCH_LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else "libtorch_cpu.so"
# The flush-to-zero and denormals-are-zero bits of the MXCSR register.
FLUSH_SUBNORMALS = 0x8040

_compile_lock = threading.Lock()


def launch(
    kernel: Callable[..., None],
    task_count: int,
    scratch_size: int,
    *arguments: Tensor | int,
    **constants: Any,
) -> None:
    """Run `kernel(builder, task, scratch, *arguments, **constants)` for each task.

    Args:
        kernel: It receives a tensor as a `Pointer`, and an integer as a `Value`.
        task_count: Each thread takes the next task when it is free.
        scratch_size: The float32 elements of each thread's uninitialized `scratch`.
        *arguments: Tensors on the CPU, and integers.
        **constants: The kernel is compiled for each set of these, and of the tensors' dtypes.
    """
    for argument in arguments:
        if isinstance(argument, Tensor) and not (
            argument.is_cpu and argument.dtype in ELEMENT_TYPES
        ):
            raise TypeError(f"a CPU kernel cannot read {argument.dtype} on {argument.device}")
    dtypes = tuple(getattr(argument, "dtype", None) for argument in arguments)
    with _compile_lock:
        _, address = _compile_kernel(kernel, dtypes, tuple(constants.items()))
    thread_count = min(torch.get_num_threads(), task_count)
    scratch_size = round_up(scratch_size, CACHE_LINE)
    scratch = torch.empty(thread_count, scratch_size, dtype=torch.float32, device="cpu")
    words = [
        value.data_ptr() if isinstance(value, Tensor) else value
        for value in (0, task_count, scratch, scratch_size, *arguments)
    ]
    if _load_parallel_for()(0, thread_count, 1, address, (ctypes.c_int64 * len(words))(*words)):
        raise RuntimeError(f"torch_parallel_for failed to run {kernel.__name__}")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@cache
def _load_parallel_for() -> Any:
    """From PyTorch's stable C API. A second thread pool would compete with its spinning threads."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / TORCH_LIBRARY))
    function = library.torch_parallel_for
    function.argtypes = *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p
    return function


def _emit_module(
    kernel: Callable[..., None], dtypes: tuple[torch.dtype | None, ...], constants: dict[str, Any]
) -> ir.Module:
    """The function `run` takes a range of threads, and the words that `launch` writes."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX, INDEX, POINTER]), "run")
    emitter = ir.IRBuilder(function.append_basic_block())
    builder = Builder(emitter)
    thread, words = Value(builder, function.args[0]), Pointer(builder, function.args[2], INDEX)

    def load_pointer(index: int, element: Any) -> Pointer:
        return Pointer(builder, emitter.load((words + index).handle, typ=POINTER), element)

    task_count, scratch = words[1], load_pointer(2, FLOAT) + thread * words[3]
    arguments = [
        words[index] if dtype is None else load_pointer(index, ELEMENT_TYPES[dtype])
        for index, dtype in enumerate(dtypes, 4)
    ]
    restore_float_mode = _emit_subnormal_flushing(builder)
    header = emitter.append_basic_block()
    emitter.branch(header)
    emitter.position_at_end(header)
    task = Value(builder, emitter.atomic_rmw("add", words.handle, INDEX(1), "monotonic"))
    with builder.run_if(task >= task_count):
        restore_float_mode()
        emitter.ret_void()
    kernel(builder, task, scratch, *arguments, **constants)
    emitter.branch(header)
    return module


def _emit_subnormal_flushing(builder: Builder) -> Callable[[], object]:
    """Return the function that emits the restoration of the thread's previous mode.

    In a flat region, Winograd's rounding errors shrink with each layer until they are subnormal,
    and Intel processors then compute several times more slowly.
    """
    emitter, void = builder.emitter, ir.VoidType()
    previous, flushing = emitter.alloca(INT32), emitter.alloca(INT32)
    builder.call_intrinsic("llvm.x86.sse.stmxcsr", void, [previous])
    emitter.store(emitter.or_(emitter.load(previous), INT32(FLUSH_SUBNORMALS)), flushing)
    builder.call_intrinsic("llvm.x86.sse.ldmxcsr", void, [flushing])
    return lambda: builder.call_intrinsic("llvm.x86.sse.ldmxcsr", void, [previous])


@cache
def _compile_kernel(
    kernel: Callable[..., None],
    dtypes: tuple[torch.dtype | None, ...],
    constants: tuple[tuple[str, Any], ...],
) -> tuple[Any, int]:
    """Return the engine that owns the machine code, and the code's address."""
    from llvmlite import binding  # loads LLVM, which a run on a GPU does not need

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
    )
    source = str(_emit_module(kernel, dtypes, dict(constants)))
    module = binding.parse_assembly(source, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The kernels are vectorized and unrolled as written, so the full pipeline only costs time.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    options = binding.create_pipeline_tuning_options()
    passes.run(module, binding.create_pass_builder(machine, options))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, engine.get_function_address("run")
