"""Generators that run in the cluster, and `imap`."""

import asyncio
import itertools
import os
import pickle
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

import nbcluster as nbc
from nbcluster.worker.producing import ITEMS_AHEAD
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("shared_cluster")


def count(gate, stop=None):
    try:
        for number in itertools.islice(itertools.count(), stop):
            gate.arrive(number)
            yield number
    finally:
        gate.arrive("closed")


async def count_async(gate, stop=None):
    try:
        for number in itertools.islice(itertools.count(), stop):
            await asyncio.sleep(0)
            gate.arrive(number)
            yield number
    finally:
        gate.arrive("closed")


class Plain:
    count, count_async = staticmethod(count), staticmethod(count_async)

    def ping(self):
        return "pong"


class OnLoop(Plain):
    async def ping(self):
        return "pong"


PRODUCERS = {
    "task": lambda: nbc.remote(count),
    "async task": lambda: nbc.remote(count_async),
    "method": lambda: nbc.remote(Plain).remote().count,
    "async method": lambda: nbc.remote(Plain).remote().count_async,
    "method on a thread": lambda: nbc.remote(Plain, concurrency=2).remote().count,
    "method on a loop": lambda: nbc.remote(OnLoop).remote().count,
    "async method on a loop": lambda: nbc.remote(OnLoop).remote().count_async,
}


@pytest.mark.parametrize("kind", PRODUCERS)
def test_a_producer_stays_a_window_ahead_and_ends_with_its_stream(kind, new_gate):
    producer, gate = PRODUCERS[kind](), new_gate()
    assert [ref.result() for ref in producer.remote(new_gate(), 150)] == list(range(150))

    stream = producer.remote(gate)
    until(lambda: "paused" in nbc.why(stream))
    assert len(gate.arrivals()) == ITEMS_AHEAD
    assert nbc.get(list(itertools.islice(stream, 200))) == list(range(200))
    assert len(gate.arrivals()) <= 200 + ITEMS_AHEAD
    stream = None
    until(lambda: gate.arrivals()[-1] == "closed")


def test_an_item_arrives_while_the_generator_still_runs(gate):
    def slow():
        yield "first"
        yield gate.pause("second")

    stream = nbc.remote(slow).remote()
    assert isinstance(stream, nbc.Stream) and next(stream).result() == "first"
    assert not stream.done() and nbc.wait([stream], timeout=0) == ([], [stream])
    gate.open()
    assert nbc.wait([stream]) == ([stream], [])
    assert next(stream).result() == "second" and next(stream, None) is None
    assert repr(stream) == "<Stream slow, ended, 2 read>"


def test_large_items_pause_it_sooner(gate):
    def arrays():
        for number in itertools.count():
            gate.arrive()
            yield np.full(20_000_000, number, np.uint8)

    stream = nbc.remote(arrays).remote()
    until(lambda: "paused" in nbc.why(stream))
    assert len(gate.arrivals()) == 4
    assert [next(stream).result()[-1] for _ in range(6)] == list(range(6))


@pytest.mark.parametrize(
    ("last", "error"), [(lambda: 1 / 0, ZeroDivisionError), (threading.Lock, nbc.SerializationError)]
)
def test_an_error_comes_after_the_items_before_it(last, error):
    def failing():
        yield from range(3)
        yield last()

    seen = []
    with pytest.raises(error):
        for ref in nbc.remote(failing).remote():
            seen.append(ref.result())
    assert seen == [0, 1, 2]


def test_a_retry_repeats_no_item_and_is_told_of(capfd):
    def crashing():
        attempt = nbc.context().attempt
        for number in range(300):
            if number == (100, 200, None)[attempt]:
                os._exit(1)
            yield number, attempt

    assert nbc.get(nbc.remote(crashing).remote()) == [(number, number // 100) for number in range(300)]
    assert "starts again, skipping its first 200 items" in capfd.readouterr().err
    stream = nbc.remote(crashing, retries=0).remote()
    assert len(list(itertools.islice(stream, 100))) == 100
    with pytest.raises(nbc.WorkerLostError):
        next(stream)


def test_async_for_and_await(gate):
    async def read():
        first = [await ref async for ref in nbc.remote(count).remote(gate, 100)]
        return first, await nbc.remote(count).remote(gate, 100)

    assert asyncio.run(read()) == (list(range(100)), list(range(100)))


def test_a_timeout_loses_no_item(gate):
    def slow():
        yield from range(100)
        yield gate.pause(100)

    stream = nbc.remote(slow).remote()
    next(stream)
    with pytest.raises(TimeoutError, match="has not ended"):
        nbc.get(stream, timeout=0.2)
    assert next(stream).result() == 1
    gate.open()
    assert stream.result() == stream.result() == list(range(2, 101))


def test_cancel_keeps_what_has_arrived(gate):
    stream = nbc.remote(count).remote(gate)
    until(lambda: "paused" in nbc.why(stream))
    assert stream.cancel() and not stream.cancel()
    assert len(list(itertools.islice(stream, ITEMS_AHEAD))) == ITEMS_AHEAD
    with pytest.raises(CancelledError):
        next(stream)


def test_a_pipeline_runs_on_fewer_cpus_than_it_has_stages(gate):
    source, double = nbc.remote(count, cpus=2), nbc.remote(lambda x: 2 * x, cpus=2)

    @nbc.remote(cpus=2)
    def middle():
        for ref in source.remote(gate, 200):
            yield ref.result() + 1

    assert list(double.imap(middle.remote())) == list(range(2, 402, 2))


def test_a_stream_cannot_be_passed_on_but_its_items_can(gate):
    stream = nbc.remote(count).remote(gate, 3)
    with pytest.raises(nbc.SerializationError, match="Pass on its items"):
        nbc.remote(len).remote(stream)
    assert nbc.remote(nbc.get).remote(list(stream)).result() == [0, 1, 2]


def test_what_worked_with_generator_functions_before_streams_still_does(gate):
    class Summer:
        def numbers(self):
            yield from range(4)

        def total(self):
            return sum(self.numbers())

    function = nbc.remote(count)
    ref = function.remote(gate)
    until(ref.done)
    assert isinstance(ref, nbc.Ref) and ref.id in {task.id for task in nbc.tasks()}
    assert list(nbc.as_completed([ref])) == [ref] and list(function.__wrapped__(gate, 2)) == [0, 1]
    assert isinstance(function.map([gate], return_exceptions=True)[0], nbc.SerializationError)
    with nbc.Executor() as pool:
        assert isinstance(pool.submit(count, gate).exception(), nbc.SerializationError)
    handle = nbc.remote(Summer).remote()
    assert handle.total.remote().result() == 6
    assert pickle.loads(pickle.dumps(handle.numbers)).remote().result() == [0, 1, 2, 3]


@pytest.mark.parametrize("ordered", [True, False])
def test_imap_takes_an_endless_iterable_as_results_are_read(ordered):
    numbers = itertools.count()
    results = nbc.remote(lambda x: -x).imap(numbers, ordered=ordered, ahead=5)
    taken = list(itertools.islice(results, 100))
    submitted = next(numbers)
    assert submitted <= 105 and len(set(taken)) == 100 and set(taken) <= {-x for x in range(submitted)}
    assert not ordered or taken == [-x for x in range(100)]


def test_unordered_imap_passes_a_slow_item_and_leaving_it_cancels_the_rest(gate):
    results = nbc.remote(lambda x: x or gate.pause()).imap(range(4), ordered=False)
    assert sorted(itertools.islice(results, 3)) == [1, 2, 3]
    del results
    until(lambda: nbc.resources().free["cpus"] == 2)


def test_imap_raises_an_error_in_its_place():
    def items():
        yield from (1, 2)
        raise OSError("the source broke")

    inverse, seen = nbc.remote(lambda x: 1 / x), []
    with pytest.raises(ZeroDivisionError):
        seen += inverse.imap([1, 2, 0, 4])
    with pytest.raises(OSError, match="the source broke"):
        seen += inverse.imap(items())
    assert seen == [1, 0.5, 1, 0.5]
    assert [type(each) for each in inverse.imap([0, 1], return_exceptions=True)] == [ZeroDivisionError, float]
    with pytest.raises(ValueError, match="ahead"):
        inverse.imap([1], ahead=0)


def test_an_imap_that_has_raised_does_not_go_on_to_look_complete():
    results = nbc.remote(lambda x: 1 / x).imap([0, 1])
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(RuntimeError, match="ZeroDivisionError has ended this imap"):
        list(results)


def test_a_function_that_returns_a_generator_is_told_how_to_stream(gate):
    with pytest.raises(nbc.SerializationError, match="own body has `yield`"):
        nbc.remote(lambda: count(gate)).remote().result()


def test_why_tells_of_a_call_behind_a_paused_stream(gate):
    actor = nbc.remote(Plain).remote()
    streams = [actor.count.remote(gate), actor.count.remote(gate)]
    until(lambda: "concurrency= takes calls meanwhile" in nbc.why())
    assert all(stream.cancel() for stream in streams)
