"""The loops that a run has entered, from which a later run finds its way back to the same place.

The trail lists them in order. A new turn of a loop drops all that came after it, so the trail holds
only the loops that are running and those that have finished on the way to them. To go on, a run
skips the finished ones, and takes each of the others up at its turn.
"""

import json
import os
import shutil
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from colab_persist_ext.base import logs
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.vm.captures import CaptureDesk, CapturePace
from colab_persist_ext.vm.loops import folders, in_place
from colab_persist_ext.vm.values import NotOnHubError, Snapshot, read_values
from colab_persist_ext.vm.values.records import sha256_of

Action = Callable[[], None]
_NOW = "now"  # The snapshot that each timed save replaces. Others hold the end of a finished loop.


@dataclass
class Stop:
    """One loop on the trail. All but `objects` is saved, as plain data."""

    header: str
    code: str
    length: int | None
    turn: int = 0
    is_finished: bool = False
    random_at_start: dict[str, Any] | None = None
    random_at_turn: dict[str, Any] | None = None
    had_workers: bool = False
    kept_in: str | None = None  # The snapshot that has its objects, if any does.
    is_final: bool = False  # Whether that one was made at this loop's end, and so stays.
    objects: tuple[object, ...] = ()

    @property
    def identity(self) -> str:
        return f"{self.code}-{self.length}"

    def __str__(self) -> str:
        return f"turn {self.turn + 1:,}" + (f" of {self.length:,}" if self.length else "")


class Trail:
    def __init__(self, layout: Layout, project: str, run: str, scope: str) -> None:
        self.desk = CaptureDesk(layout, project)
        self.pace = CapturePace(self.desk)
        self._loops, self._scope = layout.loops(project), scope
        self._completed = layout.state(project) / "completed-loops.json"
        self.folder = folders.running(self._loops, run) / scope
        self.stops: list[Stop] = []
        self._ahead: list[Stop] | None = None  # The trail of the run that this one goes on from.
        self._twins: dict[tuple[object, ...], Stop] = {}
        self._newest = _NOW  # The snapshot that it is from.
        self._has_warned = False

    def enter(self, stop: Stop) -> Stop | None:
        """Returns this loop as the cut-off run left it, if there is one to go on from."""
        if self._ahead is None:
            self._ahead = self._take_over(stop)
        saved = self._ahead[len(self.stops)] if len(self.stops) < len(self._ahead) else None
        if saved and saved.identity != stop.identity:
            say(f"`{stop.header}` has changed since it was cut off, so it starts afresh.")
            saved, self._ahead = None, []
        # A loop that runs again on the same objects makes their earlier state obsolete.
        key = stop.identity, *map(id, stop.objects)
        if (twin := self._twins.get(key)) and twin.is_finished:
            stop.kept_in = twin.kept_in
            twin.objects, twin.kept_in, twin.random_at_turn = (), None, None
        self._twins[key] = stop
        self.stops.append(stop)
        return saved

    def restore(self, saved: Stop, iterable: object, quietly: bool = False) -> None:
        """Put back the objects of the loop just entered. At the trail's end, all of them again.

        The code between the loops has run a second time by then, and this undoes what it did.
        """
        assert self._ahead
        last, ahead = len(self.stops) - 1, self._ahead
        is_end = last == len(ahead) - 1
        for n in range(last + 1) if is_end else [last]:
            stop, source = self.stops[n], ahead[n].kept_in
            if source and stop.objects and (n == last or source == self._newest):
                taken = read_values(self.folder / source, [str(n)])[str(n)]
                for live, state in zip(stop.objects, taken, strict=True):
                    if in_place.put_back(live, state) is not live:
                        raise TypeError(f"a {type(live).__name__} has another shape than it had")
        if saved.is_final:
            stop = self.stops[last]
            stop.kept_in, stop.objects, stop.is_final = saved.kept_in, (), True
        if saved.random_at_turn:
            in_place.put_back_random(iterable, saved.random_at_turn)
        if is_end:
            self._ahead = []
        if is_end and not quietly:
            running = ", ".join(str(stop) for stop in ahead if not stop.is_finished)
            say(f"going on {f'at {running}' if running else 'after its last loop'}, as saved.")

    def begin_turn(self, stop: Stop) -> bool:
        """Returns whether the turn before had loops of its own."""
        if self.stops[-1] is stop:
            return False
        while self.stops[-1] is not stop and any(other is stop for other in self.stops):
            self.stops.pop()
        self._ahead = []
        return True

    def finish(self, stop: Stop) -> None:
        """The end of an outermost loop is saved at once, since the code after it may need it."""
        stop.is_finished = True
        if all(other.is_finished for other in self.stops):
            if stop.kept_in in (None, _NOW):
                self.save(into=f"end-{len(self.stops)}")
            elif self.pace.is_rested:  # It is one of many runs of this loop.
                self.save(into=stop.kept_in)

    def save(self, into: str = _NOW, beside: tuple[Action, Action] | None = None) -> None:
        """`beside` writes more files now, and moves them in when the snapshot is committed."""
        if self._ahead:  # It has not come as far as the saved run yet.
            return
        with self.pace.pausing():
            variables: dict[str, object] = {}
            for n, stop in enumerate(self.stops):
                if stop.objects:
                    variables[str(n)] = list(map(in_place.take, stop.objects))
            variables["trail"] = trail = [
                vars(stop) | {"objects": (), "kept_in": into if stop.objects else stop.kept_in}
                for stop in self.stops
            ]
            trail[-1]["is_final"] = into != _NOW
            outline = [{k: stop[k] for k in ("header", "code", "length", "turn")} for stop in trail]
            try:
                if beside:
                    beside[0]()
                snapshot = Snapshot(
                    variables,
                    self.folder / into,
                    replace(self.desk.limits(logs.hidden.searched()), max_bytes=None),
                    staging=self.desk.new_staging(),
                    is_brief=True,
                    trusts_hub=into == _NOW and not beside,
                )
            except (ColabPersistError, OSError) as error:
                self._warn(str(error))
                return
        if skipped := snapshot.report.skipped | snapshot.report.missing_parts:
            snapshot.discard()
            self._warn(next(iter(skipped.values())))
            return
        if into != _NOW:
            last = self.stops[-1]
            last.kept_in, last.objects, last.is_final = into, (), True
        self.pace.write(lambda: self._commit(snapshot, into, outline[0], beside and beside[1]))
        for follower in followers:
            follower()

    def _commit(
        self, snapshot: Snapshot, into: str, first: dict[str, Any], move_in: Action | None
    ) -> None:
        try:
            snapshot.write()
            with self.desk.answering():
                snapshot.commit()
                if move_in:
                    move_in()
                write_atomically(self.folder / "run.json", json.dumps({"newest": into, **first}))
                if into != _NOW:
                    known = {*self._completed_loops(), self.stops[0].identity}
                    write_atomically(self._completed, json.dumps(sorted(known)))
        except NotOnHubError:
            self.pace.owe_another()
        except (ColabPersistError, OSError) as error:
            self._warn(str(error))

    def _take_over(self, first: Stop) -> list[Stop]:
        """The trail of the newest cut-off run that began with this same loop."""
        with self.desk.holding_state():
            shutil.rmtree(self.folder, ignore_errors=True)  # An earlier process of this run's.
            is_known, other = first.identity in self._completed_loops(), None
            for folder in (run / self._scope for run in folders.cut_off_runs(self._loops)):
                if not (folder / "run.json").exists():
                    continue
                fields = json.loads((folder / "run.json").read_bytes())
                newest, theirs = fields.pop("newest"), Stop(**fields)
                if theirs.identity == first.identity:
                    self.folder.parent.mkdir(exist_ok=True)
                    folder.rename(self.folder)
                    trail = read_values(self.folder / newest, ["trail"])["trail"]
                    self._newest = newest
                    return [Stop(**stop) for stop in trail]
                if not is_known:
                    other = other or theirs
                    if theirs.header == first.header:
                        shutil.rmtree(folder)
        if other:
            say(
                f"starting from the beginning. `{other.header}` was cut off at {other}, but its "
                "code or length was not this loop's."
            )
        return []

    def _completed_loops(self) -> list[str]:
        return list(json.loads(self._completed.read_bytes())) if self._completed.exists() else []

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            say(f"this loop's state cannot be saved, so a reclaim would lose it: {cause}")
        self._has_warned = True


followers: list[Action] = []
"""Called at each save. Variables that are captured at the same moment share its stored bytes."""
_trails: dict[tuple[str, str], Trail] = {}


def current() -> Trail:
    """This thread's, in this cell or script."""
    is_cell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    program = [] if is_cell else [os.path.basename(sys.argv[0]), *sys.argv[1:]]
    thread = threading.current_thread().name
    scope = sha256_of([repr((program, os.environ.get("RANK"), thread)).encode()])[:12]
    run, project = os.environ["COLAB_RUN_ID"], Path(os.environ["COLAB_STATE"]).parent
    if (run, scope) not in _trails:
        _trails[run, scope] = Trail(Layout(project.parents[2]), project.name, run, scope)
    return _trails[run, scope]


def end_cell(lasting_run: str | None) -> None:
    """Before the supervisor decides what becomes of its folder. A notebook's run goes on."""
    for run, scope in list(_trails):
        _trails[run, scope].pace.wait()
        if run != lasting_run:
            del _trails[run, scope]


def say(text: str) -> None:
    print(f"resumable: {text}", file=sys.stderr, flush=True)
