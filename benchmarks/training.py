"""Training steps of the bundled models' presets, with sampling and both optimizers."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from aris_deploy.images.sample import draw_sample
from aris_deploy.training.loop import open_run
from aris_deploy.training.recipe import TrainingConfig, read_recipe
from benchmarks.bench import Bench, Method


def create_methods(bench: Bench, recipe: TrainingConfig, stack: ExitStack) -> dict[str, Method]:
    step_count = bench.select_size(1, 1, 20)

    def prepare() -> Callable[[], Any]:
        run = stack.enter_context(open_run(recipe))
        run.store.load_shard(0)

        def run_steps() -> float:
            for _ in range(step_count):
                run.runner.run_step()
            return run.runner.pop_mean_losses()["pair"]

        return run_steps

    def check(loss: float) -> tuple[bool, str]:
        return math.isfinite(loss), f"loss {loss:.3f}"

    return {"ours": Method(prepare, check, notes={"crops": step_count * recipe.batch})}


def run(bench: Bench) -> None:
    (data := bench.scratch / "images").mkdir()
    for index in range(2):
        draw_sample((600, 520)).save(data / f"{index}.png")
    settings = {"data": str(data), "output": str(bench.scratch / "run"), "generated_count": 1}
    settings |= {
        "device": str(bench.device),
        **bench.select_size(
            {"side": 8, "batch": 1}, {"side": 32, "batch": 12}, {"side": 64, "batch": 32}
        ),
    }
    for preset in bench.select_size(["fast"], ["default", "fast"]):
        recipe = read_recipe(preset, settings)
        labels = {"case": preset, "input": f"{recipe.side}x{recipe.side}"}
        with ExitStack() as stack:
            bench.run_case(labels, partial(create_methods, bench, recipe, stack), seconds=5)
