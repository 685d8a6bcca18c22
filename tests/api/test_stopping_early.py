"""Stopping a task or a map, and keeping what it has found."""

import asyncio
import gc
import threading
from concurrent.futures import CancelledError

import pytest

import nbcluster as nbc
from nbcluster.client import shipping
from tests.support.waiting import is_running, until

pytestmark = pytest.mark.usefixtures("shared_cluster")


def best_so_far(gate, cleaning=None):
    try:
        gate.pause()
    except KeyboardInterrupt:
        return cleaning.pause("stopped") if cleaning else "stopped"
    return "finished"


class Searcher:
    def search(self, gate):
        return best_so_far(gate)


class AsyncSearcher:
    async def search(self, gate):
        try:
            gate.arrive()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "stopped"


def test_a_stopped_task_delivers_what_it_then_returns_also_to_work_that_waits(new_gate):
    gate, cleaning = new_gate(), new_gate()
    ref = nbc.remote(best_so_far).remote(gate, cleaning)
    later = nbc.remote(str.upper).remote(ref)
    gate.reached()
    ref.stop()
    cleaning.reached()
    ref.stop()  # It must not interrupt the saving.
    assert not ref.done()
    cleaning.open()
    assert nbc.get([ref, later]) == ["stopped", "STOPPED"]
    ref.stop()
    assert ref.result() == "stopped"


def test_a_task_that_has_not_started_or_does_not_catch_it_is_cancelled(gate):
    pause = nbc.remote(cpus=2)(lambda: gate.pause())
    running, waiting = pause.remote(), pause.remote()
    gate.reached()
    for ref, words in ((waiting, "was cancelled"), (running, "interrupted, and returned nothing")):
        ref.stop()
        with pytest.raises(CancelledError, match=words):
            ref.result()
    assert len(gate.arrivals()) == 1


def test_a_call_on_an_actor_is_stopped_whichever_of_its_running_calls_it_is(new_gate):
    gate, actor = new_gate(), nbc.remote(Searcher).remote()
    ref = actor.search.remote(gate)
    gate.reached()
    ref.stop()
    assert ref.result() == "stopped"
    gate, actor = new_gate(), nbc.remote(AsyncSearcher, concurrency=2).remote()
    refs = [actor.search.remote(gate) for _ in range(2)]
    gate.reached(2)
    for ref in reversed(refs):
        ref.stop()
        assert ref.result() == "stopped"


def test_a_forced_cancel_kills_a_task_with_no_interrupt_but_never_an_actor(new_gate):
    gate, cleaning = new_gate(), new_gate()
    ref = nbc.remote(best_so_far).remote(gate, cleaning)
    (pid,) = gate.reached()
    assert ref.cancel(force=True)
    until(lambda: not is_running(int(pid)))
    assert (cleaning.arrivals(), len(gate.arrivals())) == ([], 1)

    actor = nbc.remote(Searcher).remote()
    ref = actor.search.remote(gate)
    gate.reached(2)
    assert ref.cancel(force=True)
    gate.open()
    assert actor.search.remote(gate).result() == "finished"


def test_an_interrupted_map_keeps_its_finished_results(gate, capsys, interrupt):
    def press_stop():
        gate.reached(2)
        until(lambda: sum(task.state == "done" for task in nbc.tasks() if task.name == "half") == 2)
        interrupt()

    half = nbc.remote(lambda n: n / 2 if n < 2 else gate.pause(), name="half")
    threading.Thread(target=press_stop).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        half.map(range(5), progress=False)
    assert half.map([1]) == [0.5]
    for results in (caught.value.results, nbc.partial_results()):
        assert results[:2] == [0, 0.5]
        assert list(map(type, results[2:])) == [CancelledError] * 3
    assert "half was interrupted with 2 items done. nbc.partial_results()" in capsys.readouterr().err


def test_fail_fast_ends_a_map_at_its_first_error_wherever_that_is(gate):
    divide = nbc.remote(lambda n: gate.pause() if n is None else 1 / n)
    with pytest.raises(ZeroDivisionError) as caught:
        divide.options(cpus=2).map([2, 0, None], fail_fast=True)
    for results in (caught.value.results, nbc.partial_results()):
        assert list(map(type, results)) == [float, ZeroDivisionError, CancelledError]
    results = divide.map([None, 0], fail_fast=True, return_exceptions=True)
    assert list(map(type, results)) == [CancelledError, ZeroDivisionError]


def test_the_kept_results_of_a_failed_map_do_not_keep_its_callers_actors():
    def caller():
        actor = nbc.remote(Searcher, cpus=1).remote()  # noqa: F841
        with pytest.raises(ZeroDivisionError):
            nbc.remote(lambda n: 1 / n).map([0, 0])

    caller()
    gc.collect()
    until(lambda: nbc.resources().free["cpus"] == 2)
    assert list(map(type, nbc.partial_results())) == [ZeroDivisionError] * 2


def test_map_and_imap_pass_other_keywords_on_and_a_large_one_travels_once(monkeypatch):
    sizes, pack = [], shipping.pack
    monkeypatch.setattr(shipping, "pack", lambda *a, **k: sizes.append(a[1].size) or pack(*a, **k))
    pick = nbc.remote(lambda n, *, table, self: table[n] + self)
    assert pick.map(range(3), table=bytes(range(200)) * 1000, self=nbc.put(10)) == [10, 11, 12]
    assert sum(size > 200_000 for size in sizes) == 1
    assert list(pick.imap(range(2), table=[5, 6], self=1)) == [6, 7]


def test_a_stopped_task_can_return_what_its_map_had_finished(gate):
    @nbc.remote(cpus=0)
    def sweep():
        try:
            nbc.remote(cpus=2)(lambda n: nbc.resources() and gate.pause() if n else "first").map(range(300))
        except (KeyboardInterrupt, CancelledError) as error:
            return error.results, nbc.partial_results()

    ref = sweep.remote()
    gate.reached()
    ref.stop()
    assert [results[0] for results in ref.result()] == ["first", "first"]


def test_a_stopped_stream_ends_after_its_items(gate):
    @nbc.remote
    def scores():
        yield "first"
        yield best_so_far(gate)

    stream = scores.remote()
    gate.reached()
    stream.stop()
    assert stream.result() == ["first", "stopped"]
