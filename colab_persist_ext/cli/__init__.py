"""The `colab-persist` command."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from colab_persist_ext.base import logs
from colab_persist_ext.cli import runtimes
from colab_persist_ext.cli.command import Command
from colab_persist_ext.cli.parser import parse
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.manager.folder_manager import FolderManager
from colab_persist_ext.presentation.remedies import for_terminal, worded

__all__ = ["main"]

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    options = parse(sys.argv[1:] if arguments is None else arguments)
    logs.attach(_ToStderr(logging.DEBUG if options.verbose else logging.CRITICAL))
    terminal = Terminal(stdout_is_data=options.json)
    try:
        answer = _answer(options, terminal)
        terminal.clear()
        if options.json:
            print(
                json.dumps(worded(answer.data, for_terminal), default=asdict, indent=2), flush=True
            )
        elif answer.text:
            terminal.write(sys.stdout, f"{answer.text}\n")
    except BrokenPipeError:
        # Else Python would fail on the same pipe once more, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return answer.exit_code


def _answer(options: Namespace, terminal: Terminal) -> Answer:
    settings = {"provider": options.provider} if options.provider else {}
    try:
        if on_folder := runtimes.folder_command(options):
            return on_folder(options, FolderManager(**settings), terminal)
        from colab_persist_ext.manager.session import SessionManager  # Slow to load.

        with SessionManager(**settings) as manager:
            command: Command = options.command
            return command.run(options, manager, terminal)
    except ColabPersistError as error:
        code = _MISUSED if isinstance(error, InvalidRequestError) else _FAILED
        return terminal.fail(type(error).__name__, str(error), code)
    except KeyboardInterrupt:
        message = "Interrupted. A job that has begun goes on: colab-persist job lists it."
        return terminal.fail("KeyboardInterrupt", message, _INTERRUPTED)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)
