"""Making `super(Name, self)` work in a class whose name a decorator binds to something else.

`super` takes only a real class. Python gives each method that mentions `super` its class, in a variable
called `__class__`, so the instruction that loads `Name` is made to load that variable.
"""

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")


def bind(cls: type) -> None:
    """Change the methods of the class, in place."""
    for function in _functions_in(cls):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "__class__" in cells and any(each is cls for each in _contents(cells["__class__"])):
            function.__code__ = _rewritten(function.__code__, cls.__name__)


def _contents(cell: types.CellType) -> Iterator[Any]:
    with contextlib.suppress(ValueError):
        yield cell.cell_contents


def _functions_in(cls: type) -> list[types.FunctionType]:
    """Its methods, and what their decorators wrap."""
    found: dict[int, Any] = {}
    todo = list(vars(cls).values())
    while todo:
        if id(each := todo.pop()) not in found:
            found[id(each)] = each
            todo += _wrapped_by(each)
    return [each for each in found.values() if type(each) is types.FunctionType]


def _wrapped_by(obj: Any) -> list[Any]:
    kind = type(obj)
    if kind is types.FunctionType:
        return [each for cell in obj.__closure__ or () for each in _contents(cell)]
    if issubclass(kind, property):
        return [obj.fget, obj.fset, obj.fdel]
    if issubclass(kind, functools.cached_property | functools.partialmethod):
        return [obj.func]
    return [obj.__wrapped__] if hasattr(kind, "__get__") and hasattr(obj, "__wrapped__") else []


def _rewritten(code: types.CodeType, name: str) -> types.CodeType:
    if "__class__" not in code.co_freevars or (slot := _slot_of_class(code)) > 255:
        return code
    units = bytearray(code.co_code)
    steps = list(_steps(code))
    for (_, before), (start, step), (end, _) in zip(steps, steps[1:], steps[2:], strict=False):
        follows_super = (before.opname, before.argval) == ("LOAD_GLOBAL", "super")
        if follows_super and step.opname in _LOADS and step.argval == name:
            padding = bytes([dis.opmap["NOP"], 0]) * ((end - start) // 2 - 1)
            units[start:end] = bytes([dis.opmap["LOAD_DEREF"], slot]) + padding
    constants = [_rewritten(each, name) if type(each) is types.CodeType else each for each in code.co_consts]
    return code.replace(co_code=bytes(units), co_consts=tuple(constants))


def _steps(code: types.CodeType) -> Iterator[tuple[int, dis.Instruction]]:
    """Each instruction, with the offset of its first prefix."""
    start = None
    for step in dis.get_instructions(code):
        start = step.offset if start is None else start
        if step.opname != "EXTENDED_ARG":
            yield start, step
            start = None


def _slot_of_class(code: types.CodeType) -> int:
    before = {*code.co_cellvars, *code.co_varnames} if sys.version_info >= (3, 11) else code.co_cellvars
    return len(before) + code.co_freevars.index("__class__")
