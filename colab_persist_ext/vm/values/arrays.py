"""NumPy arrays as raw memory, rebuilt through the public constructor of any version."""

import sys
from collections.abc import Iterable
from typing import Any

from colab_persist_ext.vm.reduction import RawBytes, Reduction


def reduce_array(array: Any) -> Reduction | None:
    if not _is_raw(array):
        return None
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    memory = RawBytes(
        array.nbytes,
        lambda: memoryview(_as_bytes(array.ravel(order))),
        may_hold_text=array.dtype.kind in "SUV" or array.itemsize == 1,
    )
    return type(array), (array.shape, array.dtype, memory, 0, None, order)


def viewable_arrays(values: Iterable[Any]) -> dict[int, list[Any]]:
    """The arrays that others can be saved as views of, largest first, by their owner's id."""
    arrays = [v for v in values if _is_raw(v) and v.flags.forc and v.flags.writeable]
    by_owner: dict[int, list[Any]] = {}
    for array in sorted(arrays, key=lambda array: -array.nbytes):
        by_owner.setdefault(id(_owner(array)), []).append(array)
    return by_owner


def reduce_view(view: Any, arrays: dict[int, list[Any]]) -> Reduction | None:
    """Reduce a view of one of `arrays` so that it stays a view. `None` for any other array."""
    if not arrays or not _is_raw(view) or not view.flags.writeable:
        return None
    start, end = _bounds(view)
    for whole in arrays.get(id(_owner(view)), ()):
        if whole is view:
            break
        first, last = _bounds(whole)
        if first <= start and end <= last:
            return _view, (whole, view.shape, view.dtype, view.ctypes.data - first, view.strides)
    return None


def _is_raw(value: Any) -> bool:
    """Whether this is a plain array that has elements, and they hold no pointers."""
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and value.nbytes > 0 and not value.dtype.hasobject


def _as_bytes(array: Any) -> Any:
    """An array's memory as bytes, since the buffer protocol cannot describe dates."""
    return array.ravel("A").view("uint8")


def _owner(array: Any) -> object:
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def _bounds(array: Any) -> tuple[int, int]:
    spans = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(span for span in spans if span < 0)
    return start, start + sum(map(abs, spans)) + array.itemsize


def _view(whole: Any, shape: tuple[int, ...], dtype: Any, offset: int, strides: Any) -> Any:
    return type(whole)(shape, dtype, _as_bytes(whole), offset, strides)
