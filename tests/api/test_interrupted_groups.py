"""An interrupt at each step of `with nbc.placement_group(...)`, in turn."""

import gc
import inspect
import sys
from contextlib import ExitStack, suppress

import pytest

import nbcluster as nbc
from nbcluster.api import actors, groups, session
from nbcluster.client.connection import Connection
from nbcluster.protocol import messages as m

pytestmark = pytest.mark.usefixtures("shared_cluster")


def succeeding():
    with nbc.placement_group([{"cpus": 1}]) as group:
        return group


def failing():
    with suppress(ValueError), nbc.placement_group([{"cpus": 1}]):
        raise ValueError


def free_cpus():
    return nbc.resources().free["cpus"]


def trace(block, on_step):
    """A step is an opcode of the code that makes and ends a group, or the start of any of our functions."""
    whole = {each.__code__ for each in (block, actors.end, Connection.send, Connection.submit)}

    def tracer(frame, event, _):
        code = frame.f_code
        if event in ("call", "opcode") and code.co_name != "__del__":
            if code in whole or frame.f_globals["__name__"].startswith("nbcluster."):
                on_step((code, frame.f_lasti, frame.f_lineno, frame.f_back.f_code))
        frame.f_trace_opcodes = True
        return tracer if code in whole or code.co_filename == groups.__file__ else None

    sys._getframe().f_trace_opcodes = True  # Python 3.12 wants this before `settrace`.
    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        block()
    finally:
        sys.settrace(previous)


def steps_to_cover(block):
    """All but those from `reserve`'s return to `__enter__`'s first statement, which no code here can see."""
    steps = {}
    block()
    trace(block, steps.setdefault)
    steps = list(steps)
    last_line = [line for code, _, line, _ in steps if code is groups.reserve.__code__][-1]
    returning = next(n for n, step in enumerate(steps) if step[::2] == (groups.reserve.__code__, last_line))
    enter = groups.PlacementGroup.__enter__.__code__
    lines, first = inspect.getsourcelines(enter)
    guarded = first + [line.strip() for line in lines].index("try:") + 1
    entered = next(n for n, step in enumerate(steps) if step[::2] == (enter, guarded))
    return steps[:returning] + steps[entered:]


@pytest.mark.slow
@pytest.mark.parametrize("block", [succeeding, failing])
def test_an_interrupt_at_any_step_leaves_no_group(block):
    leaks, interrupts = [], []
    steps = steps_to_cover(block)
    for target in steps:

        def interrupt(step, target=target):
            if step == target:
                raise KeyboardInterrupt

        try:
            trace(block, interrupt)
        except KeyboardInterrupt as error:
            interrupts.append(error)  # A notebook keeps the traceback too.
        if free_cpus() != 2:
            leaks.append(f"{target[0].co_name}, line {target[2]}")
            for group in nbc.groups():
                session.client().send(m.End(group.id, "it leaked"))
    assert not leaks
    assert len(interrupts) > len(steps) / 2


def test_looking_at_exit_removes_nothing():
    group = nbc.placement_group([{"cpus": 1}])
    group.wait()
    inspect.getmembers(group)
    with group:
        assert callable(group.__exit__)
        gc.collect()
        assert free_cpus() == 1
    assert free_cpus() == 2


def test_a_group_can_be_entered_by_an_exit_stack_or_by_hand():
    with ExitStack() as stack:
        stack.enter_context(nbc.placement_group([{"cpus": 1}]))
        by_hand = nbc.placement_group([{"cpus": 1}])
        assert hasattr(by_hand, "__exit__")
        by_hand.__enter__()
        gc.collect()
        assert free_cpus() == 0
        by_hand.__exit__(None, None, None)
        assert free_cpus() == 1
    assert free_cpus() == 2
