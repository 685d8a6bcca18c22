"""torch's switches, and the pytrees that the notebook has registered. Nothing here starts CUDA."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from nbcluster.process_state.entry import Entry
from nbcluster.process_state.libraries.registrations import Registration, Registrations
from nbcluster.values import devices

_PRINTING = ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")
_CUDNN = ("enabled", "benchmark", "deterministic")
_PRECISIONS = (
    ("generic", "all"),
    *((backend, each) for backend in ("cuda", "mkldnn") for each in ("all", "matmul", "conv", "rnn")),
)
"""Each comes after the one that it inherits from."""
_read_printing, _read_cudnn = attrgetter(*_PRINTING), attrgetter(*_CUDNN)


class _DefaultDevice:
    """A process that was granted no GPU stays on the CPU, and carries the choice on to one that was."""

    def __init__(self) -> None:
        self._carried: tuple[object, str] = None, ""

    def _context(self, torch: Any) -> Any:
        """`get_default_device` would start the GPU."""
        return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)

    def get(self, torch: Any) -> str:
        context, (set_by_us, name) = self._context(torch), self._carried
        return name if context is set_by_us else context.device.type if context else ""

    def set(self, torch: Any, name: str) -> None:
        torch.set_default_device(devices.at(0) if name not in ("", "cpu", "meta") else name or None)
        self._carried = self._context(torch), name


_default_device = _DefaultDevice()


def _switches(torch: Any) -> dict[str, Any]:
    return {
        "default dtype": torch.get_default_dtype(),
        "default device": _default_device.get(torch),
        "checking distributions": torch.distributions.Distribution._validate_args,
        "gradients": torch.is_grad_enabled(),
        "anomaly detection": (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        "deterministic": torch.get_deterministic_debug_mode(),
        "cudnn": _read_cudnn(torch.backends.cudnn),
        "printing": _read_printing(torch._tensor_str.PRINT_OPTS),  # Not every version has a public getter.
    }


def _precision_functions(torch: Any) -> tuple[Any, Any]:
    """What the `fp32_precision` attributes call, at a fraction of their cost. None before torch 2.9."""
    functions = vars(torch._C)
    return functions.get("_get_fp32_precision_getter"), functions.get("_set_fp32_precision_setter")


def _new_precisions(torch: Any) -> list[str]:
    get = _precision_functions(torch)[0]
    return [get(backend, operation) for backend, operation in _PRECISIONS] if get else []


def _set_new_precisions(torch: Any, wanted: list[str]) -> None:
    get, set_ = _precision_functions(torch)
    for place, precision in zip(_PRECISIONS, wanted if get else (), strict=False):
        for each in ("none", precision):  # With "none" it inherits, as it may have done in the other process.
            if get(*place) != precision:
                set_(*place, each)


def _unless_mixed(read: Callable[[], Any]) -> Any:
    """An old switch cannot be read once the new ones contradict it."""
    try:
        return read()
    except RuntimeError:
        return None


def _old_precisions(torch: Any) -> list[Any]:
    cudnn = torch.backends.cudnn
    return [_unless_mixed(torch.get_float32_matmul_precision), _unless_mixed(lambda: cudnn.allow_tf32)]


def _set_precisions(torch: Any, old: list[Any], new: list[str]) -> None:
    """The old switches overwrite the new ones, so they are set only where they still differ."""
    _set_new_precisions(torch, new)
    matmul, cudnn = _old_precisions(torch)
    if old[0] != matmul:
        torch.set_float32_matmul_precision(old[0] or "highest")
    if old[1] != cudnn:
        torch.backends.cudnn.allow_tf32 = old[1] is not False
    _set_new_precisions(torch, new)


def _get() -> dict[str, Any]:
    torch = sys.modules["torch"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some versions deprecate the old switches.
        return {**_switches(torch), "float32 precision": (_old_precisions(torch), _new_precisions(torch))}


def _set(key: str, value: Any) -> None:
    torch = sys.modules["torch"]
    match key:
        case "default dtype":
            torch.set_default_dtype(value)
        case "default device":
            _default_device.set(torch, value)
        case "checking distributions":
            torch.distributions.Distribution.set_default_validate_args(value)
        case "gradients":
            torch.set_grad_enabled(value)
        case "anomaly detection":
            torch.set_anomaly_enabled(*value)
        case "deterministic":
            torch.use_deterministic_algorithms(value > 0, warn_only=value == 1)
        case "cudnn":
            for name, each in zip(_CUDNN, value, strict=True):
                setattr(torch.backends.cudnn, name, each)
        case "printing":
            torch.set_printoptions(**dict(zip(_PRINTING, value, strict=True)))
        case "float32 precision":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _set_precisions(torch, *value)


def _stamp() -> Any:
    torch = sys.modules["torch"]
    return _switches(torch), _new_precisions(torch) or _old_precisions(torch)


def _pytree() -> Any:
    """torch has its pytrees only in this private module."""
    return sys.modules["torch.utils._pytree"]


def _nodes() -> Iterator[Registration]:
    pytree = _pytree()
    for cls, node in list(pytree.SUPPORTED_NODES.items()):
        arguments = node._asdict() | pytree.SUPPORTED_SERIALIZED_TYPES[cls]._asdict()
        del arguments["type"], arguments["typ"]
        yield Registration(cls, arguments | {"is_constant": cls in getattr(pytree, "CONSTANT_NODES", ())})


def _register(new: Registration) -> None:
    pytree, arguments = _pytree(), dict(new.arguments)
    if arguments.pop("is_constant"):
        pytree.CONSTANT_NODES.add(new.cls)
    # A class that has been unregistered is still in the optional C++ registry, which would refuse it.
    is_new = new.cls not in _unregistered and new.cls not in pytree.SUPPORTED_NODES
    pytree.SUPPORTED_NODES.pop(new.cls, None)
    (pytree.register_pytree_node if is_new else pytree._private_register_pytree_node)(new.cls, **arguments)


def _unregister(old: Registration) -> None:
    """torch's own function fails on the second class that has no serialized name."""
    _unregistered.add(old.cls)
    del _pytree().SUPPORTED_NODES[old.cls]


_unregistered: weakref.WeakSet[type] = weakref.WeakSet()
_pytrees = Registrations(_nodes, _register, _unregister, lambda: list(_pytree().SUPPORTED_NODES.values()))
ENTRIES = [Entry("torch's options", "torch", _get, _set, _stamp), _pytrees.entry("torch's pytrees", "torch")]
