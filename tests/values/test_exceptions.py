"""What a raised exception keeps on its way to the caller."""

import builtins
import dataclasses
import sys
import threading
import traceback

import pytest

import nbcluster as nbc
from nbcluster.values import pickling


def raised_by(function):
    with pytest.raises(Exception) as caught:
        nbc.remote(function).remote().result()
    return caught.value


def test_slots_survive_beside_one_that_cannot_be_pickled(shared_cluster):
    class Busy(OSError):
        __slots__ = ("code", "lock")

    def fail():
        error = Busy(16, "busy", "a.txt")
        error.code, error.lock = 7, threading.Lock()
        raise error

    error = raised_by(fail)
    assert (type(error), str(error), error.code) == (Busy, "[Errno 16] busy: 'a.txt'", 7)
    assert error.lock.startswith("<unlocked")


def test_a_frozen_exception_keeps_its_cause(shared_cluster):
    @dataclasses.dataclass(frozen=True)
    class Refused(Exception):
        code: int

    def fail():
        raise Refused(3) from KeyError("k")

    error = raised_by(fail)
    assert (type(error), error.code, repr(error.__cause__)) == (Refused, 3, "KeyError('k')")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_the_members_of_a_group_keep_their_frames_and_causes(shared_cluster):
    def fail():
        try:
            raise ValueError("member") from KeyError("k")
        except ValueError as error:
            raise builtins.ExceptionGroup("group", [error]) from None

    (member,) = raised_by(fail).exceptions
    assert repr(member.__cause__) == "KeyError('k')"
    assert [frame.name.split(".")[-1] for frame in traceback.extract_tb(member.__traceback__)] == ["fail"]


def test_an_exception_with_a_very_long_chain_travels_without_it():
    error = None
    for attempt in range(2_000):
        earlier, error = error, ValueError(attempt)
        error.__context__ = earlier
    copy = pickling.loads(pickling.dumps(error))
    assert (copy.args, copy.__context__) == ((1_999,), None)
