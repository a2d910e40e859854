"""A library's own training call as a resumable loop. The library's file supplies the hooks.

Every such call saves its position, since nobody knows yet whether its user will ask to go on. It
goes on from a saved one only in work that was started with retries, or under `resumable`.
"""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.libraries.library import Resumption
from colab_persist_ext.vm.loops import imports, pieces, released, runs, sites
from colab_persist_ext.vm.loops.generators import take_random
from colab_persist_ext.vm.loops.logbook import Traces
from colab_persist_ext.vm.loops.progress import LIBRARY, Copy, Progress
from colab_persist_ext.vm.loops.survey import digest_of, sample_of

_MODEL = "its model"
_ROOM_PER_SIZE = 8  # Two checkpoints, each with an optimizer's state, and some to spare.
_asked_at: ContextVar[tuple[CodeType, int] | None] = ContextVar("asked_at", default=None)


class ByHand:
    """What `resumable` returns for a trainer or a model. It passes everything on to that."""

    def __init__(self, subject: object, method: str, caller: FrameType) -> None:
        vars(self).update(_subject=subject, _method=method, _at=(caller.f_code, caller.f_lineno))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._subject, name)
        return functools.partial(self._train, found) if name == self._method else found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._subject, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_hand, (self._subject,)

    def _train(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        imports.hook_libraries()
        token = _asked_at.set(self._at)
        try:
            return method(*args, **kwargs)
        finally:
            _asked_at.reset(token)


def _by_hand(subject: object) -> object:
    """Pickles name this function."""
    return ByHand(subject, imports.training_method(subject) or "", sys._getframe())


def train(package: str, method: Callable[..., Any], subject: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands where `method(subject, ...)` was called."""
    is_distributed = os.environ.get("WORLD_SIZE", "1") != "1"  # Its saves need every process.
    if "COLAB_RUN_ID" not in os.environ or is_distributed:
        return method(subject, *args, **kwargs)
    training = _Training(sys._getframe(2), method.__name__)
    try:
        return libraries.training_of(package)(training, method, subject, *args, **kwargs)
    finally:
        training.end()


class _Training:
    """Implements `libraries.library.Training`."""

    def __init__(self, caller: FrameType, method: str) -> None:
        self._caller, self._method, self._asked_at = caller, method, _asked_at.get()
        self._is_wanted = bool(self._asked_at or os.environ.get(imports.HAS_RETRIES))
        self._progress: Progress | None = None
        self._spare = runs.current().capture_files.new_staging()
        self._is_watching = self._is_unproven = False
        self._waiting: tuple[Copy, dict[str, float]] | None = None  # For the next batch.
        self._traces, self._step = Traces(), ""

    def begin(
        self,
        plan: object,
        model: object,
        size: int,
        given: dict[str, object],
        old_plan: Callable[[], str] | None = None,
    ) -> Resumption | None:
        site = sites.Site(f"{self._method}()", digest_of(repr(plan)))
        progress = self._progress = Progress(site, None, is_quiet=not self._is_wanted)
        progress.roots = {key: (value,) for key, value in {_MODEL: model, **given}.items()}
        progress.named, progress.replaced = {}, [_MODEL]
        run = progress.run
        has_room = size * _ROOM_PER_SIZE < shutil.disk_usage(os.environ["COLAB_STATE"]).free
        if self._is_wanted or (has_room and run.policy.save_variables):
            progress.begin(lambda: sites.lead_in(self._caller), goes_on=self._is_wanted)
        progress.enter()
        progress.is_turn_saved = False  # A retry would not come by a loop in a callback again.
        if (saved := progress.saved) and saved.state:
            folder = pieces.joined(progress.folder / saved.state / LIBRARY, self._spare)
            return Resumption(folder / "checkpoint", saved.turn, saved.notes)
        if self._asked_at and old_plan:
            old = released.find(progress, *self._asked_at, old_plan())
            if old and old.checkpoint.exists():
                old.announce("the trainer goes on from its last save.")
                return Resumption(old.checkpoint, 0, {})
        return None

    def reach(
        self,
        done: int,
        standing: str,
        state: Callable[[], tuple[dict[str, object], Collection[object]]],
        write: Callable[[Path], None] = lambda folder: None,
        notes: Callable[[], dict[str, float]] = dict,
    ) -> None:
        progress = self._progress
        if not (progress and progress.can_save):
            return
        progress.turn, progress.standing = done, standing
        if not self._is_watching:
            roots, progress.apart = state()
            progress.roots = {key: (value,) for key, value in roots.items()}
            survey = progress.survey()
            self._is_watching = survey is not None
            if progress.saved:
                if survey is None:
                    raise progress.failure("its objects cannot be read")
                progress.restore(progress.watch(survey))
                progress.check({})
                self._is_unproven = True
            elif survey:
                progress.watch(survey)
        elif progress.run.pace.is_due and not self._waiting:
            copy = progress.take({}, lambda folder: write(folder / "checkpoint"))
            self._waiting = copy and (copy, notes())

    def observe(self, batch: object, with_generators: bool = True) -> None:
        progress = self._progress
        if not (progress and (self._waiting or self._is_unproven)):
            return
        random = take_random() if with_generators else {}
        random.pop("torch.cuda", None)  # Another runtime may have another number of devices.
        digest = digest_of((sample_of(batch), random))
        if waiting := self._waiting:
            self._waiting = None
            progress.keep(waiting[0], items=digest, notes=waiting[1])
            progress.is_turn_saved = False
        elif progress.saved:
            self._is_unproven = False
            if digest != progress.saved.items:
                progress.doubt(
                    "its next batch or its random numbers are not those of the run that was cut "
                    "off, since the library cannot bring its data loading back to that point"
                )
            progress.announce(f"`{self._method}()` goes on at {progress.saved.standing}, as saved.")

    def log(self, axis: str, x: float, numbers: Mapping[str, object]) -> None:
        self._traces.add(axis, x, numbers)

    def show(self, step: str) -> None:
        if progress := self._progress:
            if progress.saved and not self._step:
                progress.note_resume(self._traces.curves())
            self._step = step
            if progress.run.logbook.is_due:
                progress.note_course(step, self._traces.curves())

    def end(self) -> None:
        """Its end is not saved. A retry goes on from the last save, and ends the same way."""
        shutil.rmtree(self._spare, ignore_errors=True)
        if self._waiting:
            shutil.rmtree(self._waiting[0].staging, ignore_errors=True)
        if self._progress:
            self._progress.leave()
            if self._step:
                self._progress.note_course(self._step, self._traces.curves())
