"""Opens shells and forwards ports, on runtimes that are already running."""

from collections.abc import Sequence
from dataclasses import dataclass

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.states import State
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes, Target, not_running
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.results import Forward
from colab_persist_ext.manager.streams.bridge import Bridge, Stream
from colab_persist_ext.manager.streams.forwarding import PortServer
from colab_persist_ext.protocol.records import ShellRequest

_HANG_UP_SECONDS = 2


@dataclass
class Streams:
    _ledger: Ledger
    _machines: Machines
    _runtimes: Runtimes
    _workspaces: Workspaces

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.STREAMS)  # Owns the next two.
        self._bridges: dict[str, Bridge] = {}  # By the runtime's name.
        self._servers: dict[tuple[str, int], PortServer] = {}

    def forward(self, name: str, port: int) -> Forward:
        """It follows the name to later runtimes, and does not count as a user of any."""
        if not 0 < port < 65536:
            raise InvalidRequestError(f"{port} is not a port. Give a number from 1 to 65535.")

        def bridge() -> Bridge:
            allocation = self._ledger.running(name)
            if allocation is None or allocation.state != State.ACTIVE:
                raise not_running(name)
            return self._bridge(self._runtimes.reach(allocation))

        bridge()
        with self._lock:
            if (name, port) not in self._servers:
                self._servers[name, port] = PortServer(name, port, lambda: bridge().open(port=port))
            return self._servers[name, port].forward

    def stop_forwarding(self, name: str, port: int) -> bool:
        if server := self._servers.pop((name, port), None):
            server.stop()
        return server is not None

    def shell(
        self,
        target: Target,
        command: Sequence[str],
        terminal: str,
        size: tuple[int, ...],
        listener: Listener,
    ) -> Stream:
        def open_shell(runtime: Runtime) -> Stream:
            assert target.project is not None
            self._machines.require_paid_balance("a shell")
            self._workspaces.prepare(runtime, target.project, listener)
            request = ShellRequest(target.project, self._ledger.client, tuple(command), terminal)
            return self._bridge(runtime).open(shell=request, size=size)

        return self._runtimes.with_runtime(target, open_shell, listener)

    def close(self) -> None:
        for name, port in list(self._servers):
            self.stop_forwarding(name, port)
        for bridge in self._bridges.values():
            bridge.close(_HANG_UP_SECONDS)

    def _bridge(self, runtime: Runtime) -> Bridge:
        with self._lock:
            known = self._bridges.get(runtime.allocation.name)
            if known is None or known.runtime is not runtime:
                known = self._bridges[runtime.allocation.name] = Bridge(runtime)
            return known
