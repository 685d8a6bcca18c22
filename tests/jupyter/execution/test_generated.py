from typing import NamedTuple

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
headers = st.sampled_from(["", "%%remote\n", "%%remote\n", "%%remote -w w\n", "%%remote -w w\n"])


def statements_from(templates):
    return st.builds(str.format, st.sampled_from(templates), a=names, b=names, c=names, n=st.integers(0, 3))


def notebooks_of(statements):
    cells = st.tuples(headers, st.lists(statements, min_size=1, max_size=4).map("\n".join))
    return st.lists(cells, min_size=3, max_size=8)


statements = statements_from(STATEMENTS)


@seeded(25)
@given(notebooks_of(statements))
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


@seeded(15)
@given(st.lists(st.tuples(headers, statements, holding), min_size=2, max_size=5))
def test_a_value_that_cannot_leave_its_workspace_shares_objects_as_it_would_locally(kernel, steps):
    workspace = "%%remote -w w\n"
    cells = [("", PRELUDE), (workspace, "import threading\nkept = Box(p)\nkept.lock = threading.Lock()")]
    for header, statement, use in steps:
        cells += [(header, statement), (workspace, use)]
    cells.append((workspace, "held = kept.item\ndel kept"))
    check(kernel, [code for _, code in cells], {"mixed": lambda number: cells[number][0]})


class Theme(NamedTuple):
    prelude: str
    """It also puts back whatever the last run has left in the process."""
    statements: tuple[str, ...]
    report: str
    """Shows what the variables' own descriptions do not."""


SEEDS = Theme(
    """
import random, numpy as np
random.seed(9); np.random.seed(9)
def draw(): return random.random(), float(np.random.rand())
p = q = r = s = 0
""",
    (
        "random.seed({n})",
        "np.random.seed({n})",
        "{a} = random.random()",
        "{a} = random.gauss(0, 1)",
        "{a} = np.random.randn({n}).tolist()",
        "{a} = draw()",
        "{a} = list(range(5)); random.shuffle({a})",
        "random.setstate(random.Random({n}).getstate())",
        "print(random.randrange(100), np.random.randint(100))",
        "raise ValueError({n})",
    ),
    "draw(), random.gauss(0, 1), np.random.randn()",
)
OPTIONS = Theme(
    """
import decimal, os, numpy as np, pandas as pd
np.set_printoptions(precision=8, threshold=1000); np.seterr(divide='ignore')
pd.reset_option('display.precision'); pd.reset_option('display.max_rows')
pd.reset_option('display.float_format'); decimal.setcontext(decimal.Context())
for name in 'pqrs': os.environ.pop('TRY_' + name, None)
def look():
    thirds, variables = np.arange(7) / 3, [os.environ.get('TRY_' + name) for name in 'pqrs']
    return str(thirds), str(pd.Series(thirds)), str(decimal.Decimal(2) / 3), variables, np.geterr()
""",
    (
        "np.set_printoptions(precision={n})",
        "np.set_printoptions(threshold={n})",
        "np.set_printoptions(formatter={{'float': lambda x: f'<{{x:.{n}f}}>'}})",
        "_ = np.seterr(divide=['ignore', 'raise'][{n} % 2])",
        "print(np.ones(1) / 0)",
        "pd.set_option('display.precision', {n})",
        "pd.options.display.max_rows = 2 + {n}",
        "pd.options.display.float_format = '{{:.{n}f}}!'.format",
        "pd.reset_option('display.precision')",
        "decimal.getcontext().prec = 1 + {n}",
        "decimal.setcontext(decimal.Context(prec=5 + {n}, rounding=decimal.ROUND_DOWN))",
        "os.environ['TRY_{a}'] = '{n}'",
        "print(os.environ.pop('TRY_{a}', None))",
        "with np.printoptions(precision={n}), decimal.localcontext(): print(look())",
        "{a} = look()",
        "print(look())",
        "raise ValueError({n})",
    ),
    "look()",
)
VIEWS = Theme(
    """
import numpy as np
p = np.arange(24).reshape(4, 6); q = p[1:3]; r = np.arange(12); s = r[::2]; held = [p.T]
""",
    (
        "{a} = {b}",
        "{a} = {b}[len({b}) // 2:]",
        "{a} = {b}[::-1]",
        "{a} = {b}[..., ::2]",
        "{a} = {b}[..., :1 + {n}]",
        "{a} = np.atleast_1d({b}[-1])",
        "{a} = {b}.T",
        "{a} = {b}.reshape(-1)",
        "{a} = {b}.reshape(2 - {b}.size % 2, -1)",
        "{a} = {b}.copy()",
        "{a} = held[-1]",
        "held.append({a}[:1 + {n}])",
        "{a} += 100",
        "{a}[-1] = -{n}",
        "{a}.flat[0] = 50 + {n}",
        "held[-1] *= 2",
        "print({a}.tolist(), {b}.tolist(), np.shares_memory({a}, {b}))",
    ),
    "[[np.shares_memory(x, y) + (x is y) * 2 for x in (p, q, r, s, *held)] for y in (p, q, r, s)]",
)
ALIASES = Theme(
    """
import numpy as np, pandas as pd
class Box: pass
def make(n):
    return [[0], np.zeros(2), pd.DataFrame({'x': [0, 1]}), np.random.default_rng(0)][n]
def touch(x, n):
    if isinstance(x, list): x.append(n)
    elif isinstance(x, np.ndarray): x += n
    elif isinstance(x, np.random.Generator): x.random(n)
    elif n % 2: x.loc[0, 'x'] += n
    else: x[f'c{n}'] = x['x'] + 1
def show(x):
    return x.bit_generator.state['state']['state'] if isinstance(x, np.random.Generator) else str(x)
p, q, r, s = map(make, range(4))
box = Box(); box.item = r; table = {'k': s}; row = [p, q, r, s]
""",
    (
        "{a} = make({n})",
        "{a} = {b}",
        "{a} = box.item",
        "{a} = table['k']",
        "{a} = row[{n}]",
        "box.item = {a}",
        "table['k'] = {a}",
        "row[{n}] = {a}",
        "touch({a}, 1 + {n})",
        "touch(box.item, 1 + {n})",
        "touch(table['k'], 1 + {n})",
        "touch(row[{n}], 1)",
        "print(show({a}), {a} is {b})",
        "print(show(box.item), box.item is row[{n}])",
    ),
    "held = p, q, r, s, box.item, table['k'], *row\n"
    "print([(show(x), [x is y for y in held].index(True)) for x in held])",
)
CALLBACKS = Theme(
    """
hooks, by_name = [], {}
def register(function):
    by_name[function.__name__] = function
    return function
def fire(): return [hook() for hook in (*hooks, *by_name.values())]
def on_step(): return None
def step(): return on_step()
p, q, r, s = [0], [1], [2], [3]
""",
    (
        "{a} = [{n}]",
        "{a}.append({n})",
        "{a} = {b}",
        "hooks.append(lambda: sum({a}))",
        "def hook():\n    {a}.append({n})\n    return len({b})\nhooks.append(hook)",
        "@register\ndef read_{n}(): return list({a})",
        "@register\ndef rebind_{n}():\n    global {a}\n    {a} = [len({b})]",
        "class Hook:\n    def __call__(self): return {n}, list({a})\nhooks.append(Hook())",
        "def on_step(): return {n}, list({a})",
        "del hooks[:1]",
        "print(fire())",
        "print(step())",
    ),
    "fire(), step()",
)
THEMES = {"seeds": SEEDS, "options": OPTIONS, "views": VIEWS, "aliases": ALIASES, "callbacks": CALLBACKS}


@pytest.mark.parametrize("theme", THEMES.values(), ids=list(THEMES))
@seeded(10)
@given(data=st.data())
def test_generated_cells_on_a_theme_give_the_same_wherever_they_run(kernel, theme, data):
    cells = data.draw(notebooks_of(statements_from(theme.statements)))
    cells = [("", theme.prelude), *cells, ("", theme.report)]
    *_, (*_, error) = check(kernel, [code for _, code in cells], {"mixed": lambda number: cells[number][0]})
    assert error is None
