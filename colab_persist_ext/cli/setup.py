"""The commands that sign in, check the set-up, and serve agents."""

import getpass
import sys
from argparse import Namespace
from dataclasses import replace

from colab_persist_ext.cli.terminal import Answer, Terminal, for_terminals
from colab_persist_ext.errors import InvalidRequestError, SignInError
from colab_persist_ext.manager.diagnostics.doctor import examine, redact
from colab_persist_ext.manager.diagnostics.live_check import LiveCheck
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.manager.settings import check_positive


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
    check_positive("--unwatched", options.unwatched)
    if options.unwatched and not options.live:
        raise InvalidRequestError("--unwatched rents a runtime, so it goes with --live.")
    checks = list(examine(manager))
    if options.live:
        if all(check.outcome != "failed" for check in checks):
            checks += LiveCheck(manager, terminal.show_progress).run(options.unwatched)
        checks = redact(manager, checks)
    checks = [replace(check, detail=for_terminals(check.detail)) for check in checks]
    healthy = all(check.outcome != "failed" for check in checks)
    lines = [f"{check.outcome:8} {check.name:17} {check.detail}" for check in checks]
    return Answer({"ok": healthy, "checks": checks}, "\n".join(lines), int(not healthy))


def mcp(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Serve agents over MCP, on stdin and stdout."""
    from colab_persist_ext.mcp_server.server import serve_stdio  # It takes a second to import.

    serve_stdio(manager, options.root)
    return Answer(None)
