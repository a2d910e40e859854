"""This client's connection to one runtime."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from typing import TypeVar

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import (
    ColabPersistError,
    ConsentError,
    InvalidRequestError,
    ProviderError,
    SignInError,
    StoreError,
)
from colab_persist_ext.events import (
    Event,
    Listener,
    Notice,
    Output,
    StageEnded,
    ignore,
    notice,
)
from colab_persist_ext.jupyter.abilities import Abilities
from colab_persist_ext.jupyter.channel import KernelChannel
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.jupyter.server import PATIENCE_SECONDS, JupyterServer
from colab_persist_ext.manager.connection.access import Locator, MachineAccess
from colab_persist_ext.manager.connection.control import Control
from colab_persist_ext.manager.connection.drive import DriveLink
from colab_persist_ext.manager.connection.presence import Presence
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger.notifier import alarm_key
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.manager.ledger.states import State
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import FileEntry, Policy, Preparation, Report, Setup
from colab_persist_ext.protocol.wire import (
    QueueAheadError,
    SavingError,
    StoreOfflineError,
    UnpreparedError,
)
from colab_persist_ext.providers.base import Machine
from colab_persist_ext.stores import NAMED

T = TypeVar("T")
_MENDS = 4


class Runtime:
    """Its dictionaries are caches. A stale entry costs a refusal, which `retry` mends."""

    def __init__(
        self,
        settings: Settings,
        machines: Locator,
        stores: Stores,
        allocation: Allocation,
        machine: Machine | None,
    ) -> None:
        self.allocation = allocation
        self._access = MachineAccess(machines, allocation, machine)
        abilities = Abilities(allocation.abilities, partial(machines.note_ability, allocation))
        self.server = JupyterServer(self._access, abilities)
        self.control = Control(allocation.name, self.server, self._on_stray, self.note_work)
        self._presence = Presence(self.server, self.control, self.kernel, self._ping)
        self.drive = DriveLink(settings, machines, stores, allocation, self.control)
        self.prepared: dict[str, Preparation] = {}
        self.sources: dict[str, dict[str, FileEntry]] = {}  # What --source last sent, by project.
        self.inputs: dict[str, dict[str, str]] = {}  # The blobs that -i last sent, by project.
        self.secrets: dict[str, dict[str, str]] = {}  # What each project's new kernels get.
        self.comms: dict[KernelChannel, Listener] = {}  # Who hears from widgets between cells.
        self.watchers: dict[KernelChannel, Listener] = {}  # Who follows each running cell.
        self.predecessor: Allocation | None = None  # The lost runtime that this one replaces.
        self._settings, self._machines = settings, machines
        self._kernels: dict[str, KernelChannel] = {}
        self._policy: Policy | None = None
        self._notify = ""  # The address that we last sent. With none, another client's stands.
        self._warned: set[str] = set()
        # Owns `_policy` and `_notify`.
        self._booting = Lock(Rank.BOOT, purpose="the runtime to be set up")

    @property
    def has_ended(self) -> bool:
        return self._access.has_ended

    def boot(self, kernel_for: str | None = None) -> None:
        """Reach the supervisor, and pass on the settings that have changed since we last did."""
        wanted = self._settings._policy
        with self._booting:
            if self._policy is None:
                self._first_boot(wanted, kernel_for)
            if self._policy != wanted:
                known = asdict(self._policy or Policy())
                changes = {
                    key: value for key, value in asdict(wanted).items() if value != known[key]
                }
                self.control.call(calls.Configure(changes))
                self._machines.note_limits(self.allocation, changes)
                self._policy = wanted
            self.drive.offer_keys()
            if (address := self._settings.notify or "") != self._notify:
                with logged(InvalidRequestError):  # An earlier release sends no messages.
                    self.control.call(calls.SetNotifyAddress(address, alarm_key(self.allocation)))
                self._notify = address

    def kernel(self, project: str) -> KernelChannel:
        fresh = KernelChannel(
            self.server, f"content/colab-persist-kernel-{project}", self._on_stray
        )
        known = self._kernels.setdefault(project, fresh)
        if known.is_retired:
            self._kernels[project] = known = fresh
        return known

    def note_work(self) -> None:
        """Call when long work has begun there, so that Colab sees a client meanwhile."""
        if not self._machines.provider.runs_here:
            self._presence.begin()

    def retry(self, work: Callable[[], T], listener: Listener, project: str = "") -> T:
        """Do `work`, mending whatever makes the runtime turn it away before it has begun."""
        mends, no_store = 0, None
        while True:
            try:
                return work()
            except SavingError:
                with self.control.interrupting_variables(listener):
                    self.control.call(calls.WaitForSave(project))
            except QueueAheadError:
                self.control.call(calls.WaitForQueue(project))
            except (StoreOfflineError, UnpreparedError) as error:
                if (mends := mends + 1) > _MENDS:
                    raise ColabPersistError(
                        error, remedy("Try again, or see {}.", "status")
                    ) from None
                if isinstance(error, StoreOfflineError):
                    if no_store:
                        raise no_store from None
                    try:
                        self.drive.open(listener)
                    except StoreError as failure:  # Work that needs no store is now let in.
                        no_store = failure
                    listener(StageEnded("provision"))
                else:
                    self.prepared.clear()
                    self.sources.clear()
                    self.inputs.clear()

    def watch(self, listener: Listener, patience: float = PATIENCE_SECONDS) -> Report:
        """During long work: pass on the supervisor's warnings, and mend what has died."""
        report = self.control.report(patience)
        if report.activities:
            self.note_work()
        if report.lacks_keeper:
            self.control.ensure_keeper()
            report = self.control.report(patience)
        self.warn(report.warnings, listener)
        if report.store == "broken":
            with logged(StoreError, ConsentError, ProviderError, SignInError):
                self.drive.open(ignore, wait_for_consent=False)
                listener(notice("store_back", "Drive is back, and checkpoints go on."))
        return report

    def warn(self, warnings: tuple[str, ...], listener: Listener) -> None:
        """Say each warning once for as long as it lasts."""
        for text in warnings:
            if text not in self._warned:
                listener(Notice(text, warning=True))
        self._warned = set(warnings)

    def close(self, lost: bool = False) -> None:
        """Close for good. Calls that other threads are making end too, rather than reconnect."""
        self._access.end(lost)
        self.drive.close()
        self._presence.close()
        self.control.close()
        for channel in list(self._kernels.values()):
            channel.close()
        self.server.close()

    def _first_boot(self, wanted: Policy, kernel_for: str | None) -> None:
        allocation, storage = self.allocation, self.allocation.storage
        rate = allocation.hourly_rate if self._machines.provider.bills else 0
        setup = Setup(
            store=storage.kind,
            folder=None if allocation.store in NAMED else allocation.store,
            policy=replace(allocation.policy or wanted, hourly_rate=rate),
            age=time.time() - allocation.requested_at,
            image=self._settings.runtime_version,
            owns_system=not self._machines.provider.runs_here,
        )
        is_new = allocation.state == State.GRANTED
        pool = ThreadPoolExecutor(2)
        if is_new:
            pool.submit(self.drive.authorize_early)
        if kernel_for:
            pool.submit(self.kernel(kernel_for).connect)
        pool.shutdown(wait=False)
        is_first = self.control.boot(setup)
        if storage.needs_token and not is_new:
            self.drive.open(ignore)
        # A client that merely has the defaults must not undo another client's limits.
        # Nor may the watcher, whose settings are as old as the job.
        has_them = is_first and allocation.policy in (None, wanted)
        self._policy = wanted if has_them or self._settings._is_the_watchers else Policy()

    def _ping(self) -> None:
        self._machines.provider.keep_alive(self._access.current().endpoint)

    def _on_stray(self, channel: KernelChannel, message: Message) -> None:
        if "colab_msg_id" in message.metadata:
            asked = channel, message, self.watchers.get(channel)
            threading.Thread(target=self.drive.answer, args=asked, daemon=True).start()
        elif message.kind.startswith("comm_"):
            self.comms.get(channel, ignore)(as_output(message))


def as_output(message: Message) -> Event:
    return Output(message.kind, message.content, tuple(map(bytes, message.buffers)))
