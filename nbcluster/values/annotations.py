"""The notebook's names in a class's quoted annotations, which pydantic and `get_type_hints` look up later."""

import re
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from nbcluster.values.introspection import module_name

_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_TYPING_MODULES = ("typing", "typing_extensions")


def named_by(cls: type, namespace: dict[str, Any] | None = None) -> dict[str, Any]:
    """Only types, modules and the like: a word in an annotation must not send the data of that name."""
    annotations = vars(cls).get("__annotations__")
    if type(annotations) is not dict or module_name(cls) != "__main__":
        return {}
    texts = [
        text for each in annotations.values() for text in ([each] if type(each) is str else _quoted(each))
    ]
    if not texts:
        return {}
    namespace = vars(sys.modules["__main__"]) if namespace is None else namespace
    names = _NAME.findall(" ".join(texts))
    return {name: namespace[name] for name in names if name in namespace and _is_for_types(namespace[name])}


def _quoted(annotation: Any) -> Iterator[str]:
    """`Optional["Node"]` holds a `ForwardRef`, and `list["Node"]` the string itself."""
    kind = type(annotation)
    if kind is typing.ForwardRef:
        yield annotation.__forward_arg__
    elif kind is types.GenericAlias or kind is types.UnionType or module_name(kind) in _TYPING_MODULES:
        for each in typing.get_args(annotation):
            yield from [each] if type(each) is str and kind is types.GenericAlias else _quoted(each)


def _is_for_types(value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType:  # As in `Annotated[int, Field(gt=0)]`.
        return bool(value.__module__ != "__main__")
    is_type = issubclass(kind, type | types.ModuleType | types.GenericAlias | types.UnionType)
    return is_type or module_name(kind) in _TYPING_MODULES
