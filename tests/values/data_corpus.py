"""Cells that define `x` as data, each with a probe that must agree wherever `x` goes."""

_ARRAY = "type(x), str(x.dtype), x.shape, repr(x.tolist()), x.flags.writeable"
_FRAME = (
    "type(x).__name__, x.to_csv(), x.attrs, list(x.index.names), type(x.index).__name__, "
    "[str(t).replace('object', 'str') for t in x.dtypes]"
)
_TIMES = "pd.date_range('2024-03-30', periods=3, freq='12h', tz='Europe/Paris', unit='us')"

DATA = {
    name: (f"import numpy as np, pandas as pd\nx = {value}", probe)
    for name, (value, probe) in {
        "array": ("np.arange(6000.0).reshape(2, -1)", _ARRAY),
        "strided": ("np.arange(9000).reshape(3, -1)[::-1, ::2]", _ARRAY),
        "permuted": ("np.arange(6000).reshape(10, 20, 30).transpose(1, 0, 2)", _ARRAY),
        "fortran": ("np.arange(6000).reshape(2, -1).T", _ARRAY + ", x.flags.f_contiguous"),
        "dates": ("np.arange(1000).astype('M8[D]')", _ARRAY),
        "structured": ("np.ones(3, [('a', '>i2'), ('b', 'U2')])", _ARRAY),
        "objects": ("np.array([{}, None, 'a'])", _ARRAY),
        "empty": ("np.zeros((0, 3))", _ARRAY),
        "no dimensions": ("np.array(5)", _ARRAY),
        "masked": ("np.ma.array([1, 2], mask=[0, 1])", _ARRAY),
        "scalars": ("np.float32(1), np.datetime64('2024'), np.dtype('i2'), np.sin", "repr(x)"),
        "generator": ("np.random.default_rng(1)", "__import__('copy').deepcopy(x).random()"),
        "frame": (
            f"""pd.DataFrame({{
                'n': [1, 2, 3], 'text': ['a', None, 'é'], 'when': {_TIMES},
                'grade': pd.Categorical(['lo', None, 'hi'], ['lo', 'hi'], ordered=True),
                'maybe': pd.array([1, None, 3], 'Int32'), 'yes': pd.array([True, None, False]),
                'string': pd.array(['a', None, 'c'], 'string'), 'mixed': [1, 'a', (2,)],
                'month': pd.period_range('2024-01', periods=3, freq='M'),
                'bin': pd.cut([1, 5, 9], 2), 'span': pd.interval_range(0, 3),
                'lag': pd.to_timedelta([1, None, 3], unit='s'),
                'naive': pd.to_datetime(['2024-01-01', None, '2024-01-03']),
                'sparse': pd.arrays.SparseArray([0, 0, 1]),
            }}); x.attrs['unit'] = 'm'""",
            _FRAME + ", x.grade.cat.ordered, list(x.grade.cat.categories), x.text.isna().sum()",
        ),
        "time index": (f"pd.DataFrame({{'a': 1.0}}, {_TIMES})", _FRAME + ", x.index.freqstr"),
        "daily index": (
            "pd.DataFrame({'a': 1}, pd.date_range('2024-01-01', periods=3, name='day'))",
            _FRAME + ", x.index.freqstr",
        ),
        "repeated labels": ("pd.DataFrame([[1, 2.0], [3, 4.0]], ['r', 'r'], ['c', 'c'])", _FRAME),
        "pivot": (
            "pd.DataFrame({'a': list('xxy'), 'b': [1, 2, 1], 'v': 1}).groupby(['a', 'b'])"
            ".agg(['sum', 'max'])",
            _FRAME,
        ),
        "wide": ("pd.DataFrame(np.arange(600).reshape(2, -1))", _FRAME),
        "no columns": ("pd.DataFrame(index=[1, 2])", _FRAME),
        "series": ("pd.Series(['a', 'b'], [5, 6], name=('n', 1))", "x.to_dict(), x.name"),
        "datetime": (f"{_TIMES}[2].to_pydatetime()", "x.isoformat(), str(x.tzinfo)"),
        "times": (
            f"{_TIMES}[2], pd.Timestamp('2024-01-01T00:00+02:00'), pd.Timestamp('2024'), pd.NaT, "
            "pd.NA, pd.Timedelta('1h'), pd.Period('2024-01'), pd.Interval(0, 1)",
            "repr(x)",
        ),
    }.items()
}
