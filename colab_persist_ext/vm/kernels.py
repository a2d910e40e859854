"""The supervisor's own way into a kernel, which needs neither the server nor a client."""

import json
import os
import queue
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from colab_persist_ext.base.processes import ProcessId
from colab_persist_ext.errors import KernelCrashedError
from colab_persist_ext.protocol import envelopes, wire
from colab_persist_ext.protocol.layout import archive
from colab_persist_ext.protocol.records import CellRequest, KernelAddress
from colab_persist_ext.protocol.wire import KernelRequest

R = TypeVar("R")
_POLL_SECONDS = 0.25
WAKE_SIGNAL = signal.SIGURG  # Ignored by default, so a late one does no harm.


def own_address() -> KernelAddress:
    from ipykernel.connect import get_connection_file

    return KernelAddress(get_connection_file(), ProcessId.of(os.getpid()))


class Kernel(KernelAddress):
    @classmethod
    def recorded_in(cls, file: Path) -> Self | None:
        return wire.decode(cls, json.loads(file.read_bytes())) if file.exists() else None

    def is_alive(self) -> bool:
        return self.process.is_alive()

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def nudge(self, number: int) -> None:
        """Signal the kernel alone, and spare the processes that its cells have started."""
        if self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def call(self, request: KernelRequest[R], waiting: Callable[[], None] = lambda: None) -> R:
        """`waiting` may raise to give up."""
        expressions = {"call": request.expression(str(archive()))}
        reply = self._execute({"code": "", "user_expressions": expressions}, waiting)
        answer = reply.get("user_expressions", {}).get("call", {})
        if answer.get("status") != "ok":
            raise KernelCrashedError(f"the kernel failed with {answer.get('ename', 'no answer')}")
        return request.read(json.loads(answer["data"]["text/plain"]))

    def run_cell(self, request: CellRequest, waiting: Callable[[], None]) -> None:
        """The agent tells the supervisor how it ended."""
        self._execute({"code": envelopes.cell_code(request)}, waiting)

    def wait_until_free(self) -> None:
        self._execute({"code": ""}, lambda: None)

    def introspect(
        self, kind: str, content: dict[str, Any], seconds: float
    ) -> dict[str, Any] | None:
        """A kernel serves its control channel on a thread of its own, also during a cell."""
        with self._client() as client, suppress(queue.Empty):
            client.control_channel.send(client.session.msg(f"{kind}_request", content))
            return dict(client.get_control_msg(timeout=seconds)["content"])
        return None

    def _execute(self, content: dict[str, Any], waiting: Callable[[], None]) -> dict[str, Any]:
        with self._client() as client:
            content |= {"silent": True, "allow_stdin": False, "stop_on_error": False}
            client.shell_channel.send(client.session.msg("execute_request", content))
            while self.is_alive():
                with suppress(queue.Empty):
                    return dict(client.get_shell_msg(timeout=_POLL_SECONDS)["content"])
                waiting()
        raise KernelCrashedError("the kernel died")

    @contextmanager
    def _client(self) -> Iterator[Any]:
        from jupyter_client.blocking.client import BlockingKernelClient

        client = BlockingKernelClient(connection_file=self.connection_file)
        try:
            client.load_connection_file()
        except OSError as error:
            raise KernelCrashedError("the kernel is gone") from error
        try:
            yield client
        finally:
            client.shell_channel.stop()
            client.control_channel.stop()
            client.context.destroy(linger=0)

    def _signal(self, number: int) -> None:
        if not self.is_alive():
            return
        with suppress(ProcessLookupError):
            pid = self.process.pid
            # A kernel leads its own group, so this reaches a running `!command` as well.
            (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, number)
