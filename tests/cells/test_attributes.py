import weakref

import pandas as pd

from nbcluster.cells.attributes import public_names


class Slotted:
    __slots__ = ("_private", "size")


class Plain:
    kind = "plain"


def test_a_table_offers_the_columns_that_can_be_typed_as_attributes():
    names = public_names(pd.DataFrame(columns=["price", "two words", 3]))
    assert {"price", "groupby"} <= set(names) and "two words" not in names


def test_slots_are_offered_and_odd_objects_do_no_harm():
    odd = Plain()
    vars(odd).update({1: 2} | {f"field{number}": 0 for number in range(5_000)})
    assert public_names(Slotted()) == ["size"]
    assert public_names(weakref.proxy(Plain())) == []
    assert "kind" in public_names(odd) and len(public_names(odd)) <= 1_001
