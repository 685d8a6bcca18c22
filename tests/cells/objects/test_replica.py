import datetime
import random
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cells.two_sides import Box, Slots, TwoSides
from tests.support.fuzzing import seeded

MAKERS = (list, dict, OrderedDict, deque, Box, Slots)
numbers = st.integers(0, 7)
edits = st.lists(st.tuples(st.sampled_from(["link", "tuple", "new", "number", "clear"]), numbers, numbers))


def put(holder, item, key):
    if isinstance(holder, dict):
        holder[key % 3] = item
    elif isinstance(holder, list | deque):
        holder.append(item)
    else:
        holder.item = item


def edit(objects, steps):
    for how, one, other in steps:
        holder, second = objects[one % len(objects)], objects[other % len(objects)]
        if how == "clear":
            holder.clear() if hasattr(holder, "clear") else put(holder, None, 0)
        else:
            items = {"link": second, "tuple": (second,), "new": MAKERS[other % 6](), "number": other}
            put(holder, items[how], other)


def outline(value, seen):
    """Its whole structure, with each object that is met again as the number of the first meeting."""
    if value is None or isinstance(value, int):
        return value
    if id(value) in seen:
        return f"#{seen[id(value)]}"
    seen[id(value)] = len(seen)
    if isinstance(value, dict):
        return type(value), [(key, outline(item, seen)) for key, item in value.items()]
    parts = [value.item] if isinstance(value, Box | Slots) else value
    return type(value), [outline(part, seen) for part in parts]


@seeded(300)
@given(st.lists(st.sampled_from(MAKERS), min_size=1, max_size=8), edits, edits)
def test_any_change_is_written_into_the_original_objects(makers, before, after):
    objects = [make() for make in makers]
    edit(objects, before)
    originals, old = list(objects), outline(objects, {})
    sides = TwoSides(objects=objects)
    assert sides.replica.is_unchanged()
    edit(sides.there["objects"], after)
    if outline(sides.there["objects"], {}) != old:
        assert not sides.replica.is_unchanged()
    sides.write_back()
    assert outline(objects, {}) == outline(sides.there["objects"], {})
    assert list(map(id, objects)) == list(map(id, originals))


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ([1], lambda v: v.__setitem__(0, True)),
        ([0.0], lambda v: v.__setitem__(0, -0.0)),
        ({"a": 1, "b": 1}, lambda v: v.update(a=v.pop("a"))),
        ([[1, 2], []], lambda v: v[1].append(v[0].pop())),
        (defaultdict(list), lambda v: setattr(v, "default_factory", set)),
        (OrderedDict(a=1, b=1), lambda v: v.move_to_end("a")),
        (Box(), lambda v: setattr(v, "__class__", type("Other", (), {}))),
        ({1, 2}, lambda v: v.symmetric_difference_update({2, 3})),
        (bytearray(b"ab"), bytearray.reverse),
        (np.arange(4), lambda v: v.__setitem__([0, 1], v[[1, 0]])),
        (np.array(["a", [1]], dtype=object), lambda v: v[1].append(2)),
        (pd.DataFrame({"a": ["x", "y"]}, dtype=object), lambda v: v.iloc.__setitem__((0, 0), "z")),
        (random.Random(0), random.Random.random),
    ],
)
def test_a_subtle_change_is_seen(value, change):
    sides = TwoSides(holder=[value])
    assert sides.replica.is_unchanged()
    change(sides.there["holder"][0])
    assert not sides.replica.is_unchanged()


def test_only_the_changed_object_travels_back():
    rows = [{"n": n, "day": datetime.date(2020, 1, 1)} for n in range(5_000)]
    sides = TwoSides(rows=rows)
    sides.there["rows"][7]["next"] = sides.there["rows"][8]
    (patch,), size = sides.changes()
    assert patch.target is rows[7] and size < sides.sent.size / 100
    sides.write_back()
    assert rows[7]["next"] is rows[8]


def test_a_changed_table_is_written_into_for_every_holder():
    frame = pd.DataFrame({"a": [1]})
    holder = {"frame": frame}
    sides = TwoSides(holder=holder)
    sides.there["holder"]["frame"].iloc[0, 0] = 2
    sides.write_back()
    assert holder["frame"] is frame and frame.iloc[0, 0] == 2
