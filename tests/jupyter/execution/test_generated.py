import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.differential import check
from tests.support.fuzzing import seeded

pytestmark = pytest.mark.slow

STATEMENTS = (
    "{a} = {n}",
    "{a} = [{n}]",
    "{a} = {b}",
    "{a} = [{b}, {c}]",
    "{a} = ({b}, [])",
    "{a} = {{'k': {b}}}",
    "{a} = Box({b})",
    "{a}, {b} = {b}, {a}",
    "{a} = first({b})",
    "{a} = lambda: {b}",
    "def {a}(kept=[{b}]): return kept",
    "change({a}, {b})",
    "change({a}, [{n}])",
    "change(first({a}), {n})",
    "if {n} % 2: {a} = [{b}]",
    "for {a} in [{b}, {c}][:{n}]: pass",
    "try: {a} = {b}\nexcept NameError: {c} = []",
    "del {a}",
    "assign_p({a})",
    "Box.shared = {n}",
    "print({a} is {b} if isinstance({a}, (list, dict, Box)) else None, Box.shared)",
    "print(type(first({a})).__name__)",
    "raise ValueError({n})",
)
PRELUDE = """
class Box:
    shared = 0
    def __init__(self, item):
        self.item = item
def first(x):
    if callable(x):
        return x()
    return x.item if isinstance(x, Box) else x['k'] if isinstance(x, dict) else x[-1] if x and isinstance(x, (list, tuple)) else x
def change(x, item):
    if isinstance(x, list): x.append(item)
    elif isinstance(x, dict): x['k'] = item
    elif isinstance(x, Box): x.item = item
def assign_p(value):
    global p
    p = value
p, q, r, s = [], {'k': 0}, Box([]), 0
"""  # noqa: E501
names = st.sampled_from("pqrs")
statements = st.builds(
    str.format, st.sampled_from(STATEMENTS), a=names, b=names, c=names, n=st.integers(0, 3)
)
headers = st.sampled_from(["", "%%remote\n", "%%remote\n", "%%remote -w w\n", "%%remote -w w\n"])
generated = st.lists(
    st.tuples(headers, st.lists(statements, min_size=1, max_size=4).map("\n".join)), min_size=3, max_size=8
)


@seeded(40)
@given(generated)
def test_generated_cells_give_the_same_outputs_and_variables_wherever_they_run(kernel, cells):
    places = ["", *(header for header, _ in cells)]
    check(kernel, [PRELUDE, *(code for _, code in cells)], {"mixed": places.__getitem__})


HOLDING = (
    "kept.item = {a}",
    "kept.item = first({a})",
    "change(kept.item, {n})",
    "change(kept.item, {a})",
    "{a} = kept.item",
    "print(kept.item is {a} if isinstance({a}, (list, dict, Box)) else None)",
)
holding = st.builds(str.format, st.sampled_from(HOLDING), a=names, n=st.integers(0, 3))


@seeded(25)
@given(st.lists(st.tuples(headers, statements, holding), min_size=2, max_size=5))
def test_a_value_that_cannot_leave_its_workspace_shares_objects_as_it_would_locally(kernel, steps):
    workspace = "%%remote -w w\n"
    cells = [("", PRELUDE), (workspace, "import threading\nkept = Box(p)\nkept.lock = threading.Lock()")]
    for header, statement, use in steps:
        cells += [(header, statement), (workspace, use)]
    cells.append((workspace, "held = kept.item\ndel kept"))
    check(kernel, [code for _, code in cells], {"mixed": lambda number: cells[number][0]})
