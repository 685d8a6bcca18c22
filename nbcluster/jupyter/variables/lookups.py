"""The variables that code may reach without naming them: by `eval`, through a library, or as callbacks."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from nbcluster.cells import pickled_variables
from nbcluster.cells.analysis.mentions import ANY_NAME, QUOTED_NAME, Mentions, words_in
from nbcluster.cells.analysis.reads import Reads
from nbcluster.cells.objects import referents
from nbcluster.cells.objects.kinds import is_notebook_class
from nbcluster.cells.pickler import Namespace
from nbcluster.cells.stand_ins import RemoteVariable
from nbcluster.jupyter.variables.versions import version_of
from nbcluster.values.introspection import class_name, module_name

SMALL_ENOUGH = 16_000_000
"""Code that computes names is sent every variable of up to this many bytes."""
_MOST_OBJECTS = 50_000
_MOST_TEXTS = 1_000
_THE_SHELLS = re.compile(r"_+|_i*\d*|_[iod]h|__\w+__|<.*|In|Out|exit|quit|open|get_ipython")
_REACH_ANY_NAME = {ANY_NAME, "__main__", "f_globals", "user_ns", "user_global_ns", "testmod", "unittest"}
_SQL_LIBRARIES = {"duckdb", "polars"}
_SQL_CALLS = {"sql", "SQLContext", "execute", "executemany", "query", "from_query", "table"}
_TABLES = {"DataFrame", "LazyFrame", "Series", "Table", "RecordBatch", "DuckDBPyRelation"}
_ALSO_IN_SQL = {"ndarray", "dict"}
_FORMULA_LIBRARIES = {"numexpr", "patsy", "formulaic", "statsmodels"}
_FORMULA_CALLS = {
    *("evaluate", "dmatrix", "dmatrices", "model_matrix", "from_formula"),
    *("ols", "wls", "gls", "glm", "rlm", "gee", "logit", "probit", "poisson", "mixedlm", "quantreg"),
}
_PICKLERS = {"pickle", "cloudpickle", "dill", "joblib", "torch"}


class Reach(NamedTuple):
    named: set[str]
    """The code's strings name these."""
    others: set[str]
    """It may compute the name of any of these."""


def callbacks_globals(reads: Reads, reached: set[str], view: Mapping[str, Any]) -> set[str]:
    """Those of a cell's own functions and classes, where the notebook's code may call them."""
    bases = (name for name in reads.subclasses if is_notebook_class(view.get(name)))
    called = reached.union(reads.registered, *map(reads.subclasses.__getitem__, bases))
    if ANY_NAME in reached:
        called |= reads.when_used.keys()
    return {name for each in called & reads.when_used.keys() for name in reads.when_used[each]}


def reach(code: Mentions, view: Mapping[str, Any]) -> Reach:
    words = code.words | code.names | code.modules
    finds: list[Callable[[Any], bool]] = []
    takes_main_module = "modules" in words and "__main__" in code.quoted
    if words & _REACH_ANY_NAME or takes_main_module:
        finds.append(lambda value: True)
    if _calls(words, _SQL_LIBRARIES, _SQL_CALLS):
        finds.append(_is_table)
    if (words & _PICKLERS and words & {"load", "loads"}) or words & {"read_pickle", "shelve"}:
        finds.append(is_notebook_class)
    finds_quoted = QUOTED_NAME in words or _calls(words, _FORMULA_LIBRARIES, _FORMULA_CALLS)
    if not (finds or finds_quoted):
        return Reach(set(), set())
    names = {name for name in view if type(name) is str and not _THE_SHELLS.fullmatch(name)}
    found = {name for name in names if any(is_found(view[name]) for is_found in finds)}
    named = _named_by(code, view, names if finds_quoted else found)
    return Reach(named | tables_in_sql(code, view), found - named)


def tables_in_sql(code: Mentions, view: Mapping[str, Any]) -> set[str]:
    if not _calls(code.words | code.names, _SQL_LIBRARIES, _SQL_CALLS):
        return set()
    tables = {name for name in view if type(name) is str and _is_table(view[name], _TABLES | _ALSO_IN_SQL)}
    return _named_by(code, view, {name for name in tables if not _THE_SHELLS.fullmatch(name)})


def _calls(words: set[str], libraries: set[str], calls: set[str]) -> bool:
    if words.isdisjoint(calls):
        return False
    packages = {word.partition(".")[0] for word in words}
    return any(name in sys.modules or name in packages for name in libraries)


def _is_table(value: Any, kinds: set[str] = _TABLES) -> bool:
    if version := version_of(value):
        return bool(version.producer or words_in(version.about) & kinds)
    return class_name(type(value)) in kinds


def _named_by(code: Mentions, view: Mapping[str, Any], names: set[str]) -> set[str]:
    """A string may also be the fixed part of a name, as in `f"model_{kind}"` or `"run" + str(n)`."""
    texts = (text for name in code.names & view.keys() for text in _texts_in(view[name]))
    words = code.quoted.union(*map(words_in, texts)) - {"_"}
    starts = tuple(word for word in words if word.endswith("_"))
    ends = tuple(word for word in words if word.startswith("_"))
    return {
        name
        for name in names
        if words & {name, name.rstrip("0123456789")} or name.startswith(starts) or name.endswith(ends)
    }


def _texts_in(value: Any) -> Iterator[str]:
    items = [value]
    if type(value) is dict:
        items = [*islice(value, _MOST_TEXTS), *islice(value.values(), _MOST_TEXTS)]
    elif any(type(value) is kind for kind in (list, tuple, set)):
        items = list(islice(value, _MOST_TEXTS))
    return (item for item in items if type(item) is str)


def is_small(value: Any, namespace: Namespace) -> bool:
    """Whether sending it costs little. It is found without fetching anything, or pickling much."""
    held = referents.reachable([value], _MOST_OBJECTS).values()
    if len(held) >= _MOST_OBJECTS or any(type(each) is RemoteVariable for each in held):
        return False
    if sum(map(_size_outside_python, held)) > SMALL_ENOUGH:
        return False
    trial = pickled_variables.dump({"<value>": value}, namespace, trial_limit=SMALL_ENOUGH)
    return not trial.gpu and trial.size <= SMALL_ENOUGH


def _size_outside_python(obj: Any) -> int:
    """A polars table is written out whole before pickle sees a byte of it."""
    is_polars = module_name(type(obj)).startswith("polars.") and hasattr(type(obj), "estimated_size")
    return int(obj.estimated_size()) if is_polars else 0
