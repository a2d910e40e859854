"""NumPy arrays as raw memory, rebuilt through the public constructor of any version."""

import sys
from typing import Any

from colab_persist_ext.vm.values.reduction import Blob, Reduction


def reduce_array(array: Any) -> Reduction | None:
    numpy = sys.modules["numpy"]
    if type(array) is not numpy.ndarray or not _is_raw(array):
        return None
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    # Viewed as bytes, since the buffer protocol has no word for dates.
    memory = Blob(array.nbytes, lambda: memoryview(array.ravel(order).view(numpy.uint8)))
    return numpy.ndarray, (array.shape, array.dtype, memory, 0, None, order)


def _is_raw(array: Any) -> bool:
    """Whether there are elements, and they hold no pointers."""
    return bool(array.nbytes) and not array.dtype.hasobject
