"""How many worker processes there are, and who started them."""

import os
import time

import psutil
import pytest

import nbcluster as nbc
from nbcluster.api import session, state
from nbcluster.protocol import messages as m
from tests.support.waiting import is_running, until


@nbc.remote
def call(function, *args):
    return function(*args)


@nbc.remote
class Counter:
    def pid(self):
        return os.getpid()


def worker_pids(node):
    return {child.pid for child in psutil.Process(node).children() if is_running(child)}


@pytest.mark.slow
def test_n_cpus_mean_n_workers_and_a_spare_whatever_the_work(cluster):
    cluster(cpus=3, simulate_gpus=2, gpu_ids=[])
    node = nbc.nodes()[0].pid
    requests = [{}, {"cpus": 1}, {"cpus": 2}, {"gpus": 1}, {"env": {"A": 1}}, {"env": {"A": 2}}]
    refs = [
        call.options(**each).remote(time.sleep, 0.01)
        for _ in range(2)
        for each in requests
        for _ in range(10)
    ]
    most = 0
    while not all(ref.done() for ref in refs):
        most = max(most, len(worker_pids(node)))
        time.sleep(0.002)
    assert 3 <= most <= 4
    assert len(set(call.map([os.getpid] * 2000))) <= 3


def test_each_process_is_listed_with_its_reason_and_logged(cluster, gate):
    cluster(cpus=1)
    node, actor = nbc.nodes()[0].pid, Counter.options(name="counter").remote()
    actor_pid = actor.pid.remote().result()
    call.options(name="outer").remote(
        lambda: (gate.arrive(), call.options(name="inner").remote(gate.pause).result())
    )
    outer, inner = map(int, gate.reached(2))
    until(lambda: any(worker.state == "spare" for worker in nbc.workers()))
    rows = {worker.pid: (worker.node, worker.state, worker.reason) for worker in nbc.workers()}
    assert rows.keys() == worker_pids(node)
    assert rows.pop(actor_pid) == ("local", "busy", "actor 'counter'")
    assert rows.pop(outer) == ("local", "busy", "task 'outer'")
    assert rows.pop(inner) == ("local", "busy", f"task 'inner', submitted by task 'outer' (pid {outer})")
    assert list(rows.values()) == [("local", "spare", "a spare, kept ready for the next piece of work")]
    assert f"worker {inner} started for task 'inner'" in state.ask_nodes(session.client(), m.ReadLog)["local"]


def test_idle_workers_are_reaped_down_to_the_spare(cluster):
    cluster(cpus=2, idle_timeout="0.3s")
    used = set(call.map([os.getpid] * 10))
    until(lambda: [worker.state for worker in nbc.workers()] == ["spare"])
    assert not any(map(is_running, used))


def test_max_workers_caps_processes_and_reports_the_deadlock_it_can_cause(cluster):
    cluster(cpus=4, max_workers=1)
    assert len(set(call.map([os.getpid] * 20))) == 1
    with pytest.raises(nbc.DeadlockError, match="max_workers is 1"):
        call.remote(lambda: call.remote(abs, 1).result()).result(timeout=60)
    assert len(worker_pids(nbc.nodes()[0].pid)) == 1
