"""The storm's streams. Each item must come once and in order, however often its generator is started."""

import asyncio
import itertools
import time
from collections import Counter

import nbcluster as nbc
from chaos.notebook.ledger import ENDLESS_RETRIES, PATIENCE, is_excused, ran, ticket

readers = []
streamed = Counter()


@nbc.remote(resources={"seat": 1})
def count_to(ticket, end, padding, fails=False):
    ran(ticket)
    for index in itertools.islice(itertools.count(), end):
        time.sleep(0.002)
        yield index, bytes(padding)
    if fails:
        raise KeyError(end)


@nbc.remote(resources={"seat": 1})
class Narrator:
    async def count_to(self, ticket, end, padding, fails):
        ran(ticket)
        for index in range(end):
            await asyncio.sleep(0.002)
            yield index, bytes(padding)
        if fails:
            raise KeyError(end)


class Reader:
    def __init__(self, stream, end, fails, may_be_lost):
        self.stream, self.end, self.fails, self.may_be_lost = stream, end, fails, may_be_lost
        self.items, self.error = [], None
        self.interrupts = 0
        """Each may cost an item that was taken and not yet kept, as in any loop."""

    def read(self, most=None):
        self.interrupts += 1
        try:
            self.items.extend(itertools.islice(self.stream, 0 if self.error else most))
        except Exception as error:
            self.error = error.with_traceback(None)
        self.interrupts -= 1

    def audit(self, was_given_up):
        self.read()
        skipped = 0
        for position, item in enumerate(self.items):
            try:
                index = item.result(timeout=PATIENCE)[0]
            except Exception as error:
                if not is_excused(error, self.may_be_lost, was_given_up):
                    raise
                streamed[type(error).__name__] += 1
                continue
            assert skipped <= index - position <= self.interrupts, f"item {position} of a stream is {index}"
            skipped = index - position
            streamed["right"] += 1
        if self.error and is_excused(self.error, self.may_be_lost, was_given_up):
            return
        assert repr(self.error) == repr(KeyError(self.end) if self.fails else None), repr(self.error)
        missing = self.end - len(self.items)
        assert 0 <= missing <= self.interrupts, f"a stream gave {len(self.items)} items of {self.end}"


def _follow(dice, start, may_be_lost):
    """Read a part now. The rest is read when two more streams have begun, or in the audit."""
    end, padding = dice.choice([(200, 0), (100, 0), (30, 5000), (4, 300_000)])
    fails = dice.random() < 0.2
    for earlier in readers[:-2]:
        earlier.read()
    readers.append(Reader(start(end, padding, fails), end, fails, may_be_lost or padding > 5000))
    readers[-1].read(dice.randrange(end))


def task_stream(dice):
    retries = dice.choice([0, 2, ENDLESS_RETRIES, ENDLESS_RETRIES])
    task = count_to.options(retries=retries)
    _follow(dice, lambda *shape: task.remote(ticket("stream", retries), *shape), retries < ENDLESS_RETRIES)


def actor_stream(dice):
    narrator = Narrator.options(restarts=dice.choice([0, 5])).remote()
    _follow(dice, lambda *shape: narrator.count_to.remote(ticket("actor-stream"), *shape), True)


def dropped_stream(dice):
    """It never ends, so it keeps its seat unless it is cancelled."""
    stream = count_to.remote(ticket("stream", 2), None, 0)
    for index, item in zip(range(dice.randrange(20)), stream, strict=False):
        assert item.result()[0] == index


def audit_streams(was_given_up):
    while readers:
        readers.pop(0).audit(was_given_up)
