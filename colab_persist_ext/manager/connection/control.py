"""Calls into a runtime's shipped code, and through it to the supervisor."""

import functools
import hashlib
import io
import json
import logging
import math
import queue
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar, cast

from colab_persist_ext.advice import remedy
from colab_persist_ext.base import waits
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.logs import logged, timed
from colab_persist_ext.errors import ColabPersistError, RuntimeUnreachableError
from colab_persist_ext.events import Listener, ignore, warning
from colab_persist_ext.jupyter.channel import Break, Inbox, KernelChannel
from colab_persist_ext.jupyter.messages import Message, execute_request
from colab_persist_ext.jupyter.server import PATIENCE_SECONDS, JupyterServer
from colab_persist_ext.manager.connection.releases import release_of
from colab_persist_ext.protocol import calls, envelopes, layout, wire
from colab_persist_ext.protocol.records import Report, Setup, Turn, Welcome
from colab_persist_ext.protocol.wire import KernelRequest, Request

_PACKAGE = Path(__file__).parents[2]
# The packages that are sent to each runtime, with the modules beside them.
_SHIPPED = ("vm", "stores", "protocol", "datasets", "checkpoints", "base")
_CONTROL_KERNEL = "content/colab-persist-control"
KEEPER_KERNEL = "content/colab-persist-keeper"
_ARRIVAL_SECONDS = 10  # An idle kernel that has not begun a call by then never got it.
_BUFFER_BYTES = 4 << 20  # Jupyter's server takes messages of up to 10 MiB.
_BUFFER_SECONDS = 20
_LAG_SECONDS = 2  # How long after a kernel's reply its output may still arrive.
_OVERHEARD_CHARACTERS = 64 << 10
_TURN_SECONDS = 2  # How often we ask about a long call, in case its published news is dropped.
_CALLS_ON_A_RUNTIME = ("checkpoints", "get", "restart", "restore", "save", "stop", "switch")
_log = logging.getLogger(__name__)

R = TypeVar("R")
T = TypeVar("T")


class _NoAnswerError(RuntimeUnreachableError):
    """A call or its answer was lost on the way."""


class Control:
    """Every call here is safe to repeat, so a dropped socket or a restarted kernel is retried."""

    def __init__(
        self,
        name: str,
        server: JupyterServer,
        on_stray: Callable[[KernelChannel, Message], None],
        on_long_call: Callable[[], None],
    ) -> None:
        self._name, self._server = name, server
        self._on_stray, self._on_long_call = on_stray, on_long_call
        self.channel = KernelChannel(server, _CONTROL_KERNEL, self._sort_stray)
        # A socket of its own, so that no interrupt waits behind an upload.
        self._bulk = KernelChannel(server, _CONTROL_KERNEL, _spare_the_line)
        self._turns: dict[str, queue.SimpleQueue[Turn]] = {}
        self._turn_patience = 0.0
        self._keeper = KernelChannel(server, KEEPER_KERNEL, on_stray)
        self._is_enlisted = threading.Event()  # Or that has been tried, and has failed.
        # A runtime keeps the code that it started with. Until it has said which, take it for ours.
        self.welcome = Welcome(build_archive()[0], False, calls.VERSION)
        self.release = release_of(calls.VERSION, name)

    def boot(self, setup: Setup) -> bool:
        """Ship our code and start the supervisor. False if an earlier client's setup stands."""
        with ThreadPoolExecutor(1) as pool:
            shipped = pool.submit(self._ship)
            self.channel.start_for(self.channel.connect)
            shipped.result()
        self.welcome = self.call(calls.Boot(setup))
        self.release = release_of(self.welcome.protocol, self._name)
        _log.info("Runtime %r speaks version %d", self._name, self.welcome.protocol)
        if self.welcome.has_keeper:
            self._is_enlisted.set()
        else:  # In the background, since cells do not need the keeper.
            threading.Thread(target=self._enlist_keeper, daemon=True).start()
        return self.welcome.is_first

    def check_kernels_start(self) -> None:
        self.call(calls.CheckKernel(self.welcome.kernel_module))

    @contextmanager
    def interrupting_variables(self, listener: Listener) -> Iterator[None]:
        """Pass a Ctrl-C on to the kernel, where one variable may drag out a save or a load."""
        try:
            yield
        except KeyboardInterrupt:
            with logged(ColabPersistError):
                for step in self.call(calls.InterruptVariables()):
                    listener(warning("interrupted", f"Interrupted {step}."))
            raise

    def ensure_keeper(self) -> None:
        """Call before a job. Without the keeper kernel, Colab would take the runtime for idle."""
        waits.wait_until(self._is_enlisted.wait, lambda: "a kernel to start")
        if not self.call(calls.Hello()).has_keeper:
            self._enlist_keeper()

    def call(
        self,
        request: Request[R],
        listener: Listener = ignore,
        channel: KernelChannel | None = None,
        patience: float = PATIENCE_SECONDS,
    ) -> R:
        """A `KernelRequest` goes to `channel` or the control kernel, others to the supervisor."""

        def send(sent: Request[T]) -> T:
            with timed(
                _log, f"Asking runtime {self._name!r} for {sent.wire_name}", sent.is_routine
            ):
                if isinstance(sent, KernelRequest):
                    return cast(
                        T, sent.read(self._evaluate(channel or self.channel, sent, patience))
                    )
                return sent.read(self._relay(sent, listener))

        return self.release.call(request, send)

    def put_blob(self, name: str, data: bytes | memoryview) -> bool:
        """Upload in binary messages, which are a quarter smaller than Jupyter's own uploads.

        Returns False if they did not arrive. Colab's proxy may not carry them.
        """
        abilities = self._server.abilities
        if abilities.has("binary_frames") is False or not self.release.has_binary_uploads:
            return False
        self._bulk.connect()
        try:
            with ExitStack() as stack:
                sent = []
                for offset in range(0, len(data), _BUFFER_BYTES):
                    part = memoryview(data)[offset : offset + _BUFFER_BYTES]
                    message = replace(
                        self._message(calls.PutBlob(name, offset, len(part))), buffers=[part]
                    )
                    sent.append(stack.enter_context(self._bulk.request(message)))
                for inbox in sent:
                    if not (answer := self._await_answer(self._bulk, inbox, _BUFFER_SECONDS)):
                        raise RuntimeUnreachableError("The connection broke.")
                    wire.unwrap(answer)
        except ColabPersistError as error:
            _log.info("A binary upload failed: %s", error)
            abilities.note("binary_frames", False)
            return False
        abilities.note("binary_frames", True)
        return True

    def report(self, patience: float = PATIENCE_SECONDS) -> Report:
        status = self._server.read(f"content/{layout.STATUS}", patience)
        return wire.decode(Report, self.parse(status))

    def parse(self, text: str | bytes) -> Any:
        """Read JSON from the runtime, and put its name, which it does not know, into remedies."""

        def aim(fields: dict[str, Any]) -> dict[str, Any]:
            if "sentence" in fields and fields.get("call") in _CALLS_ON_A_RUNTIME:
                fields["arguments"]["runtime"] = self._name
            return fields

        return json.loads(text, object_hook=None if self._name == "default" else aim)

    def _relay(self, request: Request[Any], listener: Listener) -> dict[str, Any]:
        relay = calls.Relay(uuid.uuid4().hex, request.wire_name, wire.encode(request))
        published = self._turns[relay.id] = queue.SimpleQueue()
        last, quiet_until = None, time.monotonic() + waits.QUIET_SECONDS
        with waits.Wait() as wait, ExitStack() as cleanup:
            cleanup.callback(self._turns.pop, relay.id)
            while True:
                try:
                    turn = published.get(timeout=0 if last is None else self._turn_patience)
                except queue.Empty:
                    turn = relay.read(self._evaluate(self.channel, relay, PATIENCE_SECONDS))
                progress = turn.progress
                if progress and progress.stage != "wait" and listener is not ignore:
                    wait.end()
                    if progress != (last and last.progress):
                        listener(progress)
                elif turn.reply is None and time.monotonic() > quiet_until:
                    wait.say(progress.text if progress else f"Waiting for runtime {self._name!r}")
                if turn.reply is not None:
                    return turn.reply
                last = turn
                self._on_long_call()

    def _evaluate(self, channel: KernelChannel, call: KernelRequest[Any], patience: float) -> Any:
        def attempt() -> Any:
            channel.connect()
            with channel.request(self._message(call)) as inbox:
                if answer := self._await_answer(channel, inbox, patience):
                    return answer
            raise _NoAnswerError(
                "The connection to the runtime keeps breaking. Check your network and try again."
            )

        backoff = Backoff(0.02, 1, PATIENCE_SECONDS, tries=8)
        return backoff.retry(attempt, _NoAnswerError, "the runtime", self.pause)

    def pause(self, seconds: float) -> None:
        """Sleep, unless the runtime is lost or the manager is closed."""
        self._server.access.pause(seconds)

    def close(self) -> None:
        self.channel.close()
        self._bulk.close()
        self._keeper.close()

    def _enlist_keeper(self) -> None:
        try:
            with logged(ColabPersistError):
                self.call(calls.Enlist(), channel=self._keeper)
            self._keeper.close()
        finally:
            self._is_enlisted.set()

    def _ship(self) -> None:
        name, data = build_archive()
        present = self._server.file_sizes("content")
        if any(fnmatch(other, "colab-persist-*.zip") for other in present):
            # An earlier release runs there, and would save any other name as the user's file.
            name = name.replace(".pyz", ".zip")
        self.welcome = replace(self.welcome, archive=name)
        # With no size we trust the name: replacing an archive could break the code that runs it.
        if present.get(name, 0) not in (len(data), None):
            self._server.upload(f"content/{name}", data)

    def _sort_stray(self, channel: KernelChannel, message: Message) -> None:
        if not self._take_turns(message):
            _spare_the_line(channel, message)
            self._on_stray(channel, message)

    def _take_turns(self, message: Message) -> bool:
        """Hand on the progress of long calls. Returns False for any other message."""
        if (text := envelopes.json_in(message.kind, message.content, envelopes.TURN)) is None:
            return False
        self._turn_patience = _TURN_SECONDS  # Now that they are known to come.
        for id, fields in self.parse(text).items():
            if published := self._turns.get(id):
                published.put(wire.decode(Turn, fields))
        return True

    def _message(self, call: KernelRequest[Any]) -> Message:
        return execute_request(envelopes.call_code(call, self.welcome.archive), silent=True)

    def _await_answer(self, channel: KernelChannel, inbox: Inbox, patience: float) -> Any:
        """`None` if the connection broke, or the kernel dropped the call or was interrupted."""
        asked_at, has_ended = time.monotonic(), False
        due_at = asked_at + _ARRIVAL_SECONDS
        while time.monotonic() < max(asked_at, channel.moved_at) + patience:
            try:
                message = inbox.get(timeout=1)  # On Windows, only a timed wait sees Ctrl-C.
            except queue.Empty:
                if time.monotonic() > max(due_at, channel.moved_at + _ARRIVAL_SECONDS):
                    if channel.is_kernel_idle():  # The socket leads nowhere, though it is open.
                        channel.close()
                    due_at = time.monotonic() + _ARRIVAL_SECONDS
                continue
            due_at = math.inf
            if isinstance(message, Break) or message.state == "idle":
                return None
            if text := envelopes.json_in(message.kind, message.content, envelopes.ANSWER):
                return self.parse(text)
            if message.kind == "execute_reply":  # Jupyter can drop the output of a new kernel.
                asked_at, has_ended, patience = time.monotonic(), True, _LAG_SECONDS
            elif message.kind == "error" and message.content["ename"] != "KeyboardInterrupt":
                raise RuntimeUnreachableError(
                    "Our code failed on the runtime ({ename}: {evalue}). Try again. Left idle, "
                    "the runtime saves and releases itself.".format_map(message.content)
                )
        if has_ended:
            return None
        raise RuntimeUnreachableError(
            f"A remote kernel gave no answer in {patience:g} s.",
            remedy("See {}, and try again.", "status"),
        )


def _spare_the_line(channel: KernelChannel, message: Message) -> None:
    """A kernel's output goes to all its sockets. Leave one that only overhears large answers."""
    answer = envelopes.json_in(message.kind, message.content, envelopes.ANSWER)
    if answer and len(answer) > _OVERHEARD_CHARACTERS:
        channel.close_if_unused()


@functools.cache
def build_archive() -> tuple[str, bytes]:
    """Its name, which follows from its contents, and its bytes.

    It is a zip file, but it lies in /content, where a user's `*.zip` must not find it.
    """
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
    return f"colab-persist-{hashlib.sha256(data).hexdigest()[:12]}.pyz", data
