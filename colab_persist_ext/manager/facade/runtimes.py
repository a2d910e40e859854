"""The manager's calls about runtimes and the account."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.notifications import Endpoint, Note
from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError, RuntimeBusyError
from colab_persist_ext.events import Listener, ignore
from colab_persist_ext.manager.arguments import (
    StrPath,
    as_hardware,
    check_name,
    check_positive,
    local_path,
)
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.facade.wiring import Wiring, narrated
from colab_persist_ext.manager.ledger import tries
from colab_persist_ext.manager.ledger.spending import tally
from colab_persist_ext.manager.ledger.states import LIVE
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.results import Forward, Session, Spending, Status, StopResult
from colab_persist_ext.manager.streams.bridge import Stream
from colab_persist_ext.protocol import calls
from colab_persist_ext.providers.base import SignIn, Usage
from colab_persist_ext.providers.hardware import Hardware


@narrated
class RuntimeCalls(Wiring):
    def start(
        self,
        hardware: Hardware | str | None = None,
        *,
        project: str | None = None,
        runtime: str = "default",
        wait: float = 0,
        listener: Listener = ignore,
    ) -> Hardware:
        """Start or reuse a runtime, with its store ready. Returns the hardware that it has.

        With no `hardware`, a new one gets what `project` was last used on.
        """
        parts = self._for_work(listener)

        def ready(started: Runtime) -> Hardware:
            parts.ledger.join(started.allocation)
            started.control.call(calls.CheckReady(parts.ledger.client))
            return started.allocation.hardware

        target = self._target(runtime, project, hardware, True, wait=wait)
        target = replace(target, project=None, hardware_of=target.project)
        return parts.runtimes.with_runtime(target, ready, listener)

    def switch(
        self,
        hardware: Hardware | str,
        *,
        runtime: str = "default",
        wait: float = 0,
        listener: Listener = ignore,
    ) -> None:
        """Save, release, start other hardware, and restore the same projects there."""
        parts = self._for_work(listener)
        with parts.visitors.affected_by(
            f"moved runtime {runtime!r} to {hardware}", runtime, None, listener
        ):
            parts.switching.switch(
                check_name("runtime", runtime), as_hardware(hardware), wait, listener
            )

    def mount(self, *, runtime: str = "default", listener: Listener = ignore) -> str | None:
        """Make a running runtime's store ready, with consent if need be. Returns that store."""
        parts = self._for_rescue(listener)

        def ready(running: Runtime) -> str | None:
            running.control.call(calls.CheckReady(parts.ledger.client))
            return running.allocation.store

        return parts.runtimes.with_runtime(Target(check_name("runtime", runtime)), ready, listener)

    def granted(self, *, runtime: str = "default") -> Hardware | None:
        """The hardware of a runtime that is on record, even if it is still being set up."""
        allocation = self._parts.ledger.running(runtime)
        return allocation.hardware if allocation else None

    def restart(
        self,
        *,
        project: str | None = None,
        runtime: str = "default",
        fresh: bool = False,
        save_first: bool = False,
        listener: Listener = ignore,
    ) -> None:
        """Give a project a new kernel, with its variables unless `fresh`. Its files stay.

        `save_first` makes a checkpoint that can undo this, and tells `listener` which it is.
        """
        parts, name = self._for_work(listener), self._project(project)
        parts.replay.forget(name)
        deed = f"restarted the kernel of {name!r}{' without its variables' * fresh}"
        with parts.visitors.affected_by(deed, runtime, name, listener):
            parts.runtimes.with_runtime(
                self._target(runtime, name),
                lambda running: parts.workspaces.restart(
                    running, name, fresh, save_first, listener
                ),
                listener,
            )

    def save(
        self, message: str = "", *, runtime: str = "default", listener: Listener = ignore
    ) -> tuple[Checkpoint, ...]:
        """Make a durable checkpoint of every project on a runtime."""
        stopping = self._for_rescue(listener).stopping
        return stopping.save(check_name("runtime", runtime), message, listener)

    def stop(
        self, *, runtime: str = "default", discard: bool = False, listener: Listener = ignore
    ) -> StopResult:
        """Save, release, and look for proof. A failed save raises, and leaves the runtime up."""
        parts, name = self._for_rescue(listener, revives=False), check_name("runtime", runtime)
        deed = f"{'discarded' if discard else 'saved and stopped'} runtime {name!r}"
        with parts.visitors.affected_by(deed, name, None, listener):
            called_off = tries.call_off_on(parts.ledger, name)
            try:
                return parts.stopping.stop(name, discard, listener)
            except RuntimeBusyError:  # The work goes on, and so do its retries.
                for row in called_off:
                    parts.ledger.update(row, retries=row.retries, is_called_off=row.is_called_off)
                raise

    def leave(self, *, runtime: str = "default") -> None:
        """Have the runtime save and release itself when its work ends, unless others use it."""
        self._parts.stopping.leave(check_name("runtime", runtime))

    def recover(self, *, listener: Listener = ignore) -> tuple[str, ...]:
        """Release what dead clients left empty. Returns the jobs that have a runtime to stop."""
        self.status()
        self._parts.machines.release_unclaimed(listener)
        return tuple(row.id for row in self._parts.jobs.recent() if row.stop_after)

    def status(self, *, project: str | None = None, listener: Listener = ignore) -> Status:
        """Our runtimes and jobs. It also finishes any release that a crash left open."""
        self._parts.handover.revive()
        overview = self._parts.overview
        name = check_name("project", self.project if project is None else project)
        status = overview.status(name, listener)
        return replace(
            status,
            warnings=(
                *status.warnings,
                *self._strays,
                *self._fault_warnings(),
                *self._parts.budget.warnings(),
            ),
        )

    def glance(self, earlier: Status, *, project: str | None = None) -> Status:
        """Bring a status up to date from the runtimes' reports. It is cheap enough to poll."""
        return self._parts.overview.glance(earlier, self.project if project is None else project)

    def sessions(self, *, listener: Listener = ignore) -> tuple[Session, ...]:
        """All the account's machines, ours or not."""
        return self._for_rescue(listener).overview.sessions(listener)

    def forward(self, port: int, *, runtime: str = "default") -> Forward:
        """Serve a port of a running runtime on a loopback port here, until the manager closes."""
        return self._parts.streams.forward(check_name("runtime", runtime), port)

    def stop_forwarding(self, port: int, *, runtime: str = "default") -> bool:
        """Stop serving a port. Returns False if it was not being served."""
        return self._parts.streams.stop_forwarding(runtime, port)

    def shell(
        self,
        command: Sequence[str] = (),
        *,
        terminal: str = "",
        size: tuple[int, int] = (80, 24),
        project: str | None = None,
        runtime: str = "default",
        listener: Listener = ignore,
    ) -> Stream:
        """Start a command, or else bash, in the workspace on a running runtime.

        With `terminal`, such as "xterm", it gets a terminal of that type. Otherwise it gets pipes.
        """
        if isinstance(command, str) or any("\0" in word for word in command):
            raise InvalidRequestError("A command is a list of words, such as ['ls', '-l'].")
        streams = self._for_work(listener).streams
        return streams.shell(self._target(runtime, project), command, terminal, size, listener)

    def send_test_message(self) -> None:
        """Send a message to the `notify` address, and raise unless its server has taken it."""
        self._for_rescue(ignore, "notify")
        if not self.notify:
            raise InvalidRequestError("notify is not set. Set it to an ntfy topic or a webhook.")
        Endpoint(self.notify).send(Note("test", "", "test", "Messages about long work come here."))

    def usage(self) -> Usage:
        return self._parts.machines.provider.usage()

    def spending(self, seconds: float = 7 * 86400) -> Spending:
        """Time and units over the last `seconds`, by day, project and hardware."""
        check_positive("The time to look back", seconds)
        parts, since = self._parts, max(time.time() - seconds, 86400)
        for allocation in parts.ledger.allocations(LIVE):  # So that a lost one stops counting.
            with logged(ColabPersistError):
                parts.machines.locate(allocation)
        rows = tally(parts.ledger, since, parts.machines.provider.bills)
        return Spending(since, rows, parts.budget.spent(), self.budget_units)

    def sign_in(self) -> SignIn:
        """Whether credentials exist, and whether Google accepts them."""
        return self._parts.machines.provider.sign_in()

    def login(
        self,
        *,
        show: Callable[[str], None],
        ask: Callable[[str], str],
        client_file: StrPath | None = None,
    ) -> None:
        """Run Google's own sign-in. `show` gets its lines, and `ask` its prompt for a code."""
        from colab_persist_ext.providers.colab.login import login

        file = local_path(client_file) if client_file else None
        login(self._parts.ledger.home, show=show, ask=ask, client_file=file)
