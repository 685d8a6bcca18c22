"""Actors that run several calls at once, on threads or on an event loop."""

import asyncio
from concurrent.futures import CancelledError

import pytest


def test_a_threaded_actor_reads_no_more_calls_than_it_can_run(fresh_worker, gate):
    class Actor:
        def pause(self, name):
            gate.pause(name)
            print(name)
            return name

    worker = fresh_worker
    worker.become(Actor, concurrency=2)
    calls = [worker.submit_method("pause", name, tag=name) for name in "abc"]
    assert sorted(gate.reached(2)) == ["a", "b"]
    assert worker.handle.take_back() == calls[2:]
    gate.open()
    assert [worker.result(call) for call in calls[:2]] == ["a", "b"]
    assert [worker.printed(tag=name) for name in "ab"] == ["a\n", "b\n"]


def test_an_async_actor_overlaps_its_calls_and_an_interrupt_cancels_only_one(fresh_worker):
    class Actor:
        def __init__(self):
            self.event = asyncio.Event()

        async def wait(self):
            print("waiting")
            return await self.event.wait()

        def release(self):
            self.event.set()

    worker = fresh_worker
    worker.become(Actor, asynchronous=True, concurrency=3)
    cancelled, kept = worker.submit_method("wait"), worker.submit_method("wait")
    worker.until(lambda: worker.printed().count("waiting") == 2)
    worker.interrupt(cancelled)
    with pytest.raises(CancelledError):
        worker.result(cancelled)
    worker.submit_method("release")
    assert worker.result(kept) is True
