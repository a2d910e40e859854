"""Puts the supervisor together, and says who answers each call."""

import logging
import mmap
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from colab_persist_ext.base import waits
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.errors import CheckpointError, ColabPersistError, StoreError, TransferError
from colab_persist_ext.events import Event, Listener, Progress, StageEnded, ignore
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.layout import Layout, archive
from colab_persist_ext.protocol.records import CellOutcome, DriveToken, Greeting, Turn
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.protocol.wire import Router
from colab_persist_ext.stores import storage_type
from colab_persist_ext.stores.base import Reach
from colab_persist_ext.vm.link import LinkServer
from colab_persist_ext.vm.supervisor import reserve
from colab_persist_ext.vm.supervisor.cells import Cells
from colab_persist_ext.vm.supervisor.chores import Chores
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.jobs.jobs import Jobs
from colab_persist_ext.vm.supervisor.jobs.queues import Queues
from colab_persist_ext.vm.supervisor.jobs.stop_after import StopAfter
from colab_persist_ext.vm.supervisor.keeper import Keeper
from colab_persist_ext.vm.supervisor.lasting_secrets import LastingSecrets
from colab_persist_ext.vm.supervisor.news import News
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.report import Reporter
from colab_persist_ext.vm.supervisor.reserve import Reserve
from colab_persist_ext.vm.supervisor.saving.bucket_keys import Keyholder
from colab_persist_ext.vm.supervisor.saving.remounting import Remounter
from colab_persist_ext.vm.supervisor.saving.room import Room
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.saving.timer import TICK_SECONDS, Timer
from colab_persist_ext.vm.supervisor.streams.exchanges import Exchanges
from colab_persist_ext.vm.supervisor.streams.shards import ShardServer
from colab_persist_ext.vm.supervisor.transfers import Transfers
from colab_persist_ext.vm.supervisor.warnings import Warnings
from colab_persist_ext.vm.supervisor.watchdog import Watchdog

if TYPE_CHECKING:
    from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess

_TURN_SECONDS = 0.2  # All clients share the control kernel, so no call holds it for longer.
_REMEMBERED_CALLS = 64
_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, layout: Layout, memory: mmap.mmap) -> None:
        self._layout = layout
        terms, secrets = Terms(layout.setup), LastingSecrets(memory)
        location = terms.setup.store_location
        keyholder = Keyholder(layout, location or "", secrets)
        reach = Reach(self._drive_access, layout.drive, keyholder.keys)
        self._storage = storage = storage_type(location)(location or "", reach)
        self._reserve = room = Reserve(layout.home)
        self._gate = gate = Gate(layout.home / "sealed")
        self._keeper = keeper = Keeper(layout.home / "keeper.json")
        self._installs = installs = Installs(layout, terms.setup)
        warnings, stop_after = Warnings(secrets), StopAfter(gate, storage)
        self._news = news = News(layout, terms, secrets, gate, warnings)
        projects = Projects(layout, terms, storage, secrets, gate, keeper, installs, warnings)
        space = Room(terms, storage, warnings, projects)
        saver = Saver(
            layout.drive, storage, secrets, gate, keeper, room, warnings, projects, installs, space
        )
        self._chores = chores = Chores()
        timer = Timer(
            terms, storage, gate, keeper, warnings, chores, projects, installs, saver, space
        )
        transfers = Transfers(layout.blobs, storage, gate, projects)
        self._cells = cells = Cells(layout, gate, secrets, warnings, projects, transfers, news)
        exchanges = Exchanges(secrets, gate, projects)
        queues = Queues(gate, chores, projects, cells, saver)
        jobs = Jobs(
            layout.jobs,
            storage,
            secrets,
            gate,
            keeper,
            warnings,
            projects,
            cells,
            queues,
            saver,
            timer,
            stop_after,
            exchanges,
            news,
        )
        watchdog = Watchdog(terms, gate, warnings, saver, jobs, stop_after, news)
        self._reporter = reporter = Reporter(
            layout, terms, storage, gate, keeper, room, warnings, projects, jobs, timer, watchdog
        )
        self._relayed = RelayedCalls()
        chores.every(0.25, cells.tick)
        chores.every(0.25, exchanges.tick)
        chores.every(TICK_SECONDS, timer.tick)
        chores.every(0.5, watchdog.tick)
        chores.every(1, transfers.tick)
        chores.every(1, news.tick)
        chores.every(1, Remounter(layout.home, storage).tick)
        chores.every(1, reporter.write)
        chores.every(5, reporter.measure)

        self._router = router = Router()
        router.add(calls.Hello, self._greet)
        router.add(calls.Operate, self._operate)
        router.add(calls.WatchOperation, self._relayed.watch)
        router.add(calls.WriteReport, reporter.write)
        router.add(calls.EnlistKeeper, keeper.enlist)
        router.add(calls.WaitForRest, keeper.wait_for_rest)
        router.add(calls.RegisterKernel, projects.register_kernel)
        router.add(calls.BeginCell, queues.begin_cell)
        router.add(calls.EndCell, self._end_cell)
        router.add(calls.NoteCapture, projects.note_capture)
        router.add(calls.ExchangeFrames, exchanges.exchange)
        router.add(calls.NoteEnvironment, projects.note_environment)
        router.add(calls.AddSecrets, secrets.add)
        router.add(calls.Configure, terms.configure)
        router.add(calls.SetDriveAccess, self._set_drive_access)
        router.add_long(calls.SetBucketKeys, keyholder.accept)
        router.add(calls.SetNotifyAddress, news.set_address)
        router.add(calls.ExpectRetry, news.expect_retry)
        router.add(calls.CheckReady, self._check_ready)
        router.add(calls.CheckIdle, lambda action: gate.refuse_if_busy(action))
        router.add(calls.WaitForSave, gate.wait_until_open)
        router.add_long(calls.Save, saver.save)
        router.add_long(calls.Seal, news.before_release()(saver.seal))
        router.add_long(calls.SaveBeforeWork, saver.save_before_work)
        router.add(calls.Flush, saver.flush)
        router.add(calls.Leave, stop_after.leave)
        router.add(calls.JudgeStop, stop_after.judge)
        router.add_long(calls.Prepare, projects.prepare)
        router.add_long(calls.Restore, saver.restore)
        router.add_long(calls.ListCheckpoints, projects.history)
        router.add(calls.CheckKernel, installs.check_kernel)
        router.add_long(calls.LoadVariables, projects.load_variables)
        router.add(calls.EditSetup, projects.edit_setup)
        router.add_long(calls.RunSetup, projects.run_setup)
        router.add(calls.InterruptVariables, lambda: projects.interrupt_variables())
        router.add_long(calls.RestartKernel, projects.dismiss_kernel)
        router.add(calls.SettleCell, cells.settle)
        router.add(calls.InterruptCell, cells.interrupt)
        router.add(calls.QueueCells, queues.hand_over)
        router.add(calls.ClaimCell, queues.claim)
        router.add(calls.DropQueue, queues.drop)
        router.add(calls.WaitForQueue, gate.wait_for_queue)
        router.add(calls.ReadJournal, cells.journal)
        router.add(calls.Introspect, cells.introspect)
        router.add(calls.StartJob, jobs.start)
        router.add(calls.LookAtJob, jobs.look)
        router.add(calls.StopJob, jobs.stop)
        router.add(calls.FinishedTrials, jobs.finished_trials)
        router.add(calls.StoredJob, projects.stored_job)
        router.add(calls.ScanFiles, transfers.scan)
        router.add(calls.LookUpFiles, transfers.look_up)
        router.add(calls.ChunkFiles, transfers.chunk)
        router.add(calls.ReadFiles, transfers.read)
        router.add(calls.WriteFiles, transfers.write)
        router.add(calls.ListObjects, transfers.list_objects)
        router.add(calls.ListFolders, transfers.list_folders)
        router.add(calls.WriteObject, transfers.write_object)
        router.add(calls.CopyObject, transfers.copy_object)
        router.add(calls.DeleteObject, transfers.delete_object)
        router.add(calls.ReadObject, transfers.read_object)
        router.add(calls.MissingBlobs, transfers.missing)
        router.add(calls.JoinBlobs, transfers.join)
        router.add(calls.ReadBlob, transfers.part)
        router.add(calls.DropBlobs, transfers.drop)
        router.add(calls.EndTransfer, transfers.end)
        reporter.write()

    def serve(self, server: LinkServer) -> None:
        _log.info("The supervisor has started")
        for task in (self._installs.install_libraries, self._keeper.run):
            threading.Thread(target=task, daemon=True).start()
        if self._storage.needs_keys:
            shards = ShardServer(self._layout.shard_server, self._storage)
            threading.Thread(target=shards.serve_forever, args=(3600,), daemon=True).start()
        self._chores.start()
        server.serve(self.answer)

    def answer(self, method: str, arguments: dict[str, Any], listener: Listener = ignore) -> object:
        self._reserve.make_room(reserve.FOR_A_CALL)
        try:
            with waits.told_to(listener):
                return self._router.answer(method, arguments, listener)
        except ColabPersistError as error:
            needs_room = isinstance(error, CheckpointError | StoreError | TransferError)
            if needs_room and self._reserve.is_in_use:  # Drive's cache is on this disk too.
                raise type(error)(error, reserve.WARNING) from None
            raise

    def _operate(self, id: str, method: str, arguments: dict[str, Any]) -> Turn:
        def work(listener: Listener) -> object:
            try:
                return self.answer(method, arguments, listener)
            finally:
                self._reporter.write()

        return self._relayed.join(id, work)

    def _greet(self) -> Greeting:
        return Greeting(str(archive()), self._keeper.is_alive(), calls.VERSION)

    def _end_cell(self, id: str, outcome: CellOutcome) -> CellOutcome:
        outcome = self._cells.end(id, outcome)
        if any(work.id == id for work in self._reporter.reported_work):
            self._reporter.write()  # Else a status that follows at once would show it running.
        return outcome

    def _check_ready(self, client: str) -> None:
        with self._gate.working("start", "", client):
            self._storage.require()

    def _set_drive_access(self, access: DriveToken, lifetime: float) -> None:
        from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess

        fresh = DriveAccess(**vars(access), expires_at=time.time() + lifetime)
        fresh.write(self._layout.drive_access)

    def _drive_access(self) -> "DriveAccess":
        from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess

        return DriveAccess.read(self._layout.drive_access)


@dataclass
class _RelayedCall:
    """Only the thread that runs it changes it."""

    done: threading.Event = field(default_factory=threading.Event)
    reply: dict[str, Any] | None = None
    progress: Progress | None = None

    def run(self, work: Callable[[Listener], object]) -> None:
        self.reply = wire.reply_to(lambda: work(self._listen))
        self.done.set()

    def next_turn(self) -> Turn:
        self.done.wait(_TURN_SECONDS)
        return Turn(self.progress, self.reply)

    def _listen(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.progress = event
        elif isinstance(event, StageEnded):
            self.progress = None


class RelayedCalls:
    """Runs a client's calls in the background, once each, however often the client asks."""

    def __init__(self) -> None:
        self._lock = Lock()  # Owns the next.
        self._calls: dict[str, _RelayedCall] = {}

    def join(self, id: str, work: Callable[[Listener], object]) -> Turn:
        with self._lock:
            if id not in self._calls:
                finished = [key for key, old in self._calls.items() if old.reply]
                for key in finished[:-_REMEMBERED_CALLS]:
                    del self._calls[key]
                self._calls[id] = _RelayedCall()
                threading.Thread(target=self._calls[id].run, args=(work,), daemon=True).start()
            call = self._calls[id]
        return call.next_turn()

    def watch(self, id: str) -> Turn | None:
        return call.next_turn() if (call := self._calls.get(id)) else None
