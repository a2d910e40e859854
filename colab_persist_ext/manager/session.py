"""The one manager that the notebook, the MCP server and the command line all drive."""

from dataclasses import replace

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener, ignore
from colab_persist_ext.manager.arguments import (
    check_positive,
)
from colab_persist_ext.manager.diagnostics.doctor import examine, gather_logs, redactor
from colab_persist_ext.manager.diagnostics.live_check import LiveCheck
from colab_persist_ext.manager.facade import Facade
from colab_persist_ext.manager.facade.wiring import narrated
from colab_persist_ext.manager.results import (
    Check,
)


@narrated
class SessionManager(Facade):
    """Provisions runtimes, runs work on them, checkpoints it, and proves their release.

    It is synchronous and thread-safe, and never prints: `listener` hears how a call is going.
    `hardware` is a name such as "L4", a list such as "A100,L4", or a `Hardware`. `wait` is how many
    seconds to keep asking for it. Calls with `start` rent a runtime if none is running.
    Managers with the same `home` share their runtimes, across processes.
    """

    def doctor(
        self,
        *,
        live: bool = False,
        unwatched: float | None = None,
        redact: bool = False,
        listener: Listener = ignore,
    ) -> tuple[Check, ...]:
        """Check the set-up. Only `live` spends anything: it tries it all on a CPU runtime.

        It leaves a job there alone for `unwatched` minutes. `redact`, like `live`, takes out what
        tells of the person.
        """
        check_positive("The time to leave a job unwatched", unwatched)
        if unwatched and not live:
            step = remedy("so it goes with {}.", live=True)
            raise InvalidRequestError(remedy("{} rents a runtime,", unwatched=None), step)
        checks = list(examine(self))
        if live and all(check.outcome != "failed" for check in checks):
            checks += LiveCheck(self, listener).run(unwatched)
        clean = redactor(self) if live or redact else str
        return tuple(replace(check, detail=clean(check.detail)) for check in checks)

    def logs(self) -> dict[str, str]:
        """The ends of this computer's log and its runtimes', with nothing private, by title."""
        return gather_logs(self)
