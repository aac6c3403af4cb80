"""The mutable state of a run, and its serialization for resuming."""

import json
import math
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from aris_deploy.core.errors import CheckpointError, InputError, get_first_line
from aris_deploy.models.backbones.equivariance import EquivarianceConstraint
from aris_deploy.models.network_base import Network
from aris_deploy.system.atomic import write_atomically
from aris_deploy.training.muon import Muon
from aris_deploy.training.recipe import TrainingConfig, get_default_fixed_settings

FORMAT_VERSION = 1
# Muon applies to hidden layers, not to embedding tables or to layers on pixels or offsets.
NON_HIDDEN_PATTERNS = ("offset_", "position", "embed.")
MIN_HIDDEN_WIDTH = 16


def _is_hidden(name: str, weight: nn.Parameter) -> bool:
    is_wide = weight.ndim > 1 and min(weight.shape[:2]) >= MIN_HIDDEN_WIDTH
    return is_wide and not any(pattern in name for pattern in NON_HIDDEN_PATTERNS)


def _average_gradients(network: Network) -> None:
    gradients = [weight.grad for weight in network.parameters() if weight.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / distributed.get_world_size()
    distributed.all_reduce(flat)
    parts = flat.split([gradient.numel() for gradient in gradients])
    torch._foreach_copy_(gradients, list(map(torch.Tensor.view_as, parts, gradients)))


class TrainingState:
    def __init__(
        self, network: Network, recipe: TrainingConfig, use_loss_scaling: bool, data_checksum: int
    ) -> None:
        """`use_loss_scaling` prevents fp16 gradient underflow. Resuming checks `data_checksum`."""
        self.network, self.step, self.best_score = network, 0, -math.inf
        self._recipe = recipe
        identity = recipe.get_fixed_settings() | {
            "pictures": data_checksum,
            **network.config.to_architecture(),
        }
        self._identity = json.loads(json.dumps(identity))

        trainable = {
            name: parameter
            for name, parameter in network.named_parameters()
            if parameter.requires_grad
        }
        hidden_weights = [
            trainable.pop(name)
            for name in list(trainable)
            if recipe.muon_rate and _is_hidden(name, trainable[name])
        ]
        device, betas = next(network.parameters()).device, (recipe.betas[0], recipe.betas[1])
        self._equivariance = EquivarianceConstraint(network.backbone, recipe.poses)
        # A CUDA graph reads a learning rate that is a tensor at each replay.
        create_rate = partial(torch.zeros, (), device=device)
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(
                trainable.values(),
                create_rate(),
                betas,
                fused=True,
                capturable=device.type == "cuda",
            )
        ]
        if hidden_weights:
            self.optimizers.append(Muon(hidden_weights, create_rate(), recipe.weight_decay))
        self.scaler = torch.GradScaler(device.type, enabled=use_loss_scaling)

    def set_learning_rates(self) -> None:
        factor, rates = (
            self._recipe.get_learning_rate_factor(self.step),
            (self._recipe.rate, self._recipe.muon_rate),
        )
        for optimizer, rate in zip(self.optimizers, rates, strict=False):
            optimizer.param_groups[0]["lr"].fill_(rate * factor)

    def step_optimizers(self, loss: torch.Tensor) -> None:
        """Backpropagate `loss` and update the weights, without waiting for the device."""
        self.network.zero_grad()
        self.scaler.scale(loss).backward()
        if distributed.is_initialized():
            _average_gradients(self.network)
        self._equivariance.tie_gradients()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

    def has_finite_weights(self) -> bool:
        return bool(nn.utils.get_total_norm(list(self.network.parameters())).isfinite())

    def save(self, path: Path) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "identity": self._identity,
            "step": self.step,
            "best_score": self.best_score,
            "weights": self.network.state_dict(),
            "optimisers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
        }
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(content, file)

    def restore(self, path: Path) -> None:
        """Load the state at `path`, or raise InputError if its settings or data differ."""
        try:
            content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise CheckpointError(f"{path} is corrupt: {get_first_line(error)}") from error
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format_version {version}, expected {FORMAT_VERSION}: "
                "upgrade aris-deploy"
            )
        # A setting that is newer than the state had its default value.
        defaults = json.loads(json.dumps(get_default_fixed_settings()))
        for name, value in (defaults | content["identity"]).items():
            if self._identity[name] != value:
                raise InputError(
                    f"the run in {path.parent} differs in `{name}` (stored {value}, "
                    f"got {self._identity[name]}): choose another output"
                )
        self.step, self.best_score = content["step"], content["best_score"]
        self.network.load_state_dict(content["weights"])
        for optimizer, optimizer_state in zip(self.optimizers, content["optimisers"], strict=True):
            # The hyperparameters follow from the recipe and the device.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state["state"]})
        if content["scaler"]:
            self.scaler.load_state_dict(content["scaler"])
