"""The watcher's threads: one that takes letters, one for each watch, and the main one."""

import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError, connection
from pathlib import Path

from filelock import FileLock, Timeout
from wakepy import keep

from colab_persist_ext.base import logs
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.processes import ProcessId
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import Event, Listener, Notice, Receipt, notice, warning
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Watch
from colab_persist_ext.manager.lifecycle.handover import (
    Address,
    Confided,
    Letter,
    send,
    start_watcher,
)
from colab_persist_ext.manager.lookout import Outlook
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.protocol import wire

# Under the 8 s for which a runtime waits for the follower of a job with `--stop`.
_LONGEST_PAUSE_SECONDS = 5
_IDLE_PAUSE_SECONDS = 15
_PATIENCE_SECONDS = 24 * 3600  # No runtime lives this long with no work, so looking is in vain.
_log = logging.getLogger(__name__)


def in_the_background(home: Path, letter: Letter) -> None:
    with _post(home, letter) as is_ours:
        if is_ours:
            Watcher(home, letter, _write_to_log).run()


def in_the_foreground(home: Path, listener: Listener) -> None:
    """Take over from any watcher in the background. An interrupt hands the work back to one."""
    letter = Letter(takes_over=True)
    try:
        with _post(home, letter):
            Watcher(home, letter, listener).run()
    except KeyboardInterrupt:
        start_watcher(home, Letter(letter.confided))
        raise


@contextmanager
def _post(home: Path, letter: Letter) -> Iterator[bool]:
    """Become the home's watcher, or else pass `letter` to the one that is, and yield False."""
    lock = FileLock(home / "locks" / "watcher.lock")
    while not lock.is_locked:
        if answer := send(home, letter):
            if not letter.takes_over:
                yield False
                return
            letter.add(answer.confided)
        with suppress(Timeout):
            lock.acquire(0.2)
    try:
        yield True
    finally:
        if _has_the_post(home):
            Address.file(home).unlink(missing_ok=True)
        lock.release()


def _has_the_post(home: Path) -> bool:
    """False once `home` has been deleted or moved. A new one gets a watcher of its own."""
    return (address := Address.of(home)) is not None and address.process.pid == os.getpid()


@dataclass
class _Duty:
    """One watch. Its thread sets `outlook`."""

    thread: threading.Thread
    news: threading.Event = field(default_factory=threading.Event)
    outlook: Outlook = field(default_factory=Outlook)


class Watcher:
    def __init__(self, home: Path, letter: Letter, listener: Listener) -> None:
        self._ledger, self._listener = Ledger(home, ""), listener
        self._lock = Lock(Rank.WATCHER)  # Owns the next four.
        self._known = letter
        self._duties: dict[str, _Duty] = {}
        self._failing_since: dict[str, float] = {}  # By watch.
        self._is_ending = False
        self._news = threading.Event()
        self._awake: ExitStack | None = None  # The main thread owns it, as Windows requires.

    def run(self) -> None:
        """Returns when nothing is left to watch, or another watcher has taken over."""
        key = secrets.token_hex(32)
        with connection.Listener(backlog=16, authkey=key.encode()) as letterbox:
            address = Address(ProcessId.of(os.getpid()), str(letterbox.address), key)
            write_atomically(Address.file(self._ledger.home), wire.dumps(address))
            threading.Thread(target=self._take_letters, args=(letterbox,), daemon=True).start()
            try:
                while duties := self._muster():
                    self._stay_awake(any(duty.outlook.has_retries for duty in duties))
                    self._news.wait(_IDLE_PAUSE_SECONDS)
                    self._news.clear()
            finally:
                self._stay_awake(False)

    def _muster(self) -> list[_Duty]:
        """Give each watch a thread. With none left, no more letters are taken."""
        with self._lock:
            is_over = self._is_ending or not _has_the_post(self._ledger.home)
            long_ago = time.monotonic() - _PATIENCE_SECONDS
            watches = [
                watch
                for watch in ([] if is_over else self._ledger.watches())
                if self._failing_since.get(watch.id, math.inf) > long_ago
            ]
            for id in (watch.id for watch in watches if watch.id not in self._duties):
                thread = threading.Thread(target=self._serve, args=(id,), daemon=True)
                self._duties[id] = _Duty(thread)
                thread.start()
            self._is_ending = not watches
            return [self._duties[watch.id] for watch in watches]

    def _take_letters(self, letterbox: connection.Listener) -> None:
        with logs.logged(OSError):  # It has been closed.
            while True:
                with (
                    logs.logged(EOFError, ConnectionError, AuthenticationError, ColabPersistError),
                    letterbox.accept() as line,
                ):
                    self._read(Letter.unpack(line.recv_bytes()), line.send_bytes)

    def _read(self, letter: Letter, answer: Callable[[bytes], None]) -> None:
        with self._lock:
            if self._is_ending:
                return  # With no answer, the client starts a new watcher.
            self._known.add(letter.confided)
            answer(Letter(self._known.confided if letter.takes_over else {}).pack())
            self._is_ending = letter.takes_over
            for duty in self._duties.values():
                duty.news.set()
        self._news.set()

    def _serve(self, id: str) -> None:
        with self._lock:
            duty = self._duties[id]
        try:
            while _has_the_post(self._ledger.home) and (watch := self._ledger.get(Watch, id)):
                self._watch(watch, duty)
        except Exception:
            _log.exception("The watch of %s has failed", id)
            with self._lock:
                self._failing_since.setdefault(id, time.monotonic())
            time.sleep(_IDLE_PAUSE_SECONDS)  # It is then begun anew.
        finally:
            with self._lock:
                del self._duties[id]
            self._news.set()

    def _watch(self, watch: Watch, duty: _Duty) -> None:
        """Returns when the watch has ended, or a client has given it other settings."""
        settings, worked_at, pause = self._settings_of(watch), time.monotonic(), 0.25
        if watch.runtime:
            self._listener(notice("watching", f"Watching runtime {watch.runtime!r}."))
        with SessionManager(**settings) as manager:
            manager._is_the_watchers = True
            while _has_the_post(self._ledger.home):
                if self._settings_of(watch := self._ledger.reread(watch)) != settings:
                    return
                duty.news.clear()
                outlook = self._look(manager, watch, duty)
                if outlook.has_work:
                    worked_at = time.monotonic()
                is_over = not outlook.has_duties or time.monotonic() > worked_at + _PATIENCE_SECONDS
                if is_over and self._ledger.end_watch(watch):
                    return
                with self._lock:
                    self._failing_since.pop(watch.id, None)
                longest = _LONGEST_PAUSE_SECONDS if outlook.has_work else _IDLE_PAUSE_SECONDS
                pause = 0.25 if duty.news.wait(pause) else min(1.5 * pause, longest)

    def _look(self, manager: SessionManager, watch: Watch, duty: _Duty) -> Outlook:
        def secrets_of(project: str) -> dict[str, str]:
            return self._confided(watch).secrets.get(project, {})

        manager._bucket_variables = self._confided(watch).bucket_variables or os.environ
        lookout = manager._parts.lookout
        if (outlook := lookout.outlook(watch)) != duty.outlook:  # A look may take hours.
            duty.outlook = outlook
            self._news.set()
        with logs.logged(ColabPersistError):
            lookout.look(watch, secrets_of, self._listener)
        return lookout.outlook(watch)

    def _settings_of(self, watch: Watch) -> dict[str, object]:
        return watch.settings | self._confided(watch).settings

    def _confided(self, watch: Watch) -> Confided:
        copy = Letter()
        with self._lock:
            copy.add({watch.id: self._known.confided.get(watch.id, Confided())})
        return copy.confided[watch.id]

    def _stay_awake(self, is_wanted: bool) -> None:
        if self._awake and not is_wanted:
            self._awake.close()
            self._awake = None
            self._listener(notice("may_sleep", "This computer may sleep again."))
        elif is_wanted and not self._awake:
            self._awake = ExitStack()
            if self._awake.enter_context(keep.running(on_fail="pass")).active:
                self._listener(notice("awake", "Keeping this computer awake, for the retries."))
            else:
                text = "This computer cannot be kept awake. If it sleeps, a retry waits for it."
                self._listener(warning("not_awake", text))


def _write_to_log(event: Event) -> None:
    if isinstance(event, Notice | Receipt) and event.text:
        _log.info("%s", event.text)
