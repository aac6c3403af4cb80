"""Progress, logging, validation and checkpointing, which run on rank 0."""

from pathlib import Path
from statistics import fmean
from typing import Self

from tqdm import tqdm

from aris_deploy.evaluation.protocol import Pixels, compute_mean_psnr
from aris_deploy.models.checkpoint import save_network
from aris_deploy.runtime.backends.pytorch import TorchBackend
from aris_deploy.runtime.backends.selection import BackendConfig
from aris_deploy.runtime.upscaler import Upscaler
from aris_deploy.system.imports import import_optional
from aris_deploy.training.recipe import TrainingConfig
from aris_deploy.training.state import TrainingState

STATE_FILE, LATEST_MODEL_FILE, BEST_MODEL_FILE = "state.pt", "model.safetensors", "best.safetensors"
LOG_EVERY = 50
# Validation uses a center crop of each image to bound its run time.
VALIDATION_CROP_SIZE = 384


def _is_due(step: int, recipe: TrainingConfig, *intervals: int) -> bool:
    return step == recipe.steps or any(step % interval == 0 for interval in intervals)


def is_log_step(step: int, recipe: TrainingConfig) -> bool:
    """Return whether the losses are read after `step` steps, as they are before each checkpoint."""
    return _is_due(step, recipe, LOG_EVERY, recipe.validate_every, recipe.save_every)


class TrainingLogger:
    def __init__(
        self,
        recipe: TrainingConfig,
        state: TrainingState,
        validation: list[Pixels],
        backend_config: BackendConfig,
    ) -> None:
        self._recipe, self._state, self._backend_config = recipe, state, backend_config
        self._validation = [_crop_center(image) for image in validation]
        self._output_directory = Path(recipe.output)
        tensorboard = import_optional("torch.utils.tensorboard", "train", "training")
        # purge_step discards the events that a killed run logged after its last checkpoint.
        self._writer = tensorboard.SummaryWriter(
            self._output_directory / "logs", purge_step=state.step + 1
        )
        self._progress = tqdm(initial=state.step, total=recipe.steps, unit="step", disable=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._progress.close()
        self._writer.close()

    def record_step(self, losses: dict[str, float] | None) -> None:
        """Advance by one step. With the mean `losses`, log, and validate and save if it is due."""
        self._progress.update()
        if losses is None:
            return
        step, recipe = self._state.step, self._recipe
        for name, mean in losses.items():
            self._writer.add_scalar(f"loss/{name}", mean, step)
        rate = recipe.rate * recipe.get_learning_rate_factor(step - 1)
        self._writer.add_scalar("rate", rate, step)
        self._progress.set_postfix(losses, refresh=False)
        if _is_due(step, recipe, recipe.validate_every):
            self._run_validation()
        if _is_due(step, recipe, recipe.validate_every, recipe.save_every):
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        state = self._state
        # The state is saved first, so that a killed run never has a model without a state, and
        # last, so that a finished run never has a stale model.
        if not (self._output_directory / STATE_FILE).exists():
            state.save(self._output_directory / STATE_FILE)
        save_network(state.network, self._output_directory / LATEST_MODEL_FILE)
        state.save(self._output_directory / STATE_FILE)
        self._writer.flush()
        if self._progress.disable:
            print(f"step {state.step} of {self._recipe.steps}: saved", flush=True)

    def _run_validation(self) -> None:
        state, trained_scales = self._state, self._recipe.scales
        upscaler = Upscaler(TorchBackend(state.network, self._backend_config))
        scales = sorted(
            {*(scale for scale in (2, 4) if scale < trained_scales[-1]), trained_scales[-1]}
        )
        scores = {scale: compute_mean_psnr(upscaler, self._validation, scale) for scale in scales}
        for scale, score in scores.items():
            self._writer.add_scalar(f"validation/x{scale:g}", score, state.step)
        summary = ", ".join(f"x{scale:g} {score:.2f} dB" for scale, score in scores.items())
        tqdm.write(f"step {state.step}: validation {summary}")
        if fmean(scores.values()) > state.best_score:
            state.best_score = fmean(scores.values())
            save_network(state.network, self._output_directory / BEST_MODEL_FILE)


def _crop_center(image: Pixels) -> Pixels:
    top, left = (max(length - VALIDATION_CROP_SIZE, 0) // 2 for length in image.shape[:2])
    return image[top : top + VALIDATION_CROP_SIZE, left : left + VALIDATION_CROP_SIZE]
