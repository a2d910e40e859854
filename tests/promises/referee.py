"""The promises, as checks that must pass after every step of a schedule."""

import json
from collections import Counter

from colab_persist_ext.manager.ledger.states import OPEN
from tests.promises import evidence
from tests.standin.web import Request

# A cell adds its number to a file and to a variable. It then tells the referee, through a file
# outside the VM, where it ran and what it found there.
_CELL = """
import json, os, signal
{before}
signal.signal(signal.SIGINT, signal.SIG_IGN)
with open("cells", "a") as file:
    file.write("{number} ")
del file
cells = [*globals().get("cells", []), {number}]
with open({testimony!r}, "a") as file:
    in_file = [int(number) for number in open("cells").read().split()]
    file.write(json.dumps([{number}, os.environ["STANDIN_VM"], in_file, cells]) + "\\n")
del file
print("cell {number}")
"""
# Timed checkpoints capture this while it runs, and must never catch it in the middle of a turn.
TRAINING = """
import time
from colab_persist_ext import resumable
losses, turns = [], []
for turn in resumable(range(15), losses, turns):
    losses.append(turn)
    time.sleep(0.08)
    turns.append(turn)
assert losses == turns == list(range(15)), "8: a loop went on from a state that never was"
"""
POISON = "poison = (n for n in range(3))"
# A script, or a trial of a sweep, leaves a file that is named after its number.
_SCRIPT = """
import json, os, sys
with open({testimony!r}, "a") as file:
    file.write(sys.argv[-1] + "\\n")
open(sys.argv[-1] + ".done", "w").close()
"""


class Referee:
    def __init__(self, colab, home, testimony):
        self._colab = colab
        self._home = home
        self._testimony = testimony
        self._testimony.touch()
        self._unmanaged = colab.add_unmanaged_vm(server=False)
        self._durable = set()  # The cells whose work a save or a release has vouched for.
        self._owed = {}  # For each cell, those that were durable when it was sent.
        self._unrecorded = []
        self._files, self._forgiven = {}, set()
        self._script_runs = testimony.with_name("script-runs")
        self._script_runs.touch()

    def new_number(self):
        number = len(self._owed)
        self._owed[number] = set(self._durable)
        return number

    def new_cell(self, before=""):
        number = self.new_number()
        return number, _CELL.format(number=number, before=before, testimony=str(self._testimony))

    def script(self):
        path = self._testimony.with_name("job.py")
        if not path.exists():
            path.write_text(_SCRIPT.format(testimony=str(self._script_runs)))
        return path

    def expect_file(self, number, vm):
        """A call has said that the file of this number is on `vm`."""
        self._files[number] = vm

    def forgive_variables(self):
        """Kernels were ended, with what no save had yet taken."""
        self._forgiven |= self._owed.keys() - self._durable

    def runs(self):
        """Each run of a cell: its number, its VM, and the numbers in the file and the variable."""
        vms = {str(vm.disk.parent): vm for vm in self._colab.all_vms}
        lines = map(json.loads, self._testimony.read_text().split("\n")[:-1])
        return [(number, vms[vm], *found) for number, vm, *found in lines]

    def observe(self, message):
        is_request = isinstance(message, Request)
        if is_request and (message.method, message.path) == ("POST", "/tun/m/assign"):
            recorded = map(evidence.notebook_hash, evidence.allocations(self._home))
            if message.query["nbh"] not in recorded:
                self._unrecorded.append(message)

    def vouch(self, checkpoint, cells):
        """A call has said that `checkpoint` is durable, so it must hold the work of `cells`."""
        assert checkpoint.durability == "drive_flush_confirmed"
        assert cells <= self._stored(checkpoint.snapshot), "8: a confirmed checkpoint lacks work"
        self._durable |= cells

    def check(self, outcomes):
        self._nothing_is_released_unsaved()
        self._the_ledger_is_true()
        self._cells_run_once_on_whole_workspaces()
        touched = [r for r in self._colab.requests if self._unmanaged.endpoint in r.path]
        assert self._unmanaged.listed, "4: an unmanaged runtime was released"
        assert not touched, "4: an unmanaged runtime was touched"
        places = (outcomes, self._home, self._colab.drive.folder)
        assert not evidence.leaks(self._colab.secrets, *places), "9: a credential got out"

    def _nothing_is_released_unsaved(self):
        released = [vm for vm in self._colab.all_vms if vm.fate in ("released", "self-released")]
        self._durable |= {number for number, vm, *_ in self.runs() if vm in released}
        assert self._durable <= self._stored("latest"), "1: saved or released work is not on Drive"
        files = {f"{number}.done" for number, vm in self._files.items() if vm in released}
        assert files <= evidence.on_drive(self._colab).keys(), "1: a released file is not on Drive"

    def _the_ledger_is_true(self):
        assert not self._unrecorded, "2: a runtime was requested before it was on record"
        rows = {evidence.notebook_hash(row): row for row in evidence.allocations(self._home)}
        ours = [vm for vm in self._colab.vms if vm.notebook_hash]
        assert len({vm.notebook_hash for vm in ours}) == len(ours), "2: one record, two runtimes"
        for vm in ours:
            state = rows[vm.notebook_hash].state
            assert state in OPEN, f"3: {vm} exists, and the ledger calls it {state}"
        running = [row for row in rows.values() if row.state in ("granted", "active")]
        assert len(running) <= 1, "2: two runtimes go by one name"

    def _cells_run_once_on_whole_workspaces(self):
        runs, states = self.runs(), [[]]
        assert set(Counter(run[0] for run in runs).values()) <= {1}, "7: a cell ran twice"
        scripts = Counter(self._script_runs.read_text().split())
        assert set(scripts.values()) <= {1}, "7: a job ran twice"
        for number, _, in_file, in_variable in runs:
            assert in_file[:-1] in states, f"8: cell {number} found a state that never was"
            assert self._owed[number] <= set(in_file), f"1: cell {number} missed saved files"
            assert self._owed[number] - self._forgiven <= set(in_variable), (
                f"1: cell {number} missed variables"
            )
            states.append(in_file)

    def _stored(self, snapshot):
        return set(map(int, evidence.on_drive(self._colab, snapshot).get("cells", "").split()))
