"""Pools over OpenSSH. The laptop takes no incoming connection, as behind a home router."""

import re
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.support import engine_suite
from tests.support.hosts import end
from tests.support.lab import new_lab
from tests.support.sshd import serve_ssh
from tests.support.waiting import named, until

pytestmark = pytest.mark.slow

WHERE = "nbc.on_each_node(lambda: [os.uname().nodename, os.environ.get('GREETING')])"


@pytest.fixture(scope="module")
def _site():
    with new_lab() as lab:
        laptop, *servers = map(lab.network.host, ("laptop", "gpu-a", "gpu-b"))
        laptop.block("tcp flags & (syn | ack) == syn tcp dport != 7700")
        config = serve_ssh(lab, servers)

        def notebook():
            kernel = lab.notebook(laptop)
            kernel.run(f"SSH = dict(ssh_args=['-F', {str(config)!r}], cpus=1)")
            return kernel

        yield SimpleNamespace(
            lab=lab, laptop=laptop, servers=servers, notebook=notebook, kernel=notebook(), config=config
        )


@pytest.fixture
def site(_site):
    _site.kernel.run("nbc.init(local_nodes=0)")
    yield _site
    _site.kernel.run("nbc.shutdown(discard=True)")
    until(lambda: not any(host.cluster_processes() for host in (_site.laptop, *_site.servers)))


def listening(host):
    """The addresses of the cluster's open ports there."""
    ours = [f"pid={process.pid}," for process in host.cluster_processes()]
    lines = host.run("ss", "-Hltnp").splitlines()
    return [line.split()[3].split(":")[0] for line in lines if any(pid in line for pid in ours)]


def test_hosts_become_nodes_and_hand_their_values_over_when_removed(site):
    kernel, (a, b) = site.kernel, site.servers
    assert listening(site.laptop) == []
    setup = """export GREETING="it's $((1 + 1))"  # a comment"""
    assert kernel.get(f"nbc.add_nodes('ssh', hosts=['gpu-a', 'root@gpu-b'], setup={setup!r}, **SSH)") == "ssh"
    assert kernel.get(WHERE) == {"gpu-a": ["gpu-a", "it's 2"], "gpu-b": ["gpu-b", "it's 2"]}
    assert kernel.get("[node.host for node in nbc.nodes()]") == [a.address, b.address]
    assert listening(site.laptop) == ["127.0.0.1"]

    kernel.run("big = nbc.remote(lambda: bytes(20_000_000)).options(node='gpu-a').remote()")
    before = site.laptop.received()
    assert kernel.get("nbc.remote(len).options(node='gpu-b').remote(big).result()") == 20_000_000
    assert site.laptop.received() - before < 5_000_000  # It went straight from node to node.

    kernel.run("only = nbc.remote(lambda: b'b' * 3_000_000).options(node='gpu-b').remote(); nbc.wait([only])")
    kernel.run("nbc.remove_nodes('gpu-b')")
    until(lambda: not b.cluster_processes())
    assert "no such node" in kernel.attempt("nbc.remote(abs).options(node='gpu-b').remote(1).result()").error

    kernel.run(
        "keeper = nbc.remote(type('Keeper', (), {'hi': lambda self: 1})).remote()\n"
        "keeper.hi.remote().result()"
    )
    assert "still has actor 'Keeper'" in kernel.attempt("nbc.remove_nodes('ssh')").error
    kernel.run("nbc.remove_nodes('ssh', force=True)")
    assert a.cluster_processes() == []
    assert kernel.get("[len(nbc.nodes()), only.result().count(b'b'), len(big.result())]") == [0, 3e6, 2e7]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("hosts='off'", "Connection refused"),
        (
            "hosts='gpu-a', python='/no such/python; touch hacked'",
            "/no such/python; touch hacked: No such file",
        ),
        ("hosts='gpu-a', setup='echo no module >&2; false'", "no module\nnbcluster: setup ended with code 1"),
        ("hosts='gpu-a', setup='echo \"unclosed'", "unexpected EOF"),
        ("hosts='gpu-a', cpu_ids=9999", "cpu_ids names core 9999"),
    ],
    ids=["host", "python", "setup", "syntax", "node"],
)
def test_a_host_that_fails_says_why(site, options, words):
    error = site.kernel.attempt(f"nbc.add_nodes('ssh', {options}, **SSH)").error
    assert error.startswith("ClusterError: Pool ssh got no node") and words in error
    assert '"member"' not in error
    assert not (site.servers[0].folder / "hacked").exists()


def test_one_bad_host_does_not_stop_the_others(site):
    cell = site.kernel.run("nbc.add_nodes('ssh', hosts='off,gpu-b', **SSH)")
    site.kernel.until(lambda: "ssh to off ended with code 255" in cell.stderr)
    assert list(site.kernel.get(WHERE)) == ["gpu-b"]


def test_a_host_that_allows_no_tunnel_points_to_listen(site):
    assert (
        "give listen= an address" in site.kernel.attempt("nbc.add_nodes('ssh', hosts='strict', **SSH)").error
    )


def test_with_listen_a_node_needs_no_tunnel(site):
    python = site.servers[0].folder / "my python"
    python.write_text(f'#!/bin/sh\nGREETING=mine exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    listen = f"{site.laptop.address}:7700"
    site.kernel.run(f"nbc.add_nodes('ssh', hosts='strict', python='~/my python', listen={listen!r}, **SSH)")
    assert site.kernel.get(WHERE) == {"strict": ["gpu-a", "mine"]}


@pytest.mark.parametrize("victims", ["ipykernel", "nbcluster.head", "ipykernel|nbcluster.(head|launch)"])
def test_nothing_remote_outlives_a_kill(site, victims):
    kernel, server = site.notebook(), site.servers[0]
    kernel.run("nbc.init(local_nodes=0); nbc.add_nodes('ssh', hosts='gpu-a', **SSH)")
    kernel.run("ref = nbc.remote(lambda: os.system('setsid sleep 4321')).remote()")

    def sleeping():
        return named("sleep", server.processes())

    until(sleeping)
    family = [psutil.Process(kernel.pid), *psutil.Process(kernel.pid).children()]
    end([process for process in family if re.search(victims, " ".join(process.cmdline()))])
    until(lambda: not server.cluster_processes() and not sleeping())
    until(lambda: not named("ssh", site.laptop.processes()))


def test_it_passes_the_tests_of_every_engine(_site):
    options = {"hosts": "gpu-a", "ssh_args": ["-F", str(_site.config)], "cpus": 1, "name": "tested"}
    engine_suite.check(_site.laptop, "ssh", options, f"pgrep -f '[-]F {_site.config}.*gpu-a'")
