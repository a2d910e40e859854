"""pandas objects, rebuilt through public constructors.

pandas' own pickles expose its internals, so an older version cannot read a newer one's, and they
need the sender's optional libraries: pytz for time zones, pyarrow for text.
"""

import datetime
import importlib
import sys
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm.reduction import Reduction

# pandas warns about a frame of more blocks than this, so a wider one is consolidated.
_MOST_BLOCKS = 100


def reduce_pandas(value: Any) -> Reduction | None:
    pandas, kind = sys.modules["pandas"], type(value)
    if kind is pandas.DataFrame:
        columns = [_values(column) for _, column in value.items()]
        return _frame, (columns, value.index, value.columns, *_metadata(value))
    if kind is pandas.Series:
        return _series, (_values(value), value.index, value.name, *_metadata(value))
    if kind is pandas.Timestamp and value.tz is not None:
        return _timestamp, (value.to_datetime64(), _zone(value.tz))
    if isinstance(value, pandas.Index):
        return _reduce_index(value, pandas)
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return _reduce_extension_array(value, pandas)
    if isinstance(value, pandas.api.extensions.ExtensionDtype):
        return _reduce_dtype(value, pandas)
    return None


def _reduce_index(index: Any, pandas: Any) -> Reduction:
    if isinstance(index, pandas.RangeIndex):
        return pandas.RangeIndex, (index.start, index.stop, index.step, None, False, index.name)
    if isinstance(index, pandas.MultiIndex):
        return pandas.MultiIndex, (list(index.levels), list(index.codes), None, list(index.names))
    is_regular = isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex)
    return _index, (_values(index), index.name, index.freq if is_regular else None)


def _reduce_extension_array(array: Any, pandas: Any) -> Reduction | None:
    dtype = array.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return _categorical, (array.codes, dtype)
    if isinstance(dtype, pandas.StringDtype):
        return _array, (array.to_numpy(object, na_value=None), dtype)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return _zoned_times, (array.tz_convert(None).to_numpy(), dtype)
    if isinstance(dtype, pandas.PeriodDtype):
        return pandas.arrays.PeriodArray, (array.asi8, dtype)
    if isinstance(dtype, pandas.IntervalDtype):
        return _intervals, (array.left, array.right, array.closed)
    if isinstance(array, pandas.arrays.DatetimeArray | pandas.arrays.TimedeltaArray):
        return _array, (array.to_numpy(), dtype)
    return None


def _reduce_dtype(dtype: Any, pandas: Any) -> Reduction | None:
    if isinstance(dtype, pandas.CategoricalDtype):
        return pandas.CategoricalDtype, (dtype.categories, dtype.ordered)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return pandas.DatetimeTZDtype, (dtype.unit, _zone(dtype.tz))
    if isinstance(dtype, pandas.StringDtype):
        return _text_dtype, (dtype.storage, dtype.na_value is pandas.NA)
    return None


def _values(column: Any) -> Any:
    """A new view of the data, so that copy-on-write frames do not arrive sharing one array."""
    is_numpy = isinstance(column.dtype, sys.modules["numpy"].dtype)
    return (column.to_numpy() if is_numpy else column.array)[:]


def _metadata(table: Any) -> tuple[dict[Any, Any], bool]:
    return table.attrs, table.flags.allows_duplicate_labels


def _zone(zone: Any) -> object:
    """A time zone by name if it has one, so that the receiver's pandas uses its own library."""
    if type(zone).__module__.startswith("pytz") and not zone.zone:
        return datetime.timezone(zone.utcoffset(None))
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or zone


def _pandas() -> Any:
    return importlib.import_module("pandas")


def _frame(columns: list[Any], index: Any, labels: Any, *metadata: Any) -> Any:
    series = {position: _column(values) for position, values in enumerate(columns)}
    rows = _pandas().RangeIndex(len(index))
    frame = _pandas().DataFrame(series, index=rows, copy=len(columns) > _MOST_BLOCKS)
    frame.index, frame.columns = index, labels
    return _annotate(frame, *metadata)


def _series(values: Any, index: Any, name: object, *metadata: Any) -> Any:
    series = _column(values)
    series.index, series.name = index, name
    return _annotate(series, *metadata)


def _column(values: Any) -> Any:
    return _pandas().Series(values, dtype=values.dtype, copy=False)


def _annotate(table: Any, attrs: dict[Any, Any], allows_duplicate_labels: bool) -> Any:
    table.attrs = attrs
    table.flags.allows_duplicate_labels = allows_duplicate_labels
    return table


def _index(values: Any, name: object, frequency: object) -> Any:
    index = _pandas().Index(values, dtype=values.dtype, name=name, copy=False, tupleize_cols=False)
    if frequency is not None:
        with logged(ValueError):  # Versions disagree on a day's length when the clocks change.
            index.freq = frequency
    return index


def _array(values: Any, dtype: Any) -> Any:
    if dtype == "object":
        values[_pandas().isna(values)] = float("nan")
        return values
    return _pandas().array(values, dtype=dtype, copy=False)


def _text_dtype(storage: str, is_nullable: bool) -> Any:
    if not is_nullable:
        return _pandas().Series(["text"]).dtype  # `str` from pandas 3, and `object` before.
    try:
        return _pandas().StringDtype(storage)
    except ImportError:
        return _pandas().StringDtype("python")


def _categorical(codes: Any, dtype: Any) -> Any:
    return _pandas().Categorical.from_codes(codes, dtype=dtype)


def _zoned_times(utc: Any, dtype: Any) -> Any:
    return _pandas().array(utc, copy=False).view(dtype)


def _intervals(left: Any, right: Any, closed: str) -> Any:
    return _pandas().arrays.IntervalArray.from_arrays(left, right, closed, copy=True)


def _timestamp(utc: Any, zone: object) -> Any:
    return _pandas().Timestamp(utc).tz_localize("UTC").tz_convert(zone)
