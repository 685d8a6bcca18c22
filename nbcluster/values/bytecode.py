"""The outer names that compiled code uses."""

import dis
import types
from functools import lru_cache


@lru_cache(maxsize=4096)
def outer_names(code: types.CodeType) -> tuple[tuple[str, ...], bool]:
    """The globals that code and the code inside it read, and whether it rebinds any outer name."""
    names: dict[str, None] = {}
    rebinds = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            names[step.argval] = None
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            rebinds = True
        elif step.opname in ("STORE_DEREF", "DELETE_DEREF"):
            rebinds = rebinds or step.argval in code.co_freevars
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_names, inner_rebinds = outer_names(inner)
            names.update(dict.fromkeys(inner_names))
            rebinds = rebinds or inner_rebinds
    return tuple(names), rebinds or "globals" in names or "exec" in names


def global_names(code: types.CodeType) -> tuple[str, ...]:
    return outer_names(code)[0]
