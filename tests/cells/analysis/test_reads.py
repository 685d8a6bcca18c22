import ast

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from nbcluster.cells.analysis import reads

transform = TransformerManager().transform_cell

CASES = {
    "y = x": "x",
    "x = 1\nx": "",
    "x += 1": "x",
    "x = x + 1": "x",
    "if c:\n x = 1\nx": "c x",
    "if c:\n x = 1\nelse:\n x = 2\nx": "c",
    "for x in x: pass": "x",
    "for i in a:\n x = i\nx": "a x",
    "while c:\n y = x\n x = 1": "c x",
    "try:\n x = f()\nexcept E as e:\n e\nx": "f E x",
    "try:\n x = f()\nexcept E:\n x = 0\nx": "f E",
    "try:\n x = f()\nfinally:\n x": "f x",
    "with open(p) as f:\n x = f.read()\nx": "open p",
    "with suppress(E):\n x = f()\nx": "suppress E f x",
    "[x for x in a if x > b]": "a b",
    "[x for x in x]": "x",
    "[i for i in a]\ni": "a i",
    "c and (x := 1)\nx": "c x",
    "lambda a, b=d: a + g": "d g",
    "@deco\ndef f(a=d): return g": "deco d g",
    "def f(): return g": "",
    "def f(): return g\nf()": "g",
    "def f(): return g\ng = 1\nf()": "",
    "def f(): return h()\ndef h(): return g\nf()": "g",
    "def f():\n x = 1\n def inner(): return x + y\nf()": "y",
    "class A(B):\n k = d\n def m(self): return g": "B d",
    "class A:\n k = 1\n def m(self): return k\nA().m()": "__name__ k",
    "match v:\n case [a, *r]: a + r\n case P(x=b): b\na": "v P a",
    "x: T": "T",
    "x: int\nx": "int x",
    "import a.b, c as d\nfrom e import f\na, d, f, c": "c",
    "del x": "",
    "del x[k]": "x k",
    "f'{a!r:{w}}'": "a w",
    "df.query('a > @low and b < @high')": "df low high",
    "print('me@home')": "print",
    "!echo $a {b.c}": "get_ipython a b c",
    "%time y = f(x)\ny": "get_ipython f x",
    "%timeit -n 10 -r1 f(x)": "get_ipython f x",
    "%%time\ny = x": "get_ipython x",
    "%%remote --gpus {n}\ny = x": "get_ipython",
    "%xdel big": "get_ipython",
    "Out[7] + 1": "_7",
    "await f(x)": "f x",
}


@pytest.mark.parametrize(("code", "names"), CASES.items(), ids=range(len(CASES)))
def test_a_cell_reads_every_name_that_is_not_surely_assigned_first(code, names):
    assert reads.find(ast.parse(transform(code)), transform).names == set(names.split())
