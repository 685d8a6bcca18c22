import pytest

from nbcluster.cells import pickled_variables
from nbcluster.cells.inputs import InputCache
from nbcluster.cells.messages import Input
from nbcluster.errors import SerializationError
from tests.cells.two_sides import over_the_wire


def get(cache, key, value, reusable=True):
    pickled = over_the_wire(pickled_variables.dump({"v": value}, {}).pickled)
    return cache.get(Input(key, {"v": "v"}, 0, reusable=reusable), [pickled]).values["v"]


def test_an_input_is_reused_only_if_it_may_be_and_is_unchanged():
    cache = InputCache({})
    first = get(cache, "key", [[1]])
    assert get(cache, "key", [[1]]) is first
    first[0].append(2)
    second = get(cache, "key", [[1]])
    assert second == [[1]]
    assert get(cache, "key", [[1]], reusable=False) is not second


def test_the_inputs_that_were_used_last_are_kept_within_the_budget():
    cache = InputCache({})
    for key in ("a", "b", "c", "a"):
        get(cache, key, bytes(100_000))
    get(cache, "too large", bytes(300_000))
    cache.trim(250_000)
    assert list(cache.by_key) == ["c", "a"]


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def test_an_input_that_cannot_be_loaded_is_named_and_not_kept():
    cache = InputCache({})
    with pytest.raises(
        SerializationError, match="`v` was pickled, but cannot be loaded in the worker: Value"
    ):
        get(cache, "key", FailsToLoad())
    assert not cache.by_key
