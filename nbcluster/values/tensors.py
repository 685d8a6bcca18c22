"""Torch tensors as out-of-band buffers, like arrays. torch itself copies them into the pickle."""

import ctypes
import pickle
from typing import Any

from nbcluster.values.introspection import full_name

load_on_gpu = False
"""True in a worker that was granted a GPU. Everywhere else, GPU tensors load as CPU copies."""


def is_plain(kind: type) -> bool:
    return full_name(kind) in ("torch.Tensor", "torch.nn.parameter.Parameter")


def on_gpu(obj: Any) -> bool:
    """True for a torch tensor on a GPU, and for arrays that offer CUDA's array interface, as CuPy's do."""
    return hasattr(type(obj), "__cuda_array_interface__") and bool(getattr(obj, "is_cuda", True))


def reduce(tensor: Any) -> Any:
    import torch

    if tensor.is_quantized or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        return NotImplemented
    if _is_sparse(tensor):
        return _reduce_sparse(tensor)
    if tensor.layout != torch.strided:
        return NotImplemented
    dense = tensor.detach().resolve_conj().resolve_neg()
    order = sorted(range(dense.dim()), key=lambda axis: -dense.stride(axis))
    dense = dense.permute(order).contiguous().cpu()  # Keeps a layout such as channels-last.
    size = dense.numel() * dense.element_size()
    # ctypes keeps one array type for each length for ever, so lengths are rounded to a power of two.
    memory: Any = (ctypes.c_char * (1 << size.bit_length())).from_address(dense.data_ptr() or 1)
    memory.owner = dense
    arguments = (
        pickle.PickleBuffer(memoryview(memory).cast("B")[:size]),
        str(dense.dtype).removeprefix("torch."),
        tuple(dense.shape),
        [order.index(axis) for axis in range(len(order))],
        tensor.device.index if tensor.is_cuda else None,
        type(tensor) is torch.nn.Parameter,
        tensor.requires_grad,
    )
    return _rebuild, arguments, state_of(tensor), None, None, set_state


def state_of(tensor: Any) -> tuple[Any, dict[str, Any]]:
    """torch's own pickle drops the gradient, which a later optimizer step needs."""
    return tensor.grad if tensor.is_leaf else None, dict(vars(tensor))


def set_state(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    tensor.grad, attributes = state
    vars(tensor).update(attributes)


def _rebuild(
    buffer: Any,
    dtype: str,
    shape: tuple[int, ...],
    order: list[int],
    gpu: int | None,
    parameter: bool,
    learns: bool,
) -> Any:
    import torch

    view = memoryview(buffer)
    if not view.nbytes:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    else:
        tensor = torch.frombuffer(bytearray(view) if view.readonly else view, dtype=getattr(torch, dtype))
        # A small one gets storage of its own, which is aligned and can be resized.
        tensor = (tensor.clone() if view.nbytes < 1 << 20 else tensor).view(shape)
    tensor = tensor.permute(order).detach()
    if gpu is not None and load_on_gpu and torch.cuda.is_available():
        tensor = tensor.to(torch.device("cuda", gpu if gpu < torch.cuda.device_count() else 0))
    return torch.nn.Parameter(tensor, learns) if parameter else tensor.requires_grad_(learns)


def _is_sparse(tensor: Any) -> bool:
    return "sparse" in str(getattr(tensor, "layout", ""))


def _sparse_parts(tensor: Any) -> tuple[Any, ...]:
    """The dense tensors that it is made of, in the order in which torch's constructors take them."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()  # As they are: summing duplicates could change a result.
    if str(tensor.layout).endswith("r"):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _reduce_sparse(tensor: Any) -> Any:
    import torch

    arguments = (
        _sparse_parts(tensor),
        str(tensor.layout).removeprefix("torch."),
        tuple(tensor.shape),
        tensor.is_sparse and tensor.is_coalesced(),
        type(tensor) is torch.nn.Parameter,
        tensor.requires_grad,
    )
    return _rebuild_sparse, arguments, state_of(tensor), None, None, set_state


def _rebuild_sparse(
    parts: tuple[Any, ...],
    layout: str,
    shape: tuple[int, ...],
    coalesced: bool,
    parameter: bool,
    learns: bool,
) -> Any:
    import torch

    options = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if layout == "sparse_coo":
        tensor = torch.sparse_coo_tensor(*parts, **options)._coalesced_(coalesced)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, layout=getattr(torch, layout), **options)
    return torch.nn.Parameter(tensor, learns) if parameter else tensor.requires_grad_(learns)


def size_of(array: Any) -> int:
    """In bytes, of an array or a tensor. A sparse tensor refuses to tell its `nbytes`."""
    if _is_sparse(array):
        return sum(part.nbytes for part in _sparse_parts(array))
    return int(getattr(array, "nbytes", 0))


def overwrite(tensor: Any, data: Any) -> None:
    """Give it these elements, in place."""
    import torch

    if not _is_sparse(tensor) and (tensor.shape, tensor.dtype) == (data.shape, data.dtype):
        tensor.data.copy_(data)
    elif _is_sparse(tensor) and not tensor.is_sparse:  # The compressed layouts ignore a write to `.data`.
        with torch.no_grad():
            tensor.resize_as_sparse_(data).copy_(data)
    else:
        tensor.grad, tensor.data = None, data.to(tensor.device)
