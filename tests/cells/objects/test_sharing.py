import threading
import weakref

import numpy as np
import pytest

from nbcluster.cells import pickled_variables
from nbcluster.cells.objects import referents, sharing
from tests.cells.two_sides import Box


def grouped(**values):
    def footprint(name):
        return sharing.footprint(pickled_variables.graph_of({name: values[name]}, {}), [values[name]])

    return sorted("".join(group) for group in sharing.groups(list(values), footprint))


@pytest.mark.parametrize("shared", [[], {}, Box(), np.zeros(3), np.random.default_rng(0)], ids=type)
def test_variables_that_share_a_mutable_object_go_together(shared):
    link = []
    assert grouped(a=[shared], b=Box((shared, link)), c={"k": link}, d=[[]]) == ["abc", "d"]


@pytest.mark.parametrize("shared", ["text", ("a", "b"), np.dtype("f4"), Box, np, len], ids=type)
def test_sharing_a_constant_ties_nothing(shared):
    assert grouped(a=[shared], b=Box(shared)) == ["a", "b"]


def test_what_an_unpicklable_value_holds_is_found_without_running_its_code():
    held = []
    value = [threading.Lock(), (item for item in [held]), weakref.proxy(Box())]
    assert id(held) in referents.reachable([value])
