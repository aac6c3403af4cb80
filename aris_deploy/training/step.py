"""One optimizer step, from sampling the batch to updating the weights."""

from collections import Counter

import numpy as np
import torch

from aris_deploy.training.data import CropSampler
from aris_deploy.training.losses import LOSS_NAMES, LossModule
from aris_deploy.training.scale_sampling import ScaleSample, ScaleSampler
from aris_deploy.training.state import TrainingState

# Steps that compile, choose cuDNN's algorithms and create the optimizers' state before a capture.
EAGER_STEP_COUNT = 3


class StepRunner:
    """Runs steps without waiting for the device."""

    def __init__(
        self,
        state: TrainingState,
        loss_module: LossModule,
        samplers: tuple[ScaleSampler, CropSampler],
        seed: int,
        use_cuda_graph: bool,
    ) -> None:
        """With `use_cuda_graph`, the steps with a scale per crop replay one graph."""
        self._state, self._loss_module, self._seed = state, loss_module, seed
        self._scale_sampler, self._crop_sampler = samplers
        self._use_cuda_graph, self._eager_step_count = use_cuda_graph, 0
        self._graph: torch.cuda.CUDAGraph | None = None
        device = next(state.network.parameters()).device
        self._loss_sums = torch.zeros(len(LOSS_NAMES), device=device)
        self._loss_counts: Counter[str] = Counter()

    def run_step(self) -> None:
        """Run the next step, which depends only on the state, the seed and the step's number."""
        step = self._state.step
        scale_sample = self._scale_sampler.sample(np.random.default_rng([self._seed, step, 0]))
        is_ready = self._use_cuda_graph and self._eager_step_count >= EAGER_STEP_COUNT
        if scale_sample is None and is_ready and self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                self._compute_step(None)
        torch.manual_seed(int(np.random.SeedSequence([self._seed, step]).generate_state(1)[0]))
        self._state.set_learning_rates()
        if scale_sample is None and self._graph:
            self._graph.replay()
            self._loss_counts["pair"] += 1
        else:
            self._loss_counts.update(self._compute_step(scale_sample))
            self._eager_step_count += scale_sample is None
        self._state.step += 1

    def pop_mean_losses(self) -> dict[str, float]:
        """Wait for the device, and return each loss's mean since the last call."""
        sums = dict(zip(LOSS_NAMES, self._loss_sums.tolist(), strict=True))
        means = {name: sums[name] / count for name, count in self._loss_counts.items()}
        self._loss_sums.zero_()
        self._loss_counts.clear()
        return means

    def _compute_step(self, scale_sample: ScaleSample | None) -> list[str]:
        batch = self._crop_sampler.sample_batch(scale_sample.target if scale_sample else None)
        if scale_sample:
            losses = self._loss_module(batch.inputs, batch.targets, scale_sample)
        else:
            losses = {"pair": self._loss_module.compute_window_loss(batch)}
        self._state.step_optimizers(torch.stack(list(losses.values())).sum())
        for name, loss in losses.items():
            self._loss_sums[LOSS_NAMES.index(name)].add_(loss.detach())
        return list(losses)
