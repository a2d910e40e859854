"""A runtime's side of `resumable` in this process, where a reclaim is an exception."""

import builtins
import io
import linecache
import os
import shutil
import sys
import types
from contextlib import ExitStack, contextmanager, redirect_stderr
from unittest import mock

from colab_persist_ext import resumable
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Policy, Setup
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.vm import captures
from colab_persist_ext.vm.loops import folders, imports, loop, runs


class Reclaim(BaseException):
    pass


class Bench:
    """Programs call `tick()` as they work, and `emit(x)` for an effect on the world."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.layout = Layout(folder)
        self.layout.create()
        self.set_interval(0)
        self.loops = self.layout.loops("p")
        self.loops.mkdir(parents=True)
        self._asked = 0

    def set_interval(self, seconds):
        """A loop that is younger than this is run again rather than saved with a flaw."""
        self.layout.setup.unlink(missing_ok=True)
        Terms.propose(self.layout.setup, Setup("folder", None, Policy(seconds), 0))

    def forget(self):
        shutil.rmtree(self.loops)
        self.loops.mkdir()

    def run(self, *cells, cut=None, saves=None, is_plain=False, has_retries=False):
        """The variable `result` of a new process that runs these cells, unless it is cut off.

        The tick numbered `cut` never returns. A save is asked for at the ticks in `saves`, or all.
        """

        def tick():
            self.ticks += 1
            for run in runs._runs.values():
                run.pace.wait()
            if self.ticks == cut:
                raise Reclaim
            if not is_plain and (saves is None or self.ticks in saves):
                (asked := self.layout.project("p") / "asked").touch()
                self._asked += 1
                os.utime(asked, (self._asked, self._asked))

        self.ticks, self.effects, main = 0, [], types.ModuleType("__main__")
        ours = {"tick": tick, "emit": self.effects.append}
        ours["resumable"] = (lambda subject, *state: subject) if is_plain else resumable
        self.variables = vars(main)
        self.variables["__builtins__"] = vars(builtins) | ours
        was_cut_off = False
        with self._as_a_runtime(main, is_plain, has_retries) as said:
            try:
                for number, cell in enumerate(cells):
                    name = f"<cell {number}>"
                    linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
                    exec(compile(cell, name, "exec"), self.variables)
            except Reclaim:
                was_cut_off = True
            finally:
                runs.end_cell(None)
                folders.end(self.loops, "run", was_cut_off)
                self.said = said.getvalue()
        return None if was_cut_off else self.variables["result"]

    @contextmanager
    def _as_a_runtime(self, main, is_plain, has_retries):
        environment = {"COLAB_STATE": str(self.layout.state("p")), "COLAB_RUN_ID": "run"}
        environment[imports.HAS_RETRIES] = "1" * has_retries
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, {} if is_plain else environment))
            stack.enter_context(mock.patch.object(loop, "_LOOK_SECONDS", -1))
            stack.enter_context(mock.patch.object(captures, "_WORK_PER_PAUSE", 0))
            stack.enter_context(mock.patch.object(sys, "argv", ["program.py"]))
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = main
            yield stack.enter_context(redirect_stderr(io.StringIO()))
