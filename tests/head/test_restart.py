"""A standing head that ends and is started again."""

import signal

import numpy as np
import pytest

import nbcluster as nbc
from nbcluster.api import session
from tests.support.waiting import is_running, until


@nbc.remote
class Counter:
    total = 0

    def add(self):
        self.total += 1
        return self.total


def stop(head, how=signal.SIGKILL):
    head.send_signal(how)
    head.wait()


def state_file(lab):
    (path,) = lab.folder.glob("state/nbcluster/heads/*.state")
    return path


@pytest.mark.slow
def test_a_notebook_carries_on_with_all_that_it_had(lab, gate):
    head, _ = lab.head(), lab.node("a", "--cpus", "2")
    kernel = lab.notebook(connect="lab")
    kernel.run("%%remote --workspace w\nimport itertools\nnumbers = (n for n in itertools.count())")
    kernel.run(
        "def count():\n    yield from range(500)\n"
        "large, stream = nbc.put(bytes(3_000_000)), nbc.remote(count).remote()\n"
        "first = next(stream).result()"
    )
    cell = kernel.start(f"%%remote\n{gate.as_code}\nprint('went on')\nresult = 42")
    gate.reached()

    stop(head)
    kernel.until(lambda: "start it again" in cell.stderr)
    gate.open()
    assert "Going on where the last head stopped, with 1 node" in lab.head().printed()

    assert kernel.finish(cell).stdout == "went on\n" and len(gate.arrivals()) == 1
    kernel.run("%%remote --workspace w\nnumber = next(numbers)")
    assert kernel.get("[result, number, len(large.result())]") == [42, 0, 3_000_000]
    assert kernel.get("[first, *stream.result()]") == list(range(500))


@pytest.mark.slow
def test_a_timeout_holds_while_there_is_no_head_and_says_so(lab, gate):
    head, _ = lab.head(), lab.node("a")
    nbc.connect(lab.file)
    large, pending = nbc.put(bytes(3_000_000)), nbc.remote(gate.pause).remote()
    gate.reached()
    stop(head)
    until(lambda: session.client().absence)
    for ref in (large, pending):
        with pytest.raises(TimeoutError, match="start it again"):
            ref.result(timeout=0.1)
    lab.head()
    assert len(large.result()) == 3_000_000


@pytest.mark.slow
def test_every_call_runs_once_across_restarts_and_a_record_that_is_cut_short(lab):
    head, _ = lab.head(), lab.node("a")
    nbc.connect(lab.file)
    counter, calls = Counter.options(name="counter", detached=True).remote(), []
    spilled = [nbc.put(np.full(200_000, number % 256, np.uint8)) for number in range(350)]
    for how in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        calls += [counter.add.remote() for _ in range(1000)]
        calls[-900].result()
        stop(head, how)
        with state_file(lab).open("ab") as file:
            file.write(b"\xff\0\0\0\0\0\0\0half a record")
        calls += [counter.add.remote() for _ in range(10)]
        head = lab.head()
    assert nbc.get(calls) == list(range(1, 3031))
    assert nbc.remote(lambda array: array[-1]).map(spilled[:3]) == [0, 1, 2]

    nbc.shutdown()
    stop(head)
    lab.head()
    nbc.connect(lab.file)
    assert nbc.get_actor("counter").add.remote().result() == 3031
    assert state_file(lab).stat().st_mode & 0o077 == 0


def damage(data):
    return data[:400] + bytes(50) + data[450:]


@pytest.mark.slow
def test_a_damaged_file_gives_a_fresh_head_that_says_so(lab, gate):
    head, _ = lab.head(), lab.node("a")
    nbc.connect(lab.file)
    task = nbc.remote(gate.pause).remote()
    (worker,) = gate.reached()
    stop(head)
    state_file(lab).write_bytes(damage(state_file(lab).read_bytes()))

    assert "a record in it is damaged" in lab.head().printed()
    with pytest.raises(nbc.ClusterLostError, match="started afresh"):
        task.result(60)
    until(lambda: not is_running(int(worker)))
    nbc.wait_for_nodes(1, timeout=60)
    assert nbc.remote(len).remote("abc").result() == 3


def test_a_cluster_that_was_stopped_leaves_no_state(lab):
    head, node = lab.head(), lab.node("a")
    assert lab.command("stop", "lab").returncode == 0
    until(lambda: not (is_running(head) or is_running(node)))
    assert not list(lab.folder.glob("state/nbcluster/heads/*.state"))
    assert "last head" not in lab.head().printed()
