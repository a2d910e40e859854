"""What all parts of the supervisor share."""

import json
import mmap
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from colab_persist_ext.drafts import write_atomically
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Policy, Setup
from colab_persist_ext.vm.supervisor import reserve
from colab_persist_ext.vm.supervisor.admission import Gate, Keeper
from colab_persist_ext.vm.supervisor.lasting_secrets import LastingSecrets
from colab_persist_ext.vm.supervisor.storage import open_storage

_SLOW_FLUSH_INTERVALS = 10


class Context:
    def __init__(self, layout: Layout, memory: mmap.mmap) -> None:
        stored = json.loads(layout.setup.read_bytes())
        self._setup = wire.decode(Setup, stored["setup"])
        self._born: float = stored["born"]
        self.layout = layout
        self.reserve = reserve.Reserve(layout.home)
        self.storage = open_storage(self._setup, layout)
        self.gate = Gate(layout.home / "sealed")
        self.keeper = Keeper(layout.home / "keeper.json")
        self.secrets = LastingSecrets(memory)
        self.store_lock = threading.RLock()  # No flush may unmount Drive under a save or restore.
        self.warnings: dict[str, str] = {}  # By cause, for as long as the cause lasts.

    @property
    def policy(self) -> Policy:
        return self._setup.policy

    @property
    def uptime(self) -> float:
        return time.time() - self._born

    @property
    def lacks_keeper(self) -> bool:
        has_job = any(work.kind == "job" for work in self.gate.activities())
        return has_job and not self.keeper.is_alive()

    def configure(self, changes: dict[str, object]) -> None:
        policy = wire.decode(Policy, vars(self.policy) | changes)
        self._setup = replace(self._setup, policy=policy)
        write_atomically(self.layout.setup, wire.dumps({"setup": self._setup, "born": self._born}))

    def current_warnings(self) -> tuple[str, ...]:
        return tuple(self.secrets.mask([*self.warnings.values(), *self._risks()]))

    def _risks(self) -> Iterator[str]:
        policy, since = self.policy, self.gate.flushing_since
        if self.reserve.is_in_use:
            yield reserve.WARNING
        if policy.max_units and policy.hourly_rate is None and not policy.max_seconds:
            yield "Colab gave no rate for this runtime, so max_units cannot hold. Set max_seconds."
        if since and time.monotonic() > since + _SLOW_FLUSH_INTERVALS * policy.checkpoint_seconds:
            yield (
                "Drive is slow to take the last save, and the runtime stays up until it has. "
                "Check that Drive has room. %colab_get fetches files meanwhile."
            )
        if self.lacks_keeper:
            yield (
                "The kernel that shows Colab that a job runs is gone, so Colab may reclaim the "
                "runtime as idle. %colab_job ID --follow starts another."
            )
