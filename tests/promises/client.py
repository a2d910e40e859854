"""A manager in a process of its own, which a test can kill at any moment."""

import pickle
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from colab_persist_ext import SessionManager
from colab_persist_ext.errors import ColabPersistError


@dataclass
class Outcome:
    """How a call ended. `crash` is the traceback of an exception that is none of ours."""

    result: object = None
    error: ColabPersistError | None = None
    crash: str = ""
    killed: bool = False
    interrupted: bool = False
    events: list = field(default_factory=list)


class Client:
    """Its first call starts the process, and so does the first call after a kill."""

    def __init__(self, settings):
        self._settings = settings
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._reap()

    def send(self, method, *arguments, settings=(), **options):
        """Begin a call of the manager. `settings` hold for this call alone."""
        if self._process and self._process.poll() is not None:
            self._reap()
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
        )
        pickle.dump(
            (self._settings, dict(settings), method, arguments, options), self._process.stdin
        )
        self._process.stdin.flush()

    def receive(self):
        try:
            return Outcome(**pickle.load(self._process.stdout))
        except (EOFError, pickle.UnpicklingError):
            return Outcome(killed=self._process.wait() < 0, crash="the client died")

    def signal(self, number):
        if process := self._process:
            process.send_signal(number)

    def kill(self):
        if process := self._process:
            process.kill()
            process.wait()

    def _reap(self):
        if self._process:
            with suppress(BrokenPipeError):
                self._process.communicate()
            self._process = None


@contextmanager
def _interruptible():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def serve():
    manager = None
    while sys.stdin.buffer.peek():
        settings, passing, method, arguments, options = pickle.load(sys.stdin.buffer)
        manager = manager or SessionManager(**settings)
        lasting = {name: getattr(manager, name) for name in passing}
        _configure(manager, passing)
        outcome = Outcome()
        try:
            call = getattr(manager, method)
            with _interruptible():
                outcome.result = call(*arguments, listener=outcome.events.append, **options)
        except KeyboardInterrupt:
            outcome.interrupted = True
        except ColabPersistError as error:
            outcome.error = error
        except Exception:
            outcome.crash = traceback.format_exc()
        _configure(manager, lasting)
        pickle.dump(vars(outcome), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _configure(manager, settings):
    for name, value in settings.items():
        setattr(manager, name, value)


if __name__ == "__main__":
    serve()
