import itertools
import re
from datetime import timedelta
from fractions import Fraction

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcluster.protocol import amounts
from nbcluster.protocol.amounts import UNIT, parse_amount, parse_count, parse_duration, parse_ids, parse_size
from tests.support.fuzzing import seeded

NAN, INF = float("nan"), float("inf")
READ = {
    parse_amount: [(1, UNIT), ("0.5", 5000), (" 2 ", 2 * UNIT), (0.29, 2900), (Fraction(1, 3), 3333), (0, 0)],
    parse_count: [("3", 3), (3.0, 3), (numpy.int64(4), 4), ("1e3", 1000)],
    parse_size: [
        *[("4GB", 4 * 10**9), ("4 GiB", 4 << 30), ("4g", 4 << 30), ("4Gi", 4 << 30), (".5tb", 5 * 10**11)],
        *[("512 B", 512), (4e9, 4 * 10**9), ("4e9", 4 * 10**9)],
    ],
    parse_duration: [
        *[("90s", 90), ("1.5h", 5400), ("1h 30m", 5400), ("10 Minutes", 600), ("250ms", 0.25), (5, 5)],
        *[("1:30:00", 5400), ("2-00:00:01", 172_801), (timedelta(minutes=2), 120)],
    ],
    parse_ids: [
        *[(2, (2,)), ([2], (2,)), ("0-1", (0, 1)), ("3,1", (3, 1)), ("[0, 2 - 3]", (0, 2, 3))],
        *[(range(2), (0, 1)), (numpy.arange(2), (0, 1)), (numpy.array(3), (3,))],
    ],
}
REFUSED = {
    parse_amount: [-1, "many", "", True, None, NAN, INF, 1e-9, [1], 10**5000],
    parse_count: [1.5, -1, "two", False, NAN],
    parse_size: ["4XB", "GB", "-1GB", "4ib", "0.1b", "1e999GB", "4,5GB", True, "1" * 20_000 + "x"],
    parse_duration: [0, "0s", "-5s", "soon", "1h30", "10:00", "1:75:00", "5 parsecs", "", NAN, timedelta],
    parse_ids: ["", "1,1", "3-1", "a", -1, 1.5, True, [], b"01", {0: 1}, itertools.count(), "0-99999," * 999],
}


@pytest.mark.parametrize("parse", READ)
def test_values_are_read_as_people_type_them(parse):
    assert [parse("--it", typed) for typed, _ in READ[parse]] == [meant for _, meant in READ[parse]]


@pytest.mark.parametrize("parse", REFUSED)
def test_a_bad_value_gets_a_short_error_that_names_the_option(parse):
    for value in REFUSED[parse]:
        with pytest.raises((ValueError, TypeError), match=r"^--it must be .{10,200}$"):
            parse("--it", value)


def test_a_size_that_lacks_its_unit_is_not_taken_as_bytes():
    with pytest.raises(ValueError, match="Give a unit, such as '4GB'"):
        parse_size("memory", 4)


def test_three_thirds_fit_in_one():
    assert 3 * parse_amount("gpus", 1 / 3) <= UNIT


def test_amounts_are_written_as_people_read_them():
    assert [amounts.show_size(n) for n in (12, 999_600, 4 * 10**9)] == ["12 bytes", "1 MB", "4 GB"]
    times = [amounts.show_duration(n) for n in (0.25, 59.6, 90, 7200)]
    assert times == ["0.25 s", "1 min", "1 min 30 s", "2 h"]
    assert amounts.show_ids([5, 0, 1, 2]) == "0-2,5"
    assert amounts.listed("abcde", most=3) == "a, b and 3 more"


NEARLY_RIGHT = st.lists(st.sampled_from([*"0019..,,--::  e+[]gibmhsd\n", "٣", "²", "inf", "nan"])).map(
    "".join
)
SCALARS = NEARLY_RIGHT | st.text() | st.integers() | st.floats() | st.booleans() | st.none() | st.binary()
RIGHT = {
    parse_amount: lambda it: type(it) is int and 0 <= it < 2**63,
    parse_count: lambda it: type(it) is int and 0 <= it < 2**63,
    parse_size: lambda it: type(it) is int and 0 <= it < 2**63,
    parse_duration: lambda it: 0 < it < 1e10,
    parse_ids: lambda it: len(set(it)) == len(it) > 0 and all(type(n) is int and n >= 0 for n in it),
}


@seeded(400)
@given(SCALARS | st.lists(SCALARS, max_size=3) | st.timedeltas())
def test_anything_is_read_as_a_usable_value_or_refused_by_name(value):
    for parse, is_right in RIGHT.items():
        try:
            assert is_right(parse("--it", value))
        except (ValueError, TypeError) as error:
            assert re.match("--it( must be|=)", str(error))


@seeded(100)
@given(st.integers(0, 10**9), st.sets(st.integers(0, 300), min_size=1), st.integers(1000, 10**15))
def test_what_is_shown_can_be_typed_back(units, ids, size):
    assert parse_amount("it", amounts.show_amount(units)) == units
    assert parse_ids("it", amounts.show_ids(ids)) == tuple(sorted(ids))
    assert parse_size("it", amounts.show_size(size)) == pytest.approx(size, rel=0.005)
