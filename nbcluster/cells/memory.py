"""Where the elements of arrays and tensors lie, and which of them lie in the same place."""

import sys
from collections.abc import Iterator, Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

from nbcluster.values import tensors
from nbcluster.values.introspection import full_name

_ARRAYS = ("numpy.ndarray", "numpy.memmap")
_MOST_PAIRED = 200
_MOST_WORK = 1_000


class Layout(NamedTuple):
    """All is in bytes. Layouts sort by place."""

    device: str
    low: int
    high: int
    address: int
    """Of the first element."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def size(self) -> int:
        return prod(self.shape) * self.itemsize

    def moved_to(self, address: int) -> "Layout":
        shift = address - self.address
        return self._replace(low=self.low + shift, high=self.high + shift, address=address)

    def is_dense(self, in_any_order: bool) -> bool:
        """Whether it has no gaps, and runs forwards, by rows or by columns."""
        axes = [
            (stride, length) for stride, length in zip(self.strides, self.shape, strict=True) if length > 1
        ]
        if not in_any_order and axes not in (sorted(axes), sorted(axes, reverse=True)):
            return False
        expected = self.itemsize
        for stride, length in sorted(axes):
            if stride != expected:
                return False
            expected *= length
        return True


def is_array(obj: Any) -> bool:
    return full_name(type(obj)) in _ARRAYS


def make_layout(
    device: str, address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> Layout:
    low = high = address
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return Layout(device, low, high + itemsize, address, shape, strides, itemsize)


def layout_of(obj: Any) -> Layout | None:
    """None for all but a plain array or tensor that has numbers in memory."""
    if is_array(obj):
        if not obj.nbytes or obj.dtype.hasobject:
            return None
        return make_layout("cpu", obj.__array_interface__["data"][0], obj.shape, obj.strides, obj.itemsize)
    if not tensors.is_plain(type(obj)) or obj.layout != sys.modules["torch"].strided:
        return None
    if obj.is_nested or obj.is_quantized or obj.is_meta or obj.is_conj() or obj.is_neg() or not obj.numel():
        return None
    size = obj.element_size()
    strides = tuple(size * each for each in obj.stride())
    return make_layout(str(obj.device), obj.data_ptr(), tuple(obj.shape), strides, size)


class _Exposed:
    def __init__(self, layout: Layout, owner: Any) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (layout.address, False),
            "typestr": f"|V{layout.itemsize}",
            "shape": layout.shape,
            "strides": layout.strides,
        }


def as_array(layout: Layout, owner: Any = None) -> Any:
    """Its elements as raw items. Without an `owner` of that memory, they must not be read."""
    import numpy

    return numpy.asarray(_Exposed(layout, owner))


def _have_a_common_element(one: Layout, other: Layout) -> bool:
    """Two columns of a matrix lie in the same range, and have none."""
    if one.high <= other.low or other.high <= one.low:
        return False
    if "numpy" not in sys.modules:
        return True
    return bool(sys.modules["numpy"].may_share_memory(as_array(one), as_array(other), max_work=_MOST_WORK))


def _runs(layouts: Sequence[Layout]) -> Iterator[list[int]]:
    """The numbers of those whose ranges touch each other."""
    run: list[int] = []
    device, high = "", 0
    for number in sorted(range(len(layouts)), key=layouts.__getitem__):
        layout = layouts[number]
        if layout.device != device or layout.low >= high:
            if len(run) > 1:
                yield run
            run, device, high = [], layout.device, 0
        run.append(number)
        high = max(high, layout.high)
    if len(run) > 1:
        yield run


def sharing(layouts: Sequence[Layout]) -> Iterator[list[int]]:
    """The numbers of those that share memory, directly or through others."""
    for run in _runs(layouts):
        if len(run) > _MOST_PAIRED:
            yield run
            continue
        groups = {number: [number] for number in run}
        for one, other in combinations(run, 2):
            if groups[one] is not groups[other] and _have_a_common_element(layouts[one], layouts[other]):
                joined = groups[one] + groups[other]
                groups.update(dict.fromkeys(joined, joined))
        yield from {id(group): group for group in groups.values() if len(group) > 1}.values()


def overlap(ours: Sequence[Layout], theirs: Sequence[Layout]) -> bool:
    groups = sharing([*ours, *theirs]) if ours and theirs else ()
    return any(min(group) < len(ours) <= max(group) for group in groups)
