"""Results that ride in messages stay within the budgets of the head and of their caller."""

import contextlib

import pytest

import nbcluster as nbc
from nbcluster.client.refs import value_of
from nbcluster.scheduler.lifecycle.small_values import HEAD_BUDGET, PROCESS_BUDGET
from tests.support.waiting import until

SIZE, COUNT = 200_000, 500


@nbc.remote
def make(number):
    return number.to_bytes(2, "big") * (SIZE // 2)


def number_of(data):
    assert data == data[:2] * (SIZE // 2)
    return int.from_bytes(data[:2], "big")


@pytest.fixture
def spilled(running_lab):
    nbc.connect(running_lab.file)

    def count():
        """Code and settings are there too, in files of other sizes."""
        found = 0
        for file in running_lab.temporary.glob("nbcluster-spill-*/*"):
            with contextlib.suppress(FileNotFoundError):
                found += 0 < file.stat().st_size - SIZE < 100
        return found

    return count


@pytest.mark.slow
def test_unread_results_spill_and_are_pulled_when_read(spilled):
    refs = [make.remote(number) for number in range(COUNT)]
    nbc.wait(refs, num_returns=COUNT)
    assert sum(len(value_of(ref).data) for ref in refs) <= PROCESS_BUDGET
    until(lambda: spilled() >= COUNT - HEAD_BUDGET // SIZE)

    everything = list(range(COUNT))
    assert list(map(number_of, nbc.get(refs))) == everything
    assert nbc.remote(number_of).map(refs[::50]) == everything[::50]
    assert nbc.remote(lambda *all: list(map(number_of, all))).remote(*refs).result() == everything
    assert nbc.remote(lambda held: number_of(held[0].result())).remote(refs).result() == 0
    del refs
    until(lambda: not spilled())


def test_map_returns_results_past_the_budget(spilled):
    assert list(map(number_of, make.map(range(200)))) == list(range(200))
