"""The commands that reach into a running runtime: a shell, and a port."""

import os
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from colab_persist_ext.base.logs import logged
from colab_persist_ext.cli.command import Manager, command
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import where_of


@command("forward", flags.FORWARD, has_json=False)
def forward(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Serve a runtime's port on this computer, until Ctrl-C."""
    served = manager.forward(options.port, runtime=options.runtime)
    with logged(KeyboardInterrupt):
        terminal.write(sys.stdout, f"{served.url}\n")
        terminal.say("Ctrl-C ends this. It does not keep the runtime up.")
        while True:
            time.sleep(1)  # On Windows, only a timed wait sees Ctrl-C.
    return Answer(None)


@command(
    "shell",
    flags.PROJECT,
    flags.RUNTIME,
    usage="[options] [-- COMMAND]",
    has_json=False,
    takes_arguments=True,
)
def shell(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Open a terminal in the workspace, or run the command that follows --."""
    is_terminal = sys.platform != "win32" and sys.stdin.isatty() and sys.stdout.isatty()
    columns, rows = os.get_terminal_size() if is_terminal else (0, 0)
    stream = manager.shell(
        options.arguments,
        terminal=os.environ.get("TERM") or "xterm" if is_terminal else "",
        size=(columns, rows),
        listener=terminal.listen,
        **where_of(options),
    )

    def send_keys() -> None:
        with logged(OSError):
            while keys := os.read(sys.stdin.fileno(), 1 << 16):
                stream.write(keys)
        stream.end_input()

    with stream, _raw_terminal(stream.resize) if is_terminal else nullcontext():
        threading.Thread(target=send_keys, daemon=True).start()
        for data, is_error_output in stream:
            output = (sys.stderr if is_error_output else sys.stdout).buffer
            output.write(data)
            output.flush()
    code = stream.exit_code or 0
    return Answer(None, exit_code=code if code >= 0 else 128 - code)


@contextmanager
def _raw_terminal(resize: Callable[[int, int], None]) -> Iterator[None]:
    """Put the terminal in raw mode, so that every key goes to the runtime, Ctrl-C too."""
    import termios
    import tty

    def on_resize(*_: object) -> None:
        size = os.get_terminal_size()
        # On another thread, since the interrupted one may hold the stream's lock.
        threading.Thread(target=resize, args=size).start()

    modes, handler = termios.tcgetattr(sys.stdin), signal.signal(signal.SIGWINCH, on_resize)
    tty.setraw(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, modes)
        signal.signal(signal.SIGWINCH, handler)
