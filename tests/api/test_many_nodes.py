"""Five node processes: once on each, placement by name and label, strategies, and values that move."""

import os
import signal

import numpy as np
import psutil
import pytest

import nbcluster as nbc
from tests.support.waiting import until

NAMES = [f"local-{n}" for n in range(5)]


@pytest.fixture(autouse=True)
def five_nodes(_module_cluster):
    nbc.init(local_nodes=5, cpus=2, simulate_gpus=1, gpu_ids=[], labels={"zone": "a"})
    yield
    until(lambda: (resources := nbc.resources()).free == resources.total)


@nbc.remote
def call(function, *args):
    return function(*args)


def test_exactly_once_on_each_node_while_every_cpu_is_busy(gate, tmp_path):
    def copy(name, suffix):
        with (tmp_path / name).open("a") as file:
            file.write(f"{nbc.context().node} {os.getppid()}\n")
        return nbc.context().node + suffix

    busy = [call.options(cpus=2).remote(gate.pause) for _ in range(6)]
    gate.reached(5)
    assert nbc.resources().free["cpus"] == 0
    assert nbc.on_each_node(copy, "lines", suffix="!") == {name: name + "!" for name in NAMES}
    assert sorted((tmp_path / "lines").read_text().splitlines()) == [f"{n.name} {n.pid}" for n in nbc.nodes()]
    assert len({node.pid for node in nbc.nodes()}) == 5 and not any(ref.done() for ref in busy)
    gate.open()


def test_failures_name_their_nodes_and_are_not_retried(gate):
    def copy():
        gate.arrive(node := nbc.context().node)
        if node == "local-1":
            raise FileNotFoundError(2, "No such file", "a.csv")
        if node == "local-3":
            os._exit(1)

    with pytest.raises(FileNotFoundError, match="copy failed on local-1 and local-3") as caught:
        nbc.on_each_node(copy)
    assert sorted(gate.arrivals()) == NAMES
    assert (
        isinstance(caught.value.results["local-3"], nbc.WorkerLostError)
        and caught.value.results["local-4"] is None
    )


def test_an_error_that_shows_its_arguments_in_its_own_way_keeps_its_class():
    class Decorated(Exception):
        def __str__(self):
            return f"[{self.args[0]}]"

    def fail():
        raise Decorated("bad")

    with pytest.raises(Decorated, match=r"\[bad \(.*fail failed on local-0"):
        nbc.on_each_node(fail)


@pytest.mark.parametrize("args", [("bad",), (5, "bad")])
def test_an_error_with_a_fixed_message_is_left_as_it_was_and_becomes_the_cause(args):
    class Fixed(OSError):
        def __str__(self):
            return "always the same"

    def fail():
        raise Fixed(*args)

    with pytest.raises(nbc.ClusterError, match="fail failed on local-0") as caught:
        nbc.on_each_node(fail)
    cause = caught.value.__cause__
    assert (cause.args, cause.strerror) == (args, Fixed(*args).strerror)


def test_labels_narrow_it():
    assert list(nbc.on_each_node(int, labels={"zone": "a"})) == NAMES
    with pytest.raises(nbc.UnschedulableError, match="no live node has those labels"):
        nbc.on_each_node(int, labels={"zone": "b"})


def test_gpu_ids_need_a_node_when_several_have_gpus():
    with pytest.raises(nbc.UnschedulableError, match="Say which node you mean, as with node='local-"):
        call.options(gpu_ids=0).remote(nbc.context).result()
    context = call.options(gpu_ids=0, node="local-3").remote(nbc.context).result()
    assert (context.node, context.gpu_ids) == ("local-3", [0])


@pytest.mark.parametrize(
    ("strategy", "bundles", "nodes"),
    [
        ("pack", 2, 1),
        ("pack", 4, 2),
        ("strict_pack", 2, 1),
        ("spread", 3, 3),
        ("spread", 7, 5),
        ("strict_spread", 5, 5),
    ],
)
def test_strategies(strategy, bundles, nodes):
    with nbc.placement_group([{"cpus": 1}] * bundles, strategy=strategy) as group:
        contexts = nbc.get([call.options(group=group, bundle=n).remote(nbc.context) for n in range(bundles)])
    assert len({context.node for context in contexts}) == nodes


@pytest.mark.parametrize(("strategy", "bundles"), [("strict_pack", 3), ("strict_spread", 6), ("pack", 11)])
def test_a_strict_strategy_never_bends(strategy, bundles):
    with pytest.raises(nbc.UnschedulableError):
        nbc.placement_group([{"cpus": 1}] * bundles, strategy=strategy).wait(timeout=30)


def test_a_large_value_is_copied_node_to_node_and_work_prefers_where_it_is():
    def checksum_and_file(data):
        with open("/proc/self/maps") as maps:
            (file,) = {line.split()[4] for line in maps if "memfd:nbcluster" in line}
        return int(data.sum()), file

    ref = call.options(node="local-2").remote(np.arange, 3_000_001)
    assert [call.remote(lambda _: nbc.context().node, ref).result() for _ in range(3)] == ["local-2"] * 3
    sums, files = zip(*nbc.on_each_node(checksum_and_file, ref).values(), strict=True)
    assert set(sums) == {sum(range(3_000_001))} and len(set(files)) == 5


def test_losing_a_node_retries_its_task_moves_its_group_and_names_what_is_gone(gate):
    """The last test of this cluster, which has four nodes afterwards."""
    group = nbc.placement_group([{"cpus": 1}])
    member = call.options(group=group).remote(lambda: gate.pause(nbc.context().node))
    (name,) = gate.reached()
    only_there, copied = (call.options(node=name, retries=0).remote(np.ones, 500_000) for _ in range(2))
    nbc.on_each_node(len, copied)
    nbc.wait([only_there])
    psutil.Process(next(node.pid for node in nbc.nodes() if node.name == name)).send_signal(signal.SIGTERM)
    assert gate.reached(2)[1] != name and group.wait(timeout=30)
    gate.open()
    assert member.result() != name and copied.result().sum() == 500_000
    with pytest.raises(nbc.ObjectLostError, match=f"node {name} was lost"):
        only_there.result()
    assert [node.name for node in nbc.nodes() if not node.alive] == [name]
    group.remove()
