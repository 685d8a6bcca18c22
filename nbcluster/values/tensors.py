"""Torch tensors as out-of-band buffers, like arrays. torch itself copies them into the pickle."""

import ctypes
import pickle
from typing import Any

load_on_gpu = False
"""True in a worker that was granted a GPU. Everywhere else, GPU tensors load as CPU copies."""


def plain_types(torch: Any) -> tuple[type, ...]:
    try:
        return torch.Tensor, torch.nn.Parameter
    except AttributeError:  # It is still being imported.
        return ()


def on_gpu(obj: Any) -> bool:
    """True for a torch tensor on a GPU, and for arrays that offer CUDA's array interface, as CuPy's do."""
    return hasattr(type(obj), "__cuda_array_interface__") and bool(getattr(obj, "is_cuda", True))


def reduce(tensor: Any) -> Any:
    import torch

    special = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested
    if special or tensor.device.type not in ("cpu", "cuda"):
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
