"""The eleven promises, checked against the machines, the store and what the work itself saw.

Each piece of work has a number. It tells the referee when it begins, and what it finds there. It
ends by writing a file of that name, and a cell also adds the number to the variable `cells`.
"""

import shutil
from collections import Counter, defaultdict

from colab_persist_ext.advice import Advice
from colab_persist_ext.checkpoints import FolderStore, Repository, Workspace
from colab_persist_ext.events import Notice, Receipt
from colab_persist_ext.manager.ledger import tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.ledger.states import OPEN
from tests.promises.evidence import leaks

SECRET = "hf_schedule_secret_0123"
_TELLS_OF_LOSS = ("resuming", "new_kernel", "cells_unsaved", "new_project")


class Referee:
    def __init__(self, world, bucket):
        self._world = world
        self._store = bucket.store if bucket else FolderStore(world.folder / "store")
        self._keys = bucket.keys.secrets if bucket else []
        self._ledger = Ledger(world.folder / "home", "simulated")
        self._broken = []  # Seen inside a call, which might swallow an exception.
        self._runs = Counter()
        self._wanted, self._retries, self._ran_on, self._called_off = {}, {}, {}, set()
        self.finished = {}  # The project and the machine of each number.
        self._owed = defaultdict(set)  # What a save or a release has vouched for, by project.
        self._last_seen = {}
        self._was_told = defaultdict(bool)  # Of a resume, since a project's last work.
        self._warned_of = set()
        self._accounted, self._removed = set(), set()
        self._contents = {}

    def close(self):
        self._ledger.close()

    # The work and the provider tell of these.

    def expect(self, number, hardware, retries):
        self._wanted[number], self._retries[number] = hardware, retries

    def begin(self, number, machine, workspace, cells=None):
        project = workspace.name
        self._runs[number] += 1
        before, self._ran_on[number] = self._ran_on.get(number), machine
        is_retry = (
            before
            and before.fate == "reclaimed"
            and self._runs[number] - 1 <= self._retries[number]
        )
        self._require(not before or is_retry, f"7: work {number} ran twice")
        asked = self._wanted.get(number)
        self._require(asked in (None, machine.hardware.accelerator), "5: other hardware")
        self._account_for_releases()
        found = _work_in(workspace) | {("variable", n) for n in cells or ()}
        visible = {"file"} if cells is None else {"file", "variable"}
        owed = {item for item in self._owed[project] if item[0] in visible}
        self._require(owed <= found, f"1: work {number} missed {owed - found}")
        earlier = {item for item in self._last_seen.get(project, ()) if item[0] in visible}
        # A retry has no reader. The project's next work must have been told of the loss.
        if not is_retry and (lost := earlier - found):
            self._require(self._was_told[project], f"10: {lost} were lost in silence")
            self._last_seen[project] -= lost

    def finish(self, number, machine, workspace, is_cell=False):
        (workspace / f"{number}.done").write_text(str(number))
        self.note_file(number, machine, workspace.name, is_cell)

    def note_file(self, number, machine, project, is_cell=False):
        self.finished[number] = project, machine
        items = {("file", number)} | ({("variable", number)} if is_cell else set())
        self._last_seen.setdefault(project, set()).update(items)
        if is_cell:
            self._was_told[project] = False

    def note_request(self, key):
        self._require(self._ledger.get(Allocation, key), "2: a request that is not on record")

    def note_release(self, endpoint):
        self._require(endpoint in self._world.machines, "4: another's runtime was touched")

    # The player tells of these.

    def hear(self, project, event):
        is_restore = isinstance(event, Receipt) and event.stage == "restore" and event.text
        if is_restore or (isinstance(event, Notice) and event.kind in _TELLS_OF_LOSS):
            self._was_told.update(
                dict.fromkeys(self._last_seen, True) if project is None else {project: True}
            )
        text = Advice(event if isinstance(event, Exception) else getattr(event, "text", ""))
        is_unverified = isinstance(event, Receipt) and not event.ok
        if is_unverified or any(step.call == "stop" for step in text.remedies):
            self._warned_of.update(self._world.live)
        self._require(not leaks([SECRET, *self._keys], event, str(text)), "9: a secret was shown")

    def overhear(self, event):
        self._require(not leaks([SECRET, *self._keys], event), "9: the watcher showed a secret")

    def note_call_off(self):
        self._called_off.update(self._retries)

    def check_retries(self, was_unhindered):
        """The watcher has ended. Unless something hindered it, it has used all the retries."""
        for row in self._ledger.select(JobRow):
            self._require(not row.is_active or self._world.live, f"job {row.id} is left active")
            self._require(not tries.awaits_retry(self._ledger, row), f"job {row.id} awaits a retry")
        excuses = [row for row in self._ledger.select(JobRow) if row.retry_failure]
        for number in self._ran_on.keys() - self.finished.keys() - self._called_off:
            had_retries = self._retries[number] and was_unhindered and not excuses
            used_all = any(row.resumes and not row.retries for row in self._ledger.select(JobRow))
            self._require(not had_retries or used_all, f"work {number} was not retried")

    def vouch(self, checkpoints, machine, told):
        """A call has said that these hold all that `machine` has."""
        for checkpoint in checkpoints:
            work = self._work_on(machine, checkpoint.project)
            files = {item for item in work if item[0] == "file"}
            stored = self._stored(checkpoint.project, checkpoint.snapshot)
            assert files <= stored, "8: a confirmed checkpoint lacks work"
            self._owed[checkpoint.project] |= work
            kernel = machine.kernels.get(checkpoint.project)
            if kernel and kernel.is_alive and "poison" in kernel.variables:
                assert "poison" in told, "10: a variable was left out in silence"

    def note_copy(self, source, name):
        self._account_for_releases()
        self._owed[name] = set(self._owed[source])

    def forget(self, project):
        self._account_for_releases()
        self._owed.pop(project, None)
        self._last_seen.pop(project, None)
        self._removed |= {(machine, project) for machine in self._world.live if _is_sealed(machine)}

    def check(self):
        self._account_for_releases()
        assert not self._broken, self._broken[0]
        for project, owed in self._owed.items():
            files = {item for item in owed if item[0] == "file"}
            assert files <= self._stored(project), f"1: saved or released work of {project} is gone"
        for machine in self._world.live:
            row = self._ledger.get(Allocation, machine.root.name)
            assert row.state in OPEN, f"3: a runtime exists, and the ledger calls it {row.state}"

    def check_at_the_end(self, budget):
        """Long after the last client has left. `budget` is one that nothing kept from holding."""
        self.check()
        assert set(self._world.live) <= self._warned_of, "11: a runtime bills in silence"
        now = self._world.clock.time()
        hours = sum((m.ended_at or now) - m.born_at for m in self._world.machines.values()) / 3600
        assert budget is None or 2 * hours < budget + 0.25, "11: the budget did not hold"
        for project in self._store.folders():
            damaged = Repository(self._store, project).verify().damaged
            assert not damaged, f"8: {damaged}"
        assert not leaks([SECRET], self._world.folder / "home"), "9: a secret is on this computer"
        assert not leaks(self._keys, self._world.folder), "9: a key is on a disk"

    def _require(self, condition, complaint):
        if not condition:
            self._broken.append(complaint)

    def _account_for_releases(self):
        for machine in set(self._world.machines.values()) - self._accounted:
            if machine.fate in ("released", "self-released"):
                self._accounted.add(machine)
                for project in {project for project, _ in self.finished.values()}:
                    if (machine, project) not in self._removed:
                        self._owed[project] |= self._work_on(machine, project)

    def _work_on(self, machine, project):
        kernel = machine.kernels.get(project)
        cells = kernel.variables.get("cells", ()) if kernel and kernel.is_alive else ()
        return _work_in(machine.layout.workspace(project)) | {("variable", n) for n in cells}

    def _stored(self, project, snapshot="latest"):
        repository = Repository(self._store, project)
        if not repository.inventory().manifests:
            return set()
        snapshot = repository.find(snapshot).snapshot
        if snapshot not in self._contents:
            copy = self._world.folder / "copy"
            Workspace(repository, copy / "files", copy / "state", copy / "cache").restore(snapshot)
            assert not leaks([SECRET], copy), "9: a secret is in a checkpoint"
            self._contents[snapshot] = _work_in(copy / "files")
            shutil.rmtree(copy)
        return self._contents[snapshot]


def _is_sealed(machine):
    return (machine.layout.home / "sealed").exists()


def _work_in(folder):
    return {("file", int(file.stem)) for file in folder.glob("*.done")}
