"""Compiled, traced and parametrized torch modules and functions, which torch does not pickle.

What is compiled travels as the original and its options, and is compiled again where it is called.
"""

import io
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from nbcluster.values import classes, devices
from nbcluster.values.introspection import class_attribute, derives_from, full_name, module_name

_DYNAMO = "torch._dynamo.eval_frame"
_COMPILED = f"{_DYNAMO}.OptimizedModule"
_SCRIPTED = "torch.jit._script.ScriptModule"
_PARAMETRIZE = "torch.nn.utils.parametrize"


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    if full_name(kind) == f"{_DYNAMO}.OptimizeContext":
        return _reduce_compiler
    if full_name(kind) == _COMPILED:
        return _reduce_compiled
    if full_name(kind) == "torch.jit.ScriptFunction" or is_script(kind):
        return _reduce_script
    return _reduce_parametrized if is_parametrized(kind) else None


def is_module(kind: type) -> bool:
    return derives_from(kind, "torch.nn.modules.module.Module")


def is_script(kind: type) -> bool:
    return derives_from(kind, _SCRIPTED)


def shared_parts(module: Any) -> list[Any]:
    """What keeps its identity inside a module that has its own pickling. An optimizer may hold it too."""
    if full_name(type(module)) == _COMPILED:
        return [module._orig_mod]
    return [*module.parameters(), *module.buffers()]


def original_of(function: types.FunctionType) -> Any:
    """What `torch.compile` or `torch.compiler.disable` made this function of, or None."""
    if function.__globals__.get("__name__") != _DYNAMO or classes.is_importable(function):
        return None
    return vars(function).get("_torchdynamo_orig_callable")


def reduce_function(function: types.FunctionType) -> Any:
    if function.__globals__.get("__name__") != _DYNAMO:
        return NotImplemented
    if function.__name__ == "aot_compile":  # `functools.wraps` copies it from a compiled function.
        return _compiled_attribute, (
            _in_closure(function, "self"),
            _in_closure(function, "fn"),
            "aot_compile",
        )
    if (original := original_of(function)) is None:
        return NotImplemented
    if vars(function).get("_torchdynamo_disable"):
        return _never_compiled, (original,)
    return _compile, (_in_closure(function, "self"), original)


def _in_closure(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _compiled_attribute(compiler: Any, original: Any, name: str) -> Any:
    return getattr(compiler(original), name)


def _reduce_compiled(module: Any) -> Any:
    return _compile, (module.dynamo_ctx, module._orig_mod)


def _compile(compiler: Any, original: Any) -> Any:
    return compiler(original)


def _never_compiled(function: Any) -> Any:
    import torch

    return torch.compiler.disable(function)


def _reduce_compiler(compiler: Any) -> Any:
    """The backend has the mode and the options."""
    dynamo: Any = sys.modules[_DYNAMO]
    innermost = getattr(dynamo, "innermost_backend", dynamo.innermost_fn)
    fullgraph = getattr(compiler, "fullgraph", False)
    return _make_compiler, (innermost(compiler.callback), fullgraph, compiler._dynamic)


def _make_compiler(backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    import torch._dynamo

    return torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic)


def _reduce_script(script: Any) -> Any:
    """Its tensors also travel by themselves, to keep their gradients and to be shared with other holders."""
    if not is_module(type(script)):
        return _load_script, (script.save_to_buffer(),)
    named = [*script.named_parameters(remove_duplicate=False), *script.named_buffers(remove_duplicate=False)]
    return _load_script, (script._c.save_to_buffer(),), dict(named), None, None, _set_tensors


def _load_script(archive: bytes) -> Any:
    import torch

    has_gpu = devices.at(0).type != "cpu"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That TorchScript is deprecated, as the user has been told.
        return torch.jit.load(io.BytesIO(archive), map_location=None if has_gpu else "cpu")


def _set_tensors(script: Any, named: dict[str, Any]) -> None:
    for path, tensor in named.items():
        *parents, name = path.split(".")
        owner = script._c
        for parent in parents:
            owner = owner.getattr(parent)
        owner.setattr(name, tensor)


def is_parametrized(kind: type) -> bool:
    """torch gives each such module a class of its own, whose `__getstate__` only raises."""
    return module_name(kind) == _PARAMETRIZE and "__getstate__" in vars(kind)


def state_of(obj: Any) -> Any:
    """What `__getstate__` gives, or would give if the object were not a parametrized module."""
    if not is_parametrized(type(obj)):
        return obj.__getstate__()
    getstate = class_attribute(type(obj).__bases__[0], "__getstate__")
    return getstate(obj) if getstate else dict(vars(obj))


def _reduce_parametrized(module: Any) -> Any:
    return _make_empty, (type(module).__bases__[0],), state_of(module), None, None, _set_parametrized


def _make_empty(kind: Any) -> Any:
    return kind.__new__(kind)


def _set_parametrized(module: Any, state: Any) -> None:
    from torch.nn.utils import parametrize

    module.__setstate__(state)
    parametrize._inject_new_class(module)
    match_properties(module)


def parametrized_names(module: Any) -> list[str]:
    return [name for name, value in vars(type(module)).items() if isinstance(value, property)]


def match_properties(module: Any) -> None:
    """Give a parametrized module's class one property for each tensor that is now parametrized."""
    from torch.nn.utils import parametrize

    present = set(parametrized_names(module))
    for name in present.difference(module.parametrizations):
        delattr(type(module), name)
    for name in set(module.parametrizations) - present:
        parametrize._inject_property(module, name)
