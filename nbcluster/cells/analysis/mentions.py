"""The names, attributes and strings in compiled code, which tell what it needs around it."""

import dis
import re
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from nbcluster.values.bytecode import global_names

ANY_NAME = "<any name>"
"""Among the names that code reads, this one means that it computes names, as for `eval`."""
QUOTED_NAME = "<quoted name>"
"""This one means that it looks up the names in its strings, as `"x" in globals()` does."""
PANDAS_EXPRESSIONS = frozenset({"query", "eval"})
_WORD = re.compile(r"[^\W\d]\w*")
_AT_NAME = re.compile(r"(?<!\w)@([^\W\d]\w*)")
_EXPANDED = re.compile(r"\$([^\W\d]\w*)|\{([^{}]*)\}")
_LONGEST_TEXT = 20_000


@dataclass
class Mentions:
    """What some code needs around it."""

    names: set[str] = field(default_factory=set)
    """The globals that it may read."""
    words: set[str] = field(default_factory=set)
    """Every name, attribute and imported module in it."""
    quoted: set[str] = field(default_factory=set)
    """The words in its strings."""
    modules: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)

    def add(self, other: "Mentions") -> None:
        for name, items in vars(other).items():
            getattr(self, name).update(items)

    @classmethod
    def union(cls, parts: Iterable["Mentions"]) -> "Mentions":
        mentions = cls()
        for each in parts:
            mentions.add(each)
        return mentions


def words_in(text: str) -> set[str]:
    return set(_WORD.findall(text, 0, _LONGEST_TEXT))


def at_names(text: str) -> list[str]:
    """The `@name`s of a pandas expression."""
    return _AT_NAME.findall(text, 0, _LONGEST_TEXT)


def expanded(text: str) -> list[str]:
    """The names in the `$name`s and `{expression}`s of a magic or a shell line."""
    return [word for name, code in _EXPANDED.findall(text) for word in _WORD.findall(name or code)]


@lru_cache(maxsize=4096)
def mentions_of(code: types.CodeType) -> Mentions:
    """The result is shared, so it must not be changed."""
    codes = [code]
    for each in codes:
        codes += (inner for inner in each.co_consts if isinstance(inner, types.CodeType))
    words = {word for each in codes for word in each.co_names}
    constants = [it for each in codes for it in each.co_consts]
    constants += [item for it in constants if isinstance(it, tuple | frozenset) for item in it]
    texts = [it for it in constants if isinstance(it, str)]
    names = set(global_names(code))
    if words & PANDAS_EXPRESSIONS:
        names.update(name for text in texts for name in at_names(text))
    if names & {"eval", "exec", "globals"}:
        names.add(ANY_NAME)
    if "get_ipython" in names:
        names.update(name for text in texts for name in expanded(text))
    return Mentions(names, words, set().union(*map(words_in, texts)))


def globals_assigned_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"}
    return own.union(*map(globals_assigned_in, inner))
