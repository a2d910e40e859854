"""What `resumable` returns for an iterable: its turns, and the way back to a saved one."""

import hashlib
import marshal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import nullcontext
from itertools import islice
from types import FrameType, GeneratorType
from typing import Any, NoReturn, cast

from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.loops import released, runs, sites
from colab_persist_ext.vm.loops.bindings import Binding, bindings_in
from colab_persist_ext.vm.loops.logbook import curves_in
from colab_persist_ext.vm.loops.progress import ITERABLE, ITERATOR, Progress
from colab_persist_ext.vm.loops.survey import Survey, sample_of
from colab_persist_ext.vm.reduction import UnfitError, loaded

_LOOK_SECONDS = 0.02


class Loop:
    def __init__(self, iterable: Iterable[Any], state: Sequence[object], caller: FrameType) -> None:
        self._iterable, self._state = iterable, state
        self._made_at = caller.f_code, caller.f_lineno

    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))

    def __reduce__(self) -> NoReturn:
        raise UnfitError("a running loop cannot be copied")

    def __iter__(self) -> Iterator[Any]:
        try:
            site, frame = sites.loop_at(caller := sys._getframe(1), self)
        except sites.UnresumableError as why:
            line = sites.line_at(caller)
            runs.current().say(f"`{line}` would start over after a reclaim: {why}.")
            return iter(self._iterable)
        return self._run(site, frame)

    def _run(self, site: sites.Site, frame: FrameType) -> Iterator[Any]:
        turns = _Turns(self._iterable, site)
        progress = turns.progress
        for given in self._state:
            if not any(given is other for other in progress.named.values()):
                progress.named[f"its argument {len(progress.named) + 1}"] = given
        progress.roots = {**bindings_in(frame, site.names), **progress.named}
        progress.roots[ITERABLE] = (self._iterable,)
        progress.enter()
        try:
            survey = progress.begin(lambda: sites.lead_in(frame, site.last_line))
            old = (
                None
                if progress.saved
                else released.find(progress, *self._made_at, f"-{turns.length}")
            )
            items = turns.start(survey, old, self._state)
            del survey  # It holds all that the loop can reach.
            shown = _by_name(progress)
            if progress.saved:
                progress.note_resume(curves_in(shown))
            try:
                if items is not None:
                    yield from turns.go_through(items, shown)
            finally:
                if not progress.outer and (not progress.is_repeat or progress.run.can_afford_more):
                    with progress.run.counting_overhead(progress.is_repeat):
                        step = progress.turn_in_words(items is None or turns.has_ended)
                        progress.note_course(step, curves_in(shown))
        finally:
            progress.leave()


class _Turns:
    def __init__(self, iterable: Iterable[Any], site: sites.Site) -> None:
        self._iterable, self._source = iterable, _source_of(iterable)
        try:
            self.length: int | None = len(cast(Sized, iterable))
        except TypeError:
            self.length = None
        self.progress = Progress(site, self.length)
        self.has_ended = False
        # A survey sees all that decides the items of these. Others are checked as they come.
        is_seen = type(self._source) in (range, list, tuple, str)
        self._items = None if is_seen or libraries.skipping(self._source) else hashlib.sha256()

    def start(
        self, survey: Survey | None, old: released.OldLoop | None, state: Sequence[object]
    ) -> Iterator[Any] | None:
        """An iterator over the items that are left, or `None` if the loop had finished."""
        progress, saved = self.progress, self.progress.saved
        needed = progress.watch(survey) if survey else []
        if old:
            progress.turn, progress.is_turn_saved = old.turn, False
            return old.go_on(self._iterable, state, self._replay)
        progress.standing = progress.turn_in_words()
        if not (survey and saved and saved.state):
            if saved:  # Only a loop inside its first turn was saved.
                progress.has_saved_inside = True
                progress.announce("")
            return iter(self._iterable)
        items = None
        extra: dict[str, object] = {}
        if type(self._source) is list:  # The loop may have changed the list, so that comes first.
            progress.restore(needed)
        if not saved.is_finished or isinstance(self._source, Iterator):
            progress.rewind_generators(survey, needed)
            items = self._replay(saved.turn)
            if self._items and self._items.hexdigest() != saved.items:
                progress.doubt(f"`{progress.site.header}` has given other items than before")
            if saved.is_finished:
                next(items, None)
            else:
                extra = {ITERATOR: items}
        progress.restore(needed)
        progress.check(extra)
        progress.has_saved_inside = progress.turn_folder.exists()
        around = [loop.standing for loop in progress.run.active]
        if saved.is_finished:
            progress.announce(f"`{progress.site.header}` had finished, and its results are back.")
            return None
        is_innermost = not progress.has_saved_inside
        progress.announce(f"going on at {', '.join(around)}, as saved." if is_innermost else "")
        return items

    def go_through(self, items: Iterator[Any], shown: dict[str, object]) -> Iterator[Any]:
        """After a `break`, the last saved turn stands, and a retry comes to that `break` again."""
        progress, logbook = self.progress, self.progress.run.logbook
        look_at, has_looked = time.monotonic() + _LOOK_SECONDS, True
        for item in items:
            if progress.can_save:
                self._note(item)
            if has_looked and logbook.is_due:
                progress.note_course(progress.turn_in_words(), curves_in(shown))
            yield item
            # If a loop inside this turn has saved, one inside the next is likely to want to.
            is_needed = progress.has_saved_inside
            progress.next_turn()
            if has_looked := is_needed or time.monotonic() > look_at:
                if progress.can_save and (is_needed or progress.run.pace.is_due):
                    self._save({ITERATOR: items}, is_finished=False)
                look_at = time.monotonic() + _LOOK_SECONDS
        self.has_ended = True
        if progress.is_end_worth_saving:
            with progress.run.counting_overhead(progress.is_repeat):
                self._save({}, is_finished=True)

    def _save(self, extra: dict[str, object], is_finished: bool) -> None:
        turn = self.progress.turn_in_words()
        self.progress.standing = "the end of a loop" if is_finished else turn
        digest = self._items.hexdigest() if self._items else ""
        if copy := self.progress.take(extra):
            self.progress.keep(copy, is_finished=is_finished, items=digest)

    def _replay(self, count: int) -> Iterator[Any]:
        """A new iterator that has given `count` items."""
        items, done = iter(self._iterable), 0
        with libraries.skipping(self._source) or nullcontext():
            for item in islice(items, count):
                self._note(item)
                done += 1
        if done < count:
            raise self.progress.failure(f"it had done {count:,} turns, and now has {done:,} items")
        return items

    def _note(self, item: object) -> None:
        if self._items:
            self._items.update(marshal.dumps(sample_of(item), 2))


def _by_name(progress: Progress) -> dict[str, object]:
    """What `resumable` was given, under the name of its variable where it has one."""
    variables = (root for root in progress.roots.values() if type(root) is Binding)
    names = {id(value): variable.name for variable in variables for value in variable.get()}
    given = enumerate(progress.named.values(), 1)
    return {names.get(id(value), f"list {number}"): value for number, value in given}


def _source_of(iterable: Any) -> object:
    """What is inside `enumerate` and progress bars, which pass items on and never look at them."""
    if type(iterable) is enumerate:
        return _source_of(iterable.__reduce__()[1][0])
    frame = iterable.gi_frame if type(iterable) is GeneratorType else None
    if frame and sites.is_tqdms(frame):
        return _source_of(frame.f_locals.get("self"))
    return (
        _source_of(iterable.iterable) if isinstance(iterable, loaded("tqdm", "tqdm")) else iterable
    )
