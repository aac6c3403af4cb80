"""The training loop, for one process or for several under torchrun."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import distributed

from aris_deploy.core.errors import InputError, NonFiniteError
from aris_deploy.evaluation.protocol import Pixels, read_rgb
from aris_deploy.images.discovery import find_image_files
from aris_deploy.models.network_base import Network
from aris_deploy.runtime.backends.selection import (
    DTYPES,
    BackendConfig,
    inspect_hardware,
    select_backend,
)
from aris_deploy.system.memory import reuse_host_memory
from aris_deploy.training.data import CropSampler, split_for_validation
from aris_deploy.training.losses import LossModule
from aris_deploy.training.monitor import LATEST_MODEL_FILE, STATE_FILE, TrainingLogger, is_log_step
from aris_deploy.training.randomness import BatchRandom
from aris_deploy.training.recipe import TrainingConfig
from aris_deploy.training.scale_sampling import ScaleSampler
from aris_deploy.training.start import create_initial_network
from aris_deploy.training.state import TrainingState
from aris_deploy.training.step import StepRunner
from aris_deploy.training.store import ImageStore
from aris_kernels import FUSED_OPS, REFERENCE_OPS, WINOGRAD, triton_operations


class Run(NamedTuple):
    state: TrainingState
    store: ImageStore
    runner: StepRunner
    validation: list[Pixels]
    backend_config: BackendConfig
    rank: int


def train(recipe: TrainingConfig) -> Network:
    """Train to `recipe.steps`, resuming from the state in `recipe.output` if there is one.

    Args:
        recipe: The settings, usually from `read_recipe`. The directory `recipe.output` receives
            `model.safetensors`, `best.safetensors`, `state.pt` and TensorBoard logs.

    Returns:
        The network after the last step, on the training device.

    Raises:
        InputError: If the settings or data are invalid, or differ from those of the resumed run.
        NonFiniteError: If the loss is NaN or infinite.
    """
    with open_run(recipe) as run, ExitStack() as stack:
        state, training_logger = run.state, None
        if run.rank == 0:
            training_logger = stack.enter_context(
                TrainingLogger(recipe, state, run.validation, run.backend_config)
            )
        while state.step < recipe.steps:
            run.store.load_shard(state.step)
            run.runner.run_step()
            losses = run.runner.pop_mean_losses() if is_log_step(state.step, recipe) else None
            if losses and not (math.isfinite(sum(losses.values())) and state.has_finite_weights()):
                raise NonFiniteError(
                    f"the loss or a weight is not finite by step {state.step} "
                    f"in {run.backend_config.precision}: the last checkpoint is intact"
                )
            if training_logger:
                training_logger.record_step(losses)
    return state.network


@contextmanager
def open_run(recipe: TrainingConfig) -> Iterator[Run]:
    """Check the settings and the data, and create or restore the state. Nothing is written."""
    output_directory, device = Path(recipe.output), recipe.device
    state_path = output_directory / STATE_FILE
    if (output_directory / LATEST_MODEL_FILE).exists() and not state_path.exists():
        raise InputError(
            f"output {output_directory} contains {LATEST_MODEL_FILE} but no {STATE_FILE} "
            "to resume from: choose another output"
        )
    if "LOCAL_RANK" in os.environ and device in ("auto", "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    hardware = inspect_hardware(device)
    if hardware.device.type == "mps":
        raise InputError("training runs on cpu or cuda, got device mps")
    torch.manual_seed(recipe.seed)
    network = create_initial_network(recipe)
    scale_sampler = ScaleSampler(recipe, network.config)
    backend_config = select_backend(recipe.backend, recipe.precision, hardware, network.config)
    if recipe.precision == "auto" and backend_config.precision == "fp16" and hardware.fast_bf16:
        backend_config = replace(backend_config, precision="bf16")  # bf16 needs no loss scaling

    paths = find_image_files(Path(recipe.data))
    if recipe.validation:
        validation_paths = find_image_files(Path(recipe.validation))
    else:
        paths, validation_paths = split_for_validation(paths)
    validation = list(map(read_rgb, validation_paths))

    with ExitStack() as stack:
        stack.enter_context(_use_device(backend_config.device))
        rank, world_size = stack.enter_context(_join_process_group(backend_config.device))
        if recipe.batch % world_size:
            raise InputError(
                f"batch must be a multiple of the process count {world_size}, got {recipe.batch}"
            )
        store = ImageStore(paths, recipe, backend_config.device)
        network.to(backend_config.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        state = TrainingState(network, recipe, backend_config.precision == "fp16", store.checksum)
        if state_path.exists():
            state.restore(state_path)
        spec, on_gpu = network.config.spec, backend_config.device.type == "cuda"
        random = BatchRandom(recipe.batch, backend_config.device, rank, world_size)
        runner = StepRunner(
            state,
            _create_loss_module(network, backend_config, recipe.distance),
            (scale_sampler, CropSampler(store, recipe, spec, random)),
            recipe.seed,
            use_cuda_graph=on_gpu and not spec.has_external_layers,
        )
        yield Run(state, store, runner, validation, backend_config, rank)


@contextmanager
def _use_device(device: torch.device) -> Iterator[None]:
    """On CUDA, use a stream that can be captured, and let cuDNN time its algorithms."""
    if device.type != "cuda":
        reuse_host_memory()
        yield
        return
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled
        torch.cuda.synchronize(device)


@contextmanager
def _join_process_group(device: torch.device) -> Iterator[tuple[int, int]]:
    """Yield this process's rank and the world size."""
    if "WORLD_SIZE" not in os.environ:
        yield 0, 1
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield distributed.get_rank(), distributed.get_world_size()
    finally:
        distributed.destroy_process_group()


def _create_loss_module(
    network: Network, backend_config: BackendConfig, loss_name: str
) -> LossModule:
    backend, precision = backend_config.backend, backend_config.precision
    torch_ops = WINOGRAD if backend_config.onednn and precision == "fp32" else FUSED_OPS
    ops_by_backend = {"reference": REFERENCE_OPS, "torch": torch_ops}
    ops = triton_operations() if backend == "triton" else ops_by_backend[backend]
    device = backend_config.device
    # torch.compile generates Triton kernels, which need compute capability 8.0.
    compiled = (
        backend != "reference"
        and device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    return LossModule(network, ops, DTYPES[precision], loss_name, compiled)
