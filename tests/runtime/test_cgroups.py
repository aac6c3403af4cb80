"""Container memory limits, on mock cgroup file systems."""

import pytest

import aris_deploy
from aris_deploy.system import cgroups
from aris_deploy.system.memory import get_free_host_memory
from support import create_image, load

MIB = 2**20


def create_v2_files(limit, used=300 * MIB):
    stat = f"anon {used - 100 * MIB}\nactive_file {40 * MIB}\ninactive_file {60 * MIB}\n"
    return {"memory.max": f"{limit}\n", "memory.current": f"{used}\n", "memory.stat": stat}


def create_v1_files(limit):
    return {
        "memory.limit_in_bytes": f"{limit}\n",
        "memory.usage_in_bytes": f"{300 * MIB}\n",
        "memory.stat": f"inactive_file 0\ntotal_active_file 0\ntotal_inactive_file {100 * MIB}\n",
    }


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_find_limited_groups", cgroups._find_limited_groups.__wrapped__)

    def write(membership, groups):
        cgroups.MEMBERSHIP.write_text(membership)
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / group / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("membership", "groups"),
    [
        ("0::/\n", {"": create_v2_files(256 * MIB)}),
        ("0::/pod/a:b\n", {"pod": create_v2_files(256 * MIB), "pod/a:b": create_v2_files("max")}),
        ("0::/pod/a\n", {"pod": create_v2_files(512 * MIB), "pod/a": create_v2_files(256 * MIB)}),
        (
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
            {"memory": create_v1_files(256 * MIB)},
        ),
    ],
    ids=["own", "inherited", "lowest", "version 1"],
)
def test_free_memory_is_cgroup_limit_minus_usage(write_cgroups, membership, groups):
    write_cgroups(membership, groups)
    assert get_free_host_memory() == 56 * MIB


def test_remaining_memory_without_limit_is_unlimited(write_cgroups):
    assert cgroups.get_remaining_memory() == cgroups.UNLIMITED
    write_cgroups(
        "4:memory:/\n0::/a\n",
        {"memory": create_v1_files(2**63 - 4096), "a": create_v2_files("max")},
    )
    assert cgroups.get_remaining_memory() == cgroups.UNLIMITED


@pytest.mark.slow
def test_result_above_cgroup_limit_raises(write_cgroups):
    write_cgroups("0::/\n", {"": create_v2_files(400 * MIB)})
    with pytest.raises(aris_deploy.OutOfMemoryError, match="only 200MiB is free"):
        load(device="cpu")(create_image(100, 100), 100)
