"""Objects that stay tied to a library's own state, which a copy of that state would cut them off from."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from nbcluster._imports import is_installed
from nbcluster.values.introspection import bases_in_order, derives_from, full_name, module_name

_GLOBAL_GENERATORS = {
    "random.Random": ("random", "_inst"),
    "numpy.random.mtrand.RandomState": ("numpy.random.mtrand", "_rand"),
    "torch._C.Generator": ("torch", "default_generator"),
}
"""Their state travels as process state. A scipy distribution, for one, holds numpy's."""
_COLOURING = ("matplotlib.cm", "matplotlib.colorbar", "matplotlib.colorizer")
_PRETRAINED = "transformers.modeling_utils.PreTrainedModel"


def module_attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    if full_name(kind) in _GLOBAL_GENERATORS:
        return _reduce_generator
    if derives_from(kind, _PRETRAINED):
        return _reduce_pretrained
    if derives_from(kind, "multiprocessing.managers.BaseProxy"):
        return _reduce_proxy
    if full_name(kind) == "accelerate.utils.operations.ConvertOutputsToFp32":
        return _reduce_mixed_precision
    return _keep_colorbars if full_name(kind) == "matplotlib.cbook.CallbackRegistry" else None


def _reduce_generator(generator: Any) -> Any:
    module, name = _GLOBAL_GENERATORS[full_name(type(generator))]
    is_global = getattr(sys.modules.get(module), name, None) is generator
    return (module_attribute, (module, name)) if is_global else NotImplemented


def _reduce_proxy(proxy: Any) -> Any:
    """A `multiprocessing.Manager` admits only its own key, which a child inherits and a worker does not."""
    rebuild, (*arguments, options) = proxy.__reduce__()
    return _connect_proxy, (rebuild, *arguments, {**options, "authkey": bytes(proxy._authkey)})


def _connect_proxy(rebuild: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return rebuild(*arguments)
    except OSError as error:
        raise ConnectionError(
            "its multiprocessing.Manager has ended, or is on another machine. An actor can be reached from "
            "any node."
        ) from error


def _reduce_pretrained(model: Any) -> Any:
    make, arguments, *rest = model.__reduce_ex__(5)
    return _make_pretrained, (make, arguments), *rest


def _make_pretrained(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Without the note that building one leaves, transformers silently returns no hidden states."""
    model = make(*arguments)
    registry = getattr(sys.modules.get("transformers.utils.output_capturing"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None:
        key = str(type(model))
        dict.setdefault(registry, key, getattr(type(model), "_can_record_outputs", None))
    return model


def _reduce_mixed_precision(forward: Any) -> Any:
    """Accelerate puts this in a model's `forward`, and refuses to pickle it, as plain pickle could not."""
    return type(forward), (forward.model_forward,)


def _keep_colorbars(registry: Any) -> Any:
    """matplotlib pickles only the callbacks that are marked, and not those between images and colorbars."""
    for callbacks in registry.callbacks.values():
        for number, reference in callbacks.items():
            listener = type(getattr(reference(), "__self__", None))
            if any(module_name(base) in _COLOURING for base in bases_in_order(listener)):
                registry._pickled_cids.add(number)
    return NotImplemented


class _Globals:
    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return module_attribute, (self._module, "__dict__")


def with_librarys_globals(function: types.FunctionType, reduced: Any) -> Any:
    """A library's inner function travels by value. `reduced` is cloudpickle's, which copies its globals."""
    module = function.__globals__.get("__name__", "")
    is_librarys = is_installed(module) and vars(sys.modules[module]) is function.__globals__
    if reduced is NotImplemented or not is_librarys:
        return reduced
    make, (code, _, *arguments), (state, slots), *rest = reduced
    return make, (code, _Globals(module), *arguments), (state, {**slots, "__globals__": {}}), *rest
