"""Moves a runtime's projects to other hardware."""

from dataclasses import dataclass

from colab_persist_ext.advice import Remedy, remedy
from colab_persist_ext.errors import (
    CheckpointError,
    ConsentError,
    KernelStartError,
    ProviderError,
    ReleaseUnverifiedError,
)
from colab_persist_ext.events import Listener, notice, warning
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes, Target
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.providers.hardware import Hardware


@dataclass
class Switching:
    _ledger: Ledger
    _machines: Machines
    _runtimes: Runtimes
    _workspaces: Workspaces
    _stopping: Stopping

    def switch(self, name: str, hardware: Hardware, wait: float, listener: Listener) -> None:
        def start(sentence: str, wanted: Hardware) -> Remedy:
            return remedy(sentence, "start", hardware=wanted, runtime=name)

        old = self._ledger.running(name)
        if old and old.hardware in hardware.candidates[:1]:
            listener(notice("same_hardware", f"Runtime {name!r} already has {hardware}."))
        elif old:
            self._machines.check(hardware)
            if self._stopping.stop(name, False, listener).runtime_cleanup != "verified":
                raise ReleaseUnverifiedError(
                    f"Everything is saved, but the {old.hardware} runtime was not seen to be gone.",
                    start("Run {}, which retries its release first.", hardware),
                )

        def restore(runtime: Runtime) -> None:
            try:
                for project in old.projects if old else ():
                    self._workspaces.prepare(runtime, project, listener, kernel=True)
            except (KeyboardInterrupt, CheckpointError, KernelStartError):
                step = remedy("{} releases it.", "stop", runtime=name)
                listener(warning("still_up", f"Runtime {name!r} is up, on {hardware}.", step))
                raise

        try:
            self._runtimes.with_runtime(
                Target(name, hardware=hardware, start=True, wait=wait), restore, listener
            )
        except (ProviderError, ConsentError) as error:
            if old is None:
                raise
            raise type(error)(
                error, start("Nothing is lost: {} takes you back.", old.hardware)
            ) from None
