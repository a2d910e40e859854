"""Calls into a runtime's shipped code, and through it to the supervisor."""

import functools
import hashlib
import io
import json
import queue
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from colab_persist_ext.errors import ColabPersistError, RuntimeUnreachableError
from colab_persist_ext.events import Listener, Notice, Progress, ignore
from colab_persist_ext.jupyter.channel import Break, KernelChannel
from colab_persist_ext.jupyter.messages import Message, execute_request
from colab_persist_ext.jupyter.server import PATIENCE_SECONDS, JupyterServer
from colab_persist_ext.protocol import layout, wire
from colab_persist_ext.protocol.records import Report, Setup

_PACKAGE = Path(__file__).parents[2]
_SHIPPED = ("vm", "protocol", "datasets", "checkpoints")  # And the modules beside them.
_ATTEMPTS = 8


class Control:
    """Every call here is safe to repeat, so a dropped socket or a restarted kernel is retried."""

    def __init__(
        self, server: JupyterServer, on_stray: Callable[[KernelChannel, Message], None]
    ) -> None:
        self._server = server
        self.channel = KernelChannel(server, "content/colab-persist-control", on_stray)
        self._keeper = KernelChannel(server, "content/colab-persist-keeper", on_stray)
        self._archive, _ = build_archive()
        self._enlisting: threading.Thread | None = None
        self._kernel_module = ""
        self.python = (0, 0)
        self.is_first_release = False  # A runtime keeps the code that it started with.

    def boot(self, setup: Setup) -> bool:
        """Ship our code and start the supervisor. False if an earlier client's setup stands."""
        with ThreadPoolExecutor(1) as pool:
            shipped = pool.submit(self._ship)
            self.channel.start_for(self.channel.connect)
            shipped.result()
        hello = self.evaluate(self.channel, "control", "boot", setup=setup)
        self._archive, self.python = hello["archive"], tuple(hello["python"])
        self.is_first_release = "protocol" not in hello
        self._kernel_module = hello.get("kernel_module", "")
        if not hello["has_keeper"]:
            self._enlisting = threading.Thread(target=self._enlist_keeper, daemon=True)
            self._enlisting.start()  # In the background, since no cell waits for it.
        return bool(hello.get("is_first"))

    def check_kernels_start(self) -> None:
        if not self.is_first_release:
            self.call("check_kernel", module=self._kernel_module)

    @contextmanager
    def interrupting_variables(self, listener: Listener) -> Iterator[None]:
        """Around a wait for variables to be saved or loaded, which one of them can drag out."""
        try:
            yield
        except KeyboardInterrupt:
            if not self.is_first_release:
                with suppress(ColabPersistError):
                    for step in self.call("interrupt_variables"):
                        listener(Notice(f"Interrupted {step}.", warning=True))
            raise

    def ensure_keeper(self) -> None:
        """Before a job, which Colab would take for idleness without a busy kernel."""
        if self._enlisting:
            self._enlisting.join()
        if not self.call("hello")["has_keeper"]:
            self._enlist_keeper()

    def call(self, method: str, listener: Listener = ignore, /, **arguments: object) -> Any:
        id, shown = uuid.uuid4().hex, None
        while True:
            turn = self.evaluate(
                self.channel, "control", "relay", id=id, method=method, arguments=arguments
            )
            if turn["progress"] not in (None, shown):
                shown = turn["progress"]
                listener(wire.decode(Progress, shown))
            if turn["reply"] is not None:
                return wire.unwrap(turn["reply"])

    def report(self, patience: float = PATIENCE_SECONDS) -> Report:
        return wire.decode(
            Report, json.loads(self._server.read(f"content/{layout.STATUS}", patience))
        )

    def evaluate(
        self,
        channel: KernelChannel,
        module: str,
        function: str,
        patience: float = PATIENCE_SECONDS,
        /,
        **arguments: object,
    ) -> Any:
        expression = wire.call_expression(self._archive, module, function, **arguments)
        for _ in range(_ATTEMPTS):
            channel.connect()
            request = execute_request("", silent=True, user_expressions={"call": expression})
            if (reply := _await_reply(channel, request, patience)) is None:
                continue
            answer = reply.get("user_expressions", {}).get("call", reply)
            if answer["status"] == "ok":
                return wire.unwrap(json.loads(answer["data"]["text/plain"]))
            if answer["status"] == "error":
                raise RuntimeUnreachableError(
                    f"Our code failed on the runtime ({answer['ename']}: {answer['evalue']}). "
                    "Try again. Left idle, the runtime saves and releases itself."
                )
        raise RuntimeUnreachableError(
            "The connection to the runtime keeps breaking. Check your network and try again."
        )

    def pause(self, seconds: float) -> None:
        """Sleep, unless the runtime is lost or the manager is closed."""
        self._server.access.pause(seconds)

    def close(self) -> None:
        self.channel.close()
        self._keeper.close()

    def _enlist_keeper(self) -> None:
        with suppress(ColabPersistError):
            self.evaluate(self._keeper, "control", "enlist")
        self._keeper.close()

    def _ship(self) -> None:
        name, data = build_archive()
        if self._server.file_sizes("content").get(name) != len(data):
            self._server.upload(f"content/{name}", data)


def _await_reply(
    channel: KernelChannel, request: Message, patience: float
) -> dict[str, Any] | None:
    asked_at = time.monotonic()
    with channel.request(request) as inbox:
        while time.monotonic() < max(asked_at, channel.moved_at) + patience:
            with suppress(queue.Empty):
                message = inbox.get(timeout=1)  # On Windows, only a timed wait sees Ctrl-C.
                if isinstance(message, Break):
                    return None
                if message.kind == "execute_reply":
                    return message.content
    raise RuntimeUnreachableError(
        f"A remote kernel gave no answer in {patience:g} s. See %colab_status, and try again."
    )


@functools.cache
def build_archive() -> tuple[str, bytes]:
    """Its name, which follows from its contents, and its bytes."""
    members = {
        "colab_persist/__init__.py": b"",
        "colab_persist/datasets.py": (_PACKAGE / "vm" / "datasets_alias.py").read_bytes(),
    }
    for file in sorted(_PACKAGE.rglob("*.py")):
        if file.parent == _PACKAGE or file.relative_to(_PACKAGE).parts[0] in _SHIPPED:
            members[file.relative_to(_PACKAGE.parent).as_posix()] = file.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        for name, source in members.items():
            bundle.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    return f"colab-persist-{hashlib.sha256(data).hexdigest()[:12]}.zip", data
