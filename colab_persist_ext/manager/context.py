"""What all parts of one manager share."""

import functools
import os
import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock

from colab_persist_ext.errors import SignInError
from colab_persist_ext.manager.ledger.database import OPEN, Allocation, Ledger, State
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.processes import ProcessId
from colab_persist_ext.providers.base import Provider


class ClientContext:
    """Fixed to the provider, home and credentials that were set when it was made."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.identity = self.identify(settings)
        self.provider_name: str = settings.provider
        self.home = settings._home
        self.credentials = Path(settings.credentials).expanduser() if settings.credentials else None
        self._url: str = settings.colab_url
        self.ledger = Ledger(self.home)
        self.client = uuid.uuid4().hex
        self.process = ProcessId.of(os.getpid())

    @staticmethod
    def identify(settings: Settings) -> tuple[object, ...]:
        return settings.provider, settings.home, settings.credentials, settings.colab_url

    @functools.cached_property
    def provider(self) -> Provider:
        if self.provider_name == "local":
            from colab_persist_ext.providers.local import LocalProvider

            return LocalProvider(self.home)
        from colab_persist_ext.providers.colab import ColabProvider

        return ColabProvider(self.home, self.credentials, self._url)

    def allocations(self, states: tuple[State, ...] = OPEN, **wanted: str) -> list[Allocation]:
        return self.ledger.select(Allocation, state=states, provider=self.provider_name, **wanted)

    def running(self, name: str) -> Allocation | None:
        return next(iter(self.allocations(("granted", "active"), name=name)), None)

    def latest(self, name: str) -> Allocation | None:
        """The last allocation under this name that got a machine."""
        rows = self.ledger.select(Allocation, provider=self.provider_name, name=name)
        return next((row for row in rows if row.endpoint), None)

    def predecessor(self, name: str) -> Allocation | None:
        """The last runtime that was in use under this name, if it was lost rather than stopped."""
        rows = self.ledger.select(Allocation, provider=self.provider_name, name=name)
        last = next((row for row in rows if row.was_ready), None)
        return last if last and last.state == "lost" else None

    def require_owner(self, allocation: Allocation) -> None:
        """Another account's listing lacks our machine too, so its absence there proves nothing."""
        if allocation.owner and self.provider.owner() not in (None, allocation.owner):
            raise SignInError(
                f"Runtime {allocation.name!r} was started under another Google account, and may "
                "still bill it. Sign in to that account with %colab_login and stop it, or set "
                "another `home` for this account."
            )

    def lock(self, name: str) -> BaseFileLock:
        """Excludes other threads and processes, and ends with its holder."""
        return FileLock(self.home / "locks" / f"{self.provider_name}-{name}.lock")

    def join(self, allocation: Allocation, project: str | None = None) -> Allocation:
        """Record that this client uses a runtime, and a project on it."""
        with self.ledger.transaction():
            row = self.ledger.reread(allocation)
            projects = tuple(sorted({*row.projects, *filter(None, [project])}))
            clients = row.clients | {self.client: self.process}
            return self.ledger.update(row, clients=clients, projects=projects)

    def has_other_users(self, allocation: Allocation, *besides: str) -> bool:
        clients = self.ledger.reread(allocation).clients
        return any(clients[id].is_alive() for id in clients.keys() - {self.client, *besides})
