"""One project on this runtime: its workspace, its kernel, and what of them is safely stored."""

import functools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.locks import Lock, Rank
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
from colab_persist_ext.protocol.courses import Course, copy_courses, live_file, read_course
from colab_persist_ext.protocol.files import listing_of
from colab_persist_ext.protocol.job_files import record_of_cell, store_job
from colab_persist_ext.protocol.layout import Layout, archive
from colab_persist_ext.protocol.records import (
    PENDING,
    FileTree,
    Preparation,
    ProjectSave,
    Variables,
    WorkspaceView,
)
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.captures import CaptureFiles
from colab_persist_ext.vm.loops import folders
from colab_persist_ext.vm.supervisor.projects.churn import Churn
from colab_persist_ext.vm.supervisor.projects.elsewhere import FilesElsewhere, content_lock
from colab_persist_ext.vm.supervisor.projects.kernel import ProjectKernel
from colab_persist_ext.vm.supervisor.projects.setup import SetupCells
from colab_persist_ext.vm.supervisor.projects.variables import KernelVariables

_LISTED = 2000
_REMEMBERED_SAVES = 99
_KERNEL_DIED = "their kernel died after they were last saved, so the checkpoint has older ones"


class Project:
    """Only a thread that holds `lock` may save or restore it, or change any of its fields.

    Each field is replaced whole, so any thread may read one. `kernel` has a lock of its own.
    """

    def __init__(
        self, name: str, layout: Layout, terms: Terms, storage: Storage, secrets: Secrets
    ) -> None:
        self.name = name
        self._layout, self._terms, self._storage, self._secrets = layout, terms, storage, secrets
        self.root = self._layout.workspace(name)
        self.state = self._layout.state(name)
        self._own = self._layout.project(name)
        self.lock = Lock(Rank.PROJECT, name, f"work on project {name!r}")
        self.kernel = ProjectKernel(layout, name)
        self.variables = KernelVariables(name, layout, terms, secrets)
        self.captures = CaptureFiles(layout, name)
        self.setup = SetupCells(name, layout)
        self.elsewhere = FilesElsewhere(layout.content, self.state / "content")
        self.churn = Churn(layout.variables(name), layout.loops(name))
        self.generation = _read(layout.generation(name))  # Empty until it is ready for work.
        self.opening: Preparation | None = None  # Kept for a client that missed the reply.
        self.last_variables: Variables | None = None  # What the last save or load came to.
        self.safe_until = time.time()  # A checkpoint holds all work until then.
        self.saved_at = 0.0  # When the last save that succeeded began, on `time.monotonic`.
        self.save_times: tuple[float, ...] = ()
        self.anchor: str | None = None  # A durable checkpoint, behind which pruning is safe.
        self.unflushed = frozenset(_read(self._own / "unflushed").split())  # Not yet on Drive.
        if (self._own / "unflushed").exists() and self.workspace.head:
            self.unflushed |= {self.workspace.head.snapshot}  # A kill may have left it unlisted.
        self._saved_on: str | None = None  # The mount that took the last save.
        self._left_out: tuple[str, ...] = ()  # What the rules kept out of the files under /content.
        self._state_lock = Lock(Rank.STATE_FOLDER, name)  # Owns the next.
        self._is_holding_state = False
        self._ended_runs = SimpleQueue[tuple[str, bool]]()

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
    def head(self) -> Checkpoint | None:
        head = self.workspace.head
        return head and self.stamp(head)

    @property
    def lacks_variables(self) -> bool:
        """Whether a checkpoint made now would have older variables than the cells have left."""
        return self.kernel.has_unsaved_cells and self._terms.policy.save_variables

    def stamp(self, checkpoint: Checkpoint) -> Checkpoint:
        pending = checkpoint.snapshot in self.unflushed
        return replace(checkpoint, durability=PENDING if pending else self._storage.durability)

    def open(self) -> None:
        """Declare the workspace ready for work, as it now stands."""
        (self.folder / "outputs").mkdir(parents=True, exist_ok=True)
        self.state.mkdir(parents=True, exist_ok=True)
        self.generation = os.urandom(6).hex()
        write_atomically(self._layout.generation(self.name), self.generation)

    def reopen(self) -> None:
        """Have clients prepare it anew. One that is still being restored stays closed."""
        if self.generation:
            self.open()

    def claim_folder(self) -> bool:
        """Call before a restore. True if the folder holds only what a broken restore left."""
        if self.generation:
            return False
        if not (claim := self._own / "claimed").exists() and is_vacant(self.root):
            self._own.mkdir(parents=True, exist_ok=True)
            claim.touch()
            return False
        return claim.exists()

    def dismiss_kernel(self) -> None:
        with self.holding_state():  # From here on, that kernel commits no capture.
            self.kernel.dismiss()
        self.reopen()

    def course_of(self, run: str) -> Course | None:
        return read_course(live_file(self._layout, self.name, run))

    def end_run(self, id: str, was_cut_off: bool) -> None:
        """Keep the loop positions of a cell or a job that was cut off, and drop the others'.

        It never waits for a save. If one holds the state folder, that save does this as it ends.
        """
        if folders.running(self._layout.loops(self.name), id).exists():
            self._ended_runs.put((id, was_cut_off))
            if not self._is_holding_state:
                with logged(OSError), self.holding_state():
                    pass

    @contextmanager
    def holding_state(self) -> Iterator[None]:
        """Keep the project's kernel and scripts from writing to the state folder."""
        with self._state_lock, ExitStack() as held:
            self._is_holding_state = True
            try:
                held.enter_context(self.captures.holding_state())
                yield
            finally:
                self._is_holding_state = False
                while not self._ended_runs.empty():
                    with logged(OSError):
                        folders.end(self._layout.loops(self.name), *self._ended_runs.get())

    def gather(self) -> None:
        """Copy into the state folder what a checkpoint needs from outside it."""
        with logged(OSError):
            self.kernel.write_log()
            copy_courses(self._layout, self.name)
        self._collect()

    def _collect(self) -> None:
        policy = self._terms.policy
        with content_lock, local_errors("save the files under /content"):
            # If another project works in /content, all that lies there is that project's.
            if (tenant := self._layout.tenant) in (None, self.name):
                files = (
                    FilesElsewhere(self._layout.content, self.root) if tenant else self.elsewhere
                )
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
            "COLAB_SHARD_SERVER": str(layout.shard_server),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
            "HF_HOME": str(layout.content / "huggingface"),
        }

    def view(self) -> WorkspaceView:
        uploads, changed = self.kernel.last_upload, self.kernel.take_changed_modules()
        return WorkspaceView(self.generation, uploads, changed, self.environment())

    def has_changes(self) -> bool:
        if self.unflushed and self._saved_on != self._storage.mount_id():
            return True
        return self._configured().has_changes()

    def unsaved(self) -> Unsaved:
        self._collect()
        return self._configured().unsaved()

    def written_since(self, moment: float, or_touched: bool = False) -> list[str]:
        self._collect()
        return self.workspace.written_since(moment, or_touched)

    def save(self, kind: Kind, message: str, listener: Listener, room: Headroom) -> ProjectSave:
        workspace = self._configured(low_priority=kind == "timed")
        mount, began = self._storage.mount_id(), time.monotonic()
        if self._storage.writes_back:
            (self._own / "unflushed").touch()
        with self.holding_state(), self.advancing_safe_until():
            saved = workspace.save(kind, message, listener, room)
        if saved.created:
            self.save_times = (*self.save_times[-_REMEMBERED_SAVES:], time.time())
            self.churn.note_save(kind, saved)
        self._saved_on = mount
        self._storage.settle()
        self.saved_at = began
        if not self._storage.writes_back:
            self.anchor = saved.checkpoint.snapshot
        elif saved.created:
            self.unflushed |= {saved.checkpoint.snapshot}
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
    def advancing_safe_until(self) -> Iterator[None]:
        """Around a save. Cells' work is safe only as far as their variables were captured."""
        until = self.kernel.captured_at if self.lacks_variables else time.time()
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
        self.unflushed = frozenset()
        (self._own / "unflushed").unlink(missing_ok=True)

    def record_last_cells(self, only_captured: bool = False) -> None:
        """`only_captured` leaves for later the cells whose work the saved variables lack."""
        for id, outcome in self.kernel.take_outcomes(only_captured and self.lacks_variables):
            journal = self._layout.journals / id
            store_job(self.state, record_of_cell(id, self.name, outcome, journal))

    def save_variables(self, listener: Listener) -> None:
        """Write the kernel's variables beside the workspace, if a cell may have changed them."""
        if not (self._terms.policy.save_variables and self.kernel.has_changed):
            return
        if kernel := self.kernel.running:
            self.last_variables = self.variables.save(kernel, listener)
            self.drop_note("variables")
        else:
            self.last_variables = Variables(skipped={"all": _KERNEL_DIED})
            self.leave_note("variables", f"Some variables were lost: {_KERNEL_DIED}.")
        self.kernel.note_saved(is_whole=kernel is not None)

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


def _read(file: Path) -> str:
    return file.read_text() if file.exists() else ""
