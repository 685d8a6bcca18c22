"""The default number of CPUs and amount of memory: the least of every limit on this process."""

import functools
import os
import subprocess
import sys

import pytest

from nbcluster import system
from nbcluster.node import cgroups, hardware
from nbcluster.protocol.amounts import UNIT
from tests.support.hosts import need_namespaces

V1 = "4:memory:/jobs/7\n2:cpu,cpuacct:/jobs/7\n1:name=systemd:/\n"
V2 = "0::/jobs/7\n"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(groups, files)` makes this a machine of forty cores, with these control group files."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(system, "allowed_cores", lambda: list(range(40)))
    for name in ("cpu_quota", "memory_limits"):
        monkeypatch.setattr(cgroups, name, functools.partial(getattr(cgroups, name), str(tmp_path)))

    def write(groups, files):
        for path, text in {
            "proc/self/cgroup": groups,
            **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
        }.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n" if path.startswith("sys") else text)

    return write


@pytest.mark.parametrize(
    ("groups", "files", "slurm", "cpus"),
    [
        ("", {}, {}, 40),
        (V2, {"jobs/7/cpu.max": "max 100000"}, {}, 40),
        (V2, {"jobs/7/cpu.max": "400000 100000"}, {}, 4),
        (V2, {"jobs/7/cpu.max": "800000 100000", "jobs/cpu.max": "150000 50000"}, {}, 3),
        (V2, {"cpu.max": "250000 100000"}, {}, 2),
        (V2, {"cpu.max": "50000 100000"}, {}, 1),
        (V2, {"cpu.max": "6400000 100000"}, {}, 40),
        (V1, v1_quota("cpu,cpuacct/jobs/7", -1), {}, 40),
        (V1, v1_quota("cpu,cpuacct/jobs/7", 600000), {}, 6),
        (V1, v1_quota("cpu", 200000), {}, 2),
        (V1 + V2, {**v1_quota("cpu/jobs", 700000), "unified/jobs/7/cpu.max": "500000 100000"}, {}, 5),
        (V2, {"cpu.max": "800000 100000"}, {"SLURM_CPUS_ON_NODE": "6"}, 6),
        (V2, {"cpu.max": "200000 100000"}, {"SLURM_CPUS_ON_NODE": "6"}, 2),
        ("", {}, {"SLURM_CPUS_ON_NODE": "6", "SLURM_CPUS_PER_TASK": "3"}, 3),
    ],
)
def test_default_cpus(machine, monkeypatch, groups, files, slurm, cpus):
    machine(groups, files)
    monkeypatch.setattr("psutil.cpu_percent", lambda **_: [0.0] * 40)
    for name, text in slurm.items():
        monkeypatch.setenv(name, text)
    assert hardware.divide_cpus(0, (), 1) == [(cpus * UNIT, tuple(range(cpus)))]


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        (V2, {"jobs/7/memory.max": "max"}, None),
        (V2, {"jobs/7/memory.max": 3000, "jobs/memory.max": 2000}, 2000),
        (V1, {"memory/jobs/7/memory.limit_in_bytes": 2**63 - 4096}, None),
        (V1, {"memory/memory.limit_in_bytes": 5000}, 5000),
    ],
)
def test_default_memory(machine, groups, files, limit):
    machine(groups, files)
    assert hardware.memory_limits().get("cgroup limit") == limit


def test_cached_files_do_not_count_as_memory_in_use(tmp_path):
    (tmp_path / "memory.current").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 300\ninactive_file 400\nactive_file 200\nshmem 100\n")
    assert cgroups.memory_in_use(str(tmp_path)) == 400


def test_nodes_on_one_machine_share_cores_only_if_they_must(machine):
    assert [cores for _, cores in hardware.divide_cpus(0, (4, 5, 6, 7, 8), 2)] == [(4, 5, 6), (7, 8)]
    assert hardware.divide_cpus(3 * UNIT, (4, 5), 2) == [(3 * UNIT, (4, 5))] * 2
    with pytest.raises(ValueError, match="core 40, but this process may use only 0-39"):
        hardware.divide_cpus(0, (39, 40), 1)


def test_the_least_busy_cores_are_taken(machine, monkeypatch):
    monkeypatch.setattr("psutil.cpu_percent", lambda **_: [5.0 if n in (7, 30) else 90.0 for n in range(40)])
    assert hardware.divide_cpus(2 * UNIT, (), 1) == [(2 * UNIT, (7, 30))]


def test_a_claim_that_another_node_wins_sends_this_one_elsewhere(monkeypatch):
    cores = [10_000 * os.getpid() + n for n in range(3)]  # No real node claims these.
    first, second, third = (hardware.CoreClaims() for _ in range(3))
    assert first.take(1, cores) == cores[:1]
    with monkeypatch.context() as patch:
        patch.setattr(system, "core_claims", set)  # It looked before the first had claimed.
        assert second.take(1, cores) == cores[1:2]
    assert third.take(2, cores) == [cores[2], cores[0]]
    first.close()
    second.close()
    assert first.take(1, cores) == cores[1:2]
    first.close()
    third.close()


STARTS_A_NODE = {
    "embedded": "nbc.init(cpus=1); cores = nbc.nodes()[0].cpu_ids",
    "standalone": "node = Service(NodeSettings(cpus=UNIT), '', None); cores = node.settings.cpu_ids",
}


@pytest.mark.skipif(len(system.allowed_cores()) < 2, reason="needs two cores")
@pytest.mark.parametrize("kind", STARTS_A_NODE)
def test_nodes_that_start_together_take_different_cores(run_script, kind):
    """A network namespace hides the claims of whatever else runs on this machine."""
    need_namespaces()
    node = f"""if True:
        import sys, psutil, nbcluster as nbc
        from nbcluster.node.service import Service
        from nbcluster.protocol.amounts import UNIT
        from nbcluster.protocol.settings import NodeSettings
        psutil.cpu_percent = lambda **_: []
        {STARTS_A_NODE[kind]}
        print(*cores, flush=True)
        sys.stdin.read()
    """
    source = f"""
        import subprocess, sys
        from nbcluster import system
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        nodes = [subprocess.Popen([sys.executable, "-c", {node!r}], **pipes) for _ in range(2)]
        print(len({{int(node.stdout.readline()) for node in nodes}}), len(system.core_claims()))
        for node in nodes:
            node.communicate()
        print(len(system.core_claims()))
    """
    assert run_script(source, prefix=["unshare", "--net"]).split() == ["2", "2", "0"]


def test_a_real_affinity_mask_is_the_default():
    core = system.allowed_cores()[-1]
    source = (
        f"import os; os.sched_setaffinity(0, [{core}]); import nbcluster as nbc; "
        "(node,) = nbc.nodes(); print(node.cpus, node.cpu_ids)"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == f"1.0 [{core}]\n"
