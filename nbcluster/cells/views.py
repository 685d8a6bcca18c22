"""Arrays and tensors that travel as a place in another one, their anchor, and so go on sharing its memory."""

import pickle
import sys
import weakref
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from nbcluster.cells import memory
from nbcluster.cells.memory import Layout
from nbcluster.values import arrays, tensors

_MOST_WASTE = 4
"""Views of a base that does not travel take the gaps between them along, up to this many times their size."""
_packed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Those that may be dense here and have gaps on the other side: packed copies, and views of such."""


class ByBytes(NamedTuple):
    """For an anchor that is laid out alike on both sides."""

    offset: int
    strides: tuple[int, ...]

    def locate(self, anchor: Layout) -> tuple[int, tuple[int, ...]]:
        return self.offset, self.strides


class ByIndex(NamedTuple):
    """For any other: the index at which the view starts, and how each of its axes steps."""

    start: list[int]
    steps: list[list[int]]
    within_item: int

    def locate(self, anchor: Layout) -> tuple[int, tuple[int, ...]]:
        offset, *strides = (sum(map(mul, index, anchor.strides)) for index in (self.start, *self.steps))
        return offset + self.within_item, tuple(strides)


class View(NamedTuple):
    anchor: Any
    place: ByBytes | ByIndex


def travels_as_it_lies(obj: Any, layout: Layout) -> bool:
    return layout.is_dense(in_any_order=not memory.is_array(obj))


def is_packed_on_the_way(obj: Any) -> bool:
    if (
        obj.flags.forc
        if memory.is_array(obj)
        else obj.layout != sys.modules["torch"].strided or obj.is_contiguous()
    ):
        return False
    layout = memory.layout_of(obj)
    return bool(layout and not travels_as_it_lies(obj, layout))


def make_packed(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    obj = make(*arguments)
    _packed[id(obj)] = obj
    return obj


def _note_place(obj: Any, place: ByBytes | ByIndex) -> Any:
    """A view that is placed by index may have other strides on the other side. Returns the view."""
    if type(place) is ByIndex:
        _packed[id(obj)] = obj
    return obj


def _index_at(anchor: Layout, address: int) -> tuple[list[int], int] | None:
    index, rest = [0] * len(anchor.shape), address - anchor.low
    for axis in sorted(range(len(index)), key=lambda axis: -abs(anchor.strides[axis])):
        length, stride = anchor.shape[axis], anchor.strides[axis]
        if length > 1 and stride:
            steps, rest = divmod(rest, abs(stride))
            if not 0 <= steps < length:
                return None
            index[axis] = steps if stride > 0 else length - 1 - steps
    return index, rest


def _by_index(view: Layout, anchor: Layout) -> ByIndex | None:
    nexts = (stride * (length > 1) for length, stride in zip(view.shape, view.strides, strict=True))
    found = [it for step in (0, *nexts) if (it := _index_at(anchor, view.address + step))]
    if len(found) <= len(view.shape) or len({rest for _, rest in found}) > 1:
        return None
    (start, rest), *others = found
    steps = [[to - at for to, at in zip(index, start, strict=True)] for index, _ in others]
    for axis, length in enumerate(anchor.shape):
        reach = [step[axis] * (count - 1) for step, count in zip(steps, view.shape, strict=True)]
        lowest, highest = (start[axis] + sum(pick(each, 0) for each in reach) for pick in (min, max))
        if lowest < 0 or highest >= length:
            return None
    return ByIndex(start, steps, rest) if rest + view.itemsize <= anchor.itemsize else None


def _is_writable(obj: Any) -> bool:
    return not memory.is_array(obj) or bool(obj.flags.writeable)


def view_of(obj: Any, layout: Layout, anchor: Any, around: Layout) -> View | None:
    """None unless every element of it is surely one of the anchor's."""
    is_inside = around.device == layout.device and around.low <= layout.low and layout.high <= around.high
    if not is_inside or _is_writable(obj) > _is_writable(anchor):
        return None
    if travels_as_it_lies(anchor, around) and id(anchor) not in _packed:
        return View(anchor, ByBytes(layout.address - around.address, layout.strides))
    place = _by_index(layout, around)
    return place and View(anchor, place)


class Anchors:
    """Some arrays and tensors, by their places."""

    def __init__(self, objects: Iterable[Any]) -> None:
        placed = ((layout, obj) for obj in objects if (layout := memory.layout_of(obj)))
        # Of those that start together, the largest is met first on the way down.
        self._placed = sorted(placed, key=lambda each: (*each[0][:3], each[0].size))
        self._starts = [layout[:2] for layout, _ in self._placed]
        self._reach = list(accumulate(((layout.device, layout.high) for layout, _ in self._placed), max))

    def __bool__(self) -> bool:
        return bool(self._placed)

    def holding(self, obj: Any, is_usable: Callable[[Any], bool] = lambda anchor: True) -> View | None:
        if layout := memory.layout_of(obj):
            for number in reversed(range(bisect_right(self._starts, layout[:2]))):
                if self._reach[number] < (layout.device, layout.high):
                    break
                around, anchor = self._placed[number]
                if anchor is not obj and is_usable(anchor):
                    if view := view_of(obj, layout, anchor, around):
                        return view
        return None


def _largest_first(placed: tuple[Layout, Any]) -> tuple[int, bool, bool]:
    layout, obj = placed
    return layout.low - layout.high, not travels_as_it_lies(obj, layout), not _is_writable(obj)


def _groups(objects: Iterable[Any]) -> Iterable[list[tuple[Layout, Any]]]:
    placed = [(layout, obj) for obj in objects if (layout := memory.layout_of(obj))]
    for numbers in memory.sharing([layout for layout, _ in placed]):
        yield sorted(map(placed.__getitem__, numbers), key=_largest_first)


def covered(objects: Collection[Any]) -> set[int]:
    """The ids of those that lie wholly in another of them, which is not itself one of these."""
    return {
        id(obj)
        for (around, anchor), *others in (_groups(objects) if len(objects) > 1 else ())
        for layout, obj in others
        if view_of(obj, layout, anchor, around)
    }


def anchors_for(objects: Collection[Any], others: dict[int, Any]) -> dict[int, Any]:
    """Those of the `others` that share memory with any of the objects."""
    ids = set(map(id, objects))
    groups = ([id(obj) for _, obj in group] for group in _groups([*objects, *others.values()] if ids else ()))
    return {
        key: others[key] for group in groups if not ids.isdisjoint(group) for key in group if key in others
    }


def outgrown(old: Collection[Any], new: Collection[Any]) -> list[Any]:
    """Those of the `old` that share memory with a `new` one which cannot be made a view of any of them."""
    anchors = Anchors(old if new else ())
    larger = {id(obj): obj for obj in new if anchors and not anchors.holding(obj)}
    groups = ([obj for _, obj in group] for group in (_groups([*old, *larger.values()]) if larger else ()))
    mixed = (group for group in groups if not larger.keys().isdisjoint(map(id, group)))
    return [obj for group in mixed for obj in group if id(obj) not in larger]


def among(objects: Collection[Any]) -> dict[int, View]:
    """By id, how those that share memory with each other are to travel."""
    found: dict[int, View] = {}
    for group in _groups(objects) if len(objects) > 1 else ():
        (around, anchor), *others = group
        inside = {id(obj): it for layout, obj in others if (it := view_of(obj, layout, anchor, around))}
        if len(inside) < len(others):
            base = _Base(group)
            inside = {id(obj): View(base, ByBytes(it.address - base.low, it.strides)) for it, obj in group}
        found |= inside
    return found


class _Base:
    """Memory that no one array covers. It loads as an array or tensor of bytes."""

    def __init__(self, members: list[tuple[Layout, Any]]) -> None:
        self._members = members
        self.low = min(layout.low for layout, _ in members) // 16 * 16  # So that each stays aligned.

    def __reduce__(self) -> tuple[Any, ...]:
        (first, owner), size = self._members[0], max(layout.high for layout, _ in self._members) - self.low
        if first.device != "cpu":
            storage = owner.untyped_storage()
            return _itself, (_tensor_on(storage, "uint8", self.low - storage.data_ptr(), (size,), (1,)),)
        parts = [layout for layout, _ in self._members]
        if size <= _MOST_WASTE * sum(layout.size for layout in parts):
            start = min(layout.low for layout in parts)
            parts = [memory.make_layout("cpu", start, (self.low + size - start,), (1,), 1)]
        contents = [
            (
                part.moved_to(part.address - self.low),
                pickle.PickleBuffer(memory.as_array(part, owner).tobytes()),
            )
            for part in parts
        ]
        return _fill_base, (size, contents)


def _itself(obj: Any) -> Any:
    return obj


def _fill_base(size: int, contents: list[tuple[Layout, Any]]) -> Any:
    import numpy

    base = numpy.zeros(size, "u1")  # The pages that no view touches are never given memory.
    for part, data in contents:
        target = memory.as_array(part.moved_to(base.ctypes.data + part.address), base)
        target[...] = numpy.frombuffer(data, target.dtype).reshape(part.shape)
    return base


def reduce(obj: Any, view: View) -> tuple[Any, ...]:
    _note_place(obj, view.place)
    if memory.is_array(obj):
        return _array_view, (*view, obj.shape, obj.dtype, obj.flags.writeable)
    dtype, is_parameter = str(obj.dtype).removeprefix("torch."), type(obj).__name__ == "Parameter"
    arguments = (*view, tuple(obj.shape), dtype, is_parameter, obj.requires_grad)
    return _tensor_view, arguments, tensors.state_of(obj), None, None, tensors.set_state


def _layout_in(anchor: Any, place: ByBytes | ByIndex, shape: tuple[int, ...], itemsize: int) -> Layout:
    around = memory.layout_of(anchor)
    offset, strides = place.locate(around) if around else (0, ())
    layout = around and memory.make_layout(around.device, around.address + offset, shape, strides, itemsize)
    if not (around and layout and around.low <= layout.low and layout.high <= around.high):
        raise ValueError("the array that it is a view of has been given another size")
    return layout


def _bytes_around(layout: Layout, owner: Any) -> Any:
    span = memory.make_layout(layout.device, layout.low, (layout.high - layout.low,), (1,), 1)
    return memory.as_array(span, owner).view("u1")


def _array_view(
    anchor: Any, place: ByBytes | ByIndex, shape: tuple[int, ...], dtype: Any, writable: bool
) -> Any:
    import numpy

    if arrays.is_on_gpu(anchor):  # It has been moved since the view was taken.
        anchor = anchor.cpu()
    layout = _layout_in(anchor, place, shape, dtype.itemsize)
    is_base = memory.is_array(anchor) and anchor.flags.forc
    buffer = anchor if is_base else _bytes_around(layout, anchor if memory.is_array(anchor) else anchor.data)
    array = numpy.ndarray(shape, dtype, buffer, layout.address - buffer.ctypes.data, layout.strides)
    array.flags.writeable = writable and _is_writable(anchor)
    return _note_place(array, place)


def _tensor_on(
    storage: Any, dtype: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    import torch

    tensor = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
    size = tensor.element_size()
    return tensor.set_(storage, offset // size, shape, tuple(each // size for each in strides))


def _tensor_view(
    anchor: Any, place: ByBytes | ByIndex, shape: tuple[int, ...], dtype: str, parameter: bool, learns: bool
) -> Any:
    import torch

    layout = _layout_in(anchor, place, shape, getattr(torch, dtype).itemsize)
    if min(layout.strides, default=0) < 0:
        raise ValueError("torch cannot share the memory of an array that runs backwards; copy that first")
    holder = torch.from_numpy(_bytes_around(layout, anchor)) if memory.is_array(anchor) else anchor
    storage = holder.untyped_storage()
    tensor = _tensor_on(storage, dtype, layout.address - storage.data_ptr(), shape, layout.strides)
    return _note_place(
        torch.nn.Parameter(tensor, learns) if parameter else tensor.requires_grad_(learns), place
    )
