"""The strings in a piece of work that may name files."""

import ast
import contextlib
import os
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from nbcluster._imports import is_installed
from nbcluster.values.introspection import class_attribute, module_name

_MOST_OBJECTS = 2_000
_MOST_ITEMS = 200
_LONGEST = 1_000
_PATTERN = re.compile(r"[*?\[{%]")


def _codes_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _codes_names(constant)


def _parts(obj: Any, namespace: dict[str, Any]) -> Iterable[Any]:
    """This runs none of the user's code."""
    kind = type(obj)
    if kind is types.CodeType:
        return *obj.co_consts, *(namespace[name] for name in obj.co_names if name in namespace)
    if kind is types.FunctionType and not is_installed(obj.__module__):
        used = (obj.__globals__[name] for name in _codes_names(obj.__code__) if name in obj.__globals__)
        return obj.__code__, obj.__defaults__, obj.__kwdefaults__, *(obj.__closure__ or ()), *used
    if kind is types.MethodType:
        return () if is_installed(getattr(obj.__func__, "__module__", "")) else (obj.__func__, obj.__self__)
    if kind is types.CellType:
        return [obj.cell_contents] if obj != types.CellType() else []
    if kind is dict:
        return islice(obj.copy().values() if len(obj) < _MOST_OBJECTS else (), _MOST_ITEMS)
    if kind in (list, tuple, set, frozenset):
        return list(islice(obj, _MOST_ITEMS))
    if issubclass(kind, type):
        return () if is_installed(module_name(obj)) else list(vars(obj).values())
    if kind is types.ModuleType:
        own = (it for name, it in vars(obj).copy().items() if name[:2] != "__")
        return () if is_installed(vars(obj).get("__name__", "sys")) else own
    if module_name(kind).startswith(("IPython", "nbcluster")):  # The shell leads to every variable.
        return ()
    if type(class_attribute(kind, "__dict__")) is types.GetSetDescriptorType:
        return kind, object.__getattribute__(obj, "__dict__")
    return ()


def strings_in(roots: Iterable[Any], namespace: dict[str, Any]) -> set[str]:
    """`namespace` has the globals of the code objects among the roots."""
    found: set[str] = set()
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        obj = queue.popleft()
        if type(obj) is str or issubclass(type(obj), PurePath):
            if len(text := os.fspath(obj)) < _LONGEST:
                found.add(text)
        elif id(obj) not in seen:
            seen[id(obj)] = obj
            queue.extend(_parts(obj, namespace))
    return found


def paths_in(text: str) -> set[str]:
    """The text itself and the words of a command. Of a glob or a template, the folder that it starts with."""
    words = {text, *re.split(r"""[\s='"`,:;<>|()]+""", text)}
    starts = (word[: found.start()].rpartition("/")[0] for word in words if (found := _PATTERN.search(word)))
    return {word for word in (*words, *starts) if word.isprintable()} - {""}


def _nodes_of(script: Path) -> Iterator[ast.AST]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        yield from ast.walk(ast.parse(script.read_bytes()))


def in_scripts(words: Iterable[str]) -> tuple[set[str], set[str]]:
    """The strings and the top-level imports in the scripts among these, and in the modules beside them."""
    scripts = [Path(word) for word in words if word.endswith(".py") and os.access(word, os.R_OK)]
    texts, imports = set[str](), set[str]()
    for script in scripts:
        names: list[str] = []
        for node in _nodes_of(script):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < _LONGEST:
                texts.add(node.value)
            elif isinstance(node, ast.Import):
                names += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                names += (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        for name in names:
            imports.add(name.partition(".")[0])
            place = script.parent.joinpath(*name.split("."))
            modules = (place.with_name(f"{place.name}.py"), place / "__init__.py")
            scripts += (each for each in modules if each not in scripts and os.access(each, os.R_OK))
    return texts, imports
