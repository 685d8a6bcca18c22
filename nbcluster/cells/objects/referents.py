"""What a value holds, as the garbage collector sees it.

This runs none of the user's code, and sees into what cannot be pickled, such as a generator. It also finds
what a pickle would leave out, so it tells what values *may* share.
"""

import gc
import sys
import types
from collections.abc import Iterable
from itertools import compress
from operator import not_
from typing import Any

from nbcluster.cells.objects.kinds import is_notebook_class
from nbcluster.values.exceptions import is_ours
from nbcluster.values.introspection import full_name
from nbcluster.values.pickling import ATOMS

_ATOMS = frozenset(map(id, ATOMS))
_LEAD_EVERYWHERE = (
    "IPython.core.interactiveshell.",
    "asyncio.",
    "ipykernel.",
    "logging.",
    "nbcluster.cells.stand_ins.RemoteVariable",
    "nbcluster.client.",
    "nbcluster.jupyter.",
    "nbcluster.values.capture.",
    "nbcluster.worker.",
    "threading.Thread",
    "zmq.",
)
_NEED_CARE = ("builtins.function", "builtins.frame", "numpy.ndarray")


def reachable(roots: Iterable[Any], most: int = sys.maxsize, classes: bool = False) -> dict[int, Any]:
    """The roots and all that they lead to, by id, apart from numbers and strings.

    It stops at modules and at functions' globals, and after about `most` objects. With `classes`, it also
    goes through the notebook's classes to their methods.
    """
    found: dict[int, Any] = {}
    level = list(roots)
    while level and len(found) < most:
        del level[10 * most :]  # Passing over a long list of numbers would cost more than all the rest.
        is_atom = map(_ATOMS.__contains__, map(id, map(type, level)))
        level = list(compress(level, map(not_, is_atom)))[: most - len(found)]
        fresh = dict(zip(map(id, level), level, strict=True))
        for key in fresh.keys() & found.keys():
            del fresh[key]
        found |= fresh
        level = _next_level(list(fresh.values()), classes)
    return found


def _next_level(objects: list[Any], classes: bool) -> list[Any]:
    type_ids = list(map(id, map(type, objects)))
    present = dict(zip(type_ids, map(type, objects), strict=True))
    special = {key for key, cls in present.items() if _is_special(cls)}
    is_special = list(map(special.__contains__, type_ids))
    level = gc.get_referents(*compress(objects, map(not_, is_special)))
    for obj in compress(objects, is_special):
        level += _referents(obj, classes)
    return level


def _is_special(cls: type) -> bool:
    name = full_name(cls)
    return issubclass(cls, type | types.ModuleType) or name in _NEED_CARE or name.startswith(_LEAD_EVERYWHERE)


def _referents(obj: Any, classes: bool) -> list[Any]:
    if type(obj) is types.FunctionType:
        return [obj.__defaults__, obj.__kwdefaults__, obj.__closure__, *vars(obj).values()]
    if type(obj) is types.FrameType and not is_ours(obj):
        around = set(map(id, (obj.f_globals, obj.f_builtins, obj.f_back)))
        return [each for each in gc.get_referents(obj) if id(each) not in around]
    if full_name(type(obj)) == "numpy.ndarray" and obj.dtype.kind == "O":
        return list(obj.ravel().tolist())
    if classes and is_notebook_class(obj):
        return gc.get_referents(obj)
    return []
