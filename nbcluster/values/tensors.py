"""Torch tensors as out-of-band buffers, like arrays. torch itself copies them into the pickle."""

import contextlib
import ctypes
import pickle
from typing import Any

from nbcluster.values import checksums, devices, mirror
from nbcluster.values.introspection import bases_in_order, full_name


def is_plain(kind: type) -> bool:
    return full_name(kind) in ("torch.Tensor", "torch.nn.parameter.Parameter")


def is_subclass(kind: type) -> bool:
    return not is_plain(kind) and any(map(is_plain, bases_in_order(kind)))


def is_on_gpu(tensor: Any) -> bool:
    return tensor.device.type not in ("cpu", "meta")


def _is_dense(tensor: Any) -> bool:
    import torch

    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _as_bytes(tensor: Any) -> tuple[Any, list[int]]:
    """Its memory, or a copy without gaps, and the order of its axes there, which keeps channels-last."""
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg()
    order = sorted(range(dense.dim()), key=lambda axis: -dense.stride(axis))
    dense = dense.permute(order).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8), order


def _checksum(data: Any) -> str:
    devices.synchronize(data.device)
    return checksums.of_tensor(data)


def fingerprint(tensor: Any) -> Any:
    """`_version` would miss a write through `.data`."""
    if not _is_dense(tensor):
        return None
    data, order = _as_bytes(tensor)
    form = str(tensor.dtype), tuple(tensor.shape), order, tensor.requires_grad
    return _checksum(data), form, state_of(tensor)


def _buffer_of(data: Any) -> memoryview:
    size = len(data)
    # ctypes keeps one array type for each length for ever, so lengths are rounded to a power of two.
    memory: Any = (ctypes.c_char * (1 << size.bit_length())).from_address(data.data_ptr() or 1)
    memory.owner = data
    return memoryview(memory).cast("B")[:size]


def _to_host(data: Any) -> tuple[memoryview, str]:
    """With the checksum, unless the GPU has no room to compute one."""
    import torch

    try:
        checksum = _checksum(data)
    except torch.cuda.OutOfMemoryError:
        return _buffer_of(data.cpu()), ""
    known = mirror.current.get()
    host = known.on_host.get(checksum) if known else None
    host = _buffer_of(data.cpu()) if host is None else host
    if known:
        known.note(checksum, data, host)
    return host, checksum


def reduce(tensor: Any) -> Any:
    import torch

    if _is_sparse(tensor) and not tensor.is_meta:
        return _reduce_sparse(tensor)
    if not _is_dense(tensor):
        return NotImplemented
    data, order = _as_bytes(tensor)
    buffer, checksum = _to_host(data) if is_on_gpu(tensor) else (_buffer_of(data), "")
    arguments = (
        pickle.PickleBuffer(buffer),
        str(tensor.dtype).removeprefix("torch."),
        tuple(tensor.shape[axis] for axis in order),
        [order.index(axis) for axis in range(len(order))],
        devices.position_of(tensor.device),
        type(tensor) is torch.nn.Parameter,
        tensor.requires_grad,
        checksum,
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
    checksum: str = "",
) -> Any:
    import torch

    view, device = memoryview(buffer), devices.at(gpu)
    if not view.nbytes:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    else:
        data = _from_buffer(view) if device.type == "cpu" else _to_device(view, device, checksum)
        tensor = data.view(getattr(torch, dtype)).view(shape)
    tensor = tensor.permute(order).detach()
    return torch.nn.Parameter(tensor, learns) if parameter else tensor.requires_grad_(learns)


def _from_buffer(view: memoryview) -> Any:
    import torch

    data = torch.frombuffer(bytearray(view) if view.readonly else view, dtype=torch.uint8)
    # A small one gets storage of its own, which is aligned and can be resized.
    return data.clone() if view.nbytes < 1 << 20 else data


def _to_device(view: memoryview, device: Any, checksum: str) -> Any:
    import torch

    known = mirror.current.get()
    if not known:
        return _from_buffer(view).to(device)
    data = None
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        data = known.take(checksum, device)
        data = _from_buffer(view).to(device) if data is None else data
    if data is None:
        known.on_device.clear()
        data = _from_buffer(view).to(device)
    if checksum:
        known.note(checksum, data, view)
    return data


def reduce_storage(storage: Any) -> Any:
    """torch's own pickle would load it on the GPU that it came from, in any process."""
    import torch

    untyped = getattr(storage, "_untyped_storage", storage)
    if not is_on_gpu(untyped):
        return NotImplemented
    data = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped, 0, (len(untyped),), (1,))
    return _rebuild_storage, (data, None if storage is untyped else storage.dtype)


def _rebuild_storage(data: Any, dtype: Any) -> Any:
    import torch

    untyped = data.untyped_storage()
    return (
        untyped
        if dtype is None
        else torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
    )


class _Device:
    """It loads as the device on which tensors from this one do."""

    def __init__(self, device: Any) -> None:
        self._position = devices.position_of(device)

    def __reduce__(self) -> tuple[Any, ...]:
        return devices.at, (self._position,)


def reduce_subclass(tensor: Any) -> Any:
    """One that only wraps other tensors has its device among the arguments of its own pickle."""

    def movable(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(movable, part))
        return _Device(part) if type(part) is type(tensor.device) else part

    return movable(tensor.__reduce_ex__(5)) if is_on_gpu(tensor) else NotImplemented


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
    """In bytes. A sparse tensor refuses to tell its `nbytes`."""
    if _is_sparse(array):
        return sum(part.nbytes for part in _sparse_parts(array))
    return int(array.numel() * array.element_size())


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
