from datetime import datetime, timezone

import pytest

from nbcluster.jupyter.kernel.page_clock import PageClock


def ages(*messages):
    """Each message is its date on the page's clock, and its arrival on the kernel's."""
    clock = PageClock()
    return [
        round(now - clock.made_at({"date": datetime.fromtimestamp(date, timezone.utc), "session": "a"}, now))
        for date, now in messages
    ]


@pytest.mark.parametrize("start", [1_000, 1_900_000_000])
def test_a_message_that_was_held_up_is_old_whatever_the_pages_clock_says(start):
    assert ages((start, 50), (start + 10, 90), (start + 41, 91)) == [0, 30, 0]


def test_messages_that_were_held_up_together_are_all_old():
    assert ages((1000, 0), (1010, 40), (1010.2, 40)) == [0, 30, 30]


def test_a_clock_that_is_put_back_costs_one_message():
    assert ages((5000, 0), (1410, 10), (1415, 15), (1420, 20)) == [0, 3600, 0, 0]


def test_a_clock_that_is_put_forward_costs_nothing():
    assert ages((1000, 0), (4610, 10), (4620, 20)) == [0, 0, 0]


def test_a_message_with_no_date_is_taken_as_prompt():
    assert PageClock().made_at({}, 7.0) == 7.0
