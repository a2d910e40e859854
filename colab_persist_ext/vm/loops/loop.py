"""One resumable loop: its turns, and its way back to the turn at which it was cut off."""

import ast
import linecache
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple, NoReturn, cast

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.vm.loops import in_place, trail
from colab_persist_ext.vm.reduction import UnfitError, explain
from colab_persist_ext.vm.values.records import sha256_of
from colab_persist_ext.vm.values.sources import parse

_LOOK_SECONDS = 0.02


class LoopSite(NamedTuple):
    """Where a loop is written. `code` changes with its statements, but not with its comments."""

    header: str
    code: str


class Loop:
    def __init__(
        self, iterable: Iterable[Any], objects: tuple[object, ...], site: LoopSite
    ) -> None:
        self._iterable, self._objects, self._site = iterable, objects, site

    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))

    def __reduce__(self) -> NoReturn:
        raise UnfitError("a running loop cannot be copied")

    def __iter__(self) -> Iterator[Any]:
        iterable, run = self._iterable, trail.current()
        length = None
        with logged(TypeError):
            length = len(self)
        stop = trail.Stop(*self._site, length, objects=self._objects)
        saved = run.enter(stop)
        try:
            if saved and saved.is_finished:
                stop.turn, stop.is_finished = saved.turn, True
                stop.random_at_turn = saved.random_at_turn
                _restore(run, saved, iterable)
                return
            yield from self._turns(run, stop, saved)
            stop.random_at_turn = in_place.take_random(iterable)
            run.finish(stop)
        except GeneratorExit:  # A break, or an error. Only a later save shows that it was a break.
            stop.is_finished, stop.random_at_turn = True, in_place.take_random(iterable)

    def _turns(self, run: trail.Trail, stop: trail.Stop, saved: trail.Stop | None) -> Iterator[Any]:
        iterable = self._iterable
        if saved and saved.random_at_start:
            if saved.had_workers and not _has_workers(iterable):
                iter(iterable)  # Starting them draws a random number, as it did in the first epoch.
            in_place.put_back_random(iterable, saved.random_at_start)
        stop.random_at_start, stop.had_workers = (
            in_place.take_random(iterable),
            _has_workers(iterable),
        )
        items = iter(iterable)
        if saved:
            _skip(items, saved.turn)
            stop.turn = saved.turn
            _restore(run, saved, iterable)
        stop.random_at_turn = in_place.take_random(iterable)
        look_at = time.monotonic() + _LOOK_SECONDS
        for item in items:
            yield item
            stop.turn += 1
            # A loop inside this one is resumed by running the turn again, from these generators.
            if run.begin_turn(stop) or time.monotonic() > look_at:
                stop.random_at_turn = in_place.take_random(iterable)
                if run.pace.is_due:
                    run.save()
                look_at = time.monotonic() + _LOOK_SECONDS
            else:
                stop.random_at_turn = None


def site_of(frame: FrameType) -> LoopSite:
    """The `for` statement that the caller is at, or else the function or cell around the call."""
    code, line = frame.f_code, frame.f_lineno
    text = "".join(linecache.getlines(code.co_filename))
    header, body = code.co_name, repr((code.co_code, code.co_names))
    with suppress(SyntaxError):
        for node in ast.walk(parse(text)) if text else ():  # Outermost first.
            if isinstance(node, ast.For) and line in _lines(node.iter, node.lineno):
                header = f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}"
                body = ast.unparse(node)
                break
            if isinstance(node, ast.Module) or (
                isinstance(node, ast.FunctionDef) and line in _lines(node, node.lineno)
            ):
                header, body = linecache.getline(code.co_filename, line).strip(), ast.unparse(node)
    return LoopSite(header, sha256_of([body.encode()])[:16])


def _lines(node: ast.expr | ast.stmt, first: int) -> range:
    return range(first, (node.end_lineno or first) + 1)


def _restore(run: trail.Trail, saved: trail.Stop, iterable: object) -> None:
    try:
        run.restore(saved, iterable)
    except Exception as error:
        raise CheckpointError(
            f"resumable could not restore the state of `{saved.header}`: {explain(error)}. Its "
            "objects may be half restored: make them anew, and the loop starts afresh."
        ) from error


def _has_workers(loader: object) -> bool:
    return getattr(loader, "_iterator", None) is not None


def _skip(items: Any, count: int) -> None:
    """A DataLoader with no workers can pass over batches without loading them."""
    is_cheap = type(items).__name__ == "_SingleProcessDataLoaderIter" and not items._dataset_kind
    for _ in range(count):
        if is_cheap:
            items._next_index()
        else:
            next(items, None)
