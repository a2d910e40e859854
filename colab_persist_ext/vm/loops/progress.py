"""One start of a loop or a training: finds its saved position, checks it, and saves new ones.

A saved position is only ever a short cut. Whatever has none runs again from the state that it
finds. That is why an inner loop saves only in a turn whose start is saved: a retry runs that turn
from its start, and the code before the inner loop must see what it saw the first time.
"""

import functools
import logging
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from colab_persist_ext.base import logs
from colab_persist_ext.errors import CheckpointError, ColabPersistError
from colab_persist_ext.events import format_names
from colab_persist_ext.protocol.courses import Curve
from colab_persist_ext.vm.loops import changes, pieces, runs, sites
from colab_persist_ext.vm.loops.bindings import Binding
from colab_persist_ext.vm.loops.changes import Baseline, Changes
from colab_persist_ext.vm.loops.generators import put_back_random, take_random
from colab_persist_ext.vm.loops.positions import Position, read_position
from colab_persist_ext.vm.loops.survey import Node, Survey, digest_of
from colab_persist_ext.vm.reduction import Guard, UnfitError, explain
from colab_persist_ext.vm.values import Snapshot

T = TypeVar("T")

ITERABLE, ITERATOR = "what it loops over", "its place among the items"
LIBRARY = "library"
"""The folder in a saved state that has a library's own checkpoint."""
_RANDOM = "the generator of "
_REPEATED_BYTES = 2 << 30


class Copy(NamedTuple):
    """A loop's state at one moment, which is not yet its saved position."""

    snapshot: Snapshot
    staging: Path
    position: Position
    stuck: list[str]  # The roots in which something has changed that cannot be restored.


class Progress:
    """Its user fills `roots`, and then calls `begin`, `watch` and, to go on, `restore` and `check`.

    `roots` lead to all that the loop reads or changes, and `named` are those that it was given.
    With `is_quiet`, nobody has asked for it to go on, so its troubles are only logged.
    """

    def __init__(self, site: sites.Site, length: int | None, is_quiet: bool = False) -> None:
        self.run = run = runs.current()
        self.outer = outer = run.active[-1] if run.active else None
        self.site, self._length, self._is_quiet = site, length, is_quiet
        starts, name = outer.starts if outer else run.starts, f"{site.code}-{length}"
        starts[name] += 1
        self.is_repeat = starts[name] > 1
        self.folder: Path = (outer.turn_folder if outer else run.folder) / f"{name}-{starts[name]}"
        self.roots: dict[str, object] = {}
        self.named: dict[str, object] = dict(outer.named) if outer else {}
        self.apart: Collection[object] = ()
        self.replaced: Collection[str] = ()
        """The roots that a library's checkpoint replaces whole, as it does the generators."""
        self.saved: Position | None = None  # What it goes on from.
        self.turn, self.standing = 0, ""
        self.starts: Counter[str] = Counter()  # Of each loop inside the current turn.
        self.is_turn_saved = False
        self.has_saved_inside = False  # Whether a loop inside the current turn has.
        self._position: Position | None = None  # The newest. It is `None` if nothing can be saved.
        self._baseline: Baseline | None = None
        self._random_at_start: dict[str, Any] = {}
        self._generators: list[tuple[list[str], object]] = []
        self._doubts: list[str] = []
        self._began, self._bytes = time.monotonic(), 0

    @property
    def can_save(self) -> bool:
        return self._position is not None

    @property
    def turn_folder(self) -> Path:
        return self.folder / f"turn-{self.turn}"

    def turn_in_words(self, has_ended: bool = False) -> str:
        total = f" of {self._length:,}" if self._length else ""
        return f"turn {self.turn + (not has_ended):,}{total}"

    def note_course(self, step: str, curves: list[Curve]) -> None:
        """For people who look at the run. `step` is its own, without the loops around it."""
        around = [outer.turn_in_words() for outer in self._outers()][::-1]
        self.run.logbook.write(", ".join([*around, step]), curves)

    def note_resume(self, curves: list[Curve]) -> None:
        """Call once its state is back. The outermost loop's position names all the turns."""
        if self.saved and (saved := [self, *self._outers()][-1].saved):
            self.run.logbook.note_resume(saved, curves)

    def enter(self) -> None:
        self.run.active.append(self)

    def leave(self) -> None:
        self.run.active.remove(self)
        if self.is_repeat and not self.outer:
            self._weigh_repeat()

    def survey(self) -> Survey | None:
        with self.run.counting_overhead(self.is_repeat):
            return self._attempt(lambda _: Survey(self.roots, self.apart, grows=not self.replaced))

    def begin(self, lead_in: Callable[[], str], goes_on: bool = True) -> Survey | None:
        """Survey the roots, and take over the position of a run that was cut off, if one fits."""
        run, outer = self.run, self.outer
        places = [self.folder] if outer else [s / self.folder.name for s in run.cut_off_scopes]
        places = [place for place in places if place.exists()]
        if outer and not outer.is_turn_saved:
            return None
        if self.is_repeat and not (places or run.can_afford_more):
            return None
        if (survey := self.survey()) is None:
            return None
        with run.counting_overhead(self.is_repeat):
            self._random_at_start = take_random()
            digests = survey.digests() | _digests_of(self._random_at_start)
        # A variable that has no value yet can only be one that the loop assigns.
        unbound = {k for k, v in self.roots.items() if type(v) is Binding and not v.get()}
        bound = {key: digest for key, digest in digests.items() if key not in unbound}
        self._position, self.is_turn_saved = Position(self.site.header, lead_in(), bound), True
        if places or not (outer or self.is_repeat or self._is_quiet):
            with run.capture_files.holding_state():
                self._take_over(places, digests, survey if goes_on else None)
        return survey

    def watch(self, survey: Survey) -> list[Node]:
        """Count changes from here. Returns the objects that the saved state refers to."""
        with self.run.counting_overhead(self.is_repeat):
            self._baseline = Baseline(survey)
        self._generators = [
            ([*node.path], node.contents.state())
            for node in survey.reach([ITERABLE])
            if node.contents.is_generator
        ]
        needed = changes.find_needs(survey, self.saved) if self.saved else []
        if isinstance(needed, str):
            raise self.failure(f"{_called([needed])} has other parts than it had")
        for number in self.saved.changed if self.saved else ():
            self._baseline.count_as_changed(needed[number])
        return needed

    def rewind_generators(self, survey: Survey, needed: list[Node]) -> None:
        """Put them as they were at the first start, so that the items come in the same order."""
        with self._restoring() as (_, folder):
            self._random_at_start, self._generators = changes.read(folder, "start", needed)
            put_back_random(self._drawn(self._random_at_start))
            for path, state in self._generators:
                if (node := survey.follow(path)) and node.contents.refill:
                    node.contents.refill(state)

    def restore(self, needed: list[Node]) -> None:
        with self._restoring() as (saved, folder):
            self._random_at_start = changes.read(folder, "start", needed)[0]
            for remark in changes.apply(folder, saved, needed):
                self.doubt(remark)
            put_back_random(self._drawn(changes.read(folder, "now", needed)))

    def check(self, extra: dict[str, object]) -> None:
        """Compare what the roots hold now with what they held at the save."""
        assert self.saved
        survey = self._attempt(lambda _: Survey(self.roots | extra, self.apart))
        now = survey.digests() if survey else {}
        if wrong := [key for key, digest in self.saved.reached.items() if now.get(key) != digest]:
            self.doubt(f"{_called(wrong)} could not be brought back to the saved state")

    def announce(self, text: str) -> None:
        """Say `text`, and then all that speaks against it."""
        assert self.saved
        if text:
            self.run.say(text)
        for doubt in dict.fromkeys([*self.saved.doubts, *self._doubts]):
            self.doubt(doubt)
            self.run.say(f"not exact: {doubt}.")

    def doubt(self, reason: str) -> None:
        """Note why going on is not exact. Every later position will say so too."""
        self._doubts += [] if reason in self._doubts else [reason]

    def failure(self, cause: str) -> CheckpointError:
        """Forget the saved position, and return the error to raise."""
        with self.run.capture_files.holding_state():
            shutil.rmtree(self.folder, ignore_errors=True)
        return CheckpointError(
            f"`{self.site.header}` cannot go on where it was cut off: {cause}. Its objects may be "
            "half restored. Make them anew and run it again, and it starts afresh."
        )

    def next_turn(self) -> None:
        self.turn += 1
        self.is_turn_saved = self.has_saved_inside = False
        self.starts.clear()

    def take(
        self, extra: dict[str, object], write_more: Callable[[Path], None] = lambda folder: None
    ) -> Copy | None:
        """Copy the state as it is now, for `keep`.

        `extra` are more roots, which are only checked. `write_more` writes a library's checkpoint.
        """
        run, staging = self.run, self.run.capture_files.new_staging()
        with run.pace.pausing():
            random = take_random()
            copy = self._attempt(functools.partial(self._copy, extra, random, staging, write_more))
            if _is_alone():  # Some object's pickling may have drawn numbers.
                put_back_random(random)
        if copy is None:
            shutil.rmtree(staging, ignore_errors=True)
            return None
        if copy.stuck and not self._is_quiet:
            run.say(
                f"{_called(copy.stuck)} changes in `{self.site.header}` and cannot be restored, "
                "so going on would not be exact. Loop over it with `resumable`, or make it anew "
                "in each turn."
            )
        self._bytes = copy.snapshot.report.size
        for follower in runs.followers:
            follower()
        return copy

    def keep(self, copy: Copy, **fields: Any) -> None:
        """Make it the saved position, with these fields. It is written in the background."""
        self._position, self.is_turn_saved = replace(copy.position, **fields), True
        line, standing = [(self.folder, self._position)], self._position.standing
        for outer in self._outers():
            assert outer._position
            outer.has_saved_inside, standing = True, f"{outer.standing}, {standing}"
            noted = replace(outer._position, saved_at=copy.position.saved_at, standing=standing)
            line.append((outer.folder, noted))
        self.run.pace.write(lambda: self._commit(copy, line))

    @property
    def is_end_worth_saving(self) -> bool:
        """The code after an outermost loop may run for long with no other chance to save."""
        if self._position is None or self._is_one_too_many:
            return False
        if self._position.state or self.has_saved_inside or self.run.pace.is_due:
            return True
        return not self.outer and (not self.is_repeat or self.run.can_afford_more)

    @property
    def _is_one_too_many(self) -> bool:
        return self.is_repeat and not self.outer and self.run.repeated_bytes > _REPEATED_BYTES

    def _take_over(self, places: list[Path], now: dict[str, str], survey: Survey | None) -> None:
        """Without a `survey` it is not to go on, and only drops what it makes out of date."""
        assert self._position
        afresh = None
        for place in places:
            if survey is None:
                with logs.logged(ColabPersistError):
                    if (old := read_position(place)) and old.lead_in == self._position.lead_in:
                        shutil.rmtree(place)
            elif (saved := read_position(place)) and not self.run.has_diverged:
                used = [_RANDOM + name for name in saved.drew_from]
                other = [
                    key
                    for key, digest in saved.began_with.items()
                    if now.get(key) != digest and (key in used or not key.startswith(_RANDOM))
                ]
                missing = changes.find_needs(survey, saved) if not self.replaced else []
                if isinstance(missing, str) or (other and saved.lead_in != self._position.lead_in):
                    what = _called([missing] if isinstance(missing, str) else other)
                    afresh = f"was cut off at {saved.standing}, but it began with another {what}"
                    continue
                self._adopt(place, saved, other)
                return
        if self.outer:
            shutil.rmtree(self.folder, ignore_errors=True)
        if afresh:
            self.run.has_diverged = True
            self.run.say(f"starting from the beginning. `{self.site.header}` {afresh}.")
        elif not (places or self.outer):
            self._mention_an_edit()

    def _adopt(self, place: Path, saved: Position, other: list[str]) -> None:
        if place != self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            place.rename(self.folder)
        self.saved = self._position = saved
        self.turn = saved.turn
        if self.replaced:
            if replaced := [key for key in other if key in self.replaced]:
                self.run.say(
                    f"{_called(replaced)} began with other values, which the save replaces."
                )
            other = [key for key in other if key not in replaced and not key.startswith(_RANDOM)]
        if other:
            self.doubt(
                f"{_called(other)} began with other values than in the run that was cut off, as "
                "after an edit or with no seed. Where the loop has saved values, it uses those"
            )

    def _mention_an_edit(self) -> None:
        """Loops that begin alike, as in `for epoch in`, are likely two versions of one."""
        opening = self.site.header.partition(" in ")[0]
        own = self.folder.name.rpartition("-")[0]
        for place in (place for scope in self.run.cut_off_scopes for place in scope.glob("*")):
            if place.name.startswith(own):  # Another start of this very loop.
                continue
            with logs.logged(ColabPersistError, NotADirectoryError):
                saved = read_position(place)
                if saved and not saved.is_finished and saved.header.partition(" in ")[0] == opening:
                    self.run.say(
                        f"starting from the beginning. `{saved.header}` was cut off at "
                        f"{saved.standing}, but its code or length was not this loop's."
                    )
                    return

    def _copy(
        self,
        extra: dict[str, object],
        random: dict[str, Any],
        staging: Path,
        write_more: Callable[[Path], None],
        guard: Guard,
    ) -> Copy | None:
        assert self._baseline
        assert self._position
        survey = Survey(self.roots | extra, self.apart)
        reached, replayed = survey.digests(), survey.reach([ITERABLE, *extra])
        outside = [node for node in survey.nodes.values() if node.contents.is_outside]
        found = Changes(self._baseline, survey, self.named)
        stuck = [node for node in found.unrestorable if node not in replayed]
        lost = found.lost_variables()
        # A file that the loop reads is checked by its items. A loader's workers outlast those.
        unchecked = (node for node in outside if node.contents.refill or node not in replayed)
        unseen = [node.path[0] for node in unchecked if node.path[0] not in lost]
        if self.outer and not all(map(self.outer._was_there, stuck)):
            self._position = None  # The enclosing turn makes them anew, so its start is exact.
            return None
        age = time.monotonic() - [self, *self._outers()][-1]._began
        if (stuck or unseen) and age < self.run.policy.checkpoint_seconds and not self.saved:
            return None  # It is better to do that little again.
        variables = {f"arrays {number}": batch for number, batch in enumerate(found.batches)}
        start = self._random_at_start, self._generators
        limits = self.run.capture_files.limits(logs.hidden.searched())
        write_more(staging / LIBRARY)
        snapshot = Snapshot(
            {**variables, "objects": found.objects, "start": start, "now": random},
            staging,
            replace(limits, max_bytes=None, stand_in=found.stand_in),
            guard=guard,
            is_brief=True,
        )
        if skipped := snapshot.report.skipped:
            snapshot.discard()
            raise UnfitError(next(iter(skipped.values())))
        drawn = dict(_digests_of(random).items() - _digests_of(self._random_at_start).items())
        # Seeding may leave a generator just as it was at the start.
        functions = (n.value for n in survey.nodes.values() if type(n.value) is FunctionType)
        may_seed = self.site.may_seed or any(map(sites.may_seed, functions))
        doubts = [why for path, why in snapshot.report.caveats.items() if path != "objects"]
        if unseen:
            doubts.append(f"{_called(unseen)} may have a state that cannot be seen or restored")
        position = replace(
            self._position,
            saved_at=time.time(),
            standing=self.standing,
            turn=self.turn,
            state=f"state-{os.urandom(4).hex()}",
            reached={key: digest for key, digest in reached.items() if key not in lost},
            needs=found.needs,
            changed=found.changed,
            batches=len(found.batches),
            drew_from=[name for name in random if may_seed or _RANDOM + name in drawn],
            doubts=[*dict.fromkeys([*self._doubts, *doubts])],
        )
        return Copy(snapshot, staging, position, [node.path[0] for node in stuck])

    def _commit(self, copy: Copy, line: list[tuple[Path, Position]]) -> None:
        """`line` has this loop's position first, and then those of the loops around it."""
        state, staging = copy.position.state, copy.staging
        assert state
        try:
            if self._is_quiet and runs.followers:  # The variables hold the same tensors.
                pieces.cut_up(staging / LIBRARY)
            copy.snapshot.commit()
            with self.run.capture_files.answering():
                self.folder.mkdir(parents=True, exist_ok=True)
                staging.rename(self.folder / state)
                for folder, position in line:
                    position.write(folder)
                for old in self.folder.iterdir():
                    if old.is_dir() and old.name != state:
                        shutil.rmtree(old)
        except (ColabPersistError, OSError) as error:
            shutil.rmtree(staging, ignore_errors=True)
            self._warn(str(error))

    def _weigh_repeat(self) -> None:
        """A loop in a plain loop needs a saved state for each of its starts, and that must end."""
        run = self.run
        if not (self.saved or self.can_save) or self._is_one_too_many:
            run.unkept_seconds += time.monotonic() - self._began
            if self.can_save:
                run.pace.wait()
                with run.capture_files.holding_state():
                    shutil.rmtree(self.folder, ignore_errors=True)
        run.repeated_bytes += self._bytes
        if run.unkept_seconds > run.policy.checkpoint_seconds and not self._is_quiet:
            run.say(
                f"`{self.site.header}` starts too often to keep the result of each time, so a "
                "retry would do some of them again. Make the loop around it resumable too."
            )

    def _attempt(self, work: Callable[[Guard], T]) -> T | None:
        outcome = self.run.on_another_thread(work)
        if isinstance(outcome, BaseException):
            self._warn(explain(outcome))
            return None
        return outcome

    def _warn(self, cause: str) -> None:
        text = (
            f"`{self.site.header}` cannot be saved, so a reclaim would lose its progress: {cause}"
        )
        (logging.getLogger(__name__).warning if self._is_quiet else self.run.say)(text)

    @contextmanager
    def _restoring(self) -> Iterator[tuple[Position, Path]]:
        assert self.saved
        assert self.saved.state
        try:
            yield self.saved, self.folder / self.saved.state
        except Exception as error:
            raise self.failure(explain(error)) from error

    def _drawn(self, states: dict[str, Any]) -> dict[str, Any]:
        """A generator that the loop has not used stays as this run has seeded it."""
        assert self.saved
        return {k: v for k, v in states.items() if self.replaced or k in self.saved.drew_from}

    def _was_there(self, node: Node) -> bool:
        return bool(self._baseline and self._baseline.path_of(node))

    def _outers(self) -> Iterator["Progress"]:
        outer = self.outer
        while outer:
            yield outer
            outer = outer.outer


def _is_alone() -> bool:
    """Whether the program has no other thread, which might be drawing random numbers."""
    threads = (thread for thread in threading.enumerate() if not thread.daemon)
    return sum(not thread.name.startswith("colab-persist-") for thread in threads) == 1


def _digests_of(random: dict[str, Any]) -> dict[str, str]:
    return {_RANDOM + name: digest_of(state) for name, state in random.items()}


def _called(keys: Iterable[str]) -> str:
    """A root's key is a phrase, or else a variable's name, with its module if it is a global."""
    names = dict.fromkeys(k if " " in k else f"`{k.removeprefix('__main__.')}`" for k in keys)
    variables = [name for name in names if not name.startswith("its argument")]
    return format_names(variables or list(names))
