"""Training settings from a preset, a TOML file and flags. This module does not import torch."""

import math
import tomllib
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec

from aris_deploy.core.errors import InputError
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.models.registry import FAMILIES

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
POSITIVE_SETTINGS = (
    *("side", "batch", "crop_candidates", "generated_count"),
    *("steps", "validate_every", "save_every"),
)
PATH_SETTINGS = ("data", "output", "validation", "model")
# For each field type, the type that msgspec validates and its description. `int | float` keeps an
# integer as it is, where `float` would convert it.
VALUE_TYPES: dict[Any, tuple[Any, str]] = {
    str: (str, "a string"),
    bool: (bool, "a boolean"),
    int: (int, "an integer"),
    float: (int | float, "a number"),
    tuple[float, ...]: (tuple[int | float, ...], "a list of numbers"),
    dict[str, Any]: (dict[str, Any], "a table"),
}


def _define_setting(default: Any, help_text: str, can_change_on_resume: bool = False) -> Any:
    """Return a dataclass field with its CLI help, and whether a resumed run may change it."""
    return field(
        default_factory=lambda: copy(default),
        metadata={"help": help_text, "can_change_on_resume": can_change_on_resume},
    )


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of a run. Each field is a recipe key, a CLI flag and a key in `state.pt`."""

    data: str = _define_setting("", "the directory of training images", True)
    output: str = _define_setting("", "the directory for models, state and logs", True)
    validation: str = _define_setting("", "a directory (default: every 25th training image)", True)

    backbone: str = _define_setting(
        "", "a x2 checkpoint, a registered name, conv, hat or swinir", True
    )
    backbone_settings: dict[str, Any] = _define_setting({}, "a named backbone's sizes")  # noqa: RUF009
    plugin: str = _define_setting("local", "local or global")
    plugin_settings: dict[str, Any] = _define_setting({}, "the plugin's sizes")  # noqa: RUF009
    model: str = _define_setting("", "an ARIS model to fine-tune, instead of a backbone", True)
    freeze_backbone: bool = _define_setting(False, "train only the plugin")
    poses: int = _define_setting(1, "tie conv backbone filters: 4 rotations, or 8 with reflections")

    pair_scales: tuple[float, ...] = _define_setting((2, 3, 4), "scales with ground-truth targets")
    down_scales: tuple[float, ...] = _define_setting((), "scales trained by down-consistency")
    up_scales: tuple[float, ...] = _define_setting((), "scales trained by up-consistency")
    distance: str = _define_setting("l1", "the loss function: l1, or rms (weighted toward luma)")
    side: int = _define_setting(48, "the side length of an input crop, in pixels")
    batch: int = _define_setting(8, "crops per step, over all processes")
    crop_candidates: int = _define_setting(1, "use the most detailed of this many random crops")
    integer_share: float = _define_setting(0.0, "the fraction of scales rounded to an integer")
    color_share: float = _define_setting(0.0, "the fraction of crops with permuted or gray colors")
    generated_share: float = _define_setting(0.0, "the fraction of crops from synthetic images")
    generated_count: int = _define_setting(40, "the number of synthetic images of each kind")
    ramp_share: float = _define_setting(0.0, "the fraction of linear ramps, for the conv backbone")
    dither_share: float = _define_setting(
        0.0, "the fraction of dithered crops, with bicubic targets"
    )
    kernel_share: float = _define_setting(0.0, "the fraction of crops with a random kernel")
    nearest_share: float = _define_setting(0.0, "the fraction of crops with the nearest kernel")
    noise_share: float = _define_setting(0.0, "the fraction of inputs with Gaussian noise")
    noise_sigma: float = _define_setting(10.0, "the noise's maximum standard deviation, of 255")
    jpeg_share: float = _define_setting(0.0, "the fraction of inputs compressed as JPEG")
    jpeg_quality: tuple[float, ...] = _define_setting((30, 98), "the minimum and maximum quality")
    data_gib: float = _define_setting(4.0, "device memory for images; the rest streams", True)
    seed: int = _define_setting(0, "the seed for weight initialization and sampling")

    steps: int = _define_setting(10_000, "the total number of optimizer steps", True)
    rate: float = _define_setting(1e-4, "Adam's learning rate")
    betas: tuple[float, ...] = _define_setting((0.9, 0.999), "Adam's decay rates")
    muon_rate: float = _define_setting(
        0.0, "Muon's learning rate for hidden weights; 0 disables it"
    )
    weight_decay: float = _define_setting(0.0, "Muon's weight decay")
    warm_up: int = _define_setting(0, "the number of learning rate warmup steps")
    halve_at: tuple[float, ...] = _define_setting((), "run fractions at which learning rates halve")
    decay_share: float = _define_setting(0.0, "the final fraction of steps, with linear decay to 0")

    device: str = _define_setting("auto", "cpu, cuda or cuda:N", True)
    precision: str = _define_setting("auto", "fp32, bf16 or fp16; the weights stay in fp32", True)
    backend: str = _define_setting("torch", "reference, torch or triton", True)
    validate_every: int = _define_setting(5000, "steps between validations", True)
    save_every: int = _define_setting(500, "steps between checkpoints", True)

    def __post_init__(self) -> None:
        for name in ("data", "output"):
            if not getattr(self, name):
                raise InputError(f"{name} must be set to a directory")
        if not self.backbone and not self.model:
            raise InputError("either backbone or model must be set")
        if self.backbone and self.model:
            raise InputError(
                "backbone and model are mutually exclusive, "
                f"got backbone={self.backbone!r} and model={self.model!r}"
            )
        if self.plugin not in FAMILIES:
            raise InputError(f"plugin must be {' or '.join(FAMILIES)}, got {self.plugin!r}")
        if self.distance not in ("l1", "rms"):
            raise InputError(f"distance must be l1 or rms, got {self.distance!r}")
        if self.poses not in (1, 4, 8):
            raise InputError(f"poses must be 1, 4 or 8, got {self.poses}")
        if not self.pair_scales:
            raise InputError(f"pair_scales must contain at least one scale, got {self.pair_scales}")
        if len(self.betas) != 2:
            raise InputError(f"betas must contain 2 values, got {self.betas}")
        if max(self.betas) >= 1:
            raise InputError(f"betas values must be below 1, got {self.betas}")
        if len(quality := self.jpeg_quality) != 2 or not 1 <= quality[0] <= quality[1] <= 100:
            raise InputError(f"jpeg_quality must be 2 ascending values in 1..100, got {quality}")
        for name in (entry.name for entry in fields(self) if entry.name.endswith("_share")):
            if (value := getattr(self, name)) > 1:
                raise InputError(f"{name} must be at most 1, got {value}")
        if max(self.halve_at, default=0) > 1:
            raise InputError(f"halve_at values must be at most 1, got {self.halve_at}")
        for name in POSITIVE_SETTINGS:
            if (value := getattr(self, name)) < 1:
                raise InputError(f"{name} must be at least 1, got {value}")

    @property
    def scales(self) -> tuple[float, ...]:
        return tuple(sorted({*self.pair_scales, *self.down_scales, *self.up_scales}))

    @property
    def max_crop_length(self) -> int:
        return math.ceil(self.side * max(self.pair_scales))

    def get_learning_rate_factor(self, step: int) -> float:
        """Return the learning rate multiplier at `step`, from warmup, decay and halving."""
        warmup_factor = (step + 1) / max(self.warm_up, 1)
        decay_factor = (1 - step / self.steps) / self.decay_share if self.decay_share else 1
        halving_count = sum(step >= fraction * self.steps for fraction in self.halve_at)
        return min(warmup_factor, decay_factor, 1) / 2**halving_count

    def get_fixed_settings(self) -> dict[str, Any]:
        """Return the settings that must not change when a run is resumed."""
        fixed_names = (
            entry.name for entry in fields(self) if not entry.metadata["can_change_on_resume"]
        )
        return {name: getattr(self, name) for name in fixed_names}


def get_default_fixed_settings() -> dict[str, Any]:
    return TrainingConfig(data=".", output=".", backbone="conv").get_fixed_settings()


def read_recipe(source: str, overrides: Mapping[str, Any] | None = None) -> TrainingConfig:
    """Return the validated settings of a preset or a TOML file.

    Args:
        source: A preset name or a file path. A file may extend a preset with the key `preset`,
            and its relative paths are resolved against its own directory.
        overrides: Settings that take precedence over those of the file and the preset.

    Raises:
        InputError: If `source` is unreadable, or a setting is unknown or invalid.
    """
    provided = dict(overrides or {})
    file_settings = {"preset": source} if source in PRESETS else _read_settings(Path(source))
    if "model" in provided:
        file_settings.pop("backbone", None)
    settings = _apply_preset(file_settings | provided, source)
    field_types = {entry.name: entry.type for entry in fields(TrainingConfig)}
    if unknown := sorted(settings.keys() - field_types.keys()):
        raise InputError(f"{source}: unknown setting {unknown[0]!r}")
    return TrainingConfig(
        **{
            name: _validate_setting(name, value, field_types[name])
            for name, value in settings.items()
        }
    )


def _apply_preset(settings: dict[str, Any], source: str) -> dict[str, Any]:
    """Return `settings` on top of those of the preset that they name, if any."""
    if (name := settings.pop("preset", None)) is None:
        return settings
    if str(name) not in PRESETS:
        raise InputError(f"{source}: preset must be one of {', '.join(PRESETS)}, got {name!r}")
    preset = _apply_preset(_read_settings(PRESETS[name]), source)
    replaced = {"model"} if "backbone" in settings else set()
    if "model" in settings:
        replaced |= {"backbone", "backbone_settings"}
    return {key: value for key, value in preset.items() if key not in replaced} | settings


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{path} is neither a file nor one of {', '.join(PRESETS)}") from None
    except ValueError as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}") from error
    for name, value in settings.items():
        # Relative paths are resolved against the file's directory.
        if isinstance(value, str) and value:
            resolved_path = path.parent / Path(value).expanduser()
            is_path = name in PATH_SETTINGS and not (name == "model" and value in BUNDLED_MODELS)
            if is_path or (name == "backbone" and resolved_path.is_file()):
                settings[name] = str(resolved_path)
    return settings


def _validate_setting(name: str, value: Any, field_type: Any) -> Any:
    """Return `value`, with a list as a tuple, after checking its type and range."""
    value_type, description = VALUE_TYPES[field_type]
    type_error = InputError(f"{name} must be {description}, got {value!r}")
    if isinstance(value, set | frozenset):  # msgspec would convert it in arbitrary order
        raise type_error
    try:
        value = msgspec.convert(value, value_type)
    except msgspec.ValidationError as error:
        raise type_error from error
    for item in value if isinstance(value, tuple) else (value,):
        if isinstance(item, int | float) and not 0 <= item < math.inf:
            raise InputError(f"{name} must be finite and at least 0, got {item!r}")
    return value
