"""NumPy: its options, arrays that are mapped from a file, and what a loop restores in place.

Plain arrays are part of the stored format, in `vm.values.arrays`.
"""

import importlib
import json
import mmap
import os
import sys
from typing import Any

from colab_persist_ext.vm.libraries.library import Contents, Library, Options
from colab_persist_ext.vm.reduction import Reduction, Sender
from colab_persist_ext.vm.value_files import path_on_arrival

_PRINTING = {
    "precision": 8,
    "threshold": 1000,
    "edgeitems": 3,
    "linewidth": 75,
    "suppress": False,
    "sign": "-",
    "floatmode": "maxprec",
    "formatter": None,
}
_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


def _reduce(array: Any, sender: Sender) -> Reduction | None:
    """A saved map comes back as a map of the same file. One that is sent is only data."""
    numpy = sys.modules["numpy"]
    if not (sender.is_save and type(array) in (numpy.ndarray, numpy.memmap) and array.size):
        return None
    whole = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole.base, mmap.mmap) and getattr(whole, "filename", None)
    if not is_mapped or whole.mode == "c":  # Copy-on-write: its changes are its own.
        return None
    file, is_written = os.fspath(whole.filename), whole.mode != "r"
    if not os.path.exists(file):
        sender.warn(array, f"{file} is gone, so it comes back as a copy in memory")
        return None
    if is_written:
        os.utime(file)  # A write through a map may leave the time as it is, and go unsaved.
    path = path_on_arrival(file, array, sender, in_place=True)
    layout = array.shape, array.dtype, whole.offset + array.ctypes.data - whole.ctypes.data
    return _map, (type(array), path, "r+" if is_written else "r", *layout, array.strides)


def _map(kind: type, path: str, mode: str, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    numpy = importlib.import_module("numpy")
    whole = numpy.memmap(path, "uint8", mode)
    array = numpy.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is numpy.memmap:
        vars(array).update(vars(whole), offset=start)
    return array


def _contents(value: Any) -> Contents | None:
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.number | numpy.bool_):
        return Contents(data=value.tobytes(), is_value=True)
    if type(value) in (numpy.ndarray, numpy.memmap):
        return _contents_of_array(value, numpy)
    if type(value).__module__.startswith("numpy.random"):
        source = getattr(value, "bit_generator", value)
        if hasattr(source, "get_state"):
            read, write = lambda: source.get_state(legacy=False), source.set_state
        elif isinstance(source, numpy.random.BitGenerator):
            read, write = lambda: source.state, lambda state: setattr(source, "state", state)
        else:
            return None
        # Each call of `spawn` is counted there, and decides the next one's children.
        seeds = getattr(getattr(source, "seed_seq", None), "n_children_spawned", 0)
        return _contents_of_generator(read, write, source, seeds)
    return None


def _contents_of_generator(read: Any, write: Any, source: Any, spawned: int) -> Contents:
    def refill(saved: tuple[object, int]) -> None:
        write(saved[0])
        if saved[1] > spawned:
            source.seed_seq.spawn(saved[1] - source.seed_seq.n_children_spawned)

    data = json.dumps(read(), default=lambda array: array.tobytes().hex()), spawned
    return Contents({}, data, lambda: (read(), spawned), refill, is_generator=True)


def _contents_of_array(array: Any, numpy: Any) -> Contents:
    whole, form = array, f"{array.dtype} {array.shape}"
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    if isinstance(whole, numpy.memmap):  # It is a file, and may be far too large to read.
        return Contents(data=form)

    def refill(saved: Any) -> None:
        if array.flags.writeable:
            array[...] = saved

    if array.dtype.hasobject:
        return Contents({"": tuple(array.ravel().tolist())}, form, array.copy, refill)
    memory = numpy.ascontiguousarray(array).reshape(-1).view("uint8") if array.size else b""
    return Contents({}, form, array.view, refill, array.nbytes, memory)


def _read_settings(numpy: Any) -> dict[str, Any]:
    printing = numpy.get_printoptions()
    changed = {
        "set_printoptions": {k: printing[k] for k, v in _PRINTING.items() if printing[k] != v},
        "seterr": {k: v for k, v in numpy.geterr().items() if v != _ERRORS[k]},
    }
    return {setter: options for setter, options in changed.items() if options}


def _apply_settings(changed: dict[str, Any]) -> None:
    for setter, options in changed.items():
        getattr(importlib.import_module("numpy"), setter)(**options)


LIBRARY = Library(
    reduce=_reduce,
    settings=Options(_read_settings, _apply_settings, are_per_thread=True),
    contents=_contents,
    array_types=(("numpy", "ndarray"),),
)
