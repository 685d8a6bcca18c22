"""Warning at `.remote()` of arguments that a function cannot take.

It does not raise, as a program may expect that `TypeError` from the Ref, and a signature can be wrong.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from nbcluster.api import calls

Parameters = Sequence[tuple[str, int, bool]] | None
"""Each one's name, kind and whether it has a default, as a handle can carry them. None if unknown."""
_MOST_SHAPES = 100
_KIND: Any = type(inspect.Parameter.POSITIONAL_ONLY)


def parameters_of(function: Any) -> Parameters:
    """A decorator's wrapper may take other arguments than what it wraps, so only it counts."""
    try:
        found = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return None
    return [(each.name, int(each.kind), each.default is not each.empty) for each in found]


def parameters_of_method(cls: type, name: str) -> Parameters:
    member: Any = inspect.getattr_static(cls, name, None)
    is_known = inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
    return parameters_of(member.__get__(object(), cls)) if is_known else None


class ArgumentCheck:
    def __init__(self, name: str, parameters: Parameters) -> None:
        self._name, self.parameters = name, parameters
        self._seen: set[tuple[object, ...]] = set()

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        shape = (len(args), *kwargs)
        if shape in self._seen or self.parameters is None:
            return
        signature = inspect.Signature(
            [
                inspect.Parameter(name, _KIND(kind), default=... if has_default else inspect.Parameter.empty)
                for name, kind, has_default in self.parameters
            ]
        )
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            takes = str(signature).replace("=Ellipsis", "=...")
            calls.warn(f"This call will fail with a TypeError: {self._name}{takes}: {error}.")
        else:
            if len(self._seen) < _MOST_SHAPES:
                self._seen.add(shape)
