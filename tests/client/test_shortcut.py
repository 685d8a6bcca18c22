"""A caller that reads its own results from the socket."""

import contextlib
import random
import sys
import threading

import pytest

import nbcluster as nbc
from nbcluster.api import session
from nbcluster.client import shortcut
from nbcluster.client.refs import when_settled
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not shortcut.IS_POSSIBLE, reason="needs epoll")


@nbc.remote
class Counter:
    count = 0

    def add(self, text=""):
        print(text, end="")
        self.count += 1
        return self.count


@pytest.fixture
def counter(shared_cluster):
    counter = Counter.remote()
    assert counter.add.remote().result() == 1
    return counter


def test_a_loop_of_calls_takes_it_and_keeps_its_order_among_bursts(counter, monkeypatch):
    holds, taken = session.client().holds, []
    settle = holds.settle_if_plain
    monkeypatch.setattr(holds, "settle_if_plain", lambda it: taken.append(settle(it)) or taken[-1])
    seen = []
    for number in range(300):
        refs = [counter.add.remote() for _ in range(1 + number % 3)]
        seen += reversed([ref.result() for ref in reversed(refs)])
    assert seen == list(range(2, 602))
    assert any(taken)


def test_what_a_call_printed_is_there_when_it_returns(counter, capsys):
    for number in range(200):
        counter.add.remote(f"{number}\n" * (number % 2)).result()
        assert capsys.readouterr().out == f"{number}\n" * (number % 2)


def test_an_interrupt_at_any_step_loses_no_result(counter, monkeypatch):
    """Python runs a signal's handler when a function begins, and when one in C has returned."""
    wait, rng, places = shortcut.Shortcut.wait, random.Random(0), set()

    def perhaps_interrupt(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_name != "interrupted" and rng.random() < 0.07:
            places.add(frame.f_code.co_name)
            raise KeyboardInterrupt

    def interrupted(self, slot):
        sys.setprofile(perhaps_interrupt)
        try:
            wait(self, slot)
        finally:
            sys.setprofile(None)
            self.ring_again()  # The connection's thread would, within a second.

    for expected in range(2, 600):
        ref = counter.add.remote()
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(shortcut.Shortcut, "wait", interrupted)
            ref.result()
        assert ref.result(30) == expected
    assert {"wait", "_take_results", "settle_if_plain"} <= places
    until(lambda: not session.client().holds.unsettled)


def test_a_bell_that_was_left_silent_rings_again(counter):
    session.client()._shortcut._set_bell(0)
    assert nbc.nodes()


def test_a_caller_with_a_lock_does_not_wait_for_a_callback_that_wants_it(counter, gate):
    lock, is_called = threading.Lock(), threading.Event()

    def callback():
        is_called.set()
        with lock:
            pass

    slow = nbc.remote(lambda: gate.pause()).remote()
    when_settled(slow, callback)
    counter.add.remote().result()
    with lock:
        gate.open()
        assert is_called.wait(30)
        ref = counter.add.remote()
    assert ref.result() == 3
