import numpy as np
import pytest

from tests.cells.two_sides import Box, TwoSides


@pytest.mark.parametrize(
    ("start", "here", "there", "joined", "clashes"),
    [
        ("{'a': 0}", "v['b'] = 1", "v['c'] = 2", "{'a': 0, 'b': 1, 'c': 2}", False),
        ("{'a': 0, 'b': 0}", "v['a'] = 1", "del v['b']", "{'a': 1}", False),
        ("{'a': 'old'}", "v['a'] = 'here'", "v['a'] = 'there'", "{'a': 'there'}", True),
        ("{'count': 0}", "v['count'] += 1", "v['count'] += 1", "{'count': 1}", True),
        ("[0]", "v.append(1)", "v.append(2)", "[0, 1, 2]", False),
        ("[0, 0]", "v[0] = 1", "v[1] = 2", "[1, 2]", False),
        ("[0, 1]", "v.append(2)", "v.clear()", "[]", True),
        ("{0, 1}", "v.add(2)", "v.remove(0)", "{1, 2}", False),
        ("Box()", "v.item = 1", "v.other = 2", "{'item': 1, 'other': 2}", False),
        ("np.full(2, np.nan)", "v[0] = 1", "v[1] = 2", "[1.0, 2.0]", False),
        ("np.zeros(1)", "v[0] = 1", "v[0] = 2", "[2.0]", True),
    ],
)
def test_changes_on_both_sides_are_joined(start, here, there, joined, clashes):
    value = eval(start, {"Box": Box, "np": np})
    sides = TwoSides(v=value)
    exec(here, {"v": value})
    exec(there, {"v": sides.there["v"]})
    assert sides.merge() == clashes
    plain = vars(value) if isinstance(value, Box) else value.tolist() if hasattr(value, "tolist") else value
    assert repr(plain) == joined
