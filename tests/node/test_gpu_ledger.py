"""Telling our memory on a GPU from other programs', however little NVML says about processes."""

import pytest

from nbcluster.node.gpu_ledger import RELEASE_TIME, GpuLedger, Presence

WORKER, NEXT_WORKER, STRANGER = 10, 11, 20
LISTINGS = {
    "exact": lambda sizes: sizes,
    "host pids": lambda sizes: {pid + 1000: size for pid, size in sizes.items()},
    "no sizes": dict.fromkeys,
    "nothing": lambda sizes: {},
}


class Card:
    def __init__(self, listing):
        self.listing, self.now = listing, 100.0
        self.ledger = GpuLedger(is_local=lambda pid: pid < 1000)

    def read(self, sizes, workers=(), leased=False, unlisted=0, after=1):
        self.now += after
        used, presence = sum(sizes.values()) + unlisted, Presence(frozenset(workers), leased)
        return self.ledger.others(self.now, used, LISTINGS[self.listing](sizes), workers, presence)

    def load(self, size, beside):
        """Work takes that much, and leaves its worker idle."""
        self.read(beside, [WORKER], leased=True)
        return self.read({**beside, WORKER: size}, [WORKER])


@pytest.fixture(params=LISTINGS)
def card(request):
    return Card(request.param)


def test_an_idle_worker_stays_ours_while_strangers_come_and_go(card):
    assert card.load(10, beside={STRANGER: 2}) == 2
    assert card.read({WORKER: 10, STRANGER: 2}, [WORKER], after=1800) == 2
    assert card.read({WORKER: 10}, [WORKER]) == 0
    assert card.read({WORKER: 10, STRANGER: 5}, [WORKER]) == 5


def test_a_stranger_that_leaves_while_our_work_runs_is_forgotten(card):
    card.read({STRANGER: 7}, [WORKER], leased=True)
    assert card.read({STRANGER: 7, WORKER: 9}, [WORKER], leased=True) == 7
    assert card.read({WORKER: 9}, [WORKER]) == 0


@pytest.mark.parametrize("still_listed", [False, True])
def test_an_ended_workers_memory_is_ours_until_it_should_have_been_freed(card, still_listed):
    card.load(10, beside={STRANGER: 2})
    sizes, unlisted = ({STRANGER: 2, WORKER: 10}, 0) if still_listed else ({STRANGER: 2}, 10)
    assert card.read(sizes, unlisted=unlisted) == card.read(sizes, unlisted=unlisted) == 2
    assert card.read(sizes, unlisted=unlisted, after=RELEASE_TIME) == 12


def test_a_worker_that_replaces_another_is_ours_too(card):
    card.load(10, beside={STRANGER: 2})
    assert card.read({STRANGER: 2, WORKER: 10}, [WORKER], leased=True) == 2
    assert card.read({STRANGER: 2, NEXT_WORKER: 12}, [NEXT_WORKER]) == 2
    assert card.read({STRANGER: 2, NEXT_WORKER: 12}, [NEXT_WORKER], after=1800) == 2


def test_a_worker_that_lived_only_between_two_readings_is_released_too(card):
    card.read({}, leased=True)
    assert card.read({}, unlisted=10) == card.read({}, unlisted=10) == 0


def test_a_stranger_that_arrives_while_our_work_runs_counts_at_the_latest_when_we_have_left(card):
    card.read({}, [WORKER], leased=True)
    assert card.read({STRANGER: 9}, [WORKER], leased=True) == (9 if card.listing == "exact" else 0)
    card.read({STRANGER: 9})
    assert card.read({STRANGER: 9}, after=RELEASE_TIME) == 9


def test_a_reading_taken_in_the_middle_of_a_change_leaves_no_trace(card):
    card.load(10, beside={})
    card.read({WORKER: 10, STRANGER: 3}, [WORKER], unlisted=-3)
    assert card.read({WORKER: 10, STRANGER: 3}, [WORKER]) == 3


def test_once_our_processes_are_recognised_unlisted_growth_is_never_ours():
    card = Card("exact")
    card.read({WORKER: 1}, [WORKER], leased=True)
    assert card.read({WORKER: 2}, [WORKER], leased=True, unlisted=9) == 9
