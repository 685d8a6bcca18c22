"""What the storm's notebook expects, and the audit of it.

An interrupt may land on any line. So a Ref enters the ledger, with its expected value, in one step.
"""

import os
import time
from collections import Counter
from concurrent.futures import CancelledError

import nbcluster as nbc

PATIENCE = 120
ENDLESS_RETRIES = 1000
LOSSES = (nbc.WorkerLostError, nbc.ActorDiedError, nbc.ObjectLostError, CancelledError)

ledger = []
outcomes = Counter()
numbers = iter(range(1, 10**9))


def ticket(kind, retries=0):
    return f"{kind} {retries + 1} {os.urandom(8).hex()}"


def ran(ticket):
    """Work that has a ticket calls this first."""
    with open(os.environ["CHAOS_RUNS"], "a") as file:
        file.write(f"{ticket}\n")


def expect(ref, value, may_be_lost=True):
    """`value` may be a function that checks the result."""
    ledger.append((ref, value, may_be_lost))
    return ref


def is_excused(error, may_be_lost=True, was_given_up=False):
    """Whether a fault can explain it. A deadlock, a restarted head or a pickling error it cannot."""
    full = type(error) is nbc.ClusterError and "cannot store this value" in str(error)
    excuses = (nbc.UnschedulableError, *LOSSES * may_be_lost, *[nbc.ClusterLostError] * was_given_up)
    return full or isinstance(error, excuses)


def backlog():
    return sum(not ref.done() for ref, *_ in ledger[-1000:])


def audit_refs(was_given_up):
    """Every Ref has the right value or a named error."""
    deadline = time.monotonic() + PATIENCE
    for ref, expected, may_be_lost in ledger:
        try:
            got = ref.result(timeout=max(1, deadline - time.monotonic()))
        except Exception as error:
            if repr(error) != repr(expected) and not is_excused(error, may_be_lost, was_given_up):
                raise
            outcomes["right" if repr(error) == repr(expected) else type(error).__name__] += 1
        else:
            is_right = expected(got) if callable(expected) else got == expected
            assert is_right, f"{ref} gave {got!r:.100}, not {expected!r:.100}"
            outcomes["right"] += 1
    ledger.clear()
