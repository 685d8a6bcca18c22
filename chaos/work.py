"""What the storm's notebook does. This file is run as a cell, so its code travels as a user's does.

An interrupt may land on any line. So a Ref enters the ledger, with its expected value, in one step.
"""

import gc
import random
import sys
import time
from collections import Counter
from concurrent.futures import CancelledError

import nbcluster as nbc

LARGE = 1_500_000
"""Bytes. A node's store has memory for only a few of these."""
PATIENCE = 120
EXCUSES = (
    *(nbc.WorkerLostError, nbc.ActorDiedError, nbc.ObjectLostError, nbc.UnschedulableError),
    CancelledError,
)

ledger = []
actors = []
outcomes = Counter()
numbers = iter(range(1, 10**9))


@nbc.remote
def add(*terms, seconds=0.0):
    time.sleep(seconds)
    return sum(terms)


@nbc.remote
def fail(number):
    raise KeyError(number)


@nbc.remote
def make_block(number):
    return bytes([number % 256]) * LARGE


@nbc.remote
def weigh(*blocks):
    return [block.count(block[0]) + block[0] for block in blocks]


@nbc.remote
def count_leaves(depth):
    return sum(nbc.get([count_leaves.remote(depth - 1) for _ in range(2)])) if depth else 1


@nbc.remote
def box(number):
    return [make_block.remote(number)]


@nbc.remote
def unbox(boxed):
    return weigh.remote(boxed[0]).result()


@nbc.remote
def count_gpus(seconds):
    time.sleep(seconds)
    return len(nbc.context().gpu_ids)


@nbc.remote
class Clerk:
    latest = 0

    def note(self, number, seconds):
        assert number > self.latest, f"call {number} came after call {self.latest}"
        self.latest = number
        time.sleep(seconds)
        return number

    def delegate(self, number):
        return add.remote(number, 1).result()


def expect(ref, value):
    ledger.append((ref, value))
    return ref


def burst(dice):
    for number in range(dice.randrange(300)):
        expect(add.remote(number, 1), number + 1)
    expect(fail.remote(7), KeyError(7))


def slow_tasks(dice):
    task = add.options(
        retries=dice.randrange(3), cpus=dice.choice([None, 1, 0.5]), priority=dice.randrange(2)
    )
    refs = [expect(task.remote(number, seconds=dice.random() / 3), number) for number in range(6)]
    nbc.wait(refs, 3)
    dice.choice(refs).cancel()


def chain(dice):
    step = 0
    for number in range(dice.randrange(1, 30)):
        step = expect(add.remote(step, 1, seconds=0.005), number + 1)


def large_values(dice):
    first, second = next(numbers) % 256, next(numbers) % 256
    blocks = make_block.remote(first), nbc.put(bytes([second]) * LARGE)
    expect(blocks[0], bytes([first]) * LARGE)
    for _ in range(4):
        expect(weigh.remote(*blocks), [LARGE + first, LARGE + second])


def nested(dice):
    expect(count_leaves.remote(2), 4)
    expect(unbox.remote(box.remote(5)), [LARGE + 5]).result()


def actor_calls(dice):
    if not actors or dice.random() < 0.3:
        actors.append(Clerk.options(restarts=dice.choice([0, 5])).remote())
        del actors[:-3]
    clerk = dice.choice(actors)
    for _ in range(20):
        number = next(numbers)
        expect(clerk.note.remote(number, dice.random() / 50), number)
    expect(clerk.delegate.remote(1), 2)
    if dice.random() < 0.15:
        nbc.kill(clerk)


def group_round(dice):
    strategy = dice.choice(["pack", "spread", "strict_spread"])
    with nbc.placement_group([{"cpus": 1, "gpus": 1}] * 2, strategy=strategy) as group:
        for bundle in range(2):
            expect(count_gpus.options(group=group, bundle=bundle, gpus=1).remote(dice.random() / 3), 1)
        expect(Clerk.options(group=group).remote().note.remote(1, 0.05), 1)


def mapped(dice):
    assert add.map(range(50), progress=False) == list(range(50))


def executed(dice):
    with nbc.Executor() as pool:
        assert list(pool.map(abs, range(-20, 0))) == list(range(20, 0, -1))


ACTS = (burst, slow_tasks, chain, large_values, nested, actor_calls, group_round, mapped, executed)


def act(seed):
    dice = random.Random(seed)
    dice.choice(ACTS)(dice)


def is_excused(error):
    """Whether a fault can explain it. A deadlock, a lost head or a pickling error it cannot."""
    full = type(error) is nbc.ClusterError and "cannot store this value" in str(error)
    return full or isinstance(error, EXCUSES)


def audit(faultless=False):
    """Every Ref has the right value or a named error."""
    deadline = time.monotonic() + PATIENCE
    for ref, expected in ledger:
        try:
            got = ref.result(timeout=max(1, deadline - time.monotonic()))
        except Exception as error:
            if repr(error) != repr(expected) and (faultless or not is_excused(error)):
                raise
            outcomes["right" if repr(error) == repr(expected) else type(error).__name__] += 1
        else:
            assert got == expected, f"{ref} gave {got!r:.100}, not {expected!r:.100}"
            outcomes["right"] += 1


def let_go(shell):
    """Drop all that a user could, including the frames that IPython keeps of the last exception."""
    ledger.clear()
    actors.clear()
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None
    gc.collect()
    # An interrupt just before a `with` block, or inside its exit, leaves a group that has no variable.
    for group in nbc.groups():
        if group.state != "removed":
            shell.run_line_magic("cluster", f"cancel {group.id}")


def leftovers():
    resources = nbc.resources()
    work = [row for row in nbc.tasks() if row.state in ("waiting", "running")]
    work += [row for row in nbc.actors() if row.state != "dead"]
    work += [row for row in nbc.groups() if row.state != "removed"]
    work += [row for row in nbc.workers() if row.state == "busy"]
    return [*map(str, work), *[str(resources)] * (resources.free != resources.total)]
