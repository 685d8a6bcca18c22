import itertools
import os
import threading
from concurrent.futures import CancelledError

import numpy
import pytest

import nbcluster as nbc
from tests.support.waiting import until


class Model:
    def __init__(self, weights=2):
        self.weights = weights

    def __call__(self, item, plus=0):
        return self.weights * item + plus

    def run(self, function):
        return function()

    def both(self, batch):
        return batch, batch

    def predict(self, batch):
        return self.weights / numpy.array(batch) if all(batch) else batch[1:]


@pytest.fixture
def pool(shared_cluster):
    with nbc.ActorPool(Model, 2, cpus=1) as pool:
        nbc.get([actor.run.remote(os.getpid) for actor in pool.actors])
        yield pool


def test_map_and_imap_give_results_in_order_singly_and_in_batches(pool):
    assert pool.map(range(500), plus=1) == [2 * n + 1 for n in range(500)]
    assert pool.map([]) == []
    assert pool.map([1, 2, 3], itertools.count()) == [2, 5, 8]
    assert list(pool.imap(iter([1, 2, 4, 8, 16]), method="predict", batch_size=2)) == [2, 1, 0.5, 0.25, 0.125]
    assert sorted(pool.imap(range(50), ordered=False)) == list(range(0, 100, 2))
    assert nbc.remote(cpus=0)(lambda: pool.map([1, nbc.put(2)])).remote().result() == [2, 4]
    assert (len(pool), repr(pool)) == (2, "<pool of 2 Model actors>")


def test_imap_takes_only_so_many_items_ahead(pool):
    taken = itertools.count()
    results = pool.imap(taken, ahead=5)
    assert list(itertools.islice(results, 100)) == list(range(0, 200, 2))
    results.close()
    assert next(taken) <= 105


def test_a_busy_actor_is_passed_over(pool, gate):
    results = pool.imap([gate.pause, *[os.getpid] * 100], method="run", ordered=False)
    others = set(itertools.islice(results, 100))
    assert len(others) == 1 and str(*others) not in gate.reached()
    gate.open()
    assert list(results) == [None]


def test_errors_stand_in_their_items_places(pool, gate):
    with pytest.raises(ValueError, match="took a batch of 2 items, and returned 1 result") as caught:
        pool.map([1, 2, 0, 4, 8], method="predict", batch_size=2)
    assert caught.value.results == [2, 1, caught.value, caught.value, 0.25]
    with pytest.raises(ValueError, match="returned a tuple"):
        pool.map(["ab", "cd"], method="both", batch_size=2)
    results = pool.map([1, None, threading.Lock()], return_exceptions=True)
    assert list(map(type, results)) == [int, TypeError, nbc.SerializationError]
    with pytest.raises(ZeroDivisionError):
        pool.map([gate.pause, lambda: 1 / 0, *[gate.pause] * 9], method="run", fail_fast=True)
    assert list(map(type, nbc.partial_results())) == [
        CancelledError,
        ZeroDivisionError,
        *[CancelledError] * 9,
    ]
    results = pool.imap(1 // n for n in (1, 0))
    assert next(results) == 2
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_dead_actors_items_go_to_another(pool, gate, capsys):
    def crash_once():
        gate.arrive()
        return os._exit(1) if len(gate.arrivals()) == 1 else 0

    assert pool.map([*[int] * 200, crash_once, *[int] * 2000], method="run") == [0] * 2201
    assert "exited with code 1" in (text := capsys.readouterr().err) and "goes on with 1 actor" in text
    assert len(pool) == 1


def test_an_item_that_is_tried_again_is_as_it_was(pool, gate):
    class Frame:
        def __call__(self):
            if self.number == 0 and not gate.arrivals():
                gate.arrive()
                os._exit(1)
            return self.number

    def refilled(frame):
        for number in range(20):
            frame.number = number
            yield frame

    assert pool.map(refilled(Frame()), method="run") == list(range(20))


def test_an_item_that_kills_every_actor_costs_no_other_its_result(pool):
    with pytest.raises(nbc.ActorDiedError, match="exited with code 3") as caught:
        pool.map([int, lambda: os._exit(3), *[int] * 300], method="run")
    assert caught.value.results == [0, caught.value, *[0] * 300]
    with pytest.raises(nbc.ActorDiedError, match="exited with code 3"):
        pool.map([1])


def test_an_item_that_kills_its_actors_fails_alone_and_restarts_bring_them_back(shared_cluster):
    with nbc.ActorPool(Model, 1, restarts=2) as pool:
        results = pool.map(
            [*[int] * 20, lambda: os._exit(1), *[int] * 20], method="run", return_exceptions=True
        )
    assert [n for n, result in enumerate(results) if result != 0] == [20]
    assert type(results[20]) is nbc.ActorDiedError


def test_one_for_each_gpu_and_none_outlives_its_pool(shared_cluster):
    pool = nbc.ActorPool(nbc.remote(Model), each="gpu", kwargs={"weights": numpy.ones(100_000)})
    assert nbc.get([actor.run.remote(lambda: nbc.context().gpu_ids) for actor in pool.actors]) == [[0], [1]]
    assert [each.sum() for each in pool.map([3])] == [300_000]
    del pool
    until(lambda: nbc.resources().free["gpus"] == 2)


def test_an_actor_that_has_no_room_to_start_holds_up_no_item(shared_cluster):
    with nbc.ActorPool(Model, 3, cpus=2, args=[3]) as pool:
        assert pool.map(range(10)) == list(range(0, 30, 3))
    with pytest.raises(nbc.ActorDiedError, match="has been closed"):
        pool.map([1])


def test_mistakes_say_what_to_do(shared_cluster):
    class Broken(Model):
        def __init__(self):
            raise OSError("no weights")

    for error, words, mistake in [
        (TypeError, "takes a class", lambda: nbc.ActorPool(abs, 2)),
        (TypeError, "needs either a size", lambda: nbc.ActorPool(Model)),
        (TypeError, "args takes a list", lambda: nbc.ActorPool(Model, 1, args="bert")),
        (ValueError, "It has: both, predict, run", lambda: nbc.ActorPool(Model, 1).map([1], method="fit")),
        (nbc.UnschedulableError, "GPU", lambda: nbc.ActorPool(Model, 1, gpus=9).map([1])),
        (nbc.ActorDiedError, "no weights", lambda: nbc.ActorPool(Broken, 1).map([1])),
    ]:
        with pytest.raises(error, match=words):
            mistake()
