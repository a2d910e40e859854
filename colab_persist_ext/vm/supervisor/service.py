"""Puts the supervisor together, and names the calls that it answers."""

import mmap
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from colab_persist_ext.drafts import write_atomically
from colab_persist_ext.errors import CheckpointError, InvalidRequestError, StoreError, TransferError
from colab_persist_ext.events import Event, Listener, Progress, ignore
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.layout import Layout, archive
from colab_persist_ext.protocol.records import PROTOCOL, Activity, CellOutcome, Report
from colab_persist_ext.vm.link import LinkServer
from colab_persist_ext.vm.supervisor import reserve, resources
from colab_persist_ext.vm.supervisor.cells import Cells
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.jobs.jobs import Jobs
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.saving.timer import Timer
from colab_persist_ext.vm.supervisor.transfers import Catalog, Transfers
from colab_persist_ext.vm.supervisor.watchdog import Watchdog

_TURN_SECONDS = 0.2  # All clients share the control kernel, so no call holds it for longer.
_REMEMBERED = 64
_TICK_SECONDS = 0.25
_REPORT_SECONDS = 1
_MEASURE_SECONDS = 5


class Supervisor:
    def __init__(self, layout: Layout, memory: mmap.mmap) -> None:
        self._context = context = Context(layout, memory)
        self._installs = installs = Installs(layout)
        self._projects = projects = Projects(context, installs)
        saver = Saver(context, projects, installs)
        self._timer = timer = Timer(context, projects, installs, saver)
        self._transfers = transfers = Transfers(context, projects)
        self._cells = cells = Cells(context, projects, transfers)
        jobs = Jobs(context, projects, cells, saver, timer)
        catalog = Catalog(context, projects, transfers)
        self._watchdog = Watchdog(context, saver, jobs)
        self._operations = RelayedCalls()
        self._resources = resources.measure(layout.content)
        self._report_lock = threading.Lock()
        self._reported_work: tuple[Activity, ...] = ()
        self._methods: dict[str, Callable[..., object]] = {
            # For kernels.
            "hello": self._hello,
            "write_report": self._write_report,
            "operate": self._operate,
            "enlist_keeper": context.keeper.enlist,
            "wait_for_rest": context.keeper.wait_for_rest,
            "register_kernel": projects.register_kernel,
            "begin_cell": cells.begin,
            "end_cell": self._end_cell,
            "add_secrets": context.secrets.add,
            # For clients, through "operate".
            "configure": context.configure,
            "set_drive_access": self._set_drive_access,
            "check_ready": self._check_ready,
            "check_idle": context.gate.refuse_if_busy,
            "wait_for_save": context.gate.wait_for_save,
            "prepare": projects.prepare,
            "check_kernel": installs.check_kernel,
            "load_variables": projects.load_variables,
            "interrupt_variables": projects.interrupt_variables,
            "dismiss_kernel": projects.dismiss_kernel,
            "save": saver.save,
            "seal": saver.seal,
            "restore": saver.restore,
            "list_checkpoints": catalog.list_checkpoints,
            "stored_job": catalog.stored_job,
            "list_objects": catalog.list_objects,
            "read_object": catalog.read_object,
            "settle_cell": cells.settle,
            "interrupt_cell": cells.interrupt,
            "read_journal": cells.journal,
            "start_job": jobs.start,
            "look_at_job": jobs.look,
            "stop_job": jobs.stop,
            "spare_job": jobs.spare,
            "scan_files": transfers.scan,
            "look_up_files": transfers.look_up,
            "read_files": transfers.read,
            "write_files": transfers.write,
            "read_blob": transfers.part,
            "drop_blobs": transfers.drop,
            "missing_blobs": transfers.missing,
            "join_blobs": transfers.join,
            "end_transfer": transfers.end,
        }
        self._write_report()

    def serve(self, server: LinkServer) -> None:
        for task in (
            self._installs.install_libraries,
            self._context.keeper.run,
            self._timer.run,
            self._watchdog.run,
            lambda: _every(_TICK_SECONDS, self._cells.tick, self._transfers.tick),
            lambda: _every(_REPORT_SECONDS, self._write_report),
            lambda: _every(_MEASURE_SECONDS, self._measure),
        ):
            threading.Thread(target=task, daemon=True).start()
        server.serve(self._dispatch)

    def _dispatch(
        self, method: str, arguments: dict[str, Any], listener: Listener = ignore
    ) -> object:
        if method not in self._methods:
            raise InvalidRequestError(
                f"This runtime was started by an older release, which lacks {method!r}. "
                "Run %colab_stop, and the next runtime will have it."
            )
        self._context.reserve.make_room(reserve.FOR_A_CALL)
        try:
            return wire.invoke(self._methods[method], arguments, listener)
        except (CheckpointError, StoreError, TransferError) as error:
            if self._context.reserve.is_in_use:  # Drive's cache is on this disk too.
                raise type(error)(f"{error} {reserve.WARNING}") from None
            raise

    def _operate(self, id: str, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        def work(listener: Listener) -> object:
            try:
                return self._dispatch(method, arguments, listener)
            finally:
                self._write_report()

        return self._operations.join(id, work)

    def _hello(self) -> dict[str, object]:
        has_keeper = self._context.keeper.is_alive()
        return {"archive": str(archive()), "has_keeper": has_keeper, "protocol": PROTOCOL}

    def _end_cell(self, id: str, outcome: CellOutcome) -> CellOutcome:
        outcome = self._cells.end(id, outcome)
        if any(work.id == id for work in self._reported_work):
            self._write_report()  # Else a status that follows at once would show it running.
        return outcome

    def _check_ready(self, client: str) -> None:
        with self._context.gate.working(Activity("start", "transfer", "", client)):
            if self._context.storage:
                self._context.storage.require()

    def _set_drive_access(self, access: dict[str, Any], lifetime: float) -> None:
        from colab_persist_ext.checkpoints.drive_api import DriveAccess

        fresh = DriveAccess(**access, expires_at=time.time() + lifetime)
        fresh.write(self._context.layout.drive_access)

    def _report(self) -> Report:
        context, storage = self._context, self._context.storage
        state = storage.state() if storage else "unmounted"
        if storage and state == "broken":
            context.warnings["store"] = f"Checkpoints are not being saved. {storage.offline}"
        else:
            context.warnings.pop("store", None)
        heads = [project.head for project in self._projects.opened()] if storage else []
        self._reported_work = context.gate.activities()
        steps = tuple(map(str, self._projects.steps()))
        return Report(
            store=state,
            activities=self._reported_work,
            checkpoints=tuple(filter(None, heads)),
            checkpoint_seconds=self._timer.interval,
            release_in=self._watchdog.release_in(),
            warnings=context.current_warnings(),
            resources=self._resources,
            lacks_keeper=context.lacks_keeper,
            steps=steps or (("saving or restoring",) if context.gate.is_saving else ()),
            written_at=time.time(),
        )

    def _write_report(self) -> None:
        self._context.reserve.make_room(reserve.FOR_A_REPORT)
        with self._report_lock, suppress(OSError):
            write_atomically(self._context.layout.status, wire.dumps(self._report()))

    def _measure(self) -> None:
        self._resources = resources.measure(self._context.layout.content)


def _every(seconds: float, *tasks: Callable[[], None]) -> None:
    while True:
        time.sleep(seconds)
        for task in tasks:
            try:
                task()
            except Exception:
                traceback.print_exc()


@dataclass
class _Operation:
    done: threading.Event = field(default_factory=threading.Event)
    reply: dict[str, Any] = field(default_factory=dict)
    progress: Progress | None = None


class RelayedCalls:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._operations: dict[str, _Operation] = {}

    def join(self, id: str, work: Callable[[Listener], object]) -> dict[str, Any]:
        """The reply of operation `id` if it is ready within a turn, else its progress."""
        with self._lock:
            if id not in self._operations:
                finished = [key for key, old in self._operations.items() if old.done.is_set()]
                for key in finished[:-_REMEMBERED]:
                    del self._operations[key]
                self._operations[id] = _Operation()
                arguments = (self._operations[id], work)
                threading.Thread(target=_perform, args=arguments, daemon=True).start()
            operation = self._operations[id]
        done = operation.done.wait(_TURN_SECONDS)
        return {"progress": operation.progress, "reply": operation.reply if done else None}


def _perform(operation: _Operation, work: Callable[[Listener], object]) -> None:
    def listen(event: Event) -> None:
        if isinstance(event, Progress):
            operation.progress = event

    try:
        operation.reply = {"result": work(listen)}
    except Exception as error:
        operation.reply = {"error": wire.encode_error(error)}
    operation.done.set()
