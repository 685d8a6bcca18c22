"""`num_returns=`, a method's `.options()`, and the check of arguments."""

import functools
import os
import warnings
from concurrent.futures import CancelledError

import numpy
import pytest

import nbcluster as nbc

pytestmark = pytest.mark.usefixtures("shared_cluster")


@nbc.remote
class Model:
    def __init__(self, size=1):
        self.size = size

    def pair(self, a, /, *, b=2):
        return a, b

    def crash_once(self, gate):
        gate.arrive()
        return os._exit(1) if len(gate.arrivals()) == 1 else "again"

    @staticmethod
    def double(n):
        return 2 * n


def test_num_returns_gives_a_ref_for_each_value():
    split = nbc.remote(num_returns=3)(lambda: (numpy.arange(100_000), nbc.put("inner"), None))
    array, inner, nothing = split.remote()
    assert nbc.remote(numpy.sum).remote(array).result() == 4_999_950_000
    assert array.result().flags.writeable
    assert (inner.result().result(), nothing.result()) == ("inner", None)
    assert type(split.options(num_returns=1).remote()) is nbc.Ref
    pair = nbc.remote(divmod, num_returns=2)
    assert pair.map([7], [2]) == [(3, 1)]
    with nbc.Executor() as pool:
        assert pool.submit(pair, 7, 2).result() == (3, 1)


def test_its_parts_arrive_while_every_cpu_is_taken():
    holder = Model.options(cpus=2).remote()
    assert nbc.get(holder.pair.options(num_returns=2).remote(1)) == [1, 2]


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda: (1, 2, 3), ValueError, "num_returns=2, but returned more"),
        (lambda: [1], ValueError, "num_returns=2, but returned 1"),
        (lambda: "ab", TypeError, "Return a tuple"),
        (lambda: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_wrong_number_or_an_error_fails_every_part(function, error, words):
    for ref in nbc.remote(function, num_returns=2).remote():
        with pytest.raises(error, match=words):
            ref.result()


def test_cancelling_or_stopping_a_part_reaches_the_task(gate):
    @nbc.remote(num_returns=2)
    def search():
        try:
            gate.pause()
        except KeyboardInterrupt:
            return "model", "score"

    model, score = search.remote()
    gate.reached()
    assert score.cancel()
    with pytest.raises(CancelledError):
        model.result()
    model, score = search.remote()
    gate.reached(2)
    while not nbc.wait([score], timeout=0.002)[0]:
        score.stop()
    assert nbc.get([model, score]) == ["model", "score"]


def test_bad_options_say_what_is_taken():
    with pytest.raises(ValueError, match="num_returns must be"):
        nbc.remote(abs, num_returns=0)
    with pytest.raises(ValueError, match="A generator takes no num_returns"):
        nbc.remote(lambda: (yield), num_returns=2)
    with pytest.raises(TypeError, match="The options are name=, num_returns=, retries="):
        Model.remote().pair.options(gpus=1)


def test_a_method_takes_a_name_and_retries_of_its_own(new_gate):
    actor = Model.options(restarts=2).remote()
    named = actor.crash_once.options(name="risky").options(retries=1)
    assert (
        nbc.remote(lambda call, gate: call.remote(gate).result()).remote(named, new_gate()).result()
        == "again"
    )
    assert "risky" in {task.name for task in nbc.tasks()}
    with pytest.raises(nbc.ActorDiedError, match="may have run"):
        actor.crash_once.remote(new_gate()).result()


def test_arguments_that_cannot_fit_warn_at_the_callers_line_and_still_fail_the_ref():
    actor = Model.remote()
    calls = {
        r"<lambda>\(a, b=\.\.\.\): missing a required argument: 'a'": nbc.remote(lambda a, b=1: a).remote,
        r"Model.pair\(a, /, \*, b=\.\.\.\): .* 'c'": functools.partial(actor.pair.remote, 1, c=3),
        "too many positional": functools.partial(actor.double.remote, 1, 2),
    }
    for words, call in calls.items():
        with pytest.warns(UserWarning, match=words) as caught:
            ref = call()
        assert caught[0].filename == __file__
        with pytest.raises(TypeError):
            ref.result()
    with pytest.warns(UserWarning, match=r"Model\(size=\.\.\.\)"):
        Model.remote(sise=2)


def test_arguments_that_fit_a_decorators_wrapper_do_not_warn():
    @functools.wraps(lambda seed, n: None)
    def seeded(n):
        return n

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert nbc.get([nbc.remote(seeded).remote(1), Model.remote(size=2).double.remote(n=2)]) == [1, 4]


def test_many_parts_share_one_worker():
    pair, before = nbc.remote(divmod, num_returns=2), {worker.pid for worker in nbc.workers()}
    parts = [part for n in range(300) for part in pair.remote(n, 3)]
    assert nbc.get(parts) == [part for n in range(300) for part in divmod(n, 3)]
    assert len({worker.pid for worker in nbc.workers()} - before) < 8  # Other tasks with no CPU get 32.
