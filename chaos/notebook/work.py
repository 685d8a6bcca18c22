"""The storm's tasks, actors and groups."""

import itertools
import os
import time
from pathlib import Path

import nbcluster as nbc
from chaos.notebook.ledger import ENDLESS_RETRIES, expect, numbers, ran, ticket

LARGE = 1_500_000
"""Bytes. A node's store has memory for only a few of these."""
LINK = 300_000
"""Bytes. Just enough to stay in the store of the node that made them."""

actors = []


@nbc.remote
def add(*terms, seconds=0.0):
    time.sleep(seconds)
    return sum(terms)


@nbc.remote
def counted(ticket, number, seconds):
    ran(ticket)
    time.sleep(seconds)
    return number


@nbc.remote(retries=ENDLESS_RETRIES)
def next_link(ticket, before):
    ran(ticket)
    return bytes([before[-1] + 1]) * LINK


@nbc.remote(labels={"place": "c"})
def reverse_file(source, target):
    Path(target).write_bytes(Path(source).read_bytes()[::-1])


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


@nbc.remote(resources={"seat": 1})
class Clerk:
    latest = 0

    def note(self, ticket, number, seconds):
        ran(ticket)
        assert number > self.latest, f"call {number} came after call {self.latest}"
        self.latest = number
        time.sleep(seconds)
        return number

    def delegate(self, number):
        return add.remote(number, 1).result()


def burst(dice):
    for number in range(dice.randrange(300)):
        expect(add.remote(number, 1), number + 1)
    expect(fail.remote(7), KeyError(7))


def slow_tasks(dice):
    retries = dice.randrange(3)
    task = counted.options(retries=retries, cpus=dice.choice([None, 1, 0.5]), priority=dice.randrange(2))
    refs = [expect(task.remote(ticket("task", retries), n, dice.random() / 3), n) for n in range(6)]
    nbc.wait(refs, 3)
    dice.choice(refs).cancel()


def tasks_that_run_once(dice):
    for number in range(30):
        expect(counted.options(retries=0).remote(ticket("task"), number, dice.random() / 30), number)


def chain(dice):
    step = 0
    for number in range(dice.randrange(1, 30)):
        step = expect(add.remote(step, 1, seconds=0.005), number + 1)


def large_chain(dice):
    """Only its end is kept, so a lost node costs every step. Nothing may make it fail for good."""
    link, length = b"\0", dice.randrange(1, 7)
    for _ in range(length):
        link = next_link.remote(ticket("chain-link", ENDLESS_RETRIES), link)
    expect(link, lambda got: got == bytes([length]) * LINK, may_be_lost=False)


def file_task(dice):
    name, content = f"task{next(numbers)}", os.urandom(dice.choice([10, 100_000, 2_000_000]))
    Path(f"{name}.in").write_bytes(content)
    done = reverse_file.remote(f"{name}.in", f"{name}.out")
    expect(done, lambda _: Path(f"{name}.out").read_bytes() == content[::-1])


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
        expect(clerk.note.remote(ticket("actor-call"), number, dice.random() / 50), number)
    expect(clerk.delegate.remote(1), 2)
    if dice.random() < 0.15:
        nbc.kill(clerk)


def group_round(dice):
    strategy = dice.choice(["pack", "spread", "strict_spread"])
    bundles = [{"cpus": 1, "gpus": 1, "seat": 1}] * 2
    with nbc.placement_group(bundles, strategy=strategy) as group:
        for bundle in range(2):
            expect(count_gpus.options(group=group, bundle=bundle, gpus=1).remote(dice.random() / 3), 1)
        expect(Clerk.options(group=group).remote().note.remote(ticket("actor-call"), 1, 0.05), 1)


def mapped(dice):
    assert add.map(range(50), progress=False) == list(range(50))


def mapped_lazily(dice):
    assert list(itertools.islice(add.imap(itertools.count()), 40)) == list(range(40))


def executed(dice):
    with nbc.Executor() as pool:
        assert list(pool.map(abs, range(-20, 0))) == list(range(20, 0, -1))
