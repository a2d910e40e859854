"""Checks the set-up without spending anything."""

import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Literal

from colab_persist_ext.errors import ColabPersistError, ReleaseUnverifiedError
from colab_persist_ext.events import Event, Notice, format_count
from colab_persist_ext.manager.connection.stores import kind_of
from colab_persist_ext.manager.ledger.database import Allocation
from colab_persist_ext.manager.release import cleanup_of
from colab_persist_ext.manager.session import SessionManager

Outcome = Literal["ok", "failed", "unknown", "skipped"]
_PATTERNS = {"<url>": r"\b(?:https?|wss?)://\S*[^\s.,)]", "<email>": r"[\w.+-]+@[\w-]+\.[\w.-]*\w"}


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Outcome
    detail: str


def attempt(name: str, action: Callable[[], str]) -> Check:
    """`action` says what it found, or raises."""
    try:
        return Check(name, "ok", action())
    except ColabPersistError as error:
        return Check(name, "failed", f"{type(error).__name__}: {error}")


def examine(manager: SessionManager) -> Iterator[Check]:
    """Stops at a failure that all later checks would only repeat."""
    yield Check("Software", "ok", _software())
    yield (settings := attempt("Settings", lambda: _settings(manager)))
    if settings.outcome == "failed":
        return
    if manager.provider == "local":
        yield Check("Sign-in", "skipped", manager.sign_in().detail)
    else:
        sign_in = manager.sign_in()
        if not sign_in.found:
            yield Check("Sign-in file", "failed", sign_in.detail)
            return
        yield Check("Sign-in file", "ok", f"A file exists: {sign_in.source}.")
        yield Check("Sign-in accepted", "ok" if sign_in.verified else "failed", sign_in.detail)
        if not sign_in.verified:
            return
        yield _balance(manager)
    yield attempt("Runtimes", lambda: _runtimes(manager))
    yield _store(manager)


def redact(manager: SessionManager, checks: Sequence[Check]) -> list[Check]:
    """Take out whatever tells of the person, their computer or their runtimes."""
    known = {str(Path.home()): "~", str(manager._home): "<home>"}
    if kind_of(manager._store) == "folder":
        known[manager._store] = "<store>"
    if manager.credentials:
        known[str(Path(manager.credentials).expanduser())] = "<credentials>"
    if manager.quota_project:
        known[manager.quota_project] = "<quota project>"
    with suppress(ColabPersistError):
        for row in manager._parts.context.ledger.select(Allocation, provider=manager.provider):
            known |= {row.id: "<key>", row.endpoint or row.id: "<endpoint>"}

    def clean(text: str) -> str:
        for stand_in, pattern in _PATTERNS.items():
            text = re.sub(pattern, stand_in, text)
        for private in sorted(known.keys() - {"/"}, key=len, reverse=True):
            text = text.replace(private, known[private])
        return text

    return [replace(check, detail=clean(check.detail)) for check in checks]


def version() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("colab-persist-ext")
    return "unknown"


def _software() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"colab-persist-ext {version()}, Python {platform.python_version()}, {system}."


def _settings(manager: SessionManager) -> str:
    warnings: list[Event] = []
    home = manager._for_work(warnings.append).context.home  # This opens the ledger too.
    found = f"Provider {manager.provider}, accelerator {manager.accelerator}, home {home}."
    return " ".join([found, *(event.text for event in warnings if isinstance(event, Notice))])


def _balance(manager: SessionManager) -> Check:
    with suppress(ColabPersistError):
        if (balance := manager.usage().balance) is not None:
            return Check("Balance", "ok", f"{balance:.2f} compute units.")
    return Check("Balance", "unknown", "Colab did not give it.")


def _runtimes(manager: SessionManager) -> str:
    sessions = manager.sessions()
    for row in manager._parts.context.allocations():
        if cleanup_of(row) == "unverified":
            raise ReleaseUnverifiedError(
                f"Runtime {row.name!r} has not been seen to be gone, and may still bill. Try "
                "%colab_stop, or end it on Colab's site under Runtime > Manage sessions."
            )
    ours = sum(session.name is not None for session in sessions)
    return f"{format_count(ours, 'runtime')} of ours, and {len(sessions) - ours} unmanaged."


def _store(manager: SessionManager) -> Check:
    store = manager._store
    if store == "drive":
        return Check("Store", "skipped", "Only a runtime can mount Drive. doctor --live tries it.")

    def reach() -> str:
        manager._parts.stores.check(store)
        return f"{store} can be reached."

    return attempt("Store", reach)
