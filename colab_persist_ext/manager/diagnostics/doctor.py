"""Checks the set-up without spending anything."""

import importlib.metadata
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from colab_persist_ext.about import version
from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base import logs
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import Event, Notice, format_count
from colab_persist_ext.manager.facade import Facade
from colab_persist_ext.manager.history.catalogue import OLD_COMMAND
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.manager.ledger.states import LIVE
from colab_persist_ext.manager.results import Check, StopResult
from colab_persist_ext.protocol import layout
from colab_persist_ext.stores import NAMED, storage_type

_EMAIL = re.compile(r"[\w.+-]+@[\w-]+\.[\w.-]*\w")
_LOG_LINES = 300


def attempt(name: str, action: Callable[[], str]) -> Check:
    """`action` says what it found, or raises."""
    try:
        return Check(name, "ok", action())
    except ColabPersistError as error:
        return Check(name, "failed", Advice(f"{type(error).__name__}:", error))


def examine(manager: Facade) -> Iterator[Check]:
    """Stops at a failure that all later checks would only repeat."""
    yield Check("Software", "ok", _software())
    if any(importlib.metadata.distributions(name="colab-persist")):
        yield Check("Older package", "unknown", OLD_COMMAND)
    yield (settings := attempt("Settings", lambda: _settings(manager)))
    if settings.outcome == "failed":
        return
    if manager.notify:
        yield attempt("Notifications", lambda: _notifications(manager))
    if not manager._provider_type.bills:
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


def redactor(manager: Facade) -> Callable[[str], str]:
    """Takes out whatever tells of the person, their computer or their runtimes."""
    known = {str(Path.home()): "~", str(manager.home_path): "<home>"}
    if manager._store not in NAMED:
        known[manager._store] = "<store>"
    if manager.credentials:
        known[str(Path(manager.credentials).expanduser())] = "<credentials>"
    if manager.quota_project:
        known[manager.quota_project] = "<quota project>"
    with logged(ColabPersistError):
        for row in manager._parts.ledger.select(Allocation):
            known |= {row.id: "<key>", row.endpoint or row.id: "<endpoint>"}

    def clean(text: str) -> str:
        text = _EMAIL.sub("<email>", logs.without_addresses(logs.hidden.mask(text)))
        for private in sorted(known.keys() - {"/"}, key=len, reverse=True):
            text = text.replace(private, known[private])
        return text

    def clean_parts(text: str) -> str:
        return Advice(*(clean(p) if isinstance(p, str) else p for p in Advice(text).parts))

    return clean_parts


def gather_logs(manager: Facade) -> dict[str, str]:
    """The end of this computer's log, and of those of each runtime that answers."""
    found = {}
    with logged(OSError):
        found["This computer"] = (manager.home_path / logs.CLIENT_LOG).read_bytes()
    with logged(ColabPersistError):
        for row in manager._parts.ledger.allocations(LIVE):
            for path in layout.LOGS:
                with logged(ColabPersistError):
                    log = manager._parts.runtimes.connect(row).server.read(f"content/{path}", 0)
                    found[f"Runtime {row.name!r}, {Path(path).name}"] = log
    clean = redactor(manager)
    texts = {name: log.decode(errors="replace").splitlines() for name, log in found.items()}
    return {name: clean("\n".join(lines[-_LOG_LINES:])) for name, lines in texts.items() if lines}


def _software() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"colab-persist-ext {version()}, Python {platform.python_version()}, {system}."


def _settings(manager: Facade) -> str:
    warnings: list[Event] = []
    home = manager._for_work(warnings.append).ledger.home  # This opens the ledger too.
    found = f"Provider {manager.provider}, accelerator {manager.accelerator}, home {home}."
    return " ".join([found, *(event.text for event in warnings if isinstance(event, Notice))])


def _notifications(manager: Facade) -> str:
    manager.send_test_message()
    return "The notify address has taken a test message."


def _balance(manager: Facade) -> Check:
    with logged(ColabPersistError):
        if (balance := manager.usage().balance) is not None:
            return Check("Balance", "ok", f"{balance:.2f} compute units.")
    return Check("Balance", "unknown", "Colab did not give it.")


def _runtimes(manager: Facade) -> str:
    sessions = manager.sessions()
    for row in manager._parts.machines.unverified():
        StopResult(row.name, row.cleanup).check_release()
    ours = sum(session.name is not None for session in sessions)
    return f"{format_count(ours, 'runtime')} of ours, and {len(sessions) - ours} unmanaged."


def _store(manager: Facade) -> Check:
    store = manager._store
    if storage_type(store).needs_mount:
        step = remedy("{} tries it.", "doctor", live=True)
        return Check("Store", "skipped", Advice("Only a runtime can mount Drive.", step))

    def reach() -> str:
        manager._parts.stores.at(store).check()
        return f"{store} can be reached."

    return attempt("Store", reach)
