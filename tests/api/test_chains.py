"""Tasks that are sent ahead behind their own input, and leases that are kept for the next call."""

import os
from concurrent.futures import CancelledError

import pytest

import nbcluster as nbc
from tests.support.waiting import until


@nbc.remote
def step(value, act=None):
    count = value[0] if isinstance(value, list) else value
    return act(count + 1) if act else count + 1


def chain(acts, length=120):
    step.map(range(50), progress=False)  # Only tasks that are known to be short are sent ahead.
    refs = [0]
    for number in range(1, length + 1):
        refs.append(step.remote(refs[-1], acts.get(number)))
    return refs


def test_each_step_has_its_value_whatever_kind_the_one_before_gave(shared_cluster):
    acts = {
        40: lambda n: [n, bytes(300_000)],
        60: lambda n: [n, nbc.put(n)],
        80: lambda n: [n, bytes(200_000)],
    }
    values = nbc.get(chain(acts)[1:])
    assert [it[0] if isinstance(it, list) else it for it in values] == list(range(1, 121))


def test_an_error_reaches_every_later_step_and_none_of_them_runs(shared_cluster, tmp_path):
    refs = chain({60: lambda n: n / 0, 61: lambda n: (tmp_path / "ran").touch()})
    assert refs[59].result() == 59
    for ref in refs[60:]:
        with pytest.raises(ZeroDivisionError):
            ref.result()
    assert not (tmp_path / "ran").exists()


def test_steps_behind_a_slow_one_wait_for_it_and_are_cancelled_with_it(shared_cluster, gate):
    refs = chain({60: lambda n: gate.pause()})
    gate.reached()
    assert "waits for 1 input" in str(nbc.why(refs[61]))
    assert refs[60].cancel()
    with pytest.raises(CancelledError):
        refs[-1].result()


def test_a_chain_goes_on_when_its_worker_is_killed(shared_cluster):
    refs = chain({60: lambda n: n if nbc.context().attempt else os._exit(1)})
    assert refs[-1].result() == 120


def test_a_lease_that_is_kept_holds_nothing_that_anyone_can_see_or_wants(shared_cluster):
    whole = nbc.remote(int, cpus=2)
    for number in range(30):
        assert step.remote(step.remote(number).result()).result() == number + 2
        if number % 2:
            assert nbc.resources().free == nbc.resources().total
        else:
            assert whole.remote().result() == 0
    until(lambda: all(worker.state != "busy" for worker in nbc.workers()))


@pytest.mark.slow
def test_no_step_runs_on_the_result_of_one_that_was_cancelled(shared_cluster, tmp_path):
    for attempt in range(25):
        ran = tmp_path / str(attempt)
        refs = chain({101: lambda n, ran=ran: ran.touch() or n})
        refs[70 + attempt].result()
        was_cancelled = refs[100].cancel()
        nbc.wait(refs[1:], 120)
        until(lambda: nbc.resources().free == nbc.resources().total)
        assert ran.exists() != was_cancelled
