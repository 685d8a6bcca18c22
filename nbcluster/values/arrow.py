"""Slices of Arrow data, whose own pickles have all the buffers of what they were cut from.

pyarrow's tables, batches and chunked arrays pickle as their arrays, and so do pandas's Arrow columns. A
dictionary keeps its unused entries, as they count when arrays are compared.
"""

import importlib
import io
import sys
from collections.abc import Callable
from typing import Any

from nbcluster.values.introspection import full_name

_SLACK = 1024
"""Unused bytes that are never worth a copy."""
_VIEW_SIZE = 16
"""A string view is four 32-bit numbers, of which the first is the length."""
_POLARS_TYPES = ("polars.dataframe.frame.DataFrame", "polars.series.series.Series")


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    if any(full_name(base) == "pyarrow.lib.Array" for base in kind.__mro__):
        return _reduce_array
    return _reduce_polars if full_name(kind) in _POLARS_TYPES else None


def _is_wasteful(size: int, used: int) -> bool:
    return size > 1.5 * used + _SLACK


def _reduce_array(array: Any) -> Any:
    if not getattr(array, "is_cpu", True):
        return NotImplemented
    try:
        compact = _compact(array)
    except Exception:  # This version of pyarrow cannot copy this type, and it can still travel whole.
        return NotImplemented
    is_a_copy = compact is not array and type(compact) is type(array) and compact.type == array.type
    return compact.__reduce_ex__(5) if is_a_copy else NotImplemented


def _compact(array: Any) -> Any:
    """An equal array without the bytes that it does not use, or itself if those are few."""
    size = array.get_total_buffer_size()
    if size <= _SLACK or not _is_wasteful(size, _used_bytes(array)):
        return array
    pa, kind = sys.modules["pyarrow"], array.type
    if isinstance(array, pa.ExtensionArray):
        return kind.wrap_array(_compact(array.storage))
    if isinstance(array, pa.DictionaryArray):
        parts = _compact(array.indices), _compact(array.dictionary)
        return pa.DictionaryArray.from_arrays(*parts, ordered=kind.ordered, safe=False)
    if _is_string_view(kind):
        return array.cast(pa.large_binary()).cast(pa.binary_view()).view(kind)
    if _is_dense_union(kind):
        codes, offsets, used = _split_dense_union(array)
        buffers = [None, *(pa.concat_arrays([each]).buffers()[1] for each in (codes, offsets))]
        return pa.Array.from_buffers(kind, len(array), buffers, children=list(map(_compact, used)))
    copy = pa.concat_arrays([array])
    if not kind.num_fields:
        return copy
    # Even a copy shares the text of the string views inside it.
    children = [_compact(child) for child in _children(copy)]
    return pa.Array.from_buffers(kind, len(copy), copy.buffers()[: kind.num_buffers], children=children)


def _is_string_view(kind: Any) -> bool:
    return str(kind) in ("string_view", "binary_view")


def _is_list_view(kind: Any) -> bool:
    return str(kind).startswith(("list_view<", "large_list_view<"))


def _is_dense_union(kind: Any) -> bool:
    return getattr(kind, "mode", "") == "dense"


def _split_dense_union(array: Any) -> tuple[Any, Any, list[Any]]:
    """Its type codes, and its offsets into children that are cut to the ranges that it points at."""
    pa, compute = sys.modules["pyarrow"], _compute()
    codes, offsets = (
        pa.Array.from_buffers(kind, len(array), [None, buffer], offset=array.offset)
        for kind, buffer in zip((pa.int8(), pa.int32()), array.buffers()[1:3], strict=True)
    )
    children = []
    for code, child in zip(array.type.type_codes, _children(array), strict=True):
        is_its = compute.equal(codes, code)
        first, last = compute.min_max(offsets.filter(is_its)).values()
        if first.is_valid:
            offsets = compute.if_else(is_its, compute.subtract(offsets, first), offsets)
        children.append(child[first.as_py() : last.as_py() + 1] if first.is_valid else child[:0])
    return codes, offsets, children


def _children(array: Any) -> list[Any]:
    pa = sys.modules["pyarrow"]
    if isinstance(array, pa.StructArray | pa.UnionArray):
        return [array.field(number) for number in range(array.type.num_fields)]
    return [array.run_ends, array.values] if hasattr(array, "run_ends") else [array.values]


def _used_bytes(array: Any) -> int:
    """Roughly. `nbytes` counts all that a view could point at, and too little of a dense union."""
    pa, kind = sys.modules["pyarrow"], array.type
    if not len(array):
        return 0
    if isinstance(array, pa.ExtensionArray):
        return _used_bytes(array.storage)
    if _is_string_view(kind):
        numbers = pa.Array.from_buffers(
            pa.int32(), 4 * len(array), [None, array.buffers()[1]], offset=4 * array.offset
        )
        lengths = _compute().list_element(pa.FixedSizeListArray.from_arrays(numbers, 4), 0)
        return _VIEW_SIZE * len(array) + int(lengths.sum().as_py())
    if not _misleads_nbytes(kind):
        return int(array.nbytes)
    if isinstance(array, pa.DictionaryArray):
        return _used_bytes(array.indices) + _used_bytes(array.dictionary)
    own = sum(each.size for each in array.buffers()[: kind.num_buffers] if each)
    return min(int(own), _VIEW_SIZE * len(array)) + sum(map(_used_bytes, _used_children(array)))


def _misleads_nbytes(kind: Any) -> bool:
    for wrapped in ("storage_type", "value_type"):
        if hasattr(kind, wrapped) and not kind.num_fields:
            return _misleads_nbytes(getattr(kind, wrapped))
    inner = (kind.field(number).type for number in range(kind.num_fields))
    points_anywhere = _is_string_view(kind) or _is_list_view(kind) or _is_dense_union(kind)
    return points_anywhere or any(map(_misleads_nbytes, inner))


def _used_children(array: Any) -> list[Any]:
    """Its children, each cut to the range that it points at."""
    pa, kind = sys.modules["pyarrow"], array.type
    if _is_dense_union(kind):
        return _split_dense_union(array)[2]
    if isinstance(array, pa.StructArray | pa.UnionArray):
        return _children(array)
    if hasattr(array, "run_ends"):
        start, length = array.find_physical_offset(), array.find_physical_length()
        return [child.slice(start, length) for child in _children(array)]
    if isinstance(array, pa.FixedSizeListArray):
        return [array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)]
    if _is_list_view(kind):
        compute = _compute()
        start, end = compute.min(array.offsets), compute.max(compute.add(array.offsets, array.sizes))
    else:
        start, end = array.offsets[0], array.offsets[-1]
    return [array.values[start.as_py() : end.as_py()]]


def _compute() -> Any:
    return importlib.import_module("pyarrow.compute")


def _reduce_polars(value: Any) -> Any:
    """polars's pickle drops unused text, except inside lists and structs. Its IPC files drop that too."""
    polars = sys.modules["polars"]
    frame = value.to_frame() if isinstance(value, polars.Series) else value
    if not any(dtype.is_nested() for dtype in frame.dtypes):
        return NotImplemented
    make, arguments, state, *rest = reduced = value.__reduce_ex__(5)
    if type(state) is not bytes or not _is_wasteful(len(state), frame.estimated_size()):
        return reduced
    try:
        file = io.BytesIO()
        frame.write_ipc(file)
        if not _is_wasteful(len(state), file.getbuffer().nbytes):  # The estimate leaves out the views.
            return reduced
        copy = polars.read_ipc(file.getvalue())
    except Exception:
        return reduced
    if copy.schema != frame.schema:
        return reduced
    return make, arguments, (copy if frame is value else copy.to_series()).__getstate__(), *rest
