"""The loss of a machine, on a Ray cluster of local processes."""

import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from aris_deploy import BackendError
from aris_deploy.batch import cluster
from aris_deploy.batch.jobs import Job
from aris_deploy.batch.steps import JobResult


@pytest.fixture
def ray_cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    # Keeps every address on the loopback interface, here and in the nodes' processes.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)

    node = {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}, "include_dashboard": False}
    # As in `run_on_ray`: that server would query cloud metadata addresses.
    with patch("ray._private.node.Node.start_api_server"):
        machines = Cluster(initialize_head=True, head_node_args=node | {"num_cpus": 0})
        try:
            nodes = [machines.add_node(num_cpus=1, **node) for _ in range(2)]
            ray.init(machines.address, _node_ip_address="127.0.0.1")
            yield (
                ray,
                {node.node_id: lambda node=node: machines.remove_node(node) for node in nodes},
            )
        finally:
            ray.shutdown()
            machines.shutdown()


@pytest.mark.slow
def test_jobs_of_lost_machine_run_elsewhere_until_none_is_left(ray_cluster, tmp_path, monkeypatch):
    ray, node_removers = ray_cluster

    @ray.remote(num_cpus=1)
    class Worker:
        def signal_ready(self):
            pass

        def run(self, job):
            if job.source.name == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if job.source.name == "blocked" and not job.output.exists():
                (temporary := job.output.with_suffix(".new")).write_text(
                    ray.get_runtime_context().get_node_id()
                )
                temporary.rename(job.output)
                time.sleep(600)
            return JobResult(job)

    def distribute(*names):
        actors, jobs = [], [Job(Path(name), tmp_path / name) for name in names]

        def create_actor():
            actors.append(Worker.remote())
            return actors[-1]

        yield from cluster.distribute_jobs(ray, create_actor, 2, jobs)
        for actor in actors:
            ray.kill(actor)

    results = distribute("blocked", "first")
    assert next(results).job.source.name == "first"
    deadline = time.monotonic() + 60
    while not (tmp_path / "blocked").exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    node_removers.pop((tmp_path / "blocked").read_text())()
    assert [(result.job.source.name, result.error) for result in results] == [("blocked", None)]

    errors = {result.job.source.name: result.error for result in distribute("crash", "second")}
    assert "the Ray worker failed" in errors["crash"]
    assert errors["second"] is None

    node_removers.popitem()[1]()
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT", 1)
    with pytest.raises(BackendError, match="1 of 1 files remain"):
        list(distribute("third"))
