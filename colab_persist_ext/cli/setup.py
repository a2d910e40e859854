"""The commands that sign in, check the set-up, and serve agents."""

from __future__ import annotations

import getpass
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.errors import SignInError
from colab_persist_ext.presentation.remedies import for_terminal

if TYPE_CHECKING:
    from colab_persist_ext.manager.session import SessionManager


def login(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Sign in to Google."""

    def ask(prompt: str) -> str:
        try:
            return getpass.getpass(prompt) if sys.stdin.isatty() else input(prompt)
        except EOFError:
            raise SignInError("Signing in needs an answer. Run it in a terminal.") from None

    def show(line: str) -> None:
        terminal.write(sys.stdout, f"{line}\n")

    manager.login(show=show, ask=ask, client_file=options.client_file)
    return Answer(None)


def doctor(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Check the set-up. Only --live spends anything."""
    checks = manager.doctor(
        live=options.live,
        unwatched=options.unwatched,
        redact=options.report,
        listener=terminal.show_progress,
    )
    healthy = all(check.outcome != "failed" for check in checks)
    lines = [f"{check.outcome:8} {check.name:17} {for_terminal(check.detail)}" for check in checks]
    data: dict[str, object] = {"ok": healthy, "checks": checks}
    if options.report:
        data["logs"] = found = manager.logs()
        lines += [f"\n{title}:\n{log}" for title, log in found.items()]
    return Answer(data, "\n".join(lines), int(not healthy))


def mcp(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Serve agents over MCP, on stdin and stdout."""
    from colab_persist_ext.mcp_server.server import serve_stdio  # It takes a second to import.

    serve_stdio(manager, options.root)
    return Answer(None)
