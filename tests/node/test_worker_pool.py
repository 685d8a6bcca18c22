"""The worker pool with real processes. The tests play the head, and say what time it is at each tick."""

import errno
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import CancelledError

import pytest

from nbcluster import system
from nbcluster.node.gpus import Devices
from nbcluster.node.lease import INTERRUPT_GRACE, LeaseState
from nbcluster.node.worker_handle import EXIT_GRACE, MEMORY_LIMIT_ERROR, StopReason, WorkerState
from nbcluster.node.worker_pool import GPU_IDLE_TIMEOUT, SURPLUS_IDLE_TIMEOUT, WorkerPool
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from nbcluster.protocol.states import IllegalTransition
from nbcluster.transport.loop import Loop
from tests.support.waiting import is_running, until
from tests.support.workers import FakeHead, arguments, open_descriptors

IDLE_TIMEOUT = 600
CORES = tuple(system.allowed_cores()[:2])
OUT_OF_MEMORY = StopReason(MEMORY_LIMIT_ERROR, "used too much memory.")


class Node(FakeHead):
    def __init__(self, cpus=2, max_workers=0):
        super().__init__(Loop())
        devices = Devices((), simulate=2)
        spec = m.NodeSpec("a", cpus * UNIT, CORES, 10**9, devices.gpus, max_workers=max_workers)
        self.pool = WorkerPool(self.loop, spec, devices, IDLE_TIMEOUT, self.heard.append)

    def turn(self):
        """Unlike a real node, it waits only for its workers, as the test process has other children."""
        super().turn()
        for pid in list(self.pool.workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self.pool.worker_ended(pid, status)
                self.pool.serve_waiting_leases()

    def end(self):
        for pid, worker in list(self.pool.workers.items()):
            worker.kill()
            self.pool.remove_worker(*os.waitpid(pid, 0))
        self.loop.close()

    def tick(self, seconds_from_now):
        self.pool.tick(time.monotonic() + seconds_from_now)

    def open(self, client="client", kind="task", cores=(), on_gpus=(), **request):
        lease = self.new_id()
        actor = lease if kind == "actor" else ""
        self.pool.open(m.Open(lease, client, kind, Request(**request), cores, on_gpus, lease, actor))
        return lease

    def close(self, lease, kill=False):
        self.pool.close(m.Close(lease, kill))

    def worker_of(self, lease):
        return self.pool.workers[self.expect(m.Opened, lease=lease).pid]

    def idle_workers(self, count=1, **options):
        """Open and close some leases, and return the workers that they leave, the longest idle first."""
        leases = [self.open(**options) for _ in range(count)]
        workers = [self.worker_of(lease) for lease in leases]
        for lease in leases:
            self.close(lease)
        return workers

    def run(self, lease, function, *args):
        task = self.new_id()
        self.pool.define(m.TaskSpec(f"{task}s", "task", "work", self.pool.leases[lease].request, tag="cell"))
        self.pool.run(m.Run(lease, task, f"{task}s", arguments(*args, function=function)))
        return task

    def run_until_paused(self, lease, gate, function=None):
        task = self.run(lease, function or gate.pause)
        self.until(gate.arrivals)
        return task

    def states(self):
        return [row.state for row in self.pool.processes()]


@pytest.fixture
def new_node():
    """`new_node()` makes a pool. It must have given all its descriptors back once its workers have ended."""
    nodes = []
    Devices((), simulate=0)  # A GPU driver keeps descriptors open from its first use.
    before = open_descriptors()

    def make(**options):
        nodes.append(Node(**options))
        return nodes[-1]

    yield make
    for node in nodes:
        node.end()
    assert len(open_descriptors()) <= len(before)


@pytest.fixture
def node(new_node):
    return new_node()


def deaf(gate):
    """A task that pauses, and ignores interrupts."""
    return lambda: (signal.signal(signal.SIGINT, signal.SIG_IGN), gate.pause())


# Which worker a lease gets.


def test_the_first_lease_takes_the_spare_and_a_later_tick_replaces_it(node):
    (spare,) = node.pool.workers
    assert node.pool.quiet
    lease = node.open()
    assert node.result(node.run(lease, os.getpid)) == spare
    assert (node.states(), node.pool.quiet) == (["busy"], False)
    node.tick(1)
    assert node.states() == ["busy", "spare"]


def test_an_equal_key_reuses_the_worker_that_was_busy_last(node):
    _, last = node.idle_workers(2)
    assert node.worker_of(node.open()) is last


@pytest.mark.parametrize(
    "difference",
    [
        {"client": "another"},
        {"env": (("A", "1"),)},
        {"on_gpus": (0,)},
        {"memory": 10**8},
        {"kind": "actor"},
        {"single_use": True},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_other_work_gets_a_fresh_worker(node, difference):
    (idle,) = node.idle_workers()
    assert node.worker_of(node.open(**difference)) is not idle
    assert idle.state is WorkerState.IDLE


def test_a_worker_starts_with_the_users_variables_and_sees_only_its_gpus(node):
    lease = node.open(env=(("PYTHONHASHSEED", "0"),), on_gpus=(1,), cpus=UNIT)
    task = node.run(lease, lambda: (__import__("sys").flags.hash_randomization, dict(os.environ)))
    randomized, env = node.result(task)
    assert not randomized
    assert (env["CUDA_VISIBLE_DEVICES"], env["OMP_NUM_THREADS"]) in [("1", "1"), ("SIM-1", "1")]
    assert node.states() == ["spare", "busy"]


def test_a_worker_that_was_killed_while_idle_is_not_leased(node):
    (idle,) = node.idle_workers()
    idle.kill(OUT_OF_MEMORY)
    assert node.worker_of(node.open()).state is WorkerState.BUSY


def test_a_spare_that_was_killed_is_not_leased(node):
    (spare,) = node.pool.workers.values()
    spare.kill(OUT_OF_MEMORY)
    assert node.worker_of(node.open()) is not spare


def test_a_lease_waits_until_an_idle_worker_has_left_its_gpu(node):
    (on_same_gpu,) = node.idle_workers(on_gpus=(0,))
    (on_other_gpu,) = node.idle_workers(on_gpus=(1,))
    lease = node.open(client="another", on_gpus=(0,))
    task = node.run(lease, abs, -1)
    assert node.pool.leases[lease].state is LeaseState.WAITING
    assert node.result(task) == 1
    assert node.heard.index(node.expect(m.Exited, process=on_same_gpu.id)) < node.heard.index(
        node.expect(m.Opened, lease=lease)
    )
    assert on_other_gpu.state is WorkerState.IDLE


def test_listings_say_why_each_worker_exists(node):
    node.close(first := node.open())
    assert node.pool.processes()[0].reason == f"kept warm after {first}"
    second = node.open()
    assert node.pool.processes()[0].reason == f"{second}; first started for {first}"
    node.close(second, kill=True)
    assert node.states() == ["stopping"]


# How many workers there are.


def test_a_fresh_worker_displaces_the_longest_idle_one_when_every_cpu_has_a_worker(node):
    oldest, newest = node.idle_workers(2)
    node.worker_of(node.open(client="another"))
    assert (oldest.state, newest.state) == (WorkerState.DEAD, WorkerState.IDLE)


def test_an_actor_displaces_no_idle_worker(node):
    idle = node.idle_workers(2)
    node.open(kind="actor")
    assert {worker.state for worker in idle} == {WorkerState.IDLE}


def test_no_idle_worker_is_displaced_below_max_workers(new_node):
    node = new_node(cpus=4, max_workers=4)
    node.idle_workers(2)
    node.open(client="another")
    assert node.states() == ["idle", "idle", "busy"]


def test_no_idle_worker_ends_early_below_max_workers(new_node):
    node = new_node(cpus=3, max_workers=3)
    node.idle_workers(2)
    node.tick(SURPLUS_IDLE_TIMEOUT + 1)
    assert node.states() == ["idle", "idle", "spare"]


def test_max_workers_counts_a_spare_that_the_lease_cannot_use(new_node):
    node = new_node(max_workers=1)
    lease = node.open(env=(("A", "1"),))
    assert node.states() == ["stopping"]
    node.worker_of(lease)
    node.tick(10)
    assert node.states() == ["busy"]


def test_a_lease_that_the_head_grants_beyond_max_workers_is_served(new_node):
    node = new_node(max_workers=1)
    node.open()
    node.open(reserve_nothing=True)
    assert node.states() == ["busy", "busy"]


def test_idle_workers_end_after_a_timeout_that_depends_on_what_they_hold(node):
    leases = [node.open(), node.open(on_gpus=(0,)), node.open()]
    surplus, on_gpu, plain = map(node.worker_of, leases)
    for lease in leases:
        node.close(lease)
    for timeout, worker in [
        (SURPLUS_IDLE_TIMEOUT, surplus),
        (GPU_IDLE_TIMEOUT, on_gpu),
        (IDLE_TIMEOUT, plain),
    ]:
        node.pool.tick(worker.idle_since + timeout - 0.1)
        assert worker.state is WorkerState.IDLE
        node.pool.tick(worker.idle_since + timeout + 0.1)
        assert worker.state is WorkerState.EXITING


def test_the_idle_workers_of_a_client_that_has_left_end(node):
    (theirs,) = node.idle_workers(client="left")
    (ours,) = node.idle_workers()
    node.pool.forget("left")
    assert (theirs.state, ours.state) == (WorkerState.EXITING, WorkerState.IDLE)


def test_a_single_use_worker_exits_cleanly_with_its_lease(node, tmp_path):
    lease, marker = node.open(single_use=True), tmp_path / "exited"
    node.result(node.run(lease, lambda: bool(__import__("atexit").register(marker.touch))))
    node.close(lease)
    assert node.expect(m.Exited).lease == ""
    assert marker.exists()


def test_a_worker_that_does_not_exit_when_asked_is_killed(node):
    lease = node.open()
    worker = node.worker_of(lease)
    os.kill(worker.pid, signal.SIGSTOP)
    node.close(lease, kill=True)
    assert worker.state is WorkerState.EXITING
    node.tick(EXIT_GRACE)
    assert node.expect(m.Exited) == m.Exited(worker.id, lease, "WorkerLostError", "was stopped.", [])


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_unpinned_work_keeps_off_pinned_cores_unless_they_are_lent(node, gate):
    unpinned = node.worker_of(node.open())
    pinned = node.open(cores=CORES[:1], cpus=UNIT)
    assert os.sched_getaffinity(node.worker_of(pinned).pid) == {CORES[0]}
    assert os.sched_getaffinity(unpinned.pid) == {CORES[1]}

    def wait_for_other_work():
        from nbcluster.worker import process

        with process.runner.client.lending(["other"], 1, True):
            gate.pause()

    task = node.run(pinned, wait_for_other_work)
    assert node.expect(m.Relay).message == m.Blocked(["other"], 1, True)
    assert os.sched_getaffinity(unpinned.pid) == set(CORES)
    gate.open()
    node.result(task)
    assert os.sched_getaffinity(unpinned.pid) == {CORES[1]}
    node.close(pinned)
    assert os.sched_getaffinity(unpinned.pid) == set(CORES)


# Taking work back, and stopping it.


def test_a_recall_returns_every_unstarted_task_in_order_even_beyond_a_full_socket(node, gate):
    lease = node.open()
    running = node.run_until_paused(lease, gate)
    queued = [node.run(lease, len, bytes(size)) for size in [10, 100_000, *[20_000] * 50]]
    node.pool.recall(m.Recall(lease))
    assert node.expect(m.Returned).ids == queued
    gate.open()
    node.result(last := node.run(lease, int))
    assert [done.id for done in node.messages(m.Done)] == [running, last]


def test_a_waiting_lease_gives_its_tasks_back_and_can_be_killed(node):
    node.idle_workers(on_gpus=(0,))
    lease = node.open(client="another", on_gpus=(0,))
    task = node.run(lease, int)
    node.pool.interrupt(m.Interrupt(lease, task))
    assert node.expect(m.Returned).ids == [task]
    node.close(lease, kill=True)
    assert node.expect(m.Exited, lease=lease).started == []
    node.until(lambda: not node.pool.workers)
    assert node.messages(m.Opened, lease=lease) == []


def test_an_interrupt_stops_the_running_task_returns_the_rest_and_keeps_the_worker(node, gate):
    lease = node.open()
    running = node.run_until_paused(lease, gate)
    queued = node.run(lease, int)
    node.pool.interrupt(m.Interrupt(lease, running))
    assert node.expect(m.Returned).ids == [queued]
    with pytest.raises(CancelledError):
        node.result(running)
    node.tick(INTERRUPT_GRACE)
    assert node.worker_of(lease).state is WorkerState.BUSY


def test_a_task_that_ignores_an_interrupt_is_killed_however_often_it_is_interrupted(node, gate):
    lease = node.open()
    task = node.run_until_paused(lease, gate, deaf(gate))
    node.pool.interrupt(m.Interrupt(lease, task))
    deadline = time.monotonic() + INTERRUPT_GRACE
    node.pool.interrupt(m.Interrupt(lease, task))
    node.pool.tick(deadline)
    assert node.worker_of(lease).state is WorkerState.KILLED
    exited = node.expect(m.Exited, lease=lease)
    assert (exited.error, exited.started) == (m.CANCELLED, [task])


def test_an_actor_that_ignores_an_interrupt_keeps_its_calls_until_it_is_killed(node, gate):
    lease = node.open(kind="actor")
    task = node.run_until_paused(lease, gate, deaf(gate))
    node.run(lease, int)
    node.pool.interrupt(m.Interrupt(lease, task))
    node.tick(INTERRUPT_GRACE)
    assert (node.worker_of(lease).state, node.messages(m.Returned)) == (WorkerState.BUSY, [])
    node.pool.interrupt(m.Interrupt(lease, task, "kill"))
    assert node.expect(m.Exited, lease=lease).started == [task]


def test_a_time_limit_applies_to_each_task_from_its_start(node, gate):
    lease = node.open(time_limit=100)
    node.result(node.run(lease, int))
    node.tick(200)
    task = node.run_until_paused(lease, gate)
    node.turn()  # The worker said that the task had started before it reached the gate.
    node.tick(50)
    assert node.worker_of(lease).state is WorkerState.BUSY
    node.tick(100)
    exited = node.expect(m.Exited, lease=lease)
    assert (exited.error, exited.started) == ("TimeLimitError", [task])


def test_messages_for_a_lease_that_has_ended_are_ignored(node):
    node.pool.run(m.Run("ended", "task", "spec", m.Value()))
    node.pool.recall(m.Recall("ended"))
    node.pool.interrupt(m.Interrupt("ended", "task"))
    node.pool.close(m.Close("ended", kill=True))
    node.pool.relay(m.Relay("ended", m.Notice("")))
    assert (node.heard, node.states()) == ([], ["spare"])


# Deaths.


def test_a_crash_loses_only_the_started_task_and_takes_the_workers_subprocesses_along(node):
    lease = node.open()
    first = node.run(lease, lambda: subprocess.Popen(["sleep", "600"]).pid)
    crash = node.run(lease, lambda: (print("last line"), os.kill(os.getpid(), signal.SIGTERM)))
    node.run(lease, int)
    exited = node.expect(m.Exited, lease=lease)
    assert (exited.error, exited.started) == ("WorkerLostError", [crash])
    assert "on node a was killed by SIGTERM" in exited.reason
    assert m.Output("cell", "stdout", "last line\n") in node.heard[: node.heard.index(exited)]
    assert (node.pool.leases, node.pool.workers) == ({}, {})
    until(lambda: not is_running(node.result(first)))


def test_a_worker_that_cannot_start_costs_its_first_task_a_retry(node):
    lease = node.open(env=(("PYTHONIOENCODING", "no-such-encoding"),))
    first, _ = node.run(lease, int), node.run(lease, int)
    exited = node.expect(m.Exited, lease=lease)
    assert exited.started == [first]
    assert "It printed: " in exited.reason and "no-such-encoding" in exited.reason


def test_the_first_reason_for_stopping_a_worker_is_the_one_reported(node):
    lease = node.open()
    node.worker_of(lease).kill(OUT_OF_MEMORY)
    node.close(lease, kill=True)
    assert lease in node.pool.leases
    exited = node.expect(m.Exited, lease=lease)
    assert (exited.error, exited.reason) == OUT_OF_MEMORY


def test_a_worker_whose_lease_closes_as_it_is_killed_does_not_become_idle(node):
    lease = node.open()
    node.worker_of(lease).kill(OUT_OF_MEMORY)
    node.close(lease)
    assert node.states() == ["stopping"]
    assert node.expect(m.Exited).lease == ""


@pytest.mark.parametrize("step", [(socket, "socketpair"), (subprocess, "Popen")], ids=lambda step: step[1])
def test_a_worker_that_cannot_be_made_fails_its_lease_and_leaks_no_descriptor(node, monkeypatch, step):
    def refuse(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    before = open_descriptors()
    monkeypatch.setattr(*step, refuse)
    lease = node.open(env=(("A", "1"),))
    exited = node.expect(m.Exited, lease=lease)
    assert exited.error == "UnschedulableError" and "Too many open files" in exited.reason
    assert node.pool.leases == {}
    assert len(open_descriptors()) <= len(before)


def test_a_change_of_state_that_is_not_in_the_table_is_refused(node):
    worker = node.worker_of(node.open())
    with pytest.raises(IllegalTransition, match=r"WorkerState\.BUSY cannot change to WorkerState\.BUSY"):
        worker.begin_lease("second", worker.key, "", "")


def test_the_head_can_have_a_worker_stopped_with_a_reason(node, gate):
    lease = node.open()
    task, worker = node.run_until_paused(lease, gate), node.worker_of(lease)
    node.pool.relay(m.Relay(worker.id, m.Stop("its message was refused")))
    assert worker.state is WorkerState.KILLED
    reason = "was stopped, as its message was refused."
    assert node.expect(m.Exited, lease=lease) == m.Exited(worker.id, lease, "WorkerLostError", reason, [task])
