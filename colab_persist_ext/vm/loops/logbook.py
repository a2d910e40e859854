"""Writes down how far a run has come, with the numbers that it keeps anyway, as curves.

A curve is an even sample of bounded length, so the ten-thousandth entry costs what the first did.
Only plain lists and numbers are read, so none of the program's own code runs.
"""

import math
import os
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

from colab_persist_ext.base import logs
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.courses import Course, Curve
from colab_persist_ext.vm.loops.positions import Position

_WRITE_SECONDS = 2
_MOST_POINTS, _MOST_CURVES, _MOST_NAMES = 160, 6, 32
_LONGEST_NAME = 40


class Logbook:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._curves: dict[str, Curve] = {}  # Also those of loops that have ended.
        self._went_on_from: Position | None = None
        self._went_on_at: dict[str, tuple[float, ...]] = {}  # By curve.
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def note_resume(self, saved: Position, curves: list[Curve]) -> None:
        """`curves` are as the save has brought them back."""
        self._went_on_from, self._due_at = saved, 0
        self._went_on_at |= {curve.name: curve.x[-1:] for curve in curves}

    def write(self, step: str, curves: list[Curve]) -> None:
        self._due_at = time.monotonic() + _WRITE_SECONDS
        if os.environ.get("RANK", "0") != "0":
            return
        known = self._curves | {curve.name: curve for curve in curves}
        names = sorted(known, key=lambda name: "loss" not in name.lower())[:_MOST_CURVES]
        self._curves = {name: known[name] for name in names}
        shown = (replace(known[name], went_on_at=self._went_on_at.get(name, ())) for name in names)
        course = Course(step, time.time(), tuple(shown))
        if saved := self._went_on_from:
            course = replace(course, went_on_from=saved.standing, that_save_at=saved.saved_at)
        try:
            self._file.parent.mkdir(exist_ok=True)
            write_atomically(self._file, wire.dumps(course))
        except OSError as error:
            if error.errno is None:  # Not the disk's, but a timeout that the program has set.
                raise


class Traces:
    """The curves of numbers that arrive one by one, as a trainer logs them."""

    def __init__(self) -> None:
        self._axis = ""
        self._points: dict[str, list[tuple[float, object]]] = {}
        self._strides: dict[str, int] = {}
        self._counts: dict[str, int] = {}

    def add(self, axis: str, x: float, numbers: Mapping[str, object]) -> None:
        self._axis = axis
        for name, y in numbers.items():
            if _is_number(y) and (name in self._points or len(self._points) < _MOST_NAMES):
                points, count = self._points.setdefault(name, []), self._counts.get(name, 0)
                stride = self._strides.setdefault(name, 1)
                if (count - 1) % stride:  # The last one was there only as the newest.
                    points.pop()
                elif len(points) > _MOST_POINTS:
                    points[:], self._strides[name] = points[::2], 2 * stride
                points.append((x, y))
                self._counts[name] = count + 1

    def curves(self) -> list[Curve]:
        return [_curve(name, self._axis, points) for name, points in self._points.items()]


def curves_in(given: Mapping[str, object]) -> list[Curve]:
    """Of each list of numbers, and of those in a dictionary."""
    curves = []
    for name, values in islice(_lists_in(given), _MOST_NAMES):
        places = [*range(0, count := len(values), count // _MOST_POINTS + 1), count - 1]
        # A slice cannot fail if another thread has just shortened the list.
        points = [(n + 1, y) for n in dict.fromkeys(places) for y in values[n : n + 1]]
        if points and all(_is_number(y) for _, y in points):
            curves.append(_curve(name, "entry", points))
    return curves


def _lists_in(given: Mapping[str, Any]) -> Iterator[tuple[str, list[object]]]:
    for name, value in given.items():
        if type(value) is list:
            yield name, value
        elif type(value) in (dict, defaultdict, OrderedDict):
            entries = list(islice(value.items(), _MOST_NAMES))
            yield from ((k, v) for k, v in entries if type(k) is str and type(v) is list)


def _is_number(value: object) -> bool:
    kind = type(value)
    return kind is not bool and kind.__module__ in ("builtins", "numpy") and issubclass(kind, Real)


def _curve(name: str, axis: str, points: list[tuple[Any, Any]]) -> Curve:
    name = logs.hidden.mask(str(name))[:_LONGEST_NAME]
    return Curve(name, axis, tuple(x for x, _ in points), tuple(_rounded(y) for _, y in points))


def _rounded(number: Any) -> float | None:
    is_huge = type(number) is int and number.bit_length() > 1000
    return None if is_huge or not math.isfinite(number) else float(f"{float(number):.5g}")
