"""Checksums of GPU memory, computed on the GPU. Equal bytes give an equal checksum in every process.

Each 64-bit word is multiplied by a weight of its own, so a swap shows. A change to only the highest bits of
words would often overflow out of that sum, so their upper halves are summed a second time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_CHUNK = 1 << 21
"""In words. It bounds the memory that a checksum takes."""
_MIXERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
"""The constants of SplitMix64, as signed numbers."""
_made: ContextVar[dict[str, Any] | None] = ContextVar("nbcluster_weights", default=None)


@contextmanager
def reusing_weights() -> Iterator[None]:
    """Making them takes most of a checksum's time, but they must not outstay the block on the GPU."""
    token = _made.set({})
    try:
        yield
    finally:
        _made.reset(token)


def _weights(numbers: Any) -> Any:
    """They look random, and draw on no generator."""
    for mixer in _MIXERS:
        numbers = numbers * mixer
        numbers ^= (numbers >> 31) & 0x1FFFFFFFF
    return numbers | 1


def _checksum(data: Any, int64: Any, count_to: Callable[[int], Any], copy: Callable[[Any], Any]) -> str:
    """`data` is a flat array of bytes."""
    import xxhash

    size = len(data)
    whole = size - size % 8
    sums = []
    if whole:
        made, count = _made.get(), min(whole // 8, _CHUNK) + 2
        made = {} if made is None else made
        if len(weights := made.get(str(data.device), ())) < count:
            weights = made[str(data.device)] = _weights(count_to(count))
        for start in range(0, whole, 8 * _CHUNK):
            words = copy(data[start : min(whole, start + 8 * _CHUNK)]).view(int64)
            sums.append((words * weights[1 : len(words) + 1]).sum())
            sums.append(((words >> 32) * weights[2 : len(words) + 2]).sum())
    numbers = [size, *map(int, sums), *(data[whole:].tolist() if size > whole else ())]
    return xxhash.xxh3_128_hexdigest(repr(numbers).encode())


def of_tensor(data: Any) -> str:
    import torch

    return _checksum(
        data,
        torch.int64,
        lambda end: torch.arange(end, dtype=torch.int64, device=data.device),
        lambda part: part.clone() if part.storage_offset() % 8 else part,
    )


def of_cupy_array(array: Any) -> str:
    import cupy

    with array.device as device:
        device.synchronize()
        data = cupy.ascontiguousarray(array).ravel().view("u1")
        return _checksum(data, "i8", lambda end: cupy.arange(end, dtype="i8"), cupy.copy)
