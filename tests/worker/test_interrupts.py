"""Interrupting a worker: only the task that was meant, and only where that does no harm."""

import asyncio
import subprocess
import sys
from concurrent.futures import CancelledError

import pytest

from nbcluster.protocol import messages as m
from tests.support.waiting import is_running, until
from tests.support.workers import arguments

HALF_IMPORTED = """
import builtins, signal
from nbcluster.worker import process
from tests.support.waiting import until
assert not hasattr(builtins, "began"), "like numpy, this cannot be loaded twice in one process"
builtins.began = True
builtins.gate.arrive()
until(lambda: process.runner.interrupts.wanted)
signal.raise_signal(signal.SIGINT)  # The worker's own signal may still be on its way.
"""


def test_an_interrupt_reaches_the_tasks_subprocesses(worker, gate):
    task = worker.submit(lambda: gate.pause(subprocess.Popen(["sleep", "600"]).pid))
    (child,) = gate.reached()
    worker.interrupt(task)
    with pytest.raises(CancelledError, match="work was interrupted"):
        worker.result(task)
    until(lambda: not is_running(int(child)))


def test_a_task_may_catch_its_interrupt_and_return(worker, gate):
    def tidy():
        try:
            gate.pause()
        except KeyboardInterrupt:
            return "tidied up"

    task = worker.submit(tidy)
    gate.reached()
    worker.interrupt(task)
    assert worker.result(task) == "tidied up"


def test_an_interrupt_for_another_task_spares_the_running_one_and_is_remembered(worker, gate):
    def wait_for_the_interrupt():
        from nbcluster.worker import process

        until(lambda: "later" in process.runner.interrupts.wanted)
        return "finished"

    running = worker.submit(wait_for_the_interrupt)
    worker.interrupt("later")
    assert worker.result(running) == "finished"
    with pytest.raises(CancelledError):
        worker.result(worker.assign(worker.define(), arguments(function=gate.arrive), task="later"))
    assert gate.arrivals() == []


def test_a_shielded_block_runs_to_its_end(worker, gate):
    def shielded():
        from nbcluster.worker import process

        interrupts = process.runner.interrupts
        with interrupts.shielded():
            gate.arrive("entered")
            until(lambda: interrupts.running in interrupts.wanted)
            gate.arrive("finished the block")
        gate.arrive("went on")

    task = worker.submit(shielded)
    gate.reached()
    worker.interrupt(task)
    assert worker.expect(m.Done, id=task).value.error == m.CANCELLED
    assert gate.arrivals() == ["entered", "finished the block"]


def test_an_interrupted_coroutine_runs_its_cleanup(worker, gate):
    async def wait():
        try:
            gate.arrive("waiting")
            await asyncio.Event().wait()
        finally:
            gate.arrive("cleaned up")

    task = worker.submit(wait)
    gate.reached()
    worker.interrupt(task)
    with pytest.raises(CancelledError):
        worker.result(task)
    assert gate.arrivals() == ["waiting", "cleaned up"]


def test_a_task_that_is_cancelled_during_an_import_does_not_spoil_its_worker(fresh_worker, gate, tmp_path):
    (tmp_path / "touchy.py").write_text(HALF_IMPORTED)

    def use(linger):
        import builtins

        builtins.gate = gate
        sys.path.append(str(tmp_path))
        __import__("touchy")
        return gate.pause() if linger else "imported"

    first = fresh_worker.submit(use, linger=True)
    gate.reached()
    fresh_worker.interrupt(first)
    with pytest.raises(CancelledError):
        fresh_worker.result(first)
    assert fresh_worker.call(use, linger=False) == "imported"
