"""Faults between machines. Each is mostly waiting, so all run side by side, in labs of their own."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.hosts import end, need_namespaces
from tests.support.lab import new_lab
from tests.support.sshd import TUNNEL, open_tunnel, serve_ssh
from tests.support.waiting import is_running, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

WORK = """
class Counter:
    count = 0
    def add(self):
        self.count += 1
        return [nbc.context().node, self.count]

def after(gate):
    node = nbc.context().node
    open(f"{gate}-started-{node}", "w").close()
    while not os.path.exists(f"{gate}-{node}"):
        time.sleep(0.05)
    print("passed", node)
    return node

counter = nbc.remote(Counter).options(restarts=1).remote()
big = nbc.remote(lambda: bytes(3_000_000)).remote()
nbc.wait([big, counter.add.remote()], num_returns=2)
task = nbc.remote(after).remote(GATE)
"""


def busy_notebook(lab, on=None, connect="lab"):
    """It has an actor, a stored value, and a task that runs until the file `gate-NODE` exists."""
    kernel = lab.notebook(on, connect=connect)
    kernel.cell = kernel.run(f"GATE = {str(lab.folder / 'gate')!r}\n{WORK}")
    until(lambda: list(lab.folder.glob("gate-started-*")), 60)
    return kernel


def nothing_was_lost(kernel, node):
    assert kernel.get("[task.result(), counter.add.remote().result(), len(big.result())]") == [
        node,
        [node, 2],
        3_000_000,
    ]
    kernel.until(lambda: f"passed {node}" in kernel.cell.stdout)
    assert kernel.cell.stdout.count("passed") == 1


def a_node_is_lost(lab, ready, how):
    office, first, second = map(lab.network.host, ("office", "a", "b"))
    lab.head(on=office)
    node = lab.node("a", "--cpus", "2", on=first)
    kernel = busy_notebook(lab, office)
    kernel.run("once = nbc.remote(lambda: bytes(3_000_000), retries=0).remote(); nbc.wait([once])")
    kernel.run("group = nbc.placement_group([{'cpus': 1}]); group.wait(60)")
    kernel.run("mortal = nbc.remote(Counter).remote(); mortal.add.remote().result()")
    lab.node("b", "--cpus", "2", on=second)
    ready()

    {"killed": node.kill, "frozen": node.suspend, "cut off": lambda: first.block("")}[how]()
    began = time.monotonic()
    watch = kernel.run(
        "reader = nbc.remote(len).options(node='b').remote(once)\n"
        "while all(node.alive for node in nbc.nodes()): time.sleep(0.1)"
    )
    assert time.monotonic() - began < 15
    kernel.until(lambda: "Node a was lost" in watch.stderr)

    assert kernel.get("counter.add.remote().result()") == ["b", 1]
    assert kernel.attempt("mortal.add.remote().result()").error.startswith("ActorDiedError")
    kernel.wait("[group.nodes for group in nbc.groups()] == [['b']]")
    for ref in ("once", "reader"):
        error = kernel.attempt(f"{ref}.result()").error
        assert error.startswith("ObjectLostError") and "node a" in error

    if how != "killed":
        # The first attempt finishes unheard, and its node comes back while the second still runs.
        (lab.folder / "gate-a").touch()
        node.resume() if how == "frozen" else first.heal()
        kernel.wait("[node.name for node in nbc.nodes() if node.alive] == ['a', 'b']")
        assert kernel.get("[task.done(), nbc.remote(abs).options(node='a').remote(-1).result()]") == [
            False,
            1,
        ]
    (lab.folder / "gate-b").touch()
    assert kernel.get("task.result()") == "b"
    assert "passed a" not in kernel.cell.stdout
    assert kernel.get("len(big.result())") == 3_000_000


def a_node_is_killed(lab, ready):
    a_node_is_lost(lab, ready, "killed")


def a_node_freezes_and_thaws(lab, ready):
    a_node_is_lost(lab, ready, "frozen")


def a_node_is_cut_off_and_returns(lab, ready):
    a_node_is_lost(lab, ready, "cut off")


def the_head_is_away_for_half_a_minute(lab, ready):
    office, server, machine = map(lab.network.host, ("office", "server", "a"))
    head, _ = lab.head(on=server), lab.node("a", on=machine)
    kernel = busy_notebook(lab, office)
    ready()

    waiting = kernel.start("task.result()")
    end([head])
    (lab.folder / "gate-a").touch()
    time.sleep(30)
    lab.head(on=server)
    assert kernel.finish(waiting).value == "'a'"
    nothing_was_lost(kernel, "a")


def the_head_stays_away_past_the_grace(lab, ready):
    office, server, machine = map(lab.network.host, ("office", "server", "a"))
    head, node = lab.head("--grace", "5s", on=server), lab.node("a", on=machine)
    kernel = busy_notebook(lab, office)
    workers, keys = node.children(), lab.keys
    ready()

    waiting = kernel.start("task.result()")
    end([head])
    began = time.monotonic()
    assert kernel.finish(waiting).error.startswith("ClusterLostError")
    assert time.monotonic() - began < 35
    until(lambda: not any(map(is_running, workers)))

    lab.head(on=server)
    assert lab.keys == keys
    kernel.run("nbc.connect('lab'); nbc.wait_for_nodes(1, timeout=60)")
    assert kernel.get("[nbc.nodes()[0].pid, nbc.remote(abs).remote(-3).result()]") == [node.pid, 3]
    assert kernel.attempt("task.result()").error.startswith("ClusterLostError")


def the_head_freezes_and_thaws(lab, ready):
    head = lab.head()
    lab.node("a")
    kernel = lab.notebook(connect="lab")
    kernel.run("kept = nbc.put(7)")
    ready()

    head.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    assert kernel.attempt("nbc.nodes()").error.startswith("ClusterLostError")
    assert time.monotonic() - began < 30
    head.resume()
    until(lambda: kernel.attempt("nbc.remote(abs).remote(kept).result()").value == "7", 60)


def hold_the_gil(lab, ready, kernel, node):
    ready()
    holding = kernel.start("import ctypes; open('holding', 'w').close(); ctypes.PyDLL(None).sleep(60)")
    until((kernel.cwd / "holding").exists)
    (lab.folder / f"gate-{node}").touch()
    assert kernel.finish(holding, 120).value == "0"  # No signal cut the minute short.
    nothing_was_lost(kernel, node)


def a_notebook_holds_the_gil_for_a_minute(lab, ready):
    office, server = map(lab.network.host, ("office", "server"))
    lab.head("--grace", "5s", on=server)
    lab.node("a", on=server)
    hold_the_gil(lab, ready, busy_notebook(lab, office), "a")


def a_private_clusters_notebook_holds_the_gil_for_a_minute(lab, ready):
    hold_the_gil(lab, ready, busy_notebook(lab, connect=None), "local")


def a_notebook_loses_its_link_for_a_minute(lab, ready):
    office, server = map(lab.network.host, ("office", "server"))
    lab.head(on=server)
    lab.node("a", on=server)
    kernel = busy_notebook(lab, office)
    ready()

    office.block("")
    server.block("")
    (lab.folder / "gate-a").touch()
    kernel.run("later = nbc.remote(len).remote(big)")
    waiting = kernel.start("%%remote\nword = 'late'\nword")
    time.sleep(60)
    server.heal()
    server.block("tcp flags & psh == psh")  # It returns by halves: at first it connects, but carries no data.
    office.heal()
    time.sleep(2)
    server.heal()
    assert kernel.finish(waiting).value == "'late'"
    assert "has been silent" in waiting.stderr
    assert kernel.get("[word, later.result()]") == ["late", 3_000_000]
    nothing_was_lost(kernel, "a")


def a_tunnel_closes_for_half_a_minute(lab, ready):
    laptop, server = map(lab.network.host, ("laptop", "server"))
    config = serve_ssh(lab, [server])
    lab.head(on=server)
    lab.node("a", on=server)
    tunnel = open_tunnel(lab, config, laptop)
    kernel = busy_notebook(lab, laptop, lab.copy_of_file(address=TUNNEL))
    ready()

    end([tunnel])
    (lab.folder / "gate-a").touch()
    waiting = kernel.start("task.result()")
    time.sleep(30)
    open_tunnel(lab, config, laptop)
    assert kernel.finish(waiting).value == "'a'"
    assert "open it again" in waiting.stderr + kernel.cell.stderr
    nothing_was_lost(kernel, "a")


def a_notebook_stays_away_past_the_grace(lab, ready):
    office, server = map(lab.network.host, ("office", "server"))
    lab.head("--grace", "2s", on=server)
    node = lab.node("a", on=server)
    kernel = busy_notebook(lab, office)
    actor = kernel.get("nbc.actors()[0].pid")
    ready()

    office.block("")
    server.block("")
    assert kernel.attempt("task.result()").error.startswith("ClusterLostError")
    until(lambda: not is_running(actor), 60)
    assert is_running(node)
    office.heal()
    server.heal()
    assert kernel.get("nbc.remote(abs).remote(-2).result()") == 2


STORIES = [
    a_notebook_loses_its_link_for_a_minute,
    a_notebook_holds_the_gil_for_a_minute,
    a_private_clusters_notebook_holds_the_gil_for_a_minute,
    a_tunnel_closes_for_half_a_minute,
    a_notebook_stays_away_past_the_grace,
    the_head_is_away_for_half_a_minute,
    the_head_stays_away_past_the_grace,
    the_head_freezes_and_thaws,
    a_node_is_killed,
    a_node_freezes_and_thaws,
    a_node_is_cut_off_and_returns,
]


@pytest.fixture(scope="module")
def endings(request):
    """Stories set up one at a time, so that ten clusters starting at once delay no one's heartbeat."""
    need_namespaces("nft")
    turn = threading.Semaphore()

    def tell(story):
        turn.acquire()
        held = [turn]

        def ready():
            if held:
                held.pop().release()

        with new_lab() as lab:
            try:
                story(lab, ready)
            finally:
                ready()

    chosen = [item.callspec.params["story"] for item in request.session.items if item.path == request.path]
    with ThreadPoolExecutor(len(chosen)) as threads:
        yield {story: threads.submit(tell, story) for story in chosen}


@pytest.mark.parametrize("story", STORIES)
def test_when(endings, story):
    endings[story].result()
