"""Hands runtimes to the watcher, and starts it if none is running.

What it is to watch goes into the ledger, so that a new watcher can go on after a killed one. What
is secret goes over a private socket, or into a new watcher's standard input, and never to a disk.
"""

import json
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from pathlib import Path

from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.processes import ProcessId
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Watch
from colab_persist_ext.manager.settings import SECRET_SETTINGS, Settings, variable_of
from colab_persist_ext.protocol import wire

LATE_GRANTS = ""
"""In place of a runtime's name: only the requests that nobody wants any more are to be watched."""

_START_SECONDS = 20  # A new watcher listens by then, even on a busy computer.
_ANSWER_SECONDS = 5

# The watcher is the child of a process that ends at once. An editor that ends a kernel with all
# its descendants therefore does not find it.
_ORPHAN = (
    "import subprocess, sys; subprocess.Popen(sys.argv[1:], start_new_session=True, "
    "creationflags=getattr(subprocess, 'CREATE_NO_WINDOW', 0))"
)


@dataclass
class Confided:
    """What the watcher needs for one watch, and may keep only in its memory."""

    settings: dict[str, str] = field(default_factory=dict)
    bucket_variables: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, dict[str, str]] = field(default_factory=dict)  # By project.


@dataclass
class Letter:
    """Every message to the watcher, and its answer."""

    confided: dict[str, Confided] = field(default_factory=dict)  # By the id of the watch.
    takes_over: bool = False  # The watcher is to answer with all that it knows, and end.

    def add(self, confided: Mapping[str, Confided]) -> None:
        for id, news in confided.items():
            known = self.confided.setdefault(id, Confided())
            known.settings |= news.settings
            known.bucket_variables = news.bucket_variables or known.bucket_variables
            for project, secrets in news.secrets.items():
                known.secrets.setdefault(project, {}).update(secrets)

    def pack(self) -> bytes:
        return wire.dumps(self).encode()

    @staticmethod
    def unpack(data: bytes) -> "Letter":
        return wire.decode(Letter, json.loads(data))


@dataclass(frozen=True)
class Address:
    """Where a home's watcher listens. Only the user can read the file, and so learn the key."""

    process: ProcessId
    socket: str
    key: str

    @staticmethod
    def file(home: Path) -> Path:
        return home / "watcher.json"

    @staticmethod
    def of(home: Path) -> "Address | None":
        """`None` if no watcher is running."""
        with logged(OSError, ValueError):
            found = wire.decode(Address, json.loads(Address.file(home).read_bytes()))
            return found if found.process.is_alive() else None
        return None


def send(home: Path, letter: Letter) -> Letter | None:
    """Returns the watcher's answer. `None` if there is none, or it is ending."""
    with logged(OSError, EOFError, AuthenticationError):
        if address := Address.of(home):
            with Client(address.socket, authkey=address.key.encode()) as line:
                line.send_bytes(letter.pack())
                return Letter.unpack(line.recv_bytes())
    return None


def _is_answered_soon(home: Path, letter: Letter) -> bool:
    """A watcher that has been suspended, as by Ctrl-Z, would keep `send` waiting for good."""
    answers: list[Letter | None] = []
    sending = threading.Thread(target=lambda: answers.append(send(home, letter)), daemon=True)
    sending.start()
    sending.join(_ANSWER_SECONDS)
    return any(answers)


def start_watcher(home: Path, letter: Letter) -> None:
    """It does not wait. Should another watcher be quicker, the new one passes the letter on."""
    # This client's settings are in its watches, and must not seep into those of other clients.
    settings = set(Settings.class_trait_names(config=True)) - set(SECRET_SETTINGS)
    private = set(map(variable_of, settings))
    command = [sys.executable, "-P", "-m", "colab_persist_ext.watcher", str(home)]
    subprocess.run(
        [sys.executable, "-I", "-S", "-c", _ORPHAN, *command],
        input=letter.pack(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=home,
        env={name: value for name, value in os.environ.items() if name not in private},
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        check=False,
    )


class Handover:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._lock = Lock()  # Owns the next three.
        self._told = Letter()  # All that this client has confided, for a watcher's successor.
        self._told_to: Address | None = None  # The watcher that it last saw.
        self._expected_until = -math.inf  # For one that it has started, and has not yet seen.

    @property
    def will_be_watched(self) -> bool:
        return self._settings.start_watcher or Address.of(self._ledger.home) is not None

    def is_watched(self, runtime: str) -> bool:
        is_there = Address.of(self._ledger.home) or time.monotonic() < self._expected_until
        return bool(is_there and self._ledger.select(Watch, runtime=runtime))

    def hand(
        self, runtime: str, project: str = "", secrets: Mapping[str, str] | None = None
    ) -> bool:
        """Have the runtime of this name watched. Returns whether a watcher does so."""
        provider, (plain, hidden) = self._ledger.provider, self._settings._for_the_watcher()
        watch = Watch(f"{provider}/{runtime}", provider, runtime, plain)
        with self._ledger.transaction():
            if self._ledger.running(runtime):  # Its limits stay, and so hold for a retry too.
                watch = replace(watch, settings=self._ledger.reread(watch).settings | plain)
            self._ledger.put(watch)
        keys = {k: v for k, v in self._settings._bucket_variables.items() if k.startswith("AWS_")}
        with self._lock:
            self._told.add({watch.id: Confided(hidden, keys, {project: dict(secrets or {})})})
        return self._tell([watch])

    def revive(self) -> None:
        """Start the watcher again if it was killed, or the computer restarted, with work left."""
        if not (watches := self._ledger.select(Watch)):
            return
        address = Address.of(self._ledger.home)
        with self._lock:
            if address:  # If another client has started it, it lacks this one's secrets.
                is_due = bool(self._told.confided) and address != self._told_to
                self._expected_until = -math.inf
            else:
                is_due = time.monotonic() > self._expected_until
        if is_due:
            self._tell(watches)

    def _tell(self, watches: list[Watch]) -> bool:
        letter, home = Letter(), self._ledger.home
        with self._lock:
            letter.add(self._told.confided)
            self._told_to = Address.of(home)
        if _is_answered_soon(home, letter):
            return True
        # A machine that comes late has no supervisor, and bills until a client releases it.
        if self._settings.start_watcher or any(each.runtime == LATE_GRANTS for each in watches):
            with logged(OSError):
                start_watcher(home, letter)
                with self._lock:
                    self._expected_until = time.monotonic() + _START_SECONDS
                return True
        return False
