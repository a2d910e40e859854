"""One project on this runtime: its workspace, its kernel, and what of them is safely stored."""

import functools
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.checkpoints import (
    Checkpoint,
    Headroom,
    Kind,
    Repository,
    SaveOptions,
    Unsaved,
    Workspace,
)
from colab_persist_ext.checkpoints.repository import local_errors
from colab_persist_ext.checkpoints.restoring.staging import is_vacant
from colab_persist_ext.events import Listener
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.files import listing_of
from colab_persist_ext.protocol.job_files import record_of_cell, store_job
from colab_persist_ext.protocol.layout import Layout, archive
from colab_persist_ext.protocol.records import (
    PENDING,
    CellOutcome,
    FileTree,
    Preparation,
    ProjectSave,
    Variables,
    WorkspaceView,
)
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.captures import CaptureDesk
from colab_persist_ext.vm.kernels import Kernel
from colab_persist_ext.vm.loops import folders
from colab_persist_ext.vm.supervisor.projects.cell_log import CellLog
from colab_persist_ext.vm.supervisor.projects.churn import Churn
from colab_persist_ext.vm.supervisor.projects.elsewhere import FilesElsewhere
from colab_persist_ext.vm.supervisor.projects.setup import SetupCells
from colab_persist_ext.vm.supervisor.projects.variables import KernelVariables

_LISTED = 2000
_KERNEL_DIED = "their kernel died after they were last saved, so the checkpoint has older ones"


class Project:
    def __init__(
        self, name: str, layout: Layout, terms: Terms, storage: Storage, secrets: Secrets
    ) -> None:
        self.name = name
        self._layout, self._terms, self._storage, self._secrets = layout, terms, storage, secrets
        self.root = self._layout.workspace(name)
        self.state = self._layout.state(name)
        self._own = self._layout.project(name)
        self._uploads = ""
        self._changed_modules: set[str] = set()
        self.variables = KernelVariables(name, layout, terms, secrets)
        self.desk = CaptureDesk(layout, name)
        self.setup = SetupCells(name, layout)
        self.cell_log = CellLog(self.state / "latest-cells.json")
        self.elsewhere = FilesElsewhere(layout.content, self.state / "content")
        self.churn = Churn(layout.variables(name), layout.loops(name))
        self._left_out: tuple[str, ...] = ()  # Of the files under /content.
        self.cell_environment: dict[str, str] = {}  # It may hold secrets, so it is never written.
        self.safe_until = self.variables_at = time.time()  # A checkpoint holds the work until then.
        self.save_times: deque[float] = deque(maxlen=100)
        self.captured_at = time.monotonic()  # When the saved variables were last up to date.
        self.last_variables: Variables | None = None  # What the last save or load came to.
        self.new_kernel: Kernel | None = None  # One that waits for its variables.
        self.opening: Preparation | None = None  # Kept for a client that missed the reply.
        self.last_cells: dict[str, tuple[str, CellOutcome]] = {}  # Each client's, with its id.
        self.generation = self._read("generation")  # Changes with each restore.
        self._kernel = Kernel.recorded_in(self._own / "kernel")
        self.cells_ran = self._kernel is not None  # Since the variables were last saved.
        self.unflushed = set(self._read("unflushed").split())
        if (self._own / "unflushed").exists() and self.workspace.head:
            # A kill may have kept it off the list.
            self.unflushed.add(self.workspace.head.snapshot)
        self._saved_on: str | None = None  # The mount that took the last save.
        self.anchor: str | None = None  # Known to be durable, so that pruning behind it is safe.

    @functools.cached_property
    def repository(self) -> Repository:
        """Always the same one, so that a save stores again what a check has found damaged."""
        return Repository(self._storage.store, self.name, self._storage.purge)

    @functools.cached_property
    def workspace(self) -> Workspace:
        return Workspace(self.repository, self.root, self.state, self._own / "cache")

    @property
    def folder(self) -> Path:
        """Where its work happens. `root` is what gets saved."""
        return self._layout.folder(self.name)

    @property
    def hourly_rate(self) -> float | None:
        return self._terms.policy.hourly_rate

    @property
    def kernel(self) -> Kernel | None:
        return self._kernel if self._kernel and self._kernel.is_alive() else None

    @property
    def head(self) -> Checkpoint | None:
        head = self.workspace.head
        return head and self.stamp(head)

    def stamp(self, checkpoint: Checkpoint) -> Checkpoint:
        pending = checkpoint.snapshot in self.unflushed
        return replace(checkpoint, durability=PENDING if pending else self._storage.durability)

    def open(self) -> None:
        """Declare the workspace ready for work, as it now stands."""
        (self.folder / "outputs").mkdir(parents=True, exist_ok=True)
        self.state.mkdir(parents=True, exist_ok=True)
        self.generation = os.urandom(6).hex()
        write_atomically(self._own / "generation", self.generation)

    def reopen(self) -> None:
        """After its files have moved. One that is still being restored stays closed."""
        if self.generation:
            self.open()

    def claim_folder(self) -> bool:
        """Before a restore. Whether all that it holds is from a first one that was cut short."""
        if self.generation:
            return False
        if not (claim := self._own / "claimed").exists() and is_vacant(self.root):
            self._own.mkdir(parents=True, exist_ok=True)
            claim.touch()
            return False
        return claim.exists()

    def register_kernel(self, kernel: Kernel) -> None:
        self._kernel = kernel
        write_atomically(self._own / "kernel", wire.dumps(kernel))

    def dismiss_kernel(self) -> None:
        self._kernel, self.cells_ran = None, False
        with self.desk.holding_state():  # From here on, that kernel commits no capture.
            (self._own / "kernel").unlink(missing_ok=True)

    def end_run(self, id: str, was_cut_off: bool) -> None:
        """Decide whether the resumable loops of a cell or a job can be taken up again."""
        loops = self._layout.loops(self.name)
        if folders.running(loops, id).exists():
            with logged(OSError), self.desk.holding_state():
                folders.end(loops, id, was_cut_off)

    def gather(self) -> None:
        """Bring into the state what is kept outside it."""
        with logged(OSError):
            self.cell_log.write()
        self._collect()

    def _collect(self) -> None:
        policy, tenant = self._terms.policy, self._layout.tenant
        if tenant in (None, self.name):  # Else all that is under /content is the tenant's.
            files = FilesElsewhere(self._layout.content, self.root) if tenant else self.elsewhere
            with local_errors("save the files under /content"):
                self._left_out = files.collect(policy.exclude, policy.max_workspace_gib * 2**30)

    def leave_note(self, cause: str, text: str) -> None:
        """Put a warning into the next checkpoint, for whoever restores it."""
        file = self.state / "notes" / cause
        if not (file.exists() and file.read_text("utf-8") == text):
            file.parent.mkdir(exist_ok=True)
            write_atomically(file, text)

    def drop_note(self, cause: str) -> None:
        (self.state / "notes" / cause).unlink(missing_ok=True)

    def take_notes(self) -> list[str]:
        files = sorted(self.state.glob("notes/*"))
        notes: list[str] = [Advice(file.read_text("utf-8"), kind=file.name) for file in files]
        for file in files:
            file.unlink()
        return notes

    def note_upload(self, files: list[Path]) -> None:
        self._uploads = os.urandom(6).hex()
        self._changed_modules.update(str(file) for file in files if file.suffix == ".py")

    def environment(self) -> dict[str, str]:
        layout = self._layout
        paths = [str(archive()), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        return {
            "COLAB_WORKSPACE": str(self.folder),
            "COLAB_STATE": str(self.state),
            "COLAB_OUTPUT_DIR": str(self.folder / "outputs"),
            "COLAB_DATASET_ROOT": self._storage.dataset_root,
            "COLAB_DATASET_CACHE": str(layout.content / "dataset-cache"),
            "COLAB_DRIVE_ACCESS": str(layout.drive_access),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
            "HF_HOME": str(layout.content / "huggingface"),
        }

    def view(self) -> WorkspaceView:
        changed, self._changed_modules = tuple(self._changed_modules), set()
        return WorkspaceView(self.generation, self._uploads, changed, self.environment())

    def has_changes(self) -> bool:
        if self.unflushed and self._saved_on != self._storage.mount_id():
            return True
        return self._configured().has_changes()

    def unsaved(self) -> Unsaved:
        self._collect()
        return self._configured().unsaved()

    def written_since(self, moment: float) -> list[str]:
        self._collect()
        return self.workspace.written_since(moment)

    def save(self, kind: Kind, message: str, listener: Listener, room: Headroom) -> ProjectSave:
        workspace = self._configured(low_priority=kind == "timed")
        mount = self._storage.mount_id()
        if self._storage.writes_back:
            (self._own / "unflushed").touch()
        with self.desk.holding_state(), self.catching_up():
            saved = workspace.save(kind, message, listener, room)
        if saved.created:
            self.save_times.append(time.time())
            self.churn.note_save(kind, saved)
        self._saved_on = mount
        self._storage.settle()
        if not self._storage.writes_back:
            self.anchor = saved.checkpoint.snapshot
        elif saved.created:
            self.unflushed.add(saved.checkpoint.snapshot)
            write_atomically(self._own / "unflushed", " ".join(self.unflushed))
        # With no change it is an earlier checkpoint, which may name less as left out.
        checkpoint = replace(
            self.stamp(saved.checkpoint), left_out=(*saved.left_out, *self._left_out)
        )
        return ProjectSave(checkpoint, saved.bytes_written, self.last_variables)

    def make_room(self, needed: int) -> int:
        """Give up old checkpoints. Returns the bytes that were deleted."""
        head = self.workspace.head
        keep = [name for name in (self.anchor, head and head.snapshot) if name]
        return self.repository.make_room(needed, self.unflushed, keep).bytes

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Around a save. Cells' work is safe only as far as their variables were captured."""
        lacks_variables = self.cell_log and self._terms.policy.save_variables
        until = self.variables_at if lacks_variables else time.time()
        yield
        self.safe_until = max(self.safe_until, until)

    def listing(self) -> FileTree:
        """The files of the last checkpoint, or those of them that lie nearest to the top."""
        found = listing_of(self.workspace.saved_files, "")
        entries = sorted(found.entries, key=lambda entry: entry.path.count("/"))
        return FileTree(tuple(entries[:_LISTED]), is_partial=len(entries) > _LISTED)

    def note_flush(self) -> None:
        if self.unflushed and self.workspace.head:
            self.anchor = self.workspace.head.snapshot
        self.unflushed.clear()
        (self._own / "unflushed").unlink(missing_ok=True)

    def record_last_cells(self) -> None:
        while self.last_cells:
            _, (id, outcome) = self.last_cells.popitem()
            journal = self._layout.journals / id
            store_job(self.state, record_of_cell(id, self.name, outcome, journal))

    def capture_variables(self, listener: Listener) -> None:
        """Write the kernel's variables beside the workspace, if a cell may have changed them."""
        if not (self._terms.policy.save_variables and self.cells_ran):
            return
        if kernel := self.kernel:
            self.last_variables = self.variables.save(kernel, listener)
            self.drop_note("variables")
            self.cell_log.take_newer(None)
        else:
            self.last_variables = Variables(skipped={"all": _KERNEL_DIED})
            self.leave_note("variables", f"Some variables were lost: {_KERNEL_DIED}.")
        self.cells_ran = False

    def _configured(self, low_priority: bool = False) -> Workspace:
        """The workspace, under the settings and secrets as they now stand."""
        policy = self._terms.policy
        self.workspace.options = SaveOptions(
            exclude=policy.exclude,
            max_bytes=int(policy.max_workspace_gib * 2**30),
            secrets=tuple(secret.encode() for secret in self._secrets.searched()),
            low_priority=low_priority,
        )
        return self.workspace

    def _read(self, name: str) -> str:
        file = self._own / name
        return file.read_text() if file.exists() else ""
