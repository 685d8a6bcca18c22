"""Large results that go with their node."""

import os
import signal

import numpy as np
import pytest

import nbcluster as nbc
from tests.support.waiting import until

pytestmark = pytest.mark.slow
SIZE = 100_000


@nbc.remote(labels={"zone": "a"})
def step(gate, name, *earlier):
    gate.arrive(name)
    return np.ones(SIZE) + sum(earlier)


@nbc.remote(labels={"zone": "a"})
def arrays():
    for number in range(3):
        yield np.full(SIZE, number)


@nbc.remote
class Keeper:
    def make(self):
        return np.ones(SIZE)

    def first(self, array):
        return array[0]


@nbc.remote
def until_stopped(gate):
    try:
        gate.pause()
    except KeyboardInterrupt:
        return np.ones(SIZE)


def test_what_can_be_repeated_is_and_the_rest_says_why_not(lab, new_gate, capfd):
    lab.head()
    doomed = lab.node("doomed", "--label", "zone=a")
    nbc.connect(lab.file)
    gate, hold = new_gate(), new_gate()
    chain = step.remote(gate, "third", step.remote(gate, "second", step.remote(gate, "first")))
    once = step.options(retries=0).remote(gate, "once")
    from_once = step.remote(gate, "from once", once)
    called = Keeper.options(node="doomed").remote().make.remote()
    stored = nbc.remote(lambda: nbc.put(np.ones(SIZE))).remote().result()
    items = list(arrays.remote())
    nbc.wait([chain, from_once, called], num_returns=3)
    stopped = until_stopped.remote(never := new_gate())
    never.reached()
    stopped.stop()
    nbc.wait([stopped])
    lab.node("reader", "--label", "zone=b")
    lab.node("spare", "--label", "zone=a", "--cpus", "1")
    in_the_way = Keeper.options(node="spare", cpus=1).remote()
    in_the_way.first.remote([0]).result()
    reader = Keeper.options(node="reader").remote()
    busy = nbc.remote(hold.pause, node="reader").remote()
    queued = nbc.remote(lambda array: array[0], node="reader", retries=0).remote(chain)
    hold.reached()

    os.kill(doomed.pid, signal.SIGKILL)
    until(lambda: "doomed was lost" in nbc.why(chain))
    hold.open()
    call = reader.first.remote(chain)
    with pytest.raises(TimeoutError, match="computed again"):
        chain.result(0.1)
    nbc.kill(in_the_way)

    assert [chain.result()[0], queued.result(), call.result(), busy.result()] == [3, 3, 3, None]
    assert [item.result()[0] for item in items] == [0, 1, 2]
    assert sorted(gate.arrivals()) == sorted(["first", "second", "third"] * 2 + ["once", "from once"])
    reasons = {
        once: "retries=0",
        called: "call on an actor",
        stopped: "stopped early",
        stored: "doomed",
        from_once: "that input.*retries=0",
    }
    for ref, reason in reasons.items():
        with pytest.raises(nbc.ObjectLostError, match=reason):
            ref.result()
    assert "Tasks run again to replace" in capfd.readouterr().err


def test_a_value_is_computed_only_as_often_as_its_retries_allow(lab, gate):
    lab.head()
    nbc.connect(lab.file)
    first = lab.node("first", "--label", "zone=a")
    ref = step.options(retries=1).remote(gate, "only")
    nbc.wait([ref])
    second = lab.node("second", "--label", "zone=a")
    os.kill(first.pid, signal.SIGKILL)
    gate.reached(2)
    until(lambda: all(task.state == "done" for task in nbc.tasks()))
    os.kill(second.pid, signal.SIGKILL)
    with pytest.raises(nbc.ObjectLostError, match="has used its retries=1"):
        ref.result()


def test_a_cells_result_outlives_the_only_node_that_had_it(lab):
    lab.head()
    node = lab.node("a")
    kernel = lab.notebook(connect="lab")
    kernel.run("%%remote\nimport numpy as np\nmodel = np.arange(10_000_000)")
    until(lambda: [file for file in lab.temporary.glob("nbcluster-spill-*/*") if file.stat().st_size > 8e7])
    lab.node("b")
    os.kill(node.pid, signal.SIGKILL)
    kernel.wait("[each.name for each in nbc.nodes() if each.alive] == ['b']")
    kernel.run("%%remote\nlast = int(model[-1])")
    assert kernel.get("last") == 9_999_999


def test_a_cell_fails_if_its_changes_go_with_its_node_before_they_arrive(lab):
    lab.head()
    node = lab.node("a")
    kernel = lab.notebook(connect="lab")
    kernel.run(f"""
import os
from nbcluster.jupyter.variables import fetching
def too_late(*args, download=fetching.download):
    os.kill({node.pid}, 9)
    return download(*args)
fetching.download, block = too_late, bytearray(1_500_000)
""")
    cell = kernel.attempt("%%remote\nblock[0] += 1")
    assert cell.error.startswith("ObjectLostError: The changes to `block` were lost")
