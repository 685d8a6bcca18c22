"""One adapter for each array library: whether an array is on a GPU, its size, and how it travels.

A GPU array travels as its copy on the host. It goes back on a GPU only in work that was granted one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from nbcluster.values import checksums, devices, jax_arrays, tensors
from nbcluster.values.introspection import (
    bases_in_order,
    cached_by_class,
    class_attribute,
    class_name,
    full_name,
    module_name,
)


def _nbytes(array: Any) -> int:
    return int(getattr(array, "nbytes", 0))


class Adapter(NamedTuple):
    is_on_gpu: Callable[[Any], bool]
    size: Callable[[Any], int] = _nbytes
    reduce: Callable[[Any], Any] = lambda array: NotImplemented
    fingerprint: Callable[[Any], Any] = lambda array: None
    """On a GPU, something small that changes whenever the array does. With None, its pickle is hashed."""


def _rebuild_cupy(host: Any) -> Any:
    if not devices.granted:
        return host
    import cupy

    return cupy.asarray(host)


def _rebuild_cudf(host: Any) -> Any:
    if not devices.granted:
        return host
    import cudf

    return cudf.from_pandas(host)


def _cudf_size(table: Any) -> int:
    usage = table.memory_usage()
    return int(usage.sum() if hasattr(usage, "sum") else usage)


def _reduce_cupy(array: Any) -> Any:
    array.device.synchronize()
    return _rebuild_cupy, (array.get(order="A"),)


def _is_on_tensorflows_gpu(tensor: Any) -> bool:
    return "GPU" in (tensor.device or "")


def _reduce_tensorflow(tensor: Any) -> Any:
    return (_rebuild_tensorflow, (tensor.numpy(),)) if _is_on_tensorflows_gpu(tensor) else NotImplemented


def _rebuild_tensorflow(host: Any) -> Any:
    """TensorFlow takes every GPU that it sees as soon as it makes a tensor."""
    if not devices.granted:
        return host
    import tensorflow

    return tensorflow.identity(host)


def _tensorflow_size(tensor: Any) -> int:
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def _offers_cudas_interface(array: Any) -> bool:
    try:
        return array.__cuda_array_interface__ is not None
    except Exception:
        return False


_TORCH = Adapter(tensors.is_on_gpu, tensors.size_of, tensors.reduce, tensors.fingerprint)
_TORCH_SUBCLASS = Adapter(tensors.is_on_gpu, tensors.size_of, tensors.reduce_subclass)
_TORCH_STORAGE = Adapter(lambda storage: False, reduce=tensors.reduce_storage)
"""Other tensors pickle as their storage. It travels as a tensor of bytes, which tells where it is."""
_JAX = Adapter(jax_arrays.is_on_gpu, reduce=jax_arrays.reduce, fingerprint=id)
_CUPY = Adapter(
    lambda array: True,
    reduce=_reduce_cupy,
    fingerprint=lambda array: (array.shape, array.dtype.str, checksums.of_cupy_array(array)),
)
_CUDF = Adapter(lambda table: True, _cudf_size, lambda table: (_rebuild_cudf, (table.to_pandas(),)))
_TENSORFLOW = Adapter(_is_on_tensorflows_gpu, _tensorflow_size, _reduce_tensorflow, fingerprint=id)
_TENSORFLOW_VARIABLE = Adapter(_is_on_tensorflows_gpu, _tensorflow_size)
_ANY_OTHER = Adapter(_offers_cudas_interface)
_BY_PACKAGE_AND_CLASS = {
    ("torch", "Tensor"): _TORCH_SUBCLASS,
    ("torch", "TypedStorage"): _TORCH_STORAGE,
    ("torch", "UntypedStorage"): _TORCH_STORAGE,
    ("jaxlib", "ArrayImpl"): _JAX,
    ("jax", "ArrayImpl"): _JAX,
    ("cupy", "ndarray"): _CUPY,
    ("cudf", "DataFrame"): _CUDF,
    ("cudf", "Series"): _CUDF,
    ("cudf", "Index"): _CUDF,
    ("tensorflow", "EagerTensor"): _TENSORFLOW,
    ("tensorflow", "ResourceVariable"): _TENSORFLOW_VARIABLE,
}


@cached_by_class
def adapter_for(kind: type) -> Adapter | None:
    if tensors.is_plain(kind):
        return _TORCH
    for base in bases_in_order(kind):
        if adapter := _BY_PACKAGE_AND_CLASS.get((module_name(base).partition(".")[0], class_name(base))):
            return adapter
    has_interface = class_attribute(kind, "__cuda_array_interface__") is not None
    return _ANY_OTHER if has_interface and not full_name(kind).startswith("nbcluster.") else None


def is_on_gpu(obj: Any) -> bool:
    adapter = adapter_for(type(obj))
    return bool(adapter and adapter.is_on_gpu(obj))


def size_of(array: Any) -> int:
    """In bytes."""
    adapter = adapter_for(type(array))
    return adapter.size(array) if adapter else _nbytes(array)


def fingerprint(obj: Any) -> Any:
    adapter = adapter_for(type(obj))
    return adapter.fingerprint(obj) if adapter and adapter.is_on_gpu(obj) else None
