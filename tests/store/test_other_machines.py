"""Values and code between machines that share no folder, for a notebook that has only an SSH tunnel."""

import re
from types import SimpleNamespace

import pytest

from tests.support.hosts import end
from tests.support.lab import new_lab
from tests.support.sshd import TUNNEL, open_tunnel, serve_ssh
from tests.support.waiting import until

pytestmark = pytest.mark.slow
GB = 10**9
VALUES = """
import numpy, zlib

@nbc.remote
def make(size):
    data = numpy.arange(size // 8)
    return data, zlib.crc32(data)

@nbc.remote
def check(pair):
    return [nbc.context().node, pair[0].nbytes, zlib.crc32(pair[0]) == pair[1]]
"""


@pytest.fixture(scope="module")
def site():
    with new_lab() as lab:
        laptop, server, a, b = map(lab.network.host, ("laptop", "server", "a", "b"))
        config = serve_ssh(lab, [server])
        laptop.block(f"ip saddr != {server.address}", "tcp sport != 22")
        lab.head(on=server)
        lab.node("a", on=a)
        lab.node("b", on=b)
        (lab.folder / "config.py").write_text("c.NBCluster.fetch_limit = '70MB'")
        env = {
            "NBCLUSTER_CLUSTER": str(lab.copy_of_file(address=TUNNEL)),
            "NBCLUSTER_CONFIG": str(lab.folder / "config.py"),
        }
        tunnel, kernel = open_tunnel(lab, config, laptop), lab.notebook(laptop, env)
        kernel.run(VALUES)
        yield SimpleNamespace(**locals())


def test_a_gigabyte_goes_straight_from_node_to_node(site):
    before = site.server.received(), site.b.received()
    site.kernel.run(f"huge = make.options(node='a').remote({GB})")
    assert site.kernel.get("check.options(node='b').remote(huge).result()", 170) == ["b", GB, True]
    assert site.server.received() - before[0] < GB / 100
    assert site.b.received() - before[1] > GB
    site.kernel.run("del huge")


def test_between_nodes_that_cannot_reach_each_other_a_value_goes_through_the_head(site):
    site.a.block(f"ip saddr {site.b.address}")
    try:
        before = site.server.received()
        code = "check.options(node='a').remote(make.options(node='b').remote(80_000_000)).result()"
        assert site.kernel.get(code) == ["a", 80_000_000, True]
        assert site.server.received() - before > 80_000_000
    finally:
        site.a.heal()


def test_large_values_go_up_and_down_the_tunnel(site):
    kernel = site.kernel
    kernel.run("data, crc = make.remote(40_000_000).result()")
    assert kernel.get("zlib.crc32(data) == crc")
    assert kernel.get("check.options(node='b').remote(nbc.put((data, crc))).result()") == ["b", 4e7, True]
    assert kernel.run("nbc.on_each_node(print, 'hello');").stdout.count("hello") == 2


def test_a_tunnel_that_breaks_in_a_transfer_and_is_opened_again_loses_nothing(site):
    kernel, before = site.kernel, site.laptop.received()
    cell = kernel.start("data, crc = make.remote(200_000_000).result(); zlib.crc32(data) == crc")
    until(lambda: site.laptop.received() - before > 10_000_000, 60)
    end([site.tunnel])
    assert site.laptop.received() - before < 200_000_000
    site.tunnel = open_tunnel(site.lab, site.config, site.laptop)
    assert kernel.finish(cell).value == "True", cell.error
    kernel.run("del data")


def test_a_module_beside_the_notebook_reaches_a_node_that_cannot_see_its_folder(site):
    module = site.laptop.folder / "recipe.py"
    cell = "%%remote --node a\nimport recipe\nfound = [recipe.SALT, os.path.exists(path), os.listdir()]"
    site.kernel.run(f"path = {str(module)!r}")
    for salt in (1, 2):
        module.write_text(f"SALT = {salt}\n")
        site.kernel.run(cell)
        imported, sees_the_folder, mirrored = site.kernel.get("found")
        assert imported == salt and not sees_the_folder and "recipe.py" in mirrored


def test_a_local_cell_does_not_pull_more_than_the_fetch_limit_from_another_machine(site):
    kernel = site.kernel
    kernel.run("%%remote\nunder, over = numpy.ones(68_000_000, 'u1'), numpy.ones(90_000_000, 'u1')")
    assert kernel.get("under.nbytes") == 68_000_000
    before = site.laptop.received()
    error = kernel.attempt("size = over.nbytes").error
    assert "%cluster fetch over" in error and "%%remote" in error
    assert site.laptop.received() - before < 1_000_000
    kernel.run("%cluster fetch over")
    assert kernel.get("int(over.sum())") == 90_000_000


def test_a_node_beside_a_head_that_listens_everywhere_is_found_by_the_heads_name(lab):
    main, other = map(lab.network.host, ("main", "other"))
    for host, address in ((main, "127.0.1.1"), (other, main.address)):  # As Debian sets a machine up.
        (host.folder / "names").write_text(f"127.0.0.1 localhost\n{address} main\n")
        host.run("mount", "--bind", "names", "/etc/hosts")
    lab.head("--listen", "0.0.0.0", on=main)
    lab.node("a", on=main)
    lab.node("b", on=other)
    kernel = lab.notebook(other, connect="lab")
    assert kernel.get("[node.host for node in nbc.nodes()]") == ["main", other.address]
    kernel.run(f"{VALUES}\nvalue = make.options(node='a').remote(200_000_000)")
    assert kernel.get("check.options(node='b').remote(value).result()") == ["b", 200_000_000, True]
    links_to_head = other.run("ss", "-Htni", "dport", "=", lab.status(other)["address"].rpartition(":")[2])
    assert 0 < sum(map(int, re.findall(r"bytes_received:(\d+)", links_to_head))) < 1_000_000
