import time

import torch

from aris_kernels import Autotuner, set_autotuning


def create_increment_dispatcher(autotuner, calls):
    def slow(tensor):
        calls.append("slow")
        time.sleep(0.2)
        return tensor + 1

    def fast(tensor):
        calls.append("fast")
        return tensor + 1

    return autotuner.create_dispatcher("increment", slow=slow, fast=fast)


def test_autotuner_caches_fastest_implementation_per_shape_on_disk(tmp_path):
    cache_path, calls = tmp_path / "cache/autotuner.jsonl", []
    autotuner = Autotuner(cache_path)
    increment = create_increment_dispatcher(autotuner, calls)
    increment(torch.ones(5, 3))
    assert (calls, cache_path.exists()) == (["slow"], False)

    with set_autotuning(True):
        assert increment(torch.ones(5, 3)).sum() == 30
    with cache_path.open("a") as file:
        file.write('{"truncated')
    calls.clear()
    reloaded = create_increment_dispatcher(Autotuner(cache_path), calls)
    for row_count in (5, 7, 500):
        reloaded(torch.ones(row_count, 3))
    assert calls == ["fast", "fast", "slow"]
