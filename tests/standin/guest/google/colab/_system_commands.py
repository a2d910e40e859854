"""Commands in a pty. As on Colab, `$name` is looked up a fixed number of frames from here."""

import codecs
import errno
import os
import select
import signal
import subprocess
import sys
import termios

import standin_filesystem
from google.colab import _message, output
from IPython.utils.text import LSString, SList

_ESCALATION = (signal.SIGINT, signal.SIGKILL)


def system(shell, command):
    status, printed = _run(shell, shell.var_expand(command, depth=2))
    shell.user_ns["_exit_code"] = status
    _note_interrupt(status)
    return printed


def getoutput(shell, command, split, depth):
    command = shell.var_expand(command, depth=depth + 2)
    with output.temporary():
        status, printed = _run(shell, command)
    _note_interrupt(status)
    return SList(printed.splitlines()) if split else LSString(printed)


def _note_interrupt(status):
    if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        print("^C")


def _run(shell, command):
    def tell_page(kind, body):
        _message.send_request(kind, body, parent=shell.parent_header, expect_reply=False)

    if standin_filesystem.is_stale("cwd"):
        # Only Python sees our mounts, so the whole command fails for the programs in it.
        command = f"echo \"cannot open directory '.': {os.strerror(errno.ENOTCONN)}\"; exit 2"
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.ONLCR
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    tell_page("cell_display_stdin", {"delayMillis": 500})
    with open(ours, "r+b", buffering=0) as terminal:
        with open(theirs, "r+b", buffering=0) as end:
            process = subprocess.Popen(
                ["/bin/bash", "-c", command], stdin=end, stdout=end, stderr=end
            )
        tell_page("cell_update_stdin", {"echo": True})
        printed = _follow(process, terminal)
    tell_page("cell_remove_stdin", {})
    return process.returncode, printed


def _follow(process, terminal):
    """Show and return the output. An interrupt ends the command, and not the cell."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces, signals = [], list(_ESCALATION)
    while True:
        try:
            while (data := _read(terminal)) is not None:
                if data:
                    pieces.append(decoder.decode(data))
                    sys.stdout.write(pieces[-1])
                if isinstance(typed := _message.next_input(), str):
                    terminal.write(typed.encode())
            process.wait()
            sys.stdout.flush()
            return "".join(pieces)
        except KeyboardInterrupt:
            if not signals:
                raise
            process.send_signal(signals.pop(0))


def _read(terminal):
    """What has come, or `None` once every process has closed the terminal."""
    if not select.select([terminal], [], [], 0.05)[0]:
        return b""
    try:
        return terminal.read(2**20) or None
    except OSError:
        return None
